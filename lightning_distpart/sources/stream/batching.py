"""Turning a stream's raw samples into a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain

import numpy as np
from torch.utils.data import default_collate, get_worker_info

from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.activity import Activity, Collating
from lightning_distpart.runtime.collation import quick_default_collate
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.lazy_seeding import LazySeeding
from lightning_distpart.runtime.own_generators import OwnGenerators
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Job, add_note
from lightning_distpart.runtime.purity import is_plain_data
from lightning_distpart.runtime.seeding import (
    generators_preserved,
    sample_key_preserved,
    seeds_from_key,
    set_key_alone,
    stream_seeds,
)
from lightning_distpart.runtime.source import Sample
from lightning_distpart.runtime.tolerance import Failure, Tolerance, collate_patched
from lightning_distpart.sources.stream.reader import Stretch, samples_of
from lightning_distpart.sources.stream.records import Group
from lightning_distpart.sources.stream.substitutes import patched, transform_a_copy, transform_failed

Part = tuple[Batch, TracedIds]
"""One device's part of a step."""
_TRANSFORMING = "running its stream's transform"


def _call_with_key(transform: Callable[[Sample], Sample], sample: Sample, seeds: list[int]) -> Sample:
    set_key_alone(seeds)
    return transform(sample)


class BatchMaker:
    """Transforms and collates the samples that a reader keeps, seeded by ``numbers`` and their ids."""

    def __init__(self, job: Job, settings: ReadSettings, numbers: Sequence[int] = ()) -> None:
        self._job, self._settings = job, settings
        purpose = "train stream" if settings.training else "eval stream"
        self.key = derive_key(settings.seed, purpose if numbers else "train task", *numbers)
        self._seeds = job.seed_samples is not False
        self._in_transform: OwnGenerators | None = None
        self._lazy: LazySeeding | None = None
        self._in_collate = OwnGenerators(job.collate)
        self.collate_may_draw = job.collate not in (default_collate, list, tuple)

    def batch(self, stretches: list[Stretch], ids: Sequence[int]) -> Part:
        """A task of a mixture by sample gives a list, for the mixture to collate."""
        samples, traced = self.samples(stretches, ids)
        if self._settings.in_shared_batches:
            return samples, traced
        return self.collated(samples, traced, lambda _: stretches[0].source.shard.describe(stretches[0].positions[0]))

    def samples(self, stretches: list[Stretch], ids: Sequence[int]) -> tuple[list[Sample], TracedIds]:
        trace = [run for source, positions, raw in stretches for run in source.shard.trace(positions, raw)]
        samples, stream = samples_of(stretches), self._job.data
        if stream.grouping is not None:  # its samples had to be transformed before they could be measured
            for note in chain.from_iterable(group.notes for group in samples):
                add_note(note)
            samples = list(map(stream.grouping.finish, samples))
        elif stream.options.transform is not None and samples:
            samples = self._transformed(samples, ids, stretches)
        return samples, TracedIds(ids, trace)

    def collated(self, samples: list[Sample], ids: TracedIds, describe: Callable[[int], str]) -> Part:
        """``describe`` names the sample with an id, for an error."""
        batch = partial(self._collated, first_id=ids[0])
        if type(samples[0]) is Group:  # a whole batch under a token budget
            samples, ids = samples[0].samples, TracedIds(samples[0].ids, ids.trace)
        with Collating(ids, describe):
            return collate_patched(batch, samples) if self._settings.max_bad_samples else batch(samples), ids

    @contextmanager
    def apart_from_the_model(self, *, needed: bool = True) -> Iterator[None]:
        """Put the global generators back afterwards, where the model shares them."""
        shared = needed and self._seeds and get_worker_info() is None
        with sample_key_preserved(), generators_preserved() if shared else nullcontext():
            yield

    def _transformed(self, samples: list[Sample], ids: Sequence[int], stretches: list[Stretch]) -> list[Sample]:
        transform, settings, results = self._job.data.options.transform, self._settings, list[Sample]()
        if self._job.seed_samples == "auto" and self._transformed_lazily(results, samples, ids):
            return results
        held = self._in_transform = self._in_transform or OwnGenerators(transform)
        if self._seeds:
            held.refresh(self.key)
        transform_one = partial(held.call if self._seeds else _call_with_key, partial(transform_a_copy, transform))
        all_seeds = stream_seeds(self.key, np.array(ids, np.int64)).tolist()
        places = [(source.shard.raw, position) for source, positions, _ in stretches for position in positions]
        with self.apart_from_the_model(), Activity(_TRANSFORMING):
            for sample, seeds, (shard, position) in zip(samples, all_seeds, places, strict=True):
                try:
                    results.append(transform_one(sample, seeds))
                except Exception as error:
                    if not settings.max_bad_samples:
                        raise transform_failed(shard.describe(position), error) from error
                    results.append(Failure(error))
            if Failure not in map(type, results):
                return results
            tolerance = Tolerance(settings.max_bad_samples, settings.training, settings.job)
            return patched(results, places, all_seeds, transform_one, tolerance, self._job.data)

    def _transformed_lazily(self, results: list[Sample], samples: list[Sample], ids: Sequence[int]) -> bool:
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
                    lambda: stream_seeds(self.key, np.array(ids, np.int64)),
                )
        except Exception:
            results.clear()
        return bool(results)

    def _collated(self, samples: list[Sample], first_id: int) -> Batch:
        if self._job.collate is default_collate:
            return quick_default_collate(samples)
        if not self.collate_may_draw:
            return self._job.collate(samples)
        seeds = seeds_from_key(derive_key(self.key, "collate", first_id, self._settings.layout.rank))
        with self.apart_from_the_model():
            if self._seeds:
                self._in_collate.refresh()
                return self._in_collate.call(self._job.collate, samples, seeds, repeatable=False)
            set_key_alone(seeds)
            return self._job.collate(samples)
