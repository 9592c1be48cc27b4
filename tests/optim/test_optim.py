import copy
import io
from pathlib import Path

import pytest
import torch

from fusedops import optim
from tests.helpers import assert_close, random

EVERY = {
    "adam": lambda params: optim.FusedAdam(params, 0.01, weight_decay=0.1, master_weights=True),
    "capturable": lambda params: optim.FusedAdam(params, 0.01, capturable=True),
    "sgd": lambda params: optim.FusedSGD(params, 0.1, momentum=0.9),
    "lamb": lambda params: optim.FusedLAMB(params, 0.1),
    "novograd": lambda params: optim.FusedNovoGrad(params, 0.1),
    "adagrad": lambda params: optim.FusedAdagrad(params, 0.1),
}
LIKE_TORCH = {
    "Adam": (optim.FusedAdam, {"adam_w_mode": False}, {}),
    "AdamW": (optim.FusedAdam, {}, {}),
    "SGD": (optim.FusedSGD, {}, {"momentum": 0.9, "nesterov": True}),
    "Adagrad": (optim.FusedAdagrad, {}, {}),
}


def parameters(device, dtypes=(torch.float32,) * 3):
    shapes = [([2, 3, 4, 5], "channels_last"), ([0], "contiguous"), ([37], "contiguous")]
    return [torch.nn.Parameter(random(shape, dtype, device, layout)) for (shape, layout), dtype in zip(shapes, dtypes)]


def train(optimizer, steps, frozen=()):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for at, p in enumerate(optimizer.param_groups[0]["params"]):
            p.grad = None if at in frozen else torch.randn(p.shape, generator=generator).to(p)
        optimizer.step()


@pytest.mark.parametrize("name", LIKE_TORCH)
def test_it_matches_torch_and_continues_from_its_state(device, name):
    cls, only_ours, shared = LIKE_TORCH[name]
    theirs = parameters(device)
    fresh, options = copy.deepcopy(theirs), {"lr": 0.01, "weight_decay": 0.1, **shared}
    reference, from_the_start = getattr(torch.optim, name)(theirs, **options), cls(fresh, **options, **only_ours)
    for optimizer in (reference, from_the_start):
        train(optimizer, range(2))
    for ours, want in zip(fresh, theirs):
        assert_close(ours, want)
    train(reference, range(2, 4), frozen=[2])  # torch counts steps per parameter, and this one falls behind.
    resumed = copy.deepcopy(theirs)
    successor = cls(resumed, lr=5.0, **only_ours)
    successor.load_state_dict(reference.state_dict())
    for optimizer in (successor, reference):
        train(optimizer, range(4, 6))
    for ours, want in zip(resumed, theirs):
        assert_close(ours, want)


@pytest.mark.parametrize("name", EVERY)
def test_save_load_and_continue_is_an_unbroken_run(device, name):
    unbroken = parameters(device, [torch.bfloat16, torch.float32, torch.float16])
    start, optimizer = copy.deepcopy(unbroken), EVERY[name](unbroken)
    train(optimizer, range(2))
    file, resumed = io.BytesIO(), copy.deepcopy(unbroken)
    torch.save(optimizer.state_dict(), file)
    successor, twin = EVERY[name](resumed), copy.deepcopy(optimizer)
    successor.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    for each in (optimizer, successor, twin):
        train(each, range(2, 5))
    for others in (resumed, twin.param_groups[0]["params"]):
        assert [p.tolist() for p in others] == [p.tolist() for p in unbroken]
    assert all(start[at].tolist() != unbroken[at].tolist() for at in (0, 2))


def test_lamb_and_novograd_by_hand(device):
    for make, want in ((optim.FusedLAMB, [3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5]), (optim.FusedNovoGrad, [2.94, 4.08])):
        p = torch.nn.Parameter(torch.tensor([3.0, 4.0], device=device))
        p.grad = torch.tensor([6.0, -8.0], device=device)
        options = {"use_nvlamb": True} if make is optim.FusedLAMB else {"init_zero": True}
        make([p], lr=0.1, weight_decay=0, **options).step()
        assert p.tolist() == pytest.approx(want, rel=1e-4)
        assert p.grad.tolist() == [6, -8]


def test_master_weights_keep_steps_that_16_bits_would_lose(device):
    p = torch.nn.Parameter(torch.ones(1, device=device).bfloat16())
    optimizer = optim.FusedAdam([p], lr=1e-3, master_weights=True)
    for _ in range(20):
        p.grad = torch.ones_like(p)
        optimizer.step()
    assert p.item() == pytest.approx(0.98, abs=0.004)


@pytest.mark.parametrize("name", EVERY)
def test_closures_schedulers_zero_grad_and_version_counters(device, name):
    p = torch.nn.Parameter(torch.ones(3, device=device))
    optimizer, stale = EVERY[name]([p]), p.square().sum()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.0)
    assert optimizer.step(lambda: p.sum().backward() or 7) == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    scheduler.step()
    before = p.tolist()
    optimizer.step()
    assert p.tolist() == before
    optimizer.zero_grad(set_to_none=False)
    assert p.grad.tolist() == [0, 0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert p.grad is None


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["adam", "capturable"])
def test_grad_scaler_skips_an_overflow(name):
    p, scaler = torch.nn.Parameter(torch.ones(3, device="cuda")), torch.cuda.amp.GradScaler()
    optimizer, seen = EVERY[name]([p]), []
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(p[0].item())
    assert seen == pytest.approx([1, 0.99], abs=2e-3)


@pytest.mark.parametrize(("norm_type", "want"), [(2, 5), (1, 7), (float("inf"), 4)])
def test_clipping(device, norm_type, want):
    params = [torch.zeros(1, device=device, dtype=dtype) for dtype in (torch.float16, torch.float64)]
    params[0].grad, params[1].grad = params[0].new_tensor([3]), params[1].new_tensor([-4])
    assert optim.clip_grad_norm_(params, 1, norm_type).item() == want
    assert [p.grad.item() for p in params] == pytest.approx([3 / want, -4 / want], rel=1e-3)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    source, target = torch.optim.Adam(parameters("cpu")), optim.FusedAdam(parameters("cpu")[::-1], lr=3.0)
    train(source, range(1))
    with pytest.raises(ValueError, match="same parameters in the same order"):
        target.load_state_dict(source.state_dict())
    refused = torch.optim.Adam(parameters("cpu")).state_dict()
    refused["param_groups"][0]["differentiable"] = True
    with pytest.raises(RuntimeError, match="differentiable"):
        target.load_state_dict(refused)
    assert (target.param_groups[0]["lr"], len(target.state)) == (3, 0)


@pytest.mark.parametrize("name", EVERY)
def test_a_state_dict_of_format_1_loads_whole_and_continues(device, name):
    """Commit 3da9174 saved these after `train(optimizer, range(2))`. Never write them again."""
    stored = torch.load(Path(__file__).with_name("stored") / f"{name}-1.pt")
    params = [torch.nn.Parameter(p.to(device)) for p in stored["parameters"]]
    optimizer = EVERY[name](params)
    optimizer.load_state_dict(stored["state_dict"])

    def assert_holds(got, want):
        if isinstance(want, (dict, list, tuple)):
            for key in want if isinstance(want, dict) else range(len(want)):
                assert_holds(got[key], want[key])
        elif isinstance(want, torch.Tensor):
            assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())
        else:
            assert got == want

    assert_holds(optimizer.state_dict(), stored["state_dict"])
    train(optimizer, range(2, 4))
    for p, want in zip(params, stored["two_steps_later"]):
        assert_close(p, want)
