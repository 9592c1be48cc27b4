"""Checks the modules of an unpacked wheel, guards them against another torch, and packs and tags the wheel."""

from __future__ import annotations

import io
import os
import re
import subprocess
import tokenize
from pathlib import Path

from fusedops.builder import environment
from fusedops.builder.workshop import Workshop
from fusedops.toolchain.architectures import number
from fusedops.toolchain.errors import BuildError

# torch has loaded all of these before the module is imported, and the driver supplies libcuda.
_OF_TORCH = ("libtorch*", "libc10*", "libcaffe2*", "libshm*", "libcu*", "libnv*", "libnccl*", "libgomp*")

_GUARD = '''"""Written by `fusedops build`: this package's compiled modules fit one build of torch."""

import torch

_BUILT_FOR = {built_for!a}
_FOUND = (".".join(torch.__version__.split(".")[:2]), str(torch.version.cuda).partition(".")[0])
if _FOUND != _BUILT_FOR:
    raise ImportError(
        {message!a}
        + " This is torch {{}} with CUDA {{}}. Build it again: ".format(torch.__version__, torch.version.cuda)
        + {command!a}
    )
'''
# Takes the place of a compiled module that is in no package.
_SHIM = """import importlib.util
import os
import sys

import {guard}

_spec = importlib.util.spec_from_file_location(__name__, os.path.join(os.path.dirname(__file__), {file!a}))
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
"""


def modules_in(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.so"))


def _python_tool(workshop: Workshop, *words: str | Path) -> None:
    programs = workshop.tools.packers / "bin"
    variables = {**environment.variables(), "PATH": os.pathsep.join([str(programs), os.defpath])}
    workshop.run(programs / "python", "-I", "-m", *words, env=variables)


def unpack(workshop: Workshop, wheel: Path, name: str) -> Path:
    _python_tool(workshop, "wheel", "unpack", "--dest", workshop.folder / name, wheel)
    return next((workshop.folder / name).iterdir())


def check_machine_code(workshop: Workshop, modules: list[Path]) -> None:
    compiled_cuda = bool(workshop.cuda_files("compiled"))
    found = {}
    for module in modules:
        command = [str(workshop.tools.compilers / "bin" / "cuobjdump"), "--list-elf", str(module)]
        listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        found[module.name] = set(re.findall(r"\.sm_(\d+)[af]?\.cubin", listed))
    wanted = {number(capability.rstrip("af")) for capability in workshop.wanted.machine_code}
    lacking = [
        name
        for name, codes in found.items()
        if (codes or (compiled_cuda and not any(found.values()))) and wanted - codes
    ]
    if lacking:
        missing = ", ".join(f"sm_{code}" for code in sorted(wanted - found[lacking[0]]))
        raise BuildError(
            f"{lacking[0]} has no machine code for {missing}. The full log is {workshop.log}",
            "remove any compiled files from the project, and check that it takes nvcc from CUDA_HOME.",
        )


def _with_import(source: bytes, module: str) -> bytes:
    """The import goes after the docstring and any `from __future__`, and keeps the file's encoding."""
    lines, after, first = source.splitlines(keepends=True), None, None
    significant = (
        t
        for t in tokenize.tokenize(io.BytesIO(source).readline)
        if t.type not in (tokenize.ENCODING, tokenize.COMMENT, tokenize.NL)
    )
    for token in significant:
        first = first or token
        if token.type in (tokenize.NEWLINE, tokenize.ENDMARKER):
            if first.type != tokenize.STRING and not re.match(r"from\s+__future__", first.line):
                after = first.start[0] - 1
                break
            first = None
    after = len(lines) if after is None else after
    head = b"".join(lines[:after])
    mark = b"\xef\xbb\xbf" if not head and source.startswith(b"\xef\xbb\xbf") else b""
    head += b"\n" * bool(head and not head.endswith((b"\n", b"\r")))
    return mark + head + f"__import__({module!a})\n".encode() + b"".join(lines[after:])[len(mark) :]


def guard(workshop: Workshop, root: Path, command: str) -> None:
    """Under another torch the wheel then says how to rebuild it, before the loader finds a symbol missing."""
    target, name = workshop.target, next(root.glob("*.dist-info")).name.partition("-")[0]
    module = f"_{re.sub(r'[^0-9a-z]', '_', name.lower())}_built_for"
    built_for = (".".join(target.torch.split(".")[:2]), str(target.cuda).partition(".")[0])
    message = f"{name} was built for torch {target.torch} with CUDA {target.cuda}."
    (root / f"{module}.py").write_text(_GUARD.format(built_for=built_for, message=message, command=command), "ascii")
    packages = set()
    for file in modules_in(root):
        inits = [folder / "__init__.py" for folder in file.parents if root in folder.parents]
        outermost = next((init for init in reversed(inits) if init.is_file()), None)
        if outermost is not None:
            packages.add(outermost)
        elif not file.name.startswith("lib") or ".cpython" in file.name:
            stem = file.name.partition(".")[0]
            moved = file.parent / f"{stem}.compiled" / file.name
            moved.parent.mkdir()
            file.rename(moved)
            shim = _SHIM.format(guard=module, file=str(moved.relative_to(file.parent)))
            file.with_name(f"{stem}.py").write_text(shim, "ascii")
    for init in packages:
        init.write_bytes(_with_import(init.read_bytes(), module))


def pack(workshop: Workshop, root: Path, destination: Path) -> None:
    """The wheel reaches `destination` only once the very files in it have loaded."""
    raw, repaired = (workshop.folder / f"{root.name}.{stage}" for stage in ("raw", "repaired"))
    raw.mkdir()
    _python_tool(workshop, "wheel", "pack", "--dest-dir", raw, root)
    excluded = [word for pattern in _OF_TORCH for word in ("--exclude", pattern)]
    _python_tool(workshop, "auditwheel", "repair", *excluded, "--wheel-dir", repaired, next(raw.iterdir()))
    wheel = next(repaired.iterdir())
    final = unpack(workshop, wheel, f"{root.name}.final")
    modules = [file for file in modules_in(final) if not file.parent.name.endswith(".libs")]
    stub = workshop.folder / "cuda" / "lib64" / "stubs" / "libcuda.so.1"
    workshop.run(
        workshop.target.python, environment.IN_TARGET, "load", stub, final, *modules, env=environment.variables()
    )
    destination.mkdir(parents=True, exist_ok=True)
    os.replace(wheel, destination / wheel.name)
