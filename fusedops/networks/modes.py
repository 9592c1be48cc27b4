"""What a step must know of the call that it is part of, and cannot tell from its own arguments."""

from __future__ import annotations

import contextlib
import threading
from types import FunctionType
from typing import Iterator, NamedTuple

import torch

from fusedops.networks.draws import Draws
from fusedops.ops.training.convolution import Rules


class Mode(NamedTuple):
    is_fused: bool  # Otherwise the author's code runs throughout.
    draws: Draws
    # For the author's methods that have a step, why it has declined, or None if it has run.
    verdicts: dict[FunctionType, str | None]
    needs_grad: bool = False
    rules: Rules = Rules()
    autocast: torch.dtype | None = None
    # In a fork's trial, each tensor that it has given to a layer, with its version at that time.
    handed: list[tuple[torch.Tensor, int]] | None = None

    def is_arranged(self, dtype: torch.dtype) -> bool:
        """Whether to use the arrangements of weights that are quickest in a forward pass, which have no backward
        kernel and are never split for TF32."""
        return not self.needs_grad and not (self.rules.splits_float32 and dtype is torch.float32)


class _State(threading.local):
    mode: Mode | None = None


_state = _State()


def outer() -> Mode | None:
    """None if this thread is running the program's own code."""
    return _state.mode


def current() -> Mode:
    assert _state.mode is not None
    return _state.mode


@contextlib.contextmanager
def within(mode: Mode) -> Iterator[None]:
    before, _state.mode = _state.mode, mode
    try:
        yield
    finally:
        _state.mode = before
