"""What a wheel gains, so that it says how to rebuild it under another torch or on another GPU."""

from __future__ import annotations

import inspect
import io
import re
import tokenize
from pathlib import Path

from fusedops.builder.environment import Environment
from fusedops.prebuilt import binaries, owners

_GUARD = '''"""Written by fusedops: this package's compiled modules fit one build of torch, and some GPUs."""

from __future__ import annotations

import os
import warnings

import torch

_NAME, _METADATA, _COMMAND = {name!a}, {metadata!a}, {command!a}
_TORCH, _CUDA = {torch!a}, {cuda!a}
_MACHINE_CODE, _PTX = {machine_code!a}, {ptx!a}


{functions}

def _cure():
    return "Build it again: " + (_COMMAND or reinstall_command(os.path.join(os.path.dirname(__file__), _METADATA)))


def _check_gpus():
    gpus = ["%d.%d" % torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    if _MACHINE_CODE and gpus and not any(runs_on(gpu, _MACHINE_CODE, _PTX) for gpu in gpus):
        found = _NAME, " ".join(_MACHINE_CODE), " ".join(sorted(set(gpus))), _cure()
        warnings.warn("%s has code for the GPUs %s, and this one is %s, so its kernels cannot run. %s" % found)


def _release(version, cuda):
    return version.split(".")[:2], str(cuda).split(".")[0]


if _release(torch.__version__, torch.version.cuda) != _release(_TORCH, _CUDA):
    _found = _NAME, _TORCH, _CUDA, torch.__version__, torch.version.cuda, _cure()
    raise ImportError("%s was built for torch %s with CUDA %s. This is torch %s with CUDA %s. %s" % _found)
torch.cuda._lazy_call(_check_gpus)  # Asking now would start CUDA.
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
# A script beside a package imports the checkout's copy of it, which lacks what the build has made.
_FOR_THE_CHECKOUT = """import importlib.machinery
import os
import sys

_CHECKOUT, _MADE = {checkout!a}, {made!a}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in _MADE and any((os.path.realpath(folder) + os.sep).startswith(_CHECKOUT) for folder in path or ()):
            __import__({guard!a})
            installed = os.path.join(os.path.dirname(__file__), *name.split(".")[:-1])
            return importlib.machinery.PathFinder.find_spec(name, [installed])


sys.meta_path.append(_Finder)
"""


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


def _own_module(root: Path, role: str) -> str:
    name = next(root.glob("*.dist-info")).name.partition("-")[0]
    return f"_{re.sub(r'[^0-9a-z]', '_', name.lower())}_{role}"


def guard(root: Path, modules: list[Path], target: Environment, command: str | None) -> None:
    """`root` is an unpacked wheel. Without a command, the guard finds one from where the wheel was installed from."""
    metadata, module = next(root.glob("*.dist-info")).name, _own_module(root, "built_for")
    contents = list(map(binaries.read, modules))
    source = _GUARD.format(
        name=metadata.partition("-")[0],
        metadata=metadata,
        command=command,
        torch=target.torch,
        cuda=target.cuda,
        machine_code=sorted({gpu for each in contents for gpu in each.machine_code}, key=float),
        ptx=sorted({gpu for each in contents for gpu in each.ptx}, key=float),
        functions="\n\n".join([inspect.getsource(binaries.runs_on), inspect.getsource(owners.reinstall_command)]),
    )
    (root / f"{module}.py").write_text(source, "ascii")
    packages = set()
    for file in modules:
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


def serve_checkout(root: Path, checkout: Path, own_files: set[str]) -> None:
    """Lets the checkout's copy of a package import the wheel's compiled and generated modules. `own_files` has each
    of the checkout's files as FOLDER/NAME."""
    files = [file.relative_to(root) for file in root.glob("*/**/*") if file.suffix in (".so", ".py")]
    made = [file for file in files if file.suffix == ".so" or "/".join(file.parts[-2:]) not in own_files]
    names = sorted({".".join([*file.parts[:-1], file.name.partition(".")[0]]) for file in made})
    module, guard_module = _own_module(root, "in_checkout"), _own_module(root, "built_for")
    if names and (root / f"{guard_module}.py").exists():
        source = _FOR_THE_CHECKOUT.format(checkout=f"{checkout}/", made=names, guard=guard_module)
        (root / f"{module}.py").write_text(source, "ascii")
        (root / f"{module}.pth").write_text(f"import {module}\n", "ascii")
