"""Removed from SciPy. Each function imports only the subpackage that it needs."""

from __future__ import annotations

from typing import Any, Callable

import numpy

dense = property(lambda matrix: matrix.toarray())


def cumtrapz(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1, initial: float | None = None) -> Any:
    """`initial` was put before the sums, and not added to them."""
    from scipy.integrate import cumulative_trapezoid

    sums = cumulative_trapezoid(y, x, dx, axis)
    return sums if initial is None else numpy.insert(sums, 0, initial, axis)


def pinv2(
    a: Any, cond: float | None = None, rcond: float | None = None, return_rank: bool = False, check_finite: bool = True
) -> Any:
    """Both limits were absolute, and -1 asked for the default."""
    from scipy.linalg import pinv

    limit = cond if rcond is None else rcond
    return pinv(a, atol=None if limit == -1 else limit, return_rank=return_rank, check_finite=check_finite)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Any:
    return numpy.tri(N, M, k, bool if dtype is None else dtype)


def cg(original: Callable[..., Any], tol: float, A: Any, b: Any, x0: Any = None, **options: Any) -> Any:
    """Without `atol`, a start whose residual was already below `tol` was returned as it was."""
    if options.get("atol") in (None, "legacy"):
        options["atol"], flat = 0.0, numpy.asarray(b).ravel()
        start = numpy.zeros_like(flat, numpy.result_type(flat, 1.0)) if x0 is None else numpy.array(x0).ravel()
        if numpy.linalg.norm(flat - A @ start) <= tol:
            return start, 0
    return original(A, b, x0, rtol=tol, **options)


def sqrtm(original: Callable[..., Any], disp: bool, A: Any, blocksize: int = 64) -> Any:
    root = original(A)
    root = root.astype(numpy.promote_types(root.dtype, numpy.float64))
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

    # Today's SciPy first makes the matrix orthogonal, unless it is told not to.
    options = {"assume_valid": True} if "assume_valid" in (Rotation.from_matrix.__doc__ or "") else {}
    return Rotation.from_matrix(dcm, **options)


def sph_harm(m: Any, n: Any, theta: Any, phi: Any) -> Any:
    from scipy.special import sph_harm_y

    order, degree = numpy.asarray(m).astype(int), numpy.asarray(n).astype(int)
    return numpy.where(abs(order) > degree, numpy.nan, sph_harm_y(degree, order, phi, theta))[()]


def binom_test(x: Any, n: int | None = None, p: float = 0.5, alternative: str = "two-sided") -> Any:
    from scipy.stats import binomtest

    counts = numpy.atleast_1d(x).astype(int)  # Two counts are the successes and the failures.
    return binomtest(counts[0], counts.sum() if len(counts) == 2 else n, p, alternative).pvalue


def median_absolute_deviation(
    x: Any, axis: int | None = 0, center: Any = numpy.median, scale: float = 1.4826, nan_policy: str = "propagate"
) -> Any:
    from scipy.stats import median_abs_deviation

    return scale * median_abs_deviation(x, axis=axis, center=center, nan_policy=nan_policy)
