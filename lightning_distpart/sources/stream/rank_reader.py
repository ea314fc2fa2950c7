"""One rank's batches from its workers."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Literal, NamedTuple

from lightning_distpart.order.shards import Piece, count_shards
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Call, PendingCall, Pool
from lightning_distpart.sources.stream.assignment import RankAssignment
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.worker_reader import LooseSample, WorkerProgress, WorkerReader

Tail = Literal["dropped", "kept", "filled"]


class RankBatch(NamedTuple):
    """A batch, its samples' ids, and how many of those are there only to fill it."""

    value: Batch
    ids: list[int]
    repeated: int = 0


class RankReader:
    """Asks the workers in turn. What they have left over when they run out is put together into last batches.

    ``counts`` are the sizes of the batches to ask for. ``tail`` says what becomes of a last batch that is short:
    it is "dropped", "kept", or "filled" with repeats.
    """

    def __init__(
        self,
        settings: ReadSettings,
        pool: Pool,
        pass_number: int,
        assigned: RankAssignment,
        counts: Iterator[int],
        tail: Tail,
    ) -> None:
        self._settings, self._pool, self._pass_number, self._assigned = settings, pool, pass_number, assigned
        self._counts, self._tail = counts, tail
        self.refill, self.turn = assigned.refill, assigned.turn
        self.progress: list[WorkerProgress] = [(0, [])] * settings.workers
        self._heads: list[tuple[int, bytes]] = []
        self._next_worker, self._started = assigned.turn, set[int]()
        self._pending: deque[tuple[int, PendingCall]] = deque()
        self._leftovers: dict[int, list[LooseSample]] = {}

    @property
    def samples_held(self) -> int:
        return sum(map(len, self._leftovers.values()))

    def prefetch(self) -> None:
        settings, worker = self._settings, self._next_worker
        if len(self._leftovers) == settings.workers or (count := next(self._counts, None)) is None:
            return
        while worker in self._leftovers:
            worker = (worker + 1) % settings.workers
        self._pending.append((worker, self._ask(worker, count)))
        self._next_worker = (worker + 1) % settings.workers

    def take(self) -> RankBatch | None:
        if not self._pending:
            self.prefetch()
        while self._pending:
            worker, call = self._pending.popleft()
            if worker not in self._leftovers:
                value, reply = self._pool.result(call)
                self._heads += reply.heads
                if reply.leftovers is None:
                    self.progress[worker], self.turn = reply.progress, (worker + 1) % self._settings.workers
                    return RankBatch(value, reply.ids)
                self._leftovers[worker] = reply.leftovers
                self._note_leftovers(worker)
            self.prefetch()
        return self._from_leftovers()

    def take_heads(self) -> list[tuple[int, bytes]]:
        """Return the fingerprints of the shared shards that were opened since the last call."""
        heads, self._heads = self._heads, []
        return heads

    def read_the_rest(self) -> None:
        """Of the last worker, which holds what no step takes when the sizes are known."""
        self._pool.result(self._ask(self._settings.workers - 1, 0))

    def _ask(self, worker: int, count: int) -> PendingCall:
        start = partial(WorkerReader, self._settings, self._pass_number, self.refill, self._assigned.queues[worker])
        call = Call(self._settings.job, None if worker in self._started else start, count)
        self._started.add(worker)
        return self._pool.submit(worker, call)

    def _from_leftovers(self) -> RankBatch | None:
        size, loose = self._settings.layout.batch_size, list[LooseSample]()
        if not self.samples_held or (self.samples_held < size and self._tail == "dropped"):
            return None
        for worker, leftovers in sorted(self._leftovers.items()):
            room = size - len(loose)
            loose, self._leftovers[worker] = loose + leftovers[:room], leftovers[room:]
            self._note_leftovers(worker)
        filled = list(islice(cycle(loose), size)) if self._tail == "filled" else loose
        maker, ids = BatchMaker(self._pool.jobs[self._settings.job], self._settings), [one.id for one in filled]
        value = maker.collated([one.sample for one in filled], ids, maker.key(self._pass_number, self.refill))
        return RankBatch(value, ids, len(filled) - len(loose))

    def _note_leftovers(self, worker: int) -> None:
        """All that the worker has left is the samples held here."""
        pieces: dict[Piece, Piece] = {}
        for one in reversed(self._leftovers[worker]):
            pieces[one.piece] = one.piece._replace(start=one.position)
        self.progress[worker] = (
            count_shards(self._assigned.queues[worker]),
            [tuple(piece) for piece in sorted(pieces.values(), key=lambda p: (p.first, p.start))],
        )
