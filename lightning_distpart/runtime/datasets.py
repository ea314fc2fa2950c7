"""Seeing through PyTorch's dataset wrappers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset


def is_plain_subset(dataset: Any) -> bool:
    """Whether this is a `Subset` that only maps indices."""
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, Subset) and all(getattr(type(dataset), m) is getattr(Subset, m) for m in methods)


def beneath_subsets(dataset: Any) -> Any:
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
        indices, dataset = chosen if indices is None or not len(indices) else chosen[indices], dataset.dataset
    return indices


def announce_epoch(dataset: Any, epoch: int) -> None:
    """Call the dataset's ``set_epoch``, or that of the datasets it wraps."""
    if callable(getattr(dataset, "set_epoch", None)):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset):
        announce_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            announce_epoch(part, epoch)
