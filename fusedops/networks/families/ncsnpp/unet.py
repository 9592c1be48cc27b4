"""The U-Net that every version of the network has between its own first and last few lines."""

from __future__ import annotations

import functools
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops import _compat
from fusedops.graphs.branch import on_side_stream
from fusedops.networks.families.ncsnpp import blocks, layers
from fusedops.networks.families.ncsnpp.blocks import Sum
from fusedops.networks.families.ncsnpp.layers import convolution, expect, require
from fusedops.networks.steps import is_contiguous
from fusedops.networks.twins import Twin, label_of
from fusedops.ops.arguments import aligned
from fusedops.ops.scaled_conv import CHANNEL_MULTIPLE, features_of


class Shape(NamedTuple):
    """What the versions have under different names, or do differently."""

    blocks: int  # At each resolution.
    attention_axis: int = -1  # The side of an image that `attn_resolutions` is about.


@functools.lru_cache(maxsize=None)
def _norms_give_contiguous_images(device: torch.device) -> bool:
    """Then the layout of the network's input has no bearing on that of its result, nor on dropout's masks."""
    image = torch.zeros(2, 2, 2, 2, device=device).permute(0, 3, 1, 2)
    return functional.group_norm(image, 1).is_contiguous()


def _streamed(x: Tensor) -> Tensor:
    require(x.shape[1] % CHANNEL_MULTIPLE == 0)
    return aligned(x.float(), torch.channels_last)


def _padded(x: Tensor) -> Tensor:
    """With zeros, to as many outputs as tensor cores take."""
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1) + [0, -len(x) % CHANNEL_MULTIPLE])


class _Walk:
    """Takes the modules in their order."""

    def __init__(self, network: Twin, modules: Iterator[Twin], shape: Shape, conditions: blocks.Conditions) -> None:
        self._network, self._modules, self._shape, self._conditions = network, modules, shape, conditions

    def _next(self, *labels: str) -> Twin:
        return expect(next(self._modules, None), *labels)

    def _residual(self, x: Tensor) -> Sum:
        return blocks.residual(self._next(*blocks.ADAPTIVE_NORMS), x, self._conditions)

    def _attention(self, h: Sum) -> Sum:
        return blocks.attention(self._next("ncsnpp.AttnBlockpp"), h.tensor())

    def _with_attention(self, h: Sum) -> Sum:
        is_due = h.features.node.shape[self._shape.attention_axis] in self._network.attn_resolutions
        return self._attention(h) if is_due else h

    def _halved(self, layer: object, x: Tensor) -> Tensor:
        down, filters = expect(layer, "ncsnpp.Downsample"), self._conditions.filters
        if not down.with_conv:
            return layers.filtered(x, filters.of(down, x, 1, 2))
        if not down.fir:
            padded: Tensor = expect(down.Conv_0, "torch.Conv2d")(functional.pad(x, (0, 1, 0, 1)))
            return padded
        conv = expect(down.Conv2d_0, "ncsnpp.Conv2d")
        require(conv.down and not conv.up and conv.use_bias)
        blur = filters.get(conv.resample_kernel, padding=len(conv.resample_kernel) + conv.weight.shape[3] - 3)
        return layers.convolve(layers.filtered(x, blur), conv.weight, conv.bias, stride=2)

    def _with_input(self, h: Tensor, pyramid: Tensor) -> tuple[Tensor, Tensor]:
        """Both after a halving of the resolution."""
        network = self._network
        if network.progressive_input == "residual":
            halved = self._halved(self._next("ncsnpp.Downsample"), pyramid)
            h = pyramid = Sum(features_of(halved), h, blocks.gain_of(network)).tensor()
        elif network.progressive_input == "input_skip":
            pyramid, combiner = self._halved(network.pyramid_downsample, pyramid), self._next("ncsnpp.Combine")
            require(combiner.method in ("cat", "sum"))
            conv = convolution(combiner.Conv_0, pyramid.shape[1], 1)
            own = features_of(_streamed(layers.convolve(pyramid, conv.weight, conv.bias)))
            h = Sum(own).tensor(h) if combiner.method == "cat" else Sum(own, h).tensor()
        return h, pyramid

    def _image(self, h: Tensor) -> Tensor:
        norm = self._conditions.norm(self._next("torch.GroupNorm"), self._network.act, h.shape[1])
        conv = convolution(next(self._modules, None), h.shape[1], 3)
        w, bias = on_side_stream(lambda: (_padded(conv.weight), _padded(conv.bias)))
        # No later sum averages the rounding of this one. In a trained network, float16's would outweigh the rest.
        scaled = blocks.scaled_weights(w, norm, h.shape) if _compat.autocast_dtype(h.device) else None
        return Sum(blocks.norm_conv(features_of(h), norm, w, bias, scaled)).tensor()[:, : conv.out_channels]

    def _with_output(self, h: Tensor, pyramid: Tensor | None) -> Tensor:
        if pyramid is None:
            return self._image(h)
        up = expect(self._network.pyramid_upsample, "ncsnpp.Upsample")
        require(up.fir and not up.with_conv)  # As written, the other kinds raise an error.
        return layers.filtered(pyramid, self._conditions.filters.of(up, pyramid, 2, 1)) + self._image(h)

    def descend(self, x: Tensor) -> list[Tensor]:
        """The skip connections."""
        conv, pyramid = convolution(next(self._modules, None), x.shape[1], 3), x
        skips = [_streamed(layers.convolve(x, conv.weight, conv.bias, padding=1))]
        for level in reversed(range(self._network.num_resolutions)):
            for _ in range(self._shape.blocks):
                skips.append(self._with_attention(self._residual(skips[-1])).tensor())
            if level:
                h, pyramid = self._with_input(self._residual(skips[-1]).tensor(), pyramid)
                skips.append(h)
        return skips

    def ascend(self, skips: list[Tensor]) -> Tensor:
        """h is bound anew at every step, so that no tensor outlasts its use."""
        h: Any = self._residual(self._attention(self._residual(skips[-1])).tensor())
        pyramid = None
        for level in reversed(range(self._network.num_resolutions)):
            for _ in range(self._shape.blocks + 1):
                h = h.tensor(skips.pop())
                h = self._residual(h)
            h = self._with_attention(h).tensor()
            if not level or self._network.progressive == "output_skip":
                pyramid = self._with_output(h, pyramid)
            h = self._residual(h) if level else None
        require(next(self._modules, None) is None)
        assert pyramid is not None
        return pyramid


def run(
    network: Twin, modules: Sequence[Twin], shape: Shape, x: Tensor, temb: Tensor | None, zemb: Tensor | None = None
) -> Tensor:
    """`modules` are those that follow the time's embedding."""
    require(x.dim() == 4 and x.numel() and (is_contiguous(x) or _norms_give_contiguous_images(x.device)))
    require(network.resblock_type != "ddpm" and network.progressive in ("none", "output_skip"))
    residuals = [module for module in modules if label_of(module) in blocks.ADAPTIVE_NORMS]
    walk = _Walk(network, iter(modules), shape, blocks.Conditions(residuals, x, temb, zemb))
    y = walk.ascend(walk.descend(x))
    return torch.empty(y.shape, dtype=_compat.autocast_dtype(x.device) or y.dtype, device=y.device).copy_(y)
