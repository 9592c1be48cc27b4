"""What each of torch's headers includes and declares, as far as its lines show that.

This is no parser. torch's headers are formatted so that whatever a namespace declares begins in the first column. A
name that is found in error only costs time. One that is missed makes the lean build fail, and the plain one run.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Iterable, NamedTuple

from fusedops.builder.compiler import search
from fusedops.builder.compiler.context import Toolchain
from fusedops.toolchain import cache

OPS = "ATen/ops/"  # Has up to a dozen headers for each of 1,400 operators.
FOR_META_FUNCTIONS = {"ATen/TensorIterator.h", "ATen/TensorMeta.h"}  # Only some of those include these.
_API = "torch/csrc/api/include/"  # A header in there also has a name without this.

_COMMENT_OR_STRING = re.compile(
    r"""//.*|/\*(?s:.*?)\*/|(R"(\w*)\((?s:.*?)\)\2")|("(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])')"""
)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#.*")
_INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
_PRAGMA_FOR_CODE = re.compile(r"\s*#\s*pragma\s+(?!once|push_macro|pop_macro)")
_TYPE = re.compile(
    r"(?m)^(?:template *<.*> *)?(?:class|struct|union|enum)(?: class| [A-Z0-9]+_[A-Z0-9_]+)* (\w+)\b(?!;|::)"
)
_FUNCTION_OR_VALUE = re.compile(
    r"(?m)^(?!class|struct|union|enum|namespace|template|static_assert|[A-Z0-9_]+\w*\()"
    r"(?!using (?:at|c10)::)(?:using (?:\w*::)*|\w[^(){}=;\n]*?[ *&])?(\w+) *(?:[(;{]|= |=$)"
)
_KEYWORDS = {"operator", "decltype", "const", "noexcept", "auto", "void", "bool", "requires", "struct", "__attribute__"}
_USED_OP = re.compile(r"\b(?:at|torch|symint)::(\w+)|(?:return|=|\() *(\w+_symint)\(")


class Outline(NamedTuple):
    includes: list[str]  # Those of torch's, whatever #if stands round them.
    directives: str  # The header without its code.
    macros: list[str]
    names: list[str]  # Of its types, functions and values.
    namespaces: list[str]
    used: list[str]  # Among these are the operators that its code calls.
    used_natives: list[str]  # Likewise, for at::native.
    extends_pybind: bool


def without_comments(text: str, keeps_strings: bool = True) -> str:
    """It also joins the lines that end in a backslash."""
    joined = re.sub(r"\r\n?", "\n", text).replace("\\\n", "")
    return _COMMENT_OR_STRING.sub(lambda match: (keeps_strings and match.group(3)) or " ", joined)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def spellings(header: str) -> list[str]:
    return [header, _API + header] if header.startswith("torch/") else [header]


class Outlines:
    """Of one torch. A header's name is its path from an include folder."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._folders = [*search.torch_folders(toolchain), str(search.HEADERS / "thc")]
        self._known: dict[str, Outline] = {}

        def make(folder: Path) -> None:
            folder.mkdir()
            self.reached(filter(self.file, ["torch/extension.h", "torch/script.h", "ATen/cuda/CUDAContext.h"]))
            (folder / "outlines.json").write_text(json.dumps(self._known), encoding="utf-8")

        folder = cache.cached("outlines", (toolchain.identity, toolchain.torch_folder), make, title=None)
        stored = json.loads((folder / "outlines.json").read_text(encoding="utf-8"))
        self._known = {header: Outline(*fields) for header, fields in stored.items()}

    def file(self, header: str) -> str | None:
        return next(filter(os.path.isfile, (os.path.join(folder, header) for folder in self._folders)), None)

    def text(self, header: str) -> str:
        return Path(str(self.file(header))).read_text(encoding="latin-1")

    def find(self, written: str, beside: str = "") -> str | None:
        """The name of the header that an #include means, if it is torch's."""
        candidates = (os.path.normpath(os.path.join(folder, written)) for folder in (os.path.dirname(beside), ""))
        found = next(filter(self.file, candidates), None)
        return found and found.replace(_API, "")

    def __getitem__(self, header: str) -> Outline:
        if header not in self._known:
            self._known[header] = self._read(header)
        return self._known[header]

    def reached(self, headers: Iterable[str]) -> set[str]:
        """These and all that they include, apart from the operators' headers."""
        found = set(headers)
        pending = list(found)
        while pending:
            new = {header for header in self[pending.pop()].includes if not header.startswith(OPS)} - found
            found |= new
            pending += new
        return found

    def _read(self, header: str) -> Outline:
        text = without_comments(self.text(header))
        includes, directives = [], []
        for line in _DIRECTIVE.findall(text):
            include = _INCLUDE.match(line)
            found = include and self.find(include.group(2), header if include.group(1) == '"' else "")
            includes += [found] if found else []
            if not _PRAGMA_FOR_CODE.match(line):
                directives.append(f"#include <{found}>" if found else line)
        if header == "ATen/NativeFunctions.h":
            includes += sorted(FOR_META_FUNCTIONS)
        code = _DIRECTIVE.sub("", text)
        # Code in the namespace at::native can call both kinds of function by their bare names.
        bare = set(re.findall(r"(?<![\w.>:])(\w+)\(", text)) if header.startswith("ATen/native/") else set()
        return Outline(
            includes=includes,
            directives="".join(f"{line}\n" for line in directives),
            macros=re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)", text),
            names=sorted({*_TYPE.findall(code), *_FUNCTION_OR_VALUE.findall(code)} - _KEYWORDS),
            namespaces=sorted(words(" ".join(re.findall(r"(?m)^namespace ([\w:]+)", code)))),
            used=sorted(bare | {a or b for a, b in _USED_OP.findall(text)}),
            used_natives=sorted(bare | set(re.findall(r"\bnative::(\w+)", text))),
            extends_pybind=bool(re.search(r"\bnamespace (pybind11|py =)|PYBIND11_(DECLARE_HOLDER|MAKE_OPAQUE)", code)),
        )
