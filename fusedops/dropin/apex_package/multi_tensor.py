"""apex.multi_tensor_apply and apex.contrib.clip_grad."""

from __future__ import annotations

from typing import Any, Callable

from fusedops.optim import clip_grad_norm_

__all__ = ["MultiTensorApply", "clip_grad_norm_", "multi_tensor_applier"]


class MultiTensorApply:
    """Calls a function of amp_C with a chunk size before its other arguments."""

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)
