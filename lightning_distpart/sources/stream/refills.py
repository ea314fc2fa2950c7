"""Streams that write every sample into the same buffer.

A stock loader collates a batch before it reads on. Our readers may hold samples for longer: until the step's other
shares have been read, or in a shuffle buffer. So the first samples are copied while the stream is watched, and if it
turns out to overwrite them, so are all the others.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.stream.copying import is_plain_object
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import sample_digest

_FEWEST_WATCHED = 16
_DEEPEST = 8


def safe_to_hold(samples: Iterator[Sample], stream: PlainStream, batch_size: int) -> Iterator[Sample]:
    return chain.from_iterable(_parts(samples, stream, batch_size))


def _parts(samples: Iterator[Sample], stream: PlainStream, batch_size: int) -> Iterator[Iterator[Sample]]:
    if stream.refills is None:
        # Beyond a batch, since a stream may have one buffer for each sample of a batch.
        yield _watched(samples, stream, max(_FEWEST_WATCHED, batch_size + 1))
    yield map(detached, samples) if stream.refills else samples


def _watched(samples: Iterator[Sample], stream: PlainStream, count: int) -> Iterator[Sample]:
    first, digest = None, ""
    for number, sample in enumerate(islice(samples, count)):
        if not number:
            first, digest = sample, sample_digest(sample)
        elif (number.bit_count() == 1 or number == count - 1) and sample_digest(first) != digest:
            stream.refills = True
        if number == count - 1 and stream.refills is None:
            stream.refills = False
        yield detached(sample)


def detached(value: Any, depth: int = 0) -> Any:
    """Copy tensors, arrays and the containers round them. Objects inside a sample, such as a tokenizer, are shared."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if depth == _DEEPEST:
        return value
    if type(value) is dict:
        return {key: detached(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(detached(item, depth + 1) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(detached(item, depth + 1) for item in value)
    if not depth and is_plain_object(value):
        own = object.__new__(type(value))
        vars(own).update(detached(vars(value), depth + 1))
        return own
    return value
