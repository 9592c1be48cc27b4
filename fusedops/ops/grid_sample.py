"""Bilinear sampling that can be differentiated twice on every torch. The kernels are torch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedops._compat import grid_sample_backward, is_autocasting
from fusedops.ops.arguments import ArgumentError, check_image, check_input, widen


def _grid_gradient(dy: Tensor, x: Tensor, grid: Tensor) -> Tensor:
    """torch's own has no derivative on most versions and devices. If one may be wanted, this uses standard ops."""
    if not torch.is_grad_enabled():
        return grid_sample_backward(dy, x, grid, 1)
    batch, channels, height, width = x.shape
    sizes = widen(grid).new_tensor([width, height])
    position = ((widen(grid) + 1) * sizes - 1) / 2
    corner = position.detach().floor()
    across, down = (position - corner).unbind(-1)

    def pull(right: int, below: int) -> Tensor:
        """The sum over channels of dy times one of the four neighbouring pixels."""
        column, row = corner[..., 0] + right, corner[..., 1] + below
        outside = ~((column >= 0) & (column < width) & (row >= 0) & (row < height))
        index = (row.long() * width + column.long()).masked_fill(outside, 0).flatten(1)[:, None]
        pixels = x.flatten(2).gather(2, index.expand(batch, channels, index.shape[2])).reshape(dy.shape)
        return (widen(pixels).masked_fill(outside[:, None], 0) * dy).sum(1)

    top_left, top_right, low_left, low_right = pull(0, 0), pull(1, 0), pull(0, 1), pull(1, 1)
    along_x = (top_right - top_left) * (1 - down) + (low_right - low_left) * down
    along_y = (low_left - top_left) * (1 - across) + (low_right - top_right) * across
    return (torch.stack([along_x, along_y], -1) * (sizes / 2)).to(grid.dtype)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(x, grid)
        return functional.grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, grid = ctx.saved_tensors
        dx = _Scatter.apply(dy, x.detach(), grid) if ctx.needs_input_grad[0] else None
        return dx, _grid_gradient(dy, x, grid) if ctx.needs_input_grad[1] else None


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
        return d_dy, None, _grid_gradient(dy, ddx, grid) if ctx.needs_input_grad[2] else None


def grid_sample(input: Tensor, grid: Tensor) -> Tensor:
    """torch's grid_sample (2-D, bilinear, zero padding, align_corners=False), with derivatives of every order."""
    check_image(input)
    check_input(grid, "grid")
    if grid.dim() != 4 or grid.shape[0] != input.shape[0] or grid.shape[3] != 2:
        raise ArgumentError(f"grid must have the shape [{input.shape[0]}, H, W, 2], got {list(grid.shape)}.")
    # Autocast would widen them inside the function, where the backward pass could not see it.
    dtype = torch.promote_types(input.dtype, grid.dtype)
    dtype = torch.promote_types(dtype, torch.float32) if is_autocasting() else dtype
    y: Tensor = _Sample.apply(input.to(dtype), grid.to(dtype))
    return y
