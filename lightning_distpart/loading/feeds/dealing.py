"""Who reads what in one pass over shards, from its start or from a saved location."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_distpart.errors import ResumeError
from lightning_distpart.loading.feeds.base import Setting
from lightning_distpart.order.shards import Piece, Queue, Ruler, deal
from lightning_distpart.order.steps import Steps, evaluation_steps
from lightning_distpart.runtime.state import damaged, read_count, read_field
from lightning_distpart.sources.stream import Stream


class Hand(NamedTuple):
    """What one rank has left to read."""

    queues: list[Queue]
    turn: int = 0
    """The lane that gives the next batch."""
    lap: int = 0
    """Above 0, the rank has been through its own share and is being refilled: see `Dealer.refill`."""


@dataclass(frozen=True)
class Deal:
    pass_number: int
    hands: list[Hand]
    samples: int | None = None
    """Left over all ranks, if the sizes are known."""
    by_sample: bool = False
    """Whether every rank reads every shard, because whole shards left one without a batch."""


class Dealer:
    def __init__(self, stream: Stream, setting: Setting) -> None:
        self._stream, self._setting, self._layout = stream, setting, setting.layout

    def deal(self, location: Mapping[str, Any] | None, first_pass: int) -> Deal:
        stream, world_size = self._stream, self._layout.world_size
        if location is None:
            if stream._shards is None:
                return Deal(first_pass, [Hand(self._own_stream(rank, 0)) for rank in range(world_size)])
            return self._deal_anew(first_pass, [Piece(0, len(stream._shards))])
        pass_number, hands = read_count(location, "pass"), self._saved_hands(location)
        by_sample = location.get("by_sample") is True
        if stream._shards is None:
            return Deal(pass_number, self._own_streams_again(hands))
        left = [piece for hand in hands if not hand.lap for queue in hand.queues for piece in queue]
        saved_layout = len(hands), len(hands[0].queues), read_count(location, "batch_size")
        if saved_layout != (world_size, self._setting.lanes, self._layout.batch_size):
            return replace(self._deal_anew(pass_number, left), by_sample=by_sample)
        samples = None if stream._sizes is None else self._ruler(pass_number).count(left)
        return Deal(pass_number, hands, samples, by_sample)

    def from_start(self, pass_number: int, *, by_sample: bool) -> Deal:
        if not by_sample:
            return self.deal(None, pass_number)
        shares = Piece(0, len(self._stream._shards or ())).split(self._layout.world_size)
        return Deal(pass_number, [Hand(deal([share], 1, self._setting.lanes)[0]) for share in shares], by_sample=True)

    def refill(self, dealt: Deal, rank: int, lap: int) -> Hand:
        """Odd laps go through the rank's own share again. Even ones, for when that is empty, take from every shard."""
        by_sample = (dealt.by_sample or lap % 2 == 0) and self._stream._shards is not None
        return self.from_start(dealt.pass_number, by_sample=by_sample).hands[rank]._replace(lap=lap)

    def location(self, dealt: Deal, hands: Sequence[Hand]) -> dict[str, Any]:
        ranks = [
            {"lap": hand.lap, "turn": hand.turn, "lanes": [list(map(list, queue)) for queue in hand.queues]}
            for hand in hands
        ]
        return {
            "pass": dealt.pass_number,
            "batch_size": self._layout.batch_size,
            "by_sample": dealt.by_sample,
            "ranks": ranks,
        }

    def steps(self, samples: int, rank: int) -> Steps:
        """Cut a known number of samples into one rank's steps. A kept tail is spread, so nothing repeats."""
        setting, layout = self._setting, replace(self._layout, rank=rank)
        full, tail = divmod(samples, layout.global_batch_size)
        spread = evaluation_steps(layout, samples)
        drops = setting.drop_last and self._stream._on_exhausted == "stop"
        return (
            Steps(layout, samples, 0, full, dropped=tail) if setting.training and (drops or spread.uneven) else spread
        )

    def _deal_anew(self, pass_number: int, pieces: Queue) -> Deal:
        world_size, lanes = self._layout.world_size, self._setting.lanes
        if self._stream._sizes is None:
            return Deal(pass_number, [Hand(queues) for queues in deal(pieces, world_size, lanes)])
        ruler, quotas = self._ruler(pass_number), []
        samples = ruler.count(pieces)
        for rank in range(world_size):
            steps = self.steps(samples, rank)
            mine = [len(range(lane, steps.full, lanes)) * self._layout.batch_size for lane in range(lanes)]
            for step, short in enumerate(steps.short, steps.full):
                mine[step % lanes] += len(short)
            quotas += mine
        queues = ruler.deal(pieces, quotas)
        return Deal(pass_number, [Hand(queues[r * lanes : (r + 1) * lanes]) for r in range(world_size)], samples)

    def _ruler(self, pass_number: int) -> Ruler:
        stream, setting = self._stream, self._setting
        assert stream._sizes is not None
        return Ruler(stream._sizes[stream._shard_order(setting.seed, pass_number, training=setting.training)])

    def _own_stream(self, rank: int, offset: int) -> list[Queue]:
        """A rank's own stream is one shard, whose batches the lanes take in turn."""
        size, lanes = self._layout.batch_size, self._setting.lanes
        phases = range(offset, offset + lanes * size, size)
        return [[Piece(rank, start=offset, period=lanes * size, phase=phase, width=size)] for phase in phases]

    def _own_streams_again(self, hands: list[Hand]) -> list[Hand]:
        if len(hands) != self._layout.world_size:
            raise ResumeError(
                f"A presplit stream was saved mid-pass on {len(hands)} ranks, and cannot go on with "
                f"{self._layout.world_size}: each rank's share would be another. Resume on {len(hands)}, or from a "
                "checkpoint at the end of a pass, or use Stream.from_shards."
            )
        resumed = []
        for rank, hand in enumerate(hands):
            offsets = [piece.next_held() for queue in hand.queues for piece in queue]
            queues = self._own_stream(rank, min(offsets)) if offsets else [[] for _ in range(self._setting.lanes)]
            resumed.append(Hand(queues, lap=hand.lap))
        return resumed

    def _saved_hands(self, location: Mapping[str, Any]) -> list[Hand]:
        hands, ranks = [], read_field(location, "ranks", list)
        shards = len(self._stream._shards or ranks)
        for rank in ranks:
            try:
                queues = [[Piece(*values) for values in queue] for queue in read_field(rank, "lanes", list)]
                fits = all(0 <= p.first < p.first + p.shards <= shards and p.period > 0 for q in queues for p in q)
            except TypeError:
                fits = False
            if not fits or read_count(rank, "turn") >= len(queues):
                raise damaged("its list of unread shards does not fit the data")
            hands.append(Hand(queues, rank["turn"], read_count(rank, "lap")))
        if not hands:
            raise damaged("'ranks' is empty")
        return hands
