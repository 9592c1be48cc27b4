"""Time a first build of each project: by its own setup.py, and by `fusedops build`, with the same compilers.

Both sides make a wheel from a fresh copy. The toolchain is fetched beforehand, and nothing else is cached. setup.py
gets the header of cures too, since many projects no longer compile without it.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
import zipfile
from pathlib import Path
from typing import NamedTuple

from fusedops.builder import environment, tools
from fusedops.builder.compiler.search import HEADERS
from fusedops.builder.home import Home
from fusedops.prebuilt import binaries
from fusedops.toolchain import cache


class Timing(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    gpus: list[str]  # Those that its wheel has machine code for.


def plain_variables(home: Home, scratch: Path) -> dict[str, str]:
    """As on a machine that has this toolkit installed."""
    toolchain, cuda, python = home.toolchain(), scratch / "cuda", tools.python_stand_in(home.target)
    nvcc, gcc, gxx = (toolchain.programs[name] for name in ("nvcc", "gcc", "g++"))
    (cuda / "bin").mkdir(parents=True)
    for name in ("include", "lib64"):
        (cuda / name).symlink_to(home.cuda / name)
    (cuda / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec {nvcc} "$@"\n', encoding="utf-8")
    (cuda / "bin" / "nvcc").chmod(0o755)
    packages, cures = tools.build_packages(sys.executable, home.target.abi), f"-include {HEADERS}/fusedops_cures.h"
    return {
        **{"CUDA_HOME": str(cuda), "FORCE_CUDA": "1", "CC": gcc, "CXX": gxx},
        **{"LDSHARED": f"{gxx} -shared", "LDCXXSHARED": f"{gxx} -shared", "CPATH": str(python or "")},
        **{"CFLAGS": f"-O2 -DNDEBUG {cures}", "CXXFLAGS": f"-O2 -DNDEBUG {cures}", "NVCC_PREPEND_FLAGS": cures},
        **{"PYTHONPATH": str(packages), "PATH": os.pathsep.join([str(packages / "bin"), os.environ["PATH"]])},
    }


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def timed(project: Path, folder: Path, arguments: list[str], variables: dict[str, str]) -> Timing:
    shutil.copytree(project, folder, symlinks=True, ignore=shutil.ignore_patterns("build", "dist", "*.egg-info"))
    (folder / "unique.txt").write_text(uuid.uuid4().hex, encoding="ascii")  # So that no earlier wheel is reused.
    cpu, wall = _children_cpu_seconds(), time.perf_counter()
    command, variables = [sys.executable, *arguments], {**os.environ, **variables}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    cpu, wall = _children_cpu_seconds() - cpu, time.perf_counter() - wall
    if result.returncode:
        sys.exit(f"{result.stdout[-3000:]}{result.stderr[-3000:]}\n`python {' '.join(arguments)}` failed in {project}.")
    for wheel in folder.glob("dist/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "unpacked")
    gpus = {gpu for module in folder.glob("unpacked/**/*.so") for gpu in binaries.read(str(module)).machine_code}
    return Timing(round(cpu, 1), round(wall, 1), sorted(gpus))


def compare(project: Path, architectures: str, home: Home, scratch: Path) -> tuple[Timing, Timing]:
    shared = {"TORCH_CUDA_ARCH_LIST": architectures, "CCACHE_DIR": str(scratch / "objects")}
    plain = timed(project, scratch / "plain", ["setup.py", "bdist_wheel"], {**plain_variables(home, scratch), **shared})
    for outlines in cache.cache_root().glob("outlines-*"):
        shutil.rmtree(outlines, ignore_errors=True)
    return plain, timed(project, scratch / "ours", ["-m", "fusedops", "build", "setup.py", "--out", "dist"], shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+", type=Path, metavar="PROJECT", help="a folder that has a setup.py")
    parser.add_argument("--arch", default="8.6", metavar="LIST", help="the GPUs, as TORCH_CUDA_ARCH_LIST spells them")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave both sides' copies and wheels in there")
    options = parser.parse_args()
    for project in (project for project in options.projects if not (project / "setup.py").is_file()):
        parser.error(f"{project} has no setup.py. Name the folder that has.")
    home, ratios = Home.of(environment.examine(sys.executable)), []
    tools.auditwheel()
    for project in options.projects:
        with tempfile.TemporaryDirectory() as scratch:
            plain, ours = compare(project, options.arch, home, Path(scratch))
            if options.keep:
                shutil.copytree(scratch, options.keep / project.resolve().name, symlinks=True)
        ratios.append(ours.cpu_seconds / plain.cpu_seconds)
        sides = {"setup.py": plain._asdict(), "fusedops": ours._asdict()}
        print(json.dumps({"project": project.resolve().name, **sides, "ratio": round(ratios[-1], 2)}), flush=True)
        if plain.gpus != ours.gpus:
            print(f"{project} chooses its own GPUs, so the two sides have not done the same work.", file=sys.stderr)
    print(f"Geometric mean of fusedops' CPU time over setup.py's: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
