"""Inputs on the edge of what the sources take."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from lightning_distpart import Balanced, CustomSource, PartitionedLoader, Rebalance, Scattered, Stream, preview
from tests.failures.faults import decode
from tests.toys import flat


def samples_of(loader):
    return flat(batch.tolist() for batch in loader)


@pytest.mark.filterwarnings("ignore")
def test_a_pass_goes_on_when_its_shards_have_shrunk():
    def loader(size):
        stream = Stream.from_shards(range(4), lambda shard: range(10 * shard, 10 * shard + size), sizes=[size] * 4)
        return PartitionedLoader(stream, batch_size=1, on_data_change="warn")

    first, resumed = loader(10), loader(6)
    batches = iter(first)
    seen = {next(batches).item() for _ in range(28)}
    resumed.load_state_dict(first.state_dict())
    assert sorted(samples_of(resumed)) == [n for n in range(40) if n % 10 < 6 and n not in seen]


def test_a_shard_of_bad_samples_alone_takes_substitutes_from_the_others():
    def transform(number):
        return decode(range(4), int, number)

    stream = Stream.from_shards([0, 4, 8], lambda start: range(start, start + 4), transform=transform)
    samples = samples_of(PartitionedLoader(stream, batch_size=2, max_bad_samples=4))
    assert len(samples) == 12 and set(samples) == set(range(4, 12))


def test_an_order_that_depends_on_the_other_positions_is_refused():
    class Relative(CustomSource):
        def order(self, seed, epoch):
            return lambda positions: positions - positions.min()

    with pytest.raises(ValueError, match="two different results"):
        list(PartitionedLoader(Relative(range(8)), batch_size=2))


def test_rows_of_string_labels_in_an_array():
    source = Balanced(range(2), np.array([["a", "b"], ["b", "c"]]), proportions={"a": 1, "b": 0, "c": 0})
    assert samples_of(PartitionedLoader(source, batch_size=2)) == [0, 0]


def test_shards_need_not_hold_a_class_that_is_left_out():
    stream = Stream.from_shards([4, 4], range, rebalance=Rebalance(lambda _: 0, proportions={0: 1, 1: 0}))
    assert len(samples_of(PartitionedLoader(stream, batch_size=2))) == 8


def test_a_subset_that_is_out_of_range_is_refused_before_it_is_scattered():
    with pytest.raises(IndexError, match="index 9, out of the range of 4"):
        len(PartitionedLoader(Scattered(lambda: Subset(torch.zeros(4), [0, 9])), batch_size=1))


def test_a_stream_is_previewed_on_many_ranks_with_its_short_last_step():
    (epoch,) = preview(Stream(range(40_000)), world_size=4096, batch_size=2, drop_last=False).epochs
    assert (epoch.steps, epoch.samples, epoch.dropped) == (5, 40_000, 0)
