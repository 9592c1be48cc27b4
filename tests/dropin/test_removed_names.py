"""The table of removed names, on the real libraries."""

import importlib.util
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fusedops.dropin.repairs import removed
from tests import repositories
from tests.helpers import RUN, needs_libraries, output_of

REPAIRED = [f"{row.module} {row.old}" for row in removed.ROWS if row.now]
CHECKS = Path(__file__).with_name("removed_checks.py")


def test_the_checks_and_the_table_have_the_same_rows():
    lines = CHECKS.with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    assert [" ".join(line.split()[:2]) for line in lines if not line.startswith("#")] == REPAIRED


def outcomes_of(folder, *command):
    variables = {**os.environ, "MPLBACKEND": "agg"}
    printed = subprocess.run([*command, CHECKS], cwd=folder, env=variables, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    return outcomes_of(tmp_path_factory.mktemp("repaired"), sys.executable, *RUN)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """For each line, the value in the first old environment that has its name."""
    pythons = os.environ.get("FUSEDOPS_TEST_OLD_PYTHONS")
    if not pythons:
        pytest.skip("needs the old libraries, which ci/run_tests.py installs")
    first, second = (outcomes_of(tmp_path_factory.mktemp("old"), python) for python in pythons.split(os.pathsep))
    return [{line: a[line] if "value" in a[line] else b[line] for line in a} for a, b in zip(first, second)]


@needs_libraries
def test_every_row_gives_the_old_value(repaired):
    assert repaired[0] == {row: {"value": True} for row in REPAIRED}


# These came after the old releases, and went again. Each maps to the very function that it named.
TOO_YOUNG = {"torch.jit freeze", "torch.jit optimize_for_inference", "torch.jit set_fusion_strategy"}


@needs_libraries
def test_the_old_libraries_pass_the_same_checks(old):
    failed = [f"{row}: {found}" for row, found in old[0].items() if found != {"value": True} and row not in TOO_YOUNG]
    assert not failed, "\n".join(failed)


def are_alike(got, want):
    if isinstance(want, list):
        return isinstance(got, list) and len(got) == len(want) and all(map(are_alike, got, want))
    if isinstance(want, float):
        return isinstance(got, float) and got == pytest.approx(want, rel=1e-4, abs=1e-5, nan_ok=True)
    return got == want


@needs_libraries
def test_awkward_calls_give_what_the_old_libraries_give(repaired, old):
    calls = [(line, repaired[1][line], want) for line, want in old[1].items()]
    wrong = [call for call in calls if "value" not in call[2] or not are_alike(call[1].get("value"), call[2]["value"])]
    assert not wrong, "\n".join(f"{line}\n  now {got!s:.150}\n  was {want!s:.150}" for line, got, want in wrong)


PROBES = """
import contextlib, importlib.util, json

def answers():
    import numpy, PIL.Image, PIL.ImageDraw, scipy.linalg, torch, torchvision
    found = [hasattr(numpy, "float"), getattr(PIL.Image, "ANTIALIAS", None), "float" in dir(numpy)]
    found += [hasattr(PIL.ImageDraw.ImageDraw, "textsize"), hasattr(torch, "_six")]
    found += [importlib.util.find_spec(name) is not None for name in ("pkg_resources", "torch._six")]
    try:
        found.append(numpy.NaN != 0)
    except AttributeError:
        found.append("no name")
    try:
        import torchvision.transforms.functional_tensor
    except ImportError:
        found.append("no module")
    try:
        from pkg_resources import parse_version
    except ImportError:
        found.append("no package")
    try:
        scipy.linalg.sqrtm([[4.0]], disp=False)
    except TypeError:
        found.append("no argument")
    with contextlib.suppress(ImportError):
        from torch._six import inf
        found.append(inf)
    return json.dumps(found)

def uses():
    import numpy
    from torchvision.transforms.functional_tensor import rgb_to_grayscale
    from pkg_resources import parse_version
    from torch._six import inf
    return numpy.float, inf
"""


@needs_libraries
def test_a_library_that_probes_gets_the_truth_and_one_that_uses_gets_the_name(tmp_path):
    repositories.write(tmp_path, {"site-packages/prober.py": PROBES})
    start = "import sys; sys.path.append('site-packages'); import prober; "
    truth = output_of("-c", start + "print(prober.answers())", cwd=tmp_path)
    script = start + "print(prober.answers(), prober.uses(), prober.answers(), sep='\\n')"
    assert output_of(*RUN, "-c", script, cwd=tmp_path).splitlines() == [truth, "(<class 'float'>, inf)", truth]


@needs_libraries
def test_wrapped_functions_still_pickle_and_dispatch():
    script = """if True:
        import numpy, pickle, scipy.linalg, skimage.transform
        class Duck:
            def __array_function__(self, function, *_):
                return {numpy.percentile: "dispatched"}[function]
        functions = [numpy.quantile, scipy.linalg.sqrtm, skimage.transform.rescale]
        print(numpy.percentile(Duck(), 50), pickle.dumps(functions).hex())
    """
    word, pickled = output_of(*RUN, "-c", script).split()
    functions = pickle.loads(bytes.fromhex(pickled))
    assert (word, [function.__name__ for function in functions]) == ("dispatched", ["quantile", "sqrtm", "rescale"])
    assert b"fusedops" not in bytes.fromhex(pickled)


@pytest.mark.skipif(importlib.util.find_spec("pkg_resources") is not None, reason="this setuptools still has it")
def test_the_whole_of_pkg_resources_is_not_pretended():
    script = "try:\n import pkg_resources\nexcept ImportError as error:\n print(error)"
    assert output_of(*RUN, "-c", script) == "No module named 'pkg_resources'"
