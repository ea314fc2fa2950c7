"""One rank's batches from its lanes."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from lightning_distpart.loading.feeds.base import Setting
from lightning_distpart.loading.feeds.dealing import Hand
from lightning_distpart.loading.feeds.lanes import Drawn, Headway, LaneReader
from lightning_distpart.loading.feeds.raw import Finisher
from lightning_distpart.order.shards import Piece, count_shards
from lightning_distpart.runtime.workers import Call, Pool, Ticket


class Batch(NamedTuple):
    value: Any
    ids: list[int]
    repeated: int = 0


class Lap:
    """Asks the lanes in turn. What they have left over when they run out is put together into last batches.

    ``counts`` are the sizes of the batches to ask for. ``tail`` says what becomes of a last batch that is short:
    it is "dropped", "kept", or "filled" with repeats.
    """

    def __init__(
        self, setting: Setting, pool: Pool, pass_number: int, hand: Hand, counts: Iterator[int], tail: str
    ) -> None:
        self._setting, self._pool, self._pass_number, self._hand = setting, pool, pass_number, hand
        self._counts, self._tail = counts, tail
        self.number, self.turn = hand.lap, hand.turn
        self.headway: list[Headway] = [(0, [])] * setting.lanes
        self.marks: list[tuple[int, bytes]] = []
        self._next_lane, self._started = hand.turn, set[int]()
        self._pending: deque[tuple[int, Ticket]] = deque()
        self._leftovers: dict[int, list[Drawn]] = {}

    @property
    def samples_held(self) -> int:
        return sum(map(len, self._leftovers.values()))

    def prefetch(self) -> None:
        setting, lane = self._setting, self._next_lane
        if len(self._leftovers) == setting.lanes or (count := next(self._counts, None)) is None:
            return
        while lane in self._leftovers:
            lane = (lane + 1) % setting.lanes
        self._pending.append((lane, self._ask(lane, count)))
        self._next_lane = (lane + 1) % setting.lanes

    def take(self) -> Batch | None:
        if not self._pending:
            self.prefetch()
        while self._pending:
            lane, ticket = self._pending.popleft()
            if lane not in self._leftovers:
                value, portion = self._pool.result(ticket)
                self.marks += portion.marks
                if portion.leftovers is None:
                    self.headway[lane], self.turn = portion.headway, (lane + 1) % self._setting.lanes
                    return Batch(value, portion.ids)
                self._leftovers[lane] = portion.leftovers
                self._note_leftovers(lane)
            self.prefetch()
        return self._from_leftovers()

    def read_the_rest(self) -> None:
        """Of the last lane, which holds what no step takes when the sizes are known."""
        self._pool.result(self._ask(self._setting.lanes - 1, 0))

    def _ask(self, lane: int, count: int) -> Ticket:
        start = partial(LaneReader, self._setting, self._pass_number, self.number, self._hand.queues[lane])
        call = Call(self._setting.key, None if lane in self._started else start, count)
        self._started.add(lane)
        return self._pool.submit(lane, call)

    def _from_leftovers(self) -> Batch | None:
        size, drawn = self._setting.layout.batch_size, list[Drawn]()
        if not self.samples_held or (self.samples_held < size and self._tail == "dropped"):
            return None
        for lane, leftovers in sorted(self._leftovers.items()):
            room = size - len(drawn)
            drawn, self._leftovers[lane] = drawn + leftovers[:room], leftovers[room:]
            self._note_leftovers(lane)
        filled = list(islice(cycle(drawn), size)) if self._tail == "filled" else drawn
        finisher, ids = Finisher(self._pool.jobs[self._setting.key], self._setting), [one.id for one in filled]
        value = finisher.collated([one.sample for one in filled], ids, finisher.key(self._pass_number, self.number))
        return Batch(value, ids, len(filled) - len(drawn))

    def _note_leftovers(self, lane: int) -> None:
        """All that the lane has left is the samples held here."""
        pieces: dict[Piece, Piece] = {}
        for one in reversed(self._leftovers[lane]):
            pieces[one.piece] = one.piece._replace(start=one.position)
        self.headway[lane] = (
            count_shards(self._hand.queues[lane]),
            [tuple(piece) for piece in sorted(pieces.values(), key=lambda p: (p.first, p.start))],
        )
