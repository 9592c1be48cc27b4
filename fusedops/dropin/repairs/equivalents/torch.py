"""Removed from torch. The old Fourier transforms hold a complex number as a last axis of size 2."""

from __future__ import annotations

import itertools
import operator
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

STRING_CLASSES = (str, bytes)


class _Solution(NamedTuple):
    solution: Tensor
    LU: Tensor


def rfft(input: Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True) -> Tensor:
    transform = torch.fft.rfftn if onesided else torch.fft.fftn
    return torch.view_as_real(transform(input, dim=list(range(-signal_ndim, 0)), norm="ortho" if normalized else None))


def irfft(
    input: Tensor,
    signal_ndim: int,
    normalized: bool = False,
    onesided: bool = True,
    signal_sizes: Sequence[int] | None = None,
) -> Tensor:
    spectrum = torch.complex(input[..., 0], input[..., 1])
    *others, last = spectrum.shape[-signal_ndim:]
    sizes = list(signal_sizes or (*others, 2 * last - 1 if onesided else last))  # Today's default is the even size.
    signal: Tensor = torch.fft.irfftn(spectrum, sizes, list(range(-signal_ndim, 0)), "ortho" if normalized else None)
    return signal


def cholesky(input: Tensor, upper: bool = False) -> Any:
    return torch.linalg.cholesky(input, upper=upper)


def matrix_rank(input: Tensor, tol: float | None = None, symmetric: bool = False) -> Any:
    """It read the upper triangle of a symmetric matrix, and today's reads the lower."""
    return torch.linalg.matrix_rank(input.mT if symmetric else input, atol=tol, hermitian=symmetric)


def qr(input: Tensor, some: bool = True) -> Any:
    return torch.linalg.qr(input, "reduced" if some else "complete")


def solve(input: Tensor, A: Tensor) -> _Solution:
    """`input` is always a matrix. Today's takes it for a batch of vectors if its shape allows."""
    batch = torch.broadcast_shapes(input.shape[:-2], A.shape[:-2])
    input, A = (tensor.expand(*batch, -1, -1) for tensor in (input, A))
    return _Solution(torch.linalg.solve(A, input), torch.linalg.lu_factor(A).LU)


def symeig(input: Tensor, eigenvectors: bool = False, upper: bool = True) -> Any:
    found = torch.linalg.eigh(input, "U" if upper else "L")
    return found if eigenvectors else type(found)((found.eigenvalues, input.new_empty(0)))


def accumulate(iterable: Iterable[Any], fn: Callable[[Any, Any], Any] = operator.add) -> Iterable[Any]:
    return itertools.accumulate(iterable, fn)


def zero_gradients(x: Any) -> None:
    if isinstance(x, Tensor):
        if x.grad is not None:
            x.grad.detach_().zero_()
    elif isinstance(x, Iterable):
        for item in x:
            zero_gradients(item)


def profile(original: Callable[..., None], use_cuda: bool, *args: Any, **kwargs: Any) -> None:
    original(*args, **{"use_device": "cuda" if use_cuda else None, **kwargs})
