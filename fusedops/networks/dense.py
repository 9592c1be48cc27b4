"""Fully connected layers, whose gains go into the matrix product instead of being passes over the weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fusedops.networks import modes
from fusedops.networks.flow import OTHER_ARGUMENTS
from fusedops.networks.methods import AsWritten, Method
from fusedops.networks.twins import function_of
from fusedops.ops.bias_act import bias_act, plugin_masks_gradient


def nvidia_activation(layer: Any, name: str) -> tuple[float, float] | None:
    """The slope and default gain of a piecewise linear activation, from the table that the layer's own code reads."""
    if name not in ("linear", "relu", "lrelu"):
        return None
    entry = function_of(layer).__globals__["bias_act"].activation_funcs[name]
    return {"linear": 1.0, "relu": 0.0}.get(name, float(entry.def_alpha)), float(entry.def_gain)


def has_masking_clamp(name: str, clamp: float | None, dtype: torch.dtype) -> bool:
    """Whether the author's gradient stops at the clamp, as that of our passes does. NVIDIA's plugin lets it through
    with a linear activation, and where it cannot find the clipped values."""
    if clamp is None or not modes.current().needs_grad:
        return True
    return name != "linear" and plugin_masks_gradient(clamp, dtype)


def _dense(layer: Any, x: Tensor, gains: tuple[float, float], slope: float, gain: float) -> Tensor | AsWritten:
    weight, bias = layer.weight, layer.bias
    if bias is None or x.dim() != 2 or not x.dtype == weight.dtype == bias.dtype == torch.float32:
        return OTHER_ARGUMENTS
    y = torch.addmm(bias, x, weight.t(), alpha=float(gains[0]), beta=float(gains[1]))
    return y if slope == gain == 1 else bias_act(y, None, 1, "lrelu", slope, gain)


def nvidia(self: Any, x: Tensor) -> Tensor | AsWritten:
    activation = (1.0, 1.0) if self.activation == "linear" else nvidia_activation(self, self.activation)
    return _dense(self, x, (self.weight_gain, self.bias_gain), *activation) if activation else OTHER_ARGUMENTS


def rosinality(self: Any, input: Tensor) -> Tensor | AsWritten:
    return _dense(self, input, (self.scale, self.lr_mul), *((0.2, math.sqrt(2)) if self.activation else (1.0, 1.0)))


_TENSORS = {"weight": ("outputs", "inputs"), "bias": ("outputs",)}
METHODS = {"nvidia.dense": Method(nvidia, _TENSORS), "rosinality.dense": Method(rosinality, _TENSORS)}
