"""Each sample once."""

from typing import Any

import numpy as np

from lightning_distpart.arguments import flag
from lightning_distpart.order.keys import Ints, Order, derive_key, random_bits
from lightning_distpart.order.permutation import Permutation, permute_each
from lightning_distpart.sources.base import Identity, IndexedSource


class Uniform(IndexedSource):
    """Draws each sample once in an epoch, in a new order each epoch unless ``shuffle=False``.

    A smaller ``num_samples`` cuts the epoch short. A larger one goes through the dataset again, reshuffled.
    """

    def __init__(self, dataset: Any, *, shuffle: bool = True, num_samples: int | None = None) -> None:
        super().__init__(dataset, num_samples)
        self._shuffle = flag("shuffle", shuffle)

    def _identity(self) -> Identity:
        return {"source": "Uniform", **self._size_facts(), "shuffle": self._shuffle}

    def _why_not_for_evaluation(self) -> str | None:
        if self._num_samples == self._size:
            return None
        return f"Uniform(num_samples={self._num_samples}) does not cover its {self._size} samples once each"

    def _order(self, seed: int, epoch: int) -> Order:
        size = self._size
        if not self._shuffle:
            return lambda positions: positions % size
        first_pass = Permutation(size, derive_key(seed, "uniform", epoch))
        if self._num_samples <= size:
            return first_pass
        later_key = derive_key(seed, "uniform again", epoch)

        def order(positions: Ints) -> Ints:
            passes, offsets = np.divmod(positions, size)
            later = passes > 0
            indices = first_pass(offsets)
            indices[later] = permute_each(offsets[later], np.array([size]), random_bits(later_key, passes[later]))
            return indices

        return order
