"""Tells a fault from rounding, in samples of two lists of results."""

from __future__ import annotations

import itertools
import math
from typing import List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

_MOST_VALUES = 1 << 18
_FEWEST_VALUES = 64  # Smaller tensors are judged together, since one number may be near 0 by chance.
# A tensor that is small beside the others may be a difference of large terms, or have underflowed.
_SHARE_OF_ALL = 0.01
_MARGIN = 3  # Over what rounding the inputs does to the author's own results.


class Sample(NamedTuple):
    """It is on the host, so that the GPU holds no result while the author's code runs."""

    description: str
    values: Tensor  # Scaled to have about the tensor's norm.
    is_finite: bool


Samples = List[Optional[Sample]]


def _sample(tensor: Tensor, with_strides: bool) -> Sample:
    description = f"{tensor.dtype} {list(tensor.shape)}"
    if with_strides:
        description += f" with strides {[step for step, size in zip(tensor.stride(), tensor.shape) if size > 1]}"
    flat = (torch.view_as_real(tensor + 0) if tensor.is_complex() else tensor).detach().reshape(-1)
    step = len(flat) // _MOST_VALUES | 1  # Odd, to fall on every column.
    values = flat[::step].cpu().double() * math.sqrt(step)
    return Sample(description, values, math.isfinite(flat.sum(dtype=torch.float32)))


def sampled(tensors: Sequence[Tensor | None], with_strides: bool) -> Samples:
    return [None if tensor is None else _sample(tensor, with_strides) for tensor in tensors]


def are_finite(samples: Samples) -> bool:
    return all(sample.is_finite for sample in samples if sample is not None)


def _groups(samples: Samples) -> list[Tensor]:
    values = [sample.values for sample in samples if sample is not None]
    small = [each for each in values if len(each) < _FEWEST_VALUES]
    return [each for each in values if len(each) >= _FEWEST_VALUES] + ([torch.cat(small)] if small else [])


def _distances(first: Samples, second: Samples) -> list[float]:
    return [float((a - b).norm()) for a, b in zip(_groups(first), _groups(second))]


def difference(got: Samples, want: Samples, tolerance: float, rounded: Samples | None = None) -> str | None:
    """In words, if there is one. `want` is finite. `rounded` is the author's result for inputs with rounding errors."""
    ours, theirs = ([sample and sample.description for sample in samples] for samples in (got, want))
    for our_kind, their_kind in itertools.zip_longest(ours, theirs, fillvalue="nothing"):
        if our_kind != their_kind:
            return f"{our_kind} in place of {their_kind}"
    if not are_finite(got):
        return "values that are not finite"
    sizes = [float(group.norm()) for group in _groups(want)]
    floor = _SHARE_OF_ALL * math.sqrt(sum(size * size for size in sizes))
    sensitivities = _distances(rounded, want) if rounded else [0.0] * len(sizes)
    for error, size, sensitivity in zip(_distances(got, want), sizes, sensitivities):
        if error > tolerance * (size + floor) and not error <= _MARGIN * sensitivity:
            return f"a relative error of {error / size:.2g}" if size else "numbers in place of zeros"
    return None
