"""What NVIDIA's `bias_act` does for a layer."""

from __future__ import annotations

import torch

from fusedops.networks import modes
from fusedops.networks.twins import Twin, function_of
from fusedops.ops.bias_act import plugin_masks_gradient


def slope_and_gain(layer: Twin) -> tuple[float, float] | None:
    """Of a piecewise linear activation. They come from the table that the layer's own code reads."""
    name = layer.activation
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
