"""The plugins of rosinality's stylegan2-pytorch and its many copies, called inside their wrappers' own autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._log import warn
from fusedops.dropin.operands import companion
from fusedops.ops import bias_act as bias_act_op
from fusedops.ops import upfirdn2d as upfirdn2d_op
from fusedops.ops.arguments import ArgumentError, as_bias, as_parameter, check_input
from fusedops.ops.replay import replayed


@replayed(tensors=3)
def fused_bias_act(
    input: Tensor, bias: Tensor, refer: Tensor, act: int, grad: int, alpha: float, scale: float
) -> Tensor:
    check_input(input, "input")
    x = input.contiguous()
    if grad == 2 and act in (bias_act_op.LINEAR, bias_act_op.LRELU):
        return torch.zeros_like(x)
    b = as_bias(bias if bias.dim() == 1 else bias.reshape(-1), x, 1) if bias.numel() else None
    # Upstream has only these two branches, and treats every other request as linear.
    leaky = act == bias_act_op.LRELU and grad in (0, 1)
    activation, order = (bias_act_op.LRELU, grad) if leaky else (bias_act_op.LINEAR, 0)
    ref = companion(refer, "refer", x) if order else None
    ref = None if ref is None else ref.contiguous()
    formula = bias_act_op.Formula(activation, order, True, 1.0, alpha, scale, -1.0, False)
    return bias_act_op.evaluate(x, ref, None, b, 1, None, formula)[0]


def upfirdn2d(input: Tensor, kernel: Tensor, *geometry: Any) -> Tensor:
    if getattr(kernel, "requires_grad", False):
        warn("This repository's upfirdn2d gives its kernel no gradient. To train one, call fusedops.upfirdn2d.")
    return _upfirdn2d(input, kernel, *geometry)


@replayed(tensors=2)
def _upfirdn2d(
    input: Tensor,
    kernel: Tensor,
    up_x: int,
    up_y: int,
    down_x: int,
    down_y: int,
    pad_x0: int,
    pad_x1: int,
    pad_y0: int,
    pad_y1: int,
) -> Tensor:
    check_input(input, "input")
    if input.dim() != 4:
        raise ArgumentError(f"input must have the shape [major, H, W, minor], got {list(input.shape)}.")
    resampling = upfirdn2d_op.Resampling(up_x, up_y, down_x, down_y, pad_x0, pad_x1, pad_y0, pad_y1, False, 1.0)
    y = upfirdn2d_op.evaluate(input.permute(0, 3, 1, 2), as_parameter(kernel, "the kernel", input), resampling)
    return y.permute(0, 2, 3, 1).contiguous()
