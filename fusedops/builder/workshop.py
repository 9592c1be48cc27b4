"""A temporary folder in which one build runs: a CUDA_HOME of links, our wrappers, a log and a list of events."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from fusedops.builder import environment, failures, tools, wrapper
from fusedops.builder.environment import Environment
from fusedops.toolchain import architectures, cache
from fusedops.toolchain.architectures import Architectures
from fusedops.toolchain.errors import BuildError

# A file that includes torch/extension.h takes nvcc about this much memory.
_JOB_BYTES = 3 << 30
# Projects build their CUDA code only if one of these is set.
_SWITCHES = ("FORCE_CUDA", "WITH_CUDA", "USE_CUDA", "BUILD_WITH_CUDA", "BUILD_CUDA", "FORCE_BUILD")
_QUIET_SECONDS = 30


def job_count() -> int:
    available = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text(encoding="ascii"))
    limits = [int(available.group(1)) << 10] if available else []
    with contextlib.suppress(OSError, ValueError):  # A container or a cluster's job may have less.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    cores = len(os.sched_getaffinity(0))
    return max(1, min([cores, *(limit // _JOB_BYTES for limit in limits)]))


def _link_all(folder: Path, files: Sequence[Path]) -> None:
    """The first file of each name wins."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        with contextlib.suppress(FileExistsError):
            (folder / file.name).symlink_to(file)


class Workshop:
    def __init__(self, folder: Path, name: str, target: Environment, wanted: Architectures) -> None:
        self.folder, self.name, self.target, self.wanted = folder, name, target, wanted
        self.tools = tools.fetch(target)
        self.log = (
            cache.cache_root()
            / "logs"
            / f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-80:]}-{folder.name.rpartition('-')[2]}.log"
        )
        self.log.parent.mkdir(exist_ok=True)
        self._output_start = 0  # Where the last command's output starts in the log, in bytes.
        self.origins: dict[str, str] = {}  # For each folder that is a copy, the user's own.
        self.events: list[tuple[str, str]] = []
        self.brought = folder / "brought"  # Links to the packages that only the build needs.
        self.brought.mkdir()
        self._check_architectures()
        self._lay_out_cuda()
        self._write_wrappers()

    def _check_architectures(self) -> None:
        listed = subprocess.check_output([self.tools.compilers / "bin" / "nvcc", "--list-gpu-code"], text=True)
        known = [f"{a}.{b}" for a, b in re.findall(r"sm_(\d+)(\d)\b", listed)]
        nvcc = f"nvcc {self.target.cuda}, the one that fits this torch,"
        architectures.choose(" ".join(self.wanted.machine_code), "", known, nvcc)

    def _lay_out_cuda(self) -> None:
        """In the layout that torch expects, with the headers and libraries of the `nvidia-*` wheels."""
        home, own = self.folder / "cuda", self.tools.cuda_files
        wheels = [Path(folder) for folder in self.target.nvidia_folders]
        includes = [own / "include", own / "include" / "cccl", *(folder / "include" for folder in wheels)]
        _link_all(home / "include", [file for folder in includes for file in folder.glob("*")])
        _link_all(home / "lib64", [*own.glob("lib/lib*"), *own.glob("lib/stubs/libcuda.so")])
        for library in (file for folder in wheels for file in folder.glob("lib/lib*.so.*")):
            with contextlib.suppress(FileExistsError):
                (home / "lib64" / f"{library.name.partition('.so')[0]}.so").symlink_to(library)
        _link_all(home / "lib64" / "stubs", list(own.glob("lib/stubs/libcuda.so")))
        (home / "lib64" / "stubs" / "libcuda.so.1").symlink_to("libcuda.so")
        (self.folder / "torch").symlink_to(self.target.torch_folder)

    def _write_wrappers(self) -> None:
        found, target = self.tools, self.target
        foreign = [
            cache.cache_root() / found.compilers.name,
            target.torch_folder,
            target.python_include,
            wrapper.HEADERS,
        ]
        foreign += [*target.nvidia_folders, *filter(None, [found.python_include])]
        settings = {
            "nvcc": str(found.compilers / "bin" / "nvcc"),
            **{name: str(found.gnu(name)) for name in ("gcc", "g++")},
            **self.wanted._asdict(),
            "cuda": int(str(target.cuda).partition(".")[0]),
            "standard": target.standard,
            "cxx11_abi": target.cxx11_abi,
            "first_includes": [f"-I{found.python_include}"] if found.python_include else [],
            "foreign": [os.path.realpath(str(folder)) + os.sep for folder in foreign],
        }
        (self.folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        (self.folder / "events").touch()
        programs = self.folder / "cuda" / "bin"
        _link_all(programs, [found.packers / "bin" / "ninja", found.compilers / "bin" / "cuobjdump"])
        start = "import sys; sys.path.append(sys.argv.pop(1)); from fusedops.builder.wrapper import main; "
        command = [
            sys.executable,
            "-IS",
            "-c",
            start + "sys.exit(main(*sys.argv[1:]))",
            str(wrapper.HEADERS.parents[2]),
        ]
        for name, role in {"nvcc": "nvcc", "g++": "g++", "c++": "g++", "gcc": "gcc", "cc": "gcc"}.items():
            words = " ".join(map(shlex.quote, [*command, str(self.folder), role]))
            (programs / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {words} "$@"\n'))
            (programs / name).chmod(0o755)

    def build_variables(self) -> dict[str, str]:
        home, ours = self.folder / "cuda", environment.variables()
        gcc, gxx = str(home / "bin" / "gcc"), str(home / "bin" / "g++")
        listed = [f"{code}{'+PTX' * (code in self.wanted.ptx)}" for code in self.wanted.machine_code]
        startup = wrapper.plain_link(self.folder, str(Path(__file__).with_name("startup")))
        programs = [str(home / "bin"), os.path.dirname(self.target.python), ours.get("PATH", "")]
        return {
            **dict.fromkeys(_SWITCHES, "1"),
            "MAX_JOBS": str(job_count()),
            # Unless they are set, setuptools takes the flags that Python was built with, which name its own folders.
            **{"CFLAGS": "-O2 -DNDEBUG", "CXXFLAGS": "-O2 -DNDEBUG", "CPPFLAGS": "", "LDFLAGS": ""},
            **{
                name: value for name, value in ours.items() if name not in ("PYTORCH_NVCC", "NVCC_CCBIN", "CUDAHOSTCXX")
            },
            **{"CC": gcc, "CXX": gxx, "LDSHARED": f"{gxx} -shared", "LDCXXSHARED": f"{gxx} -shared"},
            **{"CUDA_HOME": str(home), "CUDA_PATH": str(home), "TORCH_CUDA_ARCH_LIST": ";".join(listed)},
            "Torch_DIR": str(self.folder / "torch" / "share" / "cmake" / "Torch"),
            "PATH": os.pathsep.join([*programs, *map(str, self.brought.glob("*/bin"))]),
            "PYTHONPATH": os.pathsep.join([startup, str(self.tools.packages)]),
            "FUSEDOPS_WORK": str(self.folder),
            "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions"),
            "TMPDIR": str(self.folder),
        }

    def shown(self, text: str) -> str:
        for copy, original in self.origins.items():
            text = text.replace(copy, original)
        return text

    def happened(self, kind: str) -> list[str]:
        return list(dict.fromkeys(text for event, text in self.events if event == kind))

    def cuda_files(self, event: str) -> set[str]:
        return {file for file in self.happened(event) if file.endswith(".cu")}

    def tell(self, kind: str, text: str) -> None:
        if (kind, text) not in self.events and kind in ("compiling", "cure"):
            print(f"    {kind} {os.path.basename(text)}" if kind == "compiling" else f"    cure: {text}", flush=True)
        self.events.append((kind, text))

    def _follow(self, process: subprocess.Popen[bytes], skip: int) -> None:
        started = spoke = time.monotonic()
        with (self.folder / "events").open("rb") as events:
            events.seek(skip)
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                finished = process.returncode is not None
                for line in events.readlines():
                    self.tell(*json.loads(line))
                    spoke = time.monotonic()
                if finished:
                    return
                if time.monotonic() - spoke > _QUIET_SECONDS:
                    spoke = time.monotonic()
                    print(f"    still working, after {spoke - started:.0f} s", flush=True)

    def run(self, *command: str | Path, env: Mapping[str, str] | None = None, cwd: str | Path | None = None) -> None:
        """With the build's variables, unless `env` is given. A failure is explained from the log."""
        words, skip = list(map(str, command)), (self.folder / "events").stat().st_size
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"\n$ {' '.join(map(shlex.quote, words))}\n"))
            log.flush()
            self._output_start = log.tell()
            process = subprocess.Popen(
                words,
                env=self.build_variables() if env is None else env,
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                self._follow(process, skip)
            finally:
                if process.returncode is None:  # Ctrl+C may have come to us alone. ninja stops its compilers on it.
                    process.send_signal(signal.SIGINT)
                    process.wait()
        if process.returncode:
            raise self.failure()

    def failure(self) -> BuildError:
        """Explains what the last command printed."""
        output = self.log.read_bytes()[self._output_start :].decode(errors="replace")
        return failures.explain(self.name, self.shown(output), self.log, self.happened("missing submodule"))


@contextlib.contextmanager
def opened(name: str, target: Environment, wanted: Architectures) -> Iterator[Workshop]:
    """The log is kept only if the build fails."""
    home = cache.cache_root() / "work"
    home.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.TemporaryDirectory(prefix="build-", dir=home)
    try:
        workshop = Workshop(Path(os.path.realpath(scratch.name)), name, target, wanted)
        yield workshop
        with contextlib.suppress(FileNotFoundError):
            workshop.log.unlink()
    finally:
        with contextlib.suppress(OSError):  # After Ctrl+C, a compiler may still be writing there.
            scratch.cleanup()
