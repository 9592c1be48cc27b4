"""Steps for NVIDIA's and rosinality's discriminators, which stay channels-last from the image to the last block."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedops.graphs.slots import Role
from fusedops.networks import flow, modes
from fusedops.networks.dense import has_masking_clamp, nvidia_activation
from fusedops.networks.flow import OTHER_ARGUMENTS, UNKNOWN_PART, Features
from fusedops.networks.methods import AsWritten, Method, Unshaped
from fusedops.networks.twins import form_of
from fusedops.ops.styled_act import GROUP, Activation, Output
from fusedops.ops.training.convolution import conv2d
from fusedops.ops.training.residual_block import Leak, activate, activate_and_add, activate_and_blur
from fusedops.ops.upfirdn2d import upfirdn2d

_RESIDUAL_GAIN = math.sqrt(0.5)


class _Layer(NamedTuple):
    """A convolution with weight * weight_gain, which keeps the size or halves it, and then a bias and an activation."""

    weight: Tensor
    weight_gain: float
    blur: Tensor | None  # 4 x 4. If there is one, it comes first, and the size is halved.
    bias: Tensor | None
    leak: Leak = Leak()

    def times(self, factor: float) -> _Layer:
        leak = self.leak.times(factor)
        if self.bias is None and leak == Leak(gain=leak.gain):  # Then the layer needs no pass.
            return self._replace(weight_gain=self.weight_gain * leak.gain, leak=Leak())
        return self._replace(leak=leak)

    def convolve(self, x: Tensor, is_blurred: bool = False) -> Tensor:
        _, inputs, size, _ = self.weight.shape
        # Flat, so that the weight's gradient comes back contiguous.
        weight = (self.weight.flatten() * self.weight_gain).view_as(self.weight)
        if x.shape[1] > inputs:
            weight = functional.pad(weight, [0, 0, 0, 0, 0, x.shape[1] - inputs])
        stride, padding = (1, size // 2) if self.blur is None else (1 if size == 1 else 2, 0)
        if self.blur is not None and not is_blurred:
            x = upfirdn2d(x, self.blur, down=2 // stride, padding=size // 2 + 1)
        return conv2d(x, weight.to(x.dtype, memory_format=torch.channels_last), stride, padding, modes.current().rules)

    def finish(self, u: Tensor) -> Tensor:
        return u if self.bias is None and self.leak == Leak() else activate(u, self.bias, self.leak)

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(self.convolve(x))


class _Block(NamedTuple):
    first: _Layer
    second: _Layer
    skip: _Layer | None

    def __call__(self, x: Tensor) -> Tensor:
        first, second, skip = self
        if second.blur is not None and second.weight.shape[-1] == 3:
            u = second.convolve(activate_and_blur(first.convolve(x), first.bias, second.blur, first.leak), True)
        else:
            u = second.convolve(first(x))
        if skip is None:
            return second.finish(u)
        return activate_and_add(u, second.bias, skip.times(_RESIDUAL_GAIN)(x), second.leak.times(_RESIDUAL_GAIN))


def _checked(layer: _Layer, padding: Any) -> _Layer | None:
    size = layer.weight.shape[-1]
    fits = (
        flow.is_weight(layer.weight) and 2 * padding + 1 == size and (layer.blur is None or layer.blur.shape == (4, 4))
    )
    return layer if fits else None


def _run(blocks: list[Any], x: Features | Tensor, dtype: torch.dtype) -> Features | AsWritten:
    """`blocks` are each a _Block or a _Layer."""
    weight = getattr(blocks[0], "first", blocks[0]).weight
    if not flow.is_input(x, weight, torch.float16, torch.float32):
        return OTHER_ARGUMENTS
    if not flow.is_fast(weight, dtype):
        return flow.NO_TENSOR_CORES
    if isinstance(x, Features):  # The result of an earlier block.
        y = x.x.to(dtype)
    else:
        y = flow.features(x).write(Output(dtype, -(-x.shape[1] // GROUP) * GROUP, True))
    for block in blocks:
        y = block(y)
    return Features(y, Activation(y.shape[1]))


def _nvidia_layer(layer: Any, dtype: torch.dtype) -> _Layer | None:
    if form_of(layer) != "discriminator.nvidia_layer" or layer.up != 1 or layer.down not in (1, 2):
        return None
    activation = nvidia_activation(layer, layer.activation)
    if activation is None or not has_masking_clamp(layer.activation, layer.conv_clamp, dtype):
        return None
    leak = Leak(activation[0], float(layer.act_gain), layer.conv_clamp)
    found = _Layer(
        layer.weight, float(layer.weight_gain), layer.resample_filter if layer.down == 2 else None, layer.bias, leak
    )
    return _checked(found, layer.padding)


def nvidia_block(
    self: Any, x: Features | Tensor | None, img: Tensor | None, force_fp32: bool = False
) -> tuple[Features, Tensor | None] | AsWritten:
    is_first = not self.in_channels
    given = img if is_first else x
    if self.architecture == "skip" or self.channels_last or is_first != (x is None) or given is None:
        return OTHER_ARGUMENTS
    names = ["conv0", "conv1", *["skip"] * (self.architecture == "resnet"), *["fromrgb"] * is_first]
    dtype = torch.float16 if self.use_fp16 and not force_fp32 else torch.float32
    layers: dict[str, Any] = {name: _nvidia_layer(getattr(self, name), dtype) for name in names}
    if not all(layers.values()):
        return UNKNOWN_PART
    if given.shape[2:] != (self.resolution,) * 2:
        return OTHER_ARGUMENTS
    if isinstance(given, Tensor) and is_first:
        given = given.contiguous()  # As the author's conversion does.
    blocks = [layers["fromrgb"]] if is_first else []
    blocks.append(_Block(layers["conv0"], layers["conv1"], layers.get("skip")))
    y = _run(blocks, given, dtype)
    return y if isinstance(y, AsWritten) else (y, None if is_first else img)


def _rosinality_layer(sequence: Any) -> _Layer | None:
    """A ConvLayer is a sequence of a blur if it halves, a convolution, and perhaps an activation."""
    if form_of(sequence) != "sequence":
        return None
    parts: dict[Any, Any] = {form_of(part): part for part in sequence}
    order = ("rosinality.blur", "discriminator.rosinality_convolution", "rosinality.activation")
    blur, conv, activation = map(parts.get, order)
    if conv is None or list(sequence) != [part for part in (blur, conv, activation) if part is not None]:
        return None
    reach = conv.weight.shape[-1] // 2
    wanted = (1, reach, None) if blur is None else (2, 0, (reach + 1, reach + 1))
    if (conv.stride, conv.padding, None if blur is None else tuple(blur.pad)) != wanted:
        return None
    layer = _Layer(conv.weight, conv.scale, None if blur is None else blur.kernel, conv.bias)
    if activation is None:
        return _checked(layer, reach)
    layer = layer._replace(bias=activation.bias, leak=Leak(float(activation.negative_slope), float(activation.scale)))
    return _checked(layer, reach) if conv.bias is None else None


def _rosinality_block(block: Any) -> _Block | None:
    layers: list[Any] = [_rosinality_layer(part) for part in (block.conv1, block.conv2, block.skip)]
    return _Block(*layers) if all(layers) else None


def rosinality_block(self: Any, input: Tensor) -> Features | AsWritten:
    block = _rosinality_block(self)
    if block is None:
        return UNKNOWN_PART
    return _run([block], input, torch.float32) if input.dtype is torch.float32 else OTHER_ARGUMENTS


def rosinality_trunk(self: Any, input: Tensor) -> Tensor | AsWritten:
    """The sequence of a layer from RGB and the residual blocks."""
    parts = list(self)
    if {form_of(part) for part in parts[1:]} != {"discriminator.rosinality_block"}:
        return UNKNOWN_PART
    if input.dtype is not torch.float32:
        return OTHER_ARGUMENTS
    blocks = [_rosinality_layer(parts[0]), *map(_rosinality_block, parts[1:])]
    if not all(blocks):
        return UNKNOWN_PART
    # His augmentation gives channels-last images, and his first activation makes them contiguous.
    result: Tensor | AsWritten = flow.finish(_run(blocks, input.contiguous(), torch.float32))
    return result


_BIAS = ("out_channels",)
METHODS = {
    "discriminator.nvidia_layer": Method(
        tensors={
            "weight": ("out_channels", "in_channels", "size", "size"),
            "bias": _BIAS,
            "resample_filter": Unshaped.FILTER,
        }
    ),
    "discriminator.rosinality_convolution": Method(
        tensors={"weight": ("out_channels", "in_channels", "size", "size"), "bias": _BIAS}
    ),
    "discriminator.nvidia_block": Method(nvidia_block, {"resample_filter": Unshaped.FILTER}, is_entry=True),
    "discriminator.rosinality_block": Method(rosinality_block, {}, is_entry=True),
    "discriminator.network": Method(
        is_entry=True,
        is_chain=True,
        role=Role.FROZEN_DISCRIMINATOR,
        ignores_layout=True,
        ignores_weight_switch=lambda *_: True,
    ),
    "sequence": Method(rosinality_trunk),
}
