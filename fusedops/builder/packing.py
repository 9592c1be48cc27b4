"""Checks the modules that a build has made, and packs, guards and tags its wheel."""

from __future__ import annotations

import os
import subprocess
import tempfile
import zipfile
from pathlib import Path

from fusedops.builder import environment, guards, projects, tools
from fusedops.builder.events import Event
from fusedops.builder.workshop import Workshop
from fusedops.prebuilt import binaries
from fusedops.toolchain.errors import BuildError

# torch has loaded all of these before the module is imported, and the driver supplies libcuda.
_OF_TORCH = ("libtorch*", "libc10*", "libcaffe2*", "libshm*", "libcu[dbfprs]*", "libnv*", "libnccl*", "libgomp*")


def modules_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*.so") if not file.parent.name.endswith(".libs"))


def has_modules(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(name.endswith(".so") for name in archive.namelist())


def _new_folder(shop: Workshop) -> Path:
    return Path(tempfile.mkdtemp(dir=shop.folder))


def _run(shop: Workshop, *command: str | Path, env: dict[str, str]) -> None:
    """Not through the workshop, which keeps the output of the project's own build."""
    result = subprocess.run(
        list(map(str, command)), env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    shop.add_to_log(os.fsdecode(result.stdout))
    if result.returncode:
        raise shop.failure(os.fsdecode(result.stdout))


def _wheel_tool(shop: Workshop, *words: str | Path) -> Path:
    """Returns what it has made."""
    folder, variables = _new_folder(shop), environment.variables(shop.requirements.folders[-1])
    _run(shop, shop.target.python, "-m", "wheel", *words, "-d", folder, env=variables)
    return next(folder.iterdir())


def unpack(shop: Workshop, wheel: Path) -> Path:
    return _wheel_tool(shop, "unpack", wheel)


def pack(shop: Workshop, root: Path) -> Path:
    return _wheel_tool(shop, "pack", root)


def _audited(shop: Workshop, wheel: Path) -> Path:
    """It has the libraries that it needs beside torch's, and the tag of the oldest system that it runs on."""
    programs, folder = tools.auditwheel(), _new_folder(shop)
    excluded = [word for pattern in _OF_TORCH for word in ("--exclude", pattern)]
    variables = {**os.environ, "PATH": os.pathsep.join([str(programs), os.defpath])}
    _run(shop, programs / "python", "-I", "-m", "auditwheel", "repair", *excluded, "-w", folder, wheel, env=variables)
    return next(folder.iterdir())


def _check_gpu_code(shop: Workshop, modules: list[Path]) -> None:
    found = {module.name: binaries.read(module) for module in modules}
    with_code = {name: contents for name, contents in found.items() if contents.machine_code or contents.ptx}
    for name, (_, machine_code, ptx) in (with_code or (found if projects.compiled_cuda(shop) else {})).items():
        missing = [gpu for gpu in shop.build.machine_code if not binaries.runs_on(gpu, machine_code, ptx)]
        if missing and not (shop.happened(Event.NARROWED) and with_code):
            raise BuildError(
                f"{name} has no code for the GPU {', '.join(missing)}. The full log is {shop.log}",
                "remove any compiled files from the project, and check that it takes nvcc from CUDA_HOME.",
            )


def check(shop: Workshop, root: Path, modules: list[Path]) -> None:
    """Each must have code for the wanted GPUs, and load against the target's torch."""
    if not modules:
        return
    _check_gpu_code(shop, modules)
    stub = shop.home.cuda / "lib64" / "stubs" / "libcuda.so.1"
    try:
        errors = list(environment.ask(shop.target.python, "load", stub, root, *modules).values())
    except subprocess.SubprocessError as error:
        errors = [str(error)]
    if errors:
        shop.add_to_log("\n".join(errors))
        raise shop.failure(f"error: {errors[0].replace(f'{root}/', '')}")


def deliver(shop: Workshop, root: Path, destination: Path, is_checked: bool = False) -> None:
    """The wheel reaches `destination` only once its modules have loaded, as auditwheel has left them."""
    wheel = _audited(shop, pack(shop, root))
    final = unpack(shop, wheel)
    if not is_checked or any(final.glob("*.libs")):
        check(shop, final, modules_in(final))
    destination.mkdir(parents=True, exist_ok=True)
    os.replace(wheel, destination / wheel.name)


def finish_in_place(shop: Workshop, wheel: Path) -> None:
    """For a front end that is about to install the wheel here. Only a library from our cache must go into it."""
    root = unpack(shop, wheel)
    if shop.happened(Event.LINKED):
        tags = next(root.glob("*.dist-info/WHEEL")).read_bytes()
        root = unpack(shop, _audited(shop, wheel))
        next(root.glob("*.dist-info/WHEEL")).write_bytes(tags)
    check(shop, root, modules_in(root))
    guards.guard(root, modules_in(root), shop.target, None)
    wheel.write_bytes(pack(shop, root).read_bytes())
