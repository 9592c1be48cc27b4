"""Whatever a program does, in whatever order, it sees the same with acceleration as without.

`--examples` sets the length of the run.
"""

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from fusedops.networks import repeats
from tests.networks import actions, sides

pytestmark = [pytest.mark.usefixtures("with_graphs"), pytest.mark.filterwarnings("ignore::UserWarning")]

FURTHER_FAMILIES = ("score_sde",)

picks = st.integers(0, 23)
batches = st.sampled_from([2, 1])
losses = st.sampled_from(sides.LOSSES)
# Half of the time it is the ordinary case, which is the one that is accelerated.
switches = st.just(actions.ordinarily) | st.sampled_from(actions.SWITCHES)
backward_passes = st.just(sides.backward) | st.sampled_from(sides.BACKWARDS)


class Sequences(RuleBasedStateMachine):
    def __init__(self, gans):
        super().__init__()
        self.sides = sides.Sides(gans)

    def teardown(self):
        self.sides.remove_hooks()

    @rule(
        batch=batches,
        is_random=st.booleans(),
        psi=st.sampled_from([1, 0.7]),
        mode=st.sampled_from(["no_grad", "inference_mode"]),
        switch=switches,
    )
    def generate(self, **choices):
        self.sides.generate(**choices)

    @rule(
        loss_of=losses | st.sampled_from(sides.CHECKPOINTED),
        backward_pass=backward_passes,
        batch=batches,
        switch=switches,
    )
    def train(self, **choices):
        self.sides.train(**choices)

    @rule(loss_of=losses, act=st.sampled_from(actions.BETWEEN_PASSES), pick=picks, backward_pass=backward_passes)
    def act_between_the_passes_of_a_late_step(self, **choices):
        self.sides.act_between_the_passes_of_a_late_step(**choices)

    @rule(
        act=st.sampled_from(actions.EDITS) | st.sampled_from(actions.EDITS + actions.SURGERY),
        pick=picks,
        loss_of=losses,
    )
    def edit(self, **choices):
        self.sides.edit(**choices)

    @rule(act=st.sampled_from(actions.HOOKS), pick=picks, loss_of=losses)
    def hook(self, **choices):
        self.sides.hook(**choices)

    @rule(loss_of=losses)
    def work_in_another_thread(self, loss_of):
        self.sides.work_in_another_thread(loss_of)


@pytest.mark.parametrize(
    ("checks", "graphs"), [("0", "1"), ("1", "1"), ("0", "0")], ids=["unchecked", "checked", "tapes"]
)
def test_a_program_sees_the_same(gans, request, monkeypatch, checks, graphs):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", graphs)
    monkeypatch.setattr(repeats, "_CALLS_WITHOUT_A_GRAPH", 2)
    monkeypatch.setenv("FUSEDOPS_CHECKS", checks)

    def start():
        request.getfixturevalue("forget")()
        return Sequences(gans)

    # Shrinking would repeat a sequence hundreds of times, and these are short enough to read.
    examples = max(request.config.getoption("--examples") // 75, 1)
    run_state_machine_as_test(
        start, settings=settings(max_examples=examples, stateful_step_count=6, phases=[Phase.generate])
    )
