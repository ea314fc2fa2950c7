"""One worker's reading of its own pieces of shards."""

import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lightning_distpart.errors import ResumeError, StreamError
from lightning_distpart.order.shards import Piece, Queue, one_by_one
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.stream.batching import BatchMaker, sample_id
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.reading import read_pass, skip

WorkerProgress = tuple[int, list[tuple[Any, ...]]]
"""How many shards of its queue a worker has opened, and what is left of those. Plain tuples, to travel small."""


class LooseSample(NamedTuple):
    """A transformed sample that is not yet in a batch, and where it came from."""

    id: int
    piece: Piece
    position: int
    sample: Sample


@dataclass
class WorkerReply:
    """What a worker says of one request."""

    ids: list[int]
    progress: WorkerProgress
    heads: list[tuple[int, bytes]]
    """For each shard just opened that other readers open too, a fingerprint of its start."""
    leftovers: list[LooseSample] | None = None
    """Uncollated, when the worker has run out before it could fill a batch."""


@dataclass
class _OpenPiece:
    """A piece that is being read. ``origin`` is its shard, or the rank whose presplit stream it is."""

    piece: Piece
    origin: int
    samples: Iterator[tuple[int, Sample]]
    ahead: list[tuple[int, Sample]] = field(default_factory=list)


class WorkerReader:
    """Takes turns among a few open pieces. Its whole state is the order of its pieces, and where each has got to."""

    def __init__(self, settings: ReadSettings, pass_number: int, refill: int, queue: Queue, job: Job) -> None:
        self._stream: PlainStream = job.data
        self._settings, self._pass_number = settings, pass_number
        self._order = self._stream.pass_order(settings.seed, pass_number, training=settings.training)
        self._at_once = self._stream.open_at_once(training=settings.training)
        self._maker = BatchMaker(job, settings)
        self._key = self._maker.key(pass_number, refill)
        self._unopened, self._opened = one_by_one(queue), 0
        self._is_first = True
        self._open_pieces: deque[_OpenPiece] = deque()
        self._heads: list[tuple[int, bytes]] = []

    def __call__(self, count: int) -> tuple[Batch, WorkerReply]:
        if not count:  # the dropped tail is read too, or a wrong size there would never show
            while self._draw(1024):
                pass
            return None, WorkerReply([], (self._opened, []), [])
        runs = self._draw(count)
        ids = [sample_id(opened.origin, position) for opened, run in runs for position, _ in run]
        samples = [sample for _, run in runs for _, sample in run]
        samples = self._maker.transformed(samples, ids, self._key, sharded=True)
        if get_worker_info() is not None and len(samples) < count:
            _require_picklable(samples)
        elif get_worker_info() is not None and self._is_first and self._stream.sizes is None:
            _require_picklable(samples[:1])  # now, not after hours
        self._is_first = False
        progress = self._opened, [tuple(opened.piece) for opened in self._open_pieces]
        reply, self._heads = WorkerReply(ids, progress, self._heads), []
        if len(samples) == count:
            return self._maker.collated(samples, ids, self._key), reply
        places = [(opened.piece, position) for opened, run in runs for position, _ in run]
        loose = [LooseSample(id_, *place, sample) for id_, place, sample in zip(ids, places, samples, strict=True)]
        reply.leftovers = sorted(loose, key=lambda one: one.id)  # so the order is the same after a resume
        return None, reply

    def _draw(self, count: int) -> list[tuple[_OpenPiece, list[tuple[int, Sample]]]]:
        runs, each = [], -(-count // self._at_once)
        while count:
            for piece in islice(self._unopened, max(self._at_once - len(self._open_pieces), 0)):
                self._open_pieces.append(self._open(piece))
                self._opened += 1
            if not self._open_pieces:
                break
            opened, wanted = self._open_pieces.popleft(), min(each, count)
            # One more than is wanted, so that a piece is known to be finished as soon as it is.
            run = opened.ahead + list(islice(opened.samples, wanted + 1 - len(opened.ahead)))
            run, opened.ahead = run[:wanted], run[wanted:]
            if opened.ahead:
                opened.piece = opened.piece._replace(start=opened.ahead[0][0])
                self._open_pieces.append(opened)
            runs.append((opened, run))
            count -= len(run)
        return runs

    def _open(self, piece: Piece) -> _OpenPiece:
        origin = piece.first if self._stream.presplit else self._order[piece.first]
        assert origin is not None
        return _OpenPiece(piece, origin, isolated(self._numbered(piece, origin)))

    def _numbered(self, piece: Piece, origin: int) -> Iterator[tuple[int, Sample]]:
        """Yield the piece's samples, each with its position in the shard."""
        shard = None if self._stream.presplit else origin
        samples = read_pass(self._stream, self._settings, self._pass_number, shard)
        if not piece.is_whole or shard is None:
            head = list(islice(samples, 4))
            self._heads.append((origin, fingerprint(head)))
            samples = chain(head, samples)
        # A piece that is under way starts at a sample that was there when it was saved.
        if not skip(samples, piece.start):
            raise ResumeError(
                f"Cannot resume at sample {piece.start} of {self._stream.name(shard)}: it ends before that, so it has "
                "changed. Restore it, or start from the weights alone."
            )
        numbered = enumerate(islice(samples, None if piece.stop is None else piece.stop - piece.start), piece.start)
        if piece.period == 1:
            yield from numbered
        else:
            yield from ((position, sample) for position, sample in numbered if piece.holds(position))


def _require_picklable(samples: list[Sample]) -> None:
    """A DataLoader waits for ever for what its worker cannot send."""
    try:
        pickle.dumps(samples)
    except Exception as error:
        raise StreamError(
            f"A worker sends its last samples uncollated, so they must be picklable, but: {error}. "
            "Turn them into plain values or tensors in transform, or use num_workers=0."
        ) from error
