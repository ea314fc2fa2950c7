import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader
from torchmetrics import SumMetric
from torchmetrics.classification import BinaryAccuracy

from lightning_distpart import PartitionAudit, PartitionedDataModule, Uniform
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer


class Scores(Recorder):
    """Only sample 0 is right."""

    def __init__(self, on_step=False):
        super().__init__()
        self.on_step = on_step
        self.norm = torch.nn.BatchNorm1d(1, affine=False)
        self.accuracy, self.count = BinaryAccuracy(), SumMetric()

    def validation_step(self, batch, batch_idx):
        self.norm(batch[:, None].float())
        self.accuracy.update(batch == 0, torch.ones_like(batch))
        self.count.update(len(batch))
        self.log_dict({"accuracy": self.accuracy, "count": self.count})
        self.log_dict({"one": 1.0, "right": (batch == 0).float().mean()}, sync_dist=True, batch_size=len(batch))
        self.log("mean", batch.float().mean(), on_step=self.on_step, on_epoch=True, sync_dist=True)

    test_step = validation_step


@pytest.mark.parametrize(("size", "world_size"), [(21, 1), (21, 2), (21, 4), (5, 2), (4, 4)])
def test_metrics_equal_the_one_device_value(size, world_size):
    data = PartitionedDataModule(test=range(size), batch_size=4)
    expected = {"count": size, "accuracy": 1 / size, "right": 1 / size, "one": 1.0, "mean": (size - 1) / 2}
    for [metrics] in run_ranks(world_size, lambda rank: make_trainer().test(Scores(), data, verbose=False)):
        assert metrics == pytest.approx(expected)


def test_batch_norm_with_logging_synced_at_each_step():
    def job(rank):
        trainer = make_trainer(max_epochs=2, num_sanity_val_steps=2, val_check_interval=1)
        trainer.fit(Scores(on_step=True), PartitionedDataModule(range(16), range(9), batch_size=4))
        return trainer.callback_metrics["count"].item(), trainer.callback_metrics["mean_epoch"].item()

    assert run_ranks(2, job) == [(9, 4)] * 2


def test_runs_with_and_without_the_datamodule_can_follow_each_other():
    def job(rank):
        trainer, model, data = make_trainer(), Scores(), PartitionedDataModule(val=range(5), batch_size=4)
        runs = [DataLoader(range(6), batch_size=4), data, data, DataLoader(range(6), batch_size=4)]
        return [trainer.validate(model, one, verbose=False)[0]["one"] for one in runs]

    assert run_ranks(2, job) == [[1.0] * 4] * 2


@pytest.mark.parametrize(
    ("val", "expected"),
    [
        ([Noisy(3), Uniform(range(5))], [0, 1, 2, 0, 1, 2, 3, 4]),
        ({"a": [7, 8], "b": range(3)}, [7, 8, 0, 1, 2]),
        ([7, 8, 9], [7, 8, 9]),
    ],
)
def test_one_source_a_list_or_a_dict(val, expected):
    data = PartitionedDataModule(range(4), val, batch_size=1, eval_batch_size=2)
    assert flat(joined(run_ranks(2, lambda rank: fit(data).evaluated))) == expected


def test_evaluation_has_its_own_batch_size_and_collate_fn():
    options = {"batch_size": 2, "collate_fn": lambda items: torch.tensor(items) + 10}
    assert fit(PartitionedDataModule(range(2), range(3), **options)).evaluated == [[10, 11], [12]]
    own = PartitionedDataModule(range(2), range(3), eval_batch_size=3, eval_collate_fn=torch.tensor, **options)
    assert fit(own).evaluated == [[0, 1, 2]]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_fewer_samples_than_ranks_or_none_at_all(stage):
    few = PartitionedDataModule(None, range(2), range(2), range(2), batch_size=4)
    if stage == "predict":
        assert run_ranks(3, lambda rank: make_trainer().predict(Recorder(), few)) == [[[0]], [[1]], []]
    else:
        for error in errors_on_ranks(3, lambda rank: getattr(make_trainer(), stage)(Recorder(), few)):
            assert isinstance(error, ValueError) and "2 samples on 3 devices" in str(error)
    with pytest.raises(ValueError, match=r"There is no \w+ data"):
        getattr(make_trainer(), stage)(Recorder(), PartitionedDataModule(batch_size=4))


def test_batches_of_one_are_exact_and_refuse_what_would_hang():
    def job(rank):
        data = PartitionedDataModule(range(4), range(5), batch_size=1)
        trainer = make_trainer(max_epochs=2)
        trainer.fit(Scores(), data)
        with pytest.raises(RuntimeError, match=r"validation_step syncs across ranks.*eval_batch_size"):
            fit(data, Scores(on_step=True))
        with pytest.raises(ValueError, match="leaves some ranks with none"):
            fit(data, limit_val_batches=0.4)
        return trainer.callback_metrics["count"].item(), trainer.callback_metrics["mean"].item()

    assert run_ranks(2, job) == [(5, 2)] * 2


def test_predictions_come_with_their_true_indices():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices[0]

    def job(rank):
        writer = Writer("epoch")
        data = PartitionedDataModule(predict=Noisy(9), global_batch_size=8, num_workers=2)
        predictions = make_trainer(callbacks=[writer]).predict(Recorder(), data)
        assert writer.indices == predictions
        return predictions

    assert flat(joined(run_ranks(2, job))) == list(range(9))


def test_rank_zero_can_test_alone_after_a_distributed_fit():
    def job(rank):
        data = PartitionedDataModule(range(8), test=range(5), batch_size=2)
        model = fit(data)
        if rank == 0:
            make_trainer(devices=1, strategy="auto", callbacks=[PartitionAudit()]).test(model, data, verbose=False)
        return flat(model.evaluated)

    assert run_ranks(2, job, timeout=30) == [[0, 1, 2, 3, 4], []]


@pytest.mark.parametrize("sync", [lambda model: model.trainer.strategy.broadcast(1), lambda model: model.total(1.0)])
def test_other_syncs_in_uneven_steps_are_refused_too(sync):
    class Syncing(Recorder):
        def test_step(self, batch):
            sync(self)

    def job(rank):
        model = Syncing()
        model.total = torchmetrics.SumMetric(dist_sync_on_step=True)
        make_trainer().test(model, PartitionedDataModule(test=range(5), batch_size=1))

    assert all("eval_batch_size to 2" in str(error) for error in errors_on_ranks(2, job, timeout=30))
