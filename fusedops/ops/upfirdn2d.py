"""Insert zeros, pad or crop, filter and subsample each plane of an image."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops import _native
from fusedops.ops.arguments import (
    ArgumentError,
    IntOrInts,
    as_filter,
    check_image,
    filter_size,
    parse_factors,
    parse_padding,
    wants_kernel,
    widen,
)

# Kernels count the pixels of one axis in 32 bits, and add up to three such numbers.
MAX_EXTENT = 2**29


class Resampling(NamedTuple):
    up_x: int
    up_y: int
    down_x: int
    down_y: int
    left: int
    right: int
    top: int
    bottom: int
    flip: bool
    gain: float


def output_size(shape: Sequence[int], f: Tensor | None, r: Resampling) -> tuple[int, int]:
    """Return (height, width), or refuse a call that has no output or that overflows the kernels' indices."""
    up_x, up_y, down_x, down_y, left, right, top, bottom, _, _ = r
    if min(up_x, up_y, down_x, down_y) < 1:
        raise ArgumentError(f"factors must be at least 1, got up ({up_x}, {up_y}) and down ({down_x}, {down_y}).")
    filter_width, filter_height = filter_size(f)
    _, _, height, width = shape
    spare_x, spare_y = width * up_x + left + right - filter_width, height * up_y + top + bottom - filter_height
    if spare_x < 0 or spare_y < 0:
        raise ArgumentError(
            f"the upsampled and padded image is {spare_y + filter_height} x {spare_x + filter_width}, smaller than the "
            f"{filter_height} x {filter_width} filter. Add padding, or use a smaller filter."
        )
    extent = max(width * up_x, height * up_y, down_x, down_y, abs(left), abs(top), spare_x, spare_y)
    if max(extent, filter_width, filter_height) >= MAX_EXTENT:
        raise ArgumentError(
            f"sizes, factors and padding must stay below 2**29 pixels on each axis, got x {list(shape)} with {r}."
        )
    return spare_y // down_y + 1, spare_x // down_x + 1


def reference(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    """The op in plain PyTorch, computed in x's dtype."""
    batch, channels, height, width = x.shape
    if x.numel() == 0:
        return x.new_zeros(batch, channels, *output_size(x.shape, f, r)) + x.sum()
    if r.up_x > 1 or r.up_y > 1:
        x = functional.pad(x[:, :, :, None, :, None], [0, r.up_x - 1, 0, 0, 0, r.up_y - 1])
        x = x.reshape(batch, channels, height * r.up_y, width * r.up_x)
    # Pad, then crop: one side's crop may reach into the other side's padding.
    x = functional.pad(x, [max(side, 0) for side in (r.left, r.right, r.top, r.bottom)])
    x = x[:, :, max(-r.top, 0) : x.shape[2] + min(r.bottom, 0), max(-r.left, 0) : x.shape[3] + min(r.right, 0)]
    if f is None:
        return x[:, :, :: r.down_y, :: r.down_x] * r.gain

    def correlate(image: Tensor, taps: Tensor, stride: tuple[int, int]) -> Tensor:
        return functional.conv2d(image, taps.to(image.dtype).repeat(channels, 1, 1, 1), stride=stride, groups=channels)

    f = f.to(torch.promote_types(f.dtype, x.dtype))
    taps = f if r.flip else f.flip(list(range(f.dim())))
    if f.dim() == 2:
        return correlate(x, taps * r.gain, (r.down_y, r.down_x))
    return correlate(correlate(x, taps[None, :], (1, r.down_x)), taps[:, None] * r.gain, (r.down_y, 1))


def empty_image(x: Tensor, height: int, width: int) -> Tensor:
    """Allocate a result: channels-last if x is, otherwise contiguous."""
    batch, channels, _, _ = x.shape
    _, channel_stride, _, column_stride = x.stride()
    if channel_stride == 1 and 1 < channels <= column_stride:
        return torch.empty(
            (batch, channels, height, width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
        )
    return x.new_empty((batch, channels, height, width))


def image_fields(x: Tensor) -> tuple[object, ...]:
    """Image of csrc/common/types.h."""
    return (x, *x.shape, *x.stride())


def filter_fields(f: Tensor | None) -> tuple[object, ...]:
    """Filter of csrc/common/types.h."""
    if f is None:
        return None, True, False, 1, 1, 0, 0
    if f.dim() == 1:
        return f, f.dtype is torch.float32, True, f.numel(), f.numel(), 0, f.stride(0)
    return (f, f.dtype is torch.float32, False, *f.shape, *f.stride())


def launch(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    y = empty_image(x, *output_size(x.shape, f, r))
    if x.numel() == 0:
        return y.zero_()
    _native.launch(
        "upfirdn2d",
        x,
        _native.DTYPES[x.dtype],
        *image_fields(y),
        *image_fields(x),
        *filter_fields(f),
        *r[:4],
        r.left,
        r.top,
        r.flip,
        r.gain,
    )
    return y


def evaluate(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    """The op on any device, for callers that bring their own autograd."""
    return launch(x, f, r) if _native.serves(x) else _fallback(x, f, r)


def _fallback(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    output_size(x.shape, f, r)
    return reference(widen(x), f, r).to(x.dtype)


def _transpose(r: Resampling, f: Tensor | None, x_shape: torch.Size, y_shape: torch.Size) -> Resampling:
    """The op is linear in x, and its transpose is the same op with these arguments."""
    filter_width, filter_height = filter_size(f)
    return Resampling(
        r.down_x,
        r.down_y,
        r.up_x,
        r.up_y,
        filter_width - 1 - r.left,
        x_shape[3] * r.up_x - y_shape[3] * r.down_x + r.left - r.up_x + 1,
        filter_height - 1 - r.top,
        x_shape[2] * r.up_y - y_shape[2] * r.down_y + r.top - r.up_y + 1,
        not r.flip,
        r.gain,
    )


class _Upfirdn2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
        ctx.save_for_backward(f)
        ctx.resampling, ctx.x_shape = r, x.shape
        return launch(x, f, r)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (f,) = ctx.saved_tensors
        if 0 in ctx.x_shape:
            return dy.new_zeros(ctx.x_shape) + dy.sum(), None, None
        return _differentiable(dy, f, _transpose(ctx.resampling, f, ctx.x_shape, dy.shape)), None, None


def _differentiable(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    y: Tensor = _Upfirdn2d.apply(x, f, r) if x.requires_grad and torch.is_grad_enabled() else launch(x, f, r)
    return y


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: IntOrInts = 1,
    down: IntOrInts = 1,
    padding: IntOrInts = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Upsample x [N, C, H, W] by inserting zeros, pad it, convolve it with `f`, and keep every `down`th pixel.

    `f` is [height, width], or one axis of taps that applies along both axes, or None for no filter. `up` and `down` are
    an integer or [x, y]. `padding` is an integer, [x, y] or [left, right, top, bottom], in upsampled pixels; negative
    values crop. `flip_filter=True` correlates instead of convolving. `impl="ref"` forces plain PyTorch.
    """
    check_image(x)
    r = Resampling(
        *parse_factors(up, "up"), *parse_factors(down, "down"), *parse_padding(padding), bool(flip_filter), float(gain)
    )
    f = as_filter(f, "the filter", x)
    return _differentiable(x, f, r) if wants_kernel(x, impl, f) else _fallback(x, f, r)
