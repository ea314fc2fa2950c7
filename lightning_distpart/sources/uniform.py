"""`Uniform`: each sample once in an epoch. A bare dataset means this source."""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import Subset

from lightning_distpart.arguments import flag
from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.order.keys import Ints, Order, derive_key, int_array, random_bits
from lightning_distpart.order.permutation import Permutation, permute_each
from lightning_distpart.sources.columns import Data
from lightning_distpart.sources.indexed import IndexedSource


class Uniform(IndexedSource):
    """A source that draws each sample once in an epoch, in a new order each epoch.

    This is what a bare dataset means in a `PartitionedDataModule` or a `PartitionedLoader`. Write it out to turn
    shuffling off, or to change the length of an epoch.

    The shuffle takes constant memory, for up to 2^62 samples. Tensors, a ``TensorDataset`` and ``Subset`` objects of
    them are read with one indexing call for each batch, unless there is a ``collate_fn``.

    Args:
        dataset: Anything with a length and the indices 0, 1, 2 and so on: a ``Dataset``, list, range, array or tensor.
            Every rank is given the whole of it.
        shuffle: Whether to shuffle in training. Evaluation is always in dataset order.
        num_samples: The draws in an epoch over all ranks. It defaults to the dataset's length, which evaluation
            requires. A smaller number cuts the epoch short. A larger one goes through the dataset again, reshuffled.

    Raises:
        TypeError: If ``dataset`` cannot be indexed by position, or is itself a source or a DataLoader.
        ValueError: If the dataset is empty, or ``num_samples`` is below 1.

    Examples:
        >>> from lightning_distpart import PartitionedLoader, Uniform
        >>> source = Uniform(range(4), shuffle=False, num_samples=6)
        >>> [batch.tolist() for batch in PartitionedLoader(source, batch_size=3)]
        [[0, 1, 2], [3, 0, 1]]
    """

    def __init__(self, dataset: Data, *, shuffle: bool = True, num_samples: int | None = None) -> None:
        super().__init__(dataset, num_samples)
        self._shuffle = flag("shuffle", shuffle)

    def __repr__(self) -> str:
        return self._repr_with(shuffle=self._shuffle, num_samples=self._num_samples)

    def _identity(self) -> Identity:
        return {"source": "Uniform", **self._sizes(), "shuffle": self._shuffle}

    def _describe(self) -> Facts:
        facts = super()._describe()._replace(covers_dataset=True, fixed_order=not self._shuffle)
        if self._num_samples == self._size:
            return facts
        reason = f"Uniform(num_samples={self._num_samples}) does not cover its {self._size} samples once each"
        return facts._replace(not_for_evaluation=reason)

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
            indices[later] = permute_each(offsets[later], int_array([size]), random_bits(later_key, passes[later]))
            return indices

        return order


class ShuffledAlike(Uniform):
    """Has the order of another loader's seed. So the rows of two loaders stay paired, and their draws are apart."""

    def __init__(self, source: Uniform, seed: int) -> None:
        super().__init__(source.dataset, shuffle=source._shuffle, num_samples=source.num_samples)
        self._seed = seed

    def _order(self, seed: int, epoch: int) -> Order:
        return super()._order(self._seed, epoch)


class UniformSubset(Uniform):
    """Draws each of some indices once. The user knows the samples by those indices."""

    _made_its_own_subset = True

    def __init__(self, dataset: Indexable, indices: Sequence[int]) -> None:
        super().__init__(Subset(dataset, indices))  # type: ignore[arg-type]
