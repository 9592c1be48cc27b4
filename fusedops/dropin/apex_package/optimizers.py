"""apex.optimizers."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from fusedops.optim import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from fusedops.optim._base import Group

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedMixedPrecisionLamb", "FusedNovoGrad", "FusedSGD"]


class FusedMixedPrecisionLamb(FusedLAMB):
    """LAMB that steps a float32 copy of each parameter of `reduced_precision_dtype`, kept as `master_param`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        options = (bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging)
        super().__init__(params, lr, *options, True, max_grad_norm, use_nvlamb)
        self.reduced_precision_dtype = reduced_precision_dtype
        self._setting_names += ("reduced_precision_dtype",)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("step", step)

    def _adopt(self, group: Group) -> None:
        group["step"], group["lr"] = int(group["step"]), float(group["lr"])  # apex saves tensors.

    def _master(self, p: Tensor) -> Tensor:
        """With p's gradient and state. Where p has been overwritten, the master starts again from the new value."""
        state = self.state[p]
        kept = state.get("master_param", p).float()
        state["master_param"] = torch.where(kept.to(p.dtype) == p, kept, p.float())
        master: Tensor = state["master_param"].detach()
        master.grad = None if p.grad is None else p.grad.float()
        self.state[master] = state
        return master

    def _update(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        masters = {p: self._master(p) for _, ps in work for p in ps if p.dtype is self.reduced_precision_dtype}
        try:
            super()._update([(group, [masters.get(p, p) for p in parameters]) for group, parameters in work])
        finally:
            for p, master in masters.items():
                p.copy_(master)
                del self.state[master]
