"""Times an unmodified generator by wall clock: on its own kernels, on our ops alone, and accelerated.

One process has all the sides, with the same seeded weights. Biases, noise strengths and moving averages are moved away
from their initial values. The error of each side is against the same network in float32 without TF32.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
from typing import Any, Callable

import torch
from families import (
    DEVICE,
    WRAPPERS,
    Networks,
    build,
    forget_hand_made_graph,
    graphs_megabytes,
    load_sides,
    milliseconds,
    running,
    use_plugins,
)
from torch import Tensor

import fusedops


def prepare(family: str, pixels: int) -> Networks:
    networks = build(family, pixels)
    for name, tensor in networks.generator.eval().requires_grad_(False).state_dict().items():
        if name.endswith(("bias", "noise_strength", "noise.weight", "magnitude_ema")):
            tensor.add_(0.6 * torch.rand_like(tensor) - 0.3)
    return networks


def peak_megabytes(run: Callable[[], Any]) -> int:
    """Of what a call allocates, beside the weights."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return (torch.cuda.max_memory_allocated() - before) // 10**6


def captured(run: Callable[[], Any]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def list_kernels(run: Callable[[], Any]) -> None:
    with torch.profiler.profile() as profile:
        milliseconds(run, 1, 0)
    print_kernels(profile)


def print_kernels(profile: torch.profiler.profile) -> None:
    kernels = [event for event in profile.key_averages() if event.device_type.name == "CUDA"]
    for event in sorted(kernels, key=lambda event: -event.device_time_total):
        print(f"{event.device_time_total:8.0f} us {event.count:3} x {event.key[:130]}")


def measure(networks: Networks, z: Tensor, sides: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    run, row = functools.partial(networks.generate, z), {}

    def figures(side: str) -> None:
        with running(side):
            row[f"{side} first call"] = milliseconds(run, 1, 0)
            row[f"{side} MB"] = peak_megabytes(run)
            row[side] = milliseconds(run, options.passes)

    for side, plugins in sides.items():
        use_plugins(options.family, plugins)
        figures("ops" if side == "fusedops" else side)
    figures("no-graphs")
    row["accelerated"] = milliseconds(run, options.passes, 30)  # Graphs that have paid are captured again soon.
    row["graphs' MB"] = graphs_megabytes()
    if options.profile:
        list_kernels(run)
    torch.cuda.empty_cache()  # That frees the graphs.

    use_plugins(options.family, next(iter(sides.values())))
    with fusedops.as_written():
        if "graph" in options.peers:
            with contextlib.suppress(RuntimeError):  # StyleGAN3 cannot be captured as it is written.
                row["hand-made graph"] = milliseconds(captured(run), options.passes)
            forget_hand_made_graph()
        if "compile" in options.peers:
            compiled = torch.compile(run)
            row["torch.compile first call"] = milliseconds(compiled, 1, 0)
            row["torch.compile"] = milliseconds(compiled, options.passes)
    return row


def errors(networks: Networks, sides: dict[str, Any], family: str, count: int) -> dict[str, float]:
    """In norm over many images, since the error of a single one varies by a factor of three."""
    latents, row = torch.randn(count, 512, device=DEVICE).split(4), {}
    use_plugins(family, next(iter(sides.values())))
    with fusedops.as_written(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        want = torch.cat(
            [networks.generate(z, **({} if family == "rosinality" else {"force_fp32": True})) for z in latents]
        )

    def error() -> float:
        return float((torch.cat([networks.generate(z) for z in latents]) - want).norm() / want.norm())

    for side, plugins in sides.items():
        use_plugins(family, plugins)
        with fusedops.as_written():
            row[f"{'ops' if side == 'fusedops' else side} error"] = error()
    row["accelerated error"] = error()
    return row


def show(row: dict[str, float], **case: Any) -> None:
    print(json.dumps({**case, **{name: float(f"{value:.3g}") for name, value in row.items()}}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("--pixels", type=int, nargs="+", default=[1024])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--passes", type=int, default=7)
    parser.add_argument("--errors", type=int, default=0, metavar="N", help="measure the error, on this many images")
    parser.add_argument("--peers", nargs="+", choices=["graph", "compile"], default=[], help="on its own kernels")
    parser.add_argument("--no-tf32", action="store_true", help="as NVIDIA's train.py and metrics set it")
    parser.add_argument("--alone", action="store_true", help="leave out the repository's own kernels")
    parser.add_argument("--profile", action="store_true", help="list the GPU time of each kernel, accelerated")
    options = parser.parse_args()
    sides = load_sides(options.checkout, options.family, options.alone)
    torch.backends.cudnn.allow_tf32 = not options.no_tf32
    for pixels in options.pixels:
        networks = prepare(options.family, pixels)
        for batch in options.batch:
            row = measure(networks, torch.randn(batch, 512, device=DEVICE), sides, options)
            show(row, family=options.family, pixels=pixels, batch=batch)
            gc.collect()
        if options.errors:
            show(errors(networks, sides, options.family, options.errors), family=options.family, pixels=pixels)


if __name__ == "__main__":
    main()
