import json
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from torch.utils.data import DataLoader, Subset

from lightning_distpart import Balanced, PartitionedDataModule, PartitionWarning, RankMismatchError, ResumeError
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer

pytestmark = pytest.mark.filterwarnings("error::lightning_distpart.PartitionWarning")

HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_batch_start",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
]


class SavesEverywhere(L.Callback):
    """Saves at every hook in the first epochs, and notes how many optimiser steps had been taken."""

    def __init__(self, epochs=2):
        self.saved = []
        for hook in HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, hook, epochs))

    def save(self, trainer, hook, epochs):
        if trainer.current_epoch < epochs and not trainer.sanity_checking:
            self.saved.append((f"{len(self.saved)}-{hook}.ckpt", trainer.global_step))
            trainer.save_checkpoint(self.saved[-1][0])


class Scheduled(Recorder):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class OneCycle(Recorder):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.total = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Recorder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()


def outcome(model):
    return {"batches": model.trained, "places": model.places, "weights": model.weights}


def rest_of(unbroken, global_step):
    """What a run must do after that many optimiser steps: every batch that no step has used yet."""
    first = sum(step < global_step for _, _, step in unbroken["places"])
    return unbroken | {"batches": unbroken["batches"][first:], "places": unbroken["places"][first:]}


def assert_resumes_from_everywhere(world_size, make_data, model=Scheduled, epochs=2, **options):
    def run(path=None, **more):
        return outcome(fit(make_data(), model(), path, max_epochs=epochs + 1, **options, **more))

    def job(rank):
        saves = SavesEverywhere(epochs)
        unbroken = run(callbacks=[saves])
        for path, global_step in saves.saved:
            assert run(path) == rest_of(unbroken, global_step), path
        return len(saves.saved)

    assert min(run_ranks(world_size, job)) > 8 * epochs


def datamodule(**options):
    return PartitionedDataModule(Noisy(22), range(6), **{"global_batch_size": 4} | options)


SETTINGS = {
    "epochs": (Scheduled, {"max_epochs": 3, "num_sanity_val_steps": 1}, {}),
    "steps": (Scheduled, {"max_steps": 13, "val_check_interval": 2}, {}),
    "accumulation": (Scheduled, {"max_epochs": 3, "accumulate_grad_batches": 3, "val_check_interval": 2}, {}),
    "limit": (Scheduled, {"max_epochs": 3, "limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}, {}),
    "one cycle": (OneCycle, {"max_epochs": 3}, {"drop_last": False}),
    "manual": (Manual, {"max_epochs": 3}, {}),
    "persistent": (
        OneCycle,
        {"max_epochs": 3, "limit_train_batches": 2},
        {"num_workers": 1, "persistent_workers": True},
    ),
    "workers": (Recorder, {"max_steps": 5, "limit_train_batches": 2, "limit_val_batches": 0}, {"num_workers": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [pytest.param(name, marks=[] if name == "steps" else [pytest.mark.slow]) for name in SETTINGS]
)
def test_from_every_place_a_checkpoint_is_taken(setting):
    model, options, data_options = SETTINGS[setting]

    def job(rank):
        saver = SavesEverywhere()
        unbroken = outcome(fit(datamodule(**data_options), model(), callbacks=[saver], **options))
        for path, global_step in saver.saved:
            resumed = outcome(fit(datamodule(**data_options), model(), path, **options))
            assert resumed == rest_of(unbroken, global_step), path
        return len(saver.saved)

    assert min(run_ranks(2, job, timeout=200)) >= 13


@pytest.mark.slow
def test_checkpoints_of_a_resumed_run_resume_too():
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "limit_train_batches": 3}
    first = SavesEverywhere(epochs=1)
    unbroken = outcome(fit(datamodule(), Scheduled(), callbacks=[first], **options))
    for number, (path, _) in enumerate(first.saved):
        Path(path).rename(f"first-{number}.ckpt")
    for number in range(len(first.saved)):
        second = SavesEverywhere()
        fit(datamodule(), Scheduled(), f"first-{number}.ckpt", callbacks=[second], **options)
        for path, global_step in second.saved[:8]:
            assert outcome(fit(datamodule(), Scheduled(), path, **options)) == rest_of(unbroken, global_step)


def stop_after(steps, data, model=None, **options):
    """Run until ``max_steps`` stops training, and save once it has."""
    trainer, model = make_trainer(max_steps=steps, **options), model or Recorder()
    trainer.fit(model, data)
    trainer.save_checkpoint("stopped.ckpt")
    return model


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("steps", [3, 5, 7])
@pytest.mark.parametrize("limit", [{"max_steps": 15}, {"max_epochs": 3}])
def test_after_a_max_steps_stop(steps, limit):
    def job(rank):
        unbroken = outcome(fit(datamodule(), Scheduled(), **limit))
        checkpoint = ModelCheckpoint(".", filename="last")
        stop_after(steps, datamodule(), Scheduled(), callbacks=[checkpoint], enable_checkpointing=True)
        resumed = [outcome(fit(datamodule(), Scheduled(), path, **limit)) for path in ("stopped.ckpt", "last.ckpt")]
        return resumed == [rest_of(unbroken, steps)] * 2

    assert all(run_ranks(2, job))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("hook", ["on_before_backward", "on_train_batch_end", "on_validation_batch_end"])
def test_after_an_exception(hook):
    def crash(trainer, *_):
        if trainer.global_step == 4:
            raise OSError("disk full")

    def job(rank):
        options = {"max_epochs": 3, "accumulate_grad_batches": 3}
        unbroken = outcome(fit(datamodule(), Scheduled(), **options))
        crasher = L.Callback()
        setattr(crasher, hook, crash)
        with pytest.raises(OSError, match="disk full"):
            fit(
                datamodule(),
                Scheduled(),
                callbacks=[crasher, OnExceptionCheckpoint(".")],
                enable_checkpointing=True,
                **options,
            )
        return outcome(fit(datamodule(), Scheduled(), "on_exception.ckpt", **options)) == rest_of(unbroken, 4)

    assert all(run_ranks(2, job))


class Plateau(Recorder):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val", 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}


def test_an_interrupted_validation_runs_again_in_full_and_plateaus_keep_their_step():
    saver = SavesEverywhere()
    unbroken = outcome(fit(datamodule(), Plateau(), max_epochs=3, callbacks=[saver, EarlyStopping("val")]))
    for path, global_step in saver.saved:
        if "batch_start" in path:
            model = fit(datamodule(), Plateau(), path, max_epochs=3, callbacks=[EarlyStopping("val")])
            assert outcome(model) == rest_of(unbroken, global_step)
            validations = 3 - (global_step - ("validation" in path)) // 5
            assert flat(model.evaluated) == list(range(6)) * validations


def test_a_schedule_of_accumulation_holds_in_the_resumed_epoch():
    def options():
        return {"callbacks": [GradientAccumulationScheduler({1: 2})]}

    stop_after(6, datamodule(), **options())
    unbroken = outcome(fit(datamodule(), max_epochs=3, **options()))
    assert outcome(fit(datamodule(), None, "stopped.ckpt", max_epochs=3, **options())) == rest_of(unbroken, 6)


def test_the_loggers_step_and_validation_by_total_batches_carry_on():
    class Logs(Recorder):
        def training_step(self, batch, batch_idx):
            self.log("step_number", float(self.global_step))
            return super().training_step(batch, batch_idx)

        def on_validation_start(self):
            self.validated_at.append(self.global_step)

    options = {"val_check_interval": 3, "check_val_every_n_epoch": None, "log_every_n_steps": 1, "max_steps": 13}
    model, logger = Logs(), L.pytorch.loggers.CSVLogger(".")
    model.validated_at = []
    fit(
        datamodule(),
        model,
        callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=7)],
        enable_checkpointing=True,
        **options,
    )
    model.validated_at = []
    fit(datamodule(), model, "step=7.ckpt", logger=logger, **options)
    assert model.validated_at == [9, 12]
    rows = Path(logger.log_dir, "metrics.csv").read_text().split()[1:]
    assert rows == [f"{step // 5},{step},{step}.0" for step in range(7, 13)]


@pytest.mark.slow
def test_skipped_samples_are_not_loaded():
    def job(rank):
        unbroken = fit(PartitionedDataModule(Noisy(160), batch_size=4, num_workers=2)).trained
        stop_after(7, PartitionedDataModule(Noisy(160), batch_size=4, num_workers=2))

        class RefusesSkipped(Noisy):
            def __getitem__(self, index):
                assert index in flat(unbroken[7:])
                return super().__getitem__(index)

        resumed = fit(PartitionedDataModule(RefusesSkipped(160), batch_size=4, num_workers=2), None, "stopped.ckpt")
        return len(resumed.trained), resumed.trained == unbroken[7:]

    assert run_ranks(2, job) == [(13, True)] * 2


@pytest.mark.slow
def test_at_epoch_3_with_workers():
    def job(rank):
        unbroken = fit(datamodule(), max_epochs=4).trained
        fit(datamodule(), max_epochs=3, enable_checkpointing=True, callbacks=[ModelCheckpoint(".", "{epoch}")])
        return (
            fit(datamodule(num_workers=2), None, "epoch=2.ckpt", max_epochs=4).trained == unbroken[15:] != unbroken[:5]
        )

    assert all(run_ranks(2, job))


def test_on_other_devices_and_workers_the_global_batches_and_weights_are_the_same():
    unbroken = fit(PartitionedDataModule(Noisy(960), batch_size=32))
    run_ranks(4, lambda rank: stop_after(10, PartitionedDataModule(Noisy(960), batch_size=8, num_workers=2)).weights)
    data = PartitionedDataModule(Noisy(960), batch_size=16, num_workers=3)
    ranks = run_ranks(2, lambda rank: outcome(fit(data, None, "stopped.ckpt")))
    assert joined(rank["batches"] for rank in ranks) == unbroken.trained[10:]
    assert len(unbroken.trained[10:]) == 20
    assert ranks[0]["weights"] == pytest.approx(unbroken.weights, abs=1e-12)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(("steps", "batch_size"), [(1, 2), (3, 3), (3, 7), (4, 10)])
def test_with_another_global_batch_the_rest_comes_once(steps, batch_size, drop_last):
    order = flat(fit(datamodule(global_batch_size=1), max_epochs=2).trained)
    run_ranks(2, lambda rank: stop_after(steps, datamodule(drop_last=drop_last), Scheduled()).weights)
    resumed = fit(
        datamodule(global_batch_size=batch_size, drop_last=drop_last), Scheduled(), "stopped.ckpt", max_epochs=2
    )

    def without_tail(samples):
        return samples[: len(samples) // batch_size * batch_size] if drop_last else samples

    assert flat(resumed.trained) == without_tail(order[4 * steps : 22]) + without_tail(order[22:])
    assert resumed.optimizers().param_groups[0]["lr"] == 0.1 / 4


def test_a_second_fit_goes_on_and_a_new_trainer_starts_afresh():
    unbroken = fit(datamodule(), max_steps=12)
    trainer, model, data = make_trainer(max_steps=3, max_epochs=9), Recorder(), datamodule()
    for max_steps in (3, 5, 12):
        trainer.fit_loop.epoch_loop.max_steps = max_steps
        trainer.fit(model, data)
        trainer.validate(model, data, verbose=False)
    assert (model.trained, model.places) == (unbroken.trained, unbroken.places)
    assert fit(data, max_steps=12).trained == unbroken.trained


def test_testing_from_a_checkpoint_ignores_the_position_and_the_training_data():
    stop_after(3, datamodule())
    model, other = Recorder(), PartitionedDataModule(range(8), test=range(5), batch_size=4)
    make_trainer().test(model, other, ckpt_path="stopped.ckpt", verbose=False)
    assert model.evaluated == [[0, 1, 2, 3], [4]]
    assert len(fit(other).trained) == 2


class HasOwnState(PartitionedDataModule):
    def state_dict(self):
        return {"vocabulary": ["a", "b"]}

    def load_state_dict(self, state):
        self.vocabulary = state["vocabulary"]


def test_the_state_is_plain_and_survives_a_subclass_and_its_renaming():
    def job(rank):
        data = HasOwnState(Noisy(22), global_batch_size=4)
        stop_after(7, data)
        same_class = HasOwnState(Noisy(22), global_batch_size=4)
        resumed = [fit(one, None, "stopped.ckpt", max_epochs=2).trained for one in (same_class, datamodule())]
        assert resumed == [fit(datamodule(), max_epochs=2).trained[7:]] * 2
        assert same_class.vocabulary == ["a", "b"]
        return data.state_dict()

    first, second = run_ranks(2, job)
    assert (
        first == second == json.loads(json.dumps(first)) == torch.load("stopped.ckpt", weights_only=True)["HasOwnState"]
    )


def test_the_state_serves_a_loader_without_a_trainer():
    stopped, fresh = datamodule(), datamodule()
    stop_after(2, stopped)
    fresh.load_state_dict(stopped.state_dict())
    assert [batch[:, 0].tolist() for batch in fresh.train_dataloader()] == fit(datamodule()).trained[2:]


def test_changed_data_is_refused_mid_epoch_on_every_rank():
    run_ranks(2, lambda rank: stop_after(3, datamodule()).weights)
    for error in errors_on_ranks(2, lambda rank: fit(datamodule(seed=9), None, "stopped.ckpt")):
        assert isinstance(error, ResumeError) and "seed was 0 and is now 9" in str(error)


@pytest.mark.parametrize(("steps", "policy", "skipped"), [(3, "restart", 0), (3, "warn", 3), (5, "raise", 5)])
def test_going_on_with_changed_data(steps, policy, skipped):
    stop_after(steps, datamodule())
    with pytest.warns(PartitionWarning, match="seed was 0 and is now 9") as caught:
        resumed = fit(datamodule(seed=9, on_data_change=policy), None, "stopped.ckpt", max_epochs=2)
    assert sum(warning.category is PartitionWarning for warning in caught) == 1
    assert resumed.trained == fit(datamodule(seed=9), max_epochs=2).trained[skipped:]


def test_ranks_with_different_checkpoints_all_raise():
    for steps in (2, 3):
        stop_after(steps, datamodule())
        Path("stopped.ckpt").rename(f"{steps}.ckpt")
    for error in errors_on_ranks(2, lambda rank: fit(datamodule(), None, f"{2 + rank}.ckpt")):
        assert isinstance(error, RankMismatchError) and "same checkpoint" in str(error)


@pytest.mark.slow
def test_checkpoints_from_before_this_library_load_with_one_warning():
    class Stateful(DataLoader):
        def state_dict(self):
            return {"theirs": 1}

        def load_state_dict(self, state):
            pass

    saver = SavesEverywhere()
    fit(Stateful(Noisy(22), batch_size=4, drop_last=True), max_epochs=2, callbacks=[saver])
    unbroken = outcome(fit(datamodule(), max_epochs=3))
    for path, global_step in saver.saved:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed = fit(datamodule(), None, path, max_epochs=3)
        assert [w.category for w in caught].count(PartitionWarning) == (global_step > 0), path
        assert (resumed.trained, resumed.places) == (
            unbroken["batches"][global_step:],
            unbroken["places"][global_step:],
        )


def rewrite_state(state):
    checkpoint = torch.load("stopped.ckpt")
    saved = checkpoint["PartitionedDataModule"]
    saved["lightning_distpart"] = state(saved["lightning_distpart"])
    torch.save(checkpoint, "stopped.ckpt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [({"version": 99}, "format version 99"), ({"total_batches": None}, "damaged"), ({"validation": "?"}, "damaged")],
)
def test_unknown_versions_and_damaged_states(damage, message):
    stop_after(3, datamodule())
    rewrite_state(lambda state: state | damage)
    with pytest.raises(ResumeError, match=message):
        fit(datamodule(), None, "stopped.ckpt")


def test_a_version_1_state_goes_on_with_the_same_samples():
    fixture = json.loads((Path(__file__).parent.parent / "fixtures" / "state_v1.json").read_text())

    def data():
        return PartitionedDataModule(Balanced(range(22), [0] * 17 + [1] * 5), global_batch_size=4, seed=11)

    stop_after(7, data())
    rewrite_state(lambda _: fixture["state"])
    assert fit(data(), None, "stopped.ckpt", max_epochs=3).trained == fixture["continuation"]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("every", [1, 2])
def test_loaders_are_reloaded_in_the_epochs_of_the_unbroken_run(every):
    class Growing(PartitionedDataModule):
        def train_dataloader(self):
            self.train = range(8 + 4 * self.trainer.current_epoch)
            return super().train_dataloader()

    saves, options = SavesEverywhere(3), {"max_epochs": 4, "reload_dataloaders_every_n_epochs": every}
    unbroken = outcome(fit(Growing(batch_size=4), callbacks=[saves], **options))
    for path, global_step in saves.saved:
        assert outcome(fit(Growing(batch_size=4), None, path, **options)) == rest_of(unbroken, global_step), path


def test_another_trainers_position_is_not_taken_up():
    data, validator = datamodule(), make_trainer()
    first_epoch = fit(data, max_epochs=2).trained[:5]
    validator.validate(Recorder(), data, verbose=False)
    validator.save_checkpoint("untrained.ckpt", weights_only=False)
    assert fit(datamodule(), None, "untrained.ckpt").trained == first_epoch


def test_a_plain_dataloader_among_ours_is_not_promised_an_exact_resume():
    class Several(PartitionedDataModule):
        def train_dataloader(self):
            return {"ours": super().train_dataloader(), "plain": torch.utils.data.DataLoader(range(2))}

    class ByName(Recorder):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["ours"], batch_idx)

    trainer = make_trainer()
    trainer.fit(ByName(), Several(range(8), batch_size=4))
    trainer.save_checkpoint("several.ckpt")
    with pytest.warns(PartitionWarning, match="each training loader to be a PartitionedLoader"):
        fit(Several(range(8), batch_size=4), ByName(), "several.ckpt", max_epochs=2)


def test_a_rest_that_is_smaller_than_the_new_batch_is_reported(caplog):
    stop_after(1, datamodule())
    fit(datamodule(global_batch_size=20), None, "stopped.ckpt")
    assert "leaves out the last 18" in caplog.text


def test_another_split_of_the_same_size_is_a_change():
    stop_after(1, PartitionedDataModule(Subset(range(30), range(20)), batch_size=4))
    with pytest.raises(ResumeError, match="subset was"):
        fit(PartitionedDataModule(Subset(range(30), range(1, 21)), batch_size=4), None, "stopped.ckpt")


def test_without_a_trainer_the_state_follows_the_loader():
    data, resumed = datamodule(), datamodule()
    batches = iter(data.train_dataloader())
    next(batches)
    resumed.load_state_dict(data.state_dict())
    assert next(iter(resumed.train_dataloader())).equal(next(batches))


def test_the_counts_of_a_resumed_epoch_go_on():
    class Counting(Scheduled):
        def on_train_epoch_end(self):
            loop = self.trainer.fit_loop.epoch_loop
            steps = loop.automatic_optimization.optim_progress.optimizer.step.current
            self.counts = steps.ready, steps.completed, loop.val_loop.batch_progress.total.completed

    saver, options = SavesEverywhere(1), {"val_check_interval": 2}
    unbroken = fit(datamodule(), Counting(), callbacks=[saver], **options).counts
    path = next(path for path, step in saver.saved if step == 3 and "on_train_batch_end" in path)
    assert fit(datamodule(), Counting(), path, **options).counts == unbroken == (5, 5, 4)


def test_a_validation_inside_a_replayed_window_is_counted_once():
    class NeverBetter(Recorder):
        def validation_step(self, batch, batch_idx):
            self.log("loss", 1.0)

    def stop(path=None, *more):
        callbacks = [EarlyStopping("loss", patience=2), *more]
        options = {"max_epochs": 3, "accumulate_grad_batches": 3, "val_check_interval": 2, "callbacks": callbacks}
        return fit(PartitionedDataModule(range(48), range(2), batch_size=4), NeverBetter(), path, **options).places[-1]

    unbroken = stop(None, saver := SavesEverywhere())
    paths = [path for path, step in saver.saved if step < 2]
    assert len(paths) > 12 and {stop(path) for path in paths} == {unbroken} == {(0, 5, 1)}
