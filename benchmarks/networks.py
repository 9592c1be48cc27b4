"""Times a repository's whole network, unmodified and with seeded random weights, on fusedops and on its own kernels.

One process swaps the plugins, so both sides have the same weights and the same repairs. The repository's own kernels
are whatever its own loader gives without fusedops.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import time
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

import fusedops
from fusedops.dropin import repairs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LOSS_DIVISOR = 1024  # A mean over millions of pixels would leave gradients too small for float16.
# For each family, its wrapper modules and the name under which each keeps its plugin.
_NVIDIA = {f"torch_utils.ops.{name}": "_plugin" for name in ("bias_act", "upfirdn2d")}
_STYLEGAN3 = {**_NVIDIA, "torch_utils.ops.filtered_lrelu": "_plugin"}
WRAPPERS = {
    "rosinality": {"op.fused_act": "fused", "op.upfirdn2d": "upfirdn2d_op"},
    "ada": _NVIDIA,
    "stylegan3-t": _STYLEGAN3,
    "stylegan3-r": _STYLEGAN3,
}


class Networks(NamedTuple):
    generate: Callable[[Tensor], Tensor]
    judge: Callable[[Tensor], Tensor] | None  # The discriminator, for StyleGAN2.
    parameters: list[Tensor]


def load_plugins(family: str) -> dict[str, Any]:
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


def build(family: str, pixels: int) -> Networks:
    torch.manual_seed(0)
    if family == "rosinality":
        model = importlib.import_module("model")
        G, D = model.Generator(pixels, 512, 8).to(DEVICE), model.Discriminator(pixels).to(DEVICE)
        return Networks(lambda z: G([z], randomize_noise=False)[0], D, [*G.parameters(), *D.parameters()])
    shape: dict[str, Any] = {"c_dim": 0, "img_resolution": pixels, "img_channels": 3}
    widths = {"channel_base": 32768 if pixels > 256 else 16384}
    if family == "ada":
        networks, mixed = importlib.import_module("training.networks"), {**widths, "num_fp16_res": 4, "conv_clamp": 256}
        G = networks.Generator(z_dim=512, w_dim=512, **shape, synthesis_kwargs=mixed).to(DEVICE)
        D = networks.Discriminator(**shape, **mixed).to(DEVICE)
        return Networks(
            lambda z: G(z, None, noise_mode="const"), lambda x: D(x, None), [*G.parameters(), *D.parameters()]
        )
    if family == "stylegan3-r":
        widths = {
            "channel_base": 2 * widths["channel_base"],
            "channel_max": 1024,
            "conv_kernel": 1,
            "use_radial_filters": True,
        }
    G = (
        importlib.import_module("training.networks_stylegan3")
        .Generator(z_dim=512, w_dim=512, **shape, **widths)
        .to(DEVICE)
    )
    return Networks(lambda z: G(z, None), None, list(G.parameters()))


def flat(gradients: Any) -> Tensor:
    return torch.cat([gradient.float().flatten() for gradient in gradients if gradient is not None])


def passes(networks: Networks, z: Tensor) -> dict[str, Callable[[], Any]]:
    def backward() -> Any:
        images = networks.generate(z)
        loss = networks.judge(images).mean() if networks.judge else images.square().sum() / _LOSS_DIVISOR
        return torch.autograd.grad(loss, networks.parameters, allow_unused=True)

    return {"inference": torch.no_grad()(lambda: networks.generate(z)), "forward and backward": backward}


def results(networks: Networks, z: Tensor) -> dict[str, Tensor]:
    """What the two sides must agree on. TF32 would round more coarsely than the kernels differ."""
    torch.backends.cudnn.allow_tf32 = False
    image, gradients = (run() for run in passes(networks, z).values())
    found = {"image": image, "parameter gradients": flat(gradients)}
    if networks.judge:
        for name, function, leaf in (("R1", networks.judge, image), ("path length", networks.generate, z)):
            leaf.requires_grad_()
            (slope,) = torch.autograd.grad(function(leaf).mean(), leaf, create_graph=True)
            found[name] = flat(torch.autograd.grad(slope.norm(), networks.parameters, allow_unused=True))
            leaf.requires_grad_(False)
    torch.backends.cudnn.allow_tf32 = True
    return found


def milliseconds(run: Callable[[], Any], count: int) -> float:
    times = []
    for _ in range(count + 1):
        start = time.perf_counter()
        run()
        torch.zeros((), device=DEVICE).item()  # Waits for the GPU.
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])  # The first pass warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("--pixels", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the repository's own kernels")
    parser.add_argument("--profile", action="store_true", help="list the GPU time of each of our kernels")
    options = parser.parse_args()
    sys.path.insert(0, options.checkout)
    repairs.start()
    sides = {} if options.alone else {"own": load_plugins(options.family)}
    fusedops.activate()
    sides["fusedops"] = load_plugins(options.family)
    if options.family != "rosinality":  # As their training scripts do.
        vars(importlib.import_module("torch_utils.ops.conv2d_gradfix"))["enabled"] = True

    networks, found = build(options.family, options.pixels), {}
    z = torch.randn(options.batch, 512, device=DEVICE)
    for side, plugins in sides.items():
        for name, plugin in plugins.items():
            setattr(sys.modules[name], WRAPPERS[options.family][name], plugin)
        for title, run in passes(networks, z).items():
            print(f"{side:9}{title:22}{milliseconds(run, options.passes):8.1f} ms")
        if DEVICE.type == "cuda":
            print(f"{side:9}{'peak memory':22}{torch.cuda.max_memory_allocated() / 1e6:8.0f} MB")
        found[side] = {name: value.cpu() for name, value in results(networks, z[:2]).items()}
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
    for name, want in found.get("own", {}).items():
        print(f"{name} at batch 2: differs by {(found['fusedops'][name] - want).norm() / want.norm():.0e} in norm")
    if options.profile:
        with torch.profiler.profile() as profile:
            passes(networks, z)["forward and backward"]()
        for event in profile.key_averages():
            if "fusedops::" in event.key:
                print(f"{event.device_time_total / 1e3:8.2f} ms  {event.key[:100]}")


if __name__ == "__main__":
    main()
