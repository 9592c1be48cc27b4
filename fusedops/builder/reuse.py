"""Keeps the wheels that a build has made, until anything that they may depend on changes.

In doubt the build runs again, which costs seconds: ccache knows exactly which files each object depends on.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple, Sequence

from fusedops._settings import LEAN_HEADERS, NO_CURES
from fusedops.builder import home, installing, trees
from fusedops.builder.compiler.context import is_within
from fusedops.builder.environment import Wanted
from fusedops.builder.events import Event
from fusedops.builder.home import Home
from fusedops.builder.projects import Project
from fusedops.builder.workshop import Workshop
from fusedops.prebuilt import keys
from fusedops.toolchain import cache

_MOST_BYTES = 300 << 20  # Reading more would take longer than running the build.
# What a program writes beside its code. Such a file counts only in a package, or if the build names its kind.
_RESULTS = re.compile(
    r"\.(log|out|err|pt|pth|ckpt|safetensors|pkl|np[yz]|h5|png|jpe?g|gif|mp4|wav|ply|csv|jsonl|ipynb|zip|\d+)"
)
_SCRIPTS = re.compile(r".*\.(py|cmake|sh|toml|cfg)|CMakeLists\.txt|Makefile")
_LOOKS_ABOVE = re.compile(r"""\.\./|["']\.\.["']|\.parent\.parent|\.parents\[|dirname\(\s*[\w.]*dirname|pardir""")
_ALWAYS_READ = re.compile(r"(C|CXX|CPP|CUDA|LD)FLAGS|NVCC_\w+|CMAKE_\w+|C(PLUS)?_INCLUDE_PATH|(C|LIBRARY_)PATH")
# These differ from run to run, or are replaced in a build.
_NEVER_READ = re.compile(
    r"_|(OLD)?PWD|SHLVL|(PYTHON)?PATH|TE?MP(DIR)?|MAX_JOBS|(_?PIP|UV|PYTEST|FUSEDOPS|_PYPROJECT)_\w+"
)


class Entry(NamedTuple):
    recipe: object
    project: Path

    @property
    def folder(self) -> Path:
        return cache.folder_for("built", self.recipe)

    def exists(self) -> bool:
        return cache.is_complete(self.folder)

    def wheels(self) -> list[Path]:
        """They count as used now."""
        if not self.exists():
            return []
        os.utime(self.folder)
        return sorted(self.folder.glob("*.whl"))

    def store(self, shop: Workshop, wheels: Sequence[Path], notes: object = None) -> None:
        """Not if a compiler has read a file outside the project, or one whose kind the recipe leaves out."""
        read = shop.happened(Event.READ)
        if not all(is_within(file, shop.build.project, str(shop.folder)) for file in read):
            return
        if any(_RESULTS.fullmatch(os.path.splitext(file)[1]) for file in read):
            return

        def make(folder: Path) -> None:
            folder.mkdir()
            (folder / "notes.json").write_text(json.dumps(notes), encoding="utf-8")
            for wheel in wheels:
                shutil.copy(wheel, folder)

        cache.cached("built", self.recipe, make, title=None)


def variables(words: set[str]) -> list[tuple[str, str]]:
    """Those that a result may depend on: the compilers' own, ours, and any among the words."""
    ours = NO_CURES.name, LEAN_HEADERS.name, installing.SETUP_ARGUMENTS
    return sorted(
        (name, value)
        for name, value in os.environ.items()
        if name in ours or _ALWAYS_READ.fullmatch(name) or (name in words and not _NEVER_READ.fullmatch(name))
    )


def _commit(folder: Path) -> bytes:
    """A version may come from git."""
    if not ((folder / ".git").exists() and shutil.which("git")):
        return b""
    return subprocess.run(
        ["git", "describe", "--tags", "--always", "--long"], cwd=folder, capture_output=True, check=False
    ).stdout


def _files_that_count(project: Project, files: list[Path]) -> list[Path]:
    settings = "".join([project.setup, project.pyproject, project.cmake])
    settings += "".join(trees.text_of(project.folder / name) for name in ("setup.cfg", "MANIFEST.in"))
    packages = {file.parent for file in files if file.name == "__init__.py"} - {project.folder}
    return [
        file
        for file in files
        if not _RESULTS.fullmatch(file.suffix)
        or re.search(rf"""{re.escape(file.suffix)}(["'\s]|$)""", settings)
        or not packages.isdisjoint(file.parents)
    ]


def entry_for(project: Project, toolkit: Home, wanted: Wanted, purpose: object) -> Entry | None:
    """None if the project is too large to compare, or may read what lies above its folder."""
    files = list(trees.some_files(project.folder))
    if len(files) > trees.MAX_FILES or _LOOKS_ABOVE.search(project.setup + project.pyproject + project.cmake):
        return None
    files = [file for file in _files_that_count(project, files) if file.is_file()]
    if sum(file.stat().st_size for file in files) > _MOST_BYTES:
        return None
    contents = ascii([(str(file.relative_to(project.folder)), keys.digest(file)) for file in files])
    scripts = (file.read_bytes() for file in files if _SCRIPTS.fullmatch(file.name))
    words = {word.decode() for text in scripts for word in set(re.findall(rb"\w+", text))}
    digest = hashlib.sha256(contents.encode()).hexdigest()
    return Entry(
        (purpose, digest, _commit(project.folder), variables(words), *describe(toolkit, wanted)), project.folder
    )


def describe(toolkit: Home, wanted: Wanted) -> tuple[object, ...]:
    """A wheel serves every environment with the same Python and torch."""
    target = toolkit.target
    return target.abi, target.torch, target.cuda, target.cxx11_abi, wanted.gpus, home.code_digest()
