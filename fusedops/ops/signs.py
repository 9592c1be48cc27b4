"""What filtered_lrelu keeps for its backward pass: two bits per upsampled element, as csrc/filtered_lrelu/signs.cuh
lays them out. The plain-PyTorch reader and writer serve the plugin where the kernels cannot run."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from fusedops.ops.arguments import ArgumentError, check_memory

_BLOCK = 16
_BLOCK_BYTES = 64
_CLIPPED, _NEGATIVE = 1, 2
_NONE, _WRITE, _READ = range(3)  # SignMode in csrc/filtered_lrelu/filtered_lrelu.h


def _shape(x: Tensor, height: int, width: int) -> tuple[int, ...]:
    return (*x.shape[:2], (height + _BLOCK - 1) // _BLOCK, (width + _BLOCK - 1) // _BLOCK, _BLOCK_BYTES)


def allocate(x: Tensor, height: int, width: int) -> Tensor:
    return x.new_empty(_shape(x, height, width), dtype=torch.uint8)


def check(signs: Tensor, x: Tensor) -> Tensor:
    """For states that come from outside. Their height and width need no check: outside them the slope is 1."""
    laid_out = signs.dtype is torch.uint8 and signs.dim() == 5 and signs.shape[4] == _BLOCK_BYTES
    if not (laid_out and signs.shape[:2] == x.shape[:2] and signs.device == x.device):
        raise ArgumentError(
            f"the signs must be those that a forward call returned for {list(x.shape[:2])} planes on {x.device}, "
            f"got {signs.dtype} {list(signs.shape)} on {signs.device}."
        )
    check_memory(signs, "the signs")
    return signs


def fields(read: Tensor | None, written: Tensor | None) -> tuple[object, ...]:
    """Signs of csrc/filtered_lrelu/filtered_lrelu.h, up to the offsets."""
    signs, mode = (read, _READ) if written is None else (written, _WRITE)
    if signs is None:
        return None, _NONE, 0, 0
    signs = signs.contiguous()
    return (signs.clone() if signs.data_ptr() % 2 else signs, mode, *signs.shape[2:4])


def record(scaled: Tensor, slope: float, clamp: float) -> Tensor:
    """The states of an upsampled image that has its gain."""
    negative = scaled < 0
    clipped = torch.where(negative, scaled * slope, scaled).abs() > clamp
    states = (negative.int() * _NEGATIVE).masked_fill(clipped, _CLIPPED)
    shape = _shape(scaled, *scaled.shape[2:])
    batch, channels, rows, columns, _ = shape
    states = functional.pad(states, [0, columns * _BLOCK - scaled.shape[3], 0, rows * _BLOCK - scaled.shape[2]])
    # Rows split into (block, r, parity) and columns into (block, half, q, parity).
    states = states.reshape(batch * channels * rows, 8, 2, columns, 2, 4, 2).permute(0, 3, 1, 5, 6, 4, 2)
    # ONNX has no shift for these.
    return (states.reshape(*shape, 4) * states.new_tensor([1, 4, 16, 64])).sum(-1).to(torch.uint8)


def replay(scaled: Tensor, signs: Tensor, offset_x: int, offset_y: int, slope: float) -> Tensor:
    """Multiply each element by the slope that its state stands for."""
    batch, channels, rows, columns, _ = signs.shape
    states = (signs[..., None] >> signs.new_tensor([0, 2, 4, 6])).reshape(
        batch * channels * rows, columns, 8, 4, 2, 2, 2
    )
    states = states.permute(0, 2, 6, 1, 5, 3, 4).reshape(batch, channels, rows * _BLOCK, columns * _BLOCK)
    states = functional.pad(states, [max(-offset_x, 0), scaled.shape[3], max(-offset_y, 0), scaled.shape[2]])
    top, left = min(max(offset_y, 0), rows * _BLOCK), min(max(offset_x, 0), columns * _BLOCK)
    states = states[:, :, top : top + scaled.shape[2], left : left + scaled.shape[3]]
    return torch.where((states & _NEGATIVE).bool(), scaled * slope, scaled).masked_fill((states & _CLIPPED).bool(), 0)
