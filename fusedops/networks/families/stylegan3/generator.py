"""Steps for NVIDIA's StyleGAN3 generators."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from fusedops.graphs.branch import on_side_stream, side_stream_waits_for_main
from fusedops.networks import modes
from fusedops.networks.families.shared import flow
from fusedops.networks.families.shared.flow import Features
from fusedops.networks.steps import NO_TENSOR_CORES, OTHER_ARGUMENTS, AsWritten
from fusedops.networks.twins import Twin
from fusedops.ops import filtered_lrelu, modulated_conv2d
from fusedops.ops.modulated_conv2d import Modulation
from fusedops.ops.routes import needs_gradient
from fusedops.ops.styled_act import Activation, ToRgb
from fusedops.ops.training.gradients import Differentiable


def _is_product(weight: Tensor, dtype: torch.dtype, padding: int) -> bool:
    """A float32 product would follow the TF32 switch of matrix products, where the author's follows that of cuDNN."""
    return weight.shape[-1] == 1 and not padding and dtype is torch.float16


def convolution(
    x: Tensor, w: Tensor, s: Tensor, demodulate: bool = True, padding: int = 0, input_gain: Tensor | None = None
) -> Tensor | AsWritten:
    if not (
        w.dim() == 4
        and flow.is_input(x, w, torch.float16, torch.float32)
        and (s.shape, s.dtype, type(padding)) == (x.shape[:2], torch.float32, int)
        and (input_gain is None or input_gain.dim() == 0)
    ):
        return OTHER_ARGUMENTS
    if not flow.is_fast(w, x.dtype):
        return NO_TENSOR_CORES
    m = Modulation(w, s, bool(demodulate), eps=flow.SCALE_FREE_EPS, input_gain=input_gain)
    if _is_product(w, x.dtype, padding):
        return modulated_conv2d.multiply(x, modulated_conv2d.per_image(m, x.dtype))
    return flow.modulated(x, m, padding, None, None)


def _modulation(layer: Twin, w: Tensor) -> Modulation:
    gain = 1 / math.sqrt(layer.weight.shape[1:].numel()) if layer.is_torgb else 1.0
    styles, input_gain = layer.affine(w), layer.magnitude_ema.rsqrt()
    return Modulation(layer.weight, styles, not layer.is_torgb, gain, flow.SCALE_FREE_EPS, input_gain=input_gain)


def _product(layer: Twin, source: Features, w: Tensor, bias: Tensor | None) -> Tensor:
    """A 1 x 1 convolution and its bias. The result has the spare channels that the next layer's product wants.

    The bias is the weight of a spare channel of ones, so it joins the sum in float32. Added to the float16 result, it
    would be rounded alike at every pixel, an error that the layer's filters do not average out.
    """
    outputs, inputs, _, _ = layer.weight.shape

    def prepare() -> Tensor:
        weights = modulated_conv2d.per_image(_modulation(layer, w), torch.float16, 1, not layer.is_torgb)
        if bias is not None:
            weights[:, :outputs, inputs] = bias
        return weights

    weights, x = on_side_stream(prepare), source.x.to(torch.float16)
    del source.x  # The caller still refers to `source`, and the filters need the memory.
    if x.shape[1] == inputs:
        x = functional.pad(x, [0, 0, 0, 0, 0, weights.shape[2] - inputs], value=1)
    else:  # Only an earlier product makes spare channels, so the program does not hold this tensor.
        x.detach()[:, inputs].fill_(1)
    return modulated_conv2d.multiply(x, weights)


def _to_rgb(layer: Twin, source: Features, w: Tensor) -> Tensor:
    """For features with no spare channels, which a product would need a padded copy of."""
    m = on_side_stream(lambda: _modulation(layer, w))
    assert m.input_gain is not None
    rgb = ToRgb(m.weight.flatten(1), m.styles * m.input_gain, m.weight_gain, layer.bias)
    return flow.Image(source, rgb).tensor().half()


def _convolved(layer: Twin, x: Features, w: Tensor, dtype: torch.dtype) -> Tensor:
    """The pass adds the bias before it rounds, which is more accurate than leaving that to filtered_lrelu."""
    mode, padding = modes.current(), layer.weight.shape[-1] - 1
    if not mode.needs_grad:
        prepared = on_side_stream(lambda: x.prepare(_modulation(layer, w), dtype, padding, None))
        return x.convolve(prepared, bias=layer.bias).tensor()
    m, act = _modulation(layer, w), x.act

    def compute(image: Tensor, weight: Tensor, styles: Tensor, gain: Tensor, bias: Tensor) -> tuple[Tensor]:
        source, own = Features(image, act, True), m._replace(weight=weight, styles=styles, input_gain=gain)
        with modes.within(mode._replace(needs_grad=torch.is_grad_enabled())):
            return (source.convolve(source.prepare(own, dtype, padding, None), bias=bias).tensor(),)

    # The author's layer keeps only its input. Keeping the convolution's input and result too would triple that.
    (y,) = Differentiable(compute, compute)(x.x, m.weight, m.styles, m.input_gain, layer.bias)
    assert y is not None
    return y


def _update_magnitude(layer: Twin, x: Tensor) -> None:
    square = torch.linalg.vector_norm(x.detach(), dtype=torch.float32).square() / x.numel()
    layer.magnitude_ema.copy_(square.lerp(layer.magnitude_ema, layer.magnitude_ema_beta))
    side_stream_waits_for_main()


def layer(
    self: Twin,
    x: Features | Tensor,
    w: Tensor,
    noise_mode: str = "random",
    force_fp32: bool = False,
    update_emas: bool = False,
) -> Features | Tensor | AsWritten:
    outputs, inputs, size, _ = self.weight.shape
    if not (
        noise_mode in ("random", "const", "none")
        and flow.is_weight(self.weight)
        and x.shape == (len(w), inputs, int(self.in_size[1]), int(self.in_size[0]))
        and len(w)
    ):
        return OTHER_ARGUMENTS
    dtype = torch.float16 if self.use_fp16 and not force_fp32 else torch.float32
    if not flow.is_fast(self.weight, dtype):
        return NO_TENSOR_CORES
    source = flow.features(x)
    if update_emas:
        _update_magnitude(self, source.x[:, :inputs])
    late_bias = None
    if not _is_product(self.weight, dtype, size - 1):
        y = _convolved(self, source, w, dtype)
    elif self.is_torgb and modes.current().needs_grad:
        # Path length does not reach this bias. As one of the product's weights it would get zeros in place of None.
        y, late_bias = _product(self, source, w, None), self.bias
    elif self.is_torgb and source.x.shape[1] == inputs and flow.is_to_rgb(self.weight):
        y = _to_rgb(self, source, w)
    else:
        y = _product(self, source, w, self.bias)
    gain, slope = (1.0, 1.0) if self.is_torgb else (math.sqrt(2), 0.2)
    operands = (y, self.up_filter, self.down_filter, late_bias)
    numbers = {"up": self.up_factor, "down": self.down_factor, "padding": self.padding, "clamp": self.conv_clamp}
    settings = filtered_lrelu.make_settings(gain=gain, slope=slope, flip_filter=False, **numbers)
    settings = settings._replace(keep_nan=False)
    if needs_gradient(operands):
        y = filtered_lrelu.recorded(*operands, settings)
    else:
        y, _ = filtered_lrelu.evaluate(*operands, None, False, settings)
    result = Features(y, Activation(outputs), True)
    return result.tensor() if self.is_torgb else result


def fourier_features(self: Twin, w: Tensor, t: Tensor | None = None) -> Tensor | AsWritten:
    """The author's method copies numbers from the host, which a CUDA graph cannot capture. One version takes the
    affine layer's result as `t`."""
    if t is not None or w.dtype is not torch.float32:
        return OTHER_ARGUMENTS
    learned = self.affine(w)
    learned = learned / learned[:, :2].norm(dim=1, keepdim=True)
    cosine, sine = learned[:, 0], learned[:, 1]
    rotation = torch.stack([cosine, -sine, sine, cosine], 1).view(-1, 2, 2)
    moved = self.transform[:2] - learned[:, 2:, None] * self.transform[2]
    waves = self.freqs @ (rotation @ moved)  # [N, channels, 3]: the frequencies along x and y, and a shift of phase.
    excess = (waves[..., :2].norm(dim=2) - self.bandwidth) / (self.sampling_rate / 2 - self.bandwidth)

    def positions(count: int) -> Tensor:
        end = (count - 1) / 2 / self.sampling_rate
        return torch.linspace(-end, end, count, dtype=torch.float32, device=w.device)

    along_x, along_y, shift = (waves * (2 * math.pi))[:, None, None].unbind(4)
    width, height = (positions(int(count)) for count in self.size)
    phases = torch.addcmul(shift + self.phases * (2 * math.pi), width[:, None], along_x)
    x = torch.addcmul(phases, height[:, None, None], along_y).sin()
    amplitudes = (1 - excess).clamp(0, 1) / math.sqrt(self.channels)
    result: Tensor = (x * amplitudes[:, None, None]) @ self.weight.t()
    return result.permute(0, 3, 1, 2)


def contiguous_fourier_features(self: Twin, w: Tensor) -> Tensor | AsWritten:
    features = fourier_features(self, w)
    return features if isinstance(features, AsWritten) else features.contiguous()
