"""Map-style datasets: the kinds that this package reads, and seeing through PyTorch's `Subset`."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, Subset


class Indexable(Protocol):
    """A map-style dataset, or anything else with a length and the indices 0, 1, 2, ..."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class WholeBatches(Dataset[Any], ABC):
    """A dataset whose samples cannot be read apart and collated, as in a graph, where they share neighbours."""

    @abstractmethod
    def read_batch(self, indices: list[int], step_key: int, batch_size: int) -> Any:
        """``step_key`` is the same on all ranks. ``batch_size`` is that of a full batch."""


class DatasetView(Dataset[Any], ABC):
    """Makes other samples out of those of the user's ``dataset``, which is still the one to show to the user's code."""

    dataset: Any

    @abstractmethod
    def read_or_patch(self, indices: list[int], tolerance: Any) -> list[Any]:
        """Return the samples, with a `Patch` for each that needs one of the user's which cannot be read.

        `Patch` and the ``tolerance`` are those of `workers.tolerance`.
        """


def is_plain_subset(dataset: object) -> bool:
    """Whether this is a `Subset` that only maps indices."""
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, Subset) and all(getattr(type(dataset), m) is getattr(Subset, m) for m in methods)


def beneath_subsets(dataset: Any) -> Any:
    """Return the dataset that any plain Subsets are made of."""
    while is_plain_subset(dataset):
        dataset = dataset.dataset
    return dataset


def indices_beneath_subsets(dataset: Any, indices: list[int]) -> list[Any]:
    """Translate indices of ``dataset`` into indices of ``beneath_subsets(dataset)``."""
    while is_plain_subset(dataset):
        chosen = dataset.indices
        if isinstance(chosen, torch.Tensor | np.ndarray):
            indices = chosen[indices].tolist()
        else:
            indices = [chosen[index] for index in indices]
            if indices and isinstance(indices[0], np.integer | torch.Tensor):
                indices = [int(index) for index in indices]
        dataset = dataset.dataset
    return indices


def subset_indices(dataset: Any) -> NDArray[Any] | None:
    """Return all the indices of ``beneath_subsets(dataset)`` that a Subset holds, or None if this is not one."""
    indices = None
    while is_plain_subset(dataset):
        chosen = np.asarray(dataset.indices.cpu() if isinstance(dataset.indices, torch.Tensor) else dataset.indices)
        indices = chosen if indices is None or not len(indices) else chosen[indices]
        dataset = dataset.dataset
    return indices
