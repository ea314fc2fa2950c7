"""Map-style data as a feed: a task of a mixture, whole batches, or a scattered part."""

from abc import abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.runtime.feeds import Feed, FeedPlan, ReadSettings, Services, Step
from lightning_distpart.runtime.fetch import Collate, Fetcher, Request, SeedSamples, ToldEpoch, step_key
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Call, Job, PendingCall, Reader
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.state import Cursor, Location, read_count
from lightning_distpart.runtime.tolerance import Tolerance
from lightning_distpart.sources.base import MapSource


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


class IndexFeedPlan(FeedPlan):
    """A plan that lists its batches' indices, and leaves the reading to an `IndexFeed`."""

    source: MapSource

    @abstractmethod
    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]: ...

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        job = Job(self.source.dataset, self.source._watched(collate), seed_samples, self.new_told(), self.tolerance())
        return {self.context.task: job}

    def tolerance(self) -> Tolerance | None:
        return self.source._tolerance(self.context)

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
        self._settings, self._pool, self._steps = settings, services.pool, zip(*of_devices, strict=True)
        self._ranks = [own.layout.rank for own in settings.of_devices()]
        self._seeded = fetcher_for(services.pool.jobs[settings.job], training=settings.training).needs_seeds
        self._key = derive_key(settings.seed, "train task" if settings.training else "eval task")
        self._pending: deque[list[tuple[PlannedBatch, PendingCall]]] = deque()
        self._started: set[int] = set()

    def prefetch(self) -> None:
        if (step := next(self._steps, None)) is not None:
            self._pending.append([(one, self._ask(one, rank)) for one, rank in zip(step, self._ranks, strict=True)])

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        step = self._pending.popleft()
        parts = [(self._pool.result(call)[0], planned.ids or planned.indices) for planned, call in step]
        return Step(parts, step[0][0].location)

    def _ask(self, planned: PlannedBatch, rank: int) -> PendingCall:
        request = Request(planned.indices, planned.pass_number, names=planned.ids, task=self._settings.job)
        worker = self._pool.next_worker()
        if self._seeded:
            settings, first = self._settings, int(planned.seed_ids[0])
            batch_size = settings.layout.batch_size
            request = request._replace(
                seeds=stream_seeds(self._key, planned.seed_ids),
                collate_key=derive_key(self._key, "collate", first, rank),
                step_key=step_key(settings.seed, 0, first - rank * batch_size, training=settings.training),
                batch_size=batch_size,
                beside=planned.beside if settings.max_bad_samples else None,
            )
        start = None if worker in self._started else partial(_reader, self._settings.training)
        self._started.add(worker)
        return self._pool.submit(worker, Call(self._settings.job, start, request))


def ledgers(ledger: Ledger) -> Iterator[Ledger]:
    """Each device's plan counts for all ranks, so only the first virtual device's is heard."""
    return chain([ledger], repeat(Ledger(quiet=True)))


def fetcher_for(job: Job, *, training: bool) -> Fetcher:
    # Evaluation is always pass 0, and must leave the epoch of a dataset that training shares alone.
    told = (job.told or ToldEpoch()) if training else ToldEpoch(0)
    return Fetcher(job.data, job.collate, job.seed_samples, told, job.tolerance)


def saved_position(location: Location | None, default: int = 0) -> int:
    return default if location is None else read_count(location, "position")


def _reader(training: bool, job: Job) -> Reader:
    return partial(_answer, fetcher_for(job, training=training))


def _answer(fetcher: Fetcher, request: Request) -> tuple[Batch, None]:
    return fetcher[request], None
