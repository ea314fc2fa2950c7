"""Telling a Trainer's own pass over a loader from a look at the data."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from lightning_distpart.loading.driver import Driver, Purpose
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.trainer import internals


class TrainerDriver(Driver):
    """Only the Trainer's own passes count. In any hook, and after the run, one rank may read the loader by itself."""

    counts_epochs = True

    def __init__(
        self,
        trainer: Trainer,
        *,
        direct: bool = False,
        exact_means: bool = False,
        too_early: Callable[[], bool] = bool,
        skip_step: Callable[[Schedule], float] | None = None,
    ) -> None:
        """``direct`` says that the Trainer iterates the loader itself, not through a wrapper."""
        self._trainer, self._direct, self._too_early, self.exact_means = trainer, direct, too_early, exact_means
        self._skip_step = skip_step or super().skip_step

    def purpose(self) -> Purpose:
        reader = internals.who_reads()
        # A wrapper may read for the Trainer in a thread of its own.
        may_be_wrapper = reader is None and not self._direct and internals.is_running(self._trainer)
        if reader != "fetcher" and not may_be_wrapper:
            return "peek"
        return "too early" if self._too_early() else "run"

    def require_accumulation(self) -> None:
        """Whoever has brought this driver sets it."""

    def skip_step(self, schedule: Schedule) -> float:
        return self._skip_step(schedule)

    def after_positioning(self) -> Driver:
        return self if internals.is_running(self._trainer) else Driver()

    def after_whole_peek(self, schedule: Schedule) -> None:
        if schedule.training and not internals.is_running(self._trainer):
            schedule.ledger.say(
                "This loader belongs to a Trainer, so iterating it only shows an epoch, and moves nothing. To train "
                "with it in a loop of your own, call loader.set_epoch(epoch) on every rank first.",
                rank=schedule.plan.layout().rank,
            )
