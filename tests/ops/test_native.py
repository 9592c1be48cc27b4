"""When the kernels cannot run, the user is told why, once."""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fusedops
from fusedops import _build_info, _native
from fusedops.ops import routes

CUDA_TENSOR = SimpleNamespace(is_cuda=True, get_device=lambda: 0)
CU121 = _build_info.BuildInfo("cu121", "12.1.105", ["5.0", "9.0"], ["9.0"])


@pytest.fixture
def pretend(monkeypatch):
    def install(info, binary):
        monkeypatch.setattr(_native, "_binary", None)
        monkeypatch.setattr(_native, "_gpus", {})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=13))
        monkeypatch.setattr(_native, "adopt", lambda module: monkeypatch.setattr(_native, "_binary", module))
        monkeypatch.setattr(_build_info, "read", lambda: info)
        monkeypatch.setitem(sys.modules, "fusedops._C", binary)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (3, 7))

    return install


def binary(failure, driver):
    return SimpleNamespace(probe=lambda _: (failure, 75), driver_version=lambda: driver)


@pytest.mark.parametrize(
    ("info", "module", "message"),
    [
        (None, None, "pure-Python wheel.*fusedops doctor"),
        (CU121, None, "does not load.*fusedops doctor"),
        (CU121, binary("insufficient driver", 11040), r"supports CUDA 11\.4.*12\.1\.105.*Update the driver"),
        (CU121, binary("no kernel image", 12020), r"capability 3\.7.*code for 5\.0, 9\.0.*TORCH_CUDA_ARCH_LIST=3\.7"),
    ],
)
def test_the_fallback_warns_once_or_raises(pretend, monkeypatch, info, module, message):
    pretend(info, module)
    with pytest.raises(RuntimeError, match=message):
        routes.report(routes.route([CUDA_TENSOR], in_operator=True))
    monkeypatch.delenv("FUSEDOPS_STRICT")
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert {routes.report(routes.route([CUDA_TENSOR], in_operator=True)) for _ in range(3)} == {
            routes.Way.REFERENCE
        }
    assert len(caught) == 1


def test_a_working_gpu_is_served(pretend):
    pretend(CU121, binary(None, 12020))
    assert _native.serves(CUDA_TENSOR)
    assert not _native.has_tensor_cores(CUDA_TENSOR)


@pytest.mark.skipif(_build_info.read() is None or torch.cuda.is_available(), reason="needs the binary and no GPU")
def test_the_real_binary_reports_a_missing_gpu_without_crashing():
    from fusedops import _C

    assert isinstance(_C.probe(99)[0], str)
    with pytest.raises(IndexError):
        _C.bias_act(0, 0)


@pytest.mark.skipif("FUSEDOPS_TEST_WHEEL" not in os.environ, reason="not run through ci/run_tests.py")
def test_the_installed_wheel_is_what_is_tested():
    assert Path(sys.prefix).resolve() in Path(fusedops.__file__).resolve().parents


def test_every_public_name_loads():
    assert all(getattr(fusedops, name) is not None and name in dir(fusedops) for name in fusedops.__all__)
    with pytest.raises(AttributeError, match="no attribute 'bias'"):
        _ = fusedops.bias
