"""`fusedops build`, on one small extension of each kind."""

import hashlib
import re
import shutil
import signal
import subprocess
import sys
import uuid
import zipfile

import pytest
import torch

from fusedops.toolchain import cache
from tests.builder import samples
from tests.builder.samples import ANSWER, KERNEL, LOADER, MODULE, ODD_NAME, PLAIN, SOURCES
from tests.helpers import RUN, TORCHRUN, output_of, python

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("buildable")]

OLD_THRUST = """
#include <thrust/functional.h>
struct Half : thrust::unary_function<int, float> {};
struct Less : thrust::binary_function<int, char, bool> {};
static_assert(sizeof(Half::result_type) == 4 && sizeof(Less::second_argument_type) == 1, "");
"""
# As it would have been written in 2019.
OLD_CODE = """
#include <THC/THC.h>
extern "C" void gemm(int on_a, int on_b, int m, int n, int k, float* a, float* b, float* c, int pitch) {
  THFloatBlas_gemm(on_a, on_b, m, n, k, 2, a, pitch, b, pitch, 3, c, pitch);
}
extern "C" void gemv(int on_a, int m, int n, float* a, float* x, float* y, int pitch) {
  THFloatBlas_gemv(on_a, m, n, 2, a, pitch, x, pitch, 3, y, 1);
}
void on_gpu(float* a) { THCudaBlas_Sgemm(nullptr, 'n', 't', 1, 1, 1, 1, a, 1, a, 1, 0, a + 1, 1); }
int old(const at::Tensor& x) {
  AT_CHECK(x.dim() == 1, "x must have one axis");
  uint8_t size = 0;
  AT_DISPATCH_FLOATING_TYPES(x.type(), "old", [&] { size = sizeof(scalar_t); });
  return size;
}
"""
# Each matrix is the corner of one that is 8 by 8, stored column by column.
PRODUCTS = """
import ctypes, itertools, torch, thing._C
library = ctypes.CDLL(thing._C.__file__)
def after(operation, x, rows, columns):
    return (x.T if operation == "t" else x)[:rows, :columns]
for on_a, on_b in itertools.product("nt", "nt"):
    a, b, c, y = torch.randint(9, (4, 8, 8)).float().transpose(1, 2)
    pa, pb, pc, py = (ctypes.c_void_p(x.data_ptr()) for x in (a, b, c, y))
    product, vector = c.clone(), y.clone()
    product[:3, :4] = 2 * after(on_a, a, 3, 5) @ after(on_b, b, 5, 4) + 3 * c[:3, :4]
    library.gemm(ord(on_a), ord(on_b), 3, 4, 5, pa, pb, pc, 8)
    vector[:3, 0] = 2 * after(on_a, a, 3, 5) @ b[0, :5] + 3 * y[:3, 0]
    library.gemv(ord(on_a), *((5, 3) if on_a == "t" else (3, 5)), pa, pb, py, 8)
    print(torch.equal(c, product), torch.equal(y, vector))
"""
SETUP = """
import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

flags = {"cxx": ["-std=c++11"], "nvcc": ["-gencode", "arch=compute_35,code=sm_35"]}
sources = ["src/module.cpp", "src/kernel.cu"]
extensions = [CppExtension("plain", ["src/plain.cpp"])]
if torch.cuda.is_available():
    extensions.append(CUDAExtension("thing._C", [*sources, "src/old.cpp"], extra_compile_args=flags))
open("written_by_setup", "w").close()
setup(
    name="thing",
    use_scm_version={"fallback_version": "1.5"},
    packages=["thing"],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension},
)
"""
# It goes on without its CUDA code if that does not compile.
FORGIVING = """
class Forgiving(BuildExtension):
    def build_extension(self, extension):
        try:
            super().build_extension(extension)
        except Exception:
            self.extensions.remove(extension)
setup(
"""
# It declares one package that the environment lacks, imports another, and has a switch of its own. It reads its
# version and names its headers in ways that no longer work.
DEMANDING = {
    "pyproject.toml": """[build-system]\r\nrequires = ["torch<1", "cffi", "absent; os_name == 'nt'"]\r\n""",
    "include/seven.h": "#define SEVEN 7",
    "src/seven.c": '#include "seven.h"\nint seven(void) { int new = SEVEN; return new; }',
    "src/plain.cpp": MODULE + 'extern "C" int seven();\nint answer() { return seven(); }\n',
    "setup.py": """
import os, cffi, pycparser, pybind11
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

assert os.getenv("THING_FORCE_BUILD", "FALSE") == "TRUE", "it would download a wheel"
plain = CppExtension("plain", ["src/plain.cpp", "src/seven.c"], extra_compile_args=["-std=c99", "-Iinclude"])

def version():
    exec("__version__ = '2.5'")
    return locals()["__version__"]

setup(name="thing", version=version(), packages=[], ext_modules=[plain], cmdclass={"build_ext": BuildExtension})
""",
}
WITH_CMAKE = {
    "pyproject.toml": """
[build-system]
requires = ["scikit-build-core", "cmake"]
build-backend = "scikit_build_core.build"
[project]
name = "thing"
version = "1"
""",
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.18)
project(thing LANGUAGES CXX CUDA)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(Torch REQUIRED)
Python_add_library(made src/module.cpp src/kernel.cu)
target_compile_definitions(made PRIVATE TORCH_EXTENSION_NAME=made)
install(TARGETS made LIBRARY DESTINATION .)
""",
}
# Without its switch it builds the same module from other sources.
WITH_A_SWITCH = """
import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

assert not os.getenv("THING_NO_CUDA")
wanted = os.getenv("THING_EXT")
if wanted == "True":
    extension = CUDAExtension("thing", ["src/module.cpp", "src/kernel.cu"])
else:
    extension = CppExtension("thing", ["src/plain.cpp"])
setup(name="thing", packages=[], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
WITHOUT_CUDA = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

extension = CppExtension("thing", ["src/plain.cpp"])
setup(name="thing", packages=[], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
CAUTIOUS = """
import inspect, os, subprocess
from torch.utils.cpp_extension import CUDA_HOME, _jit_compile

assert b"release" in subprocess.check_output([os.path.join(CUDA_HOME, "bin", "nvcc"), "-V"])
others = dict.fromkeys(list(inspect.signature(_jit_compile).parameters)[2:])
others.update(is_python_module=True, is_standalone=False)
print(_jit_compile("cautious", ["src/module.cpp", "src/kernel.cu"], **others).answer())
"""
ASKS_EACH_GPU = """
if any(torch.cuda.get_device_capability(index) >= (8, 9) for index in range(torch.cuda.device_count())):
    flags = {"cxx": [], "nvcc": ["-arch=sm_90a" if torch.version.cuda >= "12" else "-arch=sm_90"]}
    extensions.append(CUDAExtension("thing.late", ["src/plain.cpp", "src/late.cu"], extra_compile_args=flags))
setup("""
INLINE = f"""
from torch.utils.cpp_extension import load_inline
module = load_inline("inlined", {PLAIN!r}, no_implicit_headers=True)
print("inlined", module.answer())
"""


def build(target, *options):
    return python("-m", "fusedops", "build", target, "--arch", "8.0 9.0", *options, cwd=target.parent)


def contents(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


def install(wheels, site):
    for wheel in wheels:
        zipfile.ZipFile(wheel).extractall(site)
    return {"PYTHONPATH": site, "PATH": ""}


def test_a_setup_py_of_2019(tmp_path):
    files = {**SOURCES, "src/old.cpp": OLD_CODE, "src/plain.cpp": PLAIN, "setup.py": SETUP, "thing/__init__.py": ""}
    root = samples.write(tmp_path / ODD_NAME, {**files, "src/kernel.cu": OLD_THRUST + KERNEL})
    before, result = contents(root), build(root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert contents(root) == before
    for cure in ("architecture flags", "raised its -std", "x.type()", "old macros", "about the GPU", "TH and THC"):
        assert cure in result.stdout
    (wheel,) = (tmp_path / "wheelhouse").iterdir()
    assert wheel.name.startswith("thing-1.5-")
    assert "manylinux" in wheel.name
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "libtorch" in name or "fusedops" in name]

    variables = install([wheel], tmp_path / "site")
    program = "import sys, plain, thing._C; print(plain.answer(), thing._C.answer(), 'fusedops' in sys.modules)"
    assert output_of("-c", program, **variables) == "7 42 False"
    assert output_of("-c", PRODUCTS, **variables).split() == ["True"] * 8
    for name in ("plain", "thing._C"):
        error = python("-c", f"import torch; torch.__version__ = '1.0.0'; import {name}", **variables).stderr
        assert f"thing was built for torch {torch.__version__}" in error
        assert "Build it again: fusedops build" in error

    wheel.unlink()
    assert "compiling" not in build(root).stdout
    assert wheel.exists()


def test_what_only_the_build_needs_is_brought(tmp_path):
    result = build(samples.write(tmp_path / "repository", DEMANDING))
    assert result.returncode == 0, result.stdout + result.stderr
    for cure in ("brought pybind11", "set THING_FORCE_BUILD=TRUE", "C files as C", "relative include", "thing-2.5-"):
        assert cure in result.stdout
    assert "brought torch" not in result.stdout
    assert "absent" not in result.stdout
    variables = install((tmp_path / "wheelhouse").iterdir(), tmp_path / "site")
    assert output_of("-c", "import plain; print(plain.answer())", **variables) == "7"
    assert "No module named 'pybind11'" in python("-c", "import pybind11", **variables).stderr


def test_setup_scripts_of_other_names_and_a_switch_of_their_own(tmp_path):
    scripts = {"setup_cpu.py": WITHOUT_CUDA, "setup_cuda.py": WITH_A_SWITCH, "setup.py": "raise SystemExit"}
    root = samples.write(tmp_path / "repository", {**SOURCES, "src/plain.cpp": PLAIN, **scripts})
    before, result = contents(root), build(root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert contents(root) == before
    for said in ("running setup_cuda.py as its setup.py", "set THING_EXT=True", "setup_cpu.py both build thing-"):
        assert said in result.stdout
    assert build(root / "setup_cpu.py", "--out", tmp_path / "chosen").returncode == 0
    for folder, answer in (("wheelhouse", "42"), ("chosen", "7")):
        variables = install((tmp_path / folder).iterdir(), tmp_path / f"{folder}-site")
        assert output_of("-c", "import thing; print(thing.answer())", **variables) == answer


def test_a_project_that_builds_with_cmake(tmp_path):
    result = build(samples.write(tmp_path / "repository", {**SOURCES, **WITH_CMAKE}))
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(re.findall(r"compiling (\S+)", result.stdout)) == ["kernel.cu", "module.cpp"]
    variables = install((tmp_path / "wheelhouse").iterdir(), tmp_path / "site")
    assert output_of("-c", "import made; print(made.answer())", **variables) == "42"


def test_extensions_that_are_compiled_at_import(tmp_path):
    files = {**SOURCES, "loader.py": LOADER, "the_same.py": LOADER, "inline.py": INLINE}
    root = samples.write(tmp_path / "repository", files)
    result = build(root, "--out", "made")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("compiling kernel.cu") == 1
    assert result.stdout.count("made/fusedops_built_loaded") == 1
    variables = {
        **install((tmp_path / "made").iterdir(), tmp_path / "site"),
        "TORCH_EXTENSIONS_DIR": tmp_path / "torch",
    }
    moved = root.rename(tmp_path / ODD_NAME)
    program = (*RUN, "-c", "import inline, loader; print(loader.get().answer())")
    assert output_of(*program, cwd=moved, **variables).split() == ["inlined", "7", "42"]
    assert not (tmp_path / "torch").exists()
    assert "served      loaded" in output_of("-m", "fusedops", "scan", moved, **variables).replace("not served", "")
    (moved / "src/value.h").write_text("#define VALUE 43\n")
    stale = python(*program, cwd=moved, **variables)
    assert stale.returncode
    assert "value.h has changed" in stale.stderr


def test_run_builds_what_is_missing_once_for_all_ranks(tmp_path):
    value = uuid.uuid4().int % 9999991  # Not in the cache yet.
    files = {**SOURCES, "src/value.h": f"#define VALUE {value}\n", "loader.py": LOADER}
    root = samples.write(tmp_path / ODD_NAME, {**files, "main.py": "import loader; print(loader.get().answer())"})
    for builds in (1, 0):
        result = python(*RUN, "--build", *TORCHRUN, "main.py", cwd=root, TORCH_CUDA_ARCH_LIST="8.0+PTX")
        assert result.stdout.count(str(value)) == 2, result.stderr
        assert result.stderr.count("==> Building loaded") == builds


def test_a_library_that_looks_for_nvcc_and_calls_torchs_inner_loader(tmp_path):
    value = uuid.uuid4().int % 99991  # Not in the cache yet.
    root = samples.write(
        tmp_path / "repository", {**SOURCES, "src/value.h": f"#define VALUE {value}", "main.py": CAUTIOUS}
    )
    assert output_of(*RUN, "--build", "main.py", cwd=root).endswith(str(value))
    assert "cautious" in python("-m", "fusedops", "scan", root).stdout


def test_setup_py_sees_each_wanted_gpu(tmp_path):
    setup = samples.setup_py(options='extra_compile_args={"cxx": [], "nvcc": []}').replace("\nsetup(", ASKS_EACH_GPU)
    files = {"setup.py": setup, "src/late.cu": '__global__ void late() { asm("fence.proxy.async;"); }'}
    others = {"other/setup.py": "raise SystemExit(CUDAExtension)", "c/setup.py": "setup(ext_modules=[Extension()])"}
    root = samples.thing(tmp_path / "repository", {**files, **others, "src/plain.cpp": PLAIN})
    result = build(root / "setup.py", "--out", tmp_path / "made")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "built late.cu only for 9.0" in result.stdout
    variables = install((tmp_path / "made").iterdir(), tmp_path / "site")
    assert output_of("-c", f"{ANSWER}; import thing.late; print(thing.late.answer())", **variables).split() == [
        "42",
        "7",
    ]
    assert f"Leaving {root}/c/setup.py out: it does not build with torch" in build(root).stdout


def test_an_sdist(tmp_path):
    root = samples.thing(tmp_path / "thing-1.0")
    archive = shutil.make_archive(str(root), "gztar", tmp_path, root.name)
    for compiles in (True, False):
        result = python("-m", "fusedops", "build", archive, cwd=tmp_path, CCACHE_DISABLE=1)
        assert (result.returncode, "compiling" in result.stdout) == (0, compiles), result.stdout + result.stderr
    assert output_of("-c", ANSWER, **install((tmp_path / "wheelhouse").iterdir(), tmp_path / "site")) == "42"


def test_advice_about_gpus_that_works(tmp_path, monkeypatch):
    refuses = 'assert torch.cuda.get_device_capability() >= (8, 0), "It needs Ampere."'
    root = samples.thing(tmp_path / "repository", before=refuses)
    assert (
        "set TORCH_CUDA_ARCH_LIST or --arch to some of" in python("-m", "fusedops", "build", root, "--arch=2.0").stderr
    )
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    if not torch.cuda.is_available():
        assert "Name others with --arch" in python("-m", "fusedops", "build", root, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"loader.py": LOADER, "src/kernel.cu": "\nint answer() { return nothing; }"},
            'src/kernel.cu:2: identifier "nothing"',
        ),
        ({"loader.py": LOADER, "src/kernel.cu": "__global__ void fill() {}"}, "undefined symbol"),
        ({"setup.py": SETUP.replace("torch.cuda.is_available()", "False"), "thing/__init__.py": ""}, "compiled none"),
        (
            {
                "setup.py": SETUP.replace("\nsetup(\n", FORGIVING).replace(": BuildExtension", ": Forgiving"),
                "thing/__init__.py": "",
                "src/old.cpp": "",
                "src/kernel.cu": "int answer() { return nothing; }",
            },
            'src/kernel.cu:1: identifier "nothing"',
        ),
    ],
    ids=["a compiler error", "it does not load", "no CUDA code", "an error that setup.py hides"],
)
def test_a_failure_is_explained_and_leaves_no_wheel(tmp_path, files, message):
    root = samples.write(tmp_path / "repository", {**SOURCES, "src/plain.cpp": PLAIN, **files})
    result = build(root)
    assert result.returncode == 1
    assert message in result.stderr
    assert f"The full log is {cache.cache_root()}" in result.stderr
    assert list((tmp_path / "wheelhouse").iterdir()) == []


def test_ctrl_c_leaves_the_cache_sound(tmp_path):
    root = samples.write(tmp_path / "repository", {**SOURCES, "loader.py": LOADER})
    # A shell's background job ignores SIGINT, and its children inherit that.
    start = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    start += "runpy.run_module('fusedops', run_name='__main__')"
    command = [sys.executable, "-c", start, "build", str(root), "--arch", "8.0 9.0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert any("compiling" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert list((tmp_path / "wheelhouse").iterdir()) == []
    assert build(root).returncode == 0
    assert len(list((tmp_path / "wheelhouse").iterdir())) == 1
