"""The activities of making a batch. Each knows its samples, to name them if it is stuck or fails."""

import time
from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import Any

from lightning_distpart.runtime.activity import Activity, Slot, innermost, listed, own_slot


class IndexReads(Activity):
    """Reading a batch's samples from a dataset.

    Args:
        keys: What the dataset beneath any Subsets is asked for.
        names: The same samples, as the user counts them.
        task: The dataset's name in a mixture.
        kind: What the names index.
    """

    __slots__ = ("_unread", "keys", "names")

    def __init__(self, keys: list[Any], names: Sequence[Any], task: object, kind: str = "dataset") -> None:
        super().__init__(f"reading {kind} index" if task is None else f"reading task {task!r}, {kind} index")
        self.keys, self.names = keys, names
        self._unread: Iterator[Any] | None = None

    def one_by_one(self) -> Iterator[Any]:
        """Yield the keys. Outside a worker this runs no Python for each, so it costs what a stock loader does."""
        self._unread = iter(self.keys)
        return self._unread if (slot := own_slot()) is None else self._shown(self._unread, slot)

    def all_at_once(self) -> list[Any]:
        if (slot := own_slot()) is not None:
            slot.show(self.describe(), self.since)
        return self.keys

    @property
    def row(self) -> int | None:
        """The place in the batch of the sample that is being read, or None if all are read at once."""
        return None if self._unread is None else max(len(self.keys) - 1 - length_hint(self._unread), 0)

    def describe(self) -> str:
        if (row := self.row) is None:
            return f"{self.text.removesuffix('index')}indices {listed(self.names)}"
        return f"{self.text} {self.names[row]!r}"

    def _shown(self, unread: Iterator[Any], slot: Slot) -> Iterator[Any]:
        is_changed = False
        for name, key in zip(self.names, unread, strict=True):
            if type(name) is int and not is_changed:
                slot.number = name
            else:  # a user's sampler may give keys of any kind
                slot.show(self.describe(), self.since)
                is_changed = True
            yield key


class StreamReads(Activity):
    """Reading some of a stream. One is entered again and again, and keeps the name of the shard that is open."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__("reading the stream")


def now_reading(name: str) -> None:
    """Say which shard the stream that is being read has come to."""
    if isinstance(reads := innermost(), StreamReads):
        reads.text, reads.since = f"reading {name}", time.monotonic()
        if (slot := own_slot()) is not None:
            slot.show(reads.text, reads.since)
