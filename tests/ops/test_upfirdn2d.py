import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import fusedops
from fusedops import _native
from fusedops.ops import upfirdn2d as op
from tests.helpers import DTYPES, LAYOUTS, assert_close, derivatives, exact, random

pytestmark = pytest.mark.usefixtures("nothing_is_small")


def compare(x, f, second_order=False, **options):
    """Check the output and its derivatives against the reference in float64."""
    x_64 = exact(x.requires_grad_())
    y, want = fusedops.upfirdn2d(x, f, **options), fusedops.upfirdn2d(x_64, exact(f), impl="ref", **options)
    assert y.dtype == x.dtype
    dy, ddx = torch.randn_like(y, dtype=torch.float32).to(y.dtype), random(x.shape, x.dtype, x.device)
    if second_order:
        pairs = zip(derivatives(y, [x], dy, ddx), derivatives(want, [x_64], exact(dy), exact(ddx)))
    else:
        pairs = zip([y, *torch.autograd.grad(y, x, dy)], [want, *torch.autograd.grad(want, x_64, exact(dy))])
    for ours, theirs in pairs:
        assert_close(ours, theirs)


def by_definition(x, f, up, down, padding, flip):
    """One plane, by the formula and nothing else."""
    taps = f if flip else f.flip([0, 1])
    height = (x.shape[0] * up[1] + padding[2] + padding[3] - f.shape[0]) // down[1] + 1
    width = (x.shape[1] * up[0] + padding[0] + padding[1] - f.shape[1]) // down[0] + 1
    y = torch.zeros(height, width, dtype=torch.float64)
    for i, j, a, c in torch.cartesian_prod(*map(torch.arange, (*y.shape, *f.shape))).tolist():
        row, row_gap = divmod(i * down[1] + a - padding[2], up[1])
        column, column_gap = divmod(j * down[0] + c - padding[0], up[0])
        if not row_gap and not column_gap and 0 <= row < x.shape[0] and 0 <= column < x.shape[1]:
            y[i, j] += taps[a, c] * x[row, column]
    return y


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("padding", [[2, 1, 0, 3], [-1, 4, 3, -2], [-20, 22, 1, 1]], ids=str)
def test_formula(device, padding, flip):
    x, f = torch.randn(4, 5, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64)
    y = fusedops.upfirdn2d(x[None, None].to(device), f.to(device), [3, 2], [2, 3], padding, flip, gain=2)
    assert_close(y[0, 0], 2 * by_definition(x, f, [3, 2], [2, 3], padding, flip))


def test_one_axis_stands_for_its_outer_product(device):
    x, f = random([1, 2, 9, 8], torch.float32, device), random([5], torch.float32, device)
    assert_close(fusedops.upfirdn2d(x, f, 2, 3, 2, gain=-3), fusedops.upfirdn2d(x, f[:, None] * f, 2, 3, 2, gain=-3))


# Filter shape, up, down: every tuned kernel at and below its size, then the general ones.
KERNELS = {
    "blur": ([4, 4], 1, 1),
    "blur-3x2": ([3, 2], 1, 1),
    "blur-separable": ([4], 1, 1),
    "up": ([4, 4], 2, 1),
    "down": ([4, 4], 1, 2),
    "haar": ([2, 2], 1, 2),
    "up-12": ([12], 2, 1),
    "down-12": ([12], 1, 2),
    "up-9": ([9], 2, 1),
    "up-x": ([1, 12], [2, 1], 1),
    "up-y": ([12, 1], [1, 2], 1),
    "down-x": ([1, 12], 1, [2, 1]),
    "down-y": ([12, 1], 1, [1, 2]),
    "general": ([5, 7], [3, 2], [2, 1]),
    "general-separable": ([24], 4, 1),
    "general-sliding": ([7, 5], [1, 2], [2, 1]),
    "general-tall": ([9, 2], 1, [1, 3]),
    "no-filter": (None, 2, 3),
}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels(device, kernel, dtype, layout):
    shape, up, down = KERNELS[kernel]
    f = None if shape is None else random(shape, torch.float32, device)
    x = random([2, 8, 19, 13], dtype, device, layout)
    compare(x, f, second_order=True, up=up, down=down, padding=[3, 2, 2, 5], gain=1.5)


@pytest.mark.parametrize("padding", [[2, 1, 2, 1], [5, 5, 5, 5]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_planes_of_many_tiles(kernel_device, kernel, dtype, padding):
    shape, up, down = KERNELS[kernel]
    f = None if shape is None else random(shape, dtype, kernel_device)
    size = [1, 2, 150, 608] if up == 1 else [1, 2, 70, 152]
    compare(random(size, dtype, kernel_device), f, up=up, down=down, padding=padding, flip_filter=True)


@pytest.mark.parametrize("nudge", [0, 0.05], ids=["outer-product", "nearly"])
@pytest.mark.parametrize("rows", [[1, 3, 3, 1], [0.3, -1, 2], [0, 1, 2, 1]], ids=str)
def test_blurs_that_may_factor(kernel_device, rows, nudge):
    f = torch.tensor(rows)[:, None] * torch.tensor([0.7, -0.2, 1.1, 0.4])
    f[-1, -1] += nudge
    for flip in (False, True):
        x = random([1, 2, 20, 41], torch.float16, kernel_device)
        compare(x, f.to(kernel_device), padding=2, flip_filter=flip, gain=3)


@pytest.mark.parametrize("kernel", ["blur", "up", "down"])
def test_channels_last_of_many_tiles(kernel_device, kernel):
    shape, up, down = KERNELS[kernel]
    x = random([2, 40, 35, 18], torch.float16, kernel_device, "channels_last")
    compare(x, random(shape, torch.float32, kernel_device), up=up, down=down, padding=[1, 2, 2, 1])
    assert fusedops.upfirdn2d(x, None).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [[2, 3, 70, 150], [1, 13, 21, 40], [1, 51, 19, 21]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])
@pytest.mark.parametrize("kernel", ["blur", "blur-3x2", "up", "down", "up-x", "down-x", "up-y", "down-y"])
def test_pixels_that_are_not_whole_packs(kernel_device, kernel, dtype, shape):
    size, up, down = KERNELS[kernel]
    x, f = random(shape, dtype, kernel_device, "channels_last"), random(size, torch.float32, kernel_device)
    for padding in ([2, 1, 3, 2], [-1, 3, -2, 6]):
        compare(x, f, up=up, down=down, padding=padding, gain=2)


@pytest.mark.parametrize(("layout", "channels"), [("contiguous", 2), ("sliced", 1), ("channels_last", 3)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", ["blur", "blur-3x2", "blur-separable", "up", "down"])
def test_small_images_and_odd_channels(kernel_device, monkeypatch, kernel, dtype, layout, channels):
    monkeypatch.setattr(_native, "processors", lambda x: 100)
    shape, up, down = KERNELS[kernel]
    x, f = random([2, channels, 19, 13], dtype, kernel_device, layout), random(shape, torch.float32, kernel_device)
    for padding in ([2, 1, 3, 2], [-1, 3, -2, 6]):
        compare(x, f, up=up, down=down, padding=padding, gain=2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", ["general", "general-separable", "general-tall"])
def test_other_filters_on_small_channels_last_images(kernel_device, monkeypatch, kernel, dtype):
    monkeypatch.setattr(_native, "processors", lambda x: 100)
    shape, up, down = KERNELS[kernel]
    x, f = random([2, 16, 11, 9], dtype, kernel_device, "channels_last"), random(shape, torch.float32, kernel_device)
    compare(x, f, up=up, down=down, padding=[3, -1, 5, 2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_filter_on_three_channels_last(kernel_device, dtype):
    x = random([2, 3, 30, 70], dtype, kernel_device, "channels_last")
    compare(x, random([11, 10], torch.float32, kernel_device), padding=4)


@given(data=st.data())
def test_any_shape_layout_and_padding(kernel_device, data):
    torch.manual_seed(0)
    sides = st.sampled_from([1, 2, 7, 8, 9, 16, 17, 33, 65])
    size = [data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 3, 8])), data.draw(sides), data.draw(sides)]
    shape, up, down = KERNELS[data.draw(st.sampled_from(list(KERNELS)))]
    padding = data.draw(st.lists(st.integers(-4, 14), min_size=4, max_size=4))
    dtype = data.draw(st.sampled_from([torch.float16, torch.float32]))
    x = random(size, dtype, kernel_device, data.draw(st.sampled_from(LAYOUTS)))
    f = None if shape is None else random(shape, torch.float32, kernel_device, "sliced")
    try:
        fusedops.upfirdn2d(x, f, up, down, padding, impl="ref")
    except ValueError:
        assume(False)
    compare(x, f, up=up, down=down, padding=padding, flip_filter=data.draw(st.booleans()))


@pytest.mark.parametrize(
    ("size", "shape", "options"),
    [
        ([1, 2, 5, 6], [130, 120], {"padding": [60, 61, 64, 65]}),
        ([1, 1, 300, 400], [3], {"down": 150}),
        ([1, 2, 3, 2], [7], {"up": 50, "padding": 3}),
        ([3, 170, 3, 3], [4, 4], {"padding": 1}),
        ([1, 1, 3, 70000], [2, 4], {}),
    ],
    ids=["huge-filter", "huge-down", "huge-up", "many-planes", "wide-rows"],
)
def test_extremes(kernel_device, size, shape, options):
    compare(random(size, torch.float32, kernel_device), random(shape, torch.float32, kernel_device), **options)


def test_broadcast_gradient_and_result_modified_in_place(device):
    x = torch.ones(2, 3, 6, 6, device=device, requires_grad=True)
    fusedops.upfirdn2d(x, torch.ones(2, 2, device=device), down=2).add_(1).sum().backward()
    assert x.grad.unique().tolist() == [1]


@pytest.mark.parametrize("size", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4)], ids=str)
def test_empty(device, size):
    x = torch.zeros(size, device=device, requires_grad=True)
    y = fusedops.upfirdn2d(x, torch.ones(2, 2, device=device), padding=1)
    assert y.shape == (*size[:2], size[2] + 1, 5)
    assert not y.bool().any()
    assert torch.autograd.grad(y.sum(), x)[0].shape == size


def test_padding_alone_does_not_spread_infinity(device):
    x = torch.tensor([[[[float("inf"), 2.0]]]], device=device)
    assert fusedops.upfirdn2d(x, None, padding=[1, 0, 0, 0]).flatten().tolist() == [0, float("inf"), 2]


def test_a_trained_filter_gets_its_gradient(device):
    f = torch.ones(2, 2, device=device, requires_grad=True)
    fusedops.upfirdn2d(torch.arange(4.0, device=device).view(1, 1, 2, 2), f).sum().backward()
    assert f.grad.tolist() == [[3, 2], [1, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(3, 4, 4)}, r"\[N, C, H, W\], got \[3, 4, 4\]"),
        ({"f": torch.zeros(2, 2, 2)}, "one or two axes"),
        ({"f": torch.zeros(0)}, "non-empty"),
        ({"f": [1, 2, 1]}, "got list. Make it with setup_filter"),
        ({"f": torch.zeros(5, 5)}, "4 x 4, smaller than the 5 x 5 filter"),
        ({"up": 0}, "up must be at least 1"),
        ({"down": 1.5}, "down must be an integer"),
        ({"padding": [1, 2, 3]}, "left, right, top, bottom"),
        ({"padding": [-(2**32), 2**32, 0, 0]}, r"below 2\*\*29"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fusedops.upfirdn2d(**{"x": torch.zeros(1, 1, 4, 4), "f": None, **arguments})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("channels", "offset"), [(17, 0), (31, 0), (51, 3), (32, 1)])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
def test_channels_last_pixels_that_are_not_whole_packs(kernel_device, dtype, channels, offset, up, down):
    values = random([2 * 19 * 18 * channels + offset], dtype, kernel_device)[offset:]
    x, f = values.view(2, 19, 18, channels).permute(0, 3, 1, 2), torch.rand(4, 4).to(kernel_device)
    want = fusedops.upfirdn2d(x.cpu().double(), f.cpu().double(), up, down, [2, 1, 1, 2], impl="ref")
    assert_close(fusedops.upfirdn2d(x, f, up, down, [2, 1, 1, 2]), want)


def test_the_reference_never_asks_the_cpu_for_a_16_bit_convolution(monkeypatch):
    """It would hang on some processors."""
    dtypes, convolve = [], torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda x, *a, **k: dtypes.append(x.dtype) or convolve(x, *a, **k)
    )
    y = op.reference(torch.ones(1, 3, 4, 4).half(), torch.ones(2, 2), op.Resampling(1, 1, 1, 1, 0, 0, 0, 0, False, 1.0))
    assert (dtypes, y.dtype, y.float().unique().tolist()) == ([torch.float32], torch.float16, [4])
