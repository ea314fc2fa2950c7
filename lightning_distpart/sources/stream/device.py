"""One device's batches of a split stream.

A `Device` lives in the training process. It has several readers, each an `_InWorker` that it reaches through a
`_Remote`, and takes a batch from each in turn. `split.py` puts the devices' batches together into steps.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice, repeat
from typing import Any, NamedTuple

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.core.plan import Batch
from lightning_distpart.data import Sample
from lightning_distpart.data.copies import detached, sendable
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.order.shards import Piece, count_shards
from lightning_distpart.order.steps import Steps
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.batching import BatchMaker, Part
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reader import Progress, Reader, Stretch
from lightning_distpart.sources.stream.reading import POSITION_BITS, ShardPass
from lightning_distpart.workers.pool import Call, Job, PendingCall, Pool

_FIRST_LATE_ORIGIN = 2**22
_DRAINED_AT_ONCE = 1024


class LooseSample(NamedTuple):
    """A transformed sample that is in no batch yet."""

    id: int
    sample: Sample
    name: Any
    rest: Piece
    """Its piece, from this sample on."""


class Status(NamedTuple):
    """What a device tells all ranks in each step."""

    new: int
    """The samples that it has read for the step under way, and has not given before."""
    repeated: int
    held: int
    """The samples that its readers have left over."""
    lap: int
    turn: int
    readers: list[Progress]
    heads: dict[int, tuple[str, ...]]
    snapshot: Snapshot | None


class _Request(NamedTuple):
    """For batches of one size. With 0, all that is left is read and dropped, or a wrong size there would never show."""

    size: int
    times: int = 1
    is_loose: bool = False
    """Whether the samples are wanted uncollated."""


@dataclass
class _Reply:
    """What a reader says beside one batch."""

    progress: Progress
    heads: dict[int, tuple[str, ...]]
    """The fingerprints of the first samples of shards that other readers open too, by their places."""
    snapshot: Snapshot | None = None
    """If there is a new one."""
    ids: TracedIds | None = None
    """None if the samples come loose, as they do when the reader has run out."""


class Tail(NamedTuple):
    """What a device does with its last samples."""

    fewest: int = 1
    """It holds fewer than so many for a step of all devices' leftovers. Above the batch size, its last batch too."""
    is_filled: bool = False
    """Whether it fills a short batch with repeats."""


@dataclass
class _InWorker:
    """Lives in a worker, and turns one reader's samples into batches."""

    settings: ReadSettings
    position: Position
    share: Share
    number: int
    tail: Tail
    copies: int
    job: Job
    _snapshot: Snapshot | None = None

    def __post_init__(self) -> None:
        self._reader = Reader(self.job.data, self.settings, self.position, self.share, self.number)
        self._maker = BatchMaker(self.job, self.settings, (self.position.pass_number, self.share.lap))
        self._end: Progress = count_shards(self.share.queues[self.number]), []

    def __call__(self, requests: list[_Request]) -> tuple[list[Batch], list[_Reply]]:
        """Answer the last request. Other copies of this reader have answered those before."""
        *missed, request = requests
        for size, times, _ in missed:
            for _ in range(times):
                self._reader.draw(size)
        while not request.size and self._reader.draw(_DRAINED_AT_ONCE):
            pass
        batches, replies = map(list, zip(*map(self._answer, [request] * request.times), strict=True))
        return sendable(batches) if self.settings.in_shared_batches or replies[0].ids is None else batches, replies

    def _origin_of(self, shard: ShardPass) -> int:
        """A shard that an old checkpoint has left from an earlier pass may be in this one too."""
        is_late = shard.ref.shard is not None and shard.ref.pass_number != self.position.pass_number
        return _FIRST_LATE_ORIGIN + shard.place if is_late else shard.origin

    def _answer(self, request: _Request) -> tuple[Any, _Reply]:
        stretches = self._reader.draw(request.size)
        origins = [self._origin_of(one.source.shard) for one in stretches]
        ids = [
            origin << POSITION_BITS | at for one, origin in zip(stretches, origins, strict=True) for at in one.positions
        ]
        holds_last_batch = self.tail.fewest > request.size and self._reader.progress == self._end
        is_loose = request.is_loose or len(ids) < request.size or holds_last_batch
        # Before the reply gives each piece a later mark.
        rests = [one.source.piece._replace(start=at) for one in stretches if is_loose for at in one.positions]
        reply = self._reply(stretches)
        if not is_loose:
            batch, reply.ids = self._maker.batch(stretches, ids)
            return batch, reply
        samples, traced = self._maker.samples(stretches, ids)
        loose = map(LooseSample, ids, samples, traced.trace, rests)
        return sorted(loose, key=lambda one: one.id), reply  # so the order is the same after a resume

    def _reply(self, stretches: list[Stretch]) -> _Reply:
        """Mark each piece with the last sample that was taken from it, and say how far the reader is."""
        heads = {}
        new_snapshot = None
        for stretch in stretches:
            source = stretch.source
            if source.piece.mark is None and (self.copies > 1 or not source.is_whole):
                heads[source.piece.first] = tuple(source.shard.head)
            source.piece = stretch.rest()
            if (snapshot := source.shard.snapshot_before(stretch.positions[-1])) is not self._snapshot:
                new_snapshot = self._snapshot = snapshot
        return _Reply(self._reader.progress, heads, new_snapshot)


@dataclass
class _Remote:
    """One reader, from the training process. With several ``workers``, all read, and they take turns to transform."""

    call: Callable[..., Call]
    start: Callable[[Job], _InWorker]
    pool: Pool
    workers: deque[int]
    """The next is first."""
    requests: Iterator[_Request]
    has_run_out: bool = False

    def __post_init__(self) -> None:
        self._asked: deque[_Request] = deque(maxlen=len(self.workers))
        """The requests since a worker's last, which it must read past."""
        self._pending: deque[PendingCall] = deque()
        self._answers: deque[tuple[Any, _Reply]] = deque()
        self.progress: Progress = (0, [])

    def prefetch(self, count: int) -> None:
        for request in islice(self.requests, max(count - len(self._pending), 0)):
            self.ask(request)

    def ask(self, request: _Request) -> None:
        start = self.start if len(self._asked) < len(self.workers) else None
        self._asked.append(request)
        self._pending.append(self.pool.submit(self.workers[0], self.call(start, list(self._asked))))
        self.workers.rotate(-1)

    def answer(self) -> tuple[Any, _Reply] | None:
        """Return the next batch or loose samples with their reply, or None once all requests are answered."""
        if not self._answers:
            self.prefetch(1)
            if not self._pending:
                return None
            self._answers += zip(*self.pool.result(self._pending.popleft()), strict=True)
        value, reply = self._answers.popleft()
        self.progress = reply.progress
        return value, reply


@dataclass
class Device:
    """Asks its readers in turn. What they have left over when they run out is put together into last batches."""

    settings: ReadSettings
    pool: Pool
    position: Position
    share: Share
    tail: Tail
    steps: Steps | None
    """Its batches' sizes, if the shards' sizes are known."""
    at_once: int
    """How many batches a reader makes in one call."""
    repeated: int = 0
    """The samples with which it has filled its latest batch."""
    snapshot: Snapshot | None = None
    """The stream's own state, if there is a new one since this was last cleared."""

    def __post_init__(self) -> None:
        settings = self.settings
        steps = self.steps
        readers = settings.workers
        workers = self.pool.size
        self._job = self.pool.jobs[settings.job]
        self._turn = self.share.turn
        size = self._size = settings.layout.batch_size
        self.heads: dict[int, tuple[str, ...]] = {}
        """Those that its readers have sent since this was last cleared."""
        self._held: list[tuple[int, LooseSample]] = []
        """What its readers have left over, each after the reader's number."""
        self._readers = []
        devices = settings.devices or [settings.layout.rank]
        # Rows and batches are transformed by every copy, so copies would gain nothing.
        copies = 1 if self._job.data.grouping else max(workers // (len(devices) * readers), 1)
        for reader in range(readers):
            # So one step's batches come from different workers, and so do those of a mixture's tasks.
            number = reader * len(devices) + devices.index(settings.layout.rank)
            first = number * copies + (settings.seed if settings.in_shared_batches else 0)
            sizes = repeat(size) if steps is None else chain(repeat(size, steps.full), map(len, steps.short))
            own_sizes = islice(sizes, (reader - self._turn) % readers, None, readers)
            remote = _Remote(
                partial(Call, settings.job, reader=number),
                partial(_InWorker, settings, self.position._replace(shares=[]), self.share, reader, self.tail, copies),
                self.pool,
                deque((first + copy) % workers for copy in range(copies)),
                map(_Request, own_sizes, repeat(self.at_once)),
            )
            self._readers.append(remote)

    def prefetch(self, steps: int) -> None:
        """Have requests for so many batches under way."""
        readers = [reader for reader in self._readers if not reader.has_run_out]
        for reader in readers:
            reader.prefetch(-(-steps // len(readers)))

    def batch(self) -> Part | None:
        """Return its next batch, or None if it has run out."""
        while reader := self._reader_in_turn():
            if (answer := reader.answer()) is None:  # its counted steps are over
                if self.settings.training:
                    self._readers[-1].ask(_Request(0, is_loose=True))
                    self._readers[-1].answer()
                return None
            value, reply = answer
            self.heads |= reply.heads
            if reply.ids is not None:
                self.snapshot = reply.snapshot or self.snapshot
                self._turn = (self._turn + 1) % len(self._readers)
                return value, reply.ids
            reader.has_run_out = True
            self._held += ((self._turn, one) for one in value)
            self._held.sort(key=lambda pair: pair[1].id if self._job.data.presplit else pair[0])
        if len(self._held) < self.tail.fewest:
            return None
        loose = self.samples(self._size)
        self.repeated = self._size - len(loose) if self.tail.is_filled else 0
        return self.collated([*loose, *map(detached, islice(cycle(loose), self.repeated))])

    def samples(self, count: int) -> list[LooseSample]:
        """Return so many loose samples: those that it holds, or else the first of a pass that has just begun."""
        loose = [one for _, one in self._held[:count]]
        del self._held[:count]
        while len(loose) < count and (reader := self._reader_in_turn()):
            reader.ask(_Request(count - len(loose), is_loose=True))
            more, reply = reader.answer()  # type: ignore[misc]
            self.heads |= reply.heads
            loose += more
            reader.has_run_out = len(loose) < count
        return loose

    def collated(self, loose: list[LooseSample]) -> Part:
        numbers, samples, trace, _ = map(list, zip(*loose, strict=True))
        maker = BatchMaker(self._job, self.settings, (self.position.pass_number, self.share.lap))
        batch, ids = maker.collated(samples, TracedIds(numbers, trace), lambda _: "one of its shards' last records")
        return detached(batch), ids  # the next step may be collated before this one is trained on

    def status(self, new: int, repeated: int) -> Status:
        readers = [reader.progress for reader in self._readers]
        # All that a reader which has run out has left is held here. The first sample of each piece says what that is.
        rests = {(number, one.rest._replace(start=0)): one.rest for number, one in reversed(self._held)}
        for (number, _), rest in reversed(rests.items()):
            opened, left = readers[number]
            readers[number] = opened, [*left, rest]
        return Status(new, repeated, len(self._held), self.share.lap, self._turn, readers, self.heads, self.snapshot)

    def _reader_in_turn(self) -> _Remote | None:
        for _ in self._readers:
            if not (reader := self._readers[self._turn]).has_run_out:
                return reader
            self._turn = (self._turn + 1) % len(self._readers)
        return None
