"""Runs the build of a project that has a setup.py or a pyproject.toml, until it succeeds or no cure is left."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Callable, Sequence

from fusedops.builder import failures, requirements, trees
from fusedops.builder.events import Event
from fusedops.builder.workshop import Workshop
from fusedops.toolchain.errors import BuildError

_IS_FOR_TORCH = re.compile(r"(?im)cpp_extension|\bnvcc\b|\bCUDA_HOME\b|^\s*(import|from) torch\b|find_spec\(.torch")
_USES_CUDA = re.compile(r"(?m)^(?!\s*(from |import |#)).*\b(CUDAExtension\b|(LANGUAGES|enable_language)\b.*\bCUDA\b)")
# A project's own switch, such as getenv("THING_FORCE_BUILD", "FALSE") == "TRUE", with the value that turns it on.
# Without the switch the project downloads a wheel, or leaves its CUDA code out.
_SWITCH = r"""(?i)["']((?:\w+_)?FORCE_{})["'][^()]*\)\s*==\s*["'](1|true|on|yes)["']"""
# A variable that may turn the extension on, and the line after it, which often has the value that does so.
_MAYBE_SWITCH = re.compile(r"""(?:getenv|environ\.get)\(\s*["'](\w+_(?:EXT|EXTENSIONS?|OPS|CUDA))["'](?=(.*\n?.*))""")
_TURNS_OFF = re.compile(r"(^|_)(NO|SKIP|DISABLE|WITHOUT)_")
_COMPARED = re.compile(r"""(?i)[=!]=\s*["'](1|true|on|yes)["']""")


class Project:
    def __init__(self, folder: Path, script: str = "setup.py") -> None:
        self.folder = folder
        self.setup, self.pyproject, cmake = (
            trees.text_of(folder / name) for name in (script, "pyproject.toml", "CMakeLists.txt")
        )
        self.cmake = cmake if trees.RUNS_CMAKE.search(self.setup + self.pyproject) else ""

    @functools.lru_cache(maxsize=None)  # noqa: B019 - A process has a few projects.
    def has_cuda_sources(self) -> bool:
        return any(file.suffix == ".cu" for file in trees.some_files(self.folder))

    def needs_our_compilers(self) -> bool:
        requires_torch = re.search(r"""requires\s*=\s*\[[^\]]*["']torch\b(?![-_])""", self.pyproject)
        in_cmake = re.search(r"(?i)\bCUDA|find_package\s*\(\s*Torch\b", self.cmake)
        return bool(_IS_FOR_TORCH.search(self.setup) or requires_torch or in_cmake or self.has_cuda_sources())

    def expects_cuda(self) -> bool:
        return bool(_USES_CUDA.search(f"{self.setup}\n{self.cmake}")) and self.has_cuda_sources()

    def forcing(self, what: str) -> dict[str, str]:
        """Its switches that force BUILD or CUDA, and that the user has not set."""
        return {name: value for name, value in re.findall(_SWITCH.format(what), self.setup) if name not in os.environ}

    def possible_switches(self) -> dict[str, str]:
        """These are guessed from their names."""
        found = _MAYBE_SWITCH.findall(self.setup) if re.search("(CUDA|Cpp)Extension", self.setup) else []
        unset = [(name, after) for name, after in found if name not in os.environ and not _TURNS_OFF.search(name)]
        return {name: [*_COMPARED.findall(after), "1"][0] for name, after in reversed(unset)}


def set_variables(shop: Workshop, cure: str, variables: dict[str, str]) -> bool:
    """Returns whether that has changed anything."""
    new = {name: value for name, value in variables.items() if name not in shop.own_variables}
    allowed = {name: value for name, value in new.items() if shop.cure(cure, f"{name}={value}")}
    shop.own_variables.update(allowed)
    return bool(allowed)


def compiled_cuda(shop: Workshop) -> bool:
    return any(source.endswith(".cu") for source in shop.happened(Event.COMPILED))


def _cure(shop: Workshop, project: Project | None, failure: BuildError) -> bool:
    """Returns whether another try may succeed. What has compiled comes from the cache then."""
    imported = [
        name for name in re.findall(r"No module named '(\w+)", str(failure.code)) if name in requirements.UNDECLARED
    ]
    if imported and shop.cure("undeclared-imports", imported[0]):
        return shop.requirements.bring(imported)
    fewer = str(int(shop.jobs()) // 2) if shop.jobs().isdigit() else "0"
    if failures.was_killed(shop.printed()) and fewer != "0" and shop.cure("memory", fewer):
        shop.own_variables["MAX_JOBS"] = fewer
        return True
    if shop.happened(Event.FAILED):
        return False
    if re.search(r"Could NOT find Python3? \(missing", shop.printed()):  # A virtual environment has none of its own.
        toolchain = shop.home.toolchain()
        prefix = str(Path(toolchain.python_stand_in or toolchain.python_include).parents[1])
        return set_variables(shop, "cmake-python", {"Python_ROOT_DIR": prefix, "Python3_ROOT_DIR": prefix})
    if shop.happened(Event.LEAN):  # They have compiled, and do not link or load.
        shop.build = shop.build._replace(is_lean=False)
        return True
    has_compiled = bool(shop.happened(Event.COMPILED))
    return project is not None and not has_compiled and set_variables(shop, "force-build", project.forcing("BUILD"))


def run(
    shop: Workshop, project: Project | None, command: Sequence[str | Path], cwd: str | Path, check: Callable[[], None]
) -> None:
    """`check` examines the result, and raises BuildError if it will not do."""
    while True:
        shop.events.clear()
        try:
            shop.run(*command, cwd=cwd)
            # A setup.py may treat its CUDA code as optional, and go on after an error.
            failed = set(shop.happened(Event.FAILED)) - set(shop.happened(Event.COMPILED))
            if any(source.endswith(".cu") for source in failed):
                raise shop.failure(shop.printed())
            check()
            return
        except BuildError as failure:
            if shop.happened(Event.FAILED):
                shop.home.check_gpus(shop.wanted.gpus)
            if not _cure(shop, project, failure):
                raise
