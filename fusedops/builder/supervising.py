"""Takes the place of a Python that was started to run a setup script, or a hook of a project's build backend.

It runs that same command in a workshop, checks what it has built, and then passes on its output and its status.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from pathlib import Path

from fusedops.builder import environment, packing, progress, projects, reuse, trees, workshop
from fusedops.builder.events import Event
from fusedops.builder.home import VARIABLE, Home
from fusedops.builder.projects import Project
from fusedops.builder.requirements import Requirements
from fusedops.builder.workshop import Workshop
from fusedops.toolchain.errors import BuildError


def _run_as_it_is(python: str, words: tuple[str, ...], folder: Path, stdout: int) -> None:
    """A project that has nothing to do with torch or CUDA keeps the user's compilers, if there are any."""
    needs = Requirements(python, environment.ask(python, "pip")[0], folder)
    needs.bring_all()
    variables = needs.variables()
    variables["PATH"] += f"{os.pathsep}{os.environ[VARIABLE]}/compilers"
    sys.stdout.flush()
    os.dup2(stdout, 1)
    os.execve(python, [python, *words], variables)


def _new_modules(folder: Path, since: float) -> list[Path]:
    """Those that were built in place, or else those that setuptools has left in build/lib.*."""
    places = (trees.some_files(folder), folder.glob("build/lib.*/**/*.so"))
    found = ([file for file in files if file.suffix == ".so" and file.lstat().st_mtime >= since] for files in places)
    return next(filter(None, found), [])


def _check(shop: Workshop, project: Project, start: float) -> None:
    wheels, has_compiled = shop.happened(Event.WHEEL), bool(shop.happened(Event.COMPILED))
    has_modules = bool(wheels) and packing.has_modules(Path(wheels[-1]))
    if has_modules:
        packing.finish_in_place(shop, Path(wheels[-1]))
    elif has_compiled:
        packing.check(shop, project.folder, _new_modules(project.folder, start))
    # That may be what the user wants, or how the project works, so it is no error.
    if (has_compiled or (wheels and not has_modules)) and project.expects_cuda() and not projects.compiled_cuda(shop):
        names = " or ".join(project.possible_switches()) or "a variable"
        print(f"    note: {shop.name} has compiled none of its CUDA sources. Its README may say to set {names}.")


def _build(shop: Workshop, project: Project, words: tuple[str, ...]) -> None:
    makes_wheel = any(re.search(r"^build_wheel$|backend\.build_wheel\(", word) for word in words)
    shop.take(project.folder)
    shop.build = shop.build._replace(is_in_place=not makes_wheel)
    projects.set_variables(shop, "force-cuda", project.forcing("CUDA"))
    entry = reuse.entry_for(project, shop.home, shop.wanted, "install") if makes_wheel else None
    shop.earlier_wheel = entry and next(iter(entry.wheels()), None)
    start = time.time() - 1  # Some file systems keep whole seconds.
    projects.run(shop, project, [shop.target.python, *words], os.getcwd(), lambda: _check(shop, project, start))
    if shop.happened(Event.REUSED):
        print(f"    reusing {os.path.basename(shop.happened(Event.REUSED)[0])}")
    elif entry and shop.happened(Event.COMPILED) and not shop.happened(Event.CONFIGURED):
        entry.store(shop, list(map(Path, shop.happened(Event.WHEEL)[-1:])))


def _supervise(python: str, project: Project, words: tuple[str, ...], script: str, stdout: int) -> None:
    home = Home.of(environment.examine(python))
    wanted = environment.choose_architectures(None, home.target)
    with workshop.opened(re.sub(r"_[0-9a-f]{32}$", "", project.folder.name), home, wanted) as shop:
        shop.script_arguments = list(words[words.index(script) + 1 :]) if script else []
        shop.missing_submodules = trees.empty_submodules(project.folder)
        try:
            _build(shop, project, words)
        finally:
            for file, descriptor in zip(shop.output, (stdout, 2)):
                if file.exists():
                    with file.open("rb") as source, open(descriptor, "wb", closefd=False) as destination:
                        shutil.copyfileobj(source, destination)


def main(python: str, script: str, *words: str) -> int:
    """`words` are Python's arguments. `script` is the one among them that is a setup script, if there is one."""
    stdout = os.dup(1)
    progress.take_over_output()
    project = Project(Path(script or "setup.py").absolute().parent, os.path.basename(script) or "setup.py")
    try:
        if not project.needs_our_compilers():
            _run_as_it_is(python, words, project.folder, stdout)
        _supervise(python, project, words, script, stdout)
    except BuildError as failure:
        progress.repeat_at_the_end(str(failure.code))
        raise
    except KeyboardInterrupt:
        return 130
    return 0
