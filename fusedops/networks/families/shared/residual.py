"""The fused blocks of a discriminator, which stay channels-last from the image to the last block."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops.networks import modes
from fusedops.networks.families.shared import flow
from fusedops.networks.families.shared.flow import Features
from fusedops.networks.steps import NO_TENSOR_CORES, OTHER_ARGUMENTS, AsWritten
from fusedops.ops.styled_act import GROUP, Activation, Output
from fusedops.ops.training.convolution import conv2d
from fusedops.ops.training.residual_block import Leak, activate, activate_and_add, activate_and_blur
from fusedops.ops.upfirdn2d import upfirdn2d

_RESIDUAL_GAIN = math.sqrt(0.5)


class Layer(NamedTuple):
    """A convolution with weight * weight_gain, which keeps the size or halves it, and then a bias and an activation."""

    weight: Tensor
    weight_gain: float
    blur: Tensor | None  # 4 x 4. If there is one, it comes first, and the size is halved.
    bias: Tensor | None
    leak: Leak = Leak()

    def times(self, factor: float) -> Layer:
        leak = self.leak.times(factor)
        if self.bias is None and leak == Leak(gain=leak.gain):  # Then the layer needs no pass.
            return self._replace(weight_gain=self.weight_gain * leak.gain, leak=Leak())
        return self._replace(leak=leak)

    def convolve(self, x: Tensor, is_blurred: bool = False) -> Tensor:
        weight, (_, inputs, size, _) = self.weight, self.weight.shape
        if x.shape[1] > inputs:
            weight = functional.pad(weight, [0, 0, 0, 0, 0, x.shape[1] - inputs])
        stride, padding = (1, size // 2) if self.blur is None else (1 if size == 1 else 2, 0)
        if self.blur is not None and not is_blurred:
            x = upfirdn2d(x, self.blur, down=2 // stride, padding=size // 2 + 1)
        return conv2d(x, weight, stride, padding, modes.current().rules, self.weight_gain)

    def finish(self, u: Tensor) -> Tensor:
        return u if self.bias is None and self.leak == Leak() else activate(u, self.bias, self.leak)

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(self.convolve(x))


class Block(NamedTuple):
    first: Layer
    second: Layer
    skip: Layer | None

    def __call__(self, x: Tensor) -> Tensor:
        first, second, skip = self
        if second.blur is not None and second.weight.shape[-1] == 3:
            u = second.convolve(activate_and_blur(first.convolve(x), first.bias, second.blur, first.leak), True)
        else:
            u = second.convolve(first(x))
        if skip is None:
            return second.finish(u)
        return activate_and_add(u, second.bias, skip.times(_RESIDUAL_GAIN)(x), second.leak.times(_RESIDUAL_GAIN))


def checked(layer: Layer, padding: int) -> Layer | None:
    size = layer.weight.shape[-1]
    has_usual_blur = layer.blur is None or layer.blur.shape == (4, 4)
    return layer if flow.is_weight(layer.weight) and 2 * padding + 1 == size and has_usual_blur else None


def run(blocks: Sequence[Block | Layer], x: Features | Tensor, dtype: torch.dtype) -> Features | AsWritten:
    weight = blocks[0].first.weight if isinstance(blocks[0], Block) else blocks[0].weight
    if not flow.is_input(x, weight, torch.float16, torch.float32):
        return OTHER_ARGUMENTS
    if not flow.is_fast(weight, dtype):
        return NO_TENSOR_CORES
    if isinstance(x, Features):  # The result of an earlier block.
        y = x.x.to(dtype)
    else:
        y = flow.features(x).write(Output(dtype, -(-x.shape[1] // GROUP) * GROUP, True))
    for block in blocks:
        y = block(y)
    return Features(y, Activation(y.shape[1]))
