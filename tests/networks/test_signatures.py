"""The binding's walk over a call's arguments and modules."""

import collections
import copy
import gc
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from fusedops import _native
from fusedops.graphs.keys import frozen
from fusedops.networks import recognition
from fusedops.ops.descriptions import describe_call


@pytest.fixture(params=["as this torch allows", "without DLPack"])
def describe(request, kernel_device):
    assert _native.serves(torch.empty(0, device=kernel_device))
    if request.param == "without DLPack":
        _native.adopt(_native._binary, None)
    yield lambda given, module: describe_call(given, module, recognition.HOOKS, frozen)
    _native.adopt(_native._binary)


@pytest.fixture
def network(kernel_device):
    made = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Sequential(nn.BatchNorm2d(2), nn.ReLU()), nn.ELU())
    made.taps, made.sizes, made.gain = [1, 2], np.ones(2), np.float64(2)
    return made.to(kernel_device)


def _reorder(network):
    network._modules = collections.OrderedDict(network._modules)
    network._modules.move_to_end("0")


def _replace_data(change):
    return lambda network: setattr(network[0].weight, "data", change(network[0].weight.data))


CHANGES = {
    "a number": lambda network: setattr(network[2], "alpha", 0.5),
    "a tuple": lambda network: setattr(network[0], "stride", (1, 2)),
    "a list, in place": lambda network: network.taps.append(3),
    "an array, in place": lambda network: network.sizes.fill(2),
    "a scalar of NumPy": lambda network: setattr(network, "gain", np.float64(3)),
    "a tensor for a number": lambda network: setattr(network, "gain", network[0].bias.detach()),
    "a new attribute": lambda network: setattr(network[1][1], "extra", None),
    "the mode": lambda network: network[1][0].eval(),
    "a dtype": _replace_data(torch.Tensor.double),
    "a shape": _replace_data(lambda weight: weight[:1]),
    "strides": _replace_data(lambda weight: weight.transpose(2, 3)),
    "an integer buffer": lambda network: network[1][0].num_batches_tracked.resize_(1),
    "no bias": lambda network: setattr(network[0], "bias", None),
    "no child": lambda network: network._modules.update({"2": None}),
    "a class": lambda network: setattr(network[1][1], "__class__", nn.SiLU),
    "the parent of a child": lambda network: network[1].add_module("2", network._modules.pop("2")),
    "the order of an OrderedDict": _reorder,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_another_description(describe, network, change):
    before = describe((), network)[:2]
    CHANGES[change](network)
    assert describe((), network)[:2] != before


def test_a_copy_with_other_values_has_the_same_description(describe, network):
    for other in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        other[0].weight.data.add_(1)
        other._private = object()
        assert {describe((), other)[:2]} == {describe((), network)[:2]}


def test_arguments_differ_by_their_nesting_and_names(describe, kernel_device):
    x = torch.ones(2, device=kernel_device)
    calls = [[[x], x], [[x, x]], [x, [x]], (x, [x]), [x, 1], [1, x], [x, True], {"a": x}, {"b": x}, [x[:1]], [x.long()]]
    assert len({describe(given, None)[:2] for given in calls}) == len(calls)


def test_tensors_and_classes_come_in_the_order_of_a_blueprint(describe, network):
    x = network.held = torch.ones(1)
    _, _, tensors, kinds = describe(([x], {"noise": x}), network)
    assert list(map(id, tensors)) == list(map(id, [x, x, x, *network.state_dict(keep_vars=True).values()]))
    assert kinds == list(map(type, network.modules()))


def test_only_a_hook_within_the_module_counts(describe, network):
    network.register_forward_hook(print)
    assert describe((), network)
    hook = network[1][1].register_forward_pre_hook(print)
    assert describe((), network) is None
    hook.remove()
    assert describe((), network)


def test_a_module_that_contains_itself_is_an_error(describe, network):
    network[1].add_module("loop", network)
    with pytest.raises(RecursionError):
        describe((), network)


def test_it_keeps_no_reference(describe, network):
    watched = network[0], network[0].weight, network.taps, network[0].stride, vars(network), network._modules
    gc.collect()
    before = list(map(sys.getrefcount, watched))
    for _ in range(3):
        describe([network.taps], network)
    assert list(map(sys.getrefcount, watched)) == before
