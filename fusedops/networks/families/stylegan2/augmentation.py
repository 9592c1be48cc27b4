"""A step for NVIDIA's augmentation pipeline.

Its method spends hundreds of tiny launches on drawing two matrices for each image, and waits for the GPU in between to
learn how far to pad. Here it runs on a stand-in for the images, which only notes what is done to them. That run never
waits, so it can be a CUDA graph. The few operations that it noted are then carried out.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops.networks import modes
from fusedops.networks.draws import DrawingTorch, with_globals
from fusedops.networks.methods import Arguments
from fusedops.networks.twins import Twin, function_of
from fusedops.ops.filters import downsample2d, upsample2d


class _Images:
    """After padding, the height and width are tensors."""

    ndim = 4

    def __init__(self, shape: Sequence[Any], device: torch.device) -> None:
        self.shape, self.device = tuple(shape), device
        self.noted: list[tuple[Any, ...]] = []  # Each is a function of the images, and its further arguments.

    def then(self, *operation: Any, size: Sequence[Any] | None = None) -> _Images:
        self.noted.append(operation)
        self.shape = (*self.shape[:2], *(self.shape[2:] if size is None else size))
        return self

    def reshape(self, shape: Sequence[int]) -> _Images:
        return self.then(torch.reshape, shape)

    def __add__(self, other: Tensor) -> _Images:
        return self.then(torch.add, other)

    def __mul__(self, other: Tensor) -> _Images:
        return self.then(torch.mul, other)

    def __rmatmul__(self, other: Tensor) -> _Images:
        return self.then(lambda x, matrices: matrices @ x, other)


def _pad(input: _Images, pad: Sequence[Tensor], mode: str) -> _Images:
    size = input.shape[2] + pad[2] + pad[3], input.shape[3] + pad[0] + pad[1]
    return input.then(lambda x, sides: functional.pad(x, sides.tolist(), mode), torch.stack(list(pad)), size=size)


def _upsample(x: _Images, f: Tensor, up: int) -> _Images:
    return x.then(upsample2d, f, up, size=[side * up for side in x.shape[2:]])


def _downsample(x: _Images, f: Tensor, down: int, padding: int, flip_filter: bool) -> _Images:
    return x.then(downsample2d, f, down, padding, flip_filter)


def _grid_terms(theta: Tensor, size: Sequence[int], align_corners: bool) -> tuple[Tensor, Tensor]:
    """A row and a column, whose sum is torch's affine grid. torch finds that by a slow matrix product."""
    assert not align_corners
    down, across = (torch.linspace(1 / n - 1, 1 - 1 / n, n, dtype=theta.dtype, device=theta.device) for n in size[2:])
    along_x, along_y, shift = theta[:, None, None].unbind(4)
    return torch.addcmul(shift, across[:, None], along_x), down[:, None, None] * along_y


class _Torch(DrawingTorch):
    Tensor, nn = _Images, SimpleNamespace(functional=SimpleNamespace(pad=_pad, affine_grid=_grid_terms))


def note_operations(pipe: Twin, images: Tensor, debug_percentile: None = None) -> list[tuple[Any, ...]]:
    method = function_of(pipe)
    gradfix = method.__globals__["grid_sample_gradfix"]

    def grid_sample(x: _Images, terms: tuple[Tensor, Tensor]) -> _Images:
        return x.then(lambda images, row, column: gradfix.grid_sample(images, row + column), *terms)

    stand_in = _Images(images.shape, images.device)
    with_globals(
        method,
        torch=_Torch(modes.current().draws),
        grid_sample_gradfix=SimpleNamespace(grid_sample=grid_sample),
        upfirdn2d=SimpleNamespace(upsample2d=_upsample, downsample2d=_downsample),
    )(pipe, stand_in)
    return stand_in.noted


def carry_out(noted: list[tuple[Any, ...]], images: Tensor) -> Tensor:
    for operation, *others in noted:
        images = operation(images, *others)
    return images


def obstacle(pipe: Twin, arguments: Arguments) -> str | None:
    images = arguments["images"]
    if max(pipe.imgfilter, pipe.noise, pipe.cutout) > 0:
        return "its filters, noise and cutout have no fused form"
    if arguments.get("debug_percentile") is not None:
        return "it has a debug_percentile"
    is_plain = images.dim() == 4 and images.numel() and images.dtype is torch.float32
    return None if is_plain else "its images are not a batch in float32"
