"""Adds a family to a copy of the package, by following docs/extending.md."""

import json
import re
import shutil
import textwrap
from pathlib import Path

import fusedops
from tests.helpers import RUN, needs_torch, output_of, python

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = """
import sys, pytest, torch, fusedops
sys.path.append(sys.argv[1])
from tests import host
from tests.host import graphs
device = sys.argv[2]
if device == "cpu":
    host.Machine(host.build()).install(pytest.MonkeyPatch())
    graphs.install(pytest.MonkeyPatch())
from fusedops.networks.families.toy.plain import ToyNetwork
network, x = ToyNetwork(8).to(device), torch.randn(4, 8, device=device)
def results():
    y = network(x)
    return [y, *torch.autograd.grad(y.square().sum(), list(network.parameters()))]
with fusedops.as_written():
    want = results()
for _ in range(4):
    torch.testing.assert_close(results(), want, rtol=1e-4, atol=1e-3)
"""


@needs_torch(2, 3)
def test_the_toy_family_is_recognised_fused_checked_and_replayed(tmp_path, kernel_device):
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    plain, steps, table, line = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", page, re.DOTALL))
    shutil.copytree(Path(fusedops.__file__).parent, tmp_path / "fusedops")
    folder = tmp_path / re.search(r"Make the folder `(.*?)`", page).group(1)
    folder.mkdir()
    for name, text in {"__init__": "", "plain": plain, "steps": steps, "table": table}.items():
        (folder / f"{name}.py").write_text(text)
    index = folder.with_name("__init__.py")
    index.write_text(index.read_text().replace("SIGNS = {\n", f"SIGNS = {{\n{line}"))
    here = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path)}

    (folder / "table.py").write_text(re.sub(r'"\w{16}": PLAIN', "", table))
    report = json.loads(output_of("-m", "fusedops", "scan", folder, "--json", **here))
    assert [entry["digest"] for entry in report["networks"]] == re.findall(r'"(\w{16})": PLAIN', table)
    (folder / "table.py").write_text(table)

    result = python(*RUN, "-c", PROGRAM, ROOT, kernel_device.type, **here, FUSEDOPS_LOG="1", FUSEDOPS_CHECKS="1")
    assert result.returncode == 0, result.stderr
    for words in ("is fused with its neighbours", "has a fused form that agrees", "is replayed as a CUDA graph"):
        assert words in result.stderr
    assert "stopped accelerating" not in result.stderr
