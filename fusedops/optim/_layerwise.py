"""The optimizers that scale each tensor's step by a norm. As in apex, steps are counted per group."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from fusedops.ops.multi_tensor import advance_norms, apply, measure, rules
from fusedops.optim._base import FusedOptimizer, Group, buckets, gradients, moments_of
from fusedops.optim._clip import total_norm

_NOT_STARTED = -1.0  # In a vector of running norms: this parameter has had no gradient yet.


class _Layerwise(FusedOptimizer):
    _counts_idle_steps = True

    def _uncapturable(self, group: Group) -> str | None:
        advice = "its step count would be frozen, and it has no capturable form. Set bias_correction=False."
        return advice if group["bias_correction"] else None


class FusedLAMB(_Layerwise):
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
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm)
        super().__init__(
            params,
            defaults,
            amsgrad,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
            _first_limit=max_grad_norm,
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not group.get("max_grad_norm", 1) > 0:
            raise ValueError(
                f"max_grad_norm must be above 0, got {group['max_grad_norm']}. Pass math.inf for no clipping."
            )

    def _limit(self, group: Group) -> float:
        """The group's own, unless that is the constructor's: apex reads only `defaults`, so its users edit those."""
        limit: float = group["max_grad_norm"]
        return self.defaults["max_grad_norm"] if limit == getattr(self, "_first_limit", None) else limit

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        norm = total_norm([grad for _, parameters in work for grad in gradients(parameters)])
        for group, parameters in work:
            group["step"] = group.get("step", 0) + 1
            moments = moments_of(group, group["step"], self._setting(group, "adam_w_mode"))
            trusting = self._setting(group, "use_nvlamb") or moments.decay
            for bucket in buckets(parameters):
                lists = [bucket, *self._states(bucket, "exp_avg", "exp_avg_sq")]
                rule = rules.Lamb(1.0, norm, self._limit(group), None, moments)
                norms = measure(rule, [gradients(bucket), *lists])
                trust = rules.Trust(group["lr"], *(norms if trusting else (None, None)))
                apply(rules.LambFinish(trust, moments), lists)


def _halves(parameters: list[Tensor]) -> list[bool]:
    return [p.dtype is torch.float16 for p in parameters]


def _by_precision(items: list[Any], halves: list[bool]) -> list[list[Any]]:
    """apex keeps a group's running norms as two vectors: the float16 parameters', and the others'."""
    return [[item for item, is_half in zip(items, halves) if is_half == wanted] for wanted in (True, False)]


def _owners(group: Group, halves: list[bool], started: list[bool]) -> list[list[int]]:
    """For each of a saved group's two vectors, the places in the group of the parameters whose norms it holds."""
    lengths, count = [len(vector) for vector in group["exp_avg_sq"]], len(halves)
    # Older state dicts, and apex's, do not say which were float16. If one vector is empty, all or none were.
    guesses = [group["was_half"]] if "was_half" in group else [halves, [True] * count, [False] * count]
    for guess in guesses:
        everyone = _by_precision(list(range(count)), guess)
        # apex leaves out the parameters that had no gradient.
        for owners in (everyone, [[at for at in places if started[at]] for places in everyone]):
            if [len(places) for places in owners] == lengths:
                return owners
    raise ValueError(
        f"the state dict has running norms for {lengths[0]} float16 parameters and {lengths[1]} others, and the group "
        f"has {sum(halves)} and {count - sum(halves)}. "
        "Load it with the dtypes that it was saved with, and cast afterwards."
    )


class FusedNovoGrad(_Layerwise):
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
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "init_zero": init_zero}
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging, norm_type=norm_type)
        super().__init__(params, defaults, amsgrad, reg_inside_moment=reg_inside_moment, set_grad_none=set_grad_none)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group.get("norm_type", 2) not in (0, 2):
            raise ValueError(f"norm_type must be 2, or 0 for the largest magnitude, got {group['norm_type']}.")

    def _check_saved(self, saved: Group, group: Group, state: dict[Any, Any]) -> None:
        super()._check_saved(saved, group, state)
        if "exp_avg_sq" in saved and len(saved["params"]) == len(group["params"]):
            _owners(saved, _halves(group["params"]), [bool(state.get(key)) for key in saved["params"]])

    def _adopt(self, group: Group) -> None:
        """Lay the running norms out for the dtypes that the parameters have now."""
        parameters, halves = group["params"], _halves(group["params"])
        norms = torch.full([len(parameters)], _NOT_STARTED, device=parameters[0].device if parameters else "cpu")
        if "exp_avg_sq" in group:
            for places, saved in zip(
                _owners(group, halves, [bool(self.state.get(p)) for p in parameters]), group["exp_avg_sq"]
            ):
                norms[places] = saved.to(norms)
        group["exp_avg_sq"] = [norms[places] for places in _by_precision(list(range(len(parameters))), halves)]
        group["was_half"] = halves

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        for group, _ in work:
            halves = _halves(group["params"])
            if group.get("was_half") != halves:
                self._adopt(group)
            group["step"] = group.get("step", 0) + 1
            moments = moments_of(group, group["step"], not self._setting(group, "reg_inside_moment"))
            largest = group["norm_type"] == 0
            for members, running in zip(_by_precision(group["params"], halves), group["exp_avg_sq"]):
                position = {id(p): at for at, p in enumerate(members)}
                for bucket in buckets([p for p in members if p.grad is not None]):
                    places: Any = slice(None) if len(bucket) == len(members) else [position[id(p)] for p in bucket]
                    fresh = measure(rules.Norm(largest=largest), [gradients(bucket)])[0].to(running)
                    start = torch.zeros_like(fresh) if group["init_zero"] else fresh
                    before = torch.where(running[places] == _NOT_STARTED, start, running[places])
                    running[places] = norms = advance_norms(before, fresh, moments.beta2, largest)
                    lists = [gradients(bucket), bucket, *self._states(bucket, "exp_avg")]
                    apply(rules.NovoGrad(group["lr"], norms, moments), lists)
