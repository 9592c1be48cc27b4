import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fusedops
from fusedops import _native
from fusedops._compat import TORCH_VERSION
from fusedops.bench.cases import low_pass
from fusedops.dropin import nvidia
from fusedops.ops import filtered_lrelu as op
from tests.helpers import LAYOUTS, TOLERANCE, assert_close, derivatives, exact, random

ABSENT = torch.empty(0)
HALF, BRAIN, SINGLE, DOUBLE = TOLERANCE

# up, shape of fu, down, shape of fd: the stock layers and their transposes, other fused ones, then the general path.
FUSED = {
    "2-2": (2, [12], 2, [12]),
    "4-2": (4, [24], 2, [12]),
    "2-4": (2, [12], 4, [24]),
    "2-radial": (2, [12], 2, [12, 12]),
    "4-radial": (4, [24], 2, [12, 12]),
    "radial-2": (2, [12, 12], 2, [12]),
    "radial-4": (2, [12, 12], 4, [24]),
    "up-only": (2, [12], 1, None),
    "down-only": (1, [1, 1], 2, [12]),
}


def resized(shape, taps):
    return shape and [max(side * taps // 6, 1) for side in shape]


FUSED.update(
    {
        f"{name}-{taps}-taps": (up, resized(fu, taps), down, resized(fd, taps))
        for name, (up, fu, down, fd) in FUSED.items()
        for taps in (4, 8)
    }
)
CONFIGS = {
    **FUSED,
    "up-one-tap": (2, [9], 1, [1]),
    "short": (2, [7], 2, [5, 9]),
    "to-rgb": (1, None, 1, None),
    "one-tap": (1, [1], 1, [1, 1]),
    "8-2": (8, [48], 2, [12]),
    "3-1": (3, [18], 1, None),
    "18-taps": (2, [18], 2, [18]),
    "both-radial": (2, [6, 6], 2, [4, 6]),
}


@pytest.fixture(params=["float16", "bfloat16", "float16-before-sm80", "float32"])
def dtype(request, kernel_device, monkeypatch):
    if "before" in request.param:
        monkeypatch.setattr(_native, "has_tensor_cores", lambda x: False)
    return getattr(torch, request.param.partition("-")[0])


def options_for(config, device, lopsided=True):
    """Low-pass filters, made lopsided so that a flipped or transposed one shows."""

    def make(shape):
        if shape is None:
            return None
        f = low_pass(max(12, *shape), len(shape) == 2)
        f = f if list(f.shape) == shape else torch.full(shape, 1 / math.sqrt(shape[0] * shape[-1]))
        return (f * (1 + 0.3 * torch.randn(shape)) if lopsided else f).to(device)

    up, fu, down, fd = CONFIGS[config]
    return {"fu": make(fu), "fd": make(fd), "up": up, "down": down}


def plugin_options(config, device):
    """The wrappers send a single 1 for no filter."""
    return [
        torch.ones(1, 1, device=device) if value is None else value for value in options_for(config, device).values()
    ]


def in_float64(x, b, options):
    moved = {name: exact(value) if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    inputs = [exact(x), exact(b)]
    return fusedops.filtered_lrelu(inputs[0], b=inputs[1], impl="ref", **moved), inputs


def error(got, want):
    return ((exact(got) - want).norm() / want.norm().clamp(min=1e-30)).item()


# An element within a rounding of a kink may take either slope. About that share of them do, each with an error of the
# order of one, so a gradient's error in norm is about the square root of a rounding.
GRADIENT_ERROR = {HALF: 0.04, BRAIN: 0.12, SINGLE: 1e-3, DOUBLE: 1e-12}


def compare(x, options):
    b = random([x.shape[1]], x.dtype, x.device)
    plain = fusedops.filtered_lrelu(x, b=b, **options)
    y = fusedops.filtered_lrelu(x.requires_grad_(), b=b.requires_grad_(), **options)
    want, inputs = in_float64(x, b, options)
    assert y.dtype == x.dtype
    assert torch.equal(y.double(), plain.double())
    assert error(y, want) <= TOLERANCE[x.dtype]
    dy, ddx = random(y.shape, x.dtype, x.device), random(x.shape, x.dtype, x.device)
    got, wanted = derivatives(y, [x, b], dy, ddx), derivatives(want, inputs, exact(dy), exact(ddx))
    assert error(got[1], wanted[1]) <= GRADIENT_ERROR[x.dtype]
    assert error(got[3], wanted[3]) <= GRADIENT_ERROR[x.dtype]
    assert (exact(got[2]) - exact(got[1]).sum([0, 2, 3])).norm() <= TOLERANCE[x.dtype] * exact(got[1]).abs().sum()


def test_formula(device):
    x, b = random([2, 3, 9, 8], DOUBLE, device), random([3], DOUBLE, device)
    fu, fd = random([5], SINGLE, device), random([3, 4], SINGLE, device)
    t = fusedops.upfirdn2d(x + b[:, None, None], fu, 3, 1, [4, -1, 2, 3], True, 9, "ref")
    want = fusedops.upfirdn2d((torch.nn.functional.leaky_relu(t, 0.3) * 1.5).clamp(-7, 7), fd, 1, 2, 0, True, 1, "ref")
    assert_close(fusedops.filtered_lrelu(x, fu, fd, b, 3, 2, [4, -1, 2, 3], 1.5, 0.3, 7, True), want)


@pytest.mark.parametrize("config", CONFIGS)
def test_configurations(kernel_device, dtype, config):
    options = options_for(config, kernel_device)
    compare(random([2, 2, 22, 26], dtype, kernel_device), {**options, "padding": [9, 8, 11, 6], "clamp": 1.5})


@pytest.mark.parametrize("config", FUSED)
def test_one_launch_each_way(kernel_device, monkeypatch, config):
    launches = []
    monkeypatch.setattr(_native, "listeners", [lambda name, fields: launches.append(name)])
    x = random([1, 1, 20, 20], HALF, kernel_device).requires_grad_()
    fusedops.filtered_lrelu(x, padding=12, **options_for(config, kernel_device)).float().sum().backward()
    assert launches == ["filtered_lrelu"] * 2


@pytest.mark.parametrize("tap", [-0.5, 0])
@pytest.mark.parametrize("config", ["up-only", "down-only"])
def test_a_single_tap_of_any_sign(kernel_device, config, tap):
    single = {"fd" if config == "up-only" else "fu": torch.tensor([[tap]], device=kernel_device).float()}
    compare(
        random([1, 2, 20, 21], SINGLE, kernel_device), {**options_for(config, kernel_device), **single, "clamp": 0.4}
    )


@pytest.mark.parametrize("config", ["2-2", "4-radial", "to-rgb", "3-1"])
def test_float64(kernel_device, config):
    compare(random([1, 2, 14, 15], DOUBLE, kernel_device), {**options_for(config, kernel_device), "clamp": 1.5})


@pytest.mark.parametrize("config", ["2-2", "4-2", "2-radial", "4-radial", "up-only", "4-2-8-taps", "2-radial-4-taps"])
def test_planes_of_many_strips(kernel_device, dtype, config):
    options = options_for(config, kernel_device)
    size = [1, 1, 300 // options["up"], 400 // options["up"]]
    compare(random(size, dtype, kernel_device), {**options, "padding": [-6, -9, 7, 8], "flip_filter": True})


@settings(max_examples=60)
@given(data=st.data())
def test_any_shape_layout_and_padding(kernel_device, data):
    torch.manual_seed(0)
    options = options_for(data.draw(st.sampled_from(list(CONFIGS))), kernel_device)
    options["padding"] = data.draw(st.lists(st.integers(-5, 24), min_size=4, max_size=4))
    options["slope"] = data.draw(st.sampled_from([0.2, 0.2, 0.2, 0, 2]))
    size = [1, 2, *(data.draw(st.integers(16, 52)) for _ in range(2))]
    x = random(size, data.draw(st.sampled_from([HALF, SINGLE])), kernel_device, data.draw(st.sampled_from(LAYOUTS)))
    try:
        assume(fusedops.filtered_lrelu(x, impl="ref", **options).numel() > 200)
    except ValueError:
        assume(False)
    compare(x, options)


@pytest.mark.parametrize("config", FUSED)
@pytest.mark.parametrize("offset", [(0, 0), (-3, 5), (14, -23)], ids=str)
def test_every_kernel_reads_the_states_that_plain_pytorch_writes(kernel_device, dtype, monkeypatch, config, offset):
    """With the states given, the op is linear: no kink blurs the comparison."""
    fu, fd, up, down = plugin_options(config, kernel_device)
    x, b, source = random([1, 2, 24, 30], dtype, kernel_device), torch.zeros(2), torch.randn(1, 2, 45, 50)
    scalars = (up, down, 9, 8, 4, 7, *offset, 1.3, 0.25, math.inf, False, False)
    with monkeypatch.context() as plain:
        plain.setattr(_native, "serves", lambda x: False)
        signs = nvidia.filtered_lrelu_act_(source, ABSENT, 0, 0, 1, 0.25, 1, True)
        want = nvidia.filtered_lrelu(exact(x), fu.cpu(), fd.cpu(), b, signs, *scalars)[0]
    y, written, code = nvidia.filtered_lrelu(x, fu, fd, b.to(x.device), signs.to(x.device), *scalars)
    assert (written, code) == (None, 0)
    assert_close(y, want)


@pytest.mark.parametrize(("slope", "want"), [(0, [0, 0, 1, 1, 0]), (0.5, [0, 0.5, 1, 1, 0])])
def test_the_gradient_passes_at_zero_and_at_the_clamp(device, slope, want):
    x = torch.tensor([[[[-5.0, -4, 0, 2, 3]]]], device=device, requires_grad=True)
    y = fusedops.filtered_lrelu(x, gain=1, slope=slope, clamp=2)
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == want


def test_the_plugins_activation_in_its_three_modes(device):
    def row(*values):
        return torch.tensor(values, device=device).view(1, 1, 1, -1)

    t = row(-30.0, -2, 0, 2, 3)
    signs = nvidia.filtered_lrelu_act_(t, ABSENT, 0, 0, 2, 0.25, 4, True)
    assert t.flatten().tolist() == [-4, -1, 0, 4, 4]
    assert nvidia.filtered_lrelu_act_(t, ABSENT, 0, 0, 1, 0.5, math.inf, False) is None
    assert t.flatten().tolist() == [-2, -0.5, 0, 4, 4]
    gradient = row(8.0, 8, 8, 8, 8, 8)
    nvidia.filtered_lrelu_act_(gradient, signs, -1, 0, 1, 0.25, 0, False)
    assert gradient.flatten().tolist() == [8, 0, 2, 8, 8, 0]


@pytest.mark.skipif(TORCH_VERSION < (2, 2), reason="this torch cannot run the reference in 16 bits on the CPU")
@pytest.mark.parametrize("scale", [1, 3e-6], ids=["ordinary", "tiny-gradient"])
@pytest.mark.parametrize("config", ["2-2", "4-2", "2-radial", "4-radial"])
def test_16_bit_error_is_near_that_of_the_reference_in_16_bits(kernel_device, dtype, config, scale):
    if dtype is SINGLE:
        pytest.skip("a property of 16-bit types")
    # With slope 1 nothing has a kink, so the gradient's error is all rounding.
    options = {**options_for(config, kernel_device, lopsided=False), "padding": 9, "slope": 0.2 if scale == 1 else 1}
    x, b = random([1, 3, 40, 40], dtype, kernel_device).requires_grad_(), random([3], dtype, kernel_device)
    s = op.make_settings(options["up"], 2, 9, math.sqrt(2), options["slope"], None, False)
    want, (x_64, _) = in_float64(x, b, options)
    dy = (torch.randn(want.shape) * scale).to(x)
    want = want if scale == 1 else torch.autograd.grad(want, x_64, exact(dy))[0]
    ours, theirs = (
        error(y if scale == 1 else torch.autograd.grad(y, x, dy)[0], want)
        for y in (fusedops.filtered_lrelu(x, b=b, **options), op.reference(x, options["fu"], options["fd"], b, s))
    )
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("config", ["2-2", "4-2", "2-radial", "to-rgb", "up-only", "down-only", "2-2-8-taps"])
def test_the_largest_inputs_give_the_clamped_result(kernel_device, dtype, config):
    options = {**options_for(config, kernel_device, lopsided=False), "padding": 9, "clamp": 256}
    largest = torch.finfo(dtype).max
    x = (torch.randn(1, 2, 20, 20).sign() * largest).to(device=kernel_device, dtype=dtype)
    b = torch.tensor([0, largest / 2]).to(x)
    y = fusedops.filtered_lrelu(x, b=b, **options)
    assert y.float().isfinite().all()
    assert error(y, in_float64(x, b, options)[0]) <= GRADIENT_ERROR[dtype]  # Here the clamp is a step at 0.


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("config", ["2-2", "4-radial", "3-1", "up-only", "down-only"])
def test_a_bad_pixel_stays_local_and_finite_in_the_plugin(kernel_device, dtype, config, bad):
    fu, fd, up, down = plugin_options(config, kernel_device)
    x, b = random([1, 1, 24, 24], dtype, kernel_device), random([1], dtype, kernel_device)
    scalars = (up, down, 9, 8, 9, 8, 0, 0, 1.4, 0.2, 256, False, False)
    clean = nvidia.filtered_lrelu(x, fu, fd, b, ABSENT, *scalars)[0].float()
    x[0, 0, 3, 3] = bad
    y = nvidia.filtered_lrelu(x, fu, fd, b, ABSENT, *scalars)[0].float()
    assert y.isfinite().all()
    assert torch.equal(y[..., y.shape[3] // 2 :], clean[..., y.shape[3] // 2 :])
    if math.isnan(bad):
        assert fusedops.filtered_lrelu(x, fu, fd, b, up, down, 9, clamp=256).float().isnan().any()


def test_training_keeps_two_bits_per_upsampled_element(kernel_device):
    x = random([2, 3, 60, 60], HALF, kernel_device).requires_grad_()
    y = fusedops.filtered_lrelu(x, padding=[10, 9, 10, 9], **options_for("2-2", kernel_device))
    assert y.shape[2] * 2 + 10 == 128
    assert [saved.numel() * saved.element_size() for saved in y.grad_fn.saved_tensors] == [48, 48, 6 * 128 * 128 // 4]


def test_third_derivatives(device):
    x, options = random([1, 1, 4, 4], DOUBLE, device).requires_grad_(), options_for("short", device)

    def gradient(x):
        return torch.autograd.grad(fusedops.filtered_lrelu(x, padding=5, **options).pow(4).sum(), x, create_graph=True)

    assert torch.autograd.gradgradcheck(gradient, [x])


@pytest.mark.parametrize("size", [(0, 3, 8, 8), (2, 3, 0, 8)], ids=str)
def test_empty(device, size):
    x = torch.zeros(size, device=device, requires_grad=True)
    y = fusedops.filtered_lrelu(x, padding=12, **options_for("2-2", device))
    assert y.shape == (size[0], 3, size[2] + 1, 9)
    assert not y.bool().any()
    assert torch.autograd.grad(y.sum(), x)[0].shape == size


@pytest.mark.gpu
@pytest.mark.heavy
def test_two_streams_with_different_filters():
    x = random([8, 16, 150, 150], HALF, "cuda")
    jobs = [(torch.cuda.Stream(), options_for(config, "cuda")) for config in ("2-2", "2-2", "2-radial")]
    serial = [fusedops.filtered_lrelu(x, **options) for _, options in jobs]
    torch.cuda.synchronize()
    results = []
    for stream, options in jobs * 20:
        with torch.cuda.stream(stream):
            results.append(fusedops.filtered_lrelu(x, **options))
    torch.cuda.synchronize()
    assert all(torch.equal(result, want) for result, want in zip(results, serial * 20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gain": 0}, "gain must be above 0"),
        ({"slope": -1}, "slope at least 0"),
        ({"up": [1, 2]}, "one integer for both axes"),
        ({"b": torch.zeros(2)}, r"shape \[1\]"),
        ({"fd": torch.ones(12)}, "smaller than the 12 x 12 filter"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fusedops.filtered_lrelu(torch.zeros(1, 1, 4, 4), **arguments)


def test_signs_of_another_call_are_refused():
    signs = nvidia.filtered_lrelu_act_(torch.ones(1, 2, 4, 4), ABSENT, 0, 0, 1, 1, 1, True)
    with pytest.raises(RuntimeError, match=r"returned for \[1, 3\] planes"):
        nvidia.filtered_lrelu_act_(torch.ones(1, 3, 4, 4), signs, 0, 0, 1, 1, 1, False)


@pytest.mark.parametrize("up", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_16_bit_taps_keep_the_brightness(kernel_device, dtype, up):
    """The roundings of the pixels average out, and those of the taps would not."""
    x, errors = (random([1, 2, 40, 40], torch.float32, kernel_device).abs() + 1).to(dtype), []
    for beta in (2.0, 3.0, 4.0, 5.0, 6.0):
        windows = (torch.kaiser_window(6 * factor, False, beta) for factor in (up, 2))
        filters = [fusedops.setup_filter(window, kernel_device) for window in windows]
        got, want = (fusedops.filtered_lrelu(t, *filters, up=up, down=2) for t in (x, x.double()))
        errors.append(abs(got.double().mean() / want.mean() - 1).item())
    assert max(errors) < torch.finfo(dtype).eps / 20
