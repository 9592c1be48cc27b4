"""apex.parallel.

torch's DistributedDataParallel needs each backward pass to follow one forward pass of the wrapper, and to reach every
parameter. Programs written for apex's do neither, so this one reduces whatever a backward pass has reached, at its end.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor, distributed

from fusedops._compat import after_accumulating, after_backward
from fusedops.dropin.apex_package.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from fusedops.dropin.apex_package.wrappers import LARC

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "flat_dist_call",
]

ReduceOp = getattr(distributed, "ReduceOp", None)
_MESSAGE_SIZE = 10_000_000  # Elements. It bounds the memory of a joined copy.


@torch.no_grad()
def _in_messages(tensors: Iterable[Tensor], call: Callable[[Tensor], Any], limit: int = _MESSAGE_SIZE) -> None:
    """Let `call` change joined copies of the tensors in place, and write the results back."""
    messages: dict[object, list[Tensor]] = {}
    position = 0
    for tensor in tensors:
        messages.setdefault((tensor.device, tensor.dtype, position // limit), []).append(tensor)
        position += tensor.numel()
    for message in messages.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in message])
        call(joined)
        for tensor, part in zip(message, joined.split([tensor.numel() for tensor in message])):
            tensor.copy_(part.view(tensor.shape))


def flat_dist_call(tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Any = None) -> None:
    """As in apex, `all_reduce` gives the mean."""

    def send(joined: Tensor) -> None:
        call(joined, *extra_args or ())
        if call is distributed.all_reduce:
            joined /= distributed.get_world_size()

    _in_messages(tensors, send)


def _broadcast(module: torch.nn.Module) -> None:
    flat_dist_call(module.parameters(), distributed.broadcast, [0])


def _leaves(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for item in value or () for tensor in _leaves(item)]


class Reducer:
    """Averages a module's gradients, or some tensors, whenever `reduce` is called."""

    def __init__(self, module_or_grads_list: Any) -> None:
        self.module = module_or_grads_list if isinstance(module_or_grads_list, torch.nn.Module) else None
        if self.module is None:
            self.grads = _leaves(module_or_grads_list)
        else:
            _broadcast(self.module)

    def reduce(self) -> None:
        tensors = self.grads if self.module is None else _leaves([p.grad for p in self.module.parameters()])
        flat_dist_call(tensors, distributed.all_reduce)


def _reached(wrapper: Callable[[], DistributedDataParallel | None], index: int, *_: object) -> None:
    alive = wrapper()
    if alive is not None and alive._is_reducing:
        alive._pending.add(index)
        after_backward(alive._reduce)  # Queued every time, since a pass that raises drops what it has queued.


class DistributedDataParallel(torch.nn.Module):
    """Starts every rank from rank 0's parameters, and averages the gradients. Buffers stay each rank's own.

    The arguments that tune how apex overlaps messages with the backward pass change no result, and are not used.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        message_size: int = _MESSAGE_SIZE,
        delay_allreduce: bool = False,
        shared_param: object = None,
        allreduce_trigger_params: object = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: object = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: object = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if retain_allreduce_buffers or allreduce_communicators:
            raise ValueError(
                "fusedops' apex has neither retain_allreduce_buffers nor allreduce_communicators. Leave them out."
            )
        self.module, self.message_size, self.allreduce_always_fp32 = module, message_size, allreduce_always_fp32
        self.gradient_average, self.gradient_predivide_factor = gradient_average, gradient_predivide_factor
        self._is_reducing = True
        self._pending: set[int] = set()  # Places in `parameters()` that the running backward pass has reached.
        self._hooks: dict[Tensor, object] = {}
        _broadcast(module)
        self._watch()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": {}}

    def enable_allreduce(self) -> None:
        self._is_reducing = True

    def disable_allreduce(self) -> None:
        self._is_reducing = False

    def _watch(self) -> None:
        for index, p in enumerate(self.parameters()):
            if p.requires_grad and p not in self._hooks:
                self._hooks[p] = after_accumulating(p, functools.partial(_reached, weakref.ref(self), index))

    def _average(self, joined: Tensor) -> None:
        total = joined.float() if self.allreduce_always_fp32 else joined
        distributed.all_reduce(total.div_(self.gradient_predivide_factor))
        if self.gradient_average:
            total *= self.gradient_predivide_factor / distributed.get_world_size()
        joined.copy_(total)

    def _reduce(self) -> None:
        """Ranks may have reached different parameters, so they first agree on those that have a gradient anywhere."""
        if not self._pending:
            return
        parameters = list(self.parameters())
        # A gradient that was added up while reducing was off must be sent too. A sum must not be sent twice.
        own = [at in self._pending or (self.gradient_average and p.grad is not None) for at, p in enumerate(parameters)]
        self._pending.clear()
        anywhere = parameters[0].new_tensor(own, dtype=torch.int32)
        distributed.all_reduce(anywhere)
        gradients = []
        for p, is_used in zip(parameters, anywhere.tolist()):
            if is_used:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                gradients.append(p.grad)
        _in_messages(gradients, self._average, max(self.message_size, 1))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._watch()  # A frozen parameter may be trained by now.
        return self.module(*inputs, **kwargs)
