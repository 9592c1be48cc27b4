"""The step for a block of NVIDIA's discriminator."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops.networks.families.shared import residual
from fusedops.networks.families.shared.flow import Features
from fusedops.networks.families.shared.residual import Block, Layer
from fusedops.networks.families.stylegan2.activations import has_masking_clamp, slope_and_gain
from fusedops.networks.steps import OTHER_ARGUMENTS, UNKNOWN_PART, AsWritten
from fusedops.networks.twins import Twin, label_of
from fusedops.ops.training.residual_block import Leak


def _layer(layer: Twin, dtype: torch.dtype) -> Layer | None:
    if label_of(layer) != "stylegan2.Conv2dLayer" or layer.up != 1 or layer.down not in (1, 2):
        return None
    activation = slope_and_gain(layer)
    if activation is None or not has_masking_clamp(layer.activation, layer.conv_clamp, dtype):
        return None
    leak = Leak(activation[0], float(layer.act_gain), layer.conv_clamp)
    blur = layer.resample_filter if layer.down == 2 else None
    return residual.checked(Layer(layer.weight, float(layer.weight_gain), blur, layer.bias, leak), layer.padding)


def block(
    self: Twin, x: Features | Tensor | None, img: Tensor | None, force_fp32: bool = False
) -> tuple[Features, Tensor | None] | AsWritten:
    is_first = not self.in_channels
    given = img if is_first else x
    if self.architecture == "skip" or self.channels_last or is_first != (x is None) or given is None:
        return OTHER_ARGUMENTS
    if given.shape[2:] != (self.resolution, self.resolution):
        return OTHER_ARGUMENTS
    names = ["conv0", "conv1"]
    if self.architecture == "resnet":
        names.append("skip")
    if is_first:
        names.append("fromrgb")
    dtype = torch.float16 if self.use_fp16 and not force_fp32 else torch.float32
    layers = {}
    for name in names:
        layer = _layer(getattr(self, name), dtype)
        if layer is None:
            return UNKNOWN_PART
        layers[name] = layer
    if isinstance(given, Tensor) and is_first:
        given = given.contiguous()  # As the author's conversion does.
    main = Block(layers["conv0"], layers["conv1"], layers.get("skip"))
    y = residual.run([layers["fromrgb"], main] if is_first else [main], given, dtype)
    return y if isinstance(y, AsWritten) else (y, None if is_first else img)
