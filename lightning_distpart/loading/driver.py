"""Who iterates a loader."""

import math
from typing import Literal

from lightning_distpart.loading import running
from lightning_distpart.runtime.empty_batches import LARGER_BATCHES
from lightning_distpart.runtime.schedule import Schedule

Purpose = Literal["run", "peek", "too early"]
"""Why a pass is begun: to train or evaluate, to look at the data, or by a Trainer that has yet to set the position."""


class Driver:
    """The user's own loop, in which every pass counts. A Trainer brings a subclass."""

    counts_epochs = False
    """Whether it sets every epoch, so that a second pass before the next is part of the same one."""
    exact_means = False
    """Whether each rank's logged mean is weighted by its count."""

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

    def skip_step(self, schedule: Schedule) -> float:
        """See `OnSkip`. Nothing here can tell whether a Trainer that has only the loader syncs in each step."""
        if running.trainer_is_reading() and not (
            schedule.plan.context.idle_ranks or schedule.plan.layout().world_size == 1
        ):
            raise RuntimeError(
                f"No sample in a batch of rank {schedule.plan.layout().rank} can be read, and skipping the step could "
                f"hang the other ranks. {LARGER_BATCHES} Or give the Trainer a PartitionedDataModule."
            )
        return math.inf

    def after_positioning(self) -> "Driver":
        """Return who drives the loader once its epoch or its state has been set by hand."""
        return self

    def after_whole_peek(self, schedule: Schedule) -> None:
        """Note that a peek was read to its end."""
