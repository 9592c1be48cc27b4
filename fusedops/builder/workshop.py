"""A temporary folder in which one build runs, with its settings, its log and its list of events."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Iterator, Mapping

from fusedops import _log
from fusedops._settings import LEAN_HEADERS
from fusedops.builder import cures, failures, installing, progress, storage
from fusedops.builder.compiler import context, lean
from fusedops.builder.compiler.context import Build
from fusedops.builder.environment import Wanted
from fusedops.builder.events import WORK, Event
from fusedops.builder.home import PACKAGE, Home
from fusedops.builder.requirements import Requirements
from fusedops.toolchain import cache
from fusedops.toolchain.errors import BuildError

# A file that includes torch/extension.h takes nvcc about this much memory, with torch's headers and with lean ones.
_JOB_BYTES, _LEAN_JOB_BYTES = 3 << 30, 3 << 29
# Projects build their CUDA code only if one of these is set.
_SWITCHES = ("FORCE_CUDA", "WITH_CUDA", "USE_CUDA", "BUILD_WITH_CUDA", "BUILD_CUDA")


def job_count(is_lean: bool) -> int:
    available = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text(encoding="ascii"))
    limits = [int(available.group(1)) << 10] if available else []
    with contextlib.suppress(OSError, ValueError):  # A container or a cluster's job may have less.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    cores, each = len(os.sched_getaffinity(0)), _LEAN_JOB_BYTES if is_lean else _JOB_BYTES
    return max(1, min([cores, *(limit // each for limit in limits)]))


class Workshop:
    def __init__(self, folder: Path, name: str, home: Home, wanted: Wanted) -> None:
        self.folder, self.name, self.home, self.target, self.wanted = folder, name, home, home.target, wanted
        self.log = cache.cache_root() / "logs" / f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-80:]}-{folder.name[6:]}.log"
        self.log.parent.mkdir(exist_ok=True)
        is_lean = LEAN_HEADERS.is_on() and lean.knows(self.target.torch)
        self.build = Build(*wanted.gpus, str(folder), is_in_place=False, is_lean=is_lean)
        self.requirements = Requirements(self.target.python, self.target.abi, folder)
        self.own_variables: dict[str, str] = {}  # What the cures have set.
        self.earlier_wheel: Path | None = None  # To give the front end, in place of a new one.
        self.script_arguments: list[str] = []  # If the user has run a setup script.
        self.origins: dict[str, str] = {}  # For each folder that is a copy, the user's own.
        self.missing_submodules: list[str] = []
        self.events: list[tuple[Event, str]] = []
        self._once = _log.once_each(lambda record: print(f"    {record.getMessage()}", flush=True))
        self.output = folder / "stdout", folder / "stderr"  # Of the last command.
        (folder / "events").touch()
        (folder / installing.OUTER_VARIABLES).write_text(json.dumps(dict(os.environ)), encoding="utf-8")
        # setuptools would take a module that is newer than its sources for up to date, whatever it was built for.
        (folder / "setuptools.cfg").write_text("[build_ext]\nforce = 1\n", encoding="ascii")
        (folder / "startup").symlink_to(PACKAGE / "startup")
        (folder / "bin").mkdir()
        (folder / "bin" / "ninja").symlink_to(self.requirements.folders[-1] / "bin" / "ninja")

    def take(self, project: Path) -> None:
        """Makes this the project that is built, and brings what its pyproject.toml asks for."""
        self.build = self.build._replace(project=os.path.realpath(project))
        self.requirements = Requirements(self.target.python, self.target.abi, project)
        self.requirements.bring_all()

    def jobs(self) -> str:
        return {"MAX_JOBS": str(job_count(self.build.is_lean)), **os.environ, **self.own_variables}["MAX_JOBS"]

    def _variables(self) -> dict[str, str]:
        given = self.requirements.variables()
        given["PATH"] = os.pathsep.join([str(self.folder / "bin"), os.path.dirname(self.target.python), given["PATH"]])
        given["PYTHONPATH"] = os.pathsep.join([str(self.folder / "startup"), given["PYTHONPATH"]])
        gcc, gxx = (str(self.home.folder / "compilers" / name) for name in ("gcc", "g++"))
        listed = [f"{code}{'+PTX' * (code in self.build.ptx)}" for code in self.build.machine_code]
        return {
            **(dict.fromkeys(_SWITCHES, "1") if cures.is_on("force-cuda") else {}),
            **({"CMAKE_POLICY_VERSION_MINIMUM": "3.5"} if cures.is_on("old-cmake") else {}),
            # Unless they are set, setuptools takes the flags that Python was built with, which name its own folders.
            **{"CFLAGS": "-O2 -DNDEBUG", "CXXFLAGS": "-O2 -DNDEBUG", "CPPFLAGS": "", "LDFLAGS": ""},
            "DIST_EXTRA_CONFIG": str(self.folder / "setuptools.cfg"),
            **self.home.variables(given),
            **{"CC": gcc, "CXX": gxx, "LDSHARED": f"{gxx} -shared", "LDCXXSHARED": f"{gxx} -shared"},
            **{"TORCH_CUDA_ARCH_LIST": ";".join(listed), "MAX_JOBS": self.jobs()},
            "Torch_DIR": str(self.home.folder / "torch" / "share" / "cmake" / "Torch"),
            **{WORK: str(self.folder), "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions")},
            **self.own_variables,
        }

    def _write_settings(self) -> None:
        for_python: dict[str, Any] = {
            "machine_code": self.build.machine_code,
            "cures": list(filter(cures.is_on, cures.CURES)),
            "backend": self.requirements.backend,
            "earlier_wheel": self.earlier_wheel and str(self.earlier_wheel),
            "script_arguments": self.script_arguments,
        }
        (self.folder / "python.json").write_text(json.dumps(for_python), encoding="utf-8")
        (self.folder / context.BUILD_FILE).write_text(json.dumps(self.build._asdict()), encoding="utf-8")

    def shown(self, text: str) -> str:
        for copy, original in self.origins.items():
            text = text.replace(copy, original)
        return text

    def happened(self, wanted: Event) -> list[str]:
        return list(dict.fromkeys(text for event, text in self.events if event is wanted))

    def cure(self, name: str, detail: str = "") -> bool:
        """As `cures.use`, for this process."""
        return cures.use(name, detail, progress.Progress(self._once).show)

    def _follow(self, process: subprocess.Popen[bytes], skip: int) -> None:
        shown = progress.Progress(self._once)
        with (self.folder / "events").open("rb") as lines:
            lines.seek(skip)
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    progress.wait(process, 0.1)
                has_ended = process.returncode is not None
                for value, text in map(json.loads, lines.readlines()):
                    self.events.append((Event(value), text))
                    shown.show(Event(value), text)
                if has_ended:
                    return
                shown.tick()

    def run(self, *command: str | Path, env: Mapping[str, str] | None = None, cwd: str | Path | None = None) -> None:
        """With the build's variables, unless `env` is given. A failure is explained from the output."""
        words, skip = list(map(str, command)), (self.folder / "events").stat().st_size
        self._write_settings()
        with self.output[0].open("wb") as stdout, self.output[1].open("wb") as stderr:
            variables = self._variables() if env is None else env
            process = subprocess.Popen(
                words, env=variables, cwd=cwd or self.folder, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )
            self._follow(process, skip)
        self.add_to_log(f"$ {' '.join(map(shlex.quote, words))}\n{self.printed()}")
        if process.returncode:
            raise self.failure(self.printed())

    def printed(self) -> str:
        return "\n".join(os.fsdecode(file.read_bytes()) for file in self.output)

    def add_to_log(self, text: str) -> None:
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"{text}\n"))

    def failure(self, output: str) -> BuildError:
        asked_about_gpu = any(text.startswith("gpu-questions") for text in self.happened(Event.CURE))
        facts = failures.Facts(self.missing_submodules, self.build.machine_code, self.wanted.is_guess, asked_about_gpu)
        return failures.explain(self.name, self.shown(output), self.log, facts)


@contextlib.contextmanager
def opened(name: str, home: Home, wanted: Wanted) -> Iterator[Workshop]:
    """The log is kept only if the build fails."""
    work = cache.cache_root() / "work"
    work.mkdir(parents=True, exist_ok=True)
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="build-", dir=work)))
    try:
        workshop = Workshop(folder, name, home, wanted)
        yield workshop
        with contextlib.suppress(FileNotFoundError):
            workshop.log.unlink()
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # After Ctrl+C, a compiler may still be writing there.
        storage.trim()
