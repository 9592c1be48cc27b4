import importlib

import pytest
import torch
from torch.nn import functional

import fusedops
from fusedops import _native
from fusedops.ops import modulated_conv2d as op
from tests.helpers import DTYPES, TOLERANCE, exact, random, skip_without_channels_last, skip_without_convolutions

pytestmark = pytest.mark.usefixtures("fused_without_tf32")


def by_definition(x, weight, styles, demodulate=True, padding=None, up=1, f=None):
    """Each image with weights of its own."""
    results = []
    for image, style in zip(x, styles):
        w = weight * style[:, None, None]
        w = w * (w.square().sum([1, 2, 3], keepdim=True) + 1e-8).rsqrt() if demodulate else w
        pad = [weight.shape[3] // 2, weight.shape[2] // 2] if padding is None else padding
        if up == 1:
            results.append(functional.conv2d(image[None], w, padding=pad[::-1] if isinstance(pad, list) else pad))
        else:
            y = functional.conv_transpose2d(image[None], w.transpose(0, 1), stride=2)
            results.append(fusedops.upfirdn2d(y, f, padding=1, gain=4, impl="ref"))
    return torch.cat(results)


def assert_near(got, want, dtype):
    """In norm: there are four roundings, and a long sum."""
    assert got.shape == want.shape
    assert (exact(got) - want).norm() <= TOLERANCE[dtype] * want.norm()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "options"),
    [
        (16, 8, (3, 3), {}),
        (13, 21, (3, 3), {"padding": 2}),
        (300, 3, (1, 1), {"demodulate": False}),
        (8, 5, (1, 3), {}),
        (24, 16, (3, 3), {"up": 2}),
        (5, 3, (3, 3), {"up": 2, "demodulate": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_float64(device, dtype, inputs, outputs, size, options, layout):
    skip_without_convolutions(dtype, device)
    x, f = random([3, inputs, 6, 10], dtype, device, layout), random([4, 4], torch.float32, device)
    weight, styles = (random(shape, torch.float32, device) for shape in ([outputs, inputs, *size], [3, inputs]))
    f = f if "up" in options else None
    y = fusedops.modulated_conv2d(x, weight, styles, f=f, **options)
    assert y.dtype == dtype
    assert_near(y, by_definition(exact(x), exact(weight), exact(styles), f=exact(f), **options), dtype)


def test_it_is_three_launches(kernel_device, monkeypatch):
    skip_without_channels_last(kernel_device)
    names = []
    monkeypatch.setattr(_native, "listeners", [lambda name, _: names.append(name)])
    x, weight, styles = (random(s, torch.float32, kernel_device) for s in ([2, 8, 4, 4], [8, 8, 3, 3], [2, 8]))
    fusedops.modulated_conv2d(x, weight, styles, up=2, f=fusedops.setup_filter([1, 3, 3, 1], kernel_device))
    assert names == ["modulate", "styled_act", "styled_act"]


def test_large_weights_and_styles_do_not_overflow_float16(device):
    skip_without_convolutions(torch.float16, device)
    x = random([2, 64, 4, 4], torch.float16, device) * 100
    weight, styles = (random(shape, torch.float32, device) * 1e5 for shape in ([8, 64, 3, 3], [2, 64]))
    want = by_definition(exact(x), exact(weight), exact(styles))
    assert_near(fusedops.modulated_conv2d(x, weight, styles), want, torch.float16)


def test_zero_weights_and_styles_give_zeros(device):
    x, weight, styles = (random(s, torch.float32, device) for s in ([2, 8, 4, 4], [8, 8, 3, 3], [2, 8]))
    weight[1], styles[0] = 0, 0
    y = fusedops.modulated_conv2d(x, weight, styles)
    assert_near(y, by_definition(exact(x), exact(weight), exact(styles)), torch.float32)


@pytest.mark.parametrize("arrangement", [op.Arrangement.SHARED, op.Arrangement.UPSAMPLING, op.Arrangement.PAIRS])
def test_the_kernel_prepares_what_its_twin_does(kernel_device, arrangement):
    weight, styles = random([5, 21, 3, 3], torch.float32, kernel_device), random([19, 21], torch.float32, kernel_device)
    m = op.Modulation(weight, styles, True, 0.1, 0.5, 3.0, torch.tensor(2.0, device=kernel_device))
    twin = op.share(m._replace(weight=weight.double()), torch.float64, arrangement)
    for got, want in zip(op.share(m, torch.float32, arrangement), twin):
        assert_near(got, exact(want), torch.float32)


@pytest.mark.parametrize("pad_outputs", [False, True])
def test_pointwise_as_a_matrix_product(device, pad_outputs):
    x, weight, styles = (random(s, torch.float32, device) for s in ([11, 13, 4, 6], [5, 13, 1, 1], [11, 13]))
    m = op.Modulation(weight, styles, input_gain=torch.tensor(0.5, device=device))
    y = op.multiply(x, op.per_image(m, x.dtype, pad_outputs=pad_outputs))
    assert y.shape[1] == (8 if pad_outputs else 5)
    assert (y[:, 5:] == 0).all()
    assert_near(y[:, :5], by_definition(exact(x), exact(weight), exact(styles)) / 2, torch.float32)


@pytest.mark.parametrize("up", [1, 2])
def test_two_derivatives(device, up):
    inputs = [random(s, torch.float64, device).requires_grad_() for s in ([2, 2, 1, 2], [1, 2, 3, 3], [2, 2])]
    f = fusedops.setup_filter([1, 3, 3, 1], device) if up == 2 else None

    def function(*operands):
        return fusedops.modulated_conv2d(*operands, up=up, f=f)

    assert torch.autograd.gradcheck(function, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)


@pytest.mark.parametrize(
    ("weight", "styles", "options", "message"),
    [
        ([4, 7, 3, 3], [2, 8], {}, r"weight must have the shape \[O, 8, height, width\]"),
        ([4, 8, 3, 3], [8], {}, r"styles must have the shape \[2, 8\]"),
        ([4, 8, 3, 3], [2, 8], {"f": torch.ones(4, 4)}, "up is 1"),
        ([4, 8, 3, 3], [2, 8], {"impl": "fast"}, "impl must be"),
    ],
)
def test_bad_arguments(weight, styles, options, message):
    with pytest.raises(ValueError, match=message):
        fusedops.modulated_conv2d(torch.ones(2, 8, 4, 4), torch.ones(weight), torch.ones(styles), **options)


@pytest.mark.parametrize(
    ("capability", "name", "has_float16_cores", "gains_from_splitting"),
    [
        ((6, 1), "NVIDIA GeForce GTX 1080", False, False),
        ((7, 0), "Tesla V100-SXM2-16GB", True, False),
        ((7, 5), "Tesla T4", True, False),
        ((7, 5), "NVIDIA GeForce GTX 1660 Ti", False, False),
        ((7, 5), "Quadro T1000", False, False),
        ((8, 0), "NVIDIA A100-SXM4-40GB", True, True),
        ((8, 6), "NVIDIA A10", True, False),
        ((8, 9), "NVIDIA GeForce RTX 4090", True, False),
        ((9, 0), "NVIDIA H200", True, True),
        ((9, 0), "NVIDIA H20", True, False),
        ((12, 0), "NVIDIA GeForce RTX 5090", True, False),
    ],
)
def test_what_each_card_gains_from(monkeypatch, capability, name, has_float16_cores, gains_from_splitting):
    module, card = importlib.import_module("fusedops.ops.modulated_conv2d"), torch.device("cuda", 0)
    monkeypatch.setattr(module, "_card", lambda _: (capability, name))
    assert module.has_tensor_cores(card, torch.float16) == has_float16_cores
    assert module.is_splitting_quicker(card) == gains_from_splitting
