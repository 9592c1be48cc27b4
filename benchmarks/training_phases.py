"""Times each phase of StyleGAN2 training in a stylegan3 checkout, with the conv2d-gradfix repair and without it."""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import time
from typing import Any

import torch

import fusedops

PHASES = ("Gmain", "Greg", "Dmain", "Dreg")


def measure(resolution: int, batch: int, rounds: int) -> dict[tuple[str, bool], float]:
    """Median milliseconds by wall clock. The two settings alternate, so that drift touches both alike."""
    networks, losses, gradfix = map(
        importlib.import_module, ("training.networks_stylegan2", "training.loss", "torch_utils.ops.conv2d_gradfix")
    )
    options: dict[str, Any] = {"img_resolution": resolution, "img_channels": 3, "c_dim": 0}
    generator = networks.Generator(z_dim=512, w_dim=512, fused_modconv_default="inference_only", **options).cuda()
    discriminator = networks.Discriminator(**options).cuda()
    loss = losses.StyleGAN2Loss("cuda", generator, discriminator, r1_gamma=1, pl_weight=2, pl_no_weight_grad=True)
    images, z = torch.randn(batch, 3, resolution, resolution).cuda(), torch.randn(batch, 512).cuda()
    labels = torch.zeros(batch, 0).cuda()
    times: dict[tuple[str, bool], list[float]] = {}
    for phase in PHASES:
        generator.requires_grad_(phase[0] == "G")
        discriminator.requires_grad_(phase[0] == "D")
        for repaired in [True, False] * (rounds + 2):
            vars(gradfix)["enabled"] = repaired  # Switched off, the module's functions are torch's own.
            torch.cuda.synchronize()
            start = time.perf_counter()
            loss.accumulate_gradients(phase, images, labels, z, labels, gain=1, cur_nimg=0)
            torch.cuda.synchronize()
            times.setdefault((phase, repaired), []).append(1e3 * (time.perf_counter() - start))
    return {key: statistics.median(values[2:]) for key, values in times.items()}  # The first two warm up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--resolutions", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    fusedops.activate()
    sys.path.insert(0, options.checkout)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # As train.py sets them.
    for resolution in options.resolutions:
        with fusedops.as_written():
            times = measure(resolution, options.batch, options.rounds)
        for phase in PHASES:
            print(f"{resolution:5} {phase:6} {times[phase, True]:8.1f} ms with, {times[phase, False]:8.1f} ms without")


if __name__ == "__main__":
    main()
