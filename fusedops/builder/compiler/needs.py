"""Chooses the headers of torch whose code a source file needs.

A name that occurs nowhere in a file cannot be looked up. So a header's code is needed if the file has a name that it
declares, if a needed header includes it, or if it can act without being named, through an operator or a specialisation.
"""

from __future__ import annotations

import re
from typing import Iterable

from fusedops.builder.compiler.outlines import FOR_META_FUNCTIONS, OPS, Outlines, words

FUNCTIONS, NATIVE_FUNCTIONS = "ATen/Functions.h", "ATen/NativeFunctions.h"

# These bring all of torch for their user's convenience.
_UMBRELLAS = {"torch/extension.h", "torch/torch.h", "torch/all.h", "torch/python.h", "torch/script.h"}
# These gather others too, but have code that every file needs.
_GATHERERS = {"torch/types.h", "ATen/ATen.h"}
# What they, and the operators' headers, include only for their user's sake. Each brings IValue and the JIT's types.
_EXTRAS = {
    "ATen/DeviceGuard.h",
    "ATen/TensorIndexing.h",
    *FOR_META_FUNCTIONS,
    "ATen/core/ivalue.h",
    "ATen/core/jit_type.h",
    "torch/csrc/autograd/generated/variable_factories.h",
    "torch/csrc/autograd/variable.h",
    "torch/library.h",
}
_NEVER_RELIED_ON = {"torch/library.h", *FOR_META_FUNCTIONS}
# The first hides at::cuda from `torch::`. The others have operators or overloads for types that are not their own.
_ALWAYS = {"torch/cuda.h", "c10/util/Logging.h"}
# Their code is in a namespace of the folder's name, and macros declare much of it.
_PARTS = re.compile(r"torch/(?:csrc/)?(nn|optim|data|jit)[/.]")
# Functions whose arguments have types that the caller does not name.
_IMPLIED = {"index": "TensorIndex", "index_put_": "TensorIndex", "register_hook": "Variable"}
_ENDINGS = re.compile(r"(_functional)?_?(_symint)?(_outf?)?$")


class Names:
    """Those in a source file and in the project's headers."""

    def __init__(self, code: str) -> None:
        code = re.sub(r"\s*::\s*", "::", re.sub(r"#\s*include\s*<.*>", "", code))
        self.for_macros = words(code)
        self.all = words(re.sub(r"(?<!\.)(\.|->|\bstd::)\w+(?!\w|::)", " ", code))  # A member is in no namespace.
        self.all |= {_IMPLIED[word] for word in re.findall(r"(?:\.|->)\s*(\w+)\s*\(", code) if word in _IMPLIED}
        self.pastes_tokens = "##" in code
        self.of_aten = words(" ".join(re.findall(r"\b(?:at|c10|torch)::([\w:]+)", code)))
        self.namespaces = self.of_torch = words(" ".join(re.findall(r"\btorch::([\w:]+)", code)))
        if re.search(r"namespace\s[^;{(]*\btorch\b|\btorch\b(?!::\w)", code):  # Then any name may be torch's.
            self.of_torch = self.all
            self.namespaces = words(" ".join(re.findall(r"namespace\s[\w:]+|\w*(?:::\w+)+", code)))

    def has_op(self, name: str, stems: set[str]) -> bool:
        if name in stems:
            return True
        splits = range(1, len(name)) if self.pastes_tokens else ()
        return any(name[:index] in self.all and name[index:] in self.all for index in splits)


def _stems(names: Iterable[str]) -> set[str]:
    """The header `add.h` declares add, add_out and add_symint, and `and.h` declares __and__ and __iand__."""
    stems = {stem for name in names for stem in (name, _ENDINGS.sub("", name, count=1))}
    operators = {name.strip("_") for name in names if name.startswith("__")}
    blob = {"from_blob"} if "for_blob" in stems else set()
    return stems | operators | {name[1:] for name in operators} | blob


class Needs:
    def __init__(self, outlines: Outlines, included: set[str], names: Names) -> None:
        """`included` are the headers of torch that the project's files name."""
        self._outlines, self._names = outlines, names
        self.reached = outlines.reached(included)
        self.whole: set[str] = set()
        self._add_with_includes(included - _UMBRELLAS)
        self._add_with_includes((_ALWAYS | _GATHERERS) & self.reached)
        self._add_with_includes(filter(self._is_named, self.reached - self.whole))
        self._add_namespaces()
        if any(header.startswith("pybind11/") for header in self.whole):
            self._add_with_includes(filter(self._is_part_of_pybind, self.reached))
        self._add_ops()

    def _add_with_includes(self, headers: Iterable[str]) -> None:
        pending = [header for header in headers if header not in self.whole]
        while pending:
            header = pending.pop()
            self.whole.add(header)
            includes = set() if header.endswith("_ops.h") else set(self._outlines[header].includes)
            if header in (FUNCTIONS, NATIVE_FUNCTIONS):
                includes = {each for each in includes if not each.startswith(OPS)}
            if header in (*_GATHERERS, FUNCTIONS, NATIVE_FUNCTIONS) or (
                header.startswith(OPS) and "_meta" not in header
            ):
                includes -= _EXTRAS
            elif includes & _GATHERERS:  # It may rely on what they bring.
                includes |= (_EXTRAS - _NEVER_RELIED_ON) & self._outlines.reached(includes & _GATHERERS)
            pending += includes - self.whole

    def _is_named(self, header: str) -> bool:
        outline, names, part = self._outlines[header], self._names, _PARTS.match(header)
        if not names.for_macros.isdisjoint(outline.macros):
            return True
        if part:
            return part.group(1) in names.namespaces
        if header.startswith(("ATen/", "c10/")):
            return not names.all.isdisjoint(outline.names)
        if header.startswith("torch/"):  # Its functions for Python's C API are in no namespace.
            return any(name in (names.all if name.startswith("THP") else names.of_torch) for name in outline.names)
        library = header.partition("/")[0]
        return library in names.all or (library == "pybind11" and "py" in names.all)

    def _add_namespaces(self) -> None:
        """A file may name a namespace and nothing in it."""
        missing = self._names.of_aten.difference(*(self._outlines[header].namespaces for header in self._code()))
        rest = self.reached - self.whole
        self._add_with_includes(header for header in rest if not missing.isdisjoint(self._outlines[header].namespaces))

    def _is_part_of_pybind(self, header: str) -> bool:
        """Without the caster for a type, pybind11 would compile and then take it for a class that is not bound."""
        return header.startswith("pybind11/") or self._outlines[header].extends_pybind

    def _code(self) -> list[str]:
        return [header for header in self.whole if not header.startswith(OPS)]

    def _add_ops(self) -> None:
        outlines, names = self._outlines, self._names
        if FUNCTIONS in self.reached:
            stems = _stems(names.all.union(*(outlines[header].used for header in self._code())))
            listed = [header for header in outlines[FUNCTIONS].includes if header.startswith(OPS)]
            ops = [header for header in listed if names.has_op(header[len(OPS) : -len(".h")], stems)]
            self._add_with_includes([FUNCTIONS, *ops])
            takes_lists = any(re.search(r"ListRef|c10::List<", outlines.text(header)) for header in ops)
            self._add_with_includes({"ATen/core/IListRef.h"} & self.reached if takes_lists else ())
        if NATIVE_FUNCTIONS in self.reached:
            self._add_with_includes([NATIVE_FUNCTIONS])
            own = names.all if "native" in names.all else set()
            used = own.union(*(outlines[header].used_natives for header in self._code()))
            listed = [header for header in outlines[NATIVE_FUNCTIONS].includes if header.startswith(OPS)]
            self._add_with_includes(header for header in listed if used and not used.isdisjoint(outlines[header].names))
