"""Reads a pickle, or either of torch.save's formats, and runs no code from it.

Nothing that a file names is imported. Each name on the allow-list stands for a function or class of ours, which
only holds data. torch's own loaders are not used: within a pickle they call `pickle.load` again, and `weights_only` is
missing or unsafe before torch 2.6.
"""

from __future__ import annotations

import codecs
import ctypes
import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops.checkpoints import CheckpointError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of torch.save's old format.
_NUMPY_TYPES = {
    **{"b1": torch.bool, "u1": torch.uint8, "i1": torch.int8, "i2": torch.int16, "i4": torch.int32, "i8": torch.int64},
    **{"f2": torch.float16, "f4": torch.float32, "f8": torch.float64},
}
_STORAGE_TYPES = {
    **{"Bool": torch.bool, "Byte": torch.uint8, "Int": torch.int32, "Long": torch.int64, "Half": torch.float16},
    **{"BFloat16": torch.bfloat16, "Float": torch.float32, "Double": torch.float64},
}
_AGAIN = "Download it again."


class Persistent(NamedTuple):
    """An object that NVIDIA's `persistence` has pickled with its source."""

    class_name: str
    source: str
    state: dict[str, Any]


class Inert:
    """Keeps the state of an object whose class we only need to get past."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class TensorFlowNetwork(Inert):
    pass


class _NumberType(Inert):
    def __init__(self, code: str, *_: object) -> None:
        self.code = code


class Array(Inert):
    """NumPy's."""

    def tensor(self) -> Tensor:
        _, shape, kind, is_fortran, data = self.state
        if kind.code not in _NUMPY_TYPES or kind.state[1] == ">":
            raise CheckpointError(f"has an array of the type {kind.state[1]}{kind.code}, which no generator has.")
        flat = _from_bytes(data, _NUMPY_TYPES[kind.code])
        return flat.view(shape[::-1]).permute(*range(len(shape))[::-1]) if is_fortran and shape else flat.view(shape)


def _fill(tensor: Tensor, data: bytes) -> Tensor:
    if len(data) != tensor.numel() * tensor.element_size():
        raise EOFError
    ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
    return tensor


def _from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    width = torch.empty(0, dtype=dtype).element_size()
    return _fill(torch.empty(len(data) // width, dtype=dtype, device="cpu"), data)


def _from_buffer(data: bytes, kind: _NumberType, shape: Sequence[int], order: str) -> Array:
    array = Array()
    array.state = 1, shape, kind, order == "F", data
    return array


def _tensor(storage: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int], *_: object) -> Tensor:
    if torch.Size(shape).numel() > storage.numel():  # A copy of it could have any size.
        raise CheckpointError("has a tensor that is larger than its data, which no generator has.")
    return storage.as_strided(shape, strides, offset)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin-1"),
    "builtins.bytearray": lambda data=b"": bytes(memoryview(data)),
    "builtins.set": set,
    "numpy.core.multiarray._reconstruct": lambda *_: Array(),
    "numpy.core.multiarray.scalar": lambda kind, data: _from_buffer(data, kind, (), "C").tensor().item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": lambda data: _read_stream(io.BytesIO(data), len(data)),
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: Persistent(
        meta["class_name"], meta["module_src"], meta["state"]
    ),
}
_CLASSES: dict[str, type] = {
    **dict.fromkeys(["collections.OrderedDict", "dnnlib.util.EasyDict"], dict),
    **dict.fromkeys(["argparse.Namespace", "numpy.ndarray", "torch.Size", "torch.device"], Inert),
    "dnnlib.tflib.network.Network": TensorFlowNetwork,
    "numpy.dtype": _NumberType,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], make_storage: Callable[[str, torch.dtype, int], Tensor]) -> None:
        super().__init__(stream)
        self._make_storage = make_storage
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Each answer is a new object, since a pickle can set attributes on what it gets."""
        full = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if full in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[full](*arguments)  # noqa: PLW0108
        if full in _CLASSES or module.startswith("torch.nn.modules."):
            return type(name, (_CLASSES.get(full, Inert),), {})
        if module == "torch" and name.replace("Storage", "") in _STORAGE_TYPES:
            return _STORAGE_TYPES[name.replace("Storage", "")]
        raise CheckpointError(
            f"needs {module}.{name}, and fusedops.load runs no code from a file. If you trust it, load it in its own "
            "repository under `fusedops run`."
        )

    def persistent_load(self, identity: Any) -> Tensor:
        _, dtype, key, _, count = identity[:5]
        if key not in self.storages:
            self.storages[key] = self._make_storage(key, dtype, count)
        return self.storages[key]


def _read_stream(stream: IO[bytes], size: int) -> Any:
    """A plain pickle, or torch's old format: five pickles, and then the bytes of each storage after its length."""

    def allocate(_: str, dtype: torch.dtype, count: int) -> Tensor:
        if count > size:
            raise EOFError
        return torch.empty(count, dtype=dtype, device="cpu")

    first = _Unpickler(stream, allocate).load()
    if not (isinstance(first, int) and first == _TORCH_MAGIC):
        return first
    readers = [_Unpickler(stream, allocate) for _ in range(4)]
    _, _, content, keys = (reader.load() for reader in readers)
    for key in keys:
        storage = readers[2].storages[key]
        stream.read(8)
        _fill(storage, stream.read(storage.numel() * storage.element_size()))
    return content


def _read_archive(stream: IO[bytes]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        main = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        if main is None:
            raise CheckpointError("is a ZIP archive, and not a checkpoint. Unpack it, and name the .pkl or .pt within.")
        folder = main.rpartition("/")[0]

        def storage(key: str, dtype: torch.dtype, _: int) -> Tensor:
            return _from_bytes(archive.read(f"{folder}/data/{key}"), dtype)

        return _Unpickler(io.BytesIO(archive.read(main)), storage).load()


def _check_start(start: bytes) -> None:
    text = start.decode("utf-8-sig", "replace").lstrip().lower()
    if not start:
        raise CheckpointError(f"is empty. {_AGAIN}")
    if text.startswith(("<", "{")):
        raise CheckpointError(
            f"is a web page, such as an error or a request to sign in, and not a checkpoint. {_AGAIN}"
        )
    if text.startswith("version https://git-lfs"):
        raise CheckpointError("is only a pointer of Git LFS. Run `git lfs pull` in its repository.")
    if not start.startswith((b"\x80", b"PK")):
        raise CheckpointError(f"begins with {start[:12]!r}, and so is neither a .pkl nor a .pt file.")


def read(file: Path) -> Any:
    with file.open("rb") as stream:
        start, size = stream.read(256), file.stat().st_size
        _check_start(start)
        stream.seek(0)
        try:
            return _read_archive(stream) if start.startswith(b"PK") else _read_stream(stream, size)
        except (CheckpointError, OSError):
            raise
        except Exception as error:  # Damaged bytes can raise nearly anything.
            detail = f"{type(error).__name__}: {error}".rstrip(": ")
            raise CheckpointError(f"is cut off or damaged: it has {size:,} bytes ({detail}). {_AGAIN}") from None
