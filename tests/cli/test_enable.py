import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fusedops
from fusedops import cli
from fusedops.dropin import switch

LOADED = "import sys; print(*sorted(name for name in sys.modules if name.split('.')[0] in ('fusedops', 'torch')))"


@pytest.fixture
def run(tmp_path):
    """Runs the Python of a new environment, in which only fusedops is importable, and only if `installed`."""
    environment = tmp_path / "it's é env"
    venv.create(environment, symlinks=sys.platform != "win32")
    python = environment / ("Scripts" if sys.platform == "win32" else "bin") / "python"

    def run(*arguments, installed=True):
        path = str(Path(fusedops.__file__).parents[1]) if installed else ""
        variables = {**os.environ, "PYTHONPATH": path, "PYTHONUTF8": "1"}
        result = subprocess.run(
            [str(python), *arguments], env=variables, cwd=tmp_path, capture_output=True, encoding="utf-8", check=False
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    return run


def test_enable_and_disable(run):
    assert run("-c", LOADED) == ""
    for _ in range(2):
        assert "Enabled" in run("-m", "fusedops", "enable")
    parts = [
        "",
        "._log",
        "._settings",
        "._wrapping",
        ".dropin",
        ".dropin.apex_finder",
        ".dropin.imports",
        ".dropin.pickles",
    ]
    assert run("-c", LOADED).split() == [f"fusedops{part}" for part in parts]
    for _ in range(2):
        assert "Disabled" in run("-m", "fusedops", "disable")
    assert run("-c", LOADED) == ""


def test_the_hook_imports_almost_nothing(run):
    script = "import sys; print(*sys.modules)"
    before = set(run("-c", script).split())
    run("-m", "fusedops", "enable")
    added = set(run("-c", script).split()) - before  # Reading any .pth file loads a codec or the locale.
    assert {name.split(".")[0] for name in added} <= {"fusedops", "__future__", "_bootlocale", "_locale", "encodings"}


def test_it_is_harmless_once_uninstalled(run):
    run("-m", "fusedops", "enable")
    assert run("-c", LOADED, installed=False) == ""


def test_a_site_that_cannot_be_written_names_the_alternative(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(switch, "path", lambda user: tmp_path / "file" / "hook.pth")  # Stops root too.
    assert cli.main(["enable"]) == 1
    assert "fusedops run train.py" in capsys.readouterr().err


def test_several_at_once_all_succeed(run):
    with ThreadPoolExecutor(8) as pool:
        assert all("Enabled" in output for output in pool.map(lambda _: run("-m", "fusedops", "enable"), range(8)))


def test_it_writes_where_python_looks_when_sysconfig_names_another_folder(run, tmp_path):
    """Debian's system Python 3.9 does this."""
    script = f"import sysconfig, fusedops.cli; sysconfig.get_path = lambda name: {str(tmp_path)!r}\n"
    script += "fusedops.cli.main(['enable'])"
    assert "Enabled" in run("-c", script)
    assert "fusedops.dropin" in run("-c", LOADED)


def test_a_file_that_python_does_not_read_is_not_called_enabled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(switch, "path", lambda user: tmp_path / "hook.pth")
    assert cli.main(["enable"]) == 1
    assert "a new Python did not activate" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
