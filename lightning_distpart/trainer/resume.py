"""Following a Trainer through the training data, and putting it back where a checkpoint left off."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.order.steps import Padding
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.changes import cursor_after_reload
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.runtime.state import Cursor, SavedState
from lightning_distpart.sources.replay import SamplerRecord
from lightning_distpart.sources.samplers import Replayed
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.namespaces import in_each
from lightning_distpart.trainer.saved import Progress, find_progress

_SAFE_TO_REPEAT = (*in_each("callbacks.GradientAccumulationScheduler"), *in_each("callbacks.ProgressBar"))


class ProgressTracker:
    """The position of one Trainer. It advances at optimiser steps, because half-accumulated gradients are not saved.

    The position is the truth, and Lightning's counters are set from it. So the data's epoch is always the Trainer's.
    With virtual devices a step is several of Lightning's batches. What is saved counts steps, to hold on any devices.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._progress: Progress | None = None
        self._global_step = trainer.global_step
        self._from_foreign_checkpoint = False
        self._running: Schedule | None = None
        self._entered_at = Cursor(0, 0)
        self._first_batch = self._committed_batches = self._trained_batches = self._loaded_in_epoch = 0
        self._has_stepped = False
        """Whether the weights have been updated in a way that ``global_step`` does not count."""
        self._ends_epoch = False
        """Whether DeepSpeed has been told to update after the epoch's last batch, which Lightning may not count."""
        self._last_loader: PartitionedLoader | None = None
        self._sampler: SamplerRecord | None = None
        self.pads: Padding | None = None
        """How the run pads an epoch's last step, once a checkpoint or a loader has settled that."""
        self.saved_states: list[SavedState] = []
        """Those of the training loaders, in the checkpoint that the run has come from."""
        self._is_restoring = False
        """Whether the training loaders have yet to be made for that checkpoint."""

    def follows(self, trainer: Trainer) -> bool:
        """Whether ``trainer`` is still where this tracker last saw it."""
        return trainer is self.trainer and trainer.global_step == self._global_step

    def progress(self) -> Progress | None:
        self.commit()
        if self._progress is None:
            return None
        return replace(
            self._progress,
            global_step=self.trainer.global_step,
            loaded_in_epoch=self._loaded_in_epoch,
            sampler=self._sampler,
            padded=bool(self.pads),
        )

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        with Team(self.trainer.world_size).failing_together():
            progress = find_progress(checkpoint)
            of_several = list(map(SavedState.from_dict, internals.our_loader_states(checkpoint)))
        self._progress, self._running = progress, None
        self._from_foreign_checkpoint = progress is None
        self._sampler = progress.sampler if progress else None
        self.saved_states, self._is_restoring = [progress.state] if progress else of_several, True
        if not self.saved_states:
            self.pads = None
        elif self.saved_states[0].as_ddp:
            self.pads = Padding.EQUAL
        else:
            self.pads = Padding.SPARING if progress is None or progress.padded else Padding.NONE

    def loaded_position(self, number: int) -> tuple[SavedState | None, SamplerRecord | None]:
        """Return what the checkpoint holds of this training loader, until the loaders have been made."""
        if self._is_restoring and number < len(self.saved_states):
            return self.saved_states[number], self._sampler
        return None, None

    def resumes_inside_epoch(self) -> bool:
        """Whether the epoch that is about to start has been begun before."""
        cursors = [self._progress.state.cursor] if self._progress else [state.cursor for state in self.saved_states]
        return any(cursor.epoch == self.trainer.current_epoch and cursor.position for cursor in cursors)

    def before_fit(self) -> None:
        """Set the Trainer's epoch from the position, after a restore or an earlier fit."""
        trainer, saved = self.trainer, self._progress
        self._global_step = trainer.global_step
        facts = {"global_step": trainer.global_step, **(saved.to_dict() if saved else {})}
        for name in ("location", "shards", "sampler"):  # these may hold a machine's own folders, or a rank's own runs
            facts.pop(name, None)
        self._last_loader = None
        Team(self.trainer.world_size).require_agreement(
            "where to resume", facts, "Give every rank the same checkpoint."
        )
        counted = internals.counters(trainer)
        if saved is not None:  # a train_dataloader hook may read current_epoch, and later reloads count from it
            reloads = internals.reloads_loaders(trainer)
            self._enter_epoch(saved.loaded_in_epoch if reloads else saved.state.cursor.epoch, counted)
        internals.load_training_data(trainer, restored_elsewhere=PartitionedLoader)
        self._is_restoring = False
        if (loader := self._loader()) is None or (saved is None and not trainer.global_step):
            if loader is None and trainer.global_step and trainer.train_dataloader is not None:
                self._warn(
                    "The resume is Lightning's own, and may repeat or miss samples: an exact one needs "
                    "train_dataloader() to return one PartitionedLoader, or one that the strategy can upgrade."
                )
            self._progress = None
            return
        progress = self._adapted(saved or self._progress_from(counted, loader), loader)
        self._progress, self._from_foreign_checkpoint, self._last_loader = progress, False, loader
        self._loaded_in_epoch = internals.last_reload_epoch(trainer)
        self._enter_epoch(progress.state.cursor.epoch, counted)
        internals.set_total_batches(trainer, progress.total_batches * loader.sampler.turns)

    def start_epoch(self, reset: Callable[[], None]) -> None:
        """Take the place of Lightning's reset at an epoch's start."""
        trainer, loader = self.trainer, self._loader()
        if loader is None:
            self._progress = None
            reset()
            return
        counted = internals.counters(trainer)
        cursor, validation, validated = Cursor(counted.epochs_ended, 0), "not started", 0
        if self._progress is not None and self._progress.state.cursor.epoch == cursor.epoch:
            cursor, validation = self._progress.state.cursor, self._progress.validation
            validated = self._progress.validated_batches
            if self._last_loader is not None and self._last_loader is not loader:
                cursor = self._after_reload(self._progress.state, self._last_loader, loader)
        self._last_loader, self.pads = loader, loader.sampler.plan.context.pads
        loader.sampler.seek(cursor)
        self._loaded_in_epoch = internals.last_reload_epoch(trainer)
        self._progress = Progress(
            loader.sampler.saved_state(cursor),
            counted.total_batches // loader.sampler.turns,
            validation,
            validated_batches=validated,
        )
        self._sampler = loader.source.replay.record() if isinstance(loader.source, Replayed) else None
        self._has_stepped = self._ends_epoch = False
        self._running, self._entered_at, self._global_step = loader.sampler, cursor, trainer.global_step
        self._first_batch = self._committed_batches = self._trained_batches = self._batches_before(
            cursor, loader.sampler
        )
        if internals.skipped_epoch_start(trainer):
            repeat_epoch_start(trainer)
        internals.start_epoch_at(trainer, reset, self._first_batch, ended=cursor.ended)
        if validation == "running":
            internals.run_due_validation(trainer)

    def count_raw_steps(self) -> Callable[[], None]:
        """Notice the steps of an optimiser that Lightning has not wrapped. Return the function that undoes this."""
        return register_optimizer_step_post_hook(self._note_step).remove

    def step_in_own_window(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Tell DeepSpeed's engine whether an update follows this batch.

        Left alone, it counts batches from the start of the fit, across epochs, while Lightning counts from the start of
        each. A checkpoint would then fall inside its window, and a resume would lose the gradients gathered so far.
        """
        trainer = self.trainer
        set_boundary = getattr(trainer.model, "set_gradient_accumulation_boundary", None)
        if set_boundary is not None and self._running is not None and trainer.accumulate_grad_batches > 1:
            self._ends_epoch = internals.used_last_batch(trainer)
            set_boundary(self._ends_epoch or internals.ends_window(trainer))
        return training_step(*args, **kwargs)

    def end_batch(self) -> None:
        if self._running is None:
            return
        self._trained_batches = internals.batches_used(self.trainer)
        if not (self.trainer.lightning_module.automatic_optimization or internals.has_optimizers(self.trainer)):
            self._has_stepped = True  # nothing tells of a window, so each batch is one
        if self._ends_epoch:
            self._has_stepped = True
        self.commit()
        # Callbacks have counted these validations, such as for their patience, and have saved that.
        if (
            self._progress
            and 0
            < self._trained_batches - self._committed_batches
            <= self._progress.validated_batches * self._running.turns
        ):
            internals.skip_due_validation(self.trainer)

    def commit(self) -> None:
        """Move past the batches fetched so far, if an optimiser has stepped since the last move."""
        step = self.trainer.global_step
        if self._running is None or self._progress is None or (step == self._global_step and not self._has_stepped):
            return
        used, before = internals.batches_used(self.trainer), self._progress.state
        cursor = self._running.cursor_after(self._entered_at, used - self._first_batch)
        if internals.used_last_batch(self.trainer):  # limit_train_batches may end the epoch early
            cursor = self._running.plan.at_end(cursor)
        total_batches = self._progress.total_batches + (used - self._committed_batches) // self._running.turns
        self._progress = Progress(before.at(cursor), total_batches)
        self._global_step, self._committed_batches, self._has_stepped = step, used, False

    def note_validation(self, state: str) -> None:
        if self._running is None or self._progress is None:
            return
        if (in_window := internals.batches_used(self.trainer) - self._committed_batches) <= 0:
            self._progress = replace(self._progress, validation=state)
        elif state == "done":  # one that was interrupted comes round again when the window is replayed
            self._progress = replace(self._progress, validated_batches=in_window // self._running.turns)

    def end_epoch(self) -> None:
        running = self._running
        trainer, progress, loader = self.trainer, self.stop(), self._loader()
        if progress is None or loader is None:
            return
        internals.allow_plateau_step(trainer)
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if trainer.is_last_batch or not stopped:
            progress = replace(
                progress, total_batches=internals.counters(trainer).total_batches // loader.sampler.turns
            )
            if running is not None and running.plan.runs_on:
                # Only a restart loses half-accumulated gradients. This run goes on after its last batch.
                cursor = running.cursor_after(self._entered_at, self._trained_batches - self._first_batch)
                progress = replace(progress, state=progress.state.at(cursor))
            self._progress = _next_epoch(progress, loader.sampler)

    def stop(self) -> Progress | None:
        """Fix the position, before Lightning clears the counters that it is read from."""
        progress, self._running = self.progress(), None
        return progress

    def _after_reload(self, state: SavedState, old: PartitionedLoader, new: PartitionedLoader) -> Cursor:
        # All ranks keep their readers or none does, because a new feed begins by comparing the ranks.
        same = all(Team(self.trainer.world_size).gather(new._reads_the_same_as(old)))
        new._replace(old, keep_readers=same)
        return state.cursor if same else cursor_after_reload(state, new.sampler.plan, new.sampler.ledger)

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _loader(self) -> PartitionedLoader | None:
        loader = self.trainer.train_dataloader
        return loader if isinstance(loader, PartitionedLoader) else None

    def _enter_epoch(self, epoch: int, counted: internals.Counters) -> None:
        internals.set_epoch_counters(self.trainer, epoch, started=counted.epochs_started > epoch)

    def _adapted(self, saved: Progress, loader: PartitionedLoader) -> Progress:
        """Return where to go on with the present data and batch size."""
        schedule = loader.sampler
        cursor = schedule.cursor_from(saved.state, loader.on_data_change)
        progress = replace(saved, state=schedule.saved_state(cursor))
        if not cursor.ended and self._batches_before(cursor, schedule) < self.trainer.num_training_batches:
            return progress
        if not saved.state.epoch_finished:  # what was left is less than the new batch, so no last batch will come
            schedule.plan.report_tail(cursor, schedule.ledger)
            internals.step_epoch_schedulers(self.trainer)
            return _next_epoch(progress, schedule)
        # As in Lightning, a checkpoint from the last batch goes on with the next epoch.
        return _next_epoch(progress, schedule) if saved.validation == "not started" else progress

    def _progress_from(self, counted: internals.Counters, loader: PartitionedLoader) -> Progress:
        """Return the nearest position to Lightning's counters, when nothing else is known."""
        schedule, cursor, replayed, under_way = loader.sampler, Cursor(counted.epochs_ended, 0), 0, False
        if counted.epochs_started > counted.epochs_ended:
            if counted.epoch_batches * schedule.turns >= self.trainer.num_training_batches:
                cursor = schedule.plan.at_end(cursor)
            else:
                replayed = counted.epoch_batches % (self.trainer.accumulate_grad_batches // schedule.turns)
                cursor = schedule.plan.cursor_at(cursor, counted.epoch_batches - replayed) or cursor
                under_way = counted.epoch_batches > replayed
        if self._from_foreign_checkpoint:
            caveat = ", in a new order, so the rest of this epoch may repeat or miss samples" if under_way else ""
            self._warn(
                "This checkpoint holds no data position from lightning_distpart. Training goes on from its epoch and "
                f"step{caveat}. Checkpoints saved from now on resume exactly."
            )
        return Progress(schedule.saved_state(cursor), counted.total_batches - replayed)

    def _batches_before(self, cursor: Cursor, schedule: Schedule) -> int:
        """Return the batch index that leaves Lightning just the steps that remain, whatever the earlier batch size."""
        batches, length, turns = self.trainer.num_training_batches, schedule.plan.length(), schedule.turns
        if length is None or batches < length * turns:
            return int(min(schedule.plan.steps_taken(cursor) * turns, batches))
        return max(length - (schedule.plan.steps_left(cursor) or 0), 0) * turns

    def _warn(self, message: str) -> None:
        if self.trainer.is_global_zero:
            warnings.warn(message, PartitionWarning, stacklevel=3)


def repeat_epoch_start(trainer: Trainer) -> None:
    """Have those of Lightning's own callbacks start the epoch for which that does no harm a second time."""
    for callback in internals.callbacks_of(trainer):
        if isinstance(callback, _SAFE_TO_REPEAT):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def _next_epoch(progress: Progress, schedule: Schedule) -> Progress:
    cursor = schedule.start_of(progress.state.cursor.epoch + 1, progress.state.cursor)
    return Progress(progress.state.at(cursor), progress.total_batches)
