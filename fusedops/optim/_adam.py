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
    without waiting for it. `master_weights` keeps a float32 copy of each 16-bit parameter, in the state dict. A
    parameter that is overwritten takes its copy with it.
    """

    adam_w_mode: bool
    capturable: bool
    master_weights: bool
    _unsupported = ("differentiable",)
    _counts_idle_steps = True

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
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        super().__init__(
            params,
            defaults,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            capturable=capturable,
            master_weights=master_weights,
        )

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then sets `grad_scale` and `found_inf` on us around each step."""
        return TORCH_VERSION >= (2, 0) and all(map(self._is_capturable, self.param_groups))

    def _is_capturable(self, group: Group) -> bool:
        return bool(self.capturable or group.get("capturable"))  # torch's state dicts have the key, usually False.

    def _uncapturable(self, group: Group) -> str | None:
        if group["bias_correction"] and not isinstance(group.get("step"), Tensor):
            return "its step count would be frozen. Set capturable=True, and take one step before the capture."
        return None

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._place_counters(self.param_groups[-1])

    def _place_counters(self, group: Group, loaded: bool = False) -> None:
        """A learning rate that the user gave as a tensor stays that very tensor, so that filling it has an effect."""
        if self._is_capturable(group) and group["params"]:
            device = group["params"][0].device
            group["step"] = torch.as_tensor(group.get("step", 0)).to(device, torch.int32, copy=True)
            if loaded or not isinstance(group["lr"], Tensor):
                group["lr"] = torch.as_tensor(group["lr"]).to(device, torch.float32, copy=True)
        elif isinstance(group.get("step"), Tensor):
            group["step"], group["lr"] = int(group["step"]), float(group["lr"])

    def _adopt(self, group: Group) -> None:
        # torch counts steps per parameter. One that is behind its group stays as far behind.
        steps = {p: int(self.state[p].pop("step")) for p in group["params"] if "step" in self.state.get(p, ())}
        if steps:
            group["step"] = max(steps.values())
            for p, step in steps.items():
                if step != group["step"]:
                    self.state[p]["steps_behind"] = group["step"] - step
        self._place_counters(group, loaded=True)

    def _kinds(self, group: Group, parameters: list[Tensor]) -> list[tuple[bool, int | None]]:
        """For each parameter: whether it has a master weight, made here if due, and how far it is behind."""
        states = [self.state[p] for p in parameters]
        for p, state in zip(parameters, states) if self._setting(group, "master_weights") else ():
            if p.element_size() == 2 and "master_param" not in state:
                state["master_param"] = p.detach().float()
        return [("master_param" in state, state.get("steps_behind")) for state in states]

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scale = 1.0 if grad_scale is None else grad_scale.double().reciprocal().float()
        overflowed = None if found_inf is None else (torch.as_tensor(found_inf) != 0).int().reshape(())
        for group, parameters in work:
            if self._is_capturable(group) and not isinstance(group.get("step"), Tensor):  # It was set later.
                group["step"] = group["params"][0].new_full((), group.get("step", 0), dtype=torch.int32)
            if isinstance(group.setdefault("step", 0), Tensor):
                group["step"].add_(1 if overflowed is None else 1 - overflowed.to(group["step"].device))
            else:
                group["step"] += 1
            decoupled = group.get("decoupled_weight_decay", self._setting(group, "adam_w_mode"))  # torch's name for it
            kind, largest = (rules.AmsGrad, ["max_exp_avg_sq"]) if group.get("amsgrad") else (rules.Adam, [])
            for bucket in buckets(parameters, self._kinds(group, parameters)):
                state = self.state[bucket[0]]
                names = ["exp_avg", "exp_avg_sq", *largest, *(["master_param"] if "master_param" in state else [])]
                step = group["step"] - state["steps_behind"] if "steps_behind" in state else group["step"]
                moments = moments_of(group, step, decoupled)
                rule = kind(group["lr"], scale, grad_scale is not None, moments, bool(group.get("maximize")), True)
                skip = None if overflowed is None else overflowed.to(bucket[0].device)
                apply(rule, [gradients(bucket), bucket, *self._states(bucket, *names)], skip=skip)
