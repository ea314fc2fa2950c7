"""`CustomSource`, which users subclass for an order of their own, and the source that checks and runs that order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lightning_distpart.arguments import MOST_SAMPLES, epoch_length
from lightning_distpart.core.source import AnySource, Facts, Identity, source_repr
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.keys import Ints, Order, int_range
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.sources.columns import Data, indexable_length
from lightning_distpart.sources.indexed import IndexedSource

_PROBED_POSITIONS = 1024


class CustomSource(AnySource, ABC):
    """The base class for a source with an order of your own, such as a curriculum.

    Subclass it and write `order`, which describes an epoch over all ranks. The split among ranks, resume, seeded
    augmentation, the audit and `preview` then work as for any other source. If you write an ``__init__``, call
    ``super().__init__(dataset)`` in it. It is for training only.

    As a task of a `MultiTask`, the source gets its own seed, and ``epoch`` counts its passes. Ranks and checkpoints
    compare up to 1,024 positions of ``order(0, 0)``, so a setting that changes only later epochs goes unnoticed. NumPy
    may change its generators between versions, so a resume inside an epoch may be refused after an upgrade. The audit
    takes repeats to be intended.

    Args:
        dataset: Anything with a length and the indices 0, 1, 2 and so on: a ``Dataset``, list, range, array or tensor.
        num_samples: The draws in an epoch over all ranks. It defaults to the dataset's length.

    Attributes:
        dataset: The dataset that was given.
        num_samples: The number of indices that `order` must give.

    Raises:
        TypeError: If ``dataset`` cannot be indexed by position.
        ValueError: If the dataset is empty. The loader raises it if `order` gives the wrong number of indices, an index
            out of range, or two different results for the same arguments.

    Examples:
        >>> from lightning_distpart import CustomSource, PartitionedLoader
        >>> class ShortestFirst(CustomSource):
        ...     def order(self, seed, epoch):
        ...         return sorted(range(self.num_samples), key=lambda index: len(self.dataset[index]))
        >>> list(PartitionedLoader(ShortestFirst(["ccc", "a", "dddd", "bb"]), batch_size=2))
        [['a', 'bb'], ['ccc', 'dddd']]
    """

    def __init__(self, dataset: Data, *, num_samples: int | None = None) -> None:
        self.dataset = dataset
        size = indexable_length(dataset)
        self.num_samples = size if num_samples is None else epoch_length("num_samples", num_samples, MOST_SAMPLES)

    def __repr__(self) -> str:
        dataset = getattr(self, "dataset", None)  # a subclass may not have called __init__
        return source_repr(self, f"<{type(dataset).__name__}>", num_samples=getattr(self, "num_samples", None))

    @abstractmethod
    def order(self, seed: int, epoch: int) -> Any:
        """Return the dataset indices of one epoch, for all ranks together.

        The result must depend on ``seed``, ``epoch`` and what the source was made with, and on nothing else. For a
        random order, draw from ``np.random.default_rng([seed, epoch])``. It may be called several times for one epoch,
        and for epochs in any order.

        Args:
            seed: The run's seed, below ``2**32``. A task of a `MultiTask` gets a seed of its own.
            epoch: The epoch, counting from 0. In a `MultiTask` it counts the passes over this task.

        Returns:
            ``num_samples`` indices, as a list, array or tensor. For an epoch that is too large to list, return a
                function from an array of positions to their indices. That function must not draw from a generator.
        """


class CustomOrder(IndexedSource):
    """Apart from the user's class, so that no name of theirs can collide with one of ours."""

    def __init__(self, custom: CustomSource) -> None:
        self._custom = custom
        self._name = type(custom).__name__
        if not (hasattr(custom, "dataset") and hasattr(custom, "num_samples")):
            raise TypeError(f"{self._name} has no dataset or num_samples. Call super().__init__(dataset) in it.")
        super().__init__(custom.dataset, custom.num_samples)
        self._given_dataset = custom.dataset  # `preview` replaces the other

    def __repr__(self) -> str:
        return repr(self._custom)

    def _require_unchanged_size(self) -> None:
        if self._custom.dataset is not self._given_dataset or self._custom.num_samples != self._num_samples:
            raise ValueError(
                f"{self._name}'s dataset or num_samples has been assigned since its loader was made. Make a new "
                "loader; in a Trainer, set reload_dataloaders_every_n_epochs=1."
            )
        super()._require_unchanged_size()

    def _describe(self) -> Facts:
        return super()._describe()._replace(repeats=True, not_for_evaluation=f"{self._name} has an order of its own")

    def _identity(self) -> Identity:
        return {"source": "CustomSource", **self._sizes(), "order": self._digest_of_order}

    def _order(self, seed: int, epoch: int) -> Order:
        self._identity()  # which refuses an order that is not a function of its arguments
        return self._checked_order(seed, epoch)

    @cached_property
    def _digest_of_order(self) -> str:
        """A sample of one order stands for the subclass's settings, which are not known here."""
        positions = np.sort(Permutation(self._num_samples, 0)(int_range(min(self._num_samples, _PROBED_POSITIONS))))
        indices = self._checked_order(0, 0)(positions)
        # Asked again for some of them, backwards, a function that depends on more than each position gives itself away.
        if not np.array_equal(indices[::-2], self._checked_order(0, 0)(positions[::-2])):
            raise ValueError(
                f"{self._name}.order gave two different results for one seed, epoch and position, so the ranks would "
                "not share one order. Draw the whole epoch from np.random.default_rng([seed, epoch]); a function of "
                "positions must not draw from a generator at all."
            )
        return digest(indices)

    def _checked_order(self, seed: int, epoch: int) -> Order:
        order = self._custom.order(seed % 2**32, epoch)  # the seeds that every library takes
        if not callable(order):
            return self._checked(list(order) if isinstance(order, Iterator) else order, self._num_samples).take
        return lambda positions: self._checked(order(positions.copy()), len(positions))

    def _checked(self, values: Any, count: int) -> Ints:
        indices = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
        if indices.shape != (count,) or indices.dtype.kind not in "iu":
            raise ValueError(
                f"{self._name}.order gave {indices.dtype} values of shape {indices.shape}, where {count} integers are "
                "needed. Give one index for each position; num_samples sets an epoch's length."
            )
        if (outside := indices[(indices < 0) | (indices >= self._size)]).size:
            raise ValueError(f"{self._name}.order gave the index {outside[0]}, but must give 0 to {self._size - 1}.")
        return indices.astype(np.int64)
