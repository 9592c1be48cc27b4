"""The hook must do no harm: in any order of imports, from two threads, and when a repair fails."""

import itertools
import os

import pytest

from tests import repositories
from tests.helpers import RUN, needs_libraries, output_of, python

ENABLED = "import fusedops.dropin; fusedops.dropin.install_hooks(); import register\n"  # What the .pth file does.

# Each order runs in a fork of one process that has imported nothing. The libraries are real; "checkout" is made up.
ORDERS = """
import importlib, os, sys, warnings
import fusedops
warnings.filterwarnings("error", "fusedops")
for order in sys.argv[1:]:
    if os.fork() == 0:
        for name in order.split(","):
            fusedops.activate() if name == "activate" else importlib.import_module(name)
        import numpy, PIL.Image
        assert numpy.float is float and PIL.Image.ANTIALIAS == 1
        if "scipy.linalg" in order:
            assert len(sys.modules["scipy.linalg"].sqrtm([[4.0]], disp=False)) == 2
        if "torchvision" in order:
            image = sys.modules["torch"].zeros(1, 3, 1, 1)
            assert sys.modules["torchvision"].utils.make_grid(image, normalize=True, range=(-1, 1)).mean() == 0.5
        print(order, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, order
"""
LIGHT = ("numpy", "scipy.linalg", "PIL.Image")


@needs_libraries
@pytest.mark.heavy
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("door", "names"),
    [
        ("run", ("torch_utils", "torch", "torchvision")),
        ("enable", ("torch_utils", "torch", "torchvision")),
        ("activate", ("activate", "torch_utils", "torchvision")),
        ("run", ("torch_utils", *LIGHT)),
        ("enable", ("torch_utils", *LIGHT)),
        ("activate", ("activate", *LIGHT)),
    ],
)
def test_every_order_of_imports(tmp_path, door, names):
    checkout = repositories.make(tmp_path, {"torch_utils/__init__.py": ""})
    orders = [",".join(order) for order in itertools.permutations(names)]
    start = {"run": (*RUN, "-c", "import register" + ORDERS), "enable": ("-c", ENABLED + ORDERS)}.get(
        door, ("-c", ORDERS)
    )
    assert output_of(*start, *orders, cwd=checkout).split() == orders


def test_a_module_that_is_half_imported_is_handed_over_when_it_is_whole(tmp_path):
    module = """
        from fusedops.dropin import imports
        imports.after("slow", lambda module: print(vars(module).get("LAST")))
        LAST = "whole"
    """
    assert output_of("-c", "import slow", cwd=repositories.write(tmp_path, {"slow.py": module})) == "whole"


@pytest.mark.parametrize("options", [(), ("-W", "error::RuntimeWarning")])
def test_a_repair_that_raises_gives_one_warning_and_the_import_goes_on(options):
    script = """if True:
        import importlib, fusedops
        from fusedops.dropin import repairs
        repairs.REPAIRS = (repairs.Repair("fragile", ("colorsys",), lambda module: 1 / 0),)
        fusedops.activate()
        import colorsys
        print(importlib.reload(colorsys).ONE_THIRD > 0)
    """
    result = python(*options, "-c", script)
    assert (result.returncode, result.stdout.strip()) == (0, "True")
    assert result.stderr.count("fusedops goes on without the repair 'fragile'") == 1
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("asked", ["amp_C", "vendor.ops.fused_act.fused_act_ext", "torch._six"])
def test_two_threads_cannot_deadlock(tmp_path, asked):
    """One thread is held while it imports the drop-in's own modules. The other then asks for a supplied module."""
    script = f"""if True:
        import faulthandler, importlib, importlib.util, sys, threading, time
        import torch, vendor.ops.fused_act
        from fusedops.dropin import imports, install_hooks
        faulthandler.dump_traceback_later(120, exit=True)
        install_hooks()
        inside = threading.Event()
        for name in [name for name in sys.modules if name.startswith("fusedops.dropin.") and "imports" not in name]:
            del sys.modules[name]
        imports.before("dropin.recognition", lambda module: (inside.set(), time.sleep(0.5)))
        first = threading.Thread(target=importlib.import_module, args=["torch_utils"])
        first.start()
        inside.wait()
        try:
            importlib.import_module({asked!r})
        except ImportError:
            pass
        first.join()
        print("both finished")
    """
    checkout = repositories.make(tmp_path, {"torch_utils/__init__.py": ""})
    assert output_of("-c", script, cwd=checkout) == "both finished"


@needs_libraries
def test_a_librarys_warnings_still_point_at_the_program():
    script = """if True:
        import numpy, scipy.linalg, torch, warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import scipy.misc
            torch.has_cuda, scipy.linalg.sqrtm(numpy.eye(2, k=1))
        print([(warning.filename, warning.lineno) for warning in caught])
    """
    alone = output_of("-c", script)
    assert alone.count("<string>") >= 2
    assert output_of(*RUN, "-c", script) == alone
