"""At their peak, an accelerated step's tensors take no more memory than those of the code as written."""

import copy
import itertools
import json

import pytest
import torch

import fusedops
from fusedops._compat import TORCH_VERSION
from fusedops.networks.families.rosinality import plain as rosinality
from fusedops.networks.families.shared import plain_ops
from fusedops.networks.families.stylegan2 import plain as stylegan2
from tests.networks import actions, sides

pytestmark = [
    pytest.mark.skipif(TORCH_VERSION < (2, 0), reason="training is accelerated only from torch 2.0"),
    pytest.mark.parametrize("kernel_device", [pytest.param("host", marks=pytest.mark.host)], indirect=True),
    pytest.mark.parametrize("name", ["stylegan2", "rosinality"]),
    pytest.mark.parametrize("size", ["activations", "weights", "narrow"]),
]
# The widths and the batch. As in real networks, either the activations or the weights take most of the memory.
# In the narrow one, the images count too.
SIZES = {"activations": ([32, 32, 32, 32], 2), "weights": ([128, 128, 128], 4), "narrow": ([16, 16, 16, 8, 8], 2)}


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


def peak_bytes(events):
    """Nothing counts while a convolution runs: the CPU's takes a workspace that depends on the processor."""
    convolutions = [(e["ts"], e["ts"] + e["dur"]) for e in events if e["name"].startswith("aten::convolution")]
    changes = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    totals = itertools.accumulate(change["args"]["Bytes"] for change in changes)
    return max(
        total
        for change, total in zip(changes, totals)
        if not any(start <= change["ts"] <= end for start, end in convolutions)
    )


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


def test_generation(programs, size, tmp_path):
    assert_no_higher_peak(programs, tmp_path, sides.generate, SIZES[size][1], True, 1, "no_grad")


@pytest.mark.parametrize("loss_of", sides.LOSSES)
def test_a_training_step(request, programs, size, tmp_path, loss_of):
    if size == "narrow" and loss_of is sides.path_length_loss:
        reason = "with 8 channels, path length peaks up to 9% above the code as written"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert_no_higher_peak(programs, tmp_path, train, size, loss_of)


def test_a_gradient_step_with_a_hook_on_each_affine_layer(programs, size, tmp_path):
    for program in programs:
        for path, module in program.generator.named_modules():
            if path.endswith(("affine", "modulation")):
                module.register_forward_hook(lambda *_: None)
    assert_no_higher_peak(programs, tmp_path, train, size, sides.projection_loss)
