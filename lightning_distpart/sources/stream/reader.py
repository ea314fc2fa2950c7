"""The one reader of streams, whose whole state is its list of unread pieces.

It lives in a worker, opens a `ShardPass` for each piece, and gives raw samples to `whole.py` or `device.py`.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, cycle, islice
from typing import NamedTuple

from torch.utils.data import get_worker_info

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.data import Sample
from lightning_distpart.order.shards import Piece, Queue, cut_shards, one_by_one
from lightning_distpart.seeding.isolation import isolated
from lightning_distpart.sources.libraries.digests import sample_digest
from lightning_distpart.sources.stream.kinds import StreamKind
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reading import Mark, ShardPass
from lightning_distpart.sources.stream.windows import pass_class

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
    number: int
    """Among the shards of the reader's queue, from 1."""
    is_whole: bool
    """Whether no other reader has a part of its shard."""
    samples: Iterator[Sample] = field(init=False)
    ahead: list[Sample] = field(default_factory=list)
    """The sample that has been read to see that there is one more."""


class Stretch(NamedTuple):
    """Raw samples that follow each other in one piece."""

    source: OpenPiece
    positions: Sequence[int]
    samples: list[Sample]

    def rest(self) -> Piece:
        """Return what is left of the piece after them. Call it before a transform can change the last."""
        last = self.positions[-1]
        return self.source.piece._replace(start=last + 1, mark=Mark(last, sample_digest(self.samples[-1])))


@dataclass
class Reader:
    """Takes turns among the first few pieces of its queue. `Packed` and `Bucketed` only change what a sample is.

    What it keeps is copied, in case the stream reuses a buffer. A reader with a share of its own gives each piece
    its own global generators. One that passes over the whole stream has one piece open, and is read in an `Isolation`.
    """

    stream: StreamKind
    settings: ReadSettings
    position: Position
    share: Share
    number: int = 0
    """Its place among the share's readers."""

    def __post_init__(self) -> None:
        self._order = self.position.shards(self.stream, self.settings)
        self._unopened = one_by_one(self.share.queues[self.number])
        self._opened = 0
        self._open_pieces: deque[OpenPiece] = deque()
        self._is_split = self.position.batch_size > 0
        # With one more than is wanted, a piece is known to be finished as soon as it is, and no resume opens it.
        self._lookahead = self._is_split and (get_worker_info() is not None or not self.stream.must_be_fresh)

    @property
    def progress(self) -> Progress:
        return self._opened, [opened.piece for opened in self._open_pieces]

    def draw(self, count: int, *, keep: bool = True) -> list[Stretch]:
        """Return so many raw samples, or all that are left. Unless they are kept, a stretch holds only its last."""
        at_once = self.settings.open_shards
        open_pieces = self._open_pieces
        stretches = []
        each = -(-count // at_once)
        while count > 0:
            open_pieces += map(self._open, islice(self._unopened, at_once - len(open_pieces)))
            if not open_pieces:
                break
            opened = open_pieces.popleft()
            wanted = min(each, count)
            needed = wanted + self._lookahead
            more = islice(opened.samples, needed - len(opened.ahead))
            if keep:
                samples = [*opened.ahead, *(more if self._is_split else opened.shard.safe_to_hold(more))]
                size = len(samples)
                opened.ahead = samples[wanted:]
                del samples[wanted:]
            else:
                last = deque(enumerate(more, 1), maxlen=1)  # which runs no Python for each sample
                size, *samples = last[0] if last else [0]
            if size == needed:
                open_pieces.append(opened)
            if size:
                positions = opened.piece.positions(min(size, wanted))
                opened.piece = opened.piece._replace(start=positions[-1] + 1)
                stretches.append(Stretch(opened, positions, samples))
                count -= len(positions)
        return stretches

    def _open(self, piece: Piece) -> OpenPiece:
        """Prepare a piece. None of the user's code runs until its first sample is asked for."""
        stream = self.stream
        shard = pass_class(stream)(stream, self.settings, self._order[piece.first], piece.first, self.position.window)
        if stream.presplit and stream.sees_workers and (worker := get_worker_info()):
            shard.offer_worker(worker, is_begun=piece.start > 0)
        self._opened += 1
        opened = OpenPiece(piece, shard, number=self._opened, is_whole=piece.is_whole and not stream.presplit)
        opened.samples = chain.from_iterable(self._samples_of(opened))
        if self._is_split:
            at_once = shard.burst if self._lookahead else self.settings.layout.batch_size
            opened.samples = isolated(shard.safe_to_hold(opened.samples), at_once=at_once)
        return opened

    def _samples_of(self, opened: OpenPiece) -> Iterator[Iterator[Sample]]:
        """Yield one iterator. So nothing is read before it is needed, and no Python runs here for each sample."""
        piece = opened.piece
        shard = opened.shard
        samples = shard.read(piece.start, piece.mark, self.share.snapshot)
        if piece.stop is not None:
            samples = islice(samples, piece.stop - piece.start)
        if piece.width < piece.period:
            samples = chain(list(islice(samples, 1)), samples)
            if shard.place != piece.first:  # on the way to that sample, it has taken a share for this worker
                piece = opened.piece = Piece(shard.place)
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
        rows = slice(start, stop)
        if positions[rows]:
            parts.append(Stretch(source, positions[rows], samples[rows]))
        start = max(start - len(positions), 0)
        stop = max(stop - len(positions), 0)
    return parts
