"""Uneven shards starve nothing, and mix well."""

import statistics
import warnings
from collections import Counter

import pytest
import torch.distributed as dist

from lightning_distpart import (
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionWarning,
    RankMismatchError,
    Stream,
    StreamError,
    preview,
)
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import epoch_of, ids_in, numbered_shards, numbers, opened, sharded, sweep, write_shards
from tests.toys import fit, flat, ids_of

SHORT_LAST = [500, 500, 500, 40]


def drawn(world_size, make_source, epochs=1, **options):
    def job(rank):
        loader = PartitionedLoader(make_source(), **options)
        batches = [batch for _ in range(epochs) for batch in loader]
        return flat(ids_of(batch["batch"] if isinstance(batch, dict) else batch) for batch in batches)

    return Counter(flat(run_ranks(world_size, job)))


@pytest.mark.slow
@sweep(
    ("as_task", "batch_size", "workers", "on_exhausted"),
    [(False, 8, 0, "stop"), (True, 8, 2, "stop"), (False, 64, 0, "stop"), (True, 16, 0, "repeat")],
    quick=[1],
)
def test_a_short_last_shard_starves_no_other(as_task, batch_size, workers, on_exhausted):
    steps = 3072 // (4 * batch_size)

    def make():
        stream = numbered_shards(SHORT_LAST, on_exhausted=on_exhausted, steps_per_epoch=None if as_task else steps)
        return MultiTask({"a": stream}, weights=[1], steps_per_epoch=steps) if as_task else stream

    counts = drawn(4, make, batch_size=batch_size, num_workers=workers)
    assert counts.total() == 3072 and len(counts) == 1540 and max(counts.values()) == 2


@pytest.mark.slow
def test_ranks_with_a_shard_fewer_do_not_run_ever_further_ahead():
    counts = drawn(2, lambda: numbered_shards([10] * 3, steps_per_epoch=100), epochs=3, batch_size=4)
    assert sorted(counts) == ids_in([10] * 3) and max(counts.values()) - min(counts.values()) <= 2


@sweep("world_size", [1, 2], quick=[1])
def test_a_tail_that_is_the_same_in_every_pass_is_not_dropped(world_size):
    counts = drawn(world_size, lambda: numbered_shards([23] * world_size, steps_per_epoch=23), batch_size=8)
    assert counts == dict.fromkeys(ids_in([23] * world_size), 8)
    assert drawn(
        world_size, lambda: numbered_shards([23], sizes="count", steps_per_epoch=23), batch_size=8
    ) == dict.fromkeys(range(23), 8 * world_size)


def test_the_longer_presplit_stream_is_read_to_its_end():
    def make():
        return Stream(lambda: numbers((dist.get_rank(), [7, 60][dist.get_rank()])), presplit=True, steps_per_epoch=15)

    assert sorted(drawn(2, make, batch_size=4)) == ids_in([7, 60])


def test_a_finite_epoch_that_stops_early_warns_and_gives_no_low_figure():
    def job(rank):
        audit = PartitionAudit()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PartitionWarning)
            fit(
                PartitionedDataModule(numbered_shards(SHORT_LAST, on_exhausted="stop"), batch_size=8), callbacks=[audit]
            )
        return [str(one.message) for one in caught if one.category is PartitionWarning], audit.report.passes[-1]

    (message, _), entry = run_ranks(4, job)[0]
    assert "3 of 4 ranks" in message and "Leave the option out" in message and "at least" not in message
    assert entry.checks["coverage"].status == "warning" and entry.ranks[0].dropped is None


def test_counted_shards_are_read_once_more_and_then_behave_as_sized_ones():
    sizes = [9, 0, 14, 3, 11, 7]
    paths = write_shards(sizes)

    def job(train, val):
        data = PartitionedDataModule(sharded(paths, sizes=train), sharded(paths[:3], sizes=val), batch_size=4)
        model = fit(data, max_epochs=2, reload_dataloaders_every_n_epochs=1)
        return model.trained, model.evaluated, data.state_dict(), len(data.train_dataloader())

    sized, opens = run_ranks(2, lambda rank: job(sizes, sizes[:3])), Counter(opened())
    assert run_ranks(2, lambda rank: job("count", "count")) == sized
    assert Counter(opened()) - opens == Counter(path.name for path in paths + paths[:3])


def test_counted_shards_give_a_mixture_its_shares_and_can_be_previewed():
    def mixture():
        return MultiTask({"a": numbered_shards([20, 10], sizes="count"), "b": range(10)})

    assert Counter(batch["task"] for batch in PartitionedLoader(mixture(), batch_size=2)) == {"a": 15, "b": 5}
    assert preview(mixture(), world_size=2, batch_size=1).epochs[0].shares == {"a": 0.75, "b": 0.25}


@sweep(
    ("make", "error", "message"),
    [
        (lambda rank: Stream.from_shards([4, "x"], range, sizes="count"), StreamError, "Reading shard 1 (x)"),
        (lambda rank: numbered_shards([4] * (2 + rank), sizes="count"), RankMismatchError, "shards to count"),
        (lambda rank: numbered_shards([0, 0], sizes="count"), ValueError, "All 2 shards are empty"),
    ],
    quick=[0],
)
def test_a_fault_in_counting_ends_every_rank(make, error, message):
    for raised in errors_on_ranks(2, lambda rank: len(PartitionedLoader(make(rank), batch_size=1)), timeout=30):
        assert type(raised) is error and message in str(raised)


@pytest.mark.parametrize(("options", "message"), [({"sizes": "auto"}, '"count"'), ({"open_shards": 0}, "at least 1")])
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        numbered_shards([4], **options)


@pytest.mark.slow
@sweep("workers", [0, 2], quick=[0])
def test_open_shards_sets_how_many_classes_a_batch_holds(workers):
    def classes(**options):
        stream = numbered_shards([32] * 100, shuffle_buffer=1000, **options)
        batches = epoch_of([PartitionedLoader(stream, batch_size=64, num_workers=workers)])
        assert sorted(flat(batches)) == ids_in([32] * 100)
        found = [len({number // 1000 for number in batch}) for batch in batches]
        shown = preview(stream, world_size=1, batch_size=64, num_workers=workers)
        assert shown.epochs[0].shards_in_a_batch == statistics.median_low(found)
        assert f"Shards in a typical batch: {statistics.median_low(found)}." in repr(shown)
        return statistics.mean(found)

    assert classes() <= 4 and classes(open_shards=64) >= 38


def test_the_state_of_one_rank_without_a_process_group_says_what_it_lacks():
    loader = PartitionedLoader(numbered_shards([8, 8], sizes=[8, 8]), batch_size=2, rank=0, world_size=2)
    next(iter(loader))
    with pytest.raises(RuntimeError, match=r"place of all 2 ranks.*init_process_group"):
        loader.state_dict()


@sweep("make", [lambda: Stream(range(24)), lambda: numbered_shards([12, 12]), lambda: range(24)], quick=[1])
@pytest.mark.parametrize("persistent", [False, True])
def test_num_workers_can_be_set_afterwards(make, persistent):
    loader = PartitionedLoader(make(), batch_size=4, num_workers=2, persistent_workers=persistent)
    expected = sorted(flat(epoch_of([loader])))
    for workers in (0, 1):
        loader.num_workers = workers
        assert sorted(flat(epoch_of([loader]))) == expected and len(expected) == 24
