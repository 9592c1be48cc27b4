"""What can be checked without a compiler."""

import json
import os
import re
import shlex
import sys
import sysconfig
import time
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusedops import cli, prebuilt
from fusedops.builder import cures, environment, failures, guards, progress, reuse, storage, tools, trees
from fusedops.builder.compiler import arguments, linking, search, wrapper
from fusedops.builder.compiler.context import Build, Toolchain
from fusedops.builder.events import Event
from fusedops.builder.projects import Project
from fusedops.prebuilt import installed, keys
from fusedops.toolchain import cache
from fusedops.toolchain.architectures import Architectures
from fusedops.toolchain.errors import BuildError
from tests import repositories
from tests.helpers import output_of, python

WANTED = Architectures(["8.6", "9.0"], ["9.0"])


@pytest.fixture
def correct(tmp_path):
    """Gives the command that would run."""
    programs = {"nvcc": "nvcc", "g++": "ours", "gcc": "gcc"}
    toolchain = Toolchain(
        str(tmp_path / "home"), programs, [], "", [], 12, "2.5", "/torch", [], 17, 1, "/py", None, None
    )

    def correct(role, line, project=tmp_path):
        job = wrapper._job(role, arguments.parse(shlex.split(line)), toolchain, Build(*WANTED, str(project)))
        return job.command(toolchain)

    with mock.patch.object(search, "_SYSTEM", ()):
        yield correct


@pytest.mark.parametrize(
    "own", ["-arch=sm_35", "-arch sm_35", "-gencode arch=compute_35,code=sm_35", "--generate-code=arch=compute_35"]
)
def test_its_own_architectures_are_replaced(correct, own, monkeypatch):
    line = f"-c a.cu {own} -O3 -ccbin theirs -Darch=1 -Werror all-warnings -D_GLIBCXX_USE_CXX11_ABI=0"
    words = correct("nvcc", line)
    assert not [word for word in words if re.search("_35|theirs|all-warnings|ABI=0", word)]
    assert {"-O3", "-Darch=1", "ours", "-gencode=arch=compute_86,code=sm_86", "-D_GLIBCXX_USE_CXX11_ABI=1"} <= set(
        words
    )
    monkeypatch.setenv("FUSEDOPS_NO_CURES", "all")
    assert ("_35" in str(correct("nvcc", line)), "_86" in str(correct("nvcc", line))) == (True, False)


def test_code_for_9_0a_keeps_its_instructions(correct):
    assert "-gencode=arch=compute_90a,code=sm_90a" in correct("nvcc", "-c a.cu -arch=sm_90a")


def test_only_cxx_gets_the_forced_header(correct):
    assert "-include" not in correct("gcc", "-c a.c -std=c99")
    assert "-include" in correct("g++", "-c a.c")
    assert [word for word in correct("g++", "-c a.c -std=c99 -std=c++17") if "-std" in word] == ["-std=c99"]


@pytest.mark.parametrize("flag", ["-Iinclude", "-I include", "-isystem ./include/", "-isystem=include", "@../flags"])
def test_a_relative_include_folder_is_also_looked_for_beside_setup_py(correct, tmp_path, monkeypatch, flag):
    root = repositories.write(tmp_path / "project", {"include/a.h": "", "build/a": "", "flags": '-I"include"\r\n'})
    monkeypatch.chdir(root / "build")
    assert str(root / "include") in correct("nvcc", f"-c a.cu {flag} -Iabsent", root)


def test_every_cure_is_used_where_its_row_says_and_is_in_the_manual():
    package, manual = Path(cures.__file__).parent, (Path(__file__).parents[2] / "docs/builder.md").read_text("utf-8")
    section = manual.partition("## Cures")[2].partition("\n## ")[0]
    assert re.findall(r"(?m)^\| `([a-z-]+)` \|", section) == list(cures.CURES)
    for cure in cures.CURES.values():
        files = [package / cure.module] if cure.module != "headers" else package.glob("compiler/*.py")
        assert any(f'"{cure.name}"' in file.read_text("utf-8") for file in files), cure.name


@pytest.mark.parametrize(("cxx11_abi", "standard", "gcc"), [(0, 17, "10"), (1, 17, "11.4"), (1, 20, "12")])
def test_gcc_is_no_later_than_torch_allows_for_old_systems(cxx11_abi, standard, gcc):
    target = environment.Environment(*[None] * 7, "12.1", cxx11_abi, standard, [])
    assert tools._compiler_specs(target)[0].endswith(f"={gcc}")


def test_torchs_files_tell_what_importing_it_would():
    facts = environment.ask(sys.executable, "facts")
    assert (facts["torch"], facts["cuda"]) == (torch.__version__, torch.version.cuda)
    assert facts["cxx11_abi"] == torch._C._GLIBCXX_USE_CXX11_ABI


def test_a_cuda_library_is_ours_and_is_linked_only_if_it_is_called(tmp_path):
    ours = repositories.write(tmp_path, {"cuda/lib64/libnvrtc.so": ""}) / "cuda/lib64/libnvrtc.so"
    toolchain = Toolchain(str(tmp_path), *[None] * 13)
    words = linking.corrected("g++", ["-o", "a.so", "/usr/local/cuda/lib64/libnvrtc.so", "/a/b.so"], toolchain)
    assert words[2:] == ["-o", "a.so", "-Wl,--push-state,--as-needed", str(ours), "-Wl,--pop-state", "/a/b.so"]


@pytest.mark.parametrize(
    ("output", "error", "cause"),
    [
        (
            "x\n/a/b.cu(12): error: no member\n/a/c.cu(1): error: later",
            "/a/b.cu:12: no member",
            "does not know the cause",
        ),
        ('/a.cu(1): error: namespace "at" has no member "gone"', "gone", "a name that this torch does not have"),
        ("/a.cpp:1:1: error: no match for call to at::Tensor f(int)", "no match", "does not know the cause"),
        (
            "ninja: error: '/a/b.cu', needed by 'b.o', missing and no known rule",
            "b.cu",
            "source /a/b.cu does not exist",
        ),
        ("/a.cpp:1:1: fatal error: THC/THCGone.h: No such file or directory", "THCGone", "this torch has no THC/"),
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
        ("Traceback\n  KeyError: 'CONDA_PREFIX'", "CONDA_PREFIX", "does not know the cause"),
        ("/x/ld: cannot find -lfoo: No such file or directory\nerror: later", "cannot find -lfoo", "library foo."),
    ],
)
def test_a_failure_has_its_first_error_a_cause_and_the_log(output, error, cause):
    message = failures.explain("it", output, Path("/logs/it.log"), failures.Facts()).code
    assert all(text in message for text in (error, cause, "/logs/it.log"))
    assert "later" not in message


def test_an_empty_submodule_is_named():
    message = failures.explain(
        "it", "/a.h:1:1: fatal error: g.h: No such file or directory", Path("l"), failures.Facts(["third/g"])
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
    exec(guards._with_import(source, "json"), after)
    assert after == before
    scope = {}
    with pytest.raises(ModuleNotFoundError):
        exec(guards._with_import(source, "no_such_guard"), scope)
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
        "mac/build.py": "import setuptools\rsetup(ext_modules=[CUDAExtension()])\r",
        "build_helpers.py": "def extension(): return CUDAExtension()",
        "ops/setup_old.py": "setup(ext_modules=[CUDAExtension()])",
        "a.py": "import torch\next = torch.utils.cpp_extension\next.load('a', [])",
        "unused.py": "from torch.utils.cpp_extension import load",
        "b.py": "custom_ops.get_plugin('b')",
        "c.py": "torch.load(x)",
        "env/pyvenv.cfg": "",
        "env/setup.py": "CppExtension()",
    }
    tree = trees.Tree(repositories.write(tmp_path, files))
    assert tree.projects() == [tmp_path / "cmake/pyproject.toml", tmp_path / "ops/setup.py"]
    assert tree.scripts() == [tmp_path / "setup_cuda.py", tmp_path / "mac/build.py"]
    assert tree.loaders() == [tmp_path / "a.py", tmp_path / "b.py"]
    monkeypatch.setattr(trees, "MAX_FILES", 3)
    with pytest.raises(BuildError, match="more than 3 files"):
        trees.Tree(tmp_path)


def test_a_kept_wheel_depends_on_what_the_build_may_read(tmp_path, monkeypatch):
    home = types.SimpleNamespace(target=environment.Environment(*[None] * 11))
    files = {"setup.py": "package_data = ['*.png']", "thing/__init__.py": "", "tools/flags.py": "getenv('FAST')"}

    def key(**more):
        repositories.write(tmp_path, {name.replace("_", ".").replace("..", "/"): text for name, text in more.items()})
        return reuse.entry_for(Project(tmp_path), home, environment.Wanted(WANTED, False), "").folder

    repositories.write(tmp_path, files)
    keys_so_far = [key()]
    monkeypatch.setenv("SLOW", "1")
    assert key(train_log="a", runs__last_pt="b", wheelhouse__a_whl="") == keys_so_far[0]
    keys_so_far += [key(a_h="1"), key(a_h="2"), key(thing__table_npy=""), key(icon_png=""), key(VERSION="1")]
    monkeypatch.setenv("FAST", "1")
    assert len({*keys_so_far, key()}) == 7
    (tmp_path / "setup.py").write_text("open('../VERSION')")
    assert reuse.entry_for(Project(tmp_path), home, None, "") is None


def test_architectures_come_from_the_flag_then_the_variable_then_torch(monkeypatch):
    monkeypatch.setattr(environment, "_torchs_architectures", lambda _: "sm_80 sm_90 compute_90")
    monkeypatch.setenv("PATH", "")  # No nvidia-smi.
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert environment.choose_architectures("8.6,8.9+ptx", None) == ((["8.6", "8.9"], ["8.9"]), False)
    assert environment.choose_architectures(None, None) == ((["7.5"], []), False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    assert environment.choose_architectures(None, None) == ((["8.0", "9.0"], ["9.0"]), True)


@pytest.mark.skipif(
    int((torch.version.cuda or "0").split(".")[0]) >= 11, reason="needs a torch that cannot be built for"
)
@pytest.mark.parametrize("command", ["build .", "install .", "run --build -m pip install ."])
def test_a_torch_without_cuda_11_is_refused_with_the_cure(tmp_path, command):
    result = python("-m", "fusedops", *command.split(), cwd=tmp_path)
    assert re.search(r"(not a CUDA build|no nvcc before 11.8).*\nTo fix it: install", result.stderr)
    assert output_of("-m", "fusedops", "run", "--build", "-c", "print('ran')") == "ran"


def test_a_requirements_file_is_not_taken_for_a_project(tmp_path):
    with pytest.raises(BuildError, match="run `fusedops install -r "):
        cli.main(["build", str(repositories.write(tmp_path, {"requirements.txt": "six"}) / "requirements.txt")])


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


def test_the_cache_is_shown_bounded_and_cleared(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSEDOPS_CACHE", str(tmp_path))
    monkeypatch.setattr(storage, "MOST_WHEEL_BYTES", 2_500_000)
    folders = [
        cache.cached("built", age, lambda new: repositories.write(new, {"a.whl": "x" * 10**6}), None)
        for age in range(4)
    ]
    for age, folder in enumerate(folders):
        os.utime(folder, (0, time.time() - age * 86400))
    repositories.write(
        tmp_path, {"mine/notes.txt": "", "objects/a": "x" * 10**6, **{f"logs/{i}": "" for i in range(30)}}
    )
    storage.trim()
    assert [folder.exists() for folder in folders] == [True, True, False, False]
    assert (len(list(tmp_path.glob("logs/*"))), list(tmp_path.glob("*.lock"))) == (20, [])
    assert cli.main(["cache", "--clear", "Objects"]) == 0
    assert re.search(r"objects +0 MB.*wheels +2 MB", capsys.readouterr().out, re.DOTALL)
    library = cache.cached("library-zlib", 1, lambda new: new.mkdir(), None)  # An installed module may need it.
    cli.main(["cache", "--clear"])
    assert sorted(tmp_path.iterdir()) == [library, tmp_path / "mine"]
    cli.main(["cache", "--clear", "libraries"])
    assert [entry.name for entry in tmp_path.iterdir()] == ["mine"]


def test_a_terminal_shows_the_files_done_and_the_time_left(monkeypatch, capsys):
    clock = [100.0]
    monkeypatch.setenv("FUSEDOPS_TERMINAL", "1")
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    shown = progress.Progress(set())
    for event, text in ((Event.PLANNED, "6"), (Event.COMPILED, "/cached.cu"), (Event.COMPILING, "/a.cu")):
        shown.show(event, text)
    clock[0] += 30
    shown.show(Event.COMPILED, "/a.cu")
    assert capsys.readouterr().out == "    [1/6] cached.cu\n    [2/6] a.cu, about 2 min left\n"
