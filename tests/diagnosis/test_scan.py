import json
import os
import subprocess
import sys

import pytest

from fusedops import cli
from fusedops.diagnosis import files
from fusedops.diagnosis.survey import survey
from tests import repositories
from tests.helpers import needs_libraries, python

FILES = {
    "torch_utils/ops/bias_act.py": """
        names = ["bias_act.cpp", "bias_act.cu"]
        plugin = custom_ops.get_plugin("bias_act_plugin", sources=[os.path.join(here, name) for name in names])
    """,
    "render.py": """
        import torch.utils.cpp_extension as ext
        ext.load(name="rasterizer", sources=["rasterize.cu"])
        torch.load("fused"), Adam(betas=(0, 0.9))
    """,
    "python2.py": "print 'get_plugin'",
    ".venv/other.py": "get_plugin('hidden', ['hidden.cu'])",
}


@pytest.fixture
def scan(tmp_path, capsys, known_sources):
    repositories.make(tmp_path, FILES)

    def scan():
        status = cli.main(["scan", str(tmp_path)])
        return status, [" ".join(line.split()).replace("\\", "/") for line in capsys.readouterr().out.splitlines()]

    return scan


def test_each_extension_and_repair_is_listed(scan):
    status, lines = scan()
    assert status == 0
    assert lines[0].startswith("Skipped python2.py")
    assert lines[1:7] == [
        "Extensions:",
        "not served rasterizer render.py:3",
        "Build it with `fusedops build DIR --install`, or start the program with `fusedops run --build`.",
        "served fused op/__init__.py:7",
        "served bias_act_plugin torch_utils/ops/bias_act.py:3",
        "No known network is defined.",
    ]
    assert lines[7:] == ["Repairs:", "adam-betas applies", "No removed name is used.", "Every import is installed."]


def test_only_a_modified_extension_of_ours_fails(scan, tmp_path, monkeypatch):
    (tmp_path / "op" / "fused_bias_act.cpp").write_text("int changed;")
    status, lines = scan()
    assert status == 1
    assert "MODIFIED fused op/__init__.py:7" in lines
    assert any("fused_bias_act.cpp differs" in line for line in lines)
    monkeypatch.setenv("FUSEDOPS_TRUST", "fused")
    assert scan()[0] == 0


def test_none_of_the_checkouts_code_runs(tmp_path):
    trap = "open('ran', 'w')"
    repositories.make(tmp_path, {**FILES, "numpy.py": trap, "ast.py": trap, "register.py": trap})
    result = python("-m", "fusedops", "scan", ".", cwd=tmp_path, FUSEDOPS_TRUST="fused")
    assert "adam-betas" in result.stdout
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        cli.main(["scan", "nowhere"])
    assert "nowhere is not a folder" in capsys.readouterr().err


@pytest.fixture
def report(tmp_path, capsys, known_sources):
    def report(more):
        repositories.write(tmp_path, more)
        assert cli.main(["scan", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def test_imports_that_are_not_installed_have_their_pip_names(report):
    code = (
        "import os, torch, mine, amp_C\nimport pywt\ntry:\n import made_up.sub\nexcept ImportError:\n import nvdiffrast"
    )
    found = report({"a/go.py": code, "b/mine.py": ""})["missing_imports"]
    assert [tuple(entry.values()) for entry in found] == [
        ("made_up", "made-up", True, "a/go.py", 4, True),
        ("nvdiffrast", None, False, "a/go.py", 6, True),
        ("pywt", "PyWavelets", False, "a/go.py", 2, False),
    ]


@needs_libraries
def test_removed_names_are_listed_whether_or_not_they_are_repaired(report, monkeypatch):
    code = """\
        import numpy as np, scipy.linalg
        from PIL import Image
        from torchvision.transforms.functional_tensor import rgb_to_grayscale
        np.float, np.float32, Image.ANTIALIAS
        scipy.linalg.sqrtm(a, disp=False), np.linalg.solve(a, a)
        np.find_common_type, a.tostring()
    """
    monkeypatch.setenv("FUSEDOPS_NO_REPAIRS", "pillow-names")
    assert [
        (entry["line"], entry["name"], entry["repaired"]) for entry in report({"go.py": code})["removed_names"]
    ] == [
        (3, "torchvision.transforms.functional_tensor", True),
        (4, "PIL.Image.ANTIALIAS", False),
        (4, "numpy.float", True),
        (5, "scipy.linalg.sqrtm(disp=)", True),
        (6, "numpy.find_common_type", False),
        (6, "numpy.ndarray.tostring", False),
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_linked_folders_are_followed_once(report, tmp_path, tmp_path_factory):
    (tmp_path / "op").symlink_to(repositories.make(tmp_path_factory.mktemp("elsewhere")) / "op")
    (tmp_path / "same").symlink_to("op")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "dangling.py").symlink_to("nowhere")
    found = report({})
    assert [(entry["name"], entry["status"]) for entry in found["extensions"]] == [("fused", "served")]
    assert [entry["file"] for entry in found["skipped"]] == ["dangling.py"]


def test_an_unreadable_folder_and_a_huge_file_are_reported(report, monkeypatch):
    def scandir(path, real=os.scandir):  # Permissions do not stop root.
        if os.path.basename(path) == "op":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert report({"op/__init__.py": "", "huge.py": "#" * (files.MOST_BYTES + 1)})["skipped"] == [
        {"file": "huge.py", "reason": "it has 2,000,001 bytes, and the limit is 2,000,000"},
        {"file": "op", "reason": "Permission denied"},
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_names_are_escaped(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9\n\xc3\xa9.py")).write_text("import made_up")
    result = python("-m", "fusedops", "scan", tmp_path, PYTHONIOENCODING="ascii:strict", PYTHONUTF8=1)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("caf\\udce9\\n\\xe9.py:1\n")


def test_a_closed_pipe_is_quiet(tmp_path):
    command = [sys.executable, "-m", "fusedops", "scan", str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_local_name_is_never_taken_for_a_package(tmp_path):
    files = {".git/HEAD": "", "own_tools/a.py": "", "part/main.py": "import own_tools, utils, _plotly_utils"}
    missing = survey(repositories.write(tmp_path, files) / "part")["missing_imports"]
    assert [(entry["module"], entry["pip"]) for entry in missing] == [("_plotly_utils", None), ("utils", None)]


def test_torchs_remarks_on_cuda_are_left_out(tmp_path):
    (tmp_path / "build.py").write_text("import torch.utils.cpp_extension")
    result = python("-m", "fusedops", "scan", tmp_path, "--json", CUDA_HOME=tmp_path)
    assert (json.loads(result.stdout)["extensions"], result.stderr) == ([], "")
