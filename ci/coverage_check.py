"""Holds the engine and the graphs to what CI must run without a GPU: most statements, and every guard."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from pathlib import Path

from fusedops.toolchain.errors import BuildError

PACKAGES = ("fusedops.graphs", "fusedops.networks")
LEAST_SHARE = 0.85
_NEEDS_A_GPU = "graphs/cuda.py"


def pytest_arguments(report: Path) -> list[str]:
    return [*(f"--cov={package}" for package in PACKAGES), f"--cov-report=json:{report}"]


def guards(source: str) -> set[int]:
    """The lines of the `return` and `raise` statements that an `if` or an `except` leads to."""
    branches = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If | ast.ExceptHandler)]
    return {node.lineno for branch in branches for node in branch.body if isinstance(node, ast.Return | ast.Raise)}


def _problems(report: Path) -> Iterator[str]:
    files = json.loads(report.read_text(encoding="utf-8"))["files"]
    for package in PACKAGES:
        own = {name: file for name, file in files.items() if package.replace(".", "/") in Path(name).as_posix()}
        run, total = (sum(file["summary"][key] for file in own.values()) for key in ("covered_lines", "num_statements"))
        print(f"    {package}: {run} of {total} statements ran ({run / total:.0%})")
        if run < LEAST_SHARE * total:
            yield f"less than {LEAST_SHARE:.0%} of {package} ran"
        for name, file in own.items():
            missed = guards((report.parent / name).read_text(encoding="utf-8")) & set(file["missing_lines"])
            if missed and not Path(name).match(_NEEDS_A_GPU):
                yield f"no test reaches the guards of {name} at lines {sorted(missed)}"


def check(report: Path) -> None:
    """The report lies in the folder that pytest ran in."""
    problems = list(_problems(report))
    if problems:
        raise BuildError(f"{'; '.join(problems)}.", "add tests, as in tests/networks/test_guards.py.")
