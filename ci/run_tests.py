"""Build the cu121 wheel, install it, and run the tests against it on each Python and torch of ci/matrix.toml."""

from __future__ import annotations

import argparse
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import entry  # noqa: F401

from buildsys import ROOT, version
from ci import coverage_check, environments, matrix, wheels
from fusedops.toolchain import cache, targets
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.lines import LINES

_DEFAULT_LINE = "cu121"


def _is_overlaid(path: Path) -> bool:
    """Whether this file reaches a wheel unchanged and has no part in building it. Editing it needs no new wheel."""
    return (
        path.suffix == ".py" and ROOT / "fusedops" in path.parents and ROOT / "fusedops/toolchain" not in path.parents
    )


def _current_wheel(architectures: str | None) -> Path:
    """Build a wheel, unless the last one differs from these sources only in files that `_overlay` copies."""
    folders = [ROOT / name for name in ("buildsys", "ci", "csrc", "fusedops")]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    files += [ROOT / name for name in ("MANIFEST.in", "pyproject.toml", "setup.py")]
    recipe = [
        (path.relative_to(ROOT), _is_overlaid(path) or hashlib.sha256(path.read_bytes()).digest())
        for path in sorted(files)
    ]
    # Where that line cannot be built with no toolkit installed, the pure-Python wheel is tested.
    line = LINES[_DEFAULT_LINE]
    target = targets.Target(line, targets.native_platform())
    buildable = target.is_linux and target.platform in line.platforms

    def make(folder: Path) -> None:
        if buildable and architectures:
            wheels.build_for_development(target, architectures, folder)
        else:
            wheels.build(target if buildable else None, folder)

    return next(cache.cached("wheel", (recipe, version(), architectures), make).glob("*.whl"))


def _overlay(environment: Path) -> None:
    """Bring the installed Python files up to date. Only files that the wheel has are touched."""
    site = environments.site_packages(environment)
    for installed in (site / "fusedops").rglob("*.py"):
        shutil.copyfile(ROOT / installed.relative_to(site), installed)


def _test(wheel: Path, name: str, pytest_arguments: list[str], is_current: bool, is_whole: bool) -> None:
    borrow = [environments.test_tools(name), *([environments.tools()] if name == "current" else [])]
    versions = matrix.DATA["environments"][name]
    title = f"Testing {wheel.name} on Python {versions['python']} with torch {versions['torch']}"
    installed, elsewhere = wheels.installed(wheel, name, *borrow), tempfile.TemporaryDirectory()
    with step(title), installed as environment, elsewhere:
        if is_current:
            _overlay(environment)
        # From another folder, and with the repository last on the path, `fusedops` is the installed one.
        command = ["-m", "pytest", "--import-mode=append", "-q", *pytest_arguments]
        path = environments.path_with(*map(environments.scripts, [environment, *borrow]))
        variables = {"FUSEDOPS_TEST_WHEEL": str(wheel), "OMP_NUM_THREADS": "1", "PATH": path}
        if "libraries" in versions and platform.machine() == "x86_64":  # The old releases have no other wheels.
            pythons = map(environments.python_of, environments.old_libraries())
            variables["FUSEDOPS_TEST_OLD_PYTHONS"] = os.pathsep.join(map(str, pythons))
        left_out = versions.get("leaves_out", ()) if is_whole else ()
        command += [f"--ignore={ROOT}/tests/networks/test_{topic}.py" for topic in left_out]
        # Only the newest Python measures coverage at next to no cost.
        report = Path(elsewhere.name, "coverage.json") if is_whole and name == "newest" else None
        command += coverage_check.pytest_arguments(report) if report else []
        run(environments.python_of(environment), *command, cwd=Path(elsewhere.name), env=variables)
        if report:
            coverage_check.check(report)


def _with_absolute_paths(arguments: list[str]) -> list[str]:
    """pytest runs in another folder. Unless some tests are named, it gets them all, and several processes."""
    is_test = [Path(word.partition("::")[0]).absolute().is_relative_to(ROOT / "tests") for word in arguments]
    if not any(is_test):
        # The tests that compile or start programs stand together. Without stealing, one process ends minutes late.
        return [str(ROOT / "tests"), "-n", "auto", "--maxprocesses=8", "--dist=worksteal", *arguments]
    return [str(Path.cwd() / word) if named else word for word, named in zip(arguments, is_test, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--wheel", type=Path, help="test this wheel, or the one in this folder, instead")
    source.add_argument("--arch", metavar="LIST", help="test a development build for these GPUs only, such as 9.0")
    parser.add_argument("--on", nargs="+", choices=matrix.DATA["environments"], default=["newest", "current", "oldest"])
    options, pytest_arguments = parser.parse_known_args()
    wheel = wheels.named(options.wheel) if options.wheel else _current_wheel(options.arch)
    for name in options.on:
        _test(
            wheel,
            name,
            _with_absolute_paths(pytest_arguments),
            options.wheel is None,
            is_whole=not pytest_arguments and sys.platform == "linux",
        )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
