"""Which code is taken for a known method, and the ways in which acceleration is switched on."""

import ast
import inspect
import json

import pytest

from fusedops.dropin import acceleration
from fusedops.networks import digests, plans
from fusedops.networks.families.stylegan2 import plain as stylegan2
from tests import repositories
from tests.helpers import RUN, python

SOURCE = inspect.getsource(stylegan2)
METHOD = "def forward(self, x, *, k=None):\n    return x[:, 1:, ...] * -2.0 + f(x[0], 'a', b'', key=True)\n"


def digest(text):
    return digests.digest(ast.parse(text).body[0])


def test_a_digest_is_the_same_on_every_python():
    assert digest(METHOD) == "feb855136ae37ed8"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("\n", "\r\n", True),
        (":\n", ':  # A comment.\n    """And a docstring."""\n', True),
        ("'a', b''", '"a",\n  b""', True),
        ("x, *", "x: int, *", True),
        ("2.0", "2", False),
        ("k=None", "k=0", False),
        ("1:", ":1", False),
        ("True", "None", False),
    ],
)
def test_only_the_meaning_counts(old, new, same):
    assert (digest(METHOD.replace(old, new)) == digest(METHOD)) == same


# Each defines the plain network's classes in its own way, and leaves them in `network`.
WAYS = {
    "import": "import network",
    "pickle": """
network = sys.modules["_imported_module_1"] = types.ModuleType("_imported_module_1")
source = open("network.py", encoding="utf-8-sig").read()
network.persistence = types.SimpleNamespace(_module_to_src_dict={network: source})
exec(source, vars(network))
""",
    "late": "import network, fusedops; fusedops.activate()",
}
PROGRAM = """
import json, sys, torch, types
{way}
G = network.Generator(network.MappingNetwork(16, 0, 16, 4, 1), network.SynthesisNetwork([8, 8], 16))
G(torch.randn(1, 16), None)
functions = {{name: getattr(kind, "forward", kind) for name, kind in vars(network).items()}}
print(json.dumps([name for name, function in functions.items() if hasattr(function, "__wrapped__")]))
"""
WRAPPED = {"modulated_conv2d", "MappingNetwork", "ToRGBLayer"}
WRAPPED |= {"DiscriminatorBlock", "Discriminator"}
WRAPPED |= {"SynthesisLayer", "SynthesisBlock", "SynthesisNetwork"}


def run(folder, way, source=SOURCE, **variables):
    (folder / "network.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    door = () if way == "late" else RUN
    result = python(*door, "-c", PROGRAM.format(way=WAYS[way]), cwd=folder, FUSEDOPS_QUIET="1", **variables)
    assert result.returncode == 0, result.stderr
    return set(json.loads(result.stdout)), [line for line in result.stderr.splitlines() if line.startswith("fusedops")]


@pytest.mark.parametrize("way", WAYS)
def test_the_drop_in_finds_a_network(tmp_path, way):
    assert run(tmp_path, way) == (WRAPPED, [])


def test_it_can_be_switched_off(tmp_path):
    assert run(tmp_path, "import", FUSEDOPS_ACCELERATE="0") == (set(), [])


def test_a_changed_method_is_left_alone_and_the_log_says_so(tmp_path):
    wrapped, log = run(
        tmp_path,
        "import",
        SOURCE.replace("pattern * self.noise_strength", "pattern"),
        FUSEDOPS_LOG="1",
    )
    assert wrapped == WRAPPED - {"SynthesisLayer"}
    differs = "runs as written: it differs from every version that fusedops knows."
    assert f"fusedops: SynthesisLayer.forward of network {differs}" in log
    assert f"fusedops: SynthesisBlock.forward of network runs as written: {plans.NOT_A_WHOLE_NETWORK}." in log


@pytest.mark.usefixtures("known_sources")
def test_a_changed_kernel_is_not_bypassed(tmp_path, monkeypatch):
    folder = repositories.make(tmp_path) / "torch_utils/ops"
    assert not acceleration.has_changed_kernels(folder)
    (folder / "bias_act.cu").write_text("int other;")
    assert acceleration.has_changed_kernels(folder)
    monkeypatch.setenv("FUSEDOPS_TRUST", "bias_act_plugin")
    assert not acceleration.has_changed_kernels(folder)
