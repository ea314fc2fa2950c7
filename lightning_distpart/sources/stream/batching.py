"""Turning a stream's raw samples into a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, cast

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from lightning_distpart.errors import StreamError
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.activity import Activity
from lightning_distpart.runtime.collation import quick_default_collate
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.lazy_seeding import LazySeeding
from lightning_distpart.runtime.notes import add_note
from lightning_distpart.runtime.own_generators import OwnGenerators
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.purity import is_plain_data
from lightning_distpart.runtime.reads import Collating
from lightning_distpart.runtime.seeding import (
    generators_preserved,
    sample_key_preserved,
    seeds_from_key,
    set_key_alone,
    stream_seeds,
)
from lightning_distpart.runtime.source import Sample
from lightning_distpart.runtime.tolerance import Failure, Tolerance, collate_patched
from lightning_distpart.sources.stream.grouping import Group
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.substitutes import Place, patched

if TYPE_CHECKING:
    from lightning_distpart.sources.stream.windows import AnyPass

Locate = Callable[[int], tuple["AnyPass", int]]
"""Gives the shard that the sample with an id is from, and its position there."""
_POSITION_BITS = 40
_TRANSFORMING = "running its stream's transform"


def sample_id(origin: int, position: int) -> int:
    """Name a sample by its shard, or its rank's own stream, and its position there."""
    return origin << _POSITION_BITS | position


def origin_and_position(sample_id: int) -> tuple[int, int]:
    return divmod(sample_id, 2**_POSITION_BITS)


def describe(locate: Locate, sample_id: int) -> str:
    shard, position = locate(sample_id)
    return shard.describe(position)


def transform_a_copy(transform: Callable[[Sample], Sample], sample: Sample) -> Sample:
    # Rows that the stream keeps in memory must be the same in the next pass, and after a restart.
    return transform(sample.copy() if type(sample) is dict else sample)


def transform_failed(place: str, error: Exception) -> StreamError:
    return StreamError(f"The transform of {place} failed with {type(error).__name__}: {error}")


def _call_with_key(transform: Callable[[Sample], Sample], sample: Sample, seeds: list[int]) -> Sample:
    set_key_alone(seeds)
    return transform(sample)


def ids_in(samples: list[Sample], ids: Sequence[int]) -> Sequence[int]:
    """Return the ids of a batch's samples. A batch that was made under a token budget knows its own."""
    return samples[0].ids if type(samples[0]) is Group else ids


class BatchMaker:
    """Transforms and collates the samples that a reader keeps, seeded by their ids."""

    def __init__(self, job: Job, settings: ReadSettings) -> None:
        self._job, self._settings = job, settings
        self._seeds = job.seed_samples is not False
        self._in_transform: OwnGenerators | None = None
        self._lazy: LazySeeding | None = None
        self._in_collate = OwnGenerators(job.collate)
        self.collate_may_draw = job.collate not in (default_collate, list, tuple)

    def key(self, *numbers: int) -> int:
        return derive_key(self._settings.seed, "train stream" if self._settings.training else "eval stream", *numbers)

    def transformed(self, samples: list[Sample], ids: Sequence[int], key: int, locate: Locate) -> list[Sample]:
        stream: PlainStream = self._job.data
        if stream.grouping is not None:  # its samples had to be transformed before they could be measured
            for note in chain.from_iterable(group.notes for group in samples):
                add_note(note)
            return list(map(stream.grouping.finish, samples))
        transform, results = stream.options.transform, list[Sample]()
        if transform is None or not samples:
            return samples
        if self._job.seed_samples == "auto" and self._transformed_lazily(results, samples, ids, key):
            return results
        held = self._in_transform = self._in_transform or OwnGenerators(transform)
        if self._seeds:
            held.refresh(key)

        transform_one = partial(held.call if self._seeds else _call_with_key, partial(transform_a_copy, transform))
        settings, all_seeds, has_failed = self._settings, stream_seeds(key, np.array(ids, np.int64)).tolist(), False
        with self.apart_from_the_model(), Activity(_TRANSFORMING):
            for sample, seeds in zip(samples, all_seeds, strict=True):
                try:
                    results.append(transform_one(sample, seeds))
                except Exception as error:
                    if not settings.max_bad_samples:
                        raise transform_failed(describe(locate, ids[len(results)]), error) from error
                    results.append(Failure(error))
                    has_failed = True
            if not has_failed:
                return results
            tolerance = Tolerance(settings.max_bad_samples, settings.training, settings.job)
            return patched(
                results, cast(list[Place], list(map(locate, ids))), all_seeds, transform_one, tolerance, stream
            )

    def _transformed_lazily(self, results: list[Sample], samples: list[Sample], ids: Sequence[int], key: int) -> bool:
        """Fill ``results`` if that can be done. A batch with a failure is left to be transformed again."""
        transform = self._job.data.options.transform
        self._lazy = self._lazy or LazySeeding(transform)
        if not (self._lazy.applies(len(samples)) and all(map(is_plain_data, samples))):
            return False
        try:
            with Activity(_TRANSFORMING):
                self._lazy.read(
                    results,
                    lambda: (transform_a_copy(transform, sample) for sample in samples),
                    lambda: stream_seeds(key, np.array(ids, np.int64)),
                )
        except Exception:
            results.clear()
        return bool(results)

    def collated(self, samples: list[Sample], ids: Sequence[int], key: int, describe: Callable[[int], str]) -> Batch:
        with Collating(ids, describe):
            if self._settings.max_bad_samples:
                return collate_patched(partial(self._collated, ids=ids, key=key), samples)
            return self._collated(samples, ids, key)

    def _collated(self, samples: list[Sample], ids: Sequence[int], key: int) -> Batch:
        if type(samples[0]) is Group:
            samples = samples[0].samples
        if self._job.collate is default_collate:
            return quick_default_collate(samples)
        if not self.collate_may_draw:
            return self._job.collate(samples)
        seeds = seeds_from_key(derive_key(key, "collate", ids[0], self._settings.layout.rank))
        with self.apart_from_the_model():
            if self._seeds:
                self._in_collate.refresh()
                return self._in_collate.call(self._job.collate, samples, seeds, repeatable=False)
            set_key_alone(seeds)
            return self._job.collate(samples)

    @contextmanager
    def apart_from_the_model(self, *, needed: bool = True) -> Iterator[None]:
        """Put the global generators back afterwards, where the model shares them."""
        shared = needed and self._seeds and get_worker_info() is None
        with sample_key_preserved(), generators_preserved() if shared else nullcontext():
            yield
