"""Bias, upsampling, leaky ReLU, clamp and downsampling: the nonlinearity of StyleGAN3."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from fusedops import _compat, _native
from fusedops._compat import bare_apply
from fusedops.ops import dispatch, upfirdn2d
from fusedops.ops import signs as sign_states
from fusedops.ops.arguments import (
    ArgumentError,
    IntOrInts,
    as_bias,
    as_clamp,
    as_filter,
    check_image,
    check_writable,
    filter_size,
    is_parameter,
    parse_factor,
    parse_padding,
    sum_channels,
    widen,
)
from fusedops.ops.dispatch import Extent, Results
from fusedops.ops.routes import Way, report, route


class Settings(NamedTuple):
    up: int
    down: int
    left: Extent
    right: Extent
    top: Extent
    bottom: Extent
    sign_x: Extent  # Where the upsampled image's corner lies in the saved states. Zero in a forward pass.
    sign_y: Extent
    gain: float
    slope: float
    clamp: float  # Infinite for none.
    flip: bool
    keep_nan: bool

    def upsampling(self) -> upfirdn2d.Resampling:
        return upfirdn2d.Resampling(
            self.up, self.up, 1, 1, self.left, self.right, self.top, self.bottom, self.flip, float(self.up**2)
        )

    def downsampling(self) -> upfirdn2d.Resampling:
        return upfirdn2d.Resampling(1, 1, self.down, self.down, 0, 0, 0, 0, self.flip, 1.0)


def _sizes(x: Tensor, fu: Tensor | None, fd: Tensor | None, s: Settings) -> tuple[tuple[int, int], tuple[int, int]]:
    """The (height, width) of the upsampled image and of the output."""
    upsampled = upfirdn2d.output_size(x.shape, fu, s.upsampling())
    return upsampled, upfirdn2d.output_size((*x.shape[:2], *upsampled), fd, s.downsampling())


def _upsampled_reference(x: Tensor, fu: Tensor | None, b: Tensor | None, s: Settings) -> Tensor:
    t = x if b is None else x + b.to(x.dtype)[:, None, None]
    return upfirdn2d.reference(t, fu, s.upsampling()) * s.gain


def _leak_and_clip(t: Tensor, s: Settings) -> Tensor:
    # leaky_relu would take the other one-sided slope at 0.
    v = torch.where(t < 0, t * s.slope, t) if s.slope else _compat.clamp(t, 0)
    if s.clamp == math.inf:
        return v
    limit = min(s.clamp, torch.finfo(v.dtype).max)
    v = _compat.clamp(v, -limit, limit)
    return v if s.keep_nan else v.masked_fill(v.isnan(), -limit)


def reference(x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, s: Settings) -> Tensor:
    """The op in plain PyTorch, computed in x's dtype."""
    return upfirdn2d.reference(_leak_and_clip(_upsampled_reference(x, fu, b, s), s), fd, s.downsampling())


def _is_fused(x: Tensor, fu: Tensor | None, fd: Tensor | None, s: Settings) -> bool:
    """The conditions on FilteredLreluParams in csrc/filtered_lrelu/filtered_lrelu.h."""
    full = []
    for f, factor in ((fu, s.up), (fd, s.down)):
        if max(filter_size(f)) > (1 if factor == 1 else 8 * factor):
            return False
        if factor > 1 and (f is None or f.dim() == 2):
            full.append(factor)
    if s.up == s.down == 1:
        return True
    factors = sorted((s.up, s.down))
    fits = not full if factors == [1, 2] else factors in ([2, 2], [2, 4]) and full in ([], [2])
    return fits and x.dtype is not torch.float64


def _launch_into(
    y: Tensor, x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, signs: tuple[object, ...], s: Settings
) -> None:
    _native.launch(
        "filtered_lrelu",
        x,
        _native.DTYPES[x.dtype],
        *upfirdn2d.image_fields(y),
        *upfirdn2d.image_fields(x),
        *upfirdn2d.filter_fields(fu),
        *upfirdn2d.filter_fields(fd),
        None if b is None else b.contiguous(),
        b is not None and b.dtype is torch.float32,
        *signs,
        s.sign_x,
        s.sign_y,
        s.up,
        s.down,
        s.left,
        s.top,
        s.flip,
        s.gain,
        s.slope,
        s.clamp,
        s.keep_nan,
        _native.has_tensor_cores(x),
        _native.processors(x),
    )


def _activation_twin(scaled: Tensor, signs: Tensor | None, write: bool, s: Settings) -> Results:
    if signs is not None:
        return sign_states.replay(scaled, signs, s.sign_x, s.sign_y, s.slope), None
    return _leak_and_clip(scaled, s), sign_states.record(scaled, s.slope, s.clamp) if write else None


def activate_in_place(t: Tensor, signs: Tensor | None, write: bool, s: Settings) -> Tensor | None:
    """Apply gain, slope and clamp to an upsampled image, or the slopes in `signs`. Returns the states if `write`."""
    check_writable(t, "x")
    if t.numel() == 0 or report(route([t], in_operator=True)) is not Way.KERNEL:
        result, written = _activation_twin(widen(t) * s.gain, signs, write, s)
        t.copy_(result)
        return written
    written = sign_states.allocate(t, *t.shape[2:]) if write else None
    alone = s._replace(up=1, down=1, left=0, top=0)
    _launch_into(t, t, None, None, None, sign_states.fields(signs, written), alone)
    return written


def _allocate(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, signs: Tensor | None, write: bool, s: Settings
) -> Results:
    upsampled, output = _sizes(x, fu, fd, s)
    return upfirdn2d.empty_image(x, *output), sign_states.allocate(x, *upsampled) if write else None


def _launch(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, signs: Tensor | None, write: bool, s: Settings
) -> Results:
    if x.numel() == 0 or not _is_fused(x, fu, fd, s):
        return _launch_in_steps(x, fu, fd, b, signs, write, s)
    y, written = _allocate(x, fu, fd, b, signs, write, s)
    if s.up * s.down > 1:
        fu, fd = (f if f is None or f.dtype is torch.float32 else f.float() for f in (fu, fd))
    _launch_into(y, x, fu, fd, b, sign_states.fields(signs, written), s)
    return y, written


def _launch_in_steps(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, signs: Tensor | None, write: bool, s: Settings
) -> Results:
    """The general path, with the upsampled image in memory and in the dtype of the arithmetic."""
    output = _sizes(x, fu, fd, s)[1]
    t = widen(x) if b is None else widen(x) + b[:, None, None]
    fu, fd = (f if f is None else widen(f) for f in (fu, fd))
    t = upfirdn2d.evaluate(t, fu, s.upsampling())
    written = activate_in_place(t, signs, write, s)
    if fd is not None or s.down > 1:
        t = upfirdn2d.evaluate(t, fd, s.downsampling())
    y = upfirdn2d.empty_image(x, *output)  # torch.compile expects this layout. t usually has it.
    return t if (t.dtype, t.stride()) == (y.dtype, y.stride()) else y.copy_(t), written


def _fits(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, signs: Tensor | None, write: bool, s: Settings
) -> bool:
    if signs is not None:
        sign_states.check(signs, x)
    offsets = 0 if write else upfirdn2d.MAX_EXTENT - 1
    return (
        is_parameter(fu, x)
        and is_parameter(fd, x)
        and is_parameter(b, x, x.shape[1])
        and max(abs(s.sign_x), abs(s.sign_y)) <= offsets
    )


def _twin(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, signs: Tensor | None, write: bool, s: Settings
) -> Results:
    _sizes(x, fu, fd, s)
    t, written = _activation_twin(_upsampled_reference(widen(x), fu, b, s), signs, write, s)
    return upfirdn2d.reference(t, fd, s.downsampling()).to(x.dtype), written


def _transpose(s: Settings, fu: Tensor | None, fd: Tensor | None, x_shape: torch.Size, y_shape: torch.Size) -> Settings:
    """Given the states, the op is linear in x. Its transpose is the same op with the filters swapped, and these."""
    (up_width, up_height), (down_width, down_height) = filter_size(fu), filter_size(fd)
    return s._replace(
        up=s.down,
        down=s.up,
        left=up_width + down_width - 2 - s.left,
        right=x_shape[3] * s.up - y_shape[3] * s.down + s.left - (s.up - 1),
        top=up_height + down_height - 2 - s.top,
        bottom=x_shape[2] * s.up - y_shape[2] * s.down + s.top - (s.up - 1),
        sign_x=s.sign_x + s.left - (up_width - 1),
        sign_y=s.sign_y + s.top - (up_height - 1),
        gain=s.gain * s.up**2 / s.down**2,
        clamp=math.inf,
        flip=not s.flip,
    )


class _FilteredLrelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, b: Tensor | None, fu: Tensor | None, fd: Tensor | None, signs: Tensor | None, s: Settings
    ) -> Tensor:
        y, written = evaluate(x, fu, fd, b, signs, signs is None, s)
        ctx.save_for_backward(fu, fd, written if signs is None else signs)
        ctx.call = (s, x.shape, b.dtype if b is not None and b.requires_grad else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        fu, fd, signs = ctx.saved_tensors
        s, x_shape, bias_dtype = ctx.call
        back = _transpose(s, fu, fd, x_shape, dy.shape)
        if 0 in x_shape:
            dx = dy.new_zeros(x_shape) + dy.sum()
        elif torch.is_grad_enabled():
            dx = _FilteredLrelu.apply(dy, None, fd, fu, signs, back)
        else:
            dx = evaluate(dy, fd, fu, None, signs, False, back)[0]
        return dx, None if bias_dtype is None else sum_channels(dx, 1, bias_dtype), None, None, None, None


_apply = bare_apply(_FilteredLrelu)


def recorded(x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, s: Settings) -> Tensor:
    y: Tensor = _apply(x, b, fu, fd, None, s)
    return y


def make_settings(
    up: int, down: int, padding: IntOrInts, gain: float, slope: float, clamp: float | None, flip_filter: bool
) -> Settings:
    """Check the scalar arguments of `filtered_lrelu`."""
    if not (gain > 0 and slope >= 0):
        raise ArgumentError(f"gain must be above 0 and slope at least 0, got gain={gain} and slope={slope}.")
    limit = math.inf if clamp is None else as_clamp(clamp)
    factors = parse_factor(up, "up"), parse_factor(down, "down")
    return Settings(*factors, *parse_padding(padding), 0, 0, float(gain), float(slope), limit, bool(flip_filter), True)


def _prepare(x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, *numbers: Any) -> tuple[Any, ...]:
    check_image(x)
    s = make_settings(*numbers)
    return x, as_filter(fu, "fu", x), as_filter(fd, "fd", x), None if b is None else as_bias(b, x, 1), s


_OP = dispatch.Op(
    "filtered_lrelu",
    Settings,
    # The kernel reads `signs` if they are given, or returns new ones if `write`.
    operands="Tensor x, Tensor? fu, Tensor? fd, Tensor? b, Tensor? signs, bool write",
    results=2,
    launch=_launch,
    reference=_twin,
    allocate=_allocate,
    fits=_fits,
    public_operands="Tensor x, Tensor? fu, Tensor? fd, Tensor? b",
    prepare=_prepare,
    for_kernel=lambda x, fu, fd, b, s: (x, fu, fd, b, None, False, s),
    with_autograd=recorded,
    filters=slice(1, 3),
)
evaluate: Callable[..., Results] = dispatch.kernel_entry(_OP)
_dispatch = dispatch.public_entry(_OP)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: IntOrInts = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    """Add the bias `b` to x [N, C, H, W], upsample with `fu`, apply a leaky ReLU, and downsample with `fd`.

    The activation multiplies by `gain`, and by `slope` where negative, then clips to plus or minus `clamp`. Filters,
    `padding` (in upsampled pixels), `flip_filter` and `impl` are as in `upfirdn2d`.
    """
    return _dispatch(impl, x, fu, fd, b, up, down, padding, gain, slope, clamp, flip_filter)
