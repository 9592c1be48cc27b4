import torch
from torch import nn

from tests.networks.miniatures import operations
from tests.networks.miniatures.operations import low_pass, parameter

bias_act = conv2d_resample = upfirdn2d = operations


def normalize_2nd_moment(z):
    return z / z.pow(2).mean(1, keepdim=True).sqrt()


def modulated_conv2d(x, weight, styles, noise=None, up=1, padding=0, resample_filter=None, demodulate=True, **_):
    y = conv2d_resample.conv2d_resample(x, operations.styled(weight, styles, demodulate), padding, up == 2)
    y = operations.upfirdn2d(y, 4 * resample_filter, pad=(1, 1)) if up == 2 else y
    return y if noise is None else y + noise.to(y.dtype)


class FullyConnectedLayer(nn.Module):
    def __init__(self, inputs, outputs, activation="linear"):
        super().__init__()
        self.weight, self.bias, self.activation = parameter(outputs, inputs), parameter(outputs), activation
        self.weight_gain, self.bias_gain = inputs**-0.5, 0.5

    def forward(self, x):
        return bias_act.bias_act(x @ (self.weight.t() * self.weight_gain), self.bias * self.bias_gain, self.activation)


class MappingNetwork(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.fc0, self.num_ws = FullyConnectedLayer(16, 16, "lrelu"), count

    def forward(self, z, c, truncation_psi=1):
        return torch.stack([self.fc0(normalize_2nd_moment(z)) * truncation_psi] * self.num_ws, 1)


class SynthesisLayer(nn.Module):
    def __init__(self, inputs, outputs, resolution, up):
        super().__init__()
        self.affine, self.weight = FullyConnectedLayer(16, inputs), parameter(outputs, inputs, 3, 3)
        self.bias, self.noise_strength = parameter(outputs), parameter()
        self.register_buffer("noise_const", torch.randn(resolution, resolution))
        self.register_buffer("resample_filter", low_pass())
        vars(self).update(resolution=resolution, up=up, padding=1, use_noise=True)
        vars(self).update(activation="lrelu", act_gain=1.25, conv_clamp=4)

    def forward(self, x, w, noise_mode="random", fused_modconv=True, gain=1):
        styles, noise = self.affine(w), self.noise_const * float(noise_mode == "const")
        if noise_mode == "random":
            noise = torch.randn([len(x), 1, *noise.shape], device=x.device)
        noise = noise * self.noise_strength
        options = {"up": self.up, "padding": 1, "resample_filter": self.resample_filter, "flip_weight": self.up == 1}
        y = modulated_conv2d(x=x, weight=self.weight, styles=styles, noise=noise, **options)
        clamp = self.conv_clamp and self.conv_clamp * gain
        return bias_act.bias_act(y, self.bias, self.activation, self.act_gain * gain, clamp)


class ToRGBLayer(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.affine, self.weight, self.bias = FullyConnectedLayer(16, inputs), parameter(3, inputs, 1, 1), parameter(3)
        self.weight_gain, self.conv_clamp = inputs**-0.5, 3

    def forward(self, x, w, fused_modconv=True):
        y = modulated_conv2d(x, self.weight, self.affine(w) * self.weight_gain, demodulate=False)
        return bias_act.bias_act(y, self.bias, clamp=self.conv_clamp)


class SynthesisBlock(nn.Module):
    def __init__(self, inputs, outputs, resolution, use_fp16):
        super().__init__()
        if inputs:
            self.conv0 = SynthesisLayer(inputs, outputs, resolution, 2)
        else:
            self.const = parameter(outputs, resolution, resolution)
        self.conv1, self.torgb = SynthesisLayer(outputs, outputs, resolution, 1), ToRGBLayer(outputs)
        self.register_buffer("resample_filter", low_pass())
        vars(self).update(in_channels=inputs, resolution=resolution, use_fp16=use_fp16, w_dim=16, img_channels=3)
        vars(self).update(architecture="skip", is_last=False, channels_last=False, fused_modconv_default=True)

    def forward(self, x, img, ws, force_fp32=False, **options):
        dtype = torch.float16 if self.use_fp16 and not force_fp32 else torch.float32
        x = self.conv0(x.to(dtype), ws[:, 0], **options) if self.in_channels else torch.stack([self.const] * len(ws))
        x = self.conv1(x, ws[:, -2], **options)
        rgb = self.torgb(x, ws[:, -1]).float()
        return x, rgb if img is None else upfirdn2d.upsample2d(img, self.resample_filter) + rgb


class SynthesisNetwork(nn.Module):
    def __init__(self, half):
        super().__init__()
        self.b4, self.b8 = SynthesisBlock(0, 40, 4, False), SynthesisBlock(40, 21, 8, False)
        self.b16 = SynthesisBlock(21, 8, 16, half)

    def forward(self, ws, **options):
        x, img = self.b4(None, None, ws[:, :2], **options)
        x, img = self.b8(x, img, ws[:, 1:4], **options)
        return self.b16(x, img, ws[:, 3:], **options)[1]


class Generator(nn.Module):
    z_dim = 16

    def __init__(self, half=False):
        super().__init__()
        self.mapping, self.synthesis = MappingNetwork(6), SynthesisNetwork(half)

    def forward(self, z, c, truncation_psi=1, **options):
        return self.synthesis(self.mapping(z, c, truncation_psi), **options)


class Conv2dLayer(nn.Module):
    def __init__(self, inputs, outputs, size, down=1, activation="lrelu"):
        super().__init__()
        is_linear = activation == "linear"
        self.weight, self.bias = parameter(outputs, inputs, size, size), None if is_linear else parameter(outputs)
        self.register_buffer("resample_filter", low_pass())
        vars(self).update(up=1, down=down, padding=size // 2, activation=activation, weight_gain=inputs**-0.5 / size)
        vars(self).update(act_gain=1 if is_linear else 1.25, conv_clamp=None if is_linear else 4)

    def forward(self, x, gain=1):
        if self.down == 2:
            x = operations.upfirdn2d(x, self.resample_filter, pad=(self.padding + 1,) * 2).contiguous()
        weight = (self.weight * self.weight_gain).to(x.dtype)
        y = operations.conv2d(x, weight, None, self.down, self.padding * (self.down == 1))
        clamp = self.conv_clamp and self.conv_clamp * gain
        return bias_act.bias_act(y, self.bias, self.activation, gain * self.act_gain, clamp)


class DiscriminatorBlock(nn.Module):
    def __init__(self, inputs, middle, outputs, resolution, use_fp16):
        super().__init__()
        if not inputs:
            self.fromrgb = Conv2dLayer(3, middle, 1)
        self.conv0, self.conv1 = Conv2dLayer(middle, middle, 3), Conv2dLayer(middle, outputs, 3, 2)
        self.skip = Conv2dLayer(middle, outputs, 1, 2, "linear")
        vars(self).update(in_channels=inputs, resolution=resolution, use_fp16=use_fp16)
        vars(self).update(architecture="resnet", channels_last=False)

    def forward(self, x, img, force_fp32=False):
        dtype = torch.float16 if self.use_fp16 and not force_fp32 else torch.float32
        x = x.to(dtype) if self.in_channels else self.fromrgb(img.to(dtype))
        return self.skip(x, gain=0.5**0.5) + self.conv1(self.conv0(x), gain=0.5**0.5), None


class DiscriminatorEpilogue(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = FullyConnectedLayer(16 * 4 * 4, 1)

    def forward(self, x):
        return self.out(x.flatten(1))


class Discriminator(nn.Module):
    def __init__(self, half=False):
        super().__init__()
        self.b16, self.b8 = DiscriminatorBlock(0, 8, 13, 16, half), DiscriminatorBlock(13, 13, 16, 8, False)
        self.b4 = DiscriminatorEpilogue()

    def forward(self, img, c, **options):
        x, img = self.b16(None, img, **options)
        return self.b4(self.b8(x, img, **options)[0])
