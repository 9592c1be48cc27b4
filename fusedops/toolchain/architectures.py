"""Turns TORCH_CUDA_ARCH_LIST into nvcc flags.

torch's own parser refuses commas, checks nothing against the nvcc in use, and is switched off by any flag or path that
contains "arch".
"""

from __future__ import annotations

import re
import subprocess
from typing import Collection, Iterable, NamedTuple

from fusedops.toolchain.errors import BuildError

# torch's names. Its tables have changed between releases; these are the newest meanings.
_NAMES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+PTX",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2+PTX",
    "pascal": "6.0 6.1+PTX",
    "volta+tegra": "7.2",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
}


class Architectures(NamedTuple):
    """Compute capabilities such as "8.6" or "9.0a", in rising order."""

    machine_code: list[str]
    ptx: list[str]

    def flags(self) -> list[str]:
        return [
            f"-gencode=arch=compute_{number(capability)},code={kind}_{number(capability)}"
            for kind, capabilities in (("sm", self.machine_code), ("compute", self.ptx))
            for capability in capabilities
        ]


def number(capability: str) -> str:
    return capability.replace(".", "")


def _plain(capability: str) -> str:
    return capability.rstrip("af")


def _ordered(capabilities: Iterable[str]) -> list[str]:
    return sorted(set(capabilities), key=lambda capability: (float(_plain(capability)), capability))


def _installed_gpus() -> str:
    try:
        return subprocess.check_output(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"], text=True)
    except (OSError, subprocess.CalledProcessError):
        raise BuildError(
            "TORCH_CUDA_ARCH_LIST says 'native', but nvidia-smi reports no GPU.",
            "name the architectures, as in '8.6', or unset it for the full list.",
        ) from None


def parse(text: str) -> Architectures:
    machine_code, ptx = [], []
    for word in re.findall(r"[^\s;,]+", text):
        stem = re.sub(r"\+ptx$", "", word.lower())
        if stem == "native" or stem in _NAMES:
            named = parse(_installed_gpus() if stem == "native" else _NAMES[stem])
            machine_code += named.machine_code
            ptx += named.ptx
        elif re.fullmatch(r"[1-9]\d?\.\d[af]?", stem):
            machine_code.append(stem)
        else:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST has {word!r}, which is not an architecture.",
                "write entries like 8.6, 9.0+PTX or Ampere, separated by spaces, semicolons or commas.",
            )
        if stem != word.lower():
            ptx.append(machine_code[-1])
    return Architectures(_ordered(machine_code), _ordered(ptx))


def choose(requested: str, default: str, supported: Collection[str], nvcc: str) -> Architectures:
    """`supported` is what nvcc (described by `nvcc`) can compile. The default shrinks to fit; a request does not."""
    chosen = parse(requested)
    if not chosen.machine_code:
        usable = [capability for capability in parse(default).machine_code if capability in supported]
        chosen = Architectures(usable, usable[-1:]) if usable else parse(default)
    missing = [capability for capability in chosen.machine_code if _plain(capability) not in supported]
    if missing:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST asks for {', '.join(missing)}, which {nvcc} cannot compile.",
            f"choose from {' '.join(_ordered(supported))}, or point CUDA_HOME at a toolkit that has it.",
        )
    return chosen
