"""amp_C's functions, including each kind of fault that apex and its copies have."""

import math

import pytest
import torch

from fusedops import _native
from fusedops.dropin.apex_modules import amp_c
from tests.helpers import assert_close, random

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
SIZES = [0, 5, 8195, 0, 1, 20000, 0]


def flag_on(device, value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


def make_lists(device, dtypes, sizes=SIZES):
    """Positive values; every other tensor is misaligned."""
    layouts = ["contiguous", "misaligned"] * len(sizes)
    return [[random([n], dtype, device, layout).abs_() for n, layout in zip(sizes, layouts)] for dtype in dtypes]


def one(like, value):
    return like.new_tensor([value], dtype=SINGLE)


ADAM = (0.9, 0.99, 1e-8)
# The lists' dtypes, and the arguments after the lists as a function of the flag.
CALLS = {
    "scale": ([HALF, SINGLE], lambda f: (0.5,)),
    "axpby": ([BRAIN, SINGLE, HALF], lambda f: (2.0, 3.0, -1)),
    "l2norm": ([BRAIN], lambda f: (True,)),
    "l2norm_mp": ([SINGLE], lambda f: (None,)),
    "unscale_l2norm": ([HALF], lambda f: (one(f, 0.25), True)),
    "l2norm_scale": ([SINGLE, HALF], lambda f: (0.5, True)),
    "sgd": ([HALF, SINGLE, SINGLE, BRAIN], lambda f: (0.1, 0.9, 0.1, 0.05, True, False, False, 0.5)),
    "adam": ([BRAIN, BRAIN, SINGLE, SINGLE], lambda f: (0.1, *ADAM, 3, 0, 1, 0.1)),
    "adam_capturable": ([SINGLE] * 4, lambda f: (one(f, 0.1), *ADAM, f + 3, 1, 1, 0.1, one(f, 0.5))),
    "adam_capturable_master": ([HALF] * 2 + [SINGLE] * 3, lambda f: (one(f, 0.1), *ADAM, f + 3, 1, 0, 0.1, one(f, 2))),
    "adagrad": ([SINGLE] * 3, lambda f: (0.1, 1e-8, 1, 0.1)),
    "novograd": ([SINGLE] * 3, lambda f: (one(f, 1).repeat(len(SIZES)), 0.1, *ADAM, 3, 1, 0.1, 1, 0, 0)),
    "lamb": ([SINGLE] * 4, lambda f: (0.1, *ADAM, 3, 1, 0.1, 1, 1, one(f, 4), 2.0, None)),
    "lamb_stage1_cuda": ([SINGLE] * 5, lambda f: (one(f, 0.1).repeat(len(SIZES)), 2, *ADAM, torch.tensor([4.0]), 2.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_kernels_match_the_reference(kernel_device, monkeypatch, name):
    dtypes, rest = CALLS[name]
    lists = make_lists(kernel_device, dtypes)
    twins = [[tensor.cpu().clone() for tensor in tensors] for tensors in lists]
    function, flag = getattr(amp_c, f"multi_tensor_{name}"), flag_on(kernel_device)
    got = function(65536, flag, lists, *rest(flag)) or ()
    monkeypatch.setattr(_native, "serves", lambda x: False)
    want = function(65536, flag.cpu(), twins, *rest(flag.cpu())) or ()
    for ours, theirs in zip([*got, *(t for ts in lists for t in ts)], [*want, *(t for ts in twins for t in ts)]):
        assert_close(ours, theirs)
    assert flag.item() == 0


def test_more_tensors_than_one_launch_holds(device):
    tensors = [torch.full([at % 3], float(at), device=device) for at in range(400)]
    total, each = amp_c.multi_tensor_l2norm(1, flag_on(device), [tensors], True)
    want = torch.tensor([at * math.sqrt(at % 3) for at in range(400)])
    assert_close(each, want)
    assert_close(total, want.norm()[None])


def test_each_tensor_keeps_its_own_dtype(device):
    tensors = [torch.ones(16, device=device).to(BRAIN), torch.full([5], 2.0, device=device)]
    assert amp_c.multi_tensor_l2norm(1, flag_on(device), [tensors], False)[0].item() == 6


def test_layouts_are_paired_by_position_and_not_by_memory(device):
    x = random([2, 3, 4, 5], SINGLE, device)
    outputs = [random(x.shape, SINGLE, device, layout) for layout in ("channels_last", "sliced", "channels_last")]
    amp_c.multi_tensor_scale(1, flag_on(device), [[x, x, outputs[2].copy_(x)], outputs], 2.0)
    assert all(torch.equal(output, 2 * x) for output in outputs)


@pytest.mark.parametrize(("check", "want"), [(0, 0), (1, 1), (-1, 1), (2, 0)])
def test_the_flag_reports_the_chosen_input(device, check, want):
    lists, flag = make_lists(device, [SINGLE] * 3), flag_on(device)
    lists[1][2][-1] = math.inf
    amp_c.multi_tensor_axpby(1, flag, lists, 1.0, 1.0, check)
    assert (flag.item(), lists[2][2][-1].item()) == (want, math.inf)


def test_a_set_flag_skips_the_step(device):
    lists = make_lists(device, [SINGLE] * 3, [9000])
    before = lists[1][0].clone()
    amp_c.multi_tensor_sgd(1, flag_on(device, 1), lists, 0, 0.9, 0, 0.1, False, True, False, 1.0)
    assert torch.equal(lists[1][0], before)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([torch.zeros(2)], r"one length, got the lengths \[2, 1\]"),
        ([torch.zeros(2), torch.zeros(4)], "entry 1 has 3 elements in list 0 but 4 in list 1"),
        ([torch.zeros(2), torch.zeros(3, dtype=torch.int32)], "floating-point tensors, got torch.int32"),
    ],
)
def test_bad_lists_are_refused_before_anything_is_written(outputs, message):
    with pytest.raises(RuntimeError, match=message):
        amp_c.multi_tensor_scale(1, flag_on("cpu"), [[torch.ones(2), torch.ones(3)], outputs], 2.0)
    assert outputs[0].tolist() == [0, 0]


def test_hysteresis():
    scale, growth, patience = torch.tensor([8.0]), flag_on("cpu"), flag_on("cpu", 2)
    seen = [
        amp_c.update_scale_hysteresis(scale, growth, patience, torch.tensor([bad]), 2.0, 0.5, 2, 2).item()
        for bad in (1.0, 1.0, 1.0, 0.0, 0.0, 1.0)
    ]
    assert seen == [8, 4, 2, 2, 4, 4]
