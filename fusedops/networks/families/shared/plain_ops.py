"""The ops of the plain networks. It stands for each of the repositories' modules of ops, under their names."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops.ops import bias_act as bias_act_op
from fusedops.ops import filtered_lrelu as filtered_lrelu_op
from fusedops.ops import filters
from fusedops.ops import upfirdn2d as upfirdn2d_op


class Activation(NamedTuple):
    def_alpha: float
    def_gain: float


activation_funcs = {
    "linear": Activation(0, 1),
    "relu": Activation(0, math.sqrt(2)),
    "lrelu": Activation(0.2, math.sqrt(2)),
    "tanh": Activation(0, 1),
}
IMPL = "cuda"  # With "ref" the plain networks use none of our kernels, and so can judge them.
FLOAT16_DEVICES = ("cuda",)  # Elsewhere the repositories compute in float32.
enabled, weight_gradients_disabled = True, False  # As conv2d_gradfix's.


def bias_act(
    x: Tensor, b: Tensor | None, act: str = "linear", gain: float | None = None, clamp: float | None = None
) -> Tensor:
    """As in NVIDIA's plugin, the gradient passes the clamp if `act` is linear, or if x's dtype rounds that down."""
    slope, usual_gain = activation_funcs[act]
    options = 1, act, slope, usual_gain if gain is None else gain
    y = bias_act_op.bias_act(x, b, *options, clamp, IMPL)
    if clamp is None or not y.requires_grad or (act != "linear" and bias_act_op.plugin_masks_gradient(clamp, x.dtype)):
        return y
    unclamped = bias_act_op.bias_act(x, b, *options, None, IMPL)
    return y.detach() + (unclamped - unclamped.detach())


def fused_leaky_relu(x: Tensor, bias: Tensor, negative_slope: float = 0.2, scale: float = 2**0.5) -> Tensor:
    return bias_act_op.bias_act(x, bias, 1, "lrelu", negative_slope, scale, impl=IMPL)


def upfirdn2d(x: Tensor, f: Tensor, up: int = 1, pad: Sequence[int] = (0, 0)) -> Tensor:
    return upfirdn2d_op.upfirdn2d(x, f, up, padding=[*pad, *pad], impl=IMPL)


def upsample2d(x: Tensor, f: Tensor, up: int = 2) -> Tensor:
    return filters.upsample2d(x, f, up, impl=IMPL)


def downsample2d(x: Tensor, f: Tensor, down: int = 2, padding: int = 0, flip_filter: bool = False) -> Tensor:
    return filters.downsample2d(x, f, down, padding, flip_filter, impl=IMPL)


def filtered_lrelu(
    x: Tensor,
    taps: tuple[Tensor | None, Tensor | None],
    b: Tensor,
    factors: tuple[int, int],
    padding: Sequence[int],
    leak: tuple[float, float, float | None],
) -> Tensor:
    """`taps` and `factors` are for up and then down. `leak` has the gain, the slope and the clamp."""
    (up, down), (gain, slope, clamp) = factors, leak
    return filtered_lrelu_op.filtered_lrelu(x, taps[0], taps[1], b, up, down, padding, gain, slope, clamp, impl=IMPL)


def _obeying_the_switch(weight: Tensor) -> Tensor:
    """With `weight_gradients_disabled`, a backward pass does not go on from a convolution to its weights."""
    alias = weight.view_as(weight)
    if alias.grad_fn is not None:
        alias.grad_fn.register_hook(lambda *_: (None,) if enabled and weight_gradients_disabled else None)
    return alias


def conv2d(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0, groups: int = 1) -> Tensor:
    return functional.conv2d(x, _obeying_the_switch(weight.to(x.dtype)), None, stride, padding, 1, groups)


def convolve(x: Tensor, weights: Tensor, padding: int, doubles: bool = False) -> Tensor:
    """`weights` is [N, O, I, size, size], for each of the N images, or [1, ...] for all. Doubling is a transposed
    convolution with the stride 2, which has no padding and leaves the blur to the caller."""
    groups, outputs = weights.shape[:2]
    side_by_side = x.contiguous().view(len(x) // groups, -1, *x.shape[2:])
    if doubles:
        transposed = _obeying_the_switch(weights.transpose(1, 2).flatten(0, 1).to(x.dtype))
        y = functional.conv_transpose2d(side_by_side, transposed, stride=2, groups=groups)
    else:
        y = conv2d(side_by_side, weights.flatten(0, 1), 1, padding, groups)
    return y.contiguous().view(len(x), outputs, *y.shape[2:])


def demodulation(weights: Tensor, eps: float = 1e-8) -> Tensor:
    """Equation 3 of "Analyzing and Improving the Image Quality of StyleGAN", as [N, O, 1, 1, 1]."""
    return (weights.square().sum([2, 3, 4], keepdim=True) + eps).rsqrt()


def modulated(weight: Tensor, styles: Tensor, demodulate: bool, eps: float = 1e-8) -> Tensor:
    weights = weight * styles[:, None, :, None, None]
    return weights * demodulation(weights, eps) if demodulate else weights


def dtype_for(x: Tensor, wants_float16: bool) -> torch.dtype:
    return torch.float16 if wants_float16 and x.device.type in FLOAT16_DEVICES else torch.float32


def unit_rms(x: Tensor) -> Tensor:
    return x / (x.square().mean(1, keepdim=True) + 1e-8).sqrt()


def with_deviation(x: Tensor, group_size: int) -> Tensor:
    """Adds a channel that holds the mean standard deviation within each group of images."""
    groups = x.reshape(min(group_size, len(x)), -1, x[0].numel())
    deviations = (groups.var(0, unbiased=False) + 1e-8).sqrt().mean(1).repeat(len(groups))
    return torch.cat([x, deviations[:, None, None, None].expand_as(x[:, :1])], 1)


def binomial_filter(gain: float = 1) -> Tensor:
    return filters.setup_filter([1, 3, 3, 1]) * gain
