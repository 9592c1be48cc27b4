"""What can be checked without a compiler."""

import json
import os
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fusedops import cli, prebuilt
from fusedops.builder import environment, failures, packing, tools, trees, workshop, wrapper
from fusedops.prebuilt import installed, keys
from fusedops.toolchain import conda_install
from fusedops.toolchain.errors import BuildError
from tests import repositories

SETTINGS = {"machine_code": ["8.6", "9.0"], "ptx": ["9.0"], "g++": "ours", "cuda": 12, "standard": 17, "cxx11_abi": 1}


@pytest.fixture
def correct(tmp_path):
    def correct(role, line):
        cures, settings = [], {**SETTINGS, "first_includes": []}
        return wrapper.corrected(role, shlex.split(line), settings, tmp_path, lambda _, text: cures.append(text)), cures

    return correct


@pytest.mark.parametrize(
    "own", ["-arch=sm_35", "-arch sm_35", "-gencode arch=compute_35,code=sm_35", "--generate-code=arch=compute_35"]
)
def test_its_own_architectures_are_replaced(correct, own):
    words, cures = correct("nvcc", f"-c a.cu {own} -O3 -ccbin theirs -Darch=1")
    assert not [word for word in words if "sm_35" in word or "compute_35" in word or word == "theirs"]
    assert {"-O3", "-Darch=1", "ours", "-gencode=arch=compute_86,code=sm_86"} <= set(words)
    assert cures == ["replaced its own architecture flags"]


def test_code_for_9_0a_keeps_its_instructions(correct):
    assert "-gencode=arch=compute_90a,code=sm_90a" in correct("nvcc", "-c a.cu -arch=sm_90a")[0]


@pytest.mark.parametrize(("own", "used"), [("-std=c++11", 17), ("--std c++14", 17), ("-std=c++20", 20), ("", 17)])
def test_the_standard_is_raised_and_never_lowered(correct, own, used):
    words, cures = correct("g++", f"-c a.cpp {own} -D_GLIBCXX_USE_CXX11_ABI=0")
    assert [word for word in words if "std" in word[:6] or "ABI" in word] == [
        f"-std=c++{used}",
        "-D_GLIBCXX_USE_CXX11_ABI=1",
    ]
    assert bool(cures) == ("++1" in own)


def test_c_gets_no_flag_of_cxx(correct):
    assert "-include" not in correct("gcc", "-c a.c -std=c99")[0]


def test_a_c_file_that_gxx_compiles_gets_the_cures(correct):
    assert "-include" in correct("g++", "-c a.c")[0]


@pytest.mark.parametrize(("cxx11_abi", "standard", "gcc"), [(0, 17, "10"), (1, 17, "11.4"), (1, 20, "12")])
def test_gcc_is_no_later_than_torch_allows_for_old_systems(cxx11_abi, standard, gcc):
    target = environment.Environment(*[None] * 7, cxx11_abi, standard, "", [])
    assert tools._compiler_specs(target)[0].endswith(f"={gcc}")


def test_a_cuda_library_is_linked_only_if_it_is_called(tmp_path):
    library = str(tmp_path / "cuda/lib64/libnvrtc.so")
    words = wrapper.for_linking(["-o", "a.so", library, "/torch/libtorch.so"], tmp_path)
    assert words == ["-o", "a.so", "-Wl,--push-state,--as-needed", library, "-Wl,--pop-state", "/torch/libtorch.so"]


@pytest.mark.parametrize("flag", ["-Iinclude", "-I include", "-isystem ./include/"])
def test_a_relative_include_folder_is_also_looked_for_beside_setup_py(correct, tmp_path, monkeypatch, flag):
    root = repositories.write(tmp_path / "project", {"include/a.h": "", "build/build.ninja": ""})
    monkeypatch.setenv("FUSEDOPS_PROJECT", str(root))
    monkeypatch.chdir(root / "build")
    words, cures = correct("nvcc", f"-c a.cu {flag} -Iabsent -I{tmp_path}")
    assert Path([word for word in words if word.startswith("-I")][-1][2:]).resolve() == (root / "include").resolve()
    assert len(cures) == 1
    monkeypatch.chdir(root)
    assert correct("nvcc", f"-c a.cu {flag}")[1] == []


def test_an_odd_include_folder_is_reached_through_a_link(correct, tmp_path):
    odd = tmp_path / "it's $(a) folder"
    words, _ = correct("nvcc", f"-c a.cu {shlex.quote(f'-I{odd}')}")
    assert [Path(word[2:]).resolve() for word in words if word.startswith("-I")] == [odd.resolve()]
    assert not any("$" in word for word in words)


@pytest.mark.parametrize(
    ("output", "error", "cause"),
    [
        ("x\n/a/b.cu(12): error: no member\n/a/c.cu(1): error: later", "/a/b.cu:12: no member", "does not compile"),
        ("  /a b/c.cpp:3:10: fatal error: glm/glm.h: No such file or directory", "/a b/c.cpp:3: glm/glm.h", "CPATH"),
        ("Traceback\nModuleNotFoundError: No module named 'Cython'", "No module named", "imports Cython"),
        ("/a/k.c:181:12: fatal error: longintrepr.h: No such file or directory", "/a/k.c:181", "an old Cython"),
        (
            "  CMake Error at CMakeLists.txt:5 (find_package):\n    No Eigen3\nerror: later",
            "Eigen3",
            "CMAKE_PREFIX_PATH",
        ),
        ("error: libx.so.1: cannot open shared object file: No such file or directory", "libx", "needs libx.so.1,"),
        ("g++: fatal error: Killed signal terminated program cc1plus", "Killed", "MAX_JOBS"),
        ("Traceback\n  KeyError: 'CONDA_PREFIX'", "CONDA_PREFIX", "its own build script"),
        ("/x/ld: cannot find -lfoo", "cannot find -lfoo", "library foo"),
    ],
)
def test_a_failure_has_its_first_error_a_cause_and_the_log(output, error, cause):
    message = failures.explain("it", output, Path("/logs/it.log")).code
    assert all(text in message for text in (error, cause, "/logs/it.log"))
    assert "later" not in message


def test_an_empty_submodule_is_named():
    message = failures.explain(
        "it", "/a.h:1:1: fatal error: g.h: No such file or directory", Path("l"), ["third/g"]
    ).code
    assert "third/g is empty. Run `git submodule update --init --recursive`" in message


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"x = 1",
        b'"""Its docstring."""',
        b"\xef\xbb\xbfx = 1\r\n",
        b'# coding: latin-1\n"""Its docstring."""\nfrom __future__ import (\n    annotations,\n)\n\nx = "\xe9"\n',
    ],
)
def test_the_guard_comes_before_any_code_and_changes_nothing_else(source, monkeypatch):
    before, after = {}, {}
    exec(source, before)
    exec(packing._with_import(source, "json"), after)
    assert after == before
    scope = {}
    with pytest.raises(ModuleNotFoundError):
        exec(packing._with_import(source, "no_such_guard"), scope)
    assert "x" not in scope


def test_what_a_folder_has_to_build(tmp_path, monkeypatch):
    files = {
        "ops/setup.py": "CUDAExtension()",
        "ops/pyproject.toml": "",
        "cmake/pyproject.toml": 'requires = ["scikit-build-core"]',
        "program/setup.py": "setup()",
        "cmake/CMakeLists.txt": "find_package(Torch REQUIRED)",
        "program/CMakeLists.txt": "find_package(Torch REQUIRED)",
        "setup.py": "setup()",
        "setup_cuda.py": "setuptools.setup(ext_modules=[CUDAExtension()])",
        "build_helpers.py": "def extension(): return CUDAExtension()",
        "ops/setup_old.py": "setup(ext_modules=[CUDAExtension()])",
        "a.py": "from torch.utils.cpp_extension import load",
        "b.py": "custom_ops.get_plugin('b')",
        "c.py": "torch.load(x)",
        "env/pyvenv.cfg": "",
        "env/setup.py": "CppExtension()",
    }
    tree = trees.Tree(repositories.write(tmp_path, files))
    assert tree.projects() == [tmp_path / "cmake/pyproject.toml", tmp_path / "ops/setup.py"]
    assert tree.scripts() == [tmp_path / "setup_cuda.py"]
    assert tree.loaders() == [tmp_path / "a.py", tmp_path / "b.py"]
    stamp = tree.stamp()
    repositories.write(tmp_path, {"wheelhouse/a.whl": "", "__pycache__/a.pyc": ""})
    assert trees.Tree(tmp_path).stamp() == stamp
    (tmp_path / "c.py").write_text("edited")
    assert trees.Tree(tmp_path).stamp() != stamp
    monkeypatch.setattr(trees, "MAX_FILES", 3)
    with pytest.raises(BuildError, match="more than 3 files"):
        trees.Tree(tmp_path)


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({}, "conda-forge"),
        ({"channel_alias": "https://m.example/"}, "https://m.example/conda-forge"),
        ({"custom_channels": {"conda-forge": "https://m.example/c"}}, "https://m.example/c/conda-forge"),
        ({"channels": ["defaults", "https://m.example/conda-forge/"]}, "https://m.example/conda-forge"),
        ({"mirrored_channels": {"conda-forge": ["https://m.example/f"]}}, "https://m.example/f"),
    ],
)
def test_the_users_mirror_is_used(settings, url):
    assert conda_install.channel(settings) == url


def test_the_users_proxy_is_used(tmp_path, monkeypatch):
    pytest.importorskip("yaml")
    (tmp_path / "rc").write_bytes(b"\xef\xbb\xbfproxy_servers:\r\n  https: http://proxy.example:8\r\n")
    monkeypatch.setenv("CONDARC", str(tmp_path / "rc"))
    assert conda_install.network_variables(conda_install.user_settings())["HTTPS_PROXY"] == "http://proxy.example:8"


def test_architectures_come_from_the_flag_then_the_variable_then_torch(monkeypatch):
    target = environment.Environment(*[None] * 9, "sm_80 sm_90 compute_90", [])
    monkeypatch.setenv("PATH", "")  # No nvidia-smi.
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert environment.choose_architectures("8.6,8.9+ptx", target) == (["8.6", "8.9"], ["8.9"])
    assert environment.choose_architectures(None, target) == (["7.5"], [])
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    assert environment.choose_architectures(None, target) == (["8.0", "9.0"], ["9.0"])


@pytest.mark.skipif(
    int((torch.version.cuda or "0").split(".")[0]) >= 12, reason="needs a torch that cannot be built for"
)
def test_a_torch_without_cuda_12_is_refused_with_the_cure(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE", str(tmp_path / "cache"))
    with pytest.raises(BuildError, match=r"(not a CUDA build|no nvcc before 12.0).*\nTo fix it: install"):
        cli.main(["build", str(tmp_path)])


def test_a_missing_folder_is_not_taken_for_a_project():
    with pytest.raises(BuildError, match="does not exist"):
        cli.main(["build", "./no/such/folder"])


def test_a_file_that_is_no_setup_script_is_refused(tmp_path):
    root = repositories.write(tmp_path, {"train.py": "print('training')"})
    with pytest.raises(BuildError, match=r"does not call setup\(\).*\n.*give the folder"):
        cli.main(["build", str(root / "train.py")])


def test_a_script_takes_the_place_of_a_linked_setup_py_without_writing_through_it(tmp_path):
    repositories.write(tmp_path, {"theirs.py": "theirs", "copy/setup_cuda.py": "script"})
    (tmp_path / "copy/setup.py").symlink_to(tmp_path / "theirs.py")
    trees.make_project(tmp_path / "copy/setup_cuda.py")
    assert [(tmp_path / name).read_text() for name in ("theirs.py", "copy/setup.py")] == ["theirs", "script"]


@pytest.fixture
def built(tmp_path, monkeypatch):
    """A request, and an installed wheel for it. The record is as format 1 has it, and later releases must read it."""
    root = repositories.write(tmp_path / "repository", {"src/a.cu": "int a;", "include/a.h": "int h;"})
    options = {"extra_cuda_cflags": ["-O3 -gencode", "arch=compute_70,code=sm_70", f"-I{root}/include"]}
    record = {
        "format": 1,
        "sources": [["a.cu", keys.digest(root / "src/a.cu")]],
        "headers": [[1, "a.h", keys.digest(root / "include/a.h")]],
        "flags": {"extra_cflags": [], "extra_cuda_cflags": ["-O3"]},
        "python": sysconfig.get_config_var("SOABI"),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "machine_code": ["5.0"],
        "ptx": ["5.0"],
    }
    repositories.write(tmp_path, {"site/fusedops_built/thing-0123abcd/record.json": json.dumps(record)})
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    return prebuilt.Request("thing", [root / "src/a.cu"], options)


def test_an_installed_wheel_answers_also_from_a_moved_checkout(built):
    assert isinstance(installed.answer(built), prebuilt.Offer)
    assert installed.answer(built._replace(name="other")) is None
    root = built.sources[0].parents[1]
    moved = root.with_name("moved")
    root.rename(moved)
    request = prebuilt.Request("thing", [moved / "src/a.cu"], {"extra_cuda_cflags": ["-I", f"{moved}/include", "-O3"]})
    assert isinstance(installed.answer(request), prebuilt.Offer)


@pytest.mark.parametrize("change", ["a.cu", "a.h", "extra_cuda_cflags", "for torch"])
def test_a_stale_wheel_is_refused_and_says_what_differs(built, monkeypatch, change):
    for file in built.sources[0].parents[1].rglob(change):
        file.write_text(file.read_text() + " ")
    if change == "extra_cuda_cflags":
        built.options[change].append("-DX")
    if change == "for torch":
        monkeypatch.setattr(torch, "__version__", "0.1")
    (reason,), advice = installed.answer(built)
    assert change in reason
    assert "fusedops build" in advice


def test_a_late_write_to_the_workshop_does_not_hide_ctrl_c(tmp_path, monkeypatch):
    def write_first(name, *, dir_fd=None, remove=os.rmdir):
        os.close(os.open(f"{name}/late.o", os.O_CREAT | os.O_WRONLY, dir_fd=dir_fd))
        remove(name, dir_fd=dir_fd)

    monkeypatch.setenv("FUSEDOPS_CACHE", str(tmp_path))
    monkeypatch.setattr(workshop, "Workshop", lambda *_: None)
    monkeypatch.setattr(os, "rmdir", write_first)
    with pytest.raises(KeyboardInterrupt), workshop.opened("name", None, None):
        raise KeyboardInterrupt
