"""The switch behind `conv2d_gradfix.no_weight_gradients`, which R1 and path length turn on."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable

from fusedops.networks.methods import Arguments, WeightSwitch
from fusedops.networks.twins import Twin


def _namespace(method: FunctionType) -> dict[str, Any]:
    names = method.__globals__
    gradfix = names.get("conv2d_gradfix") or getattr(names.get("conv2d_resample"), "conv2d_gradfix", None)
    return getattr(gradfix, "__dict__", {})


def switch(is_harmless: Callable[[Twin, Arguments], bool]) -> WeightSwitch:
    return WeightSwitch(_namespace, "weight_gradients_disabled", ("enabled",), is_harmless)


# Where each image has its own weights, the styles get their gradient through those.
WITH_WEIGHTS_PER_IMAGE = switch(lambda *_: False)
WITH_SHARED_WEIGHTS = switch(lambda *_: True)
