"""Batching a sequence of draws, in which a sample may come often or never, as `Bucketed` and `Packed` do.

The draws are arranged window by window, and the groups come in about the order of their draws. So a curriculum holds.
The groups that an epoch has no room for are chosen at random, whatever their class or length.
"""

import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from lightning_distpart.order.keys import (
    Ints,
    Order,
    bounds_of,
    int_range,
    joined_ranges,
    random_bits,
    shuffled,
    stable_order,
)

_BLOCK = 2**13  # the arrays of so many positions stay in the processor's cache
Arrange = Callable[[Ints], tuple[Ints, Ints]]
"""Takes some draws. Returns the ``members`` and ``bounds`` of their `Groups`."""


class Groups(NamedTuple):
    """Batches or rows. Group ``g`` holds ``members[bounds[g] : bounds[g + 1]]``."""

    draws: Ints
    """The dataset's indices, as they were drawn."""
    members: Ints
    """A row for each: its place among the draws, and then whatever else its source wants to know."""
    bounds: Ints


def draws_of(order: Order, start: int, stop: int) -> Ints:
    positions = int_range(start, stop)
    return np.concatenate([order(block) for block in np.array_split(positions, len(positions) // _BLOCK + 1)])


def grouped(lots: Iterable[Iterable[Ints]], arrange: Arrange, key: int, count: int) -> Groups:
    """Return up to ``count`` groups. A lot is some windows of draws. Of the last that is needed, some are chosen."""
    draws: list[Ints] = []
    members = []
    sizes = np.zeros(0, np.int64)
    for lot in lots:
        earlier = len(sizes)
        for window in lot:
            own, bounds = arrange(window)
            own_sizes = np.diff(bounds)
            # A group stands where a random member was drawn. By its middle one, small groups would come last.
            chosen = (random_bits(key, bounds[:-1]) % own_sizes.view(np.uint64)).view(np.int64)
            order = stable_order(own[bounds[:-1] + chosen, 0])
            own = own[joined_ranges(bounds[order], own_sizes[order])]
            own[:, 0] += sum(map(len, draws))
            draws.append(window)
            members.append(own)
            sizes = np.append(sizes, own_sizes[order])
        if len(sizes) >= count:
            break
    is_kept = np.ones(len(sizes), bool)
    is_kept[earlier + shuffled(len(sizes) - earlier, key)[count - earlier :]] = False
    return Groups(np.concatenate(draws), np.concatenate(members)[np.repeat(is_kept, sizes)], bounds_of(sizes[is_kept]))


def all_grouped(draws: Ints, arrange: Arrange, window: int) -> Groups:
    return grouped([np.split(draws, range(window, len(draws), window))], arrange, 0, sys.maxsize)


def with_repeats_apart(draws: Ints, codes: Ints, size: int) -> Ints:
    """Order each key's draws so that runs of ``size`` hold a sample twice only if it has more draws than they are."""
    _, firsts, inverse = np.unique(draws, return_index=True, return_inverse=True)
    order = np.lexsort((firsts[inverse], codes))
    counts = np.bincount(codes)
    runs = joined_ranges(0, counts) % np.repeat(counts // size, counts)
    return draws[order[np.lexsort((runs, codes[order]))]]


def in_whole_groups(codes: Ints, batches: int, width: int, size: int, key: int) -> Ints:
    """Return places among draws with these keys, which fill so many batches of ``width`` groups of ``size``.

    A group has one key. A key's number of groups is rounded up or down at random, so that on average even the rarest
    keeps its share. None gets more groups than there are batches.
    """
    counts = np.bincount(codes)
    of_keys = _apportioned(counts, batches * width, key)
    while excess := int(np.maximum(of_keys - batches, 0).sum()):
        of_keys = np.minimum(of_keys, batches)
        of_keys += _apportioned(counts * (of_keys < batches), excess, key)
    owners = np.repeat(int_range(len(counts)), of_keys * size)
    ordinals = joined_ranges(0, of_keys * size)
    turned = (ordinals + (random_bits(key, owners) >> np.uint64(2)).view(np.int64)) % counts[owners]
    places = stable_order(codes)[bounds_of(counts)[owners] + turned]
    return places[np.lexsort((places, ordinals // counts[owners]))]  # a repeat goes last, far from its first time


def _apportioned(counts: Ints, total: int, key: int) -> Ints:
    whole = int(counts.sum())
    return np.diff((bounds_of(counts) * total + key % whole) // whole)
