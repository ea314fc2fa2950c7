"""Streams of which each rank reads a share of its own. At each step the ranks agree to go on, and share their place."""

import warnings
from collections.abc import Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from lightning_distpart.errors import PartitionWarning, RankMismatchError
from lightning_distpart.loading.feeds.base import LazyLocation, Services, Setting, Step
from lightning_distpart.loading.feeds.dealing import Deal, Dealer, Hand
from lightning_distpart.loading.feeds.lanes import Headway
from lightning_distpart.loading.feeds.lap import Batch, Lap
from lightning_distpart.loading.feeds.whole import EMPTY_REMEDY
from lightning_distpart.order.shards import Piece, cut_shards
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.sources.stream import Stream


class Note(NamedTuple):
    """What a rank tells the others at each step."""

    rank: int
    samples: int
    repeated: int
    held: int
    lap: int
    turn: int
    headway: list[Headway]
    marks: list[tuple[int, bytes]]


class ShardedFeed:
    _from_start: bool
    _over: bool
    _resumed: bool
    _repeated: int

    def __init__(
        self, stream: Stream, setting: Setting, services: Services, location: Mapping[str, Any] | None, first_pass: int
    ) -> None:
        self._stream, self._setting, self._services, self._team = stream, setting, services, services.team
        self._dealer, self._layout = Dealer(stream, setting), setting.layout
        self._refills = setting.training and stream._sizes is None and stream._on_exhausted == "repeat"
        self._room = 128 + setting.lanes * (16 + 32 * stream._open_at_once(training=setting.training))
        self._ahead = 0
        """The steps that have been asked for and not taken. A new lap asks for as many."""
        self._begin(self._dealer.deal(location, first_pass), from_start=location is None)

    def prefetch(self) -> None:
        self._ahead += 1
        self._lap.prefetch()

    def take(self) -> Step | None:
        try:
            return self._agreed_step()
        finally:
            self._ahead = max(self._ahead - 1, 0)

    def _agreed_step(self) -> Step | None:
        while not self._over:
            batch, told = self._team.exchange(self._offer, room=self._room)
            notes = list({values[0]: Note(*values) for values in told}.values())  # peers say the same
            self._compare_marks(notes)
            idle = [note.rank for note in notes if not note.samples]
            if self._from_start and idle:
                self._share_by_sample(next(note for note in notes if not note.samples))
                continue
            self._from_start = False
            if not self._setting.training:
                return self._evaluation_step(batch, notes, idle)
            if batch is not None and not idle and not all(note.lap for note in notes):
                self._repeated += sum(note.samples if note.lap else note.repeated for note in notes)
                return self._step(batch, notes)
            self._report(notes)
            if not self._setting.endless:
                break
            self._begin(self._dealer.deal(None, self._deal.pass_number + 1), from_start=True)
        return None

    def _begin(self, deal: Deal, *, from_start: bool) -> None:
        self._deal, self._from_start, self._over, self._repeated = deal, from_start, False, 0
        self._resumed = not from_start
        self._marks: dict[tuple[int, int], bytes] = {}
        self._start_lap(deal.hands[self._layout.rank])

    def _start_lap(self, hand: Hand) -> None:
        setting, size = self._setting, self._layout.batch_size
        counts: Any = repeat(size)
        if self._deal.samples is not None:
            steps = self._dealer.steps(self._deal.samples, self._layout.rank)
            counts = chain(repeat(size, steps.full), map(len, steps.short))
        tail = "kept" if not (setting.training and setting.drop_last) else "filled" if self._refills else "dropped"
        self._lap = Lap(setting, self._services.pool, self._deal.pass_number, hand, counts, tail)
        for _ in range(self._ahead):
            self._lap.prefetch()

    def _offer(self) -> tuple[Batch | None, tuple[Any, ...]]:
        batch = self._lap.take()
        if batch is None and self._refills and not self._from_start:
            last = self._lap.number
            for lap_number in (last + 2, last + 3) if last % 2 else (last + 2,) if last else (1, 2):
                self._start_lap(self._dealer.refill(self._deal, self._layout.rank, lap_number))
                if (batch := self._lap.take()) is not None:
                    break
            else:
                raise ValueError(
                    f"Rank {self._layout.rank} has no samples to repeat. Use fewer devices. {EMPTY_REMEDY}"
                )
        if batch is None and self._deal.samples is not None and self._setting.training:
            self._lap.read_the_rest()
        lap, counts = self._lap, (0, 0) if batch is None else (len(batch.ids), batch.repeated)
        marks, lap.marks = lap.marks, []
        return batch, (self._layout.rank, *counts, lap.samples_held, lap.number, lap.turn, list(lap.headway), marks)

    def _evaluation_step(self, batch: Batch | None, notes: list[Note], idle: list[int]) -> Step | None:
        # Nothing may be left out, so a rank that has more goes on, and no later step can hold a collective.
        if self._deal.samples is None:
            self._team = Team(1)
        self._over = bool(idle)
        return None if batch is None else self._step(batch, notes)

    def _step(self, batch: Batch, notes: list[Note]) -> Step:
        return Step(batch.value, batch.ids, LazyLocation(partial(_location, self._dealer, self._deal, notes)))

    def _compare_marks(self, notes: list[Note]) -> None:
        for note in notes:
            for origin, mark in note.marks:
                if self._marks.setdefault((note.lap, origin), mark) != mark:
                    raise RankMismatchError(
                        f"Readers that share {self._stream._name(origin)} get different samples from it, on rank "
                        f"{note.rank}. Each must get the same, in the same order: shuffle with the global generators "
                        "or shuffle_buffer, and move other randomness into transform."
                    )
        alike = len(self._marks) > 1 and len(set(self._marks.values())) == 1
        if self._stream._presplit and self._from_start and alike and self._layout.rank == 0:
            warnings.warn(
                "With presplit=True, all ranks' streams begin with the same samples. Unless the stream really splits "
                "itself by rank, leave presplit out. The global generators are seeded alike on all ranks.",
                PartitionWarning,
                stacklevel=2,
            )

    def _share_by_sample(self, idle: Note) -> None:
        """A rank that was dealt tiny shards alone must not end the run, in whichever epoch that happens."""
        deal, layout = self._deal, self._layout
        if deal.by_sample or deal.samples is not None or self._stream._presplit or layout.world_size == 1:
            raise self._nothing_to_read(idle)
        line = "Whole shards leave a rank without a batch, so in such passes each rank reads a part of every shard."
        self._services.ledger.say(line, rank=layout.rank)
        self._begin(self._dealer.from_start(deal.pass_number, by_sample=True), from_start=True)

    def _nothing_to_read(self, note: Note) -> ValueError:
        layout, total = self._layout, self._deal.samples
        if total is not None:
            return layout.too_few_for_a_batch(total) if self._setting.training else layout.too_few_to_evaluate(total)
        if note.held:
            return ValueError(
                f"Rank {note.rank}'s share of the stream has {note.held} samples, less than one batch of "
                f"{layout.batch_size}. Use a smaller batch size, fewer devices, or drop_last=False."
            )
        return ValueError(f"Rank {note.rank}'s share of the stream is empty. Use fewer devices. {EMPTY_REMEDY}")

    def _report(self, notes: list[Note]) -> None:
        layout, say = self._layout, partial(self._services.ledger.say, rank=self._layout.rank)
        if self._deal.samples is not None:
            if dropped := self._dealer.steps(self._deal.samples, layout.rank).dropped:
                say(layout.dropped_line(dropped, sum(self._stream._sizes.tolist())), dropped=dropped)  # type: ignore[union-attr]
        elif self._refills:
            if self._repeated:
                since = " since the resume" * self._resumed
                line = (
                    f"on_exhausted='repeat' repeated {self._repeated} samples{since}, so that all ranks ended together."
                )
                say(line, repeated=self._repeated)
        elif any(note.samples for note in notes):
            dropped = sum(note.samples + note.held for note in notes)
            pieces = [p for hand in _hands(self._dealer, self._deal, notes) for queue in hand.queues for p in queue]
            unfinished = sum({piece.first: piece.shards for piece in pieces}.values()) if self._stream._shards else 0
            loss = f"at least {dropped} samples"
            if unfinished:
                loss = f"all that is unread in {unfinished} of {len(self._stream._shards or ())} shards, {loss}"
            sizes = " or pass sizes=" if self._stream._shards and not self._stream._rebalance else ""
            line = f"All ranks stop when the first runs out, which leaves out {loss}."
            say(f"{line} To see all the data, set on_exhausted='repeat'{sizes}.", dropped=dropped)
        elif dropped := sum(note.held for note in notes):
            line = f"drop_last=True leaves out a pass's last {dropped} samples, which do not fill the ranks' batches."
            say(f"{line} drop_last=False keeps them.", dropped=dropped)


def _location(dealer: Dealer, deal: Deal, notes: list[Note]) -> dict[str, Any]:
    if len(notes) < len(deal.hands):
        raise RuntimeError("This stream's place is not known mid-pass, because its ranks do not take steps together.")
    return dealer.location(deal, _hands(dealer, deal, notes))


def _hands(dealer: Dealer, deal: Deal, notes: list[Note]) -> list[Hand]:
    """Return what each rank has left."""
    hands = []
    for note in sorted(notes):
        dealt = deal.hands[note.rank]
        dealt = dealt if note.lap == dealt.lap else dealer.refill(deal, note.rank, note.lap)
        queues = [
            [Piece(*values) for values in under_way] + cut_shards(queue, opened)
            for queue, (opened, under_way) in zip(dealt.queues, note.headway, strict=True)
        ]
        hands.append(Hand(queues, note.turn, note.lap))
    return hands
