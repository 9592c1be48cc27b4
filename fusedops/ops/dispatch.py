"""Turns the record that describes an op into the functions that call it. routes.py chooses the way of each call.

An op has up to two entries. `kernel_entry` takes the kernel's own arguments and knows no autograd; gradients and the
drop-in's plugins call it. `public_entry` takes the user's arguments, checks them, and is differentiable.

Every function in a record takes a tensor first, and last a named tuple of numbers, its settings.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from fusedops import _compat, _native
from fusedops._compat import is_dynamo_tracing, is_watched
from fusedops.ops import replay
from fusedops.ops.arguments import ArgumentError, check_storage
from fusedops.ops.routes import Way, needs_gradient, report, route, tensors_among

Results = Tuple[Tensor, Optional[Tensor]]  # Of a kernel that may have a second result.
Extent = int  # Marks a number that follows from a tensor's size, and so may be symbolic.

_SCHEMA_TYPES = {"int": "int", "Extent": "SymInt", "float": "float", "bool": "bool"}
_library: Any = torch.library.Library("fusedops", "FRAGMENT") if _compat.HAS_CUSTOM_OPS else None

# Under a trace, sizes are tensors, and each check on one would warn that the trace does not record the check.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fusedops\.")


class Op(NamedTuple):
    name: str
    settings: Any  # The class of the named tuple.

    # The kernel. These four functions take the same arguments.
    operands: str  # The arguments before the settings, as torch's schemas spell them.
    results: int  # Any result after the first may be None.
    launch: Callable[..., Any]
    reference: Callable[..., Any]  # The same results in plain PyTorch, which autograd can follow.
    allocate: Callable[..., Any]  # Empty results, laid out as `launch` lays them out.
    fits: Callable[..., bool]  # False for tensors that would take the kernel outside their memory.

    # The public function, if the op has one.
    public_operands: str = ""
    prepare: Any = None  # Checks the user's arguments, tensors first, and returns the public operands and the settings.
    for_kernel: Any = None  # Turns what `prepare` returns into the kernel's arguments.
    with_autograd: Any = None  # Takes what `prepare` returns, and calls the op's autograd.Function.
    filters: slice = slice(0)  # The operands for which `with_autograd` has no gradient.


def _define(name: str, operands: str, settings: Any, results: int) -> Any:
    """An operator has the settings' fields as separate arguments."""
    kinds = {field: getattr(kind, "__forward_arg__", kind) for field, kind in settings.__annotations__.items()}
    numbers = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in kinds.items())
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    # A result's layout follows its input's, so a compiler must not change that.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    _library.define(f"{name}({operands}, {numbers}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag, strides))
    return getattr(torch.ops.fusedops, name).default


def _gathered(flat: Sequence[Any], settings: Any) -> tuple[Any, ...]:
    count = len(settings._fields)
    return (*flat[:-count], settings(*flat[-count:]))


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _run(op: Op, way: Way, arguments: tuple[Any, ...]) -> Any:
    """Compute the kernel's results in the way that `route` has chosen."""
    x = arguments[0]
    if way is Way.OPERATOR:
        made = getattr(torch.ops.fusedops, f"{op.name}_kernel").default(*arguments[:-1], *arguments[-1])
        return made if op.results == 1 else tuple(None if t.dtype is torch.bool else t for t in made)
    if way is Way.STANDARD_OPS:
        with _compat.without_autocast(x):
            return op.reference(*arguments)
    # Callers explain bad arguments. This guards direct calls of an operator, and the tensors that autograd has saved.
    tensors = tensors_among(arguments)
    if x.dtype not in _native.DTYPES or any(t.device != x.device for t in tensors) or not op.fits(*arguments):
        raise ArgumentError(f"{op.name} got tensors that do not fit together. Call the op's function in fusedops.")
    for tensor in tensors:
        check_storage(tensor, f"each tensor of {op.name}")
    if way is Way.KERNEL:
        return op.launch(*arguments)
    with torch.no_grad():  # Like a kernel's, these results have no gradient and a promised layout.
        outputs = op.allocate(*arguments)
        for output, value in zip(_listed(outputs), _listed(_run(op, Way.STANDARD_OPS, arguments))):
            if output is not None:
                output.copy_(value)
    return outputs


def kernel_entry(op: Op) -> Callable[..., Any]:
    """A function of the kernel's arguments, for any device and without autograd."""
    replayed = replay.replayed(op.operands.count("Tensor"))

    def evaluate(*arguments: Any) -> Any:
        return _run(op, report(route(tensors_among(arguments))), arguments)

    def operator_body(*arguments: Any) -> Any:
        return _run(op, report(route(tensors_among(arguments), in_operator=True)), arguments)

    def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            made = function(*_gathered(flat, op.settings))
            if op.results == 1:
                return made
            # An operator cannot return None, so an empty tensor of booleans stands for it.
            return tuple(flat[0].new_empty(0, dtype=torch.bool) if t is None else t for t in made)

        return call

    if _library is not None:
        name = f"{op.name}_kernel"
        operator = _define(name, op.operands, op.settings, op.results)
        _library.impl(name, flattened(replayed(operator_body)), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(operator, flattened(op.allocate), lib=_library)
    return replayed(evaluate)


def public_entry(op: Op) -> Callable[..., Tensor]:
    """A function of `impl` and then the arguments of `op.prepare`."""
    tensors = op.public_operands.count("Tensor")
    checked_settings = replay.Memo()  # For calls with a gradient, which cannot be replayed whole.

    def routed(prepared: tuple[Any, ...], impl: str = "cuda") -> Any:
        way = report(route(tensors_among(prepared), impl=impl, trains_filter=needs_gradient(prepared[op.filters])))
        if way is Way.OPERATOR and is_dynamo_tracing():
            # The compiler's front end sees this one operator. Its back end traces through it, and through its gradient.
            return getattr(torch.ops.fusedops, op.name).default(*prepared[:-1], *prepared[-1])
        if way in (Way.KERNEL, Way.OPERATOR) and needs_gradient(prepared[:tensors]):
            return op.with_autograd(*prepared)
        return _listed(_run(op, Way.STANDARD_OPS if way is Way.REFERENCE else way, op.for_kernel(*prepared)))[0]

    without_gradient = replay.replayed(tensors, op.prepare)(routed)

    def call(impl: str, *given: Any) -> Any:
        if impl != "cuda" or is_dynamo_tracing():
            return routed(op.prepare(*given), impl)
        if not needs_gradient(given[:tensors]):
            return without_gradient(*given)
        signature = None if is_watched() or needs_gradient(given[op.filters]) else replay.signature(given)
        settings = checked_settings.get(signature)
        if settings is not None:
            return op.with_autograd(*given[:tensors], *settings)
        prepared = op.prepare(*given)
        unchanged = all(first is second for first, second in zip(given[:tensors], prepared))
        if signature and unchanged and not tensors_among(given[tensors:]) and _native.serves(given[0]):
            checked_settings.keep(signature, prepared[tensors:])
        return routed(prepared)

    if _library is not None:
        _define(op.name, op.public_operands, op.settings, 1)
        _library.impl(op.name, lambda *flat: routed(_gathered(flat, op.settings)), "CompositeImplicitAutograd")
    return call
