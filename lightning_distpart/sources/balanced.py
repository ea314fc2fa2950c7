"""`Balanced`: classes in equal or given shares. `order.blend` says which class each draw is from."""

import copy
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from lightning_distpart.arguments import epoch_length, positive_number
from lightning_distpart.core.source import Classes, Facts, Identity
from lightning_distpart.core.weights import Reweightable
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.blend import Blend, Quotas
from lightning_distpart.order.keys import (
    Floats,
    Ints,
    Order,
    bounds_of,
    derive_key,
    int_range,
    random_bits,
    stable_order,
)
from lightning_distpart.order.permutation import permute_each
from lightning_distpart.order.shares import by_temperature
from lightning_distpart.order.substitutes import Substitutes, any_beside, of_same_class
from lightning_distpart.sources.columns import Data, Labels, Shares, as_memberships, as_shares
from lightning_distpart.sources.indexed import IndexedSource


class Balanced(Reweightable, IndexedSource):
    """A source that draws the classes in equal or given shares.

    Use it to train on imbalanced classes. The shares are exact over each epoch, not in each batch. All samples of a
    class are drawn before any of them repeats. Each class continues where it stopped in the last epoch, so all of a
    large class is seen in time. It is for training only.

    A share that is too small for one epoch gets its turn in a later one. Each class is spread evenly over the epoch, so
    for several samples of a class in one batch, use `Grouped`. To lose no draw to ``drop_last``, make ``num_samples`` a
    multiple of the global batch. A Series of labels is read by position, and a DataFrame's columns name its classes.

    Args:
        dataset: Anything with a length and the indices 0, 1, 2 and so on: a ``Dataset``, list, range, array or tensor.
        labels: Each sample's class, as a list, array, tensor or Series of ints, strings or bools. For several
            classes of a sample, give multi-hot rows of 0 and 1, or a list or set of labels for each. A class is then
            drawn first, and then one of its samples. The samples without any label are one more class, named None,
            which comes last.
        proportions: A dict from label to share, or a list in sorted label order. The shares need not sum to 1, and 0
            leaves a class out. The default is equal shares.
        temperature: Balances in part, in place of ``proportions``. A class's share follows
            ``size ** (1 / temperature)``, so 1 keeps the classes as they are, and a large value makes them equal.
        num_samples: The draws in an epoch over all ranks. It defaults to the dataset's length.

    Raises:
        TypeError: If ``dataset`` cannot be indexed by position, or the labels cannot be sorted.
        ValueError: If the dataset is empty, or the labels are not one for each sample, or are missing. Also if
            ``proportions`` does not give each class a share of 0 or more, or is given with ``temperature``.

    Examples:
        >>> from lightning_distpart import Balanced, PartitionedLoader
        >>> labels = ["common"] * 90 + ["rare"] * 10
        >>> source = Balanced(range(100), labels, proportions={"common": 3, "rare": 1})
        >>> drawn = [labels[index] for batch in PartitionedLoader(source, batch_size=10) for index in batch]
        >>> drawn.count("common"), drawn.count("rare")
        (75, 25)
    """

    _KEPT = ("_class_names", "_digests", "_assigned")

    def __init__(
        self,
        dataset: Data,
        labels: Labels,
        *,
        proportions: Shares | None = None,
        temperature: float | None = None,
        num_samples: int | None = None,
    ) -> None:
        super().__init__(dataset, num_samples)
        epoch_length("num_samples", self._num_samples, 2**62)  # a share, rounded as a float, must fit 64 bits
        self._class_names, codes, samples = as_memberships(labels, self._size)
        self._members = stable_order(codes)
        self._class_sizes = np.bincount(codes)
        self._class_starts = bounds_of(self._class_sizes)[:-1]
        if temperature is None:
            shares = np.ones(len(self._class_names)) if proportions is None else self._checked(proportions)
        elif proportions is None:
            shares = by_temperature(self._class_sizes, positive_number("temperature", temperature, or_infinite=True))
        else:
            raise ValueError("Got proportions and temperature, which each set the shares. Give one of them.")
        self._proportions = shares.copy()
        self._digests = {"labels": digest(codes), "proportions": digest(shares)}
        self._codes = codes if samples is None else None
        """Each sample's class, if it has just one."""
        self._labels = codes if samples is None else copy.deepcopy(labels)
        if samples is not None:
            self._members = samples[self._members]
            self._digests["labels"] += digest(samples)
        self._use(None)

    @property
    def proportions(self) -> Mapping[Any, float]:
        """The latest shares by class. Assign a new dict or list on every rank, and it applies from the next epoch.

        Checkpoints hold them, so a resume needs no code of yours.
        """
        latest = self._latest()
        shares = self._proportions if latest is None else latest
        return MappingProxyType(dict(zip(self._class_names, shares.tolist(), strict=False)))

    @proportions.setter
    def proportions(self, proportions: Any) -> None:
        self._assign(self._checked(proportions))

    def _checked(self, proportions: Any) -> Floats:
        return as_shares("proportions", proportions, self._class_names, each="class")

    def _for_epoch(self, values: Floats, epoch: int) -> Floats:
        """Add what lets each class continue where it stopped."""
        drawn = self._offsets + self._quotas.before(epoch)
        return np.concatenate([values, drawn - Quotas(values, self._num_samples).before(epoch)])

    def _use(self, values: Floats | None) -> None:
        shares, offsets = (self._proportions, np.zeros(1)) if values is None else np.split(values, 2)
        self._quotas = Quotas(shares, self._num_samples)
        self._offsets = offsets.astype(np.int64)

    def __repr__(self) -> str:
        return self._repr_with(classes=len(self._class_names), num_samples=self._num_samples)

    def _arguments(self) -> dict[str, Any]:
        by_class = dict(zip(self._class_names, self._proportions, strict=True))
        return super()._arguments() | ({"proportions": by_class} if self._codes is None else {})

    def _describe(self) -> Facts:
        return super()._describe()._replace(repeats=True, not_for_evaluation="Balanced draws at random")

    def _identity(self) -> Identity:
        return {"source": "Balanced", **self._sizes(), **self._digests}

    def _classes(self) -> Classes | None:
        return None if self._codes is None else (self._class_names, self._codes)

    def _substitutes(self) -> Substitutes:
        return any_beside if self._codes is None else partial(of_same_class, self._codes)

    def _order(self, seed: int, epoch: int) -> Order:
        drawn_before = self._quotas.before(epoch)
        blend = Blend(self._quotas.before(epoch + 1) - drawn_before, derive_key(seed, "class blend", epoch))
        drawn_before += self._offsets
        class_keys = random_bits(derive_key(seed, "class pass"), int_range(len(self._class_sizes)))

        def order(positions: Ints) -> Ints:
            classes, ordinals = blend(positions)
            sizes = self._class_sizes[classes]
            passes, offsets = np.divmod(drawn_before[classes] + ordinals, sizes)
            members = permute_each(offsets, sizes, random_bits(class_keys[classes], passes))
            return self._members[self._class_starts[classes] + members]

        return order
