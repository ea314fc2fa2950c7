"""What a loader with virtual devices gives, and what it reads for that."""

import json
import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from lightning_distpart import MultiTask, PartitionedLoader, RankMismatchError, Scattered, Stream, preview
from tests.ranks import run_ranks
from tests.streams import count_read, numbers, opened, read_shard, reads, write_shards
from tests.toys import flat, sized
from tests.trainer.virtual.models import SOURCES, mixup, shards


def in_virtual_order(batches_of_ranks):
    """Rank r has the virtual devices r, r + R, ... in turn, so taking the ranks in turn gives 0, 1, 2, ..."""
    return [batch for batches in zip(*batches_of_ranks, strict=True) for batch in batches]


def rows_of(batch):
    return (batch["batch"] if isinstance(batch, dict) else batch).tolist()


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["uniform", "batched", "neighbors", "bucketed", "stream", "loaders as tasks"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_virtual_devices_get_what_ranks_get_without_the_option(name, drop_last):
    def epochs(rank, world_size, **options):
        settings = {"batch_size": 3, "drop_last": drop_last, "collate_fn": mixup}
        loader = sized(PartitionedLoader, SOURCES[name](), rank=rank, world_size=world_size, **settings, **options)
        batches = [rows_of(batch) for _ in range(2) for batch in loader]
        assert name == "stream" or len(batches) == 2 * len(loader)
        return batches

    expected = in_virtual_order([epochs(rank, 6) for rank in range(6)])
    for world_size in (1, 2, 3):
        assert in_virtual_order([epochs(r, world_size, virtual_devices=6) for r in range(world_size)]) == expected


def test_a_state_from_the_middle_of_a_step_replays_that_step():
    for make in (SOURCES["uniform"], shards):
        first, second = (sized(PartitionedLoader, make(), batch_size=2, virtual_devices=4) for _ in range(2))
        batches = list(map(rows_of, islice(first, 6)))
        second.load_state_dict(first.state_dict())
        assert list(map(rows_of, islice(second, 2))) == batches[4:]


def with_process(number):
    return torch.tensor([number, os.getpid()])


def test_workers_share_the_work_however_few_the_shards():
    def run(workers):
        stream = Stream.from_shards([(0, 40), (1, 31)], numbers, transform=with_process, shuffle_buffer=4)
        loader = PartitionedLoader(stream, batch_size=3, virtual_devices=2, num_workers=workers, drop_last=False)
        return torch.cat(list(loader)).T.tolist()

    (alone, _), (ids, processes) = run(0), run(4)
    assert ids == alone and len(set(processes)) == 4 and min(Counter(processes).values()) >= 15


def test_workers_that_share_a_shard_which_does_not_repeat_itself_are_refused():
    stream = Stream.from_shards([40], lambda size: np.random.default_rng().permutation(size))
    with pytest.raises(RankMismatchError, match="get different samples"):
        list(PartitionedLoader(stream, batch_size=4, virtual_devices=1, num_workers=2))


def counted(path):
    for number in read_shard(path):
        count_read()
        yield number


def mixed(paths, steps, read=read_shard, **options):
    tasks = {"shards": Stream.from_shards(paths, read), "indexed": range(-50, 0)}
    source = MultiTask(tasks, weights=[3, 1], steps_per_epoch=steps, mix="sample")
    return PartitionedLoader(source, global_batch_size=16, **options)


def shard_ids(batches):
    return [number for batch in batches for number in batch["batch"].tolist() if number >= 0]


def test_mixed_by_sample_each_reader_reads_only_its_own_shards():
    paths = write_shards([150] * 16)
    ids = flat(run_ranks(2, lambda rank: shard_ids(mixed(paths, 150, counted, virtual_devices=4, num_workers=2))))
    # How far a reader looks ahead depends on the machine's speed, but no record is read twice.
    assert len(set(ids)) == len(ids) == 1800 and reads() <= 150 * 16


def test_mixed_by_sample_a_resume_opens_no_finished_shard():
    paths = write_shards([10] * 64)
    first, second = (mixed(paths, 50, virtual_devices=4) for _ in range(2))
    seen = Counter(number // 10 for number in shard_ids(islice(first, 4 * 30)))
    finished = {paths[shard].name for shard, count in seen.items() if count == 10}
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    opened()
    assert len(shard_ids(islice(second, 4 * 4))) == 48 and len(finished) > 10 and not finished & set(opened())


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 8), (None, 4), (4, None)])
def test_other_virtual_devices_after_a_resume_lose_and_repeat_nothing(before, after):
    paths = write_shards([40] * 16)

    def plain(devices):
        stream = Stream.from_shards(paths, read_shard, sizes=[40] * 16)
        return PartitionedLoader(stream, global_batch_size=16, virtual_devices=devices)

    first, second = plain(before), plain(after)
    batches = list(islice(first, 7 * (before or 1)))
    second.load_state_dict(first.state_dict())
    assert sorted(torch.cat([*batches, *second]).tolist()) == list(range(640))

    first, second = (mixed(paths, 200, virtual_devices=devices) for devices in (before, after))
    earlier = shard_ids(islice(first, 7 * (before or 1)))
    second.load_state_dict(first.state_dict())
    later = shard_ids(second)
    # A reader that is through with its share goes on to the next pass, so only the start is free of repeats.
    assert not set(earlier) & set(later[:100]) and set(earlier + later) == set(range(640))
    assert max(Counter(earlier + later).values()) <= 6


def test_scattered_data_is_loaded_once():
    def load():
        count_read()
        return list(range(24))

    ids = run_ranks(
        2, lambda rank: torch.cat(list(PartitionedLoader(Scattered(load), batch_size=2, virtual_devices=6))).tolist()
    )
    assert sorted(flat(ids)) == list(range(24)) and reads() == 1


@pytest.mark.parametrize("name", ["uniform", "bucketed", "scattered", "stream", "shards", "tasks", "mixed by sample"])
@pytest.mark.filterwarnings("ignore::lightning_distpart.PartitionWarning")
def test_preview_shows_what_the_ranks_get(name):
    def job(rank):
        loader = sized(PartitionedLoader, SOURCES[name](), batch_size=3, virtual_devices=4)
        return [[int(row[0]) for row in rows_of(batch)] for batch in loader]

    plan = sized(preview, SOURCES[name](), world_size=2, batch_size=3, virtual_devices=4)
    for rank, batches in enumerate(run_ranks(2, job)):
        assert (plan.epochs[0].steps, plan.epochs[0].samples_by_rank[rank]) == (len(batches) / 2, len(flat(batches)))
        shown = [one[1] if isinstance(one, tuple) else one for one in plan.samples(1, rank)]
        assert shown == batches[2] + batches[3]


def test_wrong_counts_are_refused():
    with pytest.raises(ValueError, match=r"virtual_devices=6 cannot be shared equally among 4 .*: 1, 2, 3, 6\."):
        next(iter(PartitionedLoader(range(99), batch_size=2, rank=0, world_size=4, virtual_devices=6)))
    with pytest.raises(ValueError, match=r"cannot be divided among 4 virtual devices\. Use 4 or 8"):
        PartitionedLoader(range(99), global_batch_size=6, virtual_devices=4)
    with pytest.raises(ValueError, match="virtual_devices must be at least 1"):
        PartitionedLoader(range(99), batch_size=2, virtual_devices=0)
    with pytest.raises(ValueError, match="presplit stream takes its share from the real rank"):
        PartitionedLoader(Stream(range(99), presplit=True), batch_size=2, virtual_devices=2)


@pytest.mark.parametrize(("shards", "steps"), [(32, 2), (40, 5)])
def test_mixed_by_sample_equal_shards_are_nearly_gone_through_before_any_comes_again(shards, steps):
    loader = mixed(write_shards([60] * shards), steps, virtual_devices=4)
    ids = flat(shard_ids(loader) for _ in range(shards * 60 // (12 * steps)))
    assert len(set(ids)) > 0.95 * len(ids) == 0.95 * 60 * shards
