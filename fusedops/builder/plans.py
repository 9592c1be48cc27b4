"""`fusedops build`: makes a wheel of everything that a target has."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Callable

from fusedops import prebuilt
from fusedops.builder import environment, guards, installing, packing, projects, requests, reuse, trees, workshop
from fusedops.builder.environment import IN_TARGET, Wanted
from fusedops.builder.events import Event
from fusedops.builder.home import Home
from fusedops.builder.projects import Project
from fusedops.builder.trees import Tree
from fusedops.builder.workshop import Workshop
from fusedops.prebuilt import keys
from fusedops.toolchain.commands import step
from fusedops.toolchain.errors import BuildError

_OWN_VARIABLE = "set the variable that its README names for {}. Your variables are passed on."


class Plan:
    def __init__(self, home: Home, wanted: Wanted, command: str, folder: Path) -> None:
        """`command` builds the target again. `folder` lasts until the wheels have been delivered."""
        self._home, self._wanted, self._command, self._folder = home, wanted, command, folder
        self._compiled: set[str | None] = set()  # Digests of the sources that a setup.py has built.
        self._projects: dict[str, str] = {}  # For each wheel's name, the project that gave it last.
        self._requests: dict[str, Path] = {}  # The folder of each request's wheel.
        self._last_sources: list[str | None] = []
        self.wheels: list[Path] = []
        self.failures: list[BuildError] = []

    def _new_folder(self) -> Path:
        folder = self._folder / str(len(list(self._folder.iterdir())))
        folder.mkdir()
        return folder

    def _make(self, name: str, entry: reuse.Entry | None, work: Callable[[Workshop, Path], None]) -> list[Path]:
        """Do `work`, which puts wheels into a folder, unless they are in the cache."""
        if entry and entry.exists():
            wheels, sources = entry.wheels(), json.loads((entry.folder / "notes.json").read_text(encoding="utf-8"))
        else:
            folder = self._new_folder()
            try:
                with step(f"Building {name}"), workshop.opened(name, self._home, self._wanted) as shop:
                    work(shop, folder)
                    wheels = sorted(folder.glob("*.whl"))
                    sources = [keys.digest(Path(source)) for source in shop.happened(Event.COMPILED)]
                    if entry:
                        entry.store(shop, wheels, sources)
            except BuildError as error:
                self.failures.append(error)
                return []
        self.wheels += wheels
        self._last_sources = sources
        return wheels

    def _note_project(self, name: str, wheels: list[Path]) -> None:
        self._compiled.update(self._last_sources if wheels else ())
        for wheel in wheels:
            if wheel.name in self._projects:
                print(
                    f"{name} and {self._projects[wheel.name]} both build {wheel.name}. Keeping the first's. "
                    "For the other, give its folder or script as the target."
                )
            self._projects[wheel.name] = name

    def _serve_loader(self, shop: Workshop, root: Path, file: Path, destination: Path) -> None:
        shop.events.clear()
        found = requests.discover(shop, root, file)
        if found == []:
            print("    it asks for nothing when run by itself. If the program does, use `fusedops run --build`.")
        asks_nvcc = bool(shop.happened(Event.ASKED_NVCC))
        for request in found or ():
            if isinstance(prebuilt.ask(request), prebuilt.Offer):
                print(f"    {request.name} needs no wheel: fusedops has its kernels.")
            elif request.sources and {keys.digest(source) for source in request.sources} <= self._compiled:
                print(
                    f"    {request.name} is in a setup.py's wheel. If it is still compiled, use `fusedops run --build`."
                )
            else:
                # Several files often ask for one extension, each in a copy of its own.
                asked = repr((shop.shown(repr(request)), keys.sources(request), asks_nvcc))
                if asked not in self._requests:
                    folder = self._new_folder()
                    requests.build(shop, request, folder, root, asks_nvcc)
                    self._requests[asked] = folder
                shutil.copy(next(self._requests[asked].glob("*.whl")), destination)

    def _build_project(self, shop: Workshop, folder: Path, destination: Path, loaders_may_do: bool = False) -> None:
        project = Project(folder)
        shop.take(folder)
        projects.set_variables(shop, "force-cuda", project.forcing("CUDA"))
        projects.set_variables(shop, "force-build", project.forcing("BUILD"))
        (shop.folder / "own").mkdir()
        command = [shop.target.python, str(IN_TARGET), "backend", str(folder), "build_wheel", f"{shop.folder}/own"]

        def lacks_its_extension() -> bool:
            return not shop.happened(Event.COMPILED) or (project.expects_cuda() and not projects.compiled_cuda(shop))

        def finish() -> None:
            if lacks_its_extension() and projects.set_variables(shop, "switches", project.possible_switches()):
                return projects.run(shop, project, command, folder, finish)
            wheel = Path(shop.happened(Event.WHEEL)[-1])
            root = packing.unpack(shop, wheel)
            modules = packing.modules_in(root)
            for file in Tree(root).loaders() if loaders_may_do and not modules else ():
                self._serve_loader(shop, root, file, destination)
            if any(destination.glob("*.whl")):
                shutil.copy(wheel, destination)
                return None
            if project.expects_cuda() and not projects.compiled_cuda(shop):
                cause = f"{shop.name} has CUDA sources, and its build compiled none of them."
                raise BuildError(f"{cause} The full log is {shop.log}", _OWN_VARIABLE.format("building with CUDA"))
            if not modules:
                cause = f"{shop.name} compiled no extension. The full log is {shop.log}"
                raise BuildError(cause, _OWN_VARIABLE.format("building it"))
            guards.guard(root, modules, shop.target, self._command)
            return packing.deliver(shop, root, destination)

        projects.run(shop, project, command, folder, finish)

    def add_script(self, script: Path) -> None:
        """Builds that setup script or pyproject.toml alone, whatever else its folder has."""
        is_usual = script.name in ("setup.py", "pyproject.toml")
        self._add_files(Tree(script.parent), setups=[script] * is_usual, scripts=[script] * (not is_usual), loaders=[])

    def add_folder(self, root: Path) -> None:
        tree = Tree(root)
        setups, scripts = tree.projects(), tree.scripts()
        loaders = [file for file in tree.loaders() if file not in scripts]
        for file in tree.other_projects():
            print(f"Leaving {file} out: it does not build with torch. To build it, give that file as the target.")
        if not (setups or scripts or loaders):
            raise BuildError(
                f"{root} has no CUDAExtension or CppExtension, no Python project whose CMake finds torch, "
                "and no call of load, load_inline or get_plugin.",
                "name the folder that has the extension.",
            )
        self._add_files(tree, setups, scripts, loaders)

    def _copy(self, shop: Workshop, tree: Tree) -> Path:
        copy = tree.copy_into(shop.folder)
        shop.origins.update({str(copy): str(tree.root), str(copy.parent): str(tree.root.parent)})
        tree.bring_history(copy, lambda path: shop.cure("submodules", path))
        shop.missing_submodules = trees.empty_submodules(copy)
        return copy

    def _add_files(self, tree: Tree, setups: list[Path], scripts: list[Path], loaders: list[Path]) -> None:
        for file in (*setups, *scripts, *loaders):
            place = file.relative_to(tree.root)

            def work(shop: Workshop, destination: Path, file: Path = file, place: Path = place) -> None:
                copy = self._copy(shop, tree)
                if file in loaders:
                    return self._serve_loader(shop, copy, copy / place, destination)
                if file in scripts:
                    trees.make_project(copy / place)
                    print(f"    running {file.name} as its setup.py", flush=True)
                return self._build_project(shop, (copy / place).parent, destination)

            entry = reuse.entry_for(
                Project(tree.root, str(place)), self._home, self._wanted, (str(place), self._command)
            )
            name = str(file.relative_to(tree.root.parent))
            wheels = self._make(name, entry, work)
            if file not in loaders:
                self._note_project(name, wheels)

    def add_requirement(self, requirement: str) -> None:
        """A name, an archive or a URL. pip fetches and unpacks it."""
        folder = self._new_folder()
        command, own = installing.pip_command(self._home.target.python)
        variables = {**environment.variables(), **own, "FUSEDOPS_UNPACK": str(folder / "source")}
        options = ["--no-deps", "--no-binary", ":all:", "--no-cache-dir", "--quiet", "--dest", str(folder)]
        with step(f"Fetching {requirement}"):
            subprocess.call([*command, "download", *options, "--", requirement], env=variables)
        if not (folder / "project").exists():
            raise BuildError(f"pip found no source of {requirement}; see above.", "give its git URL or a folder.")
        source = folder / "source" / (folder / "project").read_text(encoding="utf-8")
        entry = reuse.entry_for(Project(source), self._home, self._wanted, self._command)
        self._make(requirement, entry, lambda shop, wheels: self._build_project(shop, source, wheels, True))


def rebuild_command(target: str, arguments: list[str]) -> str:
    words = [os.path.abspath(target) if os.path.exists(target) else target, "--install", *["--"] * bool(arguments)]
    return " ".join(["fusedops build", *map(shlex.quote, [*words, *arguments])])
