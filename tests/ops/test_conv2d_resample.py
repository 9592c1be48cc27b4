import pytest
import torch

import fusedops
from tests.helpers import assert_close, random


def by_definition(x, w, f, up, down, padding, groups, flip_weight):
    pad = torch.tensor(padding)
    if up > 1:
        pad += torch.tensor([(4 + up - 1) // 2, (4 - up) // 2] * 2)
    if down > 1:
        pad += torch.tensor([(4 - down + 1) // 2, (4 - down) // 2] * 2)
    x = fusedops.upfirdn2d(x, f if up > 1 else None, up, 1, pad.tolist(), gain=up**2, impl="ref")
    x = torch.nn.functional.conv2d(x, w if flip_weight else w.flip([2, 3]), groups=groups)
    return fusedops.upfirdn2d(x, f, down=down, impl="ref") if down > 1 else x


@pytest.mark.parametrize(
    ("groups", "flip_weight", "padding"), [(1, True, [1, 1, 2, 2]), (2, False, [2, -1, 0, 1])], ids=["plain", "awkward"]
)
@pytest.mark.parametrize("size", [(1, 1), (3, 2)], ids=str)
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2), (3, 2)])
def test_against_the_definition(device, up, down, size, groups, flip_weight, padding):
    x = random([2, 4, 7, 9], torch.float64, device).requires_grad_()
    w = random([6, 4 // groups, *size], torch.float64, device).requires_grad_()
    arguments = (x, w, random([4, 4], torch.float32, device), up, down, padding, groups, flip_weight)
    y, want = fusedops.conv2d_resample(*arguments), by_definition(*arguments)
    dy = torch.randn_like(y)
    for ours, theirs in zip([y, *torch.autograd.grad(y, [x, w], dy)], [want, *torch.autograd.grad(want, [x, w], dy)]):
        assert_close(ours, theirs)


def test_weights_that_do_not_fit():
    with pytest.raises(ValueError, match=r"\[out_channels, 4 / groups, height, width\].*got \[6, 3, 1, 1\]"):
        fusedops.conv2d_resample(torch.zeros(1, 4, 5, 5), torch.zeros(6, 3, 1, 1))
