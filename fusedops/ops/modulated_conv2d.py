"""A convolution whose input channels are scaled by each image's styles.

Scaling the weights would give each image its own, and need a grouped convolution. Here the input is scaled before the
convolution and the output after it, so the images share one channels-last convolution, which cuDNN runs fastest.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops import _native
from fusedops._compat import tf32_switches, without_autocast
from fusedops.ops import styled_act
from fusedops.ops.arguments import ArgumentError, IntOrInts, as_filter, as_parameter, check_image, parse_factor, widen
from fusedops.ops.conv2d_resample import conv2d_resample
from fusedops.ops.routes import needs_gradient, takes_kernel
from fusedops.ops.styled_act import GROUP, Activation, Output, are_plain_floats, as_operand
from fusedops.ops.upfirdn2d import is_channels_last

_MAX_INPUTS = 8192  # kMaxModulatedInputs of csrc/modulate/modulate.h.
# cuDNN takes twice as long for 88 channels as for 96.
_CHANNEL_STEP = 32


class Arrangement(enum.IntEnum):
    """Of the weights. csrc/modulate/modulate.h describes each."""

    SHARED = 0
    UPSAMPLING = 1
    PER_IMAGE = 2
    PAIRS = 3


class Modulation(NamedTuple):
    """One modulated convolution. csrc/modulate/modulate.h has the formula."""

    weight: Tensor  # [O, I, size, size]
    styles: Tensor  # [N, I]
    demodulate: bool = True
    weight_gain: float = 1.0
    eps: float = 1e-8
    gain: float = 1.0
    input_gain: Tensor | None = None  # One number.


class Shared(NamedTuple):
    """A modulation as scales * convolution(x * styles, weights). Channels are padded with zeros."""

    weights: Tensor
    styles: Tensor
    scales: Tensor


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _padded(channels: int) -> int:
    return _round_up(channels, GROUP if channels <= _CHANNEL_STEP // 2 else _CHANNEL_STEP)


def _factored(m: Modulation) -> Shared:
    """Without padding, in plain PyTorch. The two normalisations cancel, so they take no part in the gradient."""
    squares = (m.weight * m.weight).sum([2, 3])
    norm, reach = squares.detach().sum(1).sqrt(), m.styles.detach().abs().max(1, keepdim=True).values
    norm, reach = norm + (norm == 0), reach + (reach == 0)
    scales = norm * reach * (m.gain * m.weight_gain)
    if m.demodulate:
        sums = ((m.styles * m.styles)[:, None] * squares).sum(2)  # A matrix product might round to TF32.
        scales = scales * (sums * m.weight_gain**2 + m.eps).rsqrt()
    if m.input_gain is not None:
        scales = scales * m.input_gain
    return Shared(m.weight / norm[:, None, None, None], m.styles / reach, scales)


def _arranged(weights: Tensor, arrangement: Arrangement) -> Tensor:
    outputs, inputs, _, _ = weights.shape
    if arrangement is Arrangement.UPSAMPLING:
        taps = functional.pad(weights, [0, 1, 0, 1]).reshape(outputs, inputs, 2, 2, 2, 2).flip([2, 4])
        return taps.permute(3, 5, 0, 1, 2, 4).reshape(4 * outputs, inputs, 2, 2)
    if arrangement is Arrangement.PAIRS:
        return torch.cat([functional.pad(weights, [0, 1]), functional.pad(weights, [1, 0])])
    return weights


# Turing's TU116 and TU117 have compute capability 7.5, and no tensor cores.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bMX[45]50|\bT([4-6]\d0|1000|1200|2000)\b|CMP 30HX")
# The data-centre chips, whose TF32 rate is 7 to 15 times that of float32. On the others it is at most twice that, and
# so it is on the H20, which has most of its tensor cores' rate cut.
_WITH_FAST_TF32 = ((8, 0), (9, 0), (10, 0), (10, 3))


@functools.lru_cache(maxsize=None)
def _card(device: torch.device) -> tuple[tuple[int, int], str]:
    return torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether cuDNN convolves this dtype on tensor cores. If not, the arrangements here are no gain, and for some of
    them cuDNN chooses an FFT that takes a hundred times as long and tens of gigabytes."""
    if device.type != "cuda":
        return True  # The host stand-in.
    capability, name = _card(device)
    if capability < (7, 0) or not torch.backends.cudnn.enabled:
        return False
    if capability < (8, 0):
        return dtype is torch.float16 and not _WITHOUT_TENSOR_CORES.search(name)
    return dtype is not torch.float32 or tf32_switches()[0]


def is_splitting_quicker(device: torch.device) -> bool:
    """Whether a TF32 product, with its correction and the splitting, takes less time than one in float32."""
    if device.type != "cuda":
        return True  # The host stand-in.
    capability, name = _card(device)
    return capability in _WITH_FAST_TF32 and not re.search(r"\bH20\b", name) and bool(torch.backends.cudnn.enabled)


def arrangement_for(m: Modulation, dtype: torch.dtype, width: int, padding: int, upsampling: bool) -> Arrangement:
    """With few output channels, cuDNN is up to 1.6 times as fast when it makes pixels in pairs."""
    if upsampling:
        return Arrangement.UPSAMPLING
    outputs, _, size, _ = m.weight.shape
    most = 64 if padding == 2 else 32 if padding == 1 and dtype is not torch.float32 else 0
    return Arrangement.PAIRS if size == 3 and width % 2 == 0 and outputs <= most else Arrangement.SHARED


def fits(m: Modulation) -> bool:
    outputs, inputs, size, _ = m.weight.shape
    shapes = [(m.weight, (outputs, inputs, size, size)), (m.styles, (m.styles.shape[0], inputs)), (m.input_gain, ())]
    return are_plain_floats(m.weight, shapes) and inputs <= _MAX_INPUTS and m.weight.numel() * m.styles.numel() > 0


def _has_kernel(m: Modulation) -> bool:
    return takes_kernel(m) and fits(m)


def padded_sizes(m: Modulation) -> tuple[int, int]:
    """The outputs and inputs of a `Shared`."""
    return _padded(m.weight.shape[0]), _padded(m.weight.shape[1])


def fields(
    m: Modulation, made: Sequence[Tensor | None], dtype: torch.dtype, padded: tuple[int, int], arrangement: int
) -> tuple[object, ...]:
    """ModulateParams of csrc/modulate/modulate.h. `made` is in the order of `Shared`."""
    weights, styles, scales = made
    return (
        *(weights, _native.DTYPES[dtype], scales, styles, m.weight, m.styles, m.input_gain),
        *(m.styles.shape[0], *m.weight.shape[:3], *padded, arrangement, m.demodulate, m.weight_gain, m.eps, m.gain),
    )


def share(m: Modulation, dtype: torch.dtype, arrangement: Arrangement = Arrangement.SHARED) -> Shared:
    batch, (outputs, inputs, size, _) = m.styles.shape[0], m.weight.shape
    rows, columns = padded_sizes(m)
    if not _has_kernel(m):
        weights, styles, scales = _factored(m)
        weights = functional.pad(weights, [0, 0, 0, 0, 0, columns - inputs, 0, rows - outputs])
        weights = _arranged(weights, arrangement).to(dtype, memory_format=torch.channels_last)
        return Shared(
            weights, functional.pad(styles, [0, columns - inputs]), functional.pad(scales, [0, rows - outputs])
        )
    copies, *taps = {Arrangement.UPSAMPLING: (4, 2, 2), Arrangement.PAIRS: (2, 3, 4)}.get(arrangement, (1, size, size))
    shape = (copies * rows, columns, *taps)
    weights = torch.empty(shape, dtype=dtype, device=m.weight.device, memory_format=torch.channels_last)
    made = Shared(weights, m.styles.new_empty((batch, columns)), m.styles.new_empty((batch, rows)))
    _native.launch("modulate", weights, *fields(m, made, dtype, (rows, columns), arrangement))
    return made


def input_for(shared: Shared) -> Output:
    """How the pass before the convolution must write its input."""
    return Output(shared.weights.dtype, shared.weights.shape[1], True, shared.styles)


def regrouped(x: Tensor, channels: int) -> Tensor:
    """The same channels-last memory, with rows cut into pixels of this many channels."""
    return x.permute(0, 2, 3, 1).reshape(x.shape[0], x.shape[2], -1, channels).permute(0, 3, 1, 2)


def _in_pairs(x: Tensor, weights: Tensor, padding: int) -> Tensor:
    if padding == 2:  # The input can be read in pairs too, which is quicker than a stride.
        channels = 2 * x.shape[1]
        y = functional.conv2d(regrouped(x, channels), regrouped(weights, channels), padding=(2, 1))
    else:
        y = functional.conv2d(x, weights, stride=(1, 2), padding=padding)
    return regrouped(y, y.shape[1] // 2)


def convolve(x: Tensor, shared: Shared, channels: int, padding: int, blur: Tensor | None) -> tuple[Tensor, Activation]:
    """Convolve an input made for `input_for(shared)`. Also returns what the next pass must do to finish the result.

    With `blur`, the weights are those for upsampling, and the result has a group of channels for each parity of row
    and column. cuDNN's transposed convolution takes twice as long where channels are few.
    """
    if shared.weights.shape[2:] == (3, 4):
        y = _in_pairs(x, shared.weights, padding)
    else:
        y = functional.conv2d(x, shared.weights, padding=padding if blur is None else 1)
    return y, Activation(channels, shared.scales, blur)


def per_image(m: Modulation, dtype: torch.dtype, spare: int = 0, pad_outputs: bool = False) -> Tensor:
    """The weights [N, O, I] of a 1 x 1 modulation, padded with at least `spare` inputs, and as many outputs if asked.

    cuBLAS takes five times as long unless I is a multiple of 8.
    """
    outputs, inputs, _, _ = m.weight.shape
    rows, columns = _round_up(outputs + spare, GROUP) if pad_outputs else outputs, _round_up(inputs + spare, GROUP)
    if not _has_kernel(m):
        unit, styles, scales = _factored(m)
        weights = unit.flatten(1) * styles[:, None] * scales[:, :, None]
        return functional.pad(weights, [0, columns - inputs, 0, rows - outputs]).to(dtype)
    weights = m.styles.new_empty((m.styles.shape[0], rows, columns), dtype=dtype)
    _native.launch(
        "modulate", weights, *fields(m, (weights, None, None), dtype, (rows, columns), Arrangement.PER_IMAGE)
    )
    return weights


class _Products(torch.autograd.Function):
    """torch.bmm. The weights' gradient is a small result of very long sums, which would be only a few blocks of work as
    a batch. So each image gets a product of its own, whose sums cuBLAS may split."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weights, x)
        return torch.bmm(weights, x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        weights, x = ctx.saved_tensors
        d_weights = torch.stack([gradient @ image.t() for gradient, image in zip(dy, x)])
        return d_weights, torch.bmm(weights.transpose(1, 2), dy) if ctx.needs_input_grad[1] else None


def multiply(x: Tensor, weights: Tensor) -> Tensor:
    """A matrix product for each image, which needs no pass and keeps planes. x may be padded already."""
    batch, channels, height, width = x.shape
    if channels != weights.shape[2]:
        x = functional.pad(x, [0, 0, 0, 0, 0, weights.shape[2] - channels])
    product = _Products.apply if needs_gradient([weights]) else torch.bmm
    y: Tensor = product(weights, x.flatten(2))
    return y.view(batch, -1, height, width)


def _in_three_passes(x: Tensor, m: Modulation, padding: int, blur: Tensor | None) -> Tensor:
    outputs, inputs, _, _ = m.weight.shape
    shared = share(m, x.dtype, arrangement_for(m, x.dtype, x.shape[3], padding, blur is not None))
    y, _ = styled_act.evaluate(x, Activation(inputs), input_for(shared))
    assert y is not None
    y, _ = styled_act.evaluate(
        *convolve(y, shared, outputs, padding, blur), Output(x.dtype, outputs, is_channels_last(x))
    )
    assert y is not None
    return y


def modulated_conv2d(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    *,
    demodulate: bool = True,
    padding: IntOrInts | None = None,
    up: int = 1,
    f: Tensor | None = None,
    eps: float = 1e-8,
    impl: str = "cuda",
) -> Tensor:
    """Convolve each image of x [N, I, H, W] with `weight` [O, I, height, width] times its row of `styles` [N, I].

    With `demodulate`, each image's weights for each output are divided by sqrt(eps + the sum of their squares).
    `padding` defaults to half the weight's size. With `up` above 1, the convolution is a transposed one with that
    stride, and the filter `f` follows it, as in `conv2d_resample` with `flip_weight=False`. The result has x's dtype.
    """
    check_image(x)
    weight = as_parameter(weight, "weight", x)
    if weight.dim() != 4 or weight.shape[1] != x.shape[1] or not weight.numel():
        raise ArgumentError(
            f"weight must have the shape [O, {x.shape[1]}, height, width] for x {list(x.shape)}, with no size of 0, "
            f"got {list(weight.shape)}."
        )
    weight, styles = as_operand(weight, "weight", x, weight.shape), as_operand(styles, "styles", x, x.shape[:2])
    up, f, (height, width) = parse_factor(up, "up"), as_filter(f, "f", x), weight.shape[2:]
    if up == 1 and f is not None:
        raise ArgumentError("f is the filter for upsampling, and up is 1. Set up, or filter with filter2d().")
    if padding is None:
        padding = width // 2 if height == width else [width // 2, height // 2]
    m = Modulation(weight, styles, bool(demodulate), eps=eps)
    is_plain = up == 1 and type(padding) is int and padding >= 0
    is_stylegan2 = (up, width, padding) == (2, 3, 1) and f is not None and f.shape == (4, 4)
    with without_autocast(x):
        is_fast = (is_plain or is_stylegan2) and takes_kernel((x, f), impl) and has_tensor_cores(x.device, x.dtype)
        if is_fast and _has_kernel(m) and x.numel():
            assert isinstance(padding, int)
            blur = None if f is None else f.float().contiguous()
            return _in_three_passes(x, m._replace(gain=up**2), padding, blur)
        weights, styles, scales = _factored(m)
        dtype = x.dtype if x.is_cuda and impl == "cuda" else widen(x).dtype
        y = (x * styles[:, :, None, None]).to(dtype)
        y = conv2d_resample(y, weights.to(dtype), f, up, padding=padding, flip_weight=up == 1)
        return (y * scales[:, :, None, None]).to(x.dtype)
