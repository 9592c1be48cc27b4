"""y = clip(gain * f(x + b), -clamp, clamp)."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import bare_apply, is_dynamo_tracing
from fusedops.ops import dispatch, replay
from fusedops.ops.activations import ACTIVATIONS, BY_NUMBER
from fusedops.ops.arguments import ArgumentError, as_bias, as_clamp, check_input, is_parameter, sum_channels, widen
from fusedops.ops.dispatch import Results

LINEAR, RELU, LRELU, SWISH = (ACTIVATIONS[name].number for name in ("linear", "relu", "lrelu", "swish"))


class Formula(NamedTuple):
    """BiasActFormula of csrc/bias_act/bias_act.h, which explains the fields."""

    activation: int
    order: int
    ref_is_output: bool
    ref_scale: float
    alpha: float
    gain: float
    clamp: float
    keep_nan: bool


def _along(b: Tensor, dim: int, like: Tensor) -> Tensor:
    shape = [1] * like.dim()
    shape[dim] = b.numel()
    return b.to(like.dtype).reshape(shape)


def reference(x: Tensor, b: Tensor | None, dim: int, formula: Formula) -> Tensor:
    """The function itself, computed in x's dtype."""
    t = x if b is None else x + _along(b, dim, x)
    y = BY_NUMBER[formula.activation].function(t, formula.alpha) * formula.gain
    if formula.clamp >= 0:
        # Unlike torch.clamp, this passes no gradient at exactly the limit. The kernel sees only y, and cannot either.
        y = torch.where(y.abs() >= formula.clamp, y.detach().clamp(-formula.clamp, formula.clamp), y)
    if not formula.keep_nan and (formula.clamp >= 0 or formula.activation == RELU):
        y = y.masked_fill(y.isnan(), 0.0 if formula.activation == RELU else -formula.clamp)
    return y


def derivative_reference(
    x: Tensor, ref: Tensor | None, dy: Tensor | None, b: Tensor | None, dim: int, formula: Formula
) -> Tensor:
    """What the kernel computes for orders 1 and 2."""
    activation = BY_NUMBER[formula.activation]
    result = widen(x)
    ref = torch.zeros_like(result) if ref is None else widen(ref)
    bias = 0 if b is None else _along(b, dim, result)
    if formula.ref_is_output:
        result, y = result + bias, ref
        t = v = ref * formula.ref_scale
    else:
        t = ref + bias
        v = activation.function(t, formula.alpha)
        y = v * formula.gain
    derivative = activation.first if formula.order == 1 else activation.second
    result = result * formula.gain * (0 if derivative is None else derivative(t, v, formula.alpha))
    if dy is not None:
        result = result * dy
    if formula.clamp >= 0:
        result = result.masked_fill(~(y.abs() < formula.clamp), 0)
    return result.to(x.dtype)


def _laid_out_as(y: Tensor, strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    if tensor.stride() == strides or all(n == 1 or a == b for n, a, b in zip(y.shape, strides, tensor.stride())):
        return tensor
    return torch.empty_like(y).copy_(tensor)


def _allocate(
    x: Tensor,
    ref: Tensor | None,
    dy: Tensor | None,
    b: Tensor | None,
    dim: int,
    sums: torch.dtype | None,
    formula: Formula,
) -> Results:
    # empty_like keeps a dense layout and tidies any other; whatever disagrees with it is copied.
    return torch.empty_like(x if ref is None else ref), None if sums is None else x.new_empty(x.shape[dim], dtype=sums)


def _launch(
    x: Tensor,
    ref: Tensor | None,
    dy: Tensor | None,
    b: Tensor | None,
    dim: int,
    sums_dtype: torch.dtype | None,
    formula: Formula,
) -> Results:
    y, sums = _allocate(x, ref, dy, b, dim, sums_dtype, formula)
    count = y.numel()
    if count == 0:
        return y, None if sums is None else sums.zero_()
    strides = y.stride()
    per_channel = b if sums is None else sums
    channels = 1 if per_channel is None else per_channel.numel()
    shape = (_native.DTYPES[x.dtype], count, channels, count if channels == 1 else strides[dim])
    workspace = None if sums is None else replay.workspace(x, _native.query("bias_act_workspace_bytes", *shape))
    _native.launch(
        "bias_act",
        x,
        y,
        _laid_out_as(y, strides, x),
        None if ref is None else _laid_out_as(y, strides, ref),
        None if dy is None else _laid_out_as(y, strides, dy),
        None if b is None else b.contiguous(),
        b is not None and b.dtype is torch.float32,
        sums,
        sums is not None and sums.dtype is torch.float32,
        workspace,
        *shape,
        *formula,
        _native.processors(x),
    )
    return y, sums


def _fits(x: Tensor, ref: Tensor | None, dy: Tensor | None, b: Tensor | None, dim: int, sums: Any, _: Formula) -> bool:
    alike = all(t is None or (t.shape, t.dtype) == (x.shape, x.dtype) for t in (ref, dy))
    return alike and sums in (None, x.dtype, torch.float32) and (b is None or is_parameter(b, x, x.shape[dim]))


def _twin(
    x: Tensor,
    ref: Tensor | None,
    dy: Tensor | None,
    b: Tensor | None,
    dim: int,
    sums: torch.dtype | None,
    formula: Formula,
) -> Results:
    y = derivative_reference(x, ref, dy, b, dim, formula) if formula.order else _widened(x, b, dim, formula)
    return y, None if sums is None else sum_channels(y, dim, sums)


def _widened(x: Tensor, b: Tensor | None, dim: int, formula: Formula) -> Tensor:
    return reference(widen(x), b, dim, formula).to(x.dtype)


def _is_identity(formula: Formula) -> bool:
    return formula.activation == LINEAR and formula.gain == 1 and formula.clamp < 0


def _rounded(value: float, dtype: torch.dtype) -> float:
    """As the kernel stores it: through float32, to nearest, ties to even. A tensor would be traced."""
    try:
        (bits,) = struct.unpack("I", struct.pack("=f", value))
        if dtype is torch.bfloat16:
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        (value,) = struct.unpack("f", struct.pack("I", bits))
        return float(struct.unpack("e", struct.pack("e", value))[0]) if dtype is torch.float16 else value
    except OverflowError:
        return math.inf


@functools.lru_cache(maxsize=256)
def _derivative_formula(formula: Formula, order: int, dtype: torch.dtype) -> Formula:
    # A clipped output holds the clamp as rounded to its dtype, which may be below the clamp itself.
    exact = not formula.ref_is_output or formula.clamp <= 0 or dtype is torch.float64
    return formula._replace(order=order, clamp=formula.clamp if exact else _rounded(formula.clamp, dtype))


class _Site(NamedTuple):
    """What the derivatives need to know of a forward call, besides its tensors."""

    formula: Formula
    dim: int
    sums_dtype: torch.dtype | None  # None if the bias needs no gradient


def _derivative(order: int, x: Tensor, ref: Tensor | None, dy: Tensor | None, b: Tensor | None, site: _Site) -> Results:
    return evaluate(x, ref, dy, b, site.dim, site.sums_dtype, _derivative_formula(site.formula, order, x.dtype))


class _BiasAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, b: Tensor | None, dim: int, formula: Formula) -> Tensor:
        y = evaluate(x, None, None, b, dim, None, formula)[0]
        ctx.call = (formula, dim, b.dtype if b is not None and b.requires_grad else None)
        if not formula.ref_is_output:
            ctx.save_for_backward(x, b)
        elif formula.activation == LINEAR and formula.clamp < 0:
            ctx.save_for_backward(None, None)  # Models go on to modify this output in place.
        else:
            ctx.save_for_backward(y, None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        site = _Site(*ctx.call)
        ref, b = ctx.saved_tensors
        if _is_identity(site.formula):
            dx, db = dy, None if site.sums_dtype is None else sum_channels(dy, site.dim, site.sums_dtype)
        elif torch.is_grad_enabled():
            dx, db = _Gradient.apply(dy, ref, b, site)
        else:
            dx, db = _derivative(1, dy, ref, None, b, site)
        return dx, None if site.sums_dtype is None else db, None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, ref: Tensor | None, b: Tensor | None, site: _Site) -> tuple[Tensor, Tensor]:
        ctx.site = site
        ctx.curved = BY_NUMBER[site.formula.activation].second is not None
        ctx.save_for_backward(dy if ctx.curved else None, ref, b)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.dtype = dy.shape, dy.dtype
        dx, db = _derivative(1, dy, ref, None, b, site)
        return dx, dx.new_empty(0) if db is None else db  # Old torch cannot return None from here.

    @staticmethod
    def backward(ctx: Any, ddx: Tensor | None, ddb: Tensor | None) -> tuple[Tensor | None, ...]:
        dy, ref, b = ctx.saved_tensors
        site: _Site = ctx.site._replace(sums_dtype=b.dtype if b is not None and b.requires_grad else None)
        if ddb is not None:  # db is a sum of dx, so its gradient reaches every element of dx.
            ddx = ddb.new_zeros(ctx.shape, dtype=ctx.dtype) if ddx is None else ddx
            ddx = ddx + _along(ddb, site.dim, ddx)
        if ddx is None:
            return None, None, None, None
        d_dy = d_x = d_b = None
        if ctx.needs_input_grad[0]:
            d_dy, _ = _Gradient.apply(ddx, ref, b, site._replace(sums_dtype=None))
        if ctx.curved and torch.is_grad_enabled():  # A third derivative may follow, and autograd can find it.
            d_x = derivative_reference(ddx, ref, dy, b, site.dim, site.formula._replace(order=2))
            d_b = None if site.sums_dtype is None else sum_channels(d_x, site.dim, site.sums_dtype)
        elif ctx.curved:
            d_x, d_b = _derivative(2, ddx, ref, dy, b, site)
        return d_dy, d_x, d_b, None


def _prepare(x: Tensor, b: Tensor | None, dim: int, formula: Formula) -> tuple[Tensor, Tensor | None, int, Formula]:
    check_input(x)
    return (x, None, 0, formula) if b is None else (x, as_bias(b, x, dim), dim, formula)


def plugin_masks_gradient(clamp: float | None, dtype: torch.dtype) -> bool:
    """NVIDIA's kernel finds the clipped values by comparing its stored output with the clamp. If `dtype` rounds the
    clamp down it finds none, and the gradient passes."""
    return clamp is None or _rounded(clamp, dtype) >= _rounded(clamp, torch.float32)


_OP = dispatch.Op(
    "bias_act",
    Formula,
    # The kernel computes any order, on tensors of one shape and dtype. Given `sums`, it also sums the result for each
    # channel, in that dtype.
    operands="Tensor x, Tensor? ref, Tensor? dy, Tensor? b, int dim, ScalarType? sums",
    results=2,
    launch=_launch,
    reference=_twin,
    allocate=_allocate,
    fits=_fits,
    public_operands="Tensor x, Tensor? b, int dim",
    prepare=_prepare,
    for_kernel=lambda x, b, dim, formula: (x, None, None, b, dim, None, formula),
    with_autograd=bare_apply(_BiasAct),
)
evaluate: Callable[..., Results] = dispatch.kernel_entry(_OP)
apply_formula = dispatch.public_entry(_OP)


def make_formula(act: str, alpha: float | None, gain: float | None, clamp: float | None) -> Formula:
    """Check the scalar arguments of `bias_act` and fill in their defaults."""
    if act not in ACTIVATIONS:
        raise ArgumentError(f"act must be one of {', '.join(ACTIVATIONS)}, got {act!r}.")
    activation = ACTIVATIONS[act]
    alpha = activation.alpha if alpha is None else float(alpha)
    gain = activation.gain if gain is None else float(gain)
    # Keeping the output instead of the input saves memory, since the next layer keeps it too. It is exact only where
    # the slope is constant on each side of zero and the output's sign tells the side.
    from_output = activation.second is None and (activation.number != LRELU or alpha >= 0)
    return Formula(activation.number, 0, from_output, -1.0 if gain < 0 else 1.0, alpha, gain, as_clamp(clamp), True)


_formulas: dict[tuple[object, ...], Formula] = {}


def _new_formula(*options: Any) -> Formula:
    formula = make_formula(*options)
    if len(_formulas) < 256 and not any(isinstance(option, Tensor) for option in options):  # A tensor can change.
        _formulas[options] = formula
    return formula


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """Add the bias `b` along axis `dim`, apply `act`, multiply by `gain` and clip to plus or minus `clamp`.

    `act` is linear, relu, lrelu, tanh, sigmoid, elu, selu, softplus or swish. `alpha` is lrelu's slope (default 0.2).
    `gain` defaults to sqrt(2) for relu, lrelu and swish, and to 1 otherwise. `impl="ref"` forces plain PyTorch.
    The result has the dtype of x.
    """
    options = (act, alpha, gain, clamp)
    formula = make_formula(*options) if is_dynamo_tracing() else _formulas.get(options) or _new_formula(*options)
    if b is None and _is_identity(formula) and impl in ("cuda", "ref"):
        check_input(x)
        return x
    return apply_formula(impl, x, b, dim, formula)


def fused_leaky_relu(
    input: Tensor, bias: Tensor | None = None, negative_slope: float = 0.2, scale: float = math.sqrt(2)
) -> Tensor:
    """Return scale * leaky_relu(input + bias), with the bias along axis 1."""
    return bias_act(input, bias, 1, "lrelu", negative_slope, scale)
