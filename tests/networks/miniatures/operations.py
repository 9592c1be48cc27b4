"""Stands for the families' modules of ops."""

from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import fusedops

activation_funcs = {
    "linear": SimpleNamespace(def_alpha=0, def_gain=1),
    "lrelu": SimpleNamespace(def_alpha=0.3, def_gain=1.25),  # Not the usual ones, so that it shows.
}
conv2d_gradfix = SimpleNamespace(enabled=True, weight_gradients_disabled=False)


def bias_act(x, b, act="linear", gain=None, clamp=None):
    """As in NVIDIA's plugin, the gradient passes the clamp if `act` is linear, or if x's dtype rounds that down."""
    entry = activation_funcs[act]
    gain = entry.def_gain if gain is None else gain
    y = fusedops.bias_act(x, b, 1, act, entry.def_alpha, gain, clamp, "ref")
    if clamp is None or (act != "linear" and (x.dtype != torch.float16 or float(np.float16(clamp)) >= clamp)):
        return y
    unclamped = fusedops.bias_act(x, b, 1, act, entry.def_alpha, gain, None, "ref")
    return y.detach() + (unclamped - unclamped.detach())


def fused_leaky_relu(x, bias, negative_slope=0.2, scale=2**0.5):
    return fusedops.bias_act(x, bias, 1, "lrelu", negative_slope, scale, impl="ref")


def upfirdn2d(x, f, up=1, pad=(0, 0)):
    return fusedops.upfirdn2d(x, f, up, padding=[*pad, *pad], impl="ref")


def upsample2d(x, f, up=2):
    return fusedops.upsample2d(x, f, up, impl="ref")


def downsample2d(x, f, **options):
    return fusedops.downsample2d(x, f, **options, impl="ref")


def filtered_lrelu(*arguments):
    return fusedops.filtered_lrelu(*arguments, impl="ref")


def _obeying_the_switch(weight):
    """Under `no_weight_gradients`, a backward pass does not go on from a convolution to its weights."""
    if not weight.requires_grad:
        return weight
    alias = weight.view_as(weight)
    alias.grad_fn.register_hook(lambda *_: (None,) if conv2d_gradfix.weight_gradients_disabled else None)
    return alias


def conv2d(x, weight, *options):
    return functional.conv2d(x, _obeying_the_switch(weight), *options)


def conv2d_resample(x, weights, padding, transposed=False):
    """`weights` is [N, O, I, size, size]."""
    pairs = zip(x[:, None].contiguous(), _obeying_the_switch(weights.to(x.dtype)))
    if transposed:
        return torch.cat([functional.conv_transpose2d(image, w.transpose(0, 1), stride=2) for image, w in pairs])
    return torch.cat([functional.conv2d(image, w, padding=padding) for image, w in pairs]).contiguous()


def styled(weight, styles, demodulate):
    weights = weight * styles[:, None, :, None, None]
    return weights * ((weights * weights).sum([2, 3, 4], keepdim=True) + 1e-8).rsqrt() if demodulate else weights


def low_pass(gain=1):
    """Lopsided, so that a filter that is flipped or transposed shows."""
    f = torch.tensor([1.0, 3, 4, 2])[:, None] * torch.tensor([2.0, 3, 3, 1])
    return f * (gain / f.sum())


def parameter(*shape):
    return torch.nn.Parameter(torch.randn(shape))
