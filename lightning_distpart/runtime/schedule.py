"""One rank's steps through a source, and how far it has come."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_distpart.arguments import whole_number
from lightning_distpart.errors import PartitionWarning
from lightning_distpart.order.steps import Steps, checked_steps
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.state import Bookmark, Cursor, OnDataChange
from lightning_distpart.sources.base import IndexedSource, Source


class Schedule(DistributedSampler[int], ABC):
    """The sampler of a `PartitionedLoader`. Being a `DistributedSampler` keeps Lightning from sharding it again."""

    sizes_its_own_batches = False
    checks_when_made = True

    def __init__(
        self,
        source: Source,
        placement: Placement,
        *,
        seed: int,
        training: bool,
        drop_last: bool,
        frozen: bool,
        workers: int,
        task: str | int | None = None,
    ) -> None:
        if not training:
            source._require_exact_evaluation()
        self.source, self.given_placement, self.workers = source, placement, workers
        self.placement = (
            replace(placement, batch_size=1, global_batch_size=None) if self.sizes_its_own_batches else placement
        )
        self.task = task
        """Its name, if this is part of a mixture."""
        self.seed, self.training, self.drop_last = seed, training, drop_last
        self.frozen = frozen
        """Whether every epoch has the first one's order, as ``overfit_batches`` asks."""
        self.start = Cursor(0, 0)
        """Where the next pass begins. A pass that is abandoned leaves it as it was."""
        self.reached = self.start
        self.ledger = Ledger()
        self.epoch_was_set = self.means_are_exact = self._just_restored = False
        self._epoch_offset = 0
        if self.checks_when_made:
            self.length()

    @property
    def runs_on(self) -> bool:
        """Whether an epoch goes on in the data where the last one stopped."""
        return self.training and self.task is not None

    @abstractmethod
    def length(self) -> int | None:
        """Return a whole epoch's steps, if they are known. Data that cannot fill one step is refused here."""

    @abstractmethod
    def steps_left(self, cursor: Cursor) -> int | None: ...

    @abstractmethod
    def steps_taken(self, cursor: Cursor) -> int: ...

    @abstractmethod
    def cursor_after(self, start: Cursor, count: int) -> Cursor:
        """Return the place after ``count`` steps of the running pass."""

    @abstractmethod
    def at_end(self, cursor: Cursor) -> Cursor: ...

    @abstractmethod
    def is_end(self, cursor: Cursor) -> bool: ...

    @abstractmethod
    def near(self, epoch: int, steps: int) -> Cursor:
        """Return the best place to go on from when only a count of steps is known."""

    @abstractmethod
    def batches(self) -> Iterator[list[Any]]: ...

    @abstractmethod
    def why_uneven(self) -> str | None:
        """Return why ranks may take different numbers of evaluation steps, and the remedy, ending in "or sync"."""

    def start_of(self, epoch: int, after: Cursor) -> Cursor:
        return Cursor(epoch, 0)

    def report_tail(self, cursor: Cursor) -> None:
        """Say what the rest of the epoch leaves out or repeats, if that is known beforehand."""

    def __iter__(self) -> Iterator[int]:
        raise TypeError(f"A {type(self.source).__name__} has no indices to list. Iterate its loader.")

    def __len__(self) -> int:
        raise TypeError(f"A {type(self.source).__name__} has no number of indices.")

    def bookmark(self, cursor: Cursor) -> Bookmark:
        return Bookmark(cursor, self.seed, self.source._identity())

    def cursor_from(self, saved: Bookmark, on_data_change: OnDataChange) -> Cursor:
        cursor = saved.cursor_for(self.seed, self.source._identity(), on_data_change, runs_on=self.runs_on)
        self.steps_left(cursor)
        return cursor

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
        if self._just_restored and self.start.position and self.steps_left(self.start) != 0:
            warnings.warn(
                f"set_epoch({epoch}) discards the restored position, {self.steps_taken(self.start)} steps into epoch "
                f"{self.start.epoch}. To go on from there, start your loop at loader.epoch.",
                PartitionWarning,
                stacklevel=3,
            )
        self.start = self.reached = self.start_of(epoch, self.reached)
        self._just_restored = False

    def set_epoch(self, epoch: int) -> None:
        """Follow a framework's count of epochs. Fabric's starts from 0 again after a restore."""
        if self._just_restored:
            self._epoch_offset = max(self.start.epoch - epoch, 0)
        self.go_to_epoch(epoch + self._epoch_offset)

    def record(self, start: Cursor, reached: Cursor) -> None:
        """Note how far the pass from ``start`` has handed out batches."""
        self._just_restored = False
        if self.start is start:
            self.reached = reached
            if self.is_end(reached):
                self.start = self.start_of(start.epoch + self.training, reached)

    def description(self) -> dict[str, Any]:
        """Return what all ranks must have in common."""
        return {
            **self.source._agreement(),
            "seed": self.seed,
            "batch size": self.placement.layout().batch_size,
            "drop_last": self.drop_last and self.training,
        }


class IndexSchedule(Schedule):
    """Of a source whose epoch is a known number of positions."""

    source: IndexedSource
    _of_running_pass: tuple[Cursor, Steps] | None = None

    def steps_from(self, position: int) -> Steps:
        layout, size = self.placement.layout(), self.source.num_samples
        return checked_steps(layout, size, start=position, training=self.training, drop_last=self.drop_last)

    def length(self) -> int:
        return len(self.steps_from(0))

    def steps_left(self, cursor: Cursor) -> int:
        return len(self.steps_from(cursor.position))

    def steps_taken(self, cursor: Cursor) -> int:
        return -(-cursor.position // self.placement.layout().global_batch_size)

    def cursor_after(self, start: Cursor, count: int) -> Cursor:
        if self._of_running_pass is None or self._of_running_pass[0] is not start:
            self._of_running_pass = start, self.steps_from(start.position)
        return Cursor(start.epoch, self._of_running_pass[1].position_after(count))

    def at_end(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch, self.source.num_samples)

    def is_end(self, cursor: Cursor) -> bool:
        return cursor.position >= self.source.num_samples

    def near(self, epoch: int, steps: int) -> Cursor:
        return Cursor(epoch, steps * self.placement.layout().global_batch_size)

    def why_uneven(self) -> str | None:
        return self.steps_from(0).why_uneven()

    def report_tail(self, cursor: Cursor) -> None:
        steps = self.steps_from(cursor.position)
        layout = steps.layout
        if line := steps.tail_line():
            self.ledger.say(line, rank=layout.rank)
        elif not self.training and steps.size % layout.world_size and not self.means_are_exact:
            self.ledger.say(
                f"The {layout.world_size} ranks evaluate unequal shares of {steps.size} samples, so weight each "
                "rank's mean by its count. self.log(..., sync_dist=True) does that exactly only if the Trainer is "
                "given a PartitionedDataModule itself, not its loaders.",
                rank=layout.rank,
            )

    def batches(self) -> Iterator[list[int]]:
        epoch, position = self.start[:2]
        source, epoch = self.source, 0 if self.frozen else epoch
        order = source._order(self.seed, epoch) if self.training else source._evaluation_order(self.seed)
        for positions in self.steps_from(position).blocks():
            yield from (order(positions.ravel()).reshape(positions.shape) if order else positions).tolist()

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return self.steps_from(0).num_samples


class ScheduledBatches:
    """The batch sampler of a `PartitionedLoader`. Lightning rebuilds it from these three attributes."""

    def __init__(self, sampler: Schedule, batch_size: int | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        if (length := self.sampler.length()) is None:
            raise TypeError("A stream has no length. Give it steps_per_epoch, or give its shards' sizes.")
        return length
