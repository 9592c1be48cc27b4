"""A check saves memory on the author's side, and still gets the author's numbers."""

import weakref

import pytest
import torch
from torch.nn import functional

from fusedops.networks import evaluation, offloading, oracle, plans
from fusedops.networks.draws import Draws
from fusedops.networks.plans import Level
from fusedops.networks.state import learned
from tests.helpers import needs_torch
from tests.networks import diffusion

pytestmark = needs_torch(2, 1)


def penalty_and_its_gradient(x, w):
    """Its saved tensors include views with gaps, an expanded one, and a storage that is edited between two saves."""
    y = functional.conv2d(x, w, padding=1).contiguous(memory_format=torch.channels_last)
    y = (y[:, ::2] * y[:, 1::2]).tanh() * x[:, :1].expand(-1, 2, -1, -1)
    edited = y + 1
    (edited * w.sum()).detach()
    (slope,) = torch.autograd.grad(edited.add_(1).square().sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), w)


@pytest.mark.parametrize("amount", [0, 3000, 10_000, 1 << 30])
def test_saving_on_the_host_changes_no_bit(kernel_device, monkeypatch, amount):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    x, w = (torch.randn(shape, device=kernel_device, requires_grad=True) for shape in [(2, 3, 8, 8), (4, 3, 3, 3)])
    want, moved, to_host = penalty_and_its_gradient(x, w), [], offloading.to_host
    monkeypatch.setattr(offloading, "to_host", lambda tensor: moved.append(len(tensor)) or to_host(tensor))
    with offloading.saving_on_host(amount):
        got = penalty_and_its_gradient(x, w)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert min(amount // 2, 10_000) <= sum(moved) <= amount


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (2, 3)])
def test_a_result_that_no_backward_pass_reaches_is_freed(shape):
    with offloading.saving_on_host(0):
        result = weakref.ref(torch.randn(shape, requires_grad=True).exp().untyped_storage())
    assert result() is None


@pytest.mark.parametrize("batch", [2, 3])
def test_two_halves_give_the_whole_batchs_numbers(denoisers, monkeypatch, batch):
    """With dropout, whose masks must be the rows of the whole batch's."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network, found, for_call = denoisers[1].train(), [], plans.for_call
    monkeypatch.setattr(plans, "for_call", lambda *given: found.append(for_call(*given)) or found[-1])
    network.unused = torch.nn.Parameter(next(network.parameters()).detach().clone())
    arguments = diffusion.arguments_for(network, batch)
    network(arguments[0].requires_grad_(), *arguments[1:])
    plan, inputs = found[0]
    assert learned.outcomes[network] is plan
    first = Level(tuple(index for index, is_wanted in enumerate(plan.requires_grad) if is_wanted))

    def evaluated(path):
        generator = torch.Generator(plan.device).manual_seed(0)
        cotangents = evaluation.made_up_cotangents(plan, inputs, path, generator)
        return oracle.evaluate(plan, inputs, path, cotangents, Draws(plan.device, generator))

    halves = [evaluated(path) for path in [(), (first,)]]
    monkeypatch.setattr(plan, "method", plan.method._replace(has_independent_samples=False))
    for got, want in zip(halves, [evaluated(path) for path in [(), (first,)]]):
        assert got[0].stride() == want[0].stride() or want[0].shape[1] == 1
        assert [tensor is None for tensor in got] == [tensor is None for tensor in want]
        found = [[tensor for tensor in side if tensor is not None] for side in (got, want)]
        flat = [torch.cat([diffusion.real_valued(tensor).flatten() for tensor in side]) for side in found]
        assert diffusion.error(*flat) < 1e-4
