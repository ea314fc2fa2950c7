"""Packing documents into rows of one length, for `Packed` over a dataset or over one window of a stream."""

from bisect import bisect_left, insort
from itertools import accumulate, chain, pairwise, product
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.order.keys import Ints, bounds_of, int_range, joined_ranges, shuffled, stable_order
from lightning_distpart.order.permutation import permute_within

Span = tuple[int, int, int]
"""A document's number, and the start and stop of the tokens that a row holds of it."""

# Checkpoints count rows, so none of these may change.
_MOST_TO_LOOSEN = 2**17
_ROUNDS = (16, 6, 3)
_FEWEST_IN_A_ROUND = 300
_WIDTHS = (10, 20, 50, 100, 200, 500)
_LEAST_FILL = 9985  # in 10,000
_LEAST_FILL_IF_RARE = 9930  # where many lengths are rare
_SHUFFLE_ROUNDS = 12


class _Fit(NamedTuple):
    """How classes of documents go into rows."""

    class_counts: list[int]
    rows: int
    placements: list[tuple[int, int, int]]
    """A first row, a number of rows, and how many of the next slots go into each."""


class Packing:
    """Slots for the documents, longest first, and the row that each slot is in.

    The histogram of lengths is packed once. A key then shuffles the documents among the slots of their class of
    lengths, so every key gives the same number of rows, and any row can be worked out by itself.

    With ``split``, a document longer than a row first fills rows of its own, and its slot holds what is left.
    Without, its slot holds its first ``max_length`` tokens.
    """

    def __init__(self, lengths: Ints, max_length: int, *, split: bool) -> None:
        self._lengths = lengths
        self._max_length = max_length
        self._split = split
        # Small integers sort by radix, and keep ten million documents within a few hundred megabytes.
        room = (max_length - self._slot_sizes(lengths)).astype(np.min_scalar_type(max_length))
        index_type: Any = np.int32 if len(lengths) < 2**31 else np.int64
        self._members = stable_order(room).astype(index_type)
        rooms, counts = np.unique(room, return_counts=True)
        fit = _loosest_fit([max_length - one for one in rooms.tolist()], counts.tolist(), max_length)
        self._classes = bounds_of(fit.class_counts)

        first_rows, rows, each = np.array(fit.placements, index_type).T
        slots = rows * each
        row_of_slot = np.arange(len(lengths), dtype=index_type)
        row_of_slot -= np.repeat(np.cumsum(slots, dtype=index_type) - slots, slots)
        row_of_slot //= np.repeat(each, slots)
        row_of_slot += np.repeat(first_rows, slots)
        self._bounds = bounds_of(np.bincount(row_of_slot))
        self._slots = stable_order(row_of_slot).astype(index_type)
        """Row ``r`` holds ``_slots[_bounds[r] : _bounds[r + 1]]``."""

        self._long = np.flatnonzero(split & (lengths > max_length))
        self._long_starts = fit.rows + bounds_of((lengths[self._long] - 1) // max_length)
        """The rows that long documents fill by themselves come last."""
        self.num_rows = int(self._long_starts[-1])

    def spans(self, rows: Ints, key: int | None) -> list[list[Span]]:
        """Return what these rows hold, with the classes shuffled by ``key``."""
        is_shared = rows < self._long_starts[0]
        shared = iter(self._shared_rows(rows[is_shared], key))
        whole = iter(self._whole_rows(rows[~is_shared]))
        return [next(shared if one else whole) for one in is_shared.tolist()]

    def tokens(self) -> Ints:
        """Return the tokens in each row when no class is shuffled."""
        sizes = self._slot_sizes(self._lengths[self._members[self._slots]])
        shared = np.add.reduceat(sizes, self._bounds[:-1])
        return np.concatenate([shared, np.full(self.num_rows - len(shared), self._max_length, np.int64)])

    def rows_beyond_singles(self) -> Ints:
        """Return the rows that hold a piece of more than one token."""
        pieces = np.append(np.diff(self._bounds), np.ones(self.num_rows - len(self._bounds) + 1, np.int64))
        return np.flatnonzero(self.tokens() > pieces)

    def _slot_sizes(self, lengths: Ints) -> Ints:
        if not self._split:
            return np.minimum(lengths, self._max_length)
        return (lengths - 1) % self._max_length + 1

    def _shared_rows(self, rows: Ints, key: int | None) -> list[list[Span]]:
        counts = self._bounds[rows + 1] - self._bounds[rows]
        slots = self._slots[joined_ranges(self._bounds[rows], counts)]
        documents = self._members[permute_within(slots, self._classes, key, rounds=_SHUFFLE_ROUNDS)]
        lengths = self._lengths[documents]
        stops = lengths if self._split else self._slot_sizes(lengths)
        spans = list(zip(documents.tolist(), (stops - self._slot_sizes(lengths)).tolist(), stops.tolist(), strict=True))
        return [spans[start:stop] for start, stop in pairwise(bounds_of(counts).tolist())]

    def _whole_rows(self, rows: Ints) -> list[list[Span]]:
        places = np.searchsorted(self._long_starts, rows, "right") - 1
        starts = (rows - self._long_starts[places]) * self._max_length
        pairs = zip(self._long[places].tolist(), starts.tolist(), strict=True)
        return [[(document, start, start + self._max_length)] for document, start in pairs]


class Concatenation:
    """The documents joined end to end, and cut into full rows. It answers as a `Packing` does. A key shuffles them."""

    _last: tuple[int | None, Ints, Ints] | None = None

    def __init__(self, lengths: Ints, max_length: int) -> None:
        self._lengths = lengths
        self._max_length = max_length
        self._total = int(lengths.sum())
        self.num_rows = -(-self._total // max_length)

    def spans(self, rows: Ints, key: int | None) -> list[list[Span]]:
        if self._last is None or self._last[0] != key:
            order = int_range(len(self._lengths)) if key is None else shuffled(len(self._lengths), key)
            self._last = key, order, bounds_of(self._lengths[order])
        _, order, bounds = self._last
        spans = []
        for start in (rows * self._max_length).tolist():
            stop = min(start + self._max_length, self._total)
            places = slice(np.searchsorted(bounds, start, "right") - 1, np.searchsorted(bounds, stop))
            starts = np.maximum(start - bounds[places], 0)
            stops = np.minimum(stop - bounds[places], self._lengths[order[places]])
            spans.append(list(zip(order[places].tolist(), starts.tolist(), stops.tolist(), strict=True)))
        return spans

    def tokens(self) -> Ints:
        return np.minimum(self._total - int_range(self.num_rows) * self._max_length, self._max_length)


class WithoutSingles:
    """A `Packing` without its rows of single tokens. A piece's first token has no label, so such a row has none."""

    def __init__(self, packing: Packing, kept: Ints) -> None:
        self.packing = packing
        self.kept = kept
        self.num_rows = len(kept)

    def spans(self, rows: Ints, key: int | None) -> list[list[Span]]:
        return self.packing.spans(self.kept[rows], key)

    def tokens(self) -> Ints:
        return self.packing.tokens()[self.kept]


def _loosest_fit(sizes: list[int], counts: list[int], max_length: int) -> _Fit:
    """Among few documents, a shuffle within classes would leave most with the same neighbours.

    So the room that the rows have to spare is spent on two things. Packing in rounds spreads a class over more rows,
    and near lengths share a class.
    """
    fit = _best_fit(sizes, counts, max_length, 1)
    rounds = 1
    if sum(counts) > _MOST_TO_LOOSEN:
        return fit
    least_fill = _LEAST_FILL_IF_RARE if 3 * sum(count for count in counts if count < 3) > sum(counts) else _LEAST_FILL
    allowed = max(fit.rows, _tokens(sizes, counts) * 10000 // (least_fill * max_length))
    for more in (more for more in _ROUNDS if more * _FEWEST_IN_A_ROUND <= sum(counts)):
        if (spread := _best_fit(sizes, counts, max_length, more)).rows <= allowed:
            fit = spread
            rounds = more
            break
    for width in _WIDTHS:
        classes = _merged(sizes, counts, width)
        if len(classes[0]) == len(sizes):
            break
        may_fit = _tokens(*classes) <= allowed * max_length
        if may_fit and (merged := _best_fit(*classes, max_length, rounds)).rows <= allowed:
            return merged
    return fit


def _tokens(sizes: list[int], counts: list[int]) -> int:
    return sum(size * count for size, count in zip(sizes, counts, strict=True))


def _merged(sizes: list[int], counts: list[int], width: int) -> tuple[list[int], list[int]]:
    """Round sizes up to a larger one that is within one part in ``width``."""
    largest = [sizes[0]]
    totals = [0]
    for size, count in zip(sizes, counts, strict=True):
        if (largest[-1] - size) * width > largest[-1]:
            largest.append(size)
            totals.append(0)
        totals[-1] += count
    return largest, totals


def _best_fit(sizes: list[int], counts: list[int], max_length: int, rounds: int) -> _Fit:
    """Best-fit decreasing: each document goes into the fullest row that has room for it.

    Rows that are alike are filled together, so the time depends on the distinct sizes and not on the documents.
    Each round packs an equal part of every class.
    """
    rooms: list[int] = []
    runs: dict[int, list[tuple[int, int]]] = {}  # for each of the rooms, the first row and the length of its runs
    placements: list[list[tuple[int, int, int]]] = [[] for _ in sizes]
    total = 0
    smallest = sizes[-1]
    ends = list(accumulate(counts))

    def keep(room: int, first: int, rows: int) -> None:
        if rows and room >= smallest:
            if room not in runs:
                insort(rooms, room)
            runs.setdefault(room, []).append((first, rows))

    for turn, (number, size) in product(range(rounds), enumerate(sizes)):
        count = (ends[number] + turn) // rounds - (ends[number] - counts[number] + turn) // rounds
        while count:
            if (place := bisect_left(rooms, size)) < len(rooms):
                room = rooms[place]
                first, rows = runs[room].pop()
                if not runs[room]:
                    del runs[room], rooms[place]
            else:
                room = max_length
                first = total
                rows = -(-count // (max_length // size))
                total += rows
            each = min(room // size, count)
            used = min(rows, count // each)
            placements[number].append((first, used, each))
            count -= used * each
            keep(room - each * size, first, used)
            keep(room, first + used, rows - used)
    return _Fit(counts, total, list(chain.from_iterable(placements)))
