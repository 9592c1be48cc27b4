"""Applies one rule to lists of tensors, in place and outside autograd.

Tensors are paired element by logical element, and each keeps its own dtype. Everything is checked before anything is
written. The binding does that for lists that the kernels can take as they are, and Python for the rest.

An entry is read whole, and then written in the order of the lists, so one tensor may stand in several lists. If one
entry writes memory that another uses, the entries are taken one after another, by plain PyTorch.
"""

from __future__ import annotations

from itertools import chain
from typing import Any, Sequence, Tuple

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import intercepts_ops, is_dynamo_tracing, storage_bytes
from fusedops.ops.arguments import (
    ArgumentError,
    ArgumentTypeError,
    check_memory,
    check_storage,
    check_writable,
    extent,
    widen,
)
from fusedops.ops.multi_tensor import rules
from fusedops.ops.routes import Way, report, route

Lists = Sequence[Sequence[Tensor]]
Table = Tuple[bytes, int, bool]  # As `tabulate` in csrc/binding/tensors.h describes it.


def check(lists: Lists, counts: tuple[int, ...]) -> Table | None:
    """Returns the kernels' table, if they can take the lists as they are."""
    table = _native.tabulate(lists) if len(lists) in counts and not is_dynamo_tracing() else None
    if table:
        return table
    lengths = [len(tensors) for tensors in lists]
    if len(lists) not in counts or len(set(lengths)) != 1 or not lengths[0]:
        raise ArgumentError(
            f"expected {' or '.join(map(str, counts))} non-empty lists of one length, got the lengths {lengths}."
        )
    for number, tensors in enumerate(lists):
        for at, (first, tensor) in enumerate(zip(lists[0], tensors)):
            if not isinstance(tensor, Tensor) or tensor.dtype not in _native.DTYPES:
                found = getattr(tensor, "dtype", type(tensor).__name__)
                raise ArgumentTypeError(f"the lists must hold floating-point tensors, got {found}.")
            check_memory(tensor, "each tensor of the lists")
            if tensor.numel() != first.numel():
                raise ArgumentError(
                    f"entry {at} has {first.numel()} elements in list 0 but {tensor.numel()} in list {number}."
                )
    devices = {tensor.device for tensor in chain(*lists)}
    if len(devices) > 1:
        raise ArgumentError(f"the lists must be on one device, got {sorted(map(str, devices))}. Call once for each.")
    return None


def as_vector(value: Tensor, name: str, lists: Lists) -> Tensor:
    """Check a tensor that has one number for each entry."""
    device, count = lists[0][0].device, len(lists[0])
    if value.shape != (count,) or value.device != device or not value.is_floating_point():
        raise ArgumentError(f"{name} must be {count} floats on {device}, got {list(value.shape)} on {value.device}.")
    return value


def _check_flag(flag: Tensor | None, device: torch.device) -> None:
    if flag is not None and (flag.dtype is not torch.int32 or flag.device != device or not flag.numel()):
        raise ArgumentError(
            f"the flag must be an int32 on {device}, got {flag.dtype} {list(flag.shape)} on {flag.device}."
        )
    if flag is not None and not is_dynamo_tracing() and not storage_bytes(flag) >= 4 * (flag.storage_offset() + 1):
        check_storage(flag, "the flag")


def _on_device(value: Any, device: torch.device) -> Any:
    """A rule, or one of its fields, with every tensor in it moved to the lists' device."""
    if isinstance(value, tuple):
        return type(value)(*[_on_device(field, device) for field in value])
    if not isinstance(value, Tensor):
        return value
    if not value.numel():
        raise ArgumentError("a scalar argument is an empty tensor. Pass a number, or a tensor with one element.")
    check_memory(value, "a scalar argument")
    if value.dtype is torch.float32 and value.device == device:
        return value.contiguous()
    return widen(value.detach().to(device)).contiguous()


def _fields(rule: tuple[object, ...], device: torch.device) -> list[object]:
    fields: list[object] = []
    for field in rule:
        if type(field) in (float, bool, int):
            fields.append(field)
        elif isinstance(field, tuple):
            fields += _fields(field, device)
        else:
            fields.append(_on_device(field, device).float() if isinstance(field, Tensor) else field)
    return fields


@torch.no_grad()
def reference(rule: rules.Rule, lists: Lists, flag: Tensor | None, skip: Tensor | None) -> Tensor | None:
    """The engine in plain PyTorch."""
    largest = isinstance(rule, rules.Norm) and rule.largest
    proceeding = None if skip is None else skip.reshape(-1)[0] == 0
    norms, finite = [], []
    for number, tensors in enumerate(zip(*lists)):
        values = [widen(tensor).reshape(-1) for tensor in tensors]
        results = rule.formula(values, rules.Entry(number, [tensor.dtype for tensor in tensors]))
        if rules.CHECKED in results:
            finite.append(results[rules.CHECKED].isfinite().all())
        if rules.NORMS in results:
            rows = torch.nn.functional.pad(results[rules.NORMS], [0, 1])  # An empty tensor has the norm 0.
            norms.append(rows.abs().masked_fill(rows.isnan(), 0).max(1)[0] if largest else rows.square().sum(1).sqrt())
        for at, tensor in enumerate(tensors):
            if at in results:
                new = (
                    results[at]
                    if proceeding is None
                    else torch.where(proceeding, results[at], values[at].to(results[at]))
                )
                tensor.detach().copy_(new.reshape(tensor.shape))
    measured = None
    if norms:
        widest = torch.float64 if any(norm.dtype is torch.float64 for norm in norms) else torch.float32
        measured = torch.stack([norm.to(widest) for norm in norms], 1).reshape(-1)
        if isinstance(rule, rules.Norm):
            measured = torch.cat([measured, (measured.max() if largest else measured.square().sum().sqrt())[None]])
        finite.append(measured.isfinite().all())
    if flag is not None and finite:
        flag[(0,) * flag.dim()].masked_fill_(~torch.stack(finite).all(), 1)
    return measured


def _has_conflict(lists: Lists, written: list[int]) -> bool:
    """Whether the kernels' threads could race: over memory that is written, and also used at another index."""
    spans = sorted(
        (
            tensor.data_ptr(),
            tensor.data_ptr() + extent(tensor),
            at,
            number in written,
            tensor.stride(),
            tensor.element_size(),
        )
        for number, tensors in enumerate(lists)
        for at, tensor in enumerate(tensors)
        if tensor.numel()
    )
    open_spans: list[tuple[Any, ...]] = []
    for span in spans:
        open_spans = [other for other in open_spans if other[1] > span[0]]
        if any((span[3] or other[3]) and (span[:3], span[4:]) != (other[:3], other[4:]) for other in open_spans):
            return True
        open_spans.append(span)
    return False


def _in_one_order(lists: Lists, written: list[int]) -> tuple[Lists, list[tuple[Tensor, Tensor]]]:
    """Replace each entry that the kernels cannot take by plain, contiguous tensors. Also returns what to copy back."""
    lists, copies = [list(tensors) for tensors in lists], []
    for at, entry in enumerate(zip(*lists)):
        if _native.tabulate([[tensor] for tensor in entry]):
            continue
        for number, tensor in enumerate(entry):
            lists[number][at] = tensor.detach().as_subclass(Tensor).contiguous().view(-1)
            copies += [(tensor, lists[number][at])] * (number in written and not tensor.is_contiguous())
    return lists, copies


def _launch(rule: rules.Rule, lists: Lists, table: Table, flag: Tensor | None, skip: Tensor | None) -> Tensor | None:
    first, kinds, (words, blocks, _) = lists[0][0], rules.SIGNATURES[type(rule)].norms, table
    norms = workspace = None
    if kinds:
        norms = first.new_empty(kinds * len(lists[0]) + isinstance(rule, rules.Norm), dtype=torch.float32)
        workspace = norms.new_empty(2 * blocks)
    _native.launch(
        f"multi_tensor_{type(rule).__name__}", first, words, flag, skip, norms, workspace, *_fields(rule, first.device)
    )
    return norms


def apply(rule: rules.Rule, lists: Lists, flag: Tensor | None = None, skip: Tensor | None = None) -> Tensor | None:
    """Return the norms that the rule measures, if any, laid out as MultiTensorParams says.

    `flag` is set to 1 if the rule meets a value that is not finite. Nothing is written while `skip` is not zero.
    """
    table = check(lists, rules.SIGNATURES[type(rule)].lists)
    first = lists[0][0]
    _check_flag(flag, first.device)
    _check_flag(skip, first.device)
    served = report(route([first])) is Way.KERNEL  # The rules have no operator, so every other way is plain PyTorch.
    if served and table and not table[2]:
        return _launch(rule, lists, table, flag, skip)
    written = rules.written(rule, len(lists))
    for tensor in chain(*(lists[number] for number in written)):
        check_writable(tensor, "each tensor of the output lists")
    # The kernels compute in float32, which would throw away what float64 was chosen for.
    if (
        not served
        or any(tensor.dtype is torch.float64 or intercepts_ops(tensor) for tensor in chain(*lists))
        or _has_conflict(lists, written)
    ):
        return reference(_on_device(rule, first.device), lists, flag, skip)
    lists, copies = _in_one_order(lists, written)
    table = _native.tabulate(lists)
    assert table is not None
    norms = _launch(rule, lists, table, flag, skip)
    for tensor, copy in copies:
        tensor.detach().copy_(copy.view(tensor.shape))
    return norms


def measure(
    rule: rules.Norm | rules.Lamb, lists: Lists, flag: Tensor | None = None, skip: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For Norm: each tensor's norm, and the total. For Lamb: each parameter's norm, and each update's."""
    norms = apply(rule, lists, flag, skip)
    assert norms is not None
    return norms[: len(lists[0])], norms[len(lists[0]) :]


def advance_norms(running: Tensor, fresh: Tensor, beta: float, largest: bool) -> Tensor:
    """NovoGrad's running gradient norms."""
    return beta * running + (1 - beta) * fresh if largest else (beta * running**2 + (1 - beta) * fresh**2).sqrt()
