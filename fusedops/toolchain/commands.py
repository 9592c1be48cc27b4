"""Running commands and reporting progress."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Mapping

ODD = re.compile(r"[^\w@%+=,./-]")  # nvcc and ninja pass a path with such a character through a shell, unquoted.


@contextmanager
def step(title: str) -> Iterator[None]:
    print(f"==> {title}", flush=True)
    start = time.monotonic()
    yield
    print(f"    done in {time.monotonic() - start:.0f} s", flush=True)


def quoted(words: list[str]) -> str:
    return " ".join(map(shlex.quote, words))


def _shorten(line: str) -> str:
    compiled = re.match(r"(\[\d+/\d+\]) .* -c \S*?(csrc\S+)", line)  # One of ninja's commands.
    return " ".join(compiled.groups()) if compiled else line[:110]


def run(
    *command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None, show: str | None = None
) -> None:
    """Run a command with `env` added to ours, and end the script if it fails.

    With `show`, only lines that start with it are printed, cut short; the rest appears if the command fails.
    """
    words = [str(word) for word in command]
    # Our environments must not see the packages of the one that started us.
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    output = subprocess.PIPE if show else None
    hidden = []
    with subprocess.Popen(
        words, cwd=cwd, env={**inherited, **(env or {})}, stdout=output, stderr=output and subprocess.STDOUT
    ) as process:
        for raw in process.stdout or ():
            line = raw.decode(errors="replace").rstrip()
            hidden.append(line)
            if show and line.lstrip().startswith(show):
                print(f"    {_shorten(line.strip())}", flush=True)
    if process.returncode:
        print("\n".join(hidden), flush=True)
        raise SystemExit(f"fusedops: `{quoted(words)}` failed with status {process.returncode}; see above.")
