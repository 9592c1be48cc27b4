"""The multi-tensor rules. Each holds its scalars, in the order of csrc/multi_tensor/multi_tensor.h, and its formula.

`formula(values, entry)` gets one entry's tensors, widened, and returns what to store by list number. The formulas never
wait for the device.
"""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Union

import torch
from torch import Tensor

Scalar = Union[float, Tensor]  # A tensor is one float32 on the lists' device.
Results = Dict[Any, Tensor]  # The keys NORMS and CHECKED are not lists.
NORMS = "norms"  # The tensors whose norms are wanted, stacked.
CHECKED = "checked"  # Values that set the flag unless finite.


class Entry(NamedTuple):
    number: int
    dtypes: list[torch.dtype]


def _scalar(value: Scalar, like: Tensor) -> Tensor:
    return value.reshape(()).to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)


class Scale(NamedTuple):
    scale: Scalar

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        return {1: _scalar(self.scale, values[0]) * values[0], CHECKED: values[0]}


class Axpby(NamedTuple):
    a: Scalar
    b: Scalar
    check_x: bool
    check_y: bool

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        x, y, _ = values
        checked = torch.cat([x if self.check_x else x[:0], y if self.check_y else y[:0]])
        return {2: _scalar(self.a, x) * x + _scalar(self.b, y) * y, CHECKED: checked}


class Norm(NamedTuple):
    before: Scalar = 1.0  # Scales what is measured.
    after: Scalar = 1.0  # Scales what is copied.
    largest: bool = False  # The largest magnitude, ignoring NaN, instead of the 2-norm.

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        x = values[0]
        return {1: _scalar(self.after, x) * x, NORMS: (_scalar(self.before, x) * x)[None]}


class Sgd(NamedTuple):
    lr: Scalar
    scale: Scalar
    decay: float
    momentum: float
    dampening: float
    nesterov: bool
    first_run: bool
    decay_last: bool
    round_step: bool  # Round the step to p's dtype before adding it.

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        g, p, buffer = values[:3]
        d, results = _scalar(self.scale, g) * g, {}
        if self.decay and not self.decay_last:
            d = d + self.decay * p
        if self.momentum:
            results[2] = buffer = d if self.first_run else self.momentum * buffer + (1 - self.dampening) * d
            d = d + self.momentum * buffer if self.nesterov else buffer
        if self.decay and self.decay_last:
            d = d + self.decay * p
        step = -_scalar(self.lr, d) * d
        p = p + (step.to(entry.dtypes[1]) if self.round_step else step)
        return {**results, 1: p, 3: p}


class Moments(NamedTuple):
    step: Scalar
    beta1: float
    beta2: float
    beta3: float  # The gradient's weight in m: 1 - beta1 for an average, or 1.
    eps: float
    decay: float
    bias_correction: bool
    decoupled: bool  # The decay joins the update instead of the gradient.

    def correction(self, beta: float, like: Tensor) -> Tensor | float:
        if not self.bias_correction:
            return 1.0
        return -torch.expm1(_scalar(self.step, like) * like.new_full((), beta).log())

    def advance(self, g: Tensor, p: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        g = g if self.decoupled else g + self.decay * p
        return self.beta1 * m + self.beta3 * g, self.beta2 * v + (1 - self.beta2) * g * g

    def update(self, p: Tensor, m: Tensor, v: Tensor) -> Tensor:
        u = m / self.correction(self.beta1, m) / ((v / self.correction(self.beta2, v)).sqrt() + self.eps)
        return u + self.decay * p if self.decoupled else u


class Adam(NamedTuple):
    lr: Scalar
    scale: Scalar
    write_gradient: bool
    moments: Moments
    maximize: bool = False
    # Where p is not the rounded master weight, someone has overwritten it, and the master weight starts again from p.
    follow_parameter: bool = False

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        master = 5 if isinstance(self, AmsGrad) else 4
        g, p = _scalar(self.scale, values[0]) * values[0], values[1]
        if len(values) > master:
            is_current = values[master].to(entry.dtypes[1]).to(p.dtype) == p
            p = torch.where(is_current, values[master].to(p.dtype), p) if self.follow_parameter else values[master]
        m, v = self.moments.advance(-g if self.maximize else g, p, values[2], values[3])
        largest = torch.max(values[4].to(v.dtype), v) if master == 5 else v
        p = p - _scalar(self.lr, p) * self.moments.update(p, m, largest)
        return {**({0: g} if self.write_gradient else {}), 1: p, 2: m, 3: v, master - 1: largest, master: p}


class AmsGrad(Adam):
    """Its fifth list is the largest v so far, and the master weights follow that."""


class Adagrad(NamedTuple):
    lr: Scalar
    eps: float
    decay: float
    decoupled: bool
    maximize: bool = False

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        g, p, h = values
        g = -g if self.maximize else g
        g = g if self.decoupled else g + self.decay * p
        h = h + g * g
        return {
            1: p - _scalar(self.lr, p) * (g / (h.sqrt() + self.eps) + (self.decay * p if self.decoupled else 0)),
            2: h,
        }


class NovoGrad(NamedTuple):
    lr: Scalar
    norms: Tensor  # Each tensor's running gradient norm, already advanced.
    moments: Moments

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        (g, p, m), rule = values, self.moments
        size = self.norms[entry.number] / rule.correction(rule.beta2, g) ** 0.5 + rule.eps
        m = rule.beta1 * m + rule.beta3 * (g if rule.decoupled else g / size + rule.decay * p)
        u = m / rule.correction(rule.beta1, m)
        return {1: p - _scalar(self.lr, p) * (u / size + rule.decay * p if rule.decoupled else u), 2: m}


class Lamb(NamedTuple):
    """The first half: advances the moments, and measures each parameter and its update."""

    scale: Scalar
    gradient_norm: Scalar
    max_norm: Scalar
    decays: Tensor | None
    moments: Moments

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        g, p, m, v = values[:4]
        rule = self.moments if self.decays is None else self.moments._replace(decay=self.decays[entry.number])  # type: ignore[arg-type]
        norm, limit = _scalar(self.gradient_norm, g), _scalar(self.max_norm, g)
        clipping = torch.where(norm > limit, limit / norm, torch.ones_like(norm))
        m, v = rule.advance(g * (_scalar(self.scale, g) * clipping), p, m, v)
        u = rule.update(p, m, v)
        u = u.to(entry.dtypes[4]).to(u.dtype) if len(values) == 5 else u
        return {2: m, 3: v, 4: u, NORMS: torch.stack([p.to(u.dtype), u])}


class Trust(NamedTuple):
    """LAMB's second half, from a stored update."""

    lr: Scalar
    parameter_norms: Tensor | None  # None for a trust ratio of 1.
    update_norms: Tensor | None

    def rate(self, number: int, like: Tensor) -> Tensor:
        if self.parameter_norms is None or self.update_norms is None:
            return _scalar(self.lr, like)
        p, u = self.parameter_norms[number], self.update_norms[number]
        return _scalar(self.lr, like) * torch.where((p != 0) & (u != 0), p / u, torch.ones_like(p))

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        p = values[0] - self.rate(entry.number, values[0]) * values[1]
        return {0: p, 2: p}


class LambFinish(NamedTuple):
    """LAMB's second half, finding the update again from the moments so that it needs no memory."""

    trust: Trust
    moments: Moments

    def formula(self, values: list[Tensor], entry: Entry) -> Results:
        return {0: values[0] - self.trust.rate(entry.number, values[0]) * self.moments.update(*values)}


Rule = Union[Scale, Axpby, Norm, Sgd, Adam, Adagrad, NovoGrad, Lamb, Trust, LambFinish]


class Signature(NamedTuple):
    lists: tuple[int, ...]  # How many it may be given.
    written: tuple[int, ...]  # At most. The function `written` has those of one call.
    norms: int = 0  # Kinds of norm that it measures.


SIGNATURES: dict[type, Signature] = {
    Scale: Signature((2,), (1,)),
    Axpby: Signature((3,), (2,)),
    Norm: Signature((1, 2), (1,), 1),
    Sgd: Signature((3, 4), (1, 2, 3)),
    Adam: Signature((4, 5), (0, 1, 2, 3, 4)),
    AmsGrad: Signature((5, 6), (0, 1, 2, 3, 4, 5)),
    Adagrad: Signature((3,), (1, 2)),
    NovoGrad: Signature((3,), (1, 2)),
    Lamb: Signature((4, 5), (2, 3, 4), 2),
    Trust: Signature((2, 3), (0, 2)),
    LambFinish: Signature((3,), (0,)),
}


def written(rule: Rule, lists: int) -> list[int]:
    """The numbers of the lists that this call writes to."""
    untouched = 2 if isinstance(rule, Sgd) and not rule.momentum else None
    untouched = 0 if isinstance(rule, Adam) and not rule.write_gradient else untouched
    return [number for number in SIGNATURES[type(rule)].written if number < lists and number != untouched]
