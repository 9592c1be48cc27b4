"""Calls that repeat are replayed as CUDA graphs, within bounds, and never at the program's expense."""

import random
import threading

import pytest
import torch

from fusedops import _compat
from fusedops._compat import tf32_switches
from fusedops.graphs import cuda, policy, slots
from fusedops.ops import modulated_conv2d
from tests.networks.families import assert_same, difference, draw, latents, on_a_gpu, recordings

pytestmark = pytest.mark.usefixtures("with_graphs")


@pytest.fixture
def warm(pair):
    """A pair of networks, and latents for which the fast one has its graphs."""
    plain, fast = pair
    z = latents(plain)
    for _ in range(3):
        draw(fast, z)
    assert recordings() > 0
    return plain, fast, z


@on_a_gpu
def test_a_replay_launches_nothing_from_python_and_keeps_its_results(warm, launches):
    plain, fast, z = warm
    assert launches(draw, fast, z) == []
    inputs = [latents(plain) for _ in range(4)]
    for got, given in zip([draw(fast, given) for given in inputs], inputs):
        assert_same(got, draw(plain, given))


@on_a_gpu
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


def test_nothing_is_captured_while_another_thread_might_use_the_gpu(pair):
    plain, fast = pair
    z, done = latents(plain), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        images = [draw(fast, z) for _ in range(5)]
    finally:
        done.set()
        thread.join()
    assert recordings() == 0
    assert_same(images[-1], draw(plain, z))
    for _ in range(8):
        draw(fast, z)
    assert recordings() > 0


@on_a_gpu
def test_the_programs_own_graph(warm):
    plain, fast, z = warm
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        image = draw(fast, z)
    z.copy_(latents(plain))
    graph.replay()
    assert_same(image, draw(plain, z))
    assert_same(draw(fast, z), image)


def test_inference_mode_on_either_side(pair):
    plain, fast = pair
    z = latents(plain)
    for inference in (True, True, True, True, False, True):
        with torch.inference_mode(inference):
            image = draw(fast, z, random=True)
        assert image.is_inference() == inference
    assert recordings() > 0


@on_a_gpu
def test_the_tf32_switch_is_obeyed(warm, monkeypatch):
    plain, fast, z = warm
    want = draw(plain, z)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    for _ in range(5):
        assert 2e-5 < difference(draw(fast, z), want) < 5e-3
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same(draw(fast, z), want)


@on_a_gpu
def test_without_tf32_the_authors_convolutions_are_replayed(pair, monkeypatch, launches):
    monkeypatch.setattr(modulated_conv2d, "tf32_switches", tf32_switches)
    plain, fast = pair
    z = latents(plain)
    assert "modulate" not in launches(draw, fast, z)
    for _ in range(4):
        assert_same(draw(fast, z), draw(plain, z))
    assert recordings() > 0
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert "modulate" in launches(draw, fast, z)


def test_the_number_of_graphs_is_bounded(warm, monkeypatch):
    plain, fast, z = warm
    monkeypatch.setattr(policy, "MAX_RECORDINGS", 3)
    for psi in (0.1, 0.2, 0.3, 0.4, 0.5, 0.1):
        for _ in range(7):
            assert_same(draw(fast, z, psi=psi), draw(plain, z, psi=psi))
            assert all(len(slot.recordings) <= 3 for slot in slots._slots.values())


@pytest.mark.parametrize("share", [1e-9, 0.6], ids=["the graph is too large", "too little is free"])
def test_memory_is_bounded(pair, monkeypatch, share):
    monkeypatch.setattr(policy, "MEMORY_SHARE", share)
    plain, fast = pair
    z = latents(plain)
    for _ in range(8):
        assert_same(draw(fast, z), draw(plain, z))
    assert recordings() == 0


def fail_for_memory():
    torch.empty(1 << 50, device="cuda")


@on_a_gpu
@pytest.mark.parametrize(
    "spoil", [fail_for_memory, lambda: torch.ones(1, device="cuda").item()], ids=["memory", "sync"]
)
def test_a_failed_capture_leaves_everything_working_and_keeps_no_memory(pair, monkeypatch, bytes_in_pools, spoil):
    plain, fast = pair
    capture, z = cuda.GraphPool.capture, latents(plain)

    def spoiled(pool, passes):
        (one,) = passes
        return capture(pool, [one._replace(function=lambda inputs: (one.function(inputs), spoil()))])

    with monkeypatch.context() as patch:
        patch.setattr(cuda.GraphPool, "capture", spoiled)
        for _ in range(5):
            assert_same(draw(fast, z), draw(plain, z))
    assert recordings() == 0
    assert draw(fast, z, random=True).isfinite().all()
    torch.cuda.empty_cache()
    assert not bytes_in_pools()
    for _ in range(8):
        assert_same(draw(fast, z[:1]), draw(plain, z[:1]))
    assert recordings() > 0


def test_style_mixing_still_draws_in_python(pair, family):
    if family != "rosinality":
        pytest.skip("only rosinality's generator mixes styles itself")
    plain, fast = pair
    styles = [latents(plain), latents(plain)]
    for seed in range(8):
        images = []
        for network in (plain, fast):
            random.seed(seed)
            images.append(network(styles, randomize_noise=False)[0])
        assert_same(images[1], images[0])
    assert recordings() > 0


@on_a_gpu
def test_a_device_that_is_not_the_current_one_gets_graphs(pair, monkeypatch):
    """With one GPU, the current device can only seem to be another."""
    current = [1]

    class Device(torch.cuda.device):
        def __enter__(self):
            current.append(self.idx)
            return super().__enter__()

        def __exit__(self, *error):
            current.pop()
            return super().__exit__(*error)

    monkeypatch.setattr(torch.cuda, "device", Device)
    monkeypatch.setattr(_compat, "current_device", lambda: current[-1])
    plain, fast = pair
    z = latents(plain)
    assert not cuda.can_replay_on(z.device)
    for _ in range(5):
        assert_same(draw(fast, z), draw(plain, z))
    assert recordings() > 0
    assert current == [1]
