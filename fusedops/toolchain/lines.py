"""The CUDA lines that fusedops is released for. A line is one toolkit and the GPUs that its wheel has code for.

The build, the audit, the workflows, `fusedops doctor` and the table in docs/install.md all follow this table.
"""

from __future__ import annotations

from typing import NamedTuple


class Line(NamedTuple):
    name: str
    toolkit: str  # The CUDA release.
    architectures: str  # As TORCH_CUDA_ARCH_LIST spells them.
    driver: int  # The oldest NVIDIA driver branch that runs the machine code.
    platforms: list[str]
    glibc: dict[str, str]  # By processor: the oldest glibc that the wheel installs on. The audit checks the binary.
    nvcc_package: str = ""  # That release's nvcc on conda-forge. Without it, see debian.py.
    gcc: str = "11.4"  # The host compiler on Linux.

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.toolkit.split(".")[:2]
        return int(major), int(minor)


_X86 = ["linux-x86_64", "windows-x64"], {"x86_64": "2.17"}
_X86_AND_ARM = ["linux-x86_64", "linux-aarch64", "windows-x64"], {"x86_64": "2.17", "aarch64": "2.28"}

LINES = {
    line.name: line
    for line in (
        Line("cu118", "11.8.0", "5.0 6.0 7.0 7.5 8.0 8.6 9.0+PTX", 450, *_X86),
        Line("cu121", "12.1.1", "5.0 6.0 7.0 7.5 8.0 8.6 9.0+PTX", 525, *_X86, "12.1.105"),
        # The code for 7.0 also serves 7.5, and that for 8.0 serves 8.6. That keeps the wheel within its size limit.
        Line("cu128", "12.8.1", "5.0 6.0 7.0 8.0 9.0 10.0 12.0+PTX", 525, *_X86_AND_ARM, "12.8.93"),
        Line("cu130", "13.0.2", "7.5 8.0 8.6 9.0 10.0 12.0+PTX", 580, *_X86_AND_ARM, "13.0.88"),
    )
}


def nearest_line(release: tuple[int, int]) -> Line:
    """The newest line that is not newer than this toolkit, or else the oldest."""
    ordered = sorted(LINES.values(), key=lambda line: line.release)
    return next((line for line in reversed(ordered) if line.release <= release), ordered[0])
