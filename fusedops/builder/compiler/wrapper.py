"""What `nvcc`, `g++` and `gcc` run: it corrects their arguments, compiles, and checks what the compiler has read."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fusedops._settings import LEAN_HEADERS
from fusedops.builder import cures, events
from fusedops.builder.compiler import arguments, attempts, context, flags, linking, objects, rules, search
from fusedops.builder.compiler.arguments import Arguments
from fusedops.builder.compiler.context import Build, Toolchain, is_within
from fusedops.builder.compiler.jobs import Job
from fusedops.builder.compiler.links import Links
from fusedops.builder.events import Event
from fusedops.prebuilt.keys import split_architectures
from fusedops.toolchain import cache

# What in a source file shows that it has needed one of the headers' cures.
_SIGNS = {
    "dispatch": rb"AT_DISPATCH_\w+\s*\([^\"]*?\.type\(\)\s*,",
    "old-macros": rb"\b(AT_CHECK|CHECK_(EQ|NE|LE|LT|GE|GT))\s*\(",
    "thc": rb"include\s*[<\"](TH/TH|THC/THC(General|Blas)?)\.h",
    "thrust-functors": rb"thrust::(unary|binary)_function\b",
    "lerp": rb"\bfloat\s+lerp\s*\(\s*float",
}
_IN_FORCED_HEADER = ("dispatch", "old-macros", "std-headers", "thrust-functors")
_FOR_DEBUGGERS = re.compile(r"-g(gdb)?[1-3]?|-G|--(device-)?debug|-lineinfo|--generate-line-info")
# These write further files, or may hold a relative path.
_NEEDS_ITS_FOLDER = re.compile(
    r"(?!-[DU]|-f\w+-prefix-map).*(/|-I|-i[sdqn]|keep|save-temps|coverage|profile|split-dwarf).*"
)


def _job(role: str, given: Arguments, toolchain: Toolchain, build: Build) -> Job:
    role = flags.role_for(role, given)
    is_cxx = flags.is_cxx(role, given)
    standards, words = arguments.without(flags.corrected(role, given.flags, toolchain), "--?std")
    standards = [standard for standard in standards if ("++" in standard) == is_cxx]
    gpus = flags.architectures(words, build.wanted) if role == "nvcc" else None
    own_gpus, forced = flags.own_gpus(words), given.forced
    if is_cxx:
        words = flags.with_torchs_abi(words, toolchain)
        words += [
            f"-DFUSEDOPS_NO_{name.upper().replace('-', '_')}" for name in _IN_FORCED_HEADER if not cures.is_on(name)
        ]
        forced = [*forced, "fusedops_cures.h"]
    return Job(
        role,
        given.sources,
        search.folders(given.folders, toolchain, build),
        forced,
        split_architectures(words)[1] if gpus else words,
        is_cxx,
        standards[-1] if standards else None,
        *(gpus or ([], [])),
        own_gpus,
        build.is_lean and LEAN_HEADERS.is_on() and given.makes_one_object,
    )


def _is_portable(given: Arguments, job: Job, build: Build) -> bool:
    if not given.makes_one_object or any(map(_NEEDS_ITS_FOLDER.fullmatch, job.flags)):
        return False
    return not (build.is_in_place and any(map(_FOR_DEBUGGERS.fullmatch, job.flags)))


def _check(files: list[str], source: str, toolchain: Toolchain, build: Build) -> bool:
    """Whether all of CUDA's and torch's headers among these files are the right ones."""
    others = [file for file in files if not is_within(file, *search.ours(toolchain))]
    wrong = search.of_another_toolkit(others, build)
    if wrong:
        print(f"{os.path.realpath(source)}:1: error: it includes {wrong}, of another CUDA or torch", file=sys.stderr)
        return False
    for file in others:
        if not search.is_of_the_system(file):
            events.report(Event.READ, file)
        text = Path(file).read_bytes() if is_within(file, build.project) else b""
        for name in (name for name, sign in _SIGNS.items() if re.search(sign, text)):
            cures.use(name)
    return True


def _files_read_by(job: Job, toolchain: Toolchain) -> list[str]:
    """For a command that compiles several files, or links too."""
    listing = job._replace(flags=[flag for flag in job.flags if flag not in ("-c", "-dc")], ptx=[])
    command = [*listing._replace(machine_code=job.machine_code[:1]).command(toolchain), "-M"]
    return rules.parse(subprocess.run(command, env=attempts.variables(), capture_output=True, check=False).stdout)


def _compile(role: str, given: Arguments, toolchain: Toolchain, build: Build, scratch: Path) -> int:
    job = _job(role, given, toolchain, build)
    is_portable = _is_portable(given, job, build)
    links, source = Links(scratch, is_portable), os.path.realpath(given.sources[0])
    job = links.apply(job)
    if is_portable:
        outcome = objects.compile_in(scratch, job, toolchain)
    else:
        named = {"-o": given.output, "-MF": given.rule, "-MT": given.rule_target}
        ending = [word for flag, value in named.items() if value for word in (flag, value)]
        if given.makes_one_object:
            ending = ["-o", str(scratch / objects.OBJECT), "-MD", "-MF", str(scratch / objects.RULE)]
        elif not (given.only_preprocesses or {"-c", "-dc", "-S"} & set(job.flags)):
            job = job._replace(flags=linking.corrected(role, job.flags, toolchain))
        if not given.only_preprocesses:
            events.report(Event.COMPILING, source)
        outcome = attempts.run(job, ending, toolchain, scratch)
    sys.stderr.buffer.write(os.fsencode(links.real(outcome.errors)))
    sys.stderr.flush()
    if given.only_preprocesses:
        return outcome.status
    for event, text in outcome.events:
        events.report(event, text)
    is_right = outcome.status == 0
    if is_right:
        listed = rules.read(scratch / objects.RULE) if given.makes_one_object else _files_read_by(job, toolchain)
        files = [file for file in links.real_files(listed) if not is_within(file, str(scratch))]
        is_right = _check(files, source, toolchain, build)
    if is_right and given.makes_one_object:
        shutil.copyfile(scratch / objects.OBJECT, given.object_file)
        if given.rule:
            rules.write(Path(given.rule), given.rule_target or given.object_file, files)
    for each in given.sources:
        events.report(Event.COMPILED if is_right else Event.FAILED, os.path.realpath(each))
    return 0 if is_right else outcome.status or 1


def _link(role: str, words: list[str], toolchain: Toolchain, build: Build) -> int:
    """Or whatever else has no source file."""
    if any(word.endswith((".o", ".a", ".so")) or word.startswith("@") for word in words):
        words = linking.corrected(role, flags.corrected(role, words, toolchain), toolchain)
        gpus = flags.architectures(words, build.wanted) if role == "nvcc" else None
        words = [*split_architectures(words)[1], *gpus.flags()] if gpus else words
    if role == "nvcc":
        words = [*arguments.without(words, "-ccbin|--compiler-bindir")[1], "-ccbin", toolchain.programs["g++"]]
    return subprocess.call([toolchain.programs[role], *words], env=attempts.variables())


def main(folder: str, role: str, *given: str) -> int:
    home, words = Path(folder), list(given)
    is_question = role == "nvcc" and set(words) <= {"-V", "--version"}
    if is_question:
        events.report(Event.ASKED_NVCC)
    build = context.read_build()
    if build is None or not (home / context.TOOLCHAIN_FILE).exists():
        from fusedops.builder.home import Home

        if is_question and not (home / context.TOOLCHAIN_FILE).exists():
            print(Home(home).nvcc_banner() if words else "nvcc fatal   : No input files specified")
            return int(not words)
        build = Home(home).prepare_for_compiler(build)
    toolchain = context.read_toolchain(home)
    if role == "nvcc":
        before, after = (shlex.split(os.environ.get(f"NVCC_{end}_FLAGS", "")) for end in ("PREPEND", "APPEND"))
        words = [*before, *words, *after]
    parsed = arguments.parse(words)
    if not parsed.sources:
        return _link(role, words, toolchain, build)
    if "CMakeFiles" in Path.cwd().parts and not any(part.endswith(".dir") for part in Path.cwd().parts):
        os.environ.pop(events.WORK, None)  # CMake is examining the compiler.
    work = cache.cache_root() / "work"
    work.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="compile-", dir=work) as scratch:
        return _compile(role, parsed, toolchain, build, Path(os.path.realpath(scratch)))
