"""The interface behind every source."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_distpart.arguments import whole_number
from lightning_distpart.order.keys import Order
from lightning_distpart.runtime.datasets import beneath_subsets, subset_indices
from lightning_distpart.sources.columns import Classes

Identity = dict[str, int | str | bool]


class AnySource:
    """One of our sources, or a user's `CustomSource`."""

    dataset: Any


class Source(AnySource, ABC):
    """What to draw, with no knowledge of devices or batches.

    Its methods stay out of the exported classes' public names. Users extend `CustomSource`.
    """

    @abstractmethod
    def _identity(self) -> Identity:
        """Return the plain values that fix the order. Ranks compare them, and checkpoints store them."""

    def _agreement(self) -> Identity:
        """Return all that the ranks must have in common."""
        return self._identity()

    @abstractmethod
    def _known_size(self) -> int | None:
        """Return the samples in one pass, if that is known beforehand."""

    @abstractmethod
    def _why_not_for_evaluation(self) -> str | None:
        """Return why this source cannot give each sample once, or None if it can."""

    def _classes(self) -> Classes | None:
        """Return the samples' classes, if the source has them."""
        return None

    def _names_of(self, drawn: list[Any]) -> list[Any]:
        """Return what the user calls the samples at these indices."""
        return drawn

    def _require_exact_evaluation(self) -> None:
        if reason := self._why_not_for_evaluation():
            raise ValueError(f"{reason}, so it cannot give exact evaluation. Pass the dataset itself, or a Subset.")


class MapSource(Source):
    """A source that reads a dataset by index."""

    _made_its_own_subset = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._size = indexable_length(dataset)

    @cached_property
    def _selection(self) -> Identity:
        """A split that differs between ranks, or after a restart, has the same size but other indices."""
        indices = subset_indices(self.dataset)
        known = indices is not None and indices.dtype.kind in "iu"
        return {"subset": digest(np.asarray(indices, dtype=np.int64))} if known else {}

    def _names_of(self, drawn: list[Any]) -> list[Any]:
        return [int(self.dataset.indices[index]) for index in drawn] if self._made_its_own_subset else drawn

    def _require_unchanged_size(self) -> None:
        if len(self.dataset) != self._size:
            raise ValueError(
                f"The dataset had {self._size} samples when its source was made, and has {len(self.dataset)} now. "
                "Make a new source and loader; in a Trainer, set reload_dataloaders_every_n_epochs=1."
            )


class IndexedSource(MapSource):
    """A source whose epoch is ``num_samples`` indices into a dataset."""

    def __init__(self, dataset: Any, num_samples: int | None) -> None:
        super().__init__(dataset)
        self._num_samples = self._size if num_samples is None else whole_number("num_samples", num_samples, minimum=1)

    @property
    def num_samples(self) -> int:
        """The draws in one epoch, over all ranks."""
        return self._num_samples

    @abstractmethod
    def _order(self, seed: int, epoch: int) -> Order:
        """Return the epoch as a function from positions to dataset indices."""

    @property
    def _repeats(self) -> bool:
        """Whether an epoch may hold a sample several times."""
        return self._num_samples > self._size

    def _evaluation_order(self, seed: int) -> Order | None:
        """Return None for the dataset's own order."""
        return None

    def _known_size(self) -> int:
        return self._num_samples

    def _size_facts(self) -> Identity:
        return {"size": self._size, "num_samples": self._num_samples, **self._selection}


class WholeBatches(Dataset[Any], ABC):
    """A dataset whose samples cannot be read apart and collated, as in a graph, where they share neighbours."""

    @abstractmethod
    def read_batch(self, indices: list[int], step_key: int, batch_size: int) -> Any:
        """``step_key`` is the same on all ranks. ``batch_size`` is that of a full batch."""


def indexable_length(dataset: Any) -> int:
    """Return the length of a dataset that is indexed by position, and refuse anything else."""
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError("Expected a dataset, but got a DataLoader. Pass its .dataset.")
    if isinstance(dataset, AnySource):
        whole = isinstance(beneath_subsets(dataset.dataset), WholeBatches)
        remedy = "Give it to the DataModule or the loader as it is" if whole else "Pass its .dataset"
        raise TypeError(f"Expected a dataset, but got the source {kind}. {remedy}.")
    if hasattr(dataset, "train_dataloader") and not hasattr(dataset, "__getitem__"):
        raise TypeError(f"Expected a dataset or a source, but got {kind}. Pass its data, such as its .train.")
    if hasattr(dataset, "iloc"):
        raise TypeError(
            f"A pandas {kind} is indexed by label, not position. Pass .to_numpy(), or wrap it in a Dataset."
        )
    if isinstance(dataset, IterableDataset):
        raise TypeError(f"{kind} is an IterableDataset, which cannot be indexed. Use Stream(dataset).")
    # A dict with the keys 0 to n-1 is a dataset to PyTorch too.
    unsuitable = isinstance(dataset, str | bytes) or (isinstance(dataset, Mapping) and 0 not in dataset)
    if unsuitable or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(
            f"Expected a dataset with a length and the indices 0, 1, 2, ..., but got {kind}. "
            "Pass a map-style Dataset, a list, a range, an array or a tensor; for an iterable, use Stream(...)."
        )
    if isinstance(dataset, tuple) and _looks_like_columns(dataset):
        raise TypeError(f"A tuple of {len(dataset)} arrays would be {len(dataset)} samples. Pass TensorDataset(X, y).")
    if not len(dataset):
        raise ValueError(f"The dataset ({kind}) is empty. It needs at least one sample.")
    return len(dataset)


def _looks_like_columns(items: tuple[Any, ...]) -> bool:
    """As ``(X, y)`` does: a few arrays of one length, with rows of different shapes."""
    shapes = {tuple(getattr(item, "shape", ())) for item in items} if len(items) <= 3 else set()
    return len(shapes) > 1 and all(shapes) and len({shape[0] for shape in shapes}) == 1


def digest(values: NDArray[Any]) -> str:
    """Return a short name for an array's contents, the same on every machine."""
    return hashlib.sha256(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data).hexdigest()[:16]


def digest_of_text(plain_values: Any) -> str:
    """The same for strings and numbers, and lists or tuples of them."""
    return digest(np.frombuffer(ascii(plain_values).encode(), np.uint8))
