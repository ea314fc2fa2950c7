"""Batches of similar lengths under a token budget, for `Bucketed` over a dataset or over one window of a stream."""

import heapq
from itertools import pairwise

import numpy as np

from lightning_distpart.order.keys import Ints, bounds_of, int_array, stable_order
from lightning_distpart.order.permutation import permute_within

# Checkpoints count batches, so none of these may change.
_FINEST = 5
_STRIPS = (5, 15, 30, 60)
_MOST_FOR_WIDE_STRIPS = 2**19


class Buckets:
    """Slots for the samples, longest first, and the batches that they are cut into.

    Lengths within 5% of each other share a bucket, and are shuffled in it. Batches are cut for a bucket's longest
    sample, so every epoch has the same number of them, and any one can be worked out by itself.

    ``codes`` number each sample's bucket. ``lengths`` has a column for each side that is padded apart, so a batch costs
    its size times the sum of its sides' longest.
    """

    def __init__(self, codes: Ints, lengths: Ints, max_tokens: int) -> None:
        self._members = stable_order(codes.astype(np.min_scalar_type(codes.max())))  # small: by radix
        sizes = np.bincount(codes)
        self._buckets = bounds_of(sizes[sizes > 0])
        longest = np.zeros((len(self._buckets) - 1, 2), np.int64)  # a single length has a second side of nothing
        longest[:, : lengths.shape[1]] = np.maximum.reduceat(lengths.take(self._members, axis=0), self._buckets[:-1])
        cuts: list[int] = []
        open_first = open_second = 0  # of the batch that the last bucket left unfinished
        for (start, stop), (first, second) in zip(pairwise(self._buckets.tolist()), longest.tolist(), strict=True):
            open_first = max(open_first, first)
            open_second = max(open_second, second)
            # That batch goes on into this bucket as far as it has room.
            first_cut = max(cuts[-1] + max_tokens // (open_first + open_second or 1), start) if cuts else 0
            if first_cut < stop:
                cuts += range(first_cut, stop, max_tokens // (first + second or 1) or 1)
                open_first = first
                open_second = second
        self.bounds: Ints = int_array([*cuts, len(lengths)])
        """Batch ``b`` holds the slots from ``bounds[b]`` to ``bounds[b + 1]``."""

    def indices(self, slots: Ints, key: int | None) -> Ints:
        """Return the samples in these slots, with the buckets shuffled by ``key``."""
        return self._members[permute_within(slots, self._buckets, key)]


def make_buckets(lengths: Ints, max_tokens: int) -> Buckets:
    """``lengths`` has one number or two for each sample."""
    if lengths.ndim == 1:
        return Buckets(_bucket_numbers(lengths, max_tokens, _FINEST), lengths[:, None], max_tokens)
    # Among few samples, narrow strips leave each batch a wide range of second lengths.
    strips = _STRIPS if len(lengths) <= _MOST_FOR_WIDE_STRIPS else _STRIPS[:1]
    return min((_in_strips(lengths, max_tokens, strip) for strip in strips), key=lambda made: len(made.bounds))


def _in_strips(lengths: Ints, max_tokens: int, percent: int) -> Buckets:
    """Cut pairs into strips by their first length, each so many percent wide, and sort each strip by the second.

    Every other strip runs backwards, so that a batch which spans two stays compact.
    """
    strips = _bucket_numbers(lengths[:, 0], max_tokens, percent)
    seconds = _bucket_numbers(lengths[:, 1], max_tokens, _FINEST)
    width = int(seconds.max()) + 1
    codes = 1 + strips * width + np.where(strips % 2, width - 1 - seconds, seconds)
    codes[lengths.sum(axis=1) > max_tokens] = 0
    return Buckets(codes, lengths, max_tokens)


def _bucket_numbers(lengths: Ints, max_tokens: int, percent: int) -> Ints:
    """Number the buckets from the longest down. Bucket 0 holds what is over the budget."""
    edges = [0]
    while edges[-1] < max_tokens:
        edges.append(min(max(edges[-1] + 1, edges[-1] * (100 + percent) // 100), max_tokens))
    return len(edges) - np.searchsorted(edges, lengths)


def split_batches(batches: list[range], count: int) -> list[range]:
    """Halve the largest batches until there are ``count`` of them, or only single samples are left."""
    heap = sorted((-len(batch), batch.start, batch) for batch in batches)
    while len(heap) < count and len(heap[0][-1]) > 1:
        *_, largest = heapq.heappop(heap)
        half = len(largest) // 2
        for part in (largest[:half], largest[half:]):
            heapq.heappush(heap, (-len(part), part.start, part))
    return [batch for *_, batch in sorted(heap, key=lambda entry: entry[1])]
