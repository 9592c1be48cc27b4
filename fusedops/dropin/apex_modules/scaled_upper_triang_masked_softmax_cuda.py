"""scaled_upper_triang_masked_softmax_cuda, for causal attention. Its scores are [batch * heads, queries, keys]."""

from __future__ import annotations

from typing import SupportsFloat

from torch import Tensor

from fusedops.ops import softmax
from fusedops.ops.arguments import ArgumentError

__all__ = ["backward", "forward"]


def _as_one_batch(x: Tensor, name: str) -> Tensor:
    softmax.check_scores(x, name, axes=3)
    if x.shape[1] != x.shape[2]:
        raise ArgumentError(
            f"{name} must have as many queries as keys, got {list(x.shape)}. Give scaled_masked_softmax_cuda a mask."
        )
    return x[None]


def forward(input: Tensor, scale_factor: SupportsFloat) -> Tensor:
    y = softmax.forward(_as_one_batch(input, "the input"), None, softmax.Settings(float(scale_factor), causal=True))
    return y.squeeze_(0)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: SupportsFloat) -> Tensor:
    dy, y = _as_one_batch(output_grads, "the gradient"), _as_one_batch(softmax_results, "the softmax's result")
    return softmax.backward(dy, y, softmax.Settings(float(scale_factor), causal=True)).squeeze_(0)
