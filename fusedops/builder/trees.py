"""A user's folder: what it has to build, whether it has changed, and a copy in which builds may write."""

from __future__ import annotations

import configparser
import contextlib
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Iterator

from fusedops.builder.workshop import Workshop
from fusedops.toolchain.errors import BuildError

MAX_FILES = 100_000
_LARGE = 5_000_000  # Bytes. A larger file is data, and is linked instead of copied.
_NOT_SOURCES = ("__pycache__", "wheelhouse", "node_modules", "site-packages")
_DECLARES = re.compile(rb"\b(CUDAExtension|CppExtension)\b")
_CALLS_SETUP = re.compile(rb"(?m)^\s*(\w+\.)*setup\s*\(")
_SCRIPT_NAME = re.compile(r"(?i)(.*setup.*|build.*|compile.*|install.*)\.py")
_RUNS_CMAKE = re.compile(rb"(?i)cmake|scikit.build|skbuild")
_FINDS_TORCH = re.compile(rb"(?i)find_package\s*\(\s*Torch\b")
_LOADS = re.compile(rb"(?s)cpp_extension.*\bload(_inline)?\b|\bget_plugin\w*\(")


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


def _has_extension(project: Path) -> bool:
    """A CMakeLists.txt counts only if the project's build runs CMake. Otherwise it may be for a C++ program."""
    files = map(project.with_name, ("setup.py", "pyproject.toml", "CMakeLists.txt"))
    setup, pyproject, cmake = (file.read_bytes() if file.is_file() else b"" for file in files)
    return bool(_DECLARES.search(setup) or (_RUNS_CMAKE.search(setup + pyproject) and _FINDS_TORCH.search(cmake)))


def is_setup_script(file: Path) -> bool:
    """Whatever its name."""
    text = file.read_bytes()
    return bool(_DECLARES.search(text) and _CALLS_SETUP.search(text))


def make_project(script: Path) -> None:
    """In a copy, put a script of another name where pip runs it. The folder's own project is about something else."""
    for name in ("setup.py", "setup.cfg", "pyproject.toml"):
        with contextlib.suppress(FileNotFoundError):
            script.with_name(name).unlink()  # It may be a link to the user's file.
    shutil.copy(script, script.with_name("setup.py"))


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[Path] = []
        for file in _walk(root):
            self.files.append(file)
            if len(self.files) > MAX_FILES:
                raise BuildError(
                    f"{root} has more than {MAX_FILES:,} files.", "name the folder that has the extension."
                )

    def stamp(self) -> str:
        """Changes with any file. The time is that of the last change of any kind, which no program can set back."""
        stats = [(str(file), os.stat(file)) for file in self.files if file.exists()]
        return hashlib.sha256(ascii([(name, s.st_size, s.st_ctime_ns) for name, s in stats]).encode()).hexdigest()

    def _python(self) -> list[Path]:
        return [file for file in self.files if file.suffix == ".py" and file.is_file()]

    def projects(self) -> list[Path]:
        """For each project that pip can build and that has an extension, its setup.py or else its pyproject.toml."""
        named = [file for file in self.files if file.name in ("pyproject.toml", "setup.py") and file.is_file()]
        return [file for file in {file.parent: file for file in named}.values() if _has_extension(file)]

    def scripts(self) -> list[Path]:
        """Setup scripts of other names, such as setup_cuda.py. Beside a project they are taken for its variants."""
        taken = {file.parent for file in self.projects()}
        named = (file for file in self._python() if _SCRIPT_NAME.fullmatch(file.name) and file.parent not in taken)
        return list(filter(is_setup_script, named))

    def loaders(self) -> list[Path]:
        """The files that may ask for an extension to be compiled. NVIDIA's custom_ops only passes requests on."""
        texts = ((file, file.read_bytes()) for file in self._python() if file.name != "setup.py")
        return [file for file, text in texts if _LOADS.search(text) and b"def get_plugin" not in text]

    def copy_into(self, workshop: Workshop) -> Path:
        copy = workshop.folder / "source"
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
        workshop.origins[str(copy)] = str(self.root)
        self._bring_history(copy, workshop)
        return copy

    def _bring_history(self, copy: Path, workshop: Workshop) -> None:
        """setup.py may ask git for the version, and the copy may need submodules that the user did not fetch."""

        def git(*words: str | Path) -> bool:
            variables = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
            command = ["git", "-C", str(copy), *map(str, words)]
            return (
                bool(shutil.which("git"))
                and not subprocess.run(command, env=variables, capture_output=True, check=False).returncode
            )

        has_history = (self.root / ".git").exists() and git("clone", "--shared", "--no-checkout", self.root, ".history")
        if has_history:
            (copy / ".history" / ".git").rename(copy / ".git")
            (copy / ".history").rmdir()
            git("reset")
        modules = configparser.ConfigParser(interpolation=None, strict=False)
        modules.read(self.root / ".gitmodules", encoding="utf-8-sig")
        for path in (modules[section].get("path", "") for section in modules.sections()):
            if not any((copy / path).glob("*")):
                fetched = has_history and git("submodule", "update", "--init", "--recursive", "--", path)
                workshop.tell(*(("cure", f"fetched the submodule {path}") if fetched else ("missing submodule", path)))
