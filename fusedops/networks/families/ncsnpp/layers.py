"""Reads torch's layers within a block, and runs those that the fused form leaves to torch.

The functions of this family raise Unusual for whatever they were not written for.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.networks.steps import OTHER_ARGUMENTS, UNKNOWN_PART, Unusual
from fusedops.networks.twins import Twin, label_of
from fusedops.ops import modulated_conv2d
from fusedops.ops.scaled_conv import CHANNEL_MULTIPLE, Filter
from fusedops.ops.upfirdn2d import Resampling, upfirdn2d

_ACTIVATIONS = {"torch.SiLU": "swish", "torch.ReLU": "relu", "torch.ELU": "elu", "torch.LeakyReLU": "lrelu"}


def require(is_usual: object) -> None:
    if not is_usual:
        raise Unusual(OTHER_ARGUMENTS.reason)


def expect(layer: object, *labels: str) -> Twin:
    if not (isinstance(layer, Twin) and label_of(layer) in labels):
        raise Unusual(UNKNOWN_PART.reason)
    return layer


def uses_float16(device: torch.device) -> bool:
    """Only in place of convolutions that would have had no more precision."""
    if _compat.autocast_dtype(device):
        return modulated_conv2d.has_tensor_cores(device, torch.float16)
    return _compat.tf32_switches()[0] and modulated_conv2d.has_tensor_cores(device, torch.float32)


def activation_of(layer: object) -> tuple[str, float]:
    """Its name in bias_act, and its alpha."""
    name = _ACTIVATIONS[str(label_of(expect(layer, *_ACTIVATIONS)))]
    slope = getattr(layer, "negative_slope", 0.0)
    require(abs(slope) <= 1 and getattr(layer, "alpha", 1) == 1)
    return name, slope


def convolution(layer: object, inputs: int, size: int) -> Twin:
    """One that has a bias, and keeps the size of the image."""
    conv = expect(layer, "torch.Conv2d")
    geometry = conv.weight.shape[1:], conv.stride, conv.padding, conv.dilation, conv.groups
    require(geometry == ((inputs, size, size), (1, 1), (size // 2, size // 2), (1, 1), 1) and conv.bias is not None)
    return conv


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 0) -> Tensor:
    """Without tensor cores, cuDNN is slower on channels-last images. Programs replace functional.conv2d, and an
    attention block must not feel that.

    An image's few channels keep the author's layout. cuDNN may then do without TF32, as it does for the author, and a
    trained network magnifies the rounding of its input.
    """
    is_last = uses_float16(x.device) and x.shape[1] % CHANNEL_MULTIPLE == 0
    layout = torch.channels_last if is_last else torch.contiguous_format
    w = w.flatten().view(w.shape)  # Its gradient then has its strides, as DistributedDataParallel expects.
    return torch.conv2d(x.contiguous(memory_format=layout), w, bias, stride, padding)


class Filters:
    """Those of one call. They are filled in on the device, since a graph cannot copy from the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._made: dict[tuple[float, ...], Tensor] = {}

    def get(self, taps: Sequence[float], up: int = 1, down: int = 1, padding: int | None = None) -> Filter:
        """`padding` is the sum for both sides. Without it, the size of an image changes only by the factors."""
        require(isinstance(taps, (list, tuple)) and all(type(tap) in (int, float) for tap in taps) and sum(taps))
        shares = tuple(tap / sum(taps) for tap in taps)
        if shares not in self._made:
            row = torch.stack([torch.full((), share, dtype=torch.float32, device=self._device) for share in shares])
            self._made[shares] = row[:, None] * row
        spare = len(taps) - up * down if padding is None else padding
        sides = (spare + 1) // 2 + up - 1, spare // 2
        growth = (up * sum(map(abs, shares))) ** 2
        return Filter(self._made[shares], Resampling(up, up, down, down, *sides, *sides, False, up * up), growth)

    def of(self, layer: Twin, x: Tensor, up: int, down: int) -> Filter:
        """Without `fir`, pixels are repeated or averaged."""
        require(layer.fir or not (x.shape[2] % down or x.shape[3] % down))
        return self.get(layer.fir_kernel if layer.fir else (1, 1), up, down)


def filtered(x: Tensor, by: Filter) -> Tensor:
    r = by.resampling
    return upfirdn2d(x, by.taps, r.up_x, r.down_x, [r.left, r.right, r.top, r.bottom], gain=r.gain)
