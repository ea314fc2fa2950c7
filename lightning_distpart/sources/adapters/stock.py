"""The sources that PyTorch's own samplers amount to, for upgrading a user's DataLoader."""

from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_distpart.core.source import Source
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform, UniformSubset
from lightning_distpart.sources.weighted import Weighted


def runs_as(value: object, kind: Any) -> bool:
    """Whether the value is of this class, and has not replaced its iteration."""
    return isinstance(value, kind) and type(value).__iter__ is kind.__iter__


def has_own_worker_init_fn(loader: Any) -> bool:
    """Lightning's seeding stays on a loader that an earlier run has used."""
    function = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    return function is not None and getattr(function, "__name__", "") != "pl_worker_init_function"


def source_behind(loader: DataLoader[Any]) -> Source | None:
    """Return the source that draws as the loader does, or None if its sampling is the user's own."""
    dataset: Any = loader.dataset
    if not runs_as(loader.batch_sampler, BatchSampler):
        return None
    if isinstance(dataset, IterableDataset):
        return Stream(dataset)
    return source_of_sampler(dataset, loader.batch_sampler.sampler)  # type: ignore[union-attr]


def source_of_sampler(dataset: Indexable, sampler: Any) -> IndexedSource | None:
    """Return the source that draws as the sampler does, or None if the sampler is the user's own."""
    if hasattr(sampler, "_source_for"):  # one of our drop-in samplers
        return sampler._source_for(dataset)  # type: ignore[no-any-return]
    if runs_as(sampler, SubsetRandomSampler):
        return UniformSubset(dataset, sampler.indices)
    if runs_as(sampler, WeightedRandomSampler):
        dataset = first_samples(dataset, len(sampler.weights))
        return Weighted(dataset, sampler.weights, num_samples=sampler.num_samples, replacement=sampler.replacement)
    if runs_as(sampler, DistributedSampler):
        return Uniform(first_samples(dataset, len(sampler.dataset)), shuffle=bool(sampler.shuffle))
    if runs_as(sampler, SequentialSampler):
        return Uniform(first_samples(dataset, len(sampler)), shuffle=False)
    if not runs_as(sampler, RandomSampler):
        return None
    dataset = first_samples(dataset, len(sampler.data_source))
    if sampler.replacement:
        return Weighted(dataset, np.ones(len(dataset)), num_samples=sampler.num_samples)
    return Uniform(dataset, num_samples=sampler.num_samples)


def first_samples(dataset: Any, count: int) -> Any:
    """A sampler that was made for fewer samples reaches only the first ones."""
    if count > len(dataset):
        raise ValueError(f"The sampler draws from {count} samples, but the loader's dataset has {len(dataset)}.")
    return dataset if count == len(dataset) else Subset(dataset, range(count))
