"""The optimizers that scale each tensor's step by a norm. As in apex, steps are counted per group."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from fusedops.ops.multi_tensor import advance_norms, apply, measure, rules
from fusedops.optim._base import FusedOptimizer, Group, buckets, gradients, moments_of
from fusedops.optim._clip import total_norm

_NOT_STARTED = -1.0  # In a vector of running norms: this parameter has had no gradient yet.


class FusedLAMB(FusedOptimizer):
    """LAMB. Gradients are clipped to `max_grad_norm` over all groups together, and are left as they were."""

    adam_w_mode: bool
    use_nvlamb: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        if not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, got {max_grad_norm}. Pass math.inf for no clipping.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm)
        super().__init__(
            params, defaults, amsgrad, adam_w_mode=adam_w_mode, set_grad_none=set_grad_none, use_nvlamb=use_nvlamb
        )

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        norm = total_norm([grad for _, parameters in work for grad in gradients(parameters)])
        for group, parameters in work:
            group["step"] = group.get("step", 0) + 1
            moments = moments_of(group, group["step"], self.adam_w_mode)
            for bucket in buckets(parameters):
                lists = [bucket, *self._states(bucket, "exp_avg", "exp_avg_sq")]
                rule = rules.Lamb(1.0, norm, self.defaults["max_grad_norm"], None, moments)
                norms = measure(rule, [gradients(bucket), *lists])
                trust = rules.Trust(group["lr"], *(norms if self.use_nvlamb or moments.decay else (None, None)))
                apply(rules.LambFinish(trust, moments), lists)


def _by_precision(parameters: list[Tensor]) -> list[list[Tensor]]:
    """apex keeps a group's running norms as two vectors: the float16 parameters', and the others'."""
    return [[p for p in parameters if (p.dtype is torch.float16) == half] for half in (True, False)]


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad. `norm_type` is 2, or 0 for the largest magnitude."""

    reg_inside_moment: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if norm_type not in (0, 2):
            raise ValueError(f"norm_type must be 2, or 0 for the largest magnitude, got {norm_type}.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "init_zero": init_zero}
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging, norm_type=norm_type)
        super().__init__(params, defaults, amsgrad, reg_inside_moment=reg_inside_moment, set_grad_none=set_grad_none)

    def _unstarted(self, members: list[Tensor]) -> Tensor:
        return torch.full([len(members)], _NOT_STARTED, device=members[0].device if members else "cpu")

    def _adopt(self, group: Group) -> None:
        for kind, (members, saved) in enumerate(zip(_by_precision(group["params"]), group.get("exp_avg_sq", ()))):
            # apex leaves out the parameters that had no gradient.
            places = [at for at, p in enumerate(members) if len(saved) == len(members) or self.state.get(p)]
            running = group["exp_avg_sq"][kind] = self._unstarted(members)
            if len(places) == len(saved):
                running[places] = saved.to(running)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, _ in work:
            group["step"] = group.get("step", 0) + 1
            moments, largest = moments_of(group, group["step"], not self.reg_inside_moment), group["norm_type"] == 0
            kinds = _by_precision(group["params"])
            if "exp_avg_sq" not in group:
                group["exp_avg_sq"] = [self._unstarted(members) for members in kinds]
            for members, running in zip(kinds, group["exp_avg_sq"]):
                position = {p: at for at, p in enumerate(members)}
                for bucket in buckets([p for p in members if p.grad is not None]):
                    places: Any = slice(None) if len(bucket) == len(members) else [position[p] for p in bucket]
                    fresh = measure(rules.Norm(largest=largest), [gradients(bucket)])[0].to(running)
                    start = torch.zeros_like(fresh) if group["init_zero"] else fresh
                    before = torch.where(running[places] == _NOT_STARTED, start, running[places])
                    running[places] = norms = advance_norms(before, fresh, moments.beta2, largest)
                    lists = [gradients(bucket), bucket, *self._states(bucket, "exp_avg")]
                    apply(rules.NovoGrad(group["lr"], norms, moments), lists)
