"""What a stream really does is observed: the buffers that it reuses, how it splits itself, and what it holds."""

import array
import io
import itertools
import random
import resource
import tracemalloc
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_distpart import (
    MultiTask,
    Packed,
    PartitionedLoader,
    PartitionWarning,
    RankMismatchError,
    Rebalance,
    ResumeError,
    Stream,
    StreamError,
)
from tests.failures.faults import decode
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, numbered_shards, sharded, sweep, write_shards
from tests.toys import flat


@dataclass(slots=True)
class Record:
    row: np.ndarray


def refilled(first=0, size=2048, wrap=lambda row: row):
    rows = np.zeros((256, 1), np.int64)
    for start in range(first, first + size, 256):
        rows[:, 0] = range(start, start + 256)
        yield from map(wrap, rows)


@sweep("workers", [0, 1], quick=[0])
@sweep(
    "make",
    [
        lambda: Stream(refilled),
        lambda: Stream(refilled, shuffle_buffer=300),
        lambda: Stream(
            partial(refilled, wrap=lambda row: OrderedDict(row=torch.from_numpy(row))), transform=lambda one: one["row"]
        ),
        lambda: Stream(
            partial(refilled, wrap=lambda row: (Record(row), 0)), transform=lambda one: one[0].row, shuffle_buffer=9
        ),
        lambda: Stream(partial(refilled, wrap=lambda row: SimpleNamespace(row=row)), transform=lambda one: one.row),
        lambda: Stream.from_shards([0, 1024], partial(refilled, size=1024)),
        lambda: Stream(lambda: refilled(1024 * dist.get_rank(), 1024), presplit=True),
        lambda: MultiTask({"a": Stream(refilled)}, weights=[1], steps_per_epoch=22, mix="sample"),
    ],
    quick=[0, 2, 5],
)
def test_rows_of_a_refilled_array_are_not_overwritten(make, workers):
    def job(rank):
        batches = PartitionedLoader(make(), batch_size=48, num_workers=workers, drop_last=False)
        return flat((batch["batch"] if isinstance(batch, dict) else batch)[:, 0].tolist() for batch in batches)

    assert set(flat(run_ranks(2, job))) == set(range(2048))


@sweep("options", [{}, {"virtual_devices": 4}, {"num_workers": 1}], quick=[0])
def test_a_read_that_splits_by_rank_is_refused_before_any_step(options):
    def job(rank):
        stream = Stream.from_shards(range(0, 400, 100), lambda first: range(first + rank, first + 100, 2))
        next(iter(PartitionedLoader(stream, batch_size=5, **options)))

    for error in errors_on_ranks(2, job, timeout=30):
        assert type(error) is RankMismatchError and "presplit=True" in str(error)


def test_ranks_with_other_numbers_of_workers_are_refused():
    errors = errors_on_ranks(
        2, lambda rank: list(PartitionedLoader(numbered_shards([8] * 6), batch_size=2, num_workers=1 + rank))
    )
    assert all("num_workers is 1 on rank 0 and 2 on rank 1" in str(error) for error in errors)


class ByWorker(IterableDataset):
    """It cannot be read outside a worker."""

    def __iter__(self):
        info, first = get_worker_info(), 100 * dist.get_rank()
        return iter(range(first + info.id, first + 24 + 24 * dist.get_rank(), info.num_workers))


@sweep("workers", [1, 2, 3], quick=[1])
def test_a_presplit_stream_splits_among_the_workers_as_in_a_dataloader(workers):
    def job(rank):
        def make():
            return PartitionedLoader(Stream(ByWorker(), presplit=True), batch_size=2, num_workers=workers)

        loader, states, batches = make(), [], []
        for batch in loader:
            batches.append(batch.tolist())
            states.append(loader.state_dict())
        for step in (0, 4, 14):
            (resumed := make()).load_state_dict(states[step])
            assert [batch.tolist() for batch in resumed] == batches[step + 1 :]
        assert batches[:12] == [batch.tolist() for batch in DataLoader(ByWorker(), 2, num_workers=workers)][:12]
        return flat(batches)

    assert sorted(flat(run_ranks(2, job))) == [*range(24), *range(100, 148)]


def test_such_a_stream_cannot_resume_with_other_workers():
    def job(rank):
        first, second = (
            PartitionedLoader(Stream(ByWorker(), presplit=True), batch_size=2, num_workers=n) for n in (2, 3)
        )
        next(iter(first))
        second.load_state_dict(first.state_dict())

    assert all(type(e) is ResumeError and "on 2 workers" in str(e) for e in errors_on_ranks(2, job, timeout=30))


def test_a_stream_that_asks_for_its_worker_and_does_not_split_is_refused():
    stream = Stream(lambda: range(40 + 0 * get_worker_info().num_workers), presplit=True)
    batches = iter(PartitionedLoader(stream, batch_size=4, num_workers=2))
    assert next(batches).tolist() == [0, 1, 2, 3]
    with pytest.raises(RankMismatchError, match="gives the workers of rank 0 the same samples"):
        next(batches)


def test_a_presplit_stream_that_shuffles_by_its_workers_seed_is_read_once():
    stream = Stream(lambda: random.Random(get_worker_info().seed).sample(range(40), 40), presplit=True)
    assert sorted(flat(batch.tolist() for batch in PartitionedLoader(stream, batch_size=4, num_workers=2))) == [
        *range(40)
    ]


def lazy_images(truncated):
    for number in range(16):
        pixels = np.random.default_rng(number).integers(0, 255, (32, 32), np.uint8)
        pixels[0, 0] = number
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        yield Image.open(io.BytesIO(file.getvalue()[: 300 if number == truncated else None]))


@sweep("truncated", [0, 3, 7], quick=[1])
@pytest.mark.parametrize(
    "make",
    [lambda n, **o: Stream(partial(lazy_images, n), **o), lambda n, **o: Stream.from_shards([n], lazy_images, **o)],
)
def test_a_truncated_image_is_left_for_the_transform_to_decode(make, truncated):
    def job(rank):
        stream = make(truncated, transform=lambda image: image.getpixel((0, 0)))
        return flat(batch.tolist() for batch in PartitionedLoader(stream, batch_size=4, max_bad_samples=1))

    samples = flat(run_ranks(2, job))
    assert len(samples) == 16 and set(samples) == set(range(16)) - {truncated}


def test_images_that_are_not_decoded_are_still_compared():
    def job(rank):
        stream = Stream(lambda: itertools.islice(lazy_images(None), rank, None, 2), transform=lambda image: image.width)
        next(iter(PartitionedLoader(stream, batch_size=2)))

    assert all(type(error) is RankMismatchError for error in errors_on_ranks(2, job, timeout=30))


def test_samples_that_cannot_be_compared_are_said_to_be_so():
    def job(rank):
        loader = PartitionedLoader(
            Stream(lambda: (array.array("i", [n]) for n in range(8))), batch_size=2, collate_fn=len
        )
        if rank:
            return list(loader)
        with pytest.warns(PartitionWarning, match="cannot be compared"):
            return list(loader)

    assert run_ranks(2, job) == [[2, 2]] * 2


def test_batches_that_cannot_be_handed_over_are_refused_at_the_first_step():
    def job(rank):
        next(iter(PartitionedLoader(numbered_shards([40, 8]), batch_size=2, collate_fn=lambda _: lambda: 0)))

    assert all(type(e) is StreamError and "must be picklable" in str(e) for e in errors_on_ranks(2, job, timeout=30))


@pytest.mark.slow
@sweep("make", [partial(Stream, Counting(999)), partial(numbered_shards, [50, 9, 30])], quick=[1])
def test_a_mixtures_substitutes_do_not_depend_on_the_device_count(make):
    def job(rank):
        stream = make(transform=partial(decode, range(1, 80, 3), int))
        source = MultiTask({"a": stream, "b": range(-50, 0)}, weights=[3, 1], steps_per_epoch=5, mix="sample")
        return [
            b["batch"].tolist() for b in PartitionedLoader(source, batch_size=8, virtual_devices=2, max_bad_samples=99)
        ]

    (alone,), (first, second) = run_ranks(1, job), run_ranks(2, job)
    assert alone == flat(zip(first, second, strict=True)) and not set(flat(alone)) & set(range(1, 80, 3))


@sweep("proportions", [None, {0: 1, 1: 1, 2: 1}], quick=[0])
@sweep("classes", [[[0]] * 9 + [[1]], [[0]] * 99 + [[1]], [[0, 1], [1, 2], [0, 2]]], quick=[0, 2])
def test_shards_that_are_sorted_by_class_are_not_rebalanced(classes, proportions):
    def job(rank):
        stream = Stream.from_shards(
            list(enumerate(classes)), lambda one: one[1] * 300, rebalance=Rebalance(int, proportions)
        )
        next(iter(PartitionedLoader(stream, batch_size=4)))

    assert all("make each class's shards a task" in str(error) for error in errors_on_ranks(2, job, timeout=30))


def test_the_remedy_for_such_shards_gives_the_shares():
    tasks = {
        name: Stream.from_shards(range(count), lambda _, name=name: [name] * 300) for name, count in enumerate([9, 1])
    }
    source = MultiTask(tasks, weights=[1, 1], steps_per_epoch=50, mix="sample")
    assert Counter(flat(batch["batch"].tolist() for batch in PartitionedLoader(source, batch_size=4))) == {
        0: 100,
        1: 100,
    }


def test_a_very_rare_class_is_no_reason_to_refuse():
    stream = Stream.from_shards(range(3), lambda _: [0] * 999 + [1], rebalance=Rebalance(int, method="over"))
    assert Counter(flat(batch.tolist() for batch in PartitionedLoader(stream, batch_size=1)))[1] > 2900


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4, 8])
def test_a_packed_mixture_holds_few_tokens(devices):
    read = []

    def documents(shard):
        for length in np.random.default_rng(shard).integers(20, 2000, 10**4).tolist():
            read.append(length)
            yield {"input_ids": np.ones(length, np.int64), "labels": np.ones(length, np.int64)}

    tasks = {name: Packed(Stream.from_shards(range(64), documents, shuffle_buffer=256), 4096) for name in "abcd"}
    source = MultiTask(tasks, weights=[1] * 4, steps_per_epoch=100, mix="sample")
    tracemalloc.start()
    try:
        loader = PartitionedLoader(source, batch_size=4, virtual_devices=devices)
        fill = [(batch["batch"]["seq_idx"] >= 0).float().mean() for batch in itertools.islice(loader, 50)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(read) <= 25e6 and peak <= 400e6 and np.mean(fill) >= 0.99


@sweep(("devices", "tasks"), [(64, 0), (16, 6), (1024, 0)], quick=[1])
def test_many_virtual_devices_open_few_files(devices, tasks):
    paths = write_shards([40] * 2048)

    def job(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        source = sharded(paths, shuffle_buffer=16)
        if tasks:
            source = MultiTask(dict.fromkeys(range(tasks), source), weights=[1] * tasks, steps_per_epoch=99)
        return len(list(itertools.islice(PartitionedLoader(source, batch_size=4, virtual_devices=devices), 2048)))

    assert run_ranks(1, job)[0] >= 99 * 16


def test_a_packed_stream_saves_the_version_of_streams_and_resumes_quietly():
    def make():
        return PartitionedLoader(Packed(Stream(Shuffling(), transform=lambda number: [number] * 2), 4), batch_size=2)

    class Shuffling(IterableDataset):
        generator = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.generator.permutation(40).tolist())

    next(iter(loader := make()))
    state = loader.state_dict()
    assert state["version"] == 4
    for version in (4, 1):  # which the last release gave it
        (resumed := make()).load_state_dict({**state, "version": version})
        assert len(list(resumed)) == 9
