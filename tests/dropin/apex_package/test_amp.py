import contextlib
import copy
import io
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fusedops.dropin.apex_package import amp, normalization, optimizers
from fusedops.dropin.apex_package.wrappers import LARC
from tests.helpers import needs_torch

needs_cpu_halves = needs_torch(2, 4)
LEVELS = ["O0", "O1", "O2", "O3"]
OPTIMIZERS = {
    "torch": lambda ps: torch.optim.Adam(ps, 3e-3),
    "fused": lambda ps: optimizers.FusedAdam(ps, 3e-3),
    "larc": lambda ps: LARC(optimizers.FusedSGD(ps, 0.05, 0.9, weight_decay=1e-3)),
}


def network(device):
    layers = [nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), normalization.FusedLayerNorm(32), nn.Linear(32, 2)]
    return nn.Sequential(*layers).to(device)


def batches(count, device):
    return torch.randn(count, 16, 8, generator=torch.Generator().manual_seed(1)).to(device)


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(model, optimizer, data):
    losses = []
    for x in data:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x[:, :2].sin())
        backward(loss, optimizer)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def start(kind, device, seed=0, **options):
    torch.manual_seed(seed)
    model = network(device)
    return amp.initialize(model, OPTIMIZERS[kind](model.parameters()), verbosity=0, **options)


@needs_cpu_halves
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_follows_float32(level, kind, device):
    want = train(*start(kind, device, enabled=False), batches(30, device))
    model, optimizer = start(kind, device, opt_level=level, max_loss_scale=1024)
    seen = []
    model[0].register_forward_hook(lambda _, __, y: seen.append(y.dtype))
    got = train(model, optimizer, batches(30, device))
    assert set(seen) == {torch.float16}
    assert want[-5:].mean() < want[0] / 3
    assert torch.allclose(got, want, rtol=0.02)


@needs_cpu_halves
@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_resume_is_exact(level, loads_first, device):
    data, file = batches(12, device), io.BytesIO()
    model, optimizer = start("torch", device, opt_level=level)
    train(model, optimizer, data[:8])
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file)
    want, scales, weights = train(model, optimizer, data[8:]), amp.state_dict(), model.state_dict()
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert torch.float16 not in {tensor.dtype for tensor in saved[0].values()}

    resumed, optimizer = start("torch", device, seed=5, opt_level=level, enabled=not loads_first)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    if loads_first:
        amp.initialize(resumed, optimizer, opt_level=level, verbosity=0)
    amp.load_state_dict(saved[2])
    assert torch.equal(train(resumed, optimizer, data[8:]), want)
    assert all(map(torch.equal, resumed.state_dict().values(), weights.values()))
    assert amp.state_dict() == scales


class Weight(nn.Module):
    """Its gradient is its input, and it needs no 16-bit arithmetic, which an old torch lacks on the CPU."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2, device=device))

    def forward(self, x):
        return (self.w.float() * x).sum()


def weight(level, device="cpu", **options):
    model = Weight(device)
    options = {"opt_level": level, "max_loss_scale": 8, **options}
    return amp.initialize(model, torch.optim.SGD(model.parameters(), 1), **options)


def gradient(optimizer):
    return [p.grad.tolist() for p in amp.master_params(optimizer)]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_skips_one_step_and_halves_only_its_own_scale(level, device, capsys):
    model, optimizer = weight(level, device, num_losses=2)
    backward(model(float("inf")), optimizer)
    backward(model(0.25), optimizer, loss_id=1)
    optimizer.step()
    assert model.w.tolist() == [1, 1]
    assert "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 4" in capsys.readouterr().out
    assert list(amp.state_dict().values()) == [{"loss_scale": 4, "unskipped": 0}, {"loss_scale": 8, "unskipped": 1}]
    model.zero_grad()
    backward(model(0.25), optimizer)
    optimizer.step()
    assert model.w.tolist() == [0.75, 0.75]


def test_the_scale_moves_within_its_limits_from_a_state_dict_of_apex():
    model, optimizer = weight("O2", min_loss_scale=3)
    scales = []
    for loaded, x in [(4.0, 1), (8.0, 1), (4.0, float("nan"))]:
        amp.load_state_dict({"loss_scaler0": {"loss_scale": loaded, "unskipped": 1999}})
        backward(model(x), optimizer)
        scales.append(amp._amp_state.loss_scalers[0].loss_scale())
    assert scales == [8, 8, 3]


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("level", LEVELS[:3])
def test_gradients_add_up_unscaled(level, delayed, device):
    model, optimizer = weight(level, device, loss_scale="4.0")
    for _ in range(2):
        model.zero_grad()
        backward(model(1), optimizer)
        backward(model(2), optimizer, delay_unscale=delayed)
        backward(model(4), optimizer)
        assert gradient(optimizer) == [[7, 7]]
        optimizer.step()
    assert model.w.tolist() == [-13, -13]


@pytest.mark.parametrize("level", LEVELS[:3])
def test_several_models_and_optimizers_with_a_shared_and_a_later_parameter(level):
    a, b, c = models = [Weight() for _ in range(3)]
    both = [torch.optim.SGD([a.w], 1), torch.optim.SGD([a.w, b.w], 0.5)]
    assert amp.initialize(models, both, opt_level=level, loss_scale=16) == (models, both)
    both[0].add_param_group({"params": c.parameters()})
    backward(a(1) + b(2) + c(4), both)
    assert list(map(gradient, both)) == [[[1, 1], [4, 4]], [[1, 1], [2, 2]]]
    both[1].step()
    assert [model.w[0].item() for model in models] == [0.5, 0, 1]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_zeroing_or_failing_inside_the_block_leaves_unscaled_gradients(level):
    model, optimizer = weight(level)
    backward(model(1), optimizer)
    with amp.scale_loss(model(2), optimizer) as scaled:
        optimizer.zero_grad()
        scaled.backward()
    with contextlib.suppress(MemoryError), amp.scale_loss(model(4), optimizer) as scaled:
        scaled.backward()
        raise MemoryError
    optimizer.step()
    assert model.w.tolist() == [-1, -1]


def test_masters_keep_small_steps_and_follow_an_overwritten_weight():
    model, optimizer = weight("O2")
    for _ in range(8):
        backward(model(2**-13), optimizer)
        optimizer.step()
    assert model.w.tolist() == [1 - 2**-10] * 2
    with torch.no_grad():
        model.w[0] = 5
    backward(model(0), optimizer)
    optimizer.step()
    assert model.w.tolist() == [5, 1 - 2**-10]


def test_a_copy_of_a_model_runs_its_own_weights():
    model, _ = weight("O2")
    copied = copy.deepcopy(model)
    copied.load_state_dict({"w": torch.zeros(2)})
    assert (copied(torch.ones(2)).item(), model(x=torch.ones(2)).item()) == (0, 2)


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_accept_the_optimizer(scheduler_first):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduler_first else None
        amp.initialize(model, optimizer, opt_level="o2", keep_batchnorm_fp32="True", loss_scale=2)
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
        backward(model(1), optimizer)
        optimizer.step()
        scheduler.step()
    assert (optimizer.param_groups[0]["lr"], model.w[0].item()) == (0.1, 0)


@needs_cpu_halves
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_casts_apply_everywhere_and_to_registered_functions(place):
    def dtypes(*tensors):
        return [tensor.dtype for tensor in tensors]

    library, x = types.SimpleNamespace(early=dtypes, late=dtypes), torch.full((2, 2), 0.5, device=place)
    amp.register_float_function(library, "early")
    halved = amp.half_function(dtypes)
    assert (library.early(x.half()), halved(x)) == ([torch.float16], [torch.float32])
    weight("O1", place)
    amp.register_promote_function(library, "late")
    assert (library.early(x.half()), halved(x, x.int())) == ([torch.float32], [torch.float16, torch.int32])
    assert library.late(x.half(), x) == [torch.float32] * 2
    assert dtypes(x @ x, amp.float_function(torch.mm)(x, x), nn.BCELoss()(x @ x, x)) == dtypes(x.half(), x, x)
    with amp.disable_casts():
        assert dtypes(x @ x) == halved(x) == [torch.float32]


PLACES = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x.mm(w)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy.mm(w.t()), x.t().mm(dy)


@needs_cpu_halves
@PLACES
def test_a_functions_own_backward_has_the_casts(place):
    model = nn.Linear(2, 2, bias=False).to(place)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1), verbosity=0, loss_scale=4)
    backward(Product.apply(torch.ones(3, 2, device=place), model.weight).sum(), optimizer)
    assert model.weight.grad.tolist() == [[3, 3], [3, 3]]


@needs_cpu_halves
@PLACES
def test_torchs_derivative_of_a_float32_op_stays_in_float32(place):
    weight("O1", place)
    x = torch.ones(2, 2, device=place, requires_grad=True)
    with amp.disable_casts():
        y = x @ torch.full((2, 2), 1e5, device=place)  # Past float16's range.
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[2e5] * 2] * 2


@needs_cpu_halves
@PLACES
def test_another_thread_has_the_casts(place):
    model, x = nn.Linear(2, 2).to(place), torch.ones(1, 2, device=place)

    def without_casts():
        with amp.disable_casts():
            return model(x)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()  # It is older than the casts.
        amp.initialize(model, verbosity=0)
        assert thread.submit(without_casts).result().dtype is torch.float32
        assert thread.submit(model, x).result().dtype is model(x).dtype is torch.float16
    assert model(x).cpu().dtype is torch.float32


def test_as_in_apex_a_step_overwrites_what_was_written_through_data():
    model, optimizer = weight("O2")
    for _ in range(2):
        backward(model(0), optimizer)
        optimizer.step()
        assert model.w.tolist() == [1, 1]
        model.w.data.fill_(5)


MISTAKES = {
    "the letter O": lambda: weight("01"),
    "number above 0": lambda: weight("O1", loss_scale="big"),
    "True, False or None": lambda: weight("O2", keep_batchnorm_fp32="maybe"),
    "needs amp.initialize": lambda: backward(torch.ones(1), []),
    "once": lambda: amp.initialize(*weight("O2")),
    "num_losses=2": lambda: backward(torch.ones(1), weight("O2")[1], loss_id=1),
    "closure": lambda: weight("O2")[1].step(lambda: 0),
    "got the keys": lambda: amp.load_state_dict({"model": {}}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(message):
    with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
        MISTAKES[message]()


def test_a_step_that_would_be_silently_wrong_is_refused():
    model, optimizer = weight("O2")
    model(1).backward()
    with pytest.raises(RuntimeError, match="scale_loss"):
        optimizer.step()
    backward(model(1), optimizer, delay_unscale=True)
    with pytest.raises(RuntimeError, match="still scaled"):
        optimizer.step()
    assert model.w.tolist() == [1, 1]
