"""The Strategy looks once at a stream's real first batches, loses none, and splits only what is the same."""

import array
import random
import sqlite3
from collections import deque
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_distpart import PartitionAudit, PartitionedDDPStrategy, RankMismatchError
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, Shuffling, SplitsByWorker, count_read, reads
from tests.toys import flat, joined
from tests.trainer.upgrading.runs import OURS, Noting, SavesAt, ids_of_all, run, unbroken_and_resumed, under_both
from tests.trainer.upgrading.test_streams import Made, Sized, by_worker


def sqlite_row(number):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute("select ?", (number,)).fetchone()


def record_batch(number):
    return pytest.importorskip("pyarrow").record_batch({"id": [number]})


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("collates", [False, True])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda number: array.array("q", [number]), lambda sample: sample[0]),
        (sqlite_row, lambda sample: sample[0]),
        (record_batch, lambda sample: sample[0][0].as_py()),
    ],
)
def test_samples_that_cannot_be_read_are_not_taken_for_equal(wrap, unwrap, collates):
    def collate(samples):
        return torch.tensor(list(map(unwrap, samples)))

    class Unwrapping(Noting):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch if collates else collate(batch["samples"])

    def job(rank):
        stream = Made(lambda: map(wrap, range(rank, 200, 2)))
        loader = DataLoader(stream, 10, collate_fn=collate if collates else lambda some: {"samples": some, "size": 10})
        return run(loader, model=Unwrapping())

    assert ids_of_all(run_ranks(2, job)) == list(range(200))


def test_a_stream_with_a_thread_pool_is_split_without_a_fork():
    pytest.importorskip("polars")

    class Frames(IterableDataset):
        def __init__(self):
            import polars

            self.frame = polars.DataFrame({"id": range(100)}).sort("id", descending=True)

        def __iter__(self):
            return iter(self.frame.lazy().sort("id").collect()["id"])

    runs = run_ranks(2, lambda rank: run(DataLoader(Frames(), 10)), timeout=60)
    assert ids_of_all(runs) == list(range(100)) and not runs[0].warned


class Spool(IterableDataset):
    def __init__(self, folder, numbers):
        self.folder = Path(folder)
        self.folder.mkdir()
        for number in numbers:
            (self.folder / f"{number:03}").touch()

    def __iter__(self):
        for path in sorted(self.folder.iterdir()):
            yield int(path.name)
            path.unlink()


class Popping(IterableDataset):
    def __init__(self, numbers):
        self.left = list(numbers)

    def __iter__(self):
        while self.left:
            yield self.left.pop(random.randrange(len(self.left)))


class ItsOwnIterator(Counting):
    def __iter__(self):
        self.next = -1
        return self

    def __next__(self):
        self.next += 1
        if self.next == self.size:
            raise StopIteration
        return self.next


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DataLoader(Spool(str(rank), range(rank, 80, 2)), 4),
        lambda rank: DataLoader(Spool(str(rank), range(rank, 80, 2)), 4, num_workers=1),
        lambda rank: DataLoader(Spool(str(rank), range(80)), 4),
        lambda rank: DataLoader(Spool(str(rank), range(80)), 4, num_workers=1),
        lambda rank: DataLoader(Popping(range(80)), 4),
        lambda rank: DataLoader(ItsOwnIterator(80), 4),
    ],
)
def test_a_stream_that_uses_its_items_up_loses_none(make):
    def job(rank):
        L.seed_everything(0, verbose=False)
        return run(make(rank))

    assert ids_of_all(run_ranks(2, job)) == list(range(80))


@pytest.mark.parametrize("share", [lambda rank: range(80), lambda rank: range(rank, 80, 2)])
def test_the_look_reads_nothing_twice(share):
    def counted(rank):
        for number in share(rank):
            count_read()
            yield number

    assert ids_of_all(run_ranks(2, lambda rank: run(DataLoader(Made(lambda: counted(rank)), 4)))) == list(range(80))
    assert reads() == 2 * len(share(0))


class Span(IterableDataset):
    start, stop = 0, 96

    def __iter__(self):
        return iter(range(self.start, self.stop))


class ShuffledSpan(Span):
    def __iter__(self):
        return iter(shuffled(range(self.start, self.stop)))


def cut_span(part, parts):
    dataset = get_worker_info().dataset
    dataset.start, dataset.stop = 96 * part // parts, 96 * (part + 1) // parts


def by_a_fixed_count():
    return range(get_worker_info().id, 96, 2)


def shuffled(numbers):
    return random.sample(numbers, len(numbers))


WITH_WORKERS = {
    "each worker gives all": lambda rank: DataLoader(Counting(96), 4, num_workers=2),
    "each worker shuffles all": lambda rank: DataLoader(Made(lambda: shuffled(range(96))), 4, num_workers=2),
    "split by worker": lambda rank: DataLoader(SplitsByWorker(96), 4, num_workers=2),
    "split and shuffled": lambda rank: DataLoader(Made(lambda: shuffled(by_worker(range(96)))), 4, num_workers=2),
    "split by a fixed count": lambda rank: DataLoader(Made(by_a_fixed_count), 4, num_workers=2),
    "split in worker_init_fn": lambda rank: DataLoader(
        Span(), 4, num_workers=2, worker_init_fn=lambda worker: cut_span(worker, 2)
    ),
    "split in worker_init_fn and shuffled": lambda rank: DataLoader(
        ShuffledSpan(), 4, num_workers=2, worker_init_fn=lambda worker: cut_span(worker, get_worker_info().num_workers)
    ),
    "shuffled in persistent workers": lambda rank: DataLoader(
        Made(lambda: shuffled(by_worker(range(96)))), 4, num_workers=2, persistent_workers=True
    ),
    "uneven shares and a length": lambda rank: DataLoader(
        Sized(lambda: range(45, 96) if get_worker_info().id else range(45), 96), 4, num_workers=2
    ),
    "split by rank in worker_init_fn": lambda rank: DataLoader(
        Span(), 4, num_workers=2, worker_init_fn=lambda worker: cut_span(2 * rank + worker, 4)
    ),
    "with a length": lambda rank: DataLoader(Sized(lambda: by_worker(range(96)), 96), 4, num_workers=2),
}


@pytest.mark.slow
@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_with_workers_each_sample_comes_once_and_a_resume_is_exact(name):
    def job(rank):
        L.seed_everything(0, verbose=False)
        unbroken = run(WITH_WORKERS[name](rank), max_epochs=2, callbacks=[SavesAt(15), PartitionAudit()])
        resumed = run(WITH_WORKERS[name](rank), max_epochs=2, ckpt_path="saved.ckpt")
        assert resumed.trained == unbroken.trained[15:]
        assert len(unbroken.warned) == len(resumed.warned) == ("by rank" in name and not rank), resumed.warned
        return unbroken

    assert ids_of_all(run_ranks(2, job)) == sorted([*range(96)] * 2)


def test_batches_that_are_dealt_resume_on_another_count_and_suit_virtual_devices():
    def job(rank, virtual_devices=None, **options):
        strategy = PartitionedDDPStrategy(virtual_devices=virtual_devices)
        return run(DataLoader(SplitsByWorker(100), 4, num_workers=2), strategy=strategy, **options)

    saved = run_ranks(2, lambda rank: job(rank, callbacks=[SavesAt(4)]))
    (resumed,) = run_ranks(1, lambda rank: job(rank, ckpt_path="saved.ckpt"))
    assert sorted(flat(joined(one.trained[:4] for one in saved)) + resumed.ids) == list(range(100))
    (alone,) = run_ranks(1, lambda rank: job(rank, virtual_devices=2))
    assert alone.ids == flat(joined(one.trained for one in reversed(saved)))


def test_a_declared_stream_that_each_worker_gives_whole_is_split_among_the_workers():
    def job(rank):
        loader = DataLoader(Made(lambda: range(rank, 48, 2)), 4, num_workers=2)
        return run(loader, strategy=PartitionedDDPStrategy(presplit=True))

    runs = run_ranks(2, job)
    assert ids_of_all(runs) == list(range(48)) and not runs[0].warned


def test_a_stream_that_draws_and_splits_itself_gives_just_what_it_does_under_ddp():
    def make(rank):
        return DataLoader(Made(lambda: torch.randperm(48)[rank::2].tolist()), 4)

    def job(rank):
        runs = []
        for strategy in ("ddp", OURS):
            L.seed_everything(0, verbose=False)
            runs.append(run(make(rank), strategy=strategy, max_epochs=2))
        return runs

    for stock, ours in run_ranks(2, job):
        assert ours.trained == stock.trained


@pytest.mark.parametrize("splits_by_worker", [False, True])
def test_a_streams_own_generator_gives_new_draws_in_each_epoch(splits_by_worker):
    class Jittering(Counting):
        generator = np.random.default_rng(0)

        def __iter__(self):
            numbers = self.generator.permutation(self.size).tolist()
            return iter(by_worker(numbers) if splits_by_worker else numbers)

    runs = run_ranks(2, lambda rank: run(DataLoader(Jittering(48), 4, num_workers=2), max_epochs=2))
    steps = joined(one.trained for one in runs)
    assert sorted(flat(steps[:6])) == sorted(flat(steps[6:])) == list(range(48)) and steps[:6] != steps[6:]


def test_a_loader_that_is_read_as_under_ddp_keeps_the_generator_that_chooses_its_samples():
    class Holding(IterableDataset):
        def __init__(self, rank):
            self.rank, self.generator = rank, np.random.default_rng(0)

        def __iter__(self):
            return iter(self.generator.permutation(40)[8:][self.rank :: 2].tolist())

    stock, ours = under_both(lambda rank: DataLoader(Holding(rank), 4, num_workers=1), max_epochs=2)
    assert [one.trained for one in ours] == [one.trained for one in stock]


def test_workers_that_may_repeat_each_other_run_as_under_ddp_with_a_warning():
    def job(rank):
        L.seed_everything(0, verbose=False)
        stream = Made(lambda: random.Random(get_worker_info().seed).sample(range(24), 24))
        return run(DataLoader(stream, 4, num_workers=2))

    runs = run_ranks(2, job)
    assert ids_of_all(runs) == sorted([*range(24)] * 4) and "the same samples in different orders" in runs[0].warned[0]


class Counter(IterableDataset):
    """Goes on where it was left, as a queue does."""

    def __init__(self):
        self.numbers = iter(range(200))

    def __iter__(self):
        return (number for number in self.numbers)


def test_a_short_epoch_or_a_resume_loses_none_of_what_the_look_has_read():
    def job(rank):
        limited = run(DataLoader(Counter(), 2), limit_train_batches=2, max_epochs=2, callbacks=[SavesAt(1)])
        return limited, run(DataLoader(Counter(), 2), ckpt_path="saved.ckpt")

    limited, resumed = zip(*run_ranks(2, job), strict=True)
    assert ids_of_all(limited)[:8] == list(range(8)) and ids_of_all(limited)[-1] < 24
    assert ids_of_all(resumed) == list(range(200))


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_a_loader_with_its_own_iterator_over_an_unsplit_stream_is_refused():
    for error in errors_on_ranks(2, lambda rank: run(Wrapping(Counting(64), 4)), 60):
        assert isinstance(error, RankMismatchError) and "gives all ranks the same batches" in str(error)


def test_one_that_begins_alike_and_then_differs_runs_as_under_ddp():
    stock, ours = under_both(lambda rank: Wrapping(Made(lambda: [0, 1, 2, *range(3 + rank, 21, 2)]), 1), max_epochs=2)
    assert [one.trained for one in ours] == [one.trained for one in stock] and len(ours[0].warned) == 1


class Replaying(Noting):
    """Samples from a buffer that its steps fill, which no checkpoint holds."""

    def __init__(self, first):
        super().__init__()
        self.buffer = deque([first], maxlen=50)

    def train_dataloader(self):
        return DataLoader(Made(lambda: (random.choice(self.buffer) for _ in range(80))), 4)

    def training_step(self, batch, batch_idx):
        self.buffer.append(self.buffer[0] + 1 + self.global_step)
        return super().training_step(batch, batch_idx)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("ranks", "presplit", "apart"), [(1, False, 0), (2, False, 1000), (2, True, 1000), (2, False, 0)]
)
def test_a_stream_over_a_replay_buffer_resumes_as_under_ddp(ranks, presplit, apart):
    def job(rank):
        def fit(**options):
            L.seed_everything(0, verbose=False)
            strategy = PartitionedDDPStrategy(presplit=presplit)
            return run(None, model=Replaying(apart * rank), strategy=strategy, max_epochs=2, **options)

        unbroken = fit(callbacks=[SavesAt(6)])
        return unbroken, fit(ckpt_path="saved.ckpt")

    unbroken, resumed = run_ranks(ranks, job)[0]
    assert resumed.places[0] == (0, 6, 6) and len(resumed.trained) >= len(unbroken.trained) - 6
    assert any("not exact" in line for line in resumed.warned)


@pytest.mark.parametrize(("ranks", "presplit"), [(1, False), (2, False), (2, True)])
def test_a_resume_skips_nothing_of_a_stream_that_has_used_its_items_up(ranks, presplit):
    def job(rank):
        L.seed_everything(0, verbose=False)
        spool = Spool(str(rank), range(rank, 80, ranks))
        first = run(
            DataLoader(spool, 4),
            strategy=PartitionedDDPStrategy(presplit=presplit),
            max_steps=3,
            callbacks=[SavesAt(3)],
        )
        left = [int(path.name) for path in spool.folder.iterdir()]
        rest = run(DataLoader(spool, 4), strategy=PartitionedDDPStrategy(presplit=presplit), ckpt_path="saved.ckpt")
        return len(first.ids), set(left) - set(rest.ids)

    assert run_ranks(ranks, job) == [(12, set())] * ranks


def test_a_stream_that_shuffles_alike_is_split_and_resumes_exactly():
    def make(rank):
        L.seed_everything(0, verbose=False)
        return DataLoader(Shuffling(48), 4)

    unbroken, resumed = zip(*unbroken_and_resumed(make, 8, max_epochs=2), strict=True)
    assert ids_of_all(unbroken) == [*range(48), *range(1000, 1048)]
    assert resumed[1].trained == unbroken[1].trained[8:] and not resumed[0].warned
