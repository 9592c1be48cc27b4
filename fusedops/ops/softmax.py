"""Attention's scaled and masked softmax, for Megatron's own autograd. csrc/softmax/softmax.h has the formulas."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops import _native
from fusedops.ops.arguments import ArgumentError, ArgumentTypeError, aligned, check_input, check_memory
from fusedops.ops.routes import takes_kernel


class Settings(NamedTuple):
    scale: float
    causal: bool


def _future(x: Tensor) -> Tensor:
    queries, keys = (torch.arange(size, device=x.device) for size in x.shape[2:])
    return keys > queries[:, None]


def reference(x: Tensor, mask: Tensor | None, s: Settings) -> Tensor:
    scores = x.float() * s.scale
    if mask is not None:
        scores = scores.masked_fill(mask != 0, -math.inf)
    if s.causal:
        scores = scores.masked_fill(_future(x), -math.inf)
    is_empty = (scores == -math.inf).all(3, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0).to(x.dtype)


def backward_reference(dy: Tensor, y: Tensor, s: Settings) -> Tensor:
    g, p = (t.float().masked_fill(_future(y), 0) if s.causal else t.float() for t in (dy, y))
    return (s.scale * p * (g - (p * g).sum(3, keepdim=True))).to(y.dtype)


def _launch(name: str, x: Tensor, other: tuple[object, ...], s: Settings) -> Tensor:
    result = x.new_empty(x.shape)
    if x.numel():
        _native.launch(name, x, result, aligned(x), *other, _native.DTYPES[x.dtype], *x.shape, *s)
    return result


def check_scores(x: Tensor, name: str, axes: int = 4) -> None:
    check_input(x, name)
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise ArgumentTypeError(f"{name} must be float16 or bfloat16, got {x.dtype}. Use torch.softmax for that.")
    if x.dim() != axes:
        raise ArgumentError(
            f"{name} must have {axes} axes, of which the last are queries and keys, got {list(x.shape)}."
        )


def _check_mask(mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.uint8):
        found = getattr(mask, "dtype", type(mask).__name__)
        raise ArgumentTypeError(f"the mask must be a tensor of bool or uint8, true for the keys left out, got {found}.")
    check_memory(mask, "the mask")
    if mask.device != x.device or mask.shape not in [(batch, 1, *x.shape[2:]) for batch in (1, len(x))]:
        raise ArgumentError(
            f"the mask must be [{len(x)} or 1, 1, {x.shape[2]}, {x.shape[3]}] on {x.device}, "
            f"got {list(mask.shape)} on {mask.device}."
        )


def forward(x: Tensor, mask: Tensor | None, s: Settings) -> Tensor:
    check_scores(x, "the input")
    if mask is not None:
        _check_mask(mask, x)
    if not takes_kernel((x, mask)):
        return reference(x, mask, s)
    return _launch("softmax", x, (None, False) if mask is None else (mask.contiguous(), len(mask) == 1), s)


def backward(dy: Tensor, y: Tensor, s: Settings) -> Tensor:
    check_scores(y, "the softmax's result")
    check_input(dy, "the gradient")
    wanted, found = ((t.dtype, list(t.shape), t.device) for t in (y, dy))
    if found != wanted:
        raise ArgumentError("the gradient must be {} {} on {}, got {} {} on {}.".format(*wanted, *found))
    return _launch("softmax_backward", dy, (aligned(y),), s) if takes_kernel((dy, y)) else backward_reference(dy, y, s)
