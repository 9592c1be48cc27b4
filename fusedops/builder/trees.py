"""A user's folder: what it has to build, and a copy in which builds may write."""

from __future__ import annotations

import ast
import configparser
import contextlib
import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Callable, Iterator

from fusedops.prebuilt import loader_calls
from fusedops.toolchain.commands import ODD
from fusedops.toolchain.errors import BuildError

MAX_FILES = 100_000
_LARGE = 5_000_000  # Bytes. A larger file is data, and is linked instead of copied.
_LEVELS_ABOVE, _MOST_NEIGHBOURS = 4, 500  # Of the folders round a project that its copy can reach.
_NOT_SOURCES = ("__pycache__", "wheelhouse", "node_modules", "site-packages")
_DECLARES = re.compile(r"\b(CUDAExtension|CppExtension)\b")
_CALLS_SETUP = re.compile(r"(?m)^\s*(\w+\.)*setup\s*\(")
_SCRIPT_NAME = re.compile(r"(?i)(.*setup.*|build.*|compile.*|install.*)\.py")
RUNS_CMAKE = re.compile(r"(?i)cmake|scikit.build|skbuild")
_FINDS_TORCH = re.compile(r"(?i)find_package\s*\(\s*Torch\b")


def text_of(file: Path) -> str:
    """With any line ends as Python's own. It is empty if there is no such file."""
    return file.read_text("utf-8-sig", "replace") if file.is_file() else ""


def _is_left_out(folder: Path) -> bool:
    """Environments, and what earlier builds have left: their objects are for another compiler."""
    name = folder.name
    return (
        name in _NOT_SOURCES
        or name.startswith(".")
        or name.endswith(".egg-info")
        or (folder.parent.name == "build" and name.startswith(("temp.", "lib.", "bdist.")))
        or any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))
    )


def _walk(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        folders[:] = sorted(name for name in folders if name not in links and not _is_left_out(Path(parent, name)))
        yield from (
            Path(parent, name)
            for name in sorted([*files, *links])
            if name != ".git" and not name.endswith((".whl", ".pyc"))
        )


def some_files(root: Path) -> Iterator[Path]:
    """It stops at one more than MAX_FILES."""
    return itertools.islice(_walk(root), MAX_FILES + 1)


def _texts(project: Path) -> tuple[str, str]:
    """A CMakeLists.txt counts only if the project's build runs CMake. Otherwise it may be for a C++ program."""
    setup, pyproject, cmake = (
        text_of(project.with_name(name)) for name in ("setup.py", "pyproject.toml", "CMakeLists.txt")
    )
    return setup, cmake if RUNS_CMAKE.search(setup + pyproject) else ""


def _is_for_torch(project: Path) -> bool:
    setup, cmake = _texts(project)
    return bool(_DECLARES.search(setup) or _FINDS_TORCH.search(cmake))


def _compiles(project: Path) -> bool:
    setup, cmake = _texts(project)
    return "ext_modules" in setup or bool(cmake)


def is_setup_script(file: Path) -> bool:
    """Whatever its name."""
    text = text_of(file)
    return bool(_DECLARES.search(text) and _CALLS_SETUP.search(text))


def _calls_a_loader(file: Path) -> bool:
    """NVIDIA's custom_ops only passes requests on. Most files are turned away before the slow parsing."""
    text = text_of(file)
    if "def get_plugin" in text or not ("cpp_extension" in text or "get_plugin" in text):
        return False
    try:
        return bool(loader_calls.calls_in(ast.parse(text)))
    except (SyntaxError, ValueError):  # The target's Python may be newer than ours.
        return True


def empty_submodules(root: Path) -> list[str]:
    modules = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error):
        modules.read_string(re.sub(r"(?m)^[ \t]+", "", text_of(root / ".gitmodules")))
    paths = (modules[section].get("path", "") for section in modules.sections())
    return [path for path in paths if not any((root / path).glob("*"))]


def make_project(script: Path) -> None:
    """In a copy, put a script of another name where pip runs it. The folder's own project is about something else."""
    for name in ("setup.py", "setup.cfg", "pyproject.toml"):
        with contextlib.suppress(FileNotFoundError):
            script.with_name(name).unlink()  # It may be a link to the user's file.
    shutil.copy(script, script.with_name("setup.py"))


class Tree:
    def __init__(self, root: Path) -> None:
        self.root, self.files = root, list(some_files(root))
        if len(self.files) > MAX_FILES:
            raise BuildError(f"{root} has more than {MAX_FILES:,} files.", "name the folder that has the extension.")

    def _python(self) -> list[Path]:
        return [file for file in self.files if file.suffix == ".py" and file.is_file()]

    def _all_projects(self) -> list[Path]:
        """For each project that pip can build, its setup.py or else its pyproject.toml."""
        named = [file for file in self.files if file.name in ("pyproject.toml", "setup.py") and file.is_file()]
        return list({file.parent: file for file in named}.values())

    def projects(self) -> list[Path]:
        """Those with an extension for torch, and the folder's own if it compiles anything."""
        return [
            file
            for file in self._all_projects()
            if _is_for_torch(file) or (file.parent == self.root and _compiles(file))
        ]

    def other_projects(self) -> list[Path]:
        """They compile something, but may be a library's own that the folder only carries."""
        return [file for file in self._all_projects() if _compiles(file) and file not in self.projects()]

    def scripts(self) -> list[Path]:
        """Setup scripts of other names, such as setup_cuda.py. Beside a project they are taken for its variants."""
        taken = {file.parent for file in self.projects()}
        named = (file for file in self._python() if _SCRIPT_NAME.fullmatch(file.name) and file.parent not in taken)
        return list(filter(is_setup_script, named))

    def loaders(self) -> list[Path]:
        """The files that ask for an extension to be compiled."""
        return [file for file in self._python() if file.name != "setup.py" and _calls_a_loader(file)]

    def _surround(self, place: Path) -> Path:
        """Its sources may lie above it, as in ../../src. Returns the copy's place, among links to its neighbours."""
        levels = list(self.root.parents)[:_LEVELS_ABOVE]
        for folder, child in reversed(list(zip(levels, [self.root, *levels]))):
            place.mkdir()
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(folder))[:_MOST_NEIGHBOURS]:
                    if name not in (child.name, ".git"):
                        (place / name).symlink_to(folder / name)
            place /= ODD.sub("_", child.name) + "_" * bool(ODD.search(child.name))
        return place

    def copy_into(self, folder: Path) -> Path:
        copy = self._surround(folder / "source")
        for file in self.files:
            place = copy / file.relative_to(self.root)
            place.parent.mkdir(parents=True, exist_ok=True)
            real = Path(os.path.realpath(file))
            if file.is_symlink() and self.root in real.parents:
                place.symlink_to(copy / real.relative_to(self.root))
            elif file.is_file() and file.stat().st_size <= _LARGE:
                shutil.copy(file, place)
            else:
                place.symlink_to(real)
        return copy

    def bring_history(self, copy: Path, may_fetch: Callable[[str], bool]) -> None:
        """setup.py may ask git for the version, and the copy may need submodules that the user did not fetch."""

        def git(*words: str | Path) -> bool:
            variables = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
            command = ["git", "-C", str(copy), *map(str, words)]
            return subprocess.run(command, env=variables, capture_output=True, check=False).returncode == 0

        has_git = (self.root / ".git").exists() and shutil.which("git")
        if has_git and git("clone", "--shared", "--no-checkout", self.root, ".history"):
            (copy / ".history" / ".git").rename(copy / ".git")
            (copy / ".history").rmdir()
            git("reset")
            for path in filter(may_fetch, empty_submodules(copy)):
                git("submodule", "update", "--init", "--recursive", "--", path)
