"""`fusedops.load`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterator

import torch

from fusedops.checkpoints import CheckpointError, nvidia, rosinality, tensorflow, unpickling
from fusedops.dropin.acceleration import accelerate
from fusedops.networks.families.stylegan2.plain import Generator

_KEYS = ("G_ema", "g_ema", "G", "g")  # The moving average makes the better images.


@contextlib.contextmanager
def naming(file: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{file} {error}") from None


def _generator_in(content: Any) -> Generator:
    network = content
    if type(content) in (tuple, list) and content:  # TensorFlow's G, D and Gs.
        network = content[-1]
    elif isinstance(content, dict):
        network = next((content[key] for key in _KEYS if content.get(key) is not None), content)
    if isinstance(network, unpickling.Persistent):
        return nvidia.generator(network)
    if isinstance(network, unpickling.TensorFlowNetwork):
        return tensorflow.generator(network)
    if not isinstance(network, dict):
        raise CheckpointError(f"holds a {type(network).__name__}, and no generator of StyleGAN2 or StyleGAN3.")
    state = {str(name).replace("module.", "", 1): value for name, value in network.items()}  # DataParallel's prefix.
    if rosinality.SIGN not in state:
        raise CheckpointError(
            f"holds no generator of NVIDIA's pickles or rosinality's checkpoints. Its keys begin {list(state)[:4]}. "
            "A bare state dict of NVIDIA's lacks the network's settings: load the .pkl that it came from."
        )
    return rosinality.generator(state, content.get("latent_avg") if isinstance(content, dict) else None)


def read(file: Path) -> Generator:
    with naming(file):
        content = unpickling.read(file)
        try:
            network = _generator_in(content)
        except CheckpointError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"has a generator that is damaged, or of another kind ({error!r:.200}).") from error
    return network.eval().requires_grad_(False)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Generator:
    """The generator in a checkpoint of StyleGAN2 or StyleGAN3, accelerated. No code from the file is run.

    Call it as NVIDIA's: `G(z, c, truncation_psi=1, noise_mode="random")`, or `G.synthesis(G.mapping(z, c))`.
    """
    if "://" in str(path):
        raise FileNotFoundError(f"fusedops.load takes a file, got the address {path}. Download it first.")
    return accelerate(read(Path(path).expanduser()).to(device))
