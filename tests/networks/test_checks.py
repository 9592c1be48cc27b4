"""The checks catch faults that are planted here, raise no false alarm, and leave no trace."""

import warnings

import pytest
import torch

from fusedops.graphs import cuda, policy, slots
from fusedops.networks import blueprints, callees, checks, comparison, evaluation, modes, oracle, repeats, replays
from fusedops.networks.families.shared import flow
from fusedops.networks.state import learned
from fusedops.ops import styled_act
from fusedops.ops.training import convolution
from tests.helpers import needs_torch, skip_without_convolutions
from tests.networks import actions, families, sides
from tests.networks.families import assert_same, draw, latents, layers, on_a_gpu
from tests.networks.training import PHASES, gradients_of

pytestmark = pytest.mark.usefixtures("checked")
graphed = pytest.mark.usefixtures("with_graphs")


@pytest.fixture
def both(gans):
    return sides.Sides(gans)


@pytest.fixture
def caught():
    """Runs steps that compare the two sides, and gives the warnings."""

    def warnings_of(steps):
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            steps()
        found = [str(warning.message) for warning in raised if "fusedops has stopped" in str(warning.message)]
        assert 0 < len(found) == len(learned.distrusted)
        assert all("Please report this as a bug" in message for message in found)
        learned.distrusted.clear()
        return found

    return warnings_of


def only(family, *names):
    if not family.startswith(names):
        pytest.skip(f"this fault needs {' or '.join(names)}")


@on_a_gpu
@graphed
def test_inputs_that_deterministic_mode_fills_on_every_replay(both, caught, monkeypatch):
    monkeypatch.setattr(
        cuda, "_allocate", lambda like, device: torch.empty(like.shape, dtype=like.dtype, device=device)
    )
    assert "its CUDA graph gave" in caught(lambda: both.generate(switch=actions.deterministic))[0]


@graphed
def test_a_graph_that_ignores_its_inputs(both, caught, monkeypatch):
    given = replays.Replays._given
    monkeypatch.setattr(replays.Replays, "_given", lambda *each: [torch.ones_like(t) for t in given(*each)])
    assert "its CUDA graph gave a relative error" in caught(both.generate)[0]


@graphed
def test_path_length_with_the_weights_gradients_turned_off(both, caught, monkeypatch, family):
    """The author's grouped convolutions reach the styles through those gradients."""
    only(family, "rosinality")
    differentiate = evaluation.differentiate

    def planted(plan, earlier, level, cotangent, is_last):
        if is_last or not earlier.mode.is_fused:
            return differentiate(plan, earlier, level, cotangent, is_last)
        unfused = earlier._replace(mode=earlier.mode._replace(is_fused=False))
        stage = differentiate(plan, unfused, level._replace(skips_weights=True), cotangent, False)
        return stage._replace(mode=earlier.mode)

    monkeypatch.setattr(flow, "is_fast", lambda *_: False)
    monkeypatch.setattr(evaluation, "differentiate", planted)
    (message,) = caught(lambda: both.train(sides.path_length_loss))
    assert "for a second derivative" in message


def test_a_replaced_convolution_that_goes_unnoticed(both, caught, monkeypatch):
    monkeypatch.setattr(callees, "_is_original", lambda *_: True)
    conv2d = torch.nn.functional.conv2d

    def tiling(*given, **named):
        is_authors = modes.outer() is None or not modes.outer().is_fused
        return conv2d(*given, **named).roll(int(is_authors), 3)

    monkeypatch.setattr(torch.nn.functional, "conv2d", tiling)
    assert "its fused form gave a relative error" in caught(both.generate)[0]


def test_a_magnitude_on_the_wrong_axis(pair, caught, monkeypatch, family):
    only(family, "stylegan3")
    monkeypatch.setattr(blueprints, "_check_attributes", lambda *_: None)
    for network in pair:
        layer = layers(network)[1]
        layer.magnitude_ema = torch.linspace(0.2, 5, layer.weight.shape[1], device=layer.weight.device)
    z = latents(pair[0])
    caught(lambda: assert_same(draw(pair[1], z), draw(pair[0], z)))


def test_a_kernel_that_is_wrong_on_this_card(pair, caught, monkeypatch, launches):
    launch = styled_act.launch
    monkeypatch.setattr(
        styled_act, "launch", lambda x, act, *rest: launch(x, act._replace(gain=1.05 * act.gain), *rest)
    )
    plain, fast = pair
    z = latents(plain)

    def steps():
        for _ in range(3):
            assert_same(draw(fast, z), draw(plain, z))
        assert "modulate" not in launches(draw, fast, z)

    (message,) = caught(steps)
    assert "for its result" in message


@needs_torch(2, 0)
def test_a_wrong_gradient_for_the_weights(both, caught, monkeypatch):
    right = convolution._weights_gradient
    monkeypatch.setattr(convolution, "_weights_gradient", lambda *given: right(*given).flip(3))
    (message,) = caught(lambda: both.train(sides.discriminator_loss, calls=2))
    assert "for a gradient" in message


@needs_torch(2, 0)
def test_an_error_in_a_backward_pass(both, caught, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CHECKS", "0")
    monkeypatch.setattr(convolution, "_weights_gradient", lambda *_: 1 / 0)
    (message,) = caught(lambda: both.train(sides.discriminator_loss, calls=2))
    assert "raised ZeroDivisionError" in message


@graphed
def test_a_graph_that_goes_stale_is_caught_by_a_later_check(pair, caught, monkeypatch):
    plain, fast = pair
    learned.budget.seconds = 1e3
    z, given = latents(plain), replays.Replays._given
    for _ in range(4):
        draw(fast, z)
    monkeypatch.setattr(replays.Replays, "_given", lambda *each: [-tensor for tensor in given(*each)])

    def steps():
        images = [draw(fast, z) for _ in range(8)]
        assert_same(images[-1], draw(plain, z))

    caught(steps)


def count_checks(monkeypatch, network, calls):
    monkeypatch.setattr(repeats, "ARE_SUPPORTED", False)  # A tape has a schedule of its own.
    made, difference = [], checks._Check.difference
    monkeypatch.setattr(
        checks._Check, "difference", lambda check, *rest: made.append(check) or difference(check, *rest)
    )
    at = []
    for call, arguments in enumerate(calls, 1):
        before = len(made)
        network(*arguments)
        at += [call] * (len(made) - before)
    return at


def test_the_intervals_grow_and_a_slider_starts_no_check(pair, monkeypatch, family):
    only(family, "stylegan2", "ada")
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")
    learned.budget.seconds = 1e3
    calls = [(latents(pair[1]), None, psi / 200) for psi in range(1, 140)]
    assert count_checks(monkeypatch, pair[1].mapping, calls) == [1, 8, 32, 128]


def test_later_checks_wait_for_their_share_of_the_time(pair, monkeypatch, family):
    only(family, "stylegan2", "ada")
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")
    learned.budget.seconds = -1
    learned.budget._last_call -= 3600  # A pause earns nothing.
    assert count_checks(monkeypatch, pair[1].mapping, [(latents(pair[1]), None)] * 40) == [1]


@graphed
def test_a_check_changes_no_bit_of_any_result(gans, monkeypatch, forget, family):
    runs = []
    for switch in "01":
        monkeypatch.setenv("FUSEDOPS_CHECKS", switch)
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        forget()
        torch.manual_seed(0)
        _, fast, data = gans(batch=2)
        fired, options = [], {"update_emas": True} if "stylegan3" in family else {}
        next(fast[1].parameters()).requires_grad_().register_hook(fired.append)
        seen = [gradients_of(phase, *fast, *data) for phase in ["discriminator"] * 3]
        seen += [draw(fast[0].requires_grad_(False), data[0], True, **options) for _ in range(3)]
        runs.append([*seen, *fired, *fast[0].buffers(), torch.rand(3, device=data[0].device)])
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=0)


@graphed
@pytest.mark.parametrize("half", [False, True], ids=["float32", "mixed"])
def test_training_raises_no_false_alarm(gans, half, kernel_device, monkeypatch):
    if half:
        skip_without_convolutions(torch.float16, kernel_device)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    _, fast, data = gans(half, batch=2)
    for phase in PHASES * 3:
        gradients_of(phase, *fast, *data)
    schedules = [schedule for similar in learned.similars.values() for schedule in similar.schedules.values()]
    assert len(schedules) > 10
    assert all(schedule.has_passed for schedule in schedules)


def test_a_score_that_happens_to_be_near_zero_raises_no_false_alarm(build, kernel_device, family, forget):
    only(family, "stylegan2")
    skip_without_convolutions(torch.float16, kernel_device)
    for _ in range(40):
        forget()
        plain, fast = build(kernel_device, True, families.build_discriminator)
        # Moving the arguments does nothing to zeros, and little to the many pixels of a large image.
        image = torch.zeros(1, 3, *[32 if hasattr(plain, "b32") else 16] * 2, device=kernel_device)
        fast.b4.out.bias -= families.judge(plain, image)[0] / fast.b4.out.bias_gain
        assert families.judge(fast, image).abs() < 0.05
        assert not learned.distrusted


@needs_torch(2, 0)
def test_gradients_that_underflow_in_the_authors_code_raise_no_false_alarm(build, kernel_device, family, forget):
    """As those of a discriminator's biases do in R1, which reaches them only through the batch's deviation."""
    only(family, "stylegan2")
    skip_without_convolutions(torch.float16, kernel_device)
    for halvings in range(8, 22):
        forget()
        _, fast = build(kernel_device, True, families.build_discriminator)
        fast.b4.out.weight *= 2**-halvings
        fast.b16.requires_grad_()
        images = torch.randn(2, 3, *[32 if hasattr(fast, "b32") else 16] * 2, device=kernel_device)
        families.judge(fast, images).sum().backward()
        assert not learned.distrusted


@needs_torch(2, 0)
def test_a_network_that_was_loaded_in_inference_mode(build, kernel_device):
    with torch.inference_mode():
        plain, fast = build(kernel_device)
    z = latents(plain)
    assert_same(draw(fast, z), draw(plain, z))


def test_results_that_are_not_finite_decide_nothing(pair, launches, family):
    only(family, "rosinality")  # NVIDIA's clamps hide them.
    z = latents(pair[1])
    assert draw(pair[1], z * float("nan")).isnan().all()
    assert "modulate" in launches(draw, pair[1], z)


@graphed
def test_the_authors_code_never_runs_beside_a_pool(both, monkeypatch):
    monkeypatch.setattr(policy, "LITTLE", 0)
    evaluate = oracle.evaluate

    def watched(plan, *given, **options):
        if plan.method.is_chain and slots._large_slots(plan.device):
            pytest.fail("a pool is open")
        return evaluate(plan, *given, **options)

    monkeypatch.setattr(oracle, "evaluate", watched)
    both.train(sides.generator_loss)
    assert families.has_backward_graphs()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t * 1.005, None),
        (lambda t: t * 1.05, "a relative error of 0.05"),
        (lambda t: t.half(), "torch.float16 [8, 16] with strides [16, 1] in place of torch.float32"),
        (lambda t: t.t().contiguous().t(), "with strides [1, 8] in place of"),
        (lambda t: t / (torch.arange(16.0) != 5), "values that are not finite"),
        (lambda t: None, "None in place of"),
    ],
)
def test_what_counts_as_a_difference(change, words):
    want = torch.randn(8, 16)
    found = comparison.difference(comparison.sampled([change(want)], True), comparison.sampled([want], True), 0.01)
    assert found is None if words is None else words in found
