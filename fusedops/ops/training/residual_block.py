"""A discriminator's bias and activation, in one pass with the blur or the residual sum that follows them."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _native
from fusedops.ops import bias_act
from fusedops.ops.arguments import aligned, as_clamp
from fusedops.ops.routes import needs_gradient, reaches_kernel
from fusedops.ops.styled_act import GROUP, are_plain_floats
from fusedops.ops.training.gradients import Tensors
from fusedops.ops.upfirdn2d import upfirdn2d

_LAYOUT = torch.channels_last
# A strip reads three rows more than it writes, so tall ones waste less. Short ones give enough threads to fill the GPU.
_STRIP_ROWS = (32, 16, 8, 4)
_THREADS = 1024  # For each multiprocessor.


class _Pass(enum.IntEnum):
    """csrc/residual_block/residual_block.h has the formulas."""

    BLUR = 0
    GRADIENT = 1
    SUM = 2


class Leak(NamedTuple):
    """clamp(gain * lrelu(u + bias)). As in NVIDIA's kernels, a clamp turns NaN into its lower limit."""

    slope: float = 1.0
    gain: float = 1.0
    clamp: float | None = None

    def times(self, factor: float) -> Leak:
        return Leak(self.slope, self.gain * factor, self.clamp and self.clamp * factor)

    @property
    def formula(self) -> bias_act.Formula:
        return bias_act.make_formula("lrelu", *self)._replace(keep_nan=False)


def activate(u: Tensor, bias: Tensor | None, leak: Leak) -> Tensor:
    return bias_act.apply_formula("cuda", u, bias, 1, leak.formula)


def _fits(u: Tensor, bias: Tensor | None, blur: Tensor | None) -> bool:
    return (
        u.dtype in (torch.float16, torch.float32)
        and u.shape[1] % GROUP == 0
        and u.numel() > 0
        and are_plain_floats(u, [(bias, u.shape[1:2]), (blur, (4, 4))])
        and not needs_gradient([blur])
    )


def _launch(
    kind: _Pass, x: Tensor, other: Tensor | None, bias: Tensor | None, blur: Tensor | None, leak: Leak
) -> tuple[Tensor, Tensor | None]:
    """The result, and for GRADIENT the shares of the bias's gradient."""
    batch, channels, *size = shape = (x if other is None else other).shape
    height, width = (side + (kind is _Pass.BLUR) for side in size)
    y = torch.empty((batch, channels, height, width), dtype=x.dtype, device=x.device, memory_format=_LAYOUT)
    pairs, enough = batch * -(-width // 2), _THREADS * _native.processors(x)
    rows = next((rows for rows in _STRIP_ROWS if pairs * channels // GROUP * height // rows >= enough), _STRIP_ROWS[-1])
    sums = x.new_empty((pairs * -(-height // rows), channels), dtype=torch.float32) if kind is _Pass.GRADIENT else None
    images = y, aligned(x, _LAYOUT), None if other is None else aligned(other, _LAYOUT)
    numbers = leak.slope, leak.gain, as_clamp(leak.clamp), rows
    _native.launch("residual_block", x, *images, _native.DTYPES[x.dtype], kind, *shape, bias, blur, *numbers, sums)
    return y, sums


class _Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, bias: Tensor | None, blur: Tensor, leak: Leak) -> Tensor:
        ctx.save_for_backward(u, bias, blur)
        ctx.leak = leak
        return _launch(_Pass.BLUR, u, None, bias, blur, leak)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        u, bias, blur = ctx.saved_tensors
        if reaches_kernel([dy]):
            du, d_bias = _BlurGradient.apply(dy, u.detach(), bias if bias is None else bias.detach(), blur, ctx.leak)
        else:
            du, _ = bias_act.gradients_from_input(
                upfirdn2d(dy, blur, padding=1, flip_filter=True), u, bias, ctx.leak.formula
            )
            d_bias = du.sum([0, 2, 3], dtype=torch.float32)
        return du, d_bias if ctx.needs_input_grad[1] else None, None, None


class _BlurGradient(torch.autograd.Function):
    """It is linear in dy, and u only chooses the activation's slope. So R1 need not keep dy."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, u: Tensor, bias: Tensor | None, blur: Tensor, leak: Leak) -> Tensors:
        ctx.save_for_backward(u, bias, blur)
        ctx.set_materialize_grads(False)
        ctx.leak = leak
        du, sums = _launch(_Pass.GRADIENT, dy, u, bias, blur, leak)
        assert sums is not None
        return du, sums.sum(0)

    @staticmethod
    def backward(ctx: Any, ddu: Tensor | None, dd_bias: Tensor | None) -> Tensors:
        u, bias, blur = ctx.saved_tensors
        total = torch.zeros_like(u) if ddu is None else ddu
        total = total if dd_bias is None else total + dd_bias.to(u.dtype)[:, None, None]
        passed, _ = bias_act.gradients_from_input(total, u, bias, ctx.leak.formula)
        assert passed is not None
        return upfirdn2d(passed, blur, padding=2), None, None, None, None


def activate_and_blur(u: Tensor, bias: Tensor | None, blur: Tensor, leak: Leak) -> Tensor:
    """The blur is padded by 2."""
    if not (reaches_kernel((u, bias, blur)) and _fits(u, bias, blur)):
        return upfirdn2d(activate(u, bias, leak), blur, padding=2)
    y: Tensor = _Blur.apply(u, bias, blur, leak)
    return y


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, bias: Tensor | None, other: Tensor, leak: Leak) -> Tensor:
        ctx.save_for_backward(u, bias)
        ctx.leak = leak
        if (other.shape, other.dtype) == (u.shape, u.dtype) and _fits(u, bias, None):
            return _launch(_Pass.SUM, u, other, bias, None, leak)[0]
        return activate(u, bias, leak) + other

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        u, bias = ctx.saved_tensors
        leak = ctx.leak if bias_act.plugin_masks_gradient(ctx.leak.clamp, u.dtype) else ctx.leak._replace(clamp=None)
        return (*bias_act.gradients_from_input(dy, u, bias, leak.formula), dy, None)


def activate_and_add(u: Tensor, bias: Tensor | None, other: Tensor, leak: Leak) -> Tensor:
    """As in NVIDIA's plugin, the gradient passes a clamp that u's dtype rounds down, such as 256 / sqrt(2)."""
    y: Tensor = (
        _Sum.apply(u, bias, other, leak) if reaches_kernel((u, bias, other)) else activate(u, bias, leak) + other
    )
    return y
