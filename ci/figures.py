"""Redraw docs/speedups.svg and rewrite the tables of docs/performance.md, from the reports in docs/benchmarks."""

import argparse
import json
import re
from typing import Any

import entry  # noqa: F401

from buildsys import ROOT
from ci import environments
from fusedops.toolchain.commands import run

PAGE = ROOT / "docs" / "performance.md"
# The cases that the page shows: one of each kind. The reports have the rest.
_STYLEGAN = r"bias_act (fp16 16x128x256x256( .backward)?|per call \S+ \S+)|upfirdn2d (blur|up 2|down 2) fp16 16x\S+"
_STYLEGAN += r"|filtered_lrelu [TR] \S+ \S+"
_APEX = r"\w+_norm bf16 16384x4096( backward)?|(FusedAdam|multi_tensor_lamb) .*"
_HEADINGS = {"nvidia": "NVIDIA", "eager": "Eager", "compile": "`torch.compile`"}


def _rows(report: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads((PAGE.parent / "benchmarks" / f"{report}.json").read_text("utf-8"))["cases"]
    return rows


def _time(row: dict[str, Any], name: str) -> str:
    time = row["microseconds"].get(name)
    return "" if time is None else f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def _table(headings: list[str], lines: list[list[str]]) -> str:
    rule = "|---|" + "--:|" * (len(headings) - 1)
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (headings, *lines))
    return "\n".join([first, rule, *rest])


def _cases(pattern: str, peers: list[str]) -> str:
    lines = [
        [
            row["case"],
            _time(row, "fusedops"),
            f"{row['share_of_copy']:.0%}" if row["share_of_copy"] else "",
            *(_time(row, peer) for peer in peers),
        ]
        for row in _rows("default")
        if re.fullmatch(pattern, row["case"])
    ]
    return _table(["Case", "fusedops", "Of copy", *(_HEADINGS.get(peer, peer) for peer in peers)], lines)


def with_tables(page: str) -> str:
    """Each table follows a comment that names it."""
    tables = {
        "stylegan": _cases(_STYLEGAN, ["nvidia", "rosinality", "eager", "compile"]),
        "apex": _cases(_APEX, ["apex", "eager", "compile"]),
    }
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda found: f"{found[1]}{tables[found[2]]}\n", page)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    run(environments.python_of(environments.chart_tools()), ROOT / "ci" / "chart.py", PAGE.parent)
