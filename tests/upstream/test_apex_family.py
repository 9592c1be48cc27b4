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
    repository = checkout("apex")
    assert "fusedops, standing in" in repository.execute("import apex, amp_C; print(amp_C.__doc__)")
    repository.needs_gpu()
    assert "moved to -0.5" in repository.execute("    import torch\n    from apex.optimizers import FusedAdam" + STEP)


def test_apex_of_2020_finds_torch_six(checkout):
    repository = checkout("apex")
    archive = subprocess.run(["git", "archive", "1ff54b8f"], cwd=repository.source, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs apex's history")
    (repository.root / "old").mkdir()
    subprocess.run(["tar", "x"], cwd=repository.root / "old", input=archive.stdout, check=True)
    repository.root /= "old"
    output = repository.execute("""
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
