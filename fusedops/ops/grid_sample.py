"""Bilinear sampling that can be differentiated twice on every torch. The kernels are torch's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedops._compat import grid_sample_backward, is_autocasting
from fusedops.ops.arguments import ArgumentError, check_image, check_input


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(x, grid)
        return functional.grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, grid = ctx.saved_tensors
        dx = _Scatter.apply(dy, x.detach(), grid) if ctx.needs_input_grad[0] else None
        # Left to torch, so that differentiating this once more works or fails as it does there.
        return dx, grid_sample_backward(dy, x, grid, 1) if ctx.needs_input_grad[1] else None


class _Scatter(torch.autograd.Function):
    """The transpose of sampling. Sampling is linear in x, so `like` gives only a shape."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, like: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(dy if grid.requires_grad else None, grid)
        return grid_sample_backward(dy, like, grid, 0)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
        dy, grid = ctx.saved_tensors
        d_dy = _Sample.apply(ddx, grid) if ctx.needs_input_grad[0] else None
        return d_dy, None, grid_sample_backward(dy, ddx, grid, 1) if ctx.needs_input_grad[2] else None


def grid_sample(input: Tensor, grid: Tensor) -> Tensor:
    """torch's grid_sample (2-D, bilinear, zero padding, align_corners=False), with any derivative for `input`."""
    check_image(input)
    check_input(grid, "grid")
    if grid.dim() != 4 or grid.shape[0] != input.shape[0] or grid.shape[3] != 2:
        raise ArgumentError(f"grid must have the shape [{input.shape[0]}, H, W, 2], got {list(grid.shape)}.")
    # Autocast would widen them inside the function, where the backward pass could not see it.
    dtype = torch.promote_types(input.dtype, grid.dtype)
    dtype = torch.promote_types(dtype, torch.float32) if is_autocasting() else dtype
    y: Tensor = _Sample.apply(input.to(dtype), grid.to(dtype))
    return y
