"""usage: fusedops install [--arch LIST] [--python PATH] PIP_ARGUMENT ...

Run `pip install` with these arguments, and with a CUDA toolchain that is fetched if anything needs compiling.
Extensions are built for the torch that is there, which is never replaced. Like pip, it runs their code.

  --arch LIST      the GPUs to build for; default: TORCH_CUDA_ARCH_LIST, else the GPUs here, else torch's list
  --python PATH    install for this Python, or this environment's
  --install-option=ARGUMENT    pass this to setup.py, as pip did before 23.1
"""

from __future__ import annotations

import os
import sys

from fusedops.builder import environment, installing
from fusedops.builder.compiler.arguments import without
from fusedops.builder.home import Home
from fusedops.toolchain import architectures


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    lists, arguments = without(arguments, "--arch")
    pythons, arguments = without(arguments, "--python")
    if lists:
        os.environ["TORCH_CUDA_ARCH_LIST"] = lists[-1]
    if pythons:
        os.environ.pop("PYTHONPATH", None)  # It is this environment's.
    home = Home.of(environment.examine([sys.executable, *pythons][-1]))
    wanted = architectures.parse(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if home.has_toolchain():
        home.check_gpus(wanted)
    try:
        return installing.run_pip(home, ["install", *arguments])
    except KeyboardInterrupt:
        return 130
