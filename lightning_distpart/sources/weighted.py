"""`Weighted`: draws by a weight for each sample. The arithmetic is in `order.weighted`."""

from functools import cached_property, partial

import numpy as np

from lightning_distpart.arguments import flag
from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.core.weights import Reweightable
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.keys import Floats, Order, derive_key
from lightning_distpart.order.weighted import RunningTotals, draw_without_replacement
from lightning_distpart.sources.columns import Data, Weights, as_weights
from lightning_distpart.sources.indexed import IndexedSource


class Weighted(Reweightable, IndexedSource):
    """A source that draws samples at random, each in proportion to its weight.

    Use it in place of a ``WeightedRandomSampler``. The ranks share one sequence of draws, which is the same on any
    number of devices. It is for training only.

    The weights are kept as float64, with no limit of 2^24 samples. Without replacement, each rank goes through all of
    them once in each epoch.

    Args:
        dataset: Anything with a length and the indices 0, 1, 2 and so on: a ``Dataset``, list, range, array or tensor.
        weights: A weight of 0 or more for each sample, as a list, array, tensor or Series. They need not sum to 1, and
            a zero weight is never drawn. They are copied. To change them later, assign `weights`.
        num_samples: The draws in an epoch over all ranks. It defaults to the dataset's length.
        replacement: Whether a sample may be drawn again. If False, none comes twice in an epoch, on any rank.

    Raises:
        TypeError: If ``dataset`` cannot be indexed by position, or the weights are not numbers.
        ValueError: If the weights are not one for each sample, one is negative, NaN or infinite, or all are zero. Also
            if the dataset is empty, or there are more draws without replacement than non-zero weights.

    Examples:
        >>> from lightning_distpart import PartitionedLoader, Weighted
        >>> source = Weighted(["never", "rare", "common"], [0, 1, 9], num_samples=1000)
        >>> drawn = [name for batch in PartitionedLoader(source, batch_size=100) for name in batch]
        >>> drawn.count("never"), round(drawn.count("common") / 1000, 1)
        (0, 0.9)
    """

    def __init__(
        self, dataset: Data, weights: Weights, *, num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(dataset, num_samples)
        self._replacement = flag("replacement", replacement)
        self._weights = self._checked(weights).copy()  # so that a change to the caller's cannot reach one rank's order
        self._weights.flags.writeable = False
        self._use(None)

    @property
    def weights(self) -> Floats:
        """The latest weights, as a read-only array. Assign new ones on every rank, and they apply from the next epoch.

        Checkpoints hold them, so a resume needs no code of yours.
        """
        latest = self._latest()
        return self._weights if latest is None else latest

    @weights.setter
    def weights(self, weights: Weights) -> None:
        self._assign(self._checked(weights))

    def _checked(self, weights: Weights) -> Floats:
        weights = as_weights("weights", weights, self._size)
        if not self._replacement and self._num_samples > (drawable := np.count_nonzero(weights)):
            raise ValueError(
                f"Cannot make {self._num_samples} draws without replacement from {drawable} non-zero weights. "
                f"Set num_samples to at most {drawable}, or replacement=True."
            )
        return weights

    def _use(self, values: Floats | None) -> None:
        weights = self._weights if values is None else values
        self._table = RunningTotals(weights) if self._replacement else weights

    @cached_property
    def _digest(self) -> str:
        return digest(np.cumsum(self._weights, dtype=np.float64) if self._replacement else self._weights)

    def __repr__(self) -> str:
        return self._repr_with(num_samples=self._num_samples, replacement=self._replacement)

    def _describe(self) -> Facts:
        return super()._describe()._replace(repeats=self._replacement, not_for_evaluation="Weighted draws at random")

    def _identity(self) -> Identity:
        return {"source": "Weighted", **self._sizes(), "replacement": self._replacement, "weights": self._digest}

    def _order(self, seed: int, epoch: int) -> Order:
        key = derive_key(seed, "weighted", epoch)
        if isinstance(self._table, RunningTotals):
            return partial(self._table.draw, key)
        return draw_without_replacement(self._table, key, self._num_samples).take
