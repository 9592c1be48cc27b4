"""Build the CUDA and C++ extensions of a folder, or of anything that pip takes, into wheels.

It fetches the compilers, and needs no GPU, toolkit or root. Like pip, it RUNS THE TARGET'S CODE, so build only what you
trust. The target's files are not changed.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from pathlib import Path

from fusedops.builder import environment, plans, tools, trees
from fusedops.builder.environment import Environment
from fusedops.dropin import provider  # noqa: F401 - It registers itself, so that what we serve is not built.
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.errors import BuildError


def _deliver(wheel: Path, folder: Path) -> Path:
    partial = folder / f".{wheel.name}.{os.getpid()}"
    try:
        shutil.copyfile(wheel, partial)
        partial.replace(folder / wheel.name)
    finally:
        if partial.exists():
            partial.unlink()
    return folder / wheel.name


def _install(wheels: list[Path], target: Environment) -> None:
    """Without dependencies: pip must never have a reason to replace the user's torch."""
    pip = [target.python, "-m", "pip", "install", "--disable-pip-version-check", "--no-index", "--no-deps"]
    with step(f"Installing for {target.python}"):
        packages = {"PYTHONPATH": str(tools.fetch(target).packages)}
        run(*pip, "--force-reinstall", *map(os.path.abspath, wheels), env=packages, show="Successfully installed")


def _build(options: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise BuildError("`fusedops build` runs only on Linux.", "build under WSL, or with a toolkit of your own.")
    looks_like_path = options.target.startswith((".", "/", "~")) or options.target.endswith(("/", ".py"))
    folder = Path(options.target).parent if Path(options.target).name == "setup.py" else Path(options.target)
    if looks_like_path and not os.path.exists(options.target):
        raise BuildError(f"{options.target} does not exist.", "give a folder, an sdist, a git URL or a project's name.")
    is_script = folder.suffix.lower() == ".py" and folder.is_file()
    if is_script and not trees.is_setup_script(folder):
        raise BuildError(
            f"{options.target} does not call setup() with a CUDAExtension or CppExtension.",
            "give the folder of the repository, in which every extension is then found.",
        )
    target = environment.examine(options.python)
    wanted = environment.choose_architectures(options.arch, target)
    print(f"For Python {target.python_version}, torch {target.torch} and GPUs {' '.join(wanted.machine_code)}.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot create {options.out}: {error.strerror}.", "give --out another folder.") from None
    plan = plans.Plan(target, wanted, plans.rebuild_command(options.target))
    if is_script:
        plan.add_script(folder.parent.resolve() / folder.name)
    elif folder.is_dir():
        plan.add_folder(folder.resolve())
    else:
        plan.add_requirement(options.target)
    last_of_each_name = {wheel.name: wheel for wheel in plan.outcome.wheels}
    wheels = [_deliver(wheel, options.out) for wheel in last_of_each_name.values()]
    if wheels and options.install:
        _install(wheels, target)
    print("\n".join(map(str, wheels)) or "No wheel was made.", flush=True)
    for failure in plan.outcome.failures:
        print(failure.code, file=sys.stderr)
    return int(bool(plan.outcome.failures))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops build", description=__doc__)
    parser.add_argument("target", metavar="TARGET", help="a folder, setup script, sdist, git URL or project's name")
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"), metavar="DIR", help="default: wheelhouse")
    parser.add_argument("--install", action="store_true", help="then install the wheels, without their dependencies")
    parser.add_argument(
        "--arch", metavar="LIST", help="default: TORCH_CUDA_ARCH_LIST, else the GPUs here, else torch's list"
    )
    parser.add_argument("--python", default=sys.executable, help="build for this Python, or this environment's")
    try:
        return _build(parser.parse_args(arguments))
    except KeyboardInterrupt:
        return 130
