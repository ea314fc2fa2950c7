"""The training loop: its counters, its fetcher, and one batch's way through automatic optimisation."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_distpart.trainer.internals.loaders import limited


def last_reload_epoch(trainer: Trainer) -> int:
    return int(max(trainer.fit_loop._last_train_dl_reload_epoch, 0))


def steps_take_an_iterator(trainer: Trainer) -> bool:
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def load_training_data(trainer: Trainer, *, restored_elsewhere: type) -> None:
    """Make the training loaders. If all are of the given type, they are not handed the checkpoint's loader states."""
    loop = trainer.fit_loop
    states = loop._combined_loader_states_to_load
    loop._combined_loader_states_to_load = []
    loop.setup_data()
    loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
    stateful = [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]
    if len(stateful) != len(states):  # a loader that was upgraded before the restart is not now, or the reverse
        states = [state for state in states if not _is_ours(state)] if len(stateful) < len(states) else []
    if not all(isinstance(loader, restored_elsewhere) for loader in loaders):
        loop._combined_loader_states_to_load = states
        loop._load_combined_loader_states()


def our_loader_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the states of our loaders among those that Lightning has saved, as it does for several."""
    return list(filter(_is_ours, _fit_loop_state(checkpoint).get("combined_loader", [])))


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    _fit_loop_state(checkpoint).pop("combined_loader", None)


def _fit_loop_state(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _is_ours(state: object) -> bool:
    return isinstance(state, dict) and {"version", "seed", "data"} <= state.keys()


class Counters(NamedTuple):
    """Lightning's own count of its progress."""

    epochs_started: int
    epochs_ended: int
    epoch_batches: int
    """The batches that were trained on, in the epoch that was started last."""
    total_batches: int


def counters(trainer: Trainer) -> Counters:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    return Counters(epochs.started, epochs.processed, batches.current.processed, batches.total.processed)


def batches_used(trainer: Trainer) -> int:
    """Return the batches that this epoch's steps have been given, those before a resume included."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return fetcher.fetched - len(getattr(fetcher, "batches", ()))


def used_last_batch(trainer: Trainer) -> bool:
    fetcher: Any = trainer.fit_loop._data_fetcher
    return fetcher.done or fetcher.fetched >= trainer.num_training_batches


def begin_pass_again(trainer: Trainer) -> None:
    """Iterate the training loader anew, which prefetches a batch if it has no length."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    iter(fetcher)
    fetcher.fetched += trainer.fit_loop.epoch_loop.batch_progress.current.ready


def training_length(trainer: Trainer) -> int | None:
    """Return the batches in an epoch after any limit. Unlike ``num_training_batches``, it is set by the first fetch."""
    fetcher = trainer.fit_loop._data_fetcher
    return None if fetcher is None else fetcher.length


def set_training_lengths(trainer: Trainer, lengths: dict[int, int]) -> None:
    """Work out again what follows from the loaders' lengths, which Lightning does only when it makes them."""
    loop: Any = trainer.fit_loop
    for place, length in lengths.items():  # in place, since a pass that has been begun shares the list
        loop._combined_loader.limits[place] = limited(length, trainer.limit_train_batches)
    if loop._data_fetcher.length is None:
        return
    loop.max_batches = loop._data_fetcher.length = len(loop._combined_loader)
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)


def set_validation_lengths(trainer: Trainer, lengths: dict[int, int]) -> None:
    for place, length in lengths.items():
        trainer.fit_loop.epoch_loop.val_loop._max_batches[place] = limited(length, trainer.limit_val_batches)


def set_epoch_counters(trainer: Trainer, epoch: int, *, started: bool) -> None:
    """Put the loop before ``epoch``, or inside it, so that its start hooks do not run again."""
    loop = trainer.fit_loop
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
        vars(tracker).update(ready=epoch + started, started=epoch + started, processed=epoch, completed=epoch)
    loop.epoch_loop.batch_progress.is_last_batch = False
    loop.restarting = started


def set_total_batches(trainer: Trainer, total_batches: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    _fill(loop.batch_progress.total, total_batches)
    # The loggers' step.
    loop._batches_that_stepped = (
        trainer.global_step if trainer.lightning_module.automatic_optimization else total_batches
    )


def skipped_epoch_start(trainer: Trainer) -> bool:
    """Whether Lightning has left out this epoch's start hooks, because they ran before the checkpoint."""
    return trainer.fit_loop.restarted_mid_epoch


def start_epoch_at(trainer: Trainer, reset: Callable[[], None], batch_index: int, *, ended: bool) -> None:
    """Start an epoch as an unbroken run does, then move on to ``batch_index``.

    Lightning's own restart guesses from its counters where the checkpoint was taken, and some guesses lose an epoch.
    """
    loop = trainer.fit_loop.epoch_loop
    loop.restarting = False
    loop.reset_restart_stage()
    loop.val_loop.reset_restart_stage()
    counts: list[Any] = [loop.automatic_optimization.optim_progress, loop.scheduler_progress]
    saved = [count.state_dict() for count in counts]
    validated = loop.val_loop.batch_progress.total.state_dict()
    reset()
    if batch_index:  # the epoch's counts of steps go on too
        for count, state in zip(counts, saved, strict=True):
            count.load_state_dict(state)
            count.reset_on_restart()
        loop.val_loop.batch_progress.total.load_state_dict(validated)
    _fill(loop.batch_progress.current, batch_index)
    loop.batch_progress.is_last_batch = ended or batch_index >= trainer.num_training_batches


def run_due_validation(trainer: Trainer) -> None:
    """Do what follows a training batch, which is to validate if that is due."""
    loop: Any = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped -= 1  # it is counted again
    loop.on_advance_end(trainer.fit_loop._data_fetcher)


def skip_due_validation(trainer: Trainer) -> None:
    """Leave out the validation that follows this training batch, if one does."""
    trainer.fit_loop.epoch_loop._skip_next_val = True


def step_epoch_schedulers(trainer: Trainer, *, on_plateau: bool) -> None:
    """Step either those that wait for a metric, or the others."""
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=on_plateau)


def trained_whole_epoch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


@contextmanager
def in_previous_epoch(trainer: Trainer) -> Iterator[None]:
    """Have ``current_epoch`` be one less."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.completed -= 1
    epochs.processed -= 1
    try:
        yield
    finally:
        epochs.completed += 1
        epochs.processed += 1


def allow_plateau_step(trainer: Trainer) -> None:
    """Let ``ReduceLROnPlateau`` step at the end of a resumed epoch, which Lightning skips, if its metric is there."""
    loop = trainer.fit_loop
    plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    if loop.restarting and plateaus and all(config.monitor in trainer.callback_metrics for config in plateaus):
        loop._restarting = False


def has_optimizers(trainer: Trainer) -> bool:
    """Lightning puts a stand-in where ``configure_optimizers`` returns none."""
    return any(type(optimizer).__name__ != "_MockOptimizer" for optimizer in trainer.optimizers)


def training_batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def ends_window(trainer: Trainer) -> bool:
    """Whether an optimiser step follows this batch."""
    return not trainer.fit_loop._should_accumulate()


def count_optimizer_step(trainer: Trainer) -> None:
    """Advance ``global_step`` for a step that has been begun and left."""
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()


def _fill(tracker: Any, count: int) -> None:
    for field in fields(tracker):
        setattr(tracker, field.name, count)
