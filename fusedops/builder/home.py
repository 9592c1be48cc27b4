"""A folder in the cache that stands for a CUDA toolkit and a compiler, for one Python environment.

Making it downloads nothing. Its programs fetch the toolchain when one of them first has something to compile.

    cuda/         CUDA_HOME: our nvcc, and links to the headers and libraries of the toolchain and of torch's wheels
    compilers/    our gcc and g++, and binutils
    spares/       cmake, make and ninja, for a machine that lacks them
    launch        runs a module of this package
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Iterable, Iterator

from fusedops._files import replacing
from fusedops.builder import environment, events, tools
from fusedops.builder.compiler import context
from fusedops.builder.compiler.context import Build, Toolchain
from fusedops.builder.environment import Environment
from fusedops.builder.events import Event
from fusedops.toolchain import cache, ccache, compilers, conda
from fusedops.toolchain.architectures import Architectures
from fusedops.toolchain.errors import BuildError

VARIABLE = "FUSEDOPS_HOME"
PACKAGE = Path(__file__).parent
_COMPILERS = {"g++": "g++", "c++": "g++", "gcc": "gcc", "cc": "gcc"}
_BINUTILS = ("ar", "ranlib", "ld", "nm", "objcopy", "objdump", "strip")
_SPARES = ("cmake", "make", "ninja")
_CUDA_PROGRAMS = ("bin2c", "cuobjdump", "fatbinary", "nvlink", "ptxas")
_START = (
    "import importlib, sys; sys.path.append(sys.argv[1]); "
    "sys.exit(importlib.import_module('fusedops.builder.' + sys.argv[2]).main(*sys.argv[3:]))"
)


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def code_digest() -> str:
    """Of all in this package that may bear on a result."""
    return _digest(file for file in PACKAGE.rglob("*") if file.suffix in (".py", ".h"))


def _link(folder: Path, files: Iterable[tuple[str, Path]]) -> None:
    """The first file of each name wins, also over a link that is there already."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in dict(reversed(list(files))).items():
        (folder / ".new").symlink_to(file)
        (folder / ".new").replace(folder / name)


def _named(files: Iterable[Path]) -> list[tuple[str, Path]]:
    return [(file.name, file) for file in files]


def _for_the_linker(libraries: Iterable[Path]) -> list[tuple[str, Path]]:
    """libcublas.so.12 and libcudart-d0da41ae.so.11.0 get the names that -l looks for."""
    return [(re.sub(r"(-[0-9a-f]{8})?\.so.*", ".so", library.name), library) for library in libraries]


def _write_script(file: Path, *words: str | Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(os.fsencode(f'#!/bin/sh\nexec {" ".join(shlex.quote(str(word)) for word in words)} "$@"\n'))
    file.chmod(0o755)


@contextlib.contextmanager
def fetching(what: str) -> Iterator[None]:
    """Within a compiler's process, whose output the build may be reading."""
    sys.stdout.flush()
    kept, work = os.dup(1), os.environ.get(events.WORK)
    with open(os.path.join(work, "fetched") if work else os.devnull, "ab") as log:
        os.dup2(log.fileno() if work else 2, 1)
    events.report(Event.FETCHING, what)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder, self.cuda = folder, folder / "cuda"
        self.target = Environment(*json.loads((folder / "environment.json").read_text(encoding="utf-8")))

    @classmethod
    def of(cls, target: Environment) -> Home:
        compilers.check_cache_path()

        def make(folder: Path) -> None:
            folder.mkdir()
            (folder / "environment.json").write_text(json.dumps(target), encoding="utf-8")
            cls(folder)._lay_out()

        recipe = target, sys.executable, PACKAGE, code_digest()
        return cls(Path(os.path.realpath(cache.cached("environment", recipe, make, title=None))))

    def _lay_out(self) -> None:
        launch, torch = self.folder / "launch", Path(self.target.torch_folder)
        _write_script(launch, sys.executable, "-IS", "-c", _START, PACKAGE.parents[1])
        _write_script(self.folder / "compile", launch, "compiler.objects", self.folder)
        _write_script(self.cuda / "bin" / "nvcc", launch, "compiler.wrapper", self.folder, "nvcc")
        for name, role in _COMPILERS.items():
            _write_script(self.folder / "compilers" / name, launch, "compiler.wrapper", self.folder, role)
        for place, names in (("compilers", _BINUTILS), ("spares", _SPARES)):
            for name in names:
                _write_script(self.folder / place / name, launch, "home", self.folder, name)
        (self.folder / "torch").symlink_to(torch)
        _link(self.folder / "torch-libraries", _named([*torch.glob("lib/libtorch*.so"), *torch.glob("lib/libc10*.so")]))
        _link(self.folder / "torch-pybind11", _named([torch / "include" / "pybind11"]))
        self._link_cuda_files(None)
        (self.cuda / "lib").symlink_to("lib64")
        (self.cuda / "version.json").write_text(json.dumps({"cuda": {"version": f"{self.target.nvcc}.0"}}), "ascii")
        (self.folder / "constraints.txt").write_text(f"torch=={self.target.torch.partition('+')[0]}\n", "utf-8")

    def _link_cuda_files(self, own: Path | None) -> None:
        """A library that torch brings is the one that it loads, so the module must ask for that one."""
        wheels = list(map(Path, self.target.nvidia_folders))
        includes = [*([own / "include", own / "include" / "cccl"] if own else []), *(w / "include" for w in wheels)]
        _link(self.cuda / "include", _named(file for folder in includes for file in folder.glob("*")))
        bundled = Path(self.target.torch_folder).glob("lib/lib[cn][uv]*.so.*")
        libraries = _for_the_linker([*bundled, *(file for wheel in wheels for file in wheel.glob("lib/lib*.so.*"))])
        if own:
            libraries += _named([*own.glob("lib*/lib*"), *own.glob("lib*/stubs/lib*.so")])
            driver = next(own.glob("lib*/stubs/libcuda.so"))
            _link(self.cuda / "lib64" / "stubs", [("libcuda.so", driver), ("libcuda.so.1", driver)])
        _link(self.cuda / "lib64", libraries)

    def nvcc_banner(self) -> str:
        """What the real one will say, apart from its patch number and date."""
        release = self.target.nvcc
        return f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {release}, V{release}.0"

    def has_toolchain(self) -> bool:
        return (self.folder / context.TOOLCHAIN_FILE).exists()

    def toolchain(self) -> Toolchain:
        """Fetches it, the first time."""
        if not self.has_toolchain():
            with cache.locked(self.folder / "lock"):
                if not self.has_toolchain():
                    with replacing(self.folder / context.TOOLCHAIN_FILE) as partial:
                        partial.write_text(json.dumps(self._fetch()._asdict()), encoding="utf-8")
        return context.read_toolchain(self.folder)

    def _fetch(self) -> Toolchain:
        target, found, stand_in = self.target, tools.fetch_compilers(self.target), tools.python_stand_in(self.target)
        self._link_cuda_files(found.cuda_files)
        _link(self.cuda / "bin", _named(found.cuda / "bin" / name for name in _CUDA_PROGRAMS))
        nvcc = found.cuda / "bin" / "nvcc"
        listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
        packages = sorted(file.name for file in found.gcc.glob("conda-meta/*.json"))
        identity = repr((packages, found.cuda.name, target.torch, target.standard, code_digest()))
        folders = [str(found.gcc), str(found.cuda)]
        return Toolchain(
            home=str(self.folder),
            programs={
                "nvcc": str(nvcc),
                "ccache": str(ccache.program()),
                **{n: str(found.gnu(n)) for n in ("gcc", "g++")},
            },
            folders=list(dict.fromkeys([*folders, *map(os.path.realpath, folders)])),
            identity=hashlib.sha256(identity.encode()).hexdigest(),
            gpus=[f"{major}.{minor}" for major, minor in re.findall(r"sm_(\d+)(\d)\b", listed)],
            cuda_major=int(target.nvcc.partition(".")[0]),
            torch=target.torch,
            torch_folder=os.path.realpath(target.torch_folder),
            nvidia_folders=list(map(os.path.realpath, target.nvidia_folders)),
            standard=target.standard,
            cxx11_abi=target.cxx11_abi,
            python_include=os.path.realpath(target.python_include),
            python_stand_in=os.path.realpath(stand_in) if stand_in else None,
            conda_prefix=target.conda_prefix,
        )

    def check_gpus(self, wanted: Architectures) -> None:
        known = self.toolchain().gpus
        missing = [gpu for gpu in wanted.machine_code if gpu.rstrip("af") not in known]
        if missing:
            raise BuildError(
                f"code is wanted for the GPU {', '.join(missing)}, which nvcc {self.target.nvcc} cannot compile. "
                f"That is the nvcc that fits torch {self.target.torch}.",
                f"set TORCH_CUDA_ARCH_LIST or --arch to some of {' '.join(sorted(known, key=float))}, "
                "or install a torch that is built for that GPU.",
            )

    def prepare_for_compiler(self, build: Build | None) -> Build:
        """For a wrapper that is the first to run, or that belongs to no build of ours."""
        if not self.has_toolchain():
            with fetching("the toolchain"):
                self.toolchain()
        return build or Build(*environment.choose_architectures(None, self.target).gpus, os.getcwd(), is_lean=False)

    def variables(self, given: dict[str, str]) -> dict[str, str]:
        """For any command. scripts/entry.py then takes over in each Python that it starts."""
        path = [str(self.cuda / "bin"), str(self.folder / "compilers"), given.get("PATH", os.defpath)]
        ours = {"CC": "gcc", "CXX": "g++", "CUDAHOSTCXX": "g++"}
        replaced = {name: str(self.folder / "compilers" / program) for name, program in ours.items() if name in given}
        nvcc = str(self.cuda / "bin" / "nvcc")
        return {
            **given,
            **{f"FUSEDOPS_USERS_{name}": given[name] for name in replaced if given[name] != replaced[name]},
            **replaced,
            **{name: nvcc for name in ("CUDACXX", "NVCC", "PYTORCH_NVCC") if name in given},
            **{name: str(self.cuda) for name in ("CUDA_ROOT", "CUDAToolkit_ROOT", "CUDA_BIN_PATH") if name in given},
            **{"CUDA_HOME": str(self.cuda), "CUDA_PATH": str(self.cuda)},
            "CUDA_NVCC_EXECUTABLE": nvcc,  # CMake's FindCUDA would ask nvcc where it really is, and run that one.
            "PATH": os.pathsep.join([*path, str(self.folder / "spares")]),
            VARIABLE: str(self.folder),
            "FUSEDOPS_ENTRY": str(environment.SCRIPTS / "entry.py"),
            # An isolated build would get another torch, so requirements.py brings what a project needs. pip reads its
            # variable as the value of `build_isolation`.
            **{"PIP_NO_BUILD_ISOLATION": "0", "PIP_USE_PEP517": "1", "UV_NO_BUILD_ISOLATION": "1"},
            # Their caches would give a wheel to any torch, whichever it was built for.
            **{"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"},
            "UV_CONSTRAINT": f"{given.get('UV_CONSTRAINT', '')} {self.folder / 'constraints.txt'}".strip(),
        }


def main(folder: str, name: str, *arguments: str) -> None:
    """Runs one of binutils or of the spares."""
    home = Home(Path(folder))
    if name in _SPARES:
        with fetching(name):
            program = str(conda.prefix_with(name, name) / "bin" / name)
    else:
        home.prepare_for_compiler(Build([], [], ""))
        program = re.sub("gcc$", name, home.toolchain().programs["gcc"])
    os.execv(program, [program, *arguments])
