"""The nine activations of bias_act in plain PyTorch, with their defaults and their derivatives."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772

# (t, v, alpha) -> derivative at t, where the function's value is v. Only swish needs more of t than its sign.
Derivative = Callable[[Tensor, Tensor, float], Tensor]


class Activation(NamedTuple):
    number: int  # Activation in csrc/bias_act/bias_act.h
    alpha: float
    gain: float
    function: Callable[[Tensor, float], Tensor]
    first: Derivative
    second: Derivative | None = None  # None for a piecewise linear function


def _exponential_unit(t: Tensor, saturation: float) -> Tensor:
    # torch's own selu takes the other one-sided slope at 0.
    return torch.where(t >= 0, t, saturation * functional.elu(t))


def _step(upper: Tensor, high: float, low: Tensor) -> Tensor:
    return torch.where(upper, torch.full_like(low, high), low)


def _swish_first(t: Tensor, v: Tensor, alpha: float) -> Tensor:
    s = torch.sigmoid(t)
    return s * (1 + t * (1 - s))


def _swish_second(t: Tensor, v: Tensor, alpha: float) -> Tensor:
    s = torch.sigmoid(t)
    return s * (1 - s) * (2 + t * (1 - 2 * s))


ACTIVATIONS = {
    "linear": Activation(1, 0.0, 1.0, lambda t, a: t, lambda t, v, a: torch.ones_like(t)),
    "relu": Activation(2, 0.0, math.sqrt(2), lambda t, a: torch.relu(t), lambda t, v, a: (t > 0).to(t.dtype)),
    "lrelu": Activation(
        3, 0.2, math.sqrt(2), functional.leaky_relu, lambda t, v, a: _step(t > 0, 1, torch.full_like(t, a))
    ),
    "tanh": Activation(
        4, 0.0, 1.0, lambda t, a: torch.tanh(t), lambda t, v, a: 1 - v * v, lambda t, v, a: -2 * v * (1 - v * v)
    ),
    "sigmoid": Activation(
        5,
        0.0,
        1.0,
        lambda t, a: torch.sigmoid(t),
        lambda t, v, a: v * (1 - v),
        lambda t, v, a: v * (1 - v) * (1 - 2 * v),
    ),
    "elu": Activation(
        6,
        0.0,
        1.0,
        lambda t, a: _exponential_unit(t, 1),
        lambda t, v, a: _step(v >= 0, 1, v + 1),
        lambda t, v, a: _step(v >= 0, 0, v + 1),
    ),
    "selu": Activation(
        7,
        0.0,
        1.0,
        lambda t, a: _SELU_SCALE * _exponential_unit(t, _SELU_ALPHA),
        lambda t, v, a: _step(v >= 0, _SELU_SCALE, v + _SELU_SCALE * _SELU_ALPHA),
        lambda t, v, a: _step(v >= 0, 0, v + _SELU_SCALE * _SELU_ALPHA),
    ),
    "softplus": Activation(
        8,
        0.0,
        1.0,
        # Past 40 the function is t to float64's precision; torch's default of 20 is only good for float32.
        lambda t, a: functional.softplus(t, threshold=40),
        lambda t, v, a: -torch.expm1(-v),
        lambda t, v, a: -torch.expm1(-v) * torch.exp(-v),
    ),
    "swish": Activation(9, 0.0, math.sqrt(2), lambda t, a: t * torch.sigmoid(t), _swish_first, _swish_second),
}
BY_NUMBER = {activation.number: activation for activation in ACTIVATIONS.values()}
