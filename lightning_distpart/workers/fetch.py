"""Reading one batch from a map-style dataset, and collating it.

A plan turns each batch into a `Request`, and a `Fetcher` answers that, in a worker or in the training process. It seeds
each sample with `seeding`, and under ``max_bad_samples`` it replaces those that cannot be read with `tolerance`.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset, default_collate, get_worker_info

from lightning_distpart.data import Sample
from lightning_distpart.data.datasets import (
    DatasetView,
    Indexable,
    WholeBatches,
    beneath_subsets,
    indices_beneath_subsets,
)
from lightning_distpart.data.epochs import tell_epoch
from lightning_distpart.distributed.activity import Collating, IndexReads, WorkerSlots, add_to_error
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.seeding.generators import (
    call_with_key,
    generators_preserved,
    sample_key_preserved,
    seeds_from_key,
    stream_seeds,
)
from lightning_distpart.seeding.indexing import only_indexes, refusing_draws
from lightning_distpart.seeding.own_generators import DatasetGenerators, OwnGenerators
from lightning_distpart.workers.tolerance import Failure, Patch, Tolerance, collate_patched

SeedSamples = bool | Literal["auto"]
SEEDING_CHOICES = ("auto", True, False)
Collate = Callable[[list[Any]], Any]
_UNINDEXABLE = {"torch.uint16", "torch.uint32", "torch.uint64"}  # which cannot be indexed by a tensor


class Request(NamedTuple):
    """All that a worker needs for one batch, so that it keeps no position of its own."""

    indices: list[int]
    epoch: int
    seeds: NDArray[np.uint32] | None = None
    """Four for each sample."""
    collate_key: int = 0
    step_key: int = 0
    """This and ``batch_size`` are for a dataset of `WholeBatches`."""
    batch_size: int = 0
    names: list[int] | None = None
    """What the user knows the samples by, if not by the indices."""
    task: object = None
    beside: Any = None
    """What the choice of a substitute depends on. See `Tolerance`."""
    seeded_by: tuple[int, Ints] | None = None
    """A key and ids in place of ``seeds``. The worker derives those, and only for a dataset that may draw."""

    def for_rows(self, rows: list[int], indices: list[int]) -> "Request":
        """Return a request for ``indices[row]`` of each of these rows, with the row's own seeds."""
        seeds = None if self.seeds is None else self.seeds[rows]
        return self._replace(indices=[indices[row] for row in rows], seeds=seeds, names=None)


@dataclass
class ToldEpoch:
    """The epoch that a dataset was last told. Readers that share a dataset share this."""

    epoch: int = -1
    fixed: bool = False
    """Whether the dataset must not be told another, because training is using it."""


def step_key(seed: int, epoch: int, position: int, *, training: bool) -> int:
    """Evaluation's steps depend on the layout, so they all have one key."""
    return derive_key(seed, "train step", epoch, position) if training else derive_key(seed, "eval step")


class Fetcher:
    """Turns a `Request` into a collated batch.

    Attributes:
        is_plain: Whether ``dataset[index]`` is all that there is to reading a sample.
    """

    _has_read_unseeded = False

    def __init__(
        self,
        dataset: Indexable,
        collate_fn: Collate,
        seed_samples: SeedSamples,
        told: ToldEpoch,
        tolerance: Tolerance | None = None,
    ) -> None:
        leaf = beneath_subsets(dataset)
        self.dataset = dataset
        self._leaf = leaf
        self._collate = collate_fn
        self._told = told
        self._tensors = plain_tensors(leaf)
        # Looked up on the type: a wrapper that forwards unknown attributes must not have its __getitem__ skipped.
        self._batched = callable(getattr(type(leaf), "__getitems__", None)) and seed_samples is not True
        self._reads_whole_batches = isinstance(leaf, WholeBatches)
        self._has_own_collate = collate_fn is not default_collate

        runs_user_code = not self._tensors and type(leaf) not in (list, tuple, range, np.ndarray)
        reads_users_samples = runs_user_code and not self._reads_whole_batches
        self.is_plain = leaf is dataset and not runs_user_code and not hasattr(leaf, "set_epoch")
        self._may_draw = reads_users_samples
        self._seeds_reads = seed_samples is not False and reads_users_samples
        self._seeds_collate = seed_samples is not False and collate_fn not in (default_collate, list, unchanged)
        self._may_skip_seeding = seed_samples == "auto" and not self._batched and not tolerance
        self._tolerance = tolerance if reads_users_samples else None
        self._generators = DatasetGenerators(leaf)
        self._collate_generators = OwnGenerators(collate_fn)

    def __getitem__(self, request: Request) -> Any:
        reads = self._reads(request)
        if self._tensors and not self._has_own_collate:
            return self._rows_of(self._tensors, reads.keys)
        skips_seeding = self._may_skip_seeding and only_indexes(self._leaf)
        if request.seeded_by and self._may_draw and not skips_seeding:
            request = request._replace(seeds=stream_seeds(*request.seeded_by))
        reseeds = self._seeds_collate or (self._seeds_reads and not skips_seeding)
        # Only the training process has a model, which draws from the same generators.
        with generators_preserved() if reseeds and not get_worker_info() else sample_key_preserved():
            samples = self._unseeded(request, reads) if skips_seeding else self._samples(request, reads)
            if self._reads_whole_batches and not self._has_own_collate:
                return samples
            collate = partial(self._own_collate, request) if self._has_own_collate else default_collate
            with Collating(reads.names):
                return collate_patched(collate, samples) if self._tolerance else collate(samples)

    def samples(self, indices: list[int], epoch: int, seeds: NDArray[np.uint32] | None, task: object) -> list[Sample]:
        """Read without collating. The caller looks after the model's generators."""
        request = Request(indices, epoch, seeds, task=task)
        return self._samples(request, self._reads(request))  # type: ignore[no-any-return]

    def attempts(self, request: Request) -> list[Sample | Failure]:
        """Read without collating, and give a `Failure` for each sample that raises."""
        reads = self._reads(request)
        if not self._batched:
            return self._read(request, reads, _attempt)  # type: ignore[no-any-return]
        count = len(request.indices)
        try:
            samples = self._read(request, reads)
        except Exception as error:
            if count == 1:
                return [Failure(error)]
            # Only reading them one by one shows which is at fault.
            return [self.attempts(request.for_rows([row], request.indices))[0] for row in range(count)]
        if isinstance(samples, list | tuple) and len(samples) == count:
            return list(samples)
        raise TypeError(
            f"max_bad_samples needs the samples of a batch apart, but {type(self._leaf).__name__}.__getitems__ gave a "
            f"{type(samples).__name__} for {count} indices. Return a list of the samples, and join them in collate_fn."
        )

    def _reads(self, request: Request) -> IndexReads:
        """Tell the dataset the request's epoch, and return the activity of reading it, which holds the keys."""
        # A persistent worker has its own copy of the dataset.
        if request.epoch != self._told.epoch and not self._told.fixed:
            self._told.epoch = request.epoch
            tell_epoch(self.dataset, request.epoch)
        keys = indices_beneath_subsets(self.dataset, request.indices)
        if isinstance(self._leaf, DatasetView):  # a packed row's index also holds the key of its pass
            return IndexReads(keys, [key % len(self.dataset) for key in keys], request.task, "packed row")
        return IndexReads(keys, request.names or request.indices, request.task)

    def _rows_of(self, tensors: tuple[torch.Tensor, ...], indices: list[int]) -> Any:
        """Return what ``default_collate`` would make of these rows, with one call for each tensor."""
        numbers = np.fromiter(map(operator.index, indices), np.int64)  # which refuses a float
        numbers[numbers < 0] += len(self._leaf)  # a Subset or a user's sampler may count from the end
        rows = torch.from_numpy(numbers)
        columns = [tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors]
        return columns[0] if isinstance(self._leaf, torch.Tensor) else columns

    def _unseeded(self, request: Request, reads: IndexReads) -> Any:
        """Read a dataset that cannot draw. Checking that takes a twentieth of a small step, so it is done once."""
        with nullcontext() if self._has_read_unseeded else refusing_draws(self._leaf):
            samples = self._samples(request._replace(seeds=None), reads)
        self._has_read_unseeded = True
        return samples

    def _samples(self, request: Request, reads: IndexReads) -> Any:
        """Read the samples. One that fails is named in the error, or under ``max_bad_samples`` becomes a `Patch`."""
        if self._tolerance:
            return self._read_or_patch(request, reads, self._tolerance)
        try:
            return self._read(request, reads)
        except Exception as error:
            add_to_error(error, f"It was raised while {reads.describe()}.")
            raise

    def _read(self, request: Request, reads: IndexReads, get: Callable[[Any, Any], Sample] = operator.getitem) -> Any:
        """Return a list of the samples, or whatever a dataset that reads batches gives."""
        leaf = self._leaf
        read = partial(get, leaf)
        with reads, ExitStack() as stack:
            if self._reads_whole_batches:
                return leaf.read_batch(reads.keys, request.step_key, request.batch_size)
            if request.seeds is None:
                return [read(key) for key in reads.one_by_one()]
            seeds = request.seeds.tolist()
            held = self._generators.of_batch(reads.keys, request.epoch) if self._seeds_reads else []
            calls: list[Any] = [generators.call for generators in held] or [call_with_key] * len(seeds)
            if self._batched:
                return calls[0](leaf.__getitems__, reads.keys, seeds[0])
            for generators in filter(None, dict.fromkeys(held)):
                stack.enter_context(generators.for_batch(seeds[0][-1]))
            return [call(read, key, own) for call, key, own in zip(calls, reads.one_by_one(), seeds, strict=True)]

    def _read_or_patch(self, request: Request, reads: IndexReads, tolerance: Tolerance) -> list[Sample | Patch]:
        if isinstance(self._leaf, DatasetView):
            with reads:
                return self._leaf.read_or_patch(reads.keys, tolerance)
        samples = self.attempts(request)
        failed = [row for row, sample in enumerate(samples) if type(sample) is Failure]
        taken = list(request.indices)

        def substitutes(row: int) -> Iterator[tuple[Any, Sample | Failure]]:
            """Each is seeded as the sample that it replaces would have been."""
            key = int(request.seeds[row, -1])  # type: ignore[index]
            for index in tolerance.substitutes_for(taken[row], key, request.beside):
                taken[row] = index
                yield tolerance.name_of(index), self.attempts(request.for_rows([row], taken))[0]

        for row in failed:
            samples[row] = tolerance.patch(tolerance.name_of(taken[row]), samples[row], substitutes(row))
        if failed and self._batched:
            self._read_together(samples, request, taken)
        return samples

    def _read_together(self, samples: list[Any], request: Request, taken: list[int]) -> None:
        """Read the kept samples again in one call, since a dataset that reads batches may pad them to one length."""
        rows = [row for row, sample in enumerate(samples) if type(sample) is not Patch or sample.name is not None]
        again = self.attempts(request.for_rows(rows, taken)) if rows else []
        for row, sample in zip(rows, again, strict=True):
            if type(sample) is not Failure:
                samples[row] = replace(samples[row], sample=sample) if type(samples[row]) is Patch else sample

    def _own_collate(self, request: Request, samples: Any) -> Any:
        seeds = seeds_from_key(request.collate_key)
        if not self._seeds_collate:
            return call_with_key(self._collate, samples, seeds)
        self._collate_generators.refresh(request.epoch)
        return self._collate_generators.call(self._collate, samples, seeds, repeatable=False)


def _attempt(dataset: Any, key: Any) -> Sample | Failure:
    try:
        return dataset[key]
    except Exception as error:
        return Failure(error)


def start_worker(
    worker_init_fn: Callable[[int], None] | None,
    worker_id: int,
    *,
    as_only_one: bool = False,
    slots: WorkerSlots | None = None,
) -> None:
    """Show the user's code its own dataset in ``get_worker_info()``, then run its ``worker_init_fn``.

    That of a stream sees one worker alone, because it may cut the stream down to a worker's share.
    """
    if slots is not None:
        slots.claim(worker_id)
    info: Any = get_worker_info()
    assign = partial(object.__setattr__, info)  # it refuses an ordinary assignment
    dataset = info.dataset.dataset
    assign("dataset", dataset.dataset if isinstance(dataset, DatasetView) else dataset)
    workers = info.num_workers
    if as_only_one:
        assign("id", 0)
        assign("num_workers", 1)
    if worker_init_fn:
        worker_init_fn(worker_id)
    assign("id", worker_id)
    assign("num_workers", workers)


def unchanged(batch: Any) -> Any:
    return batch


def plain_tensors(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Return the tensors that make up the dataset, if indexing them is all that it does."""
    is_tensor_dataset = isinstance(dataset, TensorDataset) and type(dataset).__getitem__ is TensorDataset.__getitem__
    tensors = dataset.tensors if is_tensor_dataset and not hasattr(dataset, "__getitems__") else (dataset,)
    plain = all(type(t) is torch.Tensor and t.layout is torch.strided and not t.is_nested for t in tensors)
    return tuple(tensors) if plain and _UNINDEXABLE.isdisjoint(str(t.dtype) for t in tensors) else None
