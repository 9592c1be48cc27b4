"""The `fusedops` command. Each subcommand is a module with `main(arguments) -> exit code`, imported only if chosen."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

from fusedops import __version__, _settings

_COMMANDS = {
    "run": "run a script, module or launcher with the drop-in active",
    "enable": "activate the drop-in for this whole environment",
    "disable": "undo enable",
    "install": "pip install, with a toolchain for any CUDA extension and with torch left as it is",
    "build": "build any repository's CUDA extensions into wheels, with no toolkit or root",
    "cache": "show the size of the builder's cache, or clear it",
    "convert": "write a StyleGAN checkpoint as rosinality's .pt or as a state dict, with no TensorFlow",
    "scan": "say whether a checkout will run here: its extensions, imports and removed names",
    "doctor": "check this install, and say how to cure each fault",
    "bench": "time the ops against copy bandwidth, PyTorch and peers of your own",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="fusedops", description="Prebuilt CUDA kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Only the first word is ours to parse: what follows `run` belongs to the user's program.
    command = parser.parse_args(arguments[:1]).command
    try:
        _settings.check_switches()
    except _settings.SettingError as error:
        parser.error(str(error))
    try:
        return int(importlib.import_module(f"{__name__}.{command}").main(arguments[1:]))
    except ImportError as error:
        if error.name != "torch":
            raise
        print(f"fusedops {command}: {error}", file=sys.stderr)
        return 1
