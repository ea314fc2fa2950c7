"""Batches by key: one key in each, or a few samples for each of several keys.

``codes`` hold each sample's key as a number from 0, and ``counts`` each key's number of samples.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from lightning_distpart.order.keys import (
    Ints,
    bounds_of,
    derive_key,
    int_range,
    joined_ranges,
    random_bits,
    random_table,
    shuffled,
    stable_order,
)


class Shape(NamedTuple):
    """What the global batches look like."""

    size: int
    per_group: int | None
    """None for one key in a batch. Otherwise it divides ``size``."""
    drop_last: bool


class Batches(NamedTuple):
    """Batch ``b`` holds ``samples[bounds[b] : bounds[b + 1]]``. The samples of a group are neighbours."""

    samples: Ints
    bounds: Ints
    available: int
    """The samples that there were to place."""


def batch_sizes(counts: Ints, shape: Shape) -> Ints:
    """Return the sizes of the batches that `arrange` gives. With ``per_group``, only the last can be short."""
    if shape.per_group is None:
        return _runs_of_one_key(counts, shape)[1]
    groups = counts // shape.per_group
    width = shape.size // shape.per_group
    full = _most_full_batches(groups, width)
    sizes = np.full(full, shape.size, dtype=np.int64)
    spare = int(np.minimum(groups, full + 1).sum()) - full * width
    return sizes if shape.drop_last or not spare else np.append(sizes, spare * shape.per_group)


def arrange(codes: Ints, shape: Shape, seed: int, *, keeps_order: bool = False) -> Batches:
    """Place as many samples as possible, each at most once. ``seed`` chooses the groups, and who is left out.

    With ``keeps_order``, the samples come about in the order that they have.
    """
    counts = np.bincount(codes)
    members = int_range(len(codes)) if keeps_order else shuffled(len(codes), derive_key(seed, "members"))
    members = members[stable_order(codes[members])]
    first_members = bounds_of(counts)
    if shape.per_group is None:
        keys, sizes = _runs_of_one_key(counts, shape)
        starts = bounds_of(sizes)
        firsts = first_members[keys] + starts[:-1] - starts[np.searchsorted(keys, keys)]
        order = (
            np.argsort(members[firsts + sizes // 2])
            if keeps_order
            else shuffled(len(keys), derive_key(seed, "batches"))
        )
        sizes = sizes[order]
        slots = joined_ranges(firsts[order], sizes)
    else:
        sizes = batch_sizes(counts, shape)
        keys = _keys_of_groups(counts // shape.per_group, shape.size // shape.per_group, seed)
        keys = keys[: sizes.sum() // shape.per_group]
        starts = first_members[keys] + _earlier_occurrences(keys) * shape.per_group
        slots = (starts[:, None] + int_range(shape.per_group)).ravel()
    return Batches(members[slots], bounds_of(sizes), len(codes))


def evaluation_bounds(counts: Ints, batch_size: int, world_size: int, start: int = 0) -> Ints:
    """Cut the samples, sorted by key, from ``start`` on into batches of one key, for single devices.

    Their number is the smallest multiple of ``world_size`` that is possible, or if none is, the smallest number.
    Cutting again from the start of any step gives the same batches.
    """
    bounds = np.maximum(bounds_of(counts), start)
    total = int(bounds[-1])
    batches = -(-np.diff(bounds) // batch_size)
    cuts = np.repeat(bounds[:-1], batches) + joined_ranges(0, batches) * batch_size
    missing = -len(cuts) % world_size
    if missing and len(cuts) + missing <= total - start:
        # At least `missing` of these begin no batch.
        last_samples = int_range(total - len(cuts) - missing, total)
        cuts = np.union1d(cuts, np.setdiff1d(last_samples, cuts)[-missing:])
    return np.append(cuts, total)


def _runs_of_one_key(counts: Ints, shape: Shape) -> tuple[Ints, Ints]:
    """Return each batch's key and size, key after key."""
    full, rest = np.divmod(counts, shape.size)
    if shape.drop_last:
        rest[:] = 0
    is_short = rest > 0
    batches = full + is_short
    keys = np.repeat(int_range(len(counts)), batches)
    sizes = np.full(len(keys), shape.size, dtype=np.int64)
    # A key's last batch takes from the one before until it is half full. Then it has a sample for each device that
    # takes two or more in a step, and the cut does not depend on how many devices there are.
    last = bounds_of(batches)[1:][is_short] - 1
    taken = (np.maximum(shape.size // 2 - rest, 0) * (full > 0))[is_short]
    sizes[last] = rest[is_short] + taken
    sizes[last - 1] -= taken
    return keys, sizes


def _most_full_batches(groups: Ints, width: int) -> int:
    """Return how many batches of ``width`` different keys there can be.

    A key gives at most one group to a batch, so n batches need ``sum(min(groups, n)) >= n * width``. `_deal` shows
    that this is enough. The left side is concave in n, so all counts up to the largest one pass.
    """

    def is_too_many(batches: int) -> bool:
        return int(np.minimum(groups, batches).sum()) < batches * width

    return bisect_left(range(int(groups.sum()) // width + 1), True, key=is_too_many) - 1


def _keys_of_groups(groups: Ints, width: int, seed: int) -> Ints:
    """Return the keys of all full batches, one batch after another, and then those of the one short batch."""
    full = _most_full_batches(groups, width)
    used = np.minimum(groups, full)
    # Keys with more groups than there are batches have one to spare anyway. Of the others, some are drawn to give one.
    others = np.flatnonzero((groups > 0) & (groups <= full))
    givers = others[shuffled(len(others), derive_key(seed, "spare"))[: used.sum() - full * width]]
    used[givers] -= 1
    short = np.concatenate([np.flatnonzero(groups > full), givers])
    short = short[shuffled(len(short), derive_key(seed, "short"))]
    return np.concatenate([_deal(used, full, seed).ravel(), short]) if full else short


def _deal(groups: Ints, batches: int, seed: int) -> Ints:
    """Return the keys of each batch, of shape (batches, width). No key may have more groups than there are batches.

    The groups are lined up key after key, and dealt in rounds: one to each batch, in a new order in each round. So a
    key could meet itself only where it goes on into the next round, and there it is sent to batches that lack it.
    """
    keys = shuffled(len(groups), derive_key(seed, "keys"))
    rounds = np.repeat(keys, groups[keys]).reshape(-1, batches)
    dealt = _shuffled_rows(rounds, derive_key(seed, "rounds"))
    for number in (np.flatnonzero(rounds[1:, 0] == rounds[:-1, -1]) + 1).tolist():
        key = rounds[number, 0]
        row = dealt[number]
        had_it = dealt[number - 1] == key
        has_it = row == key
        twice = np.flatnonzero(had_it & has_it)
        free = np.flatnonzero(~had_it & ~has_it)
        if len(twice):
            chosen = free[shuffled(len(free), derive_key(seed, "swap", number))[: len(twice)]]
            row[twice] = row[chosen]
            row[chosen] = key
    # Otherwise a key would stay on one rank for the whole epoch.
    return _shuffled_rows(dealt.T, derive_key(seed, "places"))


def _shuffled_rows(table: Ints, seed: int) -> Ints:
    bits = random_table(random_bits(seed, int_range(len(table))), table.shape[1]).T
    return np.take_along_axis(table, np.argsort(bits, axis=1), axis=1)


def _earlier_occurrences(keys: Ints) -> Ints:
    """Return for each item how many equal ones come before it."""
    earlier = np.empty_like(keys)
    earlier[stable_order(keys)] = joined_ranges(0, np.bincount(keys))
    return earlier
