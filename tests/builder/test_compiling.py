"""Builds small extensions of our own, one of each kind, against the torch that runs the tests.

They include as little of torch as they can, since torch/extension.h takes a minute to compile.
"""

import hashlib
import signal
import subprocess
import sys
import zipfile

import pytest
import torch

from fusedops.toolchain import cache
from tests import repositories
from tests.helpers import RUN, TORCHRUN, output_of, python

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(int((torch.version.cuda or "0").split(".")[0]) < 12, reason="needs torch for CUDA 12 or later"),
]

MODULE = r"""
#include <Python.h>
int answer();
static PyObject* call(PyObject*, PyObject*) { return PyLong_FromLong(answer()); }
static PyMethodDef methods[] = {{"answer", call, METH_NOARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "module", nullptr, -1, methods};
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
KERNEL = '#include "value.h"\n__global__ void fill(int* to) { *to = VALUE; }\nint answer() { return VALUE; }\n'
SOURCES = {"src/module.cpp": MODULE, "src/kernel.cu": KERNEL, "src/value.h": "#define VALUE 42\n"}
# As it would have been written in 2019.
OLD_CODE = """
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
int old(const at::Tensor& x) {
  AT_CHECK(x.dim() == 1, "x must have one axis");
  uint8_t size = 0;
  AT_DISPATCH_FLOATING_TYPES(x.type(), "old", [&] { size = sizeof(scalar_t); });
  return size;
}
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
PLAIN = MODULE + "int answer() { return 7; }\n"
LOADER = """
import os
from torch.utils.cpp_extension import load

def get():
    here = os.path.dirname(__file__)
    return load("loaded", [os.path.join(here, "src", name) for name in ("module.cpp", "kernel.cu")])
"""
INLINE = f"""
from torch.utils.cpp_extension import load_inline
module = load_inline("inlined", {PLAIN!r}, no_implicit_headers=True)
print("inlined", module.answer())
"""
ODD_NAME = """it's "a" $(folder)"""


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
    root = repositories.write(tmp_path / ODD_NAME, files)
    before, result = contents(root), build(root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert contents(root) == before
    for cure in ("architecture flags", "raised its -std", "x.type()", "old macros", "about the GPU"):
        assert cure in result.stdout
    (wheel,) = (tmp_path / "wheelhouse").iterdir()
    assert wheel.name.startswith("thing-1.5-")
    assert "manylinux" in wheel.name
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "libtorch" in name or "fusedops" in name]

    variables = install([wheel], tmp_path / "site")
    program = "import sys, plain, thing._C; print(plain.answer(), thing._C.answer(), 'fusedops' in sys.modules)"
    assert output_of("-c", program, **variables) == "7 42 False"
    for name in ("plain", "thing._C"):
        error = python("-c", f"import torch; torch.__version__ = '1.0.0'; import {name}", **variables).stderr
        assert f"thing was built for torch {torch.__version__}" in error
        assert "Build it again: fusedops build" in error

    wheel.unlink()
    assert "compiling" not in build(root).stdout
    assert wheel.exists()


def test_extensions_that_are_compiled_at_import(tmp_path):
    root = repositories.write(tmp_path / "repository", {**SOURCES, "loader.py": LOADER, "inline.py": INLINE})
    result = build(root, "--out", "made")
    assert result.returncode == 0, result.stdout + result.stderr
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
    value = int(hashlib.sha256(bytes(tmp_path)).hexdigest()[:6], 16) ^ id(tmp_path) % 99991  # Not in the cache yet.
    files = {**SOURCES, "src/value.h": f"#define VALUE {value}\n", "loader.py": LOADER}
    root = repositories.write(tmp_path / ODD_NAME, {**files, "main.py": "import loader; print(loader.get().answer())"})
    for builds in (1, 0):
        result = python(*RUN, "--build", *TORCHRUN, "main.py", cwd=root, TORCH_CUDA_ARCH_LIST="8.0+PTX")
        assert result.stdout.count(str(value)) == 2, result.stderr
        assert result.stderr.count("==> Building loaded") == builds


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"loader.py": LOADER, "src/kernel.cu": "\nint answer() { return nothing; }"},
            'src/kernel.cu:2: identifier "nothing"',
        ),
        ({"loader.py": LOADER, "src/kernel.cu": "__global__ void fill() {}"}, "undefined symbol"),
        ({"setup.py": SETUP.replace("torch.cuda.is_available()", "False"), "thing/__init__.py": ""}, "compiled none"),
    ],
    ids=["a compiler error", "it does not load", "no CUDA code"],
)
def test_a_failure_is_explained_and_leaves_no_wheel(tmp_path, files, message):
    root = repositories.write(tmp_path / "repository", {**SOURCES, "src/plain.cpp": PLAIN, **files})
    result = build(root)
    assert result.returncode == 1
    assert message in result.stderr
    assert f"The full log is {cache.cache_root()}" in result.stderr
    assert list((tmp_path / "wheelhouse").iterdir()) == []


def test_ctrl_c_leaves_the_cache_sound(tmp_path):
    root = repositories.write(tmp_path / "repository", {**SOURCES, "loader.py": LOADER})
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
