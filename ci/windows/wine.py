"""A virtual environment of Windows' Python and torch, under Wine."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ci import matrix
from ci.windows import tools
from fusedops.toolchain import cache
from fusedops.toolchain.errors import BuildError

_VERSIONS = matrix.DATA["environments"]["current"]
# pip reads a package's conditions for the system that it runs on, so torch's and pytest's needs on Windows are listed.
_PACKAGES = "colorama filelock fsspec hypothesis jinja2 networkx numpy pip pytest pytest-xdist setuptools sympy"
# conda's Python brings these. With Wine's own, NumPy lacks functions and an exception in torch corrupts the heap.
_MICROSOFTS = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait,concrt140"


def require() -> None:
    if not shutil.which("wine"):
        raise BuildError("wine was not found on PATH.", "install Wine 8 or later: `apt install wine wine64`.")


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def _variables(prefix: Path) -> dict[str, str]:
    python = tools.python(_VERSIONS["python"])
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP_"))}
    return {
        **kept,
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        "WINEPATH": ";".join(map(windows_path, [python, python / "Library" / "bin"])),
        # Wine would offer to download .NET, and would keep a crashed process waiting in its debugger.
        "WINEDLLOVERRIDES": f"{_MICROSOFTS}=n,b;mscoree,mshtml,winedbg.exe=",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks for a processor map that Wine does not give.
        "OMP_NUM_THREADS": "1",
    }


def _run(prefix: Path, *command: str | Path, cwd: Path | None = None, show: bool = False) -> tuple[int, str]:
    """Python does not start under Wine unless its standard streams are pipes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], cwd=cwd, env=_variables(prefix), **pipes) as process:  # type: ignore[call-overload]
        process.stdin.close()
        lines = []
        for raw in process.stdout:
            lines.append(raw.decode(errors="replace").rstrip())
            if show:
                print(lines[-1], flush=True)
    return process.returncode, "\n".join(lines)


def run(*command: str | Path, cwd: Path | None = None, show: bool = False) -> tuple[int, str]:
    """Return the exit status and the output."""

    def make(prefix: Path) -> None:
        _run(prefix, "wineboot", "--init")
        _run(prefix, "winecfg", "-v", "win10")

    return _run(cache.cached("wine", "win10", make), *command, cwd=cwd, show=show)


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    status, output = run(*command, cwd=cwd)
    if status:
        raise SystemExit(f"{output}\nfusedops: `{' '.join(map(str, command))}` failed under Wine; see above.")
    return output


@contextmanager
def installed(wheel: Path) -> Iterator[Path]:
    """A new environment, with a space in its path, into which Windows' pip has installed the wheel."""
    version = _VERSIONS["python"]
    torch = tools.download("torch", version, "--no-deps", f"torch=={_VERSIONS['torch']}")
    packages = tools.download("packages", version, "typing-extensions", *_PACKAGES.split())
    with tempfile.TemporaryDirectory(prefix="with a space ") as temporary:
        folder = Path(temporary)
        output_of(tools.python(version) / "python.exe", "-m", "venv", "--without-pip", windows_path(folder))
        lines = [f"import sys; sys.path.append({windows_path(other)!a})\n" for other in (torch, packages)]
        (folder / "Lib" / "site-packages" / "borrowed.pth").write_text("".join(lines), encoding="ascii")
        output_of(folder / "Scripts" / "python.exe", "-m", "pip", "install", "--no-index", windows_path(wheel))
        yield folder
