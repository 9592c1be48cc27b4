"""GroupNorm, an activation and a 3 x 3 convolution, whose operands may be float16. Images are channels-last.

Float16 has TF32's precision but not its range. So each operand is scaled until its norm is known, and the
Cauchy-Schwarz inequality then bounds every sum by 2**15:

- A normalized image has a norm that follows from its shape, once each channel is divided by |weight| + |bias|.
- A gradient is divided by the largest magnitude in each channel, and then in each image.
- The weights take over the channels' factors, and each of their rows is divided by its largest magnitude.

Values are then far above float16's least, and what underflows is below float32's rounding of a typical one.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import without_autocast
from fusedops.ops import group_norm, modulated_conv2d, upfirdn2d
from fusedops.ops.arguments import aligned
from fusedops.ops.routes import needs_gradient
from fusedops.ops.training.convolution import Rules, Site, W, X, Y, derivative

CHANNEL_MULTIPLE = 8  # What tensor cores take in float16.
_IMAGE_NORM, _ROW_NORM = 2.0**10, 2.0**5
_TAPS = 9
_LEAST_SIZE = 2.0**-110  # As in csrc/scaled_conv/scaled_conv.cu.
_LAST = torch.channels_last
_PLAIN_RULES = Rules(pairs_pixels=False)


class Features(NamedTuple):
    """The float32 image `values * scale + offset`, which is never stored."""

    node: Tensor  # Stands for it in autograd, and may have no memory.
    values: Tensor
    scale: Tensor | None = None  # [C]
    offset: Tensor | None = None  # [C], or [N, C] on the way to a norm.


class Filter(NamedTuple):
    taps: Tensor
    resampling: upfirdn2d.Resampling
    growth: float  # The sum of its magnitudes, with its gain. No norm grows by more.


class Norm(NamedTuple):
    """All that precedes a convolution. The activation's magnitude must not exceed its argument's."""

    settings: group_norm.Settings
    weight: Tensor  # [C] or [N, C]
    bias: Tensor
    largest: tuple[Tensor, Tensor]  # Each channel's weight and bias of the largest magnitude.
    mask: Tensor | None = None  # Dropout's.
    keep: float = 1
    filter: Filter | None = None

    @property
    def growth(self) -> float:
        return self.keep * (self.filter.growth if self.filter else 1)


class Scaled(NamedTuple):
    """conv(x, w) = scales * conv(x * gains, weights)"""

    weights: Tensor
    scales: Tensor
    gains: Tensor


def _readable(x: Tensor) -> Tensor:
    return aligned(x.float() if x.dtype is torch.bfloat16 else x, _LAST)


def features_of(x: Tensor) -> Features:
    return Features(x, _readable(x).detach())


def _scaled(w: Tensor, sizes: tuple[Tensor, Tensor | None], limit: float, is_transposed: bool = False) -> Scaled:
    outputs, inputs = (w.shape[1], w.shape[0]) if is_transposed else w.shape[:2]
    weights = torch.empty((outputs, inputs, 3, 3), dtype=torch.float16, device=w.device, memory_format=_LAST)
    made = Scaled(weights, w.new_empty(outputs), w.new_empty(inputs))
    limits = limit, _ROW_NORM / math.sqrt(_TAPS * inputs)
    _native.launch("scale_weights", w, *made, w, *sizes, outputs, inputs, is_transposed, *limits)
    return made


def scaled_for(w: Tensor, norm: Norm, shape: torch.Size) -> Scaled:
    """For images of this shape. Each |activation| is at most (|weight| + |bias|) * max(|h|, 1), and E[h**2] <= 1."""
    return _scaled(w, norm.largest, _IMAGE_NORM / (norm.growth * math.sqrt(2 * shape[1:].numel())))


def _combined(
    x: Features,
    dtype: torch.dtype,
    gain: float = 1,
    *,
    residual: Tensor | None = None,
    tail: Tensor | None = None,
    image_scale: Tensor | None = None,
) -> Tensor:
    values, extra = x.values, 0 if tail is None else tail.shape[1]
    batch, channels, height, width = values.shape
    y = torch.empty((batch, channels + extra, height, width), dtype=dtype, device=values.device, memory_format=_LAST)
    dtypes = [_native.DTYPES[t.dtype] for t in (y, values, y if residual is None else residual)]
    offset = None if x.offset is None else aligned(x.offset)
    sizes = batch, height * width, channels, extra
    _native.launch("combine", y, y, values, residual, *dtypes, tail, x.scale, image_scale, offset, *sizes, gain)
    return y


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, residual: Tensor | None, tail: Tensor | None, x: Features, gain: float) -> Tensor:
        ctx.channels, ctx.gain = x.values.shape[1], gain
        return _combined(x, torch.float32, gain, residual=residual, tail=tail)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        head, tail = dy[:, : ctx.channels], dy[:, ctx.channels :]
        head = head if ctx.gain == 1 else head * ctx.gain
        return (
            *(d if is_wanted else None for d, is_wanted in zip((head, head, tail), ctx.needs_input_grad)),
            None,
            None,
        )


def combine(x: Features, residual: Tensor | None = None, gain: float = 1, tail: Tensor | None = None) -> Tensor:
    """(x + residual) * gain in float32, followed by the channels of the float32 `tail`."""
    residual, tail = (None if t is None else _readable(t) for t in (residual, tail))
    if not needs_gradient((x.node, residual, tail)):
        return _combined(x, torch.float32, gain, residual=residual, tail=tail)
    y: Tensor = _Combine.apply(x.node, residual, tail, x, gain)
    return y


def _convolved(which: int, y: Tensor | None, x: Tensor | None, w: Tensor | None) -> Tensor:
    """Without tensor cores, cuDNN gets the layout that the code as written gives it, and so is no slower."""
    image = y if x is None else x
    assert image is not None
    layout = _LAST if modulated_conv2d.has_tensor_cores(image.device, image.dtype) else torch.contiguous_format
    site = Site((1, 1), (1, 1), image.shape[2:], (3, 3), _PLAIN_RULES, layout=layout)
    with without_autocast(image):
        result = derivative(which, [None if t is None else t.contiguous(memory_format=layout) for t in (y, x, w)], site)
    return result if which == W else aligned(result, _LAST)


def _input(x: Features, norm: Norm) -> group_norm.Input:
    return group_norm.Input(x.values, norm.weight, norm.bias, norm.settings, x.scale, x.offset, norm.mask, norm.keep)


def _forward(x: Features, norm: Norm, w: Tensor, scaled: Scaled | None) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution's result and its operand, and the norm's statistics."""
    operand = torch.empty_like(x.values, dtype=torch.float16 if scaled else torch.float32)
    statistics = w.new_empty((len(operand), norm.settings.groups, 2))
    group_norm.normalize_into(operand, statistics, _input(x, norm), scaled.gains if scaled else None)
    if norm.filter:
        operand = upfirdn2d.evaluate(operand, norm.filter.taps, norm.filter.resampling)
    return _convolved(Y, None, operand, scaled.weights if scaled else w), operand, statistics


class _Gradients(NamedTuple):
    """Those of a convolution."""

    operand: Tensor
    scales: tuple[Tensor | None, Tensor | None]  # The factors of `operand`, for each channel and for each image.
    w: Tensor | None
    offset: Tensor  # [N, C]


def _in_float32(dy: Tensor, w: Tensor, operand: Tensor | None) -> _Gradients:
    dw = None if operand is None else _convolved(W, dy, operand, None)
    return _Gradients(_convolved(X, dy, None, w), (None, None), dw, dy.sum((2, 3)))


def _in_float16(dy: Tensor, w: Tensor, operand: Tensor | None, gains: Tensor, norm: Norm) -> _Gradients:
    (batch, outputs, height, width), inputs = dy.shape, w.shape[1]
    extents, shape = dy.new_empty((2, batch, outputs)), group_norm.shape_fields(dy, outputs)
    _native.launch("extents", dy, extents, group_norm.workspace_for(dy, outputs), dy, *shape)
    sums, largest = extents.unbind()
    sizes = largest.amax(0).clamp_min_(_LEAST_SIZE)
    image_sizes = (largest / sizes).amax(1).clamp_min_(_LEAST_SIZE)
    limit = _IMAGE_NORM / (norm.growth * math.sqrt(_TAPS * outputs))
    back = _scaled(w, (sizes, None), limit, is_transposed=True)
    scaled_dy, dw = Features(dy, dy, back.gains), None
    if operand is not None:
        # This sum runs over the batch, so its images must keep their proportions.
        channel_norm = _IMAGE_NORM * math.sqrt(batch * (inputs / norm.settings.groups + 1) / (2 * inputs))
        gain = _IMAGE_NORM * _ROW_NORM / (channel_norm * limit * math.sqrt(batch * height * width))
        products = _convolved(W, _combined(scaled_dy, torch.float16, gain), operand, None)
        factors = torch.div(sizes[:, None] / (limit * gain), gains)
        dw = torch.mul(products, factors[:, :, None, None], out=torch.empty_like(w))
    for_each_image = _combined(scaled_dy, torch.float16, image_scale=image_sizes.reciprocal())
    scales = back.scales, image_sizes[:, None].expand(batch, inputs)
    return _Gradients(_convolved(Y, None, for_each_image, back.weights), scales, dw, sums)


class _Layer(NamedTuple):
    x: Features
    norm: Norm
    scaled: Scaled | None
    rules: Rules


class _NormConv(torch.autograd.Function):
    """It has no second derivative."""

    @staticmethod
    def forward(
        ctx: Any, _: Tensor, weight: Tensor, bias: Tensor, w: Tensor, offset: Tensor, layer: _Layer
    ) -> tuple[Tensor, Tensor]:
        x, norm, scaled, ctx.rules = layer
        values, operand, statistics = _forward(x, norm, w, scaled)
        kept = operand if ctx.needs_input_grad[3] else None, scaled.gains if scaled else None
        ctx.save_for_backward(*x[1:], weight, bias, norm.mask, w, statistics, *kept)
        ctx.norm, ctx.offset_shape = norm._replace(mask=None), offset.shape
        ctx.mark_non_differentiable(values)
        ctx.set_materialize_grads(False)
        return w.new_empty_strided(values.shape, (0, 0, 0, 0)), values

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        values, scale, offset, weight, bias, mask, w, statistics, operand, gains = ctx.saved_tensors
        dy, norm, operand = aligned(dy, _LAST), ctx.norm, None if ctx.rules.skips_weights else operand
        found = _in_float32(dy, w, operand) if gains is None else _in_float16(dy, w, operand, gains, norm)
        d_operand = found.operand
        if norm.filter:
            taps, resampling, _ = norm.filter
            back = upfirdn2d.transposed(resampling, taps, values.shape, d_operand.shape)
            d_operand = aligned(upfirdn2d.evaluate(d_operand, taps, back), _LAST)
        dx, sums = torch.empty_like(values, dtype=torch.float32), dy.new_empty((2, *values.shape[:2]))
        given = _input(Features(values, values, scale, offset), norm._replace(mask=mask))
        group_norm.differentiate_into(dx, sums, d_operand, statistics, given, found.scales)
        d_bias, d_weight = (sums if weight.dim() == bias.dim() == 2 else sums.sum(1)).unbind()
        return dx, d_weight, d_bias, found.w, found.offset.sum_to_size(ctx.offset_shape), None


def norm_conv(x: Features, norm: Norm, w: Tensor, offset: Tensor, scaled: Scaled | None, rules: Rules) -> Features:
    """conv(norm(x), w) + offset, padded by 1. It is all in float32, unless it gets the result of `scaled_for`."""
    scales = scaled.scales if scaled else None
    if not needs_gradient((x.node, norm.weight, norm.bias, w, offset)):
        values, _, _ = _forward(x, norm, w, scaled)
        return Features(values, values, scales, offset)
    node, values = _NormConv.apply(x.node, norm.weight, norm.bias, w, offset, _Layer(x, norm, scaled, rules))
    return Features(node, values, scales, offset.detach())
