"""Reading by index: the one way in which the batches of a map-style dataset get to the workers and back.

A plan lists its batches as `PlannedBatch` values. An `IndexFeed` gives each its seeds, and has the pool read it.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import chain, repeat, zip_longest
from typing import Any, NamedTuple

from lightning_distpart.core.feeds import Feed, FeedPlan, ReadSettings, Services, Step
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Batch
from lightning_distpart.core.state import Cursor, Location, read_count
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.sources.base import MapSource
from lightning_distpart.workers.fetch import Collate, Fetcher, Request, SeedSamples, ToldEpoch, step_key
from lightning_distpart.workers.pool import Call, Job, PendingCall, Reader
from lightning_distpart.workers.tolerance import Tolerance


class PlannedBatch(NamedTuple):
    """One rank's batch before it is read."""

    indices: list[int]
    seed_ids: Ints
    """What the samples are seeded by. None comes twice under one seed."""
    pass_number: int
    location: Location
    ids: list[int] | None = None
    """What names the samples on all ranks, if the indices do not."""
    beside: Any = None
    """What the choice of a substitute depends on. See `Tolerance`."""
    request: Request | None = None
    """The finished request, from a plan that works out the seeds itself."""


class IndexFeedPlan(FeedPlan):
    """A plan that lists its batches' indices, and leaves the reading to an `IndexFeed`."""

    source: MapSource

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        """Yield one device's batches from the cursor on. A subclass writes this, or else `open`."""
        raise NotImplementedError

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        job = Job(self.source.dataset, collate, seed_samples, self.new_told(), self.tolerance())
        return {self.context.task: job}

    def tolerance(self) -> Tolerance | None:
        return self.source._tolerance(self.context)

    def report_tail(self, cursor: Cursor, ledger: Ledger) -> None:
        if self.context.training:
            self.source._report_draws(self.context.seed, self.first_pass(cursor), ledger)

    def require_unchanged_data(self) -> None:
        self.source._require_unchanged_size()

    def open(self, cursor: Cursor, services: Services) -> Feed:
        self.require_unchanged_data()
        plans = zip(self.device_plans(), ledgers(services.ledger), strict=False)
        return IndexFeed(self.settings(), services, [plan.planned(cursor, ledger) for plan, ledger in plans])


class IndexFeed:
    """Sends planned batches to the workers in turn. The ranks' plans fit together, so they need no agreement.

    ``of_devices`` are the batches of each virtual device, or of this rank alone.
    """

    def __init__(self, settings: ReadSettings, services: Services, of_devices: list[Iterator[PlannedBatch]]) -> None:
        self._settings = settings
        self._pool = services.pool
        self._steps = zip_longest(*of_devices)  # only the first devices may have a batch in evaluation's last step
        self._ranks = [own.layout.rank for own in settings.of_devices()]
        self._key = derive_key(settings.seed, "train task" if settings.training else "eval task")
        self._pending: deque[list[tuple[PlannedBatch, PendingCall]]] = deque()
        self._started: set[int] = set()

    def prefetch(self) -> None:
        if (step := next(self._steps, None)) is not None:
            self._pending.append(
                [(one, self._ask(one, rank)) for one, rank in zip(step, self._ranks, strict=True) if one]
            )

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        step = self._pending.popleft()
        parts = [(self._pool.result(call)[0], planned.ids or planned.indices) for planned, call in step]
        return Step(parts, step[0][0].location)

    def _ask(self, planned: PlannedBatch, rank: int) -> PendingCall:
        worker = self._pool.next_worker()
        start = None if worker in self._started else partial(_reader, self._settings.training)
        self._started.add(worker)
        return self._pool.submit(
            worker, Call(self._settings.job, start, planned.request or self._request(planned, rank))
        )

    def _request(self, planned: PlannedBatch, rank: int) -> Request:
        settings = self._settings
        first = int(planned.seed_ids[0])
        batch_size = settings.layout.batch_size
        return Request(
            planned.indices,
            planned.pass_number,
            seeded_by=(self._key, planned.seed_ids),
            collate_key=derive_key(self._key, "collate", first, rank),
            step_key=step_key(settings.seed, 0, first - rank * batch_size, training=settings.training),
            batch_size=batch_size,
            names=planned.ids,
            task=settings.job,
            beside=planned.beside,
        )


def ledgers(ledger: Ledger) -> Iterator[Ledger]:
    """Each device's plan counts for all ranks, so only the first virtual device's is heard."""
    return chain([ledger], repeat(Ledger(quiet=True)))


def fetcher_for(job: Job, *, training: bool) -> Fetcher:
    told = job.told or ToldEpoch()
    if not training and told.epoch < 0:  # evaluation must leave the epoch of a dataset that training shares alone
        told = ToldEpoch(0)
    return Fetcher(job.data, job.collate, job.seed_samples, told, job.tolerance)


def saved_position(cursor: Cursor, default: int = 0) -> int:
    return default if cursor.location is None else read_count(cursor.location, "position")


def _reader(training: bool, job: Job) -> Reader:
    return partial(_answer, fetcher_for(job, training=training))


def _answer(fetcher: Fetcher, request: Request) -> tuple[Batch, None]:
    return fetcher[request], None
