"""A peer for `fusedops bench`: the ops of a stylegan2-pytorch checkout that FUSEDOPS_CHECKOUT names."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

sys.path[:0] = os.environ["FUSEDOPS_CHECKOUT"].split(os.pathsep)
_op = importlib.import_module("op")


def bias_act(x: Any, b: Any, act: str, clamp: float) -> Any:
    """It has no clamp, and so does a little less work."""
    return _op.fused_leaky_relu(x, b)


def upfirdn2d(x: Any, f: Any, padding: int | list[int], up: int = 1, down: int = 1) -> Any:
    if f.dim() == 1:
        raise NotImplementedError("it has no separable filters")
    return _op.upfirdn2d(x, f.to(x.dtype), up, down, [padding] * 4 if isinstance(padding, int) else padding)
