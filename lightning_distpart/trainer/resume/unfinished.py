"""Doing once, after a resume, what the unbroken run did between the save and its next batch.

That may be the saves of other checkpoint callbacks, a validation, and the step of a ``ReduceLROnPlateau``. A checkpoint
says at which of three hooks the run was, and how many checkpoint callbacks had had that hook. It also holds the metrics
that those go by. An epoch's end hooks need no record, since the position stays in the epoch until they begin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.state import callbacks_of, inside_hook, last_saved_step, set_last_saved_step
from lightning_distpart.trainer.internals.totals import latest_metrics
from lightning_distpart.trainer.internals.training import (
    allow_plateau_step,
    counters,
    in_previous_epoch,
    run_due_validation,
    skip_due_validation,
    step_epoch_schedulers,
    trained_whole_epoch,
)
from lightning_distpart.trainer.namespaces import in_each
from lightning_distpart.trainer.resume.tracker import TrackedFeature
from lightning_distpart.trainer.resume.window import WindowStart

_BATCH_END = "on_train_batch_end"
_VALIDATION_END = "on_validation_end"
_EPOCH_END = "on_train_epoch_end"


class Unfinished(TrackedFeature):
    _hook: str | None = None
    """The latest of the three, until all that follows it has been done."""
    _served = 0
    _has_more = False
    """Whether more than those callbacks follows: a validation that may be due, or schedulers that wait for a metric."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._window = WindowStart(run)
        self._savers: list[Any] = []
        self._postponed: list[Callable[[], None]] = []

    def on_train_start(self, trainer: Any, _: object) -> None:
        if not self._tracker.has_loader() or self._savers:
            return
        self._savers = [one for one in callbacks_of(trainer) if isinstance(one, in_each("callbacks.Checkpoint"))]
        for saver in self._savers:
            self.run.wrap(saver, _BATCH_END, self._postpone)
            self.run.wrap(saver, _VALIDATION_END, self._serve)
            self.run.wrap(saver, _EPOCH_END, self._serve)
        loaded = self._tracker.loaded
        for name, value in loaded.pop("metrics", {}).items():
            latest_metrics(trainer).setdefault(name, value.to(trainer.strategy.root_device))
        self._hook, self._served, self._has_more = loaded.pop("unfinished", (None, 0, False))
        # A ModelCheckpoint saves only once in a step, and does not keep in its own state that it has.
        for saver, step in zip(self._savers, loaded.pop("saved steps", ()), strict=False):
            set_last_saved_step(saver, step)
        self._tracker.extras |= {
            "unfinished": lambda: (self._hook, self._served, self._has_more),
            "saved steps": self._saved_steps,
            "metrics": self._metrics,
        }

    def on_train_epoch_start(self, trainer: Any, _: object) -> None:
        if self._hook == _EPOCH_END:
            with in_previous_epoch(trainer):
                self._serve_the_rest()
                if self._has_more:
                    step_epoch_schedulers(trainer, on_plateau=True)
            self._hook = None

    def around_epoch_start(self, start: Callable[[object], None], fetcher: object) -> None:
        batches = counters(self.trainer).epoch_batches
        if self._hook is not None:
            self._serve_the_rest(*((None, None, batches - 1) if self._hook == _BATCH_END else ()))
            if self._has_more and batches:
                if self._hook == _VALIDATION_END:
                    skip_due_validation(self.trainer)
                run_due_validation(self.trainer)
        self._hook = None
        start(fetcher)

    def on_train_batch_end(self, *_: Any) -> None:
        self._begin(_BATCH_END, has_more=self._tracker.is_at_position())

    def around_batch_end(self, end: Callable[[], None]) -> None:
        self._serve_postponed()
        end()

    def on_validation_end(self, *_: Any) -> None:
        self._begin(self._hook and _VALIDATION_END, has_more=self._has_more)

    def around_due_validation(self, finish: Callable[..., None], *args: Any) -> None:
        finish(*args)
        self._hook = None

    around_epoch_end = around_due_validation

    def on_train_epoch_end(self, trainer: Any, _: object) -> None:
        self._begin(_EPOCH_END if self._tracker.has_left_epoch() else None, has_more=trained_whole_epoch(trainer))

    def around_pass_end(self, sync: Callable[[], None]) -> None:
        sync()
        if self.trainer.training:
            allow_plateau_step(self.trainer)

    def _saved_steps(self) -> list[int]:
        steps = list(map(last_saved_step, self._savers))
        if self._window.are_together and 0 < self._served <= len(steps):  # the one that is saving now
            steps[self._served - 1] = self.trainer.global_step
        return steps

    def _metrics(self) -> dict[str, torch.Tensor]:
        return {name: one.cpu() for name, one in latest_metrics(self.trainer).items() if isinstance(one, torch.Tensor)}

    def _begin(self, hook: str | None, *, has_more: bool) -> None:
        self._hook = hook
        self._has_more = has_more
        self._served = 0

    def _postpone(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The model's own hook could not be repeated without its batch, so it goes before the save."""
        self._postponed.append(partial(self._serve, hook, *args, **kwargs))

    def _serve(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._served += 1
        self._window.are_together = True
        try:
            hook(*args, **kwargs)
        finally:
            self._window.are_together = False

    def _serve_the_rest(self, *args: Any) -> None:
        assert self._hook is not None
        for saver in self._savers[self._served :]:
            getattr(saver, self._hook)(self.trainer, self.model, *args)
        self._serve_postponed()

    def _serve_postponed(self) -> None:
        while self._postponed:
            with inside_hook(self.trainer, _BATCH_END):
                self._postponed.pop(0)()
