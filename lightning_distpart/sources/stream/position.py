"""A place in a stream: the pieces that its readers have yet to read.

A shard's samples are a function of the seed, the pass and the shard, so such a list is all that a checkpoint needs, and
any layout can share it out again. Only here does it become plain values.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.core.migrations import migrated
from lightning_distpart.core.state import Location, damaged
from lightning_distpart.order.keys import derive_key, int_range
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.shards import Piece, Queue
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.kinds import StreamKind
from lightning_distpart.sources.stream.reading import Mark, ShardRef


class PassOrder(Sequence[ShardRef]):
    """The usual order of a pass's shards. A stream without shards has the same entry at every place."""

    def __init__(self, stream: StreamKind, settings: ReadSettings, num_shards: int, pass_number: int) -> None:
        self._pass_number = pass_number
        self._buffer = 0
        self._shards: Sequence[int] = range(num_shards)
        if settings.training:
            self._buffer = stream.buffer_of_a_shard(num_shards)
            self._shards = _shuffled(num_shards, derive_key(settings.seed, "shards", pass_number))

    def __len__(self) -> int:
        return len(self._shards) or 1

    def __getitem__(self, place: Any) -> Any:
        shard = self._shards[place] if self._shards else None
        return ShardRef(shard, self._pass_number, -1 if shard is None else shard, self._buffer)


@lru_cache(maxsize=4)  # each of a process's readers asks, and a preview has thousands
def _shuffled(count: int, key: int) -> Sequence[int]:
    return tuple(Permutation(count, key)(int_range(count)).tolist()) if count else ()


class Share(NamedTuple):
    """What one device has left to read."""

    queues: list[Queue]
    """One for each of its readers."""
    turn: int = 0
    """The reader that gives the next batch."""
    lap: int = 0
    """Above 0, it has been through its share, and repeats that under ``on_exhausted="repeat"``."""
    snapshot: Snapshot | None = None

    @property
    def pieces(self) -> Queue:
        return [piece for queue in self.queues for piece in queue]


class Position(NamedTuple):
    """What is left of a pass. Where every reader passes over the whole stream, they all have one share of one queue."""

    pass_number: int
    shares: list[Share]
    batch_size: int = 0
    """The batch size that the shares were cut for, or 0 if the stream is not split."""
    count: int = 0  # type: ignore[assignment]
    """If it is not split, the samples behind, with those of earlier passes where it runs on."""
    order: list[ShardRef] | None = None
    """The shard at each place, if the pass does not follow its `PassOrder`, as after a change of the list."""
    window: int = 0
    """The rows in a window of `Packed`, if they are fewer than usual."""
    borrows: bool = False
    """Whether devices borrow batches in spite of ``on_exhausted="stop"``, because one had none for the first step."""
    skip: int = 0
    """Samples at the start of the queue that have been trained on. Only the first format has them."""

    @property
    def unread(self) -> Queue:
        return [piece for share in self.shares if not share.lap for piece in share.pieces]

    def shards(self, stream: StreamKind, settings: ReadSettings, num_shards: int | None = None) -> Sequence[ShardRef]:
        """Return the shard at each place. ``num_shards`` is for a list that has changed since."""
        return self.order or PassOrder(stream, settings, num_shards or stream.num_shards, self.pass_number)

    def with_marks(self, mark_of: Callable[[Piece], Mark | None]) -> "Position":
        """Return the position with another mark on each piece."""

        def marked(queue: Queue) -> Queue:
            return [piece._replace(mark=mark_of(piece)) for piece in queue]

        return self._replace(shares=[share._replace(queues=list(map(marked, share.queues))) for share in self.shares])

    def location(self) -> dict[str, Any]:
        devices = [
            {"queues": _plain(queues), "turn": turn, "lap": lap, "own_state": snapshot and snapshot._asdict()}
            for queues, turn, lap, snapshot in self.shares
        ]
        numbers = {name: getattr(self, name) for name in _NUMBERS}
        return {"pass": self.pass_number, "devices": devices, "order": _plain(self.order), **numbers}

    @classmethod
    def of(cls, location: Location, stream: StreamKind, settings: ReadSettings, num_shards: int) -> "Position":
        """Read a location of any format version. ``num_shards`` is that of the list that it was saved for."""
        try:
            if "devices" not in location:
                order_of = partial(PassOrder, stream, settings, num_shards)
                location = migrated(location, num_shards, order_of, endless=settings.endless)
            order = location.get("order") and [ShardRef(*values) for values in location["order"]]
            numbers = {name: location[name] for name in _NUMBERS if name in location}
            position = cls(location["pass"], list(map(_share, location["devices"])), order=order, **numbers)
            position._check(num_shards)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged(f"its list of unread shards does not fit the data ({error!r})") from None
        return position

    def _check(self, num_shards: int) -> None:
        """Refuse damaged values. Each rule is written as a number that must be whole and not negative."""
        places = len(self.order or ()) or num_shards
        numbers = [self.pass_number, self.count, self.window, self.skip, len(self.shares) - 1]
        for share in self.shares:
            numbers += share.lap, share.turn, len(share.queues) - 1 - share.turn
            for first, shards, start, stop, period, phase, width, mark in share.pieces:
                numbers += first, shards - 1, start, stop or 0, period - width, phase, width - 1
                numbers.append(start - 1 - mark.position if mark else 0)
                numbers.append(places and places - first - shards)
        for ref in self.order if self.order and num_shards else ():
            numbers += *ref, num_shards - 1 - ref.shard  # type: ignore[operator, arg-type]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("a number is out of range")


_NUMBERS = "batch_size", "count", "window", "borrows", "skip"


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _piece(values: Sequence[Any]) -> Piece:
    *numbers, mark = values
    return Piece._make([*numbers, mark and Mark(*mark)])


def _share(saved: Location) -> Share:
    queues = [list(map(_piece, queue)) for queue in saved["queues"]]
    snapshot = saved.get("own_state") and Snapshot(**saved["own_state"])
    return Share(queues, saved.get("turn", 0), saved.get("lap", 0), snapshot)
