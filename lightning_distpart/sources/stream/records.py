"""Naming a stream's samples by their shards, and their numbers in those.

A sample's id holds its position after shuffling and rebalancing. So readers send a trace along with each batch: a few
numbers for each run of samples from one shard. The records are worked out from that only if someone asks.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lightning_distpart.order.buffer import numbers_before_shuffle
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.pool import Note
from lightning_distpart.runtime.source import Sample

Run = tuple[int, Sequence[int], int, int, int | None]
"""A shard, positions in it, the size and key of the shuffle buffer that lies between those and the records, and the
shard's length if it has been read to its end. A plain tuple, to travel small."""
POSITION_BITS = 40
"""A sample's id holds its position in so many bits, and above them its shard, or its rank's own stream."""


@dataclass(frozen=True)
class RowTrace:
    """The documents of one packed row."""

    run: Run


Trace = list[Run | RowTrace]


@dataclass
class Group:
    """The samples of one row or batch."""

    samples: list[Sample]
    members: list[tuple[int, ...]]
    """Each one's place in its window, and whatever else its source wants to know later."""
    ids: list[int]
    trace: Run
    digest: str
    """Of its window, and where that begins."""
    notes: tuple[Note, ...] = ()
    """For the rank that takes it to report."""


def samples_in(batches: list[Group]) -> int:
    return sum(len(batch.ids) for batch in batches)


def shards_and_records(ids: Sequence[Any]) -> list[Any]:
    names: list[Any] = []
    for part in cast(TracedIds, ids).trace:
        names += [records_of(part.run)] if isinstance(part, RowTrace) else records_of(part)
    return names


def records_of(run: Run) -> list[tuple[int, int]]:
    shard, records, buffer, key, length = run
    if buffer > 1:
        records = numbers_before_shuffle(np.array(records, np.int64), buffer, key, length).tolist()
    return [(shard, record) for record in records]


def part_of(run: Run, places: Iterable[int]) -> Run:
    shard, positions, buffer, key, length = run
    return shard, [positions[place] for place in places], buffer, key, length


def one_for_each(trace: Trace) -> Iterator[Run | RowTrace]:
    """Yield a trace for each sample or row."""
    for part in trace:
        yield from [part] if isinstance(part, RowTrace) else (part_of(part, [n]) for n in range(len(part[1])))
