"""Who iterates a loader."""

from typing import Literal

from lightning_distpart.loading import running
from lightning_distpart.runtime.schedule import Schedule

Purpose = Literal["run", "peek", "too early"]
"""Why a pass is begun: to train or evaluate, to look at the data, or by a Trainer that has yet to set the position."""


class Driver:
    """The user's own loop, in which every pass counts. A Trainer brings a subclass."""

    counts_epochs = False
    """Whether it sets every epoch, so that a second pass before the next is part of the same one."""
    exact_means = False
    """Whether each rank's logged mean is weighted by its count."""

    @property
    def reloads(self) -> bool:
        """Whether another loader may take this one's place between epochs."""
        return False

    def purpose(self) -> Purpose:
        """Return why the pass that begins now is taken."""
        return "run"

    def require_accumulation(self) -> None:
        """Refuse to give several virtual devices' batches to a Trainer that would take an optimiser step for each."""
        if running.trainer_is_reading():
            raise ValueError(
                "A Trainer that is given only the loader does not accumulate over its virtual_devices. Give it a "
                "PartitionedDataModule(virtual_devices=...), or use PartitionedDDPStrategy(virtual_devices=...)."
            )

    def after_positioning(self) -> "Driver":
        """Return who drives the loader once its epoch or its state has been set by hand."""
        return self

    def after_whole_peek(self, schedule: Schedule) -> None:
        """Note that a peek was read to its end."""
