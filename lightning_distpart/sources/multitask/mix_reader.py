"""Reading the samples of tasks that share a batch, in a worker. The feed in `by_sample.py` says which to read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.core.plan import Batch
from lightning_distpart.data import Sample
from lightning_distpart.data.copies import sendable
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.distributed.activity import Activity
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.seeding.generators import stream_seeds
from lightning_distpart.sources.index_feed import fetcher_for
from lightning_distpart.sources.libraries.read_ahead import Block, reads_ahead_safely
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.position import Position
from lightning_distpart.sources.stream.whole import Slicer, StepInfo
from lightning_distpart.workers.pool import Job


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


def collated(maker: BatchMaker, planned: MixRows, samples: list[Sample], name: object) -> Batch:
    """Collate a batch of several tasks. ``name`` is that of the first row's task."""
    maker.key = derive_key(planned.tasks[0], "mix", int(planned.positions[0]))
    return maker.collated(samples, TracedIds(planned.indices, None), lambda one: f"sample {one} of task {name!r}")[0]


class MixReader:
    """Lives in a worker. It reads the indexed tasks, and the streams that begin at ``starts``, and collates them.

    Where other tasks' samples have yet to be added, it gives each batch as a list with gaps.
    """

    def __init__(
        self, settings: Sequence[ReadSettings], starts: Mapping[int, Position], gaps: set[int], job: Job
    ) -> None:
        jobs: list[Job] = job.data
        self._names = [own.job for own in settings]
        self._has_gaps = bool(gaps)
        self._slicers = {task: Slicer(settings[task], start, jobs[task]) for task, start in starts.items()}
        indexed = [task for task in range(len(jobs)) if task not in starts and task not in gaps]
        self._fetchers = {task: fetcher_for(jobs[task], training=True) for task in indexed}
        self._keys = np.array([derive_key(own.seed, "train task") for own in settings], np.uint64)
        self._makers = {own.layout.rank: BatchMaker(job, own) for own in settings[0].of_devices()}
        self._plain = {task: fetcher.dataset for task, fetcher in self._fetchers.items() if fetcher.is_plain}
        self._blocks: dict[int, Block] = {}

    def __call__(self, request: MixRequest) -> tuple[list[Batch], dict[int, StepInfo]]:
        if request.coming:
            self._read_ahead(request.coming)
        direct = self._plain | {task: block for task, block in self._blocks.items() if block.is_current}
        batches = [self._indexed(planned, request.epoch, direct) for planned in request.batches]
        infos = {}
        for task, slicer in self._slicers.items():
            of_devices, infos[task] = slicer([counts[task] for counts in request.counts])
            for planned, samples, batch in zip(request.batches, of_devices, batches, strict=True):
                planned.put(task, samples, batch)
        if self._has_gaps:
            return sendable(batches), infos
        return [
            collated(self._makers[planned.device], planned, samples, self._names[planned.tasks[0]])
            for planned, samples in zip(request.batches, batches, strict=True)
        ], infos

    def _read_ahead(self, steps: Sequence[Sequence[MixRows]]) -> None:
        indices = defaultdict(list)
        for batch in chain.from_iterable(steps):
            for task, index in zip(batch.tasks, batch.indices, strict=True):
                indices[task].append(index)
        self._blocks = {}
        with Activity("reading its tasks' next samples"):
            for task, fetcher in self._fetchers.items():
                with suppress(Exception):  # a bad sample is met again in its own batch, and named or replaced there
                    if reads_ahead_safely(fetcher.dataset):
                        self._blocks[task] = Block(fetcher.dataset, indices[task])

    def _indexed(self, planned: MixRows, epoch: int, direct: Mapping[int, Any]) -> list[Sample]:
        """Return the batch's samples, with None for those of streams. Tasks in ``direct`` need only be indexed."""
        pairs = zip(planned.tasks, planned.indices, strict=True)
        samples = [direct[task][index] if task in direct else None for task, index in pairs]
        if len(direct) == len(self._fetchers):
            return samples
        rows_of = defaultdict(list)
        for row, task in enumerate(planned.tasks):
            if task in self._fetchers and task not in direct:
                rows_of[task].append(row)
        seeds = stream_seeds(self._keys[planned.tasks][:, None], planned.positions)
        with self._makers[planned.device].apart_from_the_model():
            for task, rows in rows_of.items():
                indices = [planned.indices[row] for row in rows]
                planned.put(task, self._fetchers[task].samples(indices, epoch, seeds[rows], self._names[task]), samples)
        return samples
