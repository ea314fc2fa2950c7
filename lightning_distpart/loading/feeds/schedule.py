"""The schedule of a source that is read through a feed."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.loading.feeds.base import Feed, Services, Setting
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.runtime.workers import Job, Pool


class FeedSchedule(Schedule):
    """Its cursor counts an epoch's steps, and carries the location that the feed gave after the last of them."""

    parked = False
    """While set, a pass is empty. Lightning fetches ahead before the position has been restored."""
    is_peek: Callable[[], bool] | None = None
    """Tells a callback's look at the data, which other ranks may not take, from the Trainer's own pass."""
    stand_in_team: Team | None = None
    """For a preview, whose ranks are all in one process."""
    _idle: tuple[Feed, Pool, Any] | None = None
    _recent: tuple[tuple[int, Cursor], ...] = ()
    _ids: Any = None

    @abstractmethod
    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]: ...

    @abstractmethod
    def open_feed(self, cursor: Cursor, services: Services) -> Feed: ...

    @abstractmethod
    def repeats(self) -> bool:
        """Whether an epoch may hold one id several times."""

    def next_feed(self, cursor: Cursor, services: Services, last: Any) -> Feed:
        """Return the feed of an epoch that begins just where the last one's feed has stopped."""
        return last  # type: ignore[no-any-return]

    def steps_for_a_pass(self) -> float:
        return (self.source._known_size() or 0) / self.placement.layout().global_batch_size

    def has_true_ids(self) -> bool:
        """Whether different ids mean different samples, on any ranks."""
        return True

    def team(self) -> Team:
        return self.stand_in_team or Team(self.placement.layout().world_size)

    def setting(self) -> Setting:
        lanes = max(self.workers, 1)
        return Setting(
            self.placement.layout(), self.seed, self.training, self.drop_last, lanes, self.runs_on, self.task
        )

    def first_pass(self, cursor: Cursor) -> int:
        return cursor.epoch if self.training and not self.frozen else 0

    def set_epoch(self, epoch: int) -> None:
        # Only a Trainer's prefetch takes a step before the epoch is set, and only a DataModule holds that back.
        if self.training and epoch == self.start.epoch and self.reached is not self.start and self.length() is None:
            warnings.warn(
                "The Trainer fetches one batch ahead from this stream, so a mid-epoch resume would skip that batch. "
                "For an exact resume, give the stream to a PartitionedDataModule.",
                PartitionWarning,
                stacklevel=2,
            )
        super().set_epoch(epoch)

    def steps_taken(self, cursor: Cursor) -> int:
        return cursor.position

    def cursor_after(self, start: Cursor, count: int) -> Cursor:
        return dict(self._recent)[count] if count else start

    def at_end(self, cursor: Cursor) -> Cursor:
        return cursor._replace(ended=True)

    def is_end(self, cursor: Cursor) -> bool:
        return cursor.ended

    def start_of(self, epoch: int, after: Cursor) -> Cursor:
        carried = self.runs_on and not self.frozen and epoch > after.epoch
        return Cursor(epoch, 0, after.location if carried else None)

    def near(self, epoch: int, steps: int) -> Cursor:
        return Cursor(epoch, 0)

    def batches(self) -> Iterator[list[Any]]:
        """Yield the ids of the step that was just taken, for whoever watches the batch sampler."""
        while self._ids is not None:
            ids, self._ids = self._ids, None
            yield list(ids)
        raise TypeError(f"The batches of a {type(self.source).__name__} cannot be listed. Iterate its loader.")

    def run(self, pool: Pool, depth: int) -> Iterator[Any]:
        """Yield one epoch, with ``depth`` steps asked for ahead."""
        start = cursor = self.reached = self.start
        left, self._recent = self.steps_left(start), ()
        self.ledger.dropped = self.ledger.repeated = 0
        feed = None if left == 0 else self._feed_from(start, pool, depth)
        while feed is not None and not cursor.ended and (step := feed.take()) is not None:
            count, self._ids = cursor.position + 1 - start.position, step.ids
            cursor = Cursor(start.epoch, cursor.position + 1, step.location, ended=count == left)
            self._recent = (*self._recent[-1:], (count, cursor))  # Lightning is at most one batch behind
            self._idle = (feed, pool, step.location) if self.runs_on else None
            self.record(start, cursor)
            if depth:
                feed.prefetch()
            if cursor.ended and not self.runs_on and self.training:
                feed.take()  # so that it reports its tail, before Lightning stops asking
            yield step.batch
        self.record(start, self.at_end(cursor))
        self.reached = self.start

    def peek(self, pool: Pool) -> Iterator[Any]:
        """Yield this rank's batches of an epoch without the other ranks, and without moving."""
        start, left = self.start, self.steps_left(self.start)
        feed = self.open_feed(start, Services(pool, Team(1), Ledger(logged=self.ledger.logged)))
        for step in islice(iter(feed.take, None), left):
            yield step.batch

    def _feed_from(self, start: Cursor, pool: Pool, depth: int) -> Feed:
        idle, self._idle = self._idle, None
        last = idle[0] if idle is not None and idle[1] is pool and idle[2] is start.location else None
        services = Services(pool, self.team(), self.ledger)
        if last is None:
            pool.forget_waiting_calls()
        feed = self.open_feed(start, services) if last is None else self.next_feed(start, services, last)
        for _ in range(0 if feed is last else depth):
            feed.prefetch()
        return feed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None, "is_peek": None}
