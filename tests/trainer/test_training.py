import os
import re
import sys
import warnings

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

from lightning_distpart import Balanced, PartitionedDataModule, PartitionedLoader, RankMismatchError, Uniform, Weighted
from lightning_distpart.distributed import agreement
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer


def global_batches(world_size, data, **options):
    return joined(run_ranks(world_size, lambda rank: fit(data, **options).trained))


def epochs_of(source, count, **options):
    loader = PartitionedLoader(source, **options)
    return [[batch.tolist() for batch in loader] for _ in range(count)]


def test_1_2_and_4_devices_reach_the_weights_of_a_plain_loop():
    source = Weighted(Noisy(50), range(50))
    model = Recorder()
    optimizer, loader = model.configure_optimizers(), PartitionedLoader(source, batch_size=8)
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()

    data = PartitionedDataModule(source, global_batch_size=8, num_workers=1)
    for world_size in (1, 2, 4):
        for weights in run_ranks(world_size, lambda rank: fit(data, max_epochs=2).weights):
            assert weights == pytest.approx(model.weights, abs=1e-12)


def test_balanced_draws_are_shared_not_repeated():
    labels = np.array([0] * 900 + [1] * 100)
    source = Balanced(range(1000), labels, num_samples=1000)
    shards = run_ranks(4, lambda rank: fit(PartitionedDataModule(source, batch_size=10)).trained)
    assert [len(flat(shard)) for shard in shards] == [250] * 4
    pooled = flat(joined(shards))
    assert labels[pooled].sum() == 500
    assert pooled == flat(global_batches(1, PartitionedDataModule(source, batch_size=10)))


class Idle(Recorder):
    def training_step(self, batch, batch_idx):
        self.trained.append(batch.tolist())


@pytest.mark.slow
@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("inject", [True, False])
def test_data_is_sharded_once_whatever_use_distributed_sampler_says(inject):
    def job(rank):
        model = Idle()
        model.automatic_optimization = False
        return fit(data, model, use_distributed_sampler=inject).trained

    data = PartitionedDataModule(Weighted(range(16_000), np.ones(16_000)), batch_size=8)
    assert [len(steps) for steps in run_ranks(4, job)] == [500] * 4


@pytest.mark.slow
def test_weights_beyond_2_to_the_24():
    source = Weighted(range(20_000_000), np.linspace(1, 2, 20_000_000), num_samples=500_000, replacement=False)
    drawn = flat(global_batches(2, PartitionedDataModule(source, batch_size=50_000)))
    assert len(set(drawn)) == len(drawn) == 500_000
    above = 1 - 2**24 / 20e6
    assert np.mean(np.array(drawn) > 2**24) == pytest.approx(above * (2 - above / 2) / 1.5, abs=0.005)


@pytest.mark.parametrize("first_seed", [None, 7])
def test_the_seed_is_rank_zeros(first_seed):
    def job(rank):
        if first_seed is None:
            torch.manual_seed(9 + rank)
        else:
            L.seed_everything(first_seed + rank)
        return fit(PartitionedDataModule(range(1000), batch_size=50)).trained

    batches = joined(run_ranks(4, job))
    assert sorted(flat(batches)) == list(range(1000))
    assert [batches] == epochs_of(range(1000), 1, batch_size=200, seed=first_seed or 9)


def test_a_datamodule_built_before_the_launch():
    data = PartitionedDataModule(range(128), batch_size=8)
    assert len(data.train_dataloader()) == 16
    assert [len(global_batches(world_size, data)) for world_size in (1, 2)] == [16, 8]


def test_a_short_last_step_repeats_only_for_idle_ranks():
    batches = global_batches(4, PartitionedDataModule(range(18), batch_size=2, drop_last=False))
    assert list(map(len, batches)) == [8, 8, 4]
    assert sorted(flat(batches)[:18]) == list(range(18))


class BuiltInSetup(PartitionedDataModule):
    def __init__(self, size: int = 24, batch_size: int = 3):
        super().__init__(batch_size=batch_size)
        self.save_hyperparameters()

    def prepare_data(self):
        torch.save(torch.arange(self.hparams.size), "prepared.pt")

    def setup(self, stage):
        self.train, self.val = torch.load("prepared.pt"), range(5)

    def teardown(self, stage):
        pass


class FailsOnOneRank(PartitionedDataModule):
    def setup(self, stage):
        self.train = Weighted(range(8), [float("nan") if self.trainer.global_rank else 1.0] * 8)


class ReloadedUnevenly(PartitionedDataModule):
    def train_dataloader(self):
        self.train = range(8 + 8 * self.trainer.current_epoch * self.trainer.global_rank)
        return super().train_dataloader()


@pytest.mark.parametrize(
    ("make", "error", "message", "steps"),
    [
        (
            lambda r: PartitionedDataModule(range(8 + r), batch_size=2),
            RankMismatchError,
            "size is 8 on rank 0 and 9 on",
            0,
        ),
        (
            lambda r: PartitionedDataModule(range(8), batch_size=2, seed=r),
            RankMismatchError,
            "seed is 0 on rank 0 and 1",
            0,
        ),
        (lambda r: PartitionedDataModule(range(8), batch_size=2 + r), RankMismatchError, "batch size is 2", 0),
        (
            lambda r: PartitionedDataModule(Weighted(range(4), [1, 1, 1, r]), batch_size=2),
            RankMismatchError,
            "weights",
            0,
        ),
        (lambda r: PartitionedDataModule(range(8), range(4 + r), batch_size=2), RankMismatchError, "the val data", 0),
        (
            lambda r: PartitionedDataModule(range(8), None if r else range(4), batch_size=2),
            RankMismatchError,
            "number of",
            0,
        ),
        (lambda r: PartitionedDataModule(range(8 - 5 * r), batch_size=2), ValueError, "3 samples is smaller than", 0),
        (lambda r: PartitionedDataModule(range(8), global_batch_size=5), ValueError, "Use 4 or 6", 0),
        (lambda r: PartitionedDataModule(range(8), range(1), batch_size=2), ValueError, "1 samples on 2 devices", 0),
        (lambda r: PartitionedDataModule(val=range(8), batch_size=2), ValueError, "no train data", 0),
        (lambda r: FailsOnOneRank(batch_size=2), ValueError, "None or NaN", 0),
        (lambda r: ReloadedUnevenly(batch_size=2), RankMismatchError, "size is 8 on rank 0 and 16", 2),
    ],
)
def test_a_fault_on_any_rank_is_raised_on_all(make, error, message, steps):
    def job(rank):
        model = Recorder()
        with pytest.raises(error, match=message) as raised:
            fit(make(rank), model, max_epochs=2, reload_dataloaders_every_n_epochs=1)
        return str(raised.value), len(model.trained)

    first, second = run_ranks(2, job)
    assert first == second and first[1] == steps


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_in_setup_does_not_wait_for_peers_stuck_in_their_own_collective(failing):
    class Stuck(PartitionedDataModule):
        def setup(self, stage):
            if self.trainer.global_rank == failing:
                raise OSError("no such file")
            self.trainer.strategy.barrier()

    def job(rank):
        agreement._PATIENCE_AFTER_FAILURE /= 20
        try:
            fit(Stuck(batch_size=2))
        finally:
            if rank == failing:
                torch.distributed.barrier()  # frees the peer, as this rank's exit would

    errors = errors_on_ranks(2, job, timeout=30)
    assert isinstance(errors[failing], OSError) and "Another rank failed" in str(errors[1 - failing])


def test_a_subclass_that_never_calls_super():
    models = run_ranks(2, lambda rank: vars(fit(BuiltInSetup()))["trained"])
    assert sorted(flat(joined(models))) == list(range(24))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fast_dev_run": 2}, lambda first, second: first[:2]),
        ({"limit_train_batches": 3}, lambda first, second: first[:3] + second[:3]),
        ({"limit_train_batches": 0.5, "limit_val_batches": 0.5}, lambda first, second: first[:3] + second[:3]),
        ({"overfit_batches": 2}, lambda first, second: first[:2] * 2),
        ({"val_check_interval": 2, "num_sanity_val_steps": 2}, lambda first, second: first + second),
        ({"accumulate_grad_batches": 4}, lambda first, second: first + second),
        ({"reload_dataloaders_every_n_epochs": 1}, lambda first, second: first + second),
        ({"barebones": True}, lambda first, second: first + second),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_trainer_options(options, expected):
    data = PartitionedDataModule(range(50), range(17), global_batch_size=8, num_workers=1, persistent_workers=True)
    assert global_batches(2, data, max_epochs=2, **options) == expected(*epochs_of(range(50), 2, batch_size=8))


def test_a_callback_that_reads_the_loader_does_not_move_the_data():
    class Reads(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            list(trainer.train_dataloader)

        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    trained = fit(PartitionedDataModule(range(12), batch_size=4), max_epochs=2, callbacks=[Reads()]).trained
    assert trained == flat(epochs_of(range(12), 2, batch_size=4))


def test_the_tail_is_reported_once_across_reloads(caplog):
    fit(PartitionedDataModule(range(10), batch_size=4), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert sum("leaves out the last 2" in message for message in caplog.messages) == 1


def test_absent_validation_gives_no_warning():
    class TrainsOnly(Recorder):
        validation_step = L.LightningModule.validation_step

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model in (TrainsOnly(), Recorder()):
            assert len(fit(PartitionedDataModule(range(8), batch_size=4), model).trained) == 2
    assert not [warning for warning in caught if re.search("val_dataloader|Total length", str(warning.message))]


@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_left_as_it_was_found(fails):
    trainer, model, data = make_trainer(), Recorder(), PartitionedDataModule(range(8), batch_size=4)
    callbacks = list(trainer.callbacks)
    if fails:
        model.loss = None
        with pytest.raises(TypeError):
            trainer.fit(model, data)
    else:
        trainer.fit(model, data)
    assert trainer.callbacks[1:] == callbacks  # the first completes a checkpoint that is saved after the run
    for owner in (trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop, data):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]


def test_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    trainer = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.logger=false", "--seed_everything=3"]
    cli = LightningCLI(Recorder, BuiltInSetup, args=["fit", "--data.size=12", "--data.batch_size=6", *trainer])
    assert [cli.model.trained] == epochs_of(range(12), 1, batch_size=6, seed=3)

    data = ["--data.train=[4, 5, 6, 7]", "--data.global_batch_size=2", "--data.seed_samples=false"]
    os.remove("config.yaml")
    cli = LightningCLI(Recorder, PartitionedDataModule, args=["fit", *data, *trainer])
    assert [cli.model.trained] == epochs_of([4, 5, 6, 7], 1, batch_size=2, seed=3)


@pytest.mark.filterwarnings("error::lightning_distpart.PartitionWarning")
def test_the_tuner_leaves_training_at_its_start():
    class Tunable(Recorder):
        lr = 0.1

    trainer, model = make_trainer(), Tunable()
    data = PartitionedDataModule(Uniform(range(64)), batch_size=2)
    Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=2)
    Tuner(trainer).lr_find(model, datamodule=data, num_training=20, early_stop_threshold=None, update_attr=False)
    model.trained.clear()
    trainer.fit(model, data)
    assert data.batch_size > 2
    assert [model.trained] == epochs_of(range(64), 1, batch_size=data.batch_size)


def test_a_trial_of_the_tuner_may_validate():
    class Tunable(Recorder):
        lr = 0.1

    model, data = Tunable(), PartitionedDataModule(range(8), range(4), batch_size=2)
    Tuner(make_trainer(max_epochs=3)).lr_find(model, datamodule=data, num_training=8, update_attr=False)
    assert model.evaluated


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"global_batch_size": 4}, ValueError, "both batch_size"),
        ({"val": Weighted(range(2), [1, 1])}, ValueError, "Weighted draws at random"),
        ({"test": [Noisy(2), [1, 2]]}, TypeError, "mixes datasets with other things"),
        ({"train": [Noisy(2), Noisy(2)]}, TypeError, "ConcatDataset"),
        ({"train": [Noisy(2)]}, TypeError, "not a list"),
        ({"predict": []}, ValueError, "empty"),
        ({"on_data_change": "ignore"}, ValueError, "'raise', 'warn', 'restart'"),
    ],
)
def test_bad_arguments_are_refused_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        PartitionedDataModule(batch_size=2, **options)
