"""Compiles the real kernel sources for the CPU against the stand-in in this folder, and routes CPU tensors to them."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import itertools
import os
import struct
import subprocess
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock

from fusedops import _native
from fusedops.ops import replay

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
CACHE = ROOT / "build" / "host"

_FLAGS = [
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-fno-gnu-unique",
    "-fno-semantic-interposition",
    "-fno-strict-aliasing",
    "-DPy_LIMITED_API=0x03070000",
]
# Makes every access call a hook in machine.cpp, with no sanitizer runtime.
_GUARDS = [
    "-fsanitize=kernel-address,alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]


def _compile(source, csrc):
    """Return the object file, named by the digest of the preprocessed text so that only what changed is rebuilt."""
    command = [os.environ.get("CXX", "g++"), *_FLAGS, *(_GUARDS if source.suffix == ".cu" else [])]
    includes = [f"-I{folder}" for folder in (HERE, csrc, sysconfig.get_paths()["include"])]
    text = subprocess.check_output([*command, *includes, "-E", "-P", "-x", "c++", str(source)])
    target = CACHE / f"{source.stem}-{hashlib.sha256(repr(command).encode() + text).hexdigest()[:16]}.o"
    if not target.exists():
        partial = target.with_suffix(".part")
        subprocess.run([*command, "-c", "-x", "c++-cpp-output", "-", "-o", str(partial)], input=text, check=True)
        partial.replace(target)
    return str(target)


def build(csrc=CSRC):
    sources = [path for pattern in ("*.cu", "*.cpp") for path in csrc.rglob(pattern) if path.parent.name != "platform"]
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(str(CACHE / "lock")), ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(lambda source: _compile(source, csrc), [*sorted(sources), HERE / "machine.cpp"]))
        names = "".join(Path(path).name for path in objects)
        library = CACHE / f"{hashlib.sha256(names.encode()).hexdigest()[:16]}.so"
        if not library.exists():
            subprocess.run(
                [os.environ.get("CXX", "g++"), "-shared", "-Wl,-Bsymbolic", *objects, "-o", str(library)], check=True
            )
    return library


# The recorder of a tape must not take the stand-in's own ops for the program's.
_unseen = getattr(torch._C, "_DisableTorchDispatch", contextlib.nullcontext)


def _extent(tensor):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


class Machine:
    """Stands in for `fusedops._C`, and tells the guards which memory each launch may touch."""

    def __init__(self, library):
        spec = importlib.util.spec_from_file_location("_C", str(library))
        self.binary = importlib.util.module_from_spec(spec)
        self._allow = ctypes.CDLL(str(library)).allow_tensors
        self._lock = threading.Lock()
        self._tabulated = []

    def tabulate(self, lists):
        self._tabulated = lists
        return self.binary.tabulate(lists)

    def repeat(self, *arguments):
        """Unguarded: the call that was recorded had the same sizes, and was checked."""
        with self._lock:
            self._allow((ctypes.c_size_t * 2)(1, 2**63), 1)
            return self.binary.repeat(*arguments)

    def __getattr__(self, name):
        function = getattr(self.binary, name)
        is_launcher = not name.startswith(("describe_", "record_", "run_")) and not name.endswith("_bytes")
        return functools.partial(self._launch, name) if is_launcher else function

    def _launch(self, name, *fields):
        tensors = [field for field in fields if isinstance(field, torch.Tensor)]
        if name.startswith("multi_tensor"):
            tensors += itertools.chain(*self._tabulated)
        elif name != "pack" and fields[2] is not None and tensors[0] is not tensors[1]:
            # The output comes first. Poison shows what a kernel misses of it.
            with _unseen():
                tensors[0].detach().fill_(float("nan"))
        bounds = [address for tensor in tensors for address in _extent(tensor)]
        if name == "pack":  # Its table may be from an earlier `tabulate` than the last.
            for size, address, _ in struct.iter_unpack("3q", fields[-1][16:]):
                bounds += address, address + 4 * size
        with self._lock:
            self._allow((ctypes.c_size_t * len(bounds))(*bounds), len(bounds) // 2)
            return getattr(self.binary, name)(*fields)

    def install(self, monkeypatch):
        stand_ins = {
            "serves": lambda x: x.device.type == "cpu",
            "has_tensor_cores": lambda x: True,
            "processors": lambda x: 132,
            "current_device": lambda: -1,
            "raw_stream": lambda device: 0,
            **{name: getattr(_native, name) for name in ("_binary", "repeat", "tabulate")},  # Restored afterwards.
        }
        for name, value in stand_ins.items():
            monkeypatch.setattr(_native, name, value)
        _native.adopt(self)
        replay.forget()
