"""NVIDIA's augmentation pipeline draws the same numbers and gives the same images."""

import pytest
import torch

from tests.helpers import needs_torch
from tests.networks import families
from tests.networks.families import difference

pytestmark = needs_torch(2, 0)


@pytest.fixture
def pipes(build, kernel_device, family):
    if family not in ("stylegan2", "ada"):
        pytest.skip("StyleGAN2's stands for every family that has one")
    return build(kernel_device, make=families.build_augmentation)


def derivatives(pipe, images, seed):
    torch.manual_seed(seed)
    y = pipe(images)
    (slope,) = torch.autograd.grad(y.square().sum(), images, create_graph=True)
    return [y, slope, *torch.autograd.grad(slope.square().sum(), images), torch.rand(3, device=images.device)]


@pytest.mark.parametrize("planes", [1, 3])
@pytest.mark.usefixtures("with_graphs")
def test_images_derivatives_and_random_numbers_are_the_same(pipes, kernel_device, planes):
    images = torch.randn(2, planes, 12, 20, device=kernel_device, requires_grad=True)
    for seed, p in enumerate([1, 0.5, 0, 1, 0.7]):
        for pipe in pipes:
            pipe.p.fill_(p)
        for want, got in zip(*(derivatives(pipe, images, seed) for pipe in pipes)):
            assert difference(got.contiguous(), want.contiguous()) < 1e-4
    assert families.recordings() == 1


@pytest.mark.usefixtures("with_graphs")
def test_a_probability_on_the_host_is_read_on_every_call(pipes, kernel_device):
    images = torch.randn(2, 3, 12, 20, device=kernel_device, requires_grad=True)
    for pipe in pipes:
        pipe.p = torch.tensor(0.0)
    for seed, p in enumerate([0, 0, 0, 0, 1, 0.5]):
        for pipe in pipes:
            pipe.p.copy_(torch.tensor(p))
        want, got = (derivatives(pipe, images, seed)[0] for pipe in pipes)
        assert difference(got.contiguous(), want.contiguous()) < 1e-4


def test_noise_leaves_it_as_written(pipes, kernel_device):
    images = torch.randn(2, 3, 12, 20, device=kernel_device)
    for pipes[1].noise in (0, 1):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            pipes[1](images)
        assert any("affine_grid" in event.name for event in profile.events()) == bool(pipes[1].noise)
