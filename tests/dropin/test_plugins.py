"""The functions that stand in for the compiled extensions, called as the upstream wrappers call them."""

import math

import pytest
import torch

import fusedops
from fusedops.dropin import nvidia, rosinality
from fusedops.ops.activations import ACTIVATIONS
from tests.helpers import assert_close, derivatives, exact, random

ABSENT = torch.empty(0)  # NVIDIA's wrappers pass a CPU float32 tensor, whatever x is.


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("act", [name for name in ACTIVATIONS if name != "linear"])
def test_nvidia_bias_act_and_its_derivatives(device, act, layout):
    x, dy, ddx = (random([2, 3, 5, 4], torch.float64, device, layout) for _ in range(3))
    b = random([3], torch.float64, device)
    scalars = (1, ACTIVATIONS[act].number, 0.3, 1.5, 1.2)
    y = nvidia.bias_act(x, b, ABSENT, ABSENT, ABSENT, 0, *scalars)
    kept = {"relu": (ABSENT, ABSENT, y), "lrelu": (ABSENT, ABSENT, y), "swish": (b, x, ABSENT)}.get(act, (b, x, y))
    dx, d_x = nvidia.bias_act(dy, *kept, ABSENT, 1, *scalars), nvidia.bias_act(ddx, *kept, dy, 2, *scalars)

    x_64 = exact(x).requires_grad_()
    want = derivatives(fusedops.bias_act(x_64, exact(b), 1, act, 0.3, 1.5, 1.2, "ref"), [x_64], exact(dy), exact(ddx))
    for ours, theirs in zip([y, dx, d_x], [want[0], want[1], want[3]]):
        assert_close(ours, theirs)
    assert y.stride() == x.stride()


@pytest.mark.parametrize(
    ("act", "clamp", "want"), [(3, 4, -4), (1, 4, -4), (4, 4, -4), (2, 4, 0), (2, -1, 0), (3, -1, math.nan)]
)
def test_nvidia_forward_turns_nan_as_upstream_does(device, act, clamp, want):
    x = torch.tensor([math.nan], device=device)
    y = nvidia.bias_act(x, ABSENT, ABSENT, ABSENT, ABSENT, 0, 1, act, 0.2, 1, clamp)
    assert y.item() == pytest.approx(want, nan_ok=True)


def test_nvidia_linear_gradient_is_not_masked_without_the_output(device):
    dy = torch.tensor([3.0, -900.0], device=device)
    assert nvidia.bias_act(dy, ABSENT, ABSENT, ABSENT, ABSENT, 1, 1, 1, 0, 2, 256).tolist() == [6, -1800]


def test_nvidia_upfirdn2d_takes_broadcast_input_and_strided_filters(device):
    x, f = random([1, 1, 6, 7], torch.float16, device).expand(2, 3, 6, 7), random([4, 3], torch.float32, device).t()
    want = fusedops.upfirdn2d(exact(x), exact(f), [2, 1], [1, 3], [1, 2, 3, 4], True, 2, "ref")
    assert_close(nvidia.upfirdn2d(x, f, 2, 1, 1, 3, 1, 2, 3, 4, True, 2), want)


@pytest.mark.parametrize(
    ("act", "grad", "want"),
    [(3, 0, [-1, 8]), (3, 1, [-2, 4]), (3, 2, [0, 0]), (1, 0, [-2, 8]), (1, 1, [-2, 8]), (7, 2, [-2, 8])],
)
def test_rosinality_modes_all_add_the_bias(device, act, grad, want):
    x, bias, refer = (torch.tensor(values, device=device) for values in ([[-2.0, 3.0]], [1.0, 1.0], [[5.0, -5.0]]))
    assert rosinality.fused_bias_act(x, bias, refer, act, grad, 0.5, 2).tolist() == [want]


def test_rosinality_returns_contiguous_results(device):
    x, empty = random([2, 3, 4, 5], torch.float32, device, "channels_last"), torch.empty(0, device=device)
    y = rosinality.fused_bias_act(x, empty, empty, 3, 0, 0.2, 1)
    assert y.is_contiguous()
    assert_close(y, torch.nn.functional.leaky_relu(x, 0.2))


@pytest.mark.parametrize("minor", [1, 3, 8])
def test_rosinality_upfirdn2d_has_channels_at_the_end(device, minor):
    x, kernel = random([5, 6, 7, minor], torch.float16, device), random([4, 4], torch.float16, device)
    y = rosinality.upfirdn2d(x, kernel, 2, 2, 1, 1, 2, 1, 0, 3)
    want = fusedops.upfirdn2d(exact(x).permute(0, 3, 1, 2), exact(kernel), 2, 1, [2, 1, 0, 3], impl="ref")
    assert y.is_contiguous()
    assert_close(y, want.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nvidia.bias_act(x, torch.ones(5), ABSENT, ABSENT, ABSENT, 0, 1, 3, 0.2, 1, -1),
        lambda x: nvidia.bias_act(x, ABSENT, ABSENT, x[:1], ABSENT, 1, 1, 3, 0.2, 1, -1),
        lambda x: nvidia.bias_act(x, ABSENT, ABSENT, x.double(), ABSENT, 1, 1, 3, 0.2, 1, -1),
        lambda x: nvidia.bias_act(x, ABSENT, ABSENT, ABSENT, ABSENT, 0, 1, 10, 0.2, 1, -1),
        lambda x: nvidia.upfirdn2d(x, torch.ones(1, 1), 0, 1, 1, 1, 0, 0, 0, 0, False, 1),
        lambda x: nvidia.upfirdn2d(x[0], torch.ones(1, 1), 1, 1, 1, 1, 0, 0, 0, 0, False, 1),
        lambda x: rosinality.fused_bias_act(x.long(), ABSENT, ABSENT, 3, 0, 0.2, 1),
        lambda x: rosinality.upfirdn2d(x, torch.ones(9, 9), 1, 1, 1, 1, 0, 0, 0, 0),
    ],
)
def test_bad_arguments_are_runtime_errors(call):
    with pytest.raises(RuntimeError, match=r"got|smaller"):
        call(torch.zeros(2, 3, 4, 4))
