"""The random numbers of one call, which are drawn once and can then be used again.

A call may be computed more than once: for a derivative, for a check, or as written after a failure. Winding torch's
generator back for that would repeat the numbers that other threads have drawn meanwhile. A graph takes the numbers as
inputs, so it has no random state either.
"""

from __future__ import annotations

import dataclasses
from types import FunctionType
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops import _compat


class Draw(NamedTuple):
    distribution: Callable[..., Tensor]  # It is called as torch.randn is.
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


@dataclasses.dataclass(frozen=True)
class _Dropout:
    """torch's mask depends on the layout and the dtype of the tensor that it is for."""

    p: float
    strides: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self, shape: Sequence[int], device: torch.device, generator: torch.Generator | None) -> Tensor:
        blank = torch.empty_strided(shape, self.strides, dtype=self.dtype, device=device)
        if generator is None:
            return _compat.dropout_mask(blank, self.p)
        return blank.float().uniform_(generator=generator) >= self.p  # torch's dropout takes no generator.


class Draws:
    def __init__(self, device: torch.device, generator: torch.Generator | None = None) -> None:
        self.device, self._generator = device, generator
        self.tensors: list[Tensor] = []
        self.kinds: list[Draw] = []
        self._taken = 0

    def again(self, tensors: Sequence[Tensor] | None = None) -> Draws:
        """It gives the same numbers from the start, or those in `tensors`, and then new ones."""
        repeat = Draws(self.device, self._generator)
        repeat.tensors, repeat.kinds = list(self.tensors if tensors is None else tensors), list(self.kinds)
        return repeat

    def once(self, rows: slice | None = None, batch: int = 0) -> Draws:
        """The numbers that its own generator is about to give, or these rows of them, for a call that is not repeated.
        Like the author's code, it does not keep them."""
        assert self._generator is not None
        generator = torch.Generator(self.device)
        generator.set_state(self._generator.get_state())
        return _Unkept(self.device, generator, rows, batch)

    def take(self, draw: Draw) -> Tensor:
        if self._taken == len(self.tensors):
            self.tensors.append(draw.distribution(draw.shape, device=self.device, generator=self._generator))
            self.kinds.append(draw)
        self._taken += 1
        return self.tensors[self._taken - 1]

    def randn(self, *shape: Any, device: torch.device | None = None) -> Tensor:
        return self.take(Draw(torch.randn, _as_tuple(shape)))

    def rand(self, *shape: Any, device: torch.device | None = None) -> Tensor:
        return self.take(Draw(torch.rand, _as_tuple(shape)))

    def dropout_mask(self, p: float, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.take(Draw(_Dropout(p, tuple(strides), dtype), tuple(shape), torch.bool))


class _Unkept(Draws):
    def __init__(self, device: torch.device, generator: torch.Generator, rows: slice | None, batch: int) -> None:
        super().__init__(device, generator)
        self._rows, self._batch = rows, batch

    def take(self, draw: Draw) -> Tensor:
        if self._rows is None:
            return draw.distribution(draw.shape, device=self.device, generator=self._generator)
        whole = draw.distribution((self._batch, *draw.shape[1:]), device=self.device, generator=self._generator)
        return whole[self._rows].clone()


def _as_tuple(shape: tuple[Any, ...]) -> tuple[int, ...]:
    return shape if isinstance(shape[0], int) else tuple(shape[0])


class DrawingTorch:
    """Stands for the module `torch` in an author's method."""

    def __init__(self, draws: Draws) -> None:
        self.randn, self.rand = draws.randn, draws.rand

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def with_globals(function: FunctionType, **names: object) -> Callable[..., Any]:
    """The same code, for which these global names mean something else."""
    return FunctionType(function.__code__, {**function.__globals__, **names}, argdefs=function.__defaults__)


def with_our_torch(function: FunctionType, draws: Draws) -> Callable[..., Any]:
    return with_globals(function, torch=DrawingTorch(draws))
