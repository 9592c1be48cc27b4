"""What conv2d_gradfix is for, on a torch that has dropped the operators behind it.

torch's second derivative of a convolution is slow: it finds the weight's part by convolving with a filter as large as
the image. Ours are all plain convolutions. The forward pass and the first derivative stay torch's
own, so a phase with no regulariser pays only for a hook on each convolution. That hook obeys
`no_weight_gradients`, and gives a large one's first derivatives a better backward pass if a graph is being built.
"""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from fusedops._compat import is_autocasting, is_dynamo_tracing, is_watched, revive
from fusedops.ops.training.convolution import Rules, Site, W, X, Y, derivative

# On a GPU, torch's second derivative of an ungrouped convolution this small is quicker than the hook's Python.
_SMALL_SIDE = 33
_RULES = Rules(pairs_pixels=False)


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
    stride, padding, dilation, is_transposed, groups, size, taps, layout = options
    site = Site(_pair(stride), _pair(padding), size, taps, _RULES, _pair(dilation), groups, layout)
    if dx is not None and w is not None:
        dx = derivative(Y if is_transposed else X, (dys[0], dys[0], w), site, dx)
    if dw is not None and x is not None:
        dw = derivative(W, (x, dys[0], None) if is_transposed else (dys[0], x, None), site, dw)
    return (dx, dw, *others)


def functions_for(switches: Any) -> dict[str, Callable[..., Tensor]]:
    """The two functions of a conv2d_gradfix module, obeying its `enabled` and `weight_gradients_disabled`."""

    def obey_the_switch(gradients: tuple[Any, ...], _: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (gradients[0], None, *gradients[2:]) if switches.weight_gradients_disabled else None

    def hooked(y: Tensor, x: Tensor, w: Tensor, *geometry: Any, output_padding: Any = 0) -> Tensor:
        if not (switches.enabled and y.requires_grad) or is_dynamo_tracing():
            return y
        stride, padding, _, is_transposed, groups = geometry
        node = None if is_watched() else y.grad_fn
        # An unbatched or complex call, or one padded by name, is more than one operator.
        if node is None or type(node).__name__ != "ConvolutionBackward0" or isinstance(padding, str):
            return y
        is_small = y.is_cuda and groups == 1 and max(y.shape[2:]) <= _SMALL_SIDE
        # With that much output padding, it is the transpose of no convolution.
        is_odd = is_transposed and any(map(operator.ge, _pair(output_padding), _pair(stride)))
        if is_small or is_odd or is_autocasting():
            node.register_hook(obey_the_switch)
        else:
            layout = torch.contiguous_format if w.is_contiguous() else torch.channels_last
            options = (*geometry, (y if is_transposed else x).shape[2:], w.shape[2:], layout)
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
        return hooked(y, input, weight, stride, padding, dilation, False, groups)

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
        return hooked(y, input, weight, stride, padding, dilation, True, groups, output_padding=output_padding)

    return {"conv2d": conv2d, "conv_transpose2d": conv_transpose2d}
