"""Repeats a function of many launches and torch ops without its Python. Needs torch 2.1.

A tape is the list of what one call has run. Unlike a CUDA graph it allocates afresh, so it keeps no memory, freezes no
address and can be recorded beside any thread. It suits later calls whose tensors differ only in their values.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import threading
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import _compat, _native
from fusedops.ops import routes

_ALIGNMENT = 16  # Launchers choose their kernels by it.
# Such an op does not give the same for the same shapes, or changes the shape of its argument.
_UNREPEATABLE = ("nondeterministic_seeded", "data_dependent_output", "dynamic_output_shape", "inplace_view")
# Each layer runs these two. Their own bindings parse the same arguments in less time than the dispatcher's general one.
_BINDINGS = {
    getattr(torch.ops.aten, name).default: getattr(torch._C._VariableFunctions, name)
    for name in ("addmm", "convolution")
}


class _Slot(NamedTuple):
    """Stands for the value that has this number."""

    number: int


_DEVICE_AND_STREAM = _Slot(0), _Slot(1)  # The inputs come next.
_WHOLE = -1


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any] | None
    reads: list[tuple[int, int]]  # For each argument that is filled in, its index and its slot.
    writes: list[tuple[int, int]]  # For each new tensor, its index in the result or `_WHOLE`, and its slot.
    is_pure: bool  # Nothing but its result shows that it has run.
    launcher: str | None

    def packed(self, frees: list[int]) -> tuple[object, ...]:
        """As csrc/binding/tapes.h describes it."""
        reads, writes = (tuple(itertools.chain(*pairs)) for pairs in (self.reads, self.writes))
        return self.function, self.arguments, self.options, reads, writes, tuple(frees), self.launcher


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
        """Leaves out the steps whose results go unused, such as what an author's op prepares for a backward pass."""
        self._parts: list[tuple[int, tuple[object, ...]]] = []
        self._slots = slots
        read_later = {slot.number for slot in _DEVICE_AND_STREAM}
        for first_slot, steps in reversed(parts):
            kept = []
            for step in reversed(steps):
                reads, writes = ({slot for _, slot in pairs} for pairs in (step.reads, step.writes))
                if not (step.is_pure and writes.isdisjoint(read_later)):
                    kept.append(step.packed(frees=sorted((reads | writes) - read_later)))
                    read_later |= reads
            self._parts.insert(0, (first_slot, tuple(reversed(kept))))

    def blank(self) -> list[Any]:
        """For one run through the parts. Between them it holds what the later ones need."""
        return [None] * self._slots

    def run(self, inputs: Sequence[Tensor], part: int = 0, values: list[Any] | None = None) -> list[Tensor]:
        """The inputs must be aligned, and have the shapes, strides, dtypes and device that they had."""
        (first, steps), values = self._parts[part], values or self.blank()
        values[first : first + len(inputs)] = inputs
        results: list[Tensor] = _native.run_steps(inputs[0], steps, values)
        return results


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
        self._parts = [_Part(len(_DEVICE_AND_STREAM), [])]
        # For each storage and dtype: the first tensor's slot, shape, strides and offset.
        self._origins: dict[tuple[StorageWeakRef, torch.dtype], tuple[_Slot, Any, Any, Any]] = {}
        self._slots, self._thread = len(_DEVICE_AND_STREAM), threading.get_ident()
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
            self._add(_listed, map(self._reference, results), is_pure=False)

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

    def _add(
        self,
        function: Callable[..., Any],
        arguments: Iterable[Any],
        options: dict[str, Any] | None = None,
        is_pure: bool = True,
        launcher: str | None = None,
    ) -> _Step:
        given = tuple(arguments)
        reads = [(index, value.number) for index, value in enumerate(given) if isinstance(value, _Slot)]
        step = _Step(function, given, options or None, reads, [], is_pure, launcher)
        self._parts[-1].steps.append(step)
        return step

    def _computed(self, function: Callable[..., Any], arguments: Any) -> _Slot:
        slot = self._new_slot()
        self._add(function, arguments).writes.append((_WHOLE, slot))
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
        if offset == 0:
            return self._computed(Tensor.as_strided, (slot, value.shape, value.stride()))
        return self._computed(_view, (slot, value.shape, value.stride(), offset))

    def _note_launch(self, name: str, fields: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            with self._noting():
                given = [self._reference(field, is_address=True) for field in fields]
                self._add(_native.launcher(name), (*_DEVICE_AND_STREAM, *given), is_pure=False, launcher=name)

    def _note_op(self, op: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        results = dict(enumerate(result)) if isinstance(result, (list, tuple)) else {_WHOLE: result}
        function, options = _BINDINGS.get(op, op.op), dict(options)
        if "out" in options:
            function, arguments = functools.partial(_with_out, function), [*arguments, options.pop("out")]
        is_odd = any(isinstance(value, Tensor) for value in options.values()) or op.namespace != "aten"
        reads_a_value = isinstance(result, (int, float)) and any(isinstance(value, Tensor) for value in arguments)
        if is_odd or reads_a_value or any(tag.name in _UNREPEATABLE for tag in op.tags):
            raise _Unrepeatable(f"it runs {op}")
        new = {i: t for i, t in results.items() if isinstance(t, Tensor) and self._key(t) not in self._origins}
        if "empty" in op.__name__:
            if result.numel() and not _is_allocated_by_us():
                raise _Unrepeatable("it may launch a kernel that is not fusedops' or torch's")
            step = self._add(_compat.allocator_on(result.device), (tuple(result.shape), result.stride(), result.dtype))
        elif new or op._schema.is_mutable:
            step = self._add(function, map(self._reference, arguments), options, is_pure=not op._schema.is_mutable)
        else:
            return  # It has only made a view.
        step.writes.extend((index, self._new_slot(tensor)) for index, tensor in new.items())
