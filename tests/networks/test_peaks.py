"""At their peak, an accelerated step's tensors take no more memory than those of the code as written."""

import copy
import json

import pytest
import torch

import fusedops
from fusedops._compat import TORCH_VERSION
from fusedops.networks import comparison, offloading, oracle
from fusedops.networks.families.ncsnpp import plain as ncsnpp
from fusedops.networks.families.rosinality import plain as rosinality
from fusedops.networks.families.shared import plain_ops
from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.state import learned
from tests.networks import actions, diffusion, sides

pytestmark = [
    pytest.mark.skipif(TORCH_VERSION < (2, 0), reason="training is accelerated only from torch 2.0"),
    pytest.mark.parametrize("kernel_device", [pytest.param("host", marks=pytest.mark.host)], indirect=True),
]
each_gan = pytest.mark.parametrize("name", ["stylegan2", "rosinality"])
# The widths and the batch. As in real networks, either the activations or the weights take most of the memory.
# In the narrow one, the images count too.
SIZES = {"activations": ([32, 32, 32, 32], 2), "weights": ([128, 128, 128], 4), "narrow": ([16, 16, 16, 8, 8], 2)}
each_size = pytest.mark.parametrize("size", SIZES)


@pytest.fixture
def programs(name, size, kernel_device, monkeypatch):
    """As written and accelerated. The reference ops keep more than the authors' kernels do, and would be too easy."""
    monkeypatch.setattr(plain_ops, "IMPL", "cuda")
    monkeypatch.setattr(actions.Program, "see", lambda *_: None)
    widths, _ = SIZES[size]
    if name == "rosinality":
        plain = rosinality.Generator(widths, 16, 1), rosinality.Discriminator(widths)
    else:
        synthesis = stylegan2.SynthesisNetwork(widths, 16, clamp=256)
        mapping = stylegan2.MappingNetwork(16, 0, 16, synthesis.num_ws, 1)
        plain = stylegan2.Generator(mapping, synthesis), stylegan2.Discriminator(widths, clamp=256)
    fast = [fusedops.accelerate(copy.deepcopy(network)) for network in plain]
    return actions.Program(*plain), actions.Program(*fast)


ON_THE_HOST = "what a GPU would not hold"


@pytest.fixture
def checked_apart(checked, monkeypatch):
    """Marks what a check keeps on the host."""
    for owner, name in [(offloading, "to_host"), (comparison, "sampled"), (comparison, "difference")]:
        monkeypatch.setattr(owner, name, torch.profiler.record_function(ON_THE_HOST)(getattr(owner, name)))
    monkeypatch.setattr(oracle, "_SPARE", 1 << 17)  # About the share that it is of a real network's peak.


def peak_bytes(events):
    """Nothing counts while a convolution runs: the CPU's takes a workspace that depends on the processor."""

    def is_within(change, spans):
        return any(span["ts"] <= change["ts"] <= span["ts"] + span["dur"] for span in spans)

    convolutions = [e for e in events if e["name"].startswith("aten::convolution")]
    on_the_host = [e for e in events if e["name"] == ON_THE_HOST]
    live, peak = {}, 0
    for change in sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"]):
        address, size = change["args"]["Addr"], change["args"]["Bytes"]
        if size < 0:
            live.pop(address, None)
        elif not is_within(change, on_the_host):
            live[address] = size
        total = sum(live.values())
        if total > peak and not is_within(change, convolutions):
            peak = total
    return peak


def assert_no_higher_peak(programs, tmp_path, step, *arguments):
    peaks, trace = [], tmp_path / "trace.json"
    for program in programs:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            step(program, *arguments)
        profile.export_chrome_trace(str(trace))
        peaks.append(peak_bytes(json.loads(trace.read_text())["traceEvents"]))
    written, accelerated = peaks
    assert 0 < accelerated <= written


def train(program, size, loss_of):
    widths, batch = SIZES[size]
    side = 2 << len(widths)
    sides.train(program, (batch, 3, side, side), batch, loss_of, None, 0, sides.backward)


@each_gan
@each_size
def test_generation(programs, size, tmp_path):
    assert_no_higher_peak(programs, tmp_path, sides.generate, SIZES[size][1], True, 1, "no_grad")


@each_gan
@each_size
@pytest.mark.parametrize("loss_of", sides.LOSSES)
def test_a_training_step(programs, size, tmp_path, loss_of):
    assert_no_higher_peak(programs, tmp_path, train, size, loss_of)


@each_gan
@each_size
def test_a_gradient_step_with_a_hook_on_each_affine_layer(programs, size, tmp_path):
    for program in programs:
        for path, module in program.generator.named_modules():
            if path.endswith(("affine", "modulation")):
                module.register_forward_hook(lambda *_: None)
    assert_no_higher_peak(programs, tmp_path, train, size, sides.projection_loss)


@each_gan
@pytest.mark.parametrize("size", ["activations", "narrow"])
@pytest.mark.parametrize("loss_of", sides.LOSSES)
def test_a_training_step_with_its_checks(programs, size, tmp_path, loss_of, checked_apart):
    assert_no_higher_peak(programs, tmp_path, train, size, loss_of)
    assert all(schedule.has_passed for similar in learned.similars.values() for schedule in similar.schedules.values())


@pytest.mark.skipif(TORCH_VERSION < (2, 1), reason="its gradients are fused from torch 2.1")
@pytest.mark.parametrize("batch", [7, 8])
@pytest.mark.parametrize("job", ["sampling", "guidance", "training"])
def test_ncsnpp_with_its_checks(kernel_device, tmp_path, checked_apart, job, batch):
    plain = diffusion.disturb(ncsnpp.NCSNpp(ncsnpp.Options([16, 16], 32, attn_resolutions=(16,))))
    plain.train(job == "training").requires_grad_(job == "training")

    def step(network):
        y = network(torch.randn(batch, 3, 32, 32, requires_grad=job == "guidance"), torch.rand(batch) + 0.5)
        if y.requires_grad:
            y.square().mean().backward()

    assert_no_higher_peak([plain, fusedops.accelerate(copy.deepcopy(plain))], tmp_path, step)
    schedules = [schedule for similar in learned.similars.values() for schedule in similar.schedules.values()]
    assert [schedule.has_passed for schedule in schedules] == [True] * (1 if job == "sampling" else 2)
