"""What a step must know of the call that it is part of, and cannot tell from its own arguments."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from fusedops._compat import TORCH_VERSION
from fusedops._settings import why_not_accelerated
from fusedops.ops import modulated_conv2d
from fusedops.ops.training.convolution import Rules


class Mode(NamedTuple):
    learns: bool = False  # The call needs a gradient.
    rules: Rules = Rules()

    def is_arranged(self, dtype: torch.dtype) -> bool:
        """Whether to use the arrangements of weights that are quickest in a forward pass, which have no backward
        kernel and are never split."""
        return not self.learns and not (self.rules.splits and dtype is torch.float32)


class _State(threading.local):
    mode = Mode()


_state = _State()


def current() -> Mode:
    return _state.mode


@contextlib.contextmanager
def within(mode: Mode) -> Iterator[None]:
    outer, _state.mode = _state.mode, mode
    try:
        yield
    finally:
        _state.mode = outer


def kept(tensor: Any) -> Any:
    """For a tensor or None that a step keeps for its backward pass, where the author's code keeps only something made
    from it. The program may then change the tensor before that pass."""
    return tensor.clone() if _state.mode.learns and tensor is not None else tensor


def training_obstacle() -> str | None:
    if TORCH_VERSION < (2, 0):
        return "training is accelerated only from torch 2.0"
    return why_not_accelerated(is_training=True)


def may_split(network: nn.Module, options: dict[str, Any], x: Tensor) -> bool:
    """Only a network that is mixed-precision already, and only where plain TF32 is forbidden."""
    is_mixed = any(vars(child).get("use_fp16") for child in network.children()) and not options.get("force_fp32")
    has_tf32 = modulated_conv2d.has_tensor_cores(x.device, torch.bfloat16)  # The same GPUs have both.
    return is_mixed and has_tf32 and not modulated_conv2d.tf32_switches()[0]


def gradfix_in(names: dict[str, Any]) -> Any:
    """The conv2d_gradfix module that a file with these globals convolves with, or None."""
    return names.get("conv2d_gradfix") or getattr(names.get("conv2d_resample"), "conv2d_gradfix", None)
