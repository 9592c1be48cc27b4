import math

import torch
from torch import nn

import fusedops
from tests.networks.miniatures import operations, stylegan2
from tests.networks.miniatures.operations import parameter
from tests.networks.miniatures.stylegan2 import FullyConnectedLayer

filtered_lrelu, conv2d_gradfix = operations, operations.conv2d_gradfix


def modulated_conv2d(x, w, s, demodulate=True, padding=0, input_gain=None):
    return operations.conv2d_resample(x, operations.styled(w, s, demodulate) * input_gain[..., None, None], padding)


class SynthesisInput(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.affine, self.weight = FullyConnectedLayer(16, 4), parameter(channels, channels)
        self.register_buffer("transform", torch.tensor([[1.2, 0.3, 0.1], [-0.2, 0.9, 0.4], [0, 0, 1]]))
        self.register_buffer("freqs", torch.randn(channels, 2))
        self.register_buffer("phases", torch.rand(channels))
        self.channels, self.size, self.sampling_rate, self.bandwidth = channels, [10, 8], 6, 1

    def forward(self, w):
        images = []
        for learned in self.affine(w):
            cosine, sine, right, down = learned / learned[:2].norm()
            zero, one = cosine * 0, cosine * 0 + 1
            rotation = torch.stack([cosine, -sine, zero, sine, cosine, zero, zero, zero, one]).view(3, 3)
            shift = torch.stack([one, zero, -right, zero, one, -down, zero, zero, one]).view(3, 3)
            waves = self.freqs @ (rotation @ shift @ self.transform)[:2]
            x, y = ((torch.arange(n, device=w.device) + 0.5 - n / 2) / self.sampling_rate for n in self.size)
            angles = y[:, None, None] * waves[:, 1] + x[:, None] * waves[:, 0] + waves[:, 2] + self.phases
            excess = (waves[:, :2].norm(dim=1) - self.bandwidth) / (self.sampling_rate / 2 - self.bandwidth)
            images.append((2 * math.pi * angles).sin() * (1 - excess).clamp(0, 1))
        return (torch.stack(images) @ self.weight.t() / math.sqrt(self.channels)).permute(0, 3, 1, 2)


class SynthesisLayer(nn.Module):
    def __init__(self, inputs, outputs, size, in_size, up, use_fp16):
        super().__init__()
        self.affine, self.weight = FullyConnectedLayer(16, inputs), parameter(outputs, inputs, size, size)
        self.bias, self.is_torgb, self.use_fp16, self.in_size = parameter(outputs), up == 1, use_fp16, in_size
        self.up_factor, self.down_factor, self.conv_clamp, self.magnitude_ema_beta = up, min(up, 2), 5, 0.75
        self.register_buffer("magnitude_ema", torch.tensor(0.7))
        for name, factor in (("up_filter", up), ("down_filter", self.down_factor)):
            taps = fusedops.setup_filter(torch.hann_window(6 * factor), separable=True)
            self.register_buffer(name, None if self.is_torgb else taps)
        self.padding = [0] * 4 if self.is_torgb else [3 * up + 5 - size // 2 * up] * 4

    def forward(self, x, w, noise_mode="random", force_fp32=False, update_emas=False):
        x = x.to(torch.float16 if self.use_fp16 and not force_fp32 else torch.float32)
        if update_emas:
            self.magnitude_ema.lerp_(x.detach().float().pow(2).mean(), 1 - self.magnitude_ema_beta)
        styles = self.affine(w) * (x.shape[1] ** -0.5 if self.is_torgb else 1)
        padding, gain = int(self.weight.shape[-1]) - 1, self.magnitude_ema.rsqrt()
        y = modulated_conv2d(x, self.weight, styles, not self.is_torgb, padding, gain)
        numbers = (self.up_factor, self.down_factor, self.padding, *((1, 1) if self.is_torgb else (2**0.5, 0.2)))
        return filtered_lrelu.filtered_lrelu(y, self.up_filter, self.down_filter, self.bias, *numbers, self.conv_clamp)


class SynthesisNetwork(nn.Module):
    def __init__(self, size, half):
        super().__init__()
        self.input, self.L0 = SynthesisInput(24), SynthesisLayer(24, 21, size, [10, 8], 2, False)
        self.L1, self.L2 = SynthesisLayer(21, 13, size, [10, 8], 4, half), SynthesisLayer(13, 3, 1, [20, 16], 1, half)

    def forward(self, ws, **options):
        x = self.input(ws[:, 0])
        for index in range(3):
            x = getattr(self, f"L{index}")(x, ws[:, index + 1], **options)
        return x.float()


class Generator(stylegan2.Generator):
    def __init__(self, size, half=False):
        super().__init__()
        self.synthesis = SynthesisNetwork(size, half)
