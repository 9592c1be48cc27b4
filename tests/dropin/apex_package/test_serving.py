"""When `import apex` is ours, and what probes see."""

import sys

import pytest

from tests import repositories
from tests.helpers import RUN, output_of, python

PROBES = """
import importlib.util, sys
try:
    from importlib import metadata
except ImportError:
    import importlib_metadata as metadata
def answers():
    listed = [d.version for d in metadata.distributions() if d.metadata["Name"] == "apex"]
    return bool(importlib.util.find_spec("apex")), listed, listed and metadata.version("apex")
before = answers()
try:
    import apex
except ImportError:
    apex = None
assert answers() == before and "torch" not in sys.modules
assert not list(metadata.distributions(name="apex", path=list(sys.path)))
print(apex and apex.__doc__, *before)
"""
OURS, NONE = "fusedops, standing in for apex. True ['0.1'] 0.1", "None False [] []"


def test_imports_and_probes_agree():
    assert output_of(*RUN, "-c", PROBES) == OURS
    assert output_of("-c", PROBES) == NONE


@pytest.mark.parametrize("value", ["apex", "sampler, APEX", "all"])
def test_it_can_be_switched_off(value):
    assert output_of("-W", "error", *RUN, "-c", PROBES, FUSEDOPS_NO_REPAIRS=value) == NONE


@pytest.mark.parametrize("file", ["apex/__init__.py", "apex.py", "apex/own.py"])
def test_a_real_apex_wins(file, tmp_path):
    repositories.write(tmp_path, {file: "'real'"})
    assert output_of(*RUN, "-c", PROBES, cwd=tmp_path) == f"{None if 'own' in file else 'real'} True [] []"


@pytest.mark.parametrize("folder", ["apex", "apex/apex/multi_tensor_apply"])
def test_an_empty_submodule_or_a_clone_is_passed_over(folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    assert output_of(*RUN, "-c", PROBES, cwd=tmp_path) == OURS


def test_the_unrelated_project_is_named(tmp_path):
    repositories.write(tmp_path, {"apex/__init__.py": "", "apex/lib/libapex.py": ""})
    assert "Run `pip uninstall apex`" in python(*RUN, "-c", "from apex import amp", cwd=tmp_path).stderr


NAMES = """
import importlib, importlib.util, pickle, pytest, apex
from fusedops.dropin.apex_finder import MODULES
assert apex.optimizers.FusedAdam.__module__.startswith("fusedops.optim")
from apex import amp
from apex.amp._amp_state import _amp_state
from apex.parallel.LARC import LARC
for name in MODULES:
    assert importlib.util.find_spec(name) and importlib.import_module(name).__name__ == name
assert amp._amp_state is _amp_state and _amp_state.loss_scalers == []
assert apex.parallel.LARC is apex.parallel.LARC.LARC is LARC
assert pickle.loads(b"capex.normalization.fused_layer_norm\\nFusedRMSNorm\\n.") is apex.normalization.FusedRMSNorm
for statement in ("import apex.transformer.functional", "from apex import mlp", "from apex.optimizers import Absent"):
    with pytest.raises(ImportError, match="which has amp, .*fusedops build"):
        exec(statement)
assert importlib.util.find_spec("apex.transformer") is None and not hasattr(apex, "transformer")
print("checked")
"""


def test_each_module_imports_and_any_other_says_what_there_is():
    assert output_of(*RUN, "-c", NAMES) == "checked"


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs packages_distributions")
def test_the_package_maps_to_its_distribution():
    code = "from importlib import metadata; metadata.entry_points(); print(metadata.packages_distributions()['apex'])"
    assert output_of(*RUN, "-c", code) == "['apex']"
