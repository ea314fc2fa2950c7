"""On several ranks, stored data is made a step ahead, so that the ranks agree on it while the model trains."""

import gc
import itertools
import multiprocessing
import time

import pytest
import torch
import torch.distributed as dist

from lightning_distpart import MultiTask, PartitionedLoader, Stream, StreamError
from tests.ranks import run_ranks
from tests.streams import ids_in, numbered_shards, sweep
from tests.toys import flat


def mixture(mix):
    tasks = {"a": numbered_shards([40] * 4), "b": numbered_shards([40] * 4)}
    return MultiTask(tasks, weights=[1, 1], steps_per_epoch=10, mix=mix)


STORED = {
    "shards": (lambda: numbered_shards([40] * 4), {}),
    "a plain stream in a worker": (lambda: Stream(range(160)), {"num_workers": 1}),
    "tasks by step": (lambda: mixture("step"), {}),
    "tasks by sample": (lambda: mixture("sample"), {"virtual_devices": 2}),
}


@sweep("name", STORED, quick=[0, 3])
def test_a_step_does_not_wait_for_a_rank_that_is_still_training(name, tmp_path):
    make, options = STORED[name]

    def job(rank):
        batches = iter(PartitionedLoader(make(), batch_size=4, **options))
        list(itertools.islice(batches, 4))  # the ranks do wait for each other when a task is opened
        while rank == 1 and not (tmp_path / "taken").exists():
            time.sleep(0.01)
        next(batches)
        (tmp_path / "taken").touch()
        return len(list(batches))

    first, second = run_ranks(2, job, timeout=60)
    assert first == second > 0


def test_a_plain_stream_without_workers_is_not_read_ahead():
    def job(rank):
        read = []
        loader = PartitionedLoader(Stream(lambda: (read.append(n) or n for n in range(24))), batch_size=2)
        return [len(read) for _ in loader]

    assert run_ranks(2, job) == [[4, 8, 12, 16, 20, 24]] * 2


def test_a_collate_fn_may_write_every_batch_into_one_tensor():
    buffer = torch.zeros(4, dtype=torch.int64)

    def job(rank):
        loader = PartitionedLoader(
            numbered_shards([30, 10]), batch_size=4, collate_fn=lambda samples: buffer.copy_(torch.tensor(samples))
        )
        return flat(batch.tolist() for batch in loader)

    assert sorted(flat(run_ranks(2, job))) == ids_in([30, 10])


def test_all_ranks_get_the_steps_before_one_that_fails():
    def job(rank):
        stream = numbered_shards([12, 12], transform=lambda number: 1 // (number != 9))
        batches = iter(PartitionedLoader(stream, batch_size=4))
        assert len(list(itertools.islice(batches, 2))) == 2
        with pytest.raises(StreamError, match="record 9 of shard 0"):
            next(batches)

    run_ranks(2, job)


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_an_epoch_that_is_cut_short_loses_nothing_that_was_made_ahead(mix):
    def job(rank):
        source = MultiTask({"a": numbered_shards([30, 18])}, weights=[1], steps_per_epoch=10, mix=mix)
        loader = PartitionedLoader(source, batch_size=4, virtual_devices=2)
        samples = []
        for epoch in range(3):
            loader.set_epoch(epoch)
            samples += flat(batch["batch"].tolist() for batch in itertools.islice(loader, 2))
            dist.barrier()
        return samples

    assert sorted(flat(run_ranks(2, job))) == ids_in([30, 18])


def test_the_workers_of_an_abandoned_pass_end_at_once():
    def job(rank):
        gc.disable()
        next(iter(PartitionedLoader(numbered_shards([40] * 4), batch_size=4, num_workers=1)))
        return len(multiprocessing.active_children())

    assert run_ranks(2, job) == [0, 0]
