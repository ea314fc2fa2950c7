"""What every order is made from: keys from names and numbers, random bits from keys and positions, and index arrays.

Integers are always 64 bits wide, whatever NumPy's default is on the platform.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Bits = NDArray[np.uint64]
Floats = NDArray[np.float64]
Order = Callable[[Ints], Ints]
"""One epoch: positions to dataset indices."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def int_range(*bounds: Any) -> Ints:
    """Return ``range(*bounds)`` as an array."""
    return np.arange(*bounds, dtype=np.int64)


def int_array(values: ArrayLike) -> Ints:
    return np.array(values, np.int64)


def stable_order(values: ArrayLike) -> NDArray[np.intp]:
    """Return the indices that sort the values. Equal ones keep their order, so it is the same on every machine."""
    return np.argsort(values, kind="stable")


def bounds_of(sizes: ArrayLike) -> Ints:
    """Return where runs of these sizes begin when they are laid end to end, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def joined_ranges(starts: Ints | int, sizes: Ints) -> Ints:
    """Return ``range(start, start + size)`` for each pair, one after another."""
    bounds = bounds_of(sizes)
    return np.repeat(starts - bounds[:-1], sizes) + int_range(bounds[-1])


def derive_key(seed: int, purpose: str, *numbers: int) -> int:
    """Return a 64-bit key that is unrelated to the key of any other arguments."""
    text = "/".join([str(seed), purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def random_bits(key: int | Bits, counters: Ints | Bits) -> Bits:
    """Return 64 random bits for each counter. Under one key, distinct counters never collide."""
    return _scramble(_scramble(counters.astype(np.uint64) + _GOLDEN) ^ np.uint64(key))


def random_table(keys: Bits, rows: int) -> Bits:
    """Return the start of each key's own sequence of random bits, of shape (rows, len(keys))."""
    return _scramble(keys + np.arange(1, rows + 1, dtype=np.uint64)[:, None] * _GOLDEN)


def random_fractions(key: int, counters: Ints) -> Floats:
    """Return a number in [0, 1) for each counter."""
    return (random_bits(key, counters) >> 11) * 2.0**-53


def shuffled(count: int, key: int) -> Ints:
    """Return ``range(count)`` in a random order. The bits are distinct, so any sort gives the same."""
    return np.argsort(random_bits(key, int_range(count)))


def _scramble(bits: Bits) -> Bits:
    # SplitMix64's finaliser, in place: a bijection in which each input bit reaches every output bit.
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits
