"""Keeps the first feature maps that autograd saves on the host, until a backward pass reads them. It reads those last.

torch's `save_on_cpu` moves every tensor, which takes seconds.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Hashable, Iterator

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusedops import _compat

_LEAST_SIDE = 8  # Of a feature map. A smaller tensor may be a filter.


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _is_feature_map(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or _compat.is_symbolic_zero(tensor)
    return tensor.dim() == 4 and tensor.shape[3] >= _LEAST_SIDE and not is_lazy


def _contents(tensor: Tensor) -> Hashable:
    """The same for all views of a storage, until one of them is edited."""
    return StorageWeakRef(tensor.untyped_storage()), tensor._version


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        # dropin/repairs/convolution.py refers weakly to a filter, and to a grouped convolution's view of its input. Any
        # other tensor may be the result of the node that saves it, and the two would keep each other alive.
        is_referred_to = tensor._base is not None or not _is_feature_map(tensor)
        self.tensor = tensor if is_referred_to else tensor.detach()


class _Moved:
    def __init__(self, tensor: Tensor, storage_on_host: Tensor) -> None:
        self.storage_on_host, self.dtype, self.device = storage_on_host, tensor.dtype, tensor.device
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()


class _Offloader:
    def __init__(self, amount: int) -> None:
        self._left = amount
        # Several nodes save one storage, and a backward pass that builds a graph saves it again.
        self._on_host: dict[Hashable, Tensor] = {}
        self.kept: weakref.WeakSet[_Kept] = weakref.WeakSet()

    def pack(self, tensor: Tensor) -> _Kept | _Moved:
        if _is_feature_map(tensor):
            contents, size = _contents(tensor), _compat.storage_bytes(tensor)
            if contents not in self._on_host and size <= self._left:
                self._left -= size
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self._on_host[contents] = to_host(whole)
            if contents in self._on_host:
                return _Moved(tensor, self._on_host[contents])
        kept = _Kept(tensor)
        self.kept.add(kept)
        return kept

    def unpack(self, saved: _Kept | _Moved) -> Tensor:
        if isinstance(saved, _Kept):
            return saved.tensor
        storage = saved.storage_on_host.to(saved.device, copy=True).untyped_storage()
        tensor = torch.empty(0, dtype=saved.dtype, device=saved.device).set_(storage, *saved.geometry)
        self._on_host[_contents(tensor)] = saved.storage_on_host
        return tensor


@contextlib.contextmanager
def saving_on_host(amount: int) -> Iterator[None]:
    """Up to this many bytes. The backward passes must be within the block too."""
    offloader = _Offloader(amount)
    try:
        with torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack):
            yield
    finally:
        for kept in offloader.kept:
            del kept.tensor  # No backward pass has reached its node, which may be its own.
