import pytest

from fusedops import cli
from tests import repositories
from tests.helpers import python

FILES = {
    "torch_utils/ops/bias_act.py": """
        names = ["bias_act.cpp", "bias_act.cu"]
        plugin = custom_ops.get_plugin("bias_act_plugin", sources=[os.path.join(here, name) for name in names])
    """,
    "render.py": """
        import torch.utils.cpp_extension as ext
        ext.load(name="rasterizer", sources=["rasterize.cu"])
        torch.load("fused"), np.int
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
    assert lines[1:6] == [
        "Extensions:",
        "not served rasterizer render.py:3",
        "served fused op/__init__.py:7",
        "served bias_act_plugin torch_utils/ops/bias_act.py:3",
        "Repairs:",
    ]
    assert [line.split()[0] for line in lines[6:]] == ["np-int"]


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
    assert "np-int" in result.stdout
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        cli.main(["scan", "nowhere"])
    assert "nowhere is not a folder" in capsys.readouterr().err
