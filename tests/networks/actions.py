"""Things that real programs do to a network between its calls. test_sequences.py puts them in random orders.

Each takes a `Program` and a number that picks the layer, and does the same to either side of a comparison.
"""

import contextlib
import functools
import sys

import torch

from fusedops.ops import modulated_conv2d
from tests.networks import families


class Program:
    """A generator, its discriminator, and all that the program has seen of them."""

    def __init__(self, generator, discriminator):
        self.generator, self.discriminator = generator, discriminator
        self.networks = torch.nn.ModuleList([generator, discriminator])
        self.device = next(generator.parameters()).device
        self.seen = []  # Pairs of a label and a tensor or None.
        self.handles, self.hooks_given_none = [], set()
        self.others_modules = set()  # Those of the program that it is compared with.
        self.inputs = []  # Those of the present step.

    def see(self, label, value):
        self.seen.append((label, None if value is None else value.detach().clone()))

    def layer(self, pick):
        layers = families.layers(self.generator)
        return layers[pick % len(layers)]

    def convolution(self, pick):
        return getattr(self.layer(pick), "conv", self.layer(pick))

    def module(self, pick):
        modules = [module for module in self.networks.modules() if "forward" in dir(module) and module._parameters]
        return modules[pick % len(modules)]


def _first_tensor(value):
    return value[0] if isinstance(value, tuple) else value


def forward_hook(program, pick):
    hook = lambda _, __, result: program.see("value in a hook", _first_tensor(result))  # noqa: E731
    program.handles.append(program.module(pick).register_forward_hook(hook))


def hook_that_changes_a_result(program, pick):
    program.handles.append(program.layer(pick).register_forward_hook(lambda _, __, result: result * 0.5))


def hook_on_each_affine_layer(program, _):
    for name, module in program.generator.named_modules():
        if name.endswith(("affine", "modulation")):
            program.handles.append(module.register_forward_hook(lambda _, __, styles: styles + 0.1))


def pre_hook(program, pick):
    program.handles.append(program.module(pick).register_forward_pre_hook(lambda *_: program.see("pre-hook", None)))


def global_hook(program, _):
    def hook(module, *_):
        if module not in program.others_modules:  # So it would see a copy that was called behind its back.
            program.see(f"call of {type(module).__name__}", None)

    program.handles.append(torch.nn.modules.module.register_module_forward_hook(hook))


def backward_hook(program, pick):
    hook = lambda _, __, gradients: program.see("gradient in a hook", gradients[0])  # noqa: E731
    program.handles.append(program.layer(pick).register_full_backward_hook(hook))


def hook_on_features(program, pick):
    """It sees what `retain_grad` would."""
    blocks = [module for module in program.generator.modules() if type(module).__name__ == "SynthesisBlock"]

    def hook(_, __, result):
        if _first_tensor(result).requires_grad:
            _first_tensor(result).register_hook(lambda gradient: program.see("gradient of features", gradient))

    chosen = blocks[pick % len(blocks)] if blocks else program.layer(pick)
    program.handles.append(chosen.register_forward_hook(hook))


def hook_on_each_parameter(program, _):
    def clip(name, gradient):
        if gradient is None:  # Few programs' hooks would survive this.
            program.hooks_given_none.add(name)
        return gradient if gradient is None else gradient.clamp(-50, 50)

    for name, parameter in program.networks.named_parameters():
        was_trained = parameter.requires_grad
        program.handles.append(parameter.requires_grad_().register_hook(functools.partial(clip, name)))
        parameter.requires_grad_(was_trained)


def remove_hooks(program, _):
    while program.handles:
        program.handles.pop().remove()


def _floats(network):
    tensors = [*network.named_parameters(), *network.named_buffers()]
    return [tensor for name, tensor in tensors if not name.endswith(("filter", "kernel"))]


def _factor(pick):
    return 0.8 if pick % 2 else 1.25


def edit_in_place(program, pick):
    with torch.no_grad():
        for tensor in _floats(program.networks[pick // 2 % 2]):
            tensor.mul_(_factor(pick))


def edit_through_data(program, pick):
    """So does a fused optimizer: no version counter moves."""
    for tensor in _floats(program.networks[pick // 2 % 2]):
        tensor.data.mul_(_factor(pick))


def replace_data(program, pick):
    for tensor in _floats(program.networks[pick // 2 % 2]):
        tensor.data = tensor.data * _factor(pick)


def load_state_dict(program, _):
    program.networks.load_state_dict({name: tensor.clone() for name, tensor in program.networks.state_dict().items()})


def redraw_noise(program, _):
    for name, buffer in program.generator.named_buffers():
        if "noise" in name:
            buffer.normal_()


def move_and_back(program, _):
    program.networks.to("cpu", torch.float64)
    # Something else takes the memory that the weights had.
    taken = [torch.full(tensor.shape, 7.0, device=program.device) for tensor in _floats(program.networks)]
    program.networks.to(program.device, torch.float32)
    del taken


def change_layout(program, pick):
    layout = torch.channels_last if pick % 2 else torch.contiguous_format
    for parameter in program.generator.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=layout)


def change_mode(program, pick):
    program.networks.train(pick % 2 == 0)


def lower_the_clamps(program, _):
    for module in program.networks.modules():
        if getattr(module, "conv_clamp", None) is not None:
            module.conv_clamp = 1


def change_a_slope(program, pick):
    for module in program.networks.modules():
        for name in ("act_gain", "scale"):
            if name in vars(module):
                setattr(module, name, getattr(module, name) * (1.05 if pick % 2 else 0.95))


def make_a_number_a_parameter(program, pick):
    convolution = program.convolution(pick)
    affine = convolution.affine if hasattr(convolution, "affine") else convolution.modulation
    name = "weight_gain" if hasattr(affine, "weight_gain") else "scale"
    setattr(affine, name, torch.nn.Parameter(torch.as_tensor(getattr(affine, name)).float().to(program.device)))


def make_a_parameter_a_number(program, pick):
    if "noise_strength" in program.layer(pick)._parameters:
        del program.layer(pick).noise_strength
        program.layer(pick).noise_strength = 0.25


def give_each_channel_a_magnitude(program, pick):
    layer = program.layer(pick)
    if hasattr(layer, "magnitude_ema"):
        layer.magnitude_ema = torch.linspace(0.5, 2, layer.weight.shape[1], device=program.device)


def add_dropout_to_a_weight(program, pick):
    if not torch.nn.utils.parametrize.is_parametrized(program.convolution(pick)):
        torch.nn.utils.parametrize.register_parametrization(program.convolution(pick), "weight", torch.nn.Dropout(0.2))


def refill_the_inputs(program, _):
    for tensor in program.inputs:
        tensor.data.normal_()


def edit_the_inputs(program, _):
    with torch.no_grad():
        for tensor in program.inputs:
            tensor.mul_(0.5)


def call_again(program, pick):
    with torch.set_grad_enabled(pick % 2 == 0):
        images = families.draw(program.generator, families.latents(program.generator), random=True)
        program.see("scores", families.judge(program.discriminator, images))


def empty_the_cache(*_):
    torch.cuda.empty_cache()


HOOKS = [
    forward_hook,
    hook_that_changes_a_result,
    hook_on_each_affine_layer,
    pre_hook,
    global_hook,
    backward_hook,
    hook_on_features,
    hook_on_each_parameter,
]
# After these the network is as plain as before, so it is still accelerated.
EDITS = [
    edit_in_place,
    edit_through_data,
    replace_data,
    load_state_dict,
    redraw_noise,
    move_and_back,
    change_mode,
    change_a_slope,
    lower_the_clamps,
    empty_the_cache,
]
SURGERY = [
    change_layout,
    make_a_number_a_parameter,
    make_a_parameter_a_number,
    give_each_channel_a_magnitude,
    add_dropout_to_a_weight,
]
BETWEEN_PASSES = [*EDITS, refill_the_inputs, edit_the_inputs, call_again, hook_on_each_parameter, global_hook]


@contextlib.contextmanager
def _set(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _called(setter, value, before):
    setter(value)
    try:
        yield
    finally:
        setter(before)


def deterministic(_):
    return _called(lambda is_on: torch.use_deterministic_algorithms(is_on, warn_only=True), True, False)


def with_tf32(_):
    return _set(torch.backends.cudnn, "allow_tf32", True)


def without_tensor_cores(_):
    """As on a V100 in float32."""
    return _set(modulated_conv2d, "has_tensor_cores", lambda *_: False)


def default_float64(_):
    return _called(torch.set_default_dtype, torch.float64, torch.float32)


def gradfix_of(program):
    names = vars(sys.modules[type(program.discriminator).forward.__module__])
    return names["conv2d_gradfix"] if "conv2d_gradfix" in names else names["conv2d_resample"].conv2d_gradfix


def replaced_convolution(_):
    """As for circular padding, which makes an image tile."""
    conv2d = torch.nn.functional.conv2d
    return _set(torch.nn.functional, "conv2d", lambda *given, **named: conv2d(*given, **named).roll(1, 3))


def no_weight_gradients(program):
    stack = contextlib.ExitStack()
    for name in ("enabled", "weight_gradients_disabled"):
        stack.enter_context(_set(gradfix_of(program), name, True))
    return stack


def saved_on_the_host(_):
    return torch.autograd.graph.save_on_cpu()


def ordinarily(_):
    return contextlib.nullcontext()


# Each takes a Program and gives a context manager.
SWITCHES = [
    deterministic,
    with_tf32,
    without_tensor_cores,
    default_float64,
    replaced_convolution,
    no_weight_gradients,
    saved_on_the_host,
]
