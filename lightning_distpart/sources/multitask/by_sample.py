"""The feed of a mixture whose tasks share a batch. A rank takes a run of the blend, so no rank is stuck with one task.

It plans which sample of which task fills each row. A `MixReader` in a worker reads the indexed tasks, and the streams
that every reader passes over. Streams of which each device has its own shards keep their own feeds, whose samples are
added here.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_distpart.core.feeds import AgreeingFeed, FeedPlan, LazyLocation, Services, Step
from lightning_distpart.core.sharing import Fill
from lightning_distpart.core.source import TaskName
from lightning_distpart.core.state import Cursor, Location
from lightning_distpart.data.copies import detached
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.order.keys import Ints, Order, int_range
from lightning_distpart.order.steps import Layout
from lightning_distpart.sources.indexed import TaskPlan
from lightning_distpart.sources.multitask.by_step import labelled
from lightning_distpart.sources.multitask.mix_reader import MixReader, MixRequest, MixRows, collated
from lightning_distpart.sources.multitask.quota import TaskQuota
from lightning_distpart.sources.stream.batching import BatchMaker, Part
from lightning_distpart.sources.stream.plans import SplitPlan, WholePlan
from lightning_distpart.sources.stream.split import SplitFeed
from lightning_distpart.sources.stream.whole import SameSteps, compare_ranks
from lightning_distpart.workers.pool import Call, PendingCall

_READ_AHEAD = 2**13  # a rank's samples that are planned at once, and may be read at once


class MixReaders:
    """What outlives an epoch: the readers in the workers, and where the streams stand."""

    def __init__(self, plans: Sequence[FeedPlan], cursors: Sequence[Cursor], services: Services) -> None:
        self.split: dict[int, SplitFeed] = {}
        """The feeds of streams of which each device reads its own shards. Their samples come to this process."""
        self.whole: dict[int, SameSteps] = {}
        """The checks of the other streams."""
        self.places: dict[int, Location | None] = {}
        """Of all streams."""
        for task, (plan, cursor) in enumerate(zip(plans, cursors, strict=True)):
            if isinstance(plan, SplitPlan):
                self.split[task] = plan.open(cursor, services)
            elif isinstance(plan, WholePlan):
                self.whole[task] = SameSteps(plan.start(cursor), plan.settings(), services)
            else:
                continue
            self.places[task] = cursor.location
        starts = {task: same.position for task, same in self.whole.items()}
        start_reader = partial(MixReader, [plan.settings() for plan in plans], starts, set(self.split))
        self.workers = services.pool.size
        self.starts = dict.fromkeys(range(self.workers), start_reader)
        """For the workers that have not been asked yet."""
        self.counts: deque[dict[int, list[int]]] = deque(maxlen=self.workers)
        """How many samples each device takes of each stream, in one step for each worker."""


class SampleMixer(AgreeingFeed):
    """Works out which sample of which task fills each row, and asks the workers for steps in turn."""

    def __init__(
        self,
        quota: TaskQuota,
        plans: Mapping[TaskName, FeedPlan],
        cursors: Sequence[Cursor],
        services: Services,
        readers: MixReaders,
    ) -> None:
        self.readers = readers
        self._quota = quota
        self._done = quota.done
        self._names = list(plans)
        self._services = services
        self._devices = plans[self._names[0]].settings().of_devices()
        self._makers = [BatchMaker(services.pool.jobs[None], own) for own in self._devices]
        orders = {}
        self._bases = -quota.counts_before(quota.done)
        """Each task's running position at the epoch's first turn."""
        for task, (plan, cursor) in enumerate(zip(plans.values(), cursors, strict=True)):
            if task in readers.whole:
                self._bases[task] += readers.whole[task].position.count
            elif isinstance(plan, TaskPlan):
                orders[task], position = plan.start(cursor)
                self._bases[task] += position
            else:  # it has no running position, which would only seed collate_fn
                self._bases[task] = quota.epoch << 32
        self._requests = _requests(quota, readers, [own.layout for own in self._devices], self._bases, orders)
        self._pending: deque[tuple[MixRequest, PendingCall]] = deque()
        self._draws: dict[int, Fill] = {}
        """Those that the split streams have begun for the first pending step."""

    @property
    def is_drained(self) -> bool:
        """Whether the readers are no further than the last step taken."""
        return not (self._pending or self._started)

    def prefetch(self) -> None:
        if (request := next(self._requests, None)) is None:
            return
        pool = self._services.pool
        worker = pool.next_worker()
        call = Call(None, self.readers.starts.pop(worker, None), request)
        self._pending.append((request, pool.submit(worker, call)))
        for feed in self.readers.split.values():
            feed.prefetch()

    def look_ahead(self) -> None:
        """The split streams agree before a batch can be collated, so they are one more step ahead."""
        super().look_ahead()
        self._start_draws()

    def _start_draws(self) -> None:
        if not self._pending:
            self.prefetch()
        if self._pending and not self._draws:
            for task, feed in self.readers.split.items():
                self._draws[task] = feed.start_draw(dict(enumerate(self._pending[0][0].counts[-1][task])))

    def _start_step(self) -> Callable[[], Any]:
        self._start_draws()
        readers = self.readers
        drawn = {}
        for task, feed in readers.split.items():
            drawn[task] = feed.finish_draw(self._draws.pop(task))
            readers.places[task] = feed.location()
        team = self._services.team if readers.places else Team(1)  # indexed tasks need no agreement
        return team.start_exchange(partial(self._parts, *self._pending.popleft(), drawn))

    def _finish_step(self, started: Callable[[], Any]) -> Step:
        parts, notes = started()
        compare_ranks(notes)
        places = self.readers.places
        places |= {task: LazyLocation(same.position.location) for task, same in self.readers.whole.items()}
        self._done += self._devices[0].layout.global_batch_size
        return Step(parts, LazyLocation(partial(self._location, self._done, dict(places))))

    def _parts(self, request: MixRequest, call: PendingCall, drawn: Mapping[int, Any]) -> tuple[list[Part], Any]:
        """Return this rank's batches with their ids, and what all ranks must have seen of the streams."""
        batches, infos = self._services.pool.result(call)
        parts = []
        for turn, (planned, batch) in enumerate(zip(request.batches, batches, strict=True)):
            names = [self._names[task] for task in planned.tasks]
            traces = {self._names[task]: info.ids[turn].trace for task, info in infos.items()}
            for task, of_devices in drawn.items():
                singles = of_devices[planned.device]
                planned.put(task, [samples[0] for samples, _ in singles], batch)
                planned.put(task, [ids[0] for _, ids in singles], planned.indices)
                traces[self._names[task]] = [ids.trace[0] for _, ids in singles]
            if drawn:
                # A copy, since the next step may be collated here before this one is trained on.
                batch = detached(collated(self._makers[turn], planned, batch, names[0]))
            parts.append((labelled(batch, names.copy()), TracedIds(zip(names, planned.indices, strict=True), traces)))
        return parts, [self.readers.whole[task].hear(info) for task, info in infos.items()]

    def _location(self, done: int, streams: Mapping[int, Location | None]) -> dict[str, Any]:
        positions = (self._bases + self._quota.counts_before(done)).tolist()
        return self._quota.location(done, [streams.get(task, {"position": at}) for task, at in enumerate(positions)])


def _requests(
    quota: TaskQuota, readers: MixReaders, layouts: Sequence[Layout], bases: Ints, orders: Mapping[int, Order]
) -> Iterator[MixRequest]:
    """Yield what to read in each of the epoch's remaining steps, for this rank's devices.

    Args:
        bases: Each task's running position at the epoch's first turn.
        orders: For each indexed task, the indices at its running positions.
    """

    def batches_of(device: Layout, block: range) -> Iterator[MixRows]:
        tasks, ordinals = quota.tasks_at(device.own_positions(block.start, len(block)))
        positions = bases[tasks] + ordinals
        indices = positions.astype(object)  # a packed row's index may be more than a number
        for task, order in orders.items():
            if (rows := tasks == task).any():
                indices[rows] = order(positions[rows])
        return map(partial(MixRows, device.rank), tasks.tolist(), indices.tolist(), positions)

    layout = layouts[0]
    together = max(_READ_AHEAD // (layout.batch_size * len(layouts)), 1)
    starts = range(quota.done, quota.total, layout.global_batch_size)
    for first in range(0, len(starts), together):
        block = starts[first : first + together]
        steps = list(zip(*(batches_of(device, block) for device in layouts), strict=True))
        for number, start in enumerate(block):
            if readers.places:
                tasks, _ = quota.tasks_at(start + int_range(layout.global_batch_size).reshape(layout.world_size, -1))
                readers.counts.append({task: (tasks == task).sum(axis=1).tolist() for task in readers.places})
            coming = steps[number :: readers.workers] if number < readers.workers else ()
            yield MixRequest(steps[number], quota.epoch, list(readers.counts), coming)
