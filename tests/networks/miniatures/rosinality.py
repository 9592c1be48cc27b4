import random

import torch
from torch import nn

from tests.networks.miniatures import operations
from tests.networks.miniatures.operations import fused_leaky_relu, low_pass, parameter, upfirdn2d

conv2d_gradfix = operations.conv2d_gradfix


class EqualLinear(nn.Module):
    def __init__(self, inputs, outputs, activation=None):
        super().__init__()
        self.weight, self.bias, self.activation = parameter(outputs, inputs), parameter(outputs), activation
        self.scale, self.lr_mul = inputs**-0.5, 0.5

    def forward(self, input):
        y, bias = input @ (self.weight.t() * self.scale), self.bias * self.lr_mul
        return fused_leaky_relu(y, bias) if self.activation else y + bias


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad = (1, 1)
        self.register_buffer("kernel", low_pass(4))

    def forward(self, input):
        return upfirdn2d(input, self.kernel, pad=self.pad)


class Upsample(Blur):
    def forward(self, input):
        return upfirdn2d(input, self.kernel, 2, (2, 1))


class ModulatedConv2d(nn.Module):
    def __init__(self, inputs, outputs, size, upsample=False):
        super().__init__()
        self.weight, self.modulation = parameter(1, outputs, inputs, size, size), EqualLinear(16, inputs)
        self.blur, self.scale = Blur() if upsample else None, inputs**-0.5 / size
        vars(self).update(kernel_size=size, padding=size // 2, demodulate=size > 1, upsample=upsample, downsample=False)

    def forward(self, input, style):
        weights = operations.styled(self.weight * self.scale, self.modulation(style), self.demodulate)
        y = operations.conv2d_resample(input, weights, self.padding, self.upsample)
        return self.blur(y) if self.upsample else y


class NoiseInjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = parameter(1)

    def forward(self, image, noise=None):
        return image + self.weight * (torch.empty_like(image[:, :1].contiguous()).normal_() if noise is None else noise)


class FusedLeakyReLU(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias, self.negative_slope, self.scale = parameter(channels), 0.3, 1.25

    def forward(self, input):
        return fused_leaky_relu(input, self.bias, self.negative_slope, self.scale)


class ConstantInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.input = parameter(1, 24, 4, 4)

    def forward(self, input):
        return torch.cat([self.input] * len(input))


class StyledConv(nn.Module):
    def __init__(self, inputs, outputs, upsample=False):
        super().__init__()
        self.conv, self.noise = ModulatedConv2d(inputs, outputs, 3, upsample), NoiseInjection()
        self.activate = FusedLeakyReLU(outputs)

    def forward(self, input, style, noise=None):
        return self.activate(self.noise(self.conv(input, style), noise))


class ToRGB(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.conv, self.bias, self.upsample = ModulatedConv2d(inputs, 3, 1), parameter(1, 3, 1, 1), Upsample()

    def forward(self, input, style, skip=None):
        return self.conv(input, style) + self.bias + (0 if skip is None else self.upsample(skip))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.style_dim = 16
        self.style, self.input = nn.Sequential(EqualLinear(16, 16, "fused_lrelu")), ConstantInput()
        self.convs = nn.ModuleList([StyledConv(24, 24), StyledConv(24, 13, True), StyledConv(13, 13)])
        self.to_rgbs, self.noises = nn.ModuleList([ToRGB(24), ToRGB(13)]), nn.Module()
        for index, side in enumerate((4, 8, 8)):
            self.noises.register_buffer(f"noise_{index}", torch.randn(1, 1, side, side))

    def forward(
        self,
        styles,
        return_latents=False,
        input_is_latent=False,
        truncation=1,
        truncation_latent=0,
        randomize_noise=True,
    ):
        w = random.choice(styles) if len(styles) > 1 else styles[0]
        w = w if input_is_latent else (self.style(w) - truncation_latent) * truncation + truncation_latent
        x, image = self.input(w), None
        for index, conv in enumerate(self.convs):
            x = conv(x, w, noise=None if randomize_noise else getattr(self.noises, f"noise_{index}"))
            image = image if index % 2 else self.to_rgbs[index // 2](x, w, image)
        return image, w if return_latents else None


class EqualConv2d(nn.Module):
    def __init__(self, inputs, outputs, size, stride):
        super().__init__()
        self.weight, self.bias, self.scale = parameter(outputs, inputs, size, size), None, inputs**-0.5 / size
        self.stride, self.padding = stride, size // 2 * (stride == 1)

    def forward(self, input):
        return operations.conv2d(input.contiguous(), self.weight * self.scale, self.bias, self.stride, self.padding)


def stack(inputs, outputs, size, stride=1, activates=True):
    blurs = [Blur() for _ in range(stride - 1)]
    for blur in blurs:
        blur.pad, blur.kernel = (size // 2 + 1,) * 2, low_pass()
    return nn.Sequential(*blurs, EqualConv2d(inputs, outputs, size, stride), *[FusedLeakyReLU(outputs)] * activates)


class ResBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.conv2 = stack(inputs, inputs, 3), stack(inputs, outputs, 3, 2)
        self.skip = stack(inputs, outputs, 1, 2, False)

    def forward(self, input):
        return (self.skip(input) + self.conv2(self.conv1(input))) * 0.5**0.5


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs, self.out = nn.Sequential(stack(3, 8, 1), ResBlock(8, 13), ResBlock(13, 16)), EqualLinear(64, 1)

    def forward(self, input):
        return self.out(self.convs(input).view(len(input), -1))
