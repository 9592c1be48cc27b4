"""Lets a captured function put small kernels on a second stream, which runs beside its earlier work."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Callable, Iterator, TypeVar

import torch

if TYPE_CHECKING:
    from fusedops.graphs.cuda import SideStream

Result = TypeVar("Result")


class _Branch(threading.local):
    stream: SideStream | None = None  # Only during a capture.
    results: list[object]  # Kept, so that the side stream does not reuse their memory before the main one reads them.


_branch = _Branch()


@contextlib.contextmanager
def offering(stream: SideStream) -> Iterator[None]:
    _branch.stream, _branch.results = stream, []
    try:
        yield
    finally:
        _branch.stream, _branch.results = None, []


def on_side_stream(work: Callable[[], Result]) -> Result:
    """Call `work`, which reads only weights and what the main stream had written when the side stream last waited.

    It waits at the first such call, and at each `side_stream_waits_for_main`.
    """
    if _branch.stream is None or torch.is_grad_enabled():
        return work()
    if not _branch.results:
        _branch.stream.wait_for_main()
    result = _branch.stream.run(work)
    _branch.results.append(result)
    return result


def side_stream_waits_for_main() -> None:
    """Let later work on the side stream read what the main one has written so far."""
    if _branch.stream is not None and _branch.results:
        _branch.stream.wait_for_main()


def free_side_results() -> None:
    """Once the main stream has been given all the work that reads them."""
    side_stream_waits_for_main()
    if _branch.stream is not None and _branch.results:
        _branch.results = [None]  # The side stream has still begun.
