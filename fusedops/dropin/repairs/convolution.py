"""What conv2d_gradfix is for, on a torch that has dropped the operators behind it.

torch's second derivative of a convolution is slow: it finds the weight's part by convolving with a filter as large as
the image. Here every derivative is again a plain convolution. The forward pass and the first derivative stay torch's
own, so a phase with no regulariser pays only for a hook on each convolution. That hook obeys
`no_weight_gradients`, and gives a large one's first derivatives a better backward pass if a graph is being built.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedops._compat import is_autocasting, is_dynamo_tracing, is_watched, revive

# On a GPU, torch's second derivative of an ungrouped convolution this small is quicker than the hook's Python.
_SMALL_SIDE = 33


class _Shape(NamedTuple):
    """In the order that aten's convolution takes them."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def _gradient(which: int, dy: Tensor, x: Tensor, w: Tensor, shape: _Shape) -> Tensor:
    """For x (0) or for w (1). Of that one, only the shape and the layout are read."""
    mask = [which == 0, which == 1, False]
    gradient: Tensor = torch.ops.aten.convolution_backward(dy, x, w, None, *shape, mask)[which]
    return gradient


class _InputGradient(torch.autograd.Function):
    """dx as a function of dy and w. torch has computed it; the list hides it from autograd."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, w: Tensor, computed: list[Tensor], shape: _Shape) -> Tensor:
        ctx.save_for_backward(dy, w)
        ctx.shape = shape
        return computed[0].detach()

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
        dy, w = ctx.saved_tensors
        d_dy = torch.convolution(ddx, w, None, *ctx.shape) if ctx.needs_input_grad[0] else None
        return d_dy, _gradient(1, dy, ddx, w, ctx.shape) if ctx.needs_input_grad[1] else None, None, None


class _WeightGradient(torch.autograd.Function):
    """dw as a function of dy and x."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, computed: list[Tensor], shape: _Shape) -> Tensor:
        ctx.save_for_backward(dy, x)
        ctx.shape = shape
        return computed[0].detach()

    @staticmethod
    def backward(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
        dy, x = ctx.saved_tensors
        d_dy = torch.convolution(x, ddw, None, *ctx.shape) if ctx.needs_input_grad[0] else None
        return d_dy, _gradient(0, dy, x, ddw, ctx.shape) if ctx.needs_input_grad[1] else None, None, None


def _pair(value: Any) -> tuple[int, ...]:
    items = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return items * 2 if len(items) == 1 else items


def _after_backward(
    switches: Any, x_ref: Any, w_ref: Any, options: tuple[Any, ...], gradients: tuple[Any, ...], dys: tuple[Any, ...]
) -> tuple[Any, ...] | None:
    if not (torch.is_grad_enabled() or switches.weight_gradients_disabled):
        return None
    dx, dw, *others = gradients
    dw = None if switches.weight_gradients_disabled else dw
    # The references are weak so that the hook keeps nothing alive. Under checkpointing they are dead.
    x, w = revive(x_ref), revive(w_ref)
    stride, padding, dilation, transposed, output_padding, groups = options
    shape = _Shape(_pair(stride), _pair(padding), _pair(dilation), transposed, _pair(output_padding), groups)
    if dx is not None and w is not None:
        dx = _InputGradient.apply(dys[0], w, [dx], shape)
    if dw is not None and x is not None:
        dw = _WeightGradient.apply(dys[0], x, [dw], shape)
    return (dx, dw, *others)


def functions_for(switches: Any) -> dict[str, Callable[..., Tensor]]:
    """The two functions of a conv2d_gradfix module, obeying its `enabled` and `weight_gradients_disabled`."""

    def obey_the_switch(gradients: tuple[Any, ...], _: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (gradients[0], None, *gradients[2:]) if switches.weight_gradients_disabled else None

    def hooked(y: Tensor, x: Tensor, w: Tensor, *options: Any) -> Tensor:
        if not (switches.enabled and y.requires_grad) or is_dynamo_tracing():
            return y
        node = None if is_watched() else y.grad_fn
        # An unbatched or complex call, or one padded by name, is more than one operator.
        if node is None or type(node).__name__ != "ConvolutionBackward0" or isinstance(options[1], str):
            return y
        is_small = y.is_cuda and options[-1] == 1 and y.shape[-1] <= _SMALL_SIDE >= y.shape[-2]
        if is_small or is_autocasting():
            node.register_hook(obey_the_switch)
        else:
            node.register_hook(functools.partial(_after_backward, switches, weakref.ref(x), weakref.ref(w), options))
        return y

    def conv2d(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        y = functional.conv2d(input, weight, bias, stride, padding, dilation, groups)
        return hooked(y, input, weight, stride, padding, dilation, False, 0, groups)

    def conv_transpose2d(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        y = functional.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
        return hooked(y, input, weight, stride, padding, dilation, True, output_padding, groups)

    return {"conv2d": conv2d, "conv_transpose2d": conv_transpose2d}
