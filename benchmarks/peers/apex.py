"""A peer for `fusedops bench`: an installed apex with its compiled modules. Run it without the drop-in."""

import importlib
from typing import Any

_norms, _amp_c = importlib.import_module("apex.normalization.fused_layer_norm"), importlib.import_module("amp_C")

FusedAdam = importlib.import_module("apex.optimizers").FusedAdam
globals().update({name: function for name, function in vars(_amp_c).items() if name.startswith("multi_tensor_")})


def layer_norm(input: Any, weight: Any, bias: Any, normalized_shape: Any, eps: float) -> Any:
    return _norms.fused_layer_norm_affine(input, weight, bias, normalized_shape, eps)


def rms_norm(input: Any, weight: Any, normalized_shape: Any, eps: float) -> Any:
    return _norms.fused_rms_norm_affine(input, weight, normalized_shape, eps)
