"""Finds the CUDA toolkit, and proves that it can build us before any real work starts."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from fusedops._settings import PURE
from fusedops.toolchain import architectures, lines
from fusedops.toolchain.errors import BuildError

DEFAULT_HOME = Path("/usr/local/cuda")
_MANAGED = "run `python ci/build_wheel.py LINE`, which brings its own toolchain"
FOR_WINDOWS = "on Linux or in WSL, run `python3 ci/build_wheel.py LINE --platform windows-x64`, and install that wheel."


class Toolkit(NamedTuple):
    nvcc: Path
    version: str  # "12.1.105"
    targets: architectures.Architectures
    host_flags: list[str]  # For nvcc: which host compiler to use, and how.
    library_dir: Path

    @property
    def line(self) -> str:
        return "cu" + "".join(self.version.split(".")[:2])


def _run(*command: str | Path, cwd: str | None = None) -> tuple[bool, str]:
    try:
        result = subprocess.run(
            [str(word) for word in command], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        return False, str(error)
    return result.returncode == 0, result.stdout.decode(errors="replace")


def _locate_nvcc() -> Path:
    cure = f"set CUDA_HOME to a CUDA toolkit; or {_MANAGED}; or set {PURE.name}=1 for a wheel without kernels."
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            folder = Path(os.environ[variable]) / "bin"
            nvcc = folder / ("nvcc.exe" if sys.platform == "win32" else "nvcc")
            if not nvcc.is_file():
                raise BuildError(f"nvcc was not found in {folder}, where {variable} points.", cure)
            return nvcc.absolute()
    found = shutil.which("nvcc") or shutil.which("nvcc", path=str(DEFAULT_HOME / "bin"))
    if found is None:
        raise BuildError(f"nvcc was not found on PATH or in {DEFAULT_HOME}, and CUDA_HOME is not set.", cure)
    return Path(found).absolute()


def _host_compiler() -> str | None:
    return next(filter(None, map(os.environ.get, ("CUDAHOSTCXX", "NVCC_CCBIN", "CXX", "CC"))), None)


def _host_flags() -> list[str]:
    compiler = _host_compiler()
    if compiler and " " in compiler and not os.path.exists(compiler):  # "ccache g++" or "g++ -pthread"
        compiler = next((word for word in reversed(compiler.split()) if not word.startswith("-")), compiler)
    return ["-ccbin", compiler] if compiler else []


def _explain(output: str, nvcc: str) -> BuildError:
    """Name the cause of a failed trial compilation."""
    rejected = re.search(r"unsupported (GNU|clang) version[^\n]*", output)
    if rejected:
        verdict = rejected.group().split(" The nvcc")[0]
        limit = re.search(r"later than (\d+)", verdict)
        example = f" (for example CC=gcc-{limit.group(1)} CXX=g++-{limit.group(1)})" if limit else ""
        return BuildError(
            f"{nvcc} rejects the host compiler {_host_compiler() or 'on PATH'}: {verdict}",
            f"set CC and CXX to a compiler that it supports{example}, or {_MANAGED}.",
        )
    header = re.search(r"fatal error: '?([\w./-]+)'?:? (?:No such|file)", output)
    if header:
        return BuildError(
            f"{nvcc} cannot find the header {header.group(1)}.",
            f"install the CUDA runtime's development package (cuda-cudart-dev) for this toolkit, or {_MANAGED}.",
        )
    details = "\n".join(output.strip().splitlines()[:6])
    return BuildError(
        f"{nvcc} cannot compile an empty kernel:\n{details}", f"install g++ (or set CXX to one), or {_MANAGED}."
    )


def _try_compiling(nvcc: Path, flags: list[str], description: str) -> str:
    """Return nvcc's verbose log, which names the toolkit's real folders even if `nvcc` is a wrapper script."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text("#include <cuda_runtime.h>\n__global__ void trial() {}\n")
        command = [str(nvcc), *flags, "-std=c++17", "-c", "trial.cu", "-o", "trial.o"]
        succeeded, output = _run(*command, cwd=folder)
        if not succeeded:
            raise _explain(output, description)
        return _run(*command, "--dryrun", cwd=folder)[1]


def _find_runtime(nvcc: Path, log: str, description: str) -> Path:
    name = "libcudart_static.a"
    homes = [*(Path(top.strip()) for top in re.findall(r"#\$ TOP=(.+)", log)), nvcc.parents[1]]
    folders = [Path(folder) for folder in re.findall(r'"-L([^"]+)"', log)]
    folders += [home / child for home in homes for child in ("lib64", "lib")]
    folders += [Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")]  # Debian's toolkit
    for folder in folders:
        if (folder / name).is_file():
            return folder.resolve()
    raise BuildError(
        f"{name} was not found beside {description}.",
        f"install the static CUDA runtime (cuda-cudart-dev, or conda's cuda-cudart-static), or {_MANAGED}.",
    )


def find_nvcc() -> tuple[Path, str]:
    """Return its path and version."""
    nvcc = _locate_nvcc()
    output = _run(nvcc, "--version")[1]
    version = re.search(r"\bV(\d+\.\d+\.\d+)", output)
    if version is None:
        raise BuildError(f"`{nvcc} --version` printed {output.strip()!r}.", f"repair that toolkit, or {_MANAGED}.")
    return nvcc, version.group(1)


def find_working() -> Toolkit:
    if sys.platform == "win32":
        raise BuildError("the kernels are not compiled on Windows.", FOR_WINDOWS)
    nvcc, version = find_nvcc()
    major, minor, _ = map(int, version.split("."))
    release, description = (major, minor), f"nvcc {version} ({nvcc})"
    line = lines.nearest_line(release)
    if release < line.release:
        raise BuildError(f"{description} is too old.", f"use CUDA {line.toolkit} or later, or {_MANAGED}.")

    supported = [f"{a}.{b}" for a, b in re.findall(r"sm_(\d+)(\d)\b", _run(nvcc, "--list-gpu-code")[1])]
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    targets = architectures.choose(requested, line.architectures, supported, description)
    if not Path(sysconfig.get_paths()["include"], "Python.h").is_file():
        raise BuildError(f"Python.h is missing for {sys.executable}.", f"install python3-dev, or {_MANAGED}.")
    host_flags = _host_flags()
    log = _try_compiling(nvcc, [*host_flags, *targets.flags()], description)
    return Toolkit(nvcc, version, targets, host_flags, _find_runtime(nvcc, log, description))
