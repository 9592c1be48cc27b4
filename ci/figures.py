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
        if re.match(pattern, row["case"])
    ]
    return _table(["Case", "fusedops", "Of copy", *(_HEADINGS.get(peer, peer) for peer in peers)], lines)


def _layers() -> str:
    rows = _rows("layers")
    columns = [rows[start : start + len(rows) // 4] for start in range(0, len(rows), len(rows) // 4)]
    names = [*map(str, range(len(columns[0]) - 1)), "Sum"]
    lines = [
        [name, *(f"{_time(row, 'fusedops')} / {_time(row, 'nvidia')}" for row in across)]
        for name, *across in zip(names, *columns, strict=True)
    ]
    sums = [column[-1]["microseconds"] for column in columns]
    lines.append(["Times as fast", *(f"{times['nvidia'] / times['fusedops']:.1f}" for times in sums)])
    return _table(["Layer", "-T forward", "-T with backward", "-R forward", "-R with backward"], lines)


def with_tables(page: str) -> str:
    """Each table follows a comment that names it."""
    tables = {
        "stylegan": _cases("bias_act|upfirdn2d|filtered_lrelu", ["nvidia", "rosinality", "eager", "compile"]),
        "layers": _layers(),
        "apex": _cases(r"\w+_norm|multi_tensor|Fused", ["apex", "eager", "compile"]),
    }
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda found: f"{found[1]}{tables[found[2]]}\n", page)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    run(environments.python_of(environments.chart_tools()), ROOT / "ci" / "chart.py", PAGE.parent)
