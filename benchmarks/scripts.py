"""Times whole iterations of a repository's unedited script: on its own kernels, on our ops, and accelerated.

Start it in the checkout. The sides take turns within one run of the script, which is stopped after the last. An
iteration of `train.py` begins when it asks for data, and one of `projector.py` when its optimizer has stepped. The
projector's perceptual network is left out. To compare memory, give each side a run of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import runpy
import sys
import time
from typing import Any, Iterator

import torch
from families import WRAPPERS, graphs_megabytes, load_sides, running, use_plugins
from generation import print_kernels, show
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader

CYCLE = 16  # Iterations, after which the lazy regularisers repeat.
_loading = [0.0]  # Seconds spent in the data loader.


def iterations(count: int) -> Iterator[None]:
    yield from [None] * count
    torch.cuda.synchronize()


def measure(options: argparse.Namespace, began: float, **case: Any) -> Iterator[None]:
    row = {"seconds warming up": time.perf_counter() - began}
    row["MB reserved while warming up"] = torch.cuda.max_memory_reserved() / 1e6
    torch.cuda.reset_peak_memory_stats()
    start, _loading[0], count = time.perf_counter(), 0.0, options.cycles * CYCLE
    yield from iterations(count)
    row["ms"] = 1e3 * (time.perf_counter() - start) / count
    row["ms of them loading data"] = 1e3 * _loading[0] / count
    row["MB allocated"] = torch.cuda.max_memory_allocated() / 1e6
    row["MB reserved"] = torch.cuda.max_memory_reserved() / 1e6
    row["graphs' MB"] = graphs_megabytes()
    show(row, **case)
    if options.profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield from iterations(CYCLE // 4)
        print_kernels(profile)


def turn(side: str, options: argparse.Namespace) -> Iterator[bool | None]:
    began = time.perf_counter()
    if side in ("accelerated", "no-graphs") and options.family == "rosinality":  # Reading ahead begins with an epoch.
        yield True
    yield from iterations(1)  # A script's first has every phase. cuDNN tries its kernels then, in much memory.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield from iterations(CYCLE)
    if side == "accelerated":
        if side != options.sides[0]:  # R1 is captured at its second call, and only a first side has had that.
            yield from iterations(CYCLE)
        yield from iterations(CYCLE // 2)  # R1's check has freed the pools, and the other phases capture again.
    yield from measure(options, began, side=side, family=options.family)


def turns(sides: dict[str, Any], options: argparse.Namespace, setup: contextlib.ExitStack) -> Iterator[bool | None]:
    """Yields for each iteration, and True to end the epoch. `setup` covers the script's own start."""
    setup.close()
    for side in options.sides:
        use_plugins(options.family, sides["own" if side == "own" else "fusedops"])
        with running(side):
            yield from turn(side, options)
    sys.exit()


def follow_training(schedule: Iterator[bool | None]) -> None:
    kind: Any = dataloader._BaseDataLoaderIter
    fetch = kind.__next__

    def begin_iteration(loader: Any) -> Any:
        start, batch = time.perf_counter(), fetch(loader)
        _loading[0] += time.perf_counter() - start
        if next(schedule):
            raise StopIteration
        return batch

    kind.__next__ = begin_iteration


def follow_projection(schedule: Iterator[Any]) -> None:
    class Pixels(torch.nn.Module):
        def forward(self, images: torch.Tensor, **_: Any) -> torch.Tensor:
            return images.flatten(1) / 25500

    util = importlib.import_module("dnnlib.util")
    open_url = util.open_url
    vars(util)["open_url"] = lambda url: contextlib.nullcontext() if "vgg16" in url else open_url(url)
    vars(torch.jit)["load"] = lambda _: Pixels()
    register_optimizer_step_post_hook(lambda *_: next(schedule))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=2, help=f"of {CYCLE} iterations, to time on each side")
    parser.add_argument("--sides", type=lambda text: text.split(","), default=["own", "ops", "accelerated"])
    parser.add_argument("--profile", action="store_true", help="list the GPU time of each kernel in 4 iterations")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    sides, setup = load_sides(os.getcwd(), options.family, "own" not in options.sides), contextlib.ExitStack()
    setup.enter_context(running(options.sides[0]))
    schedule = turns(sides, options, setup)
    (follow_projection if options.command[0] == "projector.py" else follow_training)(schedule)
    sys.argv = options.command
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
