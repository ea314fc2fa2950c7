"""Keyed permutations with random access, so that a rank can work out its own part of a shuffle and nothing else."""

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.order.keys import Bits, Ints, int_array, int_range, random_bits, shuffled

MAX_SIZE = 2**62
_LARGEST_SORTED = 4096
_ROUND_PAIRS = 4
_SWAP_ROUNDS = 32


class Permutation:
    """A bijection of ``range(size)`` that costs the same at any position, in constant memory.

    Small sizes sort hashed keys. Larger ones run an eight-round Feistel network over a grid that is less than one
    row larger than ``size``, and run it again on the few values that land outside.
    """

    def __init__(self, size: int, key: int) -> None:
        if not 1 <= size <= MAX_SIZE:
            raise ValueError(f"A permutation has 1 to 2**62 items, not {size}.")
        self.size = size
        self._table = shuffled(size, key) if size <= _LARGEST_SORTED else None
        self._column_bits = (size - 1).bit_length() // 2
        self._rows = -(-size >> self._column_bits)
        self._round_keys = random_bits(key, int_range(2 * _ROUND_PAIRS)).astype(np.uint32).reshape(-1, 2)

    def __call__(self, positions: Ints) -> Ints:
        if self._table is not None:
            return self._table[positions]
        values = self._shuffle_grid(positions)
        outside = np.flatnonzero(values >= self.size)
        while outside.size:
            values[outside] = self._shuffle_grid(values[outside])
            outside = outside[values[outside] >= self.size]
        return values

    def _shuffle_grid(self, cells: Ints) -> Ints:
        # Each half fits 32 bits, where NumPy's arithmetic is fastest.
        row = (cells >> self._column_bits).astype(np.uint32)
        column = (cells & ((1 << self._column_bits) - 1)).astype(np.uint32)
        hashes_per_row = -(-(2**32) // self._rows)
        for row_key, column_key in self._round_keys:
            row += _round_hash(column, row_key) // hashes_per_row
            row = np.minimum(row, row - self._rows)  # modulo: the difference wraps round unless row >= rows
            column ^= _round_hash(row, column_key) >> (32 - self._column_bits)
        return (row.astype(np.int64) << self._column_bits) | column


def _round_hash(half: NDArray[np.uint32], key: np.uint32) -> NDArray[np.uint32]:
    bits = (half ^ key) * 0x7FEB352D
    return (bits ^ (bits >> 15)) * 0x846CA68B


def permute_each(positions: Ints, sizes: Ints, keys: Bits, *, rounds: int = _SWAP_ROUNDS) -> Ints:
    """Map each position through the permutation of its own size and key.

    This is the swap-or-not shuffle. It is slower than `Permutation`, but serves a million classes in one call.
    """
    values = positions
    for round_number in range(rounds):
        round_keys = random_bits(keys, int_array([round_number]))
        partners = (round_keys % sizes.view(np.uint64)).view(np.int64) - values
        partners += sizes * (partners < 0)
        swap = random_bits(round_keys, np.maximum(values, partners)).view(np.int64) < 0
        values = np.where(swap, partners, values)
    return values


def permute_within(slots: Ints, bounds: Ints, key: int | None, *, rounds: int = _SWAP_ROUNDS) -> Ints:
    """Map each slot to another between the same two ``bounds``. Without a key, each stays where it is."""
    if key is None:
        return slots
    runs = np.searchsorted(bounds, slots, "right") - 1
    starts = bounds[runs]
    return starts + permute_each(slots - starts, bounds[runs + 1] - starts, random_bits(key, runs), rounds=rounds)
