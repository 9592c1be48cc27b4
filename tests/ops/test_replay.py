"""A repeated call must give what a first call would, whichever way the binding reads tensors."""

import weakref

import pytest
import torch

import fusedops
from fusedops import _native
from fusedops.dropin import nvidia
from fusedops.dropin.apex_modules import amp_c
from fusedops.ops import replay
from tests.helpers import LAYOUTS, assert_close, python_objects, random
from tests.ops.networks import OPS, Layer, image, make_layer, outcome

ABSENT = torch.empty(0)


@pytest.fixture(params=["default", "attributes"])
def place(request, kernel_device):
    assert _native.serves(torch.empty(0, device=kernel_device))
    if request.param == "attributes":
        _native.adopt(_native._binary, None)
    yield kernel_device
    _native.adopt(_native._binary)


@pytest.mark.parametrize("name", [*OPS, "plugins"])
def test_a_repeat_equals_a_first_call(place, name):
    layer = make_layer(name, place)
    outcome(layer, layer, image(place))
    assert any(plan for plans in replay._memos for plan in plans.values())
    x = image(place)
    layer.b.data.add_(1), layer.f.mul_(2), layer.blur.mul_(3)
    repeated = outcome(layer, layer, x)
    replay.forget()
    for got, want in zip(repeated, outcome(layer, layer, x)):
        assert torch.equal(got, want)
        assert got.stride() == want.stride()


def test_calls_that_differ_in_one_thing(place):
    b = torch.randn(4, device=place)
    for _ in range(2):
        for layout in LAYOUTS:
            for dtype in (torch.float16, torch.bfloat16):
                for dim, gain in ((1, 2), (2, 2), (2, 2.5)):
                    x = random([1, 4, 4, 4], dtype, place, layout)
                    assert_close(
                        fusedops.bias_act(x, b, dim, gain=gain), fusedops.bias_act(x, b, dim, gain=gain, impl="ref")
                    )


def test_one_tensor_given_twice_is_not_taken_for_the_rule(place):
    x, y = torch.tensor([[-1.0, 1.0], [1.0, -1.0]], device=place)
    results = [nvidia.bias_act(x, ABSENT, ABSENT, ref, ABSENT, 1, 0, 3, 0.5, 1.0, -1.0).tolist() for ref in (x, y, x)]
    assert results == [[-0.5, 1], [-1, 0.5], [-0.5, 1]]


@pytest.mark.parametrize("trained", [False, True])
def test_a_number_given_as_a_tensor_is_read_every_time(place, trained):
    x, f, gain = (
        torch.ones(1, 1, 1, 1, device=place, requires_grad=trained),
        torch.ones(1, 1, device=place),
        torch.zeros(()),
    )
    for value in (2, 3, 4):
        gain.fill_(value)
        results = [
            fusedops.bias_act(x, gain=gain),
            fusedops.upfirdn2d(x, f, gain=gain),
            fusedops.filtered_lrelu(x, gain=gain),
            nvidia.upfirdn2d(x, f, 1, 1, 1, 1, 0, 0, 0, 0, False, gain),
        ]
        assert [y.item() for y in results] == [value] * 4


def test_plans_do_not_pile_up(place, monkeypatch):
    monkeypatch.setattr(replay, "_MAX_PLANS", 5)
    for gain in range(2, 20):
        assert fusedops.bias_act(torch.ones(1, device=place), gain=gain).item() == gain
    assert 0 < max(map(len, replay._memos)) <= 5


@pytest.mark.heavy  # Under a sanitizer, Python's count grows with every launch.
@pytest.mark.parametrize("name", OPS)
def test_calls_keep_no_tensor_and_leak_no_object(place, name):
    def blocks_after(count):
        for _ in range(count):
            outcome(layer, layer, x)
        return python_objects()

    layer, x = Layer(name).to(place), image(place, 1, 4)
    before = blocks_after(50)
    assert blocks_after(100) - before < 50
    reference = weakref.ref(x)
    x = None
    assert reference() is None


@pytest.mark.parametrize("layouts", [(a, b) for a in LAYOUTS for b in LAYOUTS], ids="-".join)
def test_lists_of_any_layouts(place, layouts):
    x, out = (random([2, 3, 1, 5], torch.float32, place, layout) for layout in layouts)
    scalars = [torch.tensor(value, device=place) for value in (3.0, 0.0)]
    amp_c.multi_tensor_scale(1, torch.zeros(1, device=place).int(), [(x, scalars[0]), [out, scalars[1]]], 2)
    assert torch.equal(out, 2 * x)
    assert scalars[1].item() == 6
