"""Random calls against float64. `--examples` says how many of each."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import fusedops
from fusedops import _native
from fusedops.bench.cases import low_pass
from fusedops.dropin.apex_modules import amp_c
from fusedops.ops import filtered_lrelu as op
from fusedops.ops import replay
from fusedops.ops.activations import ACTIVATIONS
from tests.helpers import TOLERANCE, exact

DTYPES = st.sampled_from(list(TOLERANCE))


def around(*sizes):
    """Small sizes, and those at and on either side of each width of a vector or tile."""
    return st.integers(1, 5) | st.sampled_from([size + step for size in sizes for step in (-1, 0, 1)])


def laid_out(draw, values, dtype, device):
    """Any order of axes, gaps along each, and any offset. The gaps are NaN."""
    rank = values.dim()
    order = draw(
        st.just(range(rank)) | st.just([0, 2, 3, 1] if rank == 4 else range(rank)) | st.permutations(range(rank))
    )
    gaps = draw(st.just([0] * rank) | st.lists(st.integers(0, 3), min_size=rank, max_size=rank))
    offset, span, strides = draw(st.just(0) | st.integers(0, 9)), draw(st.sampled_from([1, 1, 1, 2])), [0] * rank
    for axis in reversed(order):
        strides[axis], span = span, span * (values.shape[axis] + gaps[axis])
    memory = torch.full([offset + span], math.nan).to(device, dtype)
    return memory.as_strided(values.shape, strides, offset).copy_(values)


def check(got, want, scale, dtype):
    """`scale` is the size of the terms that were added up, since a tiny tensor's may all but cancel."""
    assert got.shape == want.shape
    assert (exact(got) - want).abs().max().item() <= TOLERANCE[dtype] * max(float(scale), want.abs().max().item())


def start(data, monkeypatch):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    processors = data.draw(st.sampled_from([0, 2, 132]))
    monkeypatch.setattr(_native, "processors", lambda x: processors)
    replay.forget()
    return data.draw, data.draw(DTYPES)


def planes(draw, sides):
    height, width = draw(sides), draw(sides)
    if height * width > 2000:
        height, width = draw(st.sampled_from([(height, 7), (7, width)]))
    return [
        draw(st.integers(1, 2)),
        draw(around(8, 16, 32) if height * width < 300 else st.integers(1, 3)),
        height,
        width,
    ]


@given(data=st.data())
def test_bias_act(kernel_device, monkeypatch, data):
    draw, dtype = start(data, monkeypatch)
    shape = draw(st.lists(around(8), min_size=0, max_size=3))
    shape.insert(
        draw(st.integers(0, len(shape))), draw(around(4, 8, 64, 128, 256, 512) if len(shape) < 3 else around(32))
    )
    dim, act = draw(st.integers(-len(shape), len(shape) - 1)), draw(st.sampled_from(list(ACTIVATIONS)))
    # Odd sixteenths plus quarters are exact in every dtype, and stay clear of each kink.
    x = laid_out(draw, (torch.randint(-24, 24, shape) * 2 + 1) / 16.0, dtype, kernel_device).requires_grad_()
    b = laid_out(
        draw, torch.randint(-4, 5, [shape[dim]]) / 4.0, draw(st.sampled_from([dtype, torch.float32])), kernel_device
    )
    dy = laid_out(draw, torch.randn(shape), dtype, kernel_device)
    options = {"dim": dim, "act": act, "gain": 2, "clamp": draw(st.sampled_from([None, 3]))}
    inputs, twins = [x, b.requires_grad_()], [exact(x), exact(b)]
    y, want = fusedops.bias_act(*inputs, **options), fusedops.bias_act(*twins, impl="ref", **options)
    (dx, db), (want_dx, want_db) = torch.autograd.grad(y, inputs, dy), torch.autograd.grad(want, twins, exact(dy))
    check(y, want, 1, dtype)
    check(dx, want_dx, exact(dy).abs().max(), dtype)
    check(db, want_db, exact(dy).abs().sum() / shape[dim], max(dtype, b.dtype, key=TOLERANCE.get))


@given(data=st.data())
def test_upfirdn2d(kernel_device, monkeypatch, data):
    draw, dtype = start(data, monkeypatch)
    pair = st.lists(st.integers(1, 4), min_size=2, max_size=2)
    up, down = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), ([2, 1], 1), (1, [1, 2])]) | st.tuples(pair, pair))
    taps = draw(
        st.sampled_from([[4, 4], [12], [1, 12], [12, 1]]) | st.lists(st.integers(1, 13), min_size=1, max_size=2)
    )
    x = laid_out(
        draw, torch.randn(planes(draw, around(8, 16, 32, 64, 80, 128, 144, 160, 256, 288))), dtype, kernel_device
    )
    values = torch.randn(taps)  # Kept away from zero, or results would fall among float16's subnormals.
    f = laid_out(draw, values + values.sign() / 4, draw(st.sampled_from([dtype, torch.float32])), kernel_device)
    options = (up, down, draw(st.lists(st.integers(-3, 14), min_size=4, max_size=4)), draw(st.booleans()), 1.5)
    twin = exact(x.requires_grad_())
    try:
        want = fusedops.upfirdn2d(twin, exact(f), *options, impl="ref")
    except ValueError:
        assume(False)
    y, dy = fusedops.upfirdn2d(x, f, *options), laid_out(draw, torch.randn(want.shape), dtype, kernel_device)
    scale = 2 * exact(f).norm() ** (3 - f.dim())
    check(y, want, scale, dtype)
    check(torch.autograd.grad(y, x, dy)[0], torch.autograd.grad(want, twin, exact(dy))[0], scale, dtype)


@given(data=st.data())
def test_filtered_lrelu(kernel_device, monkeypatch, data):
    draw, dtype = start(data, monkeypatch)
    # What counts is the code that runs, which may be PTX for an older GPU.
    has_them = kernel_device.type == "cpu" or _native._gpu(torch.empty(0, device=kernel_device)).architecture >= 80
    tensor_cores = draw(st.booleans()) and has_them
    monkeypatch.setattr(_native, "has_tensor_cores", lambda x: tensor_cores)
    up, down = draw(st.sampled_from([(2, 2), (4, 2), (2, 4), (2, 1), (1, 2), (1, 1), (3, 1)]))
    radial, taps = draw(st.sampled_from([None, 0, 1])), draw(st.sampled_from([6, 6, 4, 8]))

    def make(at, factor):
        f = low_pass(taps * factor, radial == at and factor == 2) if factor > 1 else torch.ones(1)
        return laid_out(draw, f * (1 + 0.3 * torch.rand(f.shape)), torch.float32, kernel_device)

    fu, fd = make(0, up), make(1, down)
    shape = planes(draw, around(8, 16, 32, 48, 96, 128, 176, 240))
    shape[1] = min(shape[1], 3)
    x = laid_out(draw, torch.randn(shape), dtype, kernel_device).requires_grad_()
    b = laid_out(draw, torch.randn(shape[1]), dtype, kernel_device)
    options = (
        up,
        down,
        draw(st.lists(st.integers(-3, 20), min_size=4, max_size=4)),
        1.25,
        0.25,
        1.5,
        draw(st.booleans()),
    )
    try:
        want = fusedops.filtered_lrelu(exact(x), exact(fu), exact(fd), exact(b), *options, impl="ref")
    except ValueError:
        assume(False)
    y, dy = (
        fusedops.filtered_lrelu(x, fu, fd, b, *options),
        laid_out(draw, torch.randn(want.shape), dtype, kernel_device),
    )
    check(y, want, 3, dtype)
    # Rounding may put an element on the other side of a kink, so the gradient is checked for the saved states.
    settings, saved = op.make_settings(*options), y.grad_fn.saved_tensors[2].cpu()
    twin = exact(x)
    linear = op._twin(twin, exact(fu), exact(fd), None, saved, False, settings)[0]
    check(torch.autograd.grad(y, x, dy)[0], torch.autograd.grad(linear, twin, exact(dy))[0], 2 * up / down, dtype)


@pytest.mark.parametrize("name", ["bias_act", "upfirdn2d", "filtered_lrelu"])
def test_more_than_65535_planes(kernel_device, name):
    def apply(x, b, f, impl):
        if name == "filtered_lrelu":
            return fusedops.filtered_lrelu(x, f, f, b, 2, 2, 3, impl=impl)
        return (
            fusedops.bias_act(x, b, act="lrelu", impl=impl)
            if name == "bias_act"
            else fusedops.filter2d(x, f, impl=impl)
        )

    inputs = [tensor.to(kernel_device) for tensor in (torch.randn(2, 32800, 1, 2), torch.randn(32800), torch.rand(4))]
    got = apply(*inputs, "cuda")[:, -300:]
    x, b, f = map(exact, inputs)
    check(got, apply(x[:, -300:], b[-300:], f, "ref"), 1, torch.float32)


@given(data=st.data())
def test_norms(kernel_device, monkeypatch, data):
    draw, dtype = start(data, monkeypatch)
    edges = [8, 256, 512, 1024, 4096, 8192, 16384]
    width = 3 + draw(
        st.integers(1, 40) | st.sampled_from([edge + step - 3 for edge in edges for step in (-4, -1, 0, 1, 8)])
    )
    shape, rms = [draw(around(8) if width < 2000 else st.integers(1, 3)), width], draw(st.booleans())
    values = torch.randn(shape) + 4 * (torch.arange(width) % 2)  # No row is nearly constant.
    kind = draw(st.sampled_from([dtype, torch.promote_types(dtype, torch.float32)]))
    inputs = [laid_out(draw, values, dtype, kernel_device)]
    inputs += [laid_out(draw, torch.rand(width) + 1, kind, kernel_device) for _ in range(1 if rms else 2)]
    twins, dy = (
        [exact(tensor.requires_grad_()) for tensor in inputs],
        laid_out(draw, torch.randn(shape), dtype, kernel_device),
    )
    y = (fusedops.rms_norm if rms else fusedops.layer_norm)(
        inputs[0], width, *inputs[1:], memory_efficient=draw(st.booleans())
    )
    h = twins[0] if rms else twins[0] - twins[0].mean(1, keepdim=True)
    want = h / (h.square().mean(1, keepdim=True) + 1e-5).sqrt() * twins[1] + (0 if rms else twins[2])
    for got, wanted in zip(
        [y, *torch.autograd.grad(y, inputs, dy)], [want, *torch.autograd.grad(want, twins, exact(dy))]
    ):
        check(got, wanted, exact(dy).abs().max(), dtype)


@given(data=st.data())
def test_multi_tensor(kernel_device, monkeypatch, data):
    draw, _ = start(data, monkeypatch)
    shapes = draw(st.lists(st.tuples(st.integers(0, 2), around(4, 1024, 4096, 8192)), min_size=1, max_size=3))
    xs, ys, outputs = (
        [laid_out(draw, torch.randn(shape), draw(DTYPES), kernel_device) for shape in shapes] for _ in range(3)
    )
    flag = torch.zeros(1, device=kernel_device).int()
    amp_c.multi_tensor_axpby(1, flag, [xs, ys, outputs], 0.5, -3.0, -1)
    norms = amp_c.multi_tensor_l2norm(1, flag, [xs], True)[1]
    check(norms, torch.stack([exact(x).norm() for x in xs]), 0, torch.float32)
    for x, y, output in zip(xs, ys, outputs):
        if x.numel():
            check(output, 0.5 * exact(x) - 3 * exact(y), 1, max(output.dtype, torch.float32, key=TOLERANCE.get))
    assert flag.item() == 0
