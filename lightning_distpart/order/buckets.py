"""Batches of similar lengths under a token budget."""

import heapq

import numpy as np

from lightning_distpart.order.keys import Ints, random_bits
from lightning_distpart.order.permutation import permute_each


class Buckets:
    """Slots for the samples, longest first, and the batches that they are cut into.

    Lengths within 5% of each other share a bucket, and are shuffled in it. Batches are cut for a bucket's longest
    sample, so every epoch has the same number of them, and any one can be worked out by itself.
    """

    def __init__(self, lengths: Ints, max_tokens: int) -> None:
        edges = [0]
        while edges[-1] < max_tokens:
            edges.append(min(max(edges[-1] + 1, edges[-1] * 21 // 20), max_tokens))
        # Bucket 0 holds what is over the budget.
        codes = (len(edges) - np.searchsorted(edges, lengths)).astype(np.int16)
        self._members = np.argsort(codes, kind="stable")
        sizes = np.bincount(codes)
        self._sizes = sizes[sizes > 0]
        self._starts = np.cumsum(self._sizes) - self._sizes
        longest = np.maximum.reduceat(lengths[self._members], self._starts)
        cuts, slot = [], 0
        for stop, length in zip((self._starts + self._sizes).tolist(), longest.tolist(), strict=True):
            capacity = max(max_tokens // max(length, 1), 1)
            cuts.append(np.arange(slot, max(stop, slot), capacity))
            slot += len(cuts[-1]) * capacity
        self.bounds: Ints = np.concatenate([*cuts, [len(lengths)]])
        """Batch ``b`` holds the slots from ``bounds[b]`` to ``bounds[b + 1]``."""

    def indices(self, slots: Ints, key: int | None) -> Ints:
        """Return the samples in these slots, with the buckets shuffled by ``key``."""
        if key is None:
            return self._members[slots]
        buckets = np.searchsorted(self._starts, slots, "right") - 1
        starts = self._starts[buckets]
        return self._members[starts + permute_each(slots - starts, self._sizes[buckets], random_bits(key, buckets))]


def split_batches(batches: list[range], count: int) -> list[range]:
    """Halve the largest batches until there are ``count`` of them, or only single samples are left."""
    heap = [(-len(batch), batch.start) for batch in batches]
    heapq.heapify(heap)
    while len(heap) < count and heap[0][0] < -1:
        minus_size, start = heapq.heappop(heap)
        half = -minus_size // 2
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (minus_size + half, start + half))
    return [range(start, start - minus_size) for minus_size, start in sorted(heap, key=lambda entry: entry[1])]
