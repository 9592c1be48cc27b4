"""What the optimizers share: checking, state in full precision, and loading other optimizers' state dicts."""

from __future__ import annotations

import copy
from itertools import chain, repeat
from typing import Any, Callable, Dict, Hashable, Iterable

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import bump_versions
from fusedops.ops.arguments import widen
from fusedops.ops.multi_tensor.rules import Moments

Group = Dict[str, Any]


def buckets(parameters: list[Tensor], kinds: Iterable[Hashable] = repeat(None)) -> list[list[Tensor]]:
    """Split by kind into lists that one call can take. float64 goes apart, so that the rest keep their kernel."""
    keys = [(p.device, p.dtype is torch.float64, kind) for p, kind in zip(parameters, kinds)]
    if keys and keys.count(keys[0]) == len(keys):
        return [parameters]
    found: dict[Hashable, list[Tensor]] = {}
    for p, key in zip(parameters, keys):
        found.setdefault(key, []).append(p)
    return list(found.values())


def gradients(parameters: Iterable[Tensor]) -> list[Any]:
    return [p.grad for p in parameters]


def moments_of(group: Group, step: Any, decoupled: bool) -> Moments:
    beta1, beta2 = map(float, group["betas"])
    beta3 = 1 - beta1 if group.get("grad_averaging", True) else 1.0
    return Moments(step, beta1, beta2, beta3, group["eps"], group["weight_decay"], group["bias_correction"], decoupled)


def _check_options(options: Group) -> None:
    for name in ("amsgrad", "maximize"):
        if options.get(name):
            raise RuntimeError(f"the fused optimizers do not support {name}=True. Use torch.optim for it.")
    for name in ("lr", "eps", "weight_decay", "momentum"):
        if not isinstance(options.get(name), Tensor) and not options.get(name, 0) >= 0:
            raise ValueError(f"{name} must be at least 0, got {options[name]}.")
    if not all(0 <= beta < 1 for beta in options.get("betas", ())):
        raise ValueError(f"betas must be at least 0 and below 1, got {options['betas']}.")


class FusedOptimizer(torch.optim.Optimizer):
    """`settings` are the constructor's arguments that, as in apex, are attributes and not group keys."""

    def __init__(self, params: Iterable[Any], defaults: Group, amsgrad: bool = False, **settings: Any) -> None:
        _check_options({**defaults, "amsgrad": amsgrad})
        self._setting_names = tuple(settings)
        vars(self).update(settings)
        super().__init__(params, defaults)

    set_grad_none: bool

    def __getstate__(self) -> dict[str, Any]:
        names = ("_setting_names", *self._setting_names)
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        """Step each group's parameters that have a gradient."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        trained = [p for _, parameters in work for p in parameters]
        for p in trained:  # Before any group is stepped.
            if p.grad.is_sparse or p.dtype not in _native.DTYPES:
                found = "a sparse gradient" if p.grad.is_sparse else f"a {p.dtype} parameter"
                raise RuntimeError(
                    f"{type(self).__name__} needs dense real tensors, got {found}. Use torch.optim for it."
                )
        with torch.no_grad():
            self._update([(group, parameters) for group, parameters in work if parameters])
        bump_versions(trained)
        return loss

    def _states(self, parameters: list[Tensor], *names: str) -> list[list[Tensor]]:
        """One list per name. A state starts at zero, in float32 or the parameter's wider dtype."""
        states = [self.state[p] for p in parameters]
        for name in names:
            for p, state in zip(parameters, states):
                if name not in state:
                    state[name] = torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32))
        return [[state[name] for state in states] for name in names]

    def _adopt(self, group: Group) -> None:
        """Finish loading a group, whichever optimizer saved it."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours, apex's and torch.optim's. The state is not rounded to the parameter's dtype."""
        saved_groups = state_dict["param_groups"]
        for group in saved_groups:
            _check_options(group)
        pairs = list(
            zip(*(chain(*(group["params"] for group in groups)) for groups in (saved_groups, self.param_groups)))
        )
        for key, p in pairs:
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor) and name != "step" and value.shape != p.shape:
                    raise ValueError(
                        f"{name} of parameter {key} is {list(value.shape)} in the state dict, and the parameter is "
                        f"{list(p.shape)}. Give the optimizer the same parameters in the same order."
                    )
        super().load_state_dict({**state_dict, "param_groups": copy.deepcopy(saved_groups)})
        for key, p in pairs:
            for name, value in state_dict["state"].get(key, {}).items():
                if value is None:
                    del self.state[p][name]
                elif isinstance(value, Tensor) and name != "step":
                    self.state[p][name] = widen(torch.empty_like(p)).copy_(value)
                else:
                    self.state[p][name] = value
        for group in self.param_groups:
            for name, value in self.defaults.items():
                group.setdefault(name, value)
            self._adopt(group)
