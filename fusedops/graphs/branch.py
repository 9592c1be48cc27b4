"""Lets a captured function put small kernels on a second stream, which runs beside its earlier work."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, TypeVar

import torch

Result = TypeVar("Result")


class _Branch(threading.local):
    stream: Any = None  # Only during a capture.
    results: list[Any]  # Kept, so that the side stream does not reuse their memory before the main one has read them.


_branch = _Branch()


@contextlib.contextmanager
def offering(stream: Any) -> Iterator[None]:
    _branch.stream, _branch.results = stream, []
    try:
        yield
    finally:
        _branch.stream, _branch.results = None, []


def on_side_stream(work: Callable[[], Result]) -> Result:
    """Call `work`, which reads only weights and what the main stream had written before the first such call."""
    if _branch.stream is None or torch.is_grad_enabled():
        return work()
    main = torch.cuda.current_stream()
    if not _branch.results:
        _branch.stream.wait_stream(main)
    try:
        with torch.cuda.stream(_branch.stream):
            result = work()
    finally:
        main.wait_stream(_branch.stream)
    _branch.results.append(result)
    return result


def side_stream_waits_for_main() -> None:
    """Let later work on the side stream read what the main one has written so far."""
    if _branch.stream is not None and _branch.results:
        _branch.stream.wait_stream(torch.cuda.current_stream())
