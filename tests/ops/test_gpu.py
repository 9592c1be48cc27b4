"""What only a real GPU can show: streams, threads, graphs, devices and sizes past 32 bits."""

import os
import threading

import pytest
import torch

import fusedops
from fusedops import _native
from tests.helpers import assert_close, exact, output_of
from tests.ops.networks import Layer, every_op, image, outcome

pytestmark = pytest.mark.gpu
needs_graphs = pytest.mark.skipif(
    not hasattr(torch.cuda, "graph") or "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ,
    reason="capture needs a newer torch, and its caching allocator",
)


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties(0).total_memory < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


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
@every_op
def test_a_device_that_is_not_current(name):
    results = []
    for device in ("cuda:0", "cuda:1", "cuda:1"):
        torch.manual_seed(0)
        layer = Layer(name).to(device)
        *result, layer.b.grad = outcome(layer, layer, image(device))
        fusedops.optim.FusedLAMB([layer.b]).step()
        results.append([*result, layer.b])
        assert ({str(tensor.device) for tensor in results[-1]}, torch.cuda.current_device()) == ({device}, 0)
    for first, *others in zip(*results):
        for other in others:
            assert_close(other, first)


@needs_graphs
@every_op
def test_capturing_forward_and_backward(name):
    def step():
        y = layer(x)
        return [y.detach(), *torch.autograd.grad(y, [x, layer.b], y)]

    layer, x, graph = Layer(name).cuda(), image("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@needs_graphs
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
    need_memory(20)
    x = torch.empty(130, 64, 513, 513, device="cuda", dtype=torch.float16, memory_format=memory_format).normal_()
    assert x[:-1].numel() > 2**31
    b = torch.randn(64, device="cuda", requires_grad=True)
    for taps in (4, 5):  # A tuned kernel, then the general or the direct one.
        f = torch.randn(taps, taps, device="cuda")
        assert_close(fusedops.filter2d(x, f)[-1:], fusedops.filter2d(x[-1:].float(), f, impl="ref"))
    y, last = fusedops.bias_act(x, b, act="lrelu"), fusedops.bias_act(x[-1:], b, act="lrelu", impl="ref")
    assert_close(y[-1:], last)
    dy = torch.zeros_like(y)
    dy[-1] = 1
    assert_close(torch.autograd.grad(y, b, dy)[0], torch.autograd.grad(last, b, dy[-1:])[0])


@pytest.mark.huge
def test_more_than_2_to_the_31_threads():
    need_memory(20)
    x = torch.empty(2**14 + 1, 1, 2**15 + 1, 5, device="cuda", dtype=torch.float16).normal_().permute(0, 3, 1, 2)
    f = torch.randn(1, 3, device="cuda")
    assert_close(fusedops.filter2d(x, f)[-1:], fusedops.filter2d(x[-1:].float(), f, impl="ref"))


@pytest.mark.huge
@pytest.mark.parametrize("tensor_cores", [True, False])
def test_filtered_lrelu_past_2_to_the_31_elements(monkeypatch, tensor_cores):
    need_memory(30)
    if not tensor_cores:
        monkeypatch.setattr(_native, "has_tensor_cores", lambda x: False)
    x = torch.empty(130, 64, 514, 514, device="cuda", dtype=torch.float16).normal_().requires_grad_()
    f, last = fusedops.setup_filter(list(range(1, 13)), "cuda"), x[-1:].detach().requires_grad_()
    y, want = (fusedops.filtered_lrelu(each, f, f, up=2, down=2, padding=10) for each in (x, last))
    assert y[:-1].numel() > 2**31
    assert_close(y[-1:], want)
    assert_close(torch.autograd.grad(y, x, y.detach())[0][-1:], torch.autograd.grad(want, last, want.detach())[0])


@pytest.mark.huge
@pytest.mark.parametrize("width", [1024, 1001])  # The packed kernels, then the general ones.
def test_norms_past_2_to_the_31_elements(width):
    need_memory(30)
    x = torch.empty(2**31 // width + 9, width, device="cuda", dtype=torch.float16).normal_().requires_grad_()
    w, last = torch.rand(width, device="cuda", requires_grad=True), x[-8:].detach().float().requires_grad_()
    y, want = fusedops.layer_norm(x, width, w), torch.nn.functional.layer_norm(last, [width], w)
    assert_close(y[-8:], want)
    dy = torch.zeros_like(y)
    dy[-8:].normal_()
    (dx, dw), (want_dx, want_dw) = (
        torch.autograd.grad(y, [x, w], dy),
        torch.autograd.grad(want, [last, w], dy[-8:].float()),
    )
    assert_close(dx[-8:], want_dx)
    assert_close(dw, want_dw)


@pytest.mark.huge
def test_an_optimizer_and_a_gradient_norm_past_2_to_the_31_elements():
    need_memory(30)
    p = torch.nn.Parameter(torch.ones(2**31 + 9, device="cuda", dtype=torch.float16))
    p.grad = torch.zeros_like(p)
    p.grad[-4:] = 3
    assert fusedops.optim.clip_grad_norm_(p, 2).item() == 6
    fusedops.optim.FusedAdam([p], lr=0.25).step()
    assert (p.grad[-5:].tolist(), p[-5:].tolist()) == ([0, 1, 1, 1, 1], [1, 0.75, 0.75, 0.75, 0.75])


@pytest.mark.heavy
@pytest.mark.parametrize("width", [8, 7])
def test_norms_of_more_rows_than_a_grid_has_repeat_bit_for_bit(width):
    inputs = [torch.randn(shape, device="cuda", requires_grad=True) for shape in ([70001, width], [width], [width])]
    dy = torch.randn_like(inputs[0])
    runs = [torch.autograd.grad(fusedops.layer_norm(inputs[0], width, *inputs[1:]), inputs, dy) for _ in range(20)]
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0]))
    x, w, b = map(exact, inputs)
    for got, want in zip(
        runs[0], torch.autograd.grad(torch.nn.functional.layer_norm(x, [width], w, b), [x, w, b], exact(dy))
    ):
        assert_close(got, want)


@needs_graphs
@pytest.mark.parametrize(
    "make",
    [
        lambda params: fusedops.optim.FusedAdam(params, 0.01, capturable=True),
        lambda params: fusedops.optim.FusedSGD(params, 0.01, momentum=0.9),
        lambda params: fusedops.optim.FusedAdagrad(params, 0.01),
    ],
    ids=["adam", "sgd", "adagrad"],
)
def test_a_captured_training_step_replays_exactly(make):
    def trainer():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(fusedops.nn.FusedLayerNorm(64), fusedops.nn.FusedLeakyReLU(64)).cuda()
        optimizer, x = make(layers.parameters()), torch.randn(100, 64, device="cuda")

        def step():
            optimizer.zero_grad(set_to_none=True)
            layers(x).square().mean().backward()
            fusedops.optim.clip_grad_norm_(layers.parameters(), 0.1)
            optimizer.step()

        step()
        return layers, step

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        (eager, eager_step), (captured, captured_step) = trainer(), trainer()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured_step()
    for _ in range(3):
        graph.replay()
        eager_step()
    assert all(map(torch.equal, eager.parameters(), captured.parameters()))
