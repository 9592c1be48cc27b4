"""The Windows module under Wine launches what the Linux one does. Both are linked with recorder.cpp."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from buildsys import OBJECTS, ROOT
from ci import device_code
from ci.windows import convert, tools, wine
from fusedops import _build_info
from fusedops.toolchain import ccache, compilers, targets
from fusedops.toolchain.lines import LINES
from tests.helpers import output_of
from tests.windows import padding

HERE = Path(__file__).parent
WINDOWS = Path(os.environ.get("FUSEDOPS_TEST_WINDOWS", ""))
pytestmark = pytest.mark.skipif(not WINDOWS.name, reason="run by ci/run_windows_tests.py")


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder, line = tmp_path_factory.mktemp("modules"), LINES[_build_info.read().line]
    variables = compilers.prepare(targets.native_target(line))
    subprocess.run([variables["CXX"], "-fPIC", "-c", HERE / "recorder.cpp"], cwd=folder, check=True)
    subprocess.run(["ar", "r", "libcudart_static.a", "recorder.o"], cwd=folder, check=True)
    variables.update({"LDFLAGS": f"-L{folder}", OBJECTS: ccache.objects_folder()})
    sources = shutil.copytree(ROOT, folder / "sources", ignore=shutil.ignore_patterns(".*", "build", "wheelhouse"))
    output_of("setup.py", "build_ext", "--build-lib", folder, cwd=sources, **variables)
    command = [tools.gnu("gcc"), "-shared", "-static", "-fno-exceptions", HERE / "recorder.cpp", "-o", convert.RUNTIME]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "fusedops/_C.abi3.so", Path(shutil.copy(WINDOWS / "Lib/site-packages/fusedops/_C.pyd", folder))


def launches(module, folder, *arguments):
    folder.mkdir()
    if module.suffix == ".pyd":
        paths = map(wine.windows_path, [HERE / "launching.py", module])
        wine.output_of(WINDOWS / "Scripts/python.exe", *paths, *arguments, cwd=folder)
    else:
        subprocess.run([sys.executable, HERE / "launching.py", module, *arguments], cwd=folder, check=True)
    return [line.split() for line in (folder / "launches").read_text().splitlines()]


def test_the_device_code_is_the_same(modules):
    linux, windows = (device_code.fat_binaries(module.read_bytes()) for module in modules)
    assert len(linux) == len(list(ROOT.glob("csrc/*/*.cu")))
    assert linux == windows


def test_ops_make_the_same_launches(modules, tmp_path):
    linux, windows = (launches(module, tmp_path / module.suffix[1:], "ops") for module in modules)
    assert len({launch[0] for launch in linux}) > 50
    assert [launch[:-1] for launch in linux] == [launch[:-1] for launch in windows]


def test_the_same_calls_give_the_same_arguments(modules, tmp_path):
    def without_padding(name, *fields):
        return name, *fields[:-1], bytes(itertools.compress(bytes.fromhex(fields[-1]), masks[name]))

    line = LINES[_build_info.read().line]
    masks = padding.member_masks(line, tmp_path)
    ptx = subprocess.check_output([compilers.cuobjdump(line), "-ptx", modules[0]], text=True)
    sizes = {name: int(size) for name, size in re.findall(r"\.b8 (\w+)_param_0\[(\d+)\]", ptx)}
    assert {name: len(masks[name]) for name in sizes} == sizes
    assert all(sum(masks[name]) > 0.6 * size for name, size in sizes.items())
    launches(modules[0], tmp_path / "first", "ops")
    linux, windows = (launches(module, tmp_path / module.suffix[1:], "again", "../first/calls") for module in modules)
    assert len(linux) == len(windows) > 500
    for first, second in zip(linux, windows, strict=True):
        assert without_padding(*first) == without_padding(*second)
