"""Plans whose place in the data is more than a count of samples. They are read step by step, through a feed."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from lightning_distpart.order.steps import Layout, Padding
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.fetch import Collate, SeedSamples, ToldEpoch
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Batch, Plan, Runtime
from lightning_distpart.runtime.pool import Job, Pool, Server
from lightning_distpart.runtime.state import Cursor, Location
from lightning_distpart.runtime.workers import IdlePool, pinner


@dataclass(frozen=True)
class ReadSettings:
    """How a source is to be read. Each worker gets a copy."""

    layout: Layout
    seed: int
    training: bool
    drop_last: bool
    workers: int
    """At least 1: without workers, the training process reads."""
    endless: bool
    """Whether a pass that ends is followed at once by the next."""
    job: Hashable = None
    """The key of the source's job in the pool."""
    pads: Padding = Padding.NONE
    may_be_empty: bool = False
    idle_ranks: bool = False
    """These three as in `Context`."""
    seeded_apart: bool = False
    """Whether each rank's presplit stream gets global generators of its own."""
    devices: range | None = None
    """With virtual devices, those that this rank stands for. ``layout`` is that of the first."""
    max_bad_samples: int = 0
    stands_for_real: bool = False
    """As in `Placement`."""
    in_shared_batches: bool = False
    """As in `Context`. Readers then give their samples uncollated."""
    open_shards: int = 1
    """How many a reader takes turns with."""

    @property
    def is_virtual(self) -> bool:
        return self.devices is not None and not self.stands_for_real

    def of_devices(self) -> list["ReadSettings"]:
        """Return the settings of each virtual device, or just these."""
        if self.devices is None:
            return [self]
        return [replace(self, layout=replace(self.layout, rank=device)) for device in self.devices]


class Services(NamedTuple):
    """What a feed works with."""

    pool: Pool
    team: Team
    ledger: Ledger


class Step(NamedTuple):
    """One rank's part of a step."""

    parts: Sequence[tuple[Batch, Sequence[Any]]]
    """A batch and its ids: one, or one for each of its virtual devices."""
    location: Location
    """Where all ranks are after this step."""


class Feed(Protocol):
    """Lives in the training process. It asks the workers for steps, and agrees on each with the other ranks."""

    def prefetch(self) -> None:
        """Ask the workers for one more step."""

    def take(self) -> Step | None:
        """Return the next step, or None at the end. All ranks call it together, and get the same outcome."""


class LazyLocation(Mapping[str, Any]):
    """A location that is worked out only if a checkpoint asks for it."""

    def __init__(self, describe: Callable[[], dict[str, Any]]) -> None:
        self._describe = describe

    @cached_property
    def _values(self) -> dict[str, Any]:
        return self._describe()

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._values,)


class StepPlan(Plan):
    """Its cursor counts an epoch's steps, and says whether the epoch has ended."""

    def steps_taken(self, cursor: Cursor) -> int:
        return cursor.position

    def at_end(self, cursor: Cursor) -> Cursor:
        return cursor._replace(ended=True)

    def is_end(self, cursor: Cursor) -> bool:
        return cursor.ended


class FeedPlan(StepPlan):
    """Its cursor carries the location that the feed gave after the last step."""

    hides_workers = False
    """Whether the user's ``worker_init_fn`` is shown one worker alone."""

    @abstractmethod
    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        """Return the user's objects that the workers need."""

    @abstractmethod
    def open(self, cursor: Cursor, services: Services) -> Feed: ...

    def reopen(self, cursor: Cursor, services: Services, last: Feed) -> Feed:
        """Return the feed of an epoch that begins just where the last one's feed has stopped."""
        return last

    def require_unchanged_data(self) -> None:
        """Refuse data that has changed since the source was made."""

    def report_risks(self, ledger: Ledger) -> None:
        """Warn of what cannot be checked for this data."""

    def finish(self, feed: Feed, ledger: Ledger) -> None:
        """Called with the last step of a known length in hand, because Lightning asks for no more after it."""
        if self.context.training:
            feed.take()  # so that it reports its tail

    def report_early_end(self, ledger: Ledger) -> None:
        """Say that the feed has ended before the epoch's length."""

    def new_told(self) -> ToldEpoch:
        return ToldEpoch(fixed=self.context.peek)

    def steps_for_a_pass(self) -> float:
        return (self.source._facts().size or 0) / self.layout().global_batch_size

    def settings(self) -> ReadSettings:
        context, workers = self.context, max(self.context.workers, 1)
        return ReadSettings(
            self.layout(),
            context.seed,
            context.training,
            context.drop_last,
            workers,
            self.runs_on,
            context.task,
            pads=context.pads,
            may_be_empty=context.may_be_empty,
            idle_ranks=context.idle_ranks,
            devices=None if self._placement.virtual_devices is None else self.devices(),
            max_bad_samples=context.max_bad_samples,
            stands_for_real=self._placement.stands_for_real,
            in_shared_batches=context.in_shared_batches,
        )

    def run(self, start: Cursor, runtime: Runtime) -> Iterator[tuple[Batch, Sequence[Any], Cursor]]:
        self.prepare()
        left, runs_on, workers = self.steps_left(start), self.runs_on, runtime.workers
        if left == 0:
            return
        # Readers that an epoch leaves mid-stream are kept, or the next epoch would have to read its way back.
        keeps_pool = runtime.options.persistent_workers or runs_on
        pool, feed = self._start(start, runtime)
        count, cursor, pin = 0, start, pinner(runtime.options)
        while count != left and (step := feed.take()) is not None:
            count += 1
            if runtime.options.steps_ahead:
                feed.prefetch()
            if count == left and not runs_on:
                self.finish(feed, runtime.ledger)
            if pool.notes:
                self._hear(pool, runtime.ledger)
            if count == left:
                runtime.ledger.report_shortfalls(rank=self._placement.real()[0])
            if keeps_pool:
                workers.idle = IdlePool(pool, feed if runs_on else None, step.location)
            *earlier, (batch, ids) = step.parts if pin is None else [(pin(one), ids) for one, ids in step.parts]
            for part in earlier:
                yield *part, cursor
            cursor = Cursor(start.epoch, start.position + count, step.location, count == left)
            yield batch, ids, cursor
            if count != left:
                workers.idle = None  # an error must not leave a broken pool behind
        if count != left:
            self._hear(pool, runtime.ledger)
            runtime.ledger.report_shortfalls(rank=self._placement.real()[0])
        if left is not None and count != left:
            self.report_early_end(runtime.ledger)
        if keeps_pool and count != left:
            workers.idle = IdlePool(pool, None, None)

    def _hear(self, pool: Pool, ledger: Ledger) -> None:
        notes, pool.notes = pool.notes, []
        ledger.hear(notes, rank=self._placement.real()[0])

    def _start(self, start: Cursor, runtime: Runtime) -> tuple[Pool, Feed]:
        options, idle = runtime.options, runtime.workers.idle
        runtime.workers.idle = None
        if idle is None:
            server = Server(self.source.dataset, self.jobs(options.collate, options.seed_samples))
            idle = IdlePool(runtime.workers.new_pool(server, options, as_only_one=self.hides_workers), None, None)
        services = Services(idle.pool, self.team(), runtime.ledger)
        if idle.feed is not None and idle.location is start.location:
            feed = self.reopen(start, services, idle.feed)
        else:
            idle.pool.forget_waiting_calls()
            feed = self.open(start, services)
        if feed is not idle.feed:
            for _ in range(options.steps_ahead):
                feed.prefetch()
        return idle.pool, feed
