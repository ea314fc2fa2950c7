"""Shuffling a stream in bounded memory."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import TypeVar

import numpy as np

from lightning_distpart.order.keys import random_bits

Item = TypeVar("Item")
_BLOCK = 1024


def shuffle_through_buffer(items: Iterator[Item], size: int, key: int) -> Iterator[Item]:
    """Hold ``size`` items. Each new one takes the place of a random one, which goes out."""
    held = list(islice(items, size))
    blocks = (random_bits(key, np.arange(start, start + _BLOCK)) % np.uint64(size) for start in count(size, _BLOCK))
    slots = chain.from_iterable(block.tolist() for block in blocks)
    if len(held) == size:  # otherwise the items have run out, and must not be asked again
        for item, slot in zip(items, slots, strict=False):
            leaving, held[slot] = held[slot], item
            yield leaving
    for slot in np.argsort(random_bits(key, np.arange(len(held)))).tolist():
        yield held[slot]
