import json
import re

import pytest
import torch

from fusedops import _native, cli
from fusedops.diagnosis import facts, faults, trials
from fusedops.toolchain import architectures
from fusedops.toolchain.lines import LINES
from tests import repositories
from tests.helpers import needs_torch, python

SYSTEM = {
    **dict.fromkeys(["wsl", "container", "jetson", "hidden_gpus"], False),
    "processor": "x86_64",
    "nvcc": None,
    "ubuntu_drivers": True,
    "runs_build_scripts": True,
}
WINDOWS = {"platform": "win32", "executable": "C:\\Program Files\\python.exe"}


def machine(line="cu121", driver="12.4", gpu="8.9", installed=None, ptx=(), python=None, system=None, **torch):
    code = line and architectures.parse(LINES[line].architectures).machine_code
    build = line and {"line": line, "ptx": ptx, "toolkit": LINES[line].toolkit, "machine_code": code}
    gpus = [{"name": "GPU", "capability": gpu}] if gpu else []
    compiled = ["sm_50", "sm_80", "sm_90", "sm_120"]
    return {
        "python": {"platform": "linux", "executable": "/my env/py", "version": "3.11.7", **(python or {})},
        "system": {**SYSTEM, **(system or {})},
        "wheel": {"installed": installed or [f"fusedops-{line}" if line else "fusedops"], "build": build},
        "driver": driver and {"cuda": driver, "status": 0 if gpu else 100, "gpus": gpus},
        "torch": {"version": "2.0", "cuda": "11.8", "rocm": None, "architectures": compiled, "companions": [], **torch},
    }


@pytest.mark.parametrize(
    "healthy",
    [machine(), machine(None, None, cuda=None), machine(None, None, rocm="6.2"), machine(gpu="12.0", ptx=["9.0"])],
)
def test_no_faults(healthy):
    assert faults.find(healthy) == []


@pytest.mark.parametrize(
    ("broken", "problem", "cure"),
    [
        (machine(driver=None), "No NVIDIA driver", "ubuntu-drivers install"),
        (machine(gpu=None), "finds no GPU", "nvidia-smi"),
        (machine(driver=None, system={"ubuntu_drivers": False}), "No NVIDIA driver", "# Install your distribution's"),
        (machine(driver=None, system={"wsl": True}), "No NVIDIA driver", "in Windows, and none in WSL"),
        (machine(driver=None, system={"container": True}), "No NVIDIA driver", "--gpus all"),
        (machine(gpu=None, system={"hidden_gpus": True}), "finds no GPU", "CUDA_VISIBLE_DEVICES is set"),
        (machine(driver="11.4"), "CUDA 11.4, which is too old for fusedops-cu121", "to a Debian mirror"),
        (machine(driver="11.4", system={"nvcc": "11.8"}), "too old", "'/my env/py' ci/build_wheel.py cu118 --install"),
        (machine("cu130", "13.0", "5.2"), "fusedops-cu130 has no code for the GPU (5.2)", "build_wheel.py cu128"),
        (machine(gpu="12.0"), "has no code for the GPU (12.0)", "build_wheel.py cu128"),
        (machine(driver="11.8", gpu="12.0"), "too old", "ubuntu-drivers install"),
        (
            machine(gpu="13.0", architectures=[]),
            "has no code",
            "env TORCH_CUDA_ARCH_LIST=native '/my env/py' -m pip install .",
        ),
        (machine("cu130", "13.0", "8.7", architectures=["sm_87"], system={"processor": "aarch64"}), "(8.7)", "JetPack"),
        (machine(gpu="5.2", architectures=["sm_75", "compute_90"]), "torch 2.0 has no code", "torch==2.6.0"),
        (machine(gpu="5.2", architectures=["sm_75"], python={"version": "3.14.0"}), "no code", "Python 3.9 to 3.13"),
        (machine(driver="13.0", architectures=["sm_70"]), "torch 2.0 has no code", "--upgrade torch\n"),
        (machine(cuda="13.0"), "torch needs CUDA 13.0", "--upgrade torch==2.9.1"),
        (machine("cu118", "11.4", cuda=None), "CPU-only", "--force-reinstall --upgrade torch==2.0.1"),
        (machine(cuda=None, python={"version": "3.7.16"}), "CPU-only", "torch==1.13.1"),
        (
            machine(version="1.4.0", error="", missing=False, companions=["torchvision"], python={"version": "3.7.9"}),
            "torch 1.4.0 is too old",
            "--upgrade torch==1.13.1 torchvision\n",
        ),
        (machine(cuda=None, python=WINDOWS), "CPU-only", "CUDA 12.4 or older"),
        (machine(driver=None, cuda=None, rocm="6.2"), "ROCm build", "build_wheel.py pure --install"),
        (machine(None), "this wheel has no kernels", "build_wheel.py cu128 --install"),
        (machine(None, system={"runs_build_scripts": False}), "no kernels", "Install conda, or any later Python"),
        (machine(None, python=WINDOWS), "no kernels", "wsl.exe python3 ci/build_wheel.py cu128 --platform windows-x64"),
        (machine(None, python=WINDOWS), "no kernels", 'C:\\"Program Files\\python.exe" -m pip install --no-deps wheel'),
        (machine(installed=["fusedops", "fusedops-cu121"]), "overwrite", "build_wheel.py cu128 --install"),
        (
            machine(error="ModuleNotFoundError", missing=True),
            "torch is not installed",
            "pip install --upgrade torch==2.9.1",
        ),
    ],
)
def test_each_fault_has_one_sentence_and_its_cure(broken, problem, cure):
    (fault,) = faults.find(broken)
    assert problem in fault.problem
    assert cure in fault.cure + "\n"
    assert not re.search(r"&&|\*|pip install.* fusedops", fault.cure)


def test_every_op_is_tried_on_this_machine(capsys):
    status = cli.main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert {row["op"] for row in report["ops"] if row["ok"]} == {
        "bias_act",
        "upfirdn2d",
        "filtered_lrelu",
        "modulated_conv2d",
        "styled_act",
        "layer_norm",
        "group_norm",
        "softmax",
        "multi_tensor",
    }
    assert status == bool(report["faults"])


def test_an_op_that_goes_wrong_is_a_fault():
    report = {
        **machine(sees_gpu=True),
        "ops": [{"op": "bias_act", "dtype": "float16", "device": "cuda:0", "ok": False, "detail": "boom"}],
    }
    (fault,) = faults.from_trials(report)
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


@pytest.mark.parametrize("command", [["scan", "."], ["convert", "G.pkl"], ["bench"]])
def test_a_command_that_needs_torch_gives_no_traceback_without_it(tmp_path, command):
    code = f"import sys, fusedops.cli; sys.modules['torch'] = None; sys.exit(fusedops.cli.main({command}))"
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode in (0, 1, 2)
    assert "Traceback" not in result.stderr


def test_the_trials_reach_the_kernels_for_large_tensors(kernel_device, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        _native,
        "listeners",
        [lambda name, fields: sizes.append((name, max(f.numel() for f in fields if isinstance(f, torch.Tensor))))],
    )
    for name in ("bias_act", "upfirdn2d"):
        assert trials._try(name, kernel_device, torch.float16, "large")["ok"]
    enough = 4096 * _native.processors(torch.empty(0, device=kernel_device))
    assert {name for name, size in sizes if size > enough} == {"bias_act", "upfirdn2d"}


@pytest.mark.parametrize("name", [pytest.param("styled_act", marks=needs_torch(2, 0)), "softmax"])
def test_the_trials_reach_the_backward_kernels(kernel_device, monkeypatch, name):
    launched = set()
    monkeypatch.setattr(_native, "listeners", [lambda kernel, _: launched.add(kernel)])
    assert trials._try(name, kernel_device, torch.float16, "small")["ok"]
    assert launched >= {name, f"{name}_backward"}
