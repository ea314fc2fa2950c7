"""Following a Trainer through the training data, and putting it back where a checkpoint left off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_distpart.core.changes import OnDataChange, cursor_after_reload
from lightning_distpart.core.migrations import unfinished_in_release
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.core.state import START, Cursor, SavedState
from lightning_distpart.errors import warn
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.order.steps import Padding
from lightning_distpart.sources.adapters.replay import SamplerRecord
from lightning_distpart.trainer.hooks.reads import Reads, Relay
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import combined_loader_of, epoch_length, note_laps, reloads_loaders
from lightning_distpart.trainer.internals.state import callbacks_of
from lightning_distpart.trainer.internals.training import (
    Counters,
    batches_used,
    counters,
    ends_window,
    has_optimizers,
    last_reload_epoch,
    load_training_data,
    our_loader_states,
    set_epoch_counters,
    set_total_batches,
    skip_due_validation,
    skipped_epoch_start,
    start_epoch_at,
    step_epoch_schedulers,
    used_last_batch,
)
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.namespaces import in_each
from lightning_distpart.trainer.resume.lockstep import Lockstep, Place, sampler_record
from lightning_distpart.trainer.resume.saved import EXTRAS_KEY, Progress, find_progress

_SAFE_TO_REPEAT = (*in_each("callbacks.GradientAccumulationScheduler"), *in_each("callbacks.ProgressBar"))


class ProgressTracker(Feature):
    """The position of one Trainer. It advances at optimiser steps, because half-accumulated gradients are not saved.

    The position is the truth, and Lightning's counters are set from it. So the data's epoch is always the Trainer's.

    It outlasts a fit, so that a later checkpoint has the position, and a further fit of the Trainer goes on from it.
    """

    order = Order.RESUME
    pads: Padding | None = None
    """How the run pads an epoch's last step, once a checkpoint or a loader has settled that."""
    _saved_places: Sequence[Place] = ()
    """Those of the training loaders, in the checkpoint that the run has come from."""
    ends_epoch = False
    """Whether DeepSpeed has been told to update after the epoch's last batch, which Lightning may not count."""
    _is_restoring = False
    """Whether the training loaders have yet to be made for that checkpoint."""
    _from_foreign_checkpoint = False
    _progress: Progress | None = None
    _sampler: SamplerRecord | None = None
    _last_loaders: Sequence[PartitionedLoader] = ()
    _loaded_in_epoch = 0
    _running: Schedule | Lockstep | None = None
    """The training loaders', while an epoch is under way."""
    _entered_at = START
    """Where this run entered that epoch. The next three count its batches, those before a resume included."""
    _first_batch = _committed_batches = _trained_batches = 0
    _has_stepped = False
    """Whether the weights have been updated in a way that ``global_step`` does not count."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._global_step = trainer.global_step
        self.extras: dict[str, Callable[[], Any]] = {}
        """By name, what gives the values that other features want in a checkpoint."""
        self.loaded: dict[str, Any] = {}
        """Those values, from the checkpoint or the earlier fit that the run goes on from."""

    def join(self, run: Run) -> None:
        super().join(run)
        self.loaded = self.saved_extras()
        self.extras = {}
        run.cleanup.callback(self._stop)
        if self.trainer.strategy.handles_gradient_accumulation:
            _DeepSpeedWindow(run)

    def follows(self, trainer: Trainer) -> bool:
        """Whether ``trainer`` is still where this tracker last saw it."""
        return trainer is self.trainer and trainer.global_step == self._global_step

    def progress(self) -> Progress | None:
        self._commit()
        if self._progress is None:
            return None
        state = self._progress.state
        # A resume from an epoch's very start takes up the waiting weights, so those of its first steps must stay out.
        if self._last_loaders and (self._running is None or state.cursor.position):
            state = self._schedule_of(self._last_loaders).with_present_weights(state)
        return replace(
            self._progress,
            state=state,
            global_step=self.trainer.global_step,
            loaded_in_epoch=self._loaded_in_epoch,
            sampler=self._sampler,
            padded=bool(self.pads),
        )

    def saved_extras(self) -> dict[str, Any]:
        return self.loaded | {name: give() for name, give in self.extras.items()}

    def has_loader(self) -> bool:
        """Whether the run trains on loaders of ours alone, without which it has no position."""
        return bool(self._loaders())

    @property
    def saved_states(self) -> list[SavedState]:
        return [place.state for place in self._saved_places]

    def on_loaders_ready(self, reads: Reads) -> None:
        if self.stage == "train" and len(reads.loaders) > 1 and self.has_loader():
            reads.add(_Laps(reads))

    def mark(self) -> tuple[int, int] | None:
        """Return what changes whenever the position moves."""
        self._commit()
        progress = self._progress
        return None if progress is None else (progress.state.cursor.epoch, progress.total_batches)

    def is_at_position(self) -> bool:
        """Whether an epoch is under way, and no batch of it has been used since the last optimiser step."""
        return self._running is not None and batches_used(self.trainer) == self._committed_batches

    def has_left_epoch(self) -> bool:
        """Whether the position is in the epoch after the one that is ending."""
        return self._progress is not None and self._progress.state.cursor.epoch > self.trainer.current_epoch

    def on_load_checkpoint(self, _: object, __: object, checkpoint: dict[str, Any]) -> None:
        with self.team.failing_together():
            progress = find_progress(checkpoint)
            places = (
                progress.places()
                if progress
                else [Place(SavedState.from_dict(one)) for one in our_loader_states(checkpoint)]
            )
        self._progress = progress
        self.loaded = dict(checkpoint.get(EXTRAS_KEY) or unfinished_in_release(progress.validation)) if progress else {}
        self._running = None
        self._from_foreign_checkpoint = progress is None
        self._sampler = progress.sampler if progress else None
        self._saved_places = places
        self._last_loaders = ()
        self._is_restoring = True
        if not places:
            self.pads = None
        elif places[0].state.as_ddp:
            self.pads = Padding.EQUAL
        else:
            self.pads = Padding.SPARING if progress is None or progress.padded else Padding.NONE

    def loaded_position(self, number: int) -> tuple[SavedState | None, SamplerRecord | None]:
        """Return what the checkpoint holds of this training loader, until the loaders have been made."""
        if self._is_restoring and number < len(self._saved_places):
            state, _, sampler = self._saved_places[number]
            return state, sampler
        return None, None

    def resumes_inside_epoch(self) -> bool:
        """Whether the epoch that is about to start has been begun before."""
        cursors = [self._progress.state.cursor] if self._progress else [state.cursor for state in self.saved_states]
        return any(cursor.epoch == self.trainer.current_epoch and cursor.position for cursor in cursors)

    def around_fit(self, fit: Callable[[], None]) -> None:
        if not self._is_in_a_trial():
            self._position_trainer()
            if not self.model.automatic_optimization:
                # Notice the steps of an optimiser that Lightning has not wrapped.
                self.run.cleanup.callback(register_optimizer_step_post_hook(self._note_step).remove)
        fit()

    def _is_in_a_trial(self) -> bool:
        """The Tuner runs the training loop for its trials with the callbacks taken out."""
        return self.run not in callbacks_of(self.trainer)

    def _position_trainer(self) -> None:
        """Set the Trainer's epoch from the position, after a restore or an earlier fit."""
        trainer = self.trainer
        saved = self._progress
        self._global_step = trainer.global_step
        facts = {"global_step": trainer.global_step, **(saved.to_dict() if saved else {})}
        for name in ("location", "shards", "sampler", "weights"):  # a machine's own folders, a rank's own runs, or much
            facts.pop(name, None)
        self._last_loaders = ()
        self.team.require_agreement("where to resume", facts, "Give every rank the same checkpoint.")
        counted = counters(trainer)
        if saved is not None:  # a train_dataloader hook may read current_epoch, and later reloads count from it
            self._enter_epoch(saved.loaded_in_epoch if reloads_loaders(trainer) else saved.state.cursor.epoch, counted)
        load_training_data(trainer, restored_elsewhere=PartitionedLoader)
        self._is_restoring = False
        if not (loaders := self._loaders()) or (saved is None and not trainer.global_step):
            if not loaders and trainer.global_step and trainer.train_dataloader is not None:
                warn(
                    "The resume is Lightning's own, and may repeat or miss samples: an exact one needs "
                    "each training loader to be a PartitionedLoader, or one that the strategy can upgrade.",
                    rank=trainer.global_rank,
                )
            self._progress = None
            return
        schedule = self._schedule_of(loaders)
        progress = self._adapted(saved or self._progress_from(counted, schedule), schedule, loaders[0].on_data_change)
        self._progress = progress
        self._from_foreign_checkpoint = False
        self._last_loaders = loaders
        self._loaded_in_epoch = last_reload_epoch(trainer)
        self._enter_epoch(progress.state.cursor.epoch, counted)
        set_total_batches(trainer, progress.total_batches)

    def around_epoch_reset(self, reset: Callable[[], None]) -> None:
        """Start the epoch at the position, in place of Lightning's reset."""
        trainer = self.trainer
        if not (loaders := self._loaders()):
            self._progress = None
        if not loaders or self._is_in_a_trial():
            reset()
            return
        schedule = self._schedule_of(loaders)
        counted = counters(trainer)
        cursor = Cursor(counted.epochs_ended, 0)
        earlier = self._progress if self._progress and self._progress.state.cursor.epoch == cursor.epoch else None
        if earlier is not None:
            cursor = earlier.state.cursor
            if self._last_loaders and self._last_loaders != loaders:
                cursor = self._after_reload(earlier, loaders)
        schedule.seek(schedule.saved_state(cursor).cursor)
        for loader in () if cursor.position else loaders:
            loader.sampler.take_up_weights(self.team, all_are_here=True)
        state = schedule.saved_state(cursor)
        cursor = state.cursor
        self._progress = replace(earlier or Progress(state, 0), state=state, total_batches=counted.total_batches)
        self._last_loaders = loaders
        self._loaded_in_epoch = last_reload_epoch(trainer)
        self._sampler = sampler_record(schedule) if isinstance(schedule, Schedule) else None
        self.pads = loaders[0].sampler.plan.context.pads

        self._running = schedule
        self._entered_at = cursor
        self._global_step = trainer.global_step
        self._has_stepped = self.ends_epoch = False
        self._first_batch = self._committed_batches = self._trained_batches = self._batches_before(cursor, schedule)
        if skipped_epoch_start(trainer):
            repeat_epoch_start(trainer)
        start_epoch_at(trainer, reset, self._first_batch, ended=cursor.ended)

    def on_train_batch_end(self, trainer: Trainer, model: LightningModule, *_: Any) -> None:
        if self._running is None or self._progress is None:
            return
        self._trained_batches = batches_used(trainer)
        # Without an optimiser nothing tells of a window, so each batch is one.
        if self.ends_epoch or not (model.automatic_optimization or has_optimizers(trainer)):
            self._has_stepped = True
        self._commit()
        # Callbacks have counted these validations, such as for their patience, and have saved that.
        if 0 < self._trained_batches - self._committed_batches <= self._progress.validated_batches:
            skip_due_validation(trainer)

    def on_validation_start(self, *_: Any) -> None:
        self._note_validation("running")

    def on_validation_end(self, *_: Any) -> None:
        self._note_validation("done")

    def on_train_epoch_end(self, trainer: Trainer, _: object) -> None:
        schedule = self._running
        progress = self._stop()
        if progress is None or schedule is None:
            return
        is_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if is_stopped and not trainer.is_last_batch:
            return
        state = progress.state
        if schedule.plan.runs_on:
            # Only a restart loses half-accumulated gradients. This run goes on after its last batch.
            state = state.at(schedule.cursor_after(self._entered_at, self._trained_batches - self._first_batch))
        self._progress = _next_epoch(Progress(state, counters(trainer).total_batches), schedule)

    def _commit(self) -> None:
        """Move past the batches fetched so far, if an optimiser has stepped since the last move."""
        step = self.trainer.global_step
        schedule = self._running
        if schedule is None or self._progress is None or (step == self._global_step and not self._has_stepped):
            return
        used = batches_used(self.trainer)
        cursor = schedule.cursor_after(self._entered_at, used - self._first_batch)
        if used_last_batch(self.trainer):  # limit_train_batches may end the epoch early
            cursor = schedule.plan.at_end(cursor)
        total_batches = self._progress.total_batches + used - self._committed_batches
        self._progress = Progress(self._progress.state.at(cursor), total_batches)
        self._global_step = step
        self._committed_batches = used
        self._has_stepped = False

    def _note_validation(self, state: str) -> None:
        if self._running is None or self._progress is None:
            return
        if (in_window := batches_used(self.trainer) - self._committed_batches) <= 0:
            self._progress = replace(self._progress, validation=state)
        elif state == "done":  # one that was interrupted comes round again when the window is replayed
            self._progress = replace(self._progress, validated_batches=in_window)

    def _stop(self) -> Progress | None:
        """Fix the position, before Lightning clears the counters that it is read from."""
        progress = self.progress()
        self._running = None
        return progress

    def _after_reload(self, progress: Progress, loaders: list[PartitionedLoader]) -> Cursor:
        cursor = progress.state.cursor
        schedule = self._schedule_of(loaders)
        if len(loaders) != len(self._last_loaders):
            return Cursor(cursor.epoch, 0)
        states = [place.state for place in progress.places()]
        cursors = list(map(self._reloaded, states, self._last_loaders, loaders))
        if isinstance(schedule, Schedule):
            return cursors[0]
        return schedule.state_from(list(map(SavedState.at, states, cursors)), cursor).cursor

    def _reloaded(self, state: SavedState, old: PartitionedLoader, new: PartitionedLoader) -> Cursor:
        if new is old:
            return state.cursor
        # All ranks keep their readers or none does, because a new feed begins by comparing the ranks.
        same = all(self.team.gather(new._reads_the_same_as(old)))
        new._replace(old, keep_readers=same)
        return state.cursor if same else cursor_after_reload(state, new.sampler.plan, new.sampler.ledger)

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _loaders(self) -> list[PartitionedLoader]:
        """Return the training loaders, if all are ours."""
        loaders = flatten(self.trainer.train_dataloader)
        return loaders if all(isinstance(loader, PartitionedLoader) for loader in loaders) else []

    def _schedule_of(self, loaders: Sequence[PartitionedLoader]) -> Schedule | Lockstep:
        if len(loaders) == 1:
            return loaders[0].sampler
        return Lockstep(loaders, partial(epoch_length, combined_loader_of(self.trainer.fit_loop)))

    def _enter_epoch(self, epoch: int, counted: Counters) -> None:
        set_epoch_counters(self.trainer, epoch, started=counted.epochs_started > epoch)

    def _adapted(self, saved: Progress, schedule: Schedule | Lockstep, on_data_change: OnDataChange) -> Progress:
        """Return where to go on with the present data and batch size."""
        cursor = schedule.cursor_from(saved.state, on_data_change)
        progress = replace(saved, state=schedule.saved_state(cursor))
        if not cursor.ended and self._batches_before(cursor, schedule) < self.trainer.num_training_batches:
            return progress
        if not saved.state.epoch_finished:  # what was left is less than the new batch, so no last batch will come
            schedule.plan.report_tail(cursor, schedule.ledger)
            step_epoch_schedulers(self.trainer, on_plateau=False)
        elif self.loaded or saved.validation != "not started":  # else the checkpoint does not say how far it was
            return progress  # the epoch's validation and end hooks are still to come
        return _next_epoch(progress, schedule)

    def _progress_from(self, counted: Counters, schedule: Schedule | Lockstep) -> Progress:
        """Return the nearest position to Lightning's counters, when nothing else is known."""
        cursor = Cursor(counted.epochs_ended, 0)
        batches = counted.epoch_batches if counted.epochs_started > counted.epochs_ended else 0
        has_ended = batches >= self.trainer.num_training_batches
        replayed = 0 if has_ended else batches % self.trainer.accumulate_grad_batches
        batches -= replayed
        if isinstance(schedule, Lockstep):
            state = schedule.state_from(self.saved_states, cursor._replace(position=batches))
        else:
            state = schedule.saved_state((not has_ended and schedule.plan.cursor_at(cursor, batches)) or cursor)
        if has_ended:
            state = state.at(schedule.plan.at_end(state.cursor))
        if self._from_foreign_checkpoint and len(self.saved_states) < 2:
            under_way = batches and not has_ended
            caveat = ", in a new order, so the rest of this epoch may repeat or miss samples" if under_way else ""
            warn(
                "This checkpoint holds no data position from lightning_distpart. Training goes on from its epoch and "
                f"step{caveat}. Checkpoints saved from now on resume exactly.",
                rank=self.trainer.global_rank,
            )
        return Progress(state, counted.total_batches - replayed)

    def _batches_before(self, cursor: Cursor, schedule: Schedule | Lockstep) -> int:
        """Return the batch index that leaves Lightning just the steps that remain, whatever the earlier batch size."""
        batches = self.trainer.num_training_batches
        length = schedule.plan.length()
        if length is None or batches < length:
            return int(min(schedule.plan.steps_taken(cursor), batches))
        return max(length - (schedule.plan.steps_left(cursor) or 0), 0)


class TrackedFeature(Feature):
    """A feature that goes by the position. The run must have its tracker."""

    order = Order.RESUME

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tracker = run.require(ProgressTracker)


@dataclass
class _Laps(Relay):
    """Lightning does not know which of several loaders had run out before a resume."""

    _reads: Reads

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        note_laps(self._reads.combined, [loader.sampler.lap > 0 for loader in self._reads.loaders])
        return fetch()


class _DeepSpeedWindow(TrackedFeature):
    """Tells DeepSpeed's engine whether an update follows each batch.

    Left alone, it counts batches from the start of the fit, across epochs, while Lightning counts from the start of
    each. A checkpoint would then fall inside its window, and a resume would lose the gradients gathered so far.
    """

    def around_training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        tracker = self._tracker
        set_boundary = getattr(trainer.model, "set_gradient_accumulation_boundary", None)
        if set_boundary and tracker._running is not None and trainer.accumulate_grad_batches > 1:
            tracker.ends_epoch = used_last_batch(trainer)
            set_boundary(tracker.ends_epoch or ends_window(trainer))
        return step(*args, **kwargs)


def repeat_epoch_start(trainer: Trainer) -> None:
    """Have those of Lightning's own callbacks start the epoch for which that does no harm a second time."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, _SAFE_TO_REPEAT):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def _next_epoch(progress: Progress, schedule: Schedule | Lockstep) -> Progress:
    cursor = schedule.start_of(progress.state.cursor.epoch + 1, progress.state.cursor)
    return Progress(progress.state.at(cursor), progress.total_batches)
