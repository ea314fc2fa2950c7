"""Who iterates a loader: the user's own loop, in which every pass counts, or a Trainer."""

import math
from contextvars import ContextVar
from typing import Literal

from lightning_distpart.core.empty_batches import LARGER_BATCHES
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.distributed.ranks import require_divisible

Purpose = Literal["run", "peek", "too early"]
"""Why a pass is begun: to train or evaluate, to look at the data, or by a Trainer that has yet to set the position."""

trainer_is_reading = ContextVar("trainer_is_reading", default=False)
"""Whether a Trainer's own loop is asking for a batch in this thread. The Trainer's run sets it around each fetch."""


class Driver:
    """The user's own loop, in which every pass counts. A Trainer brings a subclass."""

    is_trainer = False
    """A Trainer sets every epoch, so a second pass before the next is part of the same one. It also takes the batches
    of all of a rank's virtual devices as one step."""

    def purpose(self) -> Purpose:
        """Return why the pass that begins now is taken."""
        return "run"

    def require_turns(self, schedule: Schedule) -> None:
        """Refuse to give several virtual devices' batches to a Trainer that would take an optimiser step for each."""
        devices = schedule.plan.devices()
        if trainer_is_reading.get() and devices.stop > devices.step:
            raise ValueError(
                "A Trainer that is given only the loader does not accumulate over its virtual_devices. Give it a "
                "PartitionedDataModule(virtual_devices=...), or use PartitionedDDPStrategy(virtual_devices=...)."
            )
        require_divisible(devices.stop, devices.step)

    def skip_step(self, schedule: Schedule) -> float:
        """See `OnSkip`. Nothing here can tell whether a Trainer that has only the loader syncs in each step."""
        layout = schedule.plan.layout()
        if trainer_is_reading.get() and layout.world_size > 1 and not schedule.plan.context.idle_ranks:
            raise RuntimeError(
                f"No sample in a batch of rank {layout.rank} can be read, and skipping the step could "
                f"hang the other ranks. {LARGER_BATCHES} Or give the Trainer a PartitionedDataModule."
            )
        return math.inf

    def after_positioning(self) -> "Driver":
        """Return who drives the loader once its epoch or its state has been set by hand."""
        return self
