"""Keeps the bits of many tensors in one buffer, and tells later whether they have changed. Needs torch 2.0.

torch's concatenation makes a view of each tensor, and its comparison a second copy. For a network's weights that takes
a tenth of a training iteration, so contiguous float32 tensors take a kernel.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from fusedops import _native

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def _reference(tensors: list[Tensor]) -> Tensor:
    """For a single tensor it may be a view."""
    with torch.no_grad():
        flat: Tensor = _flatten_dense_tensors(tensors)
    return flat.detach().view(_INTEGERS[flat.element_size()])


def _are_contiguous(tensors: list[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors))


class Packed:
    """Of tensors with one dtype and device. `bits` has them end to end, as integers, so that NaN equals itself."""

    def __init__(self, tensors: list[Tensor]) -> None:
        first = tensors[0]
        is_suited = first.dtype is torch.float32 and _native.serves(first) and _are_contiguous(tensors)
        self._tensors, self._table = tensors, _native.tabulate([tensors]) if is_suited else None
        if self._table is None:
            self.bits = _reference(tensors).clone() if len(tensors) == 1 else _reference(tensors)
        else:
            self.bits = first.new_empty(sum(map(Tensor.numel, tensors)), dtype=torch.int32)
            _native.launch("pack", first, self.bits, None, self._table[0])

    def compare(self, differs: Tensor) -> None:
        """Sets this bool if a value has changed. The tensors must lie where they did, but `bits` may be on the host."""
        bits = self.bits.to(differs.device)
        if self._table is None or not _are_contiguous(self._tensors):
            differs.logical_or_(torch.ne(_reference(self._tensors), bits).any())
        else:
            _native.launch("pack", differs, bits, differs, self._table[0])
