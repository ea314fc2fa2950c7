"""Hashing: keys from names and numbers, and random bits from keys and positions."""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bits = NDArray[np.uint64]
Floats = NDArray[np.float64]
Order = Callable[[Ints], Ints]
"""One epoch: positions to dataset indices."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
    return (random_bits(key, counters) >> np.uint64(11)).view(np.int64).astype(np.float64) * 2.0**-53


def _scramble(bits: Bits) -> Bits:
    # SplitMix64's finaliser, in place: a bijection in which each input bit reaches every output bit.
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
