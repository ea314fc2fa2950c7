"""Sets of sample ids in little memory, and how the ranks' sets overlap.

Indices of a dataset go into a `Bitmap`, which is exact. Any other ids go into a `Sketch`.
"""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.distributed.agreement import Team
from lightning_distpart.order.keys import Ints

Bytes = NDArray[np.uint8]
LARGEST_BITMAP = 2**31
_CHUNK = 2**20  # bytes


class Bitmap:
    """A set of the indices below ``size``, at one bit each."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._bytes: Bytes = np.zeros((size + 7) // 8, dtype=np.uint8)

    def add(self, indices: Sequence[Hashable] | Ints) -> None:
        """Add indices, negative ones counting from the end. Anything else is a ``TypeError``."""
        array = np.asarray(indices)
        if not array.size:
            return
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.max() >= self.size or array.min() < -self.size:
            raise TypeError(f"the sampler gives keys such as {indices[0]!r}, not indices below {self.size}")
        array = array.astype(np.int64) % self.size
        np.bitwise_or.at(self._bytes, array >> 3, (1 << (array & 7)).astype(np.uint8))

    def fill(self) -> None:
        """Hold every index. Spare bits at the end are set too, so it then serves only to be intersected."""
        self._bytes.fill(255)

    def chunks(self) -> Iterator[Bytes]:
        """Yield the bits in pieces that are small enough to copy and to send."""
        for start in range(0, len(self._bytes), _CHUNK):
            yield self._bytes[start : start + _CHUNK]

    def __len__(self) -> int:
        return sum(map(count_bits, self.chunks()))

    def __contains__(self, index: int) -> bool:
        return bool(self._bytes[index >> 3] >> (index & 7) & 1)


def count_bits(chunk: Bytes) -> int:
    return int.from_bytes(chunk, "little").bit_count()  # type: ignore[arg-type]


def first_indices(chunk: Bytes, number: int) -> list[int]:
    """Return up to three of the indices in a bitmap's chunk of this number."""
    places = np.flatnonzero(np.unpackbits(chunk, bitorder="little"))
    return (8 * _CHUNK * number + places[:3]).tolist()  # type: ignore[no-any-return]


class Sketch:
    """Counts of any ids, in bounded memory.

    It is exact up to its capacity. Beyond that it keeps one id in ``scale``, chosen by hash, so that all ranks keep the
    same ones. An overlap that it shows is always real.
    """

    def __init__(self, capacity: int) -> None:
        self.counts: Counter[Hashable] = Counter()
        self.scale = 1
        self._capacity = capacity

    def add(self, ids: Iterable[Hashable]) -> None:
        self.counts.update(_kept(ids, self.scale))
        while len(self.counts) > self._capacity:
            self.scale *= 2
            self.counts = self.at_scale(self.scale)

    def at_scale(self, scale: int) -> Counter[Hashable]:
        return Counter({key: self.counts[key] for key in _kept(self.counts, scale)})

    def __len__(self) -> int:
        return len(self.counts) * self.scale


def checksum_of(value: object, earlier: int = 0) -> int:
    """Hash a plain value, or add it to a running checksum. Python's own hash of a string differs between processes."""
    return zlib.crc32(ascii(value).encode(), earlier)


def _kept(ids: Iterable[Hashable], scale: int) -> Iterator[Hashable]:
    return (key for key in ids if scale == 1 or checksum_of(key) % scale == 0)


@dataclass(frozen=True)
class IdComparison:
    """How the shards' sets of ids overlap. The counts are of one id in ``scale``."""

    union: int
    shared: Sequence[int]
    """For each shard, its ids that another has too."""
    excess: int
    """The shards' sizes added up, less the union."""
    within: int
    """Repeats inside the shards."""
    examples: Sequence[Hashable]
    holders: list[int]
    """The shards that have the first example."""
    span: int | None = None
    """From the least id to the greatest, if they are ints."""
    copies: int = 1
    """How often each shard saw each of its ids, if that is the same for all of them."""
    scale: int = 1


def cross(shards: Sequence[Counter[Hashable]], scale: int = 1) -> IdComparison:
    """Return how the shards' counts of ids overlap."""
    holders = Counter(key for counts in shards for key in counts)
    examples = [key for key, count in holders.items() if count > 1][:3]
    numbers = [key for key in holders if isinstance(key, int)]
    multiplicities = {count for counts in shards for count in counts.values()}
    return IdComparison(
        union=len(holders),
        shared=[sum(holders[key] > 1 for key in counts) for counts in shards],
        excess=holders.total() - len(holders),
        within=sum(counts.total() - len(counts) for counts in shards),
        examples=examples,
        holders=[shard for shard, counts in enumerate(shards) if examples and examples[0] in counts],
        span=max(numbers) - min(numbers) + 1 if 0 < len(numbers) == len(holders) else None,
        copies=multiplicities.pop() if len(multiplicities) == 1 else 1,
        scale=scale,
    )


def cross_bitmaps(team: Team, bitmap: Bitmap, rank: int, first_ranks: list[int], *, drawn: int) -> IdComparison:
    """Return how the bitmaps of ``first_ranks`` overlap, without gathering them. All ranks call it together.

    Each binary digit of the shards' numbers splits the shards into two halves, and one OR-reduction gives the union of
    every half. Any two shards differ in some digit, so an index that both have is in both halves of that digit. An
    index that only one shard has never is. That takes 2 * log2(shards) bitmaps in place of one for each shard.

    ``drawn`` is how many indices were added to those bitmaps in all.
    """
    digits = (len(first_ranks) - 1).bit_length() or 1
    union = shared = 0
    examples: list[int] = []
    for number, chunk in enumerate(bitmap.chunks()):
        halves = np.zeros((2, digits, len(chunk)), dtype=np.uint8)
        if rank in first_ranks:
            for digit in range(digits):
                halves[first_ranks.index(rank) >> digit & 1, digit] = chunk
        left, right = team.combine(halves, dist.ReduceOp.BOR)
        in_several = np.bitwise_or.reduce(left & right)
        union += count_bits(left[0] | right[0])
        shared += count_bits(in_several & chunk)
        examples += first_indices(in_several, number)
    of_ranks = team.gather((len(bitmap), shared, examples and examples[0] in bitmap))
    sizes, shared_by_shard, have_example = zip(*(of_ranks[first] for first in first_ranks), strict=True)
    return IdComparison(
        union=union,
        shared=shared_by_shard,
        excess=sum(sizes) - union,
        within=drawn - sum(sizes),
        examples=examples,
        holders=[shard for shard, has_example in enumerate(have_example) if has_example],
    )
