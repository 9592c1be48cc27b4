"""Looks for awkward shapes on which an op is much slower than on the nearest regular shape.

A regular shape is aligned, and has sides and channels that are multiples of 8. Both are timed on the GPU alone, and
compared by the bytes that they move in a second. The exit status is 1 if any ratio is below 0.7.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

import fusedops
from fusedops._compat import backward_on_this_thread
from fusedops.bench.cases import Case, low_pass
from fusedops.bench.lists import ListCase, list_cases
from fusedops.bench.measure import copy_bandwidth
from fusedops.dropin.apex_modules import amp_c

LEAST_RATIO = 0.7
MEGABYTES = (17, 100)  # Of the input. The first fits the H100's cache, and the second does not.
DEVICE = torch.device("cuda")


class Variant(NamedTuple):
    case: Case | ListCase
    offset: int = 0  # Elements by which the input starts past an aligned address.
    dtype: torch.dtype = torch.float32  # Of lists.

    @property
    def name(self) -> str:
        dtype = f" as {self.dtype}" * isinstance(self.case, ListCase)
        return self.case.name + dtype + f" offset {self.offset}" * bool(self.offset)


def _shifted(x: Tensor, offset: int) -> Tensor:
    moved = x.new_empty(x.numel() + offset).as_strided(x.shape, x.stride(), offset)
    return moved.copy_(x.detach()).requires_grad_(x.requires_grad)


def _seconds(call: Callable[[], object]) -> float:
    """The best of three batches, each queued while the GPU is kept waiting so that Python's time does not count."""
    call()
    times = []
    for _ in range(3):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(2_500_000)
        begin.record()
        for _ in range(4):
            call()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end) / 4e3)
    return float(min(times))


_speeds: dict[str, float] = {}


def bytes_per_second(variant: Variant) -> float:
    case, offset, dtype = variant
    if variant.name not in _speeds:
        arguments = case.arguments(DEVICE)
        if isinstance(case, ListCase):
            arguments["lists"] = [[_shifted(t.to(dtype), offset) for t in tensors] for tensors in arguments["lists"]]
            op = getattr(amp_c, case.op, fusedops.optim.FusedAdam)
        else:
            first, op = next(iter(arguments)), getattr(fusedops, case.op)
            arguments[first] = _shifted(arguments[first], offset) if offset else arguments[first]
        with backward_on_this_thread():
            _speeds[variant.name] = case.compulsory_bytes(op, arguments) / _seconds(case.call(op, arguments))
    return _speeds[variant.name]


def _regular(size: int) -> int:
    return max(8, (size + 4) // 8 * 8)


def _image_ops() -> Iterator[Case]:
    def make(op: str, label: str, **options: Any) -> Case:
        return Case(op, label, torch.float16, (), options)

    blur, twelve = fusedops.setup_filter([1, 3, 3, 1]), low_pass(12)
    yield make("bias_act", "", act="lrelu", clamp=256)
    yield make("upfirdn2d", "blur", f=blur, padding=1)
    yield make("upfirdn2d", "up 2", f=blur, up=2, padding=[2, 1, 2, 1])
    yield make("upfirdn2d", "down 2", f=blur, down=2, padding=1)
    yield make("upfirdn2d", "12 taps up 2", f=twelve, up=2, padding=[6, 5, 6, 5])
    yield make("upfirdn2d", "12 taps down 2", f=twelve, down=2, padding=-1)
    lrelu = functools.partial(make, "filtered_lrelu", down=2, clamp=256)
    yield lrelu("T", fu=twelve, fd=twelve, up=2, padding=[9, 8] * 2)
    yield lrelu("T up 4", fu=low_pass(24), fd=twelve, up=4, padding=[-6, -9] * 2)
    yield lrelu("R", fu=twelve, fd=low_pass(12, True), up=2, padding=[11, 10] * 2)


def _image_pairs(case: Case, elements: int) -> Iterator[tuple[Variant, Variant]]:
    def shaped(channels: int, side: int, batch: int = 0) -> Case:
        batch = batch or math.ceil(elements / channels / side**2)
        return case._replace(shape=(batch, channels, side, side))

    for side in (39, 41, 63, 65, 66, 255, 257, 258, 277, 1023, 1025):
        awkward = shaped(16 if side < 1000 else 8, side)
        yield Variant(awkward), Variant(shaped(awkward.shape[1], _regular(side), awkward.shape[0]))
    for side, offset in ((64, 1), (256, 1), (256, 2)):
        yield Variant(shaped(32, side), offset), Variant(shaped(32, side))
    for channels in (3, 12, 33, 51, 102, 127):
        yield Variant(shaped(channels, 64)), Variant(shaped(_regular(channels), 64))
    for batch in (1, 3, 7):
        channels = _regular(elements // batch // 128**2 + 4)
        yield Variant(shaped(channels, 128, batch)), Variant(shaped(_regular(channels * batch // 8), 128, 8))


def _norm_pairs(case: Case, elements: int) -> Iterator[tuple[Variant, Variant]]:
    def shaped(width: int, spare_rows: int = 0) -> Case:
        options = {"normalized_shape": (width,)}
        return case._replace(shape=(_regular(elements // width + 4) + spare_rows, width), options=options)

    for width in (100, 767, 1023, 1025, 1026, 4095, 4097, 5121, 8191, 8193):
        yield Variant(shaped(width)), Variant(shaped(_regular(width)))
    for width in (1024, 4096, 8192):
        yield Variant(shaped(width), 1), Variant(shaped(width))
        yield Variant(shaped(width, 1)), Variant(shaped(width))


def _list_pairs(op: str, dtype: torch.dtype, elements: int) -> Iterator[tuple[Variant, Variant]]:
    def listed(size: int, offset: int = 0) -> Variant:
        return Variant(ListCase(op, f"24 x {size}", ((size,),) * 24), offset, dtype)

    size = _regular(elements // 24 + 4)
    yield from ((awkward, listed(size)) for awkward in (listed(size + 1), listed(size, 1), listed(size, 2)))


def pairs() -> Iterator[tuple[Variant, Variant]]:
    for megabytes, half in itertools.product(MEGABYTES, (True, False)):
        elements = megabytes * 10**6 // (2 if half else 4)
        for case, last, mode in itertools.product(_image_ops(), (False, True), ("forward", "backward")):
            dtype = torch.float16 if half else torch.float32
            yield from _image_pairs(case._replace(dtype=dtype, channels_last=last, mode=mode), elements)
        dtype = torch.bfloat16 if half else torch.float32
        for op, mode in itertools.product(("layer_norm", "rms_norm"), ("forward", "gradient")):
            yield from _norm_pairs(Case(op, "", dtype, (), {}, mode=mode), elements)
        for op in dict.fromkeys(case.op for case in list_cases()):
            yield from _list_pairs(op, dtype, elements)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every pair's figures here")
    options = parser.parse_args()
    bandwidth, rows = copy_bandwidth(DEVICE), []
    for awkward, regular in pairs():
        if any(text in awkward.name for text in options.only):
            share, regular_share = (bytes_per_second(variant) / bandwidth for variant in (awkward, regular))
            rows.append((awkward.name, round(share, 3), round(regular_share, 3), round(share / regular_share, 3)))
    if options.json:
        options.json.write_text(json.dumps(rows), encoding="utf-8")
    cliffs = sorted((row for row in rows if row[3] < LEAST_RATIO), key=lambda row: row[3])
    for name, share, regular_share, ratio in cliffs:
        print(f"{ratio:.2f}  {share:4.0%} of copy against {regular_share:4.0%}  {name}")
    print(f"{len(cliffs)} of {len(rows)} shapes are below {LEAST_RATIO} on {torch.cuda.get_device_name()}.")
    return int(bool(cliffs))


if __name__ == "__main__":
    sys.exit(main())
