"""StyleGAN2 in plain PyTorch, from its paper. Classes, attributes and arguments have the names that NVIDIA's have."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from fusedops.networks.families.shared import plain_ops as ops

bias_act = conv2d_gradfix = ops  # The steps find the table of activations and the switch under these names.
_HALF_POWER = math.sqrt(0.5)


def modulated_conv2d(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    noise: Tensor | None = None,
    up: int = 1,
    *,
    padding: int = 0,
    resample_filter: Tensor | None = None,
    demodulate: bool = True,
    flip_weight: bool = True,
    fused_modconv: bool = True,
) -> Tensor:
    """With `fused_modconv` each image has its own weights. Otherwise the images are scaled, and share theirs."""
    if flip_weight != (up == 1):
        weight = weight.flip(2, 3)
    if fused_modconv:
        y = ops.convolve(x, ops.modulated(weight, styles, demodulate), padding, up == 2)
    else:
        y = ops.convolve(x * styles.to(x.dtype)[:, :, None, None], weight[None], padding, up == 2)
        if demodulate:
            y = y * ops.demodulation(ops.modulated(weight, styles, False))[..., 0].to(y.dtype)
    if up == 2 and resample_filter is not None:
        y = ops.upfirdn2d(y, 4 * resample_filter, pad=(1, 1))
    return y if noise is None else y + noise.to(y.dtype)


class FullyConnectedLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: str = "linear", rate: float = 1, bias: float = 0) -> None:
        """`rate` multiplies its learning rate."""
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], bias / rate))
        self.activation, self.weight_gain, self.bias_gain = activation, rate / math.sqrt(inputs), rate

    def forward(self, x: Tensor) -> Tensor:
        return bias_act.bias_act(x @ (self.weight.t() * self.weight_gain), self.bias * self.bias_gain, self.activation)


class MappingNetwork(nn.Module):
    w_avg: Tensor

    def __init__(self, z_dim: int, c_dim: int, w_dim: int, num_ws: int, num_layers: int, rate: float = 0.01) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim, self.num_ws, self.num_layers = z_dim, c_dim, w_dim, num_ws, num_layers
        self.w_avg_beta = 0.998
        if c_dim:
            self.embed = FullyConnectedLayer(c_dim, w_dim)
        first_inputs = z_dim + w_dim if c_dim else z_dim
        for index in range(num_layers):
            self.add_module(f"fc{index}", FullyConnectedLayer(w_dim if index else first_inputs, w_dim, "lrelu", rate))
        self.register_buffer("w_avg", torch.zeros(w_dim))

    def forward(
        self,
        z: Tensor,
        c: Tensor | None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        update_emas: bool = False,
    ) -> Tensor:
        w = ops.unit_rms(z.float())
        if self.c_dim:
            if c is None:
                raise ValueError(f"This network is conditional. Pass c, one-hot labels of shape [N, {self.c_dim}].")
            w = torch.cat([w, ops.unit_rms(self.embed(c.float()))], 1)
        for index in range(self.num_layers):
            w = getattr(self, f"fc{index}")(w)
        if update_emas:
            self.w_avg.lerp_(w.detach().mean(0), 1 - self.w_avg_beta)
        truncated = w if truncation_psi == 1 else self.w_avg + truncation_psi * (w - self.w_avg)
        is_truncated = range(self.num_ws)[:truncation_cutoff]
        return torch.stack([truncated if index in is_truncated else w for index in range(self.num_ws)], 1)


class Conv2dLayer(nn.Module):
    resample_filter: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        clamp: float | None,
        up: int = 1,
        down: int = 1,
        linear: bool = False,
    ) -> None:
        """A linear one is a residual block's skip, and has no bias. Only one of size 1 may go up."""
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = None if linear else nn.Parameter(torch.zeros(outputs))
        self.register_buffer("resample_filter", ops.binomial_filter())
        self.up, self.down, self.padding, self.conv_clamp = up, down, size // 2, clamp
        self.activation, self.weight_gain = "linear" if linear else "lrelu", 1 / (math.sqrt(inputs) * size)
        self.act_gain = bias_act.activation_funcs[self.activation].def_gain

    def forward(self, x: Tensor, gain: float = 1) -> Tensor:
        weight = self.weight * self.weight_gain
        if self.down == 2:
            blurred = ops.upfirdn2d(x, self.resample_filter, pad=(self.padding + 1, self.padding + 1))
            y = ops.conv2d(blurred.contiguous(), weight, stride=2)
        else:
            y = ops.conv2d(x, weight, padding=self.padding)
        if self.up == 2:
            y = ops.upsample2d(y, self.resample_filter)
        clamp = None if self.conv_clamp is None else self.conv_clamp * gain
        return bias_act.bias_act(y, self.bias, self.activation, self.act_gain * gain, clamp)


class SynthesisLayer(nn.Module):
    noise_const: Tensor
    resample_filter: Tensor

    def __init__(self, inputs: int, outputs: int, w_dim: int, resolution: int, up: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = FullyConnectedLayer(w_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias, self.noise_strength = nn.Parameter(torch.zeros(outputs)), nn.Parameter(torch.zeros(()))
        self.register_buffer("noise_const", torch.randn(resolution, resolution))
        self.register_buffer("resample_filter", ops.binomial_filter())
        self.resolution, self.up, self.padding, self.use_noise = resolution, up, 1, True
        self.activation, self.act_gain, self.conv_clamp = "lrelu", bias_act.activation_funcs["lrelu"].def_gain, clamp

    def forward(
        self, x: Tensor, w: Tensor, noise_mode: str = "random", fused_modconv: bool = True, gain: float = 1
    ) -> Tensor:
        if noise_mode not in ("random", "const", "none"):
            raise ValueError(f"noise_mode must be 'random', 'const' or 'none', got {noise_mode!r}.")
        styles, noise = self.affine(w), None
        if self.use_noise and noise_mode != "none":
            shape = [len(x), 1, self.resolution, self.resolution]
            pattern = self.noise_const if noise_mode == "const" else torch.randn(shape, device=x.device)
            noise = pattern * self.noise_strength
        y = modulated_conv2d(
            x,
            self.weight,
            styles,
            noise,
            self.up,
            padding=self.padding,
            resample_filter=self.resample_filter,
            flip_weight=self.up == 1,
            fused_modconv=fused_modconv,
        )
        clamp = None if self.conv_clamp is None else self.conv_clamp * gain
        return bias_act.bias_act(y, self.bias, self.activation, self.act_gain * gain, clamp)


class ToRGBLayer(nn.Module):
    def __init__(self, inputs: int, planes: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = FullyConnectedLayer(w_dim, inputs, bias=1)
        self.weight, self.bias = nn.Parameter(torch.randn(planes, inputs, 1, 1)), nn.Parameter(torch.zeros(planes))
        self.weight_gain, self.conv_clamp = 1 / math.sqrt(inputs), clamp

    def forward(self, x: Tensor, w: Tensor, fused_modconv: bool = True) -> Tensor:
        styles = self.affine(w) * self.weight_gain
        y = modulated_conv2d(x, self.weight, styles, demodulate=False, fused_modconv=fused_modconv)
        return bias_act.bias_act(y, self.bias, clamp=self.conv_clamp)


class SynthesisBlock(nn.Module):
    resample_filter: Tensor

    def __init__(
        self, widths: Sequence[int], index: int, w_dim: int, planes: int, architecture: str, clamp: float | None
    ) -> None:
        """`widths` has the channels of each block of the network, from that of 4 x 4 pixels."""
        super().__init__()
        inputs, outputs, resolution = widths[index - 1] if index else 0, widths[index], 4 << index
        self.in_channels, self.resolution, self.w_dim, self.img_channels = inputs, resolution, w_dim, planes
        self.architecture, self.is_last = architecture, index == len(widths) - 1
        self.use_fp16, self.channels_last, self.fused_modconv_default = False, False, True
        self.register_buffer("resample_filter", ops.binomial_filter())
        if inputs:
            self.conv0 = SynthesisLayer(inputs, outputs, w_dim, resolution, 2, clamp)
        else:
            self.const = nn.Parameter(torch.randn(outputs, resolution, resolution))
        self.conv1 = SynthesisLayer(outputs, outputs, w_dim, resolution, 1, clamp)
        self.num_conv, self.num_torgb = 2 if inputs else 1, int(self.is_last or architecture == "skip")
        if self.num_torgb:
            self.torgb = ToRGBLayer(outputs, planes, w_dim, clamp)
        if inputs and architecture == "resnet":
            self.skip = Conv2dLayer(inputs, outputs, 1, None, up=2, linear=True)

    def forward(
        self,
        x: Tensor | None,
        img: Tensor | None,
        ws: Tensor,
        force_fp32: bool = False,
        fused_modconv: bool | None = None,
        update_emas: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        dtype = ops.dtype_for(ws, self.use_fp16 and not force_fp32)
        is_fused = self.fused_modconv_default if fused_modconv is None else fused_modconv
        if x is None or not self.in_channels:
            y = self.conv1(torch.stack([self.const.to(dtype)] * len(ws)), ws[:, 0], fused_modconv=is_fused, **options)
        else:
            y = self.conv0(x.to(dtype), ws[:, 0], fused_modconv=is_fused, **options)
            if self.architecture == "resnet":
                y = self.conv1(y, ws[:, 1], fused_modconv=is_fused, gain=_HALF_POWER, **options)
                y = y + self.skip(x.to(dtype), gain=_HALF_POWER)
            else:
                y = self.conv1(y, ws[:, 1], fused_modconv=is_fused, **options)
        if img is not None:
            img = ops.upsample2d(img, self.resample_filter)
        if self.num_torgb:
            rgb = self.torgb(y, ws[:, -1], is_fused).float()
            img = rgb if img is None else img + rgb
        return y, img


class SynthesisNetwork(nn.Module):
    def __init__(
        self, widths: Sequence[int], w_dim: int, planes: int = 3, architecture: str = "skip", clamp: float | None = None
    ) -> None:
        super().__init__()
        self.block_resolutions = [4 << index for index in range(len(widths))]
        self.w_dim, self.img_channels, self.img_resolution = w_dim, planes, self.block_resolutions[-1]
        self.num_ws = 2 * len(widths)
        for index, resolution in enumerate(self.block_resolutions):
            self.add_module(f"b{resolution}", SynthesisBlock(widths, index, w_dim, planes, architecture, clamp))

    def forward(self, ws: Tensor, **options: Any) -> Tensor | None:
        """A block's toRGB shares its latent with the next block's first layer."""
        x, img, first, latents = None, None, 0, ws.float()
        for resolution in self.block_resolutions:
            block = getattr(self, f"b{resolution}")
            x, img = block(x, img, latents[:, first : first + block.num_conv + block.num_torgb], **options)
            first += block.num_conv
        return img


class Generator(nn.Module):
    """StyleGAN3's too."""

    def __init__(self, mapping: MappingNetwork, synthesis: nn.Module) -> None:
        super().__init__()
        self.mapping, self.synthesis = mapping, synthesis
        self.z_dim, self.c_dim, self.w_dim, self.num_ws = mapping.z_dim, mapping.c_dim, mapping.w_dim, mapping.num_ws
        self.img_resolution, self.img_channels = synthesis.img_resolution, synthesis.img_channels

    def forward(
        self,
        z: Tensor,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        **options: Any,
    ) -> Tensor:
        ws = self.mapping(z, c, truncation_psi, truncation_cutoff, options.get("update_emas", False))
        images: Tensor = self.synthesis(ws, **options)
        return images


class DiscriminatorBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, resolution: int, planes: int, clamp: float | None) -> None:
        """Only the first block has `planes`."""
        super().__init__()
        self.in_channels, self.resolution = 0 if planes else inputs, resolution
        self.architecture, self.use_fp16, self.channels_last = "resnet", False, False
        self.register_buffer("resample_filter", ops.binomial_filter())  # Unused, but in NVIDIA's state dicts.
        if planes:
            self.fromrgb = Conv2dLayer(planes, inputs, 1, clamp)
        self.conv0, self.conv1 = Conv2dLayer(inputs, inputs, 3, clamp), Conv2dLayer(inputs, outputs, 3, clamp, down=2)
        self.skip = Conv2dLayer(inputs, outputs, 1, None, down=2, linear=True)

    def forward(self, x: Tensor | None, img: Tensor, force_fp32: bool = False) -> tuple[Tensor, None]:
        dtype = ops.dtype_for(img if x is None else x, self.use_fp16 and not force_fp32)
        y = self.fromrgb(img.to(dtype).contiguous()) if x is None else x.to(dtype)
        return self.skip(y, gain=_HALF_POWER) + self.conv1(self.conv0(y), gain=_HALF_POWER), None


class DiscriminatorEpilogue(nn.Module):
    def __init__(self, channels: int, group_size: int, clamp: float | None) -> None:
        """With a `group_size` of 0 it is not told how much the images vary."""
        super().__init__()
        self.group_size, self.conv = group_size, Conv2dLayer(channels + bool(group_size), channels, 3, clamp)
        self.fc, self.out = FullyConnectedLayer(channels * 4 * 4, channels, "lrelu"), FullyConnectedLayer(channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.with_deviation(x.float(), self.group_size) if self.group_size else x.float()
        scores: Tensor = self.out(self.fc(self.conv(y).flatten(1)))
        return scores


class Discriminator(nn.Module):
    """It is unconditional. `widths` are the channels at 4 x 4 pixels, 8 x 8, and so on."""

    def __init__(self, widths: Sequence[int], planes: int = 3, group_size: int = 4, clamp: float | None = None) -> None:
        super().__init__()
        last = len(widths) - 1
        self.block_resolutions = [4 << index for index in range(last, 0, -1)]
        for index in range(last, 0, -1):
            block = DiscriminatorBlock(widths[index], widths[index - 1], 4 << index, planes * (index == last), clamp)
            self.add_module(f"b{4 << index}", block)
        self.b4 = DiscriminatorEpilogue(widths[0], group_size, clamp)

    def forward(self, img: Tensor, c: None, **options: Any) -> Tensor:
        x = None
        for resolution in self.block_resolutions:
            x, img = getattr(self, f"b{resolution}")(x, img, **options)
        scores: Tensor = self.b4(x)
        return scores
