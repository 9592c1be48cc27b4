import importlib.util
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedops import _log, _native
from fusedops.dropin import sources
from fusedops.ops import modulated_conv2d, replay
from tests import host, repositories

pytest.register_assert_rewrite("tests.helpers")

# The build scripts need the tools of ci/requirements.txt, which only the "current" environment has.
_WITH_TOOLS = ["tooling", "windows", "upstream/test_first_users.py"]
collect_ignore = [] if sys.platform == "linux" and importlib.util.find_spec("cibuildwheel") else _WITH_TOOLS


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail instead of skipping if there is no GPU")
    parser.addoption("--checkouts", metavar="DIR", help="a folder of upstream repositories, for tests/upstream")
    parser.addoption("--family", help="run tests/networks on the real network of the checkout in this folder")
    parser.addoption("--torch-minors", action="store_true", help="compare lean headers with those of every torch")
    parser.addoption("--examples", type=int, default=150, help="for each property test")


def pytest_configure(config):
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, max_examples=config.getoption("--examples"), **quiet)
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        if config.getoption("--require-gpu"):
            raise pytest.UsageError("--require-gpu was given, but torch sees no GPU")
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _reproducible(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_log, "_logger", None)  # It says each thing once.
    replay.forget()  # Its plans know nothing of what another test has patched.
    monkeypatch.setenv("FUSEDOPS_STRICT", "1")  # A GPU test must not pass on the fallback.
    monkeypatch.delenv("FUSEDOPS_QUIET", raising=False)  # Some tests read the line that it silences.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="session")
def machine():
    if sys.platform != "linux":
        pytest.skip("the host stand-in needs Linux and g++")
    return host.Machine(host.build())


def _select(request, monkeypatch):
    if request.param == "host":
        request.getfixturevalue("machine").install(monkeypatch)
    return torch.device("cuda" if request.param == "gpu" else "cpu")


_KERNELS = [pytest.param("host", marks=pytest.mark.host), pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=["reference", *_KERNELS])
def device(request, monkeypatch):
    """Runs a test on plain PyTorch, on the kernels compiled for the host, and on the GPU."""
    return _select(request, monkeypatch)


@pytest.fixture(params=_KERNELS)
def kernel_device(request, monkeypatch):
    return _select(request, monkeypatch)


@pytest.fixture
def nothing_is_small(request, monkeypatch):
    """Tensors of a test's size would otherwise all go to the kernels for small ones."""
    for name in {"device", "kernel_device"} & set(request.fixturenames):
        request.getfixturevalue(name)
    monkeypatch.setattr(_native, "processors", lambda x: 0)


@pytest.fixture
def fused_without_tf32(monkeypatch):
    """Float32 convolutions are fused only if they may use TF32, whose rounding would hide small faults."""
    monkeypatch.setattr(modulated_conv2d, "tf32_switches", lambda: (True, False))


@pytest.fixture
def known_sources(monkeypatch):
    """Makes this process recognise the sources of tests/repositories.py."""
    copies = [known._replace(sources=dict(known.sources), headers=dict(known.headers)) for known in sources.EXTENSIONS]
    monkeypatch.setattr(sources, "EXTENSIONS", copies)
    exec(repositories.REGISTER, {})
