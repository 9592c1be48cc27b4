"""usage: fusedops run [--build] SCRIPT [ARGUMENT ...]
       fusedops run [--build] -m MODULE [ARGUMENT ...]
       fusedops run [--build] PROGRAM [ARGUMENT ...]

Run a Python script, a module, a shell script or a program such as torchrun, with the drop-in active in it and in
its children. With --build it also gets a CUDA toolchain for the torch that is there, which is fetched when it first
compiles: pip, uv, a setup.py, a make.sh, or a program that builds an extension as it runs.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys

from fusedops.cli import _installers, _shell_scripts
from fusedops.dropin import pass_to_children


def _command(arguments: list[str]) -> list[str] | None:
    target = arguments[0]
    if target.startswith("-"):  # -m, -c, -u and the rest are Python's own options.
        return [sys.executable, *arguments]
    shell = None if target.lower().endswith(".py") else _shell_scripts.interpreter(target)
    if shell is not None:
        return [*shell, *_shell_scripts.as_arguments(target), *arguments[1:]]
    if not target.lower().endswith(".py"):
        # This environment's own launchers come first, even if it has not been activated.
        program = shutil.which(target, path=os.path.dirname(sys.executable)) or shutil.which(target)
        if program is not None:
            return [program, *arguments[1:]]
    return [sys.executable, *arguments] if os.path.exists(target) else None


def _run_as_child(command: list[str]) -> int:
    """Windows cannot replace a process. Ctrl+C reaches the child by itself, and the child decides what it means."""
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def _enter_build_environment(is_needed: bool) -> None:
    """With a torch that cannot be built for, a program runs until it asks for a build."""
    from fusedops.builder import environment
    from fusedops.builder.home import Home
    from fusedops.prebuilt.installed import ON_DEMAND
    from fusedops.toolchain.cache import cache_root
    from fusedops.toolchain.errors import BuildError

    os.environ[ON_DEMAND] = str(cache_root() / "on-demand")
    # uv, and a script's `python` or `pip`, should be for this environment even if it has not been activated.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    os.environ.setdefault("UV_PYTHON", sys.executable)
    try:
        os.environ.update(Home.of(environment.examine(sys.executable)).variables(dict(os.environ)))
    except BuildError:
        if is_needed:
            raise


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    builds = arguments[:1] == ["--build"]
    arguments = arguments[builds:]
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not arguments:
        print(__doc__, file=sys.stderr)
        return 2
    installing = _installers.installer_arguments(_command(arguments) or arguments)
    if builds:  # First, since the program may be one that it brings, such as nvcc or make.
        _enter_build_environment(is_needed=installing is not None)
    command = _command(arguments)
    if command is None:
        print(
            f"fusedops run: {arguments[0]!r} is neither a file in {os.getcwd()} nor a program on PATH. "
            "Give the script's path, or -m and a module's name.",
            file=sys.stderr,
        )
        return 127
    pass_to_children()
    warning = _shell_scripts.keep_active(command)
    if warning:
        print(f"fusedops run: {warning}", file=sys.stderr, flush=True)
    try:
        if installing is not None and not builds:
            return _installers.run_and_advise(command, installing)
        if installing is not None and os.path.basename(command[0]) == "uv":
            from fusedops.builder import progress

            return progress.relay(command, os.environ)
        if sys.platform == "win32":
            return _run_as_child(command)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on.
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], command)
    except OSError as error:
        print(
            f"fusedops run: cannot start {command[0]!r}: {error.strerror}. Name its interpreter first.", file=sys.stderr
        )
        return 126
