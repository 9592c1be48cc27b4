"""From facts to faults: a sentence and a cure each."""

from __future__ import annotations

import re
from typing import Any, Iterator, NamedTuple

from fusedops._versions import OLDEST_TORCH, parse_version
from fusedops.diagnosis import cures
from fusedops.prebuilt.binaries import runs_on


class Fault(NamedTuple):
    problem: str
    cure: str  # Commands, one on each line.


def _torch_faults(facts: dict[str, Any], gpus: list[dict[str, str]]) -> Iterator[Fault]:
    torch = facts["torch"]
    if "error" in torch:
        if torch["missing"]:
            yield Fault("torch is not installed.", cures.install_torch(facts))
        elif "version" in torch and parse_version(torch["version"]) < OLDEST_TORCH:
            yield Fault(f"torch {torch['version']} is too old for fusedops.", cures.install_torch(facts))
        else:
            yield Fault(f"torch does not import ({torch['error']}).", cures.install_torch(facts))
    elif torch["rocm"]:
        if facts["wheel"]["build"]:
            yield Fault(
                f"torch {torch['version']} is a ROCm build, so the kernels are never used.",
                cures.install_pure_wheel(facts),
            )
    elif not torch["cuda"]:
        if gpus or facts["wheel"]["build"]:
            yield Fault(
                f"torch {torch['version']} is CPU-only, so the kernels are never used.", cures.install_torch(facts)
            )
    elif gpus and parse_version(torch["cuda"])[0] > parse_version(facts["driver"]["cuda"])[0]:
        problem = f"torch needs CUDA {torch['cuda']}, and the driver supports {facts['driver']['cuda']}."
        yield Fault(problem, cures.install_torch(facts))
    else:
        codes = [re.findall(r"(sm|compute)_(\d+)(\d)", name)[0] for name in torch["architectures"]]
        machine_code, ptx = ([f"{a}.{b}" for kind, a, b in codes if kind == wanted] for wanted in ("sm", "compute"))
        for gpu in gpus:
            if machine_code and not runs_on(gpu["capability"], machine_code, ptx):
                problem = f"torch {torch['version']} has no code for the {gpu['name']} ({gpu['capability']})."
                yield Fault(problem, cures.install_torch(facts))


def _wheel_faults(facts: dict[str, Any], gpus: list[dict[str, str]]) -> Iterator[Fault]:
    wheel, driver, build = facts["wheel"], facts["driver"], facts["wheel"]["build"]
    replace = cures.install_best_wheel(facts)
    if len(wheel["installed"]) > 1:
        yield Fault(f"{' and '.join(wheel['installed'])} overwrite each other's files.", replace)
    elif "error" in wheel:
        yield Fault(f"The installed wheel is damaged ({wheel['error']}).", replace)
    if not build:
        if gpus and "error" not in wheel:
            yield Fault("There is an NVIDIA GPU, but this wheel has no kernels.", replace)
        return
    name = f"fusedops-{build['line']}"
    if driver is None:
        if not facts["torch"].get("rocm"):
            yield Fault("No NVIDIA driver is installed.", cures.install_driver(facts))
    elif not gpus:
        yield Fault(f"The driver finds no GPU (CUDA status {driver['status']}).", cures.find_gpu(facts))
    elif parse_version(driver["cuda"])[0] < parse_version(build["toolkit"])[0]:
        problem = f"The driver supports CUDA {driver['cuda']}, which is too old for {name}."
        yield Fault(problem, replace)
    else:
        ptx = build["ptx"] if parse_version(driver["cuda"]) >= parse_version(build["toolkit"]) else ()
        for gpu in gpus:
            if not runs_on(gpu["capability"], build["machine_code"], ptx):
                yield Fault(f"{name} has no code for the {gpu['name']} ({gpu['capability']}).", replace)


def find(facts: dict[str, Any]) -> list[Fault]:
    gpus = facts["driver"]["gpus"] if facts["driver"] else []
    return list(dict.fromkeys([*_wheel_faults(facts, gpus), *_torch_faults(facts, gpus)]))


def from_trials(facts: dict[str, Any]) -> list[Fault]:
    """What went wrong in running the ops, on a machine where `find` sees no reason for it."""
    if facts["driver"] and facts["driver"]["gpus"] and not facts["torch"]["rocm"] and not facts["torch"]["sees_gpu"]:
        return [Fault("The driver has a GPU that torch does not see.", cures.install_torch(facts))]
    on_nvidia = facts["torch"]["cuda"] and facts["torch"]["sees_gpu"]
    for row in facts["ops"]:
        if not row["ok"] or (on_nvidia and not row["detail"].startswith("kernel")):
            problem = "{op} in {dtype} does not run as it should on {device} ({detail}).".format(**row)
            problem += f" The reason: {row['reason']}" if row.get("reason") else ""
            return [Fault(problem, cures.install_best_wheel(facts))]
    return []
