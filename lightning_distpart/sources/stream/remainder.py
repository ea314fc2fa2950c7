"""What is left of a pass after the list of shards has changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_distpart.order.shards import Piece
from lightning_distpart.sources.stream.marks import Mark
from lightning_distpart.sources.stream.order import ShardOrder, ShardRef


class Unread(NamedTuple):
    """One shard, or a part of one, that a pass has yet to give. The piece's ``first`` means nothing here."""

    ref: ShardRef
    piece: Piece
    marks: list[Mark]


@dataclass(frozen=True)
class ShardChange:
    """How the saved list of shards became the present one."""

    new_index: list[int | None]
    """For each saved shard, its index now, or None if it is gone."""
    num_shards: int

    @property
    def is_none(self) -> bool:
        return self.new_index == list(range(self.num_shards))

    def description(self) -> str:
        removed = self.new_index.count(None)
        added = self.num_shards - len(self.new_index) + removed
        if added or removed:
            return f"{added} of the {self.num_shards} shards are new, and {removed} of the saved ones are gone"
        return "the shards are listed in another order"

    def applied(self, unread: Iterable[Unread], order_now: ShardOrder) -> list[Unread]:
        """Leave out the shards that are gone, and put the new ones last, as ``order_now`` has them."""
        left = []
        for one in unread:
            if one.ref.shard is not None and (index := self.new_index[one.ref.shard]) is not None:
                left.append(one._replace(ref=one.ref._replace(shard=index)))
        # A shard's number names and seeds its samples, so a new shard takes one that this pass has not used.
        number, known = max([len(self.new_index), *(one.ref.number + 1 for one in left)]), set(self.new_index)
        for ref in order_now:
            if ref.shard not in known:
                left.append(Unread(ref._replace(number=number), Piece(0), []))
                number += 1
        return left
