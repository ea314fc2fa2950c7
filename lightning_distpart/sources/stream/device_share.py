"""One device's side of a split stream: the batch that it offers for each step."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat

from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.pool import Pool
from lightning_distpart.sources.stream.assignment import Assignment, RankAssignment, ShardAssigner
from lightning_distpart.sources.stream.rank_reader import RankBatch, RankReader, Tail
from lightning_distpart.sources.stream.readers import DeviceReaders
from lightning_distpart.sources.stream.reading import EMPTY_REMEDY
from lightning_distpart.sources.stream.status import RankStatus

MOST_EMPTY_SHARES = 100


class DeviceShare:
    """Of a rank, or of one virtual device. ``refills`` says that it repeats its share when that runs out."""

    tail: Tail

    def __init__(
        self, settings: ReadSettings, pool: Pool | DeviceReaders, assigner: ShardAssigner, *, refills: bool
    ) -> None:
        self._settings, self._pool, self._assigner, self._refills = settings, pool, assigner, refills
        self._layout = settings.layout
        self._asked = 0
        """The steps that have been asked for and not taken. A new reader asks for as many."""
        self.batch: RankBatch | None = None
        """Made for the step that the ranks are agreeing on."""
        self.must_go_ahead = False

    def begin(self, assignment: Assignment) -> None:
        self._assignment, self.batch = assignment, None
        self._start_reader(assignment.ranks[self._layout.rank])
        self._ask_again()

    def prefetch(self) -> None:
        self._asked += 1
        self._reader.prefetch()

    def end_step(self) -> None:
        self._asked, self.batch = max(self._asked - 1, 0), None

    def offer(self, shard_list: str | None, *, from_start: bool) -> RankStatus:
        if self.must_go_ahead:
            self.must_go_ahead = False
            self.batch = self._go_ahead()
        elif self.batch is None:
            self.batch = self._reader.take(self.tail)
        if self.batch is None and self._refills and not from_start:
            self.batch = self._refill()
        if self.batch is None and self._assignment.samples is not None and self._settings.training:
            self._reader.read_the_rest()
        reader, batch = self._reader, self.batch
        heads, snapshot = reader.take_news()
        return RankStatus(
            rank=self._layout.rank,
            samples=0 if batch is None else len(batch.ids),
            repeated=0 if batch is None else batch.repeated,
            held=len(reader.held),
            refill=reader.assigned.refill,
            ahead=reader.assigned.ahead,
            turn=reader.turn,
            progress=list(reader.progress),
            heads=heads,
            snapshot=snapshot,
            shard_list=shard_list,
        )

    def _start_reader(self, assigned: RankAssignment) -> None:
        settings, size = self._settings, self._layout.batch_size
        counts: Iterator[int] = repeat(size)
        if self._assignment.samples is not None:
            steps = self._assigner.steps(self._assignment.samples, self._layout.rank)
            counts = chain(repeat(size, steps.full), map(len, steps.short))
        self.tail = "kept"
        if settings.training and settings.drop_last:
            self.tail = "filled" if self._refills else "dropped"
        self._reader = RankReader(settings, self._pool, self._assignment, assigned, counts)

    def _ask_again(self) -> None:
        for _ in range(self._asked):
            self._reader.prefetch()

    def _go_ahead(self) -> RankBatch:
        """Begin this rank's share of the next pass. What was too little for a batch goes into its first."""
        carried, empty_shares = self._reader.held, 0
        while empty_shares < MOST_EMPTY_SHARES:
            ahead, before = self._reader.assigned.ahead + 1, len(carried)
            share = self._assigner.start(self._assignment.pass_number + ahead).ranks[self._layout.rank]
            self._start_reader(replace(share, ahead=ahead))
            batch = self._reader.complete(carried) if carried else None
            if batch is not None or not carried:
                self._ask_again()
            if not carried and (batch := self._reader.take(self.tail)) is None:
                carried = self._reader.held
            if batch is not None:
                return batch
            empty_shares = 0 if len(carried) > before else empty_shares + 1
        raise ValueError(f"Rank {self._layout.rank}'s share of the stream is empty, pass after pass. {EMPTY_REMEDY}")

    def _refill(self) -> RankBatch:
        for number in _refills_after(self._reader.assigned.refill):
            self._start_reader(self._assigner.refill(self._assignment, self._layout.rank, number))
            self._ask_again()
            if (batch := self._reader.take(self.tail)) is not None:
                return batch
        raise ValueError(f"Rank {self._layout.rank} has no samples to repeat. Use fewer devices. {EMPTY_REMEDY}")


def _refills_after(last: int) -> tuple[int, ...]:
    """Return the refills to try in turn. Odd ones read the rank's own share again, and even ones every shard."""
    if last == 0:
        return 1, 2
    if last % 2:
        return last + 2, last + 3
    return (last + 2,)  # the rank's own share has proved empty
