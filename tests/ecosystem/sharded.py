"""What must hold under any strategy that shards the model. Plain DDP or one device gives the expected values."""

from pathlib import Path
from typing import NamedTuple

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_distpart import (
    Bucketed,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    ShardOverlapError,
    SkipBadSteps,
    gather_predictions,
    token_weight,
)
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import numbered_shards
from tests.toys import flat, make_trainer


def mixture():
    tasks = {"rows": range(30), "shards": numbered_shards([13, 5, 20, 7])}
    return MultiTask(tasks, weights=dict.fromkeys(tasks, 1), steps_per_epoch=7)


# On 2 ranks, an epoch's end cuts a window of 3 batches short.
TRAINING = {
    "indexed": lambda: {"train": range(42), "global_batch_size": 6},
    "bucketed": lambda: {"train": Bucketed(range(56), np.arange(56) % 7 + 1, max_tokens=16)},
    "shards": lambda: {"train": numbered_shards([12, 11, 12, 11], shuffle_buffer=4), "batch_size": 3},
    "tasks": lambda: {"train": mixture(), "global_batch_size": 6},
}


def features(ids):
    return (ids.float()[:, None] * torch.arange(1, 5) / 7).sin()


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        self.head = torch.nn.Linear(4, 2)
        self.trained = []

    def forward(self, ids):
        return self.head(self.body(features(ids)))

    def losses(self, ids):
        return (self(ids) - features(ids)[:, :2].square()).square().mean(1)

    def training_step(self, batch):
        ids = batch if isinstance(batch, torch.Tensor) else batch["batch"]
        self.trained.append(ids.tolist())
        return self.loss(ids)

    def loss(self, ids):
        return self.losses(ids).mean()

    def validation_step(self, batch):
        self.log("loss", self.losses(batch).mean(), sync_dist=True, batch_size=len(batch))

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # makes the loader before these strategies read the checkpoint
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


class WeighsTokens(Net):
    """A sample stands for a token."""

    def loss(self, ids):
        return super().loss(ids) * token_weight(len(ids))


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.body.append(torch.nn.Dropout(0.3))


class Normalised(Net):
    def __init__(self):
        super().__init__()
        self.body.append(torch.nn.BatchNorm1d(4))

    def batches_seen(self):
        return next(count.item() for name, count in self.named_buffers() if name.endswith("num_batches_tracked"))


class Unreadable:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        if index in (4, 17):
            raise OSError("truncated")
        return index


class Run(NamedTuple):
    batches: list
    loss: float
    """Over an odd number of held-out samples, after the last step. It stands for the weights, which are sharded."""


def train(make, data, model=None, ckpt_path=None, **options):
    model = Net() if model is None else model
    module = PartitionedDataModule(val=range(100, 111), eval_batch_size=4, seed=0, **data)
    trainer = make(max_epochs=2, **options)
    trainer.fit(model, module, ckpt_path=ckpt_path)
    return Run(model.trained, trainer.callback_metrics["loss"].item())


def saving(**when):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **when)
    return {"callbacks": [saver], "enable_checkpointing": True}


def require_same(run, expected):
    assert run == Run(expected.batches, pytest.approx(expected.loss, rel=1e-5)), f"{run} is not {expected}"


def by_hand(windows):
    """Return the held-out loss after an update for each window of ids, with no Trainer."""
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for ids in windows:
        optimizer.zero_grad()
        model.loss(torch.tensor(ids)).backward()
        optimizer.step()
    return model.loss(torch.arange(100, 111)).item()


class Contract:
    """A subclass gives the fixture ``make``, which makes a Trainer as `make_trainer` does."""

    def reference(self, accumulated):
        """Return the model that must come out the same under DDP."""
        return Net()

    @pytest.mark.parametrize(("name", "accumulated"), [("indexed", 1), *((name, 3) for name in TRAINING)])
    def test_fit_and_resume_give_the_batches_and_the_model_of_ddp(self, make, name, accumulated):
        def job(rank):
            options = {"accumulate_grad_batches": accumulated}
            expected = train(make_trainer, TRAINING[name](), self.reference(accumulated), **options)
            epoch = len(expected.batches) // 2
            assert epoch > 6 and epoch % 3, epoch
            require_same(train(make, TRAINING[name](), **options, **saving(every_n_train_steps=1)), expected)
            path = Path(f"saved/step={epoch // accumulated + 2}.ckpt")  # inside the second epoch
            assert path.is_dir()
            resumed = train(make, TRAINING[name](), ckpt_path=path, **options)
            left = len(resumed.batches)
            assert 0 < left < epoch, left
            require_same(resumed, Run(expected.batches[-left:], expected.loss))

        run_ranks(2, job)

    def test_a_resume_from_the_validation_after_a_short_window_replays_nothing(self, make):
        def job(rank):
            options = {"accumulate_grad_batches": 3}
            whole = train(make, TRAINING["tasks"](), **options, **saving(save_on_train_epoch_end=False))
            resumed = train(make, TRAINING["tasks"](), ckpt_path=min(Path("saved").iterdir()), **options)
            require_same(resumed, Run(whole.batches[7:], whole.loss))

        run_ranks(2, job)

    def test_a_loader_given_alone_trains_as_one_device_does(self, make):
        def fit(make):
            make().fit(model := Net(), PartitionedLoader(range(42), global_batch_size=6))
            return model.trained

        halves = run_ranks(2, lambda rank: fit(make))
        assert [first + second for first, second in zip(*halves, strict=True)] == fit(make_trainer)

    def test_evaluation_without_train_data_is_exact_on_an_odd_size(self, make):
        def job(rank):
            data = PartitionedDataModule(val=range(13), test=range(13), predict=range(13), batch_size=3)
            losses = [getattr(make(), stage)(Net(), data, verbose=False)[0]["loss"] for stage in ("validate", "test")]
            trainer = make()
            return losses, gather_predictions(trainer, trainer.predict(Net(), data))

        ranks, ids = run_ranks(2, job), torch.arange(13)
        assert [losses for losses, _ in ranks] == [[pytest.approx(Net().loss(ids).item(), rel=1e-5)] * 2] * 2
        torch.testing.assert_close(ranks[0][1], Net()(ids))

    def test_the_audit_passes_good_data(self, make):
        def job(rank):
            train(make, TRAINING["indexed"](), callbacks=[audit := PartitionAudit(strict=True)])
            return audit.report

        for report in run_ranks(2, job):
            assert not report.findings and "overlap" in str(report)

    def test_the_audit_raises_when_the_ranks_read_the_same_samples(self, make):
        def job(rank):
            trainer = make(callbacks=[PartitionAudit()], use_distributed_sampler=False)
            trainer.fit(Net(), DataLoader(range(24), batch_size=3))

        assert [type(error) for error in errors_on_ranks(2, job)] == [ShardOverlapError] * 2

    def test_token_weight_gives_the_update_of_the_joined_batch(self, make):
        first, second = run_ranks(2, lambda rank: train(make, TRAINING["bucketed"](), WeighsTokens()))
        steps = list(zip(first.batches, second.batches, strict=True))
        assert any(len(mine) != len(theirs) for mine, theirs in steps)
        assert first.loss == pytest.approx(by_hand(map(flat, steps)), rel=1e-5)

    def test_bad_samples_are_replaced_in_training_and_left_out_of_a_test(self, make):
        def job(rank):
            data = {"train": Unreadable(), "global_batch_size": 6, "max_bad_samples": 2}
            require_same(train(make, data), train(make_trainer, data))
            data = PartitionedDataModule(test=Unreadable(), batch_size=3, max_bad_samples=2)
            return make().test(Net(), data, verbose=False)[0]["loss"]

        readable = torch.tensor([index for index in range(23) if index not in (4, 17)])
        assert run_ranks(2, job) == [pytest.approx(Net().loss(readable).item(), rel=1e-5)] * 2

    def test_a_virtual_device_on_each_rank_trains_as_one_device_that_stands_for_both(self, make):
        data = {"train": range(42), "batch_size": 3, "virtual_devices": 2}
        self.require_same_as_one_device(make, data)

    def require_same_as_one_device(self, make, data):
        expected = train(make_trainer, data, Noisy())
        for rank, run in enumerate(run_ranks(2, lambda rank: train(make, data, Noisy()))):
            require_same(run, Run(expected.batches[1 - rank :: 2], expected.loss))  # the last device goes first

    def test_skipping_bad_steps_is_refused_at_the_start(self, make):
        def job(rank):
            model = Net()
            with pytest.raises(ValueError, match=r"SkipBadSteps cannot skip a step under .* Use DDP or one device"):
                train(make, TRAINING["indexed"](), model, callbacks=[SkipBadSteps()])
            return model.trained

        assert run_ranks(2, job) == [[], []]


def require_uneven_steps_refused(make):
    def job(rank):
        for stage, size in (("test", 5), ("predict", 5), ("predict", 1)):
            data = PartitionedDataModule(**{stage: range(size)}, batch_size=1)
            with pytest.raises(ValueError, match="The model is sharded, so all ranks must take each evaluation step"):
                getattr(make(), stage)(Net(), data)

    run_ranks(2, job, timeout=30)
