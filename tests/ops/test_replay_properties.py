"""Searches for a replayed call that differs from the first, for storage that is missing, and for 16-bit overflow."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedops
from fusedops.dropin import nvidia, rosinality
from fusedops.dropin.apex_modules import amp_c
from fusedops.ops import replay
from tests.helpers import LAYOUTS, assert_close, needs_torch, random

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])
SHAPES = st.tuples(st.sampled_from([1, 2, 0]), st.sampled_from([2, 1, 3]), st.integers(0, 5), st.integers(0, 5))
FILTERS = st.sampled_from([None, (1, 1), (2,), (4, 3), (6,)])
OPS = ["bias_act", "upfirdn2d", "filtered_lrelu", "layer_norm", "rms_norm"]
OPS += [f"{name} plugin" for name in ("bias_act", "upfirdn2d", "filtered_lrelu", "fused", "rosinality's upfirdn2d")]


@st.composite
def calls(draw, device, name):
    """A function of the tensors that are returned with it. The first is the input."""
    dtype, shape = draw(DTYPES), draw(SHAPES)
    x, none = random(shape, dtype, device, draw(st.sampled_from(LAYOUTS))), torch.empty(0, device=device)
    b, w = random(shape[1:2], dtype, device), random(shape[3:], dtype, device)
    fu, fd = (None if size is None else torch.rand(size).to(device) for size in (draw(FILTERS), draw(FILTERS)))
    up, down, pad, has_bias = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 2)),
        draw(st.integers(6, 7)),
        draw(st.booleans()),
    )
    act, full = draw(st.sampled_from(["linear", "lrelu", "swish"])), torch.rand(2, 2).to(device)
    table = {
        "bias_act": (lambda x, b: fusedops.bias_act(x, b if has_bias else None, act=act, gain=2), b),
        "upfirdn2d": (lambda x: fusedops.upfirdn2d(x, fu, up, down, pad),),
        "filtered_lrelu": (lambda x, b: fusedops.filtered_lrelu(x, fu, fd, b if has_bias else None, up, down, pad), b),
        "layer_norm": (lambda x, w: fusedops.layer_norm(x, shape[3:], w, w if has_bias else None), w),
        "rms_norm": (lambda x, w: fusedops.rms_norm(x, shape[3:], w, memory_efficient=has_bias), w),
        "bias_act plugin": (lambda x, b: nvidia.bias_act(x, b, none, none, none, 0, 1, 3, 0.2, 1.0, -1.0), b),
        "upfirdn2d plugin": (lambda x, f: nvidia.upfirdn2d(x, f, up, 1, down, 1, *[pad] * 4, False, 1.0), full),
        "filtered_lrelu plugin": (
            lambda x, f, b: nvidia.filtered_lrelu(
                x, f, f[:1, :1], b, none, up, 1, *[pad] * 4, 0, 0, 1.0, 0.2, 9.0, False, has_bias
            )[0],
            full,
            b,
        ),
        "fused plugin": (lambda x, b: rosinality.fused_bias_act(x, b, none, 3, 0, 0.2, 1.0), b),
        "rosinality's upfirdn2d plugin": (lambda x, f: rosinality.upfirdn2d(x, f, up, 1, down, 1, *[pad] * 4), full),
    }
    function, *others = table[name]
    trained = "plugin" not in name and draw(st.booleans())
    return function, [tensor.detach().requires_grad_(trained) for tensor in (x, *others)]


def outcome(function, tensors):
    y = function(*tensors)
    if not y.requires_grad:
        return [y]
    dy = torch.arange(y.numel(), device=y.device).float().cos().reshape(y.shape).to(y.dtype)
    return [y, *(g for g in torch.autograd.grad(y, tensors, dy, allow_unused=True) if g is not None)]


@pytest.mark.parametrize("name", OPS)
def test_a_replay_on_memory_full_of_nan_equals_the_first_call(kernel_device, monkeypatch, name):
    def poisoning(x, like, allocator=replay._allocator):
        allocate = allocator(x, like)
        return lambda first: allocate(first).fill_(math.nan if like.is_floating_point() else 255)

    monkeypatch.setattr(replay, "_allocator", poisoning)

    @given(calls(kernel_device, name))
    def check(call):
        replay.forget()
        function, tensors = call
        first = outcome(function, tensors)
        with torch.no_grad():
            tensors[0].neg_()
            outcome(function, tensors)  # Other values in between must leave nothing behind.
            tensors[0].neg_()
        for got, want in zip(outcome(function, tensors), first):
            assert (got.dtype, got.stride(), got.tolist()) == (want.dtype, want.stride(), want.tolist())

    check()


def test_the_padding_round_an_empty_image_is_zero_every_time(device):
    x = torch.empty(1, 2, 0, 4, device=device)
    for op in (fusedops.upfirdn2d, fusedops.filtered_lrelu) * 3:
        y = op(x, None, padding=2)
        assert y.unique().tolist() == [0]
        y.fill_(math.nan)  # The allocator may hand this memory out again.
        del y


def as_view(tensor):
    """The same values and strides, away from the start of their storage."""
    span = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    view = tensor.new_empty(span + 65).as_strided(tensor.shape, tensor.stride(), 64)
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def assert_refused_when_cut(tensor, freed, function):
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0 if freed else size - 1)
    try:
        with pytest.raises(RuntimeError, match="freed or cut short"):
            function()
    finally:
        storage.resize_(size)  # Or a failure could not be printed.


@needs_torch(2, 0)
def test_a_view_whose_storage_shrinks_after_a_valid_call_is_refused(device):
    @given(st.sampled_from(OPS).flatmap(lambda name: calls(device, name)), st.booleans())
    def check(call, freed):
        function, tensors = call[0], [as_view(tensor) for tensor in call[1]]
        function(*tensors)
        if tensors[0].numel():
            assert_refused_when_cut(tensors[0], freed, lambda: function(*tensors))

    check()


@needs_torch(2, 0)
@pytest.mark.parametrize("freed", [False, True])
def test_saved_tensors_and_lists_whose_storage_shrinks_are_refused(kernel_device, freed):
    x, w = (as_view(torch.ones(shape, device=kernel_device, requires_grad=True)) for shape in ([2, 8], [8]))
    y, flag = fusedops.layer_norm(x, 8, w), torch.zeros(2, dtype=torch.int32, device=kernel_device)[1:]
    y.sum().backward(retain_graph=True)
    assert_refused_when_cut(w, freed, lambda: y.sum().backward())
    for tensor in (x, flag):
        assert_refused_when_cut(tensor, freed, lambda: amp_c.multi_tensor_l2norm(1, flag, [[x]], False))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_tensor_may_stand_in_several_lists_and_entries(device, layout):
    a, b, c = (random([2, 3, 40, 50], torch.float32, device, how) for how in (layout, "contiguous", layout))
    flag, want = torch.zeros(1, dtype=torch.int32, device=device), 2 * a + b
    amp_c.multi_tensor_axpby(1, flag, [[a], [b], [a]], 2.0, 1.0, -1)
    assert_close(a, want)
    amp_c.multi_tensor_scale(1, flag, [[a, b, c], [b, c, c]], 2.0)
    assert_close(c, 8 * want)
    line = torch.arange(20000.0, device=device)
    amp_c.multi_tensor_scale(1, flag, [[line[:-1]], [line[1:]]], 1.0)
    assert line[1:].tolist() == list(range(19999))


@pytest.mark.parametrize("tap", [20.0, 40.0, 300.0])
def test_large_filters_give_the_clamps_value(kernel_device, tap):
    x, f = torch.full([1, 1, 20, 20], 30.0, device=kernel_device).half(), torch.ones(12, device=kernel_device)
    y = fusedops.filtered_lrelu(x, f * tap, f / 12, x.new_zeros(1), 2, 2, clamp=256)
    assert y.float().unique().tolist() == [256]


SCALES = st.sampled_from([1.0, 30.0, 1e-2])


def test_float16_does_not_overflow_on_the_way_to_a_finite_result(kernel_device):
    @given(st.data(), st.sampled_from([(2, 2), (4, 2), (2, 4), (2, 1), (1, 2)]), SCALES, SCALES, st.booleans())
    def check(data, factors, up_scale, down_scale, trained):
        (up, down), layout = factors, data.draw(st.sampled_from(["contiguous", "channels_last"]))
        size = data.draw(st.sampled_from([1.0, 3e4]))
        x = (
            random([1, 2, 5, data.draw(st.integers(5, 6))], torch.float32, kernel_device, layout)
            .clamp_(-2, 2)
            .mul_(size)
            .half()
        )
        b = x.new_tensor([2 * size, -size]) if data.draw(st.booleans()) else None
        shapes = [[6 * factor] if factor > 1 else [1, 1] for factor in factors]
        shapes[1] = [12, 12] if down == 2 and up > 1 and data.draw(st.booleans()) else shapes[1]
        fu, fd = (
            (torch.randn(shape) * scale).to(kernel_device) for shape, scale in zip(shapes, (up_scale, down_scale))
        )
        clamp = data.draw(st.sampled_from([None, 256, 3e4]))
        if data.draw(st.integers(0, 3)):

            def op(x):
                return fusedops.filtered_lrelu(x, fu, fd, b, up, down, 20, clamp=clamp)

        else:
            gain = 1 / fu.abs().sum().item() ** 2

            def op(x):
                return fusedops.upfirdn2d(x, fu, up, down, 20, gain=gain)

        got, want = op(x.requires_grad_(trained)).float(), op(x.detach().float())
        # Rounding between the passes is relative to the largest result, so only those well within range are compared.
        fits = want.abs() < 6e4 - 0.01 * want.abs().max()
        assert got[fits].isfinite().all()
        if clamp is None and fits.any():
            assert (got - want)[fits].abs().max() <= 0.01 * want.abs().max() + 1e-6

    check()


def test_the_gradient_is_right_after_an_overflow_between_the_passes(kernel_device):
    x, f = (
        random([1, 2, 21, 60], torch.float32, kernel_device).clamp_(-2, 2).mul_(3e4).half(),
        torch.rand(12).to(kernel_device),
    )
    results = []
    for leaf in (x.requires_grad_(), x.detach().float().requires_grad_()):
        y = fusedops.filtered_lrelu(leaf, f, f / 1000, x.new_tensor([3e4, -3e4]), 2, 2, 10)
        results.append([y, *torch.autograd.grad(y, leaf, torch.full_like(y, 1000))])
    for got, want in zip(*results):
        assert (got.float() - want).norm() < 0.01 * want.norm()
