"""Builds everything that a target has, and keeps each result until what it depends on changes."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import time
from pathlib import Path
from typing import Callable, NamedTuple

from fusedops import prebuilt
from fusedops.builder import packing, projects, requests, trees, workshop
from fusedops.builder.environment import Environment
from fusedops.builder.trees import Tree
from fusedops.builder.workshop import Workshop
from fusedops.prebuilt import keys
from fusedops.toolchain import cache
from fusedops.toolchain.architectures import Architectures
from fusedops.toolchain.errors import BuildError

_COMPILER_VARIABLES = re.compile(r"(C|CXX|CPP|LD)FLAGS|NVCC_\w+|CPATH|LIBRARY_PATH")
_PINNED = re.compile(r"[\w.-]+===?[\w.+!]+|git\+.*@[0-9a-f]{40}(#.*)?")


class Outcome(NamedTuple):
    wheels: list[Path]  # In the cache.
    failures: list[BuildError]


def _variables(text: str = "") -> list[tuple[str, str]]:
    """Those that a result may depend on: the compilers' own, and any that `text` names."""
    words = set(re.findall(r"\w+", text)) - {"_", "PWD"}
    return sorted(item for item in os.environ.items() if item[0] in words or _COMPILER_VARIABLES.fullmatch(item[0]))


class Plan:
    def __init__(self, target: Environment, wanted: Architectures, command: str) -> None:
        self._target, self._wanted, self._command = target, wanted, command
        self._compiled: set[str | None] = set()  # Digests of the sources that a setup.py has built.
        self._projects: dict[str, str] = {}  # For each wheel's name, the project that gave it last.
        self.outcome = Outcome([], [])
        ours = sorted(file for file in Path(__file__).parent.rglob("*") if file.suffix in (".py", ".h"))
        self._recipe = (target, wanted, command, [keys.digest(file) for file in ours])

    def _make(self, name: str, stamp: object, text: str, work: Callable[[Workshop, Path], None]) -> Path | None:
        """Do `work` unless its result is cached, and give its folder. It may depend on any variable in `text`."""

        def make(folder: Path) -> None:
            with workshop.opened(name, self._target, self._wanted) as shop:
                work(shop, folder)
                folder.mkdir(exist_ok=True)
                (folder / "compiled.json").write_text(
                    json.dumps([keys.digest(Path(p)) for p in shop.happened("compiling")])
                )

        try:
            recipe = (name, stamp, self._recipe, _variables(text))
            folder = cache.cached("built", recipe, make, title=f"Building {name}")
        except BuildError as error:
            self.outcome.failures.append(error)
            return None
        self.outcome.wheels.extend(sorted(folder.glob("*.whl")))
        return folder

    def _note_project(self, name: str, folder: Path) -> None:
        self._compiled.update(json.loads((folder / "compiled.json").read_text()))
        for wheel in folder.glob("*.whl"):
            if wheel.name in self._projects:
                print(
                    f"{name} and {self._projects[wheel.name]} both give {wheel.name}. It is that of the first. "
                    "For the other, give its folder or script as the target."
                )
            self._projects[wheel.name] = name

    def _build_once(self, shop: Workshop, root: Path, stamp: object, request: prebuilt.Request, nvcc: bool) -> Path:
        """Several files often ask for one extension, each in a copy of its own. Returns the folder of the wheel."""
        asked = (shop.shown(repr(request)), keys.sources(request), nvcc)
        return cache.cached(
            "built",
            (asked, stamp, self._recipe, _variables()),
            lambda folder: requests.build(shop, request, folder, root, nvcc),
            title=f"Compiling {request.name}",
        )

    def _serve_loader(self, shop: Workshop, root: Path, stamp: object, file: Path, destination: Path) -> None:
        shop.events.clear()
        found = requests.discover(shop, root, file)
        if found == []:
            print("    it asks for nothing when run by itself. If the program does, use `fusedops run --build`.")
        asks_nvcc = bool(shop.happened("asked nvcc"))
        for request in found or ():
            if isinstance(prebuilt.ask(request), prebuilt.Offer):
                print(f"    {request.name} needs no wheel: fusedops has its kernels.")
            elif request.sources and {keys.digest(source) for source in request.sources} <= self._compiled:
                print(
                    f"    {request.name} is in a setup.py's wheel. If it is still compiled, use `fusedops run --build`."
                )
            else:
                destination.mkdir(exist_ok=True)
                shutil.copy(next(self._build_once(shop, root, stamp, request, asks_nvcc).glob("*.whl")), destination)

    def add_script(self, script: Path) -> None:
        """Builds that setup script alone, whatever else its folder has."""
        self._add_files(Tree(script.parent), setups=[], scripts=[script], loaders=[])

    def add_folder(self, root: Path) -> None:
        tree = Tree(root)
        setups, scripts = tree.projects(), tree.scripts()
        loaders = [file for file in tree.loaders() if file not in scripts]
        if not (setups or scripts or loaders):
            raise BuildError(
                f"{root} has no CUDAExtension or CppExtension, no Python project whose CMake finds torch, "
                "and no call of load, load_inline or get_plugin.",
                "name the folder that has the extension.",
            )
        self._add_files(tree, setups, scripts, loaders)

    def _add_files(self, tree: Tree, setups: list[Path], scripts: list[Path], loaders: list[Path]) -> None:
        root, stamp = tree.root, tree.stamp()
        for file in (*setups, *scripts, *loaders):

            def work(shop: Workshop, destination: Path, file: Path = file) -> None:
                copy = tree.copy_into(shop)
                own = copy / file.relative_to(root)
                if file in loaders:
                    return self._serve_loader(shop, copy, stamp, own, destination)
                if file in scripts:
                    trees.make_project(own)
                    shop.tell("cure", f"ran {file.name} as its setup.py")
                unpacked = packing.unpack(shop, projects.compile_wheel(shop, str(own.parent)), "unpacked")
                return projects.finish(shop, unpacked, self._command, destination)

            name = str(file.relative_to(root.parent))
            folder = self._make(name, stamp, file.read_text("utf-8", "replace"), work)
            if folder and file not in loaders:
                self._note_project(name, folder)

    def add_requirement(self, requirement: str) -> None:
        """A name, an archive or a URL. Only one that cannot change is taken from the cache."""
        is_file = os.path.isfile(requirement)
        stamp = keys.digest(Path(requirement)) if is_file else _PINNED.fullmatch(requirement) is not None or time.time()

        def work(shop: Workshop, destination: Path) -> None:
            wheel = projects.compile_wheel(shop, os.path.abspath(requirement) if is_file else requirement)
            root = packing.unpack(shop, wheel, "unpacked")
            loaders = [] if packing.modules_in(root) else Tree(root).loaders()
            for file in loaders:
                self._serve_loader(shop, root, stamp, file, destination)
            if any(destination.glob("*.whl")):
                shutil.copy(wheel, destination)
            else:
                projects.finish(shop, root, self._command, destination)

        # Its files are not known yet, so it may read any variable whose name is like a build's.
        names = " ".join(name for name in os.environ if re.search("CUDA|BUILD|FORCE|WITH|EXT", name))
        self._make(requirement, stamp, names, work)


def rebuild_command(target: str) -> str:
    return f"fusedops build {shlex.quote(os.path.abspath(target) if os.path.exists(target) else target)} --install"
