"""Lean headers give the same program as torch's own. With --torch-minors, for each minor that they are used on."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from fusedops.builder import environment, home
from fusedops.builder.compiler import attempts, lean, needs, search
from fusedops.builder.compiler.context import Build
from fusedops.builder.compiler.jobs import Job
from fusedops.builder.events import Event
from fusedops.toolchain import cache
from tests.builder import samples

pytest.importorskip("elftools")
from tests.builder import programs

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not lean.knows(torch.__version__), reason="needs torch from 2.1")]

TRAPS = Path(__file__).with_name("traps")
INCLUDE = f"-I{Path(torch.__file__).parent}/include"


def pytest_generate_tests(metafunc):
    if "minor" in metafunc.fixturenames:
        metafunc.parametrize("minor", lean.MINORS if metafunc.config.getoption("--torch-minors") else ["installed"])


def fetch_headers(minor, folder):
    platforms = [f"--platform={name}_x86_64" for name in ("manylinux1", "manylinux_2_28")]
    options = ["--no-deps", "--no-cache-dir", "--only-binary=:all:", "--python-version=3.11", *platforms]
    wanted = f"torch==2.{minor}.*,!=2.{minor}.0+cpu"
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", folder, wanted], check=True)
    wheel = next(folder.glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith("torch/include/")])
    wheel.unlink()


@pytest.fixture
def toolchain(buildable, minor):
    own = home.Home.of(environment.examine(sys.executable)).toolchain()
    if minor == "installed":
        return own
    folder = cache.cached(f"torch-headers-2.{minor}", minor, lambda folder: fetch_headers(minor, folder)) / "torch"
    needs_cxx20 = "C++20" in (folder / "include" / "ATen" / "ATen.h").read_text()
    return own._replace(torch=f"2.{minor}.0", torch_folder=str(folder.resolve()), standard=20 if needs_cxx20 else 17)


def compiled(trap, toolchain, scratch, is_lean):
    scratch.mkdir()
    is_cuda, source = trap.endswith(".cu"), str(TRAPS / trap)
    given = [("-I", folder) for folder in (*search.torch_folders(toolchain), toolchain.python_include)]
    folders = search.folders(given, toolchain, Build([], [], str(TRAPS)))
    flags = [f"-Xcompiler={flag}" if is_cuda else flag for flag in programs.HOST_FLAGS]
    flags += ["-c", "-DTORCH_API_INCLUDE_EXTENSION_H", "-DNAMED_BY_A_FLAG=hardswish"]
    flags += ["--expt-relaxed-constexpr", "-D__CUDA_NO_HALF_OPERATORS__"] * is_cuda
    role, gpus = ("nvcc", ["8.0"]) if is_cuda else ("g++", [])
    job = Job(role, [source], folders, ["fusedops_cures.h"], flags, True, None, gpus, [], [], is_lean)
    outcome = attempts.run(job, ["-o", str(scratch / "trap.o")], toolchain, scratch)
    assert outcome.status == 0, outcome.errors
    assert ((Event.LEAN, source) in outcome.events) == is_lean
    return scratch / "trap.o"


def differences(plain, lean_object):
    ours, theirs = programs.host_functions(lean_object), programs.host_functions(plain)
    # The one that constructs the file's static objects, which each header that is left out may add to.
    shared = {name for name in ours.keys() & theirs.keys() if "static_initialization" not in name}
    assert len(shared) > 100
    return [name for name in shared if ours[name] != theirs[name]]


@pytest.mark.parametrize("trap", sorted(file.name for file in TRAPS.iterdir()))
def test_it_is_the_same_program(minor, toolchain, trap, tmp_path, monkeypatch):
    ours = compiled(trap, toolchain, tmp_path / "lean", is_lean=True)
    plain = compiled(trap, toolchain, tmp_path / "plain", is_lean=False)
    assert differences(plain, ours) == []
    if trap.endswith(".cu"):
        code = [programs.machine_code(file, f"{toolchain.home}/cuda/bin/cuobjdump") for file in (ours, plain)]
        assert code[0] == code[1] != []
    if trap == "overloads.cpp" and minor == "installed":  # The comparison does see a header that is wrongly left out.
        is_named = needs.Needs._is_named
        monkeypatch.setattr(needs.Needs, "_is_named", lambda own, name: "factories" not in name and is_named(own, name))
        wrong = compiled(trap, toolchain, tmp_path / "wrong", is_lean=True)
        assert ".text._Z14hidden_factoryv" in differences(plain, wrong)


# Three pieces make a name that the file does not have.
UNSEEN = (
    "#include <ATen/ATen.h>\n#define PASTE(a, b, c) a##b##c\nvoid f(at::Tensor x) { at::PASTE(so, ftm, ax)(x, 0); }\n"
)


def test_the_user_sees_only_the_plain_builds_errors(shell):
    result = shell(f"g++ {INCLUDE} -c a.cpp", {"a.cpp": UNSEEN + "int broken = undeclared;"})
    assert result.returncode
    assert "undeclared" in result.stdout
    assert "softmax" not in result.stdout


# A symbol that nothing defines, unless ATen/core/jit_type.h has its code. That header declares no name that is here.
LOADS_ONLY_PLAINLY = """
#include <ATen/ATen.h>
#define PASTE(a, b, c) a##b##c
namespace c10 { struct PASTE(An, yTy, pe); }
template <class T> auto found(int) -> decltype(sizeof(T), 0) { return 1; }
int nowhere();
template <class T> int found(long) { return nowhere(); }
int answer() { return found<c10::PASTE(An, yTy, pe)>(0); }
"""


@pytest.mark.parametrize(
    ("source", "lean_headers"), [(UNSEEN, "1"), (LOADS_ONLY_PLAINLY, "1"), (LOADS_ONLY_PLAINLY, "0")]
)
def test_what_fails_with_lean_headers_is_built_plainly(fresh, tmp_path, source, lean_headers):
    kernel = source if "answer" in source else source + "int answer() { return 1; }"
    project = samples.thing(tmp_path / "thing", {"src/a.cpp": kernel}, sources='["src/module.cpp", "src/a.cpp"]')
    output = fresh.fusedops("install", project, FUSEDOPS_LEAN_HEADERS=lean_headers)
    assert fresh.output("-c", f"import torch; {samples.ANSWER}") == "1"
    assert "error" not in output
    assert output.count("compiling a.cpp") == (2 if (source, lean_headers) == (LOADS_ONLY_PLAINLY, "1") else 1)


@pytest.mark.parametrize("version", ["1.13.1", "2.0.1+cu117", f"2.{lean.MINORS[-1] + 1}.0", "2.9.0.dev20250801+cu128"])
def test_any_other_torch_is_built_plainly(version):
    assert not lean.knows(version)
