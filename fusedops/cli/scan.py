"""Say whether a checkout will run in this environment: which of its extensions fusedops serves, which of its networks
are accelerated, which of its imports are not installed, and which names that it uses the libraries have removed.

None of the checkout's code is run. The exit status is 1 if an extension that we serve has sources that we do not know.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any, Iterator

from fusedops._settings import NO_REPAIRS
from fusedops.cli._output import show
from fusedops.diagnosis.survey import survey


def _place(entry: dict[str, Any]) -> str:
    return "{file}:{line}".format(**entry) + (" (in a try statement)" if entry.get("guarded") else "")


def _lines(report: dict[str, list[dict[str, Any]]], root: Path) -> Iterator[str]:
    for entry in report["skipped"]:
        yield "Skipped {file}: {reason}".format(**entry)
    readable = " that could be read" if report["skipped"] else ""
    yield (
        "Extensions:" if report["extensions"] else f"No extension is compiled by the Python files{readable} in {root}."
    )
    for entry in report["extensions"]:
        yield f"  {entry['status'].replace('modified', 'MODIFIED'):11} {entry['name']:22} {_place(entry)}"
        yield from (f"      {note}" for note in entry["notes"])

    yield "Networks:" if report["networks"] else "No known network is defined."
    for file, entries in itertools.groupby(report["networks"], lambda entry: entry["file"]):
        methods = list(entries)
        if all(entry["accelerated"] and "." not in entry["name"] for entry in methods):
            continue  # A file of ops.
        yield f"  {sum(entry['accelerated'] for entry in methods)} of {len(methods)} methods accelerated in {file}"
        for entry in methods:
            if not entry["accelerated"]:
                yield "      {name} (line {line}) runs as written: {reason}".format(**entry)

    yield "Repairs:" if report["repairs"] else "No repair applies."
    for entry in report["repairs"]:
        yield f"  {entry['name']:22} {'applies' if entry['enabled'] else f'switched off by {NO_REPAIRS.name}'}"

    yield "Removed names:" if report["removed_names"] else "No removed name is used."
    for entry in sorted(report["removed_names"], key=lambda entry: entry["repaired"]):
        advice = f"; use {entry['advice']}" if entry["advice"] else ""
        yield f"  {'repaired' if entry['repaired'] else 'NOT REPAIRED':12} {entry['name']:34} {_place(entry)}{advice}"

    yield "Not installed:" if report["missing_imports"] else "Every import is installed."
    for entry in report["missing_imports"]:
        name = f'"{entry["pip"]}"' if "<" in str(entry["pip"]) else entry["pip"]
        cure = f"{'perhaps ' * entry['pip_is_guess']}pip install {name}" if name else "from its own repository"
        yield f"  {entry['module']:22} {cure:34} {_place(entry)}"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops scan", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(arguments)
    if not os.path.isdir(options.folder):
        parser.error(f"{options.folder} is not a folder. Give the path of a checkout.")
    with contextlib.redirect_stdout(sys.stderr):  # Looking a name up imports its library, which may print.
        report = survey(options.folder)
    show(json.dumps(report, indent=1).splitlines() if options.json else _lines(report, options.folder))
    return int(any(entry["status"] == "modified" for entry in report["extensions"]))
