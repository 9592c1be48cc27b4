"""The cross compilers, and the files of Windows' Python and of NVIDIA's Windows wheels that they build against."""

from __future__ import annotations

from pathlib import Path

from ci import environments
from fusedops.toolchain import cache, conda
from fusedops.toolchain.commands import run
from fusedops.toolchain.lines import Line

TRIPLE = "x86_64-w64-mingw32"


def _compilers() -> Path:
    return conda.prefix_with("windows-compilers", "clang-19", "gxx_impl_win-64=13.4")


def gnu(name: str) -> Path:
    return _compilers() / "bin" / f"{TRIPLE}-{name}"


def clang() -> list[str | Path]:
    """clang does not look for MinGW's headers where conda puts them."""
    library = next(_compilers().glob(f"lib/gcc/{TRIPLE}/*/include/c++"))
    folders = (library, library / TRIPLE, _compilers() / TRIPLE / "sysroot" / "usr" / "include")
    return [_compilers() / "bin" / "clang++-19", f"--target={TRIPLE}", *(f"-isystem{folder}" for folder in folders)]


def python(version: str) -> Path:
    return conda.prefix_with(f"windows-python-{version}", "--platform=win-64", f"python={version}")


def download(name: str, python_version: str, *arguments: str) -> Path:
    """A cached folder into which pip has installed these requirements, as they are for Windows."""

    def make(folder: Path) -> None:
        options = ["--platform=win_amd64", f"--python-version={python_version}", "--only-binary=:all:", "--no-compile"]
        pip = [environments.interpreter("current"), "-m", "pip", "--disable-pip-version-check"]
        run(*map(str, pip), "install", "--target", folder, *options, *arguments, show="Downloading")

    return cache.cached(f"windows-{name}", (python_version, arguments), make)


def cuda(line: Line) -> Path:
    """The line's runtime library and headers. Before CUDA 13, the compiler's wheel has some of those headers."""
    major, minor = line.release
    names = ("runtime", "crt") if major >= 13 else (f"runtime-cu{major}", f"nvcc-cu{major}")
    return download(line.name, "3.11", "--no-deps", *(f"nvidia-cuda-{name}=={major}.{minor}.*" for name in names))
