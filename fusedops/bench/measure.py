"""Timing one call, and one case for every contender."""

from __future__ import annotations

import statistics
import time
from typing import Any, Callable, Iterable, Iterator

import torch

from fusedops._compat import backward_on_this_thread
from fusedops.bench.cases import AnyCase
from fusedops.bench.contenders import Contender

_BATCHES = 7
_BATCH_SECONDS = 0.01
_COPY_BYTES = 2**29  # Ten times the largest cache.


def _batch_seconds(call: Callable[[], object], count: int, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # Keeps the GPU busy while the first timed call is being queued.
    begin.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3 / count


def seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    """The median over batches of back-to-back calls, after a warm-up."""
    _batch_seconds(call, 1, device)
    count = max(1, min(1000, round(_BATCH_SECONDS / max(_batch_seconds(call, 2, device), 1e-6))))
    return statistics.median(_batch_seconds(call, count, device) for _ in range(_BATCHES))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes per second of a large copy, counting reads and writes."""
    source = torch.rand(_COPY_BYTES // 4, device=device)
    target = torch.empty_like(source)
    return 2 * _COPY_BYTES / seconds_per_call(lambda: target.copy_(source), device)


def measure_case(
    case: AnyCase, contenders: dict[str, Contender], device: torch.device, bandwidth: float
) -> dict[str, Any]:
    """Return one row of the report. The first contender is ours, and its failure is not caught."""
    torch.manual_seed(0)
    arguments = case.arguments(device)
    row: dict[str, Any] = {"case": case.name, "microseconds": {}, "failures": {}}
    for position, (name, contender) in enumerate(contenders.items()):
        try:
            op = contender(case)
            if op is None:
                continue
            # Waking autograd's thread can take longer than the kernels, and is the same for every contender.
            with backward_on_this_thread():
                seconds = seconds_per_call(case.call(op, arguments), device)
        except Exception as error:
            if position == 0:
                raise
            if not isinstance(error, NotImplementedError):  # That one is how a peer declines a case.
                row["failures"][name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        row["microseconds"][name] = round(seconds * 1e6, 1)
        if position == 0:
            row["bytes"] = case.compulsory_bytes(op, arguments)
            row["share_of_copy"] = None if case.host_bound else round(row["bytes"] / bandwidth / seconds, 3)
    return row


def with_sums(
    cases: list[AnyCase], rows: Iterable[dict[str, Any]], known: list[AnyCase], bandwidth: float
) -> Iterator[dict[str, Any]]:
    """Pass the cases' rows on, and follow each group that is complete with its sum."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for case, row in zip(cases, rows):
        yield row
        members = groups.setdefault(case.group, [])
        members.append(row)
        if case.group and len(members) == sum(other.group == case.group for other in known):
            names = [name for name in row["microseconds"] if all(name in member["microseconds"] for member in members)]
            times = {name: round(sum(member["microseconds"][name] for member in members), 1) for name in names}
            moved = sum(member["bytes"] for member in members)
            share = round(moved / bandwidth / (times[names[0]] / 1e6), 3)
            yield {
                "case": f"{case.group}, sum",
                "microseconds": times,
                "failures": {},
                "bytes": moved,
                "share_of_copy": share,
            }
