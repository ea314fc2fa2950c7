from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightning_distpart.order.blend import Blend, Quotas

COUNTS = st.lists(st.integers(0, 60), min_size=1, max_size=12).filter(any)


@given(COUNTS, st.integers(0, 2**64 - 1))
def test_each_group_gets_its_count_and_knows_its_place(counts, key):
    groups, ordinals = Blend(np.array(counts), key)(np.arange(sum(counts)))
    for group, count in enumerate(counts):
        assert ordinals[groups == group].tolist() == list(range(count))


def test_groups_are_spread_over_the_epoch():
    groups, _ = Blend(np.array([5000, 3000, 2000]), 1)(np.arange(10_000))
    for stretch in groups.reshape(20, 500):
        assert np.abs(np.bincount(stretch) - [250, 150, 100]).max() <= 3
    for stride in (2, 4, 5, 10):
        assert np.bincount(groups[::stride]).min() > 0.1 * 10_000 / stride


@pytest.mark.slow
def test_no_position_favours_a_group():
    epochs = np.stack([Blend(np.array([10, 6, 4]), key)(np.arange(20))[0] for key in range(4000)])
    for position in epochs.T:
        assert stats.chisquare(np.bincount(position), [2000, 1200, 800]).pvalue > 1e-4


def test_counts_whose_products_overflow():
    groups, ordinals = Blend(np.array([7 * 10**11 + 1, 3 * 10**11 - 1]), 1)(np.arange(10**12 - 1000, 10**12))
    for group, count in enumerate([7 * 10**11 + 1, 3 * 10**11 - 1]):
        own = ordinals[groups == group]
        assert own.tolist() == list(range(count - len(own), count))


@given(COUNTS, st.integers(1, 500))
def test_quotas_are_the_exact_share_rounded_and_do_not_drift(shares, total):
    quotas = Quotas(np.array(shares, dtype=float), total)
    exact = [Fraction(share * total, sum(shares)) for share in shares]
    for epoch in range(25):
        before = quotas.before(epoch)
        counts = quotas.before(epoch + 1) - before
        assert counts.sum() == total
        assert all(abs(int(count) - share) < 1 for count, share in zip(counts, exact, strict=True))
        assert all(abs(int(drawn) - epoch * share) < 2 for drawn, share in zip(before, exact, strict=True))


def test_quotas_can_be_asked_in_any_order():
    quotas = Quotas(np.ones(7), 10)
    forwards = [quotas.before(epoch).tolist() for epoch in range(9)]
    assert [quotas.before(epoch).tolist() for epoch in reversed(range(9))] == forwards[::-1]
    assert forwards[7] == [10] * 7
