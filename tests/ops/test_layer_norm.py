import pytest
import torch

import fusedops
from fusedops.dropin.apex_modules import fused_layer_norm_cuda
from tests.helpers import DTYPES, TOLERANCE, assert_close, exact, random


def by_definition(x, w, b, rms):
    x = x if rms else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w + (0 if rms else b)


def ours(x, w, b, rms, lean):
    if rms:
        return fusedops.rms_norm(x, x.shape[-1], w, memory_efficient=lean)
    return fusedops.layer_norm(x, x.shape[-1], w, b, memory_efficient=lean)


@pytest.mark.parametrize(
    "shape", [(13, 24), (9, 37), (5, 1040), (5, 1027), (3, 8200), (2, 8195), (2, 8301), (2, 16390), (2, 16500)], ids=str
)
@pytest.mark.parametrize(("rms", "lean"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_against_float64(device, dtype, rms, lean, shape):
    x, dy = random(shape, dtype, device), random(shape, dtype, device)
    w_dtype = torch.promote_types(dtype, torch.float32) if lean else dtype
    w, b = (torch.rand(shape[1]) + 1).to(device, w_dtype), random(shape[1:], w_dtype, device)
    inputs = [tensor.requires_grad_() for tensor in (x, w, b)]
    inputs_64 = [exact(tensor) for tensor in inputs]
    y, want, used = ours(*inputs, rms, lean), by_definition(*inputs_64, rms), 2 if rms else 3
    assert y.dtype == dtype
    got, wanted = torch.autograd.grad(y, inputs[:used], dy), torch.autograd.grad(want, inputs_64[:used], exact(dy))
    for result, expected in zip([y, *got], [want, *wanted]):
        assert_close(result, expected, max(dtype, result.dtype, key=TOLERANCE.get))


@pytest.mark.parametrize("width", [5, 17, 31, 32, 45, 531, 1040])
@pytest.mark.parametrize("shifted", ["x", "dy", "w", "x dy w b"])
@pytest.mark.parametrize(("dtype", "w_dtype"), [(torch.half,) * 2, (torch.half, torch.float), (torch.float,) * 2])
def test_operands_that_are_aligned_differently(kernel_device, dtype, w_dtype, shifted, width):
    layout = {name: "misaligned" if name in shifted.split() else "contiguous" for name in ("x", "dy", "w", "b")}
    x, dy = (random([27, width], dtype, kernel_device, layout[name]) for name in ("x", "dy"))
    w, b = (random([width], w_dtype, kernel_device, layout[name]) for name in "wb")
    inputs = [tensor.requires_grad_() for tensor in (x, w, b)]
    inputs_64 = [exact(tensor) for tensor in inputs]
    y, want = ours(*inputs, False, False), by_definition(*inputs_64, False)
    got, wanted = torch.autograd.grad(y, inputs, dy), torch.autograd.grad(want, inputs_64, exact(dy))
    for result, expected in zip([y, *got], [want, *wanted]):
        assert_close(result, expected)


def test_more_rows_than_slots(device):
    x, w = random([4101, 8], torch.float32, device), torch.ones(8, device=device, requires_grad=True)
    y = fusedops.rms_norm(x, 8, w)
    assert_close(torch.autograd.grad(y, w, y.detach())[0], exact(y).square().sum(0))


@pytest.mark.parametrize(("rms", "lean"), [(False, False), (False, True), (True, False), (True, True)])
def test_second_derivatives(device, rms, lean):
    inputs = [(random(shape, torch.float64, device) + 3).requires_grad_() for shape in ([2, 4], [4], [4])]
    assert torch.autograd.gradgradcheck(lambda x, w, b: ours(x, w, b, rms, lean) + b, inputs)


def test_layers(device):
    x, layer = random([2, 3, 4], torch.float32, device, "transposed"), fusedops.nn.FusedLayerNorm([3, 4]).to(device)
    assert_close(layer(x), torch.nn.functional.layer_norm(x, [3, 4]))
    assert layer(x[:0]).shape == (0, 3, 4)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert list(fusedops.nn.FusedRMSNorm(4).state_dict()) == ["weight"]
    assert not fusedops.nn.FusedRMSNorm(4, elementwise_affine=False).state_dict()


def test_apex_mixed_dtypes_follow_the_weight(device):
    x, w = random([2, 3, 8], torch.float32, device), torch.ones(8, device=device).half()
    y, invvar = fused_layer_norm_cuda.rms_forward_affine_mixed_dtypes(x, [8], w, 1e-5)
    dx, dw = fused_layer_norm_cuda.rms_backward_affine(y, invvar, x, [8], w, 1e-5)
    assert (y.dtype, invvar.shape, dx.dtype, dw.dtype) == (torch.float16, (6,), torch.float32, torch.float16)
    assert_close(y, by_definition(exact(x), 1, 0, True))
    with pytest.raises(RuntimeError, match="those that the forward call returned"):
        fused_layer_norm_cuda.rms_backward_affine(y, invvar[:2], x, [8], w, 1e-5)


def test_a_shape_that_does_not_match():
    with pytest.raises(ValueError, match=r"\[3\] must be the last axes of the input, got \[3, 4\]"):
        fusedops.layer_norm(torch.zeros(3, 4), 3)
