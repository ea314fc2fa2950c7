"""The sources that PyTorch's own samplers amount to."""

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

from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.source import Source
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform, UniformSubset
from lightning_distpart.sources.weighted import Weighted


def runs_as(value: object, kind: Any) -> bool:
    """Whether the value is of this class, and has not replaced its iteration."""
    return isinstance(value, kind) and type(value).__iter__ is kind.__iter__


def source_behind(loader: DataLoader[Any]) -> Source | None:
    """Return the source that draws as the loader does, or None if its sampling is the user's own."""
    dataset: Any = loader.dataset
    if loader.batch_sampler is None or not runs_as(loader.batch_sampler, BatchSampler):
        return None
    if isinstance(dataset, IterableDataset):
        return Stream(dataset)
    return source_of_sampler(dataset, loader.batch_sampler.sampler)  # type: ignore[attr-defined]


def source_of_sampler(dataset: Indexable, sampler: Any) -> IndexedSource | None:
    if hasattr(sampler, "_source_for"):  # one of our drop-in samplers
        return sampler._source_for(_first(dataset, sampler._population))  # type: ignore[no-any-return]
    if runs_as(sampler, SubsetRandomSampler):
        return UniformSubset(dataset, sampler.indices)
    if runs_as(sampler, WeightedRandomSampler):
        options = {"num_samples": sampler.num_samples, "replacement": sampler.replacement}
        return Weighted(_first(dataset, len(sampler.weights)), sampler.weights, **options)
    if runs_as(sampler, DistributedSampler):
        return Uniform(_first(dataset, len(sampler.dataset)), shuffle=bool(sampler.shuffle))
    if runs_as(sampler, SequentialSampler):
        return Uniform(_first(dataset, len(sampler)), shuffle=False)
    if not runs_as(sampler, RandomSampler):
        return None
    dataset = _first(dataset, len(sampler.data_source))
    if sampler.replacement:
        return Weighted(dataset, np.ones(len(dataset)), num_samples=sampler.num_samples)
    return Uniform(dataset, num_samples=sampler.num_samples)


def _first(dataset: Any, count: int) -> Any:
    """A sampler that was made for fewer samples reaches only the first ones."""
    if count > len(dataset):
        raise ValueError(f"The sampler draws from {count} samples, but the loader's dataset has {len(dataset)}.")
    return dataset if count == len(dataset) else Subset(dataset, range(count))
