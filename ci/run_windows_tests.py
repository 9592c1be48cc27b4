"""Build the cu121 wheel for Windows, and test it under Wine with Windows' Python and torch."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import entry  # noqa: F401

from buildsys import ROOT
from ci import environments, wheels
from ci.windows import wine
from fusedops.toolchain import targets
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.lines import LINES


def _test(wheel: Path, linux_wheel: Path | None, scratch: Path, pytest_arguments: list[str]) -> None:
    pytest = ["-m", "pytest", "--import-mode=append", "-q", "-p", "no:cacheprovider"]
    with wine.installed(wheel) as windows:
        python = windows / "Scripts" / "python.exe"
        print(wine.output_of(python, "-I", wine.windows_path(ROOT / "ci" / "smoke_test.py"), cwd=scratch))
        if linux_wheel:
            borrow = environments.test_tools("current"), environments.tools()
            with (
                step("Comparing its launches with Linux's"),
                wheels.installed(linux_wheel, "current", *borrow) as linux,
            ):
                variables = {"FUSEDOPS_TEST_WINDOWS": str(windows)}
                variables["PATH"] = environments.path_with(environments.scripts(environments.tools()))
                run(environments.python_of(linux), *pytest, ROOT / "tests" / "windows", cwd=scratch, env=variables)
        with step("Running the tests under Wine"):
            arguments = [wine.windows_path(ROOT / "tests"), "-n", "auto", "--maxprocesses=8", *pytest_arguments]
            if wine.run(python, *pytest, *arguments, cwd=windows, show=True)[0]:
                sys.exit("fusedops: tests failed under Wine; see above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--wheel", type=Path, help="test this wheel, or the one in this folder, without the comparison")
    options, pytest_arguments = parser.parse_known_args()
    wine.require()
    with tempfile.TemporaryDirectory() as scratch:
        if options.wheel:
            _test(wheels.named(options.wheel), None, Path(scratch), pytest_arguments)
        else:
            linux_wheel = wheels.build(targets.native_target(LINES["cu121"]), Path(scratch))
            wheel = wheels.convert_for_windows(linux_wheel, LINES["cu121"], Path(scratch))
            _test(wheel, linux_wheel, Path(scratch), pytest_arguments)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
