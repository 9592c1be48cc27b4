import numpy as np
import pytest
import torch

from fusedops.graphs.keys import frozen, is_opaque, key_for


def test_a_key_follows_a_weights_address_and_not_its_values():
    weight = torch.zeros(4)
    first, old = key_for("call", [weight]), weight.data
    weight += 1
    assert key_for("call", [weight]) == first != key_for("another", [weight])
    weight.data = old.clone()
    assert key_for("call", [weight]) != first


@pytest.mark.parametrize("make", [list, lambda values: [list(values)], np.array])
def test_a_later_edit_does_not_reach_a_frozen_value(make):
    value = make([1, 2])
    before = frozen(value)
    assert {before} == {frozen(make([1, 2]))}
    value[0] = 5
    assert frozen(value) != before


def test_arrays_differ_by_shape_and_dtype_and_scalars_are_numbers():
    arrays = [np.zeros(4, np.int32), np.zeros((2, 2), np.int32), np.zeros(4, np.float32)]
    assert len(set(map(frozen, arrays))) == 3
    assert frozen(np.float32(0.5)) == 0.5


@pytest.mark.parametrize("value", [{}, print, torch.zeros(1), [1, [object()]], np.random.RandomState()])
def test_what_may_change_unseen_is_opaque(value):
    assert is_opaque(value)
