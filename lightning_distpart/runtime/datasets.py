"""Map-style datasets: what counts as one, and seeing through PyTorch's wrappers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from lightning_distpart.runtime.foreign import is_from
from lightning_distpart.runtime.source import AnySource, Source
from lightning_distpart.runtime.tables import is_table
from lightning_distpart.runtime.tolerance import Tolerance

_FOR_A_STREAM = (
    "Pass a map-style dataset, such as a list of the samples if they fit in memory; or give Stream(dataset) by itself "
    "to the DataModule or the loader, in place of the source or function that needs indices."
)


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
    def read_or_patch(self, indices: list[int], tolerance: Tolerance) -> list[Any]:
        """Return the samples, with a `Patch` for each that needs one of the user's which cannot be read."""


def indexable_length(dataset: Any) -> int:
    """Return the length of a dataset that is indexed by position, and refuse anything else."""
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError("Expected a dataset, but got a DataLoader. Pass its .dataset.")
    if isinstance(dataset, Source) and dataset._facts().streamed:
        raise TypeError(f"Expected a dataset that can be indexed, but got the source {kind}. {_FOR_A_STREAM}")
    if isinstance(dataset, AnySource):
        whole = isinstance(beneath_subsets(dataset.dataset), WholeBatches | DatasetView)
        remedy = "Give it to the DataModule or the loader as it is" if whole else "Pass its .dataset"
        raise TypeError(f"Expected a dataset, but got the source {kind}. {remedy}.")
    if hasattr(dataset, "train_dataloader") and not hasattr(dataset, "__getitem__"):
        raise TypeError(f"Expected a dataset or a source, but got {kind}. Pass its data, such as its .train.")
    _refuse_table(beneath_subsets(dataset))
    if hasattr(dataset, "iloc"):
        raise TypeError(
            f"A pandas {kind} is indexed by label, not position. Pass .to_numpy(), or wrap it in a Dataset."
        )
    if isinstance(dataset, IterableDataset):
        raise TypeError(f"{kind} is an IterableDataset, which cannot be indexed. {_FOR_A_STREAM}")
    # A dict with the keys 0 to n-1 is a dataset to PyTorch too.
    unsuitable = isinstance(dataset, str | bytes) or (isinstance(dataset, Mapping) and 0 not in dataset)
    if unsuitable or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(
            f"Expected a dataset with a length and the indices 0, 1, 2, ..., but got {kind}. "
            "Pass a map-style Dataset, a list, a range, an array or a tensor; for an iterable, use Stream(...) "
            "by itself."
        )
    if isinstance(dataset, tuple) and _looks_like_columns(dataset):
        raise TypeError(f"A tuple of {len(dataset)} arrays would be {len(dataset)} samples. Pass TensorDataset(X, y).")
    if not len(dataset):
        raise ValueError(f"The dataset ({kind}) is empty. It needs at least one sample.")
    return len(dataset)


def _refuse_table(dataset: object) -> None:
    # A polars DataFrame's index does give a row, as a frame, which a collate_fn can join.
    if not is_table(dataset) or is_from(dataset, "polars", "DataFrame"):
        return
    if is_from(dataset, "pandas"):
        raise TypeError(
            "A pandas DataFrame is indexed by column label, not position. Pass .to_dict('records') or .to_numpy(), "
            "wrap it in a Dataset, or use Stream(table) by itself."
        )
    rows = ".to_pylist()" if hasattr(type(dataset), "to_pylist") else "a list of its rows"
    raise TypeError(
        f"A {type(dataset).__name__} does not give rows by index. Pass {rows}, wrap it in a Dataset, "
        "or use Stream(table) by itself."
    )


def _looks_like_columns(items: tuple[Any, ...]) -> bool:
    """As ``(X, y)`` does: a few arrays of one length, with rows of different shapes."""
    shapes = {tuple(getattr(item, "shape", ())) for item in items} if len(items) <= 3 else set()
    return len(shapes) > 1 and all(shapes) and len({shape[0] for shape in shapes}) == 1


def is_plain_subset(dataset: object) -> bool:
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
        indices = chosen if indices is None or not len(indices) else chosen[indices]
        dataset = dataset.dataset
    return indices
