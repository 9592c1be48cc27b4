"""Convolutions whose derivatives of every order are again plain convolutions.

The number <y, conv(x, w)> is linear in each of y, x and w. Its derivative for y is the convolution, that for x the
transposed convolution, and that for w the weights' gradient. So the backward pass of any of the three puts the incoming
gradient in that operand's place, and takes the other two derivatives.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops._compat import convolution, without_autocast
from fusedops.ops.modulated_conv2d import regrouped
from fusedops.ops.routes import needs_gradient

_Y, _X, _W = range(3)
_TF32_BITS = -(2**13)  # The bits of a float32 that TF32 has.
_LAYOUT = torch.channels_last
_MOST_PAIRED = 32  # Channels. cuDNN's weights' gradient takes twice as long for these as for pairs of them.


class Rules:
    """What the convolutions of one forward pass share."""

    def __init__(self, use_3xtf32: bool = False) -> None:
        self.use_3xtf32 = use_3xtf32  # A float32 convolution may be made of three TF32 ones.
        # Autograd does not tell a Python function which of its gradients a backward pass will use. So whoever starts
        # a pass that needs no weight's gradient says so here.
        self.skips_weights = False


class _Site(NamedTuple):
    stride: int
    padding: int
    size: Sequence[int]  # The height and width of x.
    taps: Sequence[int]  # Those of w.
    rules: Rules


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two parts that add up to x exactly. TF32 holds the first, and the second to within 2 ** -20 of x."""
    high = (x.view(torch.int32) & _TF32_BITS).view(torch.float32)
    return high, x - high


def _weights_gradient(y: Tensor, x: Tensor, taps: Sequence[int], stride: int, padding: Sequence[int]) -> Tensor:
    """torch has no way to allow TF32 for one such call, so it is never split."""
    like = torch.empty((y.shape[1], x.shape[1], *taps), dtype=x.dtype, device=x.device, memory_format=_LAYOUT)
    options = (None, [stride] * 2, padding, [1, 1], False, [0, 0], 1, [False, True, False])
    gradient: Tensor = torch.ops.aten.convolution_backward(y, x, like, *options)[1]
    return gradient


def _has_pairs(y: Tensor, x: Tensor, site: _Site) -> bool:
    is_narrow = max(y.shape[1], x.shape[1]) <= _MOST_PAIRED and x.shape[3] % 2 == 0 and x.numel() > 0
    return is_narrow and (site.stride, *site.taps) == (1, 3, 3) and site.padding in (1, 2)


def _weights_gradient_in_pairs(y: Tensor, x: Tensor, padding: int) -> Tensor:
    """With two neighbouring pixels as one of twice the channels, each tap comes once for either pixel of y."""
    outputs, inputs, first = y.shape[1], x.shape[1], 2 - padding
    paired = _weights_gradient(regrouped(y, 2 * outputs), regrouped(x, 2 * inputs), (3, 4 - padding), 1, (padding, 1))
    taps = regrouped(paired, inputs)
    return taps[:outputs, ..., first : first + 3] + taps[outputs:, ..., first + 1 : first + 4]


def _compute(which: int, y: Any, x: Any, w: Any, site: _Site) -> Tensor:
    stride, padding = [site.stride] * 2, [site.padding] * 2
    if which == _W and _has_pairs(y, x, site):
        return _weights_gradient_in_pairs(y, x, site.padding)
    if which == _W:
        return _weights_gradient(y, x, site.taps, site.stride, padding)
    image, spare = x, [0, 0]
    if which == _X:
        image, spare = y, [(size + 2 * site.padding - taps) % site.stride for size, taps in zip(site.size, site.taps)]
    geometry = (stride, padding, [1, 1], which == _X, spare, 1)
    if not (site.rules.use_3xtf32 and w.dtype is torch.float32):
        return torch.convolution(image, w, None, *geometry)
    (high, low), (w_high, w_low) = _split(image), _split(w)
    result = convolution(low, w_high, geometry, tf32=True)
    return result.add_(convolution(high, w_low, geometry, tf32=True)).add_(
        convolution(high, w_high, geometry, tf32=True)
    )


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Any, x: Any, w: Any, which: int, site: _Site) -> Tensor:
        wanted = ctx.needs_input_grad[:3]  # An operand is needed only for the gradients of the others.
        ctx.save_for_backward(*(t if sum(wanted) > own else None for t, own in zip((y, x, w), wanted)))
        ctx.which, ctx.site = which, site
        return _compute(which, y, x, w, site)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands, wanted = list(ctx.saved_tensors), list(ctx.needs_input_grad[:3])
        operands[ctx.which] = gradient
        wanted[_W] &= not ctx.site.rules.skips_weights
        with without_autocast(gradient):
            return (*(_derivative(i, operands, ctx.site) if wanted[i] else None for i in range(3)), None, None)


def _derivative(which: int, operands: Sequence[Tensor | None], site: _Site) -> Tensor:
    y, x, w = others = [None if i == which else t for i, t in enumerate(operands)]
    result: Tensor = (
        _Derivative.apply(y, x, w, which, site) if needs_gradient(others) else _compute(which, y, x, w, site)
    )
    return result


def conv2d(x: Tensor, w: Tensor, stride: int, padding: int, rules: Rules) -> Tensor:
    return _derivative(_Y, (None, x, w), _Site(stride, padding, x.shape[2:], w.shape[2:], rules))


def upsampling_conv2d(x: Tensor, w: Tensor, rules: Rules) -> Tensor:
    """A transposed convolution with the stride 2 and no padding. w is [O, I, height, width], as for `conv2d`."""
    size = [2 * side - 2 + taps for side, taps in zip(x.shape[2:], w.shape[2:])]
    return _derivative(_X, (x, None, w.transpose(0, 1)), _Site(2, 0, size, w.shape[2:], rules))
