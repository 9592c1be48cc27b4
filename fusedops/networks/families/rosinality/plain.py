"""StyleGAN2 in plain PyTorch, from its paper. Classes, attributes and arguments are named as in rosinality's."""

from __future__ import annotations

import math
import random
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from fusedops.networks.families.shared import plain_ops as ops
from fusedops.networks.families.shared.plain_ops import fused_leaky_relu, upfirdn2d

conv2d_gradfix = ops  # The steps find the switch under this name.


class PixelNorm(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return ops.unit_rms(input)


class EqualLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: bool = False, rate: float = 1, bias: float = 0) -> None:
        """`rate` multiplies its learning rate."""
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], bias / rate))
        self.activation, self.scale, self.lr_mul = activation, rate / math.sqrt(inputs), rate

    def forward(self, input: Tensor) -> Tensor:
        y, bias = input @ (self.weight.t() * self.scale), self.bias * self.lr_mul
        return fused_leaky_relu(y, bias) if self.activation else y + bias


class Blur(nn.Module):
    kernel: Tensor

    def __init__(self, pad: int, gain: float) -> None:
        super().__init__()
        self.pad = (pad, pad)
        self.register_buffer("kernel", ops.binomial_filter(gain))

    def forward(self, input: Tensor) -> Tensor:
        return upfirdn2d(input, self.kernel, pad=self.pad)


class Upsample(nn.Module):
    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kernel", ops.binomial_filter(4))

    def forward(self, input: Tensor) -> Tensor:
        return upfirdn2d(input, self.kernel, 2, (2, 1))


class ModulatedConv2d(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, style_dim: int, upsample: bool = False) -> None:
        """One of size 1 is for toRGB, and is not demodulated."""
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, outputs, inputs, size, size))
        if upsample:
            self.blur = Blur(1, 4)
        self.modulation = EqualLinear(style_dim, inputs, bias=1)
        self.scale, self.kernel_size, self.padding = 1 / (math.sqrt(inputs) * size), size, size // 2
        self.demodulate, self.upsample, self.downsample = size > 1, upsample, False

    def forward(self, input: Tensor, style: Tensor) -> Tensor:
        weights = ops.modulated(self.weight * self.scale, self.modulation(style), self.demodulate)
        y = ops.convolve(input, weights, self.padding, self.upsample)
        return self.blur(y) if self.upsample else y


class NoiseInjection(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, image: Tensor, noise: Tensor | None = None) -> Tensor:
        return image + self.weight * (torch.randn_like(image[:, :1].contiguous()) if noise is None else noise)


class FusedLeakyReLU(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias, self.negative_slope, self.scale = nn.Parameter(torch.zeros(channels)), 0.2, math.sqrt(2)

    def forward(self, input: Tensor) -> Tensor:
        return fused_leaky_relu(input, self.bias, negative_slope=self.negative_slope, scale=self.scale)


class ConstantInput(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.input = nn.Parameter(torch.randn(1, channels, 4, 4))

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([self.input] * len(input))


class StyledConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, style_dim: int, upsample: bool = False) -> None:
        super().__init__()
        self.conv = ModulatedConv2d(inputs, outputs, 3, style_dim, upsample)
        self.noise, self.activate = NoiseInjection(), FusedLeakyReLU(outputs)

    def forward(self, input: Tensor, style: Tensor, noise: Tensor | None = None) -> Tensor:
        y: Tensor = self.activate(self.noise(self.conv(input, style), noise))
        return y


class ToRGB(nn.Module):
    def __init__(self, inputs: int, style_dim: int, has_skip: bool) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, 3, 1, 1))
        if has_skip:
            self.upsample = Upsample()
        self.conv = ModulatedConv2d(inputs, 3, 1, style_dim)

    def forward(self, input: Tensor, style: Tensor, skip: Tensor | None = None) -> Tensor:
        rgb: Tensor = self.conv(input, style) + self.bias
        return rgb if skip is None else rgb + self.upsample(skip)


class Generator(nn.Module):
    def __init__(self, widths: Sequence[int], style_dim: int, n_mlp: int, rate: float = 0.01) -> None:
        """`widths` are the channels at 4 x 4 pixels, 8 x 8, and so on."""
        super().__init__()
        self.style_dim, self.n_latent = style_dim, 2 * len(widths)
        self.style = nn.Sequential(PixelNorm(), *(EqualLinear(style_dim, style_dim, True, rate) for _ in range(n_mlp)))
        self.input, self.conv1 = ConstantInput(widths[0]), StyledConv(widths[0], widths[0], style_dim)
        self.to_rgb1 = ToRGB(widths[0], style_dim, has_skip=False)
        self.convs, self.to_rgbs, self.noises = nn.ModuleList(), nn.ModuleList(), nn.Module()
        for inputs, outputs in zip(widths, widths[1:]):
            self.convs.extend([StyledConv(inputs, outputs, style_dim, True), StyledConv(outputs, outputs, style_dim)])
            self.to_rgbs.append(ToRGB(outputs, style_dim, has_skip=True))
        for index in range(self.n_latent - 1):
            side = 4 << (index + 1) // 2
            self.noises.register_buffer(f"noise_{index}", torch.randn(1, 1, side, side))

    def forward(
        self,
        styles: Sequence[Tensor],
        return_latents: bool = False,
        inject_index: int | None = None,
        truncation: float = 1,
        truncation_latent: Any = None,
        input_is_latent: bool = False,
        noise: Sequence[Tensor | None] | None = None,
        randomize_noise: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Of two styles, the second takes over at the layer `inject_index`."""
        ws = list(styles) if input_is_latent else [self.style(z) for z in styles]
        if truncation < 1:
            ws = [truncation_latent + truncation * (w - truncation_latent) for w in ws]
        if len(ws) > 1:
            split = random.randint(1, self.n_latent - 1) if inject_index is None else inject_index
            latents = torch.stack([ws[index >= split] for index in range(self.n_latent)], 1)
        else:
            latents = ws[0] if ws[0].dim() == 3 else torch.stack(ws * self.n_latent, 1)
        if noise is None:
            names = [f"noise_{index}" for index in range(self.n_latent - 1)]
            noise = [None if randomize_noise else getattr(self.noises, name) for name in names]
        x, image, to_rgbs = self.input(latents), None, [self.to_rgb1, *self.to_rgbs]
        for index, conv in enumerate([self.conv1, *self.convs]):
            x = conv(x, latents[:, index], noise=noise[index])
            if index % 2 == 0:
                image = to_rgbs[index // 2](x, latents[:, index + 1], image)
        assert image is not None
        return image, latents if return_latents else None


class EqualConv2d(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(outputs, inputs, size, size)), None
        self.scale, self.stride, self.padding = 1 / (math.sqrt(inputs) * size), stride, size // 2 if stride == 1 else 0

    def forward(self, input: Tensor) -> Tensor:
        return ops.conv2d(input.contiguous(), self.weight * self.scale, self.stride, self.padding)


class ConvLayer(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, activate: bool = True) -> None:
        before = [Blur(size // 2 + 1, 1)] if stride == 2 else []
        after = [FusedLeakyReLU(outputs)] if activate else []
        super().__init__(*before, EqualConv2d(inputs, outputs, size, stride), *after)


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = ConvLayer(inputs, inputs, 3), ConvLayer(inputs, outputs, 3, 2)
        self.skip = ConvLayer(inputs, outputs, 1, 2, activate=False)

    def forward(self, input: Tensor) -> Tensor:
        total: Tensor = self.skip(input) + self.conv2(self.conv1(input))
        return total * math.sqrt(0.5)


class Discriminator(nn.Module):
    def __init__(self, widths: Sequence[int], stddev_group: int = 4) -> None:
        """`widths` are as the generator's. With a `stddev_group` of 0 it is not told how much the images vary."""
        super().__init__()
        falling, last = widths[::-1], widths[0]
        self.convs = nn.Sequential(ConvLayer(3, falling[0], 1), *map(ResBlock, falling, falling[1:]))
        self.stddev_group, self.final_conv = stddev_group, ConvLayer(last + bool(stddev_group), last, 3)
        self.final_linear = nn.Sequential(EqualLinear(last * 4 * 4, last, True), EqualLinear(last, 1))

    def forward(self, input: Tensor) -> Tensor:
        x = self.convs(input)
        x = ops.with_deviation(x, self.stddev_group) if self.stddev_group else x
        scores: Tensor = self.final_linear(self.final_conv(x).flatten(1))
        return scores
