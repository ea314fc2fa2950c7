"""Ranks that train on the same samples are found without ids, and data with true duplicates stays quiet."""

import pickle
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_distpart import PartitionedDataModule, ShardOverlapError, Stream
from lightning_distpart.audit.observe.contents import Contents, ContentSketch
from tests.audit.projects import NO_INJECTION, Flow, Listed, Rows, audited, load, on_two_ranks, shuffled, sweep

IMAGES = torch.rand(400, 3, 20, 20, generator=torch.Generator().manual_seed(0))


class OwnIterator(DataLoader):
    def __iter__(self):
        return (IMAGES[indices] for indices in torch.tensor(self.dataset).split(8))


class Items(Flow):
    def __iter__(self):
        return iter(self.items)


def padded(numbers):
    return pad_sequence([torch.arange(n + 5, n + 8 + n % 17) for n in numbers], batch_first=True, padding_value=1)


def near_copies(rank):
    """The ranks' images differ in one value alone, which no quick key looks at."""
    images = IMAGES.clone()
    images[:, -1, -1, -1] = rank
    return audited(load(Items(images[shuffled(400, rank)])))


def split(items, rank):
    return audited(load(Flow(items[rank::2], shuffled=True)))


FAULTS = {
    "a private shuffle": lambda r: audited(load(Flow(range(200), shuffled=True))),
    "a private shuffle, with workers": lambda r: audited(load(Flow(range(200), False, True), num_workers=2)),
    "some true duplicates too": lambda r: audited(load(Flow([*range(200), *range(20)], shuffled=True))),
    "large batches": lambda r: audited(load(Items(shuffled(12_000, r)), batch_size=3000)),
    "padded sequences": lambda r: audited(load(Items(shuffled(400, r)), batch_size=16, collate_fn=padded)),
    "uncollated": lambda r: audited(load(Flow(range(100), shuffled=True), collate_fn=list)),
    "no DataLoader": lambda r: audited(Listed(IMAGES.bfloat16()[shuffled(400, r)].split(8))),
    "its own iterator": lambda r: audited(OwnIterator(shuffled(400, r), batch_size=8), **NO_INJECTION),
    "ready batches": lambda r: audited(load(Items(IMAGES[shuffled(400, r)].split(8)), batch_size=None)),
    "no batching": lambda r: audited(load(Items((IMAGES[shuffled(60, r), 0, 0] * 9).long()), batch_size=None)),
    "datasets in different orders": lambda r: audited(load(IMAGES[shuffled(400, r)]), **NO_INJECTION),
    "said to be presplit": lambda r: audited(
        PartitionedDataModule(Stream(shuffled(200, r), presplit=True), batch_size=4)
    ),
}
QUIET = {
    "split": lambda r: split(range(400), r),
    "each sample twice": lambda r: split([n // 2 for n in shuffled(800, 0)], r),
    "each sample three times in a row": lambda r: split([n // 3 for n in range(600)], r),
    "a tenth twice in a row": lambda r: split(sorted([*range(600), *range(60)]), r),
    "ten values": lambda r: split([n % 10 for n in shuffled(400, 0)], r),
    "draws with replacement": lambda r: audited(load(Flow(random.Random(r).choices(range(300), k=400)))),
    "own datasets that count from 0": lambda r: audited(
        load(Rows(200, lambda index: index + 200 * r), shuffle=True), **NO_INJECTION
    ),
    "near copies": near_copies,
}


def findings(case):
    return on_two_ranks(lambda rank: case(rank).report.findings)


@pytest.mark.parametrize("name", sweep(FAULTS, "padded sequences", "uncollated", "no batching"))
def test_the_same_samples_in_another_order_are_found(name):
    error = findings(FAULTS[name])
    assert type(error) is ShardOverlapError
    assert " 0 and 1 drew mostly the same samples" in str(error)


def test_workers_that_each_read_a_ranks_whole_share_are_found():
    error = findings(lambda rank: audited(load(Flow(range(rank, 200, 2), False, True), num_workers=2)))
    assert "Workers of rank 0 and 1 drew mostly the same samples" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(QUIET, "each sample twice", "near copies"))
def test_duplicates_in_the_data_stay_quiet(name):
    assert findings(QUIET[name]) == []


def test_the_sketch_stays_small():
    sketch = ContentSketch(1000)
    for batch in torch.arange(10**5).split(10_000):
        contents = Contents(batch, 10_000)
        sketch.add_samples(contents.keys, contents.digest)
    assert len(sketch) == pytest.approx(10**5, rel=0.15)
    assert len(pickle.dumps(sketch)) < 30_000
