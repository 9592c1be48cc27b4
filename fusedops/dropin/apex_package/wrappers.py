"""Optimizers that wrap another one."""

from __future__ import annotations

from typing import Any, ClassVar

import torch


class OptimizerWrapper:
    """Has the groups and the state of `optimizer`."""

    optimizer: Any

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self.optimizer.param_groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)


class LARC(OptimizerWrapper):
    """Gives each parameter p the learning rate trust_coefficient * |p| / (|g| + weight_decay * |p| + eps), by scaling
    its gradient g. With `clip` that rate is capped at the group's own; without, it multiplies the group's."""

    LARC: ClassVar[type]

    def __init__(self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8) -> None:
        self.optimizer = self.optim = optimizer
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    @torch.no_grad()
    def _adapt(self, p: Any, lr: float, decay: float) -> None:
        size, slope = p.float().norm(), p.grad.float().norm()
        rate = self.trust_coefficient * size / (slope + decay * size + self.eps)
        rate = (rate / lr).clamp(max=1) if self.clip else rate
        # A parameter or gradient of zeros is left alone. Choosing on the device saves a wait for each parameter.
        p.grad.copy_(torch.where((size != 0) & (slope != 0), p.grad.add(p, alpha=decay) * rate, p.grad))

    def step(self) -> Any:
        """The weight decay goes into the gradient here, so the wrapped optimizer steps without it."""
        decays = [group.get("weight_decay", 0) for group in self.param_groups]
        try:
            for group, decay in zip(self.param_groups, decays):
                group["weight_decay"] = 0
                for p in group["params"]:
                    if p.grad is not None:
                        self._adapt(p, group["lr"], decay)
            return self.optimizer.step()
        finally:
            for group, decay in zip(self.param_groups, decays):
                group["weight_decay"] = decay


LARC.LARC = LARC  # In apex, `apex.parallel.LARC` is a module with the class in it.
