import pytest
import torch
from torch.nn import functional

import fusedops
from fusedops.ops import styled_act
from fusedops.ops.styled_act import Activation, Output, ToRgb
from tests.helpers import DTYPES, LAYOUTS, assert_close, exact, random


def by_definition(x, scales, noise, bias, styles, rgb_weight, rgb_styles):
    v = (1.5 * functional.leaky_relu(x * scales[..., None, None] + noise + bias[:, None, None], 0.3)).clamp(-2, 2)
    return v * styles[..., None, None], torch.einsum("nchw,kc,nc->nkhw", v, rgb_weight, rgb_styles)


def ours(*operands, **options):
    *first, rgb_weight, rgb_styles = operands
    return fusedops.styled_act(
        *first, slope=0.3, gain=1.5, clamp=2, rgb_weight=rgb_weight, rgb_styles=rgb_styles, **options
    )


def operands_for(x, planes=3):
    n, c, h, w = x.shape
    shapes = [n, c], [n, 1, h, w], [c], [n, c], [planes, c], [n, c]
    return [x, *(random(shape, torch.promote_types(x.dtype, torch.float32), x.device) for shape in shapes)]


@pytest.mark.parametrize(
    "shape", [[2, 8, 4, 4], [3, 13, 6, 10], [1, 296, 2, 6], [2, 40, 18, 30], [2, 5, 3, 3]], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_float64(device, dtype, layout, shape):
    operands = operands_for(random(shape, dtype, device, layout))
    want, image = by_definition(*map(exact, operands))
    y, got = ours(*operands)
    assert (y.dtype, got.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    assert y.is_contiguous(memory_format=torch.channels_last if layout == "channels_last" else torch.contiguous_format)
    assert_close(y, want)
    assert_close(got, image)
    assert_close(fusedops.styled_act(*operands[:5], slope=0.3, gain=1.5, clamp=2), want)


@pytest.mark.parametrize("planes", [1, 2, 4])
def test_any_number_of_planes(device, planes):
    operands = operands_for(random([2, 16, 4, 6], torch.float32, device, "channels_last"), planes)
    assert_close(ours(*operands)[1], by_definition(*map(exact, operands))[1])


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_it_is_one_launch(kernel_device, launches, layout):
    ours(*operands_for(random([2, 16, 4, 6], torch.float16, kernel_device, layout)))
    assert launches == ["styled_act"]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])
@pytest.mark.parametrize(("layout", "blur"), [("contiguous", 0), ("channels_last", 0), ("channels_last", 1)])
def test_what_only_networks_use(kernel_device, launches, layout, blur, dtype, last):
    """Padded channels, changes of layout and dtype, the blur, and toRGB's bias, clamp and skip."""
    x = random([2, 96, 7, 21] if blur else [2, 24, 12, 40], torch.float16, kernel_device, layout)

    def floats(*shape):
        return random(shape, torch.float32, kernel_device, "misaligned" if len(shape) in (1, 2) else "contiguous")

    f = floats(4, 4) if blur else None
    act = Activation(19, floats(2, 24), f, floats(1, 1, 12, 40), floats(), floats(19), 0.2, 1.3, 3.0)
    out = Output(dtype, 32, last, floats(2, 21))
    rgb = None if blur else ToRgb(floats(3, 19), floats(2, 19), 0.4, floats(3), 2.0, floats(2, 3, 12, 40))
    got = styled_act.evaluate(x, act, out, rgb)
    assert launches == ["styled_act"]
    want = styled_act.composed(x.double(), act, out._replace(dtype=torch.float64), rgb, "ref")
    assert got[0].stride() == want[0].stride()
    assert_close(got[0], want[0])
    assert (got[0][:, 19:] == 0).all()
    if rgb:
        assert_close(got[1], want[1])
        assert torch.equal(styled_act.evaluate(x, act, None, rgb)[1], got[1])


def test_nan(kernel_device):
    x = torch.full([1, 8, 2, 2], float("nan"), device=kernel_device)
    assert fusedops.styled_act(x, clamp=2).isnan().all()
    assert fusedops.styled_act(x).isnan().all()
    y, _ = styled_act.evaluate(x, Activation(8, clamp=2, keep_nan=False), Output(x.dtype, 8))
    assert (y == -2).all()


def test_two_derivatives(device):
    operands = [t.requires_grad_() for t in operands_for(random([2, 3, 2, 2], torch.float64, device))]
    assert torch.autograd.gradcheck(ours, operands)
    assert torch.autograd.gradgradcheck(ours, operands)


def test_gradients_in_float16(device):
    operands = [t.requires_grad_() for t in operands_for(random([2, 8, 4, 4], torch.float16, device))]
    exactly = [exact(t) for t in operands]
    got = torch.autograd.grad(sum(t.float().sum() for t in ours(*operands)), operands)
    for ours_, want in zip(got, torch.autograd.grad(sum(t.sum() for t in by_definition(*exactly)), exactly)):
        assert_close(ours_, want, torch.float16)


def test_an_empty_batch(device):
    y, image = ours(*operands_for(random([0, 8, 4, 4], torch.float32, device)))
    assert (y.shape, image.shape) == ((0, 8, 4, 4), (0, 3, 4, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": torch.ones(8)}, r"scales must have the shape \[2, 8\] for x \[2, 8, 4, 4\], got \[8\]"),
        ({"noise": torch.ones(4, 4)}, r"noise must have the shape \[2, 1, 4, 4\] or \[1, 1, 4, 4\]"),
        ({"rgb_weight": torch.ones(3, 8)}, "both rgb_weight and rgb_styles"),
        ({"clamp": -1}, "clamp must be at least 0"),
        ({"impl": "fast"}, "impl must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fusedops.styled_act(torch.ones(2, 8, 4, 4), **options)
