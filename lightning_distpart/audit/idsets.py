"""Sets of sample ids in little memory."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.order.keys import Bits, Ints, random_bits

Bytes = NDArray[np.uint8]
LARGEST_BITMAP = 2**31
_CHUNK = 2**20
_ONES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(1).astype(np.uint8)


class Bitmap:
    """A set of the indices below ``size``, at one bit each."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._bytes: Bytes = np.zeros(-(-size // 8), dtype=np.uint8)

    def add(self, indices: Sequence[Hashable] | Ints) -> None:
        """Add indices, negative ones counting from the end. Anything else is a ``TypeError``."""
        array = np.asarray(indices)
        if not array.size:
            return
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.max() >= self.size or array.min() < -self.size:
            raise TypeError(f"the sampler gives keys such as {indices[0]!r}, not indices below {self.size}")
        if self._bytes.flags.writeable:
            array = array.astype(np.int64) % self.size
            np.bitwise_or.at(self._bytes, array >> 3, (1 << (array & 7)).astype(np.uint8))

    def fill(self) -> None:
        """Hold every index, in no memory. Such a set serves only to be intersected with another."""
        self._bytes = np.broadcast_to(np.uint8(255), self._bytes.shape)

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        """Yield the bits in bounded pieces, each with its first index."""
        for start in range(0, len(self._bytes), _CHUNK):
            yield 8 * start, self._bytes[start : start + _CHUNK]

    def __len__(self) -> int:
        return sum(count_bits(chunk) for _, chunk in self.chunks())

    def __contains__(self, index: int) -> bool:
        return bool(self._bytes[index >> 3] >> (index & 7) & 1)


def count_bits(chunk: Bytes) -> int:
    return int(_ONES[chunk].sum(dtype=np.int64))


def first_bits(start: int, chunk: Bytes, limit: int = 3) -> list[int]:
    places = np.flatnonzero(chunk)[:limit].tolist()
    return [start + 8 * place + bit for place in places for bit in range(8) if chunk[place] >> bit & 1][:limit]


class Sketch:
    """Counts of any ids, in bounded memory.

    It is exact up to its capacity. Beyond that it keeps one id in ``scale``, chosen by hash, so that all ranks keep the
    same ones. An overlap that it shows is always real.
    """

    def __init__(self, capacity: int) -> None:
        self.counts: Counter[Hashable] = Counter()
        self.scale = 1
        self._capacity = capacity

    def add(self, ids: Sequence[Hashable]) -> None:
        self.counts.update(_kept(ids, self.scale))
        while len(self.counts) > self._capacity:
            self.scale *= 2
            self.counts = self.at_scale(self.scale)

    def at_scale(self, scale: int) -> Counter[Hashable]:
        return Counter({key: self.counts[key] for key in _kept(list(self.counts), scale)})

    def __len__(self) -> int:
        return len(self.counts) * self.scale


def _kept(ids: Sequence[Hashable], scale: int) -> Sequence[Hashable]:
    return ids if scale == 1 else list(compress(ids, (_hashes(ids) % np.uint64(scale) == 0).tolist()))


def _hashes(ids: Sequence[Hashable]) -> Bits:
    numbers = [key % 2**64 if isinstance(key, int) else _hash_of_text(key) for key in ids]
    return random_bits(0, np.array(numbers, dtype=np.uint64))


def _hash_of_text(key: Hashable) -> int:
    """Python's own hash of a string differs between processes."""
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest(), "little")
