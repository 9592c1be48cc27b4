"""Stands in the place of nvcc, g++ and gcc during a build. It corrects their flags, and reports what it has done."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

from fusedops.prebuilt.keys import split_architectures
from fusedops.toolchain.architectures import Architectures, number

HEADERS = Path(__file__).with_name("headers")
ODD = re.compile(r"[^\w@%+=,./-]")  # nvcc and ninja pass a path with such a character through a shell, unquoted.
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
_C_STANDARD = re.compile(r"-std=(c|gnu)\d\w")
# What in a source file shows that it has needed the headers' cures.
_SIGNS = {
    rb"AT_DISPATCH_\w+\s*\([^\"]*?\.type\(\)\s*,": "let AT_DISPATCH take x.type()",
    rb"\b(AT_CHECK|CHECK_(EQ|NE|LE|LT|GE|GT))\s*\(": "restored torch's old macros for checks",
    rb"include\s*[<\"](TH/TH|THC/THC(General|Blas)?)\.h": "stood in for the headers of TH and THC",
    rb"thrust::(unary|binary)_function\b": "kept Thrust's base classes for functors, which CUDA 13 drops",
    rb"\bfloat\s+lerp\s*\(\s*float": "kept C++20's lerp from clashing with its own",
}

Report = Callable[[str, str], None]


def plain_link(work: Path, folder: str) -> str:
    link = work / "links" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    link.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(os.path.abspath(folder))
    return str(link)


def _without(words: list[str], pattern: str) -> tuple[list[str], list[str]]:
    """The flags that match `pattern`, each as name=value, and the other words."""
    found, others, remaining = [], [], iter(words)
    for word in remaining:
        if re.fullmatch(f"({pattern})(=.*)?", word):
            found.append(word if "=" in word else f"{word}={next(remaining, '')}")
        else:
            others.append(word)
    return found, others


def _for_nvcc(words: list[str], settings: dict[str, Any], report: Report) -> list[str]:
    own, words = split_architectures(words)
    if own:
        report("cure", "replaced its own architecture flags")

    def special(capability: str) -> str:
        """Code that asks for 9.0a uses instructions that 9.0 lacks."""
        return capability + "a" * any(f"_{number(capability)}a" in word for word in own)

    targets = Architectures([special(capability) for capability in settings["machine_code"]], settings["ptx"])
    words = _without(words, "-ccbin|--compiler-bindir|--?Werror")[1]
    # CUDA 13 hides a kernel template's stub from other files, and kernels from other libraries.
    linkage = ["-static-global-template-stub=false", "-device-entity-has-hidden-visibility=false"]
    return [*words, "-ccbin", settings["g++"], *targets.flags(), *(linkage if settings["cuda"] >= 13 else [])]


def _from_project(folder: str, report: Report) -> list[str]:
    """setup.py means a relative include folder from its own place, and torch runs ninja in another."""
    project = os.environ.get("FUSEDOPS_PROJECT", ".")
    meant = os.path.realpath(os.path.join(project, folder))
    if meant == os.path.realpath(folder) or not os.path.isdir(meant):
        return []
    report("cure", "looked for its relative include folders beside setup.py")
    return [meant]


def corrected(role: str, words: list[str], settings: dict[str, Any], work: Path, report: Report) -> list[str]:
    """The arguments for compiling one file."""
    if role == "nvcc":
        words = _for_nvcc(words, settings, report)
    dropped = [word for word in words if word in ("-march=native", "-mtune=native") or word.startswith("-Werror")]
    if dropped:
        report("cure", f"left out {' '.join(dropped)}")
    words = [word for word in words if word not in dropped]
    meant = []
    for index, word in enumerate(words):
        prefix = "-I" if word.startswith("-I") else "" if index and words[index - 1] in ("-I", "-isystem") else None
        if prefix is None or word == "-I":
            continue
        folder = word[len(prefix) :]
        meant += _from_project(folder, report)
        if ODD.search(word):
            words[index] = prefix + plain_link(work, folder)
    words += [f"-I{plain_link(work, folder)}" for folder in meant]
    words = [*settings["first_includes"], *words, "-isystem", str(work / "cuda" / "include")]
    if role != "g++" and any(word.endswith(".c") for word in words):  # g++ compiles such a file as C++.
        return words
    asked, words = _without(words, "--?std")
    years = [int(year) for flag in asked for year in re.findall(r"\+\+(1[147]|2\d)$", flag)]
    if any(year < settings["standard"] for year in years):
        report("cure", f"raised its -std to C++{settings['standard']}, which this torch needs")
    dialect = "gnu" if role != "nvcc" and any("gnu++" in flag for flag in asked) else "c"
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={settings['cxx11_abi']}"
    words = [word for word in words if not word.startswith(abi[:-1])]
    headers = plain_link(work, str(HEADERS))
    cures = ["-include", f"{headers}/fusedops_cures.h", "-isystem", headers]
    return [*words, f"-std={dialect}++{max([settings['standard'], *years])}", abi, *cures]


def for_linking(words: list[str], work: Path) -> list[str]:
    """torch's CMake files name CUDA libraries that the module may not call, and that torch may not load for it."""

    def is_library(word: str) -> bool:
        return word.endswith(".so") and Path(word).parent == work / "cuda" / "lib64"

    return [
        part
        for word in words
        for part in (("-Wl,--push-state,--as-needed", word, "-Wl,--pop-state") if is_library(word) else (word,))
    ]


def _own_files(dependencies: Path, settings: dict[str, Any]) -> list[str]:
    """The files of a make rule that are neither the toolchain's, torch's nor Python's."""
    text = os.fsdecode(dependencies.read_bytes()).replace("\\\n", " ").partition(": ")[2]
    paths = {os.path.realpath(word.replace("\\ ", " ")) for word in re.findall(r"(?:\\ |\S)+", text)}
    return sorted(path for path in paths if not path.startswith(tuple(settings["foreign"])) and os.path.isfile(path))


def main(folder: str, role: str, *arguments: str) -> int:
    work, words = Path(folder), list(arguments)
    settings = json.loads((work / "settings.json").read_text(encoding="utf-8"))

    def report(kind: str, text: str) -> None:
        if "CMakeFiles" in Path.cwd().parts or "/tmpxft_" in text:  # CMake or nvcc is examining a compiler.
            return
        with (work / "events").open("a", encoding="utf-8") as events:
            events.write(json.dumps([kind, text]) + "\n")

    sources = [word for word in words if word.endswith(_SOURCE_SUFFIXES)]
    if not sources:
        if role == "nvcc" and {"-V", "--version"} & set(words):
            report("asked nvcc", "")
        elif role == "nvcc" and "-o" in words:  # It links device code.
            words = _for_nvcc(words, settings, report)
        elif role != "nvcc":
            words = for_linking(words, work)
        return subprocess.call([settings[role], *words])
    if role == "g++" and sources[0].endswith(".c") and any(map(_C_STANDARD.fullmatch, words)):
        report("cure", "compiled its C files as C, which torch hands to g++")
        role, words = "gcc", [word for word in words if not word.startswith("-std=c++")]
    words = corrected(role, words, settings, work, report)
    if "-MF" not in words and "-c" in words:
        words += ["-MD", "-MF", str(work / f"{os.getpid()}.d")]
    report("compiling", os.path.realpath(sources[0]))
    status = subprocess.call([settings[role], *words])
    report("failed" if status else "compiled", os.path.realpath(sources[0]))
    rule = Path(words[words.index("-MF") + 1]) if "-MF" in words else None
    for path in _own_files(rule, settings) if rule and not status else ():
        report("read", path)
        for sign, cure in _SIGNS.items():
            if re.search(sign, Path(path).read_bytes()):
                report("cure", cure)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
