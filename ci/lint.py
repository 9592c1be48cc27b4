"""Check style and types: ruff, mypy and clang-format, and actionlint, zizmor and shellcheck for the automation."""

import argparse
from pathlib import Path

import entry  # noqa: F401

from buildsys import ROOT
from ci import environments
from fusedops.toolchain import conda
from fusedops.toolchain.commands import run, step


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tools = environments.scripts(environments.tools())
    checkers = conda.prefix_with("checkers", "actionlint=1.7.12", "shellcheck") / "bin"
    folders, suffixes = (
        (ROOT / "csrc", ROOT / "ci", ROOT / "docs", ROOT / "tests", ROOT / "fusedops" / "builder"),
        (".cpp", ".cu", ".cuh", ".h"),
    )
    native = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in suffixes)
    workflows = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
    checks: list[list[str | Path]] = [
        [tools / "ruff", "check"],
        [tools / "ruff", "format", "--check"],
        [tools / "mypy"],
        [tools / "mypy", "--platform", "win32"],  # Finds calls that exist only on POSIX.
        [tools / "clang-format", "--dry-run", "--Werror", *native],
        [checkers / "actionlint", *workflows],  # It runs shellcheck on every `run:` too.
        [tools / "zizmor", "--offline", "--quiet", *workflows],
        [
            checkers / "shellcheck",
            ".ci/run",
            "ci/free_disk.sh",
            *sorted((ROOT / "fusedops/dropin/startup/bin").iterdir()),
        ],
    ]
    torch = environments.site_packages(environments.torch_environment("current"))  # For mypy.
    variables = {"PATH": environments.path_with(checkers), "PYTHONPATH": str(torch)}
    for program, *arguments in checks:
        with step(Path(program).name):
            run(program, *arguments, cwd=ROOT, env=variables)


if __name__ == "__main__":
    main()
