"""Small extensions of our own. They include as little of torch as they can, since that takes most of a build's time."""

import uuid

from tests import repositories

ODD_NAME = """it's "a" $(folder)"""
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
PLAIN = MODULE + "int answer() { return 7; }\n"
KERNEL = """
#include "value.h"
inline __host__ __device__ float lerp(float a, float b, float t) { return a + t * (b - a); }
__global__ void fill(int* to) { *to = VALUE; }
int answer() { return lerp(0.f, 2.f * VALUE, 0.5f); }
"""
SOURCES = {"src/module.cpp": MODULE, "src/kernel.cu": KERNEL, "src/value.h": "#define VALUE 42\n"}
LOADER = """
import os
from torch.utils.cpp_extension import load

def get():
    here = os.path.dirname(__file__)
    return load("loaded", [os.path.join(here, "src", name) for name in ("module.cpp", "kernel.cu")])
"""
ANSWER = "import thing._C; print(thing._C.answer())"


def setup_py(before="", options="", more="", sources='["src/module.cpp", "src/kernel.cu"]'):
    """For the package `thing`. `options` go to its extension, and `more` to setup()."""
    return f"""
import os, sys, torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
{before}
extensions = [CUDAExtension("thing._C", {sources}, {options})]
setup(name="thing", version="1.0", packages=["thing"], ext_modules=extensions,
      cmdclass={{"build_ext": BuildExtension}}, {more})
"""


def write(folder, files):
    """One more file keeps it from being a project that an earlier run has left in the cache."""
    return repositories.write(folder, {**files, "unique.txt": uuid.uuid4().hex})


def thing(folder, files=(), **setup):
    return write(folder, {**SOURCES, "setup.py": setup_py(**setup), "thing/__init__.py": "", **dict(files)})
