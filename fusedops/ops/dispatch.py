"""Chooses, for every op alike, between its kernel, a torch operator that wraps the kernel, and plain PyTorch.

An ordinary call launches the kernel. torch.compile, fake tensors and dispatch modes cannot see a launch, and get an
operator in `torch.ops.fusedops`. Exports and traces must run without us, and torch.func and forward-mode derivatives
need rules that every standard op already has, so those get plain PyTorch.

Each function here takes a tensor first, and last a named tuple of numbers that an operator has as separate arguments.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable, Optional, Sequence, Tuple, cast

import torch
from torch import Tensor

from fusedops import _compat, _native
from fusedops._compat import has_dispatch_mode, is_dynamo_tracing, is_watched
from fusedops.ops.arguments import ArgumentError, check_storage
from fusedops.ops.replay import Function, remembered, replayed

Results = Tuple[Tensor, Optional[Tensor]]  # Of a kernel that may have a second result.
Extent = int  # Marks a number that follows from a tensor's size, and so may be symbolic.

_SCHEMA_TYPES = {"int": "int", "Extent": "SymInt", "float": "float", "bool": "bool"}
_library: Any = torch.library.Library("fusedops", "FRAGMENT") if _compat.HAS_CUSTOM_OPS else None

# Under a trace, sizes are tensors, and each check on one would warn that the trace does not record the check.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fusedops\.")


def _define(name: str, operands: str, settings: Any, returns: str) -> Any:
    kinds = {field: getattr(kind, "__forward_arg__", kind) for field, kind in settings.__annotations__.items()}
    numbers = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in kinds.items())
    # A result's layout follows its input's, so a compiler must not change that.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    _library.define(f"{name}({operands}, {numbers}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag, strides))
    return getattr(torch.ops.fusedops, name).default


def _gathered(flat: Sequence[Any], settings: Any) -> tuple[Any, ...]:
    count = len(settings._fields)
    return (*flat[:-count], settings(*flat[-count:]))


def _needs_standard_ops() -> bool:
    return bool(_compat.is_transforming() or (has_dispatch_mode() and (_library is None or _compat.is_exporting())))


def _is_foreign(x: Tensor) -> bool:
    """Such as a distributed tensor, which has rules for standard ops but not for ours."""
    return _compat.intercepts_ops(x) and (_library is None or not type(x).__module__.startswith("torch._subclasses"))


def _is_in_memory(x: Tensor) -> bool:
    """Autograd can hand a backward pass tensors that are not, whatever the forward pass was given."""
    return _compat.has_storage(x) and not _compat.is_negated(x) and not _compat.is_symbolic_zero(x)


def _needs_gradient(tensors: tuple[Any, ...]) -> bool:
    for tensor in tensors if torch.is_grad_enabled() else ():  # noqa: SIM110 - any() would add half a microsecond.
        if getattr(tensor, "requires_grad", False):
            return True
    return False


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def kernel(
    name: str,
    operands: str,
    settings: Any,
    results: int,
    launch: Function,
    reference: Function,
    allocate: Function,
    fits: Callable[..., bool],
) -> Function:
    """Return a function for any device and without autograd, from three with the same arguments and `results`.

    `allocate` makes results just like those of `launch`. Results after the first may be None.
    Callers explain bad arguments. `fits` only keeps a direct call of an operator from leaving its tensors' memory.
    """
    repeating = replayed(operands.count("Tensor"))

    def compute(*arguments: Any) -> Any:
        x = arguments[0]
        if (
            x.dtype not in _native.DTYPES
            or any(t.device != x.device for t in arguments if isinstance(t, Tensor))
            or not fits(*arguments)
        ):
            raise ArgumentError(f"{name} got tensors that do not fit together. Call the op's function in fusedops.")
        for tensor in arguments:  # Autograd's saved tensors and gradients have met no other check.
            if isinstance(tensor, Tensor):
                check_storage(tensor, f"each tensor of {name}")
        if _native.serves(x):
            return launch(*arguments)
        with torch.no_grad(), _compat.without_autocast(x):
            outputs = allocate(*arguments)
            for output, value in zip(_listed(outputs), _listed(reference(*arguments))):
                if output is not None:
                    output.copy_(value)
        return outputs

    def as_operator(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            made = function(*_gathered(flat, settings))
            # An operator cannot return None, so an empty tensor of booleans stands for it.
            return (
                made
                if results == 1
                else tuple(flat[0].new_empty(0, dtype=torch.bool) if t is None else t for t in made)
            )

        return call

    operator = None
    if _library is not None:
        operator = _define(
            name, operands, settings, "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        )
        _library.impl(name, as_operator(repeating(compute)), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(operator, as_operator(allocate), lib=_library)

    def evaluate(*arguments: Any) -> Any:
        if is_dynamo_tracing():
            standard, hidden = operator is None or _compat.is_exporting(), True
        else:
            tensors = [value for value in arguments if isinstance(value, Tensor)]
            hidden = bool(has_dispatch_mode()) or any(map(_compat.intercepts_ops, tensors))
            standard = (
                _needs_standard_ops()
                or any(map(_is_foreign, tensors))
                or not (hidden or all(map(_is_in_memory, tensors)))
            )
        if standard or (hidden and operator is None):
            with _compat.without_autocast(arguments[0]):
                return reference(*arguments)
        if operator is None or not hidden:
            return compute(*arguments)
        made = operator(*arguments[:-1], *arguments[-1])
        return made if results == 1 else tuple(None if t.dtype is torch.bool else t for t in made)

    return cast(Function, repeating(evaluate))


def differentiable(
    name: str,
    operands: str,
    settings: Any,
    prepare: Callable[..., tuple[Any, ...]],
    without_autograd: Callable[..., Tensor],
    with_autograd: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    filters: slice | None = None,
) -> Callable[..., Tensor]:
    """Return a function of `impl` and then the arguments of `prepare`, which autograd can follow.

    `prepare` takes the tensors first, checks everything, and returns the arguments of the other three.
    `with_autograd` has no gradient for those in `filters`, so `reference` is used if one of them needs it.
    """
    tensors = operands.count("Tensor")

    def in_standard_ops(arguments: tuple[Any, ...]) -> Tensor:
        with _compat.without_autocast(arguments[0]):
            return reference(*arguments)

    def choose(arguments: tuple[Any, ...], watched: object = True) -> Tensor:
        x = arguments[0]
        if (watched and _needs_standard_ops()) or (type(x) is not Tensor and _is_foreign(x)) or not _native.serves(x):
            return in_standard_ops(arguments)
        if not _needs_gradient(arguments[:tensors]):
            return without_autograd(*arguments)
        if filters and _needs_gradient(arguments[filters]):
            return in_standard_ops(arguments)
        return with_autograd(*arguments)

    checked = remembered(prepare, tensors)

    def eager(*given: Any) -> Tensor:
        return choose(prepare(*given)) if is_watched() else choose(checked(given), False)

    replaying = replayed(tensors)(eager)

    operator = None
    if _library is not None:
        # The compiler's front end sees this one operator. Its back end traces through it, and through its gradient.
        operator = _define(name, operands, settings, "Tensor")
        _library.impl(name, lambda *flat: choose(_gathered(flat, settings)), "CompositeImplicitAutograd")

    def call(impl: str, *given: Any) -> Tensor:
        if impl == "cuda" and not is_dynamo_tracing():
            return eager(*given) if _needs_gradient(given[:tensors]) else replaying(*given)
        if impl not in ("cuda", "ref"):
            raise ArgumentError(f"impl must be 'cuda' or 'ref', got {impl!r}.")
        arguments = prepare(*given)
        if impl == "ref" or operator is None or _compat.is_exporting():
            return in_standard_ops(arguments)
        y: Tensor = operator(*arguments[:-1], *arguments[-1])
        return y

    return call
