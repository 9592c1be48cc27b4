"""The norms, and the optimizers that only the stand-in has."""

import copy

import pytest
import torch
from torch import nn

from fusedops.dropin.apex_modules import amp_c
from fusedops.dropin.apex_package import group_norm, multi_tensor, normalization, optimizers
from fusedops.dropin.apex_package.wrappers import LARC
from tests.helpers import assert_close, exact, needs_torch, random

LAYERS = [name for name in normalization.__all__ if name.endswith("Norm")]


def formula(name, x, w, b):
    if "RMS" in name:
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w
    return nn.functional.layer_norm(x, w.shape, w, b)


def layer_of(name):
    layer = getattr(normalization, name)(8)
    for p in layer.parameters():
        nn.init.normal_(p)
    return layer


@pytest.mark.parametrize("dtypes", [(torch.float, torch.float), (torch.float, torch.half), (torch.half, torch.float)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_result_has_the_weights_dtype(name, dtypes, device):
    x, layer = random((3, 8), dtypes[0], device), layer_of(name).to(device, dtypes[1])
    x = x * 1e5 if x.dtype is torch.float else x  # Beyond float16, as in T5.
    y = layer(x)
    assert y.dtype is (x.dtype if name == "FastLayerNorm" else dtypes[1])
    assert_close(y, formula(name, exact(x), exact(layer.weight), exact(getattr(layer, "bias", None))))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_under_autocast_it_has_autocasts_dtype(name):
    with torch.cuda.amp.autocast():
        assert layer_of(name).cuda()(torch.randn(3, 8, device="cuda")).dtype is torch.half


@pytest.mark.skipif("script" not in vars(torch.jit), reason="this torch has no TorchScript")
@needs_torch(1, 10)
@pytest.mark.parametrize("name", ["FusedLayerNorm", "FusedRMSNorm"])
def test_a_library_can_still_script_its_model(name):
    layer, x = layer_of(name), torch.randn(3, 8)
    assert_close(torch.jit.script(layer)(x), layer(x))


def test_the_applier_calls_amp_c(device):
    x, flag = torch.ones(3, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    multi_tensor.multi_tensor_applier(amp_c.multi_tensor_scale, flag, [[x], [x]], 3)
    assert x.tolist() == [3, 3, 3]


def test_mixed_precision_lamb_follows_float32_through_a_resume(device):
    low = nn.Parameter(random((40,), torch.half, device))
    full = nn.Parameter(low.detach().float())
    twin, ours = optimizers.FusedLAMB([full], 1e-4), None
    for _ in range(5):
        saved = ours and copy.deepcopy(ours.state_dict())
        ours = optimizers.FusedMixedPrecisionLamb([low], 1e-4, reduced_precision_dtype=torch.half)
        if saved:
            ours.load_state_dict(saved)
        low.grad = random((40,), torch.half, device)
        full.grad = low.grad.float()
        ours.step()
        twin.step()
    assert torch.equal(ours.state[low]["master_param"], full)
    assert torch.equal(low, full.half())


@pytest.mark.parametrize(("clip", "lr", "rate"), [(True, 1, 0.04), (True, 0.01, 0.01), (False, 2, 0.08)])
def test_larc(clip, lr, rate):
    p, zero = nn.Parameter(torch.tensor([3.0, 4.0])), nn.Parameter(torch.zeros(1))
    p.grad, zero.grad = torch.tensor([2.0, 0.0]), torch.ones(1)
    optimizer = LARC(torch.optim.SGD([p, zero], lr, weight_decay=0.1), clip=clip)
    optimizer.step()
    assert [*p.tolist(), zero.item()] == pytest.approx([3 - rate * 2.3, 4 - rate * 0.4, -lr])
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize(("act", "affine"), [(None, True), ("", False), ("SiLU", True), ("swish", True)])
def test_group_norm(device, act, affine):
    layer = group_norm.GroupNorm(2, 8, 1e-3, affine, act=act).to(device)
    theirs = nn.GroupNorm(2, 8, 1e-3, affine)
    for p in theirs.parameters():
        nn.init.normal_(p)
    layer.load_state_dict(theirs.state_dict())
    x = random((2, 8, 3, 5), torch.half, device).contiguous(memory_format=torch.channels_last)
    want = (nn.SiLU() if act else nn.Identity())(theirs.double()(exact(x).cpu()))
    for y in (
        copy.deepcopy(layer)(x),
        group_norm.cuda_group_norm_nhwc_two_pass(x, 2, layer.weight, layer.bias, 1e-3, act),
    ):
        assert (y.dtype, y.stride()) == (x.dtype, x.stride())
        assert_close(y, want)


def test_group_norm_names_its_activations():
    with pytest.raises(ValueError, match="'silu' or 'swish', got 'relu'"):
        group_norm.GroupNorm(2, 8, act="relu")(torch.ones(1, 8, 2, 2))
