import pytest
import torch

import fusedops
from tests.helpers import assert_close


def test_short_filters_become_outer_products():
    assert (fusedops.setup_filter([1, 3]) * 16).tolist() == [[1, 3], [3, 9]]
    assert fusedops.setup_filter(None).tolist() == [[1]]
    assert fusedops.setup_filter(5, normalize=False).tolist() == [[25]]


def test_long_filters_stay_separable_and_share_the_gain():
    assert fusedops.setup_filter([1] * 8, gain=4).tolist() == [0.25] * 8
    assert fusedops.setup_filter([1, 2], normalize=False, flip_filter=True, separable=True).tolist() == [2, 1]


def test_the_callers_taps_are_left_alone():
    taps = torch.ones(2, 2)
    assert fusedops.setup_filter(taps, normalize=False).data_ptr() != taps.data_ptr()
    assert fusedops.setup_filter(taps, gain=3).sum() == 3
    assert taps.sum() == 4


def test_two_axes_cannot_be_separable():
    with pytest.raises(ValueError, match="separable filter has one axis"):
        fusedops.setup_filter([[1, 2], [3, 4]], separable=True)


@pytest.mark.parametrize("taps", [[1, 1], [1, 3, 3, 1], [1, 2, 1], [1] * 12], ids=str)
@pytest.mark.parametrize(("name", "side"), [("filter2d", 32), ("upsample2d", 64), ("downsample2d", 16)])
def test_size_and_brightness(device, name, side, taps):
    y = getattr(fusedops, name)(torch.ones(1, 2, 32, 32, device=device), fusedops.setup_filter(taps, device))
    assert y.shape == (1, 2, side, side)
    assert_close(y[..., 6:-6, 6:-6], torch.ones(1, 2, side - 12, side - 12))


def test_alignment(device):
    x, f = torch.randn(1, 1, 4, 6, device=device), fusedops.setup_filter([1, 1], device)
    assert_close(fusedops.upsample2d(x, f), x.repeat_interleave(2, 2).repeat_interleave(2, 3))
    assert_close(fusedops.downsample2d(x, f), torch.nn.functional.avg_pool2d(x, 2))
    assert_close(fusedops.filter2d(x, fusedops.setup_filter([0, 1, 0], device), padding=[-1, 0]), x[..., 1:-1])
