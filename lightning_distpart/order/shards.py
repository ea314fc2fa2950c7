"""Assigning shards to readers. What is left of a pass is a list of pieces, which any layout can share out again."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, count, islice, pairwise
from typing import Any, NamedTuple

from lightning_distpart.order.keys import Ints, bounds_of


class Piece(NamedTuple):
    """Several whole shards in a row, or some samples of one. ``first`` is a place in the pass's order of shards."""

    first: int
    shards: int = 1
    start: int = 0
    stop: int | None = None
    period: int = 1
    phase: int = 0
    width: int = 1
    """Of each ``period`` samples it holds ``width``, beginning at ``phase``."""
    mark: Any = None
    """What a reader remembers of a sample before ``start``, to check that the shard reads back the same."""

    @property
    def is_whole(self) -> bool:
        return not self.start and self.stop is None and self.width == self.period

    def holds(self, position: int) -> bool:
        return (position - self.phase) % self.period < self.width

    def next_held(self) -> int:
        return self.positions(1)[0]

    def positions(self, number: int) -> Sequence[int]:
        """Return those of its first so many samples."""
        if self.width == self.period:
            return range(self.start, self.start + number)
        return list(islice(filter(self.holds, count(self.start)), number))

    def split(self, ways: int) -> list["Piece"]:
        phases = range(self.phase, self.phase + ways * self.period, self.period)
        return [self._replace(period=ways * self.period, phase=phase) for phase in phases]


Queue = list[Piece]
"""What one reader has to read."""


def count_shards(queue: Queue) -> int:
    return sum(piece.shards for piece in queue)


def one_by_one(queue: Queue) -> Iterator[Piece]:
    return (piece._replace(first=piece.first + place, shards=1) for piece in queue for place in range(piece.shards))


def joined_runs(pieces: Iterable[Piece]) -> Queue:
    """Return the pieces with each run of whole shards as one."""
    queue: Queue = []
    for piece in pieces:
        if queue and (last := queue[-1]).is_whole and piece.is_whole and last.first + last.shards == piece.first:
            queue[-1] = last._replace(shards=last.shards + piece.shards)
        else:
            queue.append(piece)
    return queue


def cut_shards(queue: Queue, start: int, stop: int = sys.maxsize) -> Queue:
    """Return ``list(one_by_one(queue))[start:stop]``, with runs of shards kept as runs."""
    cut = []
    for piece in queue:
        low = max(start, 0)
        if shards := max(min(stop, piece.shards) - low, 0):
            cut.append(piece._replace(first=piece.first + low, shards=shards))
        start -= piece.shards
        stop -= piece.shards
    return cut


def assign(queue: Queue, world_size: int, workers: int) -> list[list[Queue]]:
    """Assign shards of unknown sizes to each rank's readers. Too few to go round are shared by sample."""
    readers = world_size * workers
    shards = count_shards(queue)
    if 0 < shards < readers and all(piece.is_whole for piece in queue):
        queues = _equal_fractions(list(one_by_one(queue)), readers)
    else:
        if 0 < shards < readers:
            queue = [part for piece in one_by_one(queue) for part in piece.split(-(-readers // shards))]
            shards = len(queue)
        queues = [cut_shards(queue, shards * r // readers, shards * (r + 1) // readers) for r in range(readers)]
    return [queues[rank * workers : (rank + 1) * workers] for rank in range(world_size)]


def stripes(place: int, start: int, readers: int, width: int) -> list[Queue]:
    """Have readers take turns with one shard, each with so many samples at a time."""
    phases = range(start, start + readers * width, width)
    return [[Piece(place, start=start, period=readers * width, phase=phase, width=width)] for phase in phases]


def common_start(pieces: Queue) -> int | None:
    """Return the position from which these stripes of one shard hold every sample, if there is one."""
    if sum(Fraction(piece.width, piece.period) for piece in pieces) < 1:
        return None
    start = min(piece.next_held() for piece in pieces)
    return start if all(piece.next_held() == piece._replace(start=start).next_held() for piece in pieces) else None


def _equal_fractions(shards: Queue, readers: int) -> list[Queue]:
    """Give each reader the same fraction of a shard, taken from one shard or from two neighbours."""
    common = math.gcd(len(shards), readers)
    period = readers // common
    width = len(shards) // common
    queues = []
    for start in range(0, readers * width, width):
        place, phase = divmod(start, period)
        spans = [(place, phase, min(width, period - phase)), (place + 1, 0, phase + width - period)]
        queues.append([shards[at]._replace(period=period, phase=p, width=w) for at, p, w in spans if w > 0])
    return queues


class SizedShards:
    """Measures and cuts pieces when the shards' sizes are known."""

    def __init__(self, sizes: Ints) -> None:
        self._bounds = bounds_of(sizes).tolist()

    def count(self, queue: Queue) -> int:
        return sum(stop - start for start, stop in map(self._span, queue))

    def assign(self, queue: Queue, quotas: Sequence[int]) -> list[Queue]:
        """Cut the queue into runs of so many samples. The last run takes what is over."""
        spans = [self._span(piece) for piece in queue]
        ends = list(accumulate((stop - start for start, stop in spans), initial=0))
        queues: list[Queue] = []
        for low, high in pairwise([*accumulate(quotas[:-1], initial=0), ends[-1]]):
            queues.append([])
            for place in range(bisect_right(ends, low) - 1, bisect_left(ends, high)):
                start, stop = spans[place]
                shift = start - ends[place]
                queues[-1] += self._pieces(max(start, low + shift), min(stop, high + shift))
        return queues

    def _span(self, piece: Piece) -> tuple[int, int]:
        begin = self._bounds[piece.first]
        end = self._bounds[piece.first + piece.shards]
        return begin + piece.start, end if piece.stop is None else begin + piece.stop

    def _pieces(self, start: int, stop: int) -> Queue:
        pieces = []
        while start < stop:
            place = bisect_right(self._bounds, start) - 1
            whole_until = bisect_right(self._bounds, stop) - 1
            begin, end = self._bounds[place : place + 2]
            if start == begin and whole_until > place:
                pieces.append(Piece(place, whole_until - place))
            else:
                pieces.append(Piece(place, start=start - begin, stop=stop - begin if stop < end else None))
            start = self._span(pieces[-1])[1]
        return pieces
