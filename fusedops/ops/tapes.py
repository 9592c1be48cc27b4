"""Repeats a function of many launches and torch ops without its Python. Needs torch 2.1.

A tape is the list of what one call has run. Unlike a CUDA graph it allocates afresh, so it keeps no memory, freezes no
address and can be recorded beside any thread. It suits later calls whose tensors differ only in their values.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
from typing import Any, Callable, Iterator, List, NamedTuple, Sequence, cast

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import _native
from fusedops.ops import routes

_ALIGNMENT = 16  # Launchers choose their kernels by it.
# Such an op does not give the same for the same shapes, or changes the shape of its argument.
_UNREPEATABLE = ("nondeterministic_seeded", "data_dependent_output", "dynamic_output_shape", "inplace_view")


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    reads: list[tuple[int, int]]  # For each argument that is filled in, its index and its slot.
    writes: list[tuple[int | None, int]]  # For each new tensor, its index if the result has several, and its slot.
    frees: list[int]  # The slots that no later step reads.


class _Slot(NamedTuple):
    """Stands for the value that has this number. The inputs come first."""

    number: int


def are_aligned(tensors: Sequence[Tensor]) -> bool:
    return functools.reduce(operator.or_, map(Tensor.data_ptr, tensors)) % _ALIGNMENT == 0


def _view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _listed(*items: object) -> list[object]:
    return list(items)


def _with_out(op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return op(*arguments[:-1], out=arguments[-1], **options)


class _Part(NamedTuple):
    first_slot: int  # That of its first input. The others follow.
    steps: list[_Step]  # The last lists the results.


class Tape:
    """It may have several parts, such as a forward and a backward pass. Each may read what the earlier ones made."""

    def __init__(self, parts: list[_Part], slots: int) -> None:
        self._parts, self._slots = parts, slots
        last_uses = {slot: step for part in parts for step in part.steps for _, slot in (*step.reads, *step.writes)}
        for slot, step in last_uses.items():
            step.frees.append(slot)

    def blank(self) -> list[Any]:
        """For one run through the parts. Between them it holds what the later ones need."""
        return [None] * self._slots

    def run(self, inputs: Sequence[Tensor], part: int = 0, values: list[Any] | None = None) -> list[Tensor]:
        """The inputs must be aligned, and have the shapes, strides, dtypes and device that they had."""
        (first, steps), values = self._parts[part], values or self.blank()
        values[first : first + len(inputs)] = inputs
        for function, constants, reads, writes, frees in steps:
            arguments, result = constants.copy(), None
            for index, slot in reads:
                arguments[index] = values[slot]
            result = function(*arguments)
            for place, slot in writes:
                values[slot] = result if place is None else result[place]
            for slot in frees:
                values[slot] = None
        return cast(List[Tensor], result)


class _Unrepeatable(Exception):
    pass


def _is_allocated_by_us() -> bool:
    """Anyone else's uninitialised tensor may be for a kernel of theirs, which a tape would not see."""
    frame: Any = sys._getframe()
    while str(frame.f_globals.get("__name__")).startswith((__name__, "torch.")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("fusedops.")


class Recorder(TorchDispatchMode):
    """It follows memory and not tensors, so any chain of views becomes at most one. It keeps no tensor alive."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._parts = [_Part(0, [])]
        # For each storage and dtype: the first tensor's slot, shape, strides and offset.
        self._origins: dict[tuple[StorageWeakRef, torch.dtype], tuple[_Slot, Any, Any, Any]] = {}
        self._slots, self._thread = 0, threading.get_ident()
        for tensor in inputs:
            self._new_slot(tensor)
        if len(self._origins) < len(inputs) or any(0 in tensor.stride() and tensor.numel() > 1 for tensor in inputs):
            self.obstacle = "some of its tensors share their memory"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would import its compiler, which takes seconds."""
        return False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _native.listeners.append(self._note_launch)
        try:
            with self, routes.past_dispatch_modes():
                yield
        finally:
            _native.listeners.remove(self._note_launch)

    def next_part(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Takes the results of the part that ends, and the inputs of the one that begins."""
        self._end_part(results)
        self._parts.append(_Part(self._slots, []))
        for tensor in inputs:
            self._new_slot(tensor)

    def tape(self, results: Sequence[Tensor | None]) -> Tape | None:
        self._end_part(results)
        return None if self.obstacle else Tape(self._parts, self._slots)

    def _end_part(self, results: Sequence[Tensor | None]) -> None:
        with self._noting():
            self._add(_listed, map(self._reference, results))

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Sequence[Any] = (), options: Any = None) -> Any:
        result = op(*arguments, **options or {})
        if op.namespace != "profiler":
            with self._noting():
                self._note_op(op, arguments, options or {}, result)
        return result

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        """The call itself goes on, whatever becomes of its tape."""
        try:
            yield
        except _Unrepeatable as reason:
            self.obstacle = self.obstacle or str(reason)

    def _key(self, tensor: Tensor) -> tuple[StorageWeakRef, torch.dtype]:
        return StorageWeakRef(tensor.untyped_storage()), tensor.dtype

    def _new_slot(self, tensor: Tensor | None = None) -> int:
        if tensor is not None:
            self._origins[self._key(tensor)] = (
                _Slot(self._slots),
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset(),
            )
        self._slots += 1
        return self._slots - 1

    def _add(self, function: Callable[..., Any], arguments: Any) -> _Step:
        given = list(arguments)
        reads = [(index, value.number) for index, value in enumerate(given) if isinstance(value, _Slot)]
        step = _Step(function, given, reads, [], [])
        self._parts[-1].steps.append(step)
        return step

    def _computed(self, function: Callable[..., Any], arguments: Any) -> _Slot:
        slot = self._new_slot()
        self._add(function, arguments).writes.append((None, slot))
        return _Slot(slot)

    def _reference(self, value: Any, is_address: bool = False) -> Any:
        """What stands for an argument on the tape."""
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            return self._computed(_listed, map(self._reference, value))
        if not isinstance(value, Tensor):
            return value
        if self._key(value) not in self._origins:
            raise _Unrepeatable("it reads a tensor that is neither an argument nor a weight")
        slot, shape, strides, start = self._origins[self._key(value)]
        offset = value.storage_offset() - start
        if offset == 0 and (is_address or (value.shape, value.stride()) == (shape, strides)):
            return slot
        return self._computed(_view, (slot, value.shape, value.stride(), offset))

    def _note_launch(self, name: str, fields: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            with self._noting():
                given = [self._reference(field, is_address=True) for field in fields]
                on_device = next(value for value in given if isinstance(value, _Slot))
                self._add(_native.launch, (name, on_device, *given))

    def _note_op(self, op: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        results = dict(enumerate(result)) if isinstance(result, (list, tuple)) else {None: result}
        function, options = op, dict(options)
        if "out" in options:
            function, arguments = functools.partial(_with_out, op), [*arguments, options.pop("out")]
        is_odd = any(isinstance(value, Tensor) for value in options.values()) or op.namespace != "aten"
        reads_a_value = isinstance(result, (int, float)) and any(isinstance(value, Tensor) for value in arguments)
        if is_odd or reads_a_value or any(tag.name in _UNREPEATABLE for tag in op.tags):
            raise _Unrepeatable(f"it runs {op}")
        new = {i: t for i, t in results.items() if isinstance(t, Tensor) and self._key(t) not in self._origins}
        if "empty" in op.__name__:
            if result.numel() and not _is_allocated_by_us():
                raise _Unrepeatable("it may launch a kernel that is not fusedops' or torch's")
            allocate = functools.partial(torch.empty_strided, dtype=result.dtype, device=result.device)
            step = self._add(allocate, (result.shape, result.stride()))
        elif new or op._schema.is_mutable:
            step = self._add(
                functools.partial(function, **options) if options else function, map(self._reference, arguments)
            )
        else:
            return  # It has only made a view.
        step.writes.extend((index, self._new_slot(tensor)) for index, tensor in new.items())
