"""`fusedops install`: pip, within the build environment, and such that torch stays as it is."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import Sequence

from fusedops.builder import environment, progress, tools
from fusedops.builder.compiler.arguments import without
from fusedops.builder.events import WORK
from fusedops.builder.home import Home

SETUP_ARGUMENTS = "FUSEDOPS_SETUP_ARGUMENTS"  # A list in JSON, which startup/sitecustomize.py gives to setup.py.
OUTER_VARIABLES = "outer.json"


def pip_command(python: str) -> tuple[list[str], dict[str, str]]:
    """With the variables that it needs. The user's own pip is taken if run_pip.py knows its parts."""
    abi, version = environment.ask(python, "pip")
    is_known = [21, 3] <= version < [27]
    variables = {} if is_known else {"FUSEDOPS_PIP": str(tools.build_packages(python, abi))}
    return [python, str(environment.SCRIPTS / "run_pip.py")], variables


def run_pip(home: Home, arguments: Sequence[str]) -> int:
    """pip 23.1 dropped the options that pass arguments to setup.py, and READMEs still have them."""
    for_setup, others = without(list(arguments), "--(?:install|global|build)-option")
    command, own = pip_command(home.target.python)
    variables = {**home.variables(environment.variables(environment.DROP_IN)), **own}
    del variables[environment.BUILDING]
    if for_setup:
        variables[SETUP_ARGUMENTS] = json.dumps([word for words in for_setup for word in shlex.split(words)])
    return progress.relay([*command, *others], variables)


def main(python: str, *arguments: str) -> int:
    """For a pip that scripts/entry.py has met. If a setup.py has started it, it leaves that build's variables."""
    if WORK in os.environ:
        outer = json.loads(Path(os.environ[WORK], OUTER_VARIABLES).read_text(encoding="utf-8"))
        outer.update({name: value for name, value in os.environ.items() if name == SETUP_ARGUMENTS})
        os.environ.clear()
        os.environ.update(outer)
    try:
        return run_pip(Home.of(environment.examine(python)), arguments)
    except KeyboardInterrupt:
        return 130
