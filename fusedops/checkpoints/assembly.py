"""Makes a plain StyleGAN2 to fit the tensors of a file that has no source that we could read."""

from __future__ import annotations

import itertools
from typing import Mapping, NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints import CheckpointError
from fusedops.networks.families.stylegan2 import plain


class Settings(NamedTuple):
    """What the tensors' shapes do not show."""

    mapping_rate: float = 0.01
    clamp: float | None = None
    float16_blocks: int = 0


def _count(tensors: Mapping[str, Tensor], pattern: str) -> int:
    return next(index for index in itertools.count() if pattern.format(index, 4 << index) not in tensors)


def _empty_generator(tensors: Mapping[str, Tensor], settings: Settings) -> plain.Generator:
    blocks = [f"synthesis.b{4 << index}" for index in range(_count(tensors, "synthesis.b{1}.conv1.weight"))]
    widths, w_dim = [len(tensors[f"{block}.conv1.weight"]) for block in blocks], len(tensors["mapping.w_avg"])
    architecture = "skip" if "synthesis.b4.torgb.weight" in tensors else "orig"
    if "synthesis.b8.skip.weight" in tensors:
        architecture = "resnet"
    planes = len(tensors[f"{blocks[-1]}.torgb.weight"])
    synthesis = plain.SynthesisNetwork(widths, w_dim, planes, architecture, settings.clamp)
    for block in list(synthesis.children())[1:][::-1][: settings.float16_blocks]:
        vars(block)["use_fp16"] = True

    embedded, c_dim = tensors["mapping.embed.weight"].shape if "mapping.embed.weight" in tensors else (0, 0)
    z_dim, layers = tensors["mapping.fc0.weight"].shape[1] - embedded, _count(tensors, "mapping.fc{0}.weight")
    mapping = plain.MappingNetwork(z_dim, c_dim, w_dim, synthesis.num_ws, layers)
    for name, _ in list(mapping.named_children()):  # Their widths need not be w_dim.
        outputs, inputs = tensors[f"mapping.{name}.weight"].shape
        options = ("linear", 1.0) if name == "embed" else ("lrelu", settings.mapping_rate)
        mapping.add_module(name, plain.FullyConnectedLayer(inputs, outputs, *options))
    return plain.Generator(mapping, synthesis)


def generator(tensors: Mapping[str, Tensor], settings: Settings) -> plain.Generator:
    """`tensors` has NVIDIA's names. Filters may be missing, and so may constant noise, which is then seeded."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            network = _empty_generator(tensors, settings)
        except (KeyError, IndexError) as error:
            raise CheckpointError(f"lacks some of StyleGAN2's weights ({error}).") from None
    own = network.state_dict()
    missing = [name for name in own if name not in tensors and not name.endswith(("resample_filter", "noise_const"))]
    odd = [name for name, tensor in tensors.items() if name not in own or tensor.shape != own[name].shape]
    if missing or odd:
        what = f"it has no {missing[0]}" if missing else f"its {odd[0]} has the shape {list(tensors[odd[0]].shape)}"
        raise CheckpointError(f"does not hold an ordinary StyleGAN2: {what}. Load it in the repository that made it.")
    network.load_state_dict(tensors, strict=False)
    return network
