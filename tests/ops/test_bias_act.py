import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import fusedops
from fusedops import _native
from tests.helpers import DTYPES, LAYOUTS, TOLERANCE, assert_close, derivatives, exact, random

pytestmark = pytest.mark.usefixtures("nothing_is_small")

ROOT_2 = math.sqrt(2)
# torch's own functions and the documented default gains: nothing here comes from the package.
FUNCTIONS = {
    "linear": (lambda t: t, 1),
    "relu": (torch.relu, ROOT_2),
    "lrelu": (lambda t: functional.leaky_relu(t, 0.2), ROOT_2),
    "tanh": (torch.tanh, 1),
    "sigmoid": (torch.sigmoid, 1),
    "elu": (lambda t: torch.where(t >= 0, t, torch.expm1(t)), 1),
    "selu": (lambda t: 1.0507009873554805 * torch.where(t >= 0, t, 1.6732632423543772 * torch.expm1(t)), 1),
    "softplus": (lambda t: torch.log1p(torch.exp(t)), 1),
    "swish": (lambda t: t * torch.sigmoid(t), ROOT_2),
}


def compare(x, b, dim=1, act="lrelu", clamp=None, dy_layout="contiguous"):
    """Check the output and both derivatives against float64."""
    inputs = [tensor.requires_grad_() for tensor in (x, b) if tensor is not None]
    inputs_64 = [exact(tensor) for tensor in inputs]
    function, gain = FUNCTIONS[act]
    t = inputs_64[0]
    if b is not None:
        t = t + inputs_64[1].reshape([-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())])
    want = function(t) * gain
    dy, ddx = random(x.shape, x.dtype, x.device, dy_layout), random(x.shape, x.dtype, x.device)
    if clamp is not None:
        # Within a rounding of the clamp either gradient is right, so none is sent there.
        edge = ((want.abs() - clamp).abs() < TOLERANCE[x.dtype] * clamp).to(x.device)
        dy[edge] = ddx[edge] = 0
        want = want.clamp(-clamp, clamp)
    got = derivatives(fusedops.bias_act(x, b, dim, act, clamp=clamp), inputs, dy, ddx)
    for ours, theirs in zip(got, derivatives(want, inputs_64, exact(dy), exact(ddx))):
        assert_close(ours, theirs, max(x.dtype, ours.dtype, key=TOLERANCE.get))
    assert [tensor.dtype for tensor in got[: len(inputs) + 1]] == [x.dtype] + [tensor.dtype for tensor in inputs]


@pytest.mark.parametrize("shape", [(2, 5, 3, 7), (2, 3, 17, 19)], ids=["short", "long"])
@pytest.mark.parametrize("clamp", [None, 0.7])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", FUNCTIONS)
def test_activations(device, act, dtype, clamp, shape):
    compare(random(shape, dtype, device), random(shape[1:2], dtype, device), act=act, clamp=clamp)


@pytest.mark.parametrize(
    "shape", [(3, 16, 4, 4), (2, 3, 33, 35), (1, 1, 5, 3), (2, 300, 1, 1), (40, 24, 5, 5)], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts(device, dtype, layout, shape):
    x, b = random(shape, dtype, device, layout), random(shape[1:2], torch.float32, device)
    compare(x, b, clamp=2)
    compare(x, b, act="swish", dy_layout=layout)


@given(data=st.data())
def test_any_shape_and_axis(kernel_device, data):
    torch.manual_seed(0)
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 8, 9, 31, 33]), min_size=2, max_size=3))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtype = data.draw(st.sampled_from([torch.float16, torch.float32]))
    x = random(shape, dtype, kernel_device, data.draw(st.sampled_from(LAYOUTS)))
    b = random([shape[dim]], dtype, kernel_device) if data.draw(st.booleans()) else None
    y = fusedops.bias_act(x.requires_grad_(), None if b is None else b.requires_grad_(), dim, "lrelu")
    want_inputs = [exact(tensor) for tensor in (x, b) if tensor is not None]
    want = fusedops.bias_act(*want_inputs, dim=dim, act="lrelu", impl="ref")
    dy = torch.rand_like(y)  # Positive, so that a lone bias gradient is not the small difference of large terms.
    got = torch.autograd.grad(y, [tensor for tensor in (x, b) if tensor is not None], dy)
    for ours, theirs in zip([y, *got], [want, *torch.autograd.grad(want, want_inputs, exact(dy))]):
        assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("act", FUNCTIONS)
def test_small_tensors(kernel_device, monkeypatch, act, dtype):
    monkeypatch.setattr(_native, "processors", lambda x: 1)
    for shape, layout, bias_dtype in [
        ((3, 5, 7, 11), "contiguous", dtype),
        ((2, 9, 8, 4), "channels_last", torch.float32),
        ((1, 1), "misaligned", dtype),
    ]:
        x = random(shape, dtype, kernel_device, layout)
        compare(x, random(shape[1:2], bias_dtype, kernel_device), act=act, clamp=0.7)
        compare(x, None, act=act)


def test_one_axis_and_no_axes(device):
    compare(random([37], torch.float32, device), random([37], torch.float32, device), dim=0)
    assert fusedops.bias_act(torch.tensor(-5.0, device=device), act="lrelu", gain=2).item() == pytest.approx(-2)


def test_strided_bias_and_broadcast_input(device):
    x = random([1, 6, 1], torch.float32, device).expand(4, 6, 300)
    b = random([12], torch.float32, device)[::2]
    assert_close(fusedops.bias_act(x, b), x + b[:, None])


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4)], ids=str)
def test_empty(device, shape):
    x, b = (
        torch.zeros(shape, device=device, requires_grad=True),
        torch.ones(shape[1], device=device, requires_grad=True),
    )
    y = fusedops.bias_act(x, b, act="lrelu")
    dx, db = torch.autograd.grad(y, [x, b], torch.ones_like(y))
    assert y.shape == dx.shape == shape
    assert db.tolist() == [0] * shape[1]


@pytest.mark.parametrize(("alpha", "gain"), [(-0.5, 1), (0.3, -2), (0, 1), (3, 1), (0.2, 0)])
def test_unusual_slopes_and_gains(device, alpha, gain):
    x = torch.tensor([-2.0, 3.0], device=device, requires_grad=True)
    y = fusedops.bias_act(x, act="lrelu", alpha=alpha, gain=gain)
    assert y.tolist() == pytest.approx([-2 * alpha * gain, 3 * gain])
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == pytest.approx([alpha * gain, gain])


@pytest.mark.parametrize(("act", "slope"), [("relu", 0), ("lrelu", 0.2), ("elu", 1), ("selu", 1.0507009873554805)])
def test_slope_at_zero(device, act, slope):
    x = torch.zeros(1, device=device, requires_grad=True)
    assert torch.autograd.grad(fusedops.bias_act(x, act=act, gain=1), x)[0].item() == pytest.approx(slope)


@pytest.mark.parametrize("act", ["linear", "lrelu"])
def test_a_clamp_that_rounds_down_still_masks(device, act):
    x = torch.tensor([500.0, 1.0], device=device).half().requires_grad_()
    y = fusedops.bias_act(x, act=act, gain=1, clamp=256 * math.sqrt(0.5))
    assert y.tolist() == [181, 1]
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].tolist() == [0, 1]


@pytest.mark.parametrize("act", FUNCTIONS)
def test_nan_propagates_and_large_values_stay_finite(device, act):
    assert fusedops.bias_act(torch.tensor([math.nan], device=device), act=act, clamp=1).isnan().all()
    x = torch.tensor([-1e30, -200, 200, 1e30], device=device, requires_grad=True)
    y = fusedops.bias_act(x, act=act, gain=1.5)
    assert y.isfinite().all()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_relu_of_minus_infinity(device):
    assert fusedops.bias_act(torch.tensor([-math.inf], device=device), act="relu").item() == 0


@pytest.mark.parametrize("act", ["linear", "lrelu", "tanh", "swish"])
def test_derivatives_against_finite_differences(device, act):
    x, b = random([2, 3], torch.float64, device).requires_grad_(), random([3], torch.float64, device).requires_grad_()

    def gradients(x, b):
        return torch.autograd.grad(fusedops.bias_act(x, b, act=act, gain=1.5).pow(3).sum(), [x, b], create_graph=True)

    assert torch.autograd.gradgradcheck(lambda x, b: fusedops.bias_act(x, b, act=act, gain=1.5), [x, b])
    assert torch.autograd.gradgradcheck(gradients, [x, b])


def test_unclamped_linear_output_may_be_modified_in_place(device):
    x, b = torch.ones(2, 3, device=device, requires_grad=True), torch.ones(3, device=device, requires_grad=True)
    fusedops.bias_act(x, b, gain=2).mul_(5).sum().backward()
    assert b.grad.tolist() == [20] * 3


def test_layout_is_kept(kernel_device):
    x = random([2, 8, 3, 3], torch.float32, kernel_device, "channels_last")
    assert fusedops.bias_act(x, act="relu").stride() == x.stride()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": torch.zeros(4)}, r"shape \[3\] to match axis 1 of x \[2, 3\], got \[4\]"),
        ({"b": torch.zeros(3, 1)}, r"got \[3, 1\]"),
        ({"b": torch.zeros(3), "dim": 2}, "one of the 2 axes"),
        ({"b": [0, 0, 0]}, "must be a tensor, got list"),
        ({"act": "gelu"}, "one of linear, relu.*got 'gelu'"),
        ({"clamp": -1}, "Pass None"),
        ({"clamp": math.nan}, "at least 0"),
        ({"impl": "triton"}, "'cuda' or 'ref'"),
        ({"x": torch.zeros(2, 3, dtype=torch.int32)}, "got torch.int32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fusedops.bias_act(**{"x": torch.zeros(2, 3), **arguments})


def test_layer(device):
    layer = fusedops.nn.FusedLeakyReLU(2, negative_slope=0.5, scale=3).to(device)
    assert layer.bias.tolist() == [0, 0]
    layer.load_state_dict({"bias": torch.tensor([1.0, -3.0])})
    assert layer(torch.ones(1, 2, device=device)).tolist() == [[6, -3]]
    assert not fusedops.nn.FusedLeakyReLU(2, bias=False).state_dict()
    with pytest.raises(TypeError, match=r"negative_slope=0\.1"):
        fusedops.nn.FusedLeakyReLU(2, 0.1)
