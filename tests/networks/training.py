"""The losses of StyleGAN2's paper, for a generator and a discriminator of any family."""

import torch
from torch.nn import functional

from tests.networks.families import draw, judge

PHASES = ("generator", "path length", "discriminator", "R1")
CLOSE = 1e-3  # For gradients. A few activations change sides, by rounding.


def loss_of(phase, generator, discriminator, z, reals, **options):
    """Only the network that the phase trains needs gradients, as in the repositories' own loops."""
    generator.requires_grad_(phase in PHASES[:2])
    discriminator.requires_grad_(phase in PHASES[2:])
    if phase == "R1":
        reals = reals.detach().requires_grad_()
        (slope,) = torch.autograd.grad(judge(discriminator, reals, **options).sum(), reals, create_graph=True)
        return slope.square().sum() / len(reals)
    z = z.detach().requires_grad_(phase == "path length")
    images = draw(generator, z, random=True, **options)
    if phase == "path length":
        direction = torch.randn(images.shape).to(images) / images.shape[2]
        (slope,) = torch.autograd.grad((images * direction).sum(), z, create_graph=True)
        return (slope.norm(dim=1) - 0.1).square().mean()
    scores = judge(discriminator, images, **options)
    if phase == "generator":
        return functional.softplus(-scores).mean()
    return (functional.softplus(scores) + functional.softplus(-judge(discriminator, reals, **options))).mean()


def gradients_of(phase, generator, discriminator, z, reals, **options):
    """One vector of every parameter's gradient."""
    parameters = [*generator.parameters(), *discriminator.parameters()]
    for parameter in parameters:
        parameter.grad = None
    torch.manual_seed(1)
    loss_of(phase, generator, discriminator, z, reals, **options).backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
