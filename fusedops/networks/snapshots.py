"""A copy of a call's inputs, which tells at the backward pass whether the program has changed them since.

Version counters do not: a write through `.data`, or a fused optimizer's step, leaves them as they were.
"""

from __future__ import annotations

from typing import Callable, Hashable, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.graphs.nested import bytes_of
from fusedops.networks import offloading
from fusedops.ops.packing import Packed

# A comparison may need memory for one more piece. It may be this share of the tensors, or of all that the call needs.
_SHARE_OF_TENSORS, _SHARE_OF_NEED = 1 / 8, 1 / 16


def pieces_for(tensors: Sequence[Tensor], need: int) -> list[list[int]]:
    """Their indices, in groups that are each packed into one buffer. `need` is the call's, in bytes."""
    most = max(_SHARE_OF_TENSORS * bytes_of(tensors), _SHARE_OF_NEED * need)
    pieces: list[list[int]] = []
    last: dict[Hashable, tuple[list[int], int]] = {}
    # By size, so that biases share a piece. One strided tensor would keep a whole piece from the kernel.
    for index, tensor in sorted(enumerate(tensors), key=lambda pair: pair[1].numel()):
        size, kind = bytes_of(tensor), (tensor.dtype, tensor.is_contiguous())
        piece, filled = last.get(kind, ([], 0))
        if not piece or filled + size > most:
            piece, filled = [], 0
            pieces.append(piece)
        piece.append(index)
        last[kind] = piece, filled + size
    return pieces


class Snapshot:
    def __init__(self, tensors: list[Tensor], pieces: list[list[int]]) -> None:
        self._live, self._pieces, self._device = tensors, pieces, tensors[0].device
        self._likes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._marks = self._present_marks()
        self._copies: list[Packed] = []
        self._is_on_host = False
        self.take()
        self.size = bytes_of([copy.bits for copy in self._copies])

    def take(self) -> None:
        """It does nothing if the copy is there."""
        if not self._copies:
            self._copies = [Packed(list(map(self._live.__getitem__, piece))) for piece in self._pieces]
            self._is_on_host = False

    def drop(self) -> None:
        """Only if no value has changed. Take it again before the program can change one."""
        self._copies = []

    def _present_marks(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor._version) for tensor in self._live]

    def has_visible_change(self) -> bool:
        """Whether a tensor has been moved, or edited in a way that autograd notices."""
        return self._present_marks() != self._marks

    def start_comparison(self) -> Callable[[], bool]:
        """For tensors with no visible change. The result waits for the answer, and tells whether any value has changed.
        Queue the backward pass before calling it, and the GPU does not idle."""
        differs = torch.zeros((), dtype=torch.bool, device=self._device)
        for copy in self._copies:
            copy.compare(differs)
        if not differs.is_cuda:
            return lambda: bool(differs)
        on_host, arrived = differs.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(differs.device))

        def answer() -> bool:
            arrived.synchronize()
            return bool(on_host)

        return answer

    def move_to_host(self) -> None:
        """Each piece comes back when it is read."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # It may have been made on another stream.
        if not self._is_on_host:
            for copy in self._copies:
                copy.bits = offloading.to_host(copy.bits)
            self._is_on_host = True

    def old_values(self) -> list[Tensor]:
        values = {}
        for piece, copy in zip(self._pieces, self._copies):
            shapes, dtype = [self._likes[index][0] for index in piece], self._likes[piece[0]][1]
            parts = copy.bits.to(self._device).view(dtype).split([shape.numel() for shape in shapes])
            values.update({index: part.view(shape).clone() for index, part, shape in zip(piece, parts, shapes)})
        return [values[index] for index in range(len(values))]

    def repeat_changes(self, copies: Sequence[Tensor]) -> None:
        """Do to each of the old values what the program has done to its tensor. A forward pass on them has then kept,
        or lost, just what the author's own would have, and autograd objects in just the same cases."""
        for copy, live, (address, version) in zip(copies, self._live, self._marks):
            if live.data_ptr() == address and live.shape == copy.shape:
                copy.data.copy_(live.data)
            elif live.data_ptr():  # FSDP frees the memory of weights that it will gather again.
                copy.data = live.data
            if live._version != version:
                _compat.bump_versions([copy])
