"""Tasks that share a batch. A rank takes a run of the blend, so no rank is stuck with one task."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.order.keys import Ints
from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.feeds import LazyLocation, ReadSettings, Services, Step
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.ids import TaskIds, TracedIds
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Call, Job, PendingCall
from lightning_distpart.runtime.source import TaskName
from lightning_distpart.runtime.state import Location
from lightning_distpart.sources.indexed import RunningStart
from lightning_distpart.sources.multitask.by_step import labelled
from lightning_distpart.sources.multitask.mix_reader import MixReader, MixReply, MixRequest, MixRows
from lightning_distpart.sources.multitask.quota import TaskQuota
from lightning_distpart.sources.stream.mixed_shards import ReaderPlaces, ReaderShares
from lightning_distpart.sources.stream.position import StreamPosition
from lightning_distpart.sources.stream.status import RankStatus
from lightning_distpart.sources.stream.whole import mismatch

_READ_AHEAD = 2**13  # a rank's samples that may be read at once
_FIRST_BLOCK, _LARGEST_BLOCK = 2**15, 2**17  # and that are planned at once


class _Draws(NamedTuple):
    """As in `MixRows`, with a row for each step."""

    tasks: Ints
    indices: Ints
    positions: Ints


class MixReaders:
    """What outlives an epoch: the readers in the workers, and where the streams stand."""

    def __init__(
        self,
        settings: Sequence[ReadSettings],
        places: dict[int, StreamPosition],
        shares: dict[int, ReaderShares],
        jobs: Sequence[Job],
    ) -> None:
        self.start = partial(MixReader, settings, dict(places), shares)
        self.places = places
        self.own_places = {task: ReaderPlaces(jobs[task].data, own) for task, own in shares.items()}
        self.digests: dict[int, str | None] = dict.fromkeys(places, "")
        self.started: set[int] = set()


class SampleMixer:
    """Works out which sample of which task fills each row, and checks that all readers see the same streams.

    A step goes to one worker. Where readers have shards of their own, a device's readers take its steps in turn, and
    each batch goes to the worker that has its reader.
    """

    def __init__(
        self,
        quota: TaskQuota,
        names: Sequence[TaskName],
        starts: Sequence[StreamPosition | RunningStart | ReaderShares],
        settings: Sequence[ReadSettings],
        services: Services,
        readers: MixReaders | None,
    ) -> None:
        self._quota, self._names, self._services, self._done = quota, names, services, quota.done
        self._settings = replace(settings[0], job=None)
        self._orders = {task: start.order for task, start in enumerate(starts) if isinstance(start, RunningStart)}
        streams = {task: start for task, start in enumerate(starts) if isinstance(start, StreamPosition)}
        shares = {task: start for task, start in enumerate(starts) if isinstance(start, ReaderShares)}
        self.readers = readers or MixReaders(settings, streams, shares, services.pool.jobs[None].data)
        all_readers = max((len(own.assignment.ranks) for own in shares.values()), default=0)
        self._readers_of_device = all_readers // self._settings.layout.world_size
        positions = [getattr(start, "position", 0) for start in starts]
        self._bases = np.array(positions, dtype=np.int64) - quota.counts_before(quota.done)
        self._bases[list(shares)] = quota.epoch << 32  # they have no running position, which only seeds collate_fn
        self._plan = self._all_steps()
        self._pending: deque[list[tuple[MixRequest, PendingCall]]] = deque()

    @property
    def is_drained(self) -> bool:
        """Whether the readers are no further than the last step taken."""
        return not self._pending

    def prefetch(self) -> None:
        if (step := next(self._plan, None)) is None:
            return
        pool, readers, calls = self._services.pool, self.readers, []
        for worker, batches in self._by_worker(step.batches).items():
            start = None if worker in readers.started else readers.start
            readers.started.add(worker)
            request = step if batches is step.batches else step._replace(batches=batches)
            calls.append((request, pool.submit(worker, Call(None, start, request))))
        self._pending.append(calls)

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        calls, readers = self._pending.popleft(), self.readers
        if readers.places or readers.own_places:
            room = 96 + 384 * len(readers.own_places) * len(self._settings.of_devices())
            parts, notes = self._services.team.exchange(partial(self._results, calls), room=room)
            if differing := [rank for rank, note in enumerate(notes) if note[0] != notes[0][0]]:
                raise mismatch(f"Ranks 0 and {differing[0]}", max(stop for _, stop in calls[0][0].spans.values()))
            for task, status in chain.from_iterable(statuses for _, statuses in notes):
                readers.own_places[task].hear(RankStatus(*status))
        else:
            parts, _ = self._results(calls)
        self._done += self._settings.layout.global_batch_size
        own_places = {task: places.location() for task, places in readers.own_places.items()}
        return Step.of(parts, LazyLocation(partial(self._location, self._done, dict(readers.places), own_places)))

    def _by_worker(self, batches: list[MixRows]) -> dict[int, list[MixRows]]:
        pool = self._services.pool
        if not self._readers_of_device:
            return {pool.next_worker(): batches}
        by_worker: dict[int, list[MixRows]] = {}
        for turn, batch in enumerate(batches):
            own_reader = batch.reader % self._readers_of_device * len(batches) + turn
            by_worker.setdefault(own_reader % pool.size, []).append(batch)
        return by_worker

    def _results(self, calls: list[tuple[MixRequest, PendingCall]]) -> tuple[list[tuple[Batch, TracedIds]], Any]:
        """Return this rank's batches with their ids, and what it has to tell the others."""
        by_device, statuses, replies, all_names = {}, [], [], self._names
        for request, call in calls:
            batches, reply = self._services.pool.result(call)
            for planned, batch, ids, traces in zip(request.batches, batches, reply.ids, reply.traces, strict=True):
                names = itemgetter(*planned.tasks)(all_names) if len(ids) > 1 else (all_names[planned.tasks[0]],)
                traced = TracedIds(TaskIds(names, ids), traces and {all_names[t]: traces[t] for t in traces})
                by_device[planned.device] = labelled(batch, list(names)), traced
            statuses += reply.statuses
            replies.append(reply)
        parts = list(map(by_device.__getitem__, sorted(by_device)))
        return parts, (self._compare_workers(replies) if self.readers.places else b"", statuses)

    def _compare_workers(self, replies: list[MixReply]) -> bytes:
        """Return a digest of where the streams stand, for comparing the ranks."""
        readers, checks = self.readers, replies[0].checks
        for task, seen in checks.items():
            agree = all(reply.checks[task].digest == seen.digest for reply in replies)
            if not agree or readers.digests[task] not in ("", seen.digest_before):
                raise mismatch(f"The workers of rank {self._settings.layout.rank}", seen.place.position)
            readers.places[task], readers.digests[task] = seen.place, seen.digest
        return fingerprint([(*seen.place[:3], seen.digest) for seen in checks.values()])

    def _location(
        self, done: int, streams: Mapping[int, StreamPosition], own: Mapping[int, Location]
    ) -> dict[str, Any]:
        places: list[Location] = [{"position": p} for p in (self._bases + self._quota.counts_before(done)).tolist()]
        for task, place in ({task: at.location() for task, at in streams.items()} | dict(own)).items():
            places[task] = place
        return self._quota.location(done, places)

    def _all_steps(self) -> Iterator[MixRequest]:
        quota, layouts = self._quota, [own.layout for own in self._settings.of_devices()]
        step, size = layouts[0].global_batch_size, layouts[0].batch_size
        behind = self._bases + quota.counts_before(quota.done)
        workers, together = self._services.pool.size, max(_READ_AHEAD // (size * len(layouts)), 1)
        goes_to_its_reader = self._readers_of_device and workers > 1
        for starts in _blocks(range(quota.done, quota.total, step), size * len(layouts)):
            of_devices = [self._draws(layout, starts) for layout in layouts]
            rows = (self._rows(layout, starts, draws) for layout, draws in zip(layouts, of_devices, strict=True))
            for number, (start, *batches) in enumerate(zip(starts, *rows, strict=True)):
                spans = {}
                if self.readers.places:
                    before, behind = behind, self._bases + quota.counts_before(start + step)
                    spans = {task: (int(before[task]), int(behind[task])) for task in self.readers.places}
                is_told = number % together < workers and not goes_to_its_reader
                coming = _coming(of_devices, number, together, workers) if is_told else None
                yield MixRequest(batches, quota.epoch, spans, coming)

    def _draws(self, layout: Layout, starts: range) -> _Draws:
        """Return one device's samples of the steps that begin at these turns."""
        tasks, ordinals = self._quota.tasks_at(layout.own_positions(starts.start, len(starts)).ravel())
        positions = self._bases[tasks] + ordinals
        indices = positions.copy()
        # NumPy sorts small types in linear time.
        by_task = np.argsort(tasks.astype(np.min_scalar_type(len(self._names))), kind="stable")
        for task, places in enumerate(np.split(by_task, np.cumsum(np.bincount(tasks), dtype=np.int64)[:-1])):
            if task in self._orders and len(places):
                indices[places] = self._orders[task](positions[places])
        return _Draws(*(column.reshape(-1, layout.batch_size) for column in (tasks, indices, positions)))

    def _rows(self, layout: Layout, starts: range, draws: _Draws) -> Iterator[MixRows]:
        readers, rank = self._readers_of_device or 1, layout.rank
        first = (self._quota.epoch * self._quota.total + starts[0]) // starts.step  # over all epochs, to be fair to all
        for step, (tasks, indices, positions) in enumerate(zip(*draws, strict=True), first):
            yield MixRows(rank, rank * readers + step % readers, tasks.tolist(), indices.tolist(), positions)


def _coming(of_devices: list[_Draws], step: int, together: int, workers: int) -> tuple[Ints, Ints]:
    """Return the tasks and indices of this step's worker, until the end of the ``together`` steps read at once."""
    own = slice(step, step - step % together + together, workers)
    tasks = np.concatenate([draws.tasks[own] for draws in of_devices], axis=None)
    return tasks, np.concatenate([draws.indices[own] for draws in of_devices], axis=None)


def _blocks(starts: range, samples_in_a_step: int) -> Iterator[range]:
    """Yield the steps to plan at once: few at first, to start soon, then many, since each task has a fixed cost."""
    samples = _FIRST_BLOCK
    while starts:
        steps = max(samples // samples_in_a_step, 1)
        yield starts[:steps]
        starts, samples = starts[steps:], _LARGEST_BLOCK
