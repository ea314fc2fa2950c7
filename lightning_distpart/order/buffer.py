"""Shuffling a stream in bounded memory: the ``shuffle_buffer`` of a `Stream`."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import TypeVar

import numpy as np

from lightning_distpart.order.keys import int_range, random_bits, shuffled

Item = TypeVar("Item")
_BLOCK = 1024


def shuffle_through_buffer(items: Iterator[Item], size: int, key: int) -> Iterator[Item]:
    """Hold ``size`` items. Each new one takes the place of a random one, which goes out."""
    held = list(islice(items, size))
    blocks = (random_bits(key, start + int_range(_BLOCK)) % np.uint64(size) for start in count(size, _BLOCK))
    slots = chain.from_iterable(block.tolist() for block in blocks)
    if len(held) == size:  # otherwise the items have run out, and must not be asked again
        for item, slot in zip(items, slots, strict=False):
            leaving = held[slot]
            held[slot] = item
            yield leaving
    for slot in shuffled(len(held), key).tolist():
        yield held[slot]
