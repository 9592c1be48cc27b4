"""Writes our plain networks in the formats of the repositories. tests/upstream has the files that those write."""

import ast
import contextlib
import inspect
import math
import pickle
import sys
import types
from unittest import mock

import numpy as np

from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.families.stylegan3 import plain as stylegan3
from tests.networks import families


@contextlib.contextmanager
def _named(module, name):
    """Gives a class that pickles under this name."""
    parts = module.split(".")
    modules = {".".join(parts[:count]): types.ModuleType("made") for count in range(1, len(parts) + 1)}
    kind = type(name, (), {"__module__": module})
    setattr(modules[module], name, kind)
    with mock.patch.dict(sys.modules, modules):
        yield kind


def source_of(module):
    """Only its classes and functions, without the annotations of attributes."""
    lines = inspect.getsource(module).splitlines(keepends=True)
    statements = [node for node in ast.parse("".join(lines)).body if isinstance(node, ast.Assign)]
    statements += [m for node in ast.parse("".join(lines)).body for m in getattr(node, "body", ())]
    dropped = {node.lineno for node in statements if isinstance(node, ast.AnnAssign) or node.col_offset == 0}
    kept = "".join(line for number, line in enumerate(lines, 1) if number not in dropped and " import " not in line)
    return kept.replace("(NamedTuple):", ": pass").replace("import", "from __future__ import annotations #", 1)


def persistent(network, edit=("", ""), protocol=4):
    sources = {module.__name__: source_of(module).replace(*edit) for module in (stylegan2, stylegan3)}
    with _named("torch_utils.persistence", "_reconstruct_persistent_obj") as rebuild:

        class Pickled:
            def __init__(self, module):
                self.module = module

            def __reduce__(self):
                kind, state = type(self.module), dict(vars(self.module))
                state["_modules"] = {name: Pickled(child) for name, child in state["_modules"].items()}
                state.update({name: np.asarray(state[name]) for name in ("size", "in_size") if name in state})
                state.update({name: np.float64(value) for name, value in state.items() if type(value) is float})
                meta = {"class_name": kind.__name__, "module_src": sources[kind.__module__], "state": state}
                return rebuild, (meta,)

        return pickle.dumps({"G": None, "G_ema": Pickled(network), "training_set_kwargs": {"path": "data"}}, protocol)


def stylegan2_generator(architecture="skip", c_dim=0, clamp=None):
    synthesis = stylegan2.SynthesisNetwork([12, 8, 5], 16, 3, architecture, clamp)
    return families.disturb(stylegan2.Generator(stylegan2.MappingNetwork(16, c_dim, 16, 6, 2), synthesis))


def _tensorflow_variables(network):
    variables = {"G_mapping": {}, "G_synthesis": {"4x4/Const/const": network.synthesis.b4.const[None]}}
    for name, layer in network.mapping.named_children():
        scope = "LabelEmbed" if name == "embed" else name.replace("fc", "Dense")
        variables["G_mapping"].update({f"{scope}/weight": layer.weight.t(), f"{scope}/bias": layer.bias})
    for block in network.synthesis.children():
        side, own = block.resolution, variables["G_synthesis"]
        scopes = {"conv0": "Conv0_up", "conv1": "Conv1" if side > 4 else "Conv", "torgb": "ToRGB", "skip": "Skip"}
        for name, layer in block.named_children():
            scope, weight = f"{side}x{side}/{scopes[name]}", layer.weight.permute(2, 3, 1, 0)
            own[f"{scope}/weight"] = weight.flip(0, 1) if name == "conv0" else weight
            if name != "skip":
                own[f"{scope}/bias"] = layer.bias
                own[f"{scope}/mod_weight"], own[f"{scope}/mod_bias"] = layer.affine.weight.t(), layer.affine.bias - 1
            if name.startswith("conv"):
                own[f"{scope}/noise_strength"] = layer.noise_strength
                own[f"noise{2 * int(math.log2(side)) - 5 + (name == 'conv1')}"] = layer.noise_const[None, None]
    return variables


def tensorflow(network, rename=("", ""), lod=0, **options):
    with _named("dnnlib.tflib.network", "Network") as kind:

        def make(name, variables, components):
            made = kind()
            listed = [(key.replace(*rename), value.numpy()) for key, value in variables.items()]
            listed += [("lod", np.float32(lod))] * (name == "Gs")
            vars(made).update(version=4, name=name, static_kwargs=options, components=components, variables=listed)
            return made

        parts = {name[2:]: make(name, each, {}) for name, each in _tensorflow_variables(network).items()}
        generator = make("Gs", {"dlatent_avg": network.mapping.w_avg}, parts)
        return pickle.dumps((generator, generator, generator), 4)
