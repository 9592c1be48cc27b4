"""From facts to faults: one sentence and one command each."""

from __future__ import annotations

import re
from typing import Any, Iterator, NamedTuple, Sequence

from fusedops._versions import parse_version

_PURE = "pure"


class Fault(NamedTuple):
    problem: str
    cure: str


def _runs_on(capability: str, machine_code: Sequence[str], ptx: Sequence[str]) -> bool:
    """Machine code serves later minors of its major, and PTX everything later."""
    gpu = parse_version(capability)
    native = any(code[0] == gpu[0] and code <= gpu for code in map(parse_version, machine_code))
    return native or any(parse_version(code) <= gpu for code in ptx)


def _best_line(facts: dict[str, Any], lines: dict[str, Any]) -> str | None:
    """The newest line that this driver runs and that has machine code for every GPU."""
    driver, build = facts["driver"], facts["wheel"]["build"]
    if not (driver and driver["gpus"]):
        return str(build["line"]) if build and build["line"] in lines else _PURE
    fitting = [
        name
        for name, line in lines.items()
        if parse_version(line["toolkit"])[0] <= parse_version(driver["cuda"])[0]
        and all(_runs_on(gpu["capability"], line["machine_code"], ()) for gpu in driver["gpus"])
    ]
    return max(fitting, key=lambda name: parse_version(lines[name]["toolkit"]), default=None)


def _replace(facts: dict[str, Any], line: str | None) -> str:
    """The commands, run in a clone, that leave exactly one wheel installed. None builds for these very GPUs."""
    remove = f"pip uninstall -y {' '.join(facts['wheel']['installed'] or ['fusedops'])}"
    if line is None:
        return f"{remove} && TORCH_CUDA_ARCH_LIST=native pip install ."
    wheel = "fusedops" if line == _PURE else f"fusedops_{line}"
    return f"python ci/build_wheel.py {line} && {remove} && pip install wheelhouse/{wheel}-*.whl"


def _install_driver(facts: dict[str, Any]) -> str:
    if facts["python"]["platform"] == "win32":
        return "start https://www.nvidia.com/drivers"
    return "sudo ubuntu-drivers install && sudo reboot  # or your distribution's NVIDIA driver package"


def _install_torch(facts: dict[str, Any], old: bool = False) -> str:
    if facts["python"]["platform"] == "win32":  # There, pip's default torch has no CUDA.
        return "start https://pytorch.org/get-started/locally/"
    # 2.6 is the last default build with code from Maxwell on, and it runs on CUDA 12 drivers.
    return "pip install --force-reinstall " + ("'torch==2.6.*'" if old else "--upgrade torch")


def _torch_faults(facts: dict[str, Any], gpus: list[dict[str, str]]) -> Iterator[Fault]:
    torch = facts["torch"]
    if "error" in torch:
        if torch["missing"]:
            yield Fault("torch is not installed.", "pip install torch")
        else:
            yield Fault(f"torch does not import ({torch['error']}).", "pip install --force-reinstall --upgrade torch")
    elif torch["rocm"]:
        if facts["wheel"]["build"]:
            yield Fault(
                f"torch {torch['version']} is a ROCm build, so the kernels are never used.", _replace(facts, _PURE)
            )
    elif not torch["cuda"]:
        if gpus or facts["wheel"]["build"]:
            yield Fault(f"torch {torch['version']} is CPU-only, so the kernels are never used.", _install_torch(facts))
    elif gpus and parse_version(torch["cuda"])[0] > parse_version(facts["driver"]["cuda"])[0]:
        problem = f"torch needs CUDA {torch['cuda']}, and the driver supports {facts['driver']['cuda']}."
        yield Fault(problem, _install_driver(facts))
    else:
        codes = [re.findall(r"(sm|compute)_(\d+)(\d)", name)[0] for name in torch["architectures"]]
        machine_code, ptx = ([f"{a}.{b}" for kind, a, b in codes if kind == wanted] for wanted in ("sm", "compute"))
        for gpu in gpus:
            if machine_code and not _runs_on(gpu["capability"], machine_code, ptx):
                old = parse_version(gpu["capability"]) < min(map(parse_version, machine_code))
                problem = f"torch {torch['version']} has no code for the {gpu['name']} ({gpu['capability']})."
                yield Fault(problem, _install_torch(facts, old))


def _wheel_faults(facts: dict[str, Any], gpus: list[dict[str, str]], lines: dict[str, Any]) -> Iterator[Fault]:
    wheel, driver, build = facts["wheel"], facts["driver"], facts["wheel"]["build"]
    best = _best_line(facts, lines)
    if len(wheel["installed"]) > 1:
        yield Fault(f"{' and '.join(wheel['installed'])} overwrite each other's files.", _replace(facts, best))
    elif "error" in wheel:
        yield Fault(f"The installed wheel is damaged ({wheel['error']}).", _replace(facts, best))
    if not build:
        if gpus and "error" not in wheel:
            yield Fault("There is an NVIDIA GPU, but this wheel has no kernels.", _replace(facts, best))
        return
    name = f"fusedops-{build['line']}"
    if driver is None:
        if not facts["torch"].get("rocm"):
            yield Fault("No NVIDIA driver is installed.", _install_driver(facts))
    elif not gpus:
        yield Fault(
            f"The driver finds no GPU (CUDA status {driver['status']}).", "unset CUDA_VISIBLE_DEVICES; nvidia-smi"
        )
    elif parse_version(driver["cuda"])[0] < parse_version(build["toolkit"])[0]:
        problem = f"The driver supports CUDA {driver['cuda']}, which is too old for {name}."
        yield Fault(problem, _replace(facts, best) if best else _install_driver(facts))
    else:
        ptx = build["ptx"] if parse_version(driver["cuda"]) >= parse_version(build["toolkit"]) else ()
        for gpu in gpus:
            if not _runs_on(gpu["capability"], build["machine_code"], ptx):
                yield Fault(f"{name} has no code for the {gpu['name']} ({gpu['capability']}).", _replace(facts, best))


def find(facts: dict[str, Any], lines: dict[str, Any]) -> list[Fault]:
    """`lines` is the release matrix, as _build_info.read_lines gives it."""
    gpus = facts["driver"]["gpus"] if facts["driver"] else []
    return list(dict.fromkeys([*_wheel_faults(facts, gpus, lines), *_torch_faults(facts, gpus)]))


def from_trials(facts: dict[str, Any], lines: dict[str, Any]) -> list[Fault]:
    """What went wrong in running the ops, on a machine where `find` sees no reason for it."""
    if facts["driver"] and facts["driver"]["gpus"] and not facts["torch"]["rocm"] and not facts["torch"]["sees_gpu"]:
        return [Fault("The driver has a GPU that torch does not see.", _install_torch(facts))]
    on_nvidia = facts["torch"]["cuda"] and facts["torch"]["sees_gpu"]
    for row in facts["ops"]:
        if not row["ok"] or (on_nvidia and not row["detail"].startswith("kernel")):
            problem = "{op} in {dtype} does not run as it should on {device} ({detail}).".format(**row)
            return [Fault(problem, _replace(facts, _best_line(facts, lines)))]
    return []
