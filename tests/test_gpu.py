"""What only a real GPU can show: streams, threads, graphs, devices and sizes past 32 bits."""

import os
import threading

import pytest
import torch

import fusedops
from fusedops import _native
from tests.helpers import assert_close, output_of

pytestmark = pytest.mark.gpu


def operands(device="cuda"):
    x, b = torch.randn(4, 8, 33, 33, device=device), torch.randn(8, device=device)
    return x.requires_grad_(), b.requires_grad_(), fusedops.setup_filter([1, 3, 3, 1], device)


def both_ops(x, b, f, impl="cuda"):
    y = fusedops.upsample2d(fusedops.bias_act(x, b, act="lrelu", impl=impl), f, impl=impl)
    return [y, *torch.autograd.grad(y.square().sum(), [x, b])]


def check(got, x, b, f):
    for ours, theirs in zip(got, both_ops(x, b, f, impl="ref")):
        assert_close(ours, theirs)


def test_work_is_queued_on_the_current_stream():
    x, b, f = operands()
    late = torch.zeros_like(x)
    both_ops(x, b, f)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # On any other stream the ops would run ahead, and see zeros.
        got = both_ops(late.copy_(x.detach()).requires_grad_(), b, f)
    torch.cuda.synchronize()
    check(got, x, b, f)


def test_a_new_thread():
    arguments, got = operands(), []
    thread = threading.Thread(target=lambda: got.extend(both_ops(*arguments)))
    thread.start()
    thread.join()
    assert len(got) == 3
    check(got, *arguments)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    arguments = operands("cuda:1")
    check(both_ops(*arguments), *arguments)
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(not hasattr(torch.cuda, "graph"), reason="this torch has no CUDA graphs")
@pytest.mark.skipif("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="capture needs the caching allocator")
def test_the_very_first_launch_can_be_captured():
    script = """
import fusedops._C, torch
x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = fusedops.bias_act(x, act="relu", gain=2)
x.fill_(3)
graph.replay()
print(y.tolist())
"""
    assert output_of("-c", script) == "[6.0, 6.0]"


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_sums_repeat_bit_for_bit(memory_format):
    x = torch.randn(16, 24, 129, 129, device="cuda").contiguous(memory_format=memory_format)
    b, dy = torch.randn(24, device="cuda", requires_grad=True), torch.randn_like(x)
    runs = [torch.autograd.grad(fusedops.bias_act(x, b, act="lrelu"), b, dy)[0] for _ in range(50)]
    assert all(torch.equal(run, runs[0]) for run in runs)
    assert_close(runs[0], torch.autograd.grad(fusedops.bias_act(x.double(), b, act="lrelu", impl="ref"), b, dy)[0])


def test_more_planes_than_a_grid_has_rows():
    x, f = torch.randn(70000, 2, 3, 3, device="cuda"), torch.randn(5, 5, device="cuda")
    assert_close(fusedops.filter2d(x, f), fusedops.filter2d(x.cpu().double(), f.cpu()))


@pytest.mark.huge
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_than_2_to_the_31_elements(memory_format):
    if torch.cuda.get_device_properties(0).total_memory < 20 * 2**30:
        pytest.skip("needs 20 GB of GPU memory")
    x = torch.empty(130, 64, 513, 513, device="cuda", dtype=torch.float16, memory_format=memory_format).normal_()
    assert x[:-1].numel() > 2**31
    b = torch.randn(64, device="cuda", requires_grad=True)
    for taps in (4, 5):  # A tuned kernel, then the general one.
        f = torch.randn(taps, taps, device="cuda")
        assert_close(fusedops.filter2d(x, f)[-1:], fusedops.filter2d(x[-1:].float(), f, impl="ref"))
    y, last = fusedops.bias_act(x, b, act="lrelu"), fusedops.bias_act(x[-1:], b, act="lrelu", impl="ref")
    assert_close(y[-1:], last)
    dy = torch.zeros_like(y)
    dy[-1] = 1
    assert_close(torch.autograd.grad(y, b, dy)[0], torch.autograd.grad(last, b, dy[-1:])[0])
    del x, y, dy
    torch.cuda.empty_cache()


@pytest.mark.huge
@pytest.mark.parametrize("tensor_cores", [True, False])
def test_filtered_lrelu_past_2_to_the_31_elements(monkeypatch, tensor_cores):
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs 30 GB of GPU memory")
    if not tensor_cores:
        monkeypatch.setattr(_native, "has_tensor_cores", lambda x: False)
    x = torch.empty(130, 64, 514, 514, device="cuda", dtype=torch.float16).normal_().requires_grad_()
    f, last = fusedops.setup_filter(list(range(1, 13)), "cuda"), x[-1:].detach().requires_grad_()
    y, want = (fusedops.filtered_lrelu(image, f, f, up=2, down=2, padding=10) for image in (x, last))
    assert y[:-1].numel() > 2**31
    assert_close(y[-1:], want)
    assert_close(torch.autograd.grad(y, x, y.detach())[0][-1:], torch.autograd.grad(want, last, want.detach())[0])
    del x, y, last, want
    torch.cuda.empty_cache()
