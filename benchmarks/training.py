"""Times StyleGAN training iterations on a repository's own kernels, on our ops, and accelerated.

The networks are the checkout's, with seeded random weights. The phases, their Adam steps and the lazy regularisers are
those of the papers. The augmentation, the data loader and the moving average of a real `train.py` are left out.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
from typing import Any

import torch
from families import DEVICE, WRAPPERS, build, load_sides, milliseconds, running, use_plugins
from generation import list_kernels, peak_megabytes, show
from torch import Tensor
from torch.nn import functional

SHARES = {"Gmain": 1, "Dmain": 1, "Greg": 1 / 4, "Dreg": 1 / 16}  # Of the iterations, in which each phase runs.


class Trainer:
    def __init__(self, family: str, pixels: int, batch: int, loss_scale: float = 1) -> None:
        self.loss_scale = loss_scale
        self.family, self.networks = family, build(family, pixels, for_training=True)
        self.z, self.reals = torch.randn(batch, 512, device=DEVICE), torch.rand(batch, 3, pixels, pixels, device=DEVICE)
        self.parts = {"G": self.networks.generator, "D": self.networks.discriminator}
        # A rate of 0 does all the work of a step, and gives every side the same weights.
        self.optimizers = {name: torch.optim.Adam(part.parameters(), 0.0) for name, part in self.parts.items()}
        self.phases = [phase for phase in SHARES if phase != "Greg" or not family.startswith("stylegan3")]

    def _slope(self, result: Tensor, leaf: Tensor) -> Tensor:
        is_rosinalitys = self.family == "rosinality"
        gradfix = importlib.import_module(f"{'op' if is_rosinalitys else 'torch_utils.ops'}.conv2d_gradfix")
        # rosinality's styles reach the image through the convolutions' weights.
        with contextlib.nullcontext() if is_rosinalitys and leaf.dim() == 2 else gradfix.no_weight_gradients():
            return torch.autograd.grad(result.sum(), leaf, create_graph=True)[0].flatten(1)

    def _backward(self, phase: str, **options: Any) -> None:
        networks = self.networks
        if phase == "Gmain":
            scores = networks.judge(networks.generate(self.z, **options), **options)
            functional.softplus(-scores).mean().mul(self.loss_scale).backward()
        elif phase == "Dmain":
            averages = {"update_emas": True} if self.family.startswith("stylegan3") else {}
            images = networks.generate(self.z, **averages, **options)
            functional.softplus(networks.judge(images, **options)).mean().backward()
            functional.softplus(-networks.judge(self.reals, **options)).mean().backward()
        elif phase == "Greg":
            z = self.z[: max(len(self.z) // 2, 1)].clone().requires_grad_()
            images = networks.generate(z, **options)
            self._slope(images * torch.randn_like(images) / images.shape[2], z).square().sum(1).mean().backward()
        else:
            reals = self.reals.clone().requires_grad_()
            self._slope(networks.judge(reals, **options), reals).square().sum(1).mean().mul(80).backward()

    def step(self, phase: str, **options: Any) -> None:
        for name, part in self.parts.items():
            part.requires_grad_(name == phase[0]).zero_grad()
        self._backward(phase, **options)
        self.optimizers[phase[0]].step()

    def steps(self, phases: list[str]) -> None:
        for phase in phases:
            self.step(phase)

    def gradients(self, phase: str, batches: int, **options: Any) -> Tensor:
        found = []
        for seed in range(batches):
            torch.manual_seed(seed)
            self.z.normal_()
            self.reals.uniform_(-1, 1)
            self.step(phase, **options)
            found += [
                (p * 0 if p.grad is None else p.grad).detach().flatten().cpu()
                for p in self.parts[phase[0]].parameters()
            ]
        return torch.cat(found)


def norm(x: Tensor) -> float:
    """In pieces, since one float32 sum of a hundred million squares drops the small ones."""
    return float(torch.stack([piece.norm() for piece in x.split(2**16)]).norm())


def measure(trainer: Trainer, options: argparse.Namespace, exact: dict[str, Tensor]) -> dict[str, float]:
    row = {phase: milliseconds(functools.partial(trainer.step, phase), options.passes, 4) for phase in trainer.phases}
    row["iteration"] = sum(SHARES[phase] * row[phase] for phase in trainer.phases)
    row["seconds per 1000 images"] = row["iteration"] / options.batch
    if DEVICE.type == "cuda":
        with running("no-graphs"):  # A graph's memory is not counted.
            row["MB"] = peak_megabytes(lambda: trainer.steps(trainer.phases))
    for phase, want in exact.items():
        got = trainer.gradients(phase, options.errors)
        row[f"{phase} error"] = norm(got - want) / norm(want)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("--pixels", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--errors", type=int, default=0, metavar="N", help="measure the error, on this many batches")
    parser.add_argument("--loss-scale", type=float, default=1, help="for Gmain, to keep float16 from underflowing")
    parser.add_argument("--alone", action="store_true", help="leave out the repository's own kernels")
    parser.add_argument("--profile", action="store_true", help="list the GPU time of each kernel, accelerated")
    parser.add_argument("--keep-tf32", action="store_true", help="when accelerated, as FUSEDOPS_KEEP_TF32=1 does")
    options = parser.parse_args()
    sides, is_nvidias = load_sides(options.checkout, options.family, options.alone), options.family != "rosinality"
    trainer = Trainer(options.family, options.pixels, options.batch, options.loss_scale)
    for layer in trainer.networks.generator.modules():
        vars(layer).update({"magnitude_ema_beta": 1.0} if hasattr(layer, "magnitude_ema") else {})  # As the rate of 0.
    use_plugins(options.family, next(iter(sides.values())))
    torch.backends.cudnn.allow_tf32, wide = False, {"force_fp32": True} if is_nvidias else {}
    with running("ops"):
        exact = {phase: trainer.gradients(phase, options.errors, **wide) for phase in trainer.phases if options.errors}
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = is_nvidias, not is_nvidias  # As each train.py.
    for side in (*sides, "accelerated"):
        if options.keep_tf32 and side == "accelerated":
            torch.backends.cudnn.allow_tf32 = True
        use_plugins(options.family, sides.get(side, sides["fusedops"]))
        with running(side):
            show(measure(trainer, options, exact), side="ops" if side == "fusedops" else side, family=options.family)
            if options.profile and side == "accelerated":
                list_kernels(lambda: trainer.steps(["Gmain", "Dmain"]))


if __name__ == "__main__":
    main()
