"""Corrects the flags that need no look at the source."""

from __future__ import annotations

import re

from fusedops.builder import cures
from fusedops.builder.compiler.arguments import Arguments, without
from fusedops.builder.compiler.context import Toolchain
from fusedops.prebuilt.keys import split_architectures
from fusedops.toolchain.architectures import Architectures, number

_C_STANDARD = re.compile(r"-std=(c|gnu)\d\w")
_FOR_ONE_GPU = {"-cubin", "--cubin", "-ptx", "--ptx", "-optix-ir", "--optix-ir"}
# Another sysroot, as conda's flags may name, would bring another compiler's headers.
_OF_ANOTHER_COMPILER = "-ccbin|--compiler-bindir|--sysroot|-isysroot"
# CUDA 13 hides a kernel template's stub from other files, and kernels from other libraries.
_OLD_LINKAGE = ["-static-global-template-stub=false", "-device-entity-has-hidden-visibility=false"]


def role_for(role: str, arguments: Arguments) -> str:
    """g++ compiles a C file as C++, and many a project relies on that. Its -std shows when it does not."""
    is_c = arguments.sources[0].endswith(".c") and any(map(_C_STANDARD.fullmatch, arguments.flags))
    return "gcc" if role == "g++" and is_c and cures.use("c-files") else role


def is_cxx(role: str, arguments: Arguments) -> bool:
    return role == "g++" or not all(source.endswith(".c") for source in arguments.sources)


def own_gpus(flags: list[str]) -> list[str]:
    """Those that the project's own flags name, as "8.6" or "9.0a"."""
    codes = re.findall(r"(?:sm|compute)_(\d+)(\d[af]?)", " ".join(split_architectures(flags)[0]))
    return sorted({f"{major}.{minor}" for major, minor in codes})


def architectures(flags: list[str], wanted: Architectures) -> Architectures | None:
    """None if the project's own flags are to stay."""
    if _FOR_ONE_GPU & set(flags) or (split_architectures(flags)[0] and not cures.use("architectures")):
        return None
    own = set(map(number, own_gpus(flags)))
    # Code that asks for 9.0a uses instructions that 9.0 lacks.
    special = [gpu + next((kind for kind in "af" if number(gpu) + kind in own), "") for gpu in wanted.machine_code]
    return wanted._replace(machine_code=special)


def corrected(role: str, flags: list[str], toolchain: Toolchain) -> list[str]:
    flags = without(flags, _OF_ANOTHER_COMPILER)[1]
    strict = [flag for flag in flags if flag in ("-march=native", "-mtune=native") or re.match("--?Werror", flag)]
    if strict and cures.use("strict-flags", " ".join(dict.fromkeys(strict))):
        flags = without(flags, "--?Werror")[1] if role == "nvcc" else flags  # nvcc's has a value.
        flags = [flag for flag in flags if flag not in strict]
    if role == "nvcc" and toolchain.cuda_major >= 13 and cures.is_on("kernel-stubs"):
        flags = [*_OLD_LINKAGE, *flags]
    return flags


def with_torchs_abi(flags: list[str], toolchain: Toolchain) -> list[str]:
    name = "-D_GLIBCXX_USE_CXX11_ABI="
    return [*(flag for flag in flags if not flag.startswith(name)), f"{name}{toolchain.cxx11_abi}"]
