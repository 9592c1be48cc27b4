"""amp_C. Every function's first argument is a chunk size, which only divides the work and which we choose ourselves."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops.ops import multi_tensor
from fusedops.ops.arguments import ArgumentError
from fusedops.ops.multi_tensor import Lists, advance_norms, apply, as_vector, measure, rules
from fusedops.ops.multi_tensor.rules import Moments, Scalar

__all__ = [
    "multi_tensor_adagrad",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_axpby",
    "multi_tensor_l2norm",
    "multi_tensor_l2norm_mp",
    "multi_tensor_l2norm_scale",
    "multi_tensor_lamb",
    "multi_tensor_lamb_mp",
    "multi_tensor_lamb_stage1_cuda",
    "multi_tensor_lamb_stage2_cuda",
    "multi_tensor_novograd",
    "multi_tensor_scale",
    "multi_tensor_sgd",
    "multi_tensor_unscale_l2norm",
    "update_scale_hysteresis",
]


def _exactly(count: int, lists: Lists) -> Lists:
    if len(lists) != count:
        raise ArgumentError(f"expected {count} lists of tensors, got {len(lists)}.")
    return lists


def _moments(
    step: Scalar, beta1: float, beta2: float, eps: float, decay: float, correction: int, mode: int, averaging: int = 1
) -> Moments:
    return Moments(step, beta1, beta2, 1 - beta1 if averaging == 1 else 1.0, eps, decay, correction == 1, mode == 1)


def _norms(
    rule: rules.Norm, lists: Lists, flag: Tensor, skip: Tensor | None, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    norms: Any = apply(rule, lists, flag, skip)
    norms = norms if norms.dtype is torch.float32 else norms.float()
    return norms[-1:], norms[: -1 if per_tensor else 0]


def multi_tensor_scale(_: int, flag: Tensor, lists: Lists, scale: Scalar) -> None:
    apply(rules.Scale(scale), lists, flag)


def multi_tensor_axpby(_: int, flag: Tensor, lists: Lists, a: Scalar, b: Scalar, arg_to_check: int) -> None:
    apply(rules.Axpby(a, b, arg_to_check in (0, -1), arg_to_check in (1, -1)), lists, flag)


def multi_tensor_l2norm(_: int, flag: Tensor, lists: Lists, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    return _norms(rules.Norm(), _exactly(1, lists), flag, None, per_tensor)


def multi_tensor_l2norm_mp(_: int, flag: Tensor, lists: Lists, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    return _norms(rules.Norm(), _exactly(1, lists), flag, flag, per_tensor)


def multi_tensor_unscale_l2norm(
    _: int, flag: Tensor, lists: Lists, inv_scale: Tensor, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    return _norms(rules.Norm(before=inv_scale), _exactly(1, lists), flag, None, per_tensor)


def multi_tensor_l2norm_scale(
    _: int, flag: Tensor, lists: Lists, scale: Scalar, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    return _norms(rules.Norm(after=scale), _exactly(2, lists), flag, None, per_tensor)


def multi_tensor_sgd(
    _: int, flag: Tensor, lists: Lists, decay: float, momentum: float, dampening: float, lr: Scalar, nesterov: bool,
    first_run: bool, wd_after_momentum: bool, scale: Scalar,
) -> None:  # fmt: skip
    rule = rules.Sgd(lr, scale, decay, momentum, dampening, nesterov, first_run, wd_after_momentum, True)
    apply(rule, lists, skip=flag)


def multi_tensor_adam(
    _: int, flag: Tensor, lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float, step: Scalar, mode: int,
    correction: int, decay: float,
) -> None:  # fmt: skip
    apply(rules.Adam(lr, 1.0, False, _moments(step, beta1, beta2, eps, decay, correction, mode)), _exactly(4, lists))


def multi_tensor_adam_capturable(
    _: int, flag: Tensor, lists: Lists, lr: Tensor, beta1: float, beta2: float, eps: float, step: Tensor, mode: int,
    correction: int, decay: float, inv_scale: Tensor,
) -> None:  # fmt: skip
    apply(rules.Adam(lr, inv_scale, True, _moments(step, beta1, beta2, eps, decay, correction, mode)), lists, skip=flag)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable  # A fifth list is the master weights.


def multi_tensor_adagrad(_: int, flag: Tensor, lists: Lists, lr: Scalar, eps: float, mode: int, decay: float) -> None:
    apply(rules.Adagrad(lr, eps, decay, mode == 1), lists)


def multi_tensor_novograd(
    _: int, flag: Tensor, lists: Lists, norms: Tensor, lr: Scalar, beta1: float, beta2: float, eps: float, step: Scalar,
    correction: int, decay: float, averaging: int, mode: int, norm_type: int,
) -> None:  # fmt: skip
    multi_tensor.check(lists, (3,))
    as_vector(norms, "the running norms", lists)
    fresh = measure(rules.Norm(largest=norm_type == 0), lists[:1], flag)[0]
    norms.detach().copy_(advance_norms(norms, fresh, beta2, norm_type == 0))
    apply(rules.NovoGrad(lr, norms, _moments(step, beta1, beta2, eps, decay, correction, mode, averaging)), lists)


def _lamb(rule: rules.Lamb, lists: Lists, lr: Scalar, nvlamb: bool | None, flag: Tensor, skip: Tensor | None) -> None:
    g, p, m, v, *low = lists
    norms = measure(rule, [g, p, m, v, g], flag, skip)  # The update overwrites the gradient.
    apply(rules.Trust(lr, *(norms if nvlamb or rule.moments.decay else (None, None))), [p, g, *low], skip=skip)


def multi_tensor_lamb(
    _: int, flag: Tensor, lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float, step: Scalar,
    correction: int, decay: float, averaging: int, mode: int, norm: Tensor, max_norm: Scalar, nvlamb: bool | None,
) -> None:  # fmt: skip
    moments = _moments(step, beta1, beta2, eps, decay, correction, mode, averaging)
    _lamb(rules.Lamb(1.0, norm, max_norm, None, moments), _exactly(4, lists), lr, nvlamb, flag, None)


def multi_tensor_lamb_mp(
    _: int, flag: Tensor, lists: Lists, lr: Tensor, beta1: float, beta2: float, eps: float, step: Tensor,
    correction: int, decay: float, averaging: int, mode: int, norm: Tensor, max_norm: Tensor, nvlamb: bool | None,
    found_inf: Tensor, inv_scale: Tensor,
) -> None:  # fmt: skip
    multi_tensor.check(lists, (4, 5))
    moments = _moments(step, beta1, beta2, eps, decay, correction, mode, averaging)
    _lamb(rules.Lamb(inv_scale, norm, max_norm, None, moments), lists, lr, nvlamb, flag, flag)


def multi_tensor_lamb_stage1_cuda(
    _: int, flag: Tensor, lists: Lists, decays: Tensor, step: int, beta1: float, beta2: float, eps: float, norm: Tensor,
    max_norm: Scalar,
) -> None:  # fmt: skip
    multi_tensor.check(lists, (5,))
    moments = _moments(step + 1, beta1, beta2, eps, 0.0, 1, 1)
    apply(rules.Lamb(1.0, norm, max_norm, as_vector(decays, "the decays", lists), moments), lists)


def multi_tensor_lamb_stage2_cuda(
    _: int, flag: Tensor, lists: Lists, parameter_norms: Tensor, update_norms: Tensor, lr: Scalar, decay: float,
    nvlamb: bool | None,
) -> None:  # fmt: skip
    multi_tensor.check(lists, (2,))
    norms = [
        as_vector(vector, "the norms", lists) if nvlamb or decay else None for vector in (parameter_norms, update_norms)
    ]
    apply(rules.Trust(lr, *norms), lists)


@torch.no_grad()
def update_scale_hysteresis(
    scale: Tensor, growth_tracker: Tensor, hysteresis_tracker: Tensor, found_inf: Tensor, growth_factor: float,
    backoff_factor: float, growth_interval: int, hysteresis: int,
) -> Tensor:  # fmt: skip
    """Four numbers are not worth a kernel. Nothing here waits for the device."""
    overflowed = found_inf.reshape(()) > 0
    patience = torch.where(overflowed, hysteresis_tracker - 1, torch.full_like(hysteresis_tracker, hysteresis))
    streak = (growth_tracker + 1).masked_fill(overflowed, 0)
    due = ~overflowed & (streak == growth_interval)
    lower, higher = ((scale.double() * factor).float() for factor in (backoff_factor, growth_factor))
    lower = lower.masked_fill(lower.abs() < torch.finfo(torch.float32).tiny, 0)
    grown = torch.where(due.reshape(()) & higher.isfinite(), higher, scale)
    scale.copy_(torch.where(overflowed & (patience.reshape(()) <= 0), lower, grown))
    growth_tracker.copy_(streak.masked_fill(due, 0))
    hysteresis_tracker.copy_(patience)
    return scale
