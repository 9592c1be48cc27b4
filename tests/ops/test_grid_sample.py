import pytest
import torch

import fusedops
from tests.helpers import assert_close, random

on_devices = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_devices
def test_it_is_torchs_sampling(place):
    x, grid = (random(shape, torch.float64, place).requires_grad_() for shape in ([2, 3, 5, 6], [2, 4, 7, 2]))
    y, want = fusedops.grid_sample(x, grid), torch.nn.functional.grid_sample(x, grid, align_corners=False)
    dy = torch.randn_like(y)
    for ours, theirs in zip(
        [y, *torch.autograd.grad(y, [x, grid], dy)], [want, *torch.autograd.grad(want, [x, grid], dy)]
    ):
        assert_close(ours, theirs)


@on_devices
def test_second_derivatives(place):
    x, grid = (random(shape, torch.float64, place).requires_grad_() for shape in ([1, 2, 3, 4], [1, 3, 2, 2]))

    grid = (grid / 2).detach().requires_grad_()  # Most points on the image, and some beside it.
    assert torch.autograd.gradgradcheck(fusedops.grid_sample, [x, grid], nondet_tol=1e-10)
    y = fusedops.grid_sample(x, grid).pow(3).sum()
    for got, want in zip(torch.autograd.grad(y, [x, grid], create_graph=True), torch.autograd.grad(y, [x, grid])):
        assert_close(got, want)


def test_a_grid_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"\[2, H, W, 2\], got \[2, 4, 4\]"):
        fusedops.grid_sample(torch.zeros(2, 1, 3, 3), torch.zeros(2, 4, 4))
