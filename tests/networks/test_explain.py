"""`fusedops.explain`, and the line at a network's first call."""

import importlib
import inspect
import itertools

import pytest
import torch

import fusedops
from fusedops.networks.families.stylegan2 import plain
from fusedops.networks.state import scope
from fusedops.ops import modulated_conv2d
from tests.helpers import needs_torch

SOURCE = inspect.getsource(plain)
NETWORK, DENSE = (
    ("first += block.num_conv", "first += int(block.num_conv)"),
    ("self.bias * self.bias_gain", "self.bias"),
)
_numbers = itertools.count()


@pytest.fixture
def make(tmp_path, monkeypatch, kernel_device):
    monkeypatch.syspath_prepend(tmp_path)

    def generator(*edit):
        name = f"fork_{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text(SOURCE.replace(*edit) if edit else SOURCE)
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        monkeypatch.setattr(scope, "is_everything", False)  # Under the drop-in, that import has set it.
        network = module.Generator(module.MappingNetwork(8, 0, 8, 6, 1), module.SynthesisNetwork([8, 8, 8], 8))
        return network.to(kernel_device).requires_grad_(False)

    return generator


@pytest.fixture
def after(capsys, kernel_device):
    """What some calls print, and then what `explain` does."""

    def outputs(network, calls):
        for _ in range(calls):
            network(torch.randn(2, 8, device=kernel_device))
        said = capsys.readouterr().err.splitlines()
        fusedops.explain(network)
        return said, capsys.readouterr().out

    return outputs


def line_of(text):
    """Of the `def` above it."""
    return SOURCE[: SOURCE.rindex("def ", 0, SOURCE.index(text))].count("\n") + 1


@pytest.mark.usefixtures("with_graphs")
def test_a_known_network_before_and_after_its_calls(make, after):
    network = make()
    assert "has not been given to fusedops.accelerate" in after(network, 0)[1]
    assert "SynthesisNetwork is known, and has not been called" in after(fusedops.accelerate(network), 0)[1]
    (said,), text = after(network, 1)
    assert said == f"fusedops: SynthesisNetwork of {type(network).__module__} is wholly accelerated."
    assert "has no CUDA graph: it has not been repeated often enough" in text
    assert after(network, 3) == (
        [],
        "Generator is wholly accelerated.\n"
        "  MappingNetwork is fused, and replayed as a CUDA graph.\n"
        "  SynthesisNetwork is fused, and replayed as a CUDA graph.\n",
    )


@needs_torch(2, 1)
def test_a_fork_with_its_own_network(make, after):
    network = fusedops.accelerate(make(*NETWORK))
    (said,), text = after(network, 3)
    assert "is partly accelerated: SynthesisNetwork runs as written: it differs" in said
    assert f"{type(network).__module__}.py:{line_of(NETWORK[0])})" in text
    assert "    SynthesisBlock is fused, and repeated from a tape. So do 2 more.\n" in text
    assert "__call__" not in vars(type(network.synthesis))


def test_a_fork_that_gains_nothing(make, after):
    (said,), text = after(fusedops.accelerate(make(*DENSE)), 2)
    assert "is not accelerated at all" in said
    assert "its layer FullyConnectedLayer is unknown" in text
    assert f".py:{line_of(DENSE[0])})" in text


def test_hooks_switches_and_steps_that_decline(make, after, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_QUIET", "1")
    network = fusedops.accelerate(make())
    with fusedops.as_written():
        assert "within fusedops.as_written()" in after(network, 0)[1]
    handle = network.synthesis.b4.register_forward_hook(lambda *_: None)
    assert "has a hook" in after(network, 0)[1]
    handle.remove()
    monkeypatch.setattr(modulated_conv2d, "has_tensor_cores", lambda *_: False)
    said, text = after(network, 1)
    assert said == []
    assert "is partly accelerated" in text
    assert "SynthesisLayer.forward runs as written: its convolution cannot use tensor cores" in text


def test_any_other_network(capsys):
    fusedops.explain(torch.nn.Sequential(torch.nn.ReLU()))
    assert "None of its layers is of a family" in capsys.readouterr().out
    with pytest.raises(TypeError, match=r"explain needs a torch\.nn\.Module, got str"):
        fusedops.explain("network.pkl")
