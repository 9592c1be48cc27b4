import copy

import pytest
import torch
from torch import nn

from fusedops.dropin.apex_package import fp16_utils
from fusedops.dropin.apex_package.scaling import LossScaler


def wrapped(device="cpu", kind=torch.optim.SGD, **options):
    half, single = (nn.Parameter(torch.ones(2, dtype=dtype, device=device)) for dtype in (torch.half, torch.float))
    return half, single, fp16_utils.FP16_Optimizer(kind([half, single], 1), **options)


def test_the_optimizer_skips_steps_and_resumes(device):
    def step(half, single, optimizer, x):
        optimizer.zero_grad()
        optimizer.backward((half.float() + single).sum() * x)
        optimizer.step()
        return half[0].item(), single[0].item(), optimizer.loss_scale

    first = wrapped(device, dynamic_loss_scale=True)
    assert step(*first, 1) == (1, 1, 2**15)
    assert first[2].clip_master_grads(1) == -1
    assert step(*first, 2**-12) == (1, 1 - 2**-12, 2**15)
    second = wrapped(device)
    second[2].load_state_dict(copy.deepcopy(first[2].state_dict()))
    assert step(*second, 2**-12) == (1 - 2**-11, 1 - 2**-12, 2**15)


def test_it_reads_the_scaler_object_that_apex_saves():
    optimizer, scaler = wrapped()[2], LossScaler.__new__(LossScaler)
    vars(scaler).update(dynamic=True, _loss_scale=32.0, _unskipped=7, _overflow_buf=torch.zeros(1))
    optimizer.load_state_dict({**optimizer.state_dict(), "loss_scaler": scaler})
    assert (optimizer.dynamic_loss_scale, optimizer.loss_scale, optimizer.loss_scaler._unskipped) == (True, 32, 7)


def test_a_closure_is_repeated_until_it_is_finite():
    half, single, optimizer = wrapped(kind=torch.optim.LBFGS, dynamic_loss_scale=True)

    def closure(target=3):
        optimizer.zero_grad()
        loss = (half.float() - target).square().sum() + single.square().sum()
        optimizer.backward(loss)
        return loss

    optimizer.step(closure)
    assert [*half.tolist(), *single.tolist()] == pytest.approx([3, 3, 0, 0], abs=1e-3)
    with pytest.raises(RuntimeError, match="not finite"):
        optimizer.step(lambda: closure(float("nan")))


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(flat):
    model = fp16_utils.network_to_half(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    parameters, masters = fp16_utils.prep_param_lists(model, flat)
    assert [p.dtype for p in parameters] == [torch.half] * 2 + [torch.float] * 2
    want = [(p.float() - 2).to(p.dtype) for p in parameters]
    for p in parameters:
        p.grad = torch.full_like(p, 2)
    fp16_utils.model_grads_to_master_grads(parameters, masters, flat)
    torch.optim.SGD(masters, 1).step()
    fp16_utils.master_params_to_model_params(parameters, masters, flat)
    assert all(map(torch.equal, parameters, want))


def test_the_dynamic_scaler():
    scaler, p, scales = fp16_utils.DynamicLossScaler(2, scale_window=2), nn.Parameter(torch.ones(1)), []
    for x in (float("inf"), float("nan"), 1, 1, 1, 1):
        p.grad = None
        scaler.backward(p.sum() * x)
        scaler.update_scale(scaler.has_overflow([p]))
        scales.append(scaler.loss_scale)
    assert scales == [1, 1, 1, 2, 2, 4]
