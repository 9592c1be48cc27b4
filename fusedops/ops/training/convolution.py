"""Convolutions whose derivatives of every order are again plain convolutions.

The number <y, conv(x, w)> is linear in each of y, x and w. Its derivative for y is the convolution, that for x the
transposed convolution, and that for w the weights' gradient. So the backward pass of any of the three puts the incoming
gradient in that operand's place, and takes the other two derivatives.
"""

from __future__ import annotations

from typing import Any, Callable, ContextManager, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops._compat import convolution, without_autocast
from fusedops.ops.modulated_conv2d import regrouped
from fusedops.ops.routes import needs_gradient

Y, X, W = range(3)
_TF32_BITS = -(2**13)  # The bits of a float32 that TF32 has.
_MOST_PAIRED = 32  # Channels. cuDNN's weights' gradient takes twice as long for these as for pairs of them.


class Rules:
    """What the convolutions of one forward pass share."""

    def __init__(self, splits_float32: bool = False, pairs_pixels: bool = True) -> None:
        self.pairs_pixels = pairs_pixels  # The images are channels-last, with no dilation and no groups.
        # A float32 convolution, which has no groups, may be made of one in TF32 and a correction in bfloat16.
        self.splits_float32 = splits_float32
        # Autograd does not tell a Python function which of its gradients a backward pass will use. So whoever starts
        # a pass that needs no weight's gradient says so here.
        self.skips_weights = False


class Site(NamedTuple):
    """One convolution. A transposed one is the derivative for x of the convolution with the same weights."""

    stride: Sequence[int]
    padding: Sequence[int]
    size: Sequence[int]  # The height and width of x.
    taps: Sequence[int]  # Those of w.
    rules: Rules
    dilation: Sequence[int] = (1, 1)
    groups: int = 1
    layout: torch.memory_format = torch.channels_last  # Of w.
    # If given, w is a contiguous float32 parameter. Each use scales and converts it afresh, so that no copy of it waits
    # for the backward pass.
    gain: float | None = None


def _high(x: Tensor) -> Tensor:
    """The bits that TF32 holds. The rest is below 2**-10 of x."""
    return (x.view(torch.int32) & _TF32_BITS).view(torch.float32)


def _split(x: Tensor, axis: int, place_of_rest: int) -> tuple[Tensor, Tensor]:
    """The high part, and in bfloat16 the rest and the whole of x, side by side along this axis."""
    high, shape = _high(x), [2 * size if index == axis else size for index, size in enumerate(x.shape)]
    both = torch.empty(shape, dtype=torch.bfloat16, device=x.device, memory_format=torch.channels_last)
    halves = both.chunk(2, axis)
    torch.sub(x, high, out=halves[place_of_rest])
    halves[1 - place_of_rest].copy_(x)
    return high, both


def _weights_gradient(y: Tensor, x: Tensor, site: Site) -> Tensor:
    """torch has no way to allow TF32 for one such call, so it is never split."""
    shape = (y.shape[1], x.shape[1] // site.groups, *site.taps)
    like = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=site.layout)
    options = (None, site.stride, site.padding, site.dilation, False, [0, 0], site.groups, [False, True, False])
    gradient: Tensor = torch.ops.aten.convolution_backward(y, x, like, *options)[1]
    return gradient


def _has_pairs(y: Tensor, x: Tensor, site: Site) -> bool:
    is_narrow = max(y.shape[1], x.shape[1]) <= _MOST_PAIRED and x.shape[3] % 2 == 0 and x.numel() > 0
    is_plain = site.rules.pairs_pixels and (*site.stride, *site.taps) == (1, 1, 3, 3)
    return is_narrow and is_plain and site.padding[1] in (1, 2)


def _weights_gradient_in_pairs(y: Tensor, x: Tensor, site: Site) -> Tensor:
    """With two neighbouring pixels as one of twice the channels, each tap comes once for either pixel of y."""
    outputs, inputs, first = y.shape[1], x.shape[1], 2 - site.padding[1]
    wide = site._replace(taps=(3, 4 - site.padding[1]), padding=(site.padding[0], 1))
    taps = regrouped(_weights_gradient(regrouped(y, 2 * outputs), regrouped(x, 2 * inputs), wide), inputs)
    return taps[:outputs, ..., first : first + 3] + taps[outputs:, ..., first + 1 : first + 4]


def _compute(which: int, operands: Sequence[Any], site: Site) -> Tensor:
    y, x, w = operands
    if which == W:
        dw = (_weights_gradient_in_pairs if _has_pairs(y, x, site) else _weights_gradient)(y, x, site)
        return dw if site.gain is None else dw.new_empty(dw.shape, dtype=torch.float32).copy_(dw).mul_(site.gain)
    image, spare = x, [0, 0]
    if which == X:
        axes = zip(site.size, site.padding, site.taps, site.dilation, site.stride)
        image, spare = y, [(size + 2 * pad - gap * (taps - 1) - 1) % stride for size, pad, taps, gap, stride in axes]
    if site.gain is not None:
        w = torch.mul(w, site.gain, out=torch.empty_like(w, dtype=image.dtype, memory_format=site.layout))
    geometry = (site.stride, site.padding, site.dilation, which == X, spare, site.groups)
    if not (site.rules.splits_float32 and w.dtype is torch.float32):
        return torch.convolution(image, w, None, *geometry)
    # x * w is about high * w_high + rest * w + x * w_rest. The last two are small, so bfloat16 is enough for them.
    (high, both), (w_high, w_both) = _split(image, 1, 0), _split(w, 0 if which == X else 1, 1)
    return convolution(high, w_high, geometry, tf32=True).add_(torch.convolution(both, w_both, None, *geometry))


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Any, x: Any, w: Any, which: int, site: Site, computed: list[Tensor]) -> Tensor:
        wanted = ctx.needs_input_grad[:3]  # An operand is needed only for the gradients of the others.
        ctx.save_for_backward(*(t if sum(wanted) > own else None for t, own in zip((y, x, w), wanted)))
        ctx.which, ctx.site = which, site
        return computed[0].detach() if computed else _compute(which, (y, x, w), site)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands, wanted = list(ctx.saved_tensors), list(ctx.needs_input_grad[:3])
        operands[ctx.which] = gradient
        wanted[W] &= not ctx.site.rules.skips_weights
        with without_autocast(gradient):
            return (*(derivative(i, operands, ctx.site) if wanted[i] else None for i in range(3)), None, None, None)


def derivative(which: int, operands: Sequence[Tensor | None], site: Site, *computed: Tensor) -> Tensor:
    """For Y, X or W, from the other two operands. If its value is `computed` already, that only gets its graph."""
    others = [None if i == which else t for i, t in enumerate(operands)]
    if not needs_gradient(others):
        return computed[0] if computed else _compute(which, others, site)
    result: Tensor = _Derivative.apply(*others, which, site, list(computed))
    return result


def recomputing(x: Tensor, again: Callable[[], Tensor], rules: Rules) -> ContextManager[object]:
    """A convolution within the block does not keep its operand x. The weights' gradient gets it from `again`."""
    identity, shape, dtype, device = id(x), x.shape, x.dtype, x.device

    def unpack(saved: Tensor | None) -> Tensor:
        if saved is not None:
            return saved
        with torch.no_grad():
            return torch.empty((), dtype=dtype, device=device).expand(shape) if rules.skips_weights else again()

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None if id(tensor) == identity else tensor, unpack)


def conv2d(x: Tensor, w: Tensor, stride: int, padding: int, rules: Rules, gain: float | None = None) -> Tensor:
    site = Site((stride, stride), (padding, padding), x.shape[2:], w.shape[2:], rules, gain=gain)
    return derivative(Y, (None, x, w), site)


def upsampling_conv2d(x: Tensor, w: Tensor, rules: Rules) -> Tensor:
    """A transposed convolution with the stride 2 and no padding. w is [O, I, height, width], as for `conv2d`."""
    size = [2 * side - 2 + taps for side, taps in zip(x.shape[2:], w.shape[2:])]
    return derivative(X, (x, None, w.transpose(0, 1)), Site((2, 2), (0, 0), size, w.shape[2:], rules))
