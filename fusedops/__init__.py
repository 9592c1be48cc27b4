"""Prebuilt CUDA kernels for StyleGAN-family ops.

Importing this package imports no torch and makes no CUDA call, because the drop-in's start-up hook runs in every
process. Each name is loaded when it is first used.
"""

from __future__ import annotations

__version__ = "0.2.0"

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the start-up hook.
if TYPE_CHECKING:
    from fusedops import nn as nn
    from fusedops import optim as optim
    from fusedops._settings import as_written as as_written
    from fusedops.checkpoints.loading import load as load
    from fusedops.dropin import activate as activate
    from fusedops.dropin.acceleration import accelerate as accelerate
    from fusedops.dropin.acceleration import explain as explain
    from fusedops.ops.bias_act import bias_act as bias_act
    from fusedops.ops.bias_act import fused_leaky_relu as fused_leaky_relu
    from fusedops.ops.conv2d_resample import conv2d_resample as conv2d_resample
    from fusedops.ops.filtered_lrelu import filtered_lrelu as filtered_lrelu
    from fusedops.ops.filters import downsample2d as downsample2d
    from fusedops.ops.filters import filter2d as filter2d
    from fusedops.ops.filters import setup_filter as setup_filter
    from fusedops.ops.filters import upsample2d as upsample2d
    from fusedops.ops.grid_sample import grid_sample as grid_sample
    from fusedops.ops.group_norm import group_norm as group_norm
    from fusedops.ops.layer_norm import layer_norm as layer_norm
    from fusedops.ops.layer_norm import rms_norm as rms_norm
    from fusedops.ops.modulated_conv2d import modulated_conv2d as modulated_conv2d
    from fusedops.ops.styled_act import styled_act as styled_act
    from fusedops.ops.upfirdn2d import upfirdn2d as upfirdn2d

_HOMES = {
    "accelerate": "dropin.acceleration",
    "activate": "dropin",
    "as_written": "_settings",
    "bias_act": "ops.bias_act",
    "conv2d_resample": "ops.conv2d_resample",
    "downsample2d": "ops.filters",
    "explain": "dropin.acceleration",
    "filter2d": "ops.filters",
    "filtered_lrelu": "ops.filtered_lrelu",
    "fused_leaky_relu": "ops.bias_act",
    "grid_sample": "ops.grid_sample",
    "group_norm": "ops.group_norm",
    "layer_norm": "ops.layer_norm",
    "load": "checkpoints.loading",
    "modulated_conv2d": "ops.modulated_conv2d",
    "rms_norm": "ops.layer_norm",
    "setup_filter": "ops.filters",
    "styled_act": "ops.styled_act",
    "upfirdn2d": "ops.upfirdn2d",
    "upsample2d": "ops.filters",
}
_SUBMODULES = ("nn", "optim")

__all__ = [*_HOMES, *_SUBMODULES]  # noqa: PLE0604


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
