"""Times NVIDIA's unedited gen_images.py or generate.py from one file to the next, without fusedops and with it.

Without fusedops the repository compiles its own kernels, and gets only the repairs that it needs to run at all.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from families import DEVICE, WRAPPERS, load_sides
from generation import prepare

_OWN = "import runpy, sys; from fusedops.dropin import repairs; repairs.start(); del sys.argv[0]; "
_OWN += "runpy.run_path(sys.argv[0], run_name='__main__')"
SIDES = {"own": ["-c", _OWN], "fusedops": ["-m", "fusedops", "run"]}
_WARM_UPS = 5


def write_network(checkout: str, family: str, falloff: float, file: Path) -> None:
    """Random weights would clip most pixels, which PNG would find unusually easy."""
    load_sides(checkout, family, alone=True)
    networks = prepare(family, 1024)
    for block in networks.generator.synthesis.children():
        if hasattr(block, "torgb"):
            block.torgb.weight.mul_(block.resolution**-falloff)
            block.torgb.bias.zero_()
    gain = 0.4 / float(networks.generate(torch.randn(1, 512, device=DEVICE)).std())
    for name, tensor in networks.generator.state_dict().items():
        if name.endswith(("torgb.weight", "torgb.bias", "_3.weight", "_3.bias")):
            tensor.mul_(gain)
    file.write_bytes(pickle.dumps(dict.fromkeys(["G", "D", "G_ema"], networks.generator.cpu())))


def measure(command: list[str], checkout: str, folder: Path, variables: dict[str, str]) -> dict[str, float]:
    subprocess.run([*command, f"--outdir={folder}"], cwd=checkout, env=variables, check=True, stdout=subprocess.DEVNULL)
    files = [file.stat() for file in sorted(folder.iterdir())][_WARM_UPS:]
    gaps = [later.st_mtime - earlier.st_mtime for earlier, later in zip(files, files[1:])]
    return {"ms": round(1e3 * statistics.median(gaps)), "MB": round(statistics.mean(f.st_size for f in files) / 1e6, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=[name for name in WRAPPERS if name != "rosinality"])
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument(
        "--falloff", type=float, default=1, help="of StyleGAN2's detail; 1 is a photograph's, 0 is noise"
    )
    options, variables = parser.parse_args(), dict(os.environ)  # From before the drop-in is passed to children.
    with tempfile.TemporaryDirectory() as scratch:
        write_network(options.checkout, options.family, options.falloff, Path(scratch, "G.pkl"))
        script = ["generate.py" if options.family == "ada" else "gen_images.py", f"--network={scratch}/G.pkl"]
        for side, start in SIDES.items():
            command = [sys.executable, *start, *script, f"--seeds=1-{_WARM_UPS + options.count}"]
            row = measure(command, options.checkout, Path(scratch, side), variables)
            print(json.dumps({"family": options.family, "side": side, **row}), flush=True)


if __name__ == "__main__":
    main()
