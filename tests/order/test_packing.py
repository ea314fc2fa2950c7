"""The arithmetic of packing, and of batches with two lengths."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_distpart.order.buckets import make_buckets
from lightning_distpart.order.packing import Packing
from tests.documents import log_normal
from tests.toys import flat


def best_fit_decreasing(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=capacity)
        if room < capacity:
            rooms.remove(room)
        rooms.append(room - length)
    return len(rooms)


def all_rows(packing, key):
    return packing.spans(np.arange(packing.num_rows), key)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=60), st.integers(1, 30), st.booleans(), st.integers(0, 9))
def test_each_token_is_in_one_row_that_has_room_for_it(lengths, max_length, split, key):
    packing = Packing(np.array(lengths), max_length, split=split)
    rows = all_rows(packing, key or None)
    kept = lengths if split else [min(length, max_length) for length in lengths]
    tokens = [(document, place) for document, start, stop in flat(rows) for place in range(start, stop)]
    assert sorted(tokens) == [(document, place) for document, length in enumerate(kept) for place in range(length)]
    assert all(0 < sum(stop - start for _, start, stop in row) <= max_length for row in rows)
    assert len(rows) == best_fit_decreasing([stop - start for _, start, stop in flat(rows)], max_length)
    assert packing.spans(np.arange(len(rows))[::-2], key or None) == rows[::-2]
    assert packing.tokens().tolist() == [sum(stop - start for _, start, stop in row) for row in all_rows(packing, None)]


@pytest.mark.slow
@pytest.mark.parametrize("count", [5000, 200_000])
def test_rows_are_full_and_neighbours_are_new(count):
    lengths = log_normal(count)
    packing = Packing(lengths, 1024, split=True)
    assert lengths.sum() / (packing.num_rows * 1024) >= 0.998
    first, second = (
        {pair for row in all_rows(packing, key) for pair in itertools.combinations(sorted(row), 2)} for key in (1, 2)
    )
    assert len(first & second) < 0.1 * len(first)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=80), st.integers(1, 200))
def test_the_budget_covers_both_sides(pairs, budget):
    lengths = np.array(pairs)
    buckets = make_buckets(lengths, budget)
    order = buckets.indices(np.arange(len(pairs)), 7)
    assert sorted(order) == list(range(len(pairs)))
    for start, stop in itertools.pairwise(buckets.bounds):
        assert stop - start == 1 or 0 <= (stop - start) * lengths[order[start:stop]].max(0).sum() <= budget
        assert start < stop
