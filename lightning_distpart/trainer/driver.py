"""Telling a Trainer's own pass over a loader from a look at the data."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from lightning_distpart.loading.driver import Driver, Purpose
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.trainer import internals


class TrainerDriver(Driver):
    """Only the Trainer's own passes count. In any hook, and after the run, one rank may read the loader by itself."""

    def __init__(self, trainer: Trainer, *, exact_means: bool = False, too_early: Callable[[], bool] = bool) -> None:
        self._trainer, self._too_early, self.exact_means = trainer, too_early, exact_means

    def purpose(self) -> Purpose:
        reader = internals.who_reads()
        # During a run, a reader that is neither is a thread that the Trainer has started.
        if reader == "hook" or (reader is None and not internals.is_running(self._trainer)):
            return "peek"
        return "too early" if self._too_early() else "run"

    def after_positioning(self) -> Driver:
        return self if internals.is_running(self._trainer) else Driver()

    def after_whole_peek(self, schedule: Schedule) -> None:
        if schedule.training and not internals.is_running(self._trainer):
            schedule.ledger.say(
                "This loader belongs to a Trainer, so iterating it only shows an epoch, and moves nothing. To train "
                "with it in a loop of your own, call loader.set_epoch(epoch) on every rank first.",
                rank=schedule.plan.layout().rank,
            )
