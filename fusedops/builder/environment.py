"""The Python and torch that a wheel is built for, and the GPUs that it gets code for."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.toolchain import architectures, cache
from fusedops.toolchain.architectures import Architectures
from fusedops.toolchain.errors import BuildError

IN_TARGET = Path(__file__).with_name("in_target.py")
BUILDING = "FUSEDOPS_BUILDING"  # Tells a drop-in that is enabled in the target to let the compiler run.


class Environment(NamedTuple):
    python: str
    python_version: str  # "3.12"
    abi: str  # "cpython-312-x86_64-linux-gnu"
    python_include: str
    torch_folder: str
    torch: str
    cuda: str | None
    cxx11_abi: int
    standard: int  # The C++ standard that torch's headers need.
    torch_architectures: str
    nvidia_folders: list[str]  # Of the `nvidia-*` wheels that came with torch.


def variables() -> dict[str, str]:
    """Ours, without what would bring this environment's packages or the drop-in into another Python."""
    dropped = ("PYTHONPATH", "PYTHONHOME", "FUSEDOPS_BUILD")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return {**kept, BUILDING: "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}


def _ask(python: str, question: str) -> Any:
    command = [python, str(IN_TARGET), question]
    result = subprocess.run(command, env=variables(), capture_output=True, text=True, check=False)
    if result.returncode:
        last = (result.stderr.strip().splitlines() or ["no output"])[-1]
        raise BuildError(
            f"{python} cannot import torch ({last}).", "install a CUDA build of torch there, or use --python."
        )
    return json.loads(result.stdout.splitlines()[-1])


def _executable(python: str) -> str:
    """Not resolved: a virtual environment's Python is a link to another."""
    found = shutil.which(os.path.join(python, "bin", "python") if os.path.isdir(python) else python)
    if found is None:
        raise BuildError(f"{python} is not a Python or an environment.", "give --python the path of either.")
    return os.path.abspath(found)


def examine(python: str) -> Environment:
    python = _executable(python)

    def make(folder: Path) -> None:
        folder.mkdir()
        (folder / "facts.json").write_text(json.dumps(_ask(python, "facts")), encoding="utf-8")

    # Importing torch takes seconds, so its facts are kept until its files change.
    folder = cache.cached("torch-facts", (python, _ask(python, "stamp")), make, title=f"Examining {python}")
    found = Environment(python, **json.loads((folder / "facts.json").read_text(encoding="utf-8")))
    if found.cuda is None:
        raise BuildError(
            f"torch {found.torch} in {python} is not a CUDA build, so it has no CUDA libraries to link with.",
            "install a CUDA build of torch, which needs no GPU, or use --python for an environment with one.",
        )
    if int(found.cuda.split(".")[0]) < 12:
        raise BuildError(
            f"torch {found.torch} is built for CUDA {found.cuda}, and conda-forge has no nvcc before 12.0.",
            "install torch 2.1 or later for CUDA 12, which needs driver 525.",
        )
    return found


def choose_architectures(requested: str | None, environment: Environment) -> Architectures:
    chosen = architectures.parse(requested or os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not chosen.machine_code:
        with contextlib.suppress(BuildError):
            chosen = architectures.parse("native")
    if not chosen.machine_code:
        words = re.findall(r"(sm|compute)_(\d+)(\d)", environment.torch_architectures)
        chosen = architectures.parse(" ".join(f"{a}.{b}{'+PTX' * (kind == 'compute')}" for kind, a, b in words))
    return chosen
