import pytest

from fusedops.graphs import policy
from fusedops.graphs.policy import Fate, Layout, Memory, Policy, State

GB = 1 << 30


def states(rules, count, is_beside_graphs=False, is_bound_by_gpu=False):
    return [rules.count_call("key", is_beside_graphs, is_bound_by_gpu) for _ in range(count)]


def calls_until_capture(rules):
    return next(call for call in range(1, 200) if states(rules, 1) == [State.DUE])


def test_the_third_call_is_captured():
    assert states(Policy(), 3) == [State.NEW, State.COUNTING, State.DUE]


def test_a_call_that_the_gpu_bounds_is_captured_only_to_share_memory():
    assert set(states(Policy(), 100, is_bound_by_gpu=True)[1:]) == {State.BOUND_BY_GPU}
    assert states(Policy(), 2, is_beside_graphs=True, is_bound_by_gpu=True) == [State.NEW, State.DUE]


def test_calls_that_never_repeat_are_never_captured_nor_all_remembered():
    rules = Policy()
    assert {rules.count_call(key, True, False) for key in range(1000)} == {State.NEW}
    assert rules.count_call(999, True, False) is State.DUE
    assert rules.count_call(0, True, False) is State.NEW


def test_each_failure_waits_four_times_as_long():
    rules, waits = Policy(), []
    for _ in range(3):
        waits.append(calls_until_capture(rules))
        rules.note_failure("key")
    assert waits == [3, 12 - 3, 48 - 12]
    assert states(rules, 1, is_beside_graphs=True) == [State.BACKING_OFF]


def test_evictions_wait_longer_until_graphs_pay_again():
    rules, waits = Policy(), []
    for replays in (0, 24, 0, 25, 0):
        waits.append(calls_until_capture(rules))
        rules.captures, rules.replays = 1, replays
        rules.note_freed(Fate.EVICT)
    assert waits == [3, 6, 12, 24, 3]


def test_a_renewal_costs_no_wait_and_keeps_the_slab():
    rules = Policy()
    calls_until_capture(rules)
    assert rules.layout_for(1000, False) == Layout(0, False)
    assert rules.layout_for(GB, False).slab == GB
    rules.note_freed(Fate.RENEW)
    assert calls_until_capture(rules) == 1
    assert rules.layout_for(GB // 2, True) == Layout(GB, True)
    rules.note_freed(Fate.EVICT)
    assert rules.layout_for(GB // 2, False).slab == GB // 2


@pytest.mark.parametrize(
    ("wanted", "recordings", "has_lost_weights", "fate"),
    [
        (Layout(GB), 31, False, Fate.KEEP),
        (Layout(GB + GB // 10), 1, False, Fate.KEEP),
        (Layout(2 * GB), 1, False, Fate.RENEW),
        (Layout(GB, has_backward=True), 1, False, Fate.RENEW),
        (Layout(GB), policy.MAX_RECORDINGS, False, Fate.EVICT),
        (Layout(2 * GB), 1, True, Fate.EVICT),
    ],
)
def test_what_becomes_of_a_pool(wanted, recordings, has_lost_weights, fate):
    assert Layout(GB).fate(wanted, recordings, has_lost_weights) is fate


@pytest.mark.parametrize(
    ("available", "total", "is_training", "words"),
    [
        (20, 2, False, None),
        (20, 3, False, "more than 10%"),
        (20, 3, True, None),
        (20, 9, True, None),
        (24, 10, True, "more than 40%"),
        (4, 1, False, "short"),
        (9, 5, True, "short"),
    ],
)
def test_the_bound_on_a_card_of_24_gb(available, total, is_training, words):
    found = Memory(available * GB, 24 * GB, is_training).obstacle(total * GB)
    assert found is None if words is None else words in found


def test_training_on_a_large_card_gets_a_fifth():
    assert Memory(80 * GB, 80 * GB, True).obstacle(16 * GB) is None
    assert "more than 20%" in Memory(80 * GB, 80 * GB, True).obstacle(17 * GB)
