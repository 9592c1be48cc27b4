"""Each repair, in a made-up checkout that has the same trouble as a real one."""

import argparse
import json
import shutil
import textwrap
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from fusedops._compat import TORCH_VERSION
from fusedops.dropin import repairs
from fusedops.dropin.repairs import convolution
from tests import repositories
from tests.helpers import LEAVE_GLOO, RUN, TORCHRUN, assert_close, needs_torchrun, output_of, python

BROKEN_GRID = """
import torch
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, grid):
        raise TypeError("the old private API")
grid_sample = {name}.apply
"""

FILES = {
    "torch_utils/__init__.py": "",
    "torch_utils/ops/grid_sample_gradfix.py": BROKEN_GRID.format(name="_GridSample2dForward"),
    "non_leaking.py": BROKEN_GRID.format(name="GridSampleForward"),
    "torch_utils/ops/conv2d_gradfix.py": """
        import torch
        from pkg_resources import parse_version
        assert parse_version("2.11.0+cu130") >= parse_version("1.11.0a") > parse_version("1.9.1")
        enabled, weight_gradients_disabled = True, False
        def conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
            raise TypeError("the old private API")
    """,
    "torch_utils/misc.py": """
        import torch
        class InfiniteSampler(torch.utils.data.Sampler):
            def __init__(self, dataset):
                super().__init__(dataset)
    """,
    "trials.py": """
        import argparse, importlib.util, io, json, sys
        import register
        if sys.argv[1] == "repository":
            import torch_utils
            assert "torch" not in sys.modules, "starting the repairs imported torch"
        import numpy, torch, torch._utils

        def checkpoint(value):
            file = io.BytesIO()
            torch.save({"args": value}, file)
            file.seek(0)
            return torch.load(file)["args"]

        def rank(*arguments):
            parser = argparse.ArgumentParser()
            parser.add_argument("--local_rank", type=int, default=0)
            return parser.parse_known_args(arguments)[0].local_rank

        class Average(torch.optim.Optimizer):
            def __init__(self, inner):
                self.state, self.param_groups = inner.state, inner.param_groups

        def reloaded(optimizer):
            optimizer.load_state_dict(optimizer.state_dict())
            return optimizer.param_groups[0]["lr"]

        x, grid = torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)
        load = importlib.import_module
        trials = {
            "adam-betas": lambda: torch.optim.Adam([x], betas=[0, 0.99]) and torch.optim.AdamW([x], 1, (0, 0.9)),
            "optimizer-wrappers": lambda: reloaded(Average(torch.optim.SGD([x], lr=2))) == 2,
            "np-int": lambda: numpy.int("1"),
            "local-rank": lambda: rank("--local-rank=2") == rank("--local-rank", "2") == rank("--local_rank=2") == 2,
            "rank from the variable": lambda: rank() == 3,
            "accumulate": lambda: list(torch._utils._accumulate([1, 2])) == [1, 3],
            "checkpoint-namespace": lambda: checkpoint(argparse.Namespace(size=8)).size == 8,
            "checkpoint-numbers": lambda: repr(checkpoint(numpy.float32(1.5))) == repr(numpy.float32(1.5)),
            "other NumPy objects load": lambda: checkpoint([numpy.float32(1), numpy.array([None])]),
            "other classes load": lambda: checkpoint(argparse.ArgumentError),
        }
        if sys.argv[1] == "repository":
            trials.update({
                "pkg-resources": lambda: load("torch_utils.ops.conv2d_gradfix"),
                "conv2d-gradfix": lambda: load("torch_utils.ops.conv2d_gradfix").conv2d(x, x).item() == 4,
                "grid-sample-gradfix": lambda: load("torch_utils.ops.grid_sample_gradfix").grid_sample(x, grid) == 1,
                "non-leaking": lambda: load("non_leaking").grid_sample(x, grid) == 1,
                "sampler": lambda: load("torch_utils.misc").InfiniteSampler([1]),
                "pkg_resources is left behind": lambda: sys.modules["pkg_resources"].__spec__ is None,
            })
        passed = []
        for name, trial in trials.items():
            try:
                passed += [name] * bool(trial())
            except Exception:
                pass
        print(json.dumps(passed))
    """,
}
ADDITIVE = {
    "adam-betas",
    "optimizer-wrappers",
    "np-int",
    "local-rank",
    "accumulate",
    "checkpoint-namespace",
    "checkpoint-numbers",
}
GRADFIX = {"conv2d-gradfix", "grid-sample-gradfix", "non-leaking"}
ALL = ADDITIVE | GRADFIX | {"pkg-resources", "sampler", "rank from the variable"}
ENABLED = """
import fusedops.dropin, runpy, sys
fusedops.dropin.install_hooks()  # What the .pth file does.
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
needs_new_libraries = pytest.mark.skipif(TORCH_VERSION < (2, 6), reason="this torch has little to repair")


@pytest.fixture
def passing(tmp_path):
    checkout = repositories.make(tmp_path, FILES)
    return lambda *command, **variables: set(json.loads(output_of(*command, cwd=checkout, LOCAL_RANK=3, **variables)))


@needs_new_libraries
def test_every_repair_works_and_weights_only_stays_on(passing):
    assert passing(*RUN, "trials.py", "repository") == ALL


@needs_new_libraries
def test_repairs_can_be_switched_off(passing):
    assert passing(*RUN, "trials.py", "repository", FUSEDOPS_NO_REPAIRS="NP-int; sampler") == ALL - {
        "np-int",
        "sampler",
    }
    unrepaired = passing("trials.py", "repository")
    assert unrepaired <= {"pkg-resources"}
    assert passing(*RUN, "trials.py", "repository", FUSEDOPS_NO_REPAIRS="all") == unrepaired


@needs_new_libraries
def test_any_program_gets_the_additive_repairs_under_run(passing):
    assert passing(*RUN, "trials.py", "other") == ADDITIVE


@needs_new_libraries
def test_under_enable_known_content_gets_every_repair(passing):
    assert passing("-c", ENABLED, "trials.py", "repository") == ALL


def test_under_enable_other_programs_see_no_change(tmp_path):
    repositories.write(tmp_path, {"register.py": "", "trials.py": FILES["trials.py"]})
    assert output_of("-c", ENABLED, "trials.py", "other", cwd=tmp_path, LOCAL_RANK=3) == output_of(
        "trials.py", "other", cwd=tmp_path, LOCAL_RANK=3
    )


@needs_new_libraries
def test_a_checkout_with_unknown_sources_keeps_its_own_modules(passing, tmp_path):
    (tmp_path / "register.py").write_text("")
    assert not passing(*RUN, "trials.py", "repository") & GRADFIX


@needs_new_libraries
@pytest.mark.parametrize(
    ("files", "script"),
    [
        ({}, "import utils.style_ops.grid_sample_gradfix; import numpy; numpy.int"),
        (
            {"a/net.py": "import torch\nclass ModulatedConv2d(torch.nn.Module): pass"},
            "import torch, numpy\nnumpy.int\nfrom a import net",
        ),
        (
            {"a/fused_act.py": "class FusedLeakyReLU(object): pass"},
            "import numpy; __import__('a.fused_act'); numpy.int",
        ),
    ],
    ids=["extension", "network that is imported later", "wrapper with no sources"],
)
def test_under_enable_content_is_known_in_any_folder(tmp_path, files, script):
    repositories.make(tmp_path, {**FILES, **files, "go.py": f"import register\n{script}\nprint('ran')"})
    (tmp_path / "utils").mkdir()
    (tmp_path / "torch_utils/ops").rename(tmp_path / "utils/style_ops")
    assert output_of("-c", ENABLED, "go.py", cwd=tmp_path) == "ran"


@needs_new_libraries
@pytest.mark.parametrize(("key", "status"), [("to_rgb1.conv.modulation.weight", 0), ("weight", 1)])
def test_under_enable_a_known_checkpoint_starts_the_repairs(tmp_path, key, status):
    torch.save({"g_ema": {key: torch.ones(1)}, "args": argparse.Namespace(size=8)}, tmp_path / "saved.pt")
    repositories.write(tmp_path, {"go.py": "import torch; assert torch.load(open('saved.pt', 'rb'))['args'].size == 8"})
    result = python("-c", ENABLED, "go.py", cwd=tmp_path)
    assert (result.returncode, "Unsupported global" in result.stderr) == (status, bool(status))


@needs_new_libraries
def test_a_pickle_of_a_repaired_function_loads_without_fusedops(tmp_path):
    files = {
        name: text.replace("pkg_resources import parse_version", "builtins import str as parse_version").replace(
            "assert", "_ ="
        )
        for name, text in FILES.items()
    }
    repositories.make(tmp_path, files)
    imports = (
        "import pickle, torch, register; from torch_utils.ops import conv2d_gradfix as c, grid_sample_gradfix as g; "
    )
    output_of(*RUN, "-c", imports + "pickle.dump([c.conv2d, g.grid_sample], open('saved', 'wb'))", cwd=tmp_path)
    assert b"fusedops" not in (tmp_path / "saved").read_bytes()
    assert (
        output_of("-c", imports + "print(pickle.load(open('saved', 'rb')) == [c.conv2d, g.grid_sample])", cwd=tmp_path)
        == "True"
    )


@needs_new_libraries
@needs_torchrun
@pytest.mark.heavy
def test_only_known_networks_share_their_buffers_between_ranks(tmp_path):
    script = """
        import torch
        from torch import distributed, nn
        distributed.init_process_group("gloo")
        for name in ("SynthesisLayer", "Another"):
            layer = type(name, (nn.Module,), {})()
            layer.affine = nn.Linear(1, 1)
            layer.register_buffer("noise_const", torch.tensor(distributed.get_rank() + 1.0))
            nn.parallel.DistributedDataParallel(layer, broadcast_buffers=False)
            if distributed.get_rank():
                print(name, layer.noise_const.item())
    """
    (tmp_path / "go.py").write_text(textwrap.dedent(script) + LEAVE_GLOO)
    output = output_of(*RUN, *TORCHRUN, "go.py", cwd=tmp_path)
    assert output.splitlines()[-2:] == ["SynthesisLayer 1.0", "Another 2.0"]


@pytest.mark.skipif(TORCH_VERSION >= (1, 9), reason="needs a torch that the repositories were written for")
def test_an_old_torch_keeps_the_repositorys_own_code(passing):
    assert not passing(*RUN, "trials.py", "repository") & GRADFIX


@pytest.mark.skipif(not all(map(shutil.which, ("ninja", "c++"))), reason="needs ninja and a compiler")
def test_a_plugin_that_is_really_compiled_can_be_imported_by_name(tmp_path):
    source = """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "own_plugin", "compiled"};
        PyMODINIT_FUNC PyInit_own_plugin() { return PyModuleDef_Init(&definition); }
    """
    script = "from torch.utils.cpp_extension import load; load('own_plugin', ['own.cpp'])\n"
    script += "print(__import__('own_plugin').__doc__)"
    repositories.write(tmp_path, {"own.cpp": source})
    assert output_of(*RUN, "-c", script, cwd=tmp_path, TORCH_EXTENSIONS_DIR=tmp_path / "built").endswith("compiled")


def test_a_misspelt_name_is_reported(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_NO_REPAIRS", "np_int")
    with pytest.warns(UserWarning, match="'np_int'.*np-int"):
        assert repairs.enabled() == list(repairs.REPAIRS)


@pytest.mark.skipif(TORCH_VERSION < (1, 11), reason="this torch keeps the repository's own convolutions")
class TestConvolutions:
    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("conv2d", {"padding": 1}),
            ("conv2d", {"stride": 2, "groups": 2, "padding": [0, 2]}),
            ("conv2d", {"stride": (3, 1), "dilation": 2}),
            ("conv_transpose2d", {"stride": 2, "groups": 2}),
            ("conv_transpose2d", {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2}),
        ],
    )
    def test_two_derivatives_match_torchs(self, name, options):
        ours = convolution.functions_for(SimpleNamespace(enabled=True, weight_gradients_disabled=False))[name]
        shapes = [2, 4, 8, 7], [4, 4 // options.get("groups", 1), 3, 2], [4]
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        results = []
        for function in (ours, getattr(functional, name)):
            y = function(*inputs, **options)
            first = torch.autograd.grad(y.pow(3).sum(), inputs, create_graph=True)
            results.append([y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), inputs)])
        for got, want in zip(*results):
            assert_close(got, want)

    def test_weight_gradients_are_really_skipped(self):
        switches = SimpleNamespace(enabled=True, weight_gradients_disabled=True)
        x, w = torch.ones(1, 1, 2, 2, requires_grad=True), torch.ones(1, 1, 1, 1, requires_grad=True)
        y = convolution.functions_for(switches)["conv2d"](x, w)
        dx, dw = torch.autograd.grad(y.sum(), [x, w], create_graph=True, allow_unused=True)
        assert dw is None
        switches.weight_gradients_disabled = False
        assert torch.autograd.grad(dx.square().sum(), w)[0].item() == 8  # R1 still trains the weight.

    def test_torchs_slow_second_derivative_is_not_used_and_nothing_is_kept_alive(self):
        conv2d = convolution.functions_for(SimpleNamespace(enabled=True, weight_gradients_disabled=False))["conv2d"]
        leaves = [torch.ones(1, 1, 2, 2, requires_grad=True) for _ in range(2)]
        y = conv2d(leaves[0] * 2, leaves[1] * 2)  # Only autograd holds these operands.
        gradients = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        nodes = [type(gradient.grad_fn.next_functions[0][0]).__name__ for gradient in gradients]
        assert nodes == ["_DerivativeBackward"] * 2
        x = leaves[0] * 2
        reference, y = weakref.ref(x), conv2d(x, leaves[1])
        del x
        y.sum().backward()
        assert reference() is None
