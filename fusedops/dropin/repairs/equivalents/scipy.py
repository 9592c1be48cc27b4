"""Removed from SciPy. Each function imports only the subpackage that it needs."""

from __future__ import annotations

from typing import Any, Callable

import numpy

dense = property(lambda matrix: matrix.toarray())


def sqrtm(original: Callable[..., Any], disp: bool, A: Any, **options: Any) -> Any:
    root = original(A, **options)
    if disp:
        return root
    with numpy.errstate(all="ignore"):
        return root, numpy.linalg.norm(root @ root - A) ** 2 / numpy.linalg.norm(A)


def logm(original: Callable[..., Any], disp: bool, A: Any) -> Any:
    from scipy.linalg import expm

    log = original(A)
    return log if disp else (log, numpy.linalg.norm(expm(log) - A, 1) / numpy.linalg.norm(A, 1))


def solve(original: Callable[..., Any], sym_pos: bool, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **({**kwargs, "assume_a": "pos"} if sym_pos else kwargs))


def firwin(original: Callable[..., Any], nyq: float | None, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **(kwargs if nyq is None else {**kwargs, "fs": 2 * nyq}))


def from_dcm(dcm: Any) -> Any:
    from scipy.spatial.transform import Rotation

    return Rotation.from_matrix(dcm)


def sph_harm(m: Any, n: Any, theta: Any, phi: Any) -> Any:
    from scipy.special import sph_harm_y

    return sph_harm_y(n, m, phi, theta)


def binom_test(x: Any, n: int | None = None, p: float = 0.5, alternative: str = "two-sided") -> Any:
    from scipy.stats import binomtest

    counts = numpy.atleast_1d(x).astype(int)  # Two counts are the successes and the failures.
    return binomtest(counts[0], counts.sum() if len(counts) == 2 else n, p, alternative).pvalue


def median_absolute_deviation(
    x: Any, axis: int | None = 0, center: Any = numpy.median, scale: float = 1.4826, nan_policy: str = "propagate"
) -> Any:
    from scipy.stats import median_abs_deviation

    return scale * median_abs_deviation(x, axis=axis, center=center, nan_policy=nan_policy)
