"""fused_weight_gradient_mlp_cuda, with which Megatron adds a linear layer's weight gradient to its `main_grad`."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops._compat import add_wide_product, without_autocast
from fusedops.ops.arguments import ArgumentError, check_input

__all__ = ["wgrad_gemm_accum_fp16", "wgrad_gemm_accum_fp32"]


def _accumulate(x: Tensor, dy: Tensor, total: Tensor, dtype: torch.dtype) -> None:
    """total += dy^T x, where all axes of x and dy but the last count as rows."""
    for name, tensor in (("input", x), ("d_output", dy), ("d_weight", total)):
        check_input(tensor, name)
    if not x.dim() or x.shape[:-1] != dy.shape[:-1] or total.shape != (*dy.shape[-1:], *x.shape[-1:]):
        found = ", ".join(str(list(tensor.shape)) for tensor in (x, dy, total))
        raise ArgumentError(f"input, d_output and d_weight must be [..., I], [..., O] and [O, I], got {found}.")
    if dy.dtype is not x.dtype or total.dtype is not dtype:
        raise ArgumentError(f"d_output and d_weight must be {x.dtype} and {dtype}, got {dy.dtype} and {total.dtype}.")
    if x.numel() and dy.numel():
        rows, gradients = (tensor.detach().reshape(-1, tensor.shape[-1]) for tensor in (x, dy))
        with without_autocast(x):
            add_wide_product(total.detach(), gradients.t(), rows)


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    _accumulate(input, d_output, d_weight, torch.float32)


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """For bfloat16 too."""
    _accumulate(input, d_output, d_weight, input.dtype)
