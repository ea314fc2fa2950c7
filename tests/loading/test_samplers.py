import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from lightning_distpart import DistributedWeightedSampler, PartitionedLoader, PartitionedSampler
from tests.ranks import run_ranks
from tests.toys import fit, flat, joined


@given(st.integers(1, 60), st.integers(1, 9), st.booleans())
def test_lengths_and_padding_are_those_of_distributed_sampler(size, replicas, drop_last):
    shuffled = list(PartitionedSampler(range(size), 1, 0))
    assert sorted(shuffled) == list(range(size))
    for rank in range(replicas):
        stock = DistributedSampler(range(size), replicas, rank, False, 0, drop_last)
        ours = PartitionedSampler(range(size), replicas, rank, False, 0, drop_last)
        assert list(ours) == list(stock)
        assert (len(ours), ours.num_samples, ours.total_size) == (len(stock), stock.num_samples, stock.total_size)
        assert list(PartitionedSampler(range(size), replicas, rank, True, 0, drop_last)) == [shuffled[i] for i in stock]


def test_the_order_changes_with_set_epoch_alone():
    sampler = PartitionedSampler(range(50))
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first


def test_weighted_draws_anew_each_pass_until_set_epoch_takes_over():
    sampler = DistributedWeightedSampler([1] * 50, 50)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler) == list(sampler)


def test_assigned_weights_take_effect():
    sampler = DistributedWeightedSampler([1, 0], 5)
    sampler.weights = [0, 1]
    assert list(sampler) == [1] * 5


def test_100_draws_on_8_ranks_are_13_on_each():
    sampler = DistributedWeightedSampler(range(1, 201), 100, replacement=False)  # made before there are ranks
    alone = list(DistributedWeightedSampler(range(1, 201), 100, replacement=False))
    shards = run_ranks(8, lambda rank: list(sampler))
    assert [len(shard) for shard in shards] == [13] * 8
    assert flat(zip(*shards, strict=True)) == alone + alone[:4]


def test_lightning_does_not_shard_a_drop_in_again():
    loader = DataLoader(range(40), batch_size=4, sampler=PartitionedSampler(range(40)))
    batches = joined(run_ranks(2, lambda rank: fit(loader, max_epochs=2).trained))
    assert sorted(flat(batches[:5])) == sorted(flat(batches[5:])) == list(range(40))
    assert batches[:5] != batches[5:]


@pytest.mark.parametrize(
    "make", [lambda data: PartitionedSampler(data, 8, 3), lambda data: PartitionedLoader(data, batch_size=256)]
)
def test_the_start_of_a_trillion_samples_takes_little_memory(make):
    tracemalloc.start()
    next(iter(make(range(10**12))))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replicas": 2, "rank": 2}, "rank=2 does not exist"),
        ({"num_replicas": 2}, "needs a rank"),
        ({"rank": -1}, "-1"),
    ],
)
def test_impossible_ranks(options, message):
    with pytest.raises(ValueError, match=message):
        PartitionedSampler(range(9), **options)


def test_weighted_draws_anew_after_a_pass_that_was_not_read_to_its_end():
    sampler = DistributedWeightedSampler([1.0] * 1000, 50)
    assert len({tuple(index for _, index in zip(range(50), sampler, strict=False)) for _ in range(3)}) == 3
