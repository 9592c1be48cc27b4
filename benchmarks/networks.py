"""Times a repository's whole network, unmodified and with seeded random weights, on our ops and on its own kernels.

One process swaps the plugins, so both sides have the same weights and the same repairs. The repository's own kernels
are whatever its own loader gives without fusedops. The network is not accelerated; generation.py measures that.
"""

from __future__ import annotations

import argparse
from typing import Any, Callable

import torch
from families import DEVICE, WRAPPERS, Networks, build, load_sides, milliseconds, use_plugins
from torch import Tensor

import fusedops

_LOSS_DIVISOR = 1024  # A mean over millions of pixels would leave gradients too small for float16.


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
    sides = load_sides(options.checkout, options.family, options.alone)
    networks, found = build(options.family, options.pixels), {}
    z = torch.randn(options.batch, 512, device=DEVICE)
    for side, plugins in sides.items():
        use_plugins(options.family, plugins)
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
    with fusedops.as_written():
        main()
