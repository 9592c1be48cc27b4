"""Removed from NumPy."""

from __future__ import annotations

from typing import Any

import numpy

NINF, PZERO, NZERO = -numpy.inf, 0.0, -0.0


def alen(a: Any) -> int:
    try:
        return len(a)
    except TypeError:
        return 1


def asfarray(a: Any, dtype: Any = numpy.float64) -> Any:
    return numpy.asarray(a, dtype if numpy.issubdtype(dtype, numpy.inexact) else numpy.float64)


def asscalar(a: Any) -> Any:
    return a.item()


def in1d(ar1: Any, ar2: Any, *args: Any, **kwargs: Any) -> Any:
    return numpy.isin(ar1, ar2, *args, **kwargs).ravel()


def msort(a: Any) -> Any:
    return numpy.sort(a, axis=0)
