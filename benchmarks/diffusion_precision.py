"""Shows what float16 operands do to a diffusion model, on the trained weights of google/ddpm-cifar10-32.

That U-Net is not NCSN++, but its blocks are, so here they are fused one by one. Its pictures then train a whole NCSN++.
Errors are norms, relative to the code as written with TF32 off.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
from typing import Iterator

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import fusedops
from fusedops.networks.families.ncsnpp import plain, plain_blocks

WIDTHS = 128, 256, 256, 256
BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
SIGNALS = (1 - BETAS).cumprod(0)  # The share of the picture in the variance, at each time.
SIDES = "float32", "as written", "ours"
OUR_NAMES = {
    "norm1": "GroupNorm_0",
    "norm2": "GroupNorm_1",
    "conv1": "Conv_0",
    "conv2": "Conv_1",
    "conv_shortcut": "Conv_2",
    "time_emb_proj": "Dense_0",
    "group_norm": "GroupNorm_0",
    "query": "NIN_0",
    "key": "NIN_1",
    "value": "NIN_2",
    "proj_attn": "NIN_3",
}


class TrainedUNet(nn.Module):
    """Its parts are named by their prefixes in the file."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()
        states: dict[str, dict[str, Tensor]] = {}
        for key, value in weights.items():
            *path, layer, kind = key.split(".")
            if layer not in OUR_NAMES:
                states.setdefault("/".join([*path, layer]), {})[kind] = value
                continue
            if OUR_NAMES[layer].startswith("NIN"):
                kind, value = ("W", value.t()) if kind == "weight" else ("b", value)  # noqa: PLW2901
            states.setdefault("/".join(path), {})[f"{OUR_NAMES[layer]}.{kind}"] = value
        for name, state in states.items():
            self.parts[name] = self._part(name, state)
            self.parts[name].load_state_dict(state)

    @staticmethod
    def _part(name: str, state: dict[str, Tensor]) -> nn.Module:
        if "resnets" in name:
            style = plain_blocks.BlockStyle(nn.SiLU(), 4 * WIDTHS[0], 0, None, skip_rescale=False)
            outputs, inputs = state["Conv_0.weight"].shape[:2]
            return plain_blocks.ResnetBlockBigGANpp(style, inputs, outputs)
        if "attentions" in name:
            return plain_blocks.AttnBlockpp(len(state["NIN_0.b"]), skip_rescale=False)
        if "norm" in name:
            return plain_blocks.norm_for(len(state["bias"]))
        outputs, inputs = state["weight"].shape[:2]
        if "linear" in name:
            return nn.Linear(inputs, outputs)
        return nn.Conv2d(inputs, outputs, 3, 2) if "downsamplers" in name else nn.Conv2d(inputs, outputs, 3, padding=1)

    def _block(self, group: str, index: int, h: Tensor, temb: Tensor) -> Tensor:
        h, attention = self.parts[f"{group}/resnets/{index}"](h, temb), f"{group}/attentions/{index}"
        y: Tensor = self.parts[attention](h) if attention in self.parts else h
        return y

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        parts, half, silu = self.parts, WIDTHS[0] // 2, nn.functional.silu
        angles = time[:, None] * torch.exp(torch.arange(half, device=x.device) * -math.log(1e4) / (half - 1))
        waves = torch.cat([angles.sin(), angles.cos()], 1)
        temb = parts["time_embedding/linear_2"](silu(parts["time_embedding/linear_1"](waves)))
        skips = [parts["conv_in"](x)]
        for level in range(len(WIDTHS)):
            for index in range(2):
                skips.append(self._block(f"down_blocks/{level}", index, skips[-1], temb))
            if level + 1 < len(WIDTHS):
                padded = nn.functional.pad(skips[-1], (0, 1, 0, 1))
                skips.append(parts[f"down_blocks/{level}/downsamplers/0/conv"](padded))
        h = self._block("mid_block", 1, self._block("mid_block", 0, skips[-1], temb), temb)
        for level in range(len(WIDTHS)):
            for index in range(3):
                h = self._block(f"up_blocks/{level}", index, torch.cat([h, skips.pop()], 1), temb)
            if level + 1 < len(WIDTHS):
                h = parts[f"up_blocks/{level}/upsamplers/0/conv"](nn.functional.interpolate(h, scale_factor=2))
        y: Tensor = parts["conv_out"](silu(parts["conv_norm_out"](h)))
        return y


@contextlib.contextmanager
def on(side: str) -> Iterator[None]:
    torch.backends.cudnn.allow_tf32 = side != "float32"
    with contextlib.nullcontext() if side == "ours" else fusedops.as_written():
        yield


def report(title: str, results: list[Tensor]) -> None:
    exact, *others = results
    theirs, ours = (((y - exact).norm() / exact.norm()).item() for y in others)
    print(f"{title}: error {theirs:.2e} as written, {ours:.2e} ours, {ours / theirs:.2f} times", flush=True)


@torch.no_grad()
def sample(network: nn.Module, batch: int, steps: int) -> Tensor:
    """Ancestral sampling, on evenly spaced times."""
    torch.manual_seed(0)
    x, times = torch.randn(batch, 3, 32, 32, device="cuda"), list(range(0, len(BETAS), len(BETAS) // steps))
    for time, earlier in reversed(list(zip(times, [None, *times]))):
        now, before = SIGNALS[time].item(), 1 if earlier is None else SIGNALS[earlier].item()
        beta = 1 - now / before
        picture = ((x - math.sqrt(1 - now) * network(x, x.new_full([batch], time))) / math.sqrt(now)).clamp(-1, 1)
        mean = (math.sqrt(before) * beta * picture + math.sqrt(1 - beta) * (1 - before) * x) / (1 - now)
        x = mean + math.sqrt(beta * (1 - before) / (1 - now)) * torch.randn_like(x)
    return x


def noisy(pictures: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """With the noise that they were given."""
    signal, noise = SIGNALS.to(pictures)[time][:, None, None, None], torch.randn_like(pictures)
    return signal.sqrt() * pictures + (1 - signal).sqrt() * noise, noise


def loss_on(network: nn.Module, pictures: Tensor) -> Tensor:
    time = torch.randint(len(BETAS), [len(pictures)], device="cuda")
    x, noise = noisy(pictures, time)
    return nn.functional.mse_loss(network(x, time.float()), noise)


def whole_network() -> nn.Module:
    """DDPM++, whose last layers start at next to nothing, as in score_sde."""
    options = plain.Options(WIDTHS, 32, attn_resolutions=(16,), fir_kernel=None, embedding_type="positional")
    network = plain.NCSNpp(options, centered=True, scale_by_sigma=False)
    for name, parameter in network.named_parameters():
        if name.endswith(("Conv_1.weight", "NIN_3.W")):
            parameter.data *= 1e-5
    return fusedops.accelerate(network.cuda())


def train(pictures: Tensor, seed: int, steps: int) -> tuple[nn.Module, float]:
    """The network, and its loss on a fixed draw of times and noise."""
    torch.manual_seed(seed)
    network = whole_network()
    optimizer = torch.optim.Adam(network.parameters(), 2e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.autograd.backward(loss_on(network, pictures[torch.randint(len(pictures), [32])]))
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
    torch.manual_seed(0)
    with torch.no_grad():
        return network.eval(), loss_on(network, pictures).item()


def compare_calls(title: str, network: nn.Module, pictures: Tensor) -> None:
    for time in (10, 300, 990):
        times, results = torch.full([len(pictures)], time, device="cuda"), []
        x, _ = noisy(pictures, times)
        for side in SIDES:
            with on(side), torch.no_grad():
                results.append(network(x, times.float()))
        report(f"{title}, time {time}", results)


def compare_samples(title: str, network: nn.Module, steps: int) -> None:
    results = []
    for side in SIDES:
        with on(side):
            results.append(sample(network, 16, steps))
    report(f"{title}, {steps} steps of sampling", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="the model's diffusion_pytorch_model.safetensors")
    parser.add_argument("--sampling-steps", type=int, default=1000)
    parser.add_argument("--training-steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    trained = fusedops.accelerate(TrainedUNet(load_file(options.weights)).cuda().eval())
    pictures = sample(trained, 256, 50)
    with torch.no_grad():
        print(f"The trained U-Net's loss on its own pictures: {loss_on(trained, pictures):.4f}")
    compare_calls("Trained U-Net", trained, pictures[:64])
    compare_samples("Trained U-Net", trained, options.sampling_steps)
    for side in SIDES[1:]:
        with on(side):
            networks, losses = zip(*(train(pictures, seed, options.training_steps) for seed in range(options.seeds)))
        each = ", ".join(f"{loss:.5f}" for loss in losses)
        print(f"Loss after training, {side}: {each}; mean {statistics.mean(losses):.5f}", flush=True)
    compare_calls("DDPM++", networks[0], pictures[:64])
    compare_samples("DDPM++", networks[0], options.sampling_steps)


if __name__ == "__main__":
    main()
