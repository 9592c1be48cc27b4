"""apex.normalization and apex.contrib.layer_norm."""

# TorchScript reads the annotations of `forward`, and cannot if they are postponed.
from typing import Any, Optional

import torch
from torch import Tensor

from fusedops import nn
from fusedops._compat import cuda_autocast_dtype
from fusedops.ops.layer_norm import layer_norm, rms_norm

__all__ = [
    "FastLayerNorm",
    "FastLayerNormFN",
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


def _norm(function: Any, x: Tensor, shape: Any, weight: Optional[Tensor], *rest: Any) -> Tensor:
    """The result has autocast's dtype on a GPU, and otherwise the weight's.

    apex rounds the input to that dtype first. We round only the result, since T5's inputs exceed float16's range.
    """
    dtype = x.dtype if weight is None else weight.dtype
    if x.is_cuda and x.dtype is not torch.float64:
        dtype = cuda_autocast_dtype() or dtype
    y: Tensor = function(x.to(torch.promote_types(x.dtype, dtype)), shape, weight, *rest)
    return y.to(dtype)


def fused_layer_norm_affine(
    input: Tensor, weight: Any, bias: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(layer_norm, input, normalized_shape, weight, bias, eps, memory_efficient)


def fused_layer_norm(input: Tensor, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return _norm(layer_norm, input, normalized_shape, None, None, eps, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor, weight: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _norm(rms_norm, input, normalized_shape, weight, eps, memory_efficient)


def fused_rms_norm(input: Tensor, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return _norm(rms_norm, input, normalized_shape, None, eps, memory_efficient)


def manual_rms_norm(input: Tensor, normalized_shape: "list[int]", weight: Optional[Tensor], eps: float) -> Tensor:
    """In plain PyTorch, for TorchScript."""
    axes = [-1 - axis for axis in range(len(normalized_shape))]
    wide = input if input.dtype == torch.float64 else input.float()
    y = wide * ((wide * wide).mean(axes, keepdim=True) + eps).rsqrt()
    return y.to(input.dtype) if weight is None else (y * weight).to(weight.dtype)


def _fast_layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    y = layer_norm(x, gamma.shape, gamma, beta, epsilon, memory_efficient)
    return y.to((x.is_cuda and cuda_autocast_dtype()) or x.dtype)


mixed_dtype_fused_layer_norm_affine = fused_layer_norm_affine
mixed_dtype_fused_rms_norm_affine = fused_rms_norm_affine


# apex's autograd functions. Callers use `apply`, and Megatron also reads the signature of `forward`.
class FusedLayerNormAffineFunction:
    apply = forward = staticmethod(fused_layer_norm_affine)


class FusedLayerNormFunction:
    apply = forward = staticmethod(fused_layer_norm)


class FusedRMSNormAffineFunction:
    apply = forward = staticmethod(fused_rms_norm_affine)


class FusedRMSNormFunction:
    apply = forward = staticmethod(fused_rms_norm)


class FastLayerNormFN:
    apply = forward = staticmethod(_fast_layer_norm)


FusedLayerNormAffineMixedDtypesFunction = FusedLayerNormAffineFunction
FusedRMSNormAffineMixedDtypesFunction = FusedRMSNormAffineFunction


class FusedLayerNorm(nn.FusedLayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        shape = self.normalized_shape
        if torch.jit.is_scripting():
            y = torch.nn.functional.layer_norm(input, shape, self.weight, self.bias, self.eps)
        else:
            y = fused_layer_norm_affine(input, self.weight, self.bias, shape, self.eps, self.memory_efficient)
        return y


class FusedRMSNorm(nn.FusedRMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            y = manual_rms_norm(input, list(self.normalized_shape), self.weight, self.eps)
        else:
            y = fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps, self.memory_efficient)
        return y


class MixedFusedLayerNorm(FusedLayerNorm):
    """FusedLayerNorm already takes an input and weights of different dtypes."""


class MixedFusedRMSNorm(FusedRMSNorm):
    """FusedRMSNorm already takes an input and a weight of different dtypes."""


class FastLayerNorm(nn.FusedLayerNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, True, memory_efficient)
        self.epsilon = eps

    def forward(self, input: Tensor) -> Tensor:
        assert self.weight is not None
        assert self.bias is not None
        return _fast_layer_norm(input, self.weight, self.bias, self.epsilon, self.memory_efficient)
