"""The real schedules of all ranks, run in one process on stand-ins that read no indexed sample."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.loading.feeds.raw import isolated
from lightning_distpart.loading.feeds.streams import is_dealt
from lightning_distpart.loading.feeds.whole import whole_pass
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.previewing.meeting import Meeting, Seat, one_by_one
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.workers import Pool, Server
from lightning_distpart.sources.base import MapSource, Source, indexable_length
from lightning_distpart.sources.bucketed import Bucketed
from lightning_distpart.sources.multitask import MultiTask, sources_in
from lightning_distpart.sources.partition import part_positions, partition_order
from lightning_distpart.sources.scattered import Scattered
from lightning_distpart.sources.stream import Stream


class Step(NamedTuple):
    """One global batch, rank after rank."""

    samples: list[Any]
    """Indices, or a stream's raw samples."""
    sizes: list[int]
    task: Any = None
    """In a mixture, its name, or a list with one for each sample."""


@dataclass(frozen=True)
class Cluster:
    world_size: int
    batch_size: int | None
    global_batch_size: int | None
    seed: int
    drop_last: bool
    num_workers: int

    def schedule(self, source: Source, rank: int) -> Any:
        return PartitionedLoader(source, rank=rank, **vars(self)).sampler


class Rehearsal:
    def __init__(self, source: Source, cluster: Cluster) -> None:
        self._world_size = cluster.world_size
        leaves = sources_in(source)
        self._exchanges = any(isinstance(leaf, Stream) and is_dealt(leaf, training=True) for leaf in leaves)
        if isinstance(source, Scattered):
            stand_ins = list(_parts_of(source, cluster))
        elif self._exchanges or any(isinstance(leaf, Bucketed) for leaf in leaves):
            stand_ins = [_stand_in(source, 1)] * cluster.world_size
        else:  # the global batches are those of one rank, which reads a stream once, not once for each
            stand_ins = [_stand_in(source, cluster.world_size)]
            batch_size = cluster.batch_size and cluster.batch_size * cluster.world_size
            cluster = replace(cluster, world_size=1, batch_size=batch_size, num_workers=0)
        self._schedules = [cluster.schedule(stand_in, rank) for rank, stand_in in enumerate(stand_ins)]
        self._meeting = Meeting(cluster.world_size)
        for rank, schedule in enumerate(self._schedules):
            schedule.ledger = Ledger(quiet=True)
            for part in (schedule, *getattr(schedule, "parts", ())):
                part.stand_in_team = Seat(self._meeting, rank) if self._exchanges else Team(1)
        self._pools = [_local_pool(schedule, cluster.num_workers * self._exchanges) for schedule in self._schedules]
        self.ledger: Ledger = self._schedules[0].ledger
        self.length: int | None = self._schedules[0].length()

    def epoch(self) -> Iterator[Step]:
        """Yield the next epoch's steps."""
        passes = [schedule.run(pool, depth=0) for schedule, pool in zip(self._schedules, self._pools, strict=True)]
        with self._meeting.in_threads() if self._exchanges else one_by_one() as each:
            while (batches := each([partial(next, one, None) for one in passes]))[0] is not None:
                step = _joined(batches)
                yield step if len(batches) == self._world_size else self._cut(step)

    def skip_to(self, epoch: int) -> int:
        """Go as near to the epoch as can be done without reading, and return the epoch that comes next."""
        for schedule in self._schedules:
            schedule.go_to_epoch(0 if schedule.runs_on else epoch)
        return self._schedules[0].start.epoch  # type: ignore[no-any-return]

    def size_of_pass(self, number: int, most: int) -> int | None:
        """Count a stream's samples, unless there are more than ``most``."""
        schedule = self._schedules[0]
        samples = isolated(whole_pass(schedule.source, schedule.setting(), number))
        size = sum(1 for _ in islice(samples, most + 1))
        return size if size <= most else None

    def _cut(self, step: Step) -> Step:
        size, extra = divmod(len(step.samples), self._world_size)
        if size:
            return step._replace(sizes=[size + 1] * extra + [size] * (self._world_size - extra))
        self.ledger.repeated += self._world_size - extra
        return Step([step.samples[rank % extra] for rank in range(self._world_size)], [1] * self._world_size)


def _stand_in(source: Source, ranks_in_one: int) -> Source:
    """Return a copy whose datasets give their own indices, and whose streams transform nothing."""
    source = copy.copy(source)
    if isinstance(source, MapSource):
        source.dataset = range(len(source.dataset))
    elif isinstance(source, Stream):
        source._transform = None
    elif isinstance(source, MultiTask):
        source.tasks = {name: copy.copy(task) for name, task in source.tasks.items()}
        for task in source.tasks.values():
            task.source, task.collate_fn = _stand_in(task.source, 1), None
            task.batch_size = task.batch_size and task.batch_size * ranks_in_one
    return source


class _Part(list[int]):
    original_indices: Any


def sized(source: Scattered) -> Scattered:
    """Return a stand-in that knows its size, for which ``load`` must run."""
    stand_in = Scattered(source._load)
    stand_in._size = source._size or indexable_length(source._load())
    return stand_in


def _parts_of(source: Scattered, cluster: Cluster) -> Iterator[Source]:
    order = partition_order(source._size, cluster.seed)
    for rank, run in enumerate(part_positions(source._size, cluster.world_size)):
        stand_in, indices = copy.copy(source), order(np.arange(run.start, run.stop))
        stand_in.dataset, stand_in._delivered_for = _Part(indices.tolist()), (rank, cluster.world_size, cluster.seed)
        stand_in.dataset.original_indices = indices
        yield stand_in


def _local_pool(schedule: Any, workers: int) -> Pool:
    return Pool(Server(None, schedule.jobs(list, False)), workers, partial(_answers_of_workers, workers))


def _answers_of_workers(workers: int, server: Server, calls: Iterable[Any]) -> Iterator[Any]:
    lanes = cycle([Server(None, server.jobs) for _ in range(workers)])
    return (next(lanes)[call] for call in calls)


def _joined(batches: list[Any]) -> Step:
    task = None
    if isinstance(batches[0], dict):
        task = batches[0]["task"]
        task = [name for batch in batches for name in batch["task"]] if isinstance(task, list) else task
        batches = [batch["batch"] for batch in batches]
    return Step(list(chain.from_iterable(batches)), list(map(len, batches)), task)
