import json

import pytest

from fusedops import cli
from fusedops.diagnosis import facts, faults
from tests import repositories
from tests.helpers import python

LINES = {
    "cu118": {"toolkit": "11.8.0", "machine_code": ["5.0", "8.0", "9.0"]},
    "cu121": {"toolkit": "12.1.1", "machine_code": ["5.0", "8.0", "9.0"]},
    "cu130": {"toolkit": "13.0.2", "machine_code": ["8.0", "9.0", "12.0"]},
}


def machine(line="cu121", driver="12.4", gpu="8.9", installed=None, ptx=(), **torch):
    build = line and {"line": line, "ptx": ptx, **LINES[line]}
    gpus = [{"name": "GPU", "capability": gpu}] if gpu else []
    architectures = ["sm_50", "sm_80", "sm_90", "sm_120"]
    return {
        "python": {"platform": "linux"},
        "wheel": {"installed": installed or [f"fusedops-{line}" if line else "fusedops"], "build": build},
        "driver": driver and {"cuda": driver, "status": 0 if gpu else 100, "gpus": gpus},
        "torch": {"version": "2.0", "cuda": "11.8", "rocm": None, "architectures": architectures, **torch},
    }


@pytest.mark.parametrize(
    "healthy",
    [machine(), machine(None, None, cuda=None), machine(None, None, rocm="6.2"), machine(gpu="12.0", ptx=["9.0"])],
)
def test_no_faults(healthy):
    assert faults.find(healthy, LINES) == []


@pytest.mark.parametrize(
    ("broken", "problem", "cure"),
    [
        (machine(driver=None), "No NVIDIA driver", "ubuntu-drivers install"),
        (machine(gpu=None), "finds no GPU", "nvidia-smi"),
        (
            machine(driver="11.4"),
            "CUDA 11.4, which is too old for fusedops-cu121",
            "build_wheel.py cu118 && pip uninstall -y fusedops-cu121 && pip install wheelhouse/fusedops_cu118-*.whl",
        ),
        (machine("cu130", "13.0", "5.2"), "fusedops-cu130 has no code for the GPU (5.2)", "build_wheel.py cu121"),
        (machine(gpu="12.0"), "has no code for the GPU (12.0)", "TORCH_CUDA_ARCH_LIST=native pip install ."),
        (machine(gpu="5.2", architectures=["sm_75", "compute_90"]), "torch 2.0 has no code", "torch==2.6"),
        (machine(architectures=["sm_70"]), "torch 2.0 has no code", "--upgrade torch"),
        (machine(cuda="13.0"), "torch needs CUDA 13.0", "ubuntu-drivers"),
        (machine(cuda=None), "CPU-only", "pip install --force-reinstall --upgrade torch"),
        (machine(driver=None, cuda=None, rocm="6.2"), "ROCm build", "build_wheel.py pure"),
        (machine(None), "this wheel has no kernels", "build_wheel.py cu121"),
        (machine(installed=["fusedops", "fusedops-cu121"]), "overwrite", "pip uninstall -y fusedops fusedops-cu121 &&"),
        (machine(error="ModuleNotFoundError", missing=True), "torch is not installed", "pip install torch"),
    ],
)
def test_each_fault_has_one_sentence_and_its_cure(broken, problem, cure):
    (fault,) = faults.find(broken, LINES)
    assert problem in fault.problem
    assert cure in fault.cure


def test_every_op_is_tried_on_this_machine(capsys):
    status = cli.main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert {row["op"] for row in report["ops"] if row["ok"]} == {
        "bias_act",
        "upfirdn2d",
        "filtered_lrelu",
        "layer_norm",
        "multi_tensor",
    }
    assert status == bool(report["faults"])


def test_an_op_that_goes_wrong_is_a_fault():
    report = {
        **machine(sees_gpu=True),
        "ops": [{"op": "bias_act", "dtype": "float16", "device": "cuda:0", "ok": False, "detail": "boom"}],
    }
    (fault,) = faults.from_trials(report, LINES)
    assert "bias_act in float16 does not run as it should on cuda:0 (boom)" in fault.problem


def test_two_wheels_are_seen(tmp_path, monkeypatch):
    for name in ("fusedops_cu118-0.1.0.dist-info", "fusedops_cu128-0.1.0.dist-info", "fusedops_extras-1.dist-info"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert facts._wheel()["installed"] == ["fusedops-cu118", "fusedops-cu128"]


def test_a_torch_that_breaks_on_import_gives_no_traceback(tmp_path):
    repositories.write(tmp_path, {"torch.py": "raise OSError('libcudnn.so.9: cannot open')"})
    result = python("-c", "import sys, fusedops.cli; sys.exit(fusedops.cli.main(['doctor']))", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, "")
    assert "torch does not import (OSError: libcudnn.so.9: cannot open)." in result.stdout
