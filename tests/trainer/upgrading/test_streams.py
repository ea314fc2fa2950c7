"""A project's streams are no worse off under the Strategy than under "ddp"."""

import csv
import itertools
import multiprocessing
import os
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_distpart import (
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    PartitionedLoader,
    RankMismatchError,
    ResumeError,
    ShardOverlapError,
    Stream,
    gather_predictions,
)
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, Shuffling
from tests.toys import Recorder, fit, flat, make_trainer
from tests.trainer.test_resume import assert_resumes_from_everywhere
from tests.trainer.upgrading.runs import OURS, Noting, SavesAt, ids_of_all, run, unbroken_and_resumed, under_both


class Made(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class Sized(Made):
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length


def by_worker(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


def own_share(rank, size=24, **options):
    return DataLoader(Made(lambda: by_worker(range(rank, size, 2))), 3, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_splits_itself_trains_as_under_ddp_with_one_warning(workers):
    def job(rank):
        strategies = "ddp", OURS, PartitionedDDPStrategy(presplit=True)
        return [run(own_share(rank, num_workers=workers), strategy=one, max_epochs=2) for one in strategies]

    stock, ours, declared = zip(*run_ranks(2, job), strict=True)
    assert [one.trained for one in ours] == [one.trained for one in stock]
    assert ids_of_all(declared) == ids_of_all(stock) == sorted([*range(24)] * 2)
    assert len(ours[0].warned) == 1 and "already split" in ours[0].warned[0] and not declared[0].warned


def test_the_datamodule_still_refuses_such_a_stream():
    def job(rank):
        fit(PartitionedDataModule(own_share(rank).dataset, batch_size=3))

    assert all(isinstance(error, RankMismatchError) for error in errors_on_ranks(2, job, 30))


@pytest.mark.slow
@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("has_length", [False, True])
def test_uneven_shares_give_every_sample_once_and_resume(workers, declared, has_length):
    def make(rank):
        def own():
            share, info = range(100, 160) if rank else range(12), get_worker_info()
            return share[info.id :: info.num_workers] if info else share

        return DataLoader(Sized(own, 60 if rank else 12) if has_length else Made(own), 3, num_workers=workers)

    def job(rank):
        def trained(**options):
            return run(make(rank), strategy=PartitionedDDPStrategy(presplit=declared), max_epochs=2, **options).trained

        return trained(callbacks=[SavesAt(8), PartitionAudit()]), trained(ckpt_path="saved.ckpt")

    unbroken, resumed = zip(*run_ranks(2, job), strict=True)
    for epoch in (slice(12), slice(12, None)):
        assert sorted(flat(unbroken[0][epoch] + unbroken[1][epoch])) == [*range(12), *range(100, 160)]
    assert list(resumed) == [batches[8:] for batches in unbroken]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_last_step_that_some_ranks_lack_is_left_out_or_filled(drop_last):
    def job(rank):
        return run(DataLoader(Made(lambda: range(100 * rank, 100 * rank + [2, 10, 2][rank])), 2, drop_last=drop_last))

    runs = run_ranks(3, job)
    assert [len(one.trained) for one in runs] == [2 if drop_last else 3] * 3
    assert len(set(ids_of_all(runs))) == (12 if drop_last else 14)


@pytest.mark.parametrize(("drop_last", "has_length"), [(True, False), (True, True), (False, True)])
def test_the_workers_short_batches_are_not_lost(drop_last, has_length):
    def job(rank):
        def own():
            return range(100 * rank, 100 * rank + 24)[get_worker_info().id :: get_worker_info().num_workers]

        return run(DataLoader(Sized(own, 24) if has_length else Made(own), 6, num_workers=3, drop_last=drop_last))

    assert ids_of_all(run_ranks(2, job)) == [*range(24), *range(100, 124)]


def test_a_presplit_stream_is_not_restarted_on_another_number_of_ranks():
    def job(rank, **options):
        return run(own_share(rank, 48), strategy=PartitionedDDPStrategy(presplit=True), **options)

    run_ranks(2, lambda rank: job(rank, callbacks=[SavesAt(3)]))
    for error in errors_on_ranks(3, lambda rank: job(rank, ckpt_path="saved.ckpt"), 30):
        assert type(error) is ResumeError and "saved mid-pass on 2 ranks" in str(error)


def test_each_workers_own_draws_are_all_kept():
    def make(rank):
        first = lambda: 100 * rank + 10 * getattr(get_worker_info(), "id", 0)  # noqa: E731
        return DataLoader(Made(lambda: range(first(), first() + 6)), 3, num_workers=2)

    stock, ours = under_both(make)
    declared = run_ranks(2, lambda rank: run(make(rank), strategy=PartitionedDDPStrategy(presplit=True)))
    assert ids_of_all(ours) == ids_of_all(stock) == ids_of_all(declared) and len(ids_of_all(ours)) == 24


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_splits_itself_resumes_exactly(workers):
    for unbroken, resumed in unbroken_and_resumed(lambda r: own_share(r, 48, num_workers=workers), 13, max_epochs=2):
        assert resumed.trained == unbroken.trained[13:] and not any("resume" in line for line in resumed.warned)


def test_an_unrepeatable_stream_resumes_with_a_warning_and_skips_nothing():
    def make(rank):
        return DataLoader(Made(lambda: np.random.default_rng().permutation(range(rank, 600, 2))), 30)

    ranks = unbroken_and_resumed(make, 4)
    assert [sorted(resumed.ids) for _, resumed in ranks] == [list(range(rank, 600, 2)) for rank in (0, 1)]
    assert "The resume is not exact" in ranks[0][1].warned[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_audit_finds_a_private_shuffle_that_was_taken_for_a_split(workers):
    def job(rank):
        stream = Made(lambda: np.random.default_rng().permutation(by_worker(range(200))))
        run(DataLoader(stream, 10, num_workers=workers), callbacks=[PartitionAudit()])

    for error in errors_on_ranks(2, job, 60):
        assert isinstance(error, ShardOverlapError) and "ddp_partitioned" not in str(error), error


def test_nothing_is_taken_from_a_queue_or_an_open_file_to_look_at_it():
    queue = multiprocessing.get_context("fork").SimpleQueue()
    for number in range(24):
        queue.put(number)
    Path("lines").write_text("".join(f"{number}\n" for number in range(24)))

    def job(rank):
        with open("lines") as lines:
            from_file = run(DataLoader(Made(lambda: map(int, lines)), 3))
        return run(DataLoader(Made(lambda: (queue.get() for _ in range(12))), 3)), from_file

    from_queue, from_file = zip(*run_ranks(2, job), strict=True)
    assert ids_of_all(from_queue) == ids_of_all(from_file) == list(range(24))


def test_a_stream_that_each_rank_shuffles_in_its_own_way_gets_a_warning_whose_remedy_works():
    def job(rank):
        L.seed_everything(rank, verbose=False)
        return run(DataLoader(Shuffling(24), 3)), run(DataLoader(Stream(Shuffling(24)), 3))

    as_written, mended = zip(*run_ranks(2, job), strict=True)
    assert (
        ids_of_all(as_written) == sorted([*range(24)] * 2) and "DataLoader(Stream(dataset))" in as_written[0].warned[0]
    )
    assert ids_of_all(mended) == list(range(24)) and not mended[0].warned


class Warming(Noting):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.lengths.append(("in all", self.trainer.estimated_stepping_batches))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda rank: DataLoader(Sized(lambda: range(46), 46), 3), 8),
        (lambda rank: DataLoader(Sized(lambda: range(rank, 46, 2), 23), 3), 8),
        (lambda rank: DataLoader(Sized(lambda: by_worker(range(rank, 48, 2)), 24), 3, num_workers=2), 8),
    ],
)
def test_a_streams_len_gives_the_epoch_its_length(make, steps):
    def job(rank):
        return run(make(rank), model=Warming(), max_epochs=2), run(make(rank), limit_train_batches=0.5)

    whole, halved = zip(*run_ranks(2, job), strict=True)
    assert whole[0].lengths == {steps, ("in all", 2 * steps)} and len(whole[1].trained) == 2 * steps
    assert len(set(ids_of_all(whole))) * 2 == len(ids_of_all(whole)) >= 92
    assert len(halved[0].trained) == steps // 2
    assert not any("__len__" in line for line in whole[0].warned)


@pytest.mark.parametrize("presplit", [False, True])
@pytest.mark.slow
def test_a_stream_with_a_length_resumes_from_everywhere(presplit):
    def make():
        rank = torch.distributed.get_rank()
        return DataLoader(Sized(lambda: range(rank, 20, 2), 10) if presplit else Sized(lambda: range(20), 20), 3)

    assert_resumes_from_everywhere(2, make, epochs=1, strategy=OURS)


@pytest.mark.parametrize(("stated", "said"), [(7, "gives more samples"), (41, "has ended before")])
def test_a_wrong_len_is_said_and_does_not_hang(stated, said):
    def job(rank):
        shares = [(range(24), 0), (range(rank, 48, 2), 2)]
        loaders = [DataLoader(Sized(lambda s=s: by_worker(s), stated), 3, num_workers=w) for s, w in shares]
        return [run(loader, max_epochs=2) for loader in loaders]

    assert [sum(said in line for line in one.warned) for one in run_ranks(2, job)[0]] == [1, 1]


def refilled(numbers, buffers=1):
    tensors = [torch.zeros(()) for _ in range(buffers)]
    for place, number in enumerate(numbers):
        yield tensors[place % buffers].fill_(number)


def test_a_stream_that_refills_its_buffers_gives_every_sample():
    def job(rank):
        loaders = [
            DataLoader(Made(lambda: refilled(range(80))), 1),
            DataLoader(Made(lambda: refilled(range(80), 20)), 20, num_workers=1),
            DataLoader(Made(lambda: refilled(range(rank, 80, 2))), 1),
        ]
        return [run(loader) for loader in loaders]

    for runs in zip(*run_ranks(2, job), strict=True):
        assert ids_of_all(runs) == list(range(80))


@pytest.mark.parametrize("options", [{}, {"transform": torch.clone}, {"shuffle_buffer": 5}, {"presplit": True}])
def test_so_it_does_in_our_own_loader(options):
    batches = PartitionedLoader(Stream(lambda: refilled(range(40)), **options), batch_size=4)
    assert sorted(flat(batch.tolist() for batch in batches)) == list(range(40))


def acting(model, rank, with_weights):
    """Notes how many steps the model had taken, and draws an action."""
    for _ in range(40):
        weight = model.line.weight.item() if with_weights else 0.0
        yield torch.tensor([len(model.trained), torch.rand(()).item(), rank, weight])


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_stream_that_acts_with_the_model_is_as_fresh_as_under_ddp_and_ranks_stay_apart(with_weights, seeded):
    def job(rank):
        runs = []
        for strategy in ("ddp", OURS, PartitionedDDPStrategy(presplit=True)):
            torch.manual_seed(rank) if seeded else torch.seed()
            model, mark = Noting(), rank if seeded or strategy == OURS else 0
            stream = Made(lambda model=model, mark=mark: acting(model, mark, with_weights))
            runs.append(run(DataLoader(stream, 1), model=model, strategy=strategy))
        return runs

    for first, second in zip(*run_ranks(2, job), strict=True):
        assert max(step - born for step, (born,) in enumerate(first.trained)) == 1 and len(first.trained) == 40
        assert all(mine[0][1] != theirs[0][1] for mine, theirs in zip(first.contents, second.contents, strict=True))


def test_a_stream_that_is_split_for_the_ranks_is_fresh_too():
    def job(rank):
        model = Noting()
        return run(DataLoader(Made(lambda: acting(model, 0, False)), 1), model=model)

    for one in run_ranks(2, job):
        assert max(step - born for step, (born,) in enumerate(one.trained)) == 1 and len(one.trained) == 20


def test_presplit_ranks_are_seeded_alike_unless_the_user_seeded_them_apart():
    def job(rank):
        runs = []
        for seed in (7, 7 + rank):
            L.seed_everything(seed, verbose=False)
            stream = Stream(lambda: random.sample(range(1000), 12)[rank::2] * 2, presplit=True)
            drawing = Stream(lambda: (1000 * rank + random.randrange(1000) for _ in range(6)), presplit=True)
            runs += [flat(fit(PartitionedDataModule(one, batch_size=3)).trained) for one in (stream, drawing)]
        return runs

    (shuffled, alike, _, apart), (other_shuffled, other_alike, _, other_apart) = run_ranks(2, job)
    assert not set(shuffled) & set(other_shuffled) and [1000 + n for n in alike] == other_alike
    assert [1000 + n for n in apart] != other_apart


class EmptyInEpochOne(Counting):
    def __init__(self, model, items):
        self.model, self.items = model, items

    def __iter__(self):
        return iter(() if self.model.trainer.current_epoch == 1 else self.items)


@pytest.mark.parametrize("presplit", [False, True])
def test_an_epoch_in_which_the_stream_is_empty_is_skipped(presplit):
    def job(rank):
        model = Noting()
        stream = EmptyInEpochOne(model, range(rank, 12, 2) if presplit else range(12))
        return run(DataLoader(stream, 3), model=model, max_epochs=3)

    runs = run_ranks(2, job)
    assert [epoch for epoch, _, _ in runs[1].places] == [0, 0, 2, 2] and "is skipped" in runs[0].warned[-1]


def test_a_streams_last_batch_is_not_cut_down_to_one_sample():
    runs = run_ranks(2, lambda rank: run(DataLoader(Counting(19), 4)))
    assert [len(one.trained[-1]) for one in runs] == [2, 2] and set(ids_of_all(runs)) == set(range(19))


def test_the_trainer_still_leads_to_the_users_stream():
    class Reaching(Noting):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.size += 6

    runs = run_ranks(2, lambda rank: run(DataLoader(Counting(6), 3), model=Reaching(), max_epochs=2))
    assert ids_of_all(runs) == sorted([*range(6), *range(12)])


def test_evaluation_streams_are_left_alone():
    def job(rank):
        return [run(DataLoader(range(4), 2), val) for val in (own_share(rank), DataLoader(Counting(1)))]

    (split, small), (other_split, _) = run_ranks(2, job)
    assert sorted(flat(split.evaluated + other_split.evaluated)) == list(range(24)) and small.evaluated == [[0]]
    assert all("each rank evaluates" in one.warned[0] for one in (split, small))


def test_predicting_fewer_samples_than_ranks():
    def job(rank):
        given = [DataLoader(range(7, 8), 2), DataLoader(Stream(Counting(1)), 2)]
        given += [DataLoader(range(9), batch_sampler=torch.utils.data.BatchSampler([7], 2, False))]
        results = []
        for strategy, data in [
            *zip(itertools.repeat(OURS), given),
            ("ddp", PartitionedDataModule(predict=[7], batch_size=2)),
        ]:
            trainer = make_trainer(strategy=strategy)
            results.append(gather_predictions(trainer, trainer.predict(Recorder(), data)))
        return results

    assert run_ranks(2, job)[0] == [[7], [0], [7], [7]]


def drawn(count=12):
    return Made(lambda: torch.rand(count, 2, dtype=torch.float64) * 2**40)


@pytest.mark.slow
def test_a_stream_that_draws_its_samples_from_each_ranks_seed_keeps_all_of_them():
    def job(rank):
        runs = []
        for strategy in (lambda: "ddp", lambda: OURS, lambda: PartitionedDDPStrategy(presplit=True)):
            L.seed_everything(rank, verbose=False)
            by_rank = run(DataLoader(drawn(), 3), strategy=strategy())
            L.seed_everything(0, workers=True, verbose=False)
            by_worker = run(DataLoader(drawn(), 3, num_workers=2), strategy=strategy())
            L.seed_everything(0, workers=False, verbose=False)
            runs.append((by_rank, by_worker))
        return runs

    for of_ranks in zip(*run_ranks(2, job), strict=True):
        assert [len(set(ids_of_all(runs))) for runs in zip(*of_ranks, strict=True)] == [24, 48]


def test_so_does_one_that_was_never_seeded():
    def job(rank):
        torch.seed()
        return [run(DataLoader(drawn(), 3), strategy=one) for one in (OURS, PartitionedDDPStrategy(presplit=True))]

    undeclared, declared = zip(*run_ranks(2, job), strict=True)
    assert len(set(ids_of_all(undeclared))) == 24 and "PartitionedDDPStrategy(presplit=True)" in undeclared[0].warned[0]
    assert len(set(ids_of_all(declared))) == 24 and not declared[0].warned


def test_a_length_that_is_one_ranks_is_not_divided_again():
    def job(rank):
        return run(
            DataLoader(Sized(lambda: range(rank, 16, 2) if get_worker_info() else range(16), 8), 2, num_workers=1)
        )

    runs = run_ranks(2, job)
    assert ids_of_all(runs) == list(range(16)) and runs[0].lengths == {4} and len(runs[0].warned) == 1


def test_a_stream_that_is_filled_in_a_hook_or_talks_to_other_ranks_is_read_as_it_is():
    class Filling(Noting):
        def on_train_epoch_start(self):
            self.buffer[:] = range(self.global_rank, 12, 2)

    def agreed(rank):
        torch.distributed.broadcast(first := torch.tensor(10 + rank), 0)
        return range(first + rank, first + 12, 2)

    def job(rank):
        (model := Filling()).buffer = []
        filled = run(DataLoader(Made(lambda: model.buffer), 3), model=model)
        return filled, run(DataLoader(Made(lambda: agreed(rank)), 3))

    filled, talking = zip(*run_ranks(2, job, timeout=60), strict=True)
    assert ids_of_all(filled) == list(range(12)) and ids_of_all(talking) == list(range(10, 22))


def test_a_file_that_only_a_library_holds_is_not_moved_by_the_look():
    Path("rows.csv").write_text("".join(f"{number},{'x' * 400}\n" for number in range(64)))

    def job(rank):
        rows = csv.reader(os.fdopen(os.open("rows.csv", os.O_RDONLY)))
        return run(DataLoader(Made(lambda: (int(row[0]) for row in rows if int(row[0]) % 2 == rank)), 4))

    assert ids_of_all(run_ranks(2, job)) == list(range(64))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_a_stream_that_splits_itself_resumes_on_another_count_with_a_warning(before, after):
    def job(rank, ranks, **options):
        return run(DataLoader(Made(lambda: range(rank, 24, ranks)), 3), **options)

    run_ranks(before, lambda rank: job(rank, before, callbacks=[SavesAt(2)]))
    resumed = run_ranks(after, lambda rank: job(rank, after, ckpt_path="saved.ckpt"))
    assert ids_of_all(resumed) == list(range(24)) and any("starts again" in line for line in resumed[0].warned)
