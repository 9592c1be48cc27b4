"""Takes a compiler's command line apart."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Iterator, NamedTuple

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu")
# The flags whose value is a path, or might be taken for a source file, each with the one name that we give it.
_WITH_A_VALUE = {
    **{"-I": "-I", "--include-path": "-I", "-isystem": "-isystem", "--system-include": "-isystem"},
    **{"-iquote": "-iquote", "-idirafter": "-idirafter", "-include": "-include", "--pre-include": "-include"},
    **{"-o": "-o", "--output-file": "-o", "-MF": "-MF", "--dependency-output": "-MF"},
    **{"-MT": "-MT", "-MQ": "-MT", "--dependency-target-name": "-MT"},
    **{"--options-file": "@", "-optf": "@", "@": "@"},
}
_JOINED = re.compile(r"(-I|-isystem|-iquote|-idirafter|-MF|-MT|@)(?!=)(.+)")
_PASSES_ON = ("-Xcompiler", "--compiler-options", "-Xptxas", "--ptxas-options", "-Xlinker", "-Xcudafe", "-D", "-U")
SEARCH_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
_WRITES_RULE = ("-MD", "-MMD", "-MP", "--generate-dependencies-with-compile")
_PREPROCESSES = {"-E", "--preprocess", "-M", "-MM", "--generate-dependencies", "--dryrun", "-dryrun", "-###"}


class Arguments(NamedTuple):
    sources: list[str]
    folders: list[tuple[str, str]]  # Each with one of SEARCH_FLAGS.
    forced: list[str]  # Headers named with -include.
    flags: list[str]  # All the rest, in order.
    output: str | None
    rule: str | None  # The file for a make rule that lists the headers.
    rule_target: str | None

    @property
    def only_preprocesses(self) -> bool:
        return not _PREPROCESSES.isdisjoint(self.flags)

    @property
    def makes_one_object(self) -> bool:
        return len(self.sources) == 1 and bool({"-c", "-dc"} & set(self.flags)) and not self.only_preprocesses

    @property
    def object_file(self) -> str:
        return self.output or f"{Path(self.sources[0]).stem}.o"


def pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each word with the name of its flag, or with "" if it is not the value of one that we know."""
    remaining = iter(words)
    for word in remaining:
        name, has_value, value = word.partition("=")
        joined = _JOINED.fullmatch(word)
        if name in _WITH_A_VALUE:
            name, value = _WITH_A_VALUE[name], value if has_value else next(remaining, "")
        elif joined:
            name, value = joined.groups()
        elif word in _PASSES_ON:
            name, value = "", f"{word}{'=' * (len(word) > 2)}{next(remaining, '')}"
            if word == "-Xlinker":  # gcc has no joined form.
                yield "", word
                value = value.partition("=")[2]
        else:
            name, value = "", word
        if name == "@":
            yield from pairs(shlex.split(os.fsdecode(Path(value).read_bytes())))
        else:
            yield name, value


def parse(words: list[str]) -> Arguments:
    found = list(pairs(words))
    last, plain = dict(found), [value for name, value in found if not name]
    sources = [word for word in plain if word.endswith(_SOURCE_SUFFIXES) and not word.startswith("-")]
    arguments = Arguments(
        sources,
        [(name, value) for name, value in found if name in SEARCH_FLAGS],
        [value for name, value in found if name == "-include"],
        [word for word in plain if word not in sources],
        last.get("-o"),
        last.get("-MF"),
        last.get("-MT"),
    )
    if not arguments.makes_one_object:
        return arguments
    asks_for_rule = any(word in _WRITES_RULE for word in plain)
    rule = arguments.rule or (f"{os.path.splitext(arguments.object_file)[0]}.d" if asks_for_rule else None)
    return arguments._replace(flags=[word for word in arguments.flags if word not in _WRITES_RULE], rule=rule)


def without(words: list[str], pattern: str) -> tuple[list[str], list[str]]:
    """The values of the flags whose name matches `pattern`, and the other words."""
    values, others, remaining = [], [], iter(words)
    for word in remaining:
        match = re.fullmatch(f"(?:{pattern})(=.*)?", word)
        if match:
            values.append(match.group(1)[1:] if match.group(1) else next(remaining, ""))
        else:
            others.append(word)
    return values, others
