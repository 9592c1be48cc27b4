"""No argument may reach memory out of bounds. Each is refused, even after a good call of the same shapes."""

import pytest
import torch

import fusedops
from fusedops.dropin import nvidia, rosinality
from fusedops.dropin.apex_modules import amp_c, fused_layer_norm_cuda
from fusedops.ops import bias_act, filtered_lrelu, layer_norm
from tests.helpers import assert_close, needs_torch

ABSENT = torch.empty(0)
IMAGE, ROWS = [2, 4, 8, 8], [64]
GEOMETRY = (1, 1, 1, 1, 2, 1, 2, 1)
# A function, and the shapes of its tensors.
CALLS = {
    "bias_act": (fusedops.bias_act, [IMAGE, [4]]),
    "upfirdn2d": (fusedops.upfirdn2d, [IMAGE, [4, 4]]),
    "filtered_lrelu": (lambda *t: fusedops.filtered_lrelu(*t, 2, 2, 9), [IMAGE, [12], [12], [4]]),
    "layer_norm": (lambda x, w, b: fusedops.layer_norm(x, 8, w, b), [IMAGE, [8], [8]]),
    "nvidia.bias_act": (
        lambda x, b, y, dy: nvidia.bias_act(x, b, ABSENT, y, dy, 2, 1, 4, 0.0, 1.0, -1.0),
        [IMAGE, [4], IMAGE, IMAGE],
    ),
    "nvidia.upfirdn2d": (lambda *t: nvidia.upfirdn2d(*t, *GEOMETRY, False, 1.0), [IMAGE, [4, 4]]),
    "nvidia.filtered_lrelu": (
        lambda *t: nvidia.filtered_lrelu(*t, ABSENT, 2, 2, 9, 9, 9, 9, 0, 0, 1.0, 0.2, 9.0, False, True)[0],
        [IMAGE, [12], [12], [4]],
    ),
    "rosinality.fused": (lambda *t: rosinality.fused_bias_act(*t, 3, 1, 0.2, 1.0), [IMAGE, [4], IMAGE]),
    "rosinality.upfirdn2d": (lambda *t: rosinality.upfirdn2d(*t, *GEOMETRY), [IMAGE, [4, 4]]),
    "apex.backward": (
        lambda dy, m, v, x, w, b: fused_layer_norm_cuda.backward_affine(dy, m, v, x, [8], w, b, 1e-5)[0],
        [IMAGE, ROWS, ROWS, IMAGE, [8], [8]],
    ),
    "amp_C": (lambda x, y: amp_c.multi_tensor_l2norm_scale(1, None, [[x], [y]], 2.0, False)[0], [IMAGE, IMAGE]),
}
SPOILERS = {
    "rank": lambda t: torch.stack([t, t])[None],
    "integers": lambda t: t.long(),
    "bytes": lambda t: t.byte(),
    "complex": lambda t: t.to(torch.complex64),
    "sparse": lambda t: t.to_sparse(),
    "negated": pytest.param(getattr(torch, "_neg_view", None), marks=needs_torch(1, 10)),
    "device": pytest.param(lambda t: t.cpu() if t.is_cuda else t.to("meta"), marks=needs_torch(2, 0)),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=list(SPOILERS))
@pytest.mark.parametrize("name", CALLS)
def test_each_tensor_spoiled_in_turn(kernel_device, name, spoil):
    function, shapes = CALLS[name]
    good = [torch.rand(shape, device=kernel_device) for shape in shapes]
    want = function(*good)
    for at, tensor in enumerate(good):
        bad = spoil(tensor)
        if at == 0 and name == "layer_norm" and bad.dim() > 4:
            continue  # Leading axes are only more rows.
        with pytest.raises((ValueError, TypeError), match=r"got|is on|elements in list"):
            function(*good[:at], bad, *good[at + 1 :])
    assert torch.equal(function(*good), want)


@pytest.mark.parametrize("name", [name for name in CALLS if "upfirdn2d" not in name])
def test_a_last_tensor_that_is_too_short(kernel_device, name):
    function, shapes = CALLS[name]
    *others, last = (torch.rand(shape, device=kernel_device) for shape in shapes)
    with pytest.raises(ValueError, match=r"got|elements in list"):
        function(*others, last[1:])


@needs_torch(2, 0)
@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_whose_memory_was_freed(kernel_device, name):
    function, shapes = CALLS[name]
    tensors = [torch.rand(shape, device=kernel_device) for shape in shapes]
    function(*tensors)
    tensors[-1].untyped_storage().resize_(0)
    try:
        with pytest.raises(RuntimeError, match=r"freed|out of bounds"):
            function(*tensors)
    finally:
        tensors[-1].untyped_storage().resize_(4 * tensors[-1].numel())  # Or a failure could not be printed.


@pytest.mark.parametrize(
    ("taps", "numbers", "message"),
    [
        *(([4], (factor, 1, 0, 0), "256") for factor in (0, -1, 257, 2**32 + 2, 2**70)),
        *(([4], (1, factor, 0, 0), "256") for factor in (0, 257, 2**31)),
        *(([4], (1, 1, *pads), r"2\*\*29") for pads in ((2**31, 0), (2**32, -(2**32)), (-(2**64), 2**64), (0, 2**40))),
        ([4], (1, 1, -9, 0), "smaller than"),
        ([1025], (1, 1, 600, 600), "1024 taps"),
        ([2, 10**9], (1, 1, 0, 0), "1024 taps"),
    ],
    ids=str,
)
def test_factors_padding_and_filters_past_the_limits(kernel_device, taps, numbers, message):
    x, f = torch.rand(IMAGE, device=kernel_device), torch.ones(1, device=kernel_device).expand(taps)
    up, down, *pads = numbers
    for call in (
        lambda: fusedops.upfirdn2d(x, f, up, down, pads * 2),
        lambda: fusedops.filtered_lrelu(x, f, None, None, up, down, pads * 2),
        lambda: nvidia.upfirdn2d(x, f, up, up, down, down, *pads * 2, False, 1.0),
        lambda: nvidia.filtered_lrelu(
            x, f, None, x[0, :, 0, 0], ABSENT, up, down, *pads * 2, 0, 0, 1, 1, 1, False, False
        ),
        lambda: rosinality.upfirdn2d(x, f, up, up, down, down, *pads * 2),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_more_planes_than_32_bits_count(kernel_device):
    with pytest.raises(ValueError, match=r"2\*\*29"):
        fusedops.upfirdn2d(torch.ones(1, device=kernel_device).expand(1, 2**32 + 1, 1, 1), None)


def test_the_limits_themselves_work(kernel_device):
    x, f = torch.rand(1, 1, 2, 2, device=kernel_device), torch.rand(1, 1024, device=kernel_device)
    options = {"up": [256, 1], "down": [256, 1], "padding": [600, 0]}
    assert_close(fusedops.upfirdn2d(x, f, **options), fusedops.upfirdn2d(x.double(), f, impl="ref", **options))


@pytest.mark.parametrize("offset", [0, -(2**29) + 1, 2**29 - 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_signs_of_a_smaller_call_are_never_overrun(kernel_device, dtype, offset):
    x, f = torch.rand(1, 2, 40, 40).to(kernel_device, dtype), torch.ones(12, device=kernel_device) / 16
    b, signs = x.new_zeros(2), torch.zeros(129, device=kernel_device).byte()[1:].view(1, 2, 1, 1, 64)
    y = nvidia.filtered_lrelu(x, f, f, b, signs, 2, 2, 9, 9, 9, 9, offset, offset, 1.0, 0.2, 9.0, False, False)[0]
    assert_close(y, fusedops.filtered_lrelu(x.double(), f, f, None, 2, 2, 9, 1, 1, impl="ref"))


@needs_torch(2, 4)
def test_the_operators_check_too(kernel_device):
    x, short, ops = torch.rand(IMAGE, device=kernel_device), torch.rand(3, device=kernel_device), torch.ops.fusedops
    formula, norm = bias_act.make_formula("lrelu", None, None, None), layer_norm.Settings(8, 1e-5, False)
    settings = filtered_lrelu.make_settings(1, 1, 0, 1.0, 0.2, None, False)
    for call in (
        lambda: ops.bias_act(x, short, 1, *formula),
        lambda: ops.bias_act_kernel(x, x[:1], None, None, 1, None, *formula._replace(order=1)),
        lambda: ops.upfirdn2d(x, short.half(), *settings.downsampling()),
        lambda: ops.filtered_lrelu(x, None, None, short, *settings),
        lambda: ops.norm(x, short, None, *norm),
        lambda: ops.norm_backward_kernel(x, x, None, short, None, None, *norm),
    ):
        with pytest.raises(ValueError, match="do not fit together"):
            call()
