"""A place in a stream that is read whole, shard after shard."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.state import Location, read_count
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import Mark, Snapshot
from lightning_distpart.sources.stream.order import PassOrder, ShardRef, order_to_save, saved_order
from lightning_distpart.sources.stream.reading import Record, ShardPass, skip, too_short


class StreamPosition(NamedTuple):
    """The first three fields are the same for all who read the stream. Format version 1 has only those."""

    pass_number: int
    offset: int = 0
    """The samples behind it in this pass."""
    position: int = 0
    """The same, and those of earlier passes where passes run on into each other."""
    place: int | None = None
    """Of the shard under way, in the pass's order."""
    mark: Mark | None = None
    """Of the last sample that was taken from that shard."""
    snapshot: Snapshot | None = None
    order: list[ShardRef] | None = None
    """Where the pass does not follow the usual one."""

    @classmethod
    def of(cls, location: Location | None, first_pass: int, num_shards: int) -> "StreamPosition":
        if location is None:
            return cls(first_pass)
        start = cls(*(read_count(location, name) for name in ("pass", "offset", "position")))  # type: ignore[arg-type]
        if "place" not in location:
            return start
        return start._replace(
            place=read_count(location, "place"),
            mark=None if location.get("last") is None else Mark.of(location["last"]),
            snapshot=Snapshot.of(location.get("own_state")),
            order=saved_order(location, num_shards),
        )

    def location(self) -> dict[str, Any]:
        location: dict[str, Any] = {"pass": self.pass_number, "offset": self.offset, "position": self.position}
        if self.place is not None:
            location |= {"place": self.place, "last": self.mark and list(self.mark), **order_to_save(self.order)}
        if self.snapshot is not None:
            location["own_state"] = self.snapshot._asdict()
        return location

    def advanced(self, count: int) -> "StreamPosition":
        """Count samples. `ending_with` then says which was the last."""
        return StreamPosition(self.pass_number, self.offset + count, self.position + count, order=self.order)

    def ending_with(self, last: Record, digest: str) -> "StreamPosition":
        shard, position, _, _ = last
        mark, snapshot = Mark(position, digest), shard.snapshot_before(position)
        return StreamPosition(self.pass_number, self.offset, self.position, shard.place, mark, snapshot, self.order)

    def next_pass(self) -> "StreamPosition":
        return StreamPosition(self.pass_number + 1, 0, self.position)


def read_whole_pass(stream: PlainStream, settings: ReadSettings, start: StreamPosition) -> Iterator[Record]:
    """Return the rest of a pass. Shards that are known to be finished are not opened."""
    order = PassOrder(stream, settings, start.pass_number) if start.order is None else start.order

    def from_place(place: int) -> Iterator[Record]:
        shard = ShardPass(stream, settings, order[place], place)
        if place != start.place or start.mark is None:
            return shard.read()
        return shard.read(start.mark.position + 1, [start.mark], start.snapshot)

    records = chain.from_iterable(map(from_place, range(start.place or 0, len(order))))
    if start.place is None and not skip(records, start.offset):
        raise too_short("the stream", start.offset)
    return records
