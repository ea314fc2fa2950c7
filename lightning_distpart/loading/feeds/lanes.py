"""One worker's reading of its own pieces of shards."""

import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lightning_distpart.errors import ResumeError, StreamError
from lightning_distpart.loading.feeds.base import Setting
from lightning_distpart.loading.feeds.raw import Finisher, isolated, sample_id, samples_of, skip
from lightning_distpart.order.shards import Piece, Queue, one_by_one
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.workers import Job
from lightning_distpart.sources.stream import Stream

Headway = tuple[int, list[tuple[Any, ...]]]
"""How many shards of its queue a lane has opened, and what is left of those. Plain tuples, to travel small."""


class Drawn(NamedTuple):
    id: int
    piece: Piece
    position: int
    sample: Any


@dataclass
class Portion:
    """What a lane says of one request."""

    ids: list[int]
    headway: Headway
    marks: list[tuple[int, bytes]]
    """For each shard just opened that other readers open too, a fingerprint of its start."""
    leftovers: list[Drawn] | None = None
    """Uncollated, when the lane has run out before it could fill a batch."""


@dataclass
class _Open:
    piece: Piece
    origin: int
    samples: Iterator[tuple[int, Any]]
    ahead: list[tuple[int, Any]] = field(default_factory=list)


class LaneReader:
    """Takes turns among a few open pieces. Its whole state is the order of its pieces, and where each has got to."""

    def __init__(self, setting: Setting, pass_number: int, lap: int, queue: Queue, job: Job) -> None:
        self._stream: Stream = job.source
        self._setting, self._pass_number = setting, pass_number
        self._order = self._stream._shard_order(setting.seed, pass_number, training=setting.training)
        self._at_once = self._stream._open_at_once(training=setting.training)
        self._finisher = Finisher(job, setting)
        self._key = self._finisher.key(pass_number, lap)
        self._unopened, self._opened = one_by_one(queue), 0
        self._is_first = True
        self._turns: deque[_Open] = deque()
        self._marks: list[tuple[int, bytes]] = []

    def __call__(self, count: int) -> tuple[Any, Portion]:
        if not count:  # the dropped tail is read too, or a wrong size there would never show
            while self._draw(1024):
                pass
            return None, Portion([], (self._opened, []), [])
        runs = self._draw(count)
        ids = [sample_id(source.origin, position) for source, run in runs for position, _ in run]
        samples = [sample for _, run in runs for _, sample in run]
        samples = self._finisher.transformed(samples, ids, self._key, sharded=True)
        if get_worker_info() is not None and ((self._is_first and self._stream._sizes is None) or len(samples) < count):
            _require_picklable(samples[: 1 if len(samples) == count else None])
        self._is_first = False
        headway = self._opened, [tuple(source.piece) for source in self._turns]
        portion, self._marks = Portion(ids, headway, self._marks), []
        if len(samples) == count:
            return self._finisher.collated(samples, ids, self._key), portion
        places = [(source.piece, position) for source, run in runs for position, _ in run]
        drawn = [Drawn(id_, *place, sample) for id_, place, sample in zip(ids, places, samples, strict=True)]
        portion.leftovers = sorted(drawn, key=lambda one: one.id)  # so the order is the same after a resume
        return None, portion

    def _draw(self, count: int) -> list[tuple[_Open, list[tuple[int, Any]]]]:
        runs, each = [], -(-count // self._at_once)
        while count:
            for piece in islice(self._unopened, max(self._at_once - len(self._turns), 0)):
                self._turns.append(self._open(piece))
                self._opened += 1
            if not self._turns:
                break
            source, wanted = self._turns.popleft(), min(each, count)
            # One more than is wanted, so that a piece is known to be finished as soon as it is.
            run = source.ahead + list(islice(source.samples, wanted + 1 - len(source.ahead)))
            run, source.ahead = run[:wanted], run[wanted:]
            if source.ahead:
                source.piece = source.piece._replace(start=source.ahead[0][0])
                self._turns.append(source)
            runs.append((source, run))
            count -= len(run)
        return runs

    def _open(self, piece: Piece) -> _Open:
        origin = piece.first if self._stream._shards is None else int(self._order[piece.first])
        return _Open(piece, origin, isolated(self._numbered(piece, origin)))

    def _numbered(self, piece: Piece, origin: int) -> Iterator[tuple[int, Any]]:
        stream = self._stream
        shard = None if stream._shards is None else origin
        size = None if stream._sizes is None else int(stream._sizes[origin])
        samples = samples_of(stream, self._setting, self._pass_number, shard)
        if not piece.is_whole or shard is None:
            head = list(islice(samples, 4))
            self._marks.append((origin, fingerprint(head)))
            samples = chain(head, samples)
        # A piece that is under way starts at a sample that was there when it was saved.
        if not skip(samples, piece.start):
            if size is not None:
                raise _wrong_size(stream, origin, "fewer")
            raise ResumeError(
                f"Cannot resume at sample {piece.start} of {stream._name(shard)}: it ends before that, so it has "
                "changed. Restore it, or start from the weights alone."
            )
        stop, position = size if piece.stop is None else piece.stop, piece.start - 1
        numbered = enumerate(islice(samples, None if stop is None else stop - piece.start), piece.start)
        for position, sample in numbered:
            if piece.period == 1 or piece.holds(position):
                yield position, sample
        if size is not None and position + 1 != stop:
            raise _wrong_size(stream, origin, "fewer")
        if size is not None and stop == size and skip(samples, 1):
            raise _wrong_size(stream, origin, "more")


def _require_picklable(samples: list[Any]) -> None:
    """A DataLoader waits for ever for what its worker cannot send."""
    try:
        pickle.dumps(samples)
    except Exception as error:
        raise StreamError(
            f"A worker sends its last samples uncollated, so they must be picklable, but: {error}. "
            "Turn them into plain values or tensors in transform, or use num_workers=0."
        ) from error


def _wrong_size(stream: Stream, shard: int, how: str) -> StreamError:
    assert stream._sizes is not None
    return StreamError(
        f"sizes gives {stream._sizes[shard]} samples for {stream._name(shard)}, but it holds {how}. "
        "Count them again, or leave sizes out."
    )
