"""Master weights: the optimizer steps a float32 copy of each 16-bit parameter of the model."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from fusedops.ops.multi_tensor import apply, rules
from fusedops.optim._base import buckets

_HALVES = (torch.float16, torch.bfloat16)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer steps, whose gradients are unscaled. Clip these, and not the model's."""
    return (p for group in optimizer.param_groups for p in group["params"])


class _Pair:
    def __init__(self, model: Tensor, value: Tensor) -> None:
        self.model = model
        self.master = torch.nn.Parameter(torch.empty_like(model, dtype=torch.float32).copy_(value.detach()))
        self.version: int | None = None  # The model parameter's version counter when the two last agreed.

    def value(self) -> Tensor:
        """The master, except where the model's parameter has been overwritten."""
        model, master = self.model.detach(), self.master.detach()
        return torch.where(master.to(model.dtype) == model, master, model.float())


# By the id of the model's parameter, which the pair keeps alive. Optimizers that share a parameter share its master.
_pairs: weakref.WeakValueDictionary[int, _Pair] = weakref.WeakValueDictionary()


class Masters:
    """Those of one optimizer, in whose groups they replace the model's parameters."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.pairs: dict[Tensor, _Pair] = {}  # By master.

    def adopt(self, exact: Mapping[Tensor, Tensor] | None = None) -> None:
        """Give a master to each trained parameter that lacks one. `exact` has values from before they were rounded."""
        for group in self._optimizer.param_groups:
            for index, p in enumerate(group["params"]):
                if p.dtype in _HALVES and p.requires_grad:
                    pair = _pairs[id(p)] = _pairs.get(id(p)) or _Pair(p, (exact or {}).get(p, p))
                    group["params"][index] = pair.master
                    self.pairs[pair.master] = pair
                    if p in self._optimizer.state:
                        self._optimizer.state[pair.master] = self._optimizer.state.pop(p)

    def in_model(self, p: Tensor) -> Tensor:
        return self.pairs[p].model if p in self.pairs else p

    def read_model(self) -> None:
        """Take over what the program has written into the model. After the first step, `.data` hides a write."""
        for pair in self.pairs.values():
            if pair.version != pair.model._version:
                pair.master.detach().copy_(pair.value())

    def write_model(self) -> None:
        for bucket in buckets(list(self.pairs)):
            apply(rules.Scale(1.0), [bucket, [self.in_model(master) for master in bucket]])
        for pair in self.pairs.values():
            pair.version = pair.model._version


def _save(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        saved = state.get(prefix + name)
        # With keep_vars, which torch.jit.trace sets, the caller wants the module's own tensors.
        if saved is not None and saved is not tensor and saved.dtype in _HALVES:
            pair = _pairs.get(id(tensor))
            state[prefix + name] = saved.float() if pair is None else pair.value()


def _load(module: torch.nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    for name, p in module._parameters.items():
        pair, saved = _pairs.get(id(p)), state.get(prefix + name)
        if pair is not None and getattr(saved, "shape", None) == pair.master.shape:
            pair.master.detach().copy_(state[prefix + name].detach())


def keep_in_state_dict(model: torch.nn.Module) -> None:
    """Make the model save float32, as under apex, and with the masters' own values, so that a resume is exact."""
    for module in model.modules():
        module._register_state_dict_hook(_save)
        module._register_load_state_dict_pre_hook(functools.partial(_load, module))
