"""Times a generator where it is not left to itself: in a fork, with hooks, under autocast, beside a thread or a stream.

Each cell has the milliseconds by wall clock as written and accelerated, and their ratio. The sides alternate.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import inspect
import json
import operator
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from families import DEVICE, WRAPPERS, Networks, load_sides, milliseconds, running
from generation import prepare

Run = Callable[[], Any]
_WARM_UPS = 12


@contextlib.contextmanager
def as_a_fork(networks: Networks, run: Run) -> Iterator[Run]:
    """The whole network gets a `forward` that fusedops does not know. Its layers stay as they are."""
    kind = type(getattr(networks.generator, "synthesis", networks.generator))
    known = inspect.unwrap(kind.forward)

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return known(self, *arguments, **options)

    with mock.patch.object(kind, "forward", forward):
        yield run


@contextlib.contextmanager
def with_hooks(networks: Networks, run: Run, names: tuple[str, ...] = ("",)) -> Iterator[Run]:
    with contextlib.ExitStack() as stack:
        for name, module in networks.generator.named_modules():
            if name.endswith(names):
                stack.callback(module.register_forward_hook(lambda *_: None).remove)
        yield run


@contextlib.contextmanager
def under_autocast(_: Networks, run: Run) -> Iterator[Run]:
    with torch.autocast(DEVICE.type):
        yield run


@contextlib.contextmanager
def from_a_worker_thread(_: Networks, run: Run) -> Iterator[Run]:
    """As a web server calls it."""
    torch.cuda.empty_cache()  # That frees any graph from before.
    with ThreadPoolExecutor(1) as thread:
        yield lambda: thread.submit(run).result()


@contextlib.contextmanager
def beside_a_stream(_: Networks, run: Run) -> Iterator[Run]:
    """As a loader holds the next batch, which it has copied on a stream of its own."""
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = torch.ones(1 << 20, device=DEVICE)
    yield run
    del batch


SETTINGS: dict[str, Any] = {
    "plain": lambda _, run: contextlib.nullcontext(run),
    "fork": as_a_fork,
    "hooks": with_hooks,
    "affine-hooks": functools.partial(with_hooks, names=("affine", "modulation")),
    "autocast": under_autocast,
    "thread": from_a_worker_thread,
    "stream": beside_a_stream,
}


def gradient_step(networks: Networks, z: torch.Tensor) -> None:
    leaf = z.detach().requires_grad_()
    torch.autograd.grad(networks.generate(leaf).square().mean(), leaf)


def compare(run: Run, pairs: int) -> dict[str, float]:
    """A host's speed drifts by more than the 3% that matters here. So the ratio is the median over pairs of
    neighbouring calls, whose order alternates too."""
    times: dict[str, list[float]] = {"ops": [], "accelerated": []}
    milliseconds(run, 1, _WARM_UPS)
    for pair in range(pairs):
        for side in sorted(times, reverse=pair % 2 == 0):
            with running(side):
                times[side].append(milliseconds(run, 1, 0))
    found = {**times, "ratio": list(map(operator.truediv, *times.values()))}
    return {name: round(statistics.median(values), 3) for name, values in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--pixels", type=int, default=1024)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8], help="the first also takes a gradient step")
    parser.add_argument("--pairs", type=int, default=60)
    options = parser.parse_args()
    load_sides(options.checkout, options.family, alone=True)
    networks = prepare(options.family, options.pixels)
    latents = [torch.randn(batch, 512, device=DEVICE) for batch in options.batch]
    work: dict[str, Run] = {f"batch {len(z)}": functools.partial(networks.generate, z) for z in latents}
    work["gradient step"] = functools.partial(gradient_step, networks, latents[0])
    for name in options.settings:
        row: dict[str, object] = {"family": options.family, "setting": name}
        for label, run in work.items():
            try:
                with SETTINGS[name](networks, run) as within:
                    row[label] = compare(within, options.pairs)
            except (AssertionError, RuntimeError) as error:  # Some networks refuse autocast.
                row[label] = type(error).__name__
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
