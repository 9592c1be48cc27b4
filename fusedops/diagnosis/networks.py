"""Says which methods of a checkout's networks are accelerated. It puts a run's own questions to their outlines."""

from __future__ import annotations

from pathlib import Path
from types import FunctionType
from typing import Any, Iterator, Sequence

from torch import nn

from fusedops.diagnosis.outlines import Outlines, look_up
from fusedops.dropin import acceleration
from fusedops.networks import callees, catalogue, definitions, digests, recognition
from fusedops.networks.state import scope
from fusedops.networks.steps import AsWritten

_UNUSED = "no accelerated method calls it"


def _layers_within(kind: type) -> list[Any]:
    """The class, and then those that its constructor names, at any depth. Some may be for other settings only."""
    found: list[Any] = [kind]
    for maker in found:
        function = vars(maker).get("__init__") if isinstance(maker, type) else maker
        if isinstance(function, FunctionType) and function.__defaults__ is definitions.NOT_EVALUATED:
            named = (look_up(function.__globals__, path) for path in sorted(callees.names_read(function.__code__)))
            found += [value for value in dict.fromkeys(filter(_may_make_layers, named)) if value not in found]
    return [each for each in found if isinstance(each, type) and issubclass(each, nn.Module)]


def _may_make_layers(value: object) -> bool:
    return isinstance(value, FunctionType) or (isinstance(value, type) and issubclass(value, nn.Module))


def _entries(kind: type, names: dict[str, Any]) -> Iterator[tuple[FunctionType, list[Any]]]:
    """What the drop-in would try to wrap, each with the classes of its layers."""
    for name in recognition.candidates(kind, names):
        if f"{kind.__name__}.{name}" in catalogue.load().entries:
            yield vars(kind)[name], _layers_within(kind)
    for name in catalogue.load().entry_functions:
        if isinstance(names.get(name), FunctionType):
            yield names[name], []


def _verdicts(function: FunctionType, kinds: list[Any]) -> Iterator[tuple[FunctionType, str]]:
    """For an entry, and for all that it is made of, the reason why it is not accelerated, or ""."""
    found, method = recognition.recognise(function, kinds), definitions.method_of(function)
    switch = recognition.switched_off(method is not None and method.is_for_training)
    reason = found.reason if isinstance(found, AsWritten) else switch or ""
    yield function, reason
    called = callees.Callees([function, *(kind.forward for kind in kinds if isinstance(kind.forward, FunctionType))])
    for part in (*called.functions, called.culprit):
        if isinstance(part, FunctionType) and part.__qualname__ in catalogue.load().names:
            yield part, definitions.identity_of(part).reason or (reason and _UNUSED)


def methods_in(files: Sequence[Path], listed: set[Path], root: Path) -> Iterator[dict[str, Any]]:
    """Those of the networks in `files`, and the known functions that they call, if these are in a `listed` file."""
    scope.has_changed_kernels = acceleration.has_changed_kernels
    outlines = Outlines()
    entries: dict[FunctionType, list[Any]] = {}
    for file in files:
        names = vars(outlines.module(file.absolute()))
        for kind in outlines.signed.get(file.absolute(), ()):
            entries.update(_entries(kind, names))
    own: dict[FunctionType, str] = {}
    as_part: dict[FunctionType, str] = {}
    for entry, kinds in entries.items():
        (_, own[entry]), *parts = _verdicts(entry, kinds)
        for part, reason in parts:
            as_part[part] = as_part.get(part, reason) and reason
    for function, reason in {**as_part, **own}.items():
        if function in outlines.places and outlines.places[function][0] in listed:
            file, node = outlines.places[function]
            yield {
                "name": function.__qualname__,
                "digest": digests.digest(node),
                "accelerated": not reason,
                "reason": reason,
                "file": file.relative_to(root.absolute()).as_posix(),
                "line": node.lineno,
            }
