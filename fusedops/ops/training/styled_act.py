"""The pass between two convolutions, with one launch for each of its first two derivatives."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops import _native
from fusedops.ops import bias_act, styled_act
from fusedops.ops.arguments import aligned, sum_channels
from fusedops.ops.routes import needs_gradient, reaches_kernel
from fusedops.ops.styled_act import MAX_PLANES, Activation, Output, Results, ToRgb
from fusedops.ops.training.gradients import Differentiable, Tensors

_SLICE = 32  # The channels of a warp.
_TABLE_COLUMNS = 16  # kTableColumns of csrc/styled_act/styled_act.h, which also gives their order.
_LEAST_PIXELS = 256  # Of a warp. With fewer, its sums would be over an eighth of what it writes.
_WARPS = 48  # For each multiprocessor: four times as many as run at once, so that the last round wastes little.


class _Inputs(NamedTuple):
    x: Any = None
    scales: Any = None
    noise: Any = None
    noise_strength: Any = None
    bias: Any = None
    styles: Any = None
    rgb_weight: Any = None
    rgb_styles: Any = None


class _Site(NamedTuple):
    """A pass without its tensors, which autograd keeps."""

    act: Activation
    out: Output | None
    rgb_gain: float

    def arguments(self, t: _Inputs) -> tuple[Tensor, Activation, Output | None, ToRgb | None]:
        act = self.act._replace(scales=t.scales, noise=t.noise, noise_strength=t.noise_strength, bias=t.bias)
        rgb = None if t.rgb_weight is None else ToRgb(t.rgb_weight, t.rgb_styles, self.rgb_gain)
        return t.x, act, self.out and self.out._replace(styles=t.styles), rgb

    def for_derivative(
        self, t: _Inputs, dy: Tensor | None, d_image: Tensor | None
    ) -> tuple[Tensor, Activation, Output | None, ToRgb | None, Tensor | None, Tensor | None]:
        """The arguments, and the results' gradients as the kernels read them. toRGB counts only if it has one."""
        x, act, out, rgb = self.arguments(t)
        dy = None if dy is None or out is None else aligned(dy, out.layout)
        rgb, d_image = (None, None) if d_image is None else (rgb, aligned(d_image))
        return x, act, out, rgb, dy, d_image

    def launch(self, *inputs: Any) -> Results:
        return styled_act.launch(*self.arguments(_Inputs(*inputs)))

    def composed(self, *inputs: Any) -> Results:
        return styled_act.composed(*self.arguments(_Inputs(*inputs)))


def _division(t: _Inputs) -> tuple[int, int]:
    """The parts and the slices of an image."""
    batch, _, height, width = t.x.shape
    slices = -(-max(tensor.shape[1] for tensor in (t.x, t.scales, t.styles) if tensor is not None) // _SLICE)
    return max(min(_WARPS * _native.processors(t.x) // (batch * slices), height * width // _LEAST_PIXELS), 1), slices


def _from_sums(t: _Inputs, wants: _Inputs, sums: Tensor, channels: int) -> _Inputs:
    """The gradients that the first four rows give."""
    return _Inputs(
        scales=sums[:, 0, : t.scales.shape[1]] if wants.scales else None,
        styles=sums[:, 1, : t.styles.shape[1]] if wants.styles else None,
        bias=sums[:, 2, :channels].sum(0) if wants.bias else None,
        noise_strength=sums[:, 3].sum() if wants.noise_strength else None,
    )


def _gradient(site: _Site, saved: Any, wanted: Sequence[Any], gradients: Tensors) -> Tensors:
    t, wants, (dy, d_image) = _Inputs(*saved), _Inputs(*wanted), gradients
    x, act, out, rgb, dy, d_image = site.for_derivative(t, dy, d_image)
    batch, channels, height, width = styled_act.result_shape(x, act)
    parts, slices = _division(t)
    floats = functools.partial(x.new_empty, dtype=torch.float32)
    dx, shares = torch.empty_like(x), floats((batch, parts, 4 if rgb is None else 4 + MAX_PLANES, slices * _SLICE))
    d_noise = floats((batch, slices, height, width)) if wants.noise else None
    forward = styled_act.fields(x, act, out, rgb, dy, d_image)
    _native.launch("styled_act_backward", x, dx, shares, d_noise, parts, slices, *forward)
    if not any(wants[1:]):
        return (dx, *[None] * (len(wants) - 1))
    sums = shares.sum(1)
    planes = None if rgb is None else sums[:, 4 : 4 + len(rgb.weight), :channels] * rgb.gain
    return _from_sums(t, wants, sums, channels)._replace(
        x=dx if wants.x else None,
        noise=None if d_noise is None else d_noise.sum_to_size(t.noise.shape),
        rgb_weight=(planes * t.rgb_styles[:, None]).sum(0) if wants.rgb_weight and planes is not None else None,
        rgb_styles=(planes * t.rgb_weight).sum(1) if wants.rgb_styles and planes is not None else None,
    )


def _table(site: _Site, t: _Inputs, grad_of_grads: _Inputs, width: int) -> Tensor:
    channels = site.act.channels
    table: Tensor = t.x.new_zeros((len(t.x), width, _TABLE_COLUMNS), dtype=torch.float32)
    rows = table[:, :channels].transpose(1, 2)
    rows[:, :2] = 1
    factors = (
        t.scales,
        t.styles,
        t.bias,
        grad_of_grads.scales,
        grad_of_grads.styles,
        grad_of_grads.bias,
        grad_of_grads.noise_strength,
    )
    for row, values in zip((0, 1, 2, 6, 7, 8, 9), factors):
        if values is not None:
            rows[:, row] = values[..., :channels] if values.dim() else values
    pairs = (
        (t.rgb_weight, t.rgb_styles),
        (grad_of_grads.rgb_weight, t.rgb_styles),
        (t.rgb_weight, grad_of_grads.rgb_styles),
    )
    for row, (weight, styles) in zip((3, 10, 10), pairs):
        if weight is not None and styles is not None:
            rows[:, row : row + len(weight)].addcmul_(weight, styles[:, None], value=site.rgb_gain)
    return table


def _second(site: _Site, both: Any, wanted: Sequence[Any], given: Any) -> Tensors:
    """For the inputs, and then for the gradients of the output and of the image."""
    t, wants, grad_of_grads, (dy, d_image) = _Inputs(*both[:-2]), _Inputs(*wanted[:-2]), _Inputs(*given), both[-2:]
    if wants.noise or grad_of_grads.noise is not None:
        return ()
    x, act, out, rgb, dy, d_image = site.for_derivative(t, dy, d_image)
    if act.slope == 1 and t.styles is None and rgb is None:  # No first derivative then depends on the bias.
        wants = wants._replace(bias=False)
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    ddx = None if grad_of_grads.x is None else aligned(grad_of_grads.x, layout)
    (parts, slices), floats = _division(t), functools.partial(x.new_empty, dtype=torch.float32)
    for_x, for_dy = torch.empty_like(x), None if dy is None else torch.empty_like(dy)
    shares = floats((len(x), parts, 4 + 2 * MAX_PLANES, slices * _SLICE))
    for_image = None if d_image is None else floats((len(x), slices, *d_image.shape[1:]))
    own = for_x, for_dy, shares, for_image, ddx, _table(site, t, grad_of_grads, slices * _SLICE), parts, slices
    _native.launch("styled_act_second", x, *own, *styled_act.fields(x, act, out, rgb, dy, d_image))
    sums = shares.sum(1)
    found = _from_sums(t, wants, sums, act.channels)._replace(x=for_x)
    if rgb is not None:
        direct, planes = (sums[:, row : row + len(rgb.weight), : act.channels] * rgb.gain for row in (4, 7))
        for_weight, for_styles = direct * t.rgb_styles[:, None], direct * t.rgb_weight
        if grad_of_grads.rgb_styles is not None:
            for_weight.addcmul_(planes, grad_of_grads.rgb_styles[:, None])
        if grad_of_grads.rgb_weight is not None:
            for_styles.addcmul_(planes, grad_of_grads.rgb_weight)
        found = found._replace(rgb_weight=for_weight.sum(0), rgb_styles=for_styles.sum(1))
    results = (*found, for_dy, None if for_image is None else for_image.sum(1))
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))


def _recorded(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None) -> Tensors:
    emptied = act._replace(scales=None, noise=None, noise_strength=None, bias=None)
    site = _Site(emptied, out and out._replace(styles=None), 1.0 if rgb is None else rgb.gain)
    inputs = (x, act.scales, act.noise, act.noise_strength, act.bias, out and out.styles, *(rgb or (None, None))[:2])
    first, second = functools.partial(_gradient, site), functools.partial(_second, site)
    return Differentiable(site.launch, site.composed, first, second)(*inputs)


class _AddAndClamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, bias: Tensor | None, clamp: float | None) -> Tensor:
        ctx.set_materialize_grads(False)  # Path length brings no gradient, and an optimizer takes zeros for a step.
        formula = bias_act.make_formula("linear", None, None, clamp)._replace(keep_nan=False)
        return bias_act.evaluate(image, None, None, bias, 1, None, formula)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Tensors:
        if dy is None or not ctx.needs_input_grad[1]:
            return dy, None, None
        return dy, sum_channels(dy, 1, dy.dtype), None


def add_and_clamp(image: Tensor, bias: Tensor | None, clamp: float | None) -> Tensor:
    """A linear `bias_act` as NVIDIA's plugin has it: the gradient passes the clamp."""
    y: Tensor = _AddAndClamp.apply(image, bias, clamp)
    return y


def evaluate(x: Tensor, act: Activation, out: Output | None, rgb: ToRgb | None = None) -> Results:
    """As `styled_act.evaluate`, except that toRGB's clamp does not mask the gradient."""
    operands = (x, *act, *(out or ()), *(rgb or ()))
    if not (needs_gradient(operands) and reaches_kernel(operands)):
        return styled_act.evaluate(x, act, out, rgb)
    bare = rgb and ToRgb(rgb.weight, rgb.styles, rgb.gain)
    is_fused = act.blur is None and styled_act.fits(x, act, out, bare)
    y, image = (_recorded if is_fused else styled_act.composed)(x, act, out, bare)
    if rgb is not None and image is not None:
        if rgb.bias is not None or rgb.clamp is not None:
            image = add_and_clamp(image, rgb.bias, rgb.clamp)
        image = image if rgb.skip is None else image + rgb.skip
    return y, image
