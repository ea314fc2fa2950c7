"""`partition_dataset`: disjoint parts of a dataset. `Scattered` and `distribute` send these same parts."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_distpart.arguments import flag, whole_number
from lightning_distpart.order.keys import Order, derive_key, int_range, stable_order
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.sources.columns import Labels, as_classes, indexable_length


def partition_dataset(
    dataset: Any, num_partitions: int, *, seed: int = 0, shuffle: bool = True, stratify: Labels | None = None
) -> list[Subset[Any]]:
    """Split a dataset into disjoint subsets that cover it, with sizes within one of each other.

    The parts depend on the arguments alone, so every process gets the same ones. It needs no process group, and leaves
    the global generators alone.

    Args:
        dataset: Anything with a length and the indices 0, 1, 2 and so on: a ``Dataset``, list, range, array or tensor.
        num_partitions: The number of parts, from 1 to the dataset's length.
        seed: The seed for shuffling.
        shuffle: Whether to shuffle the samples before they are split.
        stratify: A label for each sample. Each class's counts in the parts are then within one of each other too.

    Returns:
        A list of ``num_partitions`` ``Subset`` objects.

    Raises:
        TypeError: If ``dataset`` cannot be indexed by position, or the labels cannot be sorted.
        ValueError: If ``num_partitions`` is out of range, or ``stratify`` is not one label for each sample.

    Examples:
        >>> from lightning_distpart import partition_dataset
        >>> [part.indices for part in partition_dataset(range(5), 2, shuffle=False)]
        [[0, 1, 2], [3, 4]]
        >>> labels = ["cat"] * 4 + ["dog"] * 2
        >>> [sorted(part) for part in partition_dataset(labels, 2, stratify=labels)]
        [['cat', 'cat', 'dog'], ['cat', 'cat', 'dog']]
    """
    size = indexable_length(dataset)
    if whole_number("num_partitions", num_partitions, minimum=1) > size:
        raise ValueError(
            f"Cannot cut {size} samples into {num_partitions} parts that all have one. Use at most {size}."
        )
    order = int_range(size)
    seed = whole_number("seed", seed)
    if flag("shuffle", shuffle):
        order = partition_order(size, seed)(order)
    if stratify is None:
        parts = np.array_split(order, num_partitions)  # in the sizes that `share` gives
    else:
        by_class = stable_order(as_classes(stratify, size)[1][order])
        parts = [order[np.sort(by_class[part::num_partitions])] for part in range(num_partitions)]
    return [Subset(dataset, part.tolist()) for part in parts]


def partition_order(size: int, seed: int) -> Order:
    return Permutation(size, derive_key(seed, "partition"))
