"""Lets a captured function put small kernels on a second stream, which runs beside its earlier work."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Callable, Iterator, TypeVar

import torch

from fusedops import _compat
from fusedops.graphs.nested import tensors_in

if TYPE_CHECKING:
    from fusedops.graphs.cuda import SideStream

Result = TypeVar("Result")


class _Branch:
    """Of one capture."""

    def __init__(self, stream: SideStream, room: int) -> None:
        self._stream, self._room, self._has_begun = stream, room, False
        # The results' memory. The side stream must not use it again before the main one has read it.
        self._storages: dict[int, torch.UntypedStorage] = {}

    def wait_for_main(self) -> None:
        if self._has_begun:
            self._stream.wait_for_main()

    def run(self, work: Callable[[], Result]) -> Result:
        # Where no tensor is left, the main stream has been given all the work that reads one.
        spent = [address for address, storage in self._storages.items() if not _compat.has_tensor(storage)]
        if not self._has_begun or sum(self._storages[address].nbytes() for address in spent) > self._room:
            self._has_begun = True
            self.wait_for_main()
            for address in spent:
                del self._storages[address]
        result = self._stream.run(work)
        for storage in map(torch.Tensor.untyped_storage, tensors_in(result)):
            self._storages[storage.data_ptr()] = storage
        return result


class _State(threading.local):
    branch: _Branch | None = None


_state = _State()


@contextlib.contextmanager
def offering(stream: SideStream, room: int) -> Iterator[None]:
    """The stream may run ahead by `room` bytes of results. With no room it is not used."""
    _state.branch = _Branch(stream, room) if room > 0 else None
    try:
        yield
    finally:
        _state.branch = None


def on_side_stream(work: Callable[[], Result]) -> Result:
    """Call `work`, which reads only weights and what the main stream had written when the side stream last waited.

    It waits at the first such call, and at each `side_stream_waits_for_main`.
    """
    return work() if _state.branch is None or torch.is_grad_enabled() else _state.branch.run(work)


def side_stream_waits_for_main() -> None:
    """Let later work on the side stream read what the main one has written so far."""
    if _state.branch is not None:
        _state.branch.wait_for_main()
