"""Drives each optimizer beside its twin through random sequences of everything that a training script does to one."""

import copy
import io

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from fusedops import optim
from tests.helpers import LAYOUTS, TOLERANCE, random
from tests.optim import twins as optimizer_twins

COMMON = {"lr": [0.0, 0.03, 0.1], "weight_decay": [0.0, 0.2]}
MOMENTS = {**COMMON, "betas": [(0.9, 0.999), (0.0, 0.9)], "eps": [1e-2, 0.1]}
ADAM = {**MOMENTS, "amsgrad": [False, True], "maximize": [False, True]}
SGD = {**COMMON, "momentum": [0.0, 0.9], "dampening": [0.0, 0.3], "nesterov": [False, True], "maximize": [False, True]}
ADAGRAD = {**COMMON, "eps": [1e-2, 0.1], "lr_decay": [0.0, 0.5], "maximize": [False, True]}
# Ours with its settings, the twin, and the values that each group option may take. Both start from the first values.
KINDS = {
    "adam": (optim.FusedAdam, {"adam_w_mode": False}, torch.optim.Adam, ADAM),
    "adamw-master": (optim.FusedAdam, {"master_weights": True}, torch.optim.AdamW, ADAM),
    "adamw-capturable": (optim.FusedAdam, {"capturable": True}, torch.optim.AdamW, ADAM),
    "sgd": (optim.FusedSGD, {}, torch.optim.SGD, SGD),
    "adagrad": (optim.FusedAdagrad, {}, torch.optim.Adagrad, ADAGRAD),
    "lamb": (optim.FusedLAMB, {}, optimizer_twins.Lamb, {**MOMENTS, "max_grad_norm": [1.0, 50.0]}),
    "novograd": (optim.FusedNovoGrad, {}, optimizer_twins.NovoGrad, MOMENTS),
}
DTYPES = st.sampled_from([torch.float16, torch.float32, torch.bfloat16, torch.float64])
SHAPES = st.sampled_from([(2, 3, 2, 3), (5, 7), (1, 1), (0, 2)])
TENSORS = st.lists(st.tuples(SHAPES, DTYPES, st.sampled_from(LAYOUTS)), min_size=1, max_size=2)
GRADIENT_LAYOUTS = st.sampled_from([*LAYOUTS, "same", "expanded", "absent"])


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True).contiguous()


class Training(RuleBasedStateMachine):
    def __init__(self, device, kind):
        super().__init__()
        torch.manual_seed(0)
        self.device, (self.make, self.fixed, self.make_twin, self.options) = device, KINDS[kind]
        self.pairs = []

    def new_group(self, data):
        ours = [torch.nn.Parameter(random(shape, dtype, self.device, how)) for shape, dtype, how in data.draw(TENSORS)]
        twins = [exact(p).requires_grad_() for p in ours]
        self.pairs += zip(ours, twins)
        options = data.draw(
            st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in self.options.items()})
        )
        return {"params": ours, **options}, {"params": twins, **options}

    def constructed(self, groups, lr):
        first = {name: self.options[name][0] for name in ("weight_decay", "eps") if name in self.options}
        return self.make(groups, lr=lr, **first, **self.fixed), first

    @initialize(data=st.data(), as_tensor=st.booleans())
    def start(self, data, as_tensor):
        ours, twins = self.new_group(data)
        self.lr = torch.tensor(0.125, device=self.device) if as_tensor and "lr" not in ours else None
        self.ours, first = self.constructed([ours], 0.125)
        if self.lr is not None:
            self.ours = self.constructed([{**ours, "lr": self.lr}], 0.125)[0]
        self.twin = self.make_twin([twins], lr=0.125, **first)

    @precondition(lambda self: len(self.ours.param_groups) < 3)
    @rule(data=st.data())
    def add_group(self, data):
        for optimizer, group in zip((self.ours, self.twin), self.new_group(data)):
            optimizer.add_param_group(group)

    @rule(data=st.data())
    def edit_option(self, data):
        at = data.draw(st.integers(0, len(self.ours.param_groups) - 1))
        name = data.draw(st.sampled_from(sorted(self.options)))
        value = data.draw(st.sampled_from(self.options[name]))
        self.twin.param_groups[at][name] = value
        if (name, at) == ("lr", 0) and self.lr is not None:
            self.lr.fill_(value)
        else:
            self.ours.param_groups[at][name] = value

    @rule()
    def schedule(self):
        for optimizer in (self.ours, self.twin):
            torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
        self.lr = self.lr if self.ours.param_groups[0]["lr"] is self.lr else None  # An old scheduler replaces it.

    @rule(data=st.data(), through_data=st.booleans())
    def overwrite_weights(self, data, through_data):
        p, twin = data.draw(st.sampled_from(self.pairs))
        with torch.no_grad():
            (p.data if through_data else p).add_(3)
            twin.copy_(p)

    @rule(data=st.data(), cast=st.booleans())
    def save_and_load(self, data, cast):
        """Into a new optimizer with other defaults, perhaps for a model in another precision."""
        self.step(data, 1)
        file = io.BytesIO()
        torch.save(self.ours.state_dict(), file)
        for p, twin in self.pairs if cast else ():
            if p.dtype is not torch.float32:
                p.grad, p.data = None, p.data.float()
                twin.data.copy_(p)
        self.ours = self.constructed([{"params": group["params"]} for group in self.ours.param_groups], 0.125)[0]
        self.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        self.lr = None
        self.step(data, 1)

    @rule()
    def deep_copy(self):
        self.ours.zero_grad(set_to_none=True)
        self.ours, self.lr = copy.deepcopy((self.ours, self.lr))
        copies = [p for group in self.ours.param_groups for p in group["params"]]
        self.pairs = [(p, twin) for p, (_, twin) in zip(copies, self.pairs)]

    def set_gradients(self, data, layouts=GRADIENT_LAYOUTS):
        for p, twin in self.pairs:
            layout = data.draw(layouts)
            if layout == "expanded":
                p.grad = random(p.shape[-1:], p.dtype, self.device).expand(p.shape)
            elif layout == "same":
                p.grad = torch.empty_like(p).copy_(torch.randn(p.shape))
            else:
                p.grad = None if layout == "absent" else random(p.shape, p.dtype, self.device, layout)
            twin.grad = None if p.grad is None else exact(p.grad)

    def compare(self):
        for p, twin in self.pairs:
            master = self.ours.state.get(p, {}).get("master_param") if p.grad is not None else None
            for got in (p, master) if master is not None and p.numel() else (p,) * bool(p.numel()):
                # The state is float32 even where the weights have become wider.
                tolerance = max(TOLERANCE[got.dtype], 5e-5) * max(1, twin.abs().max().item())
                assert (exact(got) - twin).abs().max().item() <= tolerance
            if not (self.fixed.get("master_weights") and p.element_size() == 2):
                twin.data.copy_(p)  # The twin goes on from the rounded weights.

    @rule(data=st.data(), count=st.integers(1, 3))
    def step(self, data, count):
        for _ in range(count):
            self.set_gradients(data)
            before = [None if p.grad is None else p.grad.tolist() for p, _ in self.pairs]
            self.ours.step()
            optimizer_twins.step(self.twin)
            self.compare()
            assert before == [None if p.grad is None else p.grad.tolist() for p, _ in self.pairs]

    @precondition(lambda self: hasattr(getattr(torch, "amp", None), "GradScaler"))
    @precondition(lambda self: all(p.element_size() > 2 and p.numel() for p, _ in self.pairs))
    @rule(data=st.data(), overflow=st.booleans(), unscale_first=st.booleans())
    def step_through_a_scaler(self, data, overflow, unscale_first):
        scaler = torch.amp.GradScaler(self.device.type, init_scale=8.0)
        self.set_gradients(data, st.sampled_from(["same", "contiguous"]))
        for p, _ in self.pairs:
            p.grad = scaler.scale(p.grad)
        if overflow:
            self.pairs[-1][0].grad[0, 0] = float("inf")
        else:
            optimizer_twins.step(self.twin)
        if unscale_first:
            scaler.unscale_(self.ours)
        scaler.step(self.ours)
        for p, _ in self.pairs:
            p.grad = None
        self.compare()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("kind", KINDS)
def test_any_sequence_agrees_with_the_twin(device, kind):
    quick = settings(max_examples=max(1, settings().max_examples // 5), stateful_step_count=12)
    run_state_machine_as_test(lambda: Training(device, kind), settings=quick)
