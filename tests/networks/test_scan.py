"""`fusedops scan` says of a network's source what a run then does with it."""

import importlib
import inspect
import itertools
import re

import pytest
import torch

import fusedops
from fusedops._compat import TORCH_VERSION
from fusedops.diagnosis.survey import survey
from fusedops.networks import catalogue
from fusedops.networks.families.stylegan2 import plain
from tests import repositories

SOURCE = inspect.getsource(plain)
LAYER, TO_RGB, BLOCK, NETWORK = "SynthesisLayer", "ToRGBLayer", "SynthesisBlock", "SynthesisNetwork"
ENTRIES = {"MappingNetwork", LAYER, TO_RGB, BLOCK, NETWORK}
ABOVE = {BLOCK, NETWORK}
WIRED = {NETWORK} if TORCH_VERSION < (2, 1) else set()
RGB_FORWARD = "    def forward(self, x: Tensor, w: Tensor, fused_modconv: bool = True)"
# An edit of the source, and the classes that it costs their acceleration.
EDITS = {
    "none": ("", "", set()),
    "a comment": (RGB_FORWARD, f"    # Words.\n{RGB_FORWARD}", set()),
    "a layer": ("pattern * self.noise_strength", "pattern", {LAYER, *ABOVE}),
    "the network": ("first += block.num_conv", "first += int(block.num_conv)", {NETWORK}),
    "the network's wiring": ("first += block.num_conv", "first = block.num_conv - first", WIRED),
    "a child of all": ("self.bias * self.bias_gain", "self.bias", ENTRIES),
    "a callee": ("4 * resample_filter", "3 * resample_filter", {LAYER, TO_RGB, *ABOVE}),
    "a decorator": (RGB_FORWARD, f"    @torch.no_grad()\n{RGB_FORWARD}", {TO_RGB, *ABOVE}),
    "a property": (
        RGB_FORWARD,
        f"    conv_clamp = property(lambda _: 1, lambda *_: None)\n{RGB_FORWARD}",
        {TO_RGB, *ABOVE},
    ),
    "one of torch's layers": ("self.num_ws = 2 *", "self.extra = nn.ReLU(); self.num_ws = 2 *", {NETWORK}),
    "a list of layers": ("self.num_ws = 2 *", "self.extra = nn.ModuleList(); self.num_ws = 2 *", set()),
    "another module of ops": ("bias_act = conv2d_gradfix = ops", "import own_ops as bias_act", ENTRIES),
}
OWN_OPS = """
from fusedops.networks.families.shared.plain_ops import activation_funcs
def bias_act(x, *given, **named):
    return x
"""
_numbers = itertools.count()


def by_a_run(module, device, capsys):
    """Each class is called by itself."""
    mapping, synthesis = module.MappingNetwork(8, 0, 8, 4, 1), module.SynthesisNetwork([8, 8], 8)
    fusedops.accelerate(module.Generator(mapping, synthesis).to(device).requires_grad_(False))
    ws, x = mapping(torch.randn(2, 8, device=device), None), torch.randn(2, 8, 4, 4, device=device)
    synthesis(ws), synthesis.b8(x, None, ws[:, 1:]), synthesis.b4.conv1(x, ws[:, 0]), synthesis.b4.torgb(x, ws[:, 0])
    return set(re.findall(r"(\w+)\.forward of \w+ is accelerated", capsys.readouterr().err))


@pytest.mark.parametrize("edit", EDITS)
def test_scan_and_a_run_agree(edit, tmp_path, monkeypatch, kernel_device, capsys):
    old, new, lost = EDITS[edit]
    name = f"edited_{next(_numbers)}"
    assert old in SOURCE
    repositories.write(tmp_path, {f"{name}.py": SOURCE.replace(old, new), "own_ops.py": OWN_OPS})
    entries = {entry["name"].partition(".")[0]: entry for entry in survey(tmp_path)["networks"]}
    assert {name for name in ENTRIES if entries.get(name, {}).get("accelerated")} == ENTRIES - lost
    assert all(bool(entry["reason"]) != entry["accelerated"] for entry in entries.values())
    assert entries.keys() >= ENTRIES
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FUSEDOPS_LOG", "1")
    assert by_a_run(importlib.import_module(name), kernel_device, capsys) == ENTRIES - lost


def test_nothing_counts_as_accelerated_where_nothing_is(tmp_path):
    edited = SOURCE.replace("self.bias * self.bias_gain", "self.bias").replace("4 * resample_filter", "resample_filter")
    repositories.write(tmp_path, {"network.py": edited.replace("self.act_gain * gain", "gain")})
    entries = survey(tmp_path)["networks"]
    assert len(entries) > 10
    assert not any(entry["accelerated"] for entry in entries)


def test_digests_switches_and_coincidences(tmp_path, monkeypatch):
    other = "import torch\nclass Generator(torch.nn.Module):\n    def forward(self): pass"
    repositories.write(tmp_path, {"network.py": SOURCE, "other.py": other})
    monkeypatch.setenv("FUSEDOPS_ACCELERATE_TRAINING", "0")
    entries = survey(tmp_path)["networks"]
    assert {entry["file"] for entry in entries} == {"network.py"}
    assert all((entry["name"], entry["digest"]) in catalogue.load().methods for entry in entries)
    waiting = [entry["name"] for entry in entries if "training" in entry["reason"].lower()]
    assert waiting == ["DiscriminatorBlock.forward", "Discriminator.forward"]


def test_none_of_a_networks_code_runs(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    hooks = "".join(f"def {name}(*_, **__): {trap}\n" for name in ("__getattr__", "__dir__", "decorate"))
    methods = "".join(
        f"    def {name}(*_, x={trap}): {trap}\n" for name in ("__init_subclass__", "__init__", "__call__")
    )
    base = f"import torch\n{hooks}{trap}\n@decorate\nclass Base(torch.nn.Module):\n{methods}"
    derived = SOURCE.replace("(nn.Module)", "(base.Base)").replace(
        "import math", "import math, base\nfrom base import x"
    )
    repositories.write(tmp_path, {"base.py": base, "network.py": derived})
    assert survey(tmp_path)["networks"]
    assert not (tmp_path / "ran").exists()
