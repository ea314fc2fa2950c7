"""An order of the user's own."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lightning_distpart.order.keys import Ints, Order
from lightning_distpart.sources.base import Identity, IndexedSource, digest

_PROBED_POSITIONS = 1024


class CustomSource(IndexedSource):
    """Subclass this and write `order`. Splitting among ranks, resume, seeding, the audit and preview then follow.

    ``num_samples`` is an epoch's draws over all ranks, and defaults to the dataset's length.
    """

    def __init__(self, dataset: Any, *, num_samples: int | None = None) -> None:
        super().__init__(dataset, num_samples)

    @abstractmethod
    def order(self, seed: int, epoch: int) -> Any:
        """Return the epoch's ``num_samples`` indices, or a function from an array of positions to their indices.

        The result must depend on ``seed``, ``epoch`` and what the source was made with, and on nothing else.
        """

    @property
    def _repeats(self) -> bool:
        return True

    def _identity(self) -> Identity:
        return {"source": "CustomSource", **self._sizes(), "order": self._digest_of_order}

    def _why_not_for_evaluation(self) -> str:
        return f"{type(self).__name__} has an order of its own"

    def _order(self, seed: int, epoch: int) -> Order:
        self._identity()
        return self._checked_order(seed, epoch)

    @cached_property
    def _digest_of_order(self) -> str:
        """A sample of one order stands for the subclass's settings, which are not known here."""
        positions = np.arange(0, self._num_samples, -(-self._num_samples // _PROBED_POSITIONS))
        first, again = (digest(self._checked_order(0, 0)(positions)) for _ in range(2))
        if first != again:
            raise ValueError(
                f"{type(self).__name__}.order gave two different results for one seed and epoch, so the ranks would "
                "not share one order. Draw from np.random.default_rng([seed, epoch]), not from a global generator."
            )
        return first

    def _checked_order(self, seed: int, epoch: int) -> Order:
        order = self.order(seed % 2**64, epoch)  # NumPy takes no negative seed
        if not callable(order):
            return self._checked(order, self._num_samples).take
        return lambda positions: self._checked(order(positions.copy()), len(positions))

    def _checked(self, values: Any, count: int) -> Ints:
        indices, name = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values), type(self).__name__
        if indices.shape != (count,) or indices.dtype.kind not in "iu":
            raise ValueError(
                f"{name}.order gave {indices.dtype} values of shape {indices.shape}, where {count} integers are "
                "needed. Give one index for each position; num_samples sets an epoch's length."
            )
        if (outside := indices[(indices < 0) | (indices >= self._size)]).size:
            raise ValueError(f"{name}.order gave the index {outside[0]}. The dataset's are 0 to {self._size - 1}.")
        return indices.astype(np.int64)
