"""An error in a dataset or a collate_fn keeps its type, names the sample, and reaches the other ranks."""

import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate

from lightning_distpart import (
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Scattered,
    Stream,
    Uniform,
)
from tests.failures.faults import Planted, outcomes, text_of
from tests.ranks import errors_on_ranks
from tests.toys import fit

slow = pytest.mark.slow


class CorruptImage(Exception):
    pass


def raising(error):
    def fault():
        raise error

    return fault


def in_order(dataset):
    return Uniform(dataset, shuffle=False)


def collate_without_21(samples):
    if 21 in samples:
        raise CorruptImage("bad header")
    return default_collate(samples)


@pytest.mark.parametrize(("seed_samples", "workers"), [("auto", 0), (False, 0), ("auto", 1)])
def test_the_error_keeps_its_type_and_names_the_index(seed_samples, workers):
    dataset = in_order(Planted(12, 6, raising(CorruptImage("bad header"))))
    loader = PartitionedLoader(dataset, batch_size=4, seed_samples=seed_samples, num_workers=workers)
    (error,) = errors_on_ranks(1, lambda _: list(loader))
    assert type(error) is CorruptImage and "bad header\nIt was raised while reading dataset index 6." in str(error)


@pytest.mark.parametrize("make", [lambda: KeyError("label"), lambda: FileNotFoundError(2, "No such file", "a.png")])
def test_arguments_that_a_program_may_read_are_kept(make):
    with pytest.raises(type(make())) as raised:
        list(PartitionedLoader(Planted(12, 6, raising(make())), batch_size=4))
    assert (raised.value.args, str(raised.value)) == (make().args, str(make()))
    assert raised.value.__notes__ == ["It was raised while reading dataset index 6."]


class Batched(Planted):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda data: Subset(data, [9, 8, 7, 6]), "reading dataset index 3."),
        (lambda data: in_order(Batched(12, 6, data.fault)), "reading dataset indices [4, 5, 6, 7]."),
        (lambda data: MultiTask({"a": range(12), "b": data}), "reading task 'b', dataset index 6."),
        (lambda data: MultiTask({"a": torch.ones(12), "b": data}, mix="sample"), "reading task 'b', dataset index 6."),
        (lambda data: Scattered(lambda: range(12), transform=data.__getitem__), "reading dataset index 6."),
    ],
)
def test_every_kind_of_indexed_data_names_its_sample(make, expected):
    with pytest.raises(CorruptImage) as raised:
        list(PartitionedLoader(make(Planted(12, 6, raising(CorruptImage()))), batch_size=4))
    assert str(raised.value) == f"It was raised while {expected}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (in_order(range(40)), "dataset indices [20, 21, 22, 23]"),
        (Stream(range(40)), "a batch of 4 that begins with record 20 of the stream"),
        (Stream.from_shards(["x"], lambda _: range(40)), "a batch of 4 that begins with record 20 of shard 0 (x)"),
    ],
)
def test_a_collate_fn_names_its_batch(source, expected):
    with pytest.raises(CorruptImage) as raised:
        list(PartitionedLoader(source, batch_size=4, collate_fn=collate_without_21))
    assert str(raised.value) == f"bad header\nIt was raised while collating {expected}."


@pytest.mark.parametrize(
    ("how", "failing", "workers"),
    [
        ("DataModule", 0, 0),
        pytest.param("collate_fn", 1, 0, marks=slow),
        pytest.param("DataModule", 1, 2, marks=slow),
        pytest.param("Strategy", 0, 1, marks=slow),
        pytest.param("Strategy", 2, 0, marks=slow),
    ],
)
def test_the_other_ranks_errors_carry_the_message(how, failing, workers):
    index = 19 + 2 * failing  # the fourth step holds 18 to 23

    def job(rank):
        dataset = Planted(60, index, raising(CorruptImage("bad header")))
        if how == "Strategy":
            fit(DataLoader(in_order(dataset), 2, num_workers=workers), strategy="ddp_partitioned")
        elif how == "collate_fn":
            fit(PartitionedDataModule(in_order(range(60)), batch_size=2, collate_fn=collate_without_21))
        else:
            fit(PartitionedDataModule(in_order(dataset), batch_size=2, num_workers=workers))

    results = outcomes(3, job)
    sample = "collating dataset indices [20, 21]" if how == "collate_fn" else f"reading dataset index {index}"
    for rank, outcome in enumerate(results):
        assert type(outcome.error) is (CorruptImage if rank == failing else RuntimeError), outcome.trace
        assert f"bad header\nIt was raised while {sample}" in text_of(outcome.error), outcome.trace
        assert rank == failing or f"rank {failing} raised CorruptImage" in str(outcome.error)
        assert not outcome.threads


@slow
def test_the_audit_alone_carries_the_message_too():
    def job(rank):
        dataset = Planted(60, 21, raising(CorruptImage("bad header")))
        fit(DataLoader(dataset, 2), callbacks=[PartitionAudit(skip=("agreement", "determinism", "reseeding"))])

    results = outcomes(2, job)
    (failing,) = (rank for rank, outcome in enumerate(results) if type(outcome.error) is CorruptImage)
    assert f"rank {failing} raised CorruptImage: bad header" in str(results[1 - failing].error)


@slow
def test_a_loop_without_a_trainer_is_told_of_a_failure_elsewhere():
    def job(rank):
        for step, _ in enumerate(PartitionedLoader(Stream(range(99)), batch_size=2)):
            if (rank, step) == (1, 2):
                list(
                    PartitionedLoader(
                        Planted(8, 3, raising(CorruptImage())), batch_size=4, rank=0, world_size=2, seed=1
                    )
                )
                list(
                    PartitionedLoader(
                        Planted(8, 3, raising(CorruptImage())), batch_size=4, rank=1, world_size=2, seed=1
                    )
                )

    first, second = outcomes(2, job)
    assert type(second.error) is CorruptImage
    assert "rank 1 raised CorruptImage: It was raised while reading dataset index 3" in str(first.error)


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


def read_or_die(shard):
    for record in range(40):
        if record == 30 and shard == "part-2":
            kill_this_process()
        yield torch.tensor(float(record))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indexed", pytest.param("shards", marks=slow)])
def test_a_killed_worker_is_named_on_every_rank_with_what_it_was_reading(kind):
    def job(rank):
        source = in_order(Planted(60, 22, kill_this_process))
        if kind == "shards":
            source = Stream.from_shards([f"part-{number}" for number in range(4)], read_or_die)
        fit(PartitionedDataModule(source, batch_size=2, num_workers=2))

    for outcome in outcomes(2, job):
        said = "\n".join([str(outcome.error), *getattr(outcome.error, "__notes__", ())])
        assert "DataLoader worker (pid" in said, outcome.trace
        assert f"was reading {'dataset index 22' if kind == 'indexed' else 'shard 2 (part-2)'}." in said


def reset_connection():
    time.sleep(0.5)  # the worker has come to its next sample by then
    raise ConnectionResetError(104, "Connection reset by peer")


class BreaksOnArrival:
    """Fails in the training process as a tensor does whose worker dies while it is handed over."""

    def __reduce__(self):
        return reset_connection, ()


def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named_too():
    def job(rank):
        source = in_order(Planted(8, 1, lambda: time.sleep(2)))
        list(PartitionedLoader(source, batch_size=1, num_workers=1, collate_fn=lambda _: BreaksOnArrival()))

    (outcome,) = outcomes(1, job)
    assert "may have died. It was reading dataset index 1." in "".join(outcome.error.__notes__), outcome.trace


@slow
def test_a_spawned_worker_reports_too():
    source = in_order(Planted(8, 1, os.abort))  # in the first batch, so that none is being handed over
    loader = PartitionedLoader(source, batch_size=2, num_workers=1, multiprocessing_context="spawn")
    (outcome,) = outcomes(1, lambda _: list(loader))
    assert "Worker 0 was reading dataset index 1." in str(outcome.error), outcome.trace
