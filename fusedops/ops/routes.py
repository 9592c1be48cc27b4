"""Decides, for every op alike, which way a call takes."""

from __future__ import annotations

import contextlib
import enum
import threading
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops import _compat, _native, _settings
from fusedops._log import warn
from fusedops.ops.arguments import ArgumentError

_settings.check_switches()


class Way(enum.Enum):
    KERNEL = "the kernel"
    # torch.compile, fake tensors and dispatch modes cannot see a launch, so they get one wrapped in torch.ops.fusedops.
    OPERATOR = "a torch operator round the kernel"
    # For whatever has to see, differentiate or store each step: the op's reference, as ordinary torch ops.
    STANDARD_OPS = "standard operators"
    # For a device that the kernels do not run on: the reference again, standing in for the kernel.
    REFERENCE = "plain PyTorch"


class Route(NamedTuple):
    way: Way
    reason: str = ""
    is_fallback: bool = False  # The tensor is on an NVIDIA GPU, so the user expects the kernel.


TO_KERNEL = Route(Way.KERNEL)


class _Thread(threading.local):
    ignores_modes = False


_thread = _Thread()


@contextlib.contextmanager
def past_dispatch_modes() -> Iterator[None]:
    """For the recorder of a tape, which is a dispatch mode that hears of launches in another way."""
    _thread.ignores_modes = True
    try:
        yield
    finally:
        _thread.ignores_modes = False


def tensors_among(arguments: Sequence[Any]) -> list[Tensor]:
    return [value for value in arguments if isinstance(value, Tensor)]


def needs_gradient(tensors: Iterable[Any]) -> bool:
    for tensor in tensors if torch.is_grad_enabled() else ():  # noqa: SIM110 - any() would add half a microsecond.
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def _is_foreign(x: Tensor) -> bool:
    """A subclass, such as a distributed tensor, that has rules for standard ops but not for ours."""
    return _compat.intercepts_ops(x) and not (
        _compat.HAS_CUSTOM_OPS and type(x).__module__.startswith("torch._subclasses")
    )


def _are_in_memory(tensors: Sequence[Tensor]) -> bool:
    """Autograd can hand a backward pass a negated view or a symbolic zero, whatever the forward pass was given."""
    return (
        all(map(_compat.has_storage, tensors))
        and not any(map(_compat.is_negated, tensors))
        and not any(map(_compat.is_symbolic_zero, tensors))
    )


def route(
    tensors: Sequence[Tensor], *, impl: str = "cuda", trains_filter: bool = False, in_operator: bool = False
) -> Route:
    """The way for a call on these tensors, whose first is the input, and the reason if it is not the kernel.

    `in_operator` is for the body of one of our own operators, which runs below everything that watches torch's ops.
    """
    if impl != "cuda":
        if impl != "ref":
            raise ArgumentError(f"impl must be 'cuda' or 'ref', got {impl!r}.")
        return Route(Way.STANDARD_OPS, "impl='ref' asks for it")
    if _compat.is_dynamo_tracing():
        if _compat.HAS_CUSTOM_OPS and not _compat.is_exporting():
            return Route(Way.OPERATOR, "torch.compile is tracing")
        return Route(Way.STANDARD_OPS, "an export must run without fusedops, or this torch has no custom operators")
    is_watched = False
    if not in_operator:
        has_mode = _compat.has_dispatch_mode() and not _thread.ignores_modes
        is_watched = bool(has_mode) or any(map(_compat.intercepts_ops, tensors))
        if _compat.is_transforming():
            return Route(Way.STANDARD_OPS, "a trace, torch.func or a forward-mode derivative needs each op's own rule")
        if has_mode and (not _compat.HAS_CUSTOM_OPS or _compat.is_exporting()):
            return Route(Way.STANDARD_OPS, "an export must run without fusedops, or this torch has no custom operators")
        if any(map(_is_foreign, tensors)) if is_watched else not _are_in_memory(tensors):
            return Route(Way.STANDARD_OPS, "a tensor does not keep its values in memory of its own")
    if trains_filter:
        return Route(Way.STANDARD_OPS, "the kernels have no gradient for a filter")
    if not _native.serves(tensors[0]):
        obstacle = _native.obstacle(tensors[0])
        return Route(Way.REFERENCE, obstacle or "the tensor is not on an NVIDIA GPU", obstacle is not None)
    return Route(Way.OPERATOR, "a dispatch mode or a fake tensor is watching") if is_watched else TO_KERNEL


def report(taken: Route) -> Way:
    """Say, once for each reason, that a tensor on an NVIDIA GPU is taking the slow way. Returns the way."""
    if taken.is_fallback:
        if _settings.STRICT.is_on():
            raise RuntimeError(
                f"fusedops cannot use its kernels, and FUSEDOPS_STRICT forbids the slow path: {taken.reason}"
            )
        warn(f"fusedops is using plain PyTorch, which is slower: {taken.reason}")
    return taken.way


def reaches_kernel(arguments: Sequence[Any], impl: str = "cuda") -> bool:
    return report(route(tensors_among(arguments), impl=impl)) is Way.KERNEL


def takes_kernel(arguments: Sequence[Any], impl: str = "cuda") -> bool:
    """For an op whose kernel has no gradient and no operator, and which is otherwise a chain of other ops."""
    return reaches_kernel(arguments, impl) and not needs_gradient(arguments)
