"""List the extensions that a checkout would compile, whether fusedops serves them, and the repairs that apply.

None of the checkout's code is run. The exit status is 1 if an extension that we serve has sources that we do not know.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from fusedops.dropin import recognition, repairs, sources, survey


def _verdict(request: survey.Request) -> tuple[str, list[str]]:
    extension = sources.find_extension(request.name)
    listed = request.sources
    if extension is not None and not listed:  # The list is computed at run time; the files are usually alongside.
        listed = [path for path in (request.file.with_name(name) for name in extension.sources) if path.is_file()]
    found = None if extension is None else sources.differences(extension, listed)
    if found is None:
        return "not served", []
    if not found or request.name in recognition.trusted():
        return "served", found
    return "MODIFIED", [*found, f"if it computes the same, set FUSEDOPS_TRUST={request.name}"]


def _state(repair: repairs.Repair) -> str:
    if repair not in repairs.enabled():
        return f"switched off by {repairs.SWITCH}"
    try:
        return "applies" if repair.needed() else "not needed with the installed versions"
    except Exception as error:  # A broken library is for `fusedops doctor` to explain.
        return f"depends on a library that does not import ({error})"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops scan", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    root = parser.parse_args(arguments).folder
    if not root.is_dir():
        parser.error(f"{root} is not a folder. Give the path of a checkout.")

    requests, signs = [], set()
    for file in survey.python_files(root):
        try:
            content = file.read_bytes() if file.is_file() else b""
            text = content.decode(errors="replace")
            signs |= {repair.name for repair in repairs.REPAIRS if re.search(repair.sign, text)}
            requests += survey.requests_in(content, file, root)
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            print(f"Skipped {file.relative_to(root)}: {error}")

    print("Extensions:" if requests else f"No extension is compiled by the Python files under {root}.")
    verdicts = set()
    for request in requests:
        verdict, notes = _verdict(request)
        verdicts.add(verdict)
        print(f"  {verdict:11} {request.name:22} {request.file.relative_to(root)}:{request.line}")
        for note in notes:
            print(f"      {note}")
    if "served" in verdicts:
        print("Repairs:" if signs else "No repair applies.")
        for repair in repairs.REPAIRS:
            if repair.name in signs:
                print(f"  {repair.name:22} {_state(repair)}")
    return int("MODIFIED" in verdicts)
