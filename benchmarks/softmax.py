"""Time the softmax behind Megatron's modules, as a share of copy bandwidth on the bytes that it must move."""

from __future__ import annotations

import argparse
import functools

import torch

from fusedops.bench.measure import copy_bandwidth, seconds_per_call
from fusedops.ops import softmax

KEYS = (32, 128, 214, 512, 1024, 2048, 4096, 5000, 8192, 16384, 32768)
HEADS = 16
SCORES = 2**28  # Of a case, unless one head has more. That is ten times the largest cache.


def time_case(kind: str, keys: int, device: torch.device, bandwidth: float) -> None:
    is_causal = kind == "causal"
    heads, queries = (max(SCORES // keys**2, 1), keys) if is_causal else (HEADS, min(keys, 512))
    batch = max(SCORES // (heads * queries * keys), 1)
    x, dy = (torch.randn(batch, heads, queries, keys, dtype=torch.bfloat16, device=device) for _ in range(2))
    mask = torch.rand(batch, 1, queries, keys, device=device) < 0.3 if kind == "masked" else None
    settings = softmax.Settings(0.125, is_causal)
    y, written = softmax.forward(x, mask, settings), 2 * x.numel()
    read = written * (keys + 1) / (2 * keys) if is_causal else written
    calls = {
        "forward": (
            functools.partial(softmax.forward, x, mask),
            read + written + (0 if mask is None else mask.numel()),
        ),
        "backward": (functools.partial(softmax.backward, dy, y), 2 * read + written),
    }
    for name, (call, moved) in calls.items():
        seconds = seconds_per_call(functools.partial(call, settings), device)
        print(f"{kind:7}{keys:6} {name:9}{seconds * 1e6:8.0f} us {moved / bandwidth / seconds:5.0%}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = torch.device("cuda")
    bandwidth = copy_bandwidth(device)
    for kind in ("plain", "masked", "causal"):
        for keys in KEYS:
            time_case(kind, keys, device, bandwidth)


if __name__ == "__main__":
    main()
