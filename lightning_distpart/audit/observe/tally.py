"""Counting what one rank consumes from one loader. The checks read the `Shard` that comes of it."""

import time
from array import array
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_distpart.audit.idsets import Bitmap, Sketch, checksum_of
from lightning_distpart.audit.observe.contents import (
    ANY_BATCH_SIZE,
    Contents,
    ContentSketch,
    count_samples,
    is_on_accelerator,
)
from lightning_distpart.audit.observe.recording import IndexedBatches, IndexRecorder
from lightning_distpart.audit.observe.records import Account, Identification, SampleId, Shard
from lightning_distpart.data.datasets import indices_beneath_subsets
from lightning_distpart.data.fingerprint import field_fingerprints
from lightning_distpart.data.ids import as_ids
from lightning_distpart.distributed.watchdog import team_progress
from lightning_distpart.loading.loader import PartitionedLoader, Pass, bad_samples_of

_HEAD_SAMPLES = 256
_HEAD_OF_BATCH = 64
_MOST_UNREAD_BATCHES = 256
_MOST_TASKS = 10_000
_FEWEST_WAITS = 8


@dataclass(eq=False)
class Tally:
    """One epoch of one loader, in a bit for each index or in bounded memory. It is iterated in the loader's place."""

    loader: Any
    recorder: IndexRecorder | None
    prefetched: Callable[[], bool]
    """Whether Lightning fetches one batch ahead, as it does from a loader without a length."""
    shard: Shard
    identification: Identification
    ids: Bitmap | Sketch
    sample_id: SampleId | None
    members: Bitmap | None
    """Also gets each index, as one of the dataset beneath any Subsets."""
    has_peers: bool
    sketch_capacity: int
    """For each worker's contents. With 0 they are not sketched."""
    has_run_out: bool = False
    """If the loader begins again within the epoch, its samples repeat by design."""

    def __post_init__(self) -> None:
        self._waits = array("f")
        """The seconds that each batch took to come."""
        self._sampling = self.shard.sampling
        self._head_samples = self._batches = 0
        self._unread: list[torch.Tensor] = []

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        pairs = ((batch, None) for batch in self.loader) if self.recorder is None else self.recorder.start()
        return Pass(self._counted(pairs))

    def _counted(self, pairs: IndexedBatches) -> Iterator[object]:
        # A prefetched batch may never be used, so it counts only once the next one is asked for.
        late = self.prefetched()
        asked_at = _own_clock()
        for batch, indices in pairs:
            self._waits.append(_own_clock() - asked_at)
            substitutes = _substitutes_in_last_batch(self.loader)
            if not late:
                self._record(batch, indices, substitutes)
            yield batch
            if late:
                self._record(batch, indices, substitutes)
            asked_at = _own_clock()
        self.has_run_out = True

    def _record(self, batch: object, indices: list[Any] | None, substitutes: Collection[int]) -> None:
        """Count a batch. ``substitutes`` are the rows that stand in for bad samples, and repeat others by design."""
        shard = self.shard
        if indices and (rows := self._sampling.packed_rows):
            indices = [index % rows for index in indices]
        ids = self._identify(batch, indices)
        count = count_samples(batch, self._sampling.batch_size) if ids is None else len(ids)
        in_head = self._head_samples < _HEAD_SAMPLES or shard.steps < max(4, 2 * self._sampling.workers)
        if isinstance(ids, torch.Tensor):
            ids = as_ids(ids) if substitutes or self.has_peers or in_head else self._postpone(ids)
        ids = ids or []
        if substitutes and self.identification == "ids":
            ids = [one for row, one in enumerate(ids) if row not in substitutes]
        shard.seen += count
        shard.largest_batch = max(shard.largest_batch, count)
        if isinstance(batch, Mapping) and "task" in batch:
            self._count_tasks(as_ids(batch["task"]), count)
        if self.has_peers:
            shard.order = checksum_of(ids, shard.order)
            if shard.steps.bit_count() <= 1:  # ever further apart, since a large batch is slow to digest
                shard.fields[shard.steps] = field_fingerprints(batch)
        if not self.has_run_out:
            shard.first_pass += count
            self._add_ids(ids, indices)
            if in_head:
                self._extend_head(batch, ids)
            # To read a batch on an accelerator would make every step wait.
            if self.sketch_capacity and batch is not None and not is_on_accelerator(batch):
                self._sketch(batch)
        self._batches += 1
        shard.steps = self._batches // self._sampling.turns

    def summary(self, account: Account, *, final: bool) -> Shard:
        """Bring the shard up to date, and return it."""
        self._read_postponed()
        shard = self.shard
        shard.bad_samples = bad_samples_of(self.loader)
        shard.data_wait = sum(self._waits)
        if len(later := self._waits[1:]) >= _FEWEST_WAITS:  # the first is for the workers to start
            shard.quarter_waits = [quarter.mean() for quarter in np.array_split(later, 4)]
        if final:
            length = self._sampling.length
            shard.complete = self.has_run_out if length is None else shard.steps + account.empty_batches >= length
            if self.identification != "contents" and not shard.lost:
                shard.unique = min(len(self.ids), shard.seen)  # a sketch's estimate may be too high
        return shard

    def _identify(self, batch: Any, indices: list[Any] | None) -> list[Hashable] | torch.Tensor | None:
        """Return the samples' ids, or None if they have none. A tensor of ids is returned unread."""
        if self.identification == "contents":
            return None
        if self.identification == "ids" and self.sample_id is not None:
            try:
                return _ids_from(batch, self.sample_id)
            except Exception as error:  # raised at the next review, where every rank can raise it
                self.shard.id_error = repr(error)
                return None
        if indices is None:
            self.shard.lost = (
                "the loader's batches could not be matched with its indices; were persistent workers started earlier?"
            )
        elif self.identification == "root indices":
            return as_ids(indices_beneath_subsets(self.loader.dataset, indices))
        return indices

    def _add_ids(self, ids: list[Hashable], indices: list[Any] | None) -> None:
        try:
            self.ids.add(ids)
            if self.members is not None and indices:
                self.members.add(indices_beneath_subsets(self.loader.dataset, indices))
        except (TypeError, ValueError, IndexError) as error:
            self.shard.lost = str(error)

    def _postpone(self, ids: torch.Tensor) -> list[Hashable]:
        """To read a tensor of ids in each step would make it wait for an accelerator."""
        if not self.has_run_out:
            self._unread.append(ids.clone())
        if len(self._unread) == _MOST_UNREAD_BATCHES:
            self._read_postponed()
        return []

    def _read_postponed(self) -> None:
        while self._unread:
            self._add_ids(as_ids(self._unread.pop(0)), None)

    def _count_tasks(self, names: list[Hashable], count: int) -> None:
        """``names`` has a task for each sample, or one for the batch."""
        shard = self.shard
        if len(shard.task_samples) > _MOST_TASKS:
            return
        if self._sampling.mixes_samples or len(set(names)) != 1:
            shard.mixes_tasks = True
            shard.task_samples.update(names)
            return
        name = names[0]
        shard.task_samples[name] += len(names) if len(names) > 1 else count
        if self._batches % self._sampling.turns:  # the step has been counted with its first batch
            return
        shard.task_steps[name] += 1
        shard.task_order = checksum_of(name, shard.task_order)

    def _extend_head(self, batch: object, ids: list[Hashable]) -> None:
        first = ids[:_HEAD_OF_BATCH]
        if self.identification == "contents" and batch is not None:
            contents = Contents(batch, self._sampling.batch_size)
            first = list(map(contents.digest, range(len(contents.keys))[:_HEAD_OF_BATCH]))
        self.shard.head.append(first)
        self._head_samples += len(first)

    def _sketch(self, batch: object) -> None:
        batch_size = self._sampling.batch_size or ANY_BATCH_SIZE
        contents = Contents(batch, batch_size)
        self._sketch_of("samples").add_samples(contents.keys, contents.digest)
        if batch_size == ANY_BATCH_SIZE:  # the loader does not say whether this is a batch, or one sample
            whole = checksum_of(contents.keys)
            self._sketch_of("batches").add_samples([whole], lambda _: contents.digest(0) + contents.digest(-1))

    def _sketch_of(self, unit: str) -> ContentSketch:
        worker = self.shard.steps % self._sampling.readers
        return self.shard.sketches[unit].setdefault(worker, ContentSketch(self.sketch_capacity))


def _ids_from(batch: Any, sample_id: SampleId) -> list[Hashable] | torch.Tensor:
    if batch is None:
        return []
    ids = sample_id(batch) if callable(sample_id) else batch[sample_id]
    if ids is None:
        raise TypeError("it gave None")
    return ids.detach() if isinstance(ids, torch.Tensor) and ids.ndim == 1 else as_ids(ids)


def _substitutes_in_last_batch(loader: object) -> Collection[int]:
    if not (isinstance(loader, PartitionedLoader) and loader.max_bad_samples and loader.mode == "train"):
        return ()
    changes = loader.sampler.given[-1].changes
    return () if changes is None else changes.names


def _own_clock() -> float:
    """It stops while a stream agrees on a step with the other ranks, or all would look as slow as the slowest."""
    return time.monotonic() - team_progress.seconds_waited
