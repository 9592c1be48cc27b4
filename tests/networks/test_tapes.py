"""Calls that have no graph are repeated from tapes: layers within an unknown network, and networks beside a thread."""

import threading

import pytest
import torch

import fusedops
from fusedops.graphs import cuda
from fusedops.networks import calls, patching, repeats, signatures, twins
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned
from tests.networks import sides
from tests.networks.families import assert_same, draw, latents, layers, recordings

pytestmark = pytest.mark.skipif(not repeats.ARE_SUPPORTED, reason="tapes need torch 2.1")


@pytest.fixture
def fork(pair, monkeypatch):
    """The pair, whose network has a `forward` of its own."""
    kind = next(base for base in type(getattr(pair[0], "synthesis", pair[0])).__mro__ if "forward" in vars(base))
    method = kind.forward.__wrapped__
    monkeypatch.setattr(kind, "forward", lambda self, *arguments, **options: method(self, *arguments, **options))  # noqa: PLW0108
    return pair


def assert_same_calls(plain, fast, count):
    for seed in range(count):
        z, images = latents(plain), []
        for network in (plain, fast):
            torch.manual_seed(seed)
            images.append([draw(network, z, random=True), torch.rand(3, device=z.device)])
            for parameter in network.parameters():
                parameter.data = parameter.data * 0.99
        assert_same(images[1][0], images[0][0])
        assert torch.equal(images[1][1], images[0][1])


def halved(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), device=tensor.device).copy_(tensor / 2)


def without_steps(monkeypatch):
    monkeypatch.setattr(twins.Twin, "__call__", lambda *_, **__: pytest.fail("this call has no tape"))


@pytest.mark.parametrize("checks", "01")
def test_the_layers_of_a_fork(fork, monkeypatch, checks):
    monkeypatch.setenv("FUSEDOPS_CHECKS", checks)
    assert_same_calls(*fork, 5)
    without_steps(monkeypatch)
    assert_same_calls(*fork, 2)


@pytest.mark.usefixtures("with_graphs", "checked")
def test_a_network_beside_another_thread(pair, monkeypatch):
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        assert_same_calls(*pair, 5)
        without_steps(monkeypatch)
        assert_same_calls(*pair, 2)
    finally:
        done.set()


@pytest.mark.usefixtures("with_graphs", "checked", "as_by_default")
@pytest.mark.parametrize("can_free", [False, True])
def test_a_network_gets_a_tape_if_its_graph_would_leave_workspaces_behind(pair, monkeypatch, capsys, can_free):
    monkeypatch.setattr(cuda, "can_free_cublas_workspaces", lambda: can_free)
    plain, fast = pair
    for _ in range(6):
        z = latents(plain)
        assert_same(draw(fast, z), draw(plain, z))
    fusedops.explain(fast)
    said = capsys.readouterr().out
    assert bool(recordings()) == can_free
    assert ("from a tape. It has no CUDA graph: beside the program's own streams" in said) != can_free


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("loss_of", [sides.generator_loss, sides.discriminator_loss])
def test_training_without_graphs(gans, request, monkeypatch, loss_of):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")
    both = sides.Sides(gans)
    both.train(loss_of, calls=5)
    # NVIDIA's own MinibatchStdLayer makes a tensor of its group's size and reads that back, which no tape can repeat.
    is_nvidias = request.config.getoption("--family") not in (None, "rosinality")
    untaped = {type(module).__name__ for module, plan in learned.outcomes.items() if getattr(plan, "why_no_tape", None)}
    assert untaped == ({"Discriminator"} if is_nvidias else set())
    monkeypatch.setenv("FUSEDOPS_CHECKS", "0")  # A later check would run the author's code on the twins.
    if not untaped:
        without_steps(monkeypatch)
    both.train(loss_of, calls=2)
    both.train(loss_of, sides.backward_twice, calls=1)


@pytest.mark.usefixtures("checked")
def test_a_wrong_tape_is_caught(fork, monkeypatch):
    given = repeats._with_draws
    assert_same_calls(*fork, 2)
    monkeypatch.setattr(repeats, "_with_draws", lambda *each: [halved(tensor) for tensor in given(*each)])
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")
    with pytest.warns(RuntimeWarning, match="its tape gave"):
        assert_same_calls(*fork, 2)
    learned.distrusted.clear()


@pytest.mark.parametrize("is_torch_old", [False, True])
def test_a_small_layer_without_a_tape_runs_as_written(fork, monkeypatch, launches, is_torch_old):
    if is_torch_old:
        monkeypatch.setattr(repeats, "ARE_SUPPORTED", False)
    else:
        monkeypatch.setattr(repeats.tapes, "_is_allocated_by_us", lambda: False)
    assert_same_calls(*fork, 7)
    assert "modulate" not in launches(draw, fork[1], latents(fork[1]), random=True)
    monkeypatch.setattr(calls, "_LEAST_WITHOUT_A_TAPE", 0)
    assert "modulate" in launches(draw, fork[1], latents(fork[1]), random=True)


def test_a_layer_that_is_never_accelerated_is_seldom_looked_at(fork, monkeypatch):
    plain, fast = fork
    looks, obstacle = [], patching._Entry._obstacle
    monkeypatch.setattr(patching, "_DECLINES_BEFORE_RESTING", 2)
    monkeypatch.setattr(patching, "_CALLS_FOR_EACH_LOOK", 5)
    monkeypatch.setattr(patching._Entry, "_obstacle", lambda entry, *given: looks.append(entry) or "a reason")
    for _ in range(10):
        draw(fast, latents(fast))
    of_layers = [entry for entry in looks if entry._bare is type(layers(fast)[0]).forward.__wrapped__]
    assert 0 < len(of_layers) <= 2 + 10 * len(layers(fast)) // 5
    monkeypatch.setattr(patching._Entry, "_obstacle", obstacle)
    assert_same_calls(plain, fast, 6)
    assert any(isinstance(plan, Plan) and plan.tape and not plan.pool for plan in learned.plans.values())


def test_a_network_with_an_unknown_layer_is_seldom_walked_and_recovers(pair, monkeypatch):
    plain, fast = pair
    network, walked, describe = getattr(fast, "synthesis", fast), [], signatures.describe_call
    monkeypatch.setattr(patching, "_DECLINES_OF_A_NETWORK", 2)
    monkeypatch.setattr(patching, "_CALLS_FOR_EACH_LOOK", 5)
    monkeypatch.setattr(signatures, "describe_call", lambda *given: walked.append(given[1]) or describe(*given))
    network.stranger = torch.nn.Tanh()
    looks = []
    for _ in range(7):
        walked.clear()
        with fusedops.as_written():
            draw(fast, latents(fast))
        assert_same_calls(plain, fast, 1)
        looks.append(network in walked)
    assert looks == [True, True, False, False, False, True, False]
    del network.stranger
    assert_same_calls(plain, fast, 4)
    assert isinstance(learned.outcomes[network], Plan)
    assert not learned.unknown_networks


def test_a_hook_ends_the_search_for_a_trained_weight(pair):
    network = pair[1].requires_grad_()
    assert signatures.is_trained(network)
    layers(network)[0].register_forward_hook(lambda *_: None)
    assert not signatures.is_trained(network)


@pytest.mark.usefixtures("as_by_default")
@pytest.mark.parametrize(("least", "is_fused"), [(2 * 24 * (16 + 24 * 9) + 1, False), (2 * 24 * (16 + 24 * 9), True)])
def test_a_convolution_by_itself_is_fused_only_if_it_is_large(edited, monkeypatch, launches, least, is_fused):
    """Its input counts, and so do its weights for each image."""
    plain, fast = edited({})
    x, z = torch.randn(2, 24, 4, 4).to(latents(plain)), latents(plain)
    assert not launches(fast.conv1.conv, x, z)
    monkeypatch.setattr(patching, "_LEAST_FOR_A_BARE_CONVOLUTION", least)
    assert ("modulate" in launches(fast.conv1.conv, x, z)) == is_fused
    assert_same(fast.conv1.conv(x, z), plain.conv1.conv(x, z))
