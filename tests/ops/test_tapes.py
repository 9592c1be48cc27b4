"""A tape gives what the function would, or is refused."""

import weakref

import pytest
import torch

import fusedops
from fusedops import _native
from fusedops._compat import TORCH_VERSION

if TORCH_VERSION < (2, 1):
    pytest.skip("tapes need torch 2.1", allow_module_level=True)
from fusedops.ops import tapes

CONSTANT = torch.ones(4)


def record(function, *inputs):
    recorder = tapes.Recorder(inputs)
    with recorder.recording():
        results = function(*inputs)
    return recorder.tape(results), recorder.obstacle


def varied(x, rows, total):
    y = fusedops.bias_act(x[1:].contiguous() * 2, rows[1], act="lrelu")
    y[:, 1:3].zero_()
    total.add_(y.sum())
    high = (y.view(torch.int32) & -8192).view(torch.float32)
    values, places = torch.cat([y, high]).t().max(1)
    return [values, places, y.t()[2:], x, *y.unbind()]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_views_lists_edits_and_launches(kernel_device, mode):
    def inputs(row):
        torch.manual_seed(row)
        tensors = torch.randn(3, 4), torch.randn(5, 3, 4), torch.zeros(())
        x, rows, total = (tensor.to(kernel_device) for tensor in tensors)
        return x, rows[:, row], total

    with getattr(torch, mode)():
        tape, _ = record(varied, *inputs(1))
    for row in (0, 2):
        ours, theirs = inputs(row), inputs(row)
        got, want = tape.run(ours), varied(*theirs)
        torch.testing.assert_close([*got, ours[2]], [*want, theirs[2]], rtol=0, atol=0, check_stride=True)
        assert got[3] is ours[0]


@pytest.mark.heavy  # A sanitizer's backtraces keep Python's frames, and so their tensors.
def test_a_result_goes_after_its_last_use_and_an_unused_one_is_not_computed(kernel_device):
    alive, made = [], []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        _should_skip_dynamo = tapes.Recorder._should_skip_dynamo

        def __torch_dispatch__(self, op, _, arguments=(), options=None):
            alive.append(sum(reference() is not None for reference in made))
            result = op(*arguments)
            made.append(weakref.ref(result))
            return result

    x = torch.ones(4, device=kernel_device)
    tape, _ = record(lambda x: [x.flip(0).neg(), x.sin().cos().exp().log()][1:], x)
    with Watch():
        tape.run([x])
    assert alive == [0, 1, 1, 1]


def test_a_failed_step_is_an_error_and_keeps_nothing_alive(kernel_device, monkeypatch):
    x = torch.ones(4, 4, device=kernel_device)
    monkeypatch.setattr(_native, "launcher", lambda name: lambda *_: "no kernel image")
    tape, _ = record(lambda x: [fusedops.bias_act(x + 1, act="lrelu")], x)
    with pytest.raises(RuntimeError, match="bias_act failed: no kernel image"):
        tape.run([x])
    tape, _ = record(lambda x: [x @ x], x)
    wrong = torch.ones(4, 3, device=kernel_device)
    with pytest.raises(RuntimeError, match="shapes"):
        tape.run([wrong])
    reference = weakref.ref(wrong)
    del wrong
    assert reference() is None


def test_a_tape_allocates_as_torch_does_in_and_out_of_inference_mode(kernel_device):
    x = torch.ones(4, 4, device=kernel_device)
    tape, _ = record(lambda x: [fusedops.bias_act(x, act="relu", gain=1)], x)
    for is_inference in (True, False):
        with torch.inference_mode(is_inference):
            (y,) = tape.run([x])
        assert (y.is_inference(), y.device, y.tolist()) == (is_inference, x.device, x.tolist())


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x + CONSTANT, "neither an argument"),
        (lambda x: x + torch.tensor([1.0]), "neither an argument"),
        (lambda x: CONSTANT, "neither an argument"),
        (lambda x: x * x.sum().item(), "it runs aten._local_scalar_dense"),
        (lambda x: x + torch.randn(4), "it runs aten.randn"),
        (lambda x: x.nonzero(), "it runs aten.nonzero"),
        (lambda x: (x + 1).unsqueeze_(0), "it runs aten.unsqueeze_"),
        (torch.empty_like, "may launch a kernel"),
    ],
)
def test_what_cannot_be_repeated(function, words):
    tape, obstacle = record(lambda x: [function(x)], torch.ones(4))
    assert tape is None
    assert words in obstacle


def test_inputs_that_share_memory_or_are_misaligned():
    x = torch.ones(8)
    assert "share" in record(lambda a, b: [a + b], x[:4], x[4:])[1]
    assert "share" in record(lambda a: [a + 1], x.expand(2, 8))[1]
    assert (tapes.are_aligned([x, x[4:]]), tapes.are_aligned([x, x[1:]])) == (True, False)
