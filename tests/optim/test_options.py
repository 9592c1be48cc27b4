"""Options wherever they can be set, state that could go stale, and what a CUDA graph or a compiler does to a step."""

import copy

import pytest
import torch

from fusedops import optim
from fusedops._compat import TORCH_VERSION
from fusedops.optim import _base
from tests.helpers import assert_close, needs_torch, random
from tests.optim.test_optim import EVERY, parameters, train


def zeros(device, *shape, dtype=torch.float32):
    p = torch.nn.Parameter(torch.zeros(*shape, device=device).to(dtype))
    p.grad = torch.ones_like(p)
    return p


def test_sgd_without_momentum_steps_a_channels_last_parameter(device):
    p = torch.nn.Parameter(random([2, 3, 4, 5], torch.float32, device, "channels_last").zero_())
    p.grad = torch.ones(p.shape, device=device)
    optim.FusedSGD([p], lr=1).step()
    assert p.detach().unique().tolist() == [-1]


def with_option(make, p, way, name, value):
    if way == "constructor":
        return make([p], lr=1, **{name: value})
    if way == "group":
        return make([{"params": [p], name: value}], lr=1)
    optimizer = make([torch.zeros(1) if way == "added group" else p], lr=1)
    if way == "added group":
        optimizer.add_param_group({"params": [p], name: value})
    elif way == "edit":
        optimizer.param_groups[0][name] = value
    else:
        saved = optimizer.state_dict()
        saved["param_groups"][0][name] = value
        optimizer.load_state_dict(saved)
    return optimizer


LATER = ["group", "added group", "edit", "state dict"]


@pytest.mark.parametrize("way", ["constructor", *LATER])
@pytest.mark.parametrize("make", [optim.FusedSGD, optim.FusedAdam, optim.FusedAdagrad])
def test_maximize(device, make, way):
    p = zeros(device, 2)
    with_option(make, p, way, "maximize", True).step()
    assert (p.tolist(), p.grad.tolist()) == (pytest.approx([1, 1], rel=1e-4), [1, 1])


@pytest.mark.parametrize("way", LATER)
@pytest.mark.parametrize("name", ["maximize", "amsgrad", "differentiable", "master_weights"])
@pytest.mark.parametrize("make", [optim.FusedLAMB, optim.FusedNovoGrad])
def test_an_option_that_is_not_implemented_is_refused_before_a_step(make, name, way):
    p = zeros("cpu", 2)
    with pytest.raises(RuntimeError, match=f"does not support {name}=True"):
        with_option(make, p, way, name, True).step()
    assert p.tolist() == [0, 0]


@pytest.mark.parametrize("way", LATER)
@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (optim.FusedAdam, "adam_w_mode", False),
        (optim.FusedAdam, "amsgrad", True),
        (optim.FusedLAMB, "adam_w_mode", False),
        (optim.FusedLAMB, "max_grad_norm", 100.0),
        (optim.FusedNovoGrad, "reg_inside_moment", True),
        (optim.FusedSGD, "wd_after_momentum", True),
        (optim.FusedAdagrad, "adagrad_w_mode", True),
    ],
)
def test_a_setting_means_the_same_wherever_it_is_given(make, name, value, way):
    def result(how, option):
        p = zeros("cpu", 2)
        optimizer = with_option(make, p, how, *option)
        optimizer.param_groups[-1].update(weight_decay=0.5, momentum=0.5, betas=(0.5, 0.5))
        for gradient in ([9.0, -2.0], [0.1, 0.3], [0.2, 0.1]):
            p.grad = torch.tensor(gradient)
            optimizer.step()
        return p.tolist()

    assert result(way, (name, value)) == result("constructor", (name, value)) != result("group", ("note", "none"))


def test_adagrad_takes_torchs_first_accumulator(device):
    p = zeros(device, 1)
    optim.FusedAdagrad([{"params": [p], "initial_accumulator_value": 3}], lr=1).step()
    assert p.item() == pytest.approx(-0.5)


@pytest.mark.parametrize("capturable", [False, True])
def test_a_learning_rate_tensor_is_read_at_each_step(device, capturable):
    p, lr = zeros(device, 1), torch.tensor(0.1)
    optimizer = optim.FusedAdam([p], lr=lr, capturable=capturable)
    lr.fill_(0.5)
    optimizer.step()
    assert p.item() == pytest.approx(-0.5, rel=1e-4)


def test_master_weights_follow_a_parameter_that_is_overwritten(device):
    p = zeros(device, 3, dtype=torch.bfloat16)
    optimizer = optim.FusedAdam([p], lr=1e-3, master_weights=True)
    optimizer.step()
    p.data[:2] = 8
    optimizer.step()
    assert optimizer.state[p]["master_param"].tolist() == pytest.approx([7.999, 7.999, -0.002], abs=1e-6)


@needs_torch(2, 1)
def test_hooks_round_a_load_have_the_last_word():
    p = zeros("cpu", 1, dtype=torch.float16)
    optimizer, seen = optim.FusedAdam([p]), []
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    zeroed = {**saved, "state": {0: {**saved["state"][0], "exp_avg": torch.zeros(1)}}}
    optimizer.register_load_state_dict_pre_hook(lambda *_: zeroed)
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append(optimizer.state[p]["exp_avg_sq"].fill_(5).dtype))
    optimizer.load_state_dict(saved)
    assert ([value.item() for value in optimizer.state[p].values()], seen) == ([0, 5], [torch.float32])


@pytest.mark.parametrize(
    ("dtypes", "is_old"), [([torch.float16] * 3, True), ([torch.float32, torch.float16, torch.float16], False)]
)
def test_novograds_norms_survive_a_change_of_precision(dtypes, is_old):
    source = EVERY["novograd"](parameters("cpu", dtypes))
    train(source, range(2))
    saved, target = source.state_dict(), EVERY["novograd"](parameters("cpu"))
    if is_old:
        del saved["param_groups"][0]["was_half"]
    target.load_state_dict(saved)
    halves, others = source.param_groups[0]["exp_avg_sq"]
    assert [norms.tolist() for norms in target.param_groups[0]["exp_avg_sq"]] == [[], others.tolist() + halves.tolist()]


def test_norms_that_cannot_be_matched_are_refused_and_nothing_changes():
    source = EVERY["novograd"](parameters("cpu", [torch.float32, torch.float16, torch.float16]))
    train(source, range(1))
    saved, target = source.state_dict(), EVERY["novograd"](parameters("cpu"))
    del saved["param_groups"][0]["was_half"]
    with pytest.raises(ValueError, match="Load it with the dtypes that it was saved with"):
        target.load_state_dict(saved)
    assert not target.state


@pytest.mark.parametrize("foreach", [None, True, False])
def test_clipping_takes_torchs_arguments(foreach):
    p = zeros("cpu", 4)
    assert optim.clip_grad_norm_([p], 1.0, 2.0, False, foreach=foreach).item() == 2
    assert p.grad.tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("name", EVERY)
def test_a_parameter_that_overlaps_itself_is_refused_before_anything_is_written(device, name):
    good, bad = zeros(device, 3), torch.nn.Parameter(torch.zeros(4, device=device).as_strided([2, 3], [1, 1]))
    bad.grad = torch.ones(2, 3, device=device)
    with pytest.raises(ValueError, match="its elements share memory"):
        EVERY[name]([{"params": [good]}, {"params": [bad]}]).step()
    assert good.tolist() == [0, 0, 0]


def test_an_expanded_gradient_is_not_clipped_in_place(device):
    good, bad = zeros(device, 3), zeros(device, 3)
    bad.grad = torch.ones(1, device=device).expand(3)
    with pytest.raises(ValueError, match="its elements share memory"):
        optim.clip_grad_norm_([good, bad], 0.1)
    assert good.grad.tolist() == [1, 1, 1]


@needs_torch(2, 4)
@pytest.mark.heavy
@pytest.mark.parametrize("name", EVERY)
def test_a_compiled_step_equals_an_eager_one(name):
    eager = parameters("cpu")
    compiled = copy.deepcopy(eager)
    optimizer = EVERY[name](compiled)
    torch._dynamo.reset()
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=TORCH_VERSION >= (2, 11))
    for each in (optimizer, EVERY[name](eager)):
        train(each, range(11))  # More steps than torch compiles a function anew.
    for got, want in zip(compiled, eager):
        assert_close(got, want)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "steps_before", "advice"),
    [("adam", 1, "capturable"), ("lamb", 1, "capturable"), ("novograd", 1, "capturable")]
    + [(name, 0, "one step before") for name in ("capturable", "sgd", "adagrad")],
)
def test_a_step_that_would_replay_wrongly_cannot_be_captured(place, monkeypatch, name, steps_before, advice):
    p = zeros(place, 3)
    optimizer = EVERY[name]([p])
    for _ in range(steps_before):
        optimizer.step()
    if place == "cpu":
        monkeypatch.setattr(_base, "is_capturing", lambda: True)
    capture = torch.cuda.graph(torch.cuda.CUDAGraph()) if place == "cuda" else torch.no_grad()
    with pytest.raises(RuntimeError, match=f"cannot be captured in a CUDA graph.*{advice}"), capture:
        optimizer.step()


def test_sgd_takes_its_learning_rate_from_the_groups_as_in_apex():
    p = torch.nn.Parameter(torch.zeros(1))
    p.grad = torch.ones(1)
    optim.FusedSGD([{"params": [p], "lr": 0.5}]).step()
    assert p.item() == -0.5
    with pytest.raises(ValueError, match="no default learning rate"):
        optim.FusedSGD([p])
    with pytest.raises(TypeError):
        optim.FusedAdam([p], lr=None)


@pytest.mark.parametrize("kind", ["FusedAdam", "FusedLAMB", "FusedNovoGrad"])
def test_as_in_apex_a_group_counts_the_steps_in_which_it_had_no_gradient(kind, device):
    first, second = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    optimizer = getattr(optim, kind)([{"params": [first]}, {"params": [second]}])
    for trained in ([], [first], [first, second]):
        for p in trained:
            p.grad = torch.ones_like(p)
        optimizer.step()
    assert [group["step"] for group in optimizer.param_groups] == [3, 3]
