"""The generator in a .pkl of NVIDIA's TensorFlow repositories, stylegan2 and stylegan2-ada."""

from __future__ import annotations

import re
from typing import Any, Iterator

import torch
from torch import Tensor

from fusedops.checkpoints import CheckpointError, assembly
from fusedops.checkpoints.unpickling import Array, TensorFlowNetwork
from fusedops.networks.families.stylegan2.plain import Generator

# Options that the variables' shapes show, that only bear on training, or that each call chooses.
_FREE_OPTIONS = re.compile(
    r"(d?latent|label)_size|resolution|num_channels|fmap_\w+|mapping_(layers|fmaps|func)|label_fmaps|architecture"
    r"|res_log2|truncation_\w+|style_mixing_prob|structure|conditioning|fused_modconv|(w|dlatent)_avg_beta"
    r"|randomize_noise|synthesis_func|impl|mapping_lrmul|conv_clamp|num_fp16_res"
)
# Options that must have these values. The last two are from forks for oblong images.
_USUAL_OPTIONS = {
    **{"nonlinearity": "lrelu", "mapping_nonlinearity": "lrelu", "resample_kernel": [1, 3, 3, 1], "use_noise": True},
    **{"normalize_latents": True, "dtype": "float32", "min_h": 4, "min_w": 4},
}
_LAYERS = {"Conv": "conv1", "Conv0_up": "conv0", "Conv1": "conv1", "ToRGB": "torgb", "Skip": "skip"}
_IN_ITS_REPOSITORY = "It runs only in the repository that made it, on TensorFlow 1."


def _variables(network: TensorFlowNetwork, scope: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in network.state["variables"]:
        yield scope + name, value.tensor() if isinstance(value, Array) else torch.tensor(value)
    for name, component in network.state.get("components", {}).items():
        yield from _variables(component, f"{scope}{name}/")


def _check_options(options: dict[str, Any], resolution: int) -> None:
    usual = {**_USUAL_OPTIONS, "resolution_h": resolution, "resolution_w": resolution}
    for name, value in options.items():
        given = list(value) if isinstance(value, tuple) else value
        if not _FREE_OPTIONS.fullmatch(name) and (name not in usual or given != usual[name]):
            raise CheckpointError(f"has the option {name}={value!r}, which fusedops lacks. {_IN_ITS_REPOSITORY}")


def _of_a_layer(layer: str, name: str, value: Tensor) -> tuple[str, Tensor]:
    """TensorFlow's weights are [height, width, I, O], and it flips those of a layer that goes up."""
    if name == "weight":
        return name, (value.flip(0, 1) if layer in ("Conv0_up", "Skip") else value).permute(3, 2, 0, 1)
    if name == "mod_weight":
        return "affine.weight", value.t()
    return ("affine.bias", value + 1) if name == "mod_bias" else (name, value)


def _renamed(name: str, value: Tensor) -> tuple[str, Tensor]:
    """As NVIDIA's PyTorch networks have it."""
    dense = re.fullmatch(r"mapping/(?:Dense(\d+)|LabelEmbed)/(weight|bias)", name)
    layer = re.fullmatch(rf"synthesis/(\d+)x\1/({'|'.join(_LAYERS)})/(\w+)", name)
    noise = re.fullmatch(r"synthesis/noise(\d+)", name)
    if dense:
        return f"mapping.{f'fc{dense[1]}' if dense[1] else 'embed'}.{dense[2]}", value.t()
    if layer:
        own_name, tensor = _of_a_layer(layer[2], layer[3], value)
        return f"synthesis.b{layer[1]}.{_LAYERS[layer[2]]}.{own_name}", tensor
    if noise:
        block, is_second = divmod(int(noise[1]) + 1, 2)
        return f"synthesis.b{4 << block}.conv{is_second}.noise_const", value[0, 0]
    if name == "synthesis/4x4/Const/const":
        return "synthesis.b4.const", value[0]
    if name == "dlatent_avg":
        return "mapping.w_avg", value
    raise CheckpointError(f"has the variable {name}, so it is not a StyleGAN2 that fusedops has. {_IN_ITS_REPOSITORY}")


def generator(network: TensorFlowNetwork) -> Generator:
    variables, options = dict(_variables(network)), network.state["static_kwargs"]
    resolution = max(map(int, re.findall(r"synthesis/(\d+)x", " ".join(variables))), default=0)
    _check_options(options, resolution)
    tensors = {}
    for name, value in variables.items():
        # A network that grew progressively has a toRGB for each level of detail, and ends at level 0.
        if name.rpartition("/")[2] == "lod":
            if value != 0:
                raise CheckpointError(f"had not finished growing: its lod is {float(value)}. {_IN_ITS_REPOSITORY}")
        elif not re.search(r"ToRGB_lod[1-9]", name):
            key, tensor = _renamed(name.replace("ToRGB_lod0", f"{resolution}x{resolution}/ToRGB"), value)
            tensors[key] = tensor
    numbers = options.get("mapping_lrmul", 0.01), options.get("conv_clamp"), options.get("num_fp16_res") or 0
    return assembly.generator(tensors, assembly.Settings(*numbers))
