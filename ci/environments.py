"""Cached folders of tools: conda-forge prefixes and virtual environments. Each is made when first asked for."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from buildsys import ROOT, BuildError, matrix
from ci.shell import run, step
from fusedops.toolchain.pythons import RATTLER, cache_root

_ATTEMPTS = 3  # A toolchain is dozens of downloads, and one dropped connection should not end a build.


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock with its process, so it is never stale. Windows builds one line at a time."""
    with path.open("w") as file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name: str, recipe: object, make: Callable[[Path], None]) -> Path:
    """Return the folder that `make` fills, named after its recipe. An interrupted attempt is started again."""
    folder = cache_root() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot create {folder.parent}: {error.strerror}.", "set FUSEDOPS_CACHE.") from None
    with _locked(folder.with_name(folder.name + ".lock")):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            with step(f"Setting up {name} in {folder}"):
                make(folder)
            (folder / ".complete").touch()
    return folder


def scripts(environment: Path) -> Path:
    return environment / ("Scripts" if sys.platform == "win32" else "bin")


def python_of(environment: Path) -> Path:
    return scripts(environment) / ("python.exe" if sys.platform == "win32" else "python")


def path_with(*folders: Path) -> str:
    return os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])


def pip_install(python: Path, environment: Path, *arguments: str | Path) -> None:
    """Uses the pip of `python`: the one that Python 3.7 puts in a venv lets a constraint override a requirement."""
    options = ["--disable-pip-version-check", "--python", str(python_of(environment))]
    run(python, "-m", "pip", *options, "install", *arguments, show="Downloading")


def _site_packages(environment: Path) -> Path:
    return next(environment.glob("Lib/site-packages" if sys.platform == "win32" else "lib/python*/site-packages"))


def make_venv(folder: Path, python: Path, borrow: Sequence[Path] = ()) -> None:
    """`borrow` lists environments whose packages this one sees too, so that torch is installed only once."""
    run(python, "-m", "venv", "--without-pip", folder)
    lines = [f"import sys; sys.path.append({str(_site_packages(other))!a})\n" for other in borrow]
    (_site_packages(folder) / "borrowed.pth").write_text("".join(lines), encoding="ascii")


def _venv(name: str, python: Path, requirements: Sequence[str], borrow: Sequence[Path] = ()) -> Path:
    def make(folder: Path) -> None:
        make_venv(folder, python, borrow)
        pip_install(python, folder, "--constraint", ROOT / "ci" / "constraints.txt", *requirements)

    return cached(name, (python, requirements, borrow), make)


def install_conda_packages(prefix: Path, specs: Sequence[str]) -> None:
    def make(folder: Path) -> None:
        python = Path(sys.executable)
        if importlib.util.find_spec("pip") is None:  # A system's Python may have only venv, or only pip.
            run(python, "-m", "venv", folder)
            python = python_of(folder)
        run(python, "-m", "pip", "install", "--target", folder / "packages", RATTLER, show="Downloading")

    packages = cached("rattler", (RATTLER, sys.version), make) / "packages"
    for retries_left in reversed(range(_ATTEMPTS)):
        try:
            run(sys.executable, ROOT / "ci" / "conda_install.py", prefix, *specs, env={"PYTHONPATH": str(packages)})
            return
        except SystemExit:
            if not retries_left:
                raise
            print("    trying again", flush=True)
            shutil.rmtree(prefix, ignore_errors=True)


def conda_prefix(name: str, *specs: str) -> Path:
    return cached(name, specs, lambda folder: install_conda_packages(folder, specs))


def interpreter(name: str) -> Path:
    """The Python of one of the matrix's environments. Ours may be another version, or lack its headers."""
    version = matrix.DATA["environments"][name]["python"]
    prefix = conda_prefix(f"python-{version}", f"python={version}", "pip>=23")
    return prefix / "python.exe" if sys.platform == "win32" else python_of(prefix)


def torch_environment(name: str) -> Path:
    """What a user has before installing us."""
    versions = matrix.DATA["environments"][name]
    torch = versions.get(f"torch_{platform.machine()}", versions["torch"])
    libraries = _requirements(ROOT / versions["libraries"]) if "libraries" in versions else ["numpy"]
    return _venv(f"torch-{torch}", interpreter(name), [f"torch=={torch}", *libraries])


def _requirements(path: Path) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8").splitlines() if line and not line.startswith("#")]


def tools() -> Path:
    requirements = _requirements(ROOT / "ci" / "requirements.txt")
    return _venv("tools", interpreter("current"), requirements, [torch_environment("current")])


def test_tools(name: str) -> Path:
    return _venv(f"pytest-{name}", interpreter(name), _requirements(ROOT / "tests" / "requirements.txt"))


def chart_tools() -> Path:
    return _venv("chart", interpreter("current"), ["matplotlib"])
