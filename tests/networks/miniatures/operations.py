"""Stands for the families' modules of ops."""

from types import SimpleNamespace

import torch
from torch.nn import functional

import fusedops

activation_funcs = {
    "linear": SimpleNamespace(def_alpha=0, def_gain=1),
    "lrelu": SimpleNamespace(def_alpha=0.3, def_gain=1.25),  # Not the usual ones, so that it shows.
}
conv2d_gradfix = SimpleNamespace(enabled=True, weight_gradients_disabled=False)


def bias_act(x, b, act="linear", gain=None, clamp=None):
    entry = activation_funcs[act]
    return fusedops.bias_act(x, b, 1, act, entry.def_alpha, entry.def_gain if gain is None else gain, clamp, "ref")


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


def conv2d_resample(x, weights, padding, transposed=False):
    """`weights` is [N, O, I, size, size]."""
    pairs = zip(x[:, None].contiguous(), weights.to(x.dtype))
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
