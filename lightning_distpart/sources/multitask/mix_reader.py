"""Reading the samples of tasks that share a batch, in a worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.index_feed import fetcher_for
from lightning_distpart.sources.multitask.read_ahead import ReadAhead
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.marks import sample_digest
from lightning_distpart.sources.stream.mixed_shards import OwnShards, ReaderShares
from lightning_distpart.sources.stream.position import StreamPosition, WholeStream
from lightning_distpart.sources.stream.records import Trace


class MixRows(NamedTuple):
    """One batch, as planned."""

    device: int
    """The rank, or the virtual one."""
    reader: int
    """Among those of all ranks, for the tasks of which each reader has shards of its own."""
    tasks: list[int]
    indices: list[int]
    """For a stream, the running position."""
    positions: Ints


class MixRequest(NamedTuple):
    """The batches of one step that one worker is to make."""

    batches: list[MixRows]
    epoch: int
    spans: dict[int, tuple[int, int]]
    """For each stream that all readers pass over, the running positions that the step covers over all ranks."""
    coming: tuple[Ints, Ints] | None = None
    """The tasks and indices that this worker is likely to be asked for from now on, to read them ahead."""


@dataclass
class StreamCheck:
    """Where a stream stands after a step, with fingerprints of the samples just before its start and its end."""

    place: StreamPosition
    digest_before: str | None
    digest: str | None


@dataclass
class MixReply:
    """What a worker says of one request."""

    ids: list[list[int]]
    checks: dict[int, StreamCheck]
    statuses: list[tuple[int, tuple[Any, ...]]]
    """A task, and the `RankStatus` of one of its readers."""
    traces: list[dict[int, Trace]] = field(default_factory=list)
    """For each batch, what names the samples of each task that is a stream."""


class _RunningStream:
    """A stream's passes one after another, read forwards."""

    def __init__(self, job: Job, settings: ReadSettings, start: StreamPosition) -> None:
        self._maker, self._place = BatchMaker(job, settings), start
        self._stream = WholeStream(job.data, settings, start)
        self._samples = isolated(iter(self._stream))
        self._position = start.position
        self._last: Sample = None
        self._digest: str | None = None
        self._raw: dict[int, Sample] = {}
        """The step's samples, by position."""

    def read(self, positions: list[int], start: int, stop: int, key: int) -> tuple[list[Sample], StreamCheck]:
        """Return the transformed samples at these positions, of a step that goes from ``start`` to ``stop``."""
        digest_before = self._digest_at(start)
        self._stream.forget_before(start - 1)
        samples = [self._advance(position + 1) for position in positions]
        digest, self._raw = self._digest_at(stop), dict(zip(positions, samples, strict=True))
        samples = self._maker.transformed(samples, positions, key, self._stream.locate)
        return samples, StreamCheck(self._place, digest_before, digest)

    def trace(self, positions: list[int]) -> Trace:
        return self._stream.trace(positions, [self._raw[position] for position in positions])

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

    def __init__(
        self,
        settings: Sequence[ReadSettings],
        starts: Mapping[int, StreamPosition],
        shares: Mapping[int, ReaderShares],
        job: Job,
    ) -> None:
        jobs: list[Job] = job.data
        self._jobs, self._shares, self._names = jobs, shares, [own.job for own in settings]
        self._streams = {task: _RunningStream(jobs[task], settings[task], start) for task, start in starts.items()}
        self._own_shards: dict[tuple[int, int], OwnShards] = {}
        indexed = [task for task in range(len(jobs)) if task not in starts and task not in shares]
        self._fetchers = {task: fetcher_for(jobs[task], training=True) for task in indexed}
        self._keys = np.array([derive_key(own.seed, "train task") for own in settings], dtype=np.uint64)
        self._makers = {own.layout.rank: BatchMaker(job, own) for own in settings[0].of_devices()}
        self._seeded = any(fetcher.needs_seeds for fetcher in self._fetchers.values())
        self._plain: dict[int, Any] = {task: one.dataset for task, one in self._fetchers.items() if one.is_plain}
        self._ahead = ReadAhead({task: fetcher.dataset for task, fetcher in self._fetchers.items()})
        self._index_directly({})

    def __call__(self, request: MixRequest) -> tuple[list[Batch], MixReply]:
        if request.coming is not None:
            self._index_directly(self._ahead.read(*request.coming))
        elif self._ahead.is_stale():
            self._index_directly({})
        reply, streamed = MixReply([], {}, []), {}
        for task, span in request.spans.items():
            rows = (pair for one in request.batches for pair in zip(one.tasks, one.indices, strict=True))
            positions = [position for of_row, position in rows if of_row == task]
            samples, reply.checks[task] = self._streams[task].read(positions, *span, int(self._keys[task]))
            streamed[task] = iter(samples)
        return [self._batch(one, request.epoch, streamed, reply) for one in request.batches], reply

    def _index_directly(self, read_ahead: Mapping[int, Any]) -> None:
        direct = {**self._plain, **read_ahead}
        self._direct: list[Any] = [direct.get(task) for task in range(len(self._jobs))]
        """For each task, what its samples are had from by indexing, or None."""
        self._all_are_direct = len(direct) == len(self._jobs)

    def _batch(self, planned: MixRows, epoch: int, streamed: Mapping[int, Iterator[Sample]], reply: MixReply) -> Batch:
        direct, pairs = self._direct, zip(planned.tasks, planned.indices, strict=True)
        maker, ids, first = self._makers[planned.device], list(planned.indices), planned.tasks[0]
        reply.traces.append({})
        if self._all_are_direct:
            samples = [direct[task][index] for task, index in pairs]
        else:
            samples = [None if direct[task] is None else direct[task][index] for task, index in pairs]
            self._read_the_rest(samples, ids, planned, epoch, streamed, reply)
        reply.ids.append(ids)
        key = derive_key(first, "mix", int(planned.positions[0])) if maker.collate_may_draw else 0
        return maker.collated(samples, ids, key, lambda one: f"sample {one} of task {self._names[first]!r}")

    def _read_the_rest(
        self,
        samples: list[Sample],
        ids: list[int],
        planned: MixRows,
        epoch: int,
        streamed: Mapping[int, Iterator[Sample]],
        reply: MixReply,
    ) -> None:
        """Fill in the rows of the tasks that are not indexed directly."""
        rows_of: dict[int, list[int]] = {}
        for row, task in enumerate(planned.tasks):
            if self._direct[task] is None:
                rows_of.setdefault(task, []).append(row)
        if not rows_of:
            return
        seeds = stream_seeds(self._keys[planned.tasks][:, None], planned.positions) if self._seeded else None
        with self._makers[planned.device].apart_from_the_model(needed=self._seeded):
            for task, rows in rows_of.items():
                if task in self._fetchers:
                    indices = [planned.indices[row] for row in rows]
                    own_seeds = None if seeds is None else seeds[rows]
                    read = self._fetchers[task].samples(indices, epoch, own_seeds, self._names[task])
                elif task in streamed:
                    read = list(islice(streamed[task], len(rows)))
                    reply.traces[-1][task] = self._streams[task].trace([planned.indices[row] for row in rows])
                else:
                    read, own_ids, status = self._shards_of(task, planned.reader).read(len(rows))
                    reply.statuses.append((task, tuple(status)))
                    reply.traces[-1][task] = own_ids.trace
                    for row, own_id in zip(rows, own_ids, strict=True):
                        ids[row] = own_id
                for row, sample in zip(rows, read, strict=True):
                    samples[row] = sample

    def _shards_of(self, task: int, reader: int) -> OwnShards:
        if (task, reader) not in self._own_shards:
            self._own_shards[task, reader] = OwnShards(self._jobs[task], self._shares[task], reader)
        return self._own_shards[task, reader]
