"""Telling a Trainer's own pass over a loader from a look at the data."""

import threading
from collections.abc import Callable

from lightning.pytorch import Trainer

from lightning_distpart.core.schedule import Schedule
from lightning_distpart.loading.driver import Driver, Purpose, trainer_is_reading
from lightning_distpart.trainer.internals.state import is_running


class TrainerDriver(Driver):
    """Only the Trainer's own passes count. In any hook, and after the run, one rank may read the loader by itself."""

    is_trainer = True

    def __init__(
        self,
        trainer: Trainer,
        *,
        direct: bool = False,
        too_early: Callable[[], bool] = bool,
        skip_step: Callable[[Schedule], float] | None = None,
    ) -> None:
        """``direct`` says that the Trainer iterates the loader itself, not through a wrapper.

        ``skip_step`` is given for evaluation, where the Trainer's collectives are guarded.
        """
        self._trainer = trainer
        self._direct = direct
        self._too_early = too_early
        self._skip_step = skip_step or super().skip_step
        self._thread = threading.get_ident()

    def purpose(self) -> Purpose:
        # A wrapper may read for the Trainer in a thread of its own.
        may_be_wrapper = not self._direct and threading.get_ident() != self._thread
        if not (trainer_is_reading.get() or (may_be_wrapper and is_running(self._trainer))):
            return "peek"
        return "too early" if self._too_early() else "run"

    def require_turns(self, schedule: Schedule) -> None:
        """Whoever has brought this driver takes them."""

    def skip_step(self, schedule: Schedule) -> float:
        return self._skip_step(schedule)

    def after_positioning(self) -> Driver:
        return self if is_running(self._trainer) else Driver()
