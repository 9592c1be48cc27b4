"""The optimizers that count no steps."""

from __future__ import annotations

from typing import Any, Iterable

from torch import Tensor

from fusedops.ops.multi_tensor import apply, rules
from fusedops.optim._base import FusedOptimizer, Group, buckets, gradients


class FusedSGD(FusedOptimizer):
    """SGD with momentum. `materialize_master_grads` belongs to apex.amp, and has no effect here."""

    wd_after_momentum: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum} and {dampening}.")
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
            },
            wd_after_momentum=wd_after_momentum,
            materialize_master_grads=materialize_master_grads,
            set_grad_none=set_grad_none,
        )

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, parameters in work:
            options = [group[name] for name in ("weight_decay", "momentum", "dampening", "nesterov")]
            for bucket in buckets(parameters, ["momentum_buffer" in self.state[p] for p in parameters]):
                first_run = "momentum_buffer" not in self.state[bucket[0]]
                rule = rules.Sgd._make([group["lr"], 1.0, *options, first_run, self.wd_after_momentum, False])
                # Without momentum the third list is not touched, and needs no memory of its own.
                buffers = self._states(bucket, "momentum_buffer")[0] if rule.momentum else bucket
                apply(rule, [gradients(bucket), bucket, buffers])


class FusedAdagrad(FusedOptimizer):
    """Adagrad, with the weight decay decoupled if `adagrad_w_mode`."""

    adagrad_w_mode: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, set_grad_none=set_grad_none, adagrad_w_mode=adagrad_w_mode)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, parameters in work:
            rule = rules.Adagrad(group["lr"], group["eps"], group["weight_decay"], self.adagrad_w_mode)
            for bucket in buckets(parameters):
                apply(rule, [gradients(bucket), bucket, *self._states(bucket, "sum")])
