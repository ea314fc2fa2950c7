import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from lightning_distpart import Balanced, PartitionedLoader, Uniform, Weighted
from lightning_distpart.order.weighted import _log


def epochs(source, count=1, seed=0):
    loader = PartitionedLoader(source, batch_size=source.num_samples, seed=seed, collate_fn=list, seed_samples=False)
    return [next(iter(loader)) for _ in range(count)]


def test_uniform_without_shuffling_is_dataset_order():
    assert epochs(Uniform(range(5), shuffle=False, num_samples=7), 2) == [[0, 1, 2, 3, 4, 0, 1]] * 2


def test_uniform_with_fewer_samples_takes_a_fresh_subset():
    first, second = epochs(Uniform(range(100), num_samples=10), 2)
    assert len(set(first)) == len(set(second)) == 10 and set(first) != set(second)


def test_uniform_with_more_samples_reshuffles_each_pass():
    [drawn] = epochs(Uniform(range(20), num_samples=65))
    passes = [drawn[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(one) == list(range(20)) for one in passes)
    assert len(set(map(tuple, passes))) == 3 and len(set(drawn[60:])) == 5


@pytest.mark.parametrize("scale", [1, 1e-320, 1e307])
def test_weighted_draws_follow_the_weights(scale):
    weights = np.array([0, 1, 2, 0, 0, 5, 12, 0])
    [drawn] = epochs(Weighted(range(8), weights * scale, num_samples=100_000))
    counts = np.bincount(drawn, minlength=8)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], weights[weights > 0] * 5000).pvalue > 1e-3


def test_the_portable_logarithm_agrees_with_numpy():
    values = np.concatenate([np.linspace(1e-9, 1, 10_001), [2.0**-53, 1 - 2.0**-53]])
    np.testing.assert_allclose(_log(values), np.log(values), rtol=1e-14)


@pytest.mark.slow
def test_without_replacement_is_drawing_one_after_another():
    weights = [1, 0, 3, 6]
    pairs = Counter(map(tuple, epochs(Weighted(range(4), weights, num_samples=2, replacement=False), 3000)))
    possible = list(itertools.permutations([0, 2, 3], 2))
    expected = [3000 * weights[first] / 10 * weights[second] / (10 - weights[first]) for first, second in possible]
    assert set(pairs) == set(possible)
    assert stats.chisquare([pairs[pair] for pair in possible], expected).pvalue > 1e-3


def test_without_replacement_reaches_vanishing_weights_but_never_zero():
    [drawn] = epochs(Weighted(range(4), [0, 1e-320, 0, 1], num_samples=2, replacement=False))
    assert drawn == [3, 1]


def test_later_changes_to_the_weights_do_not_reach_the_source():
    weights = np.array([1.0, 0.0])
    source = Weighted(range(2), weights, num_samples=1, replacement=False)
    weights[:] = [0, 1]
    assert epochs(source) == [[0]]


LABELS = np.array(["common"] * 90 + ["rare"] * 7 + ["single"])


@pytest.mark.parametrize(
    ("proportions", "expected"),
    [(None, [20, 20, 20]), ([0.7, 0.2, 0.1], [42, 12, 6]), ({"single": 0, "rare": 2, "common": 1}, [20, 40, 0])],
)
def test_balanced_shares_are_exact_in_every_epoch(proportions, expected):
    for drawn in epochs(Balanced(range(98), LABELS, proportions=proportions, num_samples=60), 4):
        assert [np.sum(LABELS[drawn] == label) for label in ("common", "rare", "single")] == expected


def test_balanced_goes_through_each_class_before_it_repeats_across_epochs():
    drawn = np.concatenate(epochs(Balanced(range(98), LABELS, num_samples=50), 12))
    for label in ("common", "rare"):
        members, own = np.flatnonzero(label == LABELS).tolist(), drawn[LABELS[drawn] == label].tolist()
        passes = [own[start : start + len(members)] for start in range(0, len(own) - len(members), len(members))]
        assert len(passes) >= 2 and passes[0] != passes[1]
        assert all(sorted(one) == members for one in passes)


def test_balanced_with_more_classes_than_draws_gives_each_a_turn():
    drawn = np.concatenate(epochs(Balanced(range(30), range(30), num_samples=10), 3))
    assert sorted(drawn) == list(range(30))


@pytest.mark.slow
def test_balanced_picks_the_members_of_a_class_evenly():
    source = Balanced(range(12), [0] * 10 + [1] * 2, num_samples=2)
    firsts = [min(epochs(source, seed=seed)[0]) for seed in range(1000)]
    assert stats.chisquare(np.bincount(firsts, minlength=10)).pvalue > 1e-3


def test_a_late_epoch_resumes_with_the_same_samples():
    unbroken, resumed = (PartitionedLoader(Balanced(range(100), np.arange(100) % 7), batch_size=100) for _ in range(2))
    for _ in range(150):
        list(unbroken)
    resumed.load_state_dict(unbroken.state_dict() | {"shortcut": {"as an earlier release": "saved it"}})
    assert next(iter(resumed)).equal(next(iter(unbroken)))
