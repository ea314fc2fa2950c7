"""Ordinary ``self.log`` calls in evaluation give the value of one device."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_distpart import MultiTask, PartitionAudit, PartitionedDataModule, Stream, Uniform
from tests.ranks import run_ranks
from tests.toys import Recorder, flat, make_trainer


class Scoring(Recorder):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        values = batch.float()
        self.log("mean", values.mean())
        self.log("synced", values.mean(), sync_dist=True)
        self.log("both", values.mean(), on_step=True, on_epoch=True)
        self.log("sum", values.sum(), reduce_fx="sum")
        self.log("min", values.min(), reduce_fx="min")
        self.log("max", values.max(), reduce_fx="max")
        self.log("own", float(self.global_rank), rank_zero_only=True)
        for value in values[values < 4]:  # each is logged by one rank alone
            self.log(f"is {value:.0f}", value, sync_dist=bool(value % 2))
        large = values[values > 17]
        self.log("large", large.mean(), batch_size=len(large))

    test_step = validation_step


def expected_of(size, rank):
    mean = (size - 1) / 2
    values = {"mean": mean, "synced": mean, "both_epoch": mean, "sum": mean * size, "min": 0, "max": size - 1}
    return values | {"own": rank, "large": (size + 17) / 2} | {f"is {value}": value for value in range(4)}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_epoch_values_are_reduced_by_name_with_or_without_sync_dist(ranks):
    def job(rank):
        def data(**splits):
            return PartitionedDataModule(**splits, batch_size=2)

        expected = pytest.approx(expected_of(21, rank))
        assert make_trainer().test(Scoring(), data(test=range(21)), verbose=False) == [expected]
        assert make_trainer().test(Scoring(), data(test=Stream(range(21))), verbose=False) == [expected]
        assert make_trainer().test(Scoring(), data(test=range(21)).test_dataloader(), verbose=False) == [expected]
        trainer = make_trainer(strategy="ddp_partitioned")
        assert trainer.test(Scoring(), DataLoader(range(21), 2), verbose=False) == [expected]
        trainer = make_trainer(max_epochs=2, num_sanity_val_steps=1, callbacks=[PartitionAudit(skip=("leakage",))])
        trainer.fit(Scoring(), data(train=range(8), val=[Uniform(range(21)), Uniform(range(30))]))
        for place, size in enumerate([21, 30]):
            found = {name: trainer.callback_metrics[f"{name}/dataloader_idx_{place}"] for name in expected_of(size, 0)}
            assert found == pytest.approx(expected_of(size, rank))

    run_ranks(ranks, job)


def test_evaluation_that_is_not_split_is_not_added_up():
    def job(rank):
        trainer = make_trainer(strategy="ddp_partitioned", use_distributed_sampler=False)
        return trainer.test(Scoring(), DataLoader(range(21), 2), verbose=False)[0]["sum"]

    assert run_ranks(2, job) == [210] * 2


class ByTask(Recorder):
    def validation_step(self, batch, batch_idx):
        self.evaluated.append([(batch["task"], one) for one in batch["batch"].tolist()])
        self.log(batch["task"], torch.tensor(len(batch["batch"])).float(), reduce_fx="sum")


@pytest.mark.parametrize(
    ("limit", "workers", "counts"), [(0.25, 0, [8, 4, 4, 4]), (3, 1, [12, 12, 12, 5]), (2, 0, [8, 8, 8, 5])]
)
@pytest.mark.sweep(every=3)
def test_a_limit_reaches_every_task(limit, workers, counts):
    def job(rank):
        tasks = {"a": range(32), "b": range(17), "c": Stream(range(16)) if limit == 2 else range(16), "d": range(5)}
        data = PartitionedDataModule(range(8), MultiTask(tasks), batch_size=2, num_workers=workers)
        trainer = make_trainer(limit_val_batches=limit, max_epochs=2, callbacks=[PartitionAudit(skip=("leakage",))])
        trainer.fit(model := ByTask(), data)
        return [trainer.callback_metrics[task].item() for task in tasks], flat(model.evaluated)

    (first, seen), (second, seen_too) = run_ranks(2, job)
    if limit == 0.25:
        counts[-1] = 3  # its last two steps have three samples and two
    assert first == second == counts and not set(seen) & set(seen_too) and not any(map(math.isnan, first))
