"""Draws by weight. Only correctly rounded float operations are used, so every machine draws the same."""

import numpy as np

from lightning_distpart.order.keys import Floats, Ints, int_range, random_fractions, stable_order

_BLOCK = 2**15


class RunningTotals:
    """Draws with replacement, by a search in the weights' running totals."""

    def __init__(self, weights: Floats) -> None:
        self.totals = np.cumsum(weights, dtype=np.float64)
        # Where each of many equal stretches of the whole begins, so that a search has only a few steps left.
        self._stretches = 2 ** min(max(len(weights).bit_length() - 5, 0), 20)
        marks = int_range(self._stretches + 1) / self._stretches * self.totals[-1]
        self._starts = np.searchsorted(self.totals, marks, "right")

    def draw(self, key: int, positions: Ints) -> Ints:
        """Return the index drawn at each position. An index of zero weight is never drawn."""
        fractions = random_fractions(key, positions)
        targets = fractions * self.totals[-1]
        stretches = (fractions * self._stretches).astype(np.int64)
        found = self._starts.take(stretches)
        span = int((self._starts[1:].take(stretches) - found).max(initial=0)) + 1
        # A binary search of all targets in step overlaps its cache misses, which np.searchsorted takes one by one.
        while span > 1:
            half = span // 2
            found += (self.totals[half - 1 :].take(found, mode="clip") <= targets) * half
            span -= half
        return found


def draw_without_replacement(weights: Floats, key: int, count: int) -> Ints:
    """Return ``count`` distinct indices, as if drawn one after another by weight.

    Each index waits an exponential time at the rate of its weight, and the first to arrive are drawn.
    """
    arrivals = np.empty(len(weights))
    for start in range(0, len(weights), _BLOCK):
        rates = weights[start : start + _BLOCK]
        waits = -_log(1.0 - random_fractions(key, start + int_range(len(rates))))
        with np.errstate(all="ignore"):
            arrivals[start : start + _BLOCK] = np.where(rates > 0, waits / rates, np.nan)  # NaN sorts last
    return stable_order(arrivals)[:count]


def _log(values: Floats) -> Floats:
    # np.log differs in its last bit between processors, which could swap two draws on one rank alone.
    mantissas, exponents = np.frexp(values)
    low = mantissas < 0.7071067811865476
    mantissas *= 1 + low
    ratio = (mantissas - 1) / (mantissas + 1)
    square = ratio * ratio
    series = np.zeros_like(ratio)
    for odd in range(19, 0, -2):
        series *= square
        series += 2 / odd
    return ratio * series + (exponents - low) * 0.6931471805599453
