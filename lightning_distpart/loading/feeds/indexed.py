"""Map-style data as a feed: a task of a mixture, or `Bucketed`."""

from abc import abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.loading.feeds.base import Feed, Services, Setting, Step
from lightning_distpart.loading.feeds.schedule import FeedSchedule
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.steps import Steps, checked_steps
from lightning_distpart.runtime.fetch import Collate, Fetcher, Request, SeedSamples, step_key
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.state import Cursor, read_count
from lightning_distpart.runtime.workers import Call, Job, Ticket
from lightning_distpart.sources.base import IndexedSource, MapSource

_BLOCK = 1024


class Planned(NamedTuple):
    indices: list[int]
    positions: Ints
    """What the samples are seeded by. None comes twice under one seed."""
    pass_number: int
    location: dict[str, Any]
    ids: list[int] | None = None
    """What names the samples on all ranks, if the indices do not."""


class IndexFeed:
    def __init__(self, setting: Setting, services: Services, plan: Iterator[Planned], *, seeded: bool) -> None:
        self._setting, self._pool, self._plan, self._seeded = setting, services.pool, plan, seeded
        self._key = derive_key(setting.seed, "train task" if setting.training else "eval task")
        self._pending: deque[tuple[Planned, Ticket]] = deque()
        self._started: set[int] = set()

    def prefetch(self) -> None:
        if (planned := next(self._plan, None)) is None:
            return
        request, lane = Request(planned.indices, planned.pass_number), self._pool.next_lane()
        if self._seeded:
            setting, first = self._setting, int(planned.positions[0])
            rank, batch_size = setting.layout.rank, setting.layout.batch_size
            request = request._replace(
                seeds=stream_seeds(self._key, planned.positions),
                collate_key=derive_key(self._key, "collate", first, rank),
                step_key=step_key(setting.seed, 0, first - rank * batch_size, training=setting.training),
                batch_size=batch_size,
            )
        start = None if lane in self._started else partial(_reader, self._setting.training)
        self._started.add(lane)
        self._pending.append((planned, self._pool.submit(lane, Call(self._setting.key, start, request))))

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        planned, ticket = self._pending.popleft()
        return Step(self._pool.result(ticket)[0], planned.ids or planned.indices, planned.location)


def fetcher_for(job: Job, *, training: bool) -> Fetcher:
    # Any pass differs from -1, so the dataset is told the first. Evaluation leaves its epoch alone.
    fetcher = Fetcher(job.source.dataset, job.collate, job.seed_samples, -1 if training else 0)
    fetcher.told = job.told if training and job.told else fetcher.told
    return fetcher


def _reader(training: bool, job: Job) -> Any:
    return partial(_answer, fetcher_for(job, training=training))


def _answer(fetcher: Fetcher, request: Request) -> tuple[Any, None]:
    return fetcher[request], None


class MapSchedule(FeedSchedule):
    source: MapSource

    @abstractmethod
    def plan(self, cursor: Cursor, services: Services) -> Iterator[Planned]: ...

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        return {self.task: Job(self.source, collate, seed_samples)}

    def open_feed(self, cursor: Cursor, services: Services) -> Feed:
        self.source._require_unchanged_size()
        seeded = fetcher_for(services.pool.jobs[self.task], training=self.training).needs_seeds
        return IndexFeed(self.setting(), services, self.plan(cursor, services), seeded=seeded)


class RunningOrder:
    """A source's passes, one after another, as one order."""

    def __init__(self, source: IndexedSource, seed: int) -> None:
        self.size = source.num_samples
        self._of_pass = lru_cache(maxsize=2)(partial(source._order, seed))

    def __call__(self, positions: Ints) -> Ints:
        """Return the indices at positions that are in rising order."""
        passes, offsets = np.divmod(positions, self.size)
        if passes[0] == passes[-1]:
            return self._of_pass(int(passes[0]))(offsets)
        numbers, starts = np.unique(passes, return_index=True)
        parts = zip(numbers.tolist(), np.split(offsets, starts[1:]), strict=True)
        return np.concatenate([self._of_pass(number)(part) for number, part in parts])


def saved_position(location: Mapping[str, Any] | None, default: int = 0) -> int:
    return default if location is None else read_count(location, "position")


class TaskSchedule(MapSchedule):
    """In training a task never ends: a batch may hold the end of one pass and the start of the next."""

    source: IndexedSource

    def repeats(self) -> bool:
        return self.training

    def length(self) -> int | None:
        self.placement.layout()
        return self.steps_left(Cursor(0, 0))

    def steps_left(self, cursor: Cursor) -> int | None:
        position = saved_position(cursor.location)
        return None if self.training else len(self._evaluation_steps(position))

    def why_uneven(self) -> str | None:
        return self._evaluation_steps(0).why_uneven()

    def plan(self, cursor: Cursor, services: Services) -> Iterator[Planned]:
        if self.training:
            return self._endless(saved_position(cursor.location, self.first_pass(cursor) * self.source.num_samples))
        steps = self._evaluation_steps(saved_position(cursor.location))
        rows = (row for block in steps.blocks() for row in block)
        return (Planned(row.tolist(), row, 0, {"position": steps.position_after(n)}) for n, row in enumerate(rows, 1))

    def _evaluation_steps(self, position: int) -> Steps:
        layout, size = self.placement.layout(), self.source.num_samples
        return checked_steps(layout, size, start=position, training=False, drop_last=False)

    def _endless(self, position: int) -> Iterator[Planned]:
        layout, order = self.placement.layout(), RunningOrder(self.source, self.seed)
        step = layout.global_batch_size
        steps = max(min(_BLOCK // layout.batch_size, order.size // step), 1)  # each pass costs a new order
        mine = layout.own_positions(0, steps)
        for first in count(position, steps * step):
            positions = first + mine
            batches: Any = order(positions.ravel()).reshape(positions.shape).tolist()
            for row, indices in enumerate(batches):
                start = first + row * step
                yield Planned(indices, positions[row], start // order.size, {"position": start + step})
