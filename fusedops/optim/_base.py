"""What the optimizers share: checking, state in full precision, and loading other optimizers' state dicts."""

from __future__ import annotations

import copy
from typing import Any, Callable, Dict, Hashable, Iterable

import torch
from torch import Tensor

from fusedops._compat import bump_versions, is_capturing
from fusedops.ops.arguments import DTYPES, check_writable, widen
from fusedops.ops.multi_tensor.rules import Moments

Group = Dict[str, Any]


def buckets(parameters: list[Tensor], kinds: Iterable[Hashable] | None = None) -> list[list[Tensor]]:
    """Split by kind into lists that one call can take. float64 goes apart, so that the rest keep their kernel."""
    keys = [
        (p.device, p.dtype is torch.float64, kind) for p, kind in zip(parameters, kinds or [None] * len(parameters))
    ]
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


def _check_numbers(options: Group) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum", "lr_decay"):
        if not isinstance(options.get(name), Tensor) and not options.get(name, 0) >= 0:
            raise ValueError(f"{name} must be at least 0, got {options[name]}.")
    if not all(0 <= beta < 1 for beta in options.get("betas", ())):
        raise ValueError(f"betas must be at least 0 and below 1, got {options['betas']}.")


class FusedOptimizer(torch.optim.Optimizer):
    """`settings` are the constructor's arguments that, as in apex, are attributes. A group may override each."""

    # Options of torch's optimizers that would change the result, and that this one does not have. `capturable`
    # is not among them: torch.compile sets it on every group, and a capture is checked when it happens.
    _unsupported: tuple[str, ...] = ("amsgrad", "maximize", "master_weights", "differentiable")
    _counts_idle_steps = False  # As in apex, a group's `step` advances even if none of its parameters has a gradient.

    def __init__(self, params: Iterable[Any], defaults: Group, amsgrad: bool = False, **settings: Any) -> None:
        _check_numbers(defaults)
        self._check_group({"amsgrad": amsgrad, **defaults})
        self._setting_names = tuple(settings)
        vars(self).update(settings)
        super().__init__(params, defaults)

    set_grad_none: bool

    def __getstate__(self) -> dict[str, Any]:
        names = ("_setting_names", *self._setting_names)
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _check_group(self, group: Group) -> None:
        """Asked wherever an option can enter, and before each step, since a group can be edited at any time."""
        for name in self._unsupported:
            if group.get(name):
                raise RuntimeError(f"{type(self).__name__} does not support {name}=True. Use torch.optim for it.")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _setting(self, group: Group, name: str) -> Any:
        return group.get(name, getattr(self, name))

    def _uncapturable(self, group: Group) -> str | None:
        """Why a CUDA graph of this group's step would be wrong when replayed, and what to do."""
        return None

    def _check_capture(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, parameters in work:
            reason = self._uncapturable(group)
            if not reason and group.get("momentum", True) and not all(self.state.get(p) for p in parameters):
                reason = "it would make its state anew on every replay. Take one step before the capture."
            if reason:
                raise RuntimeError(f"This step of {type(self).__name__} cannot be captured in a CUDA graph: {reason}")

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        """Step each group's parameters that have a gradient."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        work = [(group, found) for group, found in work if found or (self._counts_idle_steps and group["params"])]
        trained = [p for _, parameters in work for p in parameters]
        for group, _ in work:
            self._check_group(group)
        for p in trained:  # Before any group is stepped.
            if p.grad.is_sparse or p.dtype not in DTYPES:
                found = "a sparse gradient" if p.grad.is_sparse else f"a {p.dtype} parameter"
                raise RuntimeError(
                    f"{type(self).__name__} needs dense real tensors, got {found}. Use torch.optim for it."
                )
            if not p.is_contiguous():
                check_writable(p, "each parameter")
        if is_capturing():
            self._check_capture(work)
        with torch.no_grad():
            self._update(work)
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

    def _check_saved(self, saved: Group, group: Group, state: dict[Any, Any]) -> None:
        """Refuse a saved group that cannot be loaded into `group`. Nothing has been changed yet."""
        _check_numbers(saved)
        self._check_group(saved)
        for key, p in zip(saved["params"], group["params"]):
            for name, value in state.get(key, {}).items():
                if isinstance(value, Tensor) and name != "step" and value.shape != p.shape:
                    raise ValueError(
                        f"{name} of parameter {key} is {list(value.shape)} in the state dict, and the parameter is "
                        f"{list(p.shape)}. Give the optimizer the same parameters in the same order."
                    )

    def _adopt(self, group: Group) -> None:
        """Finish loading a group, whichever optimizer saved it."""

    def _finish_loading(self, state_dict: dict[str, Any]) -> None:
        """torch has rounded the state to each parameter's dtype, so it is copied again."""
        for saved, group in zip(state_dict["param_groups"], self.param_groups):
            for key, p in zip(saved["params"], group["params"]):
                for name, value in state_dict["state"].get(key, {}).items():
                    if value is None:
                        del self.state[p][name]
                    elif isinstance(value, Tensor):
                        self.state[p][name] = (
                            int(value) if name == "step" else widen(torch.empty_like(p)).copy_(value.detach())
                        )
                    else:
                        self.state[p][name] = value
            for name, value in self.defaults.items():
                group.setdefault(name, value)
            self._adopt(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours, apex's and torch.optim's. The state is not rounded to the parameter's dtype."""
        final: dict[str, Any] = {}

        def check(_: object, given: dict[str, Any]) -> dict[str, Any]:
            for saved, group in zip(given["param_groups"], self.param_groups):
                self._check_saved(saved, group, given["state"])
            final.update(given)
            return {**given, "param_groups": copy.deepcopy(given["param_groups"])}

        if not hasattr(self, "register_load_state_dict_pre_hook"):
            super().load_state_dict(check(self, state_dict))
            self._finish_loading(final)
            return
        # Ours run after the user's pre-hooks and before their post-hooks, so that both see what they expect.
        before = self.register_load_state_dict_pre_hook(check)
        after = self.register_load_state_dict_post_hook(lambda _: self._finish_loading(final), prepend=True)
        with before, after:
            super().load_state_dict(state_dict)
