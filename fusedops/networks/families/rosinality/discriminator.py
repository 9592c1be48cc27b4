"""Steps for the discriminator of rosinality's stylegan2-pytorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops.networks.families.shared import residual
from fusedops.networks.families.shared.flow import Features
from fusedops.networks.families.shared.residual import Block, Layer
from fusedops.networks.steps import OTHER_ARGUMENTS, UNKNOWN_PART, AsWritten, finish
from fusedops.networks.twins import Twin, label_of
from fusedops.ops.training.residual_block import Leak


def _layer(sequence: Twin) -> Layer | None:
    """A ConvLayer is a sequence of a blur if it halves, a convolution, and perhaps an activation."""
    parts = {label_of(part): part for part in sequence}
    blur, conv, activation = map(parts.get, ("rosinality.Blur", "rosinality.EqualConv2d", "rosinality.FusedLeakyReLU"))
    is_in_order = list(sequence) == [part for part in (blur, conv, activation) if part is not None]
    if label_of(sequence) != "torch.Sequential" or conv is None or not is_in_order:
        return None
    reach = conv.weight.shape[-1] // 2
    wanted = (1, reach, None) if blur is None else (2, 0, (reach + 1, reach + 1))
    if (conv.stride, conv.padding, None if blur is None else tuple(blur.pad)) != wanted:
        return None
    layer = Layer(conv.weight, conv.scale, None if blur is None else blur.kernel, conv.bias)
    if activation is None:
        return residual.checked(layer, reach)
    layer = layer._replace(bias=activation.bias, leak=Leak(float(activation.negative_slope), float(activation.scale)))
    return residual.checked(layer, reach) if conv.bias is None else None


def _block(twin: Twin) -> Block | None:
    if label_of(twin) != "rosinality.ResBlock":
        return None
    first, second, skip = _layer(twin.conv1), _layer(twin.conv2), _layer(twin.skip)
    return Block(first, second, skip) if first and second and skip else None


def _run(parts: list[Block | Layer | None], x: Tensor) -> Features | AsWritten:
    if any(part is None for part in parts):
        return UNKNOWN_PART
    if x.dtype is not torch.float32:
        return OTHER_ARGUMENTS
    return residual.run(list(filter(None, parts)), x, torch.float32)


def block(self: Twin, input: Tensor) -> Features | AsWritten:
    return _run([_block(self)], input)


def trunk(self: Twin, input: Tensor) -> Tensor | AsWritten:
    """The sequence of a layer from RGB and the residual blocks."""
    parts = list(self)
    if len(parts) < 2:
        return UNKNOWN_PART
    # The repository's augmentation gives channels-last images, and its first activation makes them contiguous.
    result: Tensor | AsWritten = finish(_run([_layer(parts[0]), *map(_block, parts[1:])], input.contiguous()))
    return result
