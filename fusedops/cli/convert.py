"""Write the generator in a checkpoint of StyleGAN2 or StyleGAN3 in another format. It needs no checkout, no TensorFlow
and no GPU, and runs no code from the file.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from fusedops._files import replacing
from fusedops.checkpoints import CheckpointError, loading, rosinality
from fusedops.cli._output import show


def _advice(network: Any) -> list[str]:
    """On using it in rosinality's repository."""
    blocks, layers = list(network.synthesis.children()), network.mapping.num_layers
    widths = [len(block.conv1.weight) for block in blocks]
    fits = [m for m in (2, 1) if widths == [512 if i < 4 else (4096 >> i) * m for i in range(len(widths))]]
    if fits:
        lines = [
            f"It is a Generator({network.img_resolution}, {network.w_dim}, {layers}, channel_multiplier={fits[0]})."
        ]
    else:
        lines = [f"No channel_multiplier gives its widths, so set the `channels` of Generator to {widths}."]
    clamp = blocks[0].conv1.conv_clamp
    if clamp is not None:
        lines.append(
            f"It was trained with activations clamped to {clamp}. That class has no clamp, so images may differ."
        )
    return lines


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops convert", description=__doc__)
    parser.add_argument("source", type=Path, metavar="FILE", help="one of NVIDIA's .pkl files, or rosinality's .pt")
    parser.add_argument(
        "target", type=Path, metavar="OUT", nargs="?", help="default: FILE's name with .pt, in this folder"
    )
    parser.add_argument(
        "--to",
        type=lambda text: text.lower().replace("_", "-"),
        choices=["rosinality", "state-dict"],
        default="rosinality",
        help="rosinality's checkpoint (the default), or a state dict with NVIDIA's names",
    )
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    options = parser.parse_args(arguments)
    source, target = options.source, options.target or Path()
    target = target / f"{source.stem}.pt" if target.is_dir() else target
    if target.resolve() == source.resolve():
        parser.error(f"that would replace {source} itself. Name another file for OUT.")
    if target.exists() and not options.force:
        parser.error(f"{target} exists. Name another file for OUT, or add --force.")
    try:
        network, is_for_rosinality = loading.read(source), options.to == "rosinality"
        with loading.naming(source):
            content = rosinality.checkpoint(network) if is_for_rosinality else network.state_dict()
        with replacing(target) as partial:
            torch.save(content, partial)
    except (CheckpointError, OSError) as error:
        print(f"fusedops convert: {error}", file=sys.stderr)
        return 1
    show([f"Wrote {target}.", *(_advice(network) if is_for_rosinality else [])])
    return 0
