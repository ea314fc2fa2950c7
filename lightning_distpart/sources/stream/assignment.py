"""Who reads what of a stream: from a pass's start, or from a position that was saved on any layout.

It cuts a `Position` into a share for each device and a queue for each reader, with the arithmetic of `order/shards.py`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.errors import ResumeError
from lightning_distpart.order.shards import (
    Piece,
    Queue,
    SizedShards,
    assign,
    common_start,
    joined_runs,
    one_by_one,
    stripes,
)
from lightning_distpart.order.steps import Steps, evaluation_steps
from lightning_distpart.sources.stream.kinds import StreamKind
from lightning_distpart.sources.stream.position import PassOrder, Position, Share

_MOST_READING_DEVICES = 512


def whole_pass(stream: StreamKind, pass_number: int, window: int = 0) -> Position:
    """Return the start of a pass that has not been shared out."""
    return Position(pass_number, [Share([[Piece(0, stream.num_shards or 1)]])], window=window)


def after_change(
    position: Position, new_index: Sequence[int | None], stream: StreamKind, settings: ReadSettings
) -> Position | None:
    """Return what is left of the pass in the present list: without the shards that are gone, and with new ones last.

    ``new_index`` has each saved shard's index now, or None if it is gone.
    """
    saved_order = position.shards(stream, settings, len(new_index))
    unread = []
    for piece in one_by_one(position.unread):
        ref = saved_order[piece.first]
        if (index := new_index[ref.shard or 0]) is not None:
            unread.append((ref._replace(shard=index), piece))
    # A shard's number names and seeds its samples, so a new shard takes one that this pass has not used.
    numbers = count(max([len(new_index), *(ref.number + 1 for ref, _ in unread)]))
    known = set(new_index)
    order = PassOrder(stream, settings, stream.num_shards, position.pass_number)
    unread += [(ref._replace(number=next(numbers)), Piece(0)) for ref in order if ref.shard not in known]
    if position.skip:  # which shard was under way is unknown
        return None
    if stream.sizes is not None:
        if any(piece.period > 1 for _, piece in unread):  # readers of sized shards never share one by sample
            return None
        sizes = stream.sizes  # a shard may have shrunk
        unread = [
            (ref, piece if (piece.stop or 0) < sizes[ref.shard] else piece._replace(stop=None))
            for ref, piece in unread
            if piece.start < sizes[ref.shard]
        ]
    places = {ref: place for place, ref in enumerate(dict.fromkeys(ref for ref, _ in unread))}
    queue = joined_runs(piece._replace(first=places[ref]) for ref, piece in unread)
    return position._replace(shares=[Share([queue])], batch_size=0, order=list(places))


@dataclass
class Assigner:
    """Shares a pass's pieces out among the readers. Each rank's presplit stream is a shard at its own place."""

    stream: StreamKind
    settings: ReadSettings

    def __post_init__(self) -> None:
        self._layout = self.settings.layout
        self.sizes = None if self.settings.in_shared_batches else self.stream.sizes
        """The shards' sizes, if the shares are cut by them."""

    def start(self, pass_number: int, window: int) -> Position:
        """Return the start of a pass, shared out for this layout."""
        position = whole_pass(self.stream, pass_number, window)
        return position._replace(shares=self.whole_shares(position), batch_size=self._layout.batch_size)

    def whole_shares(self, position: Position) -> list[Share]:
        """Return each device's share of all the pass's shards, read or not."""
        if self.stream.presplit:
            return [Share(self._stripes(rank, 0)) for rank in range(self._layout.world_size)]
        return self._shares([Piece(0, len(position.shards(self.stream, self.settings)))], position)

    def fitted(self, position: Position) -> Position:
        """Return the position as it is, or on another layout with what is left shared out again."""
        layout = self._layout
        shares = position.shares
        saved_layout = len(shares), len(shares[0].queues), position.batch_size
        fits = saved_layout == (layout.world_size, self.settings.workers, layout.batch_size)
        if self.stream.presplit:
            shares = self._own_streams(position, fits)
        elif not fits:
            shares = self._shares(position.unread, position)
        marks: dict[int, list[Any]] = defaultdict(list)
        for piece in position.unread:
            marks[piece.first] += filter(None, [piece.mark])

        def latest_mark(piece: Piece) -> Any:
            return max((mark for mark in marks[piece.first] if mark.position < piece.start), default=piece.mark)

        return position._replace(shares=shares, batch_size=layout.batch_size).with_marks(latest_mark)

    def samples_left(self, position: Position) -> int | None:
        return None if self.sizes is None else self._sized(position).count(position.unread)

    def steps(self, samples: int, rank: int) -> Steps:
        """Cut a known number of samples into one rank's steps. A kept tail is spread, so nothing repeats."""
        settings = self.settings
        layout = replace(self._layout, rank=rank)
        spread = evaluation_steps(layout, samples)
        drops_tail = settings.drop_last and self.stream.on_exhausted != "repeat"
        if settings.training and (drops_tail or spread.uneven):
            full, tail = divmod(samples, layout.global_batch_size)
            return Steps(layout, samples, 0, full, dropped=tail)
        return spread

    def _shares(self, pieces: Queue, position: Position) -> list[Share]:
        """Share these pieces out among all readers: by their samples if the sizes are known, and else by number."""
        devices = self._layout.world_size
        readers = self.settings.workers
        if self.sizes is None:
            # One process may stand for all virtual devices. Beyond so many, they borrow and open no shard.
            reading = min(devices, _MOST_READING_DEVICES) if self.settings.is_virtual else devices
            return list(map(Share, assign(pieces, reading, readers) + assign([], devices - reading, readers)))
        sized = self._sized(position)
        samples = sized.count(pieces)
        queues = sized.assign(pieces, [quota for rank in range(devices) for quota in self._quotas(samples, rank)])
        return [Share(queues[first : first + readers]) for first in range(0, len(queues), readers)]

    def _quotas(self, samples: int, rank: int) -> list[int]:
        """Return the samples that each of a rank's readers must read to give its turns of the steps."""
        steps = self.steps(samples, rank)
        readers = self.settings.workers
        quotas = [len(range(reader, steps.full, readers)) * self._layout.batch_size for reader in range(readers)]
        for step, short in enumerate(steps.short, steps.full):
            quotas[step % readers] += len(short)
        return quotas

    def _sized(self, position: Position) -> SizedShards:
        order = position.shards(self.stream, self.settings)
        return SizedShards(self.sizes[[ref.shard for ref in order]])  # type: ignore[index]

    def _stripes(self, rank: int, start: int) -> list[Queue]:
        return stripes(rank, start, self.settings.workers, self._layout.batch_size)

    def _own_streams(self, position: Position, fits: bool) -> list[Share]:
        """Return the shares of a presplit stream, whose ranks cannot take over from each other."""
        saved = position.shares
        ranks = self._layout.world_size
        workers = self.settings.workers
        if not position.unread:
            return [Share(queues) for queues in assign([], ranks, workers)]
        if len(saved) != ranks:
            raise other_shares(len(saved), ranks, "ranks")
        shares = []
        for rank, share in enumerate(saved):
            pieces = share.pieces
            queues = share.queues
            if any(piece.first != rank for piece in pieces):  # it splits itself among the workers too
                if len(queues) != workers:
                    raise other_shares(len(queues), workers, "workers")
            elif not fits:
                start = common_start(pieces)
                queues = assign(pieces, 1, workers)[0] if start is None else self._stripes(rank, start)
                share = share._replace(turn=0)
            elif any(piece.start for piece in pieces):  # so that no worker takes the stream for one that is not begun
                queues = [[piece._replace(start=piece.next_held()) for piece in queue] for queue in queues]
            shares.append(share._replace(queues=queues))
        return shares


def other_shares(saved: int, present: int, readers: str) -> ResumeError:
    return ResumeError(
        f"A presplit stream was saved mid-pass on {saved} {readers}, and cannot go on with {present}: each one's share "
        f"would be another. Resume on {saved}, or start from the weights alone. If each epoch is one pass, a "
        "checkpoint from an epoch's end works too."
    )
