import hashlib
import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from lightning_distpart.order.keys import derive_key, random_bits
from lightning_distpart.order.permutation import Permutation, permute_each

EDGE_SIZES = sorted({max(2**bits + offset, 1) for bits in range(21) for offset in (-1, 0, 1)})


def shuffled(size, seed=0, epoch=0):
    return Permutation(size, derive_key(seed, "test", epoch))(np.arange(size))


@pytest.mark.parametrize("size", EDGE_SIZES)
def test_is_a_bijection(size):
    assert np.array_equal(np.sort(shuffled(size)), np.arange(size))


@pytest.mark.parametrize("size", [2**32, 10**12 + 39, 2**62])
def test_huge_sizes_are_spread_evenly_without_collisions(size):
    values = Permutation(size, 7)(np.concatenate([np.arange(50_000), size - 1 - np.arange(50_000)]))
    assert len(set(values.tolist())) == 100_000
    assert values.min() >= 0 and values.max() < size
    assert stats.kstest(values / size, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_outputs_are_uncorrelated_at_every_lag(seed):
    values = shuffled(10**6, seed) - (10**6 - 1) / 2
    spectrum = np.fft.rfft(values, 2**21)
    covariance = np.fft.irfft(spectrum * spectrum.conj())[: 10**6]
    assert np.abs(covariance[1:] / covariance[0]).max() < 0.006
    assert abs(np.corrcoef(values, np.arange(10**6))[0, 1]) < 0.006


@pytest.mark.parametrize("lag", [1, 64, 4096])
def test_gaps_between_outputs_are_those_of_a_true_shuffle(lag):
    # Too few rounds leave related inputs with related outputs, which a linear correlation misses.
    size = 4097 * 2
    orders = np.stack([shuffled(size, seed) for seed in range(100)])
    gaps = (orders[:, lag:] - orders[:, :-lag]) % size
    assert stats.chisquare(np.bincount(gaps.ravel(), minlength=size)[1:]).pvalue > 1e-3


@pytest.mark.slow
def test_all_orders_of_four_items_are_equally_likely():
    counts = Counter(tuple(shuffled(4, seed)) for seed in range(12_000))
    assert stats.chisquare([counts[order] for order in itertools.permutations(range(4))]).pvalue > 1e-3


def test_permute_each_gives_all_orders_of_four_items_equally_often():
    keys = np.repeat(random_bits(1, np.arange(48_000)), 4)
    orders = permute_each(np.tile(np.arange(4), 48_000), np.array([4]), keys).reshape(-1, 4)
    counts = Counter(map(tuple, orders.tolist()))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_permute_each_is_a_bijection_for_each_size():
    sizes = np.array([1, 2, 3, 7, 8, 9, 1000])
    positions = np.concatenate([np.arange(size) for size in sizes])
    values = permute_each(positions, np.repeat(sizes, sizes), np.repeat(random_bits(0, sizes), sizes))
    for size, part in zip(sizes, np.split(values, np.cumsum(sizes)[:-1]), strict=True):
        assert sorted(part) == list(range(size))


@pytest.mark.parametrize("size", [100, 10_000])
def test_seeds_and_epochs_do_not_alias(size):
    orders = {shuffled(size, seed, epoch).tobytes() for seed in range(-2, 13) for epoch in range(13)}
    assert len(orders) == 15 * 13


def test_keys_follow_their_definition():
    assert derive_key(3, "uniform", 5) == int.from_bytes(
        hashlib.blake2b(b"3/uniform/5", digest_size=8).digest(), "little"
    )


@pytest.mark.parametrize("size", [0, 2**62 + 1])
def test_impossible_sizes_are_refused(size):
    with pytest.raises(ValueError, match=str(size)):
        Permutation(size, 0)
