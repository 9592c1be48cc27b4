import copy
import functools
import gc
import importlib.util
import inspect
import sys
import threading
import types

import pytest
import torch

import fusedops
from fusedops import _native
from fusedops.graphs import cuda, slots, threads
from fusedops.networks import calls, patching, repeats
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned, scope
from tests.host import graphs as host_graphs
from tests.networks import diffusion, families


def pytest_generate_tests(metafunc):
    real = metafunc.config.getoption("--family")
    if "family" in metafunc.fixturenames:
        also = getattr(metafunc.module, "FURTHER_FAMILIES", ())
        is_left_out = real in diffusion.REAL and real not in also
        metafunc.parametrize("family", [real] * (not is_left_out) if real else [*families.NAMES, *also])
    is_chosen = any(mark.args[0] == "denoiser" for mark in metafunc.definition.iter_markers("parametrize"))
    if "denoiser" in metafunc.fixturenames and not is_chosen:
        metafunc.parametrize("denoiser", list(diffusion.MINIATURES))


@pytest.fixture
def forget(monkeypatch):
    """Makes fusedops forget every call that it has seen."""

    def afresh():
        slots.free_all()
        monkeypatch.setattr(slots, "_slots", {})
        distrusted = set(learned.distrusted)
        learned.forget()
        assert not distrusted  # An error in our code also ends with the author's results.

    return afresh


@pytest.fixture(autouse=True)
def _afresh(request, monkeypatch, forget, fused_without_tf32):
    """The checks would hide a fault from a test, so they are off unless it asks for `checked`."""
    monkeypatch.setenv("FUSEDOPS_CHECKS", "0")
    families.make_plain_ops_a_judge(monkeypatch)
    if "as_by_default" not in request.fixturenames:  # The tests' calls are small, and many would run as written.
        monkeypatch.setattr(Plan, "needs_less_than", lambda *_: False)
        monkeypatch.setattr(patching, "_LEAST_FOR_A_BARE_CONVOLUTION", 0)
        if not repeats.ARE_SUPPORTED:
            monkeypatch.setattr(calls, "_LEAST_WITHOUT_A_TAPE", 0)
    forget()
    yield
    forget()


@pytest.fixture(autouse=True)
def _without_earlier_threads(monkeypatch):
    """A library that an earlier test used may have left a thread behind, which would prevent every capture."""
    earlier = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]

    def frames():
        left = {thread.ident for thread in earlier if thread.is_alive()}
        return {ident: frame for ident, frame in sys._current_frames().items() if ident not in left}

    monkeypatch.setattr(threads, "sys", types.SimpleNamespace(_current_frames=frames))


@pytest.fixture(autouse=True)
def _without_earlier_streams(_afresh):
    """So would a workspace of cuBLAS that an earlier test's own stream or graph has left."""
    if cuda.IS_SUPPORTED and torch.cuda.is_initialized() and not cuda.can_free_cublas_workspaces():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


@pytest.fixture
def bytes_in_pools():
    torch.cuda.empty_cache()
    return lambda: sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0))


@pytest.fixture
def as_by_default():
    """Calls that are too small to gain run as written."""


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.delenv("FUSEDOPS_CHECKS")


@pytest.fixture
def with_graphs(monkeypatch, kernel_device):
    if not cuda.IS_SUPPORTED:
        pytest.skip("graphs need torch 2.3")
    if kernel_device.type == "cpu":
        host_graphs.install(monkeypatch)


@pytest.fixture
def build(request, monkeypatch, family):
    """Makes a network that runs as written, and a copy that is accelerated."""

    def pair(device, half=False, make=families.build):
        plain = make(family, bool(request.config.getoption("--family")), device, half)
        monkeypatch.setattr(scope, "is_everything", False)  # A real network is imported under the drop-in.
        return plain, fusedops.accelerate(copy.deepcopy(plain))

    return pair


@pytest.fixture
def edited(tmp_path, monkeypatch, kernel_device):
    """Makes a network from edited source, and a copy of it that is accelerated."""

    def make(edits, home=families.rosinality):
        source = inspect.getsource(home)
        for old, new in edits.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "fork.py").write_text(source)
        spec = importlib.util.spec_from_file_location("fork", tmp_path / "fork.py")
        monkeypatch.setitem(sys.modules, "fork", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["fork"])
        family = home.__name__.split(".")[-2]
        monkeypatch.setattr(families, family, sys.modules["fork"])
        monkeypatch.setattr(scope, "is_everything", False)
        plain = families.build(family.replace("3", "3-t"), False, kernel_device)
        return plain, fusedops.accelerate(copy.deepcopy(plain))

    return make


@pytest.fixture
def denoisers(request, monkeypatch, denoiser, kernel_device):
    """An NCSN++ that runs as written, and a copy that is accelerated."""
    checkout = request.config.getoption("--family")
    if checkout and denoiser not in diffusion.REAL.get(checkout, ()):
        pytest.skip(f"{checkout} has no such network")
    plain = diffusion.build(denoiser, checkout, kernel_device)
    monkeypatch.setattr(scope, "is_everything", False)
    return plain, fusedops.accelerate(copy.deepcopy(plain))


@pytest.fixture
def is_real_on_cpu(request, kernel_device):
    """The authors' code then takes its reference ops, and stylegan3's uses no float16."""
    return bool(request.config.getoption("--family")) and kernel_device.type == "cpu"


@pytest.fixture
def pair(build, kernel_device):
    return build(kernel_device)


@pytest.fixture
def gans(build, kernel_device):
    """Makes a generator with its discriminator, as written and accelerated, and a batch of latents and images."""

    def make(half=False, batch=4):
        generators, discriminators = (
            build(kernel_device, half),
            build(kernel_device, half, families.build_discriminator),
        )
        z = families.latents(generators[0], batch)
        data = z, torch.randn_like(families.draw(generators[0], z))
        return (*([g.train(), d.train()] for g, d in zip(generators, discriminators)), data)

    return make


@pytest.fixture
def launches(monkeypatch):
    """Calls a function, and gives the names of our kernels that it launches."""

    def during(function, *arguments, **options):
        names = []
        with monkeypatch.context() as patch:
            patch.setattr(_native, "listeners", [lambda name, _: names.append(name)])
            functools.partial(function, *arguments, **options)()
        return names

    return during
