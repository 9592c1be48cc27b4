"""Everything that differs between the supported versions of torch (1.7 and later)."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, ContextManager

import torch

TORCH_VERSION = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])

if TORCH_VERSION < (1, 7):
    raise ImportError(f"fusedops needs torch 1.7 or later, found {torch.__version__}. Run: pip install 'torch>=1.7'")


def _public_raw_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The private forms skip building Python objects, which would cost more than the launch.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

torch_compile: Callable[..., Any] | None = getattr(torch, "compile", None)


def backward_on_this_thread() -> ContextManager[Any]:
    switch = getattr(torch.autograd, "set_multithreading_enabled", None)
    return contextlib.nullcontext() if switch is None else switch(False)


def is_autocasting() -> bool:
    return bool(getattr(torch._C, "_is_any_autocast_enabled", torch.is_autocast_enabled)())


def grid_sample_backward(dy: torch.Tensor, x: torch.Tensor, grid: torch.Tensor, which: int) -> torch.Tensor:
    """The gradient for x (0) or for the grid (1), of bilinear sampling with zero padding and unaligned corners."""
    mask = [[which == 0, which == 1]] if TORCH_VERSION >= (1, 11) else []
    gradient: torch.Tensor = torch.ops.aten.grid_sampler_2d_backward(dy, x, grid, 0, 0, False, *mask)[which]
    return gradient


def compiled_architectures() -> list[str]:
    """Such as sm_90 and compute_90. The public function answers only where a GPU works."""
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)()
    return str(flags or "").split()


def bump_versions(tensors: list[torch.Tensor]) -> None:
    """Tell autograd of a write that it could not see."""
    if TORCH_VERSION >= (2, 6):
        torch.autograd.graph.increment_version(tensors)
    elif TORCH_VERSION >= (2, 1):
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
    else:
        for tensor in tensors:
            tensor.detach().as_strided([0], [1]).zero_()  # An empty view shares the counter, and launches nothing.
