"""Layers, with the state-dict keys of the ones they replace."""

from __future__ import annotations

import math

import torch

from fusedops.ops.bias_act import fused_leaky_relu

__all__ = ["FusedLeakyReLU"]


class FusedLeakyReLU(torch.nn.Module):
    """scale * leaky_relu(input + bias), with a learned `bias` of `channel` zeros along axis 1."""

    bias: torch.nn.Parameter | None

    def __init__(
        self, channel: int, bias: bool = True, negative_slope: float = 0.2, scale: float = math.sqrt(2)
    ) -> None:
        super().__init__()
        if isinstance(bias, float):  # Older copies of this layer take the slope second.
            raise TypeError(f"bias must be True or False, got {bias}. For a slope, pass negative_slope={bias}.")
        self.register_parameter("bias", torch.nn.Parameter(torch.zeros(channel)) if bias else None)
        self.channel = channel
        self.negative_slope = negative_slope
        self.scale = scale

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return fused_leaky_relu(input, self.bias, self.negative_slope, self.scale)

    def extra_repr(self) -> str:
        return (
            f"{self.channel}, bias={self.bias is not None}, negative_slope={self.negative_slope}, scale={self.scale:g}"
        )
