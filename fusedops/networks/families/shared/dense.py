"""A fully connected layer, whose gains go into the matrix product instead of being passes over the weights."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops.networks.steps import OTHER_ARGUMENTS, AsWritten
from fusedops.networks.twins import Twin
from fusedops.ops.bias_act import bias_act

TENSORS = {"weight": ("outputs", "inputs"), "bias": ("outputs",)}


def dense(
    layer: Twin, x: Tensor, weight_gain: float, bias_gain: float, slope: float, gain: float
) -> Tensor | AsWritten:
    weight, bias = layer.weight, layer.bias
    if bias is None or x.dim() != 2 or x.dtype is not torch.float32:
        return OTHER_ARGUMENTS
    y = torch.addmm(bias, x, weight.t(), alpha=float(weight_gain), beta=float(bias_gain))
    return y if slope == gain == 1 else bias_act(y, None, 1, "lrelu", slope, gain)
