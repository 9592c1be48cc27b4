"""Layers, with the state-dict keys of the ones they replace."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Sequence

import torch

from fusedops.ops.bias_act import fused_leaky_relu
from fusedops.ops.layer_norm import layer_norm, rms_norm

__all__ = ["FusedLayerNorm", "FusedLeakyReLU", "FusedRMSNorm"]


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


class _Norm(torch.nn.Module):
    if TYPE_CHECKING:  # TorchScript, which apex's subclasses support, cannot read these annotations.
        weight: torch.nn.Parameter | None
        bias: torch.nn.Parameter | None
        _PARAMETERS: tuple[str, ...]

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.empty(normalized_shape, device="cpu").shape
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in self._PARAMETERS:
            parameter = torch.nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            torch.nn.init.constant_(parameter, name == "weight")

    def extra_repr(self) -> str:
        return f"{list(self.normalized_shape)}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    """`fusedops.layer_norm` with a learned `weight` of ones and `bias` of zeros."""

    _PARAMETERS = ("weight", "bias")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, self.memory_efficient)


class FusedRMSNorm(_Norm):
    """`fusedops.rms_norm` with a learned `weight` of ones."""

    _PARAMETERS = ("weight",)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps, self.memory_efficient)
