"""A resumed run reaches the unbroken one's weights, buffers, learning rates, validations and best checkpoint.

The cases are random, in float32 and with default options. Each resumes from the checkpoints that ``ModelCheckpoint``
saves in its hooks. ``DIFFERENTIAL_CASES=200`` runs more of them.
"""

import os
import random
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_distpart import PartitionedDataModule, Stream
from tests.ranks import run_ranks
from tests.toys import Noisy, make_trainer

PLACES = {
    "a batch's end": {"every_n_train_steps": 1},
    "a validation's end": {"save_on_train_epoch_end": False},
    "an epoch's end": {"save_on_train_epoch_end": True},
    "an exception": {"save_on_exception": True, "save_on_train_epoch_end": True, "every_n_epochs": 99},
}


class Model(L.LightningModule):
    """Draws from every generator, also in validation and at an epoch's end, and keeps count of its hooks."""

    def __init__(self, case, fails_at=None):
        super().__init__()
        self.case, self.fails_at, self.validations = case, fails_at, []
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))
        self.register_buffer("hooks", torch.zeros(4))

    def loss(self, batch):
        rows = batch.float().sin()
        return (self.net(rows) - rows[:, :1] * np.random.rand() * random.random()).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if (self.current_epoch, batch_idx) == self.fails_at:
            raise KeyError("stop")
        self.log("train", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.validations.append((self.current_epoch, self.global_step, self.trainer.callback_metrics["val"].item()))

    def on_train_epoch_start(self):
        self.hooks[0] += torch.rand(())

    def on_train_batch_end(self, *_):
        self.hooks[1] += torch.rand(())

    def on_train_epoch_end(self):
        self.hooks[2] += torch.rand(())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        # No improvement is good enough, so every step of it after the first lowers the rate.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.99)
        schedulers = [
            {"scheduler": plateau, "monitor": self.case.monitor, "interval": self.case.interval, "strict": False},
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"},
        ]
        return [optimizer], schedulers


class Rows(Noisy):
    def __call__(self):
        return (self[index] for index in range(self.size))


class Case:
    def __init__(self, seed):
        pick = random.Random(f"model {seed}").choice
        self.place = list(PLACES)[seed % 4]
        self.ranks, self.seeded_apart = pick([1, 2, 2]), pick([False, True])
        self.data = pick(["dataset", "stream", "the Strategy", "virtual devices"])
        self.monitor, self.interval = pick([("val", "epoch"), ("val", "step"), ("train", "epoch")])
        self.options = {"max_epochs": 3, "accumulate_grad_batches": pick([1, 2, 3]), "num_sanity_val_steps": 1}
        self.options |= pick([{}, {"val_check_interval": 2}, {"limit_train_batches": 4}])
        if self.data == "stream":  # which may end before the limit
            self.options |= pick([{}, {"limit_train_batches": 50, "val_check_interval": 2}])
        self.fails_at = pick([0, 1]), pick([1, 2, 3])

    def fit(self, path=None, fails_at=None):
        warnings.simplefilter("ignore")
        L.seed_everything(0, verbose=False)
        model = Model(self, fails_at)
        if self.seeded_apart:
            torch.manual_seed(100 + dist.get_rank() if dist.is_initialized() else 0)
        names = {"save_top_k": -1, "enable_version_counter": False}
        folder = "resumed" if path else "saved"
        every = ModelCheckpoint(folder, "{epoch}-{step}", **names, **PLACES[self.place])
        # It comes second, so that a resume must give it the hook in which the first has saved.
        timing = {"save_on_train_epoch_end": self.monitor == "train" or self.place != "a validation's end"}
        best = ModelCheckpoint("best", "{step}", self.monitor, enable_version_counter=False, **timing)
        options = self.options | {"callbacks": [every, best], "enable_checkpointing": True}
        size = 4 * self.ranks * 5 + 3
        if self.data == "the Strategy":
            trainer = make_trainer(strategy="ddp_partitioned", **options)
            trainer.fit(model, DataLoader(Noisy(size), 4, shuffle=True), DataLoader(Noisy(7), 3), ckpt_path=path)
        else:
            virtual = {"virtual_devices": 3} if self.data == "virtual devices" else {}
            train = Stream(Rows(size)) if self.data == "stream" else Noisy(63 if virtual else size)
            trainer = make_trainer(**options)
            trainer.fit(model, PartitionedDataModule(train, Noisy(7), batch_size=4, **virtual), ckpt_path=path)
        state = {name: value.tolist() for name, value in model.state_dict().items()}
        score = pytest.approx(best.best_model_score.item(), rel=1e-6)  # a resumed epoch's mean is summed in two parts
        return state, trainer.optimizers[0].param_groups[0]["lr"], best.best_model_path, score, model.validations


@pytest.mark.sweep(every=24)
@pytest.mark.parametrize("seed", range(int(os.environ.get("DIFFERENTIAL_CASES", 20))))
def test_from_every_place_where_model_checkpoint_saves(seed):
    case = Case(seed)
    *expected, validations = run_ranks(case.ranks, lambda rank: case.fit())[0]
    if case.place == "an exception":
        if case.monitor == "train" and case.ranks > 1:  # the ranks cannot be asked for their totals then
            case.monitor = "val"
            *expected, validations = run_ranks(case.ranks, lambda rank: case.fit())[0]

        def fail(rank):
            with pytest.raises(KeyError):
                case.fit(fails_at=case.fails_at)

        run_ranks(case.ranks, fail)
    paths = sorted(Path("saved").iterdir())
    assert paths
    resumed = run_ranks(case.ranks, lambda rank: [case.fit(path) for path in paths], timeout=200)[0]
    for path, (*found, later) in zip(paths, resumed, strict=True):
        saved = torch.load(path, weights_only=True)
        if saved["epoch"] == 2 and case.place == "an epoch's end":  # the run is over, and Lightning does nothing
            continue
        found[-1] = found[-1].expected
        assert found == expected, f"{path} of {vars(case)}"
        step = saved["global_step"]
        assert later == validations[len(validations) - len(later) :], path
        assert len(later) >= sum(one[1] > step for one in validations), path
        if case.place == "a batch's end":
            assert len(later) == sum(one[1] >= step for one in validations), path


class Drawing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.draws = nn.Parameter(torch.ones(())), []

    def on_train_start(self):
        random.seed(self.global_rank)

    def training_step(self, batch):
        self.draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.slow
def test_generators_that_were_alike_stay_alike_and_those_apart_stay_apart():
    def job(rank, path=None, **options):
        torch.manual_seed(1)
        np.random.seed(rank)
        trainer = make_trainer(**options or {"max_epochs": 2})
        trainer.fit(model := Drawing(), PartitionedDataModule(range(12), global_batch_size=6), ckpt_path=path)
        if options:
            trainer.save_checkpoint("saved.ckpt")
        assert torch.initial_seed() == 1
        return model.draws

    unbroken = run_ranks(2, job)
    run_ranks(2, lambda rank: job(rank, max_steps=1))
    assert run_ranks(2, lambda rank: job(rank, "saved.ckpt")) == [draws[1:] for draws in unbroken]
    for of_ranks in (unbroken, run_ranks(3, lambda rank: job(rank, "saved.ckpt"))):
        draws = np.array(of_ranks)
        count = draws[..., 0].size
        assert [len(set(draws[..., generator].flat)) for generator in range(3)] == [draws.shape[1], count, count]
