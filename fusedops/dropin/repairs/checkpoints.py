"""Lets torch.load read the harmless things that old checkpoints hold beside tensors. weights_only stays on."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, BinaryIO, Callable, ContextManager

from fusedops._wrapping import around

# Given torch, the refusal and the open file, it returns what to load again under, or None to let the refusal stand.
Remedy = Callable[[Any, Exception, BinaryIO], "ContextManager[Any] | None"]


def _load(remedy: Remedy, torch: Any, original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    is_path, start = isinstance(f, (str, os.PathLike)), 0
    if not is_path:
        if not getattr(f, "seekable", bool)():
            return original(f, *args, **kwargs)
        start = f.tell()
    try:
        return original(f, *args, **kwargs)
    except torch.serialization.pickle.UnpicklingError as refusal:
        with open(f, "rb") if is_path else contextlib.nullcontext(f) as stream:
            stream.seek(start)
            context = remedy(torch, refusal, stream)
            stream.seek(start)
        if context is None:
            raise
    with context:
        return torch.serialization.load(f, *args, **kwargs)


def retry_refusals(torch: Any, remedy: Remedy) -> None:
    """Wrap torch.load. A load that succeeds is not touched."""
    if hasattr(torch.serialization, "safe_globals"):
        around(torch, "load", _load, remedy, torch)
        torch.serialization.load = torch.load


def allow_namespace(torch: Any) -> None:
    """A Namespace only holds attributes, so weights_only stays as safe as it was."""
    import argparse

    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([argparse.Namespace])


class _NumberType:
    """Read in place of numpy.dtype, whose own __setstate__ would let a file make any bytes pass for a pointer."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


def _number(kind: _NumberType, data: bytes) -> Any:
    import numpy

    code = f"{kind.byte_order}{kind.code}"
    if not re.fullmatch(r"[<>=|][biufc]\d+", code):
        raise ValueError(
            f"the checkpoint holds a NumPy scalar of type {code!r}. If you trust it, set weights_only=False."
        )
    return numpy.frombuffer(data, code)[0]


def _read_numbers(torch: Any, refusal: Exception, stream: BinaryIO) -> ContextManager[Any] | None:
    if not re.search(r"GLOBAL numpy\._?core\.multiarray\.scalar ", str(refusal)):
        return None
    names = [(_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    context: ContextManager[Any] = torch.serialization.safe_globals([*names, (_NumberType, "numpy.dtype")])
    return context


def allow_numpy_numbers(torch: Any) -> None:
    """Such as the best FID so far."""
    retry_refusals(torch, _read_numbers)
