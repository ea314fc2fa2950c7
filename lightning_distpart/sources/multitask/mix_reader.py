"""Reading the samples of tasks that share a batch, in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.runtime.copies import sendable
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.index_feed import fetcher_for
from lightning_distpart.sources.libraries.read_ahead import ReadAhead
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.position import Position
from lightning_distpart.sources.stream.whole import Slicer, StepInfo


class MixRows(NamedTuple):
    """One batch, as planned."""

    device: int
    """The rank, or the virtual one."""
    tasks: list[int]
    indices: list[int]
    """For a stream, the running position."""
    positions: Ints

    def put(self, task: int, values: Sequence[Any], into: list[Any]) -> None:
        """Put a value into each of a task's rows."""
        for row, value in zip((row for row, own in enumerate(self.tasks) if own == task), values, strict=True):
            into[row] = value


class MixRequest(NamedTuple):
    """This rank's batches of one step."""

    batches: Sequence[MixRows]
    epoch: int
    counts: list[dict[int, list[int]]]
    """How many samples each device takes of each stream, in the steps since this worker's last. This one is last."""
    coming: Sequence[Sequence[MixRows]]
    """Now and then, the steps that this worker is likely to be asked for from now on, to read them ahead."""


def collated(maker: BatchMaker, planned: MixRows, samples: list[Sample], ids: list[int], name: object) -> Batch:
    """``name`` is that of the first row's task."""
    if maker.collate_may_draw:
        maker.key = derive_key(planned.tasks[0], "mix", int(planned.positions[0]))
    return maker.collated(samples, TracedIds(ids, None), lambda one: f"sample {one} of task {name!r}")[0]


class MixReader:
    """Lives in a worker. It reads the indexed tasks, and the streams that begin at ``starts``, and collates them.

    Where other tasks' samples have yet to be added, it gives each batch as a list with gaps.
    """

    def __init__(
        self, settings: Sequence[ReadSettings], starts: Mapping[int, Position], gaps: set[int], job: Job
    ) -> None:
        jobs: list[Job] = job.data
        self._names, self._has_gaps = [own.job for own in settings], bool(gaps)
        self._slicers = {task: Slicer(settings[task], start, jobs[task]) for task, start in starts.items()}
        indexed = [task for task in range(len(jobs)) if task not in starts and task not in gaps]
        self._fetchers = {task: fetcher_for(jobs[task], training=True) for task in indexed}
        self._keys = np.array([derive_key(own.seed, "train task") for own in settings], np.uint64)
        self._makers = {own.layout.rank: BatchMaker(job, own) for own in settings[0].of_devices()}
        self._seeded = any(fetcher.needs_seeds for fetcher in self._fetchers.values())
        datasets = {task: one.dataset for task, one in self._fetchers.items()}
        self._ahead = ReadAhead(datasets, {task: datasets[task] for task in indexed if self._fetchers[task].is_plain})

    def __call__(self, request: MixRequest) -> tuple[list[Batch], dict[int, StepInfo]]:
        direct = self._ahead.indexable(request.coming)
        batches, infos = [self._indexed(planned, request.epoch, direct) for planned in request.batches], {}
        for task, slicer in self._slicers.items():
            of_devices, infos[task] = slicer([counts[task] for counts in request.counts])
            for planned, samples, batch in zip(request.batches, of_devices, batches, strict=True):
                planned.put(task, samples, batch)
        if self._has_gaps:
            return sendable(batches), infos
        return [
            collated(self._makers[planned.device], planned, samples, planned.indices, self._names[planned.tasks[0]])
            for planned, samples in zip(request.batches, batches, strict=True)
        ], infos

    def _indexed(self, planned: MixRows, epoch: int, direct: Mapping[int, Any]) -> list[Sample]:
        """Return the batch's samples, with None for those of streams."""
        pairs = zip(planned.tasks, planned.indices, strict=True)
        samples = [direct[task][index] if task in direct else None for task, index in pairs]
        if len(direct) == len(self._fetchers):
            return samples
        rows_of: dict[int, list[int]] = {}
        for row, task in enumerate(planned.tasks):
            if task in self._fetchers and task not in direct:
                rows_of.setdefault(task, []).append(row)
        seeds = stream_seeds(self._keys[planned.tasks][:, None], planned.positions) if self._seeded else None
        with self._makers[planned.device].apart_from_the_model(needed=self._seeded):
            for task, rows in rows_of.items():
                indices, own_seeds = [planned.indices[row] for row in rows], None if seeds is None else seeds[rows]
                planned.put(task, self._fetchers[task].samples(indices, epoch, own_seeds, self._names[task]), samples)
        return samples
