"""Well-known libraries that a README tells the user to install, and conda-forge has. They come last of all."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from fusedops.builder import cures
from fusedops.builder.compiler.context import Toolchain
from fusedops.builder.cures import Report


class Library(NamedTuple):
    package: str
    headers: str  # Patterns, as are the names after -l.
    names: str = ""
    is_of_cuda: bool = False


LIBRARIES = (
    Library("zlib", r"zlib\.h", "z"),
    Library("openblas", r"(cblas|openblas_config|lapacke?)\.h", "openblas"),
    Library("eigen=3.4", r"(eigen3/|unsupported/)?Eigen/.+"),
    Library("sparsehash", r"(google|sparsehash)/(dense|sparse)_hash_(map|set)"),
    Library("libboost-headers", r"boost/.+"),
    Library("cuda-nvrtc-dev", r"nvrtc\.h", "nvrtc", is_of_cuda=True),
    Library("cuda-nvtx-dev", r"nvtx3/.+", is_of_cuda=True),
    Library("cuda-nvml-dev", r"nvml\.h", is_of_cuda=True),
)


def _fetch(library: Library, toolchain: Toolchain, report: Report) -> list[Path]:
    """The prefixes that may have its files."""
    from fusedops.builder import home
    from fusedops.toolchain import conda

    name = library.package.partition("=")[0]
    if (library.is_of_cuda and toolchain.cuda_major < 12) or not cures.use("libraries", name, report):
        return []
    version = [f"cuda-version={home.Home(Path(toolchain.home)).target.cuda}"] if library.is_of_cuda else []
    with home.fetching(name):
        prefix = conda.prefix_with(f"library-{name}", library.package, *version)
    return [*prefix.glob("targets/*"), prefix]


def folders_with_header(header: str, toolchain: Toolchain, report: Report) -> list[str]:
    """Eigen's headers are named both with and without their folder, and the system's Eigen comes before a download."""
    if header.startswith(("Eigen/", "unsupported/Eigen/")):
        prefixes = filter(None, [toolchain.conda_prefix, "/usr/local", "/usr"])
        installed = [Path(prefix, "include", "eigen3") for prefix in prefixes]
        if any(folder.is_dir() for folder in installed):
            return [str(folder) for folder in installed if folder.is_dir()]
    matching = [library for library in LIBRARIES if re.fullmatch(library.headers, header)]
    prefixes_fetched = _fetch(matching[0], toolchain, report) if matching else []
    folders = [prefix / "include" / inner for prefix in prefixes_fetched for inner in ("", "eigen3")]
    return [str(folder) for folder in folders if (folder / header).is_file()]


def folders_with_library(name: str, toolchain: Toolchain, report: Report) -> list[str]:
    matching = [library for library in LIBRARIES if re.fullmatch(library.names, name)]
    return [str(prefix / "lib") for prefix in _fetch(matching[0], toolchain, report)] if matching else []
