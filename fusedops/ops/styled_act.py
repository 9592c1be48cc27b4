"""All that a StyleGAN generator does between two convolutions, in one pass over the feature maps."""

from __future__ import annotations

from typing import NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedops import _native
from fusedops._compat import without_autocast
from fusedops.ops.arguments import ArgumentError, as_clamp, as_parameter, check_image, widen
from fusedops.ops.bias_act import bias_act
from fusedops.ops.routes import takes_kernel
from fusedops.ops.upfirdn2d import is_channels_last, upfirdn2d

GROUP = 8  # A channels-last tensor needs a multiple of this many channels for the kernel.
MAX_PLANES = 3
_MAX_PIXELS = 2**28


class Activation(NamedTuple):
    """clamp(gain * lrelu(x * scales + noise * noise_strength + bias)), on the first `channels` channels of x."""

    channels: int
    scales: Tensor | None = None  # [N, channels or more]
    # A 4 x 4 filter that comes first. x is then what `modulated_conv2d.convolve` returns when it upsamples.
    blur: Tensor | None = None
    noise: Tensor | None = None  # [N or 1, 1, H, W]
    noise_strength: Tensor | None = None
    bias: Tensor | None = None
    slope: float = 1.0
    gain: float = 1.0
    clamp: float | None = None
    keep_nan: bool = True  # NVIDIA's kernels turn NaN into the clamp's lower limit.


class Output(NamedTuple):
    """The activations times `styles`, followed by channels of zeros up to `channels`."""

    dtype: torch.dtype
    channels: int
    channels_last: bool = False
    styles: Tensor | None = None  # [N, the activation's channels or more]

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


class ToRgb(NamedTuple):
    """clamp(gain * (the activations times `styles`, through a 1 x 1 convolution) + bias) + skip, in float32."""

    weight: Tensor  # [planes, channels]
    styles: Tensor  # [N, channels]
    gain: float = 1.0
    bias: Tensor | None = None
    clamp: float | None = None
    skip: Tensor | None = None  # [N, planes, H, W]


Results = Tuple[Optional[Tensor], Optional[Tensor]]  # The output and the image.


def result_shape(x: Tensor, act: Activation) -> tuple[int, int, int, int]:
    batch, _, height, width = x.shape
    if act.blur is None:
        return batch, act.channels, height, width
    return batch, act.channels, 2 * height - 2, 2 * width - 2


def _blurred(x: Tensor, f: Tensor, impl: str) -> Tensor:
    batch, channels, height, width = x.shape
    x = x.reshape(batch, 2, 2, channels // 4, height, width).permute(0, 3, 4, 1, 5, 2)
    return upfirdn2d(x.reshape(batch, channels // 4, 2 * height, 2 * width), f, padding=[1, 0, 1, 0], impl=impl)


def composed(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None, impl: str = "cuda") -> Results:
    """The op as a chain of others, which autograd and every tracer can follow. With impl="ref" it is the reference."""
    v = (widen(x) if act.blur is None else _blurred(widen(x), act.blur, impl))[:, : act.channels]
    if act.scales is not None:
        v = v * act.scales[:, : act.channels, None, None]
    if act.noise is not None:
        v = v + (act.noise if act.noise_strength is None else act.noise * act.noise_strength)
    v = bias_act(v, act.bias, 1, "lrelu", act.slope, act.gain, act.clamp, impl)
    y = image = None
    if out is not None:
        y = v if out.styles is None else v * out.styles[:, : act.channels, None, None]
        y = functional.pad(y.to(out.dtype), [0, 0, 0, 0, 0, out.channels - act.channels])
        y = y.contiguous(memory_format=out.layout)
    if rgb is not None:
        with without_autocast(x):
            sums = (rgb.weight * rgb.styles[:, None] * rgb.gain).to(v.dtype) @ v.flatten(2)
        image = bias_act(sums.reshape(*sums.shape[:2], *v.shape[2:]), rgb.bias, clamp=rgb.clamp, impl=impl)
        image = image if rgb.skip is None else image + rgb.skip
    return y, image


def are_plain_floats(x: Tensor, shapes: Sequence[tuple[Tensor | None, tuple[int, ...]]]) -> bool:
    """Whether each tensor is None, or is contiguous float32 of that shape on x's device."""
    device = x.device
    for t, shape in shapes:
        if t is not None and not (t.dtype is torch.float32 and t.shape == shape and t.is_contiguous()):
            return False
        if t is not None and t.device != device:
            return False
    return True


def fits(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None) -> bool:
    """Whether the kernel takes these tensors as they are. csrc/styled_act/styled_act.h has its conditions."""
    batch, channels, height, width = result_shape(x, act)
    styles, skip = out and out.styles, rgb and rgb.skip
    shapes = [(act.blur, (4, 4)), (act.bias, (channels,)), (act.noise_strength, ())]
    shapes += [(t, (batch, max(t.shape[-1], channels))) for t in (act.scales, styles) if isinstance(t, Tensor)]
    if act.noise is not None:
        shapes.append((act.noise, (1 if act.noise.shape[0] == 1 else batch, 1, height, width)))
    if rgb is not None:
        planes = min(rgb.weight.shape[0], MAX_PLANES)
        shapes += [(rgb.weight, (planes, channels)), (rgb.styles, (batch, channels)), (rgb.bias, (planes,))]
        shapes.append((rgb.skip, (batch, planes, height, width)))
    stored = x.shape[1] // (1 if act.blur is None else 4)
    packed = stored % GROUP == 0 and x.is_contiguous(memory_format=torch.channels_last)
    return (
        (packed or x.is_contiguous() if act.blur is None else packed and width % 4 == 0 and rgb is None)
        and (out is None or (out.dtype is not torch.float64 and not (out.channels_last and out.channels % GROUP)))
        and x.dtype is not torch.float64
        and 0 < channels <= stored
        and batch * height * width > 0
        and height * width % 4 == 0
        and height * width < _MAX_PIXELS
        and are_plain_floats(x, shapes)
        and not any(t.data_ptr() % 16 for t in (x, act.noise, skip) if isinstance(t, Tensor))
    )


def _rows(factors: Tensor | None) -> tuple[Tensor | None, int]:
    """Factors of csrc/styled_act/styled_act.h."""
    return factors, 0 if factors is None or factors.shape[0] == 1 else factors.stride(0)


def fields(
    x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None, y: Tensor | None, image: Tensor | None
) -> tuple[object, ...]:
    """StyledActParams of csrc/styled_act/styled_act.h."""
    y_fields: tuple[object, ...] = (None, 0, 0, False)
    rgb_fields: tuple[object, ...] = (None, None, None, None, None, 0, 0.0, 0.0)
    if out is not None:
        y_fields = (y, _native.DTYPES[out.dtype], out.channels, out.channels_last)
    if rgb is not None:
        rgb_fields = (image, rgb.weight, rgb.styles, rgb.bias, rgb.skip, len(rgb.weight), rgb.gain, as_clamp(rgb.clamp))
    blurs = act.blur is not None
    return (
        *y_fields,
        *(x, _native.DTYPES[x.dtype], x.shape[1] // (4 if blurs else 1), blurs or not x.is_contiguous()),
        *(*result_shape(x, act), act.blur),
        *_rows(act.scales),
        *_rows(None if out is None else out.styles),
        *_rows(act.noise),
        *(act.noise_strength, act.bias, act.slope, act.gain, as_clamp(act.clamp), act.keep_nan),
        *rgb_fields,
    )


def launch(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None) -> Results:
    batch, _, height, width = result_shape(x, act)
    y = image = None
    if out is not None:
        shape = (batch, out.channels, height, width)
        y = torch.empty(shape, dtype=out.dtype, device=x.device, memory_format=out.layout)
    if rgb is not None:
        image = x.new_empty((batch, len(rgb.weight), height, width), dtype=torch.float32)
    _native.launch("styled_act", x, *fields(x, act, out, rgb, y, image))
    return y, image


def evaluate(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None = None, impl: str = "cuda") -> Results:
    """One launch, unless a gradient is needed, something is tracing, or the kernel does not take the tensors."""
    if takes_kernel((x, *act, *(out or ()), *(rgb or ())), impl) and fits(x, act, out, rgb):
        return launch(x, act, out, rgb)
    return composed(x, act, out, rgb, impl)


def as_operand(value: Tensor, name: str, x: Tensor, *shapes: Sequence[int]) -> Tensor:
    """Check a small operand, and give it the dtype that x is computed in."""
    value = as_parameter(value, name, x)
    if not any(value.shape == tuple(shape) for shape in shapes):
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ArgumentError(f"{name} must have the shape {wanted} for x {list(x.shape)}, got {list(value.shape)}.")
    return value.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def styled_act(
    x: Tensor,
    scales: Tensor | None = None,
    noise: Tensor | None = None,
    bias: Tensor | None = None,
    styles: Tensor | None = None,
    *,
    slope: float = 0.2,
    gain: float = 2**0.5,
    clamp: float | None = None,
    rgb_weight: Tensor | None = None,
    rgb_styles: Tensor | None = None,
    impl: str = "cuda",
) -> Tensor | tuple[Tensor, Tensor]:
    """Return v * styles, where v = clamp(gain * leaky_relu(x * scales + noise + bias)) and x is [N, C, H, W].

    `scales` (the demodulation) and `styles` (of the next layer) are [N, C], `noise` is [N or 1, 1, H, W], and `bias` is
    [C]. Given `rgb_weight` [K, C] and `rgb_styles` [N, C], it also returns toRGB's image [N, K, H, W] in float32 or
    wider: the sum over the channels of v * rgb_weight * rgb_styles.
    """
    check_image(x)
    as_clamp(clamp)
    batch, channels, height, width = x.shape

    def optional(value: Tensor | None, name: str, *shapes: Sequence[int]) -> Tensor | None:
        return None if value is None else as_operand(value, name, x, *shapes)

    act = Activation(
        channels,
        optional(scales, "scales", (batch, channels)),
        noise=optional(noise, "noise", (batch, 1, height, width), (1, 1, height, width)),
        bias=optional(bias, "bias", (channels,)),
        slope=float(slope),
        gain=float(gain),
        clamp=clamp,
    )
    out = Output(x.dtype, channels, is_channels_last(x), optional(styles, "styles", (batch, channels)))
    rgb = None
    if rgb_weight is not None and rgb_styles is not None:
        planes = as_parameter(rgb_weight, "rgb_weight", x).shape[:1]
        weight = as_operand(rgb_weight, "rgb_weight", x, (*planes, channels))
        rgb = ToRgb(weight, as_operand(rgb_styles, "rgb_styles", x, (batch, channels)))
    elif rgb_weight is not None or rgb_styles is not None:
        raise ArgumentError("toRGB needs both rgb_weight and rgb_styles, and got one. Pass both or neither.")
    y, image = evaluate(x, act, out, rgb, impl)
    assert y is not None
    return y if image is None else (y, image)
