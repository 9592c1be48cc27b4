"""Insert zeros, pad or crop, filter and subsample each plane of an image."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops import _native
from fusedops._compat import bare_apply
from fusedops.ops import dispatch
from fusedops.ops.arguments import (
    MAX_FACTOR,
    ArgumentError,
    IntOrInts,
    as_filter,
    check_image,
    filter_size,
    is_parameter,
    parse_factors,
    parse_padding,
    widen,
)
from fusedops.ops.dispatch import Extent

# Kernels count the pixels of one axis in 32 bits, and add up to three such numbers.
MAX_EXTENT = 2**29


class Resampling(NamedTuple):
    up_x: int
    up_y: int
    down_x: int
    down_y: int
    left: Extent
    right: Extent
    top: Extent
    bottom: Extent
    flip: bool
    gain: float


def check_extents(shape: Sequence[int], extents: Sequence[int]) -> None:
    for extent in extents:
        # A symbolic size is left to the call itself: a bound on it would narrow what an export accepts.
        if type(extent) is int and extent >= MAX_EXTENT:
            raise ArgumentError(f"upsampled sizes and padding must stay below 2**29, got {extent} for x {list(shape)}.")


def output_size(shape: Sequence[int], f: Tensor | None, r: Resampling) -> tuple[int, int]:
    """Return (height, width), or refuse a call that has no output or that overflows the kernels' indices."""
    up_x, up_y, down_x, down_y, left, right, top, bottom, _, _ = r
    if min(up_x, up_y, down_x, down_y) < 1 or max(up_x, up_y, down_x, down_y) > MAX_FACTOR:
        raise ArgumentError(
            f"factors must be 1 to {MAX_FACTOR}, got up ({up_x}, {up_y}) and down ({down_x}, {down_y})."
        )
    filter_width, filter_height = filter_size(f)
    batch, channels, height, width = shape
    spare_x, spare_y = width * up_x + left + right - filter_width, height * up_y + top + bottom - filter_height
    if spare_x < 0 or spare_y < 0:
        raise ArgumentError(
            f"the upsampled and padded image is {spare_y + filter_height} x {spare_x + filter_width}, smaller than the "
            f"{filter_height} x {filter_width} filter. Add padding, or use a smaller filter."
        )
    check_extents(shape, (batch, channels, width * up_x, height * up_y, left, -left, top, -top, spare_x, spare_y))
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
    if min(r.left, r.right, r.top, r.bottom) < 0:
        x = x[:, :, max(-r.top, 0) : x.shape[2] + min(r.bottom, 0), max(-r.left, 0) : x.shape[3] + min(r.right, 0)]
    if f is None:
        return x[:, :, :: r.down_y, :: r.down_x] * r.gain

    def correlate(image: Tensor, taps: Tensor, stride: tuple[int, int]) -> Tensor:
        # Under a trace sizes are tensors, and ONNX wants a convolution's weights to have a fixed shape.
        groups, size = int(channels), [int(side) for side in taps.shape]
        weights = taps.to(image.dtype).repeat(groups, 1, 1, 1).reshape(groups, 1, *size)
        if image.device.type != "cpu":
            return functional.conv2d(image, weights, stride=stride, groups=groups)
        # On processors with AVX512-FP16, oneDNN can loop for ever while it compiles a 16-bit depthwise convolution.
        return functional.conv2d(widen(image), widen(weights), stride=stride, groups=groups).to(image.dtype)

    f = f.to(torch.promote_types(f.dtype, x.dtype))
    taps = f if r.flip else f.flip(list(range(f.dim())))
    if f.dim() == 2:
        return correlate(x, taps * r.gain, (r.down_y, r.down_x))
    return correlate(correlate(x, taps[None, :], (1, r.down_x)), taps[:, None] * r.gain, (r.down_y, 1))


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and 1 < x.shape[1] <= x.stride(3)


def empty_image(x: Tensor, height: int, width: int) -> Tensor:
    """Allocate a result: channels-last if x is, otherwise contiguous."""
    batch, channels, _, _ = x.shape
    if is_channels_last(x):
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


def _allocate(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    return empty_image(x, *output_size(x.shape, f, r))


def _launch(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    if f is not None and f.dim() == 1 and f.numel() > 4 and x.numel() and is_channels_last(x):
        # No kernel makes both passes in this layout, and two launches beat the outer product.
        output_size(x.shape, f, r)
        first = second = f
        if x.dtype is torch.float16:  # The first pass is stored in 16 bits, so it must not enlarge any value.
            size = f.norm(1, dtype=torch.float32).clamp_(min=1)
            first, second = f.float() / size, f.float() * size
        x = _launch(x, first[None, :], r._replace(up_y=1, down_y=1, top=0, bottom=0, gain=1.0))
        return _launch(x, second[:, None], r._replace(up_x=1, down_x=1, left=0, right=0))
    y = _allocate(x, f, r)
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
        _native.processors(x),
    )
    return y


def _widened(x: Tensor, f: Tensor | None, r: Resampling) -> Tensor:
    output_size(x.shape, f, r)
    return reference(widen(x), f, r).to(x.dtype)


def transposed(r: Resampling, f: Tensor | None, x_shape: torch.Size, y_shape: torch.Size) -> Resampling:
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
        return evaluate(x, f, r)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (f,) = ctx.saved_tensors
        if 0 in ctx.x_shape:
            return dy.new_zeros(ctx.x_shape) + dy.sum(), None, None
        r = transposed(ctx.resampling, f, ctx.x_shape, dy.shape)
        return _Upfirdn2d.apply(dy, f, r) if torch.is_grad_enabled() else evaluate(dy, f, r), None, None


def _prepare(
    x: Tensor, f: Tensor | None, up: IntOrInts, down: IntOrInts, padding: IntOrInts, flip: bool, gain: float
) -> tuple[Tensor, Tensor | None, Resampling]:
    check_image(x)
    r = Resampling(
        *parse_factors(up, "up"), *parse_factors(down, "down"), *parse_padding(padding), bool(flip), float(gain)
    )
    return x, as_filter(f, "the filter", x), r


_OP = dispatch.Op(
    "upfirdn2d",
    Resampling,
    operands="Tensor x, Tensor? f",
    results=1,
    launch=_launch,
    reference=_widened,
    allocate=_allocate,
    fits=lambda x, f, _: is_parameter(f, x),
    public_operands="Tensor x, Tensor? f",
    prepare=_prepare,
    for_kernel=lambda *arguments: arguments,
    with_autograd=bare_apply(_Upfirdn2d),
    filters=slice(1, 2),
)
evaluate: Callable[..., Tensor] = dispatch.kernel_entry(_OP)
_dispatch = dispatch.public_entry(_OP)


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
    return _dispatch(impl, x, f, up, down, padding, flip_filter, gain)
