"""The commands that cure each fault, for the Python, platform, driver and GPU in the facts.

Each stands on a line of its own and uses no `&&`, wildcard or variable, so that it means the same in sh, cmd and
PowerShell. What has to be done by hand, or on another machine, is a sentence that starts with "#".
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from typing import Any, NamedTuple, Sequence

from fusedops import __version__
from fusedops._settings import DEBIAN_MIRROR
from fusedops._versions import parse_version
from fusedops.prebuilt.binaries import runs_on
from fusedops.toolchain import architectures
from fusedops.toolchain.lines import LINES, Line

_PURE = "pure"
_JETSON_GPUS = ("5.3", "6.2", "7.2", "8.7", "11.0")


class _TorchBuild(NamedTuple):
    requirement: str
    cuda: int  # The driver must support this major version.
    pythons: tuple[int, int]  # The first and the last minor version of Python 3.
    gpus: tuple[float, float]  # The lowest and the highest compute capability.


# The builds for Linux on x86-64 that pip installs by default, newest first.
_TORCH_BUILDS = (
    _TorchBuild("torch", 13, (10, 99), (7.5, 99)),
    _TorchBuild("torch==2.9.1", 12, (10, 14), (7.0, 12.9)),
    _TorchBuild("torch==2.8.0", 12, (9, 13), (7.0, 12.9)),
    _TorchBuild("torch==2.6.0", 12, (9, 13), (5.0, 9.0)),
    _TorchBuild("torch==2.4.1", 12, (8, 12), (5.0, 9.0)),
    _TorchBuild("torch==2.0.1", 11, (8, 11), (5.0, 9.0)),
    _TorchBuild("torch==1.13.1", 11, (7, 10), (5.0, 8.9)),
)


def _gpus(facts: dict[str, Any]) -> list[str]:
    return [gpu["capability"] for gpu in facts["driver"]["gpus"]] if facts["driver"] else []


def _is_windows(facts: dict[str, Any]) -> bool:
    return bool(facts["python"]["platform"] == "win32")


def _is_jetson(facts: dict[str, Any]) -> bool:
    return facts["system"]["jetson"] or any(gpu in _JETSON_GPUS for gpu in _gpus(facts))


def _python(executable: str, is_windows: bool) -> str:
    """A bare `python` or `pip` may belong to another environment."""
    for name in ("python", "python3"):
        found = shutil.which(name)
        if found and os.path.dirname(found) == os.path.dirname(executable) and os.path.samefile(found, executable):
            return name
    if not is_windows:
        return shlex.quote(executable)
    # cmd needs quotes round a space, and PowerShell takes a quoted first word for a string. Both accept this.
    return f'{executable[:3]}"{executable[3:]}"' if " " in executable else executable


def _own_python(facts: dict[str, Any]) -> str:
    return _python(facts["python"]["executable"], _is_windows(facts))


def _build_for_windows(python: str, line: str, installed: Sequence[str]) -> str:
    return (
        "# Windows wheels are built on Linux. This command uses WSL; any other Linux machine will do too.\n"
        f"wsl.exe python3 ci/build_wheel.py {line} --platform windows-x64\n"
        f"{python} -m pip uninstall -y {' '.join(installed or ['fusedops'])}\n"
        f"{python} -m pip install --no-deps wheelhouse/fusedops_{line}-{__version__}-cp37-abi3-win_amd64.whl"
    )


def reinstall() -> str:
    """For when the facts could not be gathered."""
    if sys.platform == "win32":
        return _build_for_windows(_python(sys.executable, True), "cu121", [f"fusedops-{line}" for line in LINES])
    return f"{_python(sys.executable, False)} ci/build_wheel.py cu121 --install"


def _build(facts: dict[str, Any], line: str) -> str:
    command = f"{_own_python(facts)} ci/build_wheel.py {line} --install"
    if facts["system"]["runs_build_scripts"]:
        return command
    first = "# The build cannot start from Python 3.7 alone. Install conda, or any later Python beside it. Then:\n"
    return first + command


def install_pure_wheel(facts: dict[str, Any]) -> str:
    return _build(facts, _PURE)


def _build_line(facts: dict[str, Any], line: Line) -> str:
    system, first = facts["system"], ""
    if not line.nvcc_package and parse_version(system["nvcc"] or "") != line.release:
        first = f"# Its nvcc is Debian's. On another distribution, first set {DEBIAN_MIRROR.name} to a Debian mirror.\n"
    if _is_windows(facts):
        return first + _build_for_windows(_own_python(facts), line.name, facts["wheel"]["installed"])
    return first + _build(facts, line.name)


def _build_for_these_gpus(facts: dict[str, Any]) -> str:
    if _is_windows(facts):
        return "# No Windows wheel has machine code for this GPU. Run your program in WSL, and ask doctor there."
    python, installed = _own_python(facts), " ".join(facts["wheel"]["installed"] or ["fusedops"])
    has_toolkit = parse_version(facts["system"]["nvcc"] or "") >= (11, 8)
    source = "JetPack 6 or later" if _is_jetson(facts) else "a CUDA toolkit that knows this GPU"
    first = [] if has_toolkit else [f"# Install {source}, for its nvcc, and then:"]
    build = f"env TORCH_CUDA_ARCH_LIST=native {python} -m pip install ."
    return "\n".join([*first, f"{python} -m pip uninstall -y {installed}", build])


def install_best_wheel(facts: dict[str, Any]) -> str:
    """The newest line that this driver runs and that has machine code for every GPU."""
    gpus, build = _gpus(facts), facts["wheel"]["build"]
    if not gpus and not (build and build["line"] in LINES):
        return install_pure_wheel(facts)
    platform = "windows-x64" if _is_windows(facts) else f"linux-{facts['system']['processor']}"
    has_code = [
        line
        for line in sorted(LINES.values(), key=lambda line: line.release, reverse=True)
        if platform in line.platforms
        and all(runs_on(gpu, architectures.parse(line.architectures).machine_code, ()) for gpu in gpus)
    ]
    if _is_jetson(facts) or not has_code:
        return _build_for_these_gpus(facts)
    driver = parse_version(facts["driver"]["cuda"])[0] if gpus else 0
    fitting = [line for line in has_code if line.release[0] <= driver] if gpus else [LINES[build["line"]]]
    return _build_line(facts, fitting[0]) if fitting else install_driver(facts)


def install_driver(facts: dict[str, Any]) -> str:
    system = facts["system"]
    if _is_jetson(facts):
        return (
            "# A Jetson's driver comes with JetPack. Install a current one; start containers with `--runtime nvidia`."
        )
    if system["container"]:
        return (
            "# A container uses its host's driver. Install or update that on the host, and start the container with\n"
            "# `--gpus all` (Docker), `--device nvidia.com/gpu=all` (Podman) or `--nv` (Apptainer)."
        )
    if system["wsl"]:
        return "# Install or update the driver in Windows, and none in WSL. Then:\nwsl.exe --shutdown"
    if _is_windows(facts):
        return "start https://www.nvidia.com/drivers"
    if system["ubuntu_drivers"]:
        return "sudo ubuntu-drivers install\nsudo reboot"
    return "# Install your distribution's current NVIDIA driver package, and restart the machine."


def find_gpu(facts: dict[str, Any]) -> str:
    system = facts["system"]
    if system["hidden_gpus"]:
        return (
            "# CUDA_VISIBLE_DEVICES is set, and may hide every GPU. Remove it, or choose from this list:\nnvidia-smi -L"
        )
    return install_driver(facts) if system["container"] or system["wsl"] else "nvidia-smi"


def install_torch(facts: dict[str, Any]) -> str:
    """A torch that has this Python, runs on this driver and has code for these GPUs. A torchvision for the old one
    would no longer import."""
    companions = "".join(f" {name}" for name in facts["torch"]["companions"])
    gpus, pip = [float(gpu) for gpu in _gpus(facts)], f"{_own_python(facts)} -m pip install"
    pip += "" if facts["torch"].get("missing") else " --force-reinstall"
    if not gpus:
        return f"{pip} --upgrade torch{companions}"
    if _is_jetson(facts):
        return "# A Jetson needs NVIDIA's own build of torch for its JetPack release. pip's default build will not do."
    cuda, minor = facts["driver"]["cuda"], parse_version(facts["python"]["version"])[1]
    if _is_windows(facts) or facts["system"]["processor"] != "x86_64":  # There, pip's default may have no CUDA.
        page = "start " * _is_windows(facts) or "# "
        return (
            f"# Choose a build for CUDA {cuda} or older on this page:\n{page}https://pytorch.org/get-started/locally/"
        )
    for_gpus = [build for build in _TORCH_BUILDS if build.gpus[0] <= min(gpus) and max(gpus) <= build.gpus[1]]
    for_driver = [build for build in for_gpus if build.cuda <= parse_version(cuda)[0]]
    for build in for_driver:
        if build.pythons[0] <= minor <= build.pythons[1]:
            return f"{pip} --upgrade {build.requirement}{companions}"
    if for_driver:
        requirement, _, (first, last), _ = for_driver[0]
        pythons = f"3.{first} or later" if last == 99 else f"3.{first} to 3.{last}"
        return f"# No torch for Python 3.{minor} fits this driver and GPU. Use Python {pythons}, with {requirement}."
    return install_driver(facts) if for_gpus else "# No current torch has code for this GPU."
