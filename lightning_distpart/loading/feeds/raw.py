"""Running the user's code for a stream, so that every reader gets the same from it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import worker

from lightning_distpart.errors import StreamError
from lightning_distpart.loading.feeds.base import Setting
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.seeding import (
    generator_states,
    generators_preserved,
    reading,
    seed_generators,
    seeds_from_key,
    set_generator_states,
    set_key_alone,
    stream_seeds,
)
from lightning_distpart.runtime.workers import Job
from lightning_distpart.sources.stream import Stream

Item = TypeVar("Item")
_BURST_SECONDS = 0.005
_FIRST_BURST, _LARGEST_BURST = 16, 4096
_PLACE_BITS = 40


def samples_of(stream: Stream, setting: Setting, pass_number: int, shard: int | None) -> Iterator[Any]:
    """Yield one pass over the stream or a shard, rebalanced and shuffled: a function of the seed and these numbers.

    It seeds the global generators, so it must be read through `isolated`.
    """
    key = derive_key(setting.seed, "stream", pass_number, -1 if shard is None else shard)
    seed_generators(seeds_from_key(key))
    reading.key = None
    try:
        yield from stream._arranged(stream._raw(pass_number, shard), key, training=setting.training)
    except Exception as error:
        raise StreamError(f"Reading {stream._name(shard)} failed with {_named(error)}") from error


def isolated(items: Iterator[Item], *, samples_in_each: int = 1) -> Iterator[Item]:
    """Give an iterator global generators of its own, and hide from it which worker it is in."""
    return chain.from_iterable(_bursts(items, samples_in_each))


def _bursts(items: Iterator[Item], samples_in_each: int) -> Iterator[list[Item]]:
    """Read a few milliseconds' worth at a time, because it is slow to swap the generators for each item."""
    states, size = None, max(_FIRST_BURST // samples_in_each, 1)
    while True:
        burst, failure, began = list[Item](), None, time.perf_counter()
        with generators_preserved(), _outside_any_worker():
            if states is not None:
                set_generator_states(states)
            try:
                burst.extend(islice(items, size))
            except Exception as error:
                failure = error
            states = generator_states() if len(burst) == size else None
        took = time.perf_counter() - began
        yield burst
        if failure is not None:  # only now, so that it does not depend on how far this reader looked ahead
            raise failure
        if states is None:
            return
        size = max(1, min(int(size * _BURST_SECONDS / took), 4 * size, _LARGEST_BURST // samples_in_each))


@contextmanager
def _outside_any_worker() -> Iterator[None]:
    """Hide ``get_worker_info()``, so that a stream which splits itself by it yields everything."""
    info, key = worker._worker_info, reading.key
    worker._worker_info, reading.key = None, None
    try:
        yield
    finally:
        worker._worker_info, reading.key = info, key


def skip(samples: Iterator[Any], count: int) -> bool:
    """Pass over samples, and return whether there were so many."""
    return not count or any(True for _ in islice(samples, count - 1, count))


def sample_id(origin: int, position: int) -> int:
    """Name a sample by its shard, or its rank's own stream, and its place there."""
    return origin << _PLACE_BITS | position


class Finisher:
    """Transforms and collates the samples that a reader keeps, seeded by their ids."""

    def __init__(self, job: Job, setting: Setting) -> None:
        self._stream: Stream = job.source
        self._collate, self._setting = job.collate, setting
        self._seeds = job.seed_samples is not False
        self._prepare = seed_generators if self._seeds else set_key_alone

    def key(self, *numbers: int) -> int:
        return derive_key(self._setting.seed, "train stream" if self._setting.training else "eval stream", *numbers)

    def transformed(self, samples: list[Any], ids: Sequence[int], key: int, *, sharded: bool = False) -> list[Any]:
        transform, results = self._stream._transform, list[Any]()
        if transform is None or not samples:
            return samples
        with self.apart_from_the_model():
            try:
                for sample, seeds in zip(samples, stream_seeds(key, np.array(ids, np.int64)).tolist(), strict=True):
                    self._prepare(seeds)
                    results.append(transform(sample))
            except Exception as error:
                origin, position = divmod(ids[len(results)], 2**_PLACE_BITS)
                place = f"sample {position} of {self._stream._name(origin if sharded else None)}"
                raise StreamError(f"The transform of {place} failed with {_named(error)}") from error
        return results

    def collated(self, samples: list[Any], ids: Sequence[int], key: int) -> Any:
        if self._collate is default_collate:
            return default_collate(samples)
        with self.apart_from_the_model():
            self._prepare(seeds_from_key(derive_key(key, "collate", ids[0], self._setting.layout.rank)))
            return self._collate(samples)

    @contextmanager
    def apart_from_the_model(self, *, needed: bool = True) -> Iterator[None]:
        outer_key = reading.key
        try:
            with generators_preserved() if needed and self._seeds and get_worker_info() is None else nullcontext():
                yield
        finally:
            reading.key = outer_key


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
