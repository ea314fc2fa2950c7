"""Drop-in replacements for PyTorch's samplers. Each gives one rank its indices of a source's epoch, and no more."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_distpart.arguments import MOST_SAMPLES, epoch_length, flag, whole_number
from lightning_distpart.core.pickling import PickledByArguments
from lightning_distpart.core.source import Source
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.distributed.ranks import resolve_rank
from lightning_distpart.order.keys import Order
from lightning_distpart.order.steps import Layout, Steps, training_steps
from lightning_distpart.sources.adapters.stock import first_samples
from lightning_distpart.sources.columns import Weights, as_weights
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.uniform import Uniform
from lightning_distpart.sources.weighted import Weighted


class _StridedSampler(PickledByArguments, DistributedSampler[int]):
    """Every ``num_replicas``-th position of a source's epoch. Lightning and Fabric leave this base class alone."""

    _KEPT: tuple[str, ...] = ("epoch",)

    def __init__(
        self, source: IndexedSource, num_replicas: int | None, rank: int | None, seed: int, drop_last: bool
    ) -> None:
        self._source = source
        self._rank = rank
        self._num_replicas = num_replicas
        self.seed = whole_number("seed", seed)
        self.drop_last = flag("drop_last", drop_last)
        self.epoch = 0
        self._layout()

    def _layout(self) -> Layout:
        return Layout(*resolve_rank(self._rank, self._num_replicas, size_name="num_replicas"), batch_size=1)

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's rank: the one that was given, or else the process group's."""
        return self._layout().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks: the one that was given, or else the process group's."""
        return self._layout().world_size

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """The number of indices that this rank yields in an epoch."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """The number of indices that all ranks together yield in an epoch, padding included."""
        return len(self) * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass.

        Args:
            epoch: The epoch, counting from 0. It must be the same on all ranks.
        """
        self.epoch = whole_number("epoch", epoch, minimum=0)

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._blocks())

    def _steps(self) -> Steps:
        return training_steps(self._layout(), self._source.num_samples, drop_last=self.drop_last)

    def _blocks(self) -> Iterator[Iterable[int]]:
        order = self._start_pass()
        for positions in self._steps().blocks():
            yield order(positions.ravel()).data  # it gives plain ints one by one, quicker than a list of them

    def _start_pass(self) -> Order:
        return self._source._order(self.seed, self.epoch)


class PartitionedSampler(_StridedSampler):
    """A drop-in ``DistributedSampler`` that computes only its own rank's indices, in constant memory.

    It has the same arguments, lengths and padding. Call `set_epoch` before each epoch for a new order. It gives indices
    alone: for resume, seeded augmentation and exact evaluation, use `PartitionedLoader`.

    Args:
        dataset: Anything with a length. The length must not change afterwards.
        num_replicas: The number of ranks. It defaults to the process group's at the time of use, or to 1 without one.
        rank: This process's rank, from 0. It defaults to the process group's at the time of use, or to 0 without one.
        shuffle: Whether to shuffle the indices.
        seed: The seed for shuffling. It must be the same on all ranks.
        drop_last: How ranks get equal numbers of indices. True leaves the last few out, and False repeats a few.

    Raises:
        TypeError: If ``dataset`` is a source, such as `Weighted`.
        ValueError: If the dataset is empty, or the rank is out of range or cannot be known. Also while iterating, if
            the dataset's length has changed.

    Examples:
        >>> from lightning_distpart import PartitionedSampler
        >>> [list(PartitionedSampler(range(5), num_replicas=2, rank=rank, shuffle=False)) for rank in range(2)]
        [[0, 2, 4], [1, 3, 0]]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if isinstance(dataset, Source) and not hasattr(dataset, "__len__"):
            raise TypeError(
                f"PartitionedSampler takes a dataset, not the source {type(dataset).__name__}. "
                "Give the source to a PartitionedLoader or a PartitionedDataModule."
            )
        super().__init__(Uniform(range(len(dataset)), shuffle=shuffle), num_replicas, rank, seed, drop_last)
        self.dataset = dataset  # type: ignore[assignment]
        self.shuffle = shuffle

    def _source_for(self, dataset: Indexable) -> Uniform:
        return Uniform(first_samples(dataset, len(self.dataset)), shuffle=bool(self.shuffle))  # type: ignore[arg-type]

    def _start_pass(self) -> Order:
        size = self._source.num_samples
        size_now = len(self.dataset)  # type: ignore[arg-type]
        if size_now != size:
            raise ValueError(
                f"The dataset had {size} samples when its PartitionedSampler was made, and has {size_now} now. "
                "Make a new sampler and loader; in a Trainer, set reload_dataloaders_every_n_epochs=1."
            )
        self._source = self._source_for(range(size))  # as in PyTorch, shuffle may have been assigned since
        return super()._start_pass()


class DistributedWeightedSampler(_StridedSampler):
    """A drop-in ``WeightedRandomSampler`` whose draws are shared among the ranks, not repeated by each.

    Like the original, it draws again for each pass. Once `set_epoch` has been called, that alone chooses the epoch. It
    gives indices alone: for resume and seeded augmentation, use `Weighted`.

    Args:
        weights: A weight of 0 or more for each sample, as a list, array, tensor or Series. They need not sum to 1, and
            must be the same on all ranks.
        num_samples: The draws in an epoch over all ranks. The attribute of this name gives one rank's share.
        replacement: Whether a sample may be drawn more than once in an epoch.
        num_replicas: The number of ranks. It defaults to the process group's at the time of use, or to 1 without one.
        rank: This process's rank, from 0. It defaults to the process group's at the time of use, or to 0 without one.
        seed: The seed for the draws. It must be the same on all ranks.
        drop_last: How ranks get equal numbers of indices. True leaves the last few out, and False repeats a few.

    Raises:
        TypeError: If the weights are not numbers.
        ValueError: If a weight is negative, NaN or infinite, or all are zero. Also if there are more draws without
            replacement than non-zero weights, or the rank is out of range or cannot be known.

    Examples:
        >>> from lightning_distpart import DistributedWeightedSampler
        >>> sampler = DistributedWeightedSampler([0.0, 2.0, 3.0], 100, num_replicas=8, rank=0)
        >>> len(sampler), sorted(set(sampler))
        (13, [1, 2])
    """

    _KEPT = ("epoch", "_counts_passes")

    def __init__(
        self,
        weights: Weights,
        num_samples: int,
        replacement: bool = True,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.replacement = replacement
        self._draws = epoch_length("num_samples", num_samples, MOST_SAMPLES)
        self._counts_passes = True
        self.weights = weights
        super().__init__(self._source, num_replicas, rank, seed, drop_last)

    @property
    def weights(self) -> Weights:
        """The weights as given. Assign new ones to change them; a change in place has no effect."""
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        column = as_weights("weights", weights)
        self._source = Weighted(range(len(column)), column, num_samples=self._draws, replacement=self.replacement)
        self._weights = weights

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"num_samples": self._draws}

    def _source_for(self, dataset: Indexable) -> Weighted:
        dataset = first_samples(dataset, len(self._source.dataset))
        return Weighted(dataset, self._weights, num_samples=self._draws, replacement=self.replacement)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. From now on, a pass no longer advances the epoch by itself.

        Args:
            epoch: The epoch, counting from 0. It must be the same on all ranks.
        """
        super().set_epoch(epoch)
        self._counts_passes = False

    def _start_pass(self) -> Order:
        if self._source._facts().repeats != self.replacement:  # as in PyTorch, that may have been assigned since
            self.weights = self._weights
        order = super()._start_pass()
        self.epoch += self._counts_passes  # at the start, because a pass need not be read to its end
        return order
