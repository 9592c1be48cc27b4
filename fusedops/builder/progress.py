"""Shows a build's progress. pip and uv hide a build's output, so under them it is relayed through a file."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from logging import Logger
from pathlib import Path
from typing import Mapping, Sequence

from fusedops.builder import cures
from fusedops.builder.events import Event

_RELAY, _TERMINAL = "FUSEDOPS_PROGRESS", "FUSEDOPS_TERMINAL"
_QUIET_SECONDS = 30


def _duration(seconds: float) -> str:
    return f"{round(seconds / 60)} min" if seconds > 90 else f"{round(seconds)} s"


class Progress:
    """Of one command."""

    def __init__(self, once: Logger) -> None:
        self._once, self._is_terminal = once, _TERMINAL in os.environ or sys.stdout.isatty()
        self._start = self._spoke = time.monotonic()
        self._planned, self._done, self._compiled = 0, 0, 0
        self._compiling: set[str] = set()
        self._first_compile = 0.0

    def _say(self, text: str) -> None:
        self._spoke = time.monotonic()
        print(f"    {text}", flush=True)

    def _count(self, source: str) -> None:
        """Objects from the cache take no time, so the estimate leaves them out."""
        self._done += 1
        self._compiled += source in self._compiling
        known = max(self._planned, self._done, len(self._compiling))
        line = f"[{self._done}/{known}] {os.path.basename(source)}"
        if self._compiled and self._planned > self._done:
            each = (time.monotonic() - self._first_compile) / self._compiled
            line += f", about {_duration(each * (self._planned - self._done))} left"
        self._say(line)

    def show(self, event: Event, text: str) -> None:
        if event is Event.PLANNED:
            self._planned += int(text)
        elif event is Event.COMPILING:
            self._first_compile = self._first_compile or time.monotonic()
            self._compiling.add(text)
            if not self._is_terminal:
                self._say(f"compiling {os.path.basename(text)}")
        elif event is Event.COMPILED and self._is_terminal:
            self._count(text)
        elif event is Event.NOT_LEAN:
            self._say(f"{os.path.basename(text)} needed all of torch's headers")
        elif event is Event.CURE:
            self._once.info(f"cure: {cures.described(text)}")
        elif event is Event.FETCHING:
            self._once.info(f"getting {text}")

    def tick(self) -> None:
        if time.monotonic() - self._spoke > _QUIET_SECONDS:
            self._say(f"still working, after {time.monotonic() - self._start:.0f} s")


def take_over_output() -> None:
    """What this process prints from now on goes to whoever relays it, or else to standard error."""
    relay = os.environ.get(_RELAY)
    os.dup2(os.open(os.path.join(relay, "lines"), os.O_WRONLY | os.O_APPEND) if relay else 2, 1)


def repeat_at_the_end(text: str) -> None:
    """After the installer's own words on a failure, which may run to pages."""
    if _RELAY in os.environ:
        with open(os.path.join(os.environ[_RELAY], "last"), "ab") as file:
            file.write(os.fsencode(f"{text}\n"))


def relay(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Runs an installer, and shows the progress of its builds meanwhile."""
    if _RELAY in variables:
        return subprocess.call(command, env=variables)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "lines").open("a+b") as lines:
        Path(folder, "last").touch()
        is_terminal, ended = sys.stderr.isatty(), threading.Event()

        def follow() -> None:
            while True:
                has_ended = ended.wait(0.2)
                text = lines.read()
                sys.stderr.buffer.write(b"\r\x1b[K" * (is_terminal and bool(text)) + text)  # Over pip's spinner.
                sys.stderr.flush()
                if has_ended:
                    return

        follower = threading.Thread(target=follow)
        follower.start()
        try:
            status = wait(
                subprocess.Popen(
                    command, env={**variables, _RELAY: folder, **({_TERMINAL: "1"} if is_terminal else {})}
                )
            )
        finally:
            ended.set()
            follower.join()
        sys.stderr.buffer.write(Path(folder, "last").read_bytes() if status else b"")
        return status


def wait(process: subprocess.Popen[bytes], seconds: float | None = None) -> int:
    """Ctrl+C may have come to us alone. pip and ninja stop their own children on it."""
    try:
        return process.wait(seconds)
    except KeyboardInterrupt:
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(signal.SIGINT)
        process.wait()
        raise
