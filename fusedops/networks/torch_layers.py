"""torch's own layers, which a family's networks may contain if their rows say so."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Mapping

from torch import Tensor, nn
from torch.nn import functional

from fusedops.networks import callees, modes
from fusedops.networks.methods import Method, Shape

if TYPE_CHECKING:
    from fusedops.networks.twins import Twin

CONVOLUTION_HELPER = "_conv_forward"  # Programs replace it to make images that tile.

_TENSORS: dict[type[nn.Module], Mapping[str, Shape]] = {
    nn.Conv2d: {"weight": ("out_channels", "in_channels", "height", "width"), "bias": ("out_channels",)},
    nn.GroupNorm: {"weight": ("num_channels",), "bias": ("num_channels",)},
    nn.Linear: {"weight": ("out_features", "in_features"), "bias": ("out_features",)},
    **{kind: {} for kind in (nn.Dropout, nn.ELU, nn.LeakyReLU, nn.ReLU, nn.SiLU)},
}
# By `forward`, unless the program has replaced that already.
METHODS: dict[object, Method] = {
    kind.forward: Method(f"{kind.__name__}.forward", {}, tensors=tensors, label=f"torch.{kind.__name__}")
    for kind, tensors in _TENSORS.items()
    if callees.is_of_library(kind.forward)
}


def _convolve(self: Twin, x: Tensor) -> Tensor:
    return functional.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


def _drop(self: Twin, x: Tensor) -> Tensor:
    if not (self.training and self.p):
        return x
    y: Tensor = x * modes.current().draws.dropout_mask(self.p, x.shape, x.stride(), x.dtype) / (1 - self.p)
    return y


# These stand for a `forward` that calls another method, which a twin lacks, or that draws random numbers.
ON_TWINS: dict[object, Callable[..., Any]] = {nn.Conv2d.forward: _convolve, nn.Dropout.forward: _drop}


def is_usual(attributes: Mapping[str, object]) -> bool:
    """A layer that works in place would change a check's inputs."""
    is_padded_with_zeros = attributes.get("padding_mode", "zeros") == "zeros"
    return is_padded_with_zeros and not attributes.get("inplace") and attributes.get("p") != 1
