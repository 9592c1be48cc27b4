"""GroupNorm and an activation, in either memory layout. csrc/group_norm/group_norm.h has the formulas."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple, Sequence, cast

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import bare_apply, without_autocast
from fusedops.ops import dispatch, replay
from fusedops.ops.activations import ACTIVATIONS, BY_NUMBER
from fusedops.ops.arguments import ArgumentError, ArgumentTypeError, aligned, check_input
from fusedops.ops.layer_norm import statistics_dtype
from fusedops.ops.training.gradients import by_autograd

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Settings(NamedTuple):
    groups: int
    eps: float
    activation: int  # Its number.
    alpha: float


class Input(NamedTuple):
    """Normalization of csrc/group_norm/group_norm.h. Each table is [C] or [N, C]."""

    x: Tensor  # Dense and aligned, in the layout that `layout_of` gives.
    weight: Tensor | None
    bias: Tensor | None
    settings: Settings
    scale: Tensor | None = None
    offset: Tensor | None = None
    mask: Tensor | None = None
    keep: float = 1

    def fields(self) -> tuple[object, ...]:
        s, tables = self.settings, table_fields(self.scale, self.offset, self.weight, self.bias)
        return (self.x, *shape_fields(self.x, s.groups), *tables, self.mask, s.activation, s.alpha, s.eps, self.keep)


def layout_of(x: Tensor) -> torch.memory_format:
    is_last = x.dim() in _CHANNELS_LAST and x.stride(1) == 1 and not x.is_contiguous()
    return _CHANNELS_LAST[x.dim()] if is_last else torch.contiguous_format


def shape_fields(x: Tensor, groups: int) -> tuple[object, ...]:
    """GroupShape, for a dense tensor."""
    batch, channels = x.shape[:2]
    pixels = x.numel() // (batch * channels)
    is_last = pixels == 1 or not x.is_contiguous()
    return _native.DTYPES[x.dtype], batch, channels, pixels, groups, is_last, _native.processors(x)


def table_fields(*tables: Tensor | None) -> list[object]:
    """Table, for each."""
    fields: list[object] = []
    for table in tables:
        fields += (None, 0, 0, 0) if table is None else (table, _native.DTYPES[table.dtype], *(0, *table.stride())[-2:])
    return fields


def workspace_for(x: Tensor, groups: int) -> Tensor | None:
    size = _native.query("group_norm_workspace_bytes", *shape_fields(x, groups))
    return replay.workspace(x, size) if size else None


def normalize_into(y: Tensor, statistics: Tensor, given: Input, gain: Tensor | None = None) -> None:
    outputs = (y, _native.DTYPES[y.dtype], statistics, workspace_for(given.x, given.settings.groups))
    _native.launch("group_norm", y, *outputs, *table_fields(gain), *given.fields())


def differentiate_into(
    dx: Tensor,
    sums: Tensor,
    dy: Tensor,
    statistics: Tensor,
    given: Input,
    scales: Sequence[Tensor | None] = (None, None),
) -> None:
    tensors = (dx, sums, workspace_for(given.x, given.settings.groups), statistics, dy)
    dtypes = (_native.DTYPES[dx.dtype], _native.DTYPES[dy.dtype])
    _native.launch("group_norm_backward", dx, *tensors, *dtypes, *table_fields(*scales), *given.fields())


def _grouped(x: Tensor, s: Settings) -> Tensor:
    """[N, groups, channels of a group, pixels], in the dtype of the arithmetic."""
    pixels = functools.reduce(operator.mul, x.shape[2:], 1)  # Batched gradients have no rule for `flatten`.
    return x.to(statistics_dtype(x)).reshape(x.shape[0], s.groups, x.shape[1] // s.groups, pixels)


def _affine(h: Tensor, w: Tensor | None, b: Tensor | None) -> Tensor:
    h = h if w is None else h * w.to(h.dtype).reshape(*h.shape[1:3], 1)
    return h if b is None else h + b.to(h.dtype).reshape(*h.shape[1:3], 1)


def _like(values: Tensor, x: Tensor) -> Tensor:
    """torch.vmap refuses a memory format."""
    values = values.reshape(x.shape).to(x.dtype)
    if layout_of(x) is torch.contiguous_format:
        return values.contiguous()
    return values.movedim(1, -1).contiguous().movedim(-1, 1)


def reference(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> tuple[Tensor, Tensor]:
    """y, and each group's mean and invstd."""
    u = _grouped(x, s)
    mean = u.mean((2, 3), keepdim=True)
    invstd = ((u - mean).square().mean((2, 3), keepdim=True) + s.eps).rsqrt()
    y = BY_NUMBER[s.activation].function(_affine((u - mean) * invstd, w, b), s.alpha)
    return _like(y, x), torch.cat([mean, invstd], 2)[..., 0]


def backward_reference(
    dy: Tensor, x: Tensor, statistics: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> tuple[Tensor, Tensor]:
    """dx, and each image's share of the gradients of the bias and the weight."""
    mean, invstd, activation = statistics[..., :1, None], statistics[..., 1:, None], BY_NUMBER[s.activation]
    h = (_grouped(x, s) - mean) * invstd
    t = _affine(h, w, b)
    d = _grouped(dy, s) * activation.first(t, activation.function(t, s.alpha), s.alpha)
    a = _affine(d, w, None)
    dx = invstd * (a - a.mean((2, 3), keepdim=True) - h * (a * h).mean((2, 3), keepdim=True))
    return _like(dx, x), torch.stack([d.sum(3), (d * h).sum(3)]).reshape(2, *x.shape[:2])


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=layout_of(x))


def _allocate(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> tuple[Tensor, Tensor]:
    return _empty_like(x), x.new_empty((x.shape[0], s.groups, 2), dtype=statistics_dtype(x))


def _launch(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> tuple[Tensor, Tensor]:
    y, statistics = _allocate(x, w, b, s)
    if x.numel():
        normalize_into(y, replay.as_workspace(statistics), Input(aligned(x, layout_of(x)), w, b, s))
    return y, statistics


def _allocate_gradients(
    dy: Tensor, x: Tensor, statistics: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> tuple[Tensor, Tensor]:
    return _empty_like(x), statistics.new_empty((2, *x.shape[:2]))


def _launch_backward(
    dy: Tensor, x: Tensor, statistics: Tensor, w: Tensor | None, b: Tensor | None, s: Settings
) -> tuple[Tensor, Tensor]:
    dx, sums = _allocate_gradients(dy, x, statistics, w, b, s)
    if not x.numel():
        return dx, sums.zero_()
    layout = layout_of(x)
    differentiate_into(dx, sums, aligned(dy, layout), statistics.contiguous(), Input(aligned(x, layout), w, b, s))
    return dx, sums


def _fits(x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> bool:
    has_groups = x.dim() >= 2 and s.groups > 0 and x.shape[1] % s.groups == 0
    return has_groups and all(t is None or (t.shape == x.shape[1:2] and t.dtype in _native.DTYPES) for t in (w, b))


def _fits_backward(dy: Tensor, x: Tensor, statistics: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> bool:
    if not (_fits(x, w, b, s) and (dy.shape, dy.dtype) == (x.shape, x.dtype)):
        return False
    return (statistics.shape, statistics.dtype) == ((x.shape[0], s.groups, 2), statistics_dtype(x))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor | None, b: Tensor | None, s: Settings) -> Tensor:
        y, statistics = _forward(x, w, b, s)
        ctx.save_for_backward(x, statistics, w, b)
        ctx.settings = s
        return cast(Tensor, y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, statistics, w, b), s, wanted = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return (*by_autograd(lambda x, w, b: reference(x, w, b, s)[:1], (x, w, b), wanted, (dy,)), None)
        dx, sums = _backward(dy, x, statistics, w, b, s)
        if not any(wanted[1:]):
            return dx, None, None, None
        with without_autocast(x):
            db, dw = sums.sum(1)
        return dx, dw.to(w.dtype) if wanted[1] else None, db.to(b.dtype) if wanted[2] else None, None


def _prepare(x: Tensor, w: Tensor | None, b: Tensor | None, groups: Any, eps: float, act: int) -> tuple[Any, ...]:
    check_input(x)
    if x.dim() < 2:
        raise ArgumentError(f"x must be [N, C, ...], got {list(x.shape)}. Add the batch's axis, as with x[None].")
    if not hasattr(groups, "__index__"):
        raise ArgumentTypeError(f"num_groups must be an integer, got {groups!r}.")
    groups, channels = operator.index(groups), x.shape[1]
    if groups < 1 or channels % groups:
        raise ArgumentError(f"num_groups must be a positive divisor of x's {channels} channels, got {groups}.")
    for name, parameter in (("weight", w), ("bias", b)):
        if parameter is not None:
            check_input(parameter, name)
            if parameter.shape != (channels,) or parameter.device != x.device:
                raise ArgumentError(
                    f"{name} must be [{channels}] on {x.device}, got {list(parameter.shape)} on {parameter.device}."
                )
    return x, w, b, Settings(groups, float(eps), act, BY_NUMBER[act].alpha)


_OP = dispatch.Op(
    "group_norm",
    Settings,
    operands="Tensor x, Tensor? w, Tensor? b",
    results=2,
    launch=_launch,
    reference=reference,
    allocate=_allocate,
    fits=_fits,
    public_operands="Tensor x, Tensor? w, Tensor? b",
    prepare=_prepare,
    for_kernel=lambda *prepared: prepared,
    with_autograd=bare_apply(_Normalize),
)
_BACKWARD_OP = dispatch.Op(
    "group_norm_backward",
    Settings,
    operands="Tensor dy, Tensor x, Tensor statistics, Tensor? w, Tensor? b",
    results=2,
    launch=_launch_backward,
    reference=backward_reference,
    allocate=_allocate_gradients,
    fits=_fits_backward,
)
_forward, _backward = dispatch.kernel_entry(_OP), dispatch.kernel_entry(_BACKWARD_OP)
_dispatch = dispatch.public_entry(_OP)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    act: str = "linear",
) -> Tensor:
    """torch's group_norm and then one of `bias_act`'s activations, with a gain of 1.

    The result has the dtype of x, whatever the parameters' are, and is channels-last if x is.
    """
    if not (isinstance(act, str) and act in ACTIVATIONS):
        raise ArgumentError(f"act must be one of {', '.join(ACTIVATIONS)}, got {act!r}. SiLU is 'swish'.")
    return _dispatch("cuda", x, weight, bias, num_groups, eps, ACTIVATIONS[act].number)
