"""The optimizers that keep one tensor for each parameter."""

from __future__ import annotations

from typing import Any, Iterable

from torch import Tensor

from fusedops._compat import is_dynamo_tracing
from fusedops.ops.multi_tensor import apply, rules
from fusedops.optim._base import FusedOptimizer, Group, buckets, gradients


class FusedSGD(FusedOptimizer):
    """SGD with momentum. `materialize_master_grads` belongs to apex.amp, and has no effect here."""

    wd_after_momentum: bool
    _unsupported = ("amsgrad", "master_weights", "differentiable")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        maximize: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum} and {dampening}.")
        super().__init__(
            params,
            {
                **({} if lr is None else {"lr": lr}),
                "momentum": momentum,
                "dampening": dampening,
                "weight_decay": weight_decay,
                "nesterov": nesterov,
                "maximize": maximize,
            },
            wd_after_momentum=wd_after_momentum,
            materialize_master_grads=materialize_master_grads,
            set_grad_none=set_grad_none,
        )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and param_group.get("lr", self.defaults.get("lr")) is None:
            raise ValueError("FusedSGD has no default learning rate. Give lr to it, or to each group.")
        super().add_param_group(param_group)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, parameters in work:
            options = [group[name] for name in ("weight_decay", "momentum", "dampening", "nesterov")]
            sign, decay_last = -1.0 if group.get("maximize") else 1.0, self._setting(group, "wd_after_momentum")
            for bucket in buckets(parameters, ["momentum_buffer" in self.state[p] for p in parameters]):
                first_run = "momentum_buffer" not in self.state[bucket[0]]
                rule = rules.Sgd._make([group["lr"], sign, *options, first_run, decay_last, False])
                # Without momentum the third list is not touched, and needs no memory of its own.
                buffers = self._states(bucket, "momentum_buffer")[0] if rule.momentum else bucket
                apply(rule, [gradients(bucket), bucket, buffers])


class FusedAdagrad(FusedOptimizer):
    """Adagrad, with the weight decay decoupled if `adagrad_w_mode`. A group may also have torch's `lr_decay` and
    `initial_accumulator_value`."""

    adagrad_w_mode: bool
    _unsupported = FusedSGD._unsupported

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, set_grad_none=set_grad_none, adagrad_w_mode=adagrad_w_mode)

    def _uncapturable(self, group: Group) -> str | None:
        return "lr_decay needs a step count, which is not capturable. Set it to 0." if group.get("lr_decay") else None

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, parameters in work:
            lr_decay, start = group.get("lr_decay", 0), group.get("initial_accumulator_value", 0)
            states = [self.state[p] for p in parameters]
            for p, state in zip(parameters, states):
                if start and "sum" not in state:
                    self._states([p], "sum")[0][0].fill_(start)
                if not is_dynamo_tracing() or lr_decay:  # A count that changes would have it compile each step anew.
                    state["step"] = state.get("step", 0) + 1
            options = group["eps"], group["weight_decay"], self._setting(group, "adagrad_w_mode")
            for bucket in buckets(parameters, [state["step"] if lr_decay else 0 for state in states]):
                lr = group["lr"] / (1 + (self.state[bucket[0]]["step"] - 1) * lr_decay) if lr_decay else group["lr"]
                rule = rules.Adagrad(lr, *options, bool(group.get("maximize")))
                apply(rule, [gradients(bucket), bucket, *self._states(bucket, "sum")])
