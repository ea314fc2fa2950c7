"""What `Packed` and `Bucketed` tell a stream, so that it can give rows or batches in place of samples.

A stream's samples are measured, and cut into *windows* of a bounded number of tokens. Each window is arranged into
groups by itself. The two sources say how, each with a `WindowGrouping`, and `stream/windows.py` does the reading.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.data import Sample
from lightning_distpart.order.keys import Ints
from lightning_distpart.workers.pool import Note

Member = tuple[int, ...]
"""A sample's place in its window, and whatever else its source wants to know later."""
Size = int | tuple[int, int]
"""A sample's length in tokens, or its two lengths."""


class UnfitSample(Exception):
    """What is wrong with a sample, as a sentence without its subject. The caller knows which sample it is."""


@dataclass
class Group:
    """The samples of one row or batch."""

    samples: list[Sample]
    members: list[Member]
    ids: list[int]
    trace: list[tuple[int, int]]
    """Each sample's shard, and its record in that."""
    digest: str
    """Of its window, and where that begins."""
    notes: tuple[Note, ...] = ()
    """For the rank that takes it to report."""


def samples_in(batches: list[Group]) -> int:
    return sum(len(batch.ids) for batch in batches)


class WindowGrouping(ABC):
    """How `Packed` or `Bucketed` joins a stream's samples. To a reader, each row or batch is then one sample."""

    name: str
    makes_batches = False
    """Whether a group is a device's whole batch, and not one of its samples."""

    @abstractmethod
    def options(self) -> Identity:
        """Return the user's arguments that decide the groups."""

    @abstractmethod
    def facts(self, of_stream: Facts) -> Facts:
        """Return the facts of the grouped stream."""

    @abstractmethod
    def window_tokens(self, size: Size, groups: int) -> int:
        """Return how many tokens of samples like this to gather for so many groups, or with 0 for the usual number."""

    @abstractmethod
    def measure(self, sample: Sample, first: tuple[Sample, Size] | None) -> tuple[Sample, Size]:
        """Return what to keep of a sample, and its size, or raise `UnfitSample`. ``first`` is an earlier result."""

    @abstractmethod
    def arrange(self, sizes: Ints, key: int | None) -> list[list[Member]]:
        """Return the groups, shuffled by ``key``. Their number must depend on nothing but the sorted sizes."""

    @abstractmethod
    def finish(self, group: Group) -> Sample:
        """Do the work that only the reader who keeps the group need do."""

    def overhang(self, tokens: int, size: Size | None) -> int | None:
        """Return how many tokens of its last sample a full window leaves to the next, or None if it cannot end yet."""
        return 0

    def tail(self, sample: Sample, tokens: int) -> Sample:
        """Return so many of the sample's last tokens."""
        raise NotImplementedError

    def is_of_use(self, group: Group) -> bool:
        return True

    def tokens_of(self, size: Size) -> int:
        return sum(size) if isinstance(size, tuple) else size

    def skips(self, size: Size) -> Note | None:
        """Return a note if a sample of this size is to be left out."""
        return None
