"""apex, today's and that of 2020, and DeepSpeed from pip."""

import subprocess

import pytest
import torch

STEP = """
    parameter = torch.nn.Parameter(torch.zeros(3, device="cuda"))
    parameter.grad = torch.ones_like(parameter)
    FusedAdam([parameter], lr=0.5).step()
    print("moved to", round(parameter[0].item(), 4))
"""


def test_apex(checkout):
    take_a_step(checkout("apex"))


def take_a_step(repository):
    assert "fusedops, standing in" in repository.execute("import apex, amp_C; print(amp_C.__doc__)")
    repository.needs_gpu()
    assert "moved to -0.5" in repository.execute("    import torch\n    from apex.optimizers import FusedAdam" + STEP)


def revision(checkout, name):
    repository = checkout("apex")
    archive = subprocess.run(["git", "archive", name], cwd=repository.source, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs apex's history")
    (repository.root / "old").mkdir()
    subprocess.run(["tar", "x"], cwd=repository.root / "old", input=archive.stdout, check=True)
    repository.root /= "old"
    return repository


PENALTY = """
    import torch, apex.normalization
    from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction as function
    assert "fusedops" not in str(apex.__doc__)
    layer = apex.normalization.FusedLayerNorm(8).to("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.randn(8, 5).to(layer.weight).t().requires_grad_()
    # On the CPU apex's layer is torch's own, so its function is called too.
    norms = [lambda x: torch.layer_norm(x, [8]), layer, lambda x: function.apply(x, *layer.parameters(), [8], 1e-5)]
    slopes = [torch.autograd.grad(norm(x).pow(3).sum(), x, create_graph=True)[0] for norm in norms]
    want, *others = [torch.autograd.grad(slope.square().sum(), x)[0] for slope in slopes]
    print("agree:", all((got - want).abs().max() < 1e-4 * want.abs().max() for got in others))
"""


@pytest.mark.parametrize("name", ["1ff54b8f", "25.05", "6424da3b"])
def test_a_gradient_penalty_passes_through_its_norm(checkout, name):
    assert "agree: True" in revision(checkout, name).execute(PENALTY)


def test_apex_of_2020_finds_torch_six(checkout):
    output = revision(checkout, "1ff54b8f").execute("""
        import apex, importlib
        print(importlib.reload(apex.amp._initialize).string_classes)
    """)
    assert "<class 'str'>" in output


@pytest.mark.parametrize("rocm", [None, "6.2"])
def test_deepspeed_is_answered_except_on_rocm(checkout, rocm):
    repository = checkout("apex", ("deepspeed",))
    output = repository.execute(f"""
        import importlib, torch
        from deepspeed.ops.adam import fused_adam
        torch.version.hip = {rocm!r}
        fused_adam.FusedAdamBuilder._loaded_ops.clear()
        print("answered:", "fused_adam" in importlib.reload(fused_adam).FusedAdamBuilder._loaded_ops)
    """)
    assert f"answered: {rocm is None}" in output
    if torch.cuda.is_available() and rocm is None:
        code = "    import torch\n    from deepspeed.ops.adam import FusedAdam" + STEP
        assert "moved to -0.5" in repository.execute(code)
