"""Activate the drop-in for every Python process of this environment: scripts, notebooks and launchers."""

from __future__ import annotations

import argparse
import contextlib
import os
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
    is_new = not os.path.exists(file)
    try:
        switch.write(file)
    except OSError as error:
        problem = f"cannot write {file}: {error.strerror}"
    else:
        if switch.activates_new_processes():
            print(f"Enabled for {sys.executable}, through {file}. Restart any running notebook kernel.")
            return 0
        problem = (
            f"a new Python did not activate through {file}. Either it does not read that folder, or fusedops is not "
            "installed in this environment"
        )
        if is_new:
            with contextlib.suppress(FileNotFoundError):  # Another `enable` has come to the same end.
                file.unlink()
    own = "run `fusedops enable --user`, or " if site.ENABLE_USER_SITE and not options.user else ""
    print(
        f"fusedops enable: {problem}.\n"
        f"Instead, {own}start your program with `fusedops run train.py ...`, which writes nothing.",
        file=sys.stderr,
    )
    return 1
