"""Tasks that share a batch. A rank takes a run of the blend, so no rank is stuck with one task."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.runtime.feeds import LazyLocation, ReadSettings, Services, Step
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.pool import Call, Job, PendingCall
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.source import Sample, TaskName
from lightning_distpart.sources.index_feed import fetcher_for
from lightning_distpart.sources.indexed import RunningStart
from lightning_distpart.sources.multitask.quota import TaskQuota
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.marks import sample_digest
from lightning_distpart.sources.stream.position import StreamPosition, WholeStream
from lightning_distpart.sources.stream.whole import mismatch

_BLOCK = 2**13


class MixRequest(NamedTuple):
    """One rank's part of one step."""

    tasks: list[int]
    indices: list[int]
    """For a stream, the running position."""
    positions: Ints
    epoch: int
    spans: dict[int, tuple[int, int]]
    """For each stream, the running positions that the step covers over all ranks."""


@dataclass
class StreamCheck:
    """Where a stream stands after a step, with fingerprints of the samples just before its start and its end."""

    place: StreamPosition
    digest_before: str | None
    digest: str | None


class _RunningStream:
    """A stream's passes one after another, read forwards."""

    def __init__(self, job: Job, settings: ReadSettings, start: StreamPosition) -> None:
        self._maker, self._place = BatchMaker(job, settings), start
        self._stream = WholeStream(job.data, settings, start)
        self._samples = isolated(iter(self._stream))
        self._position = start.position
        self._last: Sample = None
        self._digest: str | None = None

    def read(self, positions: list[int], start: int, stop: int, key: int) -> tuple[list[Sample], StreamCheck]:
        """Return the transformed samples at these positions, of a step that goes from ``start`` to ``stop``."""
        digest_before = self._digest_at(start)
        self._stream.forget_before(start - 1)
        samples = [self._advance(position + 1) for position in positions]
        digest = self._digest_at(stop)
        samples = self._maker.transformed(samples, positions, key, self._stream.describe)
        return samples, StreamCheck(self._place, digest_before, digest)

    def _digest_at(self, position: int) -> str | None:
        """Return the fingerprint of the sample before this position. It is taken before a transform can change it."""
        if position > self._position:
            self._advance(position)
        if position > self._place.position:
            self._digest = sample_digest(self._last)
            self._place = self._stream.place_after(position - 1, self._digest)
        return self._digest

    def _advance(self, position: int) -> Sample:
        (self._last,) = islice(self._samples, position - self._position - 1, position - self._position)
        self._position = position
        return self._last


class MixReader:
    """Lives in a worker, and reads a batch's samples from all the tasks."""

    def __init__(self, settings: Sequence[ReadSettings], starts: Mapping[int, StreamPosition], job: Job) -> None:
        jobs: list[Job] = job.data
        self._streams = {task: _RunningStream(jobs[task], settings[task], start) for task, start in starts.items()}
        self._fetchers = {
            task: fetcher_for(jobs[task], training=True) for task in range(len(jobs)) if task not in starts
        }
        self._keys = np.array([derive_key(own.seed, "train task") for own in settings], dtype=np.uint64)
        self._maker = BatchMaker(job, settings[0])
        self._seeded = any(fetcher.needs_seeds for fetcher in self._fetchers.values())

    def __call__(self, request: MixRequest) -> tuple[Any, dict[int, StreamCheck]]:
        rows_of: dict[int, list[int]] = {task: [] for task in request.spans}
        for row, task in enumerate(request.tasks):
            rows_of.setdefault(task, []).append(row)
        samples, checks = [None] * len(request.tasks), {}
        seeds = stream_seeds(self._keys[request.tasks][:, None], request.positions) if self._seeded else None
        with self._maker.apart_from_the_model(needed=self._seeded):
            for task, rows in rows_of.items():
                indices = [request.indices[row] for row in rows]
                if (stream := self._streams.get(task)) is None:
                    read = self._fetchers[task].samples(indices, request.epoch, None if seeds is None else seeds[rows])
                else:
                    read, checks[task] = stream.read(indices, *request.spans[task], int(self._keys[task]))
                for row, sample in zip(rows, read, strict=True):
                    samples[row] = sample
        return self._maker.collated(
            samples, request.indices, derive_key(request.tasks[0], "mix", int(request.positions[0]))
        ), checks


class MixReaders:
    """What outlives an epoch: the readers in the workers, and where the streams stand."""

    def __init__(self, settings: Sequence[ReadSettings], places: dict[int, StreamPosition]) -> None:
        self.start = partial(MixReader, settings, dict(places))
        self.places = places
        self.digests: dict[int, str | None] = dict.fromkeys(places, "")
        self.started: set[int] = set()


class SampleMixer:
    """Works out which sample of which task fills each row, and checks that all readers see the same streams."""

    def __init__(
        self,
        quota: TaskQuota,
        names: Sequence[TaskName],
        starts: Sequence[StreamPosition | RunningStart],
        settings: Sequence[ReadSettings],
        services: Services,
        readers: MixReaders | None,
    ) -> None:
        self._quota, self._names, self._services, self._done = quota, names, services, quota.done
        self._settings = replace(settings[0], job=None)
        self._orders = {task: start.order for task, start in enumerate(starts) if isinstance(start, RunningStart)}
        streams = {task: start for task, start in enumerate(starts) if isinstance(start, StreamPosition)}
        self.readers = readers or MixReaders(settings, streams)
        self._bases = np.array([start.position for start in starts], dtype=np.int64) - quota.counts_before(quota.done)
        self._plan = self._all_requests()
        self._pending: deque[tuple[MixRequest, PendingCall]] = deque()

    @property
    def is_drained(self) -> bool:
        """Whether the readers are no further than the last step taken."""
        return not self._pending

    def prefetch(self) -> None:
        if (request := next(self._plan, None)) is not None:
            pool, readers = self._services.pool, self.readers
            start = None if (worker := pool.next_worker()) in readers.started else readers.start
            readers.started.add(worker)
            self._pending.append((request, pool.submit(worker, Call(None, start, request))))

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        request, call = self._pending.popleft()
        if request.spans:
            batch, notes = self._services.team.exchange(partial(self._checked, call))
            if differing := [rank for rank, note in enumerate(notes) if note != notes[0]]:
                raise mismatch(f"Ranks 0 and {differing[0]}", max(stop for _, stop in request.spans.values()))
        else:
            batch = self._services.pool.result(call)[0]
        self._done += self._settings.layout.global_batch_size
        names = [self._names[task] for task in request.tasks]
        location = LazyLocation(partial(self._location, self._done, dict(self.readers.places)))
        return Step({"task": names, "batch": batch}, list(zip(names, request.indices, strict=True)), location)

    def _checked(self, call: PendingCall) -> tuple[Any, bytes]:
        batch, checks = self._services.pool.result(call)
        for task, seen in checks.items():
            if self.readers.digests[task] not in ("", seen.digest_before):
                raise mismatch(f"The workers of rank {self._settings.layout.rank}", seen.place.position)
            self.readers.places[task], self.readers.digests[task] = seen.place, seen.digest
        return batch, fingerprint([(*seen.place[:3], seen.digest) for seen in checks.values()])

    def _location(self, done: int, streams: Mapping[int, StreamPosition]) -> dict[str, Any]:
        positions = (self._bases + self._quota.counts_before(done)).tolist()
        places = [streams[t].location() if t in streams else {"position": p} for t, p in enumerate(positions)]
        return self._quota.location(done, places)

    def _all_requests(self) -> Iterator[MixRequest]:
        quota, layout = self._quota, self._settings.layout
        step, size = layout.global_batch_size, layout.batch_size
        behind = self._bases + quota.counts_before(quota.done)
        for first in range(quota.done, quota.total, block := max(_BLOCK // size, 1) * step):
            starts = np.arange(first, min(first + block, quota.total), step)
            tasks, ordinals = quota.tasks_at(layout.own_positions(first, len(starts)).ravel())
            positions = self._bases[tasks] + ordinals
            indices = positions.copy()
            for task in np.unique(tasks).tolist():
                if task in self._orders:
                    indices[tasks == task] = self._orders[task](positions[tasks == task])
            rows = (tasks.reshape(-1, size).tolist(), indices.reshape(-1, size).tolist(), positions.reshape(-1, size))
            for start, row_tasks, row_indices, row_positions in zip(starts.tolist(), *rows, strict=True):
                spans = {}
                if self.readers.places:
                    before, behind = behind, self._bases + quota.counts_before(start + step)
                    spans = {task: (int(before[task]), int(behind[task])) for task in self.readers.places}
                yield MixRequest(row_tasks, row_indices, row_positions, quota.epoch, spans)
