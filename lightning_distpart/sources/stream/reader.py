"""The one reader of streams. Its whole state is its list of unread pieces."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, cycle, islice, repeat
from operator import length_hint
from typing import NamedTuple

from torch.utils.data import get_worker_info

from lightning_distpart.order.shards import Piece, Queue, cut_shards, one_by_one
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reading import Mark, ShardPass, open_pass, sample_digest

Progress = tuple[int, Queue]
"""How many shards of its queue a reader has opened, and what is left of those. It stays small, unlike the queue."""


def unread_after(queue: Queue, progress: Progress) -> Queue:
    return progress[1] + cut_shards(queue, progress[0])


@dataclass(slots=True)
class OpenPiece:
    """A piece that is being read."""

    piece: Piece
    """What is left of it."""
    shard: ShardPass
    """Or what wraps it."""
    number: int
    """Among the shards of the reader's queue, from 1."""
    is_whole: bool
    """Whether no other reader has a part of its shard."""
    samples: Iterator[Sample] = field(init=False)
    ahead: list[Sample] = field(default_factory=list)


class Stretch(NamedTuple):
    """Raw samples that follow each other in one piece."""

    source: OpenPiece
    positions: Sequence[int]
    samples: list[Sample]

    def rest(self) -> Piece:
        """Return what is left of the piece after them. Call it before a transform can change the last."""
        last = self.positions[-1]
        return self.source.piece.moved(last + 1, Mark(last, sample_digest(self.samples[-1])))


class Reader:
    """Takes turns among the first few pieces of its queue. `Packed` and `Bucketed` only change what a sample is.

    What it keeps is copied, in case the stream reuses a buffer. A reader with a share of its own gives each piece
    its own global generators. One that passes over the whole stream has one piece open, and is read in an `Isolation`.
    """

    def __init__(
        self, stream: PlainStream, settings: ReadSettings, position: Position, share: Share, number: int = 0
    ) -> None:
        """``number`` is its place among the share's readers."""
        self._stream, self._settings, self._window, self._snapshot = stream, settings, position.window, share.snapshot
        self._order = position.shards(stream, settings)
        self._unopened, self._opened = one_by_one(share.queues[number]), 0
        self._open_pieces: deque[OpenPiece] = deque()
        self._is_split = bool(position.batch_size)
        # With one more than is wanted, a piece is known to be finished as soon as it is, and no resume opens it.
        self._lookahead = self._is_split and not stream.must_be_fresh()

    @property
    def progress(self) -> Progress:
        return self._opened, [opened.piece for opened in self._open_pieces]

    def draw(self, count: int, *, keep: bool = True) -> list[Stretch]:
        """Return so many raw samples, or all that are left. Unless they are kept, a stretch holds only its last."""
        at_once, open_pieces = self._settings.open_shards, self._open_pieces
        stretches, each = [], -(-count // at_once)
        while count > 0:
            if len(open_pieces) < at_once:
                open_pieces.extend(map(self._open, islice(self._unopened, at_once - len(open_pieces))))
            if not open_pieces:
                break
            opened, wanted = open_pieces.popleft(), min(each, count)
            needed = wanted + self._lookahead
            more = islice(opened.samples, needed - len(opened.ahead))
            if keep:
                samples = [*opened.ahead, *(more if self._is_split else opened.shard.safe_to_hold(more))]
                size, samples, opened.ahead = len(samples), samples[:wanted], samples[wanted:]
            else:
                countdown = repeat(True, needed)  # which counts without running any Python for each sample
                samples = list(deque(compress(more, countdown), maxlen=1))
                size = needed - length_hint(countdown)
            if size == needed:
                open_pieces.append(opened)
            if size:
                positions = opened.piece.positions(min(size, wanted))
                opened.piece = opened.piece.moved(positions[-1] + 1, opened.piece.mark)
                stretches.append(Stretch(opened, positions, samples))
                count -= len(positions)
        return stretches

    def _open(self, piece: Piece) -> OpenPiece:
        stream = self._stream
        shard = open_pass(stream, self._settings, self._order[piece.first], piece.first, self._window)
        if stream.sees_workers and (worker := get_worker_info()) is not None:
            shard.raw.offer_worker(worker, is_begun=piece.start > 0)
        self._opened += 1
        opened = OpenPiece(piece, shard, self._opened, piece.is_whole and not stream.presplit)
        opened.samples = chain.from_iterable(self._samples_of(opened))
        if self._is_split:
            at_once = shard.burst if self._lookahead else self._settings.layout.batch_size
            opened.samples = isolated(shard.safe_to_hold(opened.samples), at_once=at_once)
        return opened

    def _samples_of(self, opened: OpenPiece) -> Iterator[Iterator[Sample]]:
        """Yield one iterator. So nothing is read before it is needed, and no Python runs here for each sample."""
        piece, shard = opened.piece, opened.shard
        samples = shard.read(piece.start, piece.mark, self._snapshot)
        if piece.stop is not None:
            samples = islice(samples, piece.stop - piece.start)
        if piece.width < piece.period:
            samples = chain(list(islice(samples, 1)), samples)
            if shard.raw.place != piece.first:  # on the way to that sample, it has taken a share for this worker
                piece = opened.piece = Piece(shard.raw.place)
            samples = compress(samples, cycle(map(piece.holds, range(piece.start, piece.start + piece.period))))
        yield samples


def size_of(stretches: list[Stretch]) -> int:
    return sum(len(stretch.positions) for stretch in stretches)


def samples_of(stretches: list[Stretch]) -> list[Sample]:
    return [sample for stretch in stretches for sample in stretch.samples]


def cut(stretches: list[Stretch], start: int, stop: int) -> list[Stretch]:
    """Return the samples from ``start`` to ``stop``, counted over all the stretches."""
    parts = []
    for source, positions, samples in stretches:
        if start < len(positions) and max(start, 0) < stop:
            rows = slice(max(start, 0), stop)
            parts.append(Stretch(source, positions[rows], samples[rows]))
        start, stop = start - len(positions), stop - len(positions)
    return parts
