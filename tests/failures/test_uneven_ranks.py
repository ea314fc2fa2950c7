"""Ranks that differ in their steps, in what they log, or in their speed."""

import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Sampler
from torchmetrics import MeanMetric

from lightning_distpart import AuditError, PartitionAudit, PartitionedDataModule, Stream
from tests.ranks import run_ranks
from tests.toys import Noisy, Recorder, fit, make_trainer


class OwnShare(Sampler):
    """Rank 0 gets 4 batches of 2, and rank 1 gets 3."""

    def __init__(self, rank):
        self.indices = range(8) if rank == 0 else range(8, 14)

    def __iter__(self):
        return iter(self.indices)


class SizedShare(OwnShare):
    def __init__(self, rank):
        super().__init__(rank)
        self.rank, self.num_replicas = rank, 2

    def __len__(self):
        return len(self.indices)


class Batches:
    def __init__(self, rank):
        self.batches = torch.tensor(OwnShare(rank).indices).split(2)

    def __iter__(self):
        return iter(self.batches)


class SizedBatches(Batches):
    def __len__(self):
        return len(self.batches)


def test_loaders_that_are_left_to_lightning_end_together():
    def job(rank):
        results = []
        for loader, callbacks in [
            (DataLoader(range(14), 2, sampler=OwnShare(rank)), []),
            (DataLoader(range(14), 2, sampler=OwnShare(rank)), [PartitionAudit()]),
            (DataLoader(range(14), 2, sampler=SizedShare(rank)), []),
            (Batches(rank), []),
            (SizedBatches(rank), [PartitionAudit()]),
        ]:
            model = Recorder()
            trainer = make_trainer(
                strategy="ddp_partitioned", use_distributed_sampler=False, max_epochs=2, callbacks=callbacks
            )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.fit(model, loader, DataLoader(range(100, 104), 2))
            told = sum("All ranks stop when the first runs out" in str(one.message) for one in caught)
            results.append((model.trained, len(model.evaluated) > 0, told, model.weights))
        return results

    own = [[0, 1], [2, 3], [4, 5]], [[8, 9], [10, 11], [12, 13]]
    has_lengths = False, False, True, False, True
    for first, second, is_cut in zip(*run_ranks(2, job, timeout=60), has_lengths, strict=True):
        last_step = [] if is_cut else [[6, 7]]  # the rank that has run out is given the other's batch too
        assert first[:3] == ((own[0] + last_step) * 2, True, is_cut)
        assert second[:3] == ((own[1] + last_step) * 2, True, 0)
        assert first[3] == second[3]


def test_only_uneven_evaluation_is_told_of(caplog):
    def job(rank):
        told = []
        for size, options in [(5, {}), (6, {}), (5, {"limit_test_batches": 2})]:
            caplog.clear()
            data = PartitionedDataModule(test=range(size), batch_size=1)
            make_trainer(**options).test(Recorder(), data, verbose=False)
            told.append(caplog.text.count("uneven steps in the test loader"))
        return told

    assert run_ranks(2, job) == [[1, 0, 0], [0, 0, 0]]


class Logs(Recorder):
    """Calls ``log(model, rank, batch_idx)`` in one hook."""

    def __init__(self, hook, log):
        super().__init__()
        self.hook, self.own_log, self.mean = hook, log, MeanMetric()

    def maybe_log(self, hook, batch_idx=0):
        if hook == self.hook:
            self.own_log(self, self.global_rank, batch_idx)

    def training_step(self, batch, batch_idx):
        self.maybe_log("training_step", batch_idx)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.maybe_log("validation_step", batch_idx)

    def on_validation_epoch_end(self):
        self.maybe_log("on_validation_epoch_end")


def own_name(model, rank, batch_idx):
    model.log("AB"[rank], (0.5, 0.7)[rank], sync_dist=True)


def log_metric(model, rank, batch_idx):
    model.mean.update(1.0)
    model.log("AB"[rank], model.mean)


def both_in_own_order(model, rank, batch_idx):
    model.log_dict(dict.fromkeys(("AB", "BA")[rank], 1.0), sync_dist=True)


DIFFERENT = "rank 0 logs ['A'] where rank 1 logs ['B']"
LOGGING = [
    ("training_step", own_name, DIFFERENT),
    ("validation_step", own_name, None),
    ("on_validation_epoch_end", own_name, DIFFERENT),
    ("validation_step", log_metric, DIFFERENT),
    ("validation_step", both_in_own_order, None),
    ("on_validation_epoch_end", both_in_own_order, "logs ['A', 'B'] where rank 1 logs ['B', 'A']"),
    (
        "training_step",
        lambda model, rank, step: model.log("AB"[rank * (step == 9)], 1.0, sync_dist=True),
        "logs ['A', 'B']",
    ),
    (
        "on_validation_epoch_end",
        lambda model, rank, _: rank or model.log("A", 1.0, sync_dist=True),
        "rank 1 logs []",
    ),
    ("training_step", lambda model, rank, _: model.log("AB"[rank], 1.0), None),
    ("validation_step", lambda model, rank, _: rank or model.log("A", 1.0, sync_dist=True, rank_zero_only=True), None),
    ("training_step", lambda model, rank, _: model.log("A", 1.0 * rank, sync_dist=True, on_epoch=True), None),
]


@pytest.mark.slow
def test_the_audit_refuses_values_that_are_synced_under_different_names():
    def run(hook, log, **options):
        model, data = Logs(hook, log), PartitionedDataModule(range(48), range(100, 108), batch_size=2)
        try:
            fit(data, model, callbacks=[PartitionAudit(**options)])
        except AuditError as error:
            return str(error), len(model.trained)
        return None, len(model.trained)

    def job(rank):
        return [run(hook, log) for hook, log, _ in LOGGING], run("training_step", own_name, skip="logging")

    (first, skipped), (second, _) = run_ranks(2, job, timeout=60)
    assert first == second and skipped == (None, 12)
    for (message, _), (_, _, expected) in zip(first, LOGGING, strict=True):
        assert message is None if expected is None else expected in (message or ""), (expected, message)
    assert first[0][1] == 3  # at the first review, not after the epoch


class SlowOnOneRank(Noisy):
    def __init__(self, size, pause):
        super().__init__(size)
        self.pause = pause

    def __getitem__(self, index):
        time.sleep(self.pause)
        return super().__getitem__(index)


@pytest.mark.slow
def test_the_report_gives_each_ranks_wait_and_names_the_slow_one():
    def job(rank):
        pause, reports = 0.05 * (rank == 1), []
        stream = Stream(range(24), transform=lambda sample: time.sleep(pause) or sample)
        for source in (SlowOnOneRank(24, pause), stream):
            audit = PartitionAudit(skip=("agreement", "determinism", "reseeding"))
            fit(PartitionedDataModule(source, batch_size=1), callbacks=[audit])
            reports.append(audit.report)
        return reports

    for report, other in zip(*run_ranks(2, job), strict=True):
        (entry,) = report.passes
        assert report.to_json() == other.to_json()
        assert entry.slow_ranks == (1,) and entry.ranks[1].data_wait >= 12 * 0.05
        assert "Rank 1 is consistently slow" in repr(report) and f"{entry.ranks[1].data_wait:.2f} s" in repr(report)
