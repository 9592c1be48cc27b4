"""Making a filter, and the three uses of upfirdn2d that choose their own padding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.arguments import ArgumentError, IntOrInts, filter_size, parse_factors, parse_padding
from fusedops.ops.upfirdn2d import upfirdn2d

# From this many taps, two passes beat one pass of the outer product.
_SEPARABLE_FROM = 8


def setup_filter(
    f: Any,
    device: torch.device | str = "cpu",
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """Turn taps (None, a number, a list, an array or a tensor) into a new float32 filter for `upfirdn2d`.

    One axis of fewer than 8 taps becomes its outer product, unless `separable` says otherwise. `normalize` makes the
    taps sum to 1, and `gain` then scales the filter's whole two-dimensional response.
    """
    taps = torch.as_tensor(1 if f is None else f, dtype=torch.float32)
    taps = taps.reshape(1) if taps.dim() == 0 else taps
    width, _ = filter_size(taps)
    if separable is None:
        separable = taps.dim() == 1 and width >= _SEPARABLE_FROM
    if separable and taps.dim() == 2:
        raise ArgumentError(f"a separable filter has one axis, got {list(taps.shape)}. Leave `separable` out.")
    if not separable and taps.dim() == 1:
        taps = taps[:, None] * taps[None, :]
    if normalize:
        taps = taps / taps.sum()
    if flip_filter:
        taps = taps.flip(list(range(taps.dim())))
    result: Tensor = (taps * gain ** (taps.dim() / 2)).to(device)
    return result


def upsampling_padding(f: Tensor | None, up: IntOrInts, padding: IntOrInts) -> list[int]:
    """Add to `padding` what makes the output exactly `up` times the input, and centred on it."""
    (width, height), (x, y) = filter_size(f), parse_factors(up, "up")
    extra = ((width + x - 1) // 2, (width - x) // 2, (height + y - 1) // 2, (height - y) // 2)
    return [a + b for a, b in zip(parse_padding(padding), extra)]


def downsampling_padding(f: Tensor | None, down: IntOrInts, padding: IntOrInts) -> list[int]:
    """Add to `padding` what makes the output `down` times smaller than the input, and centred on it."""
    (width, height), (x, y) = filter_size(f), parse_factors(down, "down")
    extra = ((width - x + 1) // 2, (width - x) // 2, (height - y + 1) // 2, (height - y) // 2)
    return [a + b for a, b in zip(parse_padding(padding), extra)]


def filter2d(
    x: Tensor, f: Tensor | None, padding: IntOrInts = 0, flip_filter: bool = False, gain: float = 1, impl: str = "cuda"
) -> Tensor:
    """Filter x, keeping its size. `padding` is added to what that needs."""
    return upfirdn2d(x, f, 1, 1, downsampling_padding(f, 1, padding), flip_filter, gain, impl)


def upsample2d(
    x: Tensor,
    f: Tensor | None,
    up: IntOrInts = 2,
    padding: IntOrInts = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Enlarge x by `up`, keeping its brightness. `padding` is added to what that needs."""
    up_x, up_y = parse_factors(up, "up")
    return upfirdn2d(x, f, up, 1, upsampling_padding(f, up, padding), flip_filter, gain * up_x * up_y, impl)


def downsample2d(
    x: Tensor,
    f: Tensor | None,
    down: IntOrInts = 2,
    padding: IntOrInts = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Shrink x by `down`. `padding` is added to what that needs."""
    return upfirdn2d(x, f, 1, down, downsampling_padding(f, down, padding), flip_filter, gain, impl)
