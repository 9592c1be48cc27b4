"""Checks and conversions that the ops share. Nothing reaches a kernel without passing through here."""

from __future__ import annotations

import operator
from typing import Any, Sequence, Union

import torch

from fusedops import _native
from fusedops._compat import has_storage, intercepts_ops, is_dynamo_tracing, is_negated, is_transforming, storage_bytes

DTYPES = tuple(_native.DTYPES)  # Those that the ops take.
IntOrInts = Union[int, Sequence[int]]

# Networks use factors up to 8 and up to 48 taps. Far past that a call is a mistake that could keep a GPU for hours.
MAX_FACTOR, MAX_TAPS = 256, 1024


class ArgumentError(ValueError, RuntimeError):
    """Also a RuntimeError, which is what callers of the compiled extensions catch."""


class ArgumentTypeError(TypeError, RuntimeError):
    """Also a RuntimeError, which is what callers of the compiled extensions catch."""


def check_input(x: torch.Tensor, name: str = "x") -> None:
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, got {type(x).__name__}. Convert it with torch.as_tensor().")
    if x.dtype not in _native.DTYPES:
        raise ArgumentTypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}. Convert it with .float()."
        )
    check_memory(x, name)


def check_memory(x: torch.Tensor, name: str) -> None:
    if is_dynamo_tracing():  # It has already resolved or refused such tensors.
        return
    if x.layout is not torch.strided or getattr(x, "is_nested", False):
        found = "a nested one" if getattr(x, "is_nested", False) else x.layout
        raise ArgumentTypeError(f"{name} must be a dense tensor, got {found}. Convert it, as with .to_dense().")
    if is_negated(x):
        raise ArgumentError(f"{name} must hold its values, got a negated view. Convert it with .resolve_neg().")
    check_storage(x, name)


def aligned(x: torch.Tensor, layout: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
    """x, or a copy of it, that is dense in this layout and starts at a multiple of 16 bytes."""
    return x if x.is_contiguous(memory_format=layout) and x.data_ptr() % 16 == 0 else x.clone(memory_format=layout)


def extent(x: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (last + 1) * x.element_size() if x.numel() else 0


def is_in_own_storage(x: torch.Tensor) -> bool:
    """False for fake, distributed, meta and transformed tensors, whose addresses mean nothing."""
    return not (is_transforming() or intercepts_ops(x) or x.device.type not in ("cpu", "cuda")) and has_storage(x)


def check_storage(x: torch.Tensor, name: str) -> None:
    """Sharding libraries resize a storage under its tensors. Neither our kernels nor torch's would notice."""
    if not is_in_own_storage(x) or not x.numel():
        return
    needed, found = int(x.storage_offset()) * x.element_size() + extent(x), storage_bytes(x)
    if found < needed:
        raise ArgumentError(
            f"{name} needs {needed} bytes of storage and has {found}: its memory has been freed or cut short. "
            "If it is sharded, gather it first."
        )


def check_writable(x: torch.Tensor, name: str) -> None:
    """Refuse a tensor in which two elements may share memory, as in one that was expanded."""
    if x.is_contiguous() or is_dynamo_tracing():
        return
    reach = 0
    for stride, size in sorted((stride, size) for stride, size in zip(x.stride(), x.shape) if size > 1):
        if stride <= reach:
            raise ArgumentError(
                f"{name} is written to, and its elements share memory (shape {list(x.shape)}, strides "
                f"{list(x.stride())}). Give it memory of its own with .clone()."
            )
        reach += (size - 1) * stride


def check_image(x: torch.Tensor) -> None:
    check_input(x)
    if x.dim() != 4:
        raise ArgumentError(f"x must have the shape [N, C, H, W], got {list(x.shape)}. Reshape it to four axes.")


def as_parameter(value: torch.Tensor, name: str, x: torch.Tensor) -> torch.Tensor:
    """Return a bias or filter in one of the two dtypes that the kernels read: float32, or that of x."""
    check_input(value, name)
    if value.device != x.device:
        raise ArgumentError(f"{name} is on {value.device} but x is on {x.device}. Move it with .to(x.device).")
    return value if value.dtype is x.dtype or value.dtype is torch.float32 else value.float()


def is_parameter(value: torch.Tensor | None, x: torch.Tensor, length: int | None = None) -> bool:
    """Whether `value` is None, or has a dtype that `as_parameter` returns and, if one is given, that length."""
    return value is None or (value.dtype in (x.dtype, torch.float32) and (length is None or value.shape == (length,)))


def as_bias(b: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    b = as_parameter(b, "the bias", x)
    try:
        length = x.shape[dim]
    except (IndexError, TypeError):
        raise ArgumentError(f"dim must name one of the {x.dim()} axes of x {list(x.shape)}, got {dim!r}.") from None
    if b.shape != (length,):
        raise ArgumentError(
            f"the bias must have the shape [{length}] to match axis {dim} of x {list(x.shape)}, got {list(b.shape)}."
        )
    return b


def as_clamp(clamp: float | None) -> float:
    """Return the clamp as the kernels take it: negative for none."""
    if clamp is None:
        return -1.0
    if not clamp >= 0:
        raise ArgumentError(f"clamp must be at least 0, got {clamp}. Pass None for no clamp.")
    return float(clamp)


def as_filter(f: torch.Tensor | None, name: str, x: torch.Tensor) -> torch.Tensor | None:
    filter_size(f)
    return None if f is None else as_parameter(f, name, x)


def sum_channels(y: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """A bias's gradient, in the bias's dtype."""
    others = [axis for axis in range(y.dim()) if axis != dim % y.dim()]
    return (y.sum(others, dtype=torch.promote_types(y.dtype, dtype)) if others else y).to(dtype)


def widen(x: torch.Tensor) -> torch.Tensor:
    """Return x in the dtype that it is computed in."""
    return x if x.dtype is torch.float64 else x.float()


def _integers(value: Any, name: str, lengths: tuple[int, ...], forms: str) -> tuple[int, ...]:
    try:
        items = tuple(map(operator.index, value if isinstance(value, (list, tuple)) else (value, value)))
    except TypeError:
        raise ArgumentTypeError(f"{name} must be {forms}, got {value!r}.") from None
    if len(items) not in lengths:
        raise ArgumentError(f"{name} must be {forms}, got {value!r}.")
    return items


def parse_factors(value: IntOrInts, name: str) -> tuple[int, int]:
    """Return (x, y)."""
    x, y = (value, value) if type(value) is int else _integers(value, name, (2,), "an integer or the integers [x, y]")
    if not (1 <= x <= MAX_FACTOR and 1 <= y <= MAX_FACTOR):
        raise ArgumentError(f"{name} must be at least 1 and at most {MAX_FACTOR}, got {value!r}.")
    return x, y


def parse_factor(value: int, name: str) -> int:
    """For ops that resample both axes alike."""
    x, y = parse_factors(value, name)
    if x != y:
        raise ArgumentError(f"{name} must be one integer for both axes, got {value!r}.")
    return x


def parse_padding(value: IntOrInts) -> tuple[int, int, int, int]:
    """Return (left, right, top, bottom)."""
    if type(value) is int:
        return value, value, value, value
    p = _integers(value, "padding", (2, 4), "an integer, the integers [x, y], or [left, right, top, bottom]")
    return (p[0], p[0], p[1], p[1]) if len(p) == 2 else (p[0], p[1], p[2], p[3])


def filter_size(f: torch.Tensor | None) -> tuple[int, int]:
    """Return (width, height). One axis of n taps stands for n x n, and None for a single 1."""
    if f is None:
        return 1, 1
    shape = f.shape if isinstance(f, torch.Tensor) else None
    if shape is None or len(shape) not in (1, 2) or 0 in shape:
        found = type(f).__name__ if shape is None else f"the shape {list(shape)}"
        raise ArgumentError(
            f"a filter must be a non-empty tensor of one or two axes, got {found}. Make it with setup_filter()."
        )
    if shape[-1] > MAX_TAPS or shape[0] > MAX_TAPS:
        raise ArgumentError(
            f"a filter may have {MAX_TAPS} taps on each axis, got {list(shape)}. Use torch.fft for more."
        )
    return shape[-1], shape[0]
