"""Attempts of one job that share a store, as under torchrun, and nodes that are not alike."""

import os
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_distpart import MultiTask, PartitionedDataModule, Stream
from lightning_distpart.distributed.store import job_store, name_attempt
from lightning_distpart.errors import RankMismatchError
from tests.failures.faults import Corrupt
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import fit, flat


def restart(rank, size, store, attempt):
    """Begin a process group whose store holds all that this package has left there."""
    dist.barrier()
    for key in store.list_keys() if rank == 0 else ():
        if "/cpu/" in key:  # the addresses of the job's own group, which are torch's affair
            store.delete_key(key)
    dist.barrier()
    dist.destroy_process_group()
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank * attempt)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list a store's keys")
@pytest.mark.filterwarnings("error::lightning_distpart.PartitionWarning")
def test_a_restarted_job_trains_whatever_the_last_attempts_have_left():
    def job(rank):
        store, trained = dist.PrefixStore("agent", dist.distributed_c10d._get_default_store()), []
        for attempt in range(4):
            restart(rank, 3, store, attempt)
            if attempt % 2:  # only two ranks begin
                with suppress(RuntimeError):
                    if rank != attempt - 1:
                        name_attempt(timedelta(seconds=0.2))
                continue
            time.sleep(0.3 * (rank == attempt))
            data = PartitionedDataModule(Corrupt(12, {attempt}), batch_size=2, max_bad_samples=1)
            trained.append(len(flat(fit(data).trained)))
        return trained

    assert run_ranks(3, job, timeout=60) == [[4, 4]] * 3


@pytest.mark.parametrize("late", [0, 1, 2])
def test_each_name_is_new_and_common_though_a_rank_is_late_or_an_attempt_was_left(late):
    def job(rank):
        names = []
        for absent in (None, 0, 2, None):
            if absent is not None and rank != absent:
                with pytest.raises(RuntimeError, match="Timed out"):
                    name_attempt(timedelta(seconds=0.05))
            dist.barrier()
            time.sleep(0.05 * (rank == late))
            names.append(name_attempt(timedelta(seconds=20)))
        return names

    first, *others = run_ranks(3, job, timeout=60)
    assert others == [first, first] and len(set(first)) == 4


def test_a_rank_that_is_held_up_until_the_next_name_is_offered_takes_the_names_in_order(monkeypatch):
    class HeldUp(dist.PrefixStore):
        """Its second look at the offer lets rank 2 begin, and lasts until there is another."""

        looks = 0

        def get(self, key):
            self.looks += 1
            offer = super().get(key)
            if self.looks == 2:
                job_store().set("begin", "")
                while super().get(key) == offer:
                    time.sleep(0.01)
            return super().get(key)

    def job(rank):
        if rank == 1:
            held_up = HeldUp("lightning_distpart", job_store())
            monkeypatch.setattr("lightning_distpart.distributed.store.connect", lambda: held_up)
        if rank == 2:
            job_store().wait(["begin"])
        return [name_attempt(timedelta(seconds=10)) for _ in range(2)]

    first, *others = run_ranks(3, job, timeout=60)
    assert others == [first, first] and len(set(first)) == 2


def shards():
    return Stream.from_shards([9, 8, 7, 6, 5, 4, 3], range)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("source", [shards, lambda: MultiTask({"a": shards()}, weights=[1], steps_per_epoch=3)])
def test_shards_refuse_ranks_with_other_numbers_of_workers(source):
    def job(rank):
        fit(PartitionedDataModule(source(), batch_size=2, num_workers=1 + 2 * rank))

    for error in errors_on_ranks(2, job, timeout=60):
        assert isinstance(error, RankMismatchError) and "num_workers is 1 on rank 0 and 3 on rank 1" in str(error)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    "data",
    [
        lambda workers: PartitionedDataModule(range(24), batch_size=2, num_workers=workers),
        lambda workers: PartitionedDataModule(Stream(range(24)), batch_size=2, num_workers=workers),
        lambda workers: DataLoader(range(24), 2, num_workers=workers),
    ],
)
def test_other_data_does_not_depend_on_each_ranks_workers(data):
    def job(rank):
        return [fit(data(workers), strategy="ddp_partitioned").trained for workers in (0, 1 + 2 * rank)]

    (first, with_one), (second, with_three) = run_ranks(2, job, timeout=60)
    assert (first, second) == (with_one, with_three) and sorted(flat(first + second)) == list(range(24))


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    "option", ["max_steps", "max_epochs", "accumulate_grad_batches", "limit_train_batches", "val_check_interval"]
)
def test_a_node_with_other_trainer_options_is_refused(option):
    def job(rank):
        fit(PartitionedDataModule(range(24), range(4), batch_size=2), **{option: 2 + rank})

    for error in errors_on_ranks(2, job, timeout=60):
        assert isinstance(error, RankMismatchError) and f"{option} is 2 on rank 0 and 3 on rank 1" in str(error)
