"""What READMEs tell people to type, with the real pip and the real uv."""

import base64
import hashlib
import importlib.util
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from fusedops.prebuilt import binaries
from tests import repositories
from tests.builder import samples
from tests.builder.samples import ANSWER

pytestmark = pytest.mark.heavy

ISOLATED = {"pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch==1.0", "pybind11"]\n'}
TORCH_IS_THE_SAME = "import torch; print(torch.__file__)"


def wheel(folder, name, version, requires=(), tag="py3-none-any", files=()):
    folder.mkdir(exist_ok=True)
    info, file = f"{name}-{version}.dist-info", folder / f"{name}-{version}-{tag}.whl"
    needs = "".join(f"Requires-Dist: {line}\n" for line in requires)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        for path, content in dict(files).items():
            archive.writestr(path, content)
        digests = {path: hashlib.sha256(archive.read(path)).digest() for path in archive.namelist()}
        rows = [
            f"{path},sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')},0"
            for path, digest in digests.items()
        ]
        archive.writestr(f"{info}/RECORD", "\n".join([*rows, f"{info}/RECORD,,"]))
    return file


def installed(fresh):
    return sorted(folder.stem for folder in fresh.site.glob("*.dist-info"))


def test_a_requirements_file_with_pins_and_an_isolated_build(fresh, tmp_path):
    root = samples.thing(tmp_path / "thing", ISOLATED, before="import pybind11", more='install_requires=["torch<1"]')
    plain = {"setup.py": "import setuptools; setuptools.setup(name='plain', version='1', py_modules=[])"}
    repositories.write(tmp_path / "plain", plain)
    (tmp_path / "more.txt").write_bytes("Torch == 1.0  # Its own.\r\n./plain\r\n".encode("utf-16"))
    (tmp_path / "requirements.txt").write_bytes(b"\xef\xbb\xbf./thing\r\n-r more.txt\r\n")
    command = "run", "--build", "-m", "pip", "install", "-r", "requirements.txt"
    output = fresh.fusedops(*command, cwd=tmp_path)
    assert "dropped the pin Torch==1.0, and kept your torch" in output
    assert "dropped thing's pin torch<1" in output
    assert "compiling kernel.cu" in output
    assert installed(fresh) == ["plain-1", "thing-1.0"]
    assert fresh.output("-c", ANSWER) == "42"

    (root / "train.log").write_text("step 1")
    again = fresh.fusedops("install", "--force-reinstall", root, CCACHE_DISABLE=1)
    assert "reusing thing-1.0" in again
    assert "compiling" not in again
    (root / "src/value.h").write_text("#define VALUE 44\n")
    edited = fresh.fusedops("install", root)
    assert ("compiling kernel.cu" in edited, "compiling module.cpp" in edited) == (True, False)
    assert fresh.output("-c", ANSWER) == "44"
    error = fresh.run("-c", f"import torch; torch.__version__ = '1.0.0'; {ANSWER}").stdout
    assert f"Build it again: fusedops install --force-reinstall --no-deps {root}" in error


@pytest.mark.skipif(not importlib.util.find_spec("uv"), reason="needs uv")
@pytest.mark.parametrize("editable", [[], ["-e"]], ids=["wheel", "editable"])
def test_uv(fresh, tmp_path, editable):
    root = samples.thing(tmp_path / "thing", ISOLATED)
    uv = importlib.import_module("uv").find_uv_bin()
    assert "compiling kernel.cu" in fresh.fusedops("run", "--build", uv, "pip", "install", *editable, root)
    assert fresh.output("-c", f"import torch; {ANSWER}") == "42"


def test_a_git_url_with_its_sources_above_the_project(fresh, tmp_path):
    files = {"bindings/torch/setup.py": samples.setup_py(sources='["../../src/module.cpp", "../../src/kernel.cu"]')}
    root = samples.write(tmp_path / "repository", {**samples.SOURCES, **files, "bindings/torch/thing/__init__.py": ""})
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *words], cwd=root, check=True)
    fresh.fusedops("install", f"git+{root.as_uri()}#subdirectory=bindings/torch")
    assert fresh.output("-c", ANSWER) == "42"
    (root / "src/value.h").write_text("#define VALUE 44\n")
    fresh.fusedops("build", root / "bindings/torch", "--install", "--out", tmp_path / "wheels")
    assert fresh.output("-c", ANSWER) == "44"


WITH_AN_ARGUMENT = 'sys.argv.remove("--blas=openblas")'


@pytest.mark.parametrize(
    "command",
    [
        "run --build python setup.py develop --blas=openblas",
        "run --build setup.py build_ext --inplace --blas=openblas",
        "run --build make.sh",
        "install -e . --install-option=--blas=openblas",
        "build . --install --out ../wheels -- --blas=openblas",
    ],
)
def test_a_checkouts_own_scripts_find_the_module(fresh, tmp_path, command):
    files = {"main.py": ANSWER, "make.sh": "cd $(dirname $0)\npython setup.py build_ext --inplace --blas=openblas\n"}
    root = samples.thing(tmp_path / "it's a thing", files, before=WITH_AN_ARGUMENT)
    before = sorted(root.rglob("*"))
    fresh.fusedops(*command.split(), cwd=root)
    assert (sorted(root.rglob("*")) == before) == command.startswith("build")
    assert fresh.output("-c", "import torch, main", cwd=root) == "42"


OLD_CMAKE = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.12)
project(made)
find_package(Python COMPONENTS Development.Module REQUIRED)
find_package(CUDA REQUIRED)
include_directories(${Python_INCLUDE_DIRS})
add_compile_definitions(TORCH_EXTENSION_NAME=made)
cuda_add_library(made MODULE src/module.cpp src/kernel.cu)
set_target_properties(made PROPERTIES PREFIX "")
""",
    "setup.py": "import subprocess\nsubprocess.check_call('cmake . && cmake --build .', shell=True)",
}


def test_a_setup_py_that_runs_cmakes_old_findcuda(fresh, tmp_path):
    root = samples.write(tmp_path / "made", {**samples.SOURCES, **OLD_CMAKE})
    assert "compiling kernel.cu" in fresh.fusedops("run", "--build", "setup.py", cwd=root)
    assert binaries.read(root / "made.so").machine_code == ["8.0"]
    assert fresh.output("-c", "import made; print(made.answer())", cwd=root) == "42"


def test_setup_py_install_builds_again_for_another_gpu(fresh, tmp_path):
    root = samples.thing(tmp_path / "thing", more='install_requires=["torch==1.0"]')
    for gpu in ("8.0", "9.0"):
        fresh.fusedops("run", "--build", "setup.py", "install", cwd=root, TORCH_CUDA_ARCH_LIST=gpu)
        code = "import torch, thing._C; from fusedops.prebuilt.binaries import read; print(*read(thing._C.__file__)[1])"
        assert fresh.output("-c", code) == gpu
    assert fresh.output("-c", TORCH_IS_THE_SAME) == torch.__file__


DOWNLOADS = """
from setuptools.command.bdist_wheel import bdist_wheel
import shutil

class Download(bdist_wheel):
    def run(self):
        if os.getenv("THING_FORCE_BUILD", "FALSE") == "TRUE":
            return super().run()
        os.makedirs(self.dist_dir, exist_ok=True)
        shutil.copy(os.environ["PREBUILT"], self.dist_dir)
"""


@pytest.mark.parametrize("prebuilt", ["works", "does not load", "is missing"])
def test_its_own_prebuilt_wheel_comes_first(fresh, tmp_path, prebuilt):
    setup = samples.setup_py(DOWNLOADS).replace("cmdclass={", 'cmdclass={"bdist_wheel": Download, ')
    root = samples.thing(tmp_path / "thing", {"setup.py": setup})
    module = {"thing/_C.py": "def answer(): return 1"} if prebuilt == "works" else {"thing/_C.so": "not a module"}
    made = wheel(tmp_path / "site", "thing", "1.0", files={"thing/__init__.py": "", **module})
    output = fresh.fusedops("install", root, PREBUILT=made if prebuilt != "is missing" else tmp_path / "absent")
    assert ("compiling" in output) == (prebuilt != "works")
    assert fresh.output("-c", ANSWER) == ("1" if prebuilt == "works" else "42")


def test_the_tutorials_extension(fresh, tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    samples.write(shutil.copytree(docs / "example", tmp_path / "docs" / "example"), {})  # So that it is built afresh.
    shown = (docs / "tutorial.md").read_text("utf-8").partition("$ fusedops install ")[2].partition("```")[0]
    target, *lines, check = shown.splitlines()
    lines.remove("    getting the toolchain")  # Only a machine's first build says so.
    # The build's lines are relayed, so they have no fixed place among pip's.
    assert set(lines) <= set(fresh.fusedops("install", target, cwd=tmp_path).splitlines())
    fresh.output(*shlex.split(check)[2:])


def test_a_failure_comes_last_and_installs_nothing(fresh, tmp_path):
    root = samples.thing(tmp_path / "thing", {"src/kernel.cu": "__global__ void fill() {}"})
    assert "which neither its own sources nor this torch define" in fresh.failure("install", root).splitlines()[-1]
    assert installed(fresh) == []


def test_torch_and_its_companions_stay(fresh, tmp_path):
    index, version = tmp_path / "index", torch.__version__.partition("+")[0]
    native = f"py3-none-linux_{platform.machine()}"
    wheel(index, "torch", "99")
    for release, pin in (("1", "torch==0.1"), ("2", f"torch=={version}"), ("3", "torch==99")):
        wheel(index, "torchtext", release, [pin])
        wheel(index, "compiled", release, [pin], native)
        wheel(index, "modern", release, ["torch>=99" if release == "3" else "torch"])
    wheel(index, "old", "1", ["torch<1", "torchtext==1"])
    wanted = "torch", "compiled", "modern", "old"
    output = fresh.fusedops("install", "--no-index", "-f", index, "--upgrade", "--force-reinstall", *wanted)
    assert installed(fresh) == ["compiled-2", "modern-2", "old-1", "torchtext-2"]
    assert "dropped old's pin torchtext==1, for the torchtext that fits your torch" in output
    assert "Ignoring" not in output
    assert fresh.output("-c", TORCH_IS_THE_SAME) == torch.__file__


def test_the_nearest_version_is_named_for_a_pin_that_cannot_be_had(fresh, tmp_path):
    index = tmp_path / "index"
    for name in ("tensorflow", "source"):
        wheel(index, name, "1.0", tag="cp27-none-any")
        for version in ("0.5", "1.5rc1", "2.0", "3.0"):
            wheel(index, name, version)
    with tarfile.open(index / "source-1.0.tar.gz", "w:gz") as archive:
        archive.add(repositories.write(tmp_path / "source", {"setup.py": "print 'old'"}), "source-1.0")
    for name, lack in (("tensorflow", "cannot be had"), ("source", "has no wheel")):
        output = fresh.failure("install", "--no-index", "-f", index, f"{name}==1.0")
        assert f"{name}==1.0 {lack} for Python 3.{sys.version_info[1]}. The nearest" in output
        assert f"is {name}==2.0." in output
        assert ("leave out the lines of TensorFlow" in output) == (name == "tensorflow")


def test_the_users_pip_settings_do_not_reach_our_own_tools(fresh, tmp_path):
    root = repositories.write(tmp_path / "plain", {"setup.py": "import setuptools; setuptools.setup(name='plain')"})
    (tmp_path / "pip.conf").write_text("[global]\nrequire-virtualenv = true\n[install]\nuser = true\n")
    variables = {"PIP_USER": 1, "PIP_REQUIRE_VIRTUALENV": 1, "PIP_CONFIG_FILE": tmp_path / "pip.conf"}
    fresh.fusedops("install", "--no-user", root, FUSEDOPS_CACHE=tmp_path / "cache", **variables)
    assert installed(fresh) == ["plain-0.0.0"]
    assert not list(tmp_path.glob("cache/toolchain*"))


def test_a_plain_run_names_install(fresh, tmp_path):
    root = repositories.write(tmp_path / "a b", {"setup.py": "raise ImportError(\"No module named 'torch'\")"})
    command = "run", "-m", "pip", "install", "--no-build-isolation", root
    assert fresh.failure(*command).endswith(f"fusedops install --no-build-isolation '{root}'\n")
    (root / "setup.py").write_text("raise KeyError")
    assert "fusedops install" not in fresh.failure(*command)


ON_A_LATER_GPU = """
import torch
torch.cuda.device_count, torch.cuda.get_device_capability = lambda: 1, lambda index: (9, 0)
import thing._C
for call, _ in torch.cuda._queued_calls:
    if call.__module__.startswith(("_thing", "fusedops")):
        call()
"""


def test_a_module_for_another_gpu_or_torch_is_named_with_its_cure(fresh, tmp_path):
    files = {"src/kernel.cu": "#include <c10/util/Exception.h>\n" + samples.KERNEL + "void f() { TORCH_CHECK(false); }"}
    root = samples.thing(tmp_path / "thing", files)
    fresh.fusedops("install", root)
    cure = f"fusedops install --force-reinstall --no-deps {root}"
    warnings = fresh.fusedops("run", "-c", ON_A_LATER_GPU)
    assert (
        warnings.count("has code for the GPUs 8.0, and this one is 9.0") == warnings.count(cure) == 2
    )  # And the guard.

    (module,) = fresh.site.glob("thing/*.so")
    module.write_bytes(module.read_bytes().replace(b"torchCheckFail", b"torchCheckGone"))
    for code in (ANSWER, f"import torch; torch.ops.load_library({str(module)!r})"):
        error = fresh.failure("run", "-c", code)
        assert "undefined symbol" in error
        assert f"It belongs to the package thing. For this torch and GPU, run: {cure}" in error
    report = fresh.failure("doctor")
    assert "thing does not fit this torch" in report
    assert f"    {cure}\n" in report
