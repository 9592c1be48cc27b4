"""Each reason to leave a call as written: the program gets the author's result or error, and the log says why.

ci/coverage_check.py fails if a guard of the engine or of a step has no test. These run on the plain networks only.
"""

import copy
import importlib
import inspect
import math
import sys
import types

import pytest
import torch
from torch import nn

import fusedops
from fusedops import _compat
from fusedops.graphs import cuda, slots
from fusedops.graphs.nested import tensors_in
from fusedops.networks import callees, checks, definitions, evaluation, oracle, plans, recognition
from fusedops.networks.families.rosinality import plain as rosinality
from fusedops.networks.families.shared import dense, plain_ops
from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.state import learned, scope
from tests.helpers import needs_torch
from tests.networks import families, sides
from tests.networks.families import draw, judge

pytestmark = needs_torch(2, 2)
OTHER, PART, UNUSUAL = "have no fused form", "of another kind", "has an unusual type"


def outcome(function, *arguments):
    torch.manual_seed(1)
    try:
        return [tensor.detach() for tensor in tensors_in(function(*arguments))]
    except Exception as error:
        return type(error)


@pytest.fixture
def declines(kernel_device, monkeypatch, capsys):
    """`program` takes a network, and makes its tensors with `randn`."""
    monkeypatch.setenv("FUSEDOPS_LOG", "1")
    monkeypatch.setattr(scope, "is_everything", False)
    monkeypatch.setattr(sys.modules[__name__], "DEVICE", kernel_device)

    def check(name, make, program, words, half=False):
        plain = make(name, False, kernel_device, half)
        fast = fusedops.accelerate(copy.deepcopy(plain))
        want, got = outcome(program, plain), outcome(program, fast)
        if isinstance(want, type):
            assert got is want
        else:
            torch.testing.assert_close(got, want, rtol=2e-2 if half else 1e-3, atol=2e-2 if half else 1e-3)
        assert words in capsys.readouterr().err

    return check


DEVICE = None


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def ordinary(network):
    is_generator = hasattr(network, "synthesis") or hasattr(network, "style")
    return (
        draw(network, randn(2, 16))
        if is_generator
        else judge(network, randn(2, 3, *[16 if hasattr(network, "b16") else 8] * 2))
    )


def after(path, make, call=ordinary):
    """Sets an attribute to what `make` makes of its value, or to `make` if that is not a function."""

    def program(network):
        owner, _, name = path.rpartition(".")
        module = network.get_submodule(owner)
        value = make(getattr(module, name, None)) if inspect.isfunction(make) else make
        setattr(module, name, value.to(DEVICE) if isinstance(value, nn.Module) else value)
        return call(network)

    return program


def within(context, call=ordinary):
    def program(network):
        with context():
            return call(network)

    return program


def a_function_mode():
    return torch.overrides.BaseTorchFunctionMode()


def with_gradient(network):
    z = randn(2, 16).requires_grad_()
    return torch.autograd.grad(draw(network, z).sum(), z)


def in_inference_weights(network):
    with torch.inference_mode():
        network.synthesis.b4.conv1.noise_const = network.synthesis.b4.conv1.noise_const.clone()
    return with_gradient(network)


def with_latents_returned(network):
    method = inspect.unwrap(type(network).forward)
    row = definitions.method_of(method)
    with pytest.MonkeyPatch.context() as patch:  # Its own entry would have taken the latents out.
        entry = next(
            cell.cell_contents for cell in type(network).forward.__closure__ if hasattr(cell.cell_contents, "_method")
        )
        patch.setattr(entry, "_method", row._replace(entry=None))
        return [network([randn(2, 16).requires_grad_()], True) for _ in range(2)]


def as_a_residual_network(network):
    network.synthesis.b8.skip = (
        stylegan2.Conv2dLayer(40, 21, 1, None, up=2, linear=True).to(DEVICE).requires_grad_(False)
    )
    network.synthesis.b8.is_last = True
    return ordinary(network)


def parameter(*shape):
    return lambda _: nn.Parameter(randn(*shape), requires_grad=False)


GENERATORS = {
    "a function mode": (
        "stylegan2",
        within(a_function_mode),
        "a function mode",
    ),
    "anomaly detection": (
        "stylegan2",
        within(lambda: torch.autograd.set_detect_anomaly(True), with_gradient),
        "anomaly",
    ),
    "an inference tensor": ("stylegan2", in_inference_weights, "made in inference mode"),
    "several results": ("rosinality", with_latents_returned, "has several results"),
    "a wrong argument": ("stylegan2", lambda G: G.mapping(randn(2, 16), None, other=1), "arguments do not fit"),
    "an object as argument": ("stylegan2", lambda G: G.mapping(randn(2, 16), object()), "is not a tensor, a number"),
    "a sparse buffer": (
        "stylegan2",
        after("synthesis.b4.conv1.noise_const", lambda old: old.to_sparse_csr(), lambda G: G(randn(2, 16))),
        "cannot be examined",
    ),
    "a bias of one number": ("stylegan2", after("synthesis.b8.conv0.bias", parameter(1)), UNUSUAL),
    "a curved mapping": ("stylegan2", after("mapping.fc0.activation", "tanh"), OTHER),
    "a curved layer": ("stylegan2", after("synthesis.b8.conv0.activation", "tanh"), OTHER),
    "an unknown noise mode": ("stylegan2", lambda G: G(randn(2, 16), noise_mode="other"), OTHER),
    "a conditional network without labels": ("stylegan2", after("mapping.c_dim", 3), ""),
    "many planes": ("stylegan2", after("synthesis.b4.torgb", lambda _: stylegan2.ToRGBLayer(40, 5, 16, None)), OTHER),
    "toRGB as a layer": (
        "stylegan2",
        after("synthesis.b4.conv1", lambda _: stylegan2.ToRGBLayer(40, 40, 16, None)),
        PART,
    ),
    "another size": ("stylegan3-t", after("synthesis.L1.in_size", [9, 9]), OTHER),
    "a residual block": ("stylegan2", after("synthesis.b8.architecture", "resnet", as_a_residual_network), OTHER),
    "latents in float64": ("stylegan3-t", lambda G: G.synthesis.input(randn(2, 16).double()), OTHER),
    "latents in three dimensions": ("rosinality", lambda G: G([randn(2, 4, 16)], randomize_noise=False), OTHER),
    "a blur as activation": ("rosinality", after("conv1.activate", lambda _: rosinality.Upsample()), PART),
    "noise of one number": ("rosinality", lambda G: G([randn(2, 16)], noise=[randn(2, 1, 1, 1)] * 3), OTHER),
    "a styled toRGB": ("rosinality", after("to_rgb1.conv", lambda _: rosinality.StyledConv(24, 3, 16)), PART),
    "a demodulated toRGB": ("rosinality", after("to_rgb1.conv.demodulate", True), OTHER),
    "one bias for all planes": ("rosinality", after("to_rgb1.bias", parameter(1, 1, 1, 1)), OTHER),
}
DISCRIMINATORS = {
    "another resolution": ("stylegan2", after("b8.resolution", 9), OTHER),
    "channels-last blocks": ("stylegan2", after("b8.channels_last", True), OTHER),
    "a layer that goes up": ("stylegan2", after("b8.conv0.up", 2), PART),
    "a curved layer": ("stylegan2", after("b8.conv0.activation", "tanh"), PART),
    "another padding": ("rosinality", after("convs.1.conv2.1.padding", 1), PART),
    "images in float64": ("rosinality", lambda D: D.convs[1](randn(2, 8, 8, 8).double()), OTHER),
    "too few channels": ("rosinality", lambda D: D.convs[1](randn(2, 5, 8, 8)), OTHER),
    "a trunk of one layer": ("rosinality", after("final_linear", lambda old: old[:1]), "is accelerated"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", GENERATORS)
def test_a_generator(declines, case):
    name, program, words = GENERATORS[case]
    declines(name, families.build, program, words)


@pytest.mark.parametrize("case", DISCRIMINATORS)
def test_a_discriminator(declines, case):
    name, program, words = DISCRIMINATORS[case]
    declines(name, families.build_discriminator, program, words)


def test_a_block_without_a_skip(declines, monkeypatch):
    def program(network):
        block, x = network.b8, randn(2, 13, 8, 8)
        block.architecture = "orig"
        return block(x, None)[0] if id(block) in scope.included else block.conv1(block.conv0(x))

    declines("stylegan2", families.build_discriminator, program, "is accelerated")


def test_an_augmentation_that_is_being_debugged(declines):
    declines("stylegan2", families.build_augmentation, lambda pipe: pipe(randn(2, 3, 12, 12), 0.5), "debug_percentile")


def test_a_product_within_an_unknown_layer(declines):
    def program(network):
        convolve = sys.modules[type(network.synthesis).__module__].modulated_conv2d
        return convolve(randn(2, 21, 4, 4).half(), network.synthesis.L1.weight, randn(2, 21))

    declines("stylegan3-r", families.build, program, "is accelerated", half=True)


@pytest.mark.parametrize("name", ["stylegan2", "stylegan3-t"])
def test_a_convolution_in_float64(declines, name, monkeypatch):
    def program(network):
        convolve = sys.modules[type(network.synthesis).__module__].modulated_conv2d
        weight = families.layers(network)[0].weight
        return convolve(randn(2, weight.shape[1], 4, 4).double(), weight, randn(2, weight.shape[1]))

    declines(name, families.build, program, "is accelerated")


def test_shared_weights_keep_path_length_fused(declines, monkeypatch):
    def program(network):
        ws = randn(2, 6, 16).requires_grad_()
        images = network.synthesis(ws, fused_modconv=False)
        with monkeypatch.context() as patch:
            patch.setattr(plain_ops, "weight_gradients_disabled", True)
            return torch.autograd.grad(images.sum(), ws)

    declines("stylegan2", families.build, program, "is accelerated")
    assert not any(plan.is_paused() for plan in learned.plans.values())


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (recognition, "TORCH_VERSION", (1, 13), "only from torch 2.0"),
        (_compat, "may_synchronize", lambda: False, "forbids waiting"),
        (scope, "has_changed_kernels", lambda _: True, "the kernels' sources in"),
    ],
)
def test_the_surroundings(declines, monkeypatch, owner, name, value, words):
    def program(network):
        learned.forget()
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            return with_gradient(network)

    declines("stylegan2", families.build, program, words)


def test_a_method_that_is_called_on_something_else(kernel_device):
    layer = fusedops.accelerate(stylegan2.ToRGBLayer(8, 3, 4, None)).to(kernel_device).requires_grad_(False)
    other = types.SimpleNamespace(**{name: getattr(layer, name) for name in dir(layer) if not name.startswith("_")})
    x, w = torch.randn(1, 8, 4, 4, device=kernel_device), torch.randn(1, 4, device=kernel_device)
    torch.testing.assert_close(type(layer).forward(other, x, w), layer(x, w), rtol=1e-4, atol=1e-4)


def module_from(source, folder, monkeypatch, name):
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module(name)


def test_a_file_that_has_changed_since_its_import(tmp_path, monkeypatch):
    module = module_from(inspect.getsource(stylegan2), tmp_path, monkeypatch, "changed_since")
    (tmp_path / "changed_since.py").write_text("def (")
    assert definitions.method_of(module.ToRGBLayer.forward) is None
    module.modulated_conv2d = None
    assert not definitions.is_ours(type(fusedops.accelerate(module.ToRGBLayer(8, 3, 4, None))).forward)


def test_source_that_only_a_pickle_has(monkeypatch):
    module, source = types.ModuleType("pickled"), inspect.getsource(stylegan2)
    monkeypatch.setitem(sys.modules, "pickled", module)
    module.persistence = types.SimpleNamespace(_module_to_src_dict={module: source})
    exec(source, vars(module))
    assert definitions.method_of(module.ToRGBLayer.forward).label == "stylegan2.ToRGBLayer"


def test_what_counts_as_the_authors_callee(tmp_path, monkeypatch):
    source = "from math import sqrt\nclass Own: pass\nclass Other: pass\ndef method(): return sqrt(Own())"
    module = module_from(source, tmp_path, monkeypatch, "with_callees")
    found = callees.Callees([module.method])
    assert (found.obstacle, found.are_unchanged()) == (None, True)
    module.Own, module.sqrt = module.Other, torch.ones(2)
    assert not found.are_unchanged()
    assert "it calls Own" in callees.Callees([module.method]).obstacle
    with found.restored():
        assert found.are_unchanged()
    module.sqrt, module.Own = math.sqrt, type("Odd", (), {"__eq__": lambda *_: torch.ones(2)})()
    assert not found.are_unchanged()


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("failing_run", [1, 2], ids=["at once", "with rounding errors"])
def test_a_check_decides_nothing_if_the_authors_code_fails(declines, monkeypatch, failing_run):
    wanted, evaluate, runs = checks._Check._wanted, oracle.evaluate, []

    def failing(*given, **options):
        if runs.count(runs[-1]) == failing_run:
            raise MemoryError
        return evaluate(*given, **options)

    monkeypatch.setattr(checks._Check, "_wanted", lambda check, *given: runs.append(check) or wanted(check, *given))
    monkeypatch.setattr(oracle, "evaluate", failing)
    monkeypatch.setattr(checks, "_RESULT_TOLERANCE", 0)
    declines("stylegan2", families.build, ordinary, "could not be checked: MemoryError")


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("when", ["capture", "after its check"])
def test_a_graph_that_cannot_be_made(declines, monkeypatch, when):
    asked = []
    if when == "capture":
        monkeypatch.setattr(cuda.GraphPool, "capture", lambda *_: torch.ones(2) + torch.ones(3))
    else:
        monkeypatch.setattr(slots.Slot, "obstacle", lambda *_: asked.append(1) or (None if len(asked) % 2 else "short"))
    declines("rosinality", families.build, lambda G: [ordinary(G) for _ in range(sides.CALLS)], "has no CUDA graph")
    assert not families.recordings()


def test_a_derivative_that_depends_on_nothing(declines):
    """The gradient for toRGB's bias is a constant."""

    def program(network):
        bias = network.synthesis.b16.torgb.bias.requires_grad_()
        with torch.enable_grad():
            images = network.synthesis(randn(2, 6, 16))
            bias.data.mul_(2)  # Which leaves the backward pass to the author's code.
            return torch.autograd.grad(images.sum(), bias, create_graph=True)

    declines("stylegan2", families.build, program, "is accelerated")
    plan = next(plan for plan in learned.plans.values() if plan.needs_grad)
    constant = evaluation.Stage([], [torch.ones(1)], None)
    assert evaluation.differentiate(plan, constant, plans.Level((0,)), torch.ones(1), True).result == [None]


def test_a_graph_of_a_gradient_that_the_backward_pass_leaves_out(kernel_device, monkeypatch):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    affine = dense.dense
    monkeypatch.setattr(dense, "dense", lambda layer, x, *numbers: affine(layer, Stop.apply(x), *numbers))
    network = fusedops.accelerate(families.build("stylegan2", False, kernel_device))
    ws = torch.randn(2, 6, 16, device=kernel_device, requires_grad=True)
    assert torch.autograd.grad(network.synthesis(ws).sum(), ws, create_graph=True, allow_unused=True) == (None,)
