"""Putting off SIGTERM and SLURM's requeue signal until all ranks are at the end of the same step.

Lightning's handlers save and make collectives at once, wherever each rank happens to be. Here a handler only takes
note. The ranks choose one of the *stops* that they all pass, which are the ends of optimiser steps and of evaluation
batches, and there each calls Lightning's handler.
"""

import signal
from collections.abc import Callable
from typing import Any

from lightning_distpart.distributed.meeting import Meeting
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import steps_of_loaders
from lightning_distpart.trainer.internals.state import lightnings_signal_handlers, raise_if_terminated
from lightning_distpart.trainer.internals.training import ends_window
from lightning_distpart.trainer.loaders import stage_loaders


class DeferredSignals(Feature):
    order = Order.SIGNALS
    _steps = _evaluation_batches = 0
    """Together they name the last stop."""
    _meeting: Meeting | None = None
    """The Tuner runs its trials before the loops begin, and they have no stops."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._received: set[int] = set()
        self._common_batches: dict[int, float] = {}
        """For each evaluation loader, how many batches all ranks are sure to take."""

    def around_loops(self, run_loops: Callable[[], Any]) -> Any:
        self._meeting = Meeting(self.team)
        self._handlers = lightnings_signal_handlers()
        for number in self._handlers:  # until Lightning's teardown, so that a second signal spoils no checkpoint
            signal.signal(number, self._take_note)
        results = run_loops()
        self._handle()  # those that came too late for a stop
        return results

    def around_training_batch(self, advance: Callable[..., None], *args: Any) -> None:
        advance(*args)
        if ends_window(self.trainer):
            self._steps += 1
            self._evaluation_batches = 0
            self._pass_stop()

    def on_validation_start(self, trainer: Any, _: object) -> None:
        own = [
            0 if trainer.sanity_checking or getattr(loader, "max_bad_samples", 0) or not length_of(loader) else steps
            for loader, steps in zip(stage_loaders(trainer), steps_of_loaders(trainer), strict=True)
        ]
        self._common_batches = dict(enumerate(map(min, zip(*self.team.gather(own), strict=True))))

    on_test_start = on_validation_start

    def around_evaluation_step(
        self, step: Callable[..., None], batch: Any, index: int, loader: int, *args: Any
    ) -> None:
        step(batch, index, loader, *args)
        if index + 1 < self._common_batches.get(loader, 0):  # after its last, a rank may pad for the others' sake
            self._evaluation_batches += 1
            self._pass_stop()

    def _take_note(self, number: int, _: object) -> None:
        self._received.add(number)

    def _pass_stop(self) -> None:
        if self._meeting and self._meeting.is_at((self._steps, self._evaluation_batches), wanted=bool(self._received)):
            self._handle()

    def _handle(self) -> None:
        numbers = set().union(*self.team.gather(set(self._received)))
        if numbers:
            self.run.tell("on_signal")
        for number in sorted(numbers & self._handlers.keys()):
            self._handlers[number](number, None)
        self._received -= numbers
        raise_if_terminated(self.trainer)
