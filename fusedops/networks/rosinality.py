"""Steps for the generator of rosinality's stylegan2-pytorch."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch import Tensor

from fusedops.networks import flow, modes
from fusedops.networks.capture import ahead
from fusedops.networks.flow import OTHER_ARGUMENTS, UNKNOWN_PART, AsWritten, Features, Image
from fusedops.networks.recognition import form_of_module
from fusedops.ops.modulated_conv2d import Modulation
from fusedops.ops.styled_act import ToRgb


def _fits(conv: Any, x: Features | Tensor) -> bool:
    if conv.downsample or not flow.is_input(x, conv.weight, torch.float32):
        return False
    if not conv.upsample:
        return bool(2 * conv.padding + 1 == conv.kernel_size)
    blur = conv.blur
    known = form_of_module(blur) == "rosinality.blur"
    return known and (conv.kernel_size, tuple(blur.pad), blur.kernel.shape) == (3, (1, 1), (4, 4))


def _styles(conv: Any, x: Features | Tensor, style: Tensor) -> Tensor:
    styles: Tensor = conv.modulation(style).reshape(x.shape[:2])
    return styles


def _modulation(conv: Any, x: Features | Tensor, style: Tensor) -> Modulation:
    return Modulation(modes.kept(conv.weight[0]), _styles(conv, x, style), bool(conv.demodulate), conv.scale)


def _blur(conv: Any) -> Tensor | None:
    return conv.blur.kernel if conv.upsample else None


def convolution(self: Any, input: Tensor, style: Tensor) -> Tensor | AsWritten:
    if not flow.is_fast(self.weight, torch.float32):
        return flow.NO_TENSOR_CORES
    if not _fits(self, input):
        return OTHER_ARGUMENTS
    return flow.modulated(input, _modulation(self, input, style), self.padding, _blur(self), None)


def layer(self: Any, input: Features | Tensor, style: Tensor, noise: Tensor | None = None) -> Features | AsWritten:
    conv, activate = self.conv, self.activate
    forms = [form_of_module(part) for part in (conv, self.noise, activate)]
    if forms != ["rosinality.convolution", "rosinality.noise", "rosinality.activation"]:
        return UNKNOWN_PART
    if not flow.is_fast(conv.weight, torch.float32):
        return flow.NO_TENSOR_CORES
    if not _fits(conv, input) or self.noise.weight.numel() != 1:
        return OTHER_ARGUMENTS
    batch, size = input.shape[0], [side * (2 if conv.upsample else 1) for side in input.shape[2:]]
    if noise is not None and (
        noise.dtype is not torch.float32 or noise.shape not in ((batch, 1, *size), (1, 1, *size))
    ):
        return OTHER_ARGUMENTS
    x = flow.features(input)
    return x.convolve(
        ahead(lambda: x.prepare(_modulation(conv, x, style), torch.float32, conv.padding, _blur(conv))),
        noise=conv.weight.new_empty(batch, 1, *size).normal_() if noise is None else noise,
        noise_strength=modes.kept(self.noise.weight.view(())),
        bias=modes.kept(activate.bias),
        slope=float(activate.negative_slope),
        gain=float(activate.scale),
    )


def to_rgb(self: Any, input: Features | Tensor, style: Tensor, skip: Image | Tensor | None = None) -> Image | AsWritten:
    conv = self.conv
    if form_of_module(conv) != "rosinality.convolution":
        return UNKNOWN_PART
    if not (_fits(conv, input) and flow.is_to_rgb(conv.weight)) or conv.demodulate or conv.upsample:
        return OTHER_ARGUMENTS
    weight, styles = modes.kept(conv.weight[0].flatten(1)), ahead(lambda: _styles(conv, input, style))
    upsampled = None if skip is None else self.upsample(flow.finish(skip))
    return Image(flow.features(input), ToRgb(weight, styles, conv.scale, self.bias.view(-1), None, upsampled))


class _LatentsMade(Exception):
    pass


class _UpToLatents(flow.Chain):
    def input(self, latents: Tensor) -> None:
        raise _LatentsMade(latents)


_signature_of = functools.lru_cache(maxsize=16)(inspect.signature)


def generator(method: Callable[..., Any], replayed: Callable[..., Any], self: Any, *given: Any, **named: Any) -> Any:
    """`replayed` takes the method's arguments, and may be a CUDA graph.

    The method draws in Python where to mix two styles, and path length needs the latents in autograd's graph. So for
    those it first runs only as far as the latents, and then again from there. All calls with a gradient do, so that
    the rare one without mixing finds the same graph.
    """
    options = dict(_signature_of(method).bind(self, *given, **named).arguments)
    mixes = len(options["styles"]) > 1 and options.get("inject_index") is None
    if not (mixes or modes.current().learns):
        return replayed(*given, **named)
    try:
        method(_UpToLatents(self, {}), *given, **named)
    except _LatentsMade as made:
        (latents,) = made.args
    kept = {name: options[name] for name in ("noise", "randomize_noise", "return_features") if name in options}
    image, features = replayed([latents], input_is_latent=True, **kept)
    return image, latents if options.get("return_latents") else features


STEPS: dict[str, flow.Step] = {
    "rosinality.convolution": convolution,
    "rosinality.layer": layer,
    "rosinality.to_rgb": to_rgb,
}
