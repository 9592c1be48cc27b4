"""nvcc and g++ as a Makefile or a script meets them under `fusedops run --build`."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fusedops.builder import environment
from fusedops.builder.home import Home
from fusedops.prebuilt import binaries
from tests import repositories
from tests.helpers import output_of

pytestmark = pytest.mark.heavy
needs_cuda_13 = pytest.mark.skipif((torch.version.cuda or "0") < "13", reason="needs torch for CUDA 13")

TORCH = Path(torch.__file__).parent
STOP = "#error This is another toolkit's.\n"
OTHER_TOOLKIT = {
    **{f"include/{name}": STOP for name in ("cuda_runtime.h", "cuda.h", "driver_types.h", "c10/macros/Export.h")},
    "include/extra.h": "#define EXTRA 5\n",
    "lib/libcudart.so": "not a library",
    "lib/libc10.so": "not a library",
}
USES_CUDA = """
#include <c10/macros/Export.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <extra.h>
int version() { int found = EXTRA; cudaRuntimeGetVersion(&found); return found; }
"""


def succeeds(result):
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize(
    ("variable", "value", "flag"),
    [
        ("CPATH", "{}/include", ""),
        ("CPLUS_INCLUDE_PATH", "/absent:{}/include", ""),
        ("CXXFLAGS", "-isystem {}/include", "$CXXFLAGS"),
        ("CPPFLAGS", "-I{}/include", "$CPPFLAGS"),
        ("CUDA_INC", "{}/include", "-I$CUDA_INC"),
    ],
)
def test_another_toolkit_supplies_only_what_ours_lacks(shell, tmp_path, variable, value, flag):
    other = repositories.write(tmp_path / "other", OTHER_TOOLKIT)
    code = f"""
        g++ {flag} -isystem {TORCH}/include -fPIC -c a.cpp
        nvcc {flag} -I{TORCH}/include -Xcompiler -fPIC -x cu -c a.cpp -o b.o
        g++ -shared a.o -L{other}/lib -lcudart -lc10 {other}/lib/libcudart.so -o a.so
    """
    variables = {
        "LIBRARY_PATH": other / "lib",
        "CUDA_HOME": other,
        "NVCC_PREPEND_FLAGS": f"-I{other}/include -ccbin=no",
    }
    succeeds(shell(code, {"a.cpp": USES_CUDA}, **variables, **{variable: value.format(other)}))


@pytest.mark.parametrize("headers", [("ATen/ATen.h", "c10/macros/Export.h"), ("Python.h",)])
def test_another_torch_or_python_gives_way_to_ours(shell, tmp_path, headers):
    other = repositories.write(tmp_path / "other", dict.fromkeys(headers, STOP))
    succeeds(shell(f"g++ -I{other} -c a.cpp", {"a.cpp": f"#include <{headers[-1]}>"}))


def test_a_command_that_is_itself_nvcc_gets_ours(buildable, tmp_path):
    repositories.write(tmp_path, {"nvcc": "#!/bin/sh\nexit 1"}).joinpath("nvcc").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.environ["PATH"]])
    assert "release" in output_of("-m", "fusedops", "run", "--build", "nvcc", "-V", PATH=path)


@pytest.mark.parametrize("command", ["g++ -c a.cpp", "nvcc -shared a.cpp -o a.so"])
def test_a_file_that_reads_another_toolkit_all_the_same_fails(shell, tmp_path, command):
    other = repositories.write(tmp_path / "other", {"cuda_runtime.h": "", "driver_types.h": ""})
    for _ in range(2):  # The second object comes from the cache.
        result = shell(command, {"a.cpp": f'#include "{other}/driver_types.h"'})
        assert result.returncode
        assert f"it includes {other}/driver_types.h, of another CUDA or torch" in result.stdout
    assert not (tmp_path / "project/a.o").exists()


@pytest.mark.parametrize("variables", [{}, {"CPATH": "/usr/include"}, {"CPATH": ""}])
def test_a_library_of_the_system_or_else_of_conda_forge(shell, variables):
    code = '#include <zlib.h>\n#include <memory>\n#include <cstdio>\nint main() { puts(*zlibVersion() ? "ran" : ""); }'
    assert succeeds(shell("g++ -c a.cpp; g++ a.o -lz -o a; ./a", {"a.cpp": code}, **variables)).endswith("ran\n")


def test_libraries_that_readmes_ask_for(shell):
    code = """
        #include <Eigen/Dense>
        #include <cblas.h>
        #include <google/dense_hash_map>
        int main() { Eigen::Vector2f v(3, 4); return cblas_snrm2(2, v.data(), 1) != 5; }
    """
    succeeds(shell("g++ -c a.cpp; g++ a.o -lopenblas -o a; ./a", {"a.cpp": code}))


def test_the_standard_is_raised_only_where_torch_is_included(shell):
    files = {"old.cpp": "int concept = 1, requires = 2;", "new.cpp": '#include "new.h"'}
    files["new.h"] = '#include <c10/macros/Export.h>\nstatic_assert(__cplusplus > 201103L, "");'
    assert succeeds(shell("g++ -std=c++17 -c old.cpp", files)) == ""
    succeeds(shell("g++ -std=c++20 -c old.cpp"))  # torch adds this flag where a project names none.
    succeeds(shell(f"g++ -std=c++11 -I{TORCH}/include -c new.cpp"))
    assert shell(f"g++ -std=c++11 -I{TORCH}/include -c new.cpp", FUSEDOPS_NO_CURES="STD, lerp").returncode


@needs_cuda_13
def test_what_cuda_13s_thrust_and_cub_have_dropped(shell):
    code = """
        #include <cub/block/block_reduce.cuh>
        #include <nvToolsExt.h>
        #include <thrust/iterator/counting_iterator.h>
        __global__ void most(int* x) {
          __shared__ cub::BlockReduce<int, 32>::TempStorage storage;
          *x = cub::BlockReduce<int, 32>(storage).Reduce(x[threadIdx.x], cub::Max());
        }
        int main() {
          int x[] = {1, 1, 2};
          nvtxMarkA("here");
          const bool is_right = thrust::unique(thrust::host, x, x + 3, cub::Equality()) == x + 2;
          return !(is_right && cub::Min()(2, 1.5) == 1.5 && cub::CountingInputIterator<int>(3)[2] == 5);
        }
    """
    succeeds(shell("nvcc -std=c++11 -c a.cu; nvcc a.o -lnvToolsExt -o a; ./a", {"a.cu": code}))


@needs_cuda_13
def test_its_own_copy_of_nvtx3(shell):
    own = "namespace nvtx3 { struct domain {}; }\n#include <cub/device/device_reduce.cuh>\nnvtx3::domain ours;"
    succeeds(shell("nvcc -c a.cu", {"a.cu": own}))


@needs_cuda_13
def test_memory_hints_and_shared_pointers_as_before_cuda_13(shell):
    code = """
        #include <thrust/pair.h>
        #include <cuda/std/memory>
        #include <memory>
        template <class T> struct Map {};
        using Pairs = Map<thrust::pair<int, int>>;
        std::shared_ptr<Pairs> shared(std::unique_ptr<Pairs> own, int device, cudaStream_t stream) {
          cudaMemPrefetchAsync(own.get(), 1, device, stream);
          cudaMemAdvise(own.get(), 1, cudaMemAdviseSetReadMostly, cudaCpuDeviceId);
          return own;
        }
    """
    succeeds(shell("nvcc -c a.cu", {"a.cu": code}))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")
def test_a_pybind11_that_is_older_than_python_gives_way_to_torchs(shell):
    old = "#include <Python.h>\nvoid* code(PyFrameObject* frame) { return frame->f_code; }"
    files = {"own/pybind11/pybind11.h": old, "a.cpp": "#include <pybind11/pybind11.h>\npybind11::none nothing;"}
    include = Home.of(environment.examine(sys.executable)).toolchain().python_stand_in or sysconfig.get_path("include")
    succeeds(shell(f"g++ -Iown -I{include} -c a.cpp", files))


def test_code_for_later_gpus_is_built_for_those_alone(shell, tmp_path):
    files = {"a.cu": '__global__ void a() { asm("fence.proxy.async;"); }', "b.cu": "__global__ void b() {}"}
    code = "for name in a b; do nvcc -gencode arch=compute_90,code=sm_90 -Xcompiler -fPIC -c $name.cu; "
    code += "g++ -shared $name.o -o $name.so; done"
    succeeds(shell(code, files, TORCH_CUDA_ARCH_LIST="8.6+PTX 9.0"))
    assert binaries.read(tmp_path / "project/a.so") == (False, ["9.0"], [])
    assert binaries.read(tmp_path / "project/b.so") == (False, ["8.6", "9.0"], ["8.6"])
    assert "a.cu" not in shell("nvcc -cubin -arch=sm_90 a.cu", TORCH_CUDA_ARCH_LIST="8.6 9.0").stdout


def test_errors_and_rules_name_the_real_files(shell, tmp_path):
    files = {"a b/a.cpp": '#include "../h/a.h"', "h/a.h": "int a = ;"}
    assert f"{tmp_path}/project/a b/../h/a.h:1:" in shell("g++ -c 'a b/a.cpp'", files).stdout
    rule = succeeds(shell("g++ -MMD -c 'a b/a.cpp' -o x.o; cat x.d", {"h/a.h": ""}))
    assert rule.startswith(f"x.o: \\\n {tmp_path}/project/a\\ b/a.cpp")
    assert f"{tmp_path}/project/h/a.h" in rule


def test_a_file_that_reads_the_clock_compiles(shell):
    succeeds(shell("gcc -c a.c; gcc -c a.c", {"a.c": "const char* when = __TIME__;"}))


def test_a_program_that_compiles_nothing_downloads_nothing(shell, tmp_path):
    program = (
        "import os, shutil, subprocess; from torch.utils.cpp_extension import CUDA_HOME; "
        "subprocess.run([CUDA_HOME + '/bin/nvcc', '-V']); subprocess.run(['nvcc']); "
        "print(shutil.which('g++'), os.environ['CC'])"
    )
    output = succeeds(shell(f'{sys.executable} -c "{program}"', FUSEDOPS_CACHE=tmp_path / "cache", CC="mine"))
    assert f"release {'11.8' if torch.version.cuda < '12' else torch.version.cuda}," in output
    assert output.endswith(f"{shutil.which('g++')} mine\n")
    assert [entry.name.partition("-")[0] for entry in (tmp_path / "cache").iterdir()] == ["environment"]


def test_the_reader_of_gpu_code_agrees_with_cuobjdump(shell, tmp_path):
    code = "nvcc -Xfatbin=-compress-all -shared -Xcompiler -fPIC a.cu b.cu -o a.so; cuobjdump -lelf -lptx a.so"
    files = {"a.cu": "__global__ void a() {}", "b.cu": "__global__ void b() {}"}
    listed = succeeds(shell(code, files, TORCH_CUDA_ARCH_LIST="7.5 8.9+PTX"))
    assert all(name in listed for name in ("sm_75.cubin", "sm_89.cubin", "sm_89.ptx"))
    assert binaries.read(tmp_path / "project/a.so") == (False, ["7.5", "8.9"], ["8.9"])
    assert subprocess.call(["sh", "-c", "head -c 3000 a.so > cut.so"], cwd=tmp_path / "project") == 0
    assert binaries.read(tmp_path / "project/cut.so") == (False, [], [])
