"""The real plans of all ranks, run in one process on a source that gives ids in place of samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice, repeat
from typing import Any, NamedTuple

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Batch, Context
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.core.sharing import spread
from lightning_distpart.core.source import Source
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.sources.grouped import Grouped
from lightning_distpart.sources.packed.rows import Row
from lightning_distpart.workers.pool import Call, Pool, Server
from lightning_distpart.workers.processes import LoadOptions, Workers


class GlobalBatch(NamedTuple):
    """One step, rank after rank."""

    samples: list[Any]
    """Indices, or a stream's raw samples. In a mixture, each is paired with its task."""
    sizes: list[int]
    shards: Sequence[int] = ()
    """For sharded data, how many shards each rank's batch is from."""


class Simulation:
    """One run, from its first epoch on.

    Args:
        source: A source without its data.
        context: That of the real run's rank 0.
    """

    def __init__(self, source: Source, context: Context) -> None:
        placement = replace(context.placement, world_size=1)
        devices = context.placement.devices().stop
        alone = replace(context, placement=placement, workers=0, team=Team(1))
        facts = source._facts()
        if facts.is_uncounted:
            source._plan(alone).prepare()
        # One rank stands for all, as it does for virtual devices. So none must wait, and a stream is read only once.
        if placement.virtual_devices is None:
            # Grouped shares out a short step by a rule of its own.
            has_own_cut = any(isinstance(one, Grouped) for one in (source, *facts.tasks.values()))
            if facts.slices_global_batches and (context.drop_last or not has_own_cut):  # it takes each step whole
                placement = replace(placement, ranks_in_one=devices)
            else:
                placement = replace(placement, virtual_devices=devices, stands_for_real=True)
        workers = context.workers if facts.own_share else 0
        self.schedule = Schedule(source, replace(alone, placement=placement, workers=workers), Ledger(quiet=True))
        self._ranks_in_one = placement.ranks_in_one
        self._has_shards = facts.own_share
        self._options = LoadOptions(list, False, persistent_workers=True, num_workers=workers)
        self._workers = _WorkersInThisProcess()

    def epoch(self, *, names_rows: bool = False) -> Iterator[GlobalBatch]:
        """Yield the next epoch's steps. With ``names_rows``, a stream's packed row is given as its documents' ids."""
        coming = self._batches(names_rows)
        while step := list(islice(coming, self.schedule.turns)):
            batches, shards = zip(*step, strict=True)
            samples = list(chain(*batches))
            sizes = list(map(len, batches))
            if (ranks := self._ranks_in_one) > 1:
                if len(samples) < ranks:  # a rank that would be left without a sample repeats one
                    self.schedule.ledger.count(repeated=ranks - len(samples))
                    samples = list(islice(cycle(samples), ranks))
                sizes = list(spread(len(samples), range(ranks)).values())
            yield GlobalBatch(samples, sizes, shards)

    def _batches(self, names_rows: bool) -> Iterator[tuple[list[Any], int]]:
        """Yield each batch's samples, and how many shards they are from."""
        schedule = self.schedule
        for batch in schedule.run(self._options, self._workers):
            given = schedule.given[-1]
            samples = samples_in(batch)
            rows = batch["batch"] if isinstance(batch, dict) else batch
            if names_rows and Row in map(type, rows):
                named = zip(rows, given.names() or (), samples, strict=True)
                samples = [name if type(row) is Row else sample for row, name, sample in named]
            yield samples, len(set(map(given.plan.shard_of, given.ids)) - {None}) if self._has_shards else 0


class _WorkersInThisProcess(Workers):
    """Gives each worker readers of its own, but no process."""

    def new_pool(self, server: Server, options: LoadOptions, *, as_only_one: bool) -> Pool:
        return Pool(server, options.num_workers, partial(_answers, options.num_workers))


def _answers(workers: int, server: Server, calls: Iterable[Call | None]) -> Iterator[Any]:
    servers = cycle([Server(None, server.jobs) for _ in range(workers)])
    return (next(servers)[call] for call in calls)


def samples_in(batch: Batch) -> list[Any]:
    """Return the samples of a batch that was collated into a list. Those of a mixture are paired with their task."""
    if not isinstance(batch, dict):
        return batch  # type: ignore[no-any-return]
    tasks = batch["task"] if isinstance(batch["task"], list) else repeat(batch["task"])
    return list(zip(tasks, batch["batch"], strict=False))
