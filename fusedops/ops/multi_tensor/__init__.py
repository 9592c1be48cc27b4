"""Applies one rule to lists of tensors, in place and outside autograd.

Tensors are paired element by logical element, and each keeps its own dtype. Everything is checked before anything is
written. These checks run once per tensor per step, so they stay in C-level `map` calls where they can.
"""

from __future__ import annotations

import operator
from itertools import chain
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from fusedops import _native
from fusedops.ops.arguments import ArgumentError, ArgumentTypeError, widen
from fusedops.ops.multi_tensor import rules

Lists = Sequence[Sequence[Tensor]]

_CHUNK = 8192  # kChunk in csrc/multi_tensor/multi_tensor.h
_dtype_of, _device_of = operator.attrgetter("dtype"), operator.attrgetter("device")
_FLOAT64 = _native.DTYPES[torch.float64]


def check(lists: Lists, counts: tuple[int, ...]) -> tuple[list[int], list[list[int]]]:
    """Return each entry's size and each tensor's dtype number."""
    lengths = [len(tensors) for tensors in lists]
    if len(lists) not in counts or len(set(lengths)) != 1 or not lengths[0]:
        raise ArgumentError(
            f"expected {' or '.join(map(str, counts))} non-empty lists of one length, got the lengths {lengths}."
        )
    try:
        sizes = [list(map(Tensor.numel, tensors)) for tensors in lists]
        dtypes = [list(map(_native.DTYPES.__getitem__, map(_dtype_of, tensors))) for tensors in lists]
    except (TypeError, KeyError) as error:
        raise ArgumentTypeError(f"the lists must hold floating-point tensors, got {error}.") from None
    for number, others in enumerate(sizes):
        if others != sizes[0]:
            at = next(at for at, (a, b) in enumerate(zip(sizes[0], others)) if a != b)
            raise ArgumentError(f"entry {at} has {sizes[0][at]} elements in list 0 but {others[at]} in list {number}.")
    devices = set(map(_device_of, chain(*lists)))
    if len(devices) > 1:
        raise ArgumentError(f"the lists must be on one device, got {sorted(map(str, devices))}. Call once for each.")
    return sizes[0], dtypes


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


def _on_device(value: Any, device: torch.device) -> Any:
    """A rule, or one of its fields, with every tensor beside the lists."""
    if hasattr(value, "_make"):
        return value._make(_on_device(field, device) for field in value)
    if not isinstance(value, Tensor):
        return value
    if not value.numel():
        raise ArgumentError("a scalar argument is an empty tensor. Pass a number, or a tensor with one element.")
    return widen(value.detach().to(device)).contiguous()


def _fields(rule: tuple[object, ...]) -> Iterator[object]:
    for field in rule:
        if isinstance(field, tuple):
            yield from _fields(field)
        else:
            yield field.float() if isinstance(field, Tensor) else field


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


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _in_one_order(lists: Lists, written: tuple[int, ...]) -> tuple[Lists, list[tuple[Tensor, Tensor]]]:
    """Replace tensors by copies wherever an entry's memory orders differ. Also returns what to copy back."""
    if all(map(Tensor.is_contiguous, chain(*lists))):
        return lists, []
    lists, copies = [list(tensors) for tensors in lists], []
    for at, entry in enumerate(zip(*lists)):
        alike = len({(tensor.shape, tensor.stride()) for tensor in entry}) == 1
        if entry[0].dim() and alike and _is_dense(entry[0]):
            continue
        for number, tensor in enumerate(entry):
            if not tensor.is_contiguous():
                lists[number][at] = tensor.contiguous()
                copies += [(tensor, lists[number][at])] * (number in written)
    return lists, copies


@torch.no_grad()
def apply(rule: rules.Rule, lists: Lists, flag: Tensor | None = None, skip: Tensor | None = None) -> Tensor | None:
    """Return the norms that the rule measures, if any, laid out as MultiTensorParams says.

    `flag` is set to 1 if the rule meets a value that is not finite. Nothing is written while `skip` is not zero.
    """
    signature = rules.SIGNATURES[type(rule)]
    sizes, dtypes = check(lists, signature.lists)
    first = lists[0][0]
    _check_flag(flag, first.device)
    _check_flag(skip, first.device)
    rule = _on_device(rule, first.device)
    # The kernels compute in float32, which would throw away what float64 was chosen for.
    if any(_FLOAT64 in numbers for numbers in dtypes) or not _native.serves(first):
        return reference(rule, lists, flag, skip)
    lists, copies = _in_one_order(lists, signature.written)
    norms = workspace = None
    if signature.norms:
        norms = first.new_empty(signature.norms * len(sizes) + isinstance(rule, rules.Norm), dtype=torch.float32)
        workspace = first.new_empty(2 * (sum(sizes) // _CHUNK + len(sizes)), dtype=torch.float32)
    name = f"multi_tensor_{type(rule).__name__}"
    _native.launch(name, first, lists, dtypes, sizes, flag, skip, norms, workspace, *_fields(rule))
    for tensor, copy in copies:
        tensor.detach().copy_(copy)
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
