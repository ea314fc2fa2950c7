"""Blending several groups into one order, with exact counts and random access.

`Quotas` says how many draws each group gets in an epoch, and `Blend` says where they fall. `Balanced` blends classes
with them, and `MultiTask` blends tasks.
"""

import math
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.order.keys import Bits, Floats, Ints, bounds_of, int_range, random_bits

_ONE = 2**24
_BLOCK = 2**14  # the arrays of so many positions stay in the processor's cache


class Quotas:
    """Whole numbers of draws for each group in each epoch.

    In every epoch the counts sum to ``total``, and each is its exact share rounded up or down. The groups that are
    owed most are rounded up, so a share too small for one epoch still gets its turn.
    """

    _known: tuple[tuple[int, Ints], ...] = ()
    """The last few counts of how often each group was rounded up, after their epochs."""

    def __init__(self, shares: Floats, total: int) -> None:
        exact = shares / math.fsum(shares) * total
        whole = np.floor(exact)
        carry, self._fractions = np.divmod(np.rint((exact - whole) * _ONE).astype(np.int64), _ONE)
        self._whole = whole.astype(np.int64) + carry
        self._spare = total - int(self._whole.sum())

    def before(self, epoch: int) -> Ints:
        """Return each group's draws in all epochs before this one. It takes a step for each since a known one."""
        earlier = (known for known in self._known if known[0] <= epoch)
        start, counts = max(earlier, key=itemgetter(0), default=(0, np.zeros_like(self._whole)))
        if self._spare and start < epoch:
            counts = counts.copy()
            for ended in range(start + 1, epoch + 1):
                owed = self._fractions * ended - counts * _ONE
                counts[np.lexsort((-owed, self._fractions == 0))[: self._spare]] += 1
            self._known = (*self._known[-2:], (epoch, counts))
        return self._whole * epoch + counts


class Blend:
    """A random interleaving in which group ``g`` takes ``counts[g]`` positions, spread evenly.

    The groups are halved again and again. At each split the positions are cut into one stretch for each draw of the
    smaller half, which takes a random place in its stretch. So a position knows how many of its group came before it.
    """

    def __init__(self, counts: Ints, key: int) -> None:
        self._size = len(counts)
        self._keys = random_bits(key, int_range(64))
        groups = np.flatnonzero(counts)
        self._groups = groups[np.argsort(random_bits(self._keys[:1], groups))]
        self._bounds = bounds_of(counts[self._groups])

    def __call__(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return each position's group, and the number of earlier positions of that group."""
        blocks = np.array_split(positions.ravel(), positions.size // _BLOCK + 1)
        places, ordinals = np.hstack([self._descend(block) for block in blocks]).reshape(2, *positions.shape)
        return self._groups[places], ordinals

    def counts_before(self, position: int) -> Ints:
        """Return how many of the positions before this one each group has."""
        places = int_range(len(self._groups))
        counts = np.zeros(self._size, dtype=np.int64)
        counts[self._groups] = self._descend(np.full_like(places, position), places)[1]
        return counts

    def _descend(self, positions: Ints, places: Ints | None = None) -> tuple[Ints, Ints]:
        """Follow each position down to one group: its own, or the one at ``places`` in the order of the groups.

        Return that group's place, and how many earlier positions it has.
        """
        low = np.zeros_like(positions)
        high = low + len(self._groups)
        for depth in range((len(self._groups) - 1).bit_length()):
            middle = (low + high + 1) // 2
            total = self._bounds[high] - self._bounds[low]
            left = self._bounds[middle] - self._bounds[low]
            # A single group has no right half. A count of 1 keeps the arithmetic defined, and its result is not used.
            splits = middle < high
            smaller = np.maximum(np.minimum(left, total - left), 1)
            keys = random_bits(self._keys[depth + 1], low)
            in_smaller, smaller_before = _choose(positions, smaller, total, keys)
            left_is_smaller = 2 * left <= total
            left_before = np.where(left_is_smaller, smaller_before, positions - smaller_before * splits)
            goes_right = splits & (in_smaller != left_is_smaller) if places is None else places >= middle
            positions = np.where(goes_right, positions - left_before, left_before)
            low = np.where(goes_right, middle, low)
            high = np.where(goes_right, high, middle)
        return low, positions


def _choose(positions: Ints, count: Ints, total: Ints, keys: Bits) -> tuple[NDArray[np.bool_], Ints]:
    """Choose ``count`` of ``total`` positions. Return whether these are chosen, and how many before them are."""
    # The stretches lie on a ring that is turned at random. Otherwise their lengths would favour some positions.
    turn = _below(keys, total)

    def distance_from_chosen(stretch: Ints, rest: Ints) -> Ints:
        before = rest // count
        from_here = (total - rest - 1) // count + 1
        return before - _below(random_bits(keys, stretch * (stretch < count)), before + from_here)

    # This is divmod(positions * count + turn, total). The product may overflow, but its distance from a guess cannot.
    guess = (positions * (count / total)).astype(np.int64)
    error, rest = np.divmod(positions * count + turn - guess * total, total)
    stretch = guess + error
    behind = distance_from_chosen(stretch, rest)
    first_wraps_round = distance_from_chosen(np.zeros_like(turn), turn) > 0
    return behind == 0, stretch - first_wraps_round + (behind > 0)


def _below(bits: Bits, bounds: Ints) -> Ints:
    return (bits % bounds.view(np.uint64)).view(np.int64)
