"""NCSN++, fused, against its code as written."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import fusedops
from fusedops.networks import explaining
from fusedops.networks.families.ncsnpp import layers, plain
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned, scope
from tests.helpers import needs_torch
from tests.networks import diffusion, families
from tests.networks.diffusion import arguments_for, blocks_of, error, real_valued

trains = needs_torch(2, 3)
ROUNDING = 2e-5


def is_fused(module):
    outcome = learned.outcomes.get(module)
    return isinstance(outcome, Plan) and not outcome.obstacle


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments), torch.rand(3, device=arguments[-1][0].device)


def sample(network, arguments):
    with torch.no_grad():
        return network(*arguments)


def gradients(network, arguments, gain=1):
    """For each argument that can have one, and then for all the weights as one."""
    own = [t.detach().requires_grad_(t.is_floating_point() or t.is_complex()) for t in arguments]
    y, weights = real_valued(network(*own)), [p for p in network.parameters() if p.requires_grad]
    dy = torch.arange(y.numel()).cos().view(y.shape).to(y) * gain
    wanted = [t for t in own if t.requires_grad]
    found = torch.autograd.grad(y, wanted + weights, dy, allow_unused=True)
    for_weights = [each.flatten() for each in found[len(wanted) :] if each is not None]
    return [*(each for each in found[: len(wanted)] if each is not None), torch.cat(for_weights)]


@pytest.fixture
def in_float16(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def test_sampling_gives_the_authors_result(denoisers, launches):
    theirs, ours = denoisers
    for batch in (2, 1):
        arguments = arguments_for(theirs, batch)
        got, want = sample(ours, arguments), sample(theirs, arguments)
        assert error(got, want) < ROUNDING
        assert got.is_contiguous()
        assert is_fused(ours)
    assert launches(sample, ours, arguments).count("group_norm") > 2 * len(blocks_of(ours))


@trains
@pytest.mark.parametrize("route", ["tape", "graph"])
def test_training_gives_the_authors_gradients_and_draws_torchs_masks(denoisers, request, monkeypatch, route):
    request.getfixturevalue("with_graphs")
    monkeypatch.setenv("FUSEDOPS_GRAPHS", str(int(route == "graph")))
    theirs, ours = (network.train() for network in denoisers)
    for _ in range(6 if route == "tape" else 4):
        arguments = arguments_for(theirs)
        (got, our_next), (want, their_next) = (seeded(gradients, side, arguments) for side in (ours, theirs))
        assert len(got) == len(want)
        assert max(map(error, got, want)) < 10 * ROUNDING
        assert torch.equal(our_next, their_next)
    assert is_fused(ours)
    assert families.has_backward_graphs() if route == "graph" else learned.outcomes[ours].tape


@trains
def test_each_weight_has_its_own_gradient(denoisers):
    theirs, ours = denoisers
    arguments = arguments_for(theirs)
    for network in denoisers:
        real_valued(network(*arguments)).square().sum().backward()
    largest = max(p.grad.norm() for p in theirs.parameters() if p.grad is not None)
    for (name, want), got in zip(theirs.named_parameters(), ours.parameters()):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            assert (got.grad - want.grad).norm() < 1e-3 * want.grad.norm() + 1e-6 * largest, name
            assert got.grad.stride() == got.stride()
    addresses = [p.grad.data_ptr() for p in ours.parameters() if p.grad is not None]
    assert len(set(addresses)) == len(addresses)  # Or clipping would scale one of them twice.


@needs_torch(2, 3)
@pytest.mark.parametrize("graphs", ["0", "1"])
def test_graphs_and_tapes_follow_the_weights_that_an_average_copies_in(denoisers, with_graphs, monkeypatch, graphs):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", graphs)
    theirs, ours = denoisers
    for step in range(6):
        arguments = arguments_for(theirs, 1)
        assert error(sample(ours, arguments), sample(theirs, arguments)) < ROUNDING
        for first, second in zip(theirs.parameters(), ours.parameters()):
            second.data.copy_(first.data.mul_(1 + 0.01 * step))
    plan = learned.outcomes[ours]
    assert plan.is_replayed if graphs == "1" else plan.tape, plan.why_no_tape


@trains
def test_float16_operands_give_the_precision_of_tf32(denoisers, monkeypatch, launches):
    theirs, ours = (network.train() for network in denoisers)
    arguments = arguments_for(theirs)
    want = [seeded(function, theirs, arguments)[0] for function in (sample, gradients)]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    got = [seeded(function, ours, arguments)[0] for function in (sample, gradients)]
    assert 0 < error(got[0], want[0]) < 3e-3
    assert max(map(error, got[1], want[1])) < 4e-2
    assert "scale_weights" in launches(sample, ours, arguments)


@trains
@pytest.mark.parametrize("denoiser", ["ddpmpp"])
def test_the_input_and_the_result_are_rounded_no_more_than_as_written(denoisers, monkeypatch, kernel_device):
    """A trained network passes its input almost straight to its result, so those two roundings outweigh all others."""
    theirs, ours = denoisers
    for network in denoisers:
        for block in blocks_of(network):
            block.Conv_1.weight.data *= 1e-4
    arguments = arguments_for(theirs)
    want, given, convolve = sample(theirs, arguments), [], torch.conv2d
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch, "conv2d", lambda x, *rest: given.append(x) or convolve(x, *rest))
    got = sample(ours, arguments)
    assert (given[0].shape, given[0].stride()) == (arguments[0].shape, arguments[0].stride())
    assert error(got, want) < (ROUNDING if kernel_device.type == "cpu" else 2e-3)  # Only a GPU has TF32.


def _rescale(network, kind, factor):
    for block in blocks_of(network):
        if kind == "first convolutions":
            block.Conv_0.weight.data *= factor
        elif kind == "one row":
            block.Conv_0.weight.data[1] *= factor
        elif kind == "one channel":  # The product stays as it was, for an activation that is linear on either side.
            block.GroupNorm_1.weight.data[2] *= factor
            block.GroupNorm_1.bias.data[2] *= factor
            block.Conv_1.weight.data[:, 2] /= factor
        elif kind == "norms":
            block.GroupNorm_0.weight.data *= factor
            block.GroupNorm_0.bias.data *= factor


@trains
@pytest.mark.parametrize("denoiser", ["ncsnpp"])
@pytest.mark.parametrize("factor", [0, 1e-12, 1e12])
@pytest.mark.parametrize(
    "kind", ["first convolutions", "one row", "one channel", "norms", "last layer", "input", "loss"]
)
def test_no_size_of_weights_or_inputs_leaves_float16s_range(denoisers, monkeypatch, kind, factor):
    theirs, ours = denoisers
    factor = factor or (1e-6 if kind in ("one channel", "last layer", "loss") else 0)
    for network in denoisers:
        _rescale(network, kind, factor)
        if kind == "last layer":
            network.all_modules[-1].weight.data *= factor
            network.all_modules[-1].bias.data *= factor
    arguments, gain = arguments_for(theirs), factor if kind == "loss" else 1
    arguments[0] *= factor if kind == "input" else 1
    want = [sample(theirs, arguments), *gradients(theirs, arguments, gain)]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    got = [sample(ours, arguments), *gradients(ours, arguments, gain)]
    assert is_fused(ours)
    assert error(got[0], want[0]) < 5e-3
    assert all(error(first, second) < 3e-2 for first, second in zip(got[1:], want[1:]) if second.any())


@trains
@pytest.mark.parametrize("denoiser", ["ncsnpp", "ddgan"])
@pytest.mark.parametrize("gain", [1e-15, float("inf"), float("nan")])
def test_an_images_gradient_does_not_suffer_from_its_neighbours(denoisers, monkeypatch, gain):
    theirs, ours = denoisers
    arguments = arguments_for(theirs)
    gains = torch.tensor([gain, 1]).view(2, 1, 1, 1).to(arguments[0].device)
    want = gradients(theirs, arguments, gains)[0]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    got = gradients(ours, arguments, gains)[0]
    assert error(got[1], want[1]) < 1e-2
    assert error(got[0], want[0]) < 1e-2 if gain < 1 else not got[0].isfinite().any()


@needs_torch(2, 4)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_under_autocast_it_has_the_authors_dtype_and_no_larger_error(denoisers, denoiser, with_graphs, checked, dtype):
    if denoiser.startswith("sgmse"):
        pytest.skip("as written, sgmse has no complex bfloat16, and few ops for complex float16")
    theirs, ours = denoisers
    arguments = arguments_for(theirs)
    exact = [sample(theirs, arguments), *gradients(theirs, arguments)]

    def errors(network):
        cast = torch.autocast(arguments[0].device.type, dtype)(network.__call__)
        cast.parameters = network.parameters
        found = [sample(cast, arguments), *gradients(cast, arguments)]
        return found[0].dtype, [error(got.to(want.dtype), want) for got, want in zip(found, exact)]

    their_dtype, their_errors = errors(theirs)
    for _ in range(4):
        our_dtype, our_errors = errors(ours)
        assert our_dtype == their_dtype
        assert our_errors[0] < 1.5 * their_errors[0]
        assert our_errors[-1] < 2 * their_errors[-1]
    assert learned.outcomes[ours].is_replayed


@needs_torch(2, 4)
@pytest.mark.parametrize("denoiser", ["cld"])
def test_weights_that_underflow_under_autocast_raise_no_alarm(denoisers, checked):
    _, ours = denoisers
    ours.all_modules[-1].weight.data.normal_(0, 1e-7)
    ours.all_modules[-1].bias.data.zero_()
    arguments = arguments_for(ours)
    with torch.autocast(arguments[0].device.type, torch.float16):
        gradients(ours, arguments)
    assert is_fused(ours)


@trains
@pytest.mark.usefixtures("in_float16", "checked", "with_graphs")
@pytest.mark.parametrize("graphs", ["0", "1"])
def test_the_checks_pass(denoisers, monkeypatch, graphs):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", graphs)
    _, ours = denoisers
    for _ in range(5):
        gradients(ours.train(), arguments_for(ours))
    plan = learned.outcomes[ours]
    assert plan.is_replayed if graphs == "1" else plan.tape, plan.why_no_tape


@trains
@pytest.mark.parametrize("denoiser", ["ncsnpp"])
def test_the_checks_catch_a_wrong_step(denoisers, checked, monkeypatch):
    theirs, ours = denoisers
    monkeypatch.setattr(layers, "activation_of", lambda _: ("relu", 0))
    arguments = arguments_for(theirs)
    with pytest.warns(RuntimeWarning, match="stopped accelerating NCSNpp.forward"):
        assert error(sample(ours, arguments), sample(theirs, arguments)) < ROUNDING
    learned.distrusted.clear()


@trains
@pytest.mark.parametrize("denoiser", ["ncsnpp"])
def test_a_second_derivative_is_the_authors(denoisers):
    def curvature(network, arguments):
        x = arguments[0].detach().requires_grad_()
        (slope,) = torch.autograd.grad(network(x, *arguments[1:]).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    arguments = arguments_for(denoisers[0])
    want, got = (seeded(curvature, network.train(), arguments)[0] for network in denoisers)
    assert error(got, want) < 10 * ROUNDING


@trains
@pytest.mark.parametrize("denoiser", ["ncsnpp", "ddpmpp"])
def test_a_channels_last_batch_as_score_sdes_data_loader_gives(denoisers, kernel_device):
    theirs, ours = (network.train() for network in denoisers)
    arguments = arguments_for(theirs)
    arguments[0] = arguments[0].contiguous(memory_format=torch.channels_last)
    with fusedops.as_written():
        want = seeded(sample, theirs, arguments)[0]
    got = seeded(sample, ours, arguments)[0]
    assert families.difference(got, want) < ROUNDING
    assert is_fused(ours) or kernel_device.type == "cpu"


@needs_torch(2, 4)
@pytest.mark.parametrize("denoiser", ["ncsnpp", "ddgan"])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_blocks_of_a_network_that_is_hooked_are_fused_one_by_one(denoisers, checked, autocast):
    theirs, ours = denoisers
    seen = []
    for network in denoisers:
        for block in network.all_modules:
            block.register_forward_hook(lambda _, __, y: seen.append((y.dtype, y.stride())))
    for _ in range(3):
        arguments = arguments_for(theirs)
        with torch.autocast(arguments[0].device.type, torch.float16, enabled=autocast):
            assert error(sample(ours, arguments), sample(theirs, arguments)) < (1e-2 if autocast else ROUNDING)
        assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
        seen.clear()
    assert not is_fused(ours)
    assert all(learned.outcomes[block].tape for block in blocks_of(ours))


def _first(network):
    return blocks_of(network)[0]


def _tile(network, monkeypatch):
    conv = _first(network).Conv_0
    conv._conv_forward = lambda *given: nn.Conv2d._conv_forward(conv, *given).roll(1, 3)


def _replace_on(owner, name):
    def replace(network, monkeypatch):
        if not hasattr(getattr(owner, name), "is_ours"):
            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *given, **named: original(*given, **named) * 0.9)
            getattr(owner, name).is_ours = True

    return replace


def _set(path, value):
    def change(network, _):
        *way, name = path.split(".")
        owner = network if way[0] == "network" else _first(network)
        for part in way[1:]:
            owner = getattr(owner, part)
        setattr(owner, name, copy.deepcopy(value))

    return change


CHANGES = {
    "centered": _set("network.config.data.centered", True),
    "scale_by_sigma": _set("network.config.model.scale_by_sigma", False),
    "circular padding": _set("block.Conv_0.padding_mode", "circular"),
    "a method of one convolution": _tile,
    "a method of all convolutions": _replace_on(nn.Conv2d, "_conv_forward"),
    "a replaced activation": _replace_on(nn.functional, "silu"),
    "a replaced norm": _replace_on(nn.GroupNorm, "forward"),
    "no bias": _set("block.Conv_1.bias", None),
    "another activation": _set("block.act", nn.ReLU()),
    "an activation in place": _set("block.act", nn.SiLU(inplace=True)),
    "an unknown activation": _set("block.act", nn.Tanh()),
    "no dropout layer": _set("block.Dropout_0", nn.ReLU()),
    "one group": _set("block.GroupNorm_1.num_groups", 1),
    "eps": _set("block.GroupNorm_1.eps", 0.5),
    "skip_rescale": _set("block.skip_rescale", False),
}


@pytest.mark.parametrize("denoiser", ["ncsnpp"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_obeyed(denoisers, monkeypatch, change):
    theirs, ours = denoisers
    arguments = arguments_for(theirs)
    before = sample(ours, arguments)
    for network in denoisers:
        CHANGES[change](network, monkeypatch)
    want = sample(theirs, arguments)
    assert error(before, want) > 1e-3
    assert error(sample(ours, arguments), want) < ROUNDING


def test_a_setting_that_is_an_object_leaves_the_network_as_written(kernel_device):
    theirs = diffusion.build("ncsnpp", None, kernel_device)
    theirs.config.data.centered = {"not": "empty"}
    ours, arguments = fusedops.accelerate(copy.deepcopy(theirs)), arguments_for(theirs)
    assert error(sample(ours, arguments), sample(theirs, arguments)) < ROUNDING
    assert "config.data.centered is not a number" in explaining.explanation(ours)


def test_widths_that_tensor_cores_do_not_take_run_as_written(kernel_device):
    theirs = plain.NCSNpp(diffusion.SMALL._replace(widths=[12, 12])).to(kernel_device).eval()
    ours, arguments = fusedops.accelerate(copy.deepcopy(theirs)), arguments_for(theirs)
    for _ in range(2):
        assert error(sample(ours, arguments), sample(theirs, arguments)) < ROUNDING
    assert not is_fused(ours)


def test_explain_and_pickles(denoisers):
    theirs, ours = denoisers
    sample(ours, arguments_for(ours))
    assert explaining.explanation(ours).startswith(f"{type(ours).__name__} is wholly accelerated")
    assert families.pickled_names(ours) == families.pickled_names(theirs)
    assert pickle.load(io.BytesIO(pickle.dumps(ours))).state_dict().keys() == theirs.state_dict().keys()


@trains
@pytest.mark.parametrize("denoiser", ["ncsnpp"])
@pytest.mark.parametrize("kernel_device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_data_parallels_replicas_in_their_threads(denoisers, monkeypatch):
    """Both are on one GPU. Under the drop-in, every module is accelerated."""
    theirs, ours = denoisers
    arguments, replicas = arguments_for(theirs, 4), []
    want = gradients(theirs, arguments)
    monkeypatch.setattr(scope, "is_everything", True)

    def in_parallel(*given):
        replicas[:] = [nn.parallel.replicate(ours, [0])[0] for _ in range(2)]
        halves = list(zip(*(tensor.chunk(2) for tensor in given)))
        return torch.cat(nn.parallel.parallel_apply(replicas, halves, devices=[0, 0]))

    in_parallel.parameters = ours.parameters
    for _ in range(5):
        assert max(map(error, gradients(in_parallel, arguments), want)) < 10 * ROUNDING
    assert all(map(is_fused, replicas))


@trains
@pytest.mark.filterwarnings("error:Grad strides")
@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("denoiser", ["ncsnpp", "cld"])
def test_distributed_data_parallel_trains_to_the_same_weights(denoisers, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    start = torch.cat([p.detach().flatten() for p in denoisers[0].parameters()])
    try:
        for network in denoisers:
            torch.manual_seed(0)
            wrapped = nn.parallel.DistributedDataParallel(network.train())
            optimizer = torch.optim.SGD(network.parameters(), 0.05)
            for _ in range(5):
                optimizer.zero_grad()
                wrapped(*arguments_for(network)).square().mean().backward()
                nn.utils.clip_grad_norm_(network.parameters(), 0.5)
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    want, got = (torch.cat([p.detach().flatten() for p in network.parameters()]) - start for network in denoisers)
    assert error(got, want) < 1e-3
    assert learned.outcomes[denoisers[1]].is_replayed
