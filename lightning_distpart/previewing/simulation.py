"""The real plans of all ranks, run in one process on a source that gives ids in place of samples."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ledger import SO_FAR, Ledger
from lightning_distpart.runtime.plan import Batch, Context
from lightning_distpart.runtime.pool import Call, Pool, Server
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.runtime.source import Source
from lightning_distpart.runtime.workers import LoadOptions, Workers

_OBJECTS_OF_A_RANK = 200


class GlobalBatch(NamedTuple):
    """One step, rank after rank."""

    samples: list[Any]
    """Indices, or a stream's raw samples."""
    sizes: list[int]
    task: Any = None
    """In a mixture, its name, or a list with one for each sample."""
    shards: tuple[int, ...] = ()
    """For sharded data, how many shards each rank's batch is from."""


@dataclass(frozen=True)
class Cluster:
    """The layout to preview, as rank 0's context."""

    context: Context
    world_size: int
    """With virtual devices, their number."""

    def rank(self, rank: int) -> Context:
        return replace(self.context, placement=replace(self.context.placement, rank=rank), workers=0, team=Team(1))

    def as_all_ranks(self) -> Context:
        """Return the context of one rank that reads every rank's own share in turn, so that none must wait."""
        placement = replace(self.context.placement, world_size=1, virtual_devices=self.world_size, stands_for_real=True)
        return replace(self.context, placement=placement, team=Team(1))

    def as_one_rank(self) -> Context:
        """Return the context of one rank that takes each global batch whole, or stands for all virtual devices."""
        placement = replace(self.context.placement, world_size=1)
        if placement.virtual_devices is None:
            placement = replace(placement, ranks_in_one=self.world_size)
        return replace(self.context, placement=placement, workers=0, team=Team(1))


class Simulation:
    """One run, from its first epoch on. ``source`` must be without its data."""

    def __init__(self, source: Source, cluster: Cluster) -> None:
        if source._facts().is_uncounted:
            source._plan(cluster.as_one_rank()).prepare()
        facts, ranks = source._facts(), range(cluster.world_size)
        self._world_size = cluster.world_size
        is_virtual = cluster.context.placement.virtual_devices is not None
        self._takes_turns = is_virtual or facts.own_share
        has_own_cut = any(one._facts().own_short_steps for one in (source, *facts.tasks.values()))
        can_be_cut = facts.slices_global_batches and (cluster.context.drop_last or not has_own_cut)
        if facts.own_share and not is_virtual:
            contexts = [cluster.as_all_ranks()]
        elif can_be_cut or is_virtual:  # one rank reads a stream once, not once for each
            contexts = [cluster.as_one_rank()]
        else:
            contexts = list(map(cluster.rank, ranks))
        self._schedules = [Schedule(source, context, Ledger(quiet=True)) for context in contexts]
        self._workers = [_WorkersInThisProcess() for _ in contexts]
        self._options = LoadOptions(list, False, persistent_workers=True, num_workers=contexts[0].workers)
        self.plan, self.ledger = self._schedules[0].plan, self._schedules[0].ledger

    def epoch(self) -> Iterator[GlobalBatch]:
        """Yield the next epoch's steps."""
        ids: list[list[Any]] = [[] for _ in self._schedules]
        passes = [
            schedule.run(self._options, workers, _noting(schedule, own_ids))
            for schedule, workers, own_ids in zip(self._schedules, self._workers, ids, strict=True)
        ]
        with _fewer_collections(self._world_size):
            if self._takes_turns:
                yield from self._steps_in_turn(passes[0], ids[0])
                return
            while (batches := [next(one, None) for one in passes])[0] is not None:
                yield _joined(batches) if len(batches) == self._world_size else self._cut(_joined(batches))

    def _steps_in_turn(self, batches: Iterator[Batch], latest_ids: list[Any]) -> Iterator[GlobalBatch]:
        with_shards = ((batch, set(map(self.plan.shard_of, latest_ids)) - {None}) for batch in batches)
        while step := list(islice(with_shards, self._world_size)):
            shards = tuple(len(own) for _, own in step if own)
            yield _joined([batch for batch, _ in step])._replace(shards=shards)

    def lines(self) -> set[str]:
        """Return what the run would log. Counts that a stream reports on its way are left to the last ones."""
        return {line for schedule in self._schedules for line in schedule.ledger.logged if SO_FAR not in line}

    def skip_to(self, epoch: int) -> int:
        """Go as near to the epoch as can be done without reading, and return the epoch that comes next."""
        for schedule in self._schedules:
            schedule.go_to_epoch(0 if self.plan.runs_on else epoch)
        return self._schedules[0].start.epoch

    def _cut(self, step: GlobalBatch) -> GlobalBatch:
        size, extra = divmod(len(step.samples), self._world_size)
        if size:
            return step._replace(sizes=[size + 1] * extra + [size] * (self._world_size - extra))
        self.ledger.count(repeated=self._world_size - extra)
        return GlobalBatch([step.samples[rank % extra] for rank in range(self._world_size)], [1] * self._world_size)


class _WorkersInThisProcess(Workers):
    """Gives each worker readers of its own, but no process."""

    def new_pool(self, server: Server, options: LoadOptions, *, as_only_one: bool) -> Pool:
        return Pool(server, options.num_workers, partial(_answers, options.num_workers))


@contextmanager
def _fewer_collections(world_size: int) -> Iterator[None]:
    """Let the garbage collector wait for more objects than one step of all ranks holds.

    Otherwise it takes them for long-lived, and goes through the whole process every few steps.
    """
    youngest, *older = gc.get_threshold()
    if youngest:  # 0 turns it off
        gc.set_threshold(max(youngest, _OBJECTS_OF_A_RANK * world_size), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)


def _noting(schedule: Schedule, ids: list[Any]) -> Iterator[list[Any]]:
    """A batch sampler that keeps the ids of the latest batch in ``ids``."""
    for batch_ids in schedule.batches():
        ids[:] = batch_ids
        yield batch_ids


def _answers(workers: int, server: Server, calls: Iterable[Call | None]) -> Iterator[Any]:
    servers = cycle([Server(None, server.jobs) for _ in range(workers)])
    return (next(servers)[call] for call in calls)


def _joined(batches: list[Batch]) -> GlobalBatch:
    task = None
    if isinstance(batches[0], dict):
        task = batches[0]["task"]
        if isinstance(task, list):
            task = [name for batch in batches for name in batch["task"]]
        batches = [batch["batch"] for batch in batches]
    return GlobalBatch(list(chain.from_iterable(batches)), list(map(len, batches)), task)
