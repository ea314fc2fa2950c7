"""Tasks that share a batch. A rank takes a run of the blend, so no rank is stuck with one task."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import FeedPlan, LazyLocation, Services, Step
from lightning_distpart.runtime.ids import TaskIds, TracedIds
from lightning_distpart.runtime.pool import Call, PendingCall
from lightning_distpart.runtime.source import TaskName
from lightning_distpart.runtime.state import Cursor, Location
from lightning_distpart.sources.indexed import TaskPlan
from lightning_distpart.sources.multitask.by_step import labelled
from lightning_distpart.sources.multitask.mix_reader import MixReader, MixRequest, MixRows, collated
from lightning_distpart.sources.multitask.quota import TaskQuota
from lightning_distpart.sources.stream.batching import BatchMaker, Part
from lightning_distpart.sources.stream.plans import SplitPlan, WholePlan
from lightning_distpart.sources.stream.whole import SameSteps, compare_ranks

_READ_AHEAD = 2**13  # a rank's samples that may be read at once
_RUNS_PLANNED = 8  # so many times that are planned at once, since each task has a fixed cost


class MixReaders:
    """What outlives an epoch: the readers in the workers, and where the streams stand."""

    def __init__(self, plans: Sequence[FeedPlan], cursors: Sequence[Cursor], services: Services) -> None:
        settings, starts = [plan.settings() for plan in plans], {}
        self.split = {}
        """The feeds of streams of which each device reads its own shards. Their samples come to this process."""
        self.places: dict[int, Location | None] = {}
        for task, (plan, cursor) in enumerate(zip(plans, cursors, strict=True)):
            if isinstance(plan, SplitPlan):
                self.split[task], self.places[task] = plan.open(cursor, services), cursor.location
            elif isinstance(plan, WholePlan):
                starts[task], self.places[task] = plan.start(cursor), cursor.location
        self.whole = {task: SameSteps(start, settings[task], services) for task, start in starts.items()}
        self.starts = dict.fromkeys(range(services.pool.size), partial(MixReader, settings, starts, set(self.split)))
        """For the workers that have not been asked yet."""
        self.counts: deque[dict[int, list[int]]] = deque(maxlen=services.pool.size)
        """As in `MixRequest`."""


class SampleMixer:
    """Works out which sample of which task fills each row, and asks the workers for steps in turn."""

    def __init__(
        self,
        quota: TaskQuota,
        plans: Mapping[TaskName, FeedPlan],
        cursors: Sequence[Cursor],
        services: Services,
        readers: MixReaders,
    ) -> None:
        self._quota, self._names, self._services, self._done = quota, list(plans), services, quota.done
        self.readers, self._devices = readers, plans[self._names[0]].settings().of_devices()
        self._makers = [BatchMaker(services.pool.jobs[None], own) for own in self._devices if readers.split]
        self._orders, positions = {}, []
        for task, (plan, cursor) in enumerate(zip(plans.values(), cursors, strict=True)):
            position = readers.whole[task].position.count if task in readers.whole else 0
            if isinstance(plan, TaskPlan):
                self._orders[task], position = plan.start(cursor)
            positions.append(position)
        self._bases = np.array(positions, dtype=np.int64) - quota.counts_before(quota.done)
        self._bases[list(readers.split)] = (
            quota.epoch << 32
        )  # they have no running position, which only seeds collate_fn
        self._plan = self._all_steps()
        self._pending: deque[tuple[MixRequest, PendingCall]] = deque()

    @property
    def is_drained(self) -> bool:
        """Whether the readers are no further than the last step taken."""
        return not self._pending

    def prefetch(self) -> None:
        if (request := next(self._plan, None)) is None:
            return
        pool, readers = self._services.pool, self.readers
        worker = pool.next_worker()
        self._pending.append((request, pool.submit(worker, Call(None, readers.starts.pop(worker, None), request))))
        for feed in readers.split.values():
            feed.prefetch()

    def take(self) -> Step | None:
        if not self._pending:
            self.prefetch()
        if not self._pending:
            return None
        (request, call), readers, drawn = self._pending.popleft(), self.readers, {}
        for task, feed in readers.split.items():
            drawn[task] = feed.draw(dict(enumerate(request.counts[-1][task])))
            readers.places[task] = feed.location()
        team = self._services.team if readers.places else Team(1)  # indexed tasks need no agreement
        parts, notes = team.exchange(partial(self._parts, request, call, drawn), room=64 + 48 * len(readers.whole))
        compare_ranks(notes)
        readers.places |= {task: LazyLocation(same.position.location) for task, same in readers.whole.items()}
        self._done += self._devices[0].layout.global_batch_size
        return Step(parts, LazyLocation(partial(self._location, self._done, dict(readers.places))))

    def _parts(self, request: MixRequest, call: PendingCall, drawn: Mapping[int, Any]) -> tuple[list[Part], Any]:
        """Return this rank's batches with their ids, and what all ranks must have seen of the streams."""
        batches, infos = self._services.pool.result(call)
        parts, all_names = [], self._names
        for turn, (planned, batch) in enumerate(zip(request.batches, batches, strict=True)):
            ids, traces = planned.indices, {all_names[task]: info.ids[turn].trace for task, info in infos.items()}
            for task, of_devices in drawn.items():
                singles = of_devices[planned.device]
                planned.put(task, [samples[0] for samples, _ in singles], batch)
                planned.put(task, [own_ids[0] for _, own_ids in singles], ids)
                traces[all_names[task]] = [own_ids.trace[0] for _, own_ids in singles]
            names = [all_names[task] for task in planned.tasks]
            if drawn:
                batch = collated(self._makers[turn], planned, batch, ids, names[0])
            parts.append((labelled(batch, names.copy()), TracedIds(TaskIds(names, ids), traces)))
        return parts, [self.readers.whole[task].hear(info) for task, info in infos.items()]

    def _location(self, done: int, streams: Mapping[int, Location | None]) -> dict[str, Any]:
        positions = (self._bases + self._quota.counts_before(done)).tolist()
        return self._quota.location(done, [streams.get(task, {"position": at}) for task, at in enumerate(positions)])

    def _all_steps(self) -> Iterator[MixRequest]:
        quota, readers, layout = self._quota, self.readers, self._devices[0].layout
        step, workers = layout.global_batch_size, self._services.pool.size
        together = max(_READ_AHEAD // (layout.batch_size * len(self._devices)), 1)
        for first in range(quota.done, quota.total, _RUNS_PLANNED * together * step):
            starts = range(first, quota.total, step)[: _RUNS_PLANNED * together]
            steps = list(zip(*(self._rows(own.layout, starts) for own in self._devices), strict=True))
            for number, start in enumerate(starts):
                if readers.places:
                    tasks = quota.tasks_at(np.arange(start, start + step, dtype=np.int64))[0].reshape(
                        layout.world_size, -1
                    )
                    readers.counts.append({task: (tasks == task).sum(axis=1).tolist() for task in readers.places})
                behind = number % together
                coming = steps[number : number - behind + together : workers] if behind < workers else ()
                yield MixRequest(steps[number], quota.epoch, list(readers.counts), coming)

    def _rows(self, layout: Layout, starts: range) -> Iterator[MixRows]:
        """Yield one device's batches of the steps that begin at these turns."""
        tasks, ordinals = self._quota.tasks_at(layout.own_positions(starts.start, len(starts)).ravel())
        positions = self._bases[tasks] + ordinals
        indices = positions.copy()
        for task, order in self._orders.items():
            if len(rows := np.flatnonzero(tasks == task)):
                indices[rows] = order(positions[rows])
        tasks, indices, positions = (column.reshape(-1, layout.batch_size) for column in (tasks, indices, positions))
        return map(partial(MixRows, layout.rank), tasks.tolist(), indices.tolist(), positions)
