"""Calls that repeat are replayed as CUDA graphs, within bounds, and never at the program's expense."""

import gc
import random
import threading

import pytest
import torch

from fusedops._compat import tf32_switches
from fusedops.networks import capture, graphs
from fusedops.ops import modulated_conv2d
from tests.networks.families import assert_same, difference, draw, latents

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not capture.IS_SUPPORTED, reason="needs torch 2.1")]


@pytest.fixture
def warm(build):
    """A pair of networks, and latents for which the fast one has its graphs."""
    plain, fast = build(torch.device("cuda"))
    z = latents(plain)
    for _ in range(3):
        draw(fast, z)
    assert count() > 0
    return plain, fast, z


def count():
    return sum(device.count() for device in graphs._devices.values())


def test_a_replay_launches_nothing_from_python_and_keeps_its_results(warm, launches):
    plain, fast, z = warm
    assert launches(draw, fast, z) == []
    inputs = [latents(plain) for _ in range(4)]
    for got, given in zip([draw(fast, given) for given in inputs], inputs):
        assert_same(got, draw(plain, given))


def test_side_streams_and_threads_take_turns(warm):
    plain, fast, _ = warm
    inputs, results = [latents(plain) for _ in range(32)], {}
    torch.cuda.synchronize()

    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            for index in range(first, len(inputs), 4):
                torch.cuda._sleep(100_000 * first)
                results[index] = draw(fast, inputs[index])

    threads = [threading.Thread(target=work, args=[first]) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    for index, given in enumerate(inputs):
        assert_same(results[index], draw(plain, given))


def test_nothing_is_captured_while_another_thread_might_use_the_gpu(build):
    plain, fast = build(torch.device("cuda"))
    z, done = latents(plain), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        images = [draw(fast, z) for _ in range(5)]
    finally:
        done.set()
        thread.join()
    assert count() == 0
    assert_same(images[-1], draw(plain, z))


def test_the_programs_own_graph(warm):
    plain, fast, z = warm
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        image = draw(fast, z)
    z.copy_(latents(plain))
    graph.replay()
    assert_same(image, draw(plain, z))
    assert_same(draw(fast, z), image)


def test_inference_mode_on_either_side(build):
    plain, fast = build(torch.device("cuda"))
    z = latents(plain)
    for inference in (True, True, True, True, False, True):
        with torch.inference_mode(inference):
            image = draw(fast, z, random=True)
        assert image.is_inference() == inference
    assert count() > 0


def test_the_tf32_switch_is_obeyed(warm, monkeypatch):
    plain, fast, z = warm
    want = draw(plain, z)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    for _ in range(5):
        assert 2e-5 < difference(draw(fast, z), want) < 5e-3
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same(draw(fast, z), want)


def test_without_tf32_the_authors_convolutions_are_replayed(build, monkeypatch, launches):
    monkeypatch.setattr(modulated_conv2d, "tf32_switches", tf32_switches)
    plain, fast = build(torch.device("cuda"))
    z = latents(plain)
    assert "modulate" not in launches(draw, fast, z)
    for _ in range(4):
        assert_same(draw(fast, z), draw(plain, z))
    assert count() > 0
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert "modulate" in launches(draw, fast, z)


def test_the_number_of_graphs_is_bounded(warm, monkeypatch):
    plain, fast, z = warm
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 3)
    for psi in (0.1, 0.2, 0.3, 0.4, 0.5, 0.1):
        for _ in range(7):
            assert_same(draw(fast, z, psi=psi), draw(plain, z, psi=psi))
            assert count() <= 3


@pytest.mark.parametrize("share", [1e-9, 0.6], ids=["the graph is too large", "too little is free"])
def test_memory_is_bounded(build, monkeypatch, share):
    monkeypatch.setattr(graphs, "MEMORY_SHARE", share)
    plain, fast = build(torch.device("cuda"))
    z = latents(plain)
    for _ in range(8):
        assert_same(draw(fast, z), draw(plain, z))
    assert count() == 0


def fail_for_memory():
    torch.empty(1 << 50, device="cuda")


@pytest.mark.parametrize(
    "spoil", [fail_for_memory, lambda: torch.ones(1, device="cuda").item()], ids=["memory", "sync"]
)
def test_a_failed_capture_leaves_everything_working(build, monkeypatch, spoil):
    plain, fast = build(torch.device("cuda"))
    record, z = capture.Pool.record, latents(plain)
    with monkeypatch.context() as patch:
        patch.setattr(capture.Pool, "record", lambda pool, bodies: record(pool, [lambda: (bodies[0](), spoil())]))
        for _ in range(5):
            assert_same(draw(fast, z), draw(plain, z))
    assert count() == 0
    assert draw(fast, z, random=True).isfinite().all()
    torch.cuda.empty_cache()
    for _ in range(5):
        assert_same(draw(fast, z[:1]), draw(plain, z[:1]))
    assert count() > 0


def test_graphs_go_with_their_network_and_give_way_to_training(build):
    for ending in ("deleted", "trained"):
        plain, fast = build(torch.device("cuda"))
        z = latents(plain)
        for _ in range(4):
            assert_same(draw(fast, z), draw(plain, z))
        assert count() > 0
        if ending == "trained":
            draw(fast, z.requires_grad_())
            assert not [role for device in graphs._devices.values() for role in device.pools if role.name != "SMALL"]
        else:
            del fast
            gc.collect()
            assert count() == 0


def test_style_mixing_still_draws_in_python(build, family):
    if family != "rosinality":
        pytest.skip("only rosinality's generator mixes styles itself")
    plain, fast = build(torch.device("cuda"))
    styles = [latents(plain), latents(plain)]
    for seed in range(8):
        images = []
        for network in (plain, fast):
            random.seed(seed)
            images.append(network(styles, randomize_noise=False)[0])
        assert_same(images[1], images[0])
    assert count() > 0
