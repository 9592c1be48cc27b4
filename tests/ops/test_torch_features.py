"""Every op under the parts of PyTorch that change how a call is run or differentiated."""

import ast
import copy
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops._compat import TORCH_VERSION
from fusedops.dropin import rosinality
from tests.helpers import assert_close, exact, needs_torch, output_of
from tests.ops.networks import Layer, assert_same_outcome, every_op, image, outcome


@needs_torch(2, 4)
@every_op
@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_neither_dtype_nor_result(device, name, low):
    layer = Layer(name).to(device)
    for dtype in (torch.float32, low):
        x = image(device, dtype=dtype)
        got = outcome(torch.autocast(device.type, low)(layer), layer, x)
        assert got[0].dtype is dtype
        assert all(map(torch.equal, got, outcome(layer, layer, x)))


@needs_torch(1, 9)
@every_op
def test_inference_mode(device, name):
    layer, x = Layer(name).to(device), image(device)
    with torch.inference_mode():
        results = [layer(x.clone()) for _ in range(2)]
    assert all(torch.equal(y, layer(x)) for y in results)


@every_op
@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=needs_torch(1, 11))])
def test_checkpointing(device, name, reentrant):
    layer, x = Layer(name).to(device), image(device)
    options = {"use_reentrant": reentrant} if TORCH_VERSION >= (1, 11) else {}
    checkpoint(layer, x, **options).sin().sum().backward()
    assert_close(x.grad, torch.autograd.grad(layer(x).sin().sum(), x)[0])


@needs_torch(2, 0)
@every_op
def test_meta_tensors(name):
    layer = Layer(name)
    want = layer(image("cpu"))
    y = layer.to("meta")(image("meta"))
    assert (y.shape, y.dtype, y.is_meta, y.requires_grad) == (want.shape, want.dtype, True, True)


@needs_torch(2, 0)
@every_op
def test_torch_func(device, name):
    layer, x, tangent = Layer(name).to(device), image(device), image(device).detach()
    assert_close(torch.func.vmap(layer)(torch.stack([x, tangent])), torch.stack([layer(x), layer(tangent)]))
    assert_close(torch.func.grad(lambda x: layer(x).sin().sum())(x), torch.autograd.grad(layer(x).sin().sum(), x)[0])
    want = torch.autograd.functional.jvp(layer, x, tangent)[1]
    assert_close(torch.func.jvp(layer, (x,), (tangent,))[1], want)
    with torch.autograd.forward_ad.dual_level():
        y = layer(torch.autograd.forward_ad.make_dual(x.detach(), tangent))
        assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, want)


@needs_torch(2, 0)
@every_op
def test_batched_and_negated_gradients(device, name):
    x = image(device)
    y = Layer(name).to(device)(x)
    dy = torch.randn_like(y)

    def pull(dy, **options):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **options)[0]

    want, both = torch.stack([pull(dy), pull(-dy)]), torch.stack([dy, -dy])
    assert_close(pull(torch._neg_view(dy)), want[1])
    assert_close(pull(both, is_grads_batched=True), want)
    assert_close(torch.func.vmap(pull)(both), want)


@needs_torch(2, 1)
@every_op
def test_a_dispatch_mode_sees_the_op(kernel_device, name):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x = Layer(name).to(kernel_device), image(kernel_device)
    layer(x)  # A launch that has been recorded must not be repeated behind the mode's back.
    assert_close(make_fx(layer)(image(kernel_device))(x), layer(x))


@every_op
def test_a_subclass(kernel_device, name):
    class Tagged(torch.Tensor):
        pass

    layer = Layer(name).to(kernel_device)
    assert_same_outcome(lambda x: layer(x.as_subclass(Tagged)), layer, image(kernel_device))


@needs_torch(1, 8)
@every_op
def test_deterministic_mode(kernel_device, name):
    layer, x = Layer(name).to(kernel_device), image(kernel_device)
    want = outcome(layer, layer, x)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, outcome(layer, layer, x), want))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["upfirdn2d", "filtered_lrelu"])
def test_a_trained_filter(device, name):
    layer, x = Layer(name).to(device, torch.float64), image(device, 1, 6, torch.float64)
    f = (layer.blur if name == "upfirdn2d" else layer.f).requires_grad_()
    direction, gradient = torch.randn_like(f), torch.autograd.grad(layer(x).square().sum(), f)[0]
    with torch.no_grad():
        ends = [layer(x).square().sum() for step in (1e-7, -2e-7) if f.add_(step * direction) is f]
    assert_close((ends[0] - ends[1]) / 2e-7, exact(gradient * direction).sum(), torch.float32)


def test_a_wrapper_that_would_drop_a_filters_gradient_is_reported():
    with pytest.warns(RuntimeWarning, match="gives its kernel no gradient"):
        rosinality.upfirdn2d(torch.ones(1, 2, 2, 1), torch.ones(1, 1, requires_grad=True), 1, 1, 1, 1, 0, 0, 0, 0)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
@pytest.mark.parametrize("name", [name for name in fusedops.optim.__all__ if name.startswith("Fused")])
def test_copies_train_on_alike(device, name, duplicate):
    def step(layers, optimizer):
        optimizer.zero_grad()
        layers(torch.arange(24.0, device=device).view(3, 8).sin()).cos().sum().backward()
        optimizer.step()

    layers = torch.nn.Sequential(*(getattr(fusedops.nn, kind)(8) for kind in fusedops.nn.__all__)).to(device)
    original = (layers, getattr(fusedops.optim, name)(layers.parameters(), lr=0.1))
    step(*original)
    twin = duplicate(original)
    step(*original), step(*twin)
    assert all(map(torch.equal, original[0].parameters(), twin[0].parameters()))


def test_editors_see_every_lazy_name():
    source = Path(fusedops.__file__)
    block = next(node for node in ast.parse(source.read_text(encoding="utf-8")).body if isinstance(node, ast.If))
    assert sorted(alias.asname for line in block.body for alias in line.names) == sorted(fusedops.__all__)
    assert source.with_name("py.typed").exists()


@pytest.mark.heavy
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_after_import():
    script = """
import os, torch, fusedops
ops = [getattr(fusedops, name) for name in fusedops.__all__]
if os.fork() == 0:
    x = torch.tensor([-1.0, 3.0], device="cuda" if torch.cuda.is_available() else "cpu")
    print(fusedops.bias_act(x, act="relu", gain=2).tolist(), flush=True)
    os._exit(0)
os.wait()
"""
    assert output_of("-c", script) == "[0.0, 6.0]"
