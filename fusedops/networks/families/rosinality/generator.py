"""Steps for the generator of rosinality's stylegan2-pytorch."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, nn

from fusedops.graphs.branch import on_side_stream
from fusedops.graphs.nested import tensors_in
from fusedops.networks import modes
from fusedops.networks.draws import Draws
from fusedops.networks.families.shared import dense, flow
from fusedops.networks.families.shared.flow import Features, Image
from fusedops.networks.signatures import is_trained
from fusedops.networks.steps import NO_TENSOR_CORES, OTHER_ARGUMENTS, UNKNOWN_PART, AsWritten, finish
from fusedops.networks.twins import Twin, label_of
from fusedops.ops.modulated_conv2d import Modulation
from fusedops.ops.routes import needs_gradient
from fusedops.ops.styled_act import ToRgb

Result = TypeVar("Result")


def fully_connected(self: Twin, input: Tensor) -> Tensor | AsWritten:
    slope, gain = (0.2, math.sqrt(2)) if self.activation else (1.0, 1.0)
    return dense.dense(self, input, self.scale, self.lr_mul, slope, gain)


def _fits(conv: Twin, x: Features | Tensor) -> bool:
    if conv.downsample or not flow.is_input(x, conv.weight, torch.float32):
        return False
    if not conv.upsample:
        return bool(2 * conv.padding + 1 == conv.kernel_size)
    blur = conv.blur
    known = label_of(blur) == "rosinality.Blur"
    return known and (conv.kernel_size, tuple(blur.pad), blur.kernel.shape) == (3, (1, 1), (4, 4))


def _styles(conv: Twin, x: Features | Tensor, style: Tensor) -> Tensor:
    styles: Tensor = conv.modulation(style).reshape(x.shape[:2])
    return styles


def _modulation(conv: Twin, x: Features | Tensor, style: Tensor) -> Modulation:
    return Modulation(conv.weight[0], _styles(conv, x, style), bool(conv.demodulate), conv.scale)


def _blur(conv: Twin) -> Tensor | None:
    return conv.blur.kernel if conv.upsample else None


def convolution(self: Twin, input: Tensor, style: Tensor) -> Tensor | AsWritten:
    if not flow.is_fast(self.weight, torch.float32):
        return NO_TENSOR_CORES
    if not _fits(self, input):
        return OTHER_ARGUMENTS
    return flow.modulated(input, _modulation(self, input, style), self.padding, _blur(self), None)


def layer(self: Twin, input: Features | Tensor, style: Tensor, noise: Tensor | None = None) -> Features | AsWritten:
    conv, activate = self.conv, self.activate
    labels = [label_of(part) for part in (conv, self.noise, activate)]
    if labels != ["rosinality.ModulatedConv2d", "rosinality.NoiseInjection", "rosinality.FusedLeakyReLU"]:
        return UNKNOWN_PART
    if not flow.is_fast(conv.weight, torch.float32):
        return NO_TENSOR_CORES
    if not _fits(conv, input):
        return OTHER_ARGUMENTS
    batch, size = input.shape[0], [side * (2 if conv.upsample else 1) for side in input.shape[2:]]
    if noise is not None and (
        noise.dtype is not torch.float32 or noise.shape not in ((batch, 1, *size), (1, 1, *size))
    ):
        return OTHER_ARGUMENTS
    x = flow.features(input)
    return x.convolve(
        on_side_stream(lambda: x.prepare(_modulation(conv, x, style), torch.float32, conv.padding, _blur(conv))),
        noise=modes.current().draws.randn(batch, 1, *size) if noise is None else noise,
        noise_strength=self.noise.weight.view(()),
        bias=activate.bias,
        slope=float(activate.negative_slope),
        gain=float(activate.scale),
    )


def to_rgb(
    self: Twin, input: Features | Tensor, style: Tensor, skip: Image | Tensor | None = None
) -> Image | AsWritten:
    conv = self.conv
    if label_of(conv) != "rosinality.ModulatedConv2d":
        return UNKNOWN_PART
    if not (_fits(conv, input) and flow.is_to_rgb(conv.weight)) or conv.demodulate or conv.upsample:
        return OTHER_ARGUMENTS
    if self.bias.shape[1] != conv.weight.shape[1]:
        return OTHER_ARGUMENTS
    weight, styles = conv.weight[0].flatten(1), on_side_stream(lambda: _styles(conv, input, style))
    upsampled = None if skip is None else self.upsample(finish(skip))
    return Image(flow.features(input), ToRgb(weight, styles, conv.scale, self.bias.view(-1), None, upsampled))


def _with_styles(result: Result | AsWritten, conv: Twin, style: Tensor) -> tuple[Result, Tensor] | AsWritten:
    """For StyleCLIP's layers. Their styles are computed again, since the steps above do not hand them out."""
    if isinstance(result, AsWritten):
        return result
    return result, conv.modulation(style).reshape(-1, 1, conv.weight.shape[2], 1, 1)


def convolution_with_styles(self: Twin, input: Tensor, style: Tensor) -> tuple[Tensor, Tensor] | AsWritten:
    return _with_styles(convolution(self, input, style), self, style)


def layer_with_styles(
    self: Twin, input: Features | Tensor, style: Tensor, noise: Tensor | None = None
) -> tuple[Features, Tensor] | AsWritten:
    return _with_styles(layer(self, input, style, noise), self.conv, style)


def to_rgb_with_styles(
    self: Twin, input: Features | Tensor, style: Tensor, skip: Image | Tensor | None = None
) -> tuple[Image, Tensor] | AsWritten:
    return _with_styles(to_rgb(self, input, style, skip), self.conv, style)


def drawing_noise(inject: Callable[..., Tensor], draws: Draws) -> Callable[..., Tensor]:
    def with_noise(self: Twin, image: Tensor, noise: Tensor | None = None) -> Tensor:
        return inject(self, image, noise=draws.randn(len(image), 1, *image.shape[2:]) if noise is None else noise)

    return with_noise


class _LatentsMade(Exception):
    pass


class _UpToLatents:
    """Stands for the generator until its method has made the latents."""

    def __init__(self, network: nn.Module) -> None:
        self.__network = network

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__network, name)

    def input(self, latents: Tensor) -> None:
        raise _LatentsMade(latents)


_signature_of = functools.lru_cache(maxsize=16)(inspect.signature)


def generator(
    method: Callable[..., Any], accelerated: Callable[..., Any], self: nn.Module, *given: Any, **named: Any
) -> Any:
    """The method draws in Python where to mix two styles, and path length needs the latents in autograd's graph. So for
    those it first runs as written as far as the latents, and is then accelerated from there. All calls with a gradient
    do, so that the rare one without mixing finds the same graph.
    """
    options = dict(_signature_of(method).bind(self, *given, **named).arguments)
    mixes = len(options["styles"]) > 1 and options.get("inject_index") is None
    needs_grad = torch.is_grad_enabled() and (needs_gradient(tensors_in((given, named))) or is_trained(self))
    if not (mixes or needs_grad):
        return accelerated(self, *given, **named)
    try:
        method(_UpToLatents(self), *given, **named)
    except _LatentsMade as made:
        (latents,) = made.args
    kept = {name: options[name] for name in ("noise", "randomize_noise", "return_features") if name in options}
    image, features = accelerated(self, [latents], input_is_latent=True, **kept)
    return image, latents if options.get("return_latents") else features
