"""A discriminator's bias and activation, in one pass with the blur or the residual sum that follows them.

The backward passes keep only two bits of each activation, which makes room for the rest that an accelerated call holds.
"""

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
from fusedops.ops.training.styled_act import add_and_clamp
from fusedops.ops.upfirdn2d import upfirdn2d

_LAYOUT = torch.channels_last
# A strip reads three rows more than it writes, so tall ones waste less. Short ones give enough threads to fill the GPU.
_STRIP_ROWS = (32, 16, 8, 4)
_THREADS = 1024  # For each multiprocessor.


class _Pass(enum.IntEnum):
    """csrc/residual_block/residual_block.h has the formulas."""

    BLUR = 0
    BLUR_GRADIENT = 1
    SUM = 2
    GRADIENT = 3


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
    kind: _Pass,
    x: Tensor,
    leak: Leak,
    signs: Tensor | None,
    bias: Tensor | None = None,
    blur: Tensor | None = None,
    other: Tensor | None = None,
    wants_sums: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result, and if wanted its sum for each channel."""
    batch, channels = x.shape[:2]
    size = [side - (kind is _Pass.BLUR_GRADIENT) for side in x.shape[2:]]  # That of u.
    height, width = (side + (kind is _Pass.BLUR) for side in size)
    y = torch.empty((batch, channels, height, width), dtype=x.dtype, device=x.device, memory_format=_LAYOUT)
    pairs, enough = batch * -(-width // 2), _THREADS * _native.processors(x)
    rows = next((rows for rows in _STRIP_ROWS if pairs * channels // GROUP * height // rows >= enough), _STRIP_ROWS[-1])
    sums = x.new_empty((pairs * -(-height // rows), channels), dtype=torch.float32) if wants_sums else None
    images = y, aligned(x, _LAYOUT), None if other is None else aligned(other, _LAYOUT)
    shape, numbers = (batch, channels, *size), (leak.slope, leak.gain, as_clamp(leak.clamp), rows)
    _native.launch(
        "residual_block", x, *images, _native.DTYPES[x.dtype], kind, *shape, bias, blur, *numbers, sums, signs
    )
    return y, None if sums is None else sums.sum(0)


def _empty_signs(u: Tensor, bias: Tensor | None) -> Tensor | None:
    batch, channels, height, width = u.shape
    if not needs_gradient([u, bias]):
        return None
    return u.new_empty((batch, height, width, channels // GROUP), dtype=torch.int16)


def _has_bit(signs: Tensor, first: int) -> Tensor:
    """In the shape of u."""
    places = torch.arange(first, first + GROUP, dtype=signs.dtype, device=signs.device)
    return (signs[..., None] >> places & 1).bool().flatten(3).permute(0, 3, 1, 2)


def _gradients(dy: Tensor, signs: Tensor, blur: Tensor | None, leak: Leak, wants_bias: bool) -> Tensors:
    """For u and the bias. They can be differentiated again."""
    if reaches_kernel([dy]):
        gradients: Tensors = _Gradient.apply(dy, signs, blur, leak, wants_bias)
        return gradients
    dy = dy if blur is None else upfirdn2d(dy, blur, padding=1, flip_filter=True)
    du = torch.where(_has_bit(signs, 0), dy * leak.gain, dy * (leak.slope * leak.gain))
    du = du if leak.clamp is None else du.masked_fill(_has_bit(signs, GROUP), 0)
    return du, du.sum([0, 2, 3], dtype=torch.float32) if wants_bias else None


class _Gradient(torch.autograd.Function):
    """It is linear in dy, and the signs only choose the activation's slope. So R1 need not keep dy."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, signs: Tensor, blur: Tensor | None, leak: Leak, wants_bias: bool) -> Tensors:
        ctx.save_for_backward(signs, blur)
        ctx.set_materialize_grads(False)
        kind = _Pass.GRADIENT if blur is None else _Pass.BLUR_GRADIENT
        du, d_bias = _launch(kind, dy, leak, signs, blur=blur, wants_sums=wants_bias)
        ctx.leak, ctx.shape, ctx.dtype = leak, du.shape, du.dtype
        return du, d_bias

    @staticmethod
    def backward(ctx: Any, ddu: Tensor | None, dd_bias: Tensor | None) -> Tensors:
        signs, blur = ctx.saved_tensors
        total = signs.new_zeros(ctx.shape, dtype=ctx.dtype) if ddu is None else ddu
        total = total if dd_bias is None else total + dd_bias.to(ctx.dtype)[:, None, None]
        passed, _ = _gradients(total, signs, None, ctx.leak, wants_bias=False)
        assert passed is not None
        return passed if blur is None else upfirdn2d(passed, blur, padding=2), None, None, None, None


class _Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, bias: Tensor | None, blur: Tensor, leak: Leak, signs: Tensor | None) -> Tensor:
        ctx.save_for_backward(signs, blur)
        ctx.leak = leak
        return _launch(_Pass.BLUR, u, leak, signs, bias, blur)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        signs, blur = ctx.saved_tensors
        return (*_gradients(dy, signs, blur, ctx.leak, ctx.needs_input_grad[1]), None, None, None)


def activate_and_blur(u: Tensor, bias: Tensor | None, blur: Tensor, leak: Leak) -> Tensor:
    """The blur is padded by 2."""
    if not (reaches_kernel((u, bias, blur)) and _fits(u, bias, blur)):
        return upfirdn2d(activate(u, bias, leak), blur, padding=2)
    y: Tensor = _Blur.apply(u, bias, blur, leak, _empty_signs(u, bias))
    return y


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, bias: Tensor | None, other: Tensor, leak: Leak, signs: Tensor | None) -> Tensor:
        ctx.save_for_backward(signs)
        ctx.leak = leak if bias_act.plugin_masks_gradient(leak.clamp, u.dtype) else leak._replace(clamp=None)
        return _launch(_Pass.SUM, u, leak, signs, bias, other=other)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        (signs,) = ctx.saved_tensors
        own = (None, None) if signs is None else _gradients(dy, signs, None, ctx.leak, ctx.needs_input_grad[1])
        return (*own, dy, None, None)


def activate_and_add(u: Tensor, bias: Tensor | None, other: Tensor, leak: Leak) -> Tensor:
    """As in NVIDIA's plugin, the gradient passes a clamp that u's dtype rounds down, such as 256 / sqrt(2)."""
    if reaches_kernel((u, bias, other)) and (other.shape, other.dtype) == (u.shape, u.dtype) and _fits(u, bias, None):
        y: Tensor = _Sum.apply(u, bias, other, leak, _empty_signs(u, bias))
        return y
    if bias_act.plugin_masks_gradient(leak.clamp, u.dtype):
        return activate(u, bias, leak) + other
    return add_and_clamp(activate(u, bias, leak._replace(clamp=None)), None, leak.clamp) + other
