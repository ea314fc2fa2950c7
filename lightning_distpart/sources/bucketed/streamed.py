"""Token-budget batches of a stream."""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_distpart.order.buckets import make_buckets, split_batches
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.pool import Note, Shortfall
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.source import Facts, Identity, Sample
from lightning_distpart.sources.bucketed.indexed import report_unused_batch_size
from lightning_distpart.sources.stream.records import Group, part_of, samples_in
from lightning_distpart.sources.windows import Member, Size, UnfitSample, WindowGrouping

# Two lengths need more samples to choose from for as little padding. Checkpoints rely on these numbers.
_BATCHES_IN_A_WINDOW, _BATCHES_OF_PAIRS = 48, 128
_SKIPPED = "on_oversize='skip' has left out {samples} samples with {tokens} tokens"


class StreamBucketing(WindowGrouping):
    """Cuts each window of a stream into batches of similar lengths."""

    name = "Bucketed"
    makes_batches = True

    def __init__(self, lengths: Callable[[Sample], Any], max_tokens: int, on_oversize: str) -> None:
        self._lengths, self._max_tokens, self._on_oversize = lengths, max_tokens, on_oversize

    def options(self) -> Identity:
        return {"max_tokens": self._max_tokens, "on_oversize": self._on_oversize}

    def facts(self, of_stream: Facts) -> Facts:
        facts = of_stream._replace(
            unit="batches", own_batches=True, slices_global_batches=False, not_mixable=self.name, lengths=self._lengths
        )
        if self._on_oversize != "skip":
            return facts
        return facts._replace(not_for_evaluation="on_oversize='skip' may leave out samples ('isolate' keeps them)")

    def window_tokens(self, size: Size, groups: int) -> int:
        return self._max_tokens * (groups or (_BATCHES_OF_PAIRS if isinstance(size, tuple) else _BATCHES_IN_A_WINDOW))

    def measure(self, sample: Sample, first: tuple[Sample, Size] | None) -> tuple[Sample, Size]:
        try:
            given = self._lengths(sample)
        except Exception as error:
            raise UnfitSample(f"made lengths fail with {type(error).__name__}: {error}") from error
        size = _as_size(given)
        if first is not None and type(size) is not type(first[1]):
            raise UnfitSample(f"has the length {size}, and another has {first[1]}. Give one number for each, or two.")
        if self._on_oversize == "raise" and (tokens := self.tokens_of(size)) > self._max_tokens:
            raise UnfitSample(
                f"has length {tokens}, over max_tokens={self._max_tokens}. Raise max_tokens, truncate it, or pass "
                "on_oversize='skip' or 'isolate'."
            )
        return sample, size

    def skips(self, size: Size) -> Note | None:
        if self._on_oversize == "skip" and (tokens := self.tokens_of(size)) > self._max_tokens:
            return Shortfall(_SKIPPED, 1, tokens, is_whole=True)
        return None

    def arrange(self, sizes: Ints, key: int | None) -> list[list[Member]]:
        buckets = make_buckets(sizes, self._max_tokens)
        members = [(index,) for index in buckets.indices(np.arange(len(sizes), dtype=np.int64), key).tolist()]
        batches: list[list[Member]] = [list(members[start:stop]) for start, stop in pairwise(buckets.bounds.tolist())]
        if key is None:
            return batches
        order = Permutation(len(batches), derive_key(key, "batches"))(np.arange(len(batches), dtype=np.int64))
        return [batches[place] for place in order.tolist()]

    def finish(self, group: Group) -> Group:
        return group

    def divided(self, batches: list[Group], count: int) -> list[Group]:
        """Halve the largest batches until there are ``count`` of them, or only single samples are left."""
        owners, slots = [(batch, row) for batch in batches for row in range(len(batch.ids))], list[range]()
        for batch in batches:
            start = slots[-1].stop if slots else 0
            slots.append(range(start, start + len(batch.ids)))
        parts = []
        for part in split_batches(slots, count):
            batch, first = owners[part.start]
            rows, notes = slice(first, first + len(part)), () if first else batch.notes
            trace = part_of(batch.trace, range(rows.start, rows.stop))
            parts.append(Group(batch.samples[rows], batch.members[rows], batch.ids[rows], trace, batch.digest, notes))
        return parts

    def first_of_last_steps(self, batches: list[Group], ranks: int) -> int | None:
        """Cut evaluation's last batches into two steps that each have a sample for every rank, if that can be done."""
        firsts, samples = range(ranks, len(batches) - ranks - 1, -1), samples_in(batches)
        return next((first for first in firsts if ranks <= samples_in(batches[:first]) <= samples - ranks), None)

    def report_unused(self, placement: Placement, ledger: Ledger, rank: int) -> None:
        report_unused_batch_size(self._max_tokens, placement, ledger, rank)


def _as_size(given: Any) -> Size:
    is_pair = isinstance(given, tuple | list) or getattr(given, "ndim", 0) > 0
    try:
        numbers = list(map(operator.index, given if is_pair else [given]))
    except TypeError:
        numbers = []
    if len(numbers) != (2 if is_pair else 1) or min(numbers) < 0:
        raise UnfitSample(f"has the length {given!r:.60}. lengths must give a whole number of 0 or more, or two.")
    return (numbers[0], numbers[1]) if is_pair else numbers[0]
