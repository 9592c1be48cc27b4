"""LayerNorm and RMSNorm over the trailing axes. csrc/layer_norm/layer_norm.h has the formulas."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import bare_apply
from fusedops.ops import dispatch, replay
from fusedops.ops.arguments import ArgumentError, check_input
from fusedops.ops.dispatch import Extent

Forward = Tuple[Tensor, Optional[Tensor], Tensor]  # y, and each row's mean (None for RMS) and invvar
Gradients = Tuple[Tensor, Optional[Tensor], Optional[Tensor]]  # dx, dw and db


class Settings(NamedTuple):
    width: Extent
    eps: float
    rms: bool
    from_output: bool = False  # The backward pass is given y instead of x.


def check(x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None) -> int:
    """Return the number of elements in a row."""
    check_input(x, "input")
    sizes = tuple(shape) if isinstance(shape, (list, tuple)) else (shape,)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise ArgumentError(f"normalized_shape {list(sizes)} must be the last axes of the input, got {list(x.shape)}.")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_input(parameter, name)
            if parameter.shape != sizes or parameter.device != x.device:
                raise ArgumentError(
                    f"{name} must be {list(sizes)} on {x.device}, got {list(parameter.shape)} on {parameter.device}."
                )
    width = 1
    for size in sizes:
        width *= size
    return width


def _rows(x: Tensor, s: Settings, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).reshape(-1 if s.width else 0, s.width)


def statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def reference(x: Tensor, w: Tensor | None, b: Tensor | None, dtype: torch.dtype, s: Settings) -> Forward:
    """`dtype` is that of y."""
    y = _rows(x, s, statistics_dtype(x))
    mean = None if s.rms else y.mean(1)
    y = y if mean is None else y - mean[:, None]
    invvar = ((y * y).mean(1) + s.eps).rsqrt()
    y = y * invvar[:, None]
    y = y if w is None else y * w.reshape(-1)
    y = y if b is None else y + b.reshape(-1)
    return y.reshape_as(x).to(dtype), mean, invvar


def _normalised(
    z: Tensor, mean: Tensor | None, invvar: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> Tensor:
    h = _rows(z, s, invvar.dtype)
    if not s.from_output:
        return (h if mean is None else h - mean[:, None]) * invvar[:, None]
    h = h if b is None else h - b.reshape(-1)
    if w is None:
        return h
    w = w.reshape(-1).to(h.dtype)
    return h / torch.where(w < 0, w.clamp(max=-s.eps), w.clamp(min=s.eps))


def backward_reference(
    dy: Tensor, z: Tensor, mean: Tensor | None, invvar: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> Gradients:
    g, h = _rows(dy, s, invvar.dtype), _normalised(z, mean, invvar, w, b, s)
    a = g if w is None else g * w.reshape(-1)
    dx = invvar[:, None] * (a - (0 if s.rms else a.mean(1, keepdim=True)) - h * (a * h).mean(1, keepdim=True))
    dw = None if w is None else (g * h).sum(0).reshape(w.shape).to(w.dtype)
    db = None if b is None else g.sum(0).reshape(b.shape).to(b.dtype)
    return dx.reshape(z.shape).to(z.dtype), dw, db


def _arrays(*tensors: Tensor | None) -> list[object]:
    """Array of csrc/layer_norm/layer_norm.h, for each."""
    return [field for t in tensors for field in ((None, 0) if t is None else (t.contiguous(), _native.DTYPES[t.dtype]))]


def _allocate(x: Tensor, w: Tensor | None, b: Tensor | None, dtype: torch.dtype, s: Settings) -> Forward:
    invvar = x.new_empty(x.numel() // s.width if s.width else 0, dtype=statistics_dtype(x))
    return x.new_empty(x.shape, dtype=dtype), None if s.rms else torch.empty_like(invvar), invvar


def _launch(x: Tensor, w: Tensor | None, b: Tensor | None, dtype: torch.dtype, s: Settings) -> Forward:
    y, mean, invvar = _allocate(x, w, b, dtype, s)
    if x.numel():
        shape = (len(invvar), s.width, x.dtype is torch.float64)
        _native.launch("layer_norm", x, *_arrays(y, x, w, b), mean, invvar, *shape, s.eps)
    return y, mean, invvar


def _allocate_gradients(
    dy: Tensor, z: Tensor, mean: Tensor | None, invvar: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> Gradients:
    return (
        z.new_empty(z.shape),
        None if w is None else w.new_empty(w.shape),
        None if b is None else b.new_empty(b.shape),
    )


def _launch_backward(
    dy: Tensor, z: Tensor, mean: Tensor | None, invvar: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> Gradients:
    dx, dw, db = _allocate_gradients(dy, z, mean, invvar, w, b, s)
    if not z.numel():
        return dx, None if dw is None else dw.zero_(), None if db is None else db.zero_()
    shape = (z.numel() // s.width, s.width, invvar.dtype is torch.float64)
    workspace = None
    if w is not None or b is not None:
        workspace = replay.workspace(z, _native.query("layer_norm_workspace_bytes", *shape))
    statistics = (None if s.from_output or mean is None else mean.contiguous(), invvar.contiguous())
    arrays = _arrays(dx, dw, db, dy, z, w, b)
    _native.launch("layer_norm_backward", z, *arrays, *statistics, workspace, *shape, s.eps, s.rms, s.from_output)
    return dx, dw, db


def _fits(x: Tensor, w: Tensor | None, b: Tensor | None, _: object, s: Settings) -> bool:
    whole_rows = s.width > 0 and x.numel() % s.width == 0
    return (whole_rows or not x.numel()) and all(t is None or t.numel() == s.width for t in (w, b))


def _fits_backward(
    dy: Tensor, z: Tensor, mean: Tensor | None, invvar: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> bool:
    per_row = all(
        t is None or (t.numel() * s.width, t.dtype) == (z.numel(), statistics_dtype(invvar)) for t in (mean, invvar)
    )
    return per_row and dy.shape == z.shape and _fits(z, w, b, None, s)


class _Normalise(torch.autograd.Function):
    """invvar is a second output. If x is not saved, second derivatives reach x through invvar."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> tuple[Tensor, Tensor]:
        y, mean, invvar = forward(x, w, b, x.dtype, s)
        ctx.save_for_backward(y if s.from_output else x, w, b, mean, invvar)
        ctx.settings = s
        ctx.set_materialize_grads(False)
        return y, invvar

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_invvar: Tensor | None) -> tuple[Tensor | None, ...]:
        (z, w, b, mean, invvar), s = ctx.saved_tensors, ctx.settings
        dy = torch.zeros_like(z) if dy is None else dy
        if d_invvar is None and not torch.is_grad_enabled():
            return (*backward(dy, z, mean, invvar, w, b, s), None)
        if not s.rms and not s.from_output:
            mean = _rows(z, s, invvar.dtype).mean(1)
        dx, dw, db = backward_reference(dy, z, mean, invvar, w, b, s)
        if d_invvar is not None:
            through = (d_invvar * invvar**2 / s.width)[:, None] * _normalised(z, mean, invvar, w, b, s)
            dx = dx - through.reshape(z.shape).to(dx.dtype)
        return dx, dw, db, None


_apply = bare_apply(_Normalise)


def _prepare(
    x: Tensor, w: Tensor | None, b: Tensor | None, shape: Any, eps: float, rms: bool, from_output: bool
) -> tuple[Any, ...]:
    return x, w, b, Settings(check(x, shape, w, b), float(eps), rms, bool(from_output))


_OP = dispatch.Op(
    "norm",
    Settings,
    operands="Tensor x, Tensor? w, Tensor? b, ScalarType dtype",
    results=3,
    launch=_launch,
    reference=reference,
    allocate=_allocate,
    fits=_fits,
    public_operands="Tensor x, Tensor? w, Tensor? b",
    prepare=_prepare,
    for_kernel=lambda x, w, b, s: (x, w, b, x.dtype, s),
    with_autograd=lambda *arguments: _apply(*arguments)[0],
)
_BACKWARD_OP = dispatch.Op(
    "norm_backward",
    Settings,
    operands="Tensor dy, Tensor z, Tensor? mean, Tensor invvar, Tensor? w, Tensor? b",
    results=3,
    launch=_launch_backward,
    reference=backward_reference,
    allocate=_allocate_gradients,
    fits=_fits_backward,
)
forward, backward, _dispatch = (
    dispatch.kernel_entry(_OP),
    dispatch.kernel_entry(_BACKWARD_OP),
    dispatch.public_entry(_OP),
)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    memory_efficient: bool = False,
) -> Tensor:
    """torch's layer_norm, with the result in the input's dtype whatever the parameters' are.

    `memory_efficient` keeps the output for the backward pass instead of the input. The weight's gradient is then
    inexact where the weight is near zero.
    """
    return _dispatch("cuda", input, weight, bias, normalized_shape, eps, False, memory_efficient)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float = 1e-5,
    memory_efficient: bool = False,
) -> Tensor:
    """As `layer_norm`, without subtracting the mean or adding a bias."""
    return _dispatch("cuda", input, weight, None, normalized_shape, eps, True, memory_efficient)
