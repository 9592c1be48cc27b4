"""What ci/Containerfile adds to its base: the compilers of a local build, in a fixed place.

The base's own gcc would tie the wheel to the base's glibc.
"""

from __future__ import annotations

import sys
from pathlib import Path, PurePosixPath

from fusedops.toolchain import compilers, debian, targets
from fusedops.toolchain.lines import LINES

PREFIX = PurePosixPath("/opt/fusedops-toolchain")
_DEBIANS_CUDA = PREFIX / "cuda"


def variables(target: targets.Target) -> dict[str, str]:
    """Those that make setup.py use the image's compilers."""
    return {"CUDA_HOME": str(_DEBIANS_CUDA), **compilers.variables(target, PREFIX)}


def install(target: targets.Target) -> None:
    compilers.install(Path(PREFIX), compilers.specs(target))
    if not target.line.nvcc_package:
        debian.install_cuda(Path(_DEBIANS_CUDA))


if __name__ == "__main__":
    install(targets.native_target(LINES[sys.argv[1]]))
