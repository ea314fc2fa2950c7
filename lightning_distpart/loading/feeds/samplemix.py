"""Tasks that share a batch. A rank takes a run of the blend, so no rank is stuck with one task."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.errors import ResumeError
from lightning_distpart.loading.feeds.base import LazyLocation, Services, Setting, Step
from lightning_distpart.loading.feeds.indexed import RunningOrder, fetcher_for, saved_position
from lightning_distpart.loading.feeds.menu import Menu
from lightning_distpart.loading.feeds.raw import Finisher, isolated, skip
from lightning_distpart.loading.feeds.whole import Place, empty_stream, mismatch, whole_pass
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.workers import Call, Job, Ticket
from lightning_distpart.sources.base import IndexedSource, Source

_BLOCK = 2**13


class Order(NamedTuple):
    """One rank's part of one step."""

    tasks: list[int]
    indices: list[int]
    """For a stream, the running position."""
    positions: Ints
    epoch: int
    spans: dict[int, tuple[int, int]]
    """For each stream, the running positions that the step covers over all ranks."""


@dataclass
class Sighting:
    """Where a stream stands after a step, with fingerprints of the samples just before its start and its end."""

    place: Place
    mark_before: bytes | None
    mark: bytes | None


class _RunningStream:
    """A stream's passes one after another, read forwards."""

    def __init__(self, job: Job, setting: Setting, start: Place) -> None:
        self.finisher, self._place = Finisher(job, setting), start
        self._samples = isolated(self._all(job.source, setting, start))
        self._last: Any = None
        self._first_position = start.position

    def read(self, positions: list[int], start: int, stop: int) -> tuple[list[Any], Sighting]:
        mark_before = self._mark_at(start)
        samples = [self._advance(position + 1) for position in positions]
        return samples, Sighting(mark=self._mark_at(stop), mark_before=mark_before, place=self._place)

    def _mark_at(self, position: int) -> bytes | None:
        if position > self._place.position:
            self._advance(position)
        if not isinstance(self._last, _Marked):  # at once, before a transform can change it
            self._last = _Marked(None if position == self._first_position else fingerprint(self._last))
        return self._last.mark

    def _advance(self, position: int) -> Any:
        ((pass_number, offset, self._last),) = islice(
            self._samples, position - self._place.position - 1, position - self._place.position
        )
        self._place = Place(pass_number, offset, position)
        return self._last

    @staticmethod
    def _all(stream: Any, setting: Setting, start: Place) -> Iterator[tuple[int, int, Any]]:
        offset = start.offset
        for pass_number in count(start.pass_number):
            samples = whole_pass(stream, setting, pass_number)
            if not skip(samples, offset):
                raise ResumeError(f"Cannot resume at sample {offset}: the stream ends before it, so it has changed.")
            for sample in samples:
                offset += 1
                yield pass_number, offset, sample
            if not offset:
                raise empty_stream(pass_number)
            offset = 0


class _Marked(NamedTuple):
    mark: bytes | None


class MixReader:
    def __init__(self, settings: Sequence[Setting], starts: Mapping[int, Place], job: Job) -> None:
        jobs = [job._replace(source=task.source) for task in job.source.tasks.values()]
        self._streams = {task: _RunningStream(jobs[task], settings[task], start) for task, start in starts.items()}
        self._fetchers = {
            task: fetcher_for(jobs[task], training=True) for task in range(len(jobs)) if task not in starts
        }
        self._keys = np.array([derive_key(setting.seed, "train task") for setting in settings], dtype=np.uint64)
        self._finisher = Finisher(job, settings[0])
        self._seeded = any(fetcher.needs_seeds for fetcher in self._fetchers.values())

    def __call__(self, order: Order) -> tuple[Any, dict[int, Sighting]]:
        rows_of: dict[int, list[int]] = {task: [] for task in order.spans}
        for row, task in enumerate(order.tasks):
            rows_of.setdefault(task, []).append(row)
        samples, sightings = [None] * len(order.tasks), {}
        seeds = stream_seeds(self._keys[order.tasks][:, None], order.positions) if self._seeded else None
        with self._finisher.apart_from_the_model(needed=self._seeded):
            for task, rows in rows_of.items():
                indices = [order.indices[row] for row in rows]
                if (stream := self._streams.get(task)) is None:
                    read = self._fetchers[task].samples(indices, order.epoch, None if seeds is None else seeds[rows])
                else:
                    read, sightings[task] = stream.read(indices, *order.spans[task])
                    read = stream.finisher.transformed(read, indices, int(self._keys[task]))
                for row, sample in zip(rows, read, strict=True):
                    samples[row] = sample
        return self._finisher.collated(
            samples, order.indices, derive_key(order.tasks[0], "mix", int(order.positions[0]))
        ), sightings


class Readers:
    """What outlives an epoch: the readers in the workers, and where the streams stand."""

    def __init__(self, settings: Sequence[Setting], places: dict[int, Place]) -> None:
        self.start = partial(MixReader, settings, dict(places))
        self.places, self.marks = places, dict.fromkeys(places, b"")
        self.started: set[int] = set()


class SampleMixer:
    def __init__(
        self,
        menu: Menu,
        sources: Mapping[Any, Source],
        settings: Sequence[Setting],
        services: Services,
        places: Sequence[Mapping[str, Any] | None],
        readers: Readers | None,
    ) -> None:
        self._menu, self._names, self._services, self._done = menu, list(sources), services, menu.done
        self._setting = replace(settings[0], key=None)
        self._orders = {
            task: RunningOrder(source, settings[task].seed)
            for task, source in enumerate(sources.values())
            if isinstance(source, IndexedSource)
        }
        streams = {task: Place.of(places[task], menu.epoch) for task in range(len(places)) if task not in self._orders}
        self.readers = readers or Readers(settings, streams)
        positions = [
            streams[task].position if task in streams else saved_position(place, menu.epoch * self._orders[task].size)
            for task, place in enumerate(places)
        ]
        self._bases = np.array(positions) - menu.blend.counts_before(menu.done)
        self._plan = self._all_orders()
        self._pending: deque[tuple[Order, Ticket]] = deque()

    @property
    def is_drained(self) -> bool:
        """Whether the readers are no further than the last step taken."""
        return not self._pending

    def prefetch(self) -> None:
        if (order := next(self._plan, None)) is not None:
            pool, readers = self._services.pool, self.readers
            start = None if (lane := pool.next_lane()) in readers.started else readers.start
            readers.started.add(lane)
            self._pending.append((order, pool.submit(lane, Call(None, start, order))))

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        order, ticket = self._pending.popleft()
        if order.spans:
            batch, notes = self._services.team.exchange(partial(self._checked, ticket))
            if differing := [rank for rank, note in enumerate(notes) if note != notes[0]]:
                raise mismatch(f"Ranks 0 and {differing[0]}", max(stop for _, stop in order.spans.values()))
        else:
            batch = self._services.pool.result(ticket)[0]
        self._done += self._setting.layout.global_batch_size
        names = [self._names[task] for task in order.tasks]
        location = LazyLocation(partial(self._location, self._done, dict(self.readers.places)))
        return Step({"task": names, "batch": batch}, list(zip(names, order.indices, strict=True)), location)

    def _checked(self, ticket: Ticket) -> tuple[Any, bytes]:
        batch, sightings = self._services.pool.result(ticket)
        for task, seen in sightings.items():
            if self.readers.marks[task] not in (b"", seen.mark_before):
                raise mismatch(f"The workers of rank {self._setting.layout.rank}", seen.place.position)
            self.readers.places[task], self.readers.marks[task] = seen.place, seen.mark
        return batch, fingerprint([(*seen.place, seen.mark) for seen in sightings.values()])

    def _location(self, done: int, streams: Mapping[int, Place]) -> dict[str, Any]:
        positions = (self._bases + self._menu.blend.counts_before(done)).tolist()
        places = [streams[t].location() if t in streams else {"position": p} for t, p in enumerate(positions)]
        return self._menu.location(done, places)

    def _all_orders(self) -> Iterator[Order]:
        menu, layout = self._menu, self._setting.layout
        step, size = layout.global_batch_size, layout.batch_size
        behind = self._bases + menu.blend.counts_before(menu.done)
        for first in range(menu.done, menu.total, block := max(_BLOCK // size, 1) * step):
            starts = np.arange(first, min(first + block, menu.total), step)
            tasks, ordinals = menu.blend(layout.own_positions(first, len(starts)).ravel())
            positions = self._bases[tasks] + ordinals
            indices = positions.copy()
            for task in np.unique(tasks).tolist():
                if task in self._orders:
                    indices[tasks == task] = self._orders[task](positions[tasks == task])
            rows = (tasks.reshape(-1, size).tolist(), indices.reshape(-1, size).tolist(), positions.reshape(-1, size))
            for start, row_tasks, row_indices, row_positions in zip(starts.tolist(), *rows, strict=True):
                spans = {}
                if self.readers.places:
                    before, behind = behind, self._bases + menu.blend.counts_before(start + step)
                    spans = {task: (int(before[task]), int(behind[task])) for task in self.readers.places}
                yield Order(row_tasks, row_indices, row_positions, menu.epoch, spans)
