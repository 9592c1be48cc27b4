"""A copy of a call's inputs, which tells at the backward pass whether the program has changed them since.

Version counters do not: a write through `.data`, or a fused optimizer's step, leaves them as they were.
"""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from fusedops import _compat
from fusedops.graphs.nested import bytes_of
from fusedops.networks import offloading

# A comparison needs memory for one more piece. It may be this share of the tensors, or of all that the call needs.
_SHARE_OF_TENSORS, _SHARE_OF_NEED = 1 / 8, 1 / 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def pieces_for(tensors: Sequence[Tensor], need: int) -> list[list[int]]:
    """Their indices, in groups that are each copied by one concatenation. `need` is the call's, in bytes."""
    most = max(_SHARE_OF_TENSORS * bytes_of(tensors), _SHARE_OF_NEED * need)
    pieces: list[list[int]] = []
    last: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        size = bytes_of(tensor)
        piece, filled = last.get(tensor.dtype, ([], 0))
        if not piece or filled + size > most:
            piece, filled = [], 0
            pieces.append(piece)
        piece.append(index)
        last[tensor.dtype] = piece, filled + size
    return pieces


def _bits(tensors: list[Tensor]) -> Tensor:
    """As integers, so that NaN equals itself. For a single tensor it may be a view."""
    flat: Tensor = _flatten_dense_tensors(tensors)
    return flat.detach().view(_INTEGERS[flat.element_size()])


class Snapshot:
    def __init__(self, tensors: list[Tensor], pieces: list[list[int]]) -> None:
        self._live, self._pieces, self._device = tensors, pieces, tensors[0].device
        self._likes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._marks = self._present_marks()
        self._copies: list[Tensor] = []
        self._is_on_host = False
        self.take()
        self.size = bytes_of(self._copies)

    def take(self) -> None:
        """It does nothing if the copy is there."""
        if not self._copies:
            made = zip(self._pieces, map(self._present_bits, self._pieces))
            self._copies = [bits.clone() if len(piece) == 1 else bits for piece, bits in made]
            self._is_on_host = False

    def drop(self) -> None:
        """Only if no value has changed. Take it again before the program can change one."""
        self._copies = []

    def _present_marks(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor._version) for tensor in self._live]

    def _present_bits(self, piece: list[int]) -> Tensor:
        with torch.no_grad():
            return _bits([self._live[index] for index in piece])

    def _differs(self, piece: list[int], copy: Tensor) -> Tensor:
        return torch.ne(self._present_bits(piece), copy.to(self._device)).any()

    def has_visible_change(self) -> bool:
        """Whether a tensor has been moved, or edited in a way that autograd notices."""
        return self._present_marks() != self._marks

    def start_comparison(self) -> Callable[[], bool]:
        """The result waits for the answer, and tells whether any value has changed. Queue the backward pass before
        calling it, and the GPU does not idle."""
        differs = torch.stack([self._differs(piece, copy) for piece, copy in zip(self._pieces, self._copies)]).any()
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
            self._copies, self._is_on_host = list(map(offloading.to_host, self._copies)), True

    def old_values(self) -> list[Tensor]:
        values = {}
        for piece, copy in zip(self._pieces, self._copies):
            shapes, dtype = [self._likes[index][0] for index in piece], self._likes[piece[0]][1]
            parts = copy.to(self._device).view(dtype).split([shape.numel() for shape in shapes])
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
