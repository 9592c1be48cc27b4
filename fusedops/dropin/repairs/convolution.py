"""What conv2d_gradfix is for, on torch 1.11 and later: convolutions whose derivatives of every order are again plain
convolutions, and whose weight gradients can be switched off."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedops._compat import is_autocasting


class _Shape(NamedTuple):
    """In the order that aten's convolution takes them."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def reversed(self, x_shape: torch.Size, y_shape: torch.Size, w_shape: torch.Size) -> _Shape:
        """The convolution from y's gradient to x's. A stride may have left the end of x unread."""
        axes = zip(x_shape[2:], y_shape[2:], w_shape[2:], self.stride, self.padding, self.dilation)
        unread = tuple(x - ((y - 1) * s - 2 * p + d * (k - 1) + 1) for x, y, k, s, p, d in axes)
        return self._replace(transposed=not self.transposed, output_padding=(0, 0) if self.transposed else unread)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor | None, shape: _Shape, switches: Any) -> Tensor:
        ctx.save_for_backward(x if w.requires_grad else None, w)
        ctx.call = (shape, x.shape, switches)
        return torch.convolution(x, w, b, *shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        shape, x_shape, switches = ctx.call
        dx = dw = None
        if ctx.needs_input_grad[0]:
            dx = _input_gradient(dy, w, x_shape, shape, switches)
        if ctx.needs_input_grad[1] and not switches.weight_gradients_disabled:
            dw = _WeightGradient.apply(dy, x, w.detach(), shape, switches)
        return dx, dw, dy.sum([0, 2, 3]) if ctx.needs_input_grad[2] else None, None, None


def _input_gradient(dy: Tensor, w: Tensor, x_shape: torch.Size, shape: _Shape, switches: Any) -> Tensor:
    dx: Tensor = _Convolve.apply(dy, w, None, shape.reversed(x_shape, dy.shape, w.shape), switches)
    # An output padding at or above the stride, which a dilation allows, comes back as extra rows.
    return dx if dx.shape == x_shape else dx[:, :, : x_shape[2], : x_shape[3]]


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, like: Tensor, shape: _Shape, switches: Any) -> Tensor:
        ctx.save_for_backward(dy, x)
        ctx.call = (shape, switches)
        dw: Tensor = torch.ops.aten.convolution_backward(dy, x, like, None, *shape, [False, True, False])[1]
        return dw

    @staticmethod
    def backward(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
        dy, x = ctx.saved_tensors
        d_dy = _Convolve.apply(x, ddw, None, *ctx.call) if ctx.needs_input_grad[0] else None
        d_x = _input_gradient(dy, ddw, x.shape, *ctx.call) if ctx.needs_input_grad[1] else None
        return d_dy, d_x, None, None, None


def _pair(value: Any) -> tuple[int, ...]:
    items = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return items * 2 if len(items) == 1 else items


def functions_for(switches: Any) -> dict[str, Callable[..., Tensor]]:
    """The two functions of a conv2d_gradfix module, obeying its `enabled` and `weight_gradients_disabled`."""

    def is_wanted(x: Tensor, padding: Any) -> bool:
        plain = x.dim() == 4 and not isinstance(padding, str) and not is_autocasting()
        return bool(switches.enabled and plain and torch.is_grad_enabled())

    def conv2d(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if not is_wanted(input, padding):
            return functional.conv2d(input, weight, bias, stride, padding, dilation, groups)
        shape = _Shape(_pair(stride), _pair(padding), _pair(dilation), False, (0, 0), groups)
        y: Tensor = _Convolve.apply(input, weight, bias, shape, switches)
        return y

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
        if not is_wanted(input, padding):
            return functional.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
        shape = _Shape(_pair(stride), _pair(padding), _pair(dilation), True, _pair(output_padding), groups)
        y: Tensor = _Convolve.apply(input, weight, bias, shape, switches)
        return y

    return {"conv2d": conv2d, "conv_transpose2d": conv_transpose2d}
