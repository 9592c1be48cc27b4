"""StyleGAN3's synthesis network in plain PyTorch, from its paper. Classes, attributes and arguments have the names that
NVIDIA's have. Its mapping network and discriminator are StyleGAN2's."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from fusedops.networks.families.shared import plain_ops as ops
from fusedops.networks.families.shared.plain_ops import filtered_lrelu
from fusedops.networks.families.stylegan2.plain import FullyConnectedLayer

conv2d_gradfix = ops  # The steps find the switch under this name.


class InputShape(NamedTuple):
    channels: int
    size: Sequence[int]  # Width and height.
    sampling_rate: float
    bandwidth: float


class LayerShape(NamedTuple):
    name: str
    channels: int  # Of its result.
    conv_kernel: int
    in_size: Sequence[int]
    factors: tuple[int, int]  # Up and down.
    taps: tuple[Tensor | None, Tensor | None]
    padding: Sequence[int]
    use_fp16: bool


def modulated_conv2d(
    x: Tensor, w: Tensor, s: Tensor, demodulate: bool = True, padding: int = 0, input_gain: Tensor | None = None
) -> Tensor:
    """Its demodulation does not depend on the scale of w or s."""
    weights = ops.modulated(w, s, demodulate, eps=1e-30)
    return ops.convolve(x, weights if input_gain is None else weights * input_gain[..., None, None], padding)


class SynthesisInput(nn.Module):
    """Fourier features, which the latent rotates and shifts."""

    transform: Tensor
    freqs: Tensor
    phases: Tensor

    def __init__(self, shape: InputShape, w_dim: int) -> None:
        super().__init__()
        self.channels, self.size, self.sampling_rate, self.bandwidth = shape
        self.affine = FullyConnectedLayer(w_dim, 4)
        self.weight = nn.Parameter(torch.randn(shape.channels, shape.channels))
        self.register_buffer("transform", torch.eye(3))
        self.register_buffer("freqs", torch.randn(shape.channels, 2) * shape.bandwidth)
        self.register_buffer("phases", torch.rand(shape.channels))

    def forward(self, w: Tensor) -> Tensor:
        x, y = ((torch.arange(int(n), device=w.device) + 0.5 - n / 2) / self.sampling_rate for n in self.size)
        images = []
        for learned in self.affine(w):
            cosine, sine, right, down = learned / learned[:2].norm()
            zero, one = torch.zeros_like(cosine), torch.ones_like(cosine)
            rotation = torch.stack([cosine, -sine, zero, sine, cosine, zero, zero, zero, one]).view(3, 3)
            shift = torch.stack([one, zero, -right, zero, one, -down, zero, zero, one]).view(3, 3)
            waves = self.freqs @ (rotation @ shift @ self.transform)[:2]
            turns = y[:, None, None] * waves[:, 1] + x[:, None] * waves[:, 0] + waves[:, 2] + self.phases
            # A wave that the transform has taken past the band fades out.
            excess = (waves[:, :2].norm(dim=1) - self.bandwidth) / (self.sampling_rate / 2 - self.bandwidth)
            images.append((2 * math.pi * turns).sin() * (1 - excess).clamp(0, 1))
        return (torch.stack(images) @ self.weight.t() / math.sqrt(self.channels)).permute(0, 3, 1, 2)


class SynthesisLayer(nn.Module):
    magnitude_ema: Tensor
    up_filter: Tensor | None
    down_filter: Tensor | None

    def __init__(self, shape: LayerShape, inputs: int, w_dim: int, is_torgb: bool, clamp: float | None) -> None:
        super().__init__()
        self.affine = FullyConnectedLayer(w_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(shape.channels, inputs, shape.conv_kernel, shape.conv_kernel))
        self.bias = nn.Parameter(torch.zeros(shape.channels))
        self.register_buffer("magnitude_ema", torch.ones(()))
        self.register_buffer("up_filter", shape.taps[0])
        self.register_buffer("down_filter", shape.taps[1])
        self.up_factor, self.down_factor = shape.factors
        self.in_size, self.padding, self.use_fp16 = shape.in_size, shape.padding, shape.use_fp16
        self.is_torgb, self.conv_clamp, self.magnitude_ema_beta = is_torgb, clamp, 0.999

    def forward(
        self, x: Tensor, w: Tensor, noise_mode: str = "random", force_fp32: bool = False, update_emas: bool = False
    ) -> Tensor:
        """It has no noise, so every `noise_mode` gives the same."""
        if update_emas:
            self.magnitude_ema.lerp_(x.detach().float().square().mean(), 1 - self.magnitude_ema_beta)
        x = x.to(ops.dtype_for(x, self.use_fp16 and not force_fp32))
        styles = self.affine(w) / math.sqrt(x.shape[1]) if self.is_torgb else self.affine(w)
        padding = int(self.weight.shape[-1]) - 1
        y = modulated_conv2d(x, self.weight, styles, not self.is_torgb, padding, self.magnitude_ema.rsqrt())
        gain, slope = (1.0, 1.0) if self.is_torgb else (math.sqrt(2), 0.2)
        taps, factors = (self.up_filter, self.down_filter), (self.up_factor, self.down_factor)
        return filtered_lrelu(y, taps, self.bias, factors, self.padding, (gain, slope, self.conv_clamp))


class SynthesisNetwork(nn.Module):
    def __init__(
        self, first: InputShape, layers: Sequence[LayerShape], w_dim: int, clamp: float | None, output_scale: float
    ) -> None:
        """The last of the layers is toRGB."""
        super().__init__()
        self.input, self.layer_names = SynthesisInput(first, w_dim), [shape.name for shape in layers]
        self.w_dim, self.num_ws, self.output_scale = w_dim, len(layers) + 1, output_scale
        self.img_resolution, self.img_channels = int(layers[-1].in_size[0]), layers[-1].channels
        inputs = first.channels
        for shape in layers:
            self.add_module(shape.name, SynthesisLayer(shape, inputs, w_dim, shape is layers[-1], clamp))
            inputs = shape.channels

    def forward(self, ws: Tensor, **options: Any) -> Tensor:
        latents = ws.float()
        x: Tensor = self.input(latents[:, 0])
        for index, name in enumerate(self.layer_names, 1):
            x = getattr(self, name)(x, latents[:, index], **options)
        return (x * self.output_scale).float()
