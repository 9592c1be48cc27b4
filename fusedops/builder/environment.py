"""The Python and torch that a build is for, and the GPUs that it gets code for."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.toolchain import architectures, cache
from fusedops.toolchain.architectures import Architectures
from fusedops.toolchain.errors import BuildError

SCRIPTS = Path(__file__).with_name("scripts")  # They run in the target's Python, which may have no fusedops.
IN_TARGET = SCRIPTS / "in_target.py"
DROP_IN = Path(__file__).parents[1] / "dropin" / "startup"
BUILDING = "FUSEDOPS_BUILDING"  # Tells a drop-in that is enabled in the target to let the compiler run.


class Environment(NamedTuple):
    python: str
    python_version: str  # "3.12"
    abi: str  # "cpython-312-x86_64-linux-gnu"
    python_include: str
    conda_prefix: str | None
    torch_folder: str
    torch: str
    cuda: str
    cxx11_abi: int
    standard: int  # The C++ standard that torch's headers need.
    nvidia_folders: list[str]  # Of the `nvidia-*` wheels that came with torch.

    @property
    def nvcc(self) -> str:
        """Its release. 11.8 is the only nvcc 11 that can be fetched, and it serves every 11.x."""
        return "11.8" if self.cuda.startswith("11.") else self.cuda


class Wanted(NamedTuple):
    gpus: Architectures
    is_guess: bool  # They are torch's own list, for want of any other.


def variables(*python_path: str | Path) -> dict[str, str]:
    """The user's without the drop-in, and with these folders first on Python's path."""
    own = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = [*map(str, python_path), *(entry for entry in own if Path(entry).name != "startup" or not _is_ours(entry))]
    kept = {name: value for name, value in os.environ.items() if name != "FUSEDOPS_BUILD"}
    return {**kept, "PYTHONPATH": os.pathsep.join(path), BUILDING: "1", "PYTHONUNBUFFERED": "1"}


def _is_ours(folder: str) -> bool:
    return Path(folder).resolve().parents[1].name == "fusedops"


def ask(python: str, *question: str | Path, env: dict[str, str] | None = None) -> Any:
    command = [python, str(IN_TARGET), *map(str, question)]
    result = subprocess.run(command, env=env or variables(), capture_output=True, check=False)
    if result.returncode:
        raise subprocess.SubprocessError((os.fsdecode(result.stderr).strip().splitlines() or ["no output"])[-1])
    return json.loads(result.stdout.splitlines()[-1])


def _executable(python: str) -> str:
    """Not resolved: a virtual environment's Python is a link to another."""
    found = shutil.which(os.path.join(python, "bin", "python") if os.path.isdir(python) else python)
    if found is None:
        raise BuildError(f"{python} is not a Python or an environment.", "give --python the path of either.")
    return os.path.abspath(found)


def examine(python: str) -> Environment:
    if sys.platform != "linux":
        raise BuildError(
            "extensions are built only on Linux. On Windows they need Microsoft's compiler, which cannot be fetched.",
            "use WSL, or install Visual Studio's Build Tools and the CUDA toolkit of your torch, and use pip itself.",
        )
    python = _executable(python)
    try:
        found = Environment(python, **ask(python, "facts"))
    except subprocess.SubprocessError as error:
        cure = "install a CUDA build of torch there first, or use --python."
        raise BuildError(f"{python} cannot import torch ({error}).", cure) from None
    if not found.cuda:
        raise BuildError(
            f"torch {found.torch} in {python} is not a CUDA build, so it has no CUDA libraries to link with.",
            "install a CUDA build of torch, which needs no GPU, or use --python for an environment with one.",
        )
    if int(found.cuda.split(".")[0]) < 11:
        raise BuildError(
            f"torch {found.torch} is built for CUDA {found.cuda}, and no nvcc before 11.8 can be fetched.",
            "install a torch for CUDA 11 or later, such as 1.13.1, which runs on Python 3.7 and needs driver 450.",
        )
    return found


def _torchs_architectures(target: Environment) -> str:
    """Importing torch takes seconds, so the answer is kept."""

    def make(folder: Path) -> None:
        folder.mkdir()
        (folder / "list").write_text(ask(target.python, "architectures"), encoding="ascii")

    folder = cache.cached("torch-gpus", (target.torch_folder, target.torch, target.cuda), make, title=None)
    return (folder / "list").read_text(encoding="ascii")


def choose_architectures(requested: str | None, target: Environment) -> Wanted:
    chosen = architectures.parse(requested or os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not chosen.machine_code:
        with contextlib.suppress(BuildError):
            chosen = architectures.parse("native")
    if chosen.machine_code:
        return Wanted(chosen, False)
    words = re.findall(r"(sm|compute)_(\d+)(\d)", _torchs_architectures(target))
    return Wanted(architectures.parse(" ".join(f"{a}.{b}{'+PTX' * (kind == 'compute')}" for kind, a, b in words)), True)
