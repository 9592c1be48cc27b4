"""The pinned compilers of a line, and the variables that make setup.py use them."""

from __future__ import annotations

import re
from pathlib import Path, PurePath

from fusedops.toolchain import cache, conda, debian, toolkit
from fusedops.toolchain.commands import ODD, quoted
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES, Line
from fusedops.toolchain.targets import Target


def specs(target: Target) -> list[str]:
    line, subdir = target.line, {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[target.processor]
    # The sysroot decides which glibc the wheel needs. Unpinned, the solver takes the newest.
    packages = [f"gxx_impl_{subdir}={line.gcc}", f"sysroot_{subdir}={target.glibc}"]
    if line.nvcc_package:
        packages += ["cuda-version={}.{}".format(*line.release), f"cuda-nvcc-impl={line.nvcc_package}"]
        packages += ["cuda-cudart-dev", "cuda-cudart-static"]
    return packages


def install(prefix: Path, packages: list[str]) -> None:
    conda.install_packages(prefix, packages)
    # conda's gcc adds its own folder as an RPATH. Removing that afterwards would leave the path's text in the binary.
    for file in prefix.glob("lib/gcc/*/*/specs"):
        text = re.sub(rf"-rpath {re.escape(str(prefix))}/lib", "", file.read_text(encoding="utf-8"))
        file.unlink()  # It may be a hard link into the package cache.
        file.write_text(text, encoding="utf-8")


def variables(target: Target, prefix: PurePath) -> dict[str, str]:
    gcc, gxx = (str(prefix / "bin" / f"{target.processor}-conda-linux-gnu-{name}") for name in ("gcc", "g++"))
    link = quoted([gxx, "-shared"])
    return {
        "TORCH_CUDA_ARCH_LIST": target.line.architectures,
        "FUSEDOPS_PURE": "0",
        **({"CUDA_HOME": str(prefix)} if target.line.nvcc_package else {}),
        **{"CC": gcc, "CXX": gxx, "CUDAHOSTCXX": gxx, "LDSHARED": link, "LDCXXSHARED": link},
        # Set, these replace the flags that Python was built with, which name its own folders.
        **{"CFLAGS": "-DNDEBUG", "CXXFLAGS": "-DNDEBUG", "CPPFLAGS": "", "LDFLAGS": ""},
    }


def _is_installed(line: Line) -> bool:
    try:
        return toolkit.find_nvcc()[1].startswith("{}.{}.".format(*line.release))
    except BuildError:
        return False


def check_cache_path() -> None:
    if ODD.search(str(cache.cache_root())):
        raise BuildError(
            f"the cache is {cache.cache_root()}, and nvcc cannot run from a path with spaces or punctuation.",
            "set FUSEDOPS_CACHE to a plainer folder.",
        )


def prepare(target: Target) -> dict[str, str]:
    """Get the toolchain of a Linux target onto this machine, and return the build's variables."""
    check_cache_path()
    home = {}
    if not target.line.nvcc_package and not _is_installed(target.line):
        home["CUDA_HOME"] = str(debian.cuda_home())
    prefix = cache.cached(f"toolchain-{target.line.name}", specs(target), lambda folder: install(folder, specs(target)))
    return {**variables(target, prefix), **home}


def cuobjdump(line: Line) -> Path:
    """One that knows the line's architectures: each release forgets old ones, and cannot know later ones."""
    packaged = (other for other in LINES.values() if other.nvcc_package and other.release >= line.release)
    version = "{}.{}".format(*min(other.release for other in packaged))
    return conda.prefix_with(f"cuobjdump-{version}", f"cuda-cuobjdump={version}") / "bin" / "cuobjdump"
