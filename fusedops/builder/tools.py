"""Fetches what a build for one environment needs, into the cache."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import NamedTuple

from fusedops.builder.environment import Environment
from fusedops.toolchain import cache, compilers, conda, debian, pypi
from fusedops.toolchain.errors import BuildError

# Every nvcc from 11.8 accepts this gcc. A later one would make wheels that need a later libstdc++.
_GCC = "11.4"
_GCC_FOR_CXX20 = "12"
# Code from gcc 11 calls functions that RHEL 8's and Ubuntu 20.04's libstdc++ lack. Builds of torch with the C++11 ABI
# bring those functions along, and earlier builds do not.
_GCC_FOR_OLD_ABI = "10"
_MATH_LIBRARIES = ("cublas", "cusparse", "cusolver", "curand", "cufft")
# Old setup.py files import pkg_resources, which setuptools 82 removed. run_pip.py relies on parts of pip.
_BUILD_PACKAGES = ("pip<27", "setuptools<82", "wheel", "packaging", "tomli", "ninja")


class Compilers(NamedTuple):
    gcc: Path  # A conda prefix with gcc and a sysroot.
    cuda: Path  # The folder that has bin/nvcc.

    def gnu(self, name: str) -> Path:
        return self.gcc / "bin" / f"{platform.machine()}-conda-linux-gnu-{name}"

    @property
    def cuda_files(self) -> Path:
        return next(self.cuda.glob("targets/*"), self.cuda)


def _compiler_specs(target: Environment) -> list[str]:
    subdir, glibc = ("linux-64", "2.17") if platform.machine() == "x86_64" else ("linux-aarch64", "2.28")
    gcc = _GCC_FOR_CXX20 if target.standard >= 20 else _GCC if target.cxx11_abi else _GCC_FOR_OLD_ABI
    specs = [f"gxx_impl_{subdir}={gcc}", f"sysroot_{subdir}={glibc}"]
    if target.nvcc == "11.8":
        return specs
    specs += [f"cuda-version={target.nvcc}", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static"]
    specs += ["cuda-driver-dev", "cuda-cuobjdump", "cuda-profiler-api"]
    # A torch from pip has these headers beside it. One from conda has not.
    if not any(Path(folder, "include", "cublas_v2.h").is_file() for folder in target.nvidia_folders):
        specs += [f"lib{name}-dev" for name in _MATH_LIBRARIES]
    return specs


def fetch_compilers(target: Environment) -> Compilers:
    if target.nvcc == "11.8" and platform.machine() != "x86_64":
        raise BuildError(f"there is no nvcc 11.8 for {platform.machine()}.", "install a torch for CUDA 12 or later.")
    specs = _compiler_specs(target)
    prefix = cache.cached(f"toolchain-cuda{target.nvcc}", specs, lambda folder: compilers.install(folder, specs))
    return Compilers(prefix, debian.cuda_home() if target.nvcc == "11.8" else prefix)


def python_stand_in(target: Environment) -> Path | None:
    """Headers for a Python that has none. Debian's pyconfig.h only points into /usr/include."""
    config = Path(target.python_include, "pyconfig.h")
    if config.with_name("Python.h").is_file() and b"SIZEOF_LONG" in config.read_bytes():
        return None
    prefix = conda.prefix_with(f"python-{target.python_version}", f"python={target.python_version}", "pip>=23")
    return next(prefix.glob("include/python3*/Python.h")).parent


def build_packages(python: str, abi: str) -> Path:
    """That Python installs them, so that their bytecode is its own."""
    recipe = abi, _BUILD_PACKAGES
    return cache.cached("setuptools", recipe, lambda folder: pypi.install_into(folder, _BUILD_PACKAGES, python))


def auditwheel() -> Path:
    """A folder of programs, with a Python that has it."""
    return conda.prefix_with("auditwheel", "python=3.12", "auditwheel>=6.3", "patchelf") / "bin"
