"""The pass between two convolutions, with a backward pass that is one launch too. csrc/styled_act has the formulas."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops import _native
from fusedops.ops import styled_act
from fusedops.ops.arguments import aligned
from fusedops.ops.bias_act import bias_act
from fusedops.ops.routes import needs_gradient, reaches_kernel
from fusedops.ops.styled_act import MAX_PLANES, Activation, Output, Results, ToRgb
from fusedops.ops.training.gradients import Tensors, with_kernels

_SLICE = 32  # The channels of a warp.
_LEAST_PIXELS = 256  # Of a warp. With fewer, its sums would be over an eighth of what it writes.
_WARPS = 48  # For each multiprocessor: four times as many as run at once, so that the last round wastes little.


class _Inputs(NamedTuple):
    x: Tensor
    scales: Any
    noise: Any
    noise_strength: Any
    bias: Any
    styles: Any
    rgb_weight: Any
    rgb_styles: Any


class _Site(NamedTuple):
    """A pass without its tensors, which autograd keeps."""

    act: Activation
    out: Output | None
    rgb_gain: float

    def arguments(self, t: _Inputs) -> tuple[Tensor, Activation, Output | None, ToRgb | None]:
        act = self.act._replace(scales=t.scales, noise=t.noise, noise_strength=t.noise_strength, bias=t.bias)
        rgb = None if t.rgb_weight is None else ToRgb(t.rgb_weight, t.rgb_styles, self.rgb_gain)
        return t.x, act, self.out and self.out._replace(styles=t.styles), rgb

    def launch(self, *inputs: Any) -> Results:
        return styled_act.launch(*self.arguments(_Inputs(*inputs)))

    def composed(self, *inputs: Any) -> Results:
        return styled_act.composed(*self.arguments(_Inputs(*inputs)))


def _gradient(site: _Site, saved: Any, wanted: Sequence[Any], gradients: Tensors) -> Tensors:
    t, wants, (dy, d_image) = _Inputs(*saved), _Inputs(*wanted), gradients
    x, act, out, rgb = site.arguments(t)
    dy = None if dy is None or out is None else aligned(dy, out.layout)
    rgb, d_image = (None, None) if d_image is None else (rgb, aligned(d_image))
    batch, channels, height, width = styled_act.result_shape(x, act)
    slices = -(-max(tensor.shape[1] for tensor in (x, t.scales, t.styles) if tensor is not None) // _SLICE)
    parts = max(min(_WARPS * _native.processors(x) // (batch * slices), height * width // _LEAST_PIXELS), 1)
    floats = functools.partial(x.new_empty, dtype=torch.float32)
    dx, shares = torch.empty_like(x), floats((batch, parts, 4 if rgb is None else 4 + MAX_PLANES, slices * _SLICE))
    d_noise = floats((batch, slices, height, width)) if wants.noise else None
    forward = styled_act.fields(x, act, out, rgb, dy, d_image)
    _native.launch("styled_act_backward", x, dx, shares, d_noise, parts, slices, *forward)
    if not any(wants[1:]):
        return (dx, *[None] * (len(wants) - 1))
    sums = shares.sum(1)
    planes = None if rgb is None else sums[:, 4 : 4 + len(rgb.weight), :channels] * rgb.gain
    return (
        dx if wants.x else None,
        sums[:, 0, : t.scales.shape[1]] if wants.scales else None,
        None if d_noise is None else d_noise.sum_to_size(t.noise.shape),
        sums[:, 3].sum() if wants.noise_strength else None,
        sums[:, 2, :channels].sum(0) if wants.bias else None,
        sums[:, 1, : t.styles.shape[1]] if wants.styles else None,
        (planes * t.rgb_styles[:, None]).sum(0) if wants.rgb_weight and planes is not None else None,
        (planes * t.rgb_weight).sum(1) if wants.rgb_styles and planes is not None else None,
    )


def evaluate(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None = None) -> Results:
    """As `styled_act.evaluate`."""
    operands = (x, *act, *(out or ()), *(rgb or ()))
    bare = rgb and ToRgb(rgb.weight, rgb.styles, rgb.gain)
    is_recorded = act.blur is None and needs_gradient(operands)
    if not (is_recorded and reaches_kernel(operands) and styled_act.fits(x, act, out, bare)):
        return styled_act.evaluate(x, act, out, rgb)
    emptied = act._replace(scales=None, noise=None, noise_strength=None, bias=None)
    site = _Site(emptied, out and out._replace(styles=None), 1.0 if rgb is None else rgb.gain)
    inputs = (x, act.scales, act.noise, act.noise_strength, act.bias, out and out.styles, *(rgb or (None, None))[:2])
    y, image = with_kernels(site.launch, functools.partial(_gradient, site), site.composed, *inputs)
    if rgb is not None and image is not None:  # The clamp's gradient needs the image from before the skip is added.
        image = bias_act(image, rgb.bias, clamp=rgb.clamp)
        image = image if rgb.skip is None else image + rgb.skip
    return y, image
