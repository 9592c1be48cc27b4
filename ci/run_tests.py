"""Build the cu121 wheel, install it, and run the tests against it on each Python and torch of ci/matrix.toml."""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

import entry  # noqa: F401

from buildsys import ROOT, matrix
from ci import environments, targets, wheels
from ci.shell import run, step

_DEFAULT_LINE = "cu121"


def _current_wheel() -> Path:
    """Build a wheel, unless one was already built from these very sources."""
    folders = [ROOT / name for name in ("buildsys", "ci", "csrc", "fusedops")]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    files += [ROOT / name for name in ("MANIFEST.in", "pyproject.toml", "setup.py")]
    recipe = [(path.relative_to(ROOT), hashlib.sha256(path.read_bytes()).digest()) for path in sorted(files)]
    # Where that line cannot be built with no toolkit installed, the pure-Python wheel is tested.
    line = matrix.LINES[_DEFAULT_LINE]
    target = targets.Target(line, targets.native_platform())
    buildable = target.is_linux and target.platform in line.platforms

    def make(folder: Path) -> None:
        wheels.build(target if buildable else None, folder)

    return next(environments.cached("wheel", recipe, make).glob("*.whl"))


def _test(wheel: Path, name: str, pytest_arguments: list[str]) -> None:
    borrow = [environments.test_tools(name), *([environments.tools()] if name == "current" else [])]
    versions = matrix.DATA["environments"][name]
    with (
        step(f"Testing {wheel.name} on Python {versions['python']} with torch {versions['torch']}"),
        wheels.installed(wheel, name, *borrow) as environment,
        tempfile.TemporaryDirectory() as elsewhere,
    ):
        # From another folder, and with the repository last on the path, `fusedops` is the installed one.
        command = ["-m", "pytest", str(ROOT / "tests"), "--import-mode=append", "-q", "-n", "auto", "--maxprocesses=8"]
        path = environments.path_with(*map(environments.scripts, [environment, *borrow]))
        variables = {"FUSEDOPS_TEST_WHEEL": str(wheel), "OMP_NUM_THREADS": "1", "PATH": path}
        run(environments.python_of(environment), *command, *pytest_arguments, cwd=Path(elsewhere), env=variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--wheel", type=Path, help="test this wheel, or the one in this folder, instead")
    parser.add_argument("--on", nargs="+", choices=matrix.DATA["environments"], default=["newest", "current", "oldest"])
    options, pytest_arguments = parser.parse_known_args()
    if options.wheel is None:
        wheel = _current_wheel()
    else:
        found = sorted(options.wheel.glob("*.whl")) if options.wheel.is_dir() else [options.wheel]
        if len(found) != 1 or not found[0].is_file():
            parser.error(f"{options.wheel} must be a wheel, or a folder with exactly one.")
        wheel = found[0].absolute()
    for name in options.on:
        _test(wheel, name, pytest_arguments)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
