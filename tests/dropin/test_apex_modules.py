import importlib.machinery

import pytest
import torch

from fusedops.dropin.apex_modules import fused_layer_norm_cuda
from fusedops.dropin.apex_modules import fused_weight_gradient_mlp_cuda as weight_gradients
from tests import repositories
from tests.helpers import RUN, assert_close, exact, output_of, python, random

SOFTMAXES = [
    f"{kind}_softmax_cuda"
    for kind in ("generic_scaled_masked", "scaled_masked", "scaled", "scaled_upper_triang_masked")
]
SERVED = ["amp_C", "apex_C", "fused_layer_norm_cuda", "fused_weight_gradient_mlp_cuda", *SOFTMAXES]
NAMES = [*SERVED, "fused_adam_cuda", "syncbn"]
PROBE = f"import importlib.util as u; print(*[name for name in {NAMES} if u.find_spec(name)])"


def test_only_what_we_implement_exists_and_only_when_active():
    assert output_of("-c", PROBE) == ""
    assert output_of(*RUN, "-c", PROBE).split() == SERVED


def test_the_softmax_modules_take_what_megatron_passes():
    code = f"""
import torch, {", ".join(SOFTMAXES)}
x, scale = torch.zeros(1, 1, 2, 2).half(), torch.tensor([2.0])[0]
mask, dy = torch.tensor([[[[False, True], [False, False]]]]), torch.tensor([[[[1.0, 0], [1, 0]]]]).half()
calls = [(x, mask), (x, mask), (x,), (x[0],)]
for module, arguments in zip([{", ".join(SOFTMAXES)}], calls):
    y = module.forward(*arguments, scale)
    assert y.shape == arguments[0].shape
    print(y.flatten().tolist(), module.backward(dy.view_as(y), y, scale).abs().flatten().tolist())
print(scaled_masked_softmax_cuda.get_batch_per_block(20, 20, 3, 5))
"""
    masked, plain = "[1.0, 0.0, 0.5, 0.5] [0.0, 0.0, 0.5, 0.5]", "[0.5, 0.5, 0.5, 0.5] [0.5, 0.5, 0.5, 0.5]"
    assert output_of(*RUN, "-c", code).splitlines() == [masked, masked, plain, masked, "1"]


def test_a_real_build_wins(tmp_path):
    repositories.write(tmp_path, {"apex_C.py": "REAL = True"})
    assert output_of(*RUN, "-c", "import apex_C; print(apex_C.REAL)", cwd=tmp_path) == "True"


@pytest.mark.parametrize("name", ["amp_C" + importlib.machinery.EXTENSION_SUFFIXES[0], "amp_C.py"])
def test_a_build_that_does_not_import_gives_way_with_one_warning(name, tmp_path):
    repositories.write(tmp_path, {name: "raise ImportError('built for another torch')"})
    result = python(*RUN, "-c", "import amp_C, amp_C; print(amp_C.multi_tensor_scale.__module__)", cwd=tmp_path)
    assert result.stdout.strip() == "fusedops.dropin.apex_modules.amp_c"
    assert result.stderr.count(f"{name} does not import") == 1


def test_another_packages_broken_module_keeps_its_error(tmp_path):
    broken = "raise ImportError('its own fault')"
    repositories.write(tmp_path, {"other/amp_C.py": broken, "bias_act_cuda.py": broken})
    for name in ("other.amp_C", "bias_act_cuda"):
        assert python(*RUN, "-c", f"import {name}", cwd=tmp_path).stderr.strip().endswith("its own fault")


def test_a_norms_backward_can_be_differentiated(device):
    x, w, b, dy = (random(shape, torch.float32, device).requires_grad_() for shape in ((5, 8), (8,), (8,), (5, 8)))
    with torch.no_grad():
        y, mean, invvar = fused_layer_norm_cuda.forward_affine(x, [8], w, b, 1e-5)
    dx = fused_layer_norm_cuda.backward_affine(dy, mean, invvar, x, [8], w, b, 1e-5)[0]
    x64, w64, b64, dy64 = map(exact, (x, w, b, dy))
    want = torch.autograd.grad(torch.nn.functional.layer_norm(x64, [8], w64, b64), x64, dy64, create_graph=True)[0]
    gradients = torch.autograd.grad(dx.square().sum(), [x, w, dy])
    for got, wanted in zip(gradients, torch.autograd.grad(want.square().sum(), [x64, w64, dy64])):
        assert_close(got, wanted)
    with pytest.raises(RuntimeError, match="memory_efficient"):
        fused_layer_norm_cuda.backward_affine(dy, None, invvar, y, [8], w, b, 1e-5, True)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_weight_gradients_add_up_in_float32(place, dtype):
    x, dy = random((6, 3, 16), dtype, place), random((6, 3, 8), dtype, place, "transposed")
    total = random((8, 16), torch.float32, place)
    want = exact(total) + exact(dy).reshape(-1, 8).t() @ exact(x).reshape(-1, 16)
    weight_gradients.wgrad_gemm_accum_fp32(x, dy, total)
    assert_close(total, want)


def test_weight_gradients_in_sixteen_bits_and_with_wrong_arguments():
    x, dy, total = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((3, 4), (3, 2), (2, 4)))
    with pytest.raises(RuntimeError, match="float32"):
        weight_gradients.wgrad_gemm_accum_fp32(x, dy, total)
    with pytest.raises(RuntimeError, match=r"\[O, I\]"):
        weight_gradients.wgrad_gemm_accum_fp16(x, dy, total.t())
    weight_gradients.wgrad_gemm_accum_fp16(x, dy, total)
    assert total.tolist() == [[4] * 4] * 2
