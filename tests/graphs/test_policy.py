from fusedops.graphs.policy import Policy


def calls_until_capture(policy, key="key", is_beside_graphs=False, is_bound_by_gpu=False):
    found = (call for call in range(1, 200) if policy.should_capture(key, is_beside_graphs, is_bound_by_gpu))
    return next(found, None)


def test_the_third_call_is_captured():
    assert calls_until_capture(Policy()) == 3


def test_a_call_that_the_gpu_bounds_is_captured_only_to_share_memory():
    assert calls_until_capture(Policy(), is_bound_by_gpu=True) is None
    assert calls_until_capture(Policy(), is_beside_graphs=True, is_bound_by_gpu=True) == 2


def test_calls_that_never_repeat_are_never_captured_nor_all_remembered():
    policy = Policy()
    assert not any(policy.should_capture(key, True, False) for key in range(1000))
    assert len(policy._histories) <= 256


def test_each_failure_waits_four_times_as_long():
    policy, waits = Policy(), []
    for _ in range(3):
        waits.append(calls_until_capture(policy))
        policy.note_failure("key")
    assert waits == [3, 12 - 3, 48 - 12]


def test_evictions_wait_longer_until_graphs_pay_again():
    policy, waits = Policy(), []
    for replays in (0, 24, 0, 25, 0):
        waits.append(calls_until_capture(policy))
        policy.captures, policy.replays = 1, replays
        policy.note_eviction()
    assert waits == [3, 6, 12, 24, 3]


def test_a_renewal_costs_no_wait():
    policy = Policy()
    calls_until_capture(policy)
    policy.note_renewal()
    assert calls_until_capture(policy) == 1
