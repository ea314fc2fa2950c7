"""The shares of tasks or classes, and the whole numbers of turns that those give each task in an epoch."""

import math

import numpy as np

from lightning_distpart.order.keys import Floats, Ints, stable_order

_ONE = 2**24


def by_temperature(sizes: Floats | Ints, temperature: float, size_cap: int | None = None) -> Floats:
    capped = sizes if size_cap is None else np.minimum(sizes, size_cap)
    # Rounded, because pow() may differ in its last bit between machines, and all ranks must get the same.
    return np.array([float(f"{(size / capped.max()) ** (1 / temperature):.10g}") for size in capped.tolist()], float)


def by_capacity(capacities: Floats, budget: float) -> Floats:
    """From the smallest up, give each the lesser of its capacity and an equal part of what is left."""
    given = np.zeros(len(capacities))
    for done, task in enumerate(stable_order(capacities).tolist()):
        given[task] = min(capacities[task], budget / (len(capacities) - done))
        budget -= given[task]
    return given


def apportion(shares: Floats, total: int, owed: Ints) -> tuple[Ints, Ints]:
    """Return whole counts that sum to ``total``, and what each task is then owed, in units of 2**-24.

    What is owed is carried on to the next epoch, so rounding never adds up and a tiny share gets its turn.
    """
    exact = shares / math.fsum(shares) * total
    whole = np.floor(exact).astype(np.int64)
    fractions = np.rint((exact - whole) * _ONE).astype(np.int64)
    due = fractions + owed
    counts = np.where(shares > 0, np.maximum(whole + due // _ONE, 0), 0)
    while spare := total - int(counts.sum()):
        able = np.flatnonzero(shares > 0 if spare > 0 else counts > 0)
        remainders = (due - (counts - whole) * _ONE)[able]
        # Of those that are owed anything, first the ones that would soonest be owed a whole turn.
        epochs_left = np.where(remainders > 0, (_ONE - 1 - remainders) // np.maximum(fractions[able], 1), 2 * _ONE)
        urgency = np.lexsort((-remainders, epochs_left)) if spare > 0 else stable_order(remainders)
        counts[able[urgency[: abs(spare)]]] += np.sign(spare)
    return counts, due - (counts - whole) * _ONE
