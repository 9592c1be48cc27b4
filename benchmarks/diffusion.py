"""Times NCSN++ in a checkout of score_sde_pytorch or CLD-SGM, unmodified and with seeded random weights.

`network` times one call beside a hand-made CUDA graph of the code as written. `sampler` and `training` time the
repository's own sampler and training step. The sides alternate in one process, and each gets its median.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import statistics
import sys
import tempfile
import time
from typing import Any, Callable, ContextManager, NamedTuple
from unittest import mock

import torch
from families import forget_hand_made_graph
from torch import Tensor

import fusedops

SIDES: dict[str, Callable[[], ContextManager[Any]]] = {
    "as written": fusedops.as_written,
    "ours": contextlib.nullcontext,
}
SAMPLER_STEPS = 20


class Program(NamedTuple):
    network: torch.nn.Module
    shape: tuple[int, ...]  # Of one input of the network.
    sampler: Callable[[int], Callable[[], object]]  # For a batch.
    step: Callable[[int], Callable[[], object]]


def trained(network: torch.nn.Module) -> torch.nn.Module:
    """The repositories start some layers at next to nothing, which would hide their rounding errors."""
    for parameter in network.parameters():
        if parameter.dim() > 1 and parameter.abs().max() < 1e-4:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    return network


def score_sde(pixels: int) -> Program:
    losses, sampling, sde_lib, ema, utils, _ = map(
        importlib.import_module, ["losses", "sampling", "sde_lib", "models.ema", "models.utils", "models.ncsnpp"]
    )
    name = "cifar10" if pixels == 32 else "celebahq_256"
    config = importlib.import_module(f"configs.ve.{name}_ncsnpp_continuous").get_config()
    model, shape = trained(utils.create_model(config)), (3, pixels, pixels)
    sde = sde_lib.VESDE(config.model.sigma_min, config.model.sigma_max, SAMPLER_STEPS)

    def sampler(batch: int) -> Callable[[], object]:
        sample = sampling.get_sampling_fn(config, sde, (batch, *shape), lambda x: x, 1e-5)
        return lambda: sample(model)

    def step(batch: int) -> Callable[[], object]:
        average = ema.ExponentialMovingAverage(model.parameters(), config.model.ema_rate)
        state = {
            "model": model,
            "optimizer": losses.get_optimizer(config, model.parameters()),
            "ema": average,
            "step": 0,
        }
        take = losses.get_step_fn(sde, True, losses.optimization_manager(config), False, likelihood_weighting=False)
        images = torch.rand(batch, pixels, pixels, 3, device="cuda").permute(0, 3, 1, 2)  # As its loader gives them.
        return lambda: take(state, images)

    return Program(model.get_submodule("module"), shape, sampler, step)


def _cld_options() -> argparse.Namespace:
    options = argparse.Namespace(device=torch.device("cuda"), n_discrete_steps=SAMPLER_STEPS, striding="linear")
    for file in ("default", "specific"):
        with open(f"configs/{file}_cifar10.txt", encoding="utf-8") as lines:
            for name, value in (map(str.strip, line.split("=")) for line in lines if "=" in line):
                is_number = value[0].isdigit() and "," not in value and name != "attn_resolutions"
                number = (int if value.isdigit() else float)(value) if is_number else value
                setattr(options, name, {"true": True, "false": False}.get(value, number))
    options.sampling_method, options.sscs_num_stab = "sscs", 0.0
    return options


def cld(_: int) -> Program:
    losses, sampling, sde_lib, ema, models, utils, __ = map(
        importlib.import_module,
        ["losses", "sampling", "sde_lib", "models.ema", "models.utils", "util.utils", "models.ncsnpp"],
    )
    config = _cld_options()
    torch.distributed.init_process_group("nccl", f"file://{tempfile.mkdtemp()}/store", rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(trained(models.create_model(config).cuda()), device_ids=[0])
    sde = sde_lib.CLD(config, utils.build_beta_fn(config), utils.build_beta_int_fn(config))

    def sampler(batch: int) -> Callable[[], object]:
        sample = sampling.get_sampling_fn(config, sde, (batch, 3, 32, 32), config.sampling_eps)
        return lambda: sample(model)

    def step(batch: int) -> Callable[[], object]:
        average = ema.ExponentialMovingAverage(model.parameters(), config.ema_rate)
        state = {
            "model": model,
            "optimizer": utils.get_optimizer(config, model.parameters()),
            "ema": average,
            "step": 0,
        }
        take = losses.get_step_fn(True, utils.optimization_manager(config), sde, config)
        images = 2 * torch.rand(batch, 3, 32, 32, device="cuda") - 1
        return lambda: take(state, images)

    return Program(model.module, (6, 32, 32), sampler, step)


def milliseconds(run: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def measure(run: Callable[[], object], calls: int, rounds: int) -> dict[str, tuple[float, float]]:
    """For each side, milliseconds and the peak of reserved megabytes. That includes our checks and the capture.

    A check runs the code as written. To see our peak without those, set FUSEDOPS_CHECKS=0.
    """
    times: dict[str, list[float]] = {side: [] for side in SIDES}
    peaks = {}
    for side, context in SIDES.items():
        with context():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            milliseconds(run, 2 if side == "as written" or calls == 1 else max(2 * calls, 12))
            peaks[side] = torch.cuda.max_memory_reserved() / 1e6
    for _ in range(rounds):
        for side, context in SIDES.items():
            with context():
                if calls > 1:
                    run()
                times[side].append(milliseconds(run, calls))
    return {side: (statistics.median(times[side]), peaks[side]) for side in SIDES}


def hand_made_graph(run: Callable[[], Tensor]) -> Callable[[], None]:
    """Each resampling copies its filter from the host, which a capture forbids. So those copies are made only once."""
    make, made = torch.tensor, {}
    graph = torch.cuda.CUDAGraph()

    def once(values: Any, device: torch.device) -> Tensor:
        if values.tobytes() not in made:
            made[values.tobytes()] = make(values, device=device)
        return made[values.tobytes()]

    with fusedops.as_written(), mock.patch.object(torch, "tensor", once):
        run()
        with torch.cuda.graph(graph):
            run()
    vars(graph)["filters"] = made  # It reads them.
    return graph.replay


def errors(run: Callable[[], Tensor]) -> str:
    with fusedops.as_written():
        theirs, allowed = run(), torch.backends.cudnn.allow_tf32
        torch.backends.cudnn.allow_tf32 = False
        exact = run()
        torch.backends.cudnn.allow_tf32 = allowed
    first, second = ((y - exact).norm() / exact.norm() for y in (theirs, run()))
    return f"error {first:.1e} as written, {second:.1e} ours"


def profile(run: Callable[[], object]) -> None:
    milliseconds(run, 6)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
        milliseconds(run, 1)
    events = sorted(recorded.key_averages(), key=lambda event: -event.device_time_total)
    print(f"{sum(event.device_time_total for event in events) / 1e3:8.2f} ms on the GPU")
    for event in events[:24]:
        print(f"{event.device_time_total / 1e3:8.2f} ms {event.count:5}  {event.key[:150]}")


def report(title: str, found: dict[str, tuple[float, float]], more: str = "") -> None:
    (theirs, their_peak), (ours, our_peak) = found.values()
    speed = f"{theirs:.1f} ms as written, {ours:.2f} ours, {theirs / ours:.2f} times"
    print(f"{title}: {speed}; {their_peak:.0f} and {our_peak:.0f} MB{more}", flush=True)


def time_network(program: Program, batch: int, options: argparse.Namespace) -> Callable[[], object]:
    network, given = program.network.eval(), (torch.rand(batch, *program.shape).cuda(), torch.rand(batch).cuda() + 0.1)
    run = torch.no_grad()(lambda: network(*given))
    found = measure(run, 24 if batch * program.shape[1] ** 2 <= 1 << 16 else 6, options.rounds)
    replay = hand_made_graph(run)
    graph = min(milliseconds(replay, 4) for _ in range(2))
    del replay
    forget_hand_made_graph()
    more = f"; graph {graph:.1f} ms, {graph / found['ours'][0]:.2f} times; {errors(run)}"
    report(f"{program.shape[1]} px, batch {batch}", found, more)
    if options.compile:
        with fusedops.as_written(), torch.no_grad():
            compiled = torch.compile(network)
            first, _, later = (milliseconds(lambda: compiled(*given), calls) for calls in (1, 3, 8))
        print(f"torch.compile: {later:.2f} ms, after {first / 1e3:.0f} s", flush=True)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("cases", nargs="+", metavar="KIND:BATCH", help="such as network:16, sampler:64 or training:128")
    parser.add_argument("--pixels", type=int, choices=[32, 256], default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-tf32", action="store_true")
    parser.add_argument("--compile", action="store_true", help="time torch.compile of the network too")
    parser.add_argument("--profile", action="store_true", help="list our side's kernels")
    options = parser.parse_args()
    os.chdir(options.checkout)
    sys.path.insert(0, os.getcwd())
    fusedops.activate()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = not options.no_tf32
    program = (cld if os.path.exists("configs/default_cifar10.txt") else score_sde)(options.pixels)
    for kind, batch in (case.split(":") for case in options.cases):
        if kind == "network":
            run = time_network(program, int(batch), options)
        else:
            run = {"sampler": program.sampler, "training": program.step}[kind](int(batch))
            report(f"{kind}, batch {batch}", measure(run, 1 if kind == "sampler" else 5, options.rounds))
        if options.profile:
            profile(run)
            fusedops.explain(program.network)


if __name__ == "__main__":
    main()
