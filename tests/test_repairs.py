"""Each repair, in a made-up checkout that has the same trouble as a real one."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from fusedops._compat import TORCH_VERSION
from fusedops.dropin import repairs
from fusedops.dropin.repairs import convolution
from tests import repositories
from tests.helpers import assert_close, output_of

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
    "torchvision/__init__.py": "__version__ = '0.26.0'",
    "torchvision/utils.py": """
        def make_grid(tensor, value_range=None): return value_range
        def save_image(tensor, fp, **kwargs): return make_grid(tensor, **kwargs)
    """,
    "trials.py": """
        import argparse, importlib.util, io, json, sys
        import register
        if sys.argv[1] == "repository":
            import torch_utils
            assert "torch" not in sys.modules, "starting the repairs imported torch"
        import numpy, torch, torchvision.utils

        def checkpoint(value):
            file = io.BytesIO()
            torch.save({"args": value}, file)
            file.seek(0)
            return torch.load(file)["args"]

        def rank(*arguments):
            parser = argparse.ArgumentParser()
            parser.add_argument("--local_rank", type=int, default=0)
            return parser.parse_known_args(arguments)[0].local_rank

        x, grid = torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)
        load = importlib.import_module
        trials = {
            "adam-betas": lambda: torch.optim.Adam([x], betas=[0, 0.99]) and torch.optim.AdamW([x], 1, (0, 0.9)),
            "np-int": lambda: numpy.int("1"),
            "save-image-range": lambda: torchvision.utils.save_image(x, "x.png", range=(-1, 1)) == (-1, 1),
            "local-rank": lambda: (rank("--local-rank=2"), rank("--local_rank", "1"), rank()) == (2, 1, 3),
            "accumulate": lambda: list(torch._utils._accumulate([1, 2])) == [1, 3],
            "checkpoint-namespace": lambda: checkpoint(argparse.Namespace(size=8)).size == 8,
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
ALL = {repair.name for repair in repairs.REPAIRS if repair.modules}
RUN = ("-m", "fusedops", "run")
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
    assert passing(*RUN, "trials.py", "repository", FUSEDOPS_NO_REPAIRS="np-int,sampler") == ALL - {"np-int", "sampler"}
    unrepaired = passing("trials.py", "repository")
    assert unrepaired <= {"pkg-resources"}
    assert passing(*RUN, "trials.py", "repository", FUSEDOPS_NO_REPAIRS="all") == unrepaired


def test_other_programs_see_no_change(passing):
    assert passing(*RUN, "trials.py", "other") == passing("trials.py", "other")


def test_a_checkout_with_unknown_sources_is_left_alone(passing, tmp_path):
    (tmp_path / "register.py").write_text("")
    assert passing(*RUN, "trials.py", "repository") == passing("trials.py", "repository")


@pytest.mark.skipif(TORCH_VERSION >= (1, 9), reason="needs a torch that the repositories were written for")
def test_an_old_torch_keeps_the_repositorys_own_code(passing):
    assert not passing(*RUN, "trials.py", "repository") & {"conv2d-gradfix", "grid-sample-gradfix", "non-leaking"}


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

    def test_weight_gradients_are_really_skipped(self, monkeypatch):
        switches = SimpleNamespace(enabled=True, weight_gradients_disabled=True)
        x, w = torch.ones(1, 1, 2, 2, requires_grad=True), torch.ones(1, 1, 1, 1, requires_grad=True)
        y = convolution.functions_for(switches)["conv2d"](x, w)
        with monkeypatch.context() as patch:
            patch.setattr(convolution, "_WeightGradient", None)
            dx, dw = torch.autograd.grad(y.sum(), [x, w], create_graph=True, allow_unused=True)
        assert dw is None
        switches.weight_gradients_disabled = False
        assert torch.autograd.grad(dx.square().sum(), w)[0].item() == 8  # R1 still trains the weight.
