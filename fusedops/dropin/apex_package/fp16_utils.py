"""apex.fp16_utils: mixed precision by hand."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from fusedops.dropin.apex_package.casts import convert
from fusedops.dropin.apex_package.fp16_optimizer import FP16_Optimizer
from fusedops.optim import clip_grad_norm_ as clip_grad_norm

__all__ = [
    "BN_convert_float",
    "DynamicLossScaler",
    "FP16Model",
    "FP16_Optimizer",
    "LossScaler",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


def _stays_float(module: Module) -> bool:
    """cuDNN's batch norm takes float16 data with float32 weights."""
    return isinstance(module, _BatchNorm) and module.affine


def convert_module(module: Module, dtype: torch.dtype) -> None:
    """Cast the module's own tensors in place, and not those of its children."""
    parameters = list(module.parameters(recurse=False))
    for tensor in (*parameters, *(p.grad for p in parameters), *module.buffers(recurse=False)):
        if tensor is not None:
            tensor.data = convert(tensor.data, dtype)
    if isinstance(module, torch.nn.RNNBase):
        module.flatten_parameters()


def convert_network(network: Module, dtype: torch.dtype) -> Module:
    for module in network.modules():
        if not _stays_float(module):
            convert_module(module, dtype)
    return network


def BN_convert_float(module: Module) -> Module:
    for norm in filter(_stays_float, module.modules()):
        norm.float()
    return module


class tofp16(Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.half()


def network_to_half(network: Module) -> Module:
    return torch.nn.Sequential(tofp16(), convert_network(network, torch.float16))


class FP16Model(Module):
    def __init__(self, network: Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*convert(inputs, torch.float16))


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in tensors])


def prep_param_lists(model: Module, flat_master: bool = False) -> tuple[list[Any], list[Any]]:
    """The trained parameters, and float32 copies of them: one each, or with `flat_master` one for all."""
    trained = [p for p in model.parameters() if p.requires_grad]
    copies = [_joined(trained)] if flat_master else [p.detach().to(torch.float32, copy=True) for p in trained]
    return trained, [torch.nn.Parameter(copy) for copy in copies]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        master_params[0].grad = _joined(torch.zeros_like(p) if p.grad is None else p.grad for p in model_params)
        return
    for p, master in zip(model_params, master_params):
        master.grad = None if p.grad is None else p.grad.detach().to(master.dtype, copy=True)


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    values = master_params[0].split([p.numel() for p in model_params]) if flat_master else master_params
    for p, value in zip(model_params, values):
        p.data.copy_(value.detach().view(p.shape))


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class LossScaler:
    """A fixed scale, for a program that unscales its gradients itself."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """A fixed scale stays as it is."""

    def scale_gradient(self, module: Module, grad_in: Iterable[Tensor], grad_out: object) -> tuple[Tensor, ...]:
        return tuple(gradient * self.cur_scale for gradient in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.cur_scale).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """Falls at an overflow, though not below 1, and rises every `scale_window` steps after the last one."""

    def __init__(self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    @staticmethod
    def _has_inf_or_nan(x: Tensor) -> bool:
        return not x.isfinite().all()

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return any(self._has_inf_or_nan(p.grad) for p in params if p.grad is not None)

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.last_overflow_iter = self.cur_iter
        good_steps, self.cur_iter = self.cur_iter - self.last_overflow_iter, self.cur_iter + 1
        if good_steps % self.scale_window == 0:
            self.cur_scale = (
                self.cur_scale * self.scale_factor if good_steps else max(1, self.cur_scale / self.scale_factor)
            )
