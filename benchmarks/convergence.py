"""Trains a small StyleGAN2 with and without acceleration, to see whether both end up in the same place.

The networks and the loss are those of a stylegan3 checkout. The data are the 1,797 handwritten digits of Alpaydin and
Kaynak (UCI Machine Learning Repository), which scikit-learn ships.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from families import DEVICE, load_sides, running
from generation import show
from torch import Tensor
from torch.nn import functional

INTERVALS = {"Gmain": 1, "Greg": 4, "Dmain": 1, "Dreg": 16}
STRETCHES = 4  # Of a run. The losses are averaged over each.
LATENT = 64


def digits(pixels: int) -> Tensor:
    images = torch.tensor(importlib.import_module("sklearn.datasets").load_digits().images, dtype=torch.float32)
    return functional.interpolate(images[:, None].to(DEVICE) / 8 - 1, pixels, mode="bilinear")


def distance(first: Tensor, second: Tensor) -> float:
    """The Frechet distance between Gaussians fitted to two sets of images, at 8 x 8 pixels."""
    a, b = (functional.adaptive_avg_pool2d(images, 8).flatten(1).double().cpu() for images in (first, second))
    spread_a, spread_b = torch.cov(a.T), torch.cov(b.T)
    overlap = torch.linalg.eigvals(spread_a @ spread_b).real.clamp(min=0).sqrt().sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + spread_a.trace() + spread_b.trace() - 2 * overlap)


def train(reals: Tensor, seed: int, options: argparse.Namespace) -> dict[str, float]:
    networks, losses = map(importlib.import_module, ("training.networks_stylegan2", "training.loss"))
    torch.manual_seed(seed)
    shared: dict[str, Any] = {"img_resolution": options.pixels, "img_channels": 1, "c_dim": 0}
    shared.update(channel_max=options.channels, num_fp16_res=2 * (DEVICE.type == "cuda"), conv_clamp=256)
    own = {"mapping_kwargs": {"num_layers": 2}, "fused_modconv_default": "inference_only"}
    G = networks.Generator(z_dim=LATENT, w_dim=LATENT, **own, **shared).to(DEVICE)
    parts, average = {"G": G, "D": networks.Discriminator(**shared).to(DEVICE)}, copy.deepcopy(G).eval()
    loss = losses.StyleGAN2Loss(DEVICE, **parts, r1_gamma=0.1, pl_weight=2, pl_no_weight_grad=True)
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.0025, (0.0, 0.99)) for name, part in parts.items()}
    labels, curves = torch.zeros(options.batch, 0, device=DEVICE), []
    for step in range(options.steps):
        images = reals[torch.randint(len(reals), [options.batch])]
        for phase in (phase for phase, interval in INTERVALS.items() if step % interval == 0):
            for name, part in parts.items():
                part.requires_grad_(name == phase[0]).zero_grad()
            z = torch.randn(options.batch, LATENT, device=DEVICE)
            loss.accumulate_gradients(phase, images, labels, z, labels, INTERVALS[phase], step * options.batch)
            optimizers[phase[0]].step()
        with torch.no_grad():
            fake, real = parts["D"](G(z, None), None), parts["D"](images, None)
            curves.append(functional.softplus(torch.cat([-fake, fake, -real], 1)).mean(0))
            for kept, latest in zip(average.state_dict().values(), G.state_dict().values()):
                kept.lerp_(latest, 0.05)
    with torch.no_grad():
        row = {"distance": distance(average(torch.randn(len(reals), LATENT, device=DEVICE), None), reals)}
    for index, stretch in enumerate(torch.stack(curves).chunk(STRETCHES)):
        row.update(
            {f"G loss {index}": float(stretch[:, 0].mean()), f"D loss {index}": float(stretch[:, 1:].sum(1).mean())}
        )
    return row


@functools.lru_cache(None)
def prepare(checkout: str, jobs: int) -> None:
    """Once in each process."""
    load_sides(checkout, "stylegan2", alone=True)
    torch.set_num_threads(max(torch.get_num_threads() // jobs, 1))


def train_both(seed: int, options: argparse.Namespace) -> list[dict[str, float]]:
    """As written, and then accelerated."""
    prepare(options.checkout, options.jobs)
    reals, rows = digits(options.pixels), []
    for side in ("ops", "accelerated"):
        torch.backends.cudnn.allow_tf32 = options.keep_tf32 and side == "accelerated"  # train.py turns it off.
        with running(side):
            rows.append(train(reals, seed, options))
    return rows


def compare(written: list[float], accelerated: list[float]) -> dict[str, float]:
    """Both runs of a seed share their weights and draws, so their difference shows a bias that the ranges hide."""
    row = {}
    for side, values in (("as written", written), ("accelerated", accelerated)):
        row.update({side: statistics.mean(values), f"{side}, least": min(values), f"{side}, most": max(values)})
    gaps = [ours - theirs for ours, theirs in zip(accelerated, written)]
    return {**row, "difference": statistics.mean(gaps), "standard error": statistics.stdev(gaps) / len(gaps) ** 0.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--pixels", type=int, default=32)
    parser.add_argument("--channels", type=int, default=64)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--jobs", type=int, default=1, help="seeds that train at once; one leaves a GPU mostly idle")
    parser.add_argument("--keep-tf32", action="store_true", help="when accelerated, as FUSEDOPS_KEEP_TF32=1 does")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs must be 1 or more, got {options.jobs}")
    written, accelerated = [], []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        pairs = pool.map(functools.partial(train_both, options=options), options.seeds)
        for seed, (theirs, ours) in zip(options.seeds, pairs):
            show(theirs, seed=seed, accelerated=False)
            show(ours, seed=seed, accelerated=True)
            written.append(theirs)
            accelerated.append(ours)
    if len(written) > 1:  # A standard error needs two seeds.
        for name in written[0]:
            show(compare([row[name] for row in written], [row[name] for row in accelerated]), measure=name)


if __name__ == "__main__":
    main()
