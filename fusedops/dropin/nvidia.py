"""The plugins of NVIDIA's StyleGAN2-ADA and StyleGAN3. Their Python wrappers call these inside their own autograd."""

from __future__ import annotations

import warnings

from torch import Tensor

from fusedops.dropin.operands import companion
from fusedops.ops import bias_act as bias_act_op
from fusedops.ops import filtered_lrelu as filtered_lrelu_op
from fusedops.ops import signs
from fusedops.ops import upfirdn2d as upfirdn2d_op
from fusedops.ops.activations import BY_NUMBER
from fusedops.ops.arguments import ArgumentError, as_bias, as_filter, as_parameter, check_image, check_input
from fusedops.ops.replay import replayed

# The wrapper says this of NVIDIA's kernel, and ours is safe on any stream. Our captures have a stream of their own, so
# a program that uses none would be warned too.
warnings.filterwarnings("ignore", "filtered_lrelu called with non-default cuda stream", RuntimeWarning)


@replayed(tensors=5)
def bias_act(
    x: Tensor,
    b: Tensor,
    xref: Tensor,
    yref: Tensor,
    dy: Tensor,
    grad: int,
    dim: int,
    act: int,
    alpha: float,
    gain: float,
    clamp: float,
) -> Tensor:
    check_input(x)
    if act not in BY_NUMBER or grad not in (0, 1, 2):
        raise ArgumentError(f"act must be 1 to 9 and grad 0 to 2, got act={act} and grad={grad}.")
    bias = as_bias(b, x, dim) if b.numel() else None
    from_output = act != bias_act_op.SWISH
    formula = bias_act_op.Formula(act, grad, from_output, 1 / gain if gain else 0.0, alpha, gain, clamp, False)
    if grad == 0:
        return bias_act_op.evaluate(x, None, None, bias, dim, None, formula)[0]
    ref = companion(yref, "yref", x) if from_output else companion(xref, "xref", x)
    return bias_act_op.evaluate(x, ref, companion(dy, "dy", x), None if from_output else bias, dim, None, formula)[0]


@replayed(tensors=2)
def upfirdn2d(
    x: Tensor,
    f: Tensor,
    upx: int,
    upy: int,
    downx: int,
    downy: int,
    padx0: int,
    padx1: int,
    pady0: int,
    pady1: int,
    flip: bool,
    gain: float,
) -> Tensor:
    check_image(x)
    resampling = upfirdn2d_op.Resampling(upx, upy, downx, downy, padx0, padx1, pady0, pady1, flip, gain)
    return upfirdn2d_op.evaluate(x, as_parameter(f, "the filter", x), resampling)


def _states(si: Tensor, x: Tensor, sx: int, sy: int, write: bool) -> Tensor | None:
    if write and (si.numel() or sx or sy):
        raise ArgumentError(f"writing signs needs an empty si and no offset, got {list(si.shape)} and ({sx}, {sy}).")
    if max(abs(sx), abs(sy)) >= upfirdn2d_op.MAX_EXTENT:
        raise ArgumentError(f"sign offsets must stay below 2**29, got ({sx}, {sy}).")
    return signs.check(si, x) if si.numel() else None


@replayed(tensors=5)
def filtered_lrelu(
    x: Tensor,
    fu: Tensor,
    fd: Tensor,
    b: Tensor,
    si: Tensor,
    up: int,
    down: int,
    px0: int,
    px1: int,
    py0: int,
    py1: int,
    sx: int,
    sy: int,
    gain: float,
    slope: float,
    clamp: float,
    flip_filters: bool,
    writeSigns: bool,
) -> tuple[Tensor, Tensor | None, int]:
    """The last result is 0 for "done": no configuration is left to the wrapper's slow path."""
    check_image(x)
    settings = filtered_lrelu_op.Settings(up, down, px0, px1, py0, py1, sx, sy, gain, slope, clamp, flip_filters, False)
    filters = as_filter(fu, "fu", x), as_filter(fd, "fd", x)
    states = _states(si, x, sx, sy, writeSigns)
    y, states = filtered_lrelu_op.evaluate(x, *filters, as_bias(b, x, 1), states, writeSigns, settings)
    return y, states, 0


def filtered_lrelu_act_(
    x: Tensor, si: Tensor, sx: int, sy: int, gain: float, slope: float, clamp: float, writeSigns: bool
) -> Tensor | None:
    check_image(x)
    settings = filtered_lrelu_op.Settings(1, 1, 0, 0, 0, 0, sx, sy, gain, slope, clamp, False, False)
    upfirdn2d_op.check_extents(x.shape, x.shape)
    return filtered_lrelu_op.activate_in_place(x, _states(si, x, sx, sy, writeSigns), writeSigns, settings)
