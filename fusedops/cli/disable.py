"""Undo `fusedops enable`."""

from __future__ import annotations

import argparse
import sys

from fusedops.dropin import switch


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser(prog="fusedops disable", description=__doc__).parse_args(arguments)
    status = 0
    for file in switch.existing():
        try:
            file.unlink()
        except OSError as error:
            print(f"fusedops disable: cannot remove {file}: {error.strerror}. Ask its owner to.", file=sys.stderr)
            status = 1
    if status == 0:
        print(f"Disabled for {sys.executable}.")
    return status
