"""The table of removed names, on the real libraries."""

import importlib.util
import json
import pickle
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


@needs_libraries
def test_every_row_gives_the_old_value(tmp_path):
    outcomes = json.loads(output_of(*RUN, CHECKS, cwd=tmp_path, MPLBACKEND="agg").splitlines()[-1])
    assert outcomes == dict.fromkeys(REPAIRED, "true")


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
