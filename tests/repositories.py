"""Small made-up repositories that load their extensions in the ways that the real ones do."""

import textwrap

from fusedops.dropin import sources

# Run in the repository's process: its made-up sources have digests of their own, which this adds to the known ones.
REGISTER = """
import pathlib
from fusedops.dropin import sources
for extension in sources.EXTENSIONS:
    for table in (extension.sources, extension.headers):
        for name in table:
            table[name] += (sources.digest(f"int {name};".encode()),)
"""

ROSINALITY_OP = """
import os
import register
from torch.utils.cpp_extension import load

here = os.path.dirname(__file__)
fused = load("fused", sources=[os.path.join(here, name) for name in ("fused_bias_act.cpp", "fused_bias_act_kernel.cu")])
"""

NVIDIA_LOADER = """
import register

_cached_plugins = {}

def get_plugin(module_name, sources, headers=None, source_dir=None, **build_kwargs):
    raise RuntimeError("looked for a compiler")
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


def make(folder, extra=None):
    """A checkout with rosinality's `op` package and NVIDIA's `torch_utils`."""
    files = {"register.py": REGISTER, "op/__init__.py": ROSINALITY_OP, "torch_utils/custom_ops.py": NVIDIA_LOADER}
    for extension in sources.EXTENSIONS:
        home = "torch_utils/ops" if extension.adapter == "nvidia" else "op"
        home = f"vendor/{extension.package.replace('.', '/')}/src" if extension.package else home
        files.update({f"{home}/{name}": f"int {name};" for name in (*extension.sources, *extension.headers)})
    return write(folder, {**files, **(extra or {})})
