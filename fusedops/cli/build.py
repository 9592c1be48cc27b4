"""Build the CUDA and C++ extensions of a folder, or of anything that pip takes, into wheels.

It fetches the compilers, and needs no GPU, toolkit or root. Like pip, it RUNS THE TARGET'S CODE, so build only what you
trust. The target's files are not changed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from fusedops._files import replacing
from fusedops.builder import environment, guards, installing, packing, plans, trees, workshop
from fusedops.builder.environment import Wanted
from fusedops.builder.home import Home
from fusedops.dropin import provider  # noqa: F401 - It registers itself, so that what we serve is not built.
from fusedops.toolchain import cache
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.errors import BuildError

_ARCHIVE = re.compile(r"(?i).*\.(zip|tar|tgz|tar\.(gz|bz2|xz))")


def _deliver(wheel: Path, folder: Path) -> Path:
    with replacing(folder / wheel.name) as partial:
        shutil.copyfile(wheel, partial)
    return folder / wheel.name


def _install(wheels: list[Path], home: Home, wanted: Wanted, checkout: Path | None) -> None:
    """Without dependencies: pip must never have a reason to replace the user's torch."""
    python = home.target.python
    with step(f"Installing for {python}"), workshop.opened("install", home, wanted) as shop:
        if checkout is not None:
            own_files = {"/".join(file.parts[-2:]) for file in trees.some_files(checkout)}
            roots = [packing.unpack(shop, wheel) for wheel in wheels]
            for root in roots:
                guards.serve_checkout(root, checkout, own_files)
            wheels = [packing.pack(shop, root) for root in roots]
        command, own = installing.pip_command(python)
        options = ["--disable-pip-version-check", "--no-index", "--no-deps", "--force-reinstall"]
        run(*command, "install", *options, *map(os.path.abspath, wheels), env=own, show="Successfully installed")


def _check_target(target: str) -> None:
    path = Path(target)
    if (target.startswith((".", "/", "~")) or target.endswith(("/", ".py"))) and not path.exists():
        raise BuildError(f"{target} does not exist.", "give a folder, an sdist, a git URL or a project's name.")
    if not path.is_file() or path.name in ("setup.py", "pyproject.toml") or _ARCHIVE.fullmatch(target):
        return
    if path.suffix.lower() != ".py":
        cure = f"for a requirements file, run `fusedops install -r {target}`."
        raise BuildError(f"{target} is neither a setup script nor an sdist.", cure)
    if not trees.is_setup_script(path):
        raise BuildError(
            f"{target} does not call setup() with a CUDAExtension or CppExtension.",
            "give the folder of the repository, in which every extension is then found.",
        )


def _add_target(plan: plans.Plan, target: str) -> Path | None:
    """Returns the target's folder, if it is one of the user's."""
    path = Path(target)
    if path.is_dir():
        plan.add_folder(path.resolve())
        return path.resolve()
    if path.is_file() and not _ARCHIVE.fullmatch(target):
        plan.add_script(path.parent.resolve() / path.name)
        return path.parent.resolve()
    plan.add_requirement(os.path.abspath(target) if path.is_file() else target)
    return None


def _build(options: argparse.Namespace, for_setup: list[str]) -> int:
    _check_target(options.target)
    if options.python:
        os.environ.pop("PYTHONPATH", None)  # It is this environment's.
    if for_setup:
        os.environ[installing.SETUP_ARGUMENTS] = json.dumps(for_setup)
    home = Home.of(environment.examine(options.python or sys.executable))
    target, wanted = home.target, environment.choose_architectures(options.arch, home.target)
    print(f"For Python {target.python_version}, torch {target.torch} and GPUs {' '.join(wanted.gpus.machine_code)}.")
    home.check_gpus(wanted.gpus)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot create {options.out}: {error.strerror}.", "give --out another folder.") from None
    (cache.cache_root() / "work").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="wheels-", dir=cache.cache_root() / "work") as folder:
        command = plans.rebuild_command(options.target, for_setup)
        plan = plans.Plan(home, wanted, command, Path(os.path.realpath(folder)))
        checkout = _add_target(plan, options.target)
        last_of_each_name = {wheel.name: wheel for wheel in plan.wheels}
        wheels = [_deliver(wheel, options.out) for wheel in last_of_each_name.values()]
    if wheels and options.install:
        _install(wheels, home, wanted, checkout)
    print("\n".join(map(str, wheels)) or "No wheel was made.", flush=True)
    for failure in plan.failures:
        print(failure.code, file=sys.stderr)
    return int(bool(plan.failures))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fusedops build", description=__doc__, epilog="What follows -- goes to setup.py."
    )
    parser.add_argument("target", metavar="TARGET", help="a folder, setup script, sdist, git URL or project's name")
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"), metavar="DIR", help="default: wheelhouse")
    parser.add_argument("--install", action="store_true", help="then install the wheels, without their dependencies")
    parser.add_argument(
        "--arch", metavar="LIST", help="default: TORCH_CUDA_ARCH_LIST, else the GPUs here, else torch's list"
    )
    parser.add_argument("--python", help="build for this Python, or this environment's")
    end = arguments.index("--", 1) if "--" in arguments[1:] else len(arguments)
    try:
        return _build(parser.parse_args(arguments[:end]), arguments[end + 1 :])
    except KeyboardInterrupt:
        return 130
