"""Runs at the start of each Python under `fusedops run --build`, and hands the process over if it is a build's.

`pip install` goes to installing.py. A setup script, or a front end's call of a build backend, goes to supervising.py.
Any other program is left with the user's own gcc, which torch.compile and Triton may want.
"""

from __future__ import annotations

import os
import sys

_CALLS_A_BACKEND = ("backend.build_", "backend.prepare_metadata_", "backend.get_requires_", "pip-setuptools-caller")
_PIP_COMMANDS = ("install", "uninstall", "download", "wheel", "show", "list", "help", "config", "cache", "index")
_SETUP_COMMANDS = {"build", "build_ext", "install", "develop", "bdist_wheel"}


def _program(words: list[str]) -> tuple[str, str, list[str]]:
    """After Python's own options: "-c", "-m" or "", the code, module or script, and its arguments."""
    remaining = iter(words)
    for word in remaining:
        if word in ("-W", "-X"):
            next(remaining, None)
        elif not word.startswith("-"):
            return "", word, list(remaining)
        else:
            flags = word[1:].lstrip("bBdEiIOPqRsSuvx")
            if flags[:1] in ("c", "m"):
                return f"-{flags[0]}", flags[1:] or next(remaining, ""), list(remaining)
    return "", "", []


def _is_setup_script(file: str, arguments: list[str]) -> bool:
    if os.path.basename(file) in ("setup.py", "_in_process.py"):  # pip calls a backend through the second.
        return True
    if not (file.endswith(".py") and _SETUP_COMMANDS.intersection(arguments) and os.path.isfile(file)):
        return False
    with open(file, "rb") as stream:
        text = stream.read()
    return b"ext_modules" in text and b"setup(" in text


def _leave_our_compilers(home: str) -> None:
    ours = os.path.join(home, "compilers")
    os.environ["PATH"] = os.pathsep.join(entry for entry in os.get_exec_path() if entry != ours)
    for name in ("CC", "CXX", "CUDAHOSTCXX"):
        if os.path.dirname(os.environ.get(name, "")) == ours and f"FUSEDOPS_USERS_{name}" in os.environ:
            os.environ[name] = os.environ[f"FUSEDOPS_USERS_{name}"]


def _start() -> None:
    home, is_within_a_build = os.environ["FUSEDOPS_HOME"], "FUSEDOPS_WORK" in os.environ
    with open("/proc/self/cmdline", "rb") as command:  # Python 3.7 has no sys.argv yet, and none has the code of -c.
        words = list(map(os.fsdecode, command.read().split(b"\0")[1:-1]))
    kind, program, arguments = _program(words)
    launch = os.path.join(home, "launch")
    if not is_within_a_build:
        _leave_our_compilers(home)
    is_pip = kind != "-c" and os.path.basename(program).rstrip("0123456789.") == "pip"
    if is_pip and next((word for word in arguments if word in _PIP_COMMANDS), None) == "install":
        os.execv(launch, [launch, "installing", sys.executable, *arguments])
    if is_within_a_build or "FUSEDOPS_BUILDING" in os.environ:
        return
    if kind == "-c" and any(sign in program for sign in _CALLS_A_BACKEND):
        os.execv(launch, [launch, "supervising", sys.executable, "", *words])
    if kind == "" and _is_setup_script(program, arguments):
        script = "" if program.endswith("_in_process.py") else program
        os.execv(launch, [launch, "supervising", sys.executable, script, *words])


_start()
