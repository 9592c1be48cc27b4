"""The generator of rosinality's stylegan2-pytorch, from and to a plain StyleGAN2. The two hold the same numbers."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from fusedops.checkpoints import CheckpointError, assembly
from fusedops.networks.families.stylegan2.plain import Generator

SIGN = "to_rgb1.conv.modulation.weight"
_AVERAGED = 10_000  # Latents, for a checkpoint that has no mean of its own.
_RATE = 0.01  # Of the mapping network. The repository's scripts cannot change it.


def _names(blocks: int, mapping_layers: int) -> Iterator[tuple[str, str, int]]:
    """For each tensor: the repository's name, ours, and how many leading axes of size 1 the repository's has more."""
    for index in range(mapping_layers):
        yield from ((f"style.{index + 1}.{part}", f"mapping.fc{index}.{part}", 0) for part in ("weight", "bias"))
    yield "input.input", "synthesis.b4.const", 1
    layers = {"conv1": "synthesis.b4.conv1"}
    layers.update({f"convs.{i}": f"synthesis.b{8 << i // 2}.conv{i % 2}" for i in range(2 * blocks - 2)})
    to_rgbs = {f"to_rgbs.{i - 1}" if i else "to_rgb1": f"synthesis.b{4 << i}.torgb" for i in range(blocks)}
    for theirs, ours in {**layers, **to_rgbs}.items():
        yield f"{theirs}.conv.weight", f"{ours}.weight", 1
        yield from ((f"{theirs}.conv.modulation.{part}", f"{ours}.affine.{part}", 0) for part in ("weight", "bias"))
    for index, (theirs, ours) in enumerate(layers.items()):
        yield f"{theirs}.activate.bias", f"{ours}.bias", 0
        yield f"{theirs}.noise.weight", f"{ours}.noise_strength", 1
        yield f"noises.noise_{index}", f"{ours}.noise_const", 2
    for index, (theirs, ours) in enumerate(to_rgbs.items()):
        yield f"{theirs}.bias", f"{ours}.bias", 0
        if index:
            yield f"{theirs}.upsample.kernel", f"synthesis.b{4 << index}.resample_filter", 0
            yield f"convs.{2 * index - 2}.conv.blur.kernel", f"synthesis.b{4 << index}.conv0.resample_filter", 0


def generator(state: Mapping[str, Tensor], latent_avg: Tensor | None) -> Generator:
    blocks = 1 + sum(bool(re.fullmatch(r"to_rgbs\.\d+\.bias", name)) for name in state)
    names = list(_names(blocks, sum(bool(re.fullmatch(r"style\.\d+\.bias", name)) for name in state)))
    extra = sorted(state.keys() - {theirs for theirs, _, _ in names})
    if extra:
        raise CheckpointError(
            f"has {extra[0]}, which rosinality's generator has not. Load it in the fork that made it."
        )
    tensors = {}
    for theirs, ours, axes in names:
        if theirs in state:
            value = state[theirs].float()[(0,) * axes]
            value = value.flatten() if ours.endswith("torgb.bias") else value
            tensors[ours] = value / 4 if ours.endswith("filter") else value  # Its filters hold the gain of upsampling.
    w_dim = state[SIGN].shape[1]
    network = assembly.generator({**tensors, "mapping.w_avg": torch.zeros(w_dim)}, assembly.Settings(_RATE))
    with torch.no_grad():
        if latent_avg is None:
            z = torch.randn(_AVERAGED, network.z_dim, generator=torch.Generator().manual_seed(0))
            latent_avg = torch.cat([network.mapping(part, None)[:, 0] for part in z.split(500)]).mean(0)
        network.mapping.w_avg.copy_(latent_avg.reshape(-1, w_dim)[0])
    return network


def _obstacle(network: Any) -> str | None:
    if not hasattr(network.synthesis, "b4"):
        return "is a StyleGAN3"
    if network.c_dim:
        return "is conditional"
    if network.synthesis.b4.architecture != "skip":
        return f"has the architecture {network.synthesis.b4.architecture!r}"
    if network.img_channels != 3:
        return f"has {network.img_channels} colour planes"
    if any(layer.weight.shape != (network.w_dim, network.w_dim) for layer in network.mapping.children()):
        return "has a mapping network whose width varies"
    layers = [*network.mapping.children(), *(each for each in network.modules() if hasattr(each, "use_noise"))]
    if any(layer.activation != "lrelu" or not getattr(layer, "use_noise", True) for layer in layers):
        return "has layers with another activation, or without noise"
    return None


def checkpoint(network: Generator) -> dict[str, Any]:
    """As the repository's convert_weight.py writes it. A clamp on the activations is lost."""
    obstacle = _obstacle(network)
    if obstacle:
        raise CheckpointError(f"{obstacle}, which rosinality's generator cannot hold. Convert it to a state dict.")
    state, converted = network.state_dict(), {}
    for theirs, ours, axes in _names(network.num_ws // 2, network.mapping.num_layers):
        value = state[ours][(None,) * axes]
        if ours.startswith("mapping"):
            value = value * (network.mapping.fc0.bias_gain / _RATE)  # type: ignore[union-attr, operator]
        value = value.view(1, -1, 1, 1) if ours.endswith("torgb.bias") else value
        converted[theirs] = 4 * value if ours.endswith("filter") else value
    return {"g_ema": converted, "latent_avg": state["mapping.w_avg"]}
