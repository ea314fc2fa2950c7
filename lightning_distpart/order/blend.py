"""Blending several groups into one order, with exact counts and random access."""

import math
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.order.keys import Bits, Floats, Ints, random_bits

_ONE = 2**24
_BLOCK = 2**14  # the arrays of so many positions stay in the processor's cache
_LARGEST_FACTOR = 2**31  # two numbers below it have a product that fits an int64


class Quotas:
    """Whole numbers of draws for each group in each epoch.

    In every epoch the counts sum to ``total``, and each is its exact share rounded up or down. The groups that are
    owed most are rounded up, so a share too small for one epoch still gets its turn.
    """

    _known: tuple[tuple[int, Ints], ...] = ()
    """The last few results of `rounded_up`, after their epochs."""

    def __init__(self, shares: Floats, total: int) -> None:
        exact = shares / math.fsum(shares) * total
        whole = np.floor(exact)
        carry, self._fractions = np.divmod(np.rint((exact - whole) * _ONE).astype(np.int64), _ONE)
        self._whole = whole.astype(np.int64) + carry
        self._spare = total - int(self._whole.sum())

    def before(self, epoch: int) -> Ints:
        """Return each group's draws in all epochs before this one."""
        return self._whole * epoch + self.rounded_up(epoch)

    def rounded_up(self, epoch: int) -> Ints:
        """Return how often each group was rounded up before this epoch. It takes a step for each since a known one."""
        earlier = (known for known in self._known if known[0] <= epoch)
        start, counts = max(earlier, key=itemgetter(0), default=(0, np.zeros_like(self._whole)))
        if self._spare and start < epoch:
            counts = counts.copy()
            for ended in range(start + 1, epoch + 1):
                owed = self._fractions * ended - counts * _ONE
                counts[np.lexsort((-owed, self._fractions == 0))[: self._spare]] += 1
            self.know(epoch, counts)
        return counts

    def could_be(self, epoch: int, counts: Ints) -> bool:
        """Whether `rounded_up` might return these: they have the right sum, and no group is far from its share."""
        if counts.shape != self._whole.shape or counts.sum() != self._spare * epoch:
            return False
        return bool(np.abs(counts - self._fractions / _ONE * epoch).max() < len(counts) * (1 + epoch / _ONE))

    def know(self, epoch: int, counts: Ints) -> None:
        self._known = (*self._known[-2:], (epoch, counts))


class _Halves(NamedTuple):
    """For each of several ranges of groups, how it is split in two."""

    middle: Ints
    """The first group of the right half."""
    total: Ints
    """The positions of both halves."""
    smaller: Ints
    """The positions of the smaller half."""
    left_is_smaller: NDArray[np.bool_]
    keys: Bits


class Blend:
    """A random interleaving in which group ``g`` takes ``counts[g]`` positions, spread evenly.

    The groups are halved again and again. At each split the positions are cut into one stretch for each draw of the
    smaller half, which takes a random place in its stretch. So a position knows how many of its group came before it.
    """

    def __init__(self, counts: Ints, key: int) -> None:
        self._keys = random_bits(key, np.arange(64, dtype=np.int64))
        groups, self._size = np.flatnonzero(counts), len(counts)
        self._groups = groups[np.argsort(random_bits(self._keys[:1], groups))]
        self._bounds = np.concatenate([[0], np.cumsum(counts[self._groups], dtype=np.int64)])

    def __call__(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return each position's group, and the number of earlier positions of that group."""
        parts = [self._locate(positions[start : start + _BLOCK]) for start in range(0, len(positions) or 1, _BLOCK)]
        return np.concatenate([groups for groups, _ in parts]), np.concatenate([ordinals for _, ordinals in parts])

    def _locate(self, positions: Ints) -> tuple[Ints, Ints]:
        # Many positions share a range of groups, so each has the number of its range, and a range is worked out once.
        ordinals, ranges = positions, np.zeros_like(positions)
        low, high = np.zeros(1, np.int64), np.full(1, len(self._groups), np.int64)
        for depth in self._depths():
            halves = self._halves(low, high, depth)
            in_smaller, within_half = self._split(ordinals, halves, ranges)
            goes_right = in_smaller != halves.left_is_smaller[ranges]
            if not (splits := halves.middle < high).all():
                goes_right &= splits[ranges]
                within_half = np.where(splits[ranges], within_half, ordinals)
            ordinals, ranges = within_half, 2 * ranges + goes_right
            low, high = np.column_stack([low, halves.middle]).ravel(), np.column_stack([halves.middle, high]).ravel()
            if len(low) > len(positions):
                used, ranges = ranges, np.arange(len(ranges), dtype=np.int64)
                low, high = low[used], high[used]
        return self._groups[low[ranges]], ordinals

    def counts_before(self, position: int) -> Ints:
        """Return how many of the positions before this one each group has."""
        places = np.arange(len(self._groups), dtype=np.int64)
        low, high, before = np.zeros_like(places), np.full_like(places, len(places)), np.full_like(places, position)
        for depth in self._depths():
            halves = self._halves(low, high, depth)
            middle, total, smaller = halves.middle, halves.total, halves.smaller
            in_smaller, within_half = self._split(np.minimum(before, total - 1), halves, places)
            of_smaller = np.where(in_smaller, within_half, before - within_half)
            of_smaller = np.where(before == total, smaller, of_smaller)
            goes_left = places < middle
            of_own_half = np.where(goes_left == halves.left_is_smaller, of_smaller, before - of_smaller)
            before = np.where(middle < high, of_own_half, before)
            low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        counts = np.zeros(self._size, dtype=np.int64)
        counts[self._groups] = before
        return counts

    def _depths(self) -> range:
        return range(1, (len(self._groups) - 1).bit_length() + 1)

    def _halves(self, low: Ints, high: Ints, depth: int) -> _Halves:
        middle = (low + high + 1) // 2
        total = np.maximum(self._bounds[high] - self._bounds[low], 1)  # the right half of a single group is empty
        left = self._bounds[middle] - self._bounds[low]
        # A single group has no right half; a divisor of 1 keeps the arithmetic defined, and it is left as it is.
        smaller = np.maximum(np.minimum(left, total - left), 1)
        keys = random_bits(self._keys[depth : depth + 1], low)
        return _Halves(middle=middle, total=total, smaller=smaller, left_is_smaller=2 * left <= total, keys=keys)

    def _split(self, positions: Ints, halves: _Halves, ranges: Ints) -> tuple[NDArray[np.bool_], Ints]:
        """Return whether each position is in the smaller half of its range, and its place in its own half."""
        scale = _scale if self._bounds[-1] < _LARGEST_FACTOR else _scale_without_overflow

        def to_chosen(positions: Ints, count: Ints, total: Ints, turn: Ints, keys: Bits) -> tuple[Ints, Ints]:
            """Return each position's stretch, and how far behind the position that stretch's draw lies."""
            stretch, rest = scale(positions, count, turn, total)
            before, from_here = rest // count, (total - rest - 1) // count + 1
            return stretch, before - _below(random_bits(keys, stretch * (stretch < count)), before + from_here)

        # The stretches lie on a ring that is turned at random. Otherwise their lengths would favour some positions.
        ring = halves.smaller, halves.total, _below(halves.keys, halves.total)
        first_wraps_round = to_chosen(np.zeros_like(halves.total), *ring, halves.keys)[1] > 0
        count, total, turn = (column[ranges] for column in ring)
        stretch, behind = to_chosen(positions, count, total, turn, halves.keys[ranges])
        chosen_before, is_chosen = stretch - first_wraps_round[ranges] + (behind > 0), behind == 0
        return is_chosen, np.where(is_chosen, chosen_before, positions - chosen_before)


def _below(bits: Bits, bounds: Ints) -> Ints:
    return (bits % bounds.view(np.uint64)).view(np.int64)


def _scale(values: Ints, numerators: Ints, shift: Ints, denominators: Ints) -> tuple[Ints, Ints]:
    """Return the quotients and the remainders of ``values * numerators + shift``."""
    products = values * numerators + shift
    quotients = products // denominators
    return quotients, products - quotients * denominators


def _scale_without_overflow(values: Ints, numerators: Ints, shift: Ints, denominators: Ints) -> tuple[Ints, Ints]:
    estimate: Ints = (values * (numerators / denominators)).astype(np.int64)
    error, remainders = np.divmod(values * numerators + shift - estimate * denominators, denominators)
    return estimate + error, remainders
