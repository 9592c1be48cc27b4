from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from fusedops._compat import TORCH_VERSION
from fusedops.ops.multi_tensor import apply, rules
from fusedops.optim._base import FusedOptimizer, Group, buckets, gradients, moments_of


class FusedAdam(FusedOptimizer):
    """Adam, or with `adam_w_mode` AdamW. As in apex, steps are counted per group.

    `capturable` keeps the step and the learning rate on the device, for CUDA graphs, and lets GradScaler skip a step
    without waiting for it. `master_weights` keeps a float32 copy of each 16-bit parameter, in the state dict.
    """

    adam_w_mode: bool
    capturable: bool
    master_weights: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            amsgrad,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            capturable=capturable,
            master_weights=master_weights,
            # GradScaler then sets `grad_scale` and `found_inf` on us around each step.
            _step_supports_amp_scaling=capturable and TORCH_VERSION >= (2, 0),
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._place_counters(self.param_groups[-1])

    def _place_counters(self, group: Group) -> None:
        if self.capturable and group["params"]:
            for name, dtype in (("lr", torch.float32), ("step", torch.int32)):
                group[name] = torch.as_tensor(group.get(name, 0)).to(group["params"][0].device, dtype, copy=True)
        elif isinstance(group.get("step"), Tensor):
            group["step"], group["lr"] = int(group["step"]), float(group["lr"])

    def _adopt(self, group: Group) -> None:
        # torch counts steps per parameter. Those that fell behind their group keep the distance.
        steps = {p: int(self.state[p].pop("step")) for p in group["params"] if "step" in self.state.get(p, ())}
        if steps:
            group["step"] = max(steps.values())
            for p, step in steps.items():
                if step != group["step"]:
                    self.state[p]["steps_behind"] = group["step"] - step
        self._place_counters(group)

    def _kinds(self, parameters: list[Tensor]) -> list[tuple[bool, int | None]]:
        """Whether each has a master weight, which is made here if it is due, and how many steps it is behind."""
        states = [self.state[p] for p in parameters]
        for p, state in zip(parameters, states) if self.master_weights else ():
            if p.element_size() == 2 and "master_param" not in state:
                state["master_param"] = p.detach().float()
        return [("master_param" in state, state.get("steps_behind")) for state in states]

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scale = 1.0 if grad_scale is None else grad_scale.double().reciprocal().float()
        overflowed = None if found_inf is None else (torch.as_tensor(found_inf) != 0).int().reshape(())
        for group, parameters in work:
            if isinstance(group.setdefault("step", 0), Tensor):
                group["step"].add_(1 if overflowed is None else 1 - overflowed.to(group["step"].device))
            else:
                group["step"] += 1
            decoupled = group.get("decoupled_weight_decay", self.adam_w_mode)  # torch's name for it
            for bucket in buckets(parameters, self._kinds(parameters)):
                state = self.state[bucket[0]]
                names = ["exp_avg", "exp_avg_sq", *(["master_param"] if "master_param" in state else [])]
                step = group["step"] - state["steps_behind"] if "steps_behind" in state else group["step"]
                rule = rules.Adam(group["lr"], scale, grad_scale is not None, moments_of(group, step, decoupled))
                skip = None if overflowed is None else overflowed.to(bucket[0].device)
                apply(rule, [gradients(bucket), bucket, *self._states(bucket, *names)], skip=skip)
