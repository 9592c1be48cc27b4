"""A program cannot tell an accelerated generator from its author's, apart from rounding."""

import copy
import pickle
import sys
import types
import warnings

import pytest
import torch

import fusedops
from fusedops.graphs.nested import tensors_in
from fusedops.networks.families.stylegan3 import plain as stylegan3
from tests.helpers import needs_torch, skip_without_channels_last, skip_without_convolutions
from tests.networks import families
from tests.networks.families import assert_same, difference, draw, latents, layers

CALLS = 5  # Enough for a graph to be captured and replayed, on a GPU.


@pytest.mark.parametrize("batch", [1, 3])
def test_the_same_images_and_random_numbers(pair, batch):
    for seed in range(CALLS):
        z, results = latents(pair[0], batch), []
        for network in pair:
            torch.manual_seed(seed)
            results.append((draw(network, z, random=True, psi=0.7), torch.rand(3, device=z.device)))
        assert_same(results[1][0], results[0][0])
        assert torch.equal(results[1][1], results[0][1])


def test_there_is_one_pass_between_two_convolutions(pair, launches, family, kernel_device):
    skip_without_channels_last(kernel_device)
    plain, fast = pair
    count, names = len(layers(fast)), launches(draw, fast, latents(fast))
    assert names.count("modulate") == count
    assert names.count("styled_act") == (2 * count if "stylegan3" in family else count + 1)
    assert "modulate" not in launches(draw, plain, latents(plain))


def test_channels_last_weights_of_one_tap_run_as_written(pair, launches):
    """torch calls them contiguous too, but gives their convolutions' results that layout."""
    for network in pair:
        for parameter in network.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
    plain, fast = pair
    z = latents(plain)
    assert_same(draw(fast, z), draw(plain, z))
    assert hasattr(fast, "style_dim") or not {"modulate", "styled_act"} & set(launches(draw, fast, z))


def test_mixed_precision_is_as_accurate_as_the_authors(build, kernel_device, family, is_real_on_cpu):
    if family == "rosinality" or is_real_on_cpu:
        pytest.skip("this network has no mixed precision here")
    skip_without_convolutions(torch.float16, kernel_device)
    plain, fast = build(kernel_device, half=True)
    z = latents(plain, 4)
    want = draw(plain, z, force_fp32=True)
    assert_same(draw(fast, z, force_fp32=True), want)
    assert 0 < difference(draw(fast, z), want) <= 1.5 * difference(draw(plain, z), want)


def test_a_products_bias_is_not_rounded_to_the_steps_of_its_result(kernel_device):
    """Between 2 and 4, float16 moves in steps of 2 ** -9. A bias below half of that would vanish at every pixel."""
    skip_without_convolutions(torch.float16, kernel_device)
    shape = families.stylegan3_layer("L0", 4, 1, [48, 48], 2, True)
    layer = stylegan3.SynthesisLayer(shape, 8, 16, False, 5).requires_grad_(False)
    for tensor, value in ((layer.weight, 1), (layer.affine.weight, 0), (layer.affine.bias, 1), (layer.bias, 0)):
        tensor.fill_(value)
    fusedops.accelerate(layer.to(kernel_device))
    x, w = (0.6 + 0.4 * torch.rand(1, 8, 48, 48)).half().to(kernel_device), torch.zeros(1, 16, device=kernel_device)
    without = layer(x, w).float()
    layer.bias.fill_(2**-11)
    assert (layer(x, w).float() - without).mean().item() == pytest.approx(2**-11 * 2**0.5, rel=0.2)


def watch(modules, seen):
    def keep(module, inputs, output):
        seen.append((type(module).__name__, [tensor.clone() for tensor in tensors_in((inputs, output))]))

    return [module.register_forward_hook(keep) for module in modules]


def test_hooks_see_what_they_saw(pair):
    z = latents(pair[0])
    for _ in range(CALLS):
        draw(pair[1], z)
    kinds = {type(module) for module in pair[0].modules()}
    for chosen in [kinds, *({kind} for kind in kinds)]:
        wanted, got, images = [], [], []
        for network, seen in zip(pair, (wanted, got)):
            handles = watch([module for module in network.modules() if type(module) in chosen], seen)
            images.append(draw(network, z))
            for handle in handles:
                handle.remove()
        assert_same(images[1], images[0])
        assert [(name, len(tensors)) for name, tensors in got] == [(name, len(tensors)) for name, tensors in wanted]
        for (_, ours), (_, theirs) in zip(got, wanted):
            for tensor, want in zip(ours, theirs):
                assert_same(tensor, want)


def test_a_hook_may_change_a_result_and_the_rest_still_gains(pair, launches):
    z = latents(pair[0])
    for network in pair:
        layers(network)[1].register_forward_hook(lambda _, __, y: y.mul_(0.5).flip(3))
    assert_same(draw(pair[1], z), draw(pair[0], z))
    assert launches(draw, pair[1], z).count("modulate") == len(layers(pair[1]))


def test_a_global_hook_sees_every_module(pair):
    z, counts = latents(pair[0]), []
    for network in pair:
        seen = []
        handle = torch.nn.modules.module.register_module_forward_hook(lambda *_, seen=seen: seen.append(1))
        try:
            for _ in range(CALLS):
                draw(network, z)
        finally:
            handle.remove()
        counts.append(len(seen))
    assert counts[0] == counts[1]


def test_the_parts_can_be_called_one_at_a_time(pair):
    """Each child of the synthesis network, with the arguments that it gets as written."""
    plain, fast = pair
    calls, twins = [], dict(zip(plain.modules(), fast.modules()))
    for module in getattr(plain, "synthesis", plain).modules():
        if type(module).__name__ in ("SynthesisBlock", "SynthesisLayer", "StyledConv", "ToRGB", "ToRGBLayer"):
            module.register_forward_pre_hook(lambda module, inputs: calls.append((module, inputs)))
    draw(plain, latents(plain))
    for module, inputs in list(calls):
        results = []
        for part in (module, twins[module]):
            torch.manual_seed(1)
            results.append(tensors_in(part(*inputs)))
        for got, want in zip(results[1], results[0]):
            assert_same(got, want)


def scale_through_data(network):
    for tensor in network.parameters():
        tensor.data.mul_(0.9).add_(0.01)


def replace_data(network):
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data * 0.9


def load(network):
    network.load_state_dict({name: tensor * 1.1 for name, tensor in network.state_dict().items()})


def move(network):
    device = next(network.parameters()).device
    scale_through_data(network.cpu().double())
    network.to(device, torch.float32)


def change_numbers(network):
    for module in network.modules():
        vars(module).update({name: 0.6 for name in ("conv_clamp", "negative_slope") if hasattr(module, name)})


def replace_a_method(network):
    layer = layers(network)[1]
    layer.forward = types.MethodType(lambda self, *a, **k: type(self).forward(self, *a, **k) * 2, layer)


def replace_a_class(network):
    layer = layers(network)[1]
    kind = type(layer)
    layer.__class__ = type(kind.__name__, (kind,), {"forward": lambda *a, **k: kind.forward(*a, **k) + 1})


@pytest.mark.parametrize(
    "edit", [scale_through_data, replace_data, load, move, change_numbers, replace_a_method, replace_a_class]
)
def test_an_edit_takes_effect_on_the_next_call(pair, edit):
    plain, fast = pair
    z = latents(plain)
    before = [draw(fast, z) for _ in range(CALLS)]
    for network in pair:
        edit(network)
    for _ in range(CALLS):
        assert_same(draw(fast, z), draw(plain, z))
    assert difference(before[-1], draw(plain, z)) > 1e-3
    assert_same(before[-1], before[0])


def test_a_replaced_helper_is_called(pair, monkeypatch):
    plain, fast = pair
    z = latents(plain)
    before = [draw(fast, z) for _ in range(CALLS)]
    names = vars(sys.modules[type(layers(plain)[0]).forward.__module__])
    name = "modulated_conv2d" if "modulated_conv2d" in names else "upfirdn2d"
    original = names[name]
    monkeypatch.setitem(names, name, lambda *arguments, **options: original(*arguments, **options) * 0.5)
    assert_same(draw(fast, z), draw(plain, z))
    assert difference(before[-1], draw(plain, z)) > 1e-3


def test_an_unknown_layer_still_has_a_fused_convolution(pair, monkeypatch, launches):
    plain, fast = pair
    kind = next(base for base in type(layers(plain)[0]).__mro__ if "forward" in vars(base))
    method, z = kind.forward.__wrapped__, latents(plain)
    monkeypatch.setattr(kind, "forward", lambda *arguments, **options: method(*arguments, **options) * 0.5)
    assert_same(draw(fast, z), draw(plain, z))
    assert launches(draw, fast, z).count("modulate") >= len(layers(fast)) - 1


def test_nothing_of_ours_is_stored(pair):
    plain, fast = pair
    z = latents(plain)
    images = [draw(fast, z) for _ in range(CALLS)]
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert [set(vars(module)) for module in fast.modules()] == [set(vars(module)) for module in plain.modules()]
    stored = pickle.dumps(fast)
    assert families.pickled_names(fast) == families.pickled_names(plain)
    for twin in (pickle.loads(stored), copy.deepcopy(fast)):
        assert_same(draw(twin, z), images[-1])


@pytest.mark.parametrize("trained", ["z", "weights", "one bias"])
def test_gradients_are_the_authors(pair, trained):
    z, results = latents(pair[0]), []
    for network in pair:
        biases = [tensor for name, tensor in layers(network)[1].named_parameters() if name.endswith("bias")]
        leaves = {"z": [z], "weights": list(network.parameters()), "one bias": biases[:1]}[trained]
        for _ in range(CALLS):
            draw(network, z.detach())
        for leaf in leaves:
            leaf.requires_grad_()
        gradients = torch.autograd.grad(draw(network, z).square().sum(), leaves, allow_unused=True)
        results.append(torch.cat([gradient.flatten() for gradient in gradients if gradient is not None]))
    assert difference(results[1], results[0]) < 1e-3  # A few activations change sides, by rounding.


def test_a_weight_that_is_an_ordinary_attribute_gets_its_gradient(pair):
    z, gradients = latents(pair[0]), []
    for network in pair:
        layer = getattr(layers(network)[1], "conv", layers(network)[1])
        weight = layer.weight.detach().requires_grad_()
        del layer.weight
        layer.weight = weight
        for _ in range(CALLS):
            (gradient,) = torch.autograd.grad(draw(network, z).square().sum(), weight)
        gradients.append(gradient)
    assert difference(gradients[1], gradients[0]) < 1e-3


def test_trainable_weights_are_fused_under_no_grad(pair, launches):
    fast = pair[1].requires_grad_()
    assert "modulate" in launches(torch.no_grad()(draw), fast, latents(fast))


@needs_torch(2, 4)
def test_autocast_runs_as_written(pair, launches):
    z = latents(pair[0])
    with torch.autocast(z.device.type):
        outcomes = []
        for network in pair:
            try:
                outcomes.append(draw(network, z).float().nan_to_num().tolist())
            except (AssertionError, RuntimeError) as error:  # Some of the real networks refuse it.
                outcomes.append(type(error))
    assert outcomes[0] == outcomes[1]


class Drawing(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, z):
        return draw(self.network, z)


def test_a_trace_has_the_authors_ops(pair):
    plain, fast = pair
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit._trace.trace(Drawing(fast), latents(fast), check_trace=False)
    z = latents(plain)
    assert_same(traced(z), draw(plain, z))


@needs_torch(2, 4)
def test_compile(pair):
    plain, fast = pair
    z = latents(plain)
    torch.compiler.reset()
    compiled = torch.compile(Drawing(fast), backend="eager")
    for _ in range(CALLS):
        assert_same(compiled(z), draw(plain, z))


@needs_torch(2, 9)
@pytest.mark.heavy
def test_onnx_has_only_standard_ops(pair, family):
    if family == "rosinality":
        pytest.skip("torch's converter stops on the real one, with or without us")
    pytest.importorskip("onnxscript")
    program = torch.onnx.export(Drawing(pair[1]).eval(), (latents(pair[1]),), verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}


def test_where_the_kernels_cannot_run_nothing_changes(build):
    plain, fast = build(torch.device("cpu"))
    z = latents(plain)
    assert torch.equal(draw(fast, z), draw(plain, z))


def test_accelerate_wants_a_module():
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module, got dict"):
        fusedops.accelerate({})
