"""A wait ends with the job's timeout, and says which rank is missing and what that is doing."""

import os
import pickle
import re
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_distpart import (
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    PartitionedLoader,
    Scattered,
    SkipBadSteps,
    Stream,
    Uniform,
)
from lightning_distpart.distributed import agreement, watchdog
from lightning_distpart.distributed.agreement import Team
from tests import toys
from tests.failures.faults import DIED, STUCK, Planted, outcomes, own_threads, sleep_for_ever, text_of
from tests.ranks import run_ranks
from tests.toys import Recorder, make_trainer

slow = pytest.mark.slow
SECONDS = 3
TIMEOUT = timedelta(seconds=SECONDS)


def fit(*args, **options):
    """On all ranks, whether or not the process group is up."""
    devices = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    return toys.fit(*args, **{"devices": devices, "strategy": "ddp"} | options)


def assert_gave_up(outcome, pattern):
    assert isinstance(outcome.error, RuntimeError), outcome
    assert re.search(pattern, str(outcome.error)), outcome.trace
    assert not outcome.threads


def read_shard(shard):
    for record in range(40):
        if record == 30 and int(os.environ["LOCAL_RANK"]) == 1:
            Path("stuck in").write_text(shard)
            sleep_for_ever()
        yield torch.tensor(float(record))


def shards():
    return Stream.from_shards([f"part-{number:04}" for number in range(4)], read_shard)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=slow)])
def test_a_rank_stuck_in_a_shard_is_named_in_the_error_and_before_it_in_the_log(workers):
    def job(rank):
        fit(PartitionedDataModule(shards(), batch_size=2, num_workers=workers), strategy=DDPStrategy(timeout=TIMEOUT))

    first, second = outcomes(2, job, stuck=[1], starts_group=False)
    where = r"\(in worker \d\)" if workers else r"\(in sleep_for_ever, faults.py:\d+\)"
    shard = r"part-\d+" if workers else Path("stuck in").read_text()
    pattern = rf"rank 1 has been reading shard \d \({shard}\) for \d+ s, at step \d+ {where}"
    assert_gave_up(first, pattern)
    assert f"{SECONDS}000ms" in str(first.error) and second == STUCK
    (line,) = (line for line in first.log if "has waited" in line)
    assert re.search(rf"Rank 0 has waited \d s, and gives up after {SECONDS} s.*{pattern}", line)


@pytest.mark.parametrize(
    ("how", "workers"),
    [
        pytest.param("DataModule", 2, marks=slow),
        ("DataModule", 0),
        pytest.param("Strategy", 0, marks=slow),
        pytest.param("Strategy", 1, marks=slow),
    ],
)
def test_ranks_in_the_all_reduce_of_ddp_name_the_index_that_another_is_stuck_in(how, workers):
    def job(rank):
        dataset = Planted(60, 21, sleep_for_ever)  # the fourth step holds 18 to 23, and rank 1 has 20 and 21
        if how == "Strategy":
            loader = DataLoader(Uniform(dataset, shuffle=False), 2, num_workers=workers)
            fit(loader, strategy=PartitionedDDPStrategy(timeout=TIMEOUT))
        else:
            data = PartitionedDataModule(Uniform(dataset, shuffle=False), batch_size=2, num_workers=workers)
            fit(data, strategy=DDPStrategy(timeout=TIMEOUT))

    first, second, third = outcomes(3, job, stuck=[1], starts_group=False)
    for outcome in (first, third):
        assert_gave_up(outcome, r"A rank is missing: rank 1 has been reading dataset index 21 for \d+ s, at step 3")
    assert second == STUCK
    assert sum("has waited" in line for line in first.log + third.log) == 1


class SlowSetup(PartitionedDataModule):
    def __init__(self, rank, wait):
        super().__init__(range(8), batch_size=2)
        self.slow_rank, self.wait = rank, wait

    def setup(self, stage):
        if self.trainer.global_rank == self.slow_rank:
            self.wait()


@slow
@pytest.mark.parametrize(("stuck", "given_to"), [(1, "strategy"), (0, "group"), (2, "strategy that comes too late")])
def test_a_rank_stuck_in_setup(stuck, given_to):
    def job(rank):
        fit(SlowSetup(stuck, sleep_for_ever), strategy="ddp" if given_to == "group" else DDPStrategy(timeout=TIMEOUT))

    timeout = SECONDS if given_to == "group" else None
    results = outcomes(3, job, stuck=[stuck], timeout=timeout, starts_group=given_to != "strategy")
    assert results.pop(stuck) == STUCK
    for outcome in results:
        assert_gave_up(outcome, rf"A rank is missing: rank {stuck} has been in setup for \d+ s")


class Sleeper(Recorder):
    def __init__(self, hook, fault=sleep_for_ever):
        super().__init__()
        self.hook, self.fault = hook, fault

    def setup(self, stage):
        if self.hook == "setup" and self.global_rank == 1:
            self.fault()

    def training_step(self, batch, batch_idx):
        if self.hook == "training_step" and self.global_rank == 1 and batch_idx == 2:
            self.fault()
        return super().training_step(batch, batch_idx)


@slow
@pytest.mark.parametrize("how", ["audit", "Strategy"])
@pytest.mark.parametrize("hook", ["setup", "training_step"])
def test_a_rank_that_sleeps_for_ever_in_the_model(how, hook):
    def job(rank):
        options = {"callbacks": [PartitionAudit()]} if how == "audit" else {"strategy": "ddp_partitioned"}
        fit(DataLoader(range(40), 2), Sleeper(hook), **options)

    first, second = outcomes(2, job, timeout=SECONDS, stuck=[1])
    place = r"setup of trainer.fit for \d+ s" if hook == "setup" else r"training_step for \d+ s, at step 2"
    assert_gave_up(first, rf"rank 1 has been in {place} \(in sleep_for_ever, faults.py:\d+\)")
    assert second == STUCK


@slow
@pytest.mark.parametrize(("rank", "signal_"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL)])
def test_a_rank_that_is_killed_or_frozen(rank, signal_):
    class Struck(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (rank, 2):
                os.kill(os.getpid(), signal_)

    frozen = signal_ == signal.SIGSTOP
    data = PartitionedDataModule(range(40), batch_size=2)
    results = outcomes(3, lambda _: fit(data, Struck()), timeout=SECONDS, stuck=[rank] if frozen else [])
    assert results.pop(rank) == (STUCK if frozen else DIED)
    for outcome in results:
        assert_gave_up(outcome, "rank 1 does not answer" if rank else "usually rank 0, has ended")


@slow
def test_a_timeout_that_lightning_suppresses_is_not_followed_by_a_second_wait():
    class Sleeps(Recorder):
        def on_train_batch_end(self, output, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                sleep_for_ever()

    data = PartitionedDataModule(Stream(range(99)), batch_size=2)
    first, second = outcomes(2, lambda _: fit(data, Sleeps()), timeout=SECONDS, stuck=[1])
    # Lightning 2.5.0 has no such broadcast, so there the stream's own wait is the first.
    suppresses = hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")
    cause = "default process group has timed out." if suppresses else "Timed out waiting .*"
    assert_gave_up(first, cause + r"\nA rank is missing: rank 1 has been in on_train_batch_end")
    assert second == STUCK


@slow
def test_a_frozen_host_of_the_store_does_not_hold_the_others_up():
    def job(rank):
        for step, _ in enumerate(PartitionedLoader(Stream(range(100)), batch_size=2)):
            if (rank, step) == (0, 3):
                os.kill(os.getpid(), signal.SIGSTOP)

    first, second = outcomes(2, job, timeout=SECONDS, stuck=[0])
    assert first == STUCK and "usually rank 0, has ended or is frozen" in str(second.error)


@slow
def test_a_rank_that_has_gone_on_to_another_stage():
    class StopsAlone(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.global_rank, batch_idx) == (1, 2) else None

        def on_train_epoch_end(self):
            Team(2).gather(None)

    def job(rank):
        fit(PartitionedDataModule(range(40), batch_size=2), StopsAlone())

    first, second = outcomes(2, job, timeout=SECONDS)
    assert_gave_up(first, "rank 1 has been waiting for the other ranks|Rank 1 has given up waiting")
    assert_gave_up(second, r"rank 0 has been in backward for \d+ s, at step 2|Rank 0 has given up waiting")


@slow
@pytest.mark.parametrize("fault", ["read", "left", "never came"])
def test_a_loop_without_a_trainer(fault):
    def job(rank):
        if rank == 1 and fault == "never came":
            sleep_for_ever()
        for step, _ in enumerate(PartitionedLoader(shards() if fault == "read" else Stream(range(99)), batch_size=2)):
            if (rank, step, fault) == (1, 3, "left"):
                break
        sleep_for_ever()

    first, second = outcomes(2, job, timeout=SECONDS, stuck=[1])
    doing = {
        "read": r"has been reading shard \d \(part-\d+\) for \d+ s, at step \d+ of epoch 0",
        "left": "has left its loader's pass",
        "never came": "has not come to its first loader",
    }
    assert_gave_up(first, f"rank 1 {doing[fault]}")
    assert second == STUCK


@slow
def test_the_task_of_a_stuck_index_is_named():
    class OfTasks(Recorder):
        def training_step(self, batch, batch_idx):
            return self.loss(torch.ones(2))

    def job(rank):
        tasks = {"fine": range(40), "broken": Planted(40, 17, lambda: rank == 1 and sleep_for_ever())}
        fit(PartitionedDataModule(MultiTask(tasks), batch_size=2), OfTasks(), max_epochs=20)

    first, second = outcomes(2, job, timeout=SECONDS, stuck=[1])
    assert_gave_up(first, "rank 1 has been reading task 'broken', dataset index 17 for")
    assert second == STUCK


@slow
def test_the_wait_for_a_load_follows_a_timeout():
    first, second = outcomes(
        2, lambda _: len(PartitionedLoader(Scattered(sleep_for_ever), batch_size=2)), timeout=SECONDS, stuck=[0]
    )
    assert_gave_up(second, r"rank 0 has been in Scattered's load for \d+ s")
    assert first == STUCK


@slow
def test_without_a_timeout_long_waits_go_on_and_name_the_awaited_rank():
    def job(rank):
        watchdog._REMINDER_SECONDS = 1.0
        steps = len(fit(SlowSetup(1, lambda: time.sleep(4))).trained)
        return steps, len(PartitionedLoader(Scattered(lambda: time.sleep(4) or range(8)), batch_size=2))

    first, second = outcomes(2, job)
    assert first.value == second.value == (2, 2)
    assert len(first.log) >= 2 and all(
        "after 24.0 h" in line and "rank 1 has been in setup" in line for line in first.log
    )
    assert len(second.log) >= 2 and all("rank 0 has been in Scattered's load" in line for line in second.log)


def side_timeouts():
    """For the collectives, and for the long waits."""
    return agreement._channel().timeouts[1:]


@pytest.mark.parametrize(
    "given_to", [pytest.param("group", marks=slow), "strategy", pytest.param("nothing", marks=slow)]
)
def test_a_long_timeout_is_followed(given_to):
    hours = timedelta(hours=4)

    class Looks(Recorder):
        def on_train_start(self):
            self.timeouts = side_timeouts()

    def job(rank):
        strategy = PartitionedDDPStrategy(timeout=hours) if given_to == "strategy" else "ddp_partitioned"
        return fit(DataLoader(range(8), 2), Looks(), strategy=strategy).timeouts

    timeout = hours.total_seconds() if given_to == "group" else None
    results = outcomes(2, job, timeout=timeout, starts_group=given_to != "strategy")
    expected = (timedelta(minutes=30), timedelta(days=1)) if given_to == "nothing" else (hours, hours)
    assert [outcome.value for outcome in results] == [expected] * 2


class Reduces(Recorder):
    def test_step(self, batch, batch_idx):
        dist.all_reduce(torch.ones(1))


@slow
@pytest.mark.parametrize("how", ["Strategy", "DataModule"])
def test_a_direct_collective_in_uneven_steps_is_named(how):
    def job(rank):
        trainer = make_trainer(strategy="ddp_partitioned" if how == "Strategy" else "ddp")
        batches = [torch.ones(3) * number for number in range(5)]
        data = DataLoader(batches, None) if how == "Strategy" else PartitionedDataModule(test=batches, batch_size=1)
        trainer.test(Reduces(), data, verbose=False)

    for outcome in outcomes(2, job, timeout=SECONDS):
        assert_gave_up(outcome, "uneven steps in the test loader, so a direct .* collective")


def test_a_healthy_run_is_silent_and_leaves_no_thread():
    class Looks(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            self.during = own_threads()

    def job(rank):
        data = PartitionedDataModule(Stream(range(64)), range(8), batch_size=2, num_workers=1)
        during = fit(data, Looks(), callbacks=[PartitionAudit()], limit_train_batches=3).during
        after_fit, loader = own_threads(), PartitionedLoader(range(8), batch_size=2)
        in_pass = [own_threads() for _ in loader]
        next(iter(loader))
        pickle.dumps(loader)
        questions = dist.distributed_c10d._get_default_store().add("lightning_distpart/questions", 0)
        dist.barrier()
        return watchdog.THREAD_NAME in during, after_fit, in_pass[0], questions

    for outcome in outcomes(2, job):
        assert outcome.value == (True, [], [watchdog.THREAD_NAME], 0), outcome.trace
        assert not outcome.threads and not any("has waited" in line for line in outcome.log)


class HoldsALoader(Planted):
    def __getitem__(self, index):
        return torch.tensor(max(len(own_threads()) for _ in PartitionedLoader(range(4), batch_size=1)))


def test_a_forked_worker_never_starts_a_watchdog_on_its_parents_connection():
    def job(rank):
        loader = PartitionedLoader(HoldsALoader(4, None, None), batch_size=1, num_workers=1)
        return [(batch.item(), len(own_threads())) for batch in loader]

    assert run_ranks(2, job) == [[(0, 1)] * 2] * 2


@slow
def test_ranks_that_are_all_busy_for_longer_than_the_timeout_are_not_blamed():
    class Busy(Recorder):
        def on_train_epoch_start(self):
            time.sleep(SECONDS + 1)

    results = outcomes(
        2, lambda _: len(fit(PartitionedDataModule(range(8), batch_size=2), Busy()).trained), timeout=SECONDS
    )
    assert [(outcome.value, outcome.log) for outcome in results] == [(2, [])] * 2


@slow
def test_another_trainer_brings_another_timeout():
    class Looks(Recorder):
        def on_train_start(self):
            self.timeouts = side_timeouts()

    def job(rank):
        strategies = [DDPStrategy(timeout=timedelta(hours=2)), DDPStrategy(timeout=timedelta(minutes=1)), "ddp"]
        return [
            fit(PartitionedDataModule(range(8), batch_size=2), Looks(), strategy=one).timeouts[0] for one in strategies
        ]

    assert run_ranks(2, job) == [[timedelta(hours=2), timedelta(minutes=1), timedelta(minutes=30)]] * 2


def test_a_trainer_can_be_pickled_while_it_is_watched():
    """As it is for a spawned worker whose collate_fn is a method of the model."""

    class Pickles(Callback):
        def on_train_batch_start(self, trainer, *_):
            trainer.callbacks.remove(self)
            self.copy = pickle.loads(pickle.dumps(trainer))

    def job(rank):
        pickles = Pickles()
        data = PartitionedDataModule(range(8), batch_size=2)
        model = fit(data, callbacks=[PartitionAudit(), pickles], strategy="ddp_partitioned")
        return pickles.copy.global_rank, len(model.trained), own_threads()

    assert run_ranks(2, job) == [(0, 2, []), (1, 2, [])]


@slow
def test_a_stuck_rank_0_is_named_while_the_others_wait_for_its_vote():
    def job(rank):
        toys.fit(
            PartitionedDataModule(Uniform(Planted(16, 8, sleep_for_ever), shuffle=False), batch_size=2),
            callbacks=[SkipBadSteps()],
        )

    outcome = outcomes(2, job, timeout=3, stuck=(0,))[1]
    assert "rank 0 has been reading dataset index 8" in text_of(outcome.error), outcome.trace
