"""scaled_masked_softmax_cuda. Megatron calls it inside its own autograd, with the scale as a tensor on the CPU."""

from __future__ import annotations

from typing import SupportsFloat

from torch import Tensor

from fusedops.ops import softmax

__all__ = ["backward", "forward", "get_batch_per_block"]


def forward(input: Tensor, mask: Tensor | None, scale_factor: SupportsFloat) -> Tensor:
    return softmax.forward(input, mask, softmax.Settings(float(scale_factor), causal=False))


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: SupportsFloat) -> Tensor:
    return softmax.backward(output_grads, softmax_results, softmax.Settings(float(scale_factor), causal=False))


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """Callers fuse only if this divides their number of rows. Our kernels take any number."""
    return 1
