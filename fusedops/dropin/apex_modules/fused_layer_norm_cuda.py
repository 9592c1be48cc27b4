"""fused_layer_norm_cuda. apex's wrappers call these inside their own autograd."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from fusedops.ops import layer_norm as op
from fusedops.ops.arguments import ArgumentError, check_input

__all__ = [
    "backward",
    "backward_affine",
    "forward",
    "forward_affine",
    "forward_affine_mixed_dtypes",
    "rms_backward",
    "rms_backward_affine",
    "rms_forward",
    "rms_forward_affine",
    "rms_forward_affine_mixed_dtypes",
]

Shape = Sequence[int]


def _forward(
    x: Tensor, shape: Shape, w: Tensor | None, b: Tensor | None, eps: float, rms: bool, like: Tensor
) -> list[Tensor]:
    settings = op.Settings(op.check(x, shape, w, b), eps, rms)
    return [result for result in op.forward(x, w, b, like.dtype, settings) if result is not None]


def _backward(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, z: Tensor, shape: Shape, w: Tensor | None, b: Tensor | None,
    eps: float, rms: bool, from_output: bool,
) -> list[Tensor]:  # fmt: skip
    settings = op.Settings(op.check(z, shape, w, b), eps, rms, from_output)
    check_input(dy, "the gradient")
    if dy.shape != z.shape or dy.device != z.device:
        raise ArgumentError(f"the gradient must be {list(z.shape)} on {z.device}, got {list(dy.shape)} on {dy.device}.")
    wanted = ((z.numel() // max(settings.width, 1),), invvar.dtype, z.device)
    statistics: list[Any] = [invvar] if rms or from_output else [invvar, mean]
    for statistic in statistics:
        found = None if statistic is None else (tuple(statistic.shape), statistic.dtype, statistic.device)
        if found != wanted or op.statistics_dtype(invvar) is not invvar.dtype:
            raise ArgumentError(f"mean and invvar must be those that the forward call returned, got {found}.")
        check_input(statistic, "mean and invvar")
    backward = op.backward
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (dy, z, w, b)):
        # The caller wants a second derivative, in which the statistics depend on the input too.
        if from_output:
            raise RuntimeError("A norm has no second derivative here with memory_efficient=True. Set it to False.")
        backward, (_, mean, invvar) = op.backward_reference, op.reference(z, None, None, z.dtype, settings)
    mean = None if rms or from_output else mean
    return [result for result in backward(dy, z, mean, invvar, w, b, settings) if result is not None]


def forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, None, None, eps, False, x)


def forward_affine(x: Tensor, shape: Shape, w: Tensor, b: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, w, b, eps, False, x)


def forward_affine_mixed_dtypes(x: Tensor, shape: Shape, w: Tensor, b: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, w, b, eps, False, w)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, None, None, eps, True, x)


def rms_forward_affine(x: Tensor, shape: Shape, w: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, w, None, eps, True, x)


def rms_forward_affine_mixed_dtypes(x: Tensor, shape: Shape, w: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, w, None, eps, True, w)


def backward(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, z: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return _backward(dy, mean, invvar, z, shape, None, None, eps, False, memory_efficient)[0]


def backward_affine(
    dy: Tensor, mean: Tensor | None, invvar: Tensor, z: Tensor, shape: Shape, w: Tensor, b: Tensor, eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:  # fmt: skip
    return _backward(dy, mean, invvar, z, shape, w, b, eps, False, memory_efficient)


def rms_backward(
    dy: Tensor, invvar: Tensor, z: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return _backward(dy, None, invvar, z, shape, None, None, eps, True, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor, invvar: Tensor, z: Tensor, shape: Shape, w: Tensor, eps: float, memory_efficient: bool = False
) -> list[Tensor]:
    return _backward(dy, None, invvar, z, shape, w, None, eps, True, memory_efficient)
