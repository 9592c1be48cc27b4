import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import fusedops
from fusedops import _native
from fusedops.ops.activations import ACTIVATIONS

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 3e-6, torch.float64: 1e-13}


def by_torch(x, groups, weight=None, bias=None, eps=1e-5, act="linear"):
    y = torch.group_norm(x.contiguous(), groups, eps=eps)
    shape = (-1, *[1] * (x.dim() - 2))
    y = y if weight is None else y * weight.view(shape)
    y = y if bias is None else y + bias.view(shape)
    return ACTIVATIONS[act].function(y, ACTIVATIONS[act].alpha)


def error(got, want):
    return ((got.cpu().double() - want).norm() / want.norm().clamp_min(1)).item()


def last(x):
    return x.permute(0, *range(2, x.dim()), 1).contiguous().permute(0, -1, *range(1, x.dim() - 1))


def compare(x, groups, act="swish", parameters=torch.float32, gradient_slack=1):
    """The result and the three gradients, against torch's in float64."""
    parameters = torch.float64 if x.dtype is torch.float64 else parameters
    ours = [t.requires_grad_() for t in (x, *torch.randn(2, x.shape[1]).to(x.device, parameters).unbind())]
    exact = [t.detach().cpu().double().requires_grad_() for t in ours]
    y, want = fusedops.group_norm(x, groups, *ours[1:], act=act), by_torch(exact[0], groups, *exact[1:], act=act)
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    assert error(y, want) < TOLERANCES[x.dtype] * gradient_slack
    dy = torch.randn(x.shape).to(x)
    for got, wanted in zip(torch.autograd.grad(y, ours, dy), torch.autograd.grad(want, exact, dy.cpu().double())):
        assert error(got, wanted) < max(TOLERANCES[x.dtype], TOLERANCES[got.dtype]) * gradient_slack
    return y


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_each_activation_and_its_gradients(device, act):
    compare(last(torch.randn(2, 24, 5, 3).to(device)), 6, act)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("arrange", [last, torch.Tensor.contiguous], ids=["last", "planar"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 48, 4, 6), 4), ((3, 7, 5, 3), 7), ((1, 8, 90, 90), 1), ((1, 6, 101, 97), 1), ((2, 600, 2, 2), 2)],
    ids=["whole groups", "odd", "long", "long and odd", "wide"],
)
def test_each_way_to_share_out_the_work(device, shape, groups, arrange, dtype):
    x = arrange(torch.randn(shape).to(device, dtype))
    assert compare(x, groups, parameters=dtype).stride()[1:] == x.stride()[1:]


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 6), max_size=3),
    groups=st.integers(1, 9),
    group=st.sampled_from([3, 4, 5, 12, 70, 260]),
    processors=st.sampled_from([0, 132]),
    arrange=st.sampled_from([last, torch.clone, lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)]),
)
def test_any_shape_and_layout(device, monkeypatch, sizes, groups, group, processors, arrange):
    monkeypatch.setattr(_native, "processors", lambda _: processors)
    compare(arrange(torch.randn(2, groups * group, *sizes).to(device)), groups, gradient_slack=10)


@pytest.mark.parametrize("arrange", [last, torch.clone], ids=["last", "planar"])
@pytest.mark.parametrize("batch", [2, 3, 7, 9])
def test_each_size_of_block(kernel_device, monkeypatch, arrange, batch):
    monkeypatch.setattr(_native, "processors", lambda _: 1)
    compare(arrange(torch.randn(batch, 16, 24, 24).to(kernel_device)), 4)


def test_swish_far_from_zero(kernel_device):
    bias = torch.tensor([-1e30, -200, -88, -20, -1e-3, 20, 200, 1e30])
    y = fusedops.group_norm(torch.zeros(1, 8, 2).to(kernel_device), 1, bias=bias.to(kernel_device), act="swish")
    assert torch.allclose(y[0, :, 0].cpu(), functional.silu(bias.double()).float(), rtol=3e-6, atol=1e-35)


@pytest.mark.parametrize("arrange", [last, torch.clone], ids=["last", "planar"])
@pytest.mark.parametrize("size", [8, 96])
def test_a_large_mean_costs_only_what_float32_has_lost_of_the_input(device, arrange, size):
    x = 1e4 + torch.randn(1, 8, size, size)
    x[:, :, 0, 0] = 1e4 + 30  # Sums that began at a tile's first value would suffer from this.
    assert error(fusedops.group_norm(arrange(x.to(device)), 1), by_torch(x.double(), 1)) < 2e-3


def test_a_constant_group_gives_the_bias(kernel_device):
    bias = torch.arange(8.0).to(kernel_device)
    y = fusedops.group_norm(torch.full((2, 8, 3, 3), 1e30).to(kernel_device), 2, bias=bias)
    assert torch.equal(y, bias.view(8, 1, 1).expand_as(y))


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
def test_what_is_not_finite_spoils_its_own_group_only(device, odd):
    x = torch.randn(2, 8, 4, 4)
    x[1, 5, 2, 1] = odd
    y = fusedops.group_norm(last(x.to(device)), 2, act="relu")
    assert y[1, 4:].isnan().all()
    assert y.isnan().sum() == 64


@pytest.mark.parametrize("shape", [(4, 32, 8, 8), (1, 16, 80, 80)])
def test_it_repeats_bit_for_bit(kernel_device, shape):
    x, weight = last(torch.randn(shape).to(kernel_device)).requires_grad_(), torch.randn(shape[1]).to(kernel_device)

    def once():
        y = fusedops.group_norm(x, 4, weight.requires_grad_(), act="swish")
        return [y, fusedops.group_norm(x.detach(), 4), *torch.autograd.grad(y, [x, weight], x.detach())]

    assert all(map(torch.equal, once(), once()))


def test_a_repeated_call_skips_its_python(kernel_device, monkeypatch):
    x = torch.randn(2, 8, 4, 4).to(kernel_device)
    want = fusedops.group_norm(x, 2, act="swish")
    monkeypatch.setattr(_native, "launch", None)
    assert torch.equal(fusedops.group_norm(x, 2, act="swish"), want)


def test_second_derivatives(device):
    inputs = [torch.randn(shape).to(device).double().requires_grad_() for shape in ((2, 4, 3), (4,), (4,))]
    assert torch.autograd.gradgradcheck(lambda x, w, b: fusedops.group_norm(x, 2, w, b, act="swish"), inputs)


def test_a_slice_that_is_not_aligned(device):
    x = torch.randn(2 * 8 * 16 + 1).to(device)[1:].view(2, 8, 4, 4)
    weight = torch.randn(16).to(device)[1::2]
    for _ in range(2):
        assert error(fusedops.group_norm(x, 2, weight), functional.group_norm(x, 2, weight).cpu().double()) < 1e-5


@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3)])
def test_an_empty_tensor(device, shape):
    x, bias = torch.randn(shape).to(device).requires_grad_(), torch.ones(4).to(device).requires_grad_()
    fusedops.group_norm(x, 2, bias=bias).sum().backward()
    assert x.grad.shape == shape
    assert bias.grad.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.ones(6), 2), r"\[N, C, \.\.\.\], got \[6\]"),
        ((torch.ones(1, 6), 4), "divisor of x's 6 channels, got 4"),
        ((torch.ones(1, 6), 0), "positive divisor"),
        ((torch.ones(1, 6), 2.0), "must be an integer"),
        ((torch.ones(1, 6), 2, torch.ones(3)), r"weight must be \[6\]"),
        ((torch.ones(1, 6), 2, None, None, 1e-5, "silu"), "SiLU is 'swish'"),
    ],
)
def test_bad_arguments_are_explained(arguments, words):
    with pytest.raises(RuntimeError, match=words):
        fusedops.group_norm(*arguments)
