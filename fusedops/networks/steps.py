"""What a step may return.

A step is the fused form of a method. It takes the method's arguments, with a twin for `self`. If it cannot do what the
method would, it returns `AsWritten` before doing anything, or raises `Unusual` at any time, which leaves
the whole call to the author's code. Within a chain, a `Deferred` may stand for any tensor.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor


class AsWritten:
    """Leaves a call to the author's code."""

    def __init__(self, reason: str, culprit: object = None) -> None:
        """`culprit` is the function that differs, if one does."""
        self.reason, self.culprit = reason, culprit


class Unusual(Exception):
    """The reason why calls with a signature run as written."""


OTHER_ARGUMENTS = AsWritten("its settings, arguments or memory layout have no fused form")
UNKNOWN_PART = AsWritten("one of its layers is of another kind than fusedops expects there")
NO_TENSOR_CORES = AsWritten("its convolution cannot use tensor cores; in float32 they need TF32")


class Deferred:
    """A result whose last pass has not run, because the next step may fuse that with its own first one."""

    def tensor(self) -> Tensor:
        """What the author's code would have here."""
        raise NotImplementedError


def finish(value: Any) -> Any:
    """Turn whatever a step has returned into tensors."""
    if type(value) is tuple:
        return tuple(map(finish, value))
    return value.tensor() if isinstance(value, Deferred) else value


def is_contiguous(tensor: Tensor) -> bool:
    """With one channel or one pixel, torch says that of a channels-last tensor too, but gives results its layout."""
    if tensor.dim() != 4:
        return tensor.is_contiguous()
    _, _, height, width = tensor.shape
    return tensor.is_contiguous() and tensor.stride()[1:] == (height * width, width, 1)
