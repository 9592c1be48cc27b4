"""scaled_softmax_cuda, which has no mask."""

from __future__ import annotations

from typing import SupportsFloat

from torch import Tensor

from fusedops.dropin.apex_modules import scaled_masked_softmax_cuda as masked

__all__ = ["backward", "forward"]

backward = masked.backward


def forward(input: Tensor, scale_factor: SupportsFloat) -> Tensor:
    return masked.forward(input, None, scale_factor)
