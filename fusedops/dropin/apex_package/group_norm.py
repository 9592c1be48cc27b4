"""apex.contrib.group_norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.arguments import ArgumentError
from fusedops.ops.group_norm import group_norm

__all__ = ["GroupNorm", "cuda_group_norm_nhwc_one_pass", "cuda_group_norm_nhwc_two_pass", "cuda_group_norm_v2_nhwc"]

_ACTIVATIONS = {"": "linear", "silu": "swish", "swish": "swish"}


def _normalize(
    x: Tensor, G: int, weight: Tensor | None, bias: Tensor | None, eps: float, act: str | None = None
) -> Tensor:
    name = (act or "").lower()
    if name not in _ACTIVATIONS:
        raise ArgumentError(f"act must be None, '', 'silu' or 'swish', got {act!r}. fusedops.group_norm has others.")
    return group_norm(x, G, weight, bias, eps, _ACTIVATIONS[name])


# In apex each chooses a kernel. Ours chooses by the shape.
cuda_group_norm_nhwc_one_pass = cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = _normalize


class GroupNorm(torch.nn.Module):
    """As in apex, it is no torch.nn.GroupNorm, so code that looks for those passes over it."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise ValueError(f"num_groups must divide num_channels, got {num_groups} and {num_channels}.")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.act = act and act.lower()
        self.weight: Tensor | None
        self.bias: Tensor | None
        for name in ("weight", "bias"):
            values = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(input, self.num_groups, self.weight, self.bias, self.eps, self.act)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, act={self.act}"
