"""Each check of the audit, failed by a real wheel that was spoiled in that one way."""

import os
import random
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from ci import audit, environments
from fusedops.toolchain import compilers, targets
from fusedops.toolchain.lines import LINES

BUILT = Path(os.environ.get("FUSEDOPS_TEST_WHEEL", ""))
TARGET = targets.Target(LINES["cu121"], "linux-x86_64")

pytestmark = pytest.mark.skipif("_cu121-" not in BUILT.name, reason="needs the cu121 wheel from ci/run_tests.py")


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(BUILT) as archive:
        archive.extractall(tmp_path / "unpacked")
    return audit.Wheel(BUILT, tmp_path / "unpacked", TARGET)


def problems(wheel, name=BUILT.name, target=TARGET):
    path = wheel.folder.with_name(name)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in wheel.files:
            archive.write(wheel.folder / file, file)
    return "\n".join(audit.audit(path, target))


def edit(wheel, pattern, old, new):
    (path,) = wheel.folder.glob(pattern)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_real_wheel_passes(wheel):
    assert problems(wheel) == ""


def test_name_and_tags(wheel):
    found = problems(wheel, BUILT.name.replace("cu121", "cu128").replace("cp37", "cp310"))
    assert "it is called fusedops-cu128" in found
    assert "it is tagged cp310-abi3" in found
    assert "not py3-none-any" in problems(wheel, target=None)


def test_metadata(wheel):
    edit(wheel, "*.dist-info/METADATA", "Requires-Dist: torch", "Requires-Dist: torch==2.1")
    edit(wheel, "*.dist-info/METADATA", "Description-Content-Type: text/markdown\n", "")
    found = problems(wheel)
    assert "not just torch" in found
    assert "twine check failed" in found


def test_missing_binary_and_vendored_library(wheel):
    (wheel.folder / "fusedops.libs").mkdir()
    wheel.module.rename(wheel.folder / "fusedops.libs" / "libcudart.so.12")
    found = problems(wheel)
    assert "fusedops/_C.abi3.so is missing" in found
    assert "fusedops.libs/libcudart.so.12 does not belong" in found


def test_size(wheel):
    (wheel.folder / "fusedops" / "ballast.py").write_bytes(random.Random(0).randbytes(25_000_000))
    assert "over the limit of 25000000" in problems(wheel)


def test_architectures_come_from_the_binary_and_not_the_record(wheel):
    target = TARGET._replace(line=TARGET.line._replace(architectures="5.0 6.0 7.0 7.5 8.0 8.6 8.9+PTX"))
    edit(wheel, "fusedops/_build.json", "9.0", "8.9")
    found = problems(wheel, target=target)
    assert "it has machine code for" in found
    assert "it has PTX for {'90'" in found
    assert "_build.json" not in found


def test_record(wheel):
    edit(wheel, "fusedops/_build.json", "12.1.", "12.4.")
    assert "_build.json does not describe CUDA 12.1" in problems(wheel)


def test_libraries_and_rpath(wheel):
    for change in (["--add-needed", "libtorch.so"], ["--add-needed", "libcudart.so.12"], ["--set-rpath", "/opt/x"]):
        subprocess.run(["patchelf", *change, wheel.module], check=True)
    assert set(problems(wheel).splitlines()) >= {
        "it links libtorch.so",
        "it links libcudart.so.12",
        "it has the RPATH /opt/x",
    }


def test_exports_and_abi3(wheel):
    source = "void PyUnicode_New(void); void PyInit__C(void) { PyUnicode_New(); } void leaked(void) {}"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", wheel.module], input=source.encode(), check=True)
    found = problems(wheel)
    assert "leaked" in found
    assert "abi3audit failed" in found


def test_glibc_floor_and_processor(wheel):
    older = TARGET._replace(line=TARGET.line._replace(glibc={"aarch64": "2.5"}), platform="linux-aarch64")
    found = problems(wheel, target=older)
    assert "above the floor of 2.5" in found
    assert "built for x86_64, not aarch64" in found


def test_it_loads_under_the_oldest_glibc(wheel):
    libraries = next(Path(compilers.prepare(TARGET)["CUDA_HOME"]).glob("*/sysroot/lib64"))
    original = environments.interpreter("oldest")
    python, home = shutil.copy(original, wheel.folder.parent), original.parents[1]
    subprocess.run(["patchelf", "--set-interpreter", libraries / "ld-linux-x86-64.so.2", python], check=True)
    variables = {"PYTHONHOME": str(home), "LD_LIBRARY_PATH": f"{libraries}:{home / 'lib'}"}
    code = "import os, fusedops._C as C; print(os.confstr('CS_GNU_LIBC_VERSION'), C.driver_version() >= 0)"
    output = subprocess.check_output([python, "-c", code], cwd=wheel.folder, env=variables, text=True)
    assert output.split() == ["glibc", TARGET.glibc, "True"]


def test_a_windows_module_is_read_too(tmp_path):
    import setuptools

    (tmp_path / "fusedops").mkdir()
    (tmp_path / "fusedops" / "_C.pyd").write_bytes(Path(setuptools.__file__).with_name("cli-32.exe").read_bytes())
    windows = TARGET._replace(platform="windows-x64")
    found = list(audit.check_linkage(audit.Wheel(BUILT, tmp_path, windows), windows))
    assert found == [
        "it is built for i386, not x64",
        "it links vcruntime140.dll",
        "it exports nothing, not just PyInit__C",
    ]
