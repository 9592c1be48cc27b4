"""What the benchmarks of whole networks share: a checkout's networks, and the two sets of plugins for its ops."""

from __future__ import annotations

import contextlib
import importlib
import os
import statistics
import sys
import time
from typing import Any, Callable, ContextManager, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fusedops
from fusedops.dropin import repairs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# For each family, its wrapper modules and the name under which each keeps its plugin.
_NVIDIA = {f"torch_utils.ops.{name}": "_plugin" for name in ("bias_act", "upfirdn2d")}
_STYLEGAN3 = {**_NVIDIA, "torch_utils.ops.filtered_lrelu": "_plugin"}
WRAPPERS = {
    "rosinality": {"op.fused_act": "fused", "op.upfirdn2d": "upfirdn2d_op"},
    "ada": _NVIDIA,
    "stylegan2": _NVIDIA,  # In the stylegan3 repository.
    "stylegan3-t": _STYLEGAN3,
    "stylegan3-r": _STYLEGAN3,
}


class Networks(NamedTuple):
    generator: Any
    generate: Callable[..., Tensor]
    discriminator: Any = None  # StyleGAN3 has one only for training.
    judge: Any = None

    @property
    def parts(self) -> list[Any]:
        return [self.generator] if self.discriminator is None else [self.generator, self.discriminator]

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for part in self.parts for parameter in part.parameters()]


def _load_plugins(family: str) -> dict[str, Any]:
    """Run each wrapper afresh, so that it asks for its plugin again."""
    plugins = {}
    vars(sys.modules.get("torch_utils.custom_ops", sys)).get("_cached_plugins", {}).clear()
    for name, attribute in WRAPPERS[family].items():
        module = importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)
        getattr(module, "_init", lambda: None)()
        plugins[name] = getattr(module, attribute)
        if plugins[name] is None:
            sys.exit(f"{name} could not load its own kernels; see above. Add --alone to time fusedops by itself.")
    return plugins


def load_sides(checkout: str, family: str, alone: bool) -> dict[str, dict[str, Any]]:
    """The repository's own plugins, unless `alone`, and ours. The drop-in is then active: see `running`."""
    sys.path.insert(0, checkout)
    repairs.start()
    sides = {} if alone else {"own": _load_plugins(family)}
    fusedops.activate()
    sides["fusedops"] = _load_plugins(family)
    if family != "rosinality":  # As their training scripts do.
        vars(importlib.import_module("torch_utils.ops.conv2d_gradfix"))["enabled"] = True
    return sides


def use_plugins(family: str, plugins: dict[str, Any]) -> None:
    for name, plugin in plugins.items():
        setattr(sys.modules[name], WRAPPERS[family][name], plugin)


def running(side: str) -> ContextManager[Any]:
    """How networks run on the side `own`, `ops`, `accelerated` or `no-graphs`."""
    if side == "no-graphs":
        return mock.patch.dict(os.environ, FUSEDOPS_GRAPHS="0")
    return contextlib.nullcontext() if side == "accelerated" else fusedops.as_written()


def graphs_megabytes() -> float:
    """torch counts their pools as reserved, and not as allocated."""
    segments = torch.cuda.memory_snapshot() if DEVICE.type == "cuda" else []
    return sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] != (0, 0)) / 1e6


def forget_hand_made_graph() -> None:
    """After it is deleted. While cuBLAS keeps the workspace of its stream, fusedops captures no graph."""
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def build(family: str, pixels: int, for_training: bool = False) -> Networks:
    torch.manual_seed(0)
    if family == "rosinality":
        model = importlib.import_module("model")
        G, D = model.Generator(pixels, 512, 8).to(DEVICE), model.Discriminator(pixels).to(DEVICE)
        return Networks(G, lambda z: G([z], randomize_noise=False)[0], D, D)
    shape: dict[str, Any] = {"c_dim": 0, "img_resolution": pixels, "img_channels": 3}
    options: dict[str, Any] = {"channel_base": 32768 if pixels > 256 else 16384, "num_fp16_res": 4, "conv_clamp": 256}
    for_discriminator = dict(options)
    if family == "stylegan2" and for_training:  # As its train.py sets it.
        options.update(fused_modconv_default="inference_only")
    if family == "stylegan3-r":
        options.update(channel_base=2 * options["channel_base"], channel_max=1024)
        options.update(conv_kernel=1, use_radial_filters=True)
    networks = importlib.import_module("training.networks" + ("" if family == "ada" else f"_{family[:9]}"))
    G = networks.Generator(
        z_dim=512, w_dim=512, **shape, **({"synthesis_kwargs": options} if family == "ada" else options)
    )
    G.to(DEVICE)

    def generate(z: Tensor, **options: Any) -> Any:
        return G(z, None, noise_mode="const", **options)

    if family.startswith("stylegan3") and not for_training:
        return Networks(G, generate)
    home = networks if family == "ada" else importlib.import_module("training.networks_stylegan2")
    D = home.Discriminator(**shape, **for_discriminator).to(DEVICE)
    return Networks(G, generate, D, lambda x, **options: D(x, None, **options))


def milliseconds(run: Callable[[], Any], count: int, warm_ups: int = 1) -> float:
    """The median by wall clock, with a wait for the GPU after each call."""
    times = []
    for _ in range(warm_ups + count):
        start = time.perf_counter()
        run()
        torch.zeros((), device=DEVICE).item()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[warm_ups:])
