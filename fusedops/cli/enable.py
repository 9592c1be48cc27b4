"""Activate the drop-in for every Python process of this environment: scripts, notebooks and launchers."""

from __future__ import annotations

import argparse
import site
import sys

from fusedops.dropin import switch


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops enable", description=__doc__)
    parser.add_argument("--user", action="store_true", help="write to your own site-packages instead")
    options = parser.parse_args(arguments)
    if options.user and not site.ENABLE_USER_SITE:
        parser.error("this Python does not read a user's site-packages (a virtual environment?). Leave --user out.")
    file = switch.path(options.user)
    partial = file.with_suffix(".partial")  # A process that starts meanwhile must never see half a line.
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(switch.CONTENT, encoding="ascii")
        partial.replace(file)
    except OSError as error:
        own = "run `fusedops enable --user`, or " if site.ENABLE_USER_SITE and not options.user else ""
        print(
            f"fusedops enable: cannot write {file}: {error.strerror}.\n"
            f"Instead, {own}start your program with `fusedops run train.py ...`, which writes nothing.",
            file=sys.stderr,
        )
        return 1
    print(f"Enabled for {sys.executable}, through {file}. Restart any running notebook kernel.")
    return 0
