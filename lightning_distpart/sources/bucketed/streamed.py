"""Token-budget batches of a stream. `sources.windows` reads a window of samples, and this cuts it into batches."""

import operator
from collections.abc import Callable
from itertools import accumulate, pairwise, starmap
from typing import Any

from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.data import Sample
from lightning_distpart.errors import error_text
from lightning_distpart.order.buckets import make_buckets, split_batches
from lightning_distpart.order.keys import Ints, derive_key, int_range
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.sources.windows import Group, Member, Size, UnfitSample, WindowGrouping, samples_in
from lightning_distpart.workers.pool import Note, Shortfall

# Two lengths need more samples to choose from for as little padding. Checkpoints rely on these numbers.
_BATCHES_IN_A_WINDOW = 48
_BATCHES_OF_PAIRS = 128
_SKIPPED = "on_oversize='skip' has left out {samples} samples with {tokens} tokens"


class StreamBucketing(WindowGrouping):
    """Cuts each window of a stream into batches of similar lengths."""

    name = "Bucketed"
    makes_batches = True

    def __init__(self, lengths: Callable[[Sample], Any], max_tokens: int, on_oversize: str) -> None:
        self._lengths = lengths
        self._max_tokens = max_tokens
        self._on_oversize = on_oversize

    def options(self) -> Identity:
        return {"max_tokens": self._max_tokens, "on_oversize": self._on_oversize}

    def facts(self, of_stream: Facts) -> Facts:
        facts = of_stream._replace(
            unit="batches",
            own_batches=True,
            slices_global_batches=False,
            not_mixable=self.name,
            lengths=self._lengths,
            max_tokens=self._max_tokens,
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
            raise UnfitSample(f"made lengths fail with {error_text(error)}") from error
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
        indices = buckets.indices(int_range(len(sizes)), key).tolist()
        bounds = buckets.bounds
        order = int_range(len(bounds) - 1)
        if key is not None:
            order = Permutation(len(order), derive_key(key, "batches"))(order)
        return [[(index,) for index in indices[bounds[batch] : bounds[batch + 1]]] for batch in order]

    def finish(self, group: Group) -> Group:
        return group

    def divided(self, batches: list[Group], count: int) -> list[Group]:
        """Halve the largest batches until there are ``count`` of them, or only single samples are left."""
        owners = [(batch, row) for batch in batches for row in range(len(batch.ids))]
        slots = list(starmap(range, pairwise(accumulate((len(batch.ids) for batch in batches), initial=0))))
        parts = []
        for part in split_batches(slots, count):
            batch, first = owners[part.start]
            rows = slice(first, first + len(part))
            notes = () if first else batch.notes
            trace = batch.trace[rows]
            parts.append(Group(batch.samples[rows], batch.members[rows], batch.ids[rows], trace, batch.digest, notes))
        return parts

    def first_of_last_steps(self, batches: list[Group], ranks: int) -> int | None:
        """Cut evaluation's last batches into two steps that each have a sample for every rank, if that can be done."""
        firsts = range(ranks, len(batches) - ranks - 1, -1)
        samples = samples_in(batches)
        return next((first for first in firsts if ranks <= samples_in(batches[:first]) <= samples - ranks), None)


def _as_size(given: Any) -> Size:
    is_pair = isinstance(given, tuple | list) or getattr(given, "ndim", 0) > 0
    try:
        numbers = list(map(operator.index, given if is_pair else [given]))
    except TypeError:
        numbers = []
    if len(numbers) != (2 if is_pair else 1) or min(numbers) < 0:
        raise UnfitSample(f"has the length {given!r:.60}. lengths must give a whole number of 0 or more, or two.")
    return (numbers[0], numbers[1]) if is_pair else numbers[0]
