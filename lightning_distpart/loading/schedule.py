"""One rank's steps through a source, and how far it has come."""

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_distpart.arguments import whole_number
from lightning_distpart.errors import PartitionWarning
from lightning_distpart.loading.ranks import Placement
from lightning_distpart.loading.state import Bookmark, Cursor
from lightning_distpart.order.steps import Steps, evaluation_steps, training_steps
from lightning_distpart.sources.base import IndexedSource


class Schedule(DistributedSampler[int]):
    """The sampler of a `PartitionedLoader`. Being a `DistributedSampler` keeps Lightning from sharding it again."""

    def __init__(
        self, source: IndexedSource, placement: Placement, *, seed: int, training: bool, drop_last: bool, frozen: bool
    ) -> None:
        if not training:
            source._require_exact_evaluation()
        self.source, self.placement = source, placement
        self.seed, self.training, self.drop_last = seed, training, drop_last
        self.frozen = frozen
        """Whether every epoch has the first one's order, as ``overfit_batches`` asks."""
        self.start = Cursor(0, 0)
        """Where the next pass begins. A pass that is abandoned leaves it as it was."""
        self.reached = self.start
        self.epoch_was_set = self._just_restored = False
        self._epoch_offset = 0
        self.steps_from(0)

    def steps_from(self, position: int) -> Steps:
        layout, size = self.placement.layout(), self.source.num_samples
        if not self.training:
            if size < layout.world_size:
                raise ValueError(
                    f"Cannot evaluate {size} samples on {layout.world_size} devices without leaving one idle. "
                    f"Use at most {size} devices, or more samples."
                )
            return evaluation_steps(layout, size, start=position)
        if self.drop_last and size < layout.global_batch_size:
            raise ValueError(
                f"An epoch of {size} samples is smaller than one global batch of {layout.global_batch_size} "
                f"({layout.world_size} x {layout.batch_size}), so drop_last=True would drop all of it. "
                "Use a smaller batch size, or drop_last=False."
            )
        return training_steps(layout, size, start=position, drop_last=self.drop_last)

    def batches(self) -> Iterator[list[int]]:
        epoch, position = self.start
        order = self.source._order(self.seed, 0 if self.frozen else epoch) if self.training else None
        for positions in self.steps_from(position).blocks():
            yield from (order(positions.ravel()).reshape(positions.shape) if order else positions).tolist()

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return self.steps_from(0).num_samples

    def bookmark(self, cursor: Cursor) -> Bookmark:
        return Bookmark(cursor, self.seed, self.source._identity())

    def seek(self, cursor: Cursor) -> None:
        self.start = self.reached = cursor
        self._just_restored, self._epoch_offset = False, 0

    def restore(self, cursor: Cursor) -> None:
        self.seek(cursor)
        self._just_restored = True

    def go_to_epoch(self, epoch: int) -> None:
        """Start at ``epoch``. A restored position in that same epoch is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        self.epoch_was_set = True
        if epoch == self.start.epoch:
            self.reached = self.start
            return
        if self._just_restored and self.start.position and self.steps_from(self.start.position):
            warnings.warn(
                f"set_epoch({epoch}) discards the restored position, sample {self.start.position} of epoch "
                f"{self.start.epoch}. To go on from there, start your loop at loader.epoch.",
                PartitionWarning,
                stacklevel=3,
            )
        self.start = self.reached = Cursor(epoch, 0)
        self._just_restored = False

    def set_epoch(self, epoch: int) -> None:
        """Follow a framework's count of epochs. Fabric's starts from 0 again after a restore."""
        if self._just_restored:
            self._epoch_offset = max(self.start.epoch - epoch, 0)
        self.go_to_epoch(epoch + self._epoch_offset)

    def record(self, start: Cursor, position: int) -> None:
        """Note that the pass from ``start`` has handed out everything before ``position``."""
        self._just_restored = False
        if self.start == start:
            self.reached = Cursor(start.epoch, position)
            if position >= self.source.num_samples:
                self.start = Cursor(start.epoch + self.training, 0)

    def description(self) -> dict[str, Any]:
        """Return what all ranks must have in common."""
        layout = self.placement.layout()
        return {
            **self.source._identity(),
            "seed": self.seed,
            "batch size": layout.batch_size,
            "drop_last": self.drop_last and self.training,
        }


class ScheduledBatches:
    """The batch sampler of a `PartitionedLoader`. Lightning rebuilds it from these three attributes."""

    def __init__(self, sampler: Schedule, batch_size: int | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return len(self.sampler.steps_from(0))
