"""Makes torch's CUDAExtension and BuildExtension produce a module that owes nothing to torch."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension
from torch.utils import cpp_extension

from buildsys import OBJECTS, ROOT
from fusedops.toolchain import ccache
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.toolkit import Toolkit

_ROOT_MARK = "@ROOT@"


def repair_ninja_file(text: str, root: str, relative_root: str) -> str:
    """Make torch's ninja file safe for any folder name.

    torch leaves `$` unescaped, and nvcc passes its arguments through a shell once more. So nvcc is given no path but
    those within the project, relative to the build folder.
    """
    written_root = root.replace(" ", "$ ")
    lines = []
    for line in text.split("\n"):
        if line.startswith("build "):
            lines.append(line.replace(written_root, relative_root))
        elif line.startswith("cuda_cflags = "):  # Only Python's include folders and macros.
            lines.append("cuda_cflags =")
        elif re.match(r"(cxx|nvcc|\w*flags) = ", line):
            lines.append(line.replace("$", "$$").replace(_ROOT_MARK, relative_root))
        else:
            lines.append(line)
    return "\n".join(lines)


def _through_ccache(text: str) -> str:
    """ccache learns a file's headers from its make rule, which torch asks nvcc for only if it is a CUDA build."""
    text = re.sub(r"(?m)^(cxx|nvcc) = ", lambda match: f"{match.group()}{ccache.program()} ", text)
    return re.sub(r"(?m)(command = \$nvcc) .*(\$cuda_cflags)", r"\1 -MD -MF $out.d \2", text)


def _compilers_identity(toolkit: Toolkit) -> str:
    """What ccache cannot see in nvcc's command: the host compiler's version, and the flags in its variables."""
    host = subprocess.check_output([*shlex.split(os.environ.get("CXX", "c++")), "--version"])
    return repr((toolkit.version, host, *map(os.environ.get, ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))))


def _write_ninja_file(path: str, text: str) -> None:
    relative_root = os.path.relpath(ROOT, os.path.realpath(os.path.dirname(path)))
    repaired = repair_ninja_file(text, str(ROOT), relative_root)
    repaired = _through_ccache(repaired) if os.environ.get(OBJECTS) else repaired
    Path(path).write_text(repaired, encoding="utf-8")  # ninja reads UTF-8 whatever the locale.


def detach_from_torch(toolkit: Toolkit) -> None:
    """Stop the build's torch from having an opinion: it may be a CPU, a ROCm or any CUDA build."""
    os.environ.setdefault("PYTORCH_NVCC", shlex.quote(str(toolkit.nvcc)))
    if os.environ.get(OBJECTS):
        os.environ.update(
            ccache.variables(_compilers_identity(toolkit)), CCACHE_DIR=os.path.abspath(os.environ[OBJECTS])
        )
    vars(cpp_extension).update(
        CUDA_HOME=str(toolkit.nvcc.parents[1]),
        IS_HIP_EXTENSION=False,
        _check_cuda_version=lambda *_: None,
        _maybe_write=_write_ninja_file,
    )


def configure(extension: Extension, toolkit: Toolkit) -> Extension:
    """Replace every torch header and library that CUDAExtension added."""
    nvcc = ["-std=c++17", "-O3", "-Xfatbin=-compress-all", *toolkit.host_flags, *toolkit.targets.flags()]
    cxx = ["-std=c++17", "-O2", "-g0"]
    # The static runtime stays hidden, or it would clash with the one that torch has loaded.
    link = ["-Wl,--version-script=csrc/exports.map", "-Wl,--as-needed", "-s"]
    vars(extension).update(
        include_dirs=[],
        library_dirs=[str(toolkit.library_dir)],
        libraries=["cudart_static", "rt", "dl", "pthread"],
        # Set here and not through py_limited_api, which torch takes to mean Python 3.10.
        define_macros=[("Py_LIMITED_API", "0x03070000")],
        extra_compile_args={"cxx": [*cxx, f"-I{_ROOT_MARK}/csrc"], "nvcc": [*nvcc, f"-I{_ROOT_MARK}/csrc"]},
        extra_link_args=link,
    )
    return extension


def command_for(toolkit: Toolkit) -> type:
    class BuildWithoutTorch(cpp_extension.BuildExtension):
        def get_ext_filename(self, ext_name: str) -> str:
            return os.path.join(*ext_name.split(".")) + ".abi3.so"

        def run(self) -> None:
            if not self.use_ninja:
                raise BuildError("ninja was not found on PATH.", "run `pip install ninja` in this environment.")
            shutil.rmtree(self.build_temp, ignore_errors=True)  # Under CPU torch, ninja does not track headers.
            super().run()
            record = {"line": toolkit.line, "toolkit": toolkit.version, **toolkit.targets._asdict()}
            path = Path(self.get_ext_fullpath("fusedops._C")).with_name("_build.json")
            path.write_text(json.dumps(record) + "\n", encoding="utf-8")

    return BuildWithoutTorch
