"""Draws by a weight for each sample."""

from functools import cached_property, partial

import numpy as np

from lightning_distpart.arguments import flag
from lightning_distpart.order.keys import Order, derive_key
from lightning_distpart.order.weighted import RunningTotals, draw_without_replacement
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.source import Facts, Identity, digest
from lightning_distpart.sources.columns import Weights, as_weights
from lightning_distpart.sources.indexed import IndexedSource


class Weighted(IndexedSource):
    """Draws ``num_samples`` over all ranks, each in proportion to its weight. A zero weight is never drawn.

    ``num_samples`` defaults to the dataset's length. Without replacement no sample comes twice in an epoch.
    """

    def __init__(
        self, dataset: Indexable, weights: Weights, *, num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(dataset, num_samples)
        self._replacement = flag("replacement", replacement)
        weights = as_weights("weights", weights, self._size)
        if not replacement and self._num_samples > (drawable := np.count_nonzero(weights)):
            raise ValueError(
                f"Cannot make {self._num_samples} draws without replacement from {drawable} non-zero weights. "
                f"Set num_samples to at most {drawable}, or replacement=True."
            )
        # Either way a new array, so that later changes to the caller's weights cannot reach one rank's order.
        self._totals = RunningTotals(weights) if replacement else None
        self._table = weights.copy() if self._totals is None else self._totals.totals

    @cached_property
    def _digest(self) -> str:
        return digest(self._table)

    def __repr__(self) -> str:
        return self._repr_with(num_samples=self._num_samples, replacement=self._replacement)

    def _describe(self) -> Facts:
        return super()._describe()._replace(repeats=self._replacement, not_for_evaluation="Weighted draws at random")

    def _identity(self) -> Identity:
        return {"source": "Weighted", **self._sizes(), "replacement": self._replacement, "weights": self._digest}

    def _order(self, seed: int, epoch: int) -> Order:
        key = derive_key(seed, "weighted", epoch)
        if self._totals is not None:
            return partial(self._totals.draw, key)
        return draw_without_replacement(self._table, key, self._num_samples).take
