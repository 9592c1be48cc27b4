"""Steps for NVIDIA's StyleGAN2 generator, of the stylegan2-ada-pytorch and stylegan3 repositories."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops.graphs.branch import on_side_stream
from fusedops.networks import modes
from fusedops.networks.families.shared import dense, flow
from fusedops.networks.families.shared.flow import Features, Image
from fusedops.networks.families.stylegan2.activations import has_masking_clamp, slope_and_gain
from fusedops.networks.steps import NO_TENSOR_CORES, OTHER_ARGUMENTS, UNKNOWN_PART, AsWritten, finish, is_contiguous
from fusedops.networks.twins import Twin, label_of
from fusedops.ops.filters import upsample2d
from fusedops.ops.modulated_conv2d import Modulation
from fusedops.ops.styled_act import ToRgb

_DTYPES = (torch.float16, torch.float32)
_NOISE_MODES = ("random", "const", "none")


def fully_connected(self: Twin, x: Tensor) -> Tensor | AsWritten:
    activation = (1.0, 1.0) if self.activation == "linear" else slope_and_gain(self)
    if activation is None:
        return OTHER_ARGUMENTS
    return dense.dense(self, x, self.weight_gain, self.bias_gain, *activation)


def _is_convolution(weight: Tensor, up: int, padding: object, f: Tensor | None) -> bool:
    if up == 1:
        return type(padding) is int and padding >= 0
    return (up, padding, weight.shape[-1]) == (2, 1, 3) and f is not None and f.shape == (4, 4)


def _modulation(weight: Tensor, styles: Tensor, dtype: torch.dtype, up: int, demodulate: bool = True) -> Modulation:
    eps = flow.SCALE_FREE_EPS if dtype is torch.float16 else 1e-8
    return Modulation(weight, styles, demodulate, eps=eps, gain=up**2)


def convolution(
    x: Tensor,
    weight: Tensor,
    styles: Tensor,
    noise: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int = 0,
    resample_filter: Tensor | None = None,
    demodulate: bool = True,
    flip_weight: bool = True,
    fused_modconv: bool = True,
) -> Tensor | AsWritten:
    if not (
        weight.dim() == 4
        and flow.is_input(x, weight, *_DTYPES)
        and _is_convolution(weight, up, padding, resample_filter)
        and (down, bool(flip_weight)) == (1, up == 1)
        and (styles.shape, styles.dtype) == (x.shape[:2], torch.float32)
        and (noise is None or (noise.dim() in (2, 4) and noise.dtype in _DTYPES))
    ):
        return OTHER_ARGUMENTS
    if not flow.is_fast(weight, x.dtype):
        return NO_TENSOR_CORES
    noise = noise[None, None] if noise is not None and noise.dim() == 2 else noise
    m = _modulation(weight, styles, x.dtype, up, bool(demodulate))
    return flow.modulated(x, m, padding, resample_filter if up == 2 else None, noise)


def _is_layer(layer: Twin, noise_mode: str, dtype: torch.dtype, gain: float = 1) -> bool:
    return (
        noise_mode in _NOISE_MODES
        and flow.is_weight(layer.weight)
        and _is_convolution(layer.weight, layer.up, layer.padding, layer.resample_filter)
        and 2 * layer.padding + 1 == layer.weight.shape[-1]
        and slope_and_gain(layer) is not None
        and (noise_mode != "const" or not layer.use_noise or layer.noise_const.shape == (layer.resolution,) * 2)
        and has_masking_clamp(layer.activation, layer.conv_clamp and layer.conv_clamp * gain, dtype)
    )


def _layer(layer: Twin, x: Features, w: Tensor, dtype: torch.dtype, noise_mode: str, gain: float = 1) -> Features:
    blur, noise = layer.resample_filter if layer.up == 2 else None, None
    prepared = on_side_stream(
        lambda: x.prepare(_modulation(layer.weight, layer.affine(w), dtype, layer.up), dtype, layer.padding, blur)
    )
    if layer.use_noise and noise_mode == "random":
        noise = modes.current().draws.randn(x.shape[0], 1, layer.resolution, layer.resolution)
    elif layer.use_noise and noise_mode == "const":
        noise = layer.noise_const[None, None]
    activation = slope_and_gain(layer)
    assert activation is not None
    return x.convolve(
        prepared,
        noise=noise,
        noise_strength=None if noise is None else layer.noise_strength,
        bias=layer.bias,
        slope=activation[0],
        gain=float(layer.act_gain * gain),
        clamp=None if layer.conv_clamp is None else layer.conv_clamp * gain,
        keep_nan=False,
    )


def layer(
    self: Twin, x: Tensor, w: Tensor, noise_mode: str = "random", fused_modconv: bool = True, gain: float = 1
) -> Features | AsWritten:
    fits = flow.is_input(x, self.weight, *_DTYPES) and x.shape[2:] == (self.resolution // self.up,) * 2
    if not (fits and _is_layer(self, noise_mode, x.dtype, gain) and len(w) == len(x)):
        return OTHER_ARGUMENTS
    if not flow.is_fast(self.weight, x.dtype):
        return NO_TENSOR_CORES
    return _layer(self, flow.features(x), w, x.dtype, noise_mode, gain)


def _image(layer: Twin, x: Features, w: Tensor, skip: Tensor | None = None) -> Image:
    weight, styles = layer.weight.flatten(1), on_side_stream(lambda: layer.affine(w))
    return Image(x, ToRgb(weight, styles, float(layer.weight_gain), layer.bias, layer.conv_clamp, skip))


def to_rgb(self: Twin, x: Tensor, w: Tensor, fused_modconv: bool = True) -> Tensor | AsWritten:
    if not (flow.is_input(x, self.weight, *_DTYPES) and flow.is_to_rgb(self.weight) and len(w) == len(x)):
        return OTHER_ARGUMENTS
    return _image(self, flow.features(x), w).tensor().to(x.dtype)


def block(
    self: Twin,
    x: Features | Tensor | None,
    img: Image | Tensor | None,
    ws: Tensor,
    force_fp32: bool = False,
    fused_modconv: bool | str | None = None,
    update_emas: bool = False,
    noise_mode: str = "random",
    **others: object,
) -> tuple[Features, Image | Tensor | None] | AsWritten:
    layers = [self.conv0, self.conv1] if self.in_channels else [self.conv1]
    rgb = self.torgb if self.is_last or self.architecture == "skip" else None
    has_known_layers = all(label_of(child) == "stylegan2.SynthesisLayer" for child in layers)
    if not has_known_layers or (rgb is not None and label_of(rgb) != "stylegan2.ToRGBLayer"):
        return UNKNOWN_PART
    dtype = torch.float16 if self.use_fp16 and not force_fp32 else torch.float32
    half = (self.resolution // 2,) * 2
    if (
        others
        or self.architecture == "resnet"
        or self.channels_last
        or not all(_is_layer(child, noise_mode, dtype) and child.resolution == self.resolution for child in layers)
        or not (rgb is None or (flow.is_weight(rgb.weight) and flow.is_to_rgb(rgb.weight)))
        or ws.shape[1:] != (len(layers) + (rgb is not None), self.w_dim)
        or not len(ws)
        or (rgb is not None and len(rgb.weight) != self.img_channels)
        or (self.in_channels and (x is None or x.shape != (len(ws), self.in_channels, *half)))
        or (img is not None and (img.shape, img.dtype) != ((len(ws), self.img_channels, *half), torch.float32))
        or (isinstance(img, Tensor) and not is_contiguous(img))
    ):
        return OTHER_ARGUMENTS
    if not flow.is_fast(self.conv1.weight, dtype):
        return NO_TENSOR_CORES
    y = flow.features(self.const.repeat(len(ws), 1, 1, 1) if x is None or not self.in_channels else x)
    for index, child in enumerate(layers):
        y = _layer(child, y, ws[:, index], dtype, noise_mode)
    skip = None if img is None else upsample2d(finish(img), self.resample_filter)
    return y, skip if rgb is None else _image(rgb, y, ws[:, -1], skip)
