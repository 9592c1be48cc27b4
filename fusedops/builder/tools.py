"""Fetches what a build for one environment needs, into the cache."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import NamedTuple

from fusedops.builder.environment import Environment
from fusedops.builder.wrapper import ODD
from fusedops.toolchain import cache, compilers, conda
from fusedops.toolchain.commands import run
from fusedops.toolchain.errors import BuildError

# Every nvcc from 12.0 accepts this gcc. A later one would make wheels that need a later libstdc++.
_GCC = "11.4"
_GCC_FOR_CXX20 = "12"
# Code from gcc 11 calls functions that RHEL 8's and Ubuntu 20.04's libstdc++ lack. Builds of torch with the C++11 ABI
# bring those functions along, and earlier builds do not.
_GCC_FOR_OLD_ABI = "10"
_MATH_LIBRARIES = ("cublas", "cusparse", "cusolver", "curand", "cufft")
# Old setup.py files import pkg_resources, which setuptools 82 removed. Without setuptools-scm, a project that takes its
# version from it gets 0.0.0.
_BUILD_PACKAGES = ("pip", "setuptools<80", "setuptools-scm<9", "wheel", "packaging", "tomli")


class Tools(NamedTuple):
    compilers: Path  # A conda prefix with nvcc, gcc and a sysroot.
    packers: Path  # One with auditwheel, patchelf, wheel, ninja and pip.
    packages: Path  # What the target's Python builds with.
    python_include: Path | None  # If the target's own headers are missing or of no use.

    def gnu(self, name: str) -> Path:
        return self.compilers / "bin" / f"{platform.machine()}-conda-linux-gnu-{name}"

    @property
    def cuda_files(self) -> Path:
        return next(self.compilers.glob("targets/*"))


def _compiler_specs(environment: Environment) -> list[str]:
    subdir, glibc = ("linux-64", "2.17") if platform.machine() == "x86_64" else ("linux-aarch64", "2.28")
    gcc = _GCC_FOR_CXX20 if environment.standard >= 20 else _GCC if environment.cxx11_abi else _GCC_FOR_OLD_ABI
    specs = [f"gxx_impl_{subdir}={gcc}", f"sysroot_{subdir}={glibc}", f"cuda-version={environment.cuda}"]
    specs += ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-driver-dev", "cuda-cuobjdump"]
    specs.append("cuda-profiler-api")
    # A torch from pip has these headers beside it. One from conda has not.
    if not any(Path(folder, "include", "cublas_v2.h").is_file() for folder in environment.nvidia_folders):
        specs += [f"lib{name}-dev" for name in _MATH_LIBRARIES]
    return specs


def _python_include(environment: Environment) -> Path | None:
    """Debian's pyconfig.h only points into /usr/include, which our sysroot replaces."""
    config = Path(environment.python_include, "pyconfig.h")
    if config.with_name("Python.h").is_file() and b"SIZEOF_LONG" in config.read_bytes():
        return None
    prefix = conda.prefix_with(
        f"python-{environment.python_version}", f"python={environment.python_version}", "pip>=23"
    )
    return next(prefix.glob("include/python3*/Python.h")).parent


def fetch(environment: Environment) -> Tools:
    if ODD.search(str(cache.cache_root())):
        raise BuildError(
            f"the cache is {cache.cache_root()}, and nvcc cannot run from a path with spaces or punctuation.",
            "set FUSEDOPS_CACHE to a plainer folder.",
        )
    specs = _compiler_specs(environment)
    toolchain = cache.cached(
        f"toolchain-cuda{environment.cuda}", specs, lambda folder: compilers.install(folder, specs)
    )
    packers = conda.prefix_with("packers", "python=3.12", "auditwheel>=6.3", "patchelf", "wheel", "ninja", "pip")

    def make(folder: Path) -> None:
        options = ["--target", folder, "--python-version", environment.python_version, "--only-binary=:all:"]
        run(
            packers / "bin" / "python", "-m", "pip", "install", *map(str, options), *_BUILD_PACKAGES, show="Downloading"
        )

    packages = cache.cached(f"setuptools-{environment.python_version}", _BUILD_PACKAGES, make)
    return Tools(toolchain, packers, packages, _python_include(environment))
