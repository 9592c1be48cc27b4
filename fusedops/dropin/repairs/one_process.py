"""Some forks make a process group only for several GPUs, and use it in any case. Here one process needs none."""

from __future__ import annotations

import os
from typing import Any, Callable

from fusedops._wrapping import around
from fusedops.dropin import imports
from fusedops.dropin.repairs import callers


def _all_gather(tensor_list: list[Any], tensor: Any, *_: Any, **__: Any) -> None:
    (only,) = tensor_list
    only.detach().copy_(tensor.detach())


_ALONE: dict[str, Callable[..., object]] = {
    "all_gather": _all_gather,
    "barrier": lambda *_, **__: None,
    "broadcast": lambda *_, **__: None,
    "get_rank": lambda *_, **__: 0,
    "get_world_size": lambda *_, **__: 1,
}


def _call(distributed: Any, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not distributed.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1" and not kwargs.get("async_op"):
        frame = callers.caller()
        if not (callers.is_library(frame) or callers.is_guarded(frame)):
            return _ALONE[name](*args, **kwargs)
    return original(*args, **kwargs)


def _patch(distributed: Any) -> None:
    if distributed.__name__ == "torch.distributed" and distributed.is_available():
        for name in _ALONE:
            around(distributed, name, _call, distributed, name)


def start() -> None:
    imports.after("torch.distributed", _patch)
