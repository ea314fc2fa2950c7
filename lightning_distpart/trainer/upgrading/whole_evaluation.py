"""Evaluation data that plain DDP would give whole to every rank.

A project that is written for that need not sync what it logs, and splitting the data would give each rank another
value. A scheduler that follows such a value would even set the replicas apart. Whether it syncs shows only in the first
pass, which is usually the sanity check.
"""

import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.upgrading.choice import LeftAlone


class WholeEvaluation:
    """Has such loaders made again, and left alone, once a value is seen to be logged without a sync."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._split_stages: set[str] = set()
        self._unsynced: str | None = None
        internals.wrap_evaluation_runs(patches, trainer, self._run)

    def add(self, stage: str) -> None:
        """Note a loader that is about to be split, or raise `LeftAlone`."""
        if self._unsynced is not None:
            raise LeftAlone(f"{self._unsynced!r} is logged without sync_dist=True, so each rank needs all the data")
        self._split_stages.add(stage)

    def _run(self, run: Callable[[], Any]) -> Any:
        trainer, results = self._trainer, run()
        if internals.loader_prefix(trainer) not in self._split_stages or self._unsynced is not None:
            return results
        self._unsynced = next(filter(None, Team(trainer.world_size).gather(internals.unsynced_value(trainer))), None)
        if self._unsynced is not None and internals.entry_point(trainer) == "fit":
            internals.forget_validation_loaders(trainer)
        if self._unsynced is not None and trainer.is_global_zero and not trainer.sanity_checking:
            warnings.warn(
                f"{self._unsynced!r} is logged without sync_dist=True, so in this pass it covered one rank's share. "
                "Under plain DDP each rank would have had all of this data. Pass sync_dist=True for the value over "
                "all ranks.",
                PartitionWarning,
                stacklevel=2,
            )
        return results
