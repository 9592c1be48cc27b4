import math

import pytest
import torch

from fusedops.ops import softmax
from fusedops.ops.softmax import Settings
from tests.helpers import assert_close, exact, random

DTYPES = [pytest.param(dtype, id=str(dtype)[6:]) for dtype in (torch.float16, torch.bfloat16)]
# Below a pack; short rows; groups below a warp, of one, and of several; two chunks; the most that the backward pass
# keeps in registers; and more.
KEYS = [1, 3, 8, 20, 64, 128, 214, 300, 1024, 1100, 4099, 16384, 32768, 32776, 70001]


def check(x, mask, settings, layout="contiguous"):
    left_out = torch.zeros(x.shape, dtype=torch.bool) if mask is None else mask.cpu().bool().expand(x.shape)
    if settings.causal:
        left_out = torch.ones(x.shape).triu(1).bool()
    dy = random(x.shape, x.dtype, x.device, layout)
    before = dy.clone()
    y = softmax.forward(x, mask, settings)
    assert_close(y, (exact(x) * settings.scale).masked_fill(left_out, -math.inf).softmax(3))
    assert y.cpu().float()[left_out].eq(0).all()
    p, g = exact(y), exact(dy)
    assert_close(softmax.backward(dy, y, settings), settings.scale * p * (g - (p * g).sum(3, keepdim=True)))
    assert torch.equal(dy.float(), before.float())


def random_mask(batch, queries, keys, device):
    mask = torch.rand(batch, 1, queries, keys) < 0.4
    mask[..., keys // 2] = False
    return mask.to(device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("masks", [0, 1, 2])
def test_rows_of_any_length(device, dtype, keys, masks):
    heads, queries = (3, 5) if keys < 2000 else (2, 3 if keys < 5000 else 1)
    x = random((2, heads, queries, keys), dtype, device)
    check(x, random_mask(masks, queries, keys, device) if masks else None, Settings(3.0, False))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", [1, 7, 24, 133])
def test_causal_rows(device, dtype, keys):
    check(random((1, 3, keys, keys), dtype, device), None, Settings(0.5, True))


@pytest.mark.parametrize("layout", ["misaligned", "sliced", "transposed"])
def test_other_layouts(device, layout):
    mask = random_mask(2, 4, 41, device).to(torch.uint8)[..., 1:] * 7
    check(random((2, 2, 4, 40), torch.float16, device, layout), mask, Settings(-1.5, False), layout)


def test_what_is_left_out_has_no_effect(device):
    future = torch.ones(1, 1, 19, 19, device=device).triu(1).bool()
    x, dy = (random(future.shape, torch.float16, device) for _ in range(2))
    spoilt_x, spoilt_dy = (t.masked_fill(future, math.nan) for t in (x, dy))
    causal = Settings(1.0, True)
    y = softmax.forward(x, None, causal)
    assert torch.equal(softmax.forward(spoilt_x, None, causal), y)
    assert torch.equal(softmax.forward(spoilt_x, future, Settings(1.0, False)), y)
    assert torch.equal(softmax.backward(spoilt_dy, y, causal), softmax.backward(dy, y, causal))


@pytest.mark.parametrize("keys", [12, 3000, 20000])
def test_extreme_rows(device, keys):
    x, mask = torch.zeros(1, 1, 5, keys), torch.zeros(1, 1, 5, keys, dtype=torch.bool)
    x[0, 0, 0], x[0, 0, 0, -1] = -60000, -59904  # Far below the -10000 that stands for a mask elsewhere.
    x[0, 0, 1, 0] = 60000
    mask[0, 0, 2] = True
    mask[0, 0, 3, :-1] = True
    x[0, 0, 4, 5] = math.nan
    y = softmax.forward(x.half().to(device), mask.to(device), Settings(4.0, False))[0, 0].cpu().float()
    want = torch.zeros(4, keys)
    want[0, -1] = want[1, 0] = want[3, -1] = 1
    assert torch.equal(y[:4], want)
    assert y[4].isnan().all()


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 2, 3, 0)])
def test_empty_scores(device, shape):
    x = torch.zeros(shape, dtype=torch.float16, device=device)
    assert softmax.forward(x, None, Settings(1.0, False)).shape == softmax.backward(x, x, Settings(1.0, False)).shape
    assert softmax.forward(x, None, Settings(1.0, True)).shape == shape


def test_the_backward_pass_can_be_differentiated(device):
    dy, y = (random((1, 1, 2, 8), torch.float16, device).requires_grad_() for _ in range(2))
    g, p = exact(dy), exact(y)
    got = torch.autograd.grad(softmax.backward(dy, y, Settings(2.0, False)).float().sum(), [dy, y])
    for found, want in zip(got, torch.autograd.grad((2 * p * (g - (p * g).sum(3, keepdim=True))).sum(), [g, p])):
        assert_close(found, want)


def test_bad_arguments_are_named():
    x, s = torch.zeros(2, 3, 4, 5).half(), Settings(1.0, False)
    for call, message in [
        (lambda: softmax.forward(x.float(), None, s), "float16 or bfloat16"),
        (lambda: softmax.forward(x[0], None, s), "4 axes"),
        (lambda: softmax.forward(x, x[:, :1], s), "bool or uint8"),
        (lambda: softmax.forward(x, x.bool(), s), r"\[2 or 1, 1, 4, 5\]"),
        (lambda: softmax.backward(x[:1], x, s), r"must be torch.float16 \[2, 3, 4, 5\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.gpu
def test_a_mask_that_is_too_large_for_the_cache():
    x = random((2, 2, 2050, 4099), torch.float16, torch.device("cuda"))
    mask, settings = random_mask(2, 2050, 4099, x.device), Settings(1.0, False)
    assert_close(softmax.forward(x, mask, settings), softmax.reference(x, mask, settings))


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_to_the_31_scores():
    x = torch.zeros(1, 34, 8192, 8192, dtype=torch.float16, device="cuda")
    y = softmax.forward(x, None, Settings(1.0, True))
    assert torch.equal(y[0, -1], y[0, 0])
    assert y[0, -1, -1].eq(2**-13).all()


def test_a_scale_of_zero_shares_a_row_among_the_keys_left_in(device):
    check(random((1, 2, 3, 50), torch.bfloat16, device), random_mask(1, 3, 50, device), Settings(0.0, False))
