"""One device's batches of a split stream: its readers in the workers, and what the training process knows of them."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice, repeat
from typing import Any, Literal, NamedTuple

from lightning_distpart.order.shards import Piece, count_shards
from lightning_distpart.order.steps import Steps
from lightning_distpart.runtime.copies import detached, sendable
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Call, Job, PendingCall, Pool
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.batching import BatchMaker, Part
from lightning_distpart.sources.stream.position import Position, Share, piece_from
from lightning_distpart.sources.stream.reader import Progress, Reader, Stretch, unread_after
from lightning_distpart.sources.stream.records import POSITION_BITS, RowTrace, Run, one_for_each

Tail = Literal["held", "held with a batch", "short", "filled"]
"""What a device does with its last samples: it holds them for a step of all devices' leftovers, with its last full
batch too; or gives them as a short batch; or fills that with repeats."""
_FIRST_LATE_ORIGIN = 2**22
_DRAINED_AT_ONCE = 1024


class LooseSample(NamedTuple):
    """A transformed sample that is in no batch yet."""

    id: int
    sample: Sample
    trace: Run | RowTrace
    rest: Piece
    """Its piece, from this sample on."""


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


class _InWorker:
    """Lives in a worker, and turns one reader's samples into batches."""

    def __init__(
        self, settings: ReadSettings, position: Position, share: Share, number: int, tail: Tail, copies: int, job: Job
    ) -> None:
        self._reader = Reader(job.data, settings, position, share, number)
        self._maker = BatchMaker(job, settings, (position.pass_number, share.lap))
        self._pass_number, self._is_copied = position.pass_number, copies > 1
        self._last_progress: object = tail == "held with a batch" and (count_shards(share.queues[number]), [])
        """The reader's after its last batch, if that is to come loose."""
        self._collates = not settings.in_shared_batches
        self._snapshot: Snapshot | None = None

    def __call__(self, requests: list[_Request]) -> tuple[list[Batch], list[_Reply]]:
        """Answer the last request. Other copies of this reader have answered those before."""
        *missed, request = requests
        for size, times, _ in missed:
            for _ in range(times):
                self._reader.draw(size)
        while not request.size and self._reader.draw(_DRAINED_AT_ONCE):
            pass
        answers = [self._answer(request) for _ in range(request.times)]
        batches, replies = [batch for batch, _ in answers], [reply for _, reply in answers]
        return batches if self._collates and replies[0].ids is not None else sendable(batches), replies

    def _answer(self, request: _Request) -> tuple[Any, _Reply]:
        stretches = self._reader.draw(request.size)
        ids = list(chain.from_iterable(map(self._ids, stretches)))
        is_loose = request.is_loose or len(ids) < request.size or self._reader.progress == self._last_progress
        # Before the reply gives each piece a later mark.
        rests = [one.source.piece._replace(start=at) for one in stretches if is_loose for at in one.positions]
        reply = self._reply(stretches)
        if not is_loose:
            batch, reply.ids = self._maker.batch(stretches, ids)
            return batch, reply
        samples, traced = self._maker.samples(stretches, ids)
        loose = map(LooseSample, ids, samples, one_for_each(traced.trace), rests)
        return sorted(loose, key=lambda one: one.id), reply  # so the order is the same after a resume

    def _reply(self, stretches: list[Stretch]) -> _Reply:
        heads, new_snapshot = {}, None
        for stretch in stretches:
            source = stretch.source
            if source.piece.mark is None and (self._is_copied or not source.is_whole):
                heads[source.piece.first] = tuple(source.shard.head)
            source.piece = stretch.rest()
            if (snapshot := source.shard.snapshot_before(stretch.positions[-1])) is not self._snapshot:
                new_snapshot = self._snapshot = snapshot
        return _Reply(self._reader.progress, heads, new_snapshot)

    def _ids(self, stretch: Stretch) -> Iterator[int]:
        shard = stretch.source.shard.raw
        # A shard that is left from an earlier pass may be in this one too.
        is_late = shard.ref.shard is not None and shard.ref.pass_number != self._pass_number
        origin = _FIRST_LATE_ORIGIN + shard.place if is_late else shard.origin
        return map((origin << POSITION_BITS).__add__, stretch.positions)


class _Remote:
    """One reader, from the training process. With several ``workers``, all read, and they take turns to transform."""

    def __init__(
        self, call: Callable[..., Call], start: Any, pool: Pool, workers: list[int], requests: Iterator[_Request]
    ) -> None:
        self._call, self._pool, self._requests = call, pool, requests
        self._turns = zip(cycle(workers), chain(repeat(start, len(workers)), repeat(None)))
        self._asked: deque[_Request] = deque(maxlen=len(workers))
        self._pending: deque[PendingCall] = deque()
        self._answers: deque[tuple[Any, _Reply]] = deque()
        self.progress: Progress = (0, [])
        self.has_run_out = False

    def prefetch(self, count: int) -> None:
        for request in islice(self._requests, max(count - len(self._pending), 0)):
            self.ask(request)

    def ask(self, request: _Request) -> None:
        self._asked.append(request)
        worker, start = next(self._turns)
        self._pending.append(self._pool.submit(worker, self._call(start, list(self._asked))))

    def answer(self) -> tuple[Any, _Reply] | None:
        if not self._answers:
            self.prefetch(1)
            if not self._pending:
                return None
            self._answers += zip(*self._pool.result(self._pending.popleft()), strict=True)
        return self._answers.popleft()


class Device:
    """Asks its readers in turn. What they have left over when they run out is put together into last batches.

    Args:
        steps: Its batches' sizes, if the shards' sizes are known.
        at_once: How many batches a reader makes in one call.
    """

    def __init__(
        self,
        settings: ReadSettings,
        pool: Pool,
        position: Position,
        share: Share,
        tail: Tail,
        steps: Steps | None,
        at_once: int,
    ) -> None:
        job, size, readers = pool.jobs[settings.job], settings.layout.batch_size, settings.workers
        self.lap, self._turn = share.lap, share.turn
        self._size, self._tail, self._is_presplit = size, tail, job.data.presplit
        self._must_drain = steps is not None and settings.training
        self._make_maker = partial(BatchMaker, job, settings, (position.pass_number, share.lap))
        self.repeated = 0
        """The samples with which it has filled its latest batch."""
        self.heads: dict[int, tuple[str, ...]] = {}
        self.snapshot: Snapshot | None = None
        """These two are news since they were last cleared."""
        self.held: list[tuple[int, LooseSample]] = []
        """What its readers have left over, each after the reader's number."""
        self._readers = []
        devices = settings.devices or range(settings.layout.rank, settings.layout.rank + 1)
        # Rows and batches are transformed by every copy, so copies would gain nothing.
        copies = 1 if job.data.grouping else max(pool.size // (len(devices) * readers), 1)
        for reader in range(readers):
            # So one step's batches come from different workers, and so do those of a mixture's tasks.
            number = reader * len(devices) + devices.index(settings.layout.rank)
            first = number * copies + settings.in_shared_batches * settings.seed
            sizes = repeat(size) if steps is None else chain(repeat(size, steps.full), map(len, steps.short))
            own_sizes = islice(sizes, (reader - share.turn) % readers, None, readers)
            remote = _Remote(
                partial(Call, settings.job, reader=number),
                partial(_InWorker, settings, position._replace(shares=[]), share, reader, tail, copies),
                pool,
                [(first + copy) % pool.size for copy in range(copies)],
                map(_Request, own_sizes, repeat(at_once)),
            )
            self._readers.append(remote)

    def prefetch(self, steps: int) -> None:
        readers = [reader for reader in self._readers if not reader.has_run_out]
        for reader in readers:
            reader.prefetch(-(-steps // len(readers)))

    def batch(self) -> Part | None:
        """Return its next batch, or None if it has run out."""
        while (reader := self._reader_in_turn()) is not None:
            if (answer := reader.answer()) is None:
                self._drain()
                return None
            value, reply = answer
            self._hear(reader, reply)
            if reply.ids is not None:
                self._turn = (self._turn + 1) % len(self._readers)
                return value, reply.ids
            reader.has_run_out = True
            self.held += ((self._turn, one) for one in value)
            self.held.sort(key=lambda pair: pair[1].id if self._is_presplit else pair[0])
        fewest = {"held": self._size, "held with a batch": self._size + 1}.get(self._tail, 1)
        if len(self.held) < fewest:
            return None
        loose = self.samples(self._size)
        self.repeated = self._size - len(loose) if self._tail == "filled" else 0
        return self.collated([*loose, *map(detached, islice(cycle(loose), self.repeated))])

    def samples(self, count: int) -> list[LooseSample]:
        """Return so many loose samples: those that it holds, or else the first of a pass that has just begun."""
        loose = [one for _, one in self.held[:count]]
        del self.held[:count]
        while len(loose) < count and (reader := self._reader_in_turn()) is not None:
            reader.ask(_Request(count - len(loose), is_loose=True))
            more, reply = reader.answer()  # type: ignore[misc]
            self._hear(reader, reply)
            loose += more
            reader.has_run_out = len(loose) < count
        return loose

    def collated(self, loose: list[LooseSample]) -> Part:
        ids, samples, trace, _ = map(list, zip(*loose, strict=True))
        return self._make_maker().collated(samples, TracedIds(ids, trace), lambda _: "one of its shards' last records")

    def progress(self) -> tuple[Any, ...]:
        """Return what `share_after` needs. Every rank gets it at each step, and plain tuples travel fast."""
        readers = [reader.progress for reader in self._readers]
        # All that a reader which has run out has left is held here. The first sample of each piece says what that is.
        rests = {(number, one.rest._replace(start=0)): one.rest for number, one in reversed(self.held)}
        for (number, _), rest in reversed(rests.items()):
            readers[number] = readers[number][0], [*readers[number][1], rest]
        plain = [(opened, [(*one[:-1], one.mark and (*one.mark,)) for one in left]) for opened, left in readers]
        return self._turn, plain

    def _reader_in_turn(self) -> _Remote | None:
        for _ in self._readers:
            if not self._readers[self._turn].has_run_out:
                return self._readers[self._turn]
            self._turn = (self._turn + 1) % len(self._readers)
        return None

    def _hear(self, reader: _Remote, reply: _Reply) -> None:
        reader.progress = reply.progress
        self.heads |= reply.heads
        if reply.ids is not None:
            self.snapshot = reply.snapshot or self.snapshot

    def _drain(self) -> None:
        if self._must_drain:
            self._readers[-1].ask(_Request(0, is_loose=True))
            self._readers[-1].answer()


def share_after(share: Share, progress: tuple[Any, ...]) -> Share:
    turn, readers = progress
    of_readers = ((opened, list(map(piece_from, left))) for opened, left in readers)
    return share._replace(queues=list(map(unread_after, share.queues, of_readers)), turn=turn)
