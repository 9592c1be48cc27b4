from __future__ import annotations

import math
from typing import Iterable

import torch
from torch import Tensor

from fusedops._compat import bump_versions
from fusedops.ops.arguments import check_memory, check_writable, widen
from fusedops.ops.multi_tensor import apply, measure, rules
from fusedops.optim._base import buckets


def total_norm(tensors: list[Tensor], norm_type: float = 2.0) -> Tensor:
    """Over tensors of any devices and dtypes, as one number on the first one's device."""
    if norm_type == 2:
        parts = [measure(rules.Norm(), [bucket])[1] for bucket in buckets(tensors)]
    else:
        for tensor in tensors:
            check_memory(tensor, "each gradient")
        parts = [widen(tensor).norm(norm_type).reshape(1) for tensor in tensors if tensor.numel()]
    if len(parts) <= 1:
        return parts[0].reshape(()) if parts else torch.zeros(())
    dtype = torch.float64 if any(part.dtype is torch.float64 for part in parts) else torch.float32
    joined = torch.cat([part.to(tensors[0].device, dtype) for part in parts])
    total: Tensor = joined.max() if norm_type == math.inf else joined.norm(norm_type)
    return total


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their joint norm is at most `max_norm`, and return the norm before that.

    `foreach` chooses between torch's two ways to the same result. Here the lists are always fused.
    """
    grads = [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]
    if any(grad.is_sparse for grad in grads):
        raise RuntimeError("clip_grad_norm_ needs dense gradients, got a sparse one. Use torch.nn.utils for it.")
    for grad in grads:
        check_writable(grad, "each gradient")
    total = total_norm(grads, float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} for gradients is non-finite, so it cannot be clipped.")
    rule = rules.Scale((max_norm / (total + 1e-6)).clamp(max=1))
    for bucket in buckets(grads):
        apply(rule, [bucket, bucket])
    bump_versions(grads)
    return total
