"""What each fused optimizer must agree with, in float64: torch.optim's twin, or the paper's formulas."""

import torch

from fusedops._compat import TORCH_VERSION


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"betas": (0.9, 0.999), "max_grad_norm": 1.0, **options})

    @torch.no_grad()
    def step(self):
        work = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum().item() for _, p in work) ** 0.5
        for group, p in work:
            (beta1, beta2), state, step = group["betas"], self.state[p], group["count"]
            g = p.grad / max(1, norm / group["max_grad_norm"])
            m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
            v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
            update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + group["eps"]) + group["weight_decay"] * p
            trust = p.norm() / update.norm() if group["weight_decay"] and p.norm() and update.norm() else 1
            p.sub_(group["lr"] * trust * update)


class NovoGrad(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"betas": (0.9, 0.999), **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in [each for each in group["params"] if each.grad is not None]:
                (beta1, beta2), state, step = group["betas"], self.state[p], group["count"]
                square = p.grad.square().sum()
                v = state["v"] = beta2 * state.get("v", square) + (1 - beta2) * square
                m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * p.grad
                size = (v / (1 - beta2**step)).sqrt() + group["eps"]
                p.sub_(group["lr"] * (m / (1 - beta1**step) / size + group["weight_decay"] * p))


def step(twin):
    """apex counts steps for each group and torch for each parameter, so torch's counts are set to apex's."""
    number = torch.tensor if TORCH_VERSION >= (1, 12) else int
    for group in twin.param_groups:
        trained = [p for p in group["params"] if p.grad is not None]
        group["count"] = group.get("count", 0) + 1
        for p in trained:
            state = twin.state[p]
            if isinstance(twin, (torch.optim.Adam, torch.optim.AdamW)):
                state["step"] = number(group["count"] - 1.0)
                for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
                    state.setdefault(name, torch.zeros_like(p))
            elif isinstance(twin, torch.optim.Adagrad):  # It makes state only for the groups that it starts with.
                state.setdefault("step", number(0.0))
                state.setdefault("sum", torch.zeros_like(p))
            if group.get("maximize") and "maximize" not in twin.defaults:  # An old torch lacks the option.
                p.grad.neg_()
    twin.step()
