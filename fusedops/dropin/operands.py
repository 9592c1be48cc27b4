"""How the compiled extensions' callers pass optional tensors."""

from __future__ import annotations

from torch import Tensor

from fusedops.ops.arguments import ArgumentError, check_memory


def companion(tensor: Tensor, name: str, x: Tensor) -> Tensor | None:
    """Return a tensor that must match x element for element, or None for the empty one that stands for "absent"."""
    if tensor.numel() == 0:
        return None
    if tensor.shape != x.shape or tensor.dtype is not x.dtype or tensor.device != x.device:
        raise ArgumentError(
            f"{name} must be empty or match x ({x.dtype} {list(x.shape)} on {x.device}), "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
        )
    check_memory(tensor, name)
    return tensor
