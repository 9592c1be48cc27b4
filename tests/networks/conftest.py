import copy
import functools

import pytest
import torch

import fusedops
from fusedops import _native
from fusedops.networks import graphs, patching
from tests.networks import families


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        real = metafunc.config.getoption("--family")
        metafunc.parametrize("family", [real] if real else families.NAMES)


@pytest.fixture(autouse=True)
def _afresh(monkeypatch, fused_without_tf32):
    monkeypatch.setattr(graphs, "_devices", {})


@pytest.fixture
def build(request, monkeypatch, family):
    """Makes a network that runs as written, and a copy that is accelerated."""

    def pair(device, half=False, make=families.build):
        plain = make(family, bool(request.config.getoption("--family")), device, half)
        monkeypatch.setattr(patching, "_everywhere", False)  # A real network is imported under the drop-in.
        return plain, fusedops.accelerate(copy.deepcopy(plain))

    return pair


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
