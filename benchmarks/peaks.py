"""Compares a program's peak of allocated GPU memory, as written and accelerated, with its checks and captures.

Each side of each case has a process of its own, since cuBLAS's workspaces outlast a network. The figures are MB, and
include the weights. The exit status is 1 if an accelerated peak is the higher.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import multiprocessing
import sys
from typing import Any, NamedTuple

import torch
from families import DEVICE, WRAPPERS, graphs_megabytes, load_sides, running
from generation import captured, prepare
from settings import gradient_step

BESIDE = ("nothing", "stream", "graph")
_CALLS = 40  # Enough for a capture, and for the first checks that repeat.


class Case(NamedTuple):
    beside: str
    pixels: int
    batch: int
    gradient: bool


def start_own_work(beside: str) -> Any:
    """A matrix product on another stream, and for `graph` a graph of it too, which is returned."""
    if beside == "nothing":
        return None
    product = functools.partial(torch.mm, *torch.ones(2, 64, 64, device=DEVICE))
    with torch.cuda.stream(torch.cuda.Stream()):
        product()
    return captured(product) if beside == "graph" else None


def measure(checkout: str, family: str, job: tuple[Case, str]) -> dict[str, float]:
    case, side = job
    load_sides(checkout, family, alone=True)
    networks, _own_graph = prepare(family, case.pixels), start_own_work(case.beside)
    run = functools.partial(gradient_step, networks) if case.gradient else networks.generate
    z, peaks = torch.randn(case.batch, 512, device=DEVICE), []
    with running(side):
        for _ in range(_CALLS):
            run(z)
            peaks.append(torch.cuda.max_memory_allocated() / 1e6)
    row = {"peak": peaks[-1], "at call": peaks.index(peaks[-1]) + 1, "graphs": graphs_megabytes()}
    torch.cuda.empty_cache()
    row["left"] = torch.cuda.memory_allocated() / 1e6
    return {name: round(value, 1) for name, value in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("--beside", nargs="+", choices=BESIDE, default=BESIDE, help="of the program's own")
    parser.add_argument("--pixels", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time, which share the GPU's memory")
    options = parser.parse_args()
    choices = itertools.product(options.beside, options.pixels, options.batch, (False, True))
    cases = [Case(*choice) for choice in choices]
    jobs, is_higher = itertools.product(cases, ("ops", "accelerated")), False
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=1) as pool:
        rows = pool.imap(functools.partial(measure, options.checkout, options.family), jobs)
        for case in cases:
            theirs, ours = next(rows), next(rows)
            is_higher |= ours["peak"] > theirs["peak"]
            print(json.dumps({**case._asdict(), "as written": theirs, "accelerated": ours}), flush=True)
    sys.exit(is_higher)


if __name__ == "__main__":
    main()
