"""apex.fp16_utils.FP16_Optimizer."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from fusedops.dropin.apex_package.masters import Masters, master_params
from fusedops.dropin.apex_package.scaling import LossScaler, Move
from fusedops.dropin.apex_package.wrappers import OptimizerWrapper
from fusedops.optim import clip_grad_norm_


class FP16_Optimizer(OptimizerWrapper):
    """Master weights and a loss scale round an optimizer. Call its `backward(loss)` in place of the loss's own."""

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.optimizer, self.verbose, self.overflow = init_optimizer, verbose, False
        self.loss_scaler = LossScaler("dynamic" if dynamic_loss_scale else static_loss_scale, **dynamic_loss_args or {})
        self._masters = Masters(init_optimizer)
        self._masters.adopt()
        if init_optimizer.state:
            init_optimizer.load_state_dict(init_optimizer.state_dict())  # torch casts the state to float32.

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return [[p for p in group["params"] if p in self._masters.pairs] for group in self.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._masters.adopt()

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        for stepped in master_params(self):
            for p in {stepped, self._masters.in_model(stepped)}:
                p.grad = None if set_grads_to_None or p.grad is None else p.grad.detach().zero_()

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """To add up several losses, pass update_master_grads=False for all but the last."""
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        moves: list[Move] = []
        for p in master_params(self):
            scaled = self._masters.in_model(p).grad
            if scaled is not None:
                p.grad = torch.empty_like(p) if p.grad is None else p.grad
                moves.append((scaled, None, p.grad))
        self.loss_scaler.unscale_into(moves)
        self.overflow = self.loss_scaler.update_scale()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        return -1 if self.overflow else clip_grad_norm_(master_params(self), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Any]] | None:
        return None if self.overflow else [[p.grad for p in group["params"]] for group in self.param_groups]

    def _until_finite(self, closure: Callable[[], Any]) -> Any:
        self._masters.write_model()  # L-BFGS moves the masters between two calls.
        while True:
            loss = closure()
            if not self.overflow:
                return loss
            if self.loss_scale <= max(self.loss_scaler._min_loss_scale or 0, 2.0**-24):
                raise RuntimeError(f"The closure's gradients are not finite even at loss scale {self.loss_scale}.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.overflow and closure is None:
            if self.verbose:
                print(f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}")
            return None
        self._masters.read_model()
        result = self.optimizer.step(*([lambda: self._until_finite(closure)] if closure else []))
        self._masters.write_model()
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        scaler = state_dict["loss_scaler"]  # apex saves the object itself.
        self.loss_scaler.load_state_dict(scaler if isinstance(scaler, dict) else vars(scaler))
        self.overflow = state_dict["overflow"]
        for masters, saved in zip(self.fp32_from_fp16_groups, state_dict["fp32_from_fp16"]):
            for master, value in zip(masters, saved):
                master.detach().copy_(value.detach())
        self._masters.write_model()
