"""How a plan reads its steps, for every source but a user's own DataLoader.

A plan opens a *feed*, which lives in the training process and gives one step at a time. The feed sends requests to
readers in the workers (`workers/pool.py`). `FeedPlan.run` is the loop that turns its steps into a loader's batches.
"""

from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Batch, Plan, Runtime
from lightning_distpart.core.state import Cursor, Location
from lightning_distpart.data.copies import detached
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.order.steps import Layout, Padding
from lightning_distpart.workers.fetch import Collate, SeedSamples, ToldEpoch
from lightning_distpart.workers.pool import Job, Pool, Server
from lightning_distpart.workers.processes import IdlePool, pinner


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
    job: Hashable
    """The key of the source's job in the pool."""
    pads: Padding
    """Which samples a short last step repeats."""
    may_be_empty: bool
    """Whether an epoch without any batch is skipped, and not refused."""
    idle_ranks: bool
    """Whether a rank may go without any batch, as in prediction."""
    devices: range | None
    """With virtual devices, those that this rank stands for. ``layout`` is that of the first."""
    max_bad_samples: int
    is_virtual: bool
    """Not so if ``devices`` are real ranks, which `preview` runs in one process."""
    in_shared_batches: bool
    """Whether the samples are mixed with other tasks' in a batch. Readers then give them uncollated."""
    seeded_apart: bool = False
    """Whether each rank's presplit stream gets global generators of its own."""
    open_shards: int = 1
    """How many a reader takes turns with."""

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


class AgreeingFeed(ABC):
    """A feed whose ranks must agree on each step, in case one of them has run out or failed.

    The agreement travels in the background. After `look_ahead` it does so while the model trains on the step before.
    """

    _started: Any = None

    @abstractmethod
    def _start_step(self) -> Any:
        """Make this rank's part of the next step, and begin to agree on it. Return what `_finish_step` needs.

        That must not refer to the feed. A cycle would keep the workers of an abandoned pass alive.
        """

    @abstractmethod
    def _finish_step(self, started: Any) -> Step | None:
        """Wait for the other ranks, and return the step."""

    def look_ahead(self) -> None:
        """Start the next step, unless that has been done. All ranks call it together."""
        self._started = self._started or self._start_step()

    def take(self) -> Step | None:
        started = self._started or self._start_step()
        self._started = None
        return self._finish_step(started)


class LazyLocation(UserDict[str, Any]):
    """A location that is worked out only if a checkpoint asks for it."""

    def __init__(self, describe: Callable[[], dict[str, Any]]) -> None:
        self._describe = describe

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._describe()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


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

    def can_look_ahead(self) -> bool:
        """Whether its feed has a ``look_ahead`` method, and its data may be read a step before it is needed."""
        return False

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
        return (self.facts.size or 0) / self.layout().global_batch_size

    def settings(self) -> ReadSettings:
        context = self.context
        return ReadSettings(
            layout=self.layout(),
            seed=context.seed,
            training=context.training,
            drop_last=context.drop_last,
            workers=max(context.workers, 1),
            endless=self.runs_on,
            job=context.task,
            pads=context.pads,
            may_be_empty=context.may_be_empty,
            idle_ranks=context.idle_ranks,
            devices=None if self._placement.virtual_devices is None else self.devices(),
            max_bad_samples=context.max_bad_samples,
            is_virtual=self.is_virtual,
            in_shared_batches=context.in_shared_batches,
        )

    def run(self, start: Cursor, runtime: Runtime) -> Iterator[tuple[Batch, Sequence[Any], Cursor]]:
        self.prepare()
        left = self.steps_left(start)
        if left == 0:
            return
        options = runtime.options
        workers = runtime.workers
        # Readers that an epoch leaves mid-stream are kept, or the next epoch would have to read its way back.
        keeps_pool = options.persistent_workers or self.runs_on
        # Unseeded samples in this process draw from the model's generators, so their place among its draws matters.
        may_be_early = options.num_workers or options.seed_samples is not False
        looks_ahead = self.context.training and may_be_early and self.can_look_ahead() and not self.team().is_alone
        pool, feed = self._start(start, runtime)
        pin = pinner(options)
        cursor = start
        for count, (parts, location) in enumerate(iter(feed.take, None), 1):
            is_last = count == left
            if options.steps_ahead:
                feed.prefetch()
            if is_last and not self.runs_on:
                self.finish(feed, runtime.ledger)
            if pool.notes or is_last:
                self._hear(pool, runtime.ledger, is_last=is_last)
            if looks_ahead and not is_last:
                if not options.num_workers:  # a collate_fn may write the next batch into the same buffer
                    parts = [(detached(batch), ids) for batch, ids in parts]
                feed.look_ahead()
            if keeps_pool:
                workers.idle = IdlePool(pool, feed if self.runs_on else None, location)
            for turn, (batch, ids) in enumerate(parts, 1):
                if turn == len(parts):
                    cursor = Cursor(start.epoch, start.position + count, location, is_last)
                yield pin(batch) if pin else batch, ids, cursor
            if is_last:
                return
            workers.idle = None  # an error must not leave a broken pool behind
        self._hear(pool, runtime.ledger, is_last=True)
        if left is not None:
            self.report_early_end(runtime.ledger)
        if keeps_pool:
            workers.idle = IdlePool(pool, None, None)

    def _hear(self, pool: Pool, ledger: Ledger, *, is_last: bool) -> None:
        """Pass on what the readers have said beside their batches."""
        notes = pool.notes
        pool.notes = []
        ledger.hear(notes)
        if is_last:
            ledger.report_shortfalls()

    def _start(self, start: Cursor, runtime: Runtime) -> tuple[Pool, Any]:
        """Return the pool and the feed for an epoch: those of the epoch before, as far as they fit."""
        options = runtime.options
        pool, last, location = runtime.workers.idle or (None, None, None)
        runtime.workers.idle = None
        if pool is None:
            server = Server(self.source.dataset, self.jobs(options.collate, options.seed_samples))
            pool = runtime.workers.new_pool(server, options, as_only_one=self.hides_workers)
        services = Services(pool, self.team(), runtime.ledger)
        if last is not None and location is start.location:
            feed = self.reopen(start, services, last)
        else:
            pool.forget_waiting_calls()
            pool.notes.clear()  # of a step that was made ahead, and never taken
            feed = self.open(start, services)
        if feed is not last:
            for _ in range(options.steps_ahead):
                feed.prefetch()
        return pool, feed
