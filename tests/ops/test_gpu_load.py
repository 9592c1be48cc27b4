"""The ops under load: many threads, no memory left, and ten times the size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedops
from tests.helpers import python_objects
from tests.ops.networks import OPS, Layer, every_op, image

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


def test_eight_threads_on_eight_streams():
    def calls(seed):
        torch.manual_seed(seed)
        layers, x = (
            [Layer(name).cuda() for name in OPS],
            image("cuda", 1 + seed, 9 + seed, [torch.half, torch.float][seed % 2]),
        )
        lists = [torch.nn.Parameter(torch.zeros(99 + seed, device="cuda"))]
        lists[0].grad = torch.randn_like(lists[0])
        forward = [lambda layer=layer: layer(x).detach() for layer in layers]
        backward = [lambda layer=layer: torch.autograd.grad(layer(x).sin().sum(), x)[0] for layer in layers]
        return [*forward, *backward, lambda: fusedops.optim.clip_grad_norm_(lists, 1e9)]

    def work(functions, serial, stream, count):
        with torch.cuda.stream(stream):
            wrong = torch.zeros((), device="cuda")
            for at in range(count):
                wrong += (functions[at % len(serial)]() != serial[at % len(serial)]).sum()
            return wrong.item()

    def held():
        torch.cuda.synchronize()
        return python_objects(), torch.cuda.memory_allocated()

    jobs = [(functions, [call() for call in functions], torch.cuda.Stream()) for functions in map(calls, range(8))]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda job: work(*job, 100), jobs)) == [0] * 8
        before = held()
        assert list(pool.map(lambda job: work(*job, 1250), jobs)) == [0] * 8
        after = held()
    assert after[1] == before[1]
    assert after[0] - before[0] < 500  # One object leaked by any kind of call would make 770.


@every_op
def test_running_out_of_memory(name):
    layer, x = Layer(name).cuda(), image("cuda")
    want = layer(x)
    with pytest.raises(getattr(torch.cuda, "OutOfMemoryError", RuntimeError), match="out of memory"):
        layer(x[:1, :, :1].expand(2**20, -1, 2**14, -1))
    assert torch.equal(layer(x), want)


@every_op
def test_memory_grows_in_proportion(name):
    def peak(batch):
        x = image("cuda", batch, 256)
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        torch.autograd.grad(layer(x).sum(), [x, layer.b])
        return torch.cuda.max_memory_allocated() - start

    layer = Layer(name).cuda()
    assert peak(5120) <= 10.5 * peak(512)
