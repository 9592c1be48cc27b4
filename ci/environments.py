"""The virtual environments that build and test fusedops. Each is made when first asked for, and cached."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from buildsys import ROOT
from ci import matrix
from fusedops.toolchain import conda
from fusedops.toolchain.cache import cached
from fusedops.toolchain.commands import run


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


def site_packages(environment: Path) -> Path:
    return next(environment.glob("Lib/site-packages" if sys.platform == "win32" else "lib/python*/site-packages"))


def make_venv(folder: Path, python: Path, borrow: Sequence[Path] = ()) -> None:
    """`borrow` lists environments whose packages this one sees too, so that torch is installed only once."""
    run(python, "-m", "venv", "--without-pip", folder)
    lines = [f"import sys; sys.path.append({str(site_packages(other))!a})\n" for other in borrow]
    (site_packages(folder) / "borrowed.pth").write_text("".join(lines), encoding="ascii")


def _venv(name: str, python: Path, requirements: Sequence[str], borrow: Sequence[Path] = ()) -> Path:
    def make(folder: Path) -> None:
        make_venv(folder, python, borrow)
        pip_install(python, folder, "--constraint", ROOT / "ci" / "constraints.txt", *requirements)

    return cached(name, (python, requirements, borrow), make)


def interpreter(name: str) -> Path:
    """The Python of one of the matrix's environments. Ours may be another version, or lack its headers."""
    version = matrix.DATA["environments"][name]["python"]
    prefix = conda.prefix_with(f"python-{version}", f"python={version}", "pip>=23")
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
    return _venv("tools", interpreter("current"), requirements)


def test_tools(name: str) -> Path:
    return _venv(f"pytest-{name}", interpreter(name), _requirements(ROOT / "tests" / "requirements.txt"))


def old_libraries() -> list[Path]:
    """What the repairs are compared with. SciPy and matplotlib dropped some names before they gained others."""
    python, torch = interpreter("oldest"), torch_environment("oldest")
    libraries = _venv("old-libraries", python, _requirements(ROOT / "tests" / "old-libraries.txt"), [torch])
    return [libraries, _venv("older-libraries", python, ["scipy==1.2.3", "matplotlib==3.1.3"], [libraries, torch])]


def chart_tools() -> Path:
    return _venv("chart", interpreter("current"), ["matplotlib"])
