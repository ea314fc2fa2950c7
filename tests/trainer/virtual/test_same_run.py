"""Real devices are the reference for virtual ones."""

import functools
import multiprocessing
import os
import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint

from tests.ranks import run_ranks
from tests.trainer.test_resume import SavesEverywhere
from tests.trainer.upgrading.runs import SavesAt
from tests.trainer.virtual.models import CASES, DEVICES, Net, in_virtual_order, train


def outcomes(ranks, runs):
    """``runs`` maps names to functions that fit. Return each one's batches, and rank 0's weights and buffers."""

    def job(rank):
        return {name: ((model := run()).batches, model.numbers()) for name, run in runs.items()}

    results = run_ranks(ranks, job, timeout=230)
    return {name: (in_virtual_order([one[name][0] for one in results]), results[0][name][1]) for name in runs}


@functools.cache
def on_real_devices():
    return outcomes(DEVICES, {name: functools.partial(train, name) for name in CASES})


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 0), (3, 0), (1, 3), (3, 2), (4, 1)])
def test_every_source_reaches_the_weights_and_buffers_of_real_devices(ranks, workers):
    found = outcomes(ranks, {name: functools.partial(train, name, workers) for name in CASES})
    for name, (batches, numbers) in on_real_devices().items():
        assert found[name][0] == batches, name
        assert found[name][1] == numbers, name


class Killed(L.Callback):
    """Saves after the second epoch's first step, and then dies."""

    def __init__(self, name):
        self.name = name

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 0):
            trainer.save_checkpoint(f"{self.name}.ckpt")
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_so_it_does_after_a_sigkill_and_a_resume_on_another_count():
    for name in CASES:
        killed = multiprocessing.get_context("fork").Process(
            target=train, args=[name], kwargs={"callbacks": [Killed(name)]}
        )
        killed.start()
        killed.join(60)
        assert killed.exitcode == -signal.SIGKILL, name
    found = outcomes(3, {name: functools.partial(train, name, ckpt_path=f"{name}.ckpt") for name in CASES})
    for name, (batches, numbers) in on_real_devices().items():
        rest = found[name][0]
        assert 0 < len(rest) < len(batches) / 2 and rest == batches[-len(rest) :], name
        assert found[name][1] == numbers, name


OPTIONS = {
    "accumulation": lambda: {"accumulate_grad_batches": 3, "val_check_interval": 2, "gradient_clip_val": 0.1},
    "fractions": lambda: {"limit_train_batches": 0.9, "val_check_interval": 0.7},
    "counts": lambda: {"limit_train_batches": 3, "val_check_interval": 2, "check_val_every_n_epoch": None},
    "steps": lambda: {"max_epochs": None, "max_steps": 6, "reload_dataloaders_every_n_epochs": 1},
    "scheduled accumulation": lambda: {"max_epochs": 3, "callbacks": [GradientAccumulationScheduler({1: 2, 2: 4})]},
    "fast_dev_run": lambda: {"fast_dev_run": 3},
    "overfit": lambda: {"overfit_batches": 2},
}


@pytest.mark.slow
def test_the_trainers_options_mean_what_they_would_on_real_devices():
    def job(rank):
        results = {}
        for name, make in OPTIONS.items():
            options, folder = (
                make(),
                f"{torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1}-{name}",
            )
            saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
            options |= {"callbacks": [*options.get("callbacks", ()), saver], "enable_checkpointing": True}
            model = train("uniform", model=Net(scheduler_frequency=2), val=True, **options)
            saved = sorted(os.listdir(folder)) if os.path.exists(folder) else None
            trainer = model.trainer
            as_given = trainer.accumulate_grad_batches, trainer.limit_train_batches, trainer.val_check_interval
            facts = model.validated_at, model.estimated, trainer.global_step, saved, list(map(repr, as_given))
            results[name] = facts, model.numbers()
        return results

    real = run_ranks(DEVICES, job)[0]
    for ranks in (1, 3):
        for name, (facts, numbers) in run_ranks(ranks, job)[0].items():
            assert facts == real[name][0], (ranks, name)
            assert numbers == real[name][1], (ranks, name)


@pytest.mark.parametrize("name", ["uniform", "shards with steps"])
@pytest.mark.slow
def test_a_checkpoint_from_anywhere_goes_on_to_the_same_weights_on_another_count(name):
    options = {"val": True, "accumulate_grad_batches": 2, "val_check_interval": 3}

    def save(rank):
        saver = SavesEverywhere(1)
        return train(name, callbacks=[saver], **options).numbers(), saver.saved

    numbers, saved = run_ranks(2, save)[0]
    assert len(saved) > 8
    for path, _ in saved:
        assert train(name, ckpt_path=path, **options).numbers() == numbers, path


class Busy(Net):
    """Keeps an average in a buffer, a cache that grows, and a noisy update. It cuts its first epoch short."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(8))
        self.register_buffer("cache", torch.ones(1), persistent=False)
        self.cached, self.scores = 1, []

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, self.global_step) == (0, 1) else None

    def training_step(self, batch):
        if self.trainer.world_size == 1:  # DDP itself cannot send buffers of different sizes
            self.cached += 1
            self.cache = torch.cat([self.cache, torch.ones(1)])
        return super().training_step(batch) * (self.cache * torch.ones(self.cached)).mean()

    def validation_step(self, batch):
        self.log("score", self.net(torch.ones(1, 4)).mean(), sync_dist=True, batch_size=1)

    def on_validation_end(self):
        self.scores.append(self.trainer.callback_metrics["score"].item())

    def on_before_optimizer_step(self, optimizer):
        self.net[0].bias.grad += torch.randn(8)

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.average.lerp_(self.net[0].bias.detach(), 0.5)

    def on_train_epoch_end(self):
        self.trainer.accumulate_grad_batches *= 2

    def on_save_checkpoint(self, checkpoint):
        checkpoint["accumulation"] = self.trainer.accumulate_grad_batches

    def configure_optimizers(self):
        self.steps = len(self.trainer.datamodule.train_dataloader()) // self.trainer.accumulate_grad_batches
        return super().configure_optimizers()


@pytest.mark.slow
def test_what_a_model_does_in_its_hooks_is_the_same_too():
    def job(rank):
        model = train("uniform", model=Busy(), val=True, max_epochs=3, val_check_interval=1, callbacks=[SavesAt(2)])
        facts = model.steps, model.global_step, torch.load("saved.ckpt", weights_only=True)["accumulation"]
        return facts, model.net[0].bias.tolist(), model.numbers(), model.scores

    real, *other_ranks = run_ranks(DEVICES, job)
    assert real[0] == (4, 4, 2) and all(other[1] == real[1] for other in other_ranks)
    for facts, _, numbers, scores in (job(0), run_ranks(2, job)[0]):
        assert facts == real[0] and numbers == real[2] and scores == pytest.approx(real[3], abs=1e-6)


def test_a_fit_that_stops_inside_a_step_leaves_the_buffers_as_that_step_found_them():
    class Stops(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = batch_idx == 2

    run = functools.partial(train, "uniform", accumulate_grad_batches=2)
    run(model=Stops()).trainer.save_checkpoint("stopped.ckpt")
    assert run(ckpt_path="stopped.ckpt").numbers() == run().numbers()
