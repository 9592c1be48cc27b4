"""The differentiable pieces of a fused network, against float64 autograd."""

import math

import pytest
import torch
from torch.nn import functional

import fusedops
from fusedops.ops import modulated_conv2d, styled_act
from fusedops.ops.modulated_conv2d import Modulation
from fusedops.ops.styled_act import Activation, Output, ToRgb
from fusedops.ops.training import convolution, modulate, residual_block
from fusedops.ops.training import styled_act as trained_pass
from fusedops.ops.training.convolution import Rules
from tests.helpers import TOLERANCE, assert_close, exact, needs_torch, random

pytestmark = needs_torch(2, 0)
DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])


def gradients(function, inputs, order=1):
    """Of a fixed, random projection of the results; or, for order 2, of one of those gradients."""
    leaves, results = [t for t in inputs if t.requires_grad], function(*inputs)
    for step in range(order):
        used = [(index, y) for index, y in enumerate(results) if y is not None and y.requires_grad]
        if not used:  # The function is linear.
            return [torch.zeros_like(t) for t in leaves]
        seeded = [(torch.Generator().manual_seed(10 * step + index), y) for index, y in used]
        total = sum((torch.randn(y.shape, generator=seed).half().to(y.device) * y.double()).sum() for seed, y in seeded)
        results = torch.autograd.grad(total, leaves, create_graph=step + 1 < order, allow_unused=True)
    return [torch.zeros_like(t) if found is None else found for t, found in zip(leaves, results)]


def compare(ours, twin, inputs, order=1, dtype=None):
    for got, want in zip(gradients(ours, inputs, order), gradients(twin, [exact(t) for t in inputs], order)):
        assert got.shape == want.shape
        # The table is for short sums, and these have thousands of terms. A lone one may also have cancelled.
        size = max(want.abs().max().item(), want.numel() == 1)
        assert (exact(got) - want).abs().max().item() <= 4 * TOLERANCE[dtype or got.dtype] * size


def pass_operands(device, dtype, layout, channels, stored, size, noises=2):
    shapes = (
        [2, stored],
        [noises, 1, *size],
        [],
        [channels],
        [2, stored],
        [3, channels],
        [2, channels],
        [3],
        [2, 3, *size],
    )
    x = random([2, stored, *size], dtype, device, layout)
    x[:, channels:] = float("nan")
    return [t.requires_grad_() for t in (x, *(random(shape, torch.float32, device) for shape in shapes))]


def a_pass(channels, out, has_rgb, evaluate):
    def run(x, scales, noise, strength, bias, styles, rgb_weight, rgb_styles, rgb_bias, skip):
        act = Activation(channels, scales, None, noise, strength, bias, 0.3, 1.5, 2.0)
        own = out and out._replace(styles=styles, dtype=x.dtype if x.dtype is torch.float64 else out.dtype)
        return evaluate(x, act, own, ToRgb(rgb_weight, rgb_styles, 0.5, rgb_bias, 3.0, skip) if has_rgb else None)

    return run


def plain_pass(x, act, out, rgb):
    """As in NVIDIA's plugin, the gradient passes toRGB's clamp."""
    y, image = styled_act.composed(x, act, out, rgb, impl="ref")
    if rgb is None:
        return y, image
    _, unclamped = styled_act.composed(x, act, None, rgb._replace(clamp=None), impl="ref")
    return y, image.detach() + (unclamped - unclamped.detach())


@DTYPES
@pytest.mark.parametrize("has_rgb", [False, True])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("layout", "channels", "stored", "size"),
    [
        ("channels_last", 8, 8, (2, 2)),
        ("channels_last", 43, 64, (6, 10)),
        ("contiguous", 3, 3, (30, 22)),
        ("contiguous", 37, 40, (4, 5)),
    ],
)
def test_the_pass(kernel_device, launches, dtype, has_rgb, last, layout, channels, stored, size):
    inputs = pass_operands(kernel_device, dtype, layout, channels, stored, size, noises=1 + last)
    out = Output(torch.float16 if has_rgb else torch.float32, -(-channels // 8) * 8 if last else channels, last)
    compare(*(a_pass(channels, out, has_rgb, way) for way in (trained_pass.evaluate, plain_pass)), inputs)
    assert [name for name in launches if "styled" in name] == ["styled_act", "styled_act_backward"]


@pytest.mark.parametrize(
    ("dtype", "layout", "channels", "stored", "size", "has_rgb"),
    [
        (torch.float16, "channels_last", 43, 64, (6, 10), True),
        (torch.float32, "channels_last", 8, 8, (30, 22), False),
        (torch.float32, "contiguous", 37, 40, (4, 5), True),
    ],
)
def test_the_second_derivative_of_the_pass(kernel_device, launches, dtype, layout, channels, stored, size, has_rgb):
    inputs = pass_operands(kernel_device, dtype, layout, channels, stored, size)
    inputs[2].requires_grad_(False)  # The kernel has no derivative for the noise.
    ours, twin = (
        a_pass(channels, Output(dtype, stored, True), has_rgb, way) for way in (trained_pass.evaluate, plain_pass)
    )
    compare(
        *(lambda *t, run=run: [y if y is None else y * y for y in run(*t)] for run in (ours, twin)), inputs, 2, dtype
    )
    assert launches.count("styled_act_second") == 1


@pytest.mark.parametrize("out", [None, Output(torch.float32, 16, True)], ids=["image", "both"])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_pass_to_any_order(kernel_device, out, order):
    inputs = pass_operands(kernel_device, torch.float32, "channels_last", 13, 16, (4, 6))
    compare(*(a_pass(13, out, True, way) for way in (trained_pass.evaluate, plain_pass)), inputs, order)


@pytest.mark.parametrize("trained", range(10))
def test_the_pass_with_one_operand_trained(kernel_device, trained):
    inputs = pass_operands(kernel_device, torch.float32, "channels_last", 16, 16, (4, 6))
    inputs = [t.requires_grad_(index == trained) for index, t in enumerate(inputs)]
    compare(*(a_pass(16, Output(torch.float32, 16), True, way) for way in (trained_pass.evaluate, plain_pass)), inputs)


@pytest.mark.parametrize("order", [1, 2])
def test_an_operand_made_from_another_is_not_counted_twice(kernel_device, order):
    def run(evaluate):
        return lambda x, s: evaluate(x * s[..., None, None], Activation(8, s), Output(x.dtype, 8, False, s * s), None)

    inputs = [random(shape, torch.float32, kernel_device).requires_grad_() for shape in ([2, 8, 2, 2], [2, 8])]
    compare(run(trained_pass.evaluate), run(plain_pass), inputs, order)


def test_gradients_that_are_expanded_or_batched(kernel_device):
    x = random([2, 8, 2, 2], torch.float32, kernel_device).requires_grad_()
    y, _ = trained_pass.evaluate(x, Activation(8, gain=2.0), Output(x.dtype, 8, True))
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].eq(2).all()
    given = random([3, *y.shape], torch.float32, kernel_device)
    assert_close(torch.autograd.grad(y, x, given, is_grads_batched=True)[0], 2 * given)


@DTYPES
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("trained", ["both", "weight", "styles"])
@pytest.mark.parametrize(
    ("shape", "demodulate"), [((5, 20, 3, 3), True), ((19, 300, 1, 1), True), ((8, 8, 3, 3), False)]
)
def test_the_modulation(kernel_device, launches, dtype, order, trained, shape, demodulate):
    weight = random(shape, torch.float32, kernel_device).requires_grad_(trained != "styles")
    styles = random([11, shape[1]], torch.float32, kernel_device).requires_grad_(trained != "weight")

    def run(share, wanted):
        return lambda w, s: share(Modulation(w, s, demodulate, 0.1, 0.5, 3.0, s.new_tensor(2.0)), wanted)

    twin = run(modulated_conv2d.share, torch.float64)
    compare(run(modulate.share, dtype), twin, [weight, styles], order, dtype if order == 2 else None)
    assert launches == ["modulate", "modulate_backward"] + ["modulate_backward"] * (len(launches) - 2)
    assert run(modulate.share, dtype)(weight, styles).weights.requires_grad == weight.requires_grad


@DTYPES
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("clamp", [None, 2.0])
@pytest.mark.parametrize("shape", [[1, 8, 1, 1], [2, 24, 9, 6], [1, 8, 70, 7], [2, 5, 4, 4]], ids=str)
@pytest.mark.parametrize("tall", [False, True])
def test_a_residual_blocks_passes(kernel_device, launches, monkeypatch, dtype, order, clamp, shape, tall):
    monkeypatch.setattr(residual_block, "_THREADS", 0 if tall else 1024)
    leak, f = residual_block.Leak(0.3, 1.5, clamp), random([4, 4], torch.float32, kernel_device)
    u, other = (random(shape, dtype, kernel_device, layout).requires_grad_() for layout in ("channels_last", "sliced"))
    bias = random(shape[1:2], torch.float32, kernel_device, "misaligned").requires_grad_()

    def ours(u, bias, other):
        return residual_block.activate_and_blur(u, bias, f, leak), residual_block.activate_and_add(u, bias, other, leak)

    def twin(u, bias, other):
        v = 1.5 * functional.leaky_relu(u + bias[:, None, None], 0.3)
        v = v if clamp is None else v.clamp(-clamp, clamp)
        return fusedops.upfirdn2d(v, exact(f), padding=2, impl="ref"), v + other

    for got, want in zip(ours(u, bias, other), twin(*map(exact, (u, bias, other)))):
        assert_close(got, want)
    assert launches == ["residual_block"] * 2 or shape[1] % 8
    compare(
        *(lambda *t, way=way: [y.double().square() for y in way(*t)] for way in (ours, twin)),
        [u, bias, other],
        order,
        dtype,
    )


@pytest.mark.parametrize("clamp", [None, 2.0])
def test_a_residual_blocks_signs_serve_a_batch_of_gradients(kernel_device, clamp):
    """No kernel can take such a batch."""
    leak, f = residual_block.Leak(0.3, 1.5, clamp), random([4, 4], torch.float32, kernel_device)
    u, bias = (random(shape, torch.float32, kernel_device).requires_grad_() for shape in ([2, 16, 5, 6], [16]))
    other = torch.zeros_like(u)
    for y in (
        residual_block.activate_and_blur(u, bias, f, leak),
        residual_block.activate_and_add(u, bias, other, leak),
    ):
        dys = random([2, *y.shape], torch.float32, kernel_device)
        batched = torch.autograd.grad(y, (u, bias), dys, retain_graph=True, is_grads_batched=True)
        for got, want in zip(batched, torch.autograd.grad(y, (u, bias), dys[1])):
            torch.testing.assert_close(got[1], want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [8, 5])
@pytest.mark.parametrize(("clamp", "slope"), [(256 / math.sqrt(2), 1), (256, 0)])
def test_a_residual_sums_gradient_passes_a_clamp_that_float16_rounds_down(kernel_device, channels, clamp, slope):
    u = torch.full([1, channels, 2, 2], 300, dtype=torch.float16, device=kernel_device, requires_grad=True)
    y = residual_block.activate_and_add(u, None, torch.zeros_like(u), residual_block.Leak(0.2, 1.0, clamp))
    assert y.eq(int(clamp)).all()
    assert torch.autograd.grad(y.sum(), u)[0].eq(slope).all()


def test_a_clamp_in_a_residual_block_makes_nan_finite(kernel_device):
    u, f = torch.full([1, 8, 4, 4], float("nan"), device=kernel_device), torch.ones(4, 4, device=kernel_device) / 16
    leak = residual_block.Leak(0.2, 1.0, 3.0)
    assert residual_block.activate_and_blur(u, None, f, leak)[0, :, 2, 2].eq(-3).all()
    assert residual_block.activate_and_add(u, None, torch.ones_like(u), leak).eq(-2).all()
    assert residual_block.activate_and_blur(u, None, f, leak._replace(clamp=None)).isnan().all()


CONVOLUTIONS = {
    "same": (lambda x, w, r: convolution.conv2d(x, w, 1, 1, r), lambda x, w: functional.conv2d(x, w, padding=1)),
    "full": (lambda x, w, r: convolution.conv2d(x, w, 1, 2, r), lambda x, w: functional.conv2d(x, w, padding=2)),
    "down": (lambda x, w, r: convolution.conv2d(x, w, 2, 0, r), lambda x, w: functional.conv2d(x, w, stride=2)),
    "up": (convolution.upsampling_conv2d, lambda x, w: functional.conv_transpose2d(x, w.transpose(0, 1), stride=2)),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("splits", [False, True])
def test_convolutions(kernel_device, kind, order, splits):
    ours, twin = CONVOLUTIONS[kind]
    inputs = [
        random(s, torch.float32, kernel_device, "channels_last").requires_grad_() for s in ([2, 8, 7, 6], [16, 8, 3, 3])
    ]
    compare(lambda x, w: [ours(x, w, Rules(splits)).square()], lambda x, w: [twin(x, w).square()], inputs, order)


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_split_products_stay_within_their_bound(kernel_device, kind, monkeypatch):
    """On the CPU, the operands of each product are cut to TF32 here."""
    if kernel_device.type == "cpu":
        whole = convolution.convolution
        monkeypatch.setattr(
            convolution,
            "convolution",
            lambda x, w, *rest, **options: whole(*(convolution._high(t) for t in (x, w)), *rest, **options),
        )
    ours, twin = CONVOLUTIONS[kind]
    x, w = (random(s, torch.float32, kernel_device, "channels_last") for s in ([2, 512, 9, 9], [512, 512, 3, 3]))
    want = twin(exact(x), exact(w))
    assert (exact(ours(x, w, Rules(True))) - want).norm() < 2e-5 * want.norm()
    assert not torch.backends.cudnn.allow_tf32


def test_one_backward_pass_may_skip_the_weights(kernel_device):
    rules = Rules()
    rules.skips_weights = True
    x, w = (random(s, torch.float32, kernel_device).requires_grad_() for s in ([1, 8, 4, 4], [8, 8, 3, 3]))
    y = convolution.conv2d(x, w, 1, 1, rules)
    dx, dw = torch.autograd.grad(y.sum(), [x, w], create_graph=True, allow_unused=True)
    assert dw is None
    rules.skips_weights = False
    x64, w64 = exact(x), exact(w)
    (want,) = torch.autograd.grad(functional.conv2d(x64, w64, padding=1).sum(), x64, create_graph=True)
    assert_close(torch.autograd.grad(dx.square().sum(), w)[0], torch.autograd.grad(want.square().sum(), w64)[0])
