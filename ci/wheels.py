"""From the sources to an audited, smoke-tested wheel."""

from __future__ import annotations

import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from buildsys import DEVELOPMENT_SWITCH, OBJECTS, ROOT
from ci import container, environments
from ci.environments import python_of
from fusedops import _settings
from fusedops.toolchain import ccache, compilers
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import Line
from fusedops.toolchain.targets import PURE, WINDOWS, Target

WHEELHOUSE = ROOT / "wheelhouse"
DEVELOPMENT_FOLDER = ROOT / "build" / "development"


def _source_date() -> dict[str, str]:
    """Date the files in the wheel by the commit, so that a rebuild gives the same bytes."""
    if "SOURCE_DATE_EPOCH" in os.environ or not shutil.which("git"):
        return {}
    result = subprocess.run(["git", "log", "-1", "--format=%ct"], cwd=ROOT, capture_output=True, text=True, check=False)
    return {"SOURCE_DATE_EPOCH": result.stdout.strip()} if result.stdout.strip().isdigit() else {}


def _run_tool(module: str, *arguments: str | Path, env: dict[str, str] | None = None, show: str | None = None) -> None:
    tools = environments.tools()
    variables = {"PATH": environments.path_with(environments.scripts(tools)), **_source_date(), **(env or {})}
    run(python_of(tools), "-m", module, *arguments, cwd=ROOT, env=variables, show=show)


def _build_sdist(scratch: Path) -> Path:
    _run_tool("build", "--sdist", "--no-isolation", "--outdir", scratch, ROOT, show="Successfully")
    return next(scratch.glob("*.tar.gz"))


def _build_here(sdist: Path, target: Target | None, scratch: Path, development: bool = False) -> Path:
    variables = compilers.prepare(target) if target else {_settings.PURE.name: "1"}
    if target:
        variables["VIRTUAL_ENV"] = str(environments.torch_environment("current"))  # The build finds torch there.
        variables[OBJECTS] = os.environ.get(OBJECTS, str(ccache.objects_folder()))
    variables[DEVELOPMENT_SWITCH] = target.line.architectures if target and development else ""
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch / "source")
    source = next((scratch / "source").iterdir())
    with step(f"Compiling for {target.line.architectures}" if target else "Packing"):
        arguments = ["--wheel", "--no-isolation", "--outdir", str(scratch / "raw")]
        _run_tool("build", *arguments, source, env={**variables, "PYTHONUNBUFFERED": "1"}, show="[")
    wheel = next((scratch / "raw").glob("*.whl"))
    if target is None or development:
        return wheel
    with step("Tagging with auditwheel"):
        options = ["--plat", target.platform_tag, "--only-plat", "--wheel-dir", str(scratch / "repaired")]
        _run_tool("auditwheel", "repair", *options, wheel, show="ERROR")
    return next((scratch / "repaired").glob("*.whl"))


def _build_in(image: container.Image, sdist: Path, target: Target, scratch: Path) -> Path:
    """From the sdist, as a local build is, so that no stray file of the clone is copied into the container."""
    with step(f"Building in a container with {image.engine}"):
        arguments = [*container.arguments(target), "--output-dir", str(scratch / "repaired")]
        _run_tool("cibuildwheel", *arguments, sdist, env=container.variables(target, image))
    return next((scratch / "repaired").glob("*.whl"))


@contextmanager
def installed(wheel: Path, name: str, *borrow: Path) -> Iterator[Path]:
    """A new environment that has the wheel, the torch of the matrix's environment `name`, and `borrow`'s packages."""
    python, torch = environments.interpreter(name), environments.torch_environment(name)
    with tempfile.TemporaryDirectory() as folder:
        environments.make_venv(Path(folder), python, [torch, *borrow])
        environments.pip_install(
            python, Path(folder), "--no-index", "--ignore-installed", "--no-deps", "--no-compile", wheel
        )
        yield Path(folder)


def build(target: Target | None, folder: Path = WHEELHOUSE, image: container.Image | None = None) -> Path:
    """Build `target`, or the pure wheel and the sdist for None. Only what passes every check reaches `folder`."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        sdist = _build_sdist(scratch)
        wheel = _build_in(image, sdist, target, scratch) if target and image else _build_here(sdist, target, scratch)
        with step("Auditing"):
            _run_tool("ci.audit", wheel, *([target.line.name, target.platform] if target else [PURE]))
            if target is None:
                _run_tool("twine", "check", "--strict", sdist)
        # With Docker on a Mac or on Windows, the wheel is for another system than this one.
        if not image or container.is_native():
            # A container has had its own torch. The oldest one spares this machine gigabytes of CUDA libraries.
            name = "oldest" if image else "current"
            with step("Smoke-testing in a clean environment"), installed(wheel, name) as clean:
                run(python_of(clean), "-I", ROOT / "ci" / "smoke_test.py", env={"PATH": "", "FUSEDOPS_STRICT": "1"})
        folder.mkdir(parents=True, exist_ok=True)
        if target is None:
            shutil.copy(sdist, folder)
        return Path(shutil.copy(wheel, folder))


def convert_for_windows(linux_wheel: Path, line: Line, folder: Path, audit: bool = True) -> Path:
    """ci/run_windows_tests.py tests the result, since that needs Wine."""
    with tempfile.TemporaryDirectory() as scratch:
        with step("Compiling the host side for Windows"):
            _run_tool("ci.windows.convert", linux_wheel, line.name, scratch)
        wheel = next(Path(scratch).glob("*.whl"))
        if audit:
            with step("Auditing"):
                _run_tool("ci.audit", wheel, line.name, WINDOWS)
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, folder))


def build_for_development(target: Target, architectures: str, folder: Path = DEVELOPMENT_FOLDER) -> Path:
    """For a few GPUs, with no audit. Its version says so, as in 0.2.0+dev.90."""
    narrowed = target._replace(line=target.line._replace(architectures=architectures))
    with tempfile.TemporaryDirectory() as temporary:
        wheel = _build_here(_build_sdist(Path(temporary)), narrowed, Path(temporary), development=True)
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, folder))


def named(path: Path) -> Path:
    found = sorted(path.glob("*.whl")) if path.is_dir() else [path]
    if len(found) != 1 or not found[0].is_file():
        raise BuildError(f"{path} is not one wheel.", "give --wheel a wheel, or a folder with exactly one.")
    return found[0].absolute()
