"""Which requests to compile are found in a file, with torch's real loaders."""

import json
import subprocess
import sys

import pytest

from fusedops.builder.environment import IN_TARGET

IMPORT = "from torch.utils.cpp_extension import load\n"
FILES = {
    "at the top": "import not_installed\nload('op', ['op.cu'])\nopen('trained', 'w')",
    "in a function": "def get(): return load(name(), ['op.cu'])\ndef name(): return 'op'",
    "through an argument": "def get(name): return load(name, ['op.cu'])\nop = get('op')\nopen('trained', 'w')",
}


@pytest.mark.parametrize("where", FILES)
def test_a_file_runs_as_far_as_its_request(where, tmp_path):
    file, out = tmp_path / "ops.py", tmp_path / "found.json"
    file.write_text(IMPORT + FILES[where])
    subprocess.run([sys.executable, *map(str, [IN_TARGET, "discover", tmp_path, file, out])], cwd=tmp_path, check=True)
    assert [entry["arguments"] for entry in json.loads(out.read_text())] == [{"name": "op", "sources": ["op.cu"]}]
    assert not (tmp_path / "trained").exists()
