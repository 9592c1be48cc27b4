"""Time each op beside eager PyTorch, torch.compile and your own peers, in microseconds per call."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any, Iterator

from fusedops import __version__, _build_info


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusedops bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="cases whose name has any of these, such as 'T layer'"
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--json", action="store_true", help="print JSON; the table then goes to standard error")
    parser.add_argument("--skip", nargs="+", default=[], choices=["eager", "compile"], help="leave these out")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="also time the functions in this Python file that are named after ops and take the same keywords",
    )
    return parser


def _table_line(first: str, cells: list[str], names: list[str], width: int) -> str:
    return first.ljust(width) + "".join(cell.rjust(max(len(name), 8) + 2) for cell, name in zip(cells, names))


def _cells(row: dict[str, Any], names: list[str]) -> list[str]:
    times, share = row["microseconds"], row["share_of_copy"]
    cells = [f"{times[name]:.1f}" if name in times else "failed" if name in row["failures"] else "-" for name in names]
    return [cells[0], "-" if share is None else f"{share:.0%}", *cells[1:]]


def _with_progress(cases: list[Any]) -> Iterator[Any]:
    """On a terminal, shows which case is being timed. The line is short, so the case's own row covers it."""
    for done, case in enumerate(cases):
        if sys.stderr.isatty():
            print(
                f"[{'#' * (20 * done // len(cases)):20}] {done + 1}/{len(cases)}", end="\r", file=sys.stderr, flush=True
            )
        yield case


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    # A peer may print as it loads its kernels, and must not spoil the JSON.
    result = sys.stdout
    with contextlib.redirect_stdout(sys.stderr if options.json and not options.list else result):
        report = _run(parser, options)
    if options.json and report:
        print(json.dumps(report, indent=1), file=result)
    return 0


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Any] | None:
    import torch

    from fusedops.bench import contenders, measure
    from fusedops.bench.cases import all_cases

    known = all_cases()
    if options.only:
        cases = [case for case in known if any(text in case.name for text in options.only)]
    else:
        cases = [case for case in known if options.list or not case.group]
    if not cases:
        parser.error(f"no case's name contains {' or '.join(map(repr, options.only))}. See the names with --list.")
    if options.list:
        print("\n".join(case.name for case in cases))
        return None

    builtin = {"fusedops": contenders.ours, "eager": contenders.eager, "compile": contenders.compiled}
    field: dict[str, contenders.Contender] = {name: builtin[name] for name in builtin if name not in options.skip}
    for path in options.peer:
        if not path.is_file():
            parser.error(f"the peer {path} is not a file. Give the path of a Python file.")
        if path.stem in field:
            parser.error(f"a column is already called {path.stem!r}. Rename {path}.")
        try:
            field[path.stem] = contenders.load_peer(path, {case.op for case in known})
        except ValueError as error:
            parser.error(str(error))

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        print("No GPU found: timing the plain-PyTorch path on the CPU, on a small part of each case.")
        cases = [case.shrunk() for case in cases]
    bandwidth, info = measure.copy_bandwidth(device), _build_info.read()
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "torch": str(torch.__version__),
        "fusedops": __version__,
        "line": info.line if info else None,
        "copy_bytes_per_second": round(bandwidth),
        "cases": [],
    }
    print(f"{report['device']}, torch {report['torch']}, copy at {bandwidth / 1e9:.0f} GB/s; microseconds")
    names, width = list(field), max(len(case.name) for case in cases)
    headings = [names[0], "of copy", *names[1:]]
    print(_table_line("case", headings, headings, width))
    rows = (measure.measure_case(case, field, device, bandwidth) for case in _with_progress(cases))
    for row in measure.with_sums(cases, rows, known, bandwidth):
        report["cases"].append(row)
        print(_table_line(row["case"], _cells(row, names), headings, width), flush=True)
    for name, failure in sorted({item for row in report["cases"] for item in row["failures"].items()}):
        print(f"{name} failed: {failure}")
    return report
