"""Telling a Trainer's own pass over a loader from a look at the data."""

from collections.abc import Callable

from lightning.pytorch import Trainer

from lightning_distpart.loading.driver import Driver, Purpose
from lightning_distpart.trainer import internals


class TrainerDriver(Driver):
    """Lets one rank read a loader by itself in a hook, or an evaluation loader after the run."""

    def __init__(
        self, trainer: Trainer, mode: str, *, exact_means: bool = False, too_early: Callable[[], bool] = bool
    ) -> None:
        self._trainer, self._mode, self._too_early = trainer, mode, too_early
        self.exact_means = exact_means

    def purpose(self) -> Purpose:
        if internals.in_users_hook(self._trainer) if internals.is_running(self._trainer) else self._mode == "eval":
            return "peek"
        return "too early" if self._too_early() else "run"
