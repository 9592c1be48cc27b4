"""The build as a user drives it, with the real cu121 toolchain wherever a compiler is needed."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from buildsys import ROOT, found_torch, long_description, version
from ci import environments
from fusedops.toolchain import cache, compilers, conda, debian, targets, toolkit
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES
from tests import repositories
from tests.helpers import output_of, python

BUILD = ("-m", "build", "--no-isolation")


@pytest.fixture
def pinned(monkeypatch):
    variables = compilers.prepare(targets.native_target(LINES["cu121"]))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my résearch $HOME"
    for name in ("buildsys", "ci", "csrc", "fusedops"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_a_working_toolkit(pinned, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    found = toolkit.find_working()
    assert (found.line, found.version) == ("cu121", "12.1.105")
    assert found.targets == (["5.0", "6.0", "7.0", "7.5", "8.0", "8.6", "9.0"], ["9.0"])


def test_no_nvcc(monkeypatch, tmp_path):
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolkit, "DEFAULT_HOME", tmp_path)
    with pytest.raises(BuildError, match=r"nvcc was not found on PATH.*\n.*build_wheel\.py.*FUSEDOPS_PURE=1"):
        toolkit.find_working()


def test_a_gcc_that_nvcc_rejects(pinned, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-U__GNUC__ -D__GNUC__=99")
    with pytest.raises(BuildError, match=r"rejects the host compiler .*unsupported GNU version.*\n.*CXX=g\+\+-12"):
        toolkit.find_working()


def test_a_missing_header(pinned, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    shutil.copy(os.path.join(pinned["CUDA_HOME"], "bin", "nvcc"), tmp_path / "bin")  # Alone, it finds no headers.
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CPATH", "")
    with pytest.raises(BuildError, match=r"cannot find the header cuda_runtime\.h\.\n.*cuda-cudart-dev"):
        toolkit.find_working()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CUDA_HOME": "/nowhere"}, "nvcc was not found in /nowhere"),
        ({"TORCH_CUDA_ARCH_LIST": "12.0"}, "asks for 12.0"),
    ],
)
def test_a_bad_setup_gives_one_message_and_no_wheel(pinned, checkout, variables, message):
    result = python(*BUILD, "--wheel", cwd=checkout, **variables)
    assert result.returncode != 0
    assert (result.stdout + result.stderr).count(message) == 1
    assert "Traceback" not in result.stdout + result.stderr
    assert not list(checkout.glob("dist/*"))


def test_the_pure_wheel_and_the_sdist_need_no_toolkit(checkout):
    output_of(*BUILD, cwd=checkout, FUSEDOPS_PURE=1, CUDA_HOME="/nowhere")
    with zipfile.ZipFile(checkout / "dist" / f"fusedops-{version()}-py3-none-any.whl") as wheel:
        assert "fusedops/dropin/startup/sitecustomize.py" in wheel.namelist()
    with tarfile.open(checkout / "dist" / f"fusedops-{version()}.tar.gz") as sdist:
        assert f"fusedops-{version()}/csrc/exports.map" in sdist.getnames()


def test_an_awkward_folder_and_another_torch_give_the_same_bytes(pinned, checkout, tmp_path):
    # The kernels are what takes the time, and the binding links without them.
    for source in checkout.glob("csrc/*/*.cu"):
        if source.parent.name != "platform":
            source.unlink()
    plain = shutil.copytree(checkout, tmp_path / "plain")
    wheels = []
    for folder, cuda in ((checkout, "99.0"), (plain, None)):
        script = f"import runpy, torch; torch.version.cuda = {cuda!r}; runpy.run_path('setup.py', run_name='__main__')"
        output_of("-c", script, "bdist_wheel", cwd=folder, TORCH_CUDA_ARCH_LIST="7.5,Hopper", SOURCE_DATE_EPOCH=10**9)
        wheels += folder.glob(f"dist/fusedops_cu121-{version()}-cp37-abi3-linux_*.whl")
    assert wheels[0].read_bytes() == wheels[1].read_bytes()
    with zipfile.ZipFile(wheels[0]) as wheel:
        assert b'"machine_code": ["7.5", "9.0"], "ptx": ["9.0"]' in wheel.read("fusedops/_build.json")
        assert b"libtorch" not in wheel.read("fusedops/_C.abi3.so")


def test_no_kernel_is_in_an_anonymous_namespace():
    """nvcc names those after the file's absolute path, so that builds in two folders would differ."""
    assert [path.name for path in ROOT.glob("csrc/**/*.cu*") if "namespace {" in path.read_text()] == []


def test_windows_is_told_how_its_wheels_are_built(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(targets.platform, "machine", lambda: "AMD64")
    for start in (toolkit.find_working, lambda: targets.native_target(LINES["cu121"])):
        with pytest.raises(BuildError, match="--platform windows-x64"):
            start()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("cu128 --platform macos", "only cross build"), ("cu121 --platform Windows-X64 --install", "--install")],
)
def test_a_platform_that_cannot_be_built_is_refused(arguments, message):
    assert message in python(ROOT / "ci" / "build_wheel.py", *arguments.split()).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("gpus", "cuda", "platform", "line"),
    [
        ([], None, "linux-x86_64", "cu121"),
        (["8.9", "9.0a"], "13.0", "linux-x86_64", "cu121"),
        (["7.5"], "12.0", "linux-x86_64", "cu121"),
        (["7.5"], "11.4", "linux-x86_64", "cu118"),
        (["8.6", "12.0"], "12.8", "linux-x86_64", "cu128"),
        (["9.0"], "12.4", "linux-aarch64", "cu128"),
    ],
)
def test_the_line_that_is_built_unless_one_is_named(gpus, cuda, platform, line):
    assert targets.line_for(gpus, cuda, platform).name == line


def test_the_readme_links_to_the_release_on_pypi(monkeypatch):
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://example.org")
    monkeypatch.setenv("GITHUB_REPOSITORY", "lab/ops")
    links = re.findall(r"\]\((.*?)\)", long_description())
    assert f"https://example.org/lab/ops/blob/v{version()}/docs/install.md" in links
    assert all(link.startswith("https://") for link in links)


@pytest.mark.parametrize(("found", "is_enough"), [("2.3.1", False), ("2.11.0+cu130", True)])
def test_an_isolated_build_takes_the_users_torch(found, is_enough, tmp_path, monkeypatch):
    site = tmp_path / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    (site / f"torch-{found}.dist-info").mkdir(parents=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path))
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setattr(sys, "path", [])
    assert found_torch.requirements() == ([] if is_enough else list(found_torch.PINNED))
    found_torch.make_importable()
    assert sys.path == [str(site)] * is_enough


def test_debians_package_is_checked_and_laid_out_as_a_toolkit(tmp_path, monkeypatch):
    repositories.write(tmp_path / "data", {"usr/include/crt/x.h": "x", "usr/bin/ptxas": "", "usr/bin/other": ""})
    repositories.write(tmp_path, {"debian-binary": "odd"})
    subprocess.run(["tar", "cJf", "../data.tar.xz", "."], cwd=tmp_path / "data", check=True)
    package = tmp_path / "pool/tiny.deb"
    package.parent.mkdir(parents=True)
    subprocess.run(["ar", "r", package, "debian-binary", "data.tar.xz"], cwd=tmp_path, check=True)
    monkeypatch.setenv("FUSEDOPS_DEBIAN_MIRROR", tmp_path.as_uri() + "/")
    monkeypatch.setattr(debian, "PACKAGES", {"pool/tiny.deb": "0" * 64})
    with pytest.raises(BuildError, match="expected checksum"):
        debian.install_cuda(tmp_path / "refused")
    debian.PACKAGES["pool/tiny.deb"] = hashlib.sha256(package.read_bytes()).hexdigest()
    debian.install_cuda(tmp_path / "cuda")
    files = sorted(str(path.relative_to(tmp_path / "cuda")) for path in tmp_path.glob("cuda/**/*") if path.is_file())
    assert files == ["bin/nvcc.profile", "bin/ptxas", "include/crt/x.h"]


def test_a_borrowed_path_stays_text(tmp_path):
    lender = tmp_path / "it's\nimport os; os._exit(3) é"
    (lender / "lib" / "python3" / "site-packages").mkdir(parents=True)
    (lender / "lib" / "python3" / "site-packages" / "lent.py").touch()
    environments.make_venv(tmp_path / "venv", environments.interpreter("current"), [lender])
    assert subprocess.run([environments.python_of(tmp_path / "venv"), "-c", "import lent"], check=False).returncode == 0


def test_a_failed_download_is_tried_three_times(tmp_path, monkeypatch):
    attempts = []

    def failing(*command, **options):
        attempts.append(command)
        raise SystemExit("no network")

    monkeypatch.setattr(conda, "cached", lambda *_: tmp_path)
    monkeypatch.setattr(conda, "run", failing)
    monkeypatch.setattr(conda, "_settings", lambda _: {})
    with pytest.raises(SystemExit, match="no network"):
        conda.install_packages(tmp_path / "prefix", ["gxx"])
    assert len(attempts) == 3


def test_an_interrupted_setup_starts_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE", str(tmp_path))

    def interrupted(folder):
        (folder / "half").mkdir(parents=True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("tool", 1, interrupted)
    folder = cache.cached("tool", 1, lambda folder: folder.mkdir())
    assert not (folder / "half").exists()
    assert cache.cached("tool", 1, interrupted) == folder


def test_an_edit_recompiles_only_the_files_that_it_reaches(checkout, pinned, tmp_path):
    def compiled():
        log.write_text("")
        variables = {"FUSEDOPS_OBJECTS": tmp_path / "objects", "CCACHE_STATSLOG": log, "TORCH_CUDA_ARCH_LIST": "8.0"}
        output_of("setup.py", "build_ext", cwd=checkout, **variables)
        return sorted(re.findall(r"(?m)^# .*/(.+)\ncache_miss", log.read_text()))

    log = tmp_path / "log"
    for source in [*checkout.glob("csrc/*/*.cu"), *checkout.glob("csrc/**/*.cpp")]:
        source.unlink()
    (checkout / "csrc/platform/one.cu").write_text('#include "platform/one.cuh"\n__global__ void one() { edited(); }')
    (checkout / "csrc/platform/two.cu").write_text("__global__ void two() {}")
    for code in ("", "__syncthreads();"):  # The host's preprocessor does not see that edit.
        header = f"__device__ void edited() {{\n#ifdef __CUDA_ARCH__\n{code}\n#endif\n}}"
        (checkout / "csrc/platform/one.cuh").write_text(header)
        assert compiled() == (["one.cu"] if code else ["one.cu", "two.cu"])
    assert compiled() == []


def test_a_development_build_has_a_version_that_no_release_accepts(monkeypatch):
    release = version()
    monkeypatch.setenv("FUSEDOPS_DEVELOPMENT", "8.6 9.0+PTX")
    assert version() == f"{release}+dev.86.90.ptx"
