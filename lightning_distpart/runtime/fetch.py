"""Reading one batch from a dataset: seeded, and by the fastest way that is safe."""

import struct
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, TensorDataset, default_collate, get_worker_info

from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.activity import Collating, WorkerSlots, add_to_error
from lightning_distpart.runtime.collation import quick_default_collate
from lightning_distpart.runtime.datasets import (
    DatasetView,
    Indexable,
    WholeBatches,
    beneath_subsets,
    indices_beneath_subsets,
)
from lightning_distpart.runtime.epochs import tell_epoch
from lightning_distpart.runtime.lazy_seeding import LazySeeding
from lightning_distpart.runtime.own_generators import DatasetGenerators, OwnGenerators
from lightning_distpart.runtime.reads import IndexReads
from lightning_distpart.runtime.seeding import (
    generators_preserved,
    reading,
    seeds_from_key,
    set_key_alone,
)
from lightning_distpart.runtime.tolerance import Failure, Patch, Tolerance, collate_patched

SeedSamples = bool | Literal["auto"]
SEEDING_CHOICES = ("auto", True, False)
Collate = Callable[[list[Any]], Any]
_UNINDEXABLE = {"torch.uint16", "torch.uint32", "torch.uint64"}  # index_select lacks them


class Request(NamedTuple):
    """All that a worker needs for one batch, so that it keeps no position of its own."""

    indices: list[int]
    epoch: int
    seeds: NDArray[np.uint32] | None = None  # (batch, generators)
    collate_key: int = 0
    step_key: int = 0
    batch_size: int = 0
    names: list[int] | None = None
    """What the user knows the samples by, if not by the indices."""
    task: object = None
    beside: Any = None
    """What the choice of a substitute depends on. See `Tolerance`."""

    def part(self, rows: slice) -> "Request":
        seeds, names = None if self.seeds is None else self.seeds[rows], self.names and self.names[rows]
        return self._replace(indices=self.indices[rows], seeds=seeds, names=names)


@dataclass
class ToldEpoch:
    """The epoch that a dataset was last told. Readers that share a dataset share this."""

    epoch: int = -1
    fixed: bool = False
    """Whether the dataset must not be told another, because training is using it."""


def step_key(seed: int, epoch: int, position: int, *, training: bool) -> int:
    """Evaluation's steps depend on the layout, so they all have one key."""
    return derive_key(seed, "train step", epoch, position) if training else derive_key(seed, "eval step")


class Fetcher(Dataset[Any]):
    """Turns a `Request` into a collated batch, in a worker or in the training process."""

    def __init__(
        self,
        dataset: Indexable,
        collate_fn: Collate,
        seed_samples: SeedSamples,
        told: ToldEpoch,
        tolerance: Tolerance | None = None,
    ) -> None:
        self.dataset, self._told = dataset, told
        self._leaf = leaf = beneath_subsets(dataset)
        # Looked up on the type: a wrapper that forwards unknown attributes must not have its __getitem__ skipped.
        self._batched = callable(getattr(type(leaf), "__getitems__", None)) and seed_samples is not True
        self._tensors = plain_tensors(leaf)
        runs_user_code = self._tensors is None and type(leaf) not in (list, tuple, range, np.ndarray)
        self.reads_whole_batches = isinstance(leaf, WholeBatches)
        self.has_own_collate = collate_fn is not default_collate
        self._collate = collate_fn if self.has_own_collate else quick_default_collate
        self.seeds_reads = seed_samples is not False and runs_user_code and not self.reads_whole_batches
        self._seeds_collate = seed_samples is not False and self.has_own_collate
        self.needs_seeds = runs_user_code or self.has_own_collate
        self._generators, self._collate_generators = DatasetGenerators(leaf), OwnGenerators(collate_fn)
        self.is_plain = leaf is dataset and not runs_user_code and not hasattr(leaf, "set_epoch")
        """Whether ``dataset[index]`` is all that there is to reading a sample."""
        self._lazy = LazySeeding(leaf) if self.seeds_reads and seed_samples == "auto" and not self._batched else None
        self._tolerance = tolerance if runs_user_code and not self.reads_whole_batches else None

    def __getstate__(self) -> dict[str, Any]:
        """What has been found in the dataset is known by ids that hold only in this process."""
        return {**vars(self), "_generators": None, "_collate_generators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._generators, self._collate_generators = DatasetGenerators(self._leaf), OwnGenerators(self._collate)

    def __getitem__(self, request: Request) -> Any:
        if self._tensors is not None and not self.has_own_collate:
            return self._rows_of(self._tensors, self._beneath(request.indices, request.epoch))
        reads = self._reads(request)
        names = reads.names
        if request.seeds is None:
            samples = self._read(reads, request)
            with Collating(names):
                return self._collate(samples)
        # Lazy seeding puts the generators back by itself, but a substitute is read alone and fully seeded.
        is_lazy = self._tolerance is None and self._seeds_lazily(request)
        seeds_all = self.seeds_reads and not is_lazy
        shares_generators = (seeds_all or self._seeds_collate) and get_worker_info() is None
        outer_key = reading.key
        try:
            with generators_preserved() if shares_generators else nullcontext():
                if self._tolerance is not None:
                    samples = self._read_or_patch(reads, request, self._tolerance)
                    with Collating(names):
                        return collate_patched(partial(self._collated, request=request), samples)
                samples = self._read(reads, request, as_batch=self.reads_whole_batches, is_lazy=is_lazy)
                if self.reads_whole_batches and not self.has_own_collate:
                    return samples
                with Collating(names):
                    return self._collated(samples, request)
        except StopIteration as error:
            raise RuntimeError("The dataset or collate_fn raised StopIteration, which would cut the epoch.") from error
        finally:
            reading.key = outer_key

    def samples(self, indices: list[int], epoch: int, seeds: NDArray[np.uint32] | None, task: object) -> list[Any]:
        """Read without collating. The caller looks after the model's generators."""
        request = Request(indices, epoch, seeds, task=task)
        if self._tolerance is not None:
            return self._read_or_patch(self._reads(request), request, self._tolerance)
        return self._read(self._reads(request), request)  # type: ignore[no-any-return]

    def attempts(self, request: Request, reads: IndexReads | None = None) -> list[Any]:
        """As `samples`, with a `Failure` for each that raises. None is read twice, unless the dataset reads batches."""
        samples: list[Any] = []
        while (done := len(samples)) < len(request.indices):
            rest = request.part(slice(done, None)) if done else request
            reads = self._reads(rest) if done or reads is None else reads
            try:
                with reads:
                    read = self._read_into(samples, reads, rest)
            except Exception as error:
                if reads.row is None and len(rest.indices) > 1:
                    for row in range(len(rest.indices)):
                        samples += self.attempts(rest.part(slice(row, row + 1)))
                else:
                    samples.append(Failure(error))
            else:
                return read if read is samples else self._as_samples(read, len(rest.indices))
        return samples

    def _as_samples(self, read: Any, count: int) -> list[Any]:
        if isinstance(read, list | tuple) and len(read) == count:
            return list(read)
        raise TypeError(
            f"max_bad_samples needs the samples of a batch apart, but {type(self._leaf).__name__}.__getitems__ gave a "
            f"{type(read).__name__} for {count} indices. Return a list of the samples, and join them in collate_fn."
        )

    def _read_or_patch(self, reads: IndexReads, request: Request, tolerance: Tolerance) -> list[Any]:
        if isinstance(self._leaf, DatasetView):
            with reads:
                return self._leaf.read_or_patch(reads.all_at_once(), tolerance)
        samples = self.attempts(request, reads)
        if Failure not in map(type, samples):
            return samples
        taken = list(request.indices)
        for row, sample in enumerate(samples):
            if type(sample) is Failure:
                own = request.part(slice(row, row + 1))
                assert own.seeds is not None
                read = partial(self._substitute, own, taken, row)
                samples[row] = tolerance.patch_index(own.indices[0], sample, int(own.seeds[0, -1]), own.beside, read)
        return self._read_together(samples, request._replace(indices=taken, names=None)) if self._batched else samples

    def _substitute(self, own: Request, taken: list[Any], row: int, index: Any) -> Any:
        """It is seeded as the sample that it replaces would have been."""
        taken[row] = index
        return self.attempts(own._replace(indices=[index], names=None))[0]

    def _read_together(self, samples: list[Any], request: Request) -> list[Any]:
        """A dataset that reads batches may pad their samples to one length, so those that are kept need one call."""
        rows = [row for row, sample in enumerate(samples) if type(sample) is not Patch or sample.name is not None]
        seeds = None if request.seeds is None else request.seeds[rows]
        again = self.attempts(request._replace(indices=[request.indices[row] for row in rows], seeds=seeds))
        for row, sample in zip(rows, again, strict=True):
            if type(sample) is not Failure:
                samples[row] = replace(samples[row], sample=sample) if type(samples[row]) is Patch else sample
        return samples

    def _reads(self, request: Request) -> IndexReads:
        keys = self._beneath(request.indices, request.epoch)
        if isinstance(self._leaf, DatasetView):  # a packed row's index also holds the key of its pass
            return IndexReads(keys, [key % len(self.dataset) for key in keys], request.task, "packed row")
        return IndexReads(keys, request.names or request.indices, request.task)

    def _rows_of(self, tensors: tuple[torch.Tensor, ...], indices: list[int]) -> Any:
        # Quicker than np.array, and unlike np.fromiter it refuses a float.
        numbers = np.frombuffer(bytearray(struct.pack(f"{len(indices)}q", *indices)), np.int64)
        numbers[numbers < 0] += len(self._leaf)  # a Subset or a user's sampler may count from the end
        rows = torch.from_numpy(numbers)
        columns = [tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device)) for tensor in tensors]
        return columns[0] if isinstance(self._leaf, torch.Tensor) else columns

    def _beneath(self, indices: list[int], epoch: int) -> list[Any]:
        if epoch != self._told.epoch and not self._told.fixed:  # a persistent worker has its own copy of the dataset
            self._told.epoch = epoch
            tell_epoch(self.dataset, epoch)
        return indices if self._leaf is self.dataset else indices_beneath_subsets(self.dataset, indices)

    def _read(self, reads: IndexReads, request: Request, *, as_batch: bool = False, is_lazy: bool = False) -> Any:
        with reads:
            try:
                if as_batch:
                    return self._leaf.read_batch(reads.all_at_once(), request.step_key, request.batch_size)
                return self._read_into([], reads, request, is_lazy=is_lazy)
            except Exception as error:
                add_to_error(error, f"It was raised while {reads.describe()}.")
                raise

    def _read_into(self, samples: list[Any], reads: IndexReads, request: Request, *, is_lazy: bool = False) -> Any:
        """Return ``samples``, filled, or whatever ``__getitems__`` gives. If a read fails, ``reads.row`` says which.

        ``is_lazy`` says that lazy seeding has just been found to apply.
        """
        leaf, seeds = self._leaf, request.seeds
        if seeds is None:
            samples += [leaf[index] for index in reads.one_by_one()]
        elif self._lazy is not None and not samples and (is_lazy or self._seeds_lazily(request)):
            self._lazy.read(samples, lambda: (leaf[index] for index in reads.one_by_one()), lambda: seeds)
        elif self.seeds_reads:
            return self._read_seeded(samples, reads, request.epoch, seeds)
        elif self._batched:
            set_key_alone(seeds[0].tolist())
            return leaf.__getitems__(reads.all_at_once())
        else:
            # Looked up only if it is asked for, so that reading costs what it does in a stock loader.
            reading.key = lambda: int(seeds[reads.row or 0, -1])
            for index in reads.one_by_one():
                samples.append(leaf[index])
        return samples

    def _seeds_lazily(self, request: Request) -> bool:
        return self._lazy is not None and self._lazy.applies(len(request.indices))

    def _read_seeded(self, samples: list[Any], reads: IndexReads, epoch: int, seeds: NDArray[np.uint32]) -> Any:
        held = self._generators.of_batch(reads.keys, epoch)
        if self._batched:
            return held[0].call(self._leaf.__getitems__, reads.all_at_once(), seeds[0].tolist())
        read = partial(getitem, self._leaf)
        with ExitStack() as stack:
            for generators in filter(None, dict.fromkeys(held)):
                stack.enter_context(generators.for_batch(int(seeds[0, -1])))
            for generators, index, sample_seeds in zip(held, reads.one_by_one(), seeds.tolist(), strict=True):
                samples.append(generators.call(read, index, sample_seeds))
        return samples

    def _collated(self, samples: Any, request: Request) -> Any:
        if self._seeds_collate:
            self._collate_generators.refresh(request.epoch)
            seeds = seeds_from_key(request.collate_key)
            return self._collate_generators.call(self._collate, samples, seeds, repeatable=False)
        if self.has_own_collate:
            set_key_alone(seeds_from_key(request.collate_key))
        return self._collate(samples)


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
    dataset = info.dataset.dataset
    object.__setattr__(info, "dataset", dataset.dataset if isinstance(dataset, DatasetView) else dataset)
    if worker_init_fn is not None:
        true_place = info.id, info.num_workers
        _set_place(info, *((0, 1) if as_only_one else true_place))
        worker_init_fn(worker_id)
        _set_place(info, *true_place)


def _set_place(info: Any, worker_id: int, workers: int) -> None:
    object.__setattr__(info, "id", worker_id)
    object.__setattr__(info, "num_workers", workers)


def unchanged(batch: Any) -> Any:
    return batch


def plain_tensors(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Return the tensors that make up the dataset, if indexing them is all that it does."""
    is_tensor_dataset = isinstance(dataset, TensorDataset) and type(dataset).__getitem__ is TensorDataset.__getitem__
    tensors = dataset.tensors if is_tensor_dataset and not hasattr(dataset, "__getitems__") else (dataset,)
    plain = all(type(t) is torch.Tensor and t.layout is torch.strided and not t.is_nested for t in tensors)
    return tuple(tensors) if plain and _UNINDEXABLE.isdisjoint(str(t.dtype) for t in tensors) else None
