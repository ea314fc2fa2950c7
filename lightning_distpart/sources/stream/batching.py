"""Turning a stream's raw samples into a batch: the seeded ``transform``, and then ``collate_fn``.

Both ways of reading a stream, `whole` and `split`, hand a `BatchMaker` the samples that a `Reader` has kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain

from torch.utils.data import default_collate, get_worker_info

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.core.plan import Batch
from lightning_distpart.data import Sample
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.distributed.activity import Activity, Collating
from lightning_distpart.order.keys import derive_key, int_array
from lightning_distpart.seeding.generators import (
    call_with_key,
    generators_preserved,
    sample_key_preserved,
    seeds_from_key,
    stream_seeds,
)
from lightning_distpart.seeding.own_generators import OwnGenerators
from lightning_distpart.sources.stream.reader import Stretch, samples_of
from lightning_distpart.sources.stream.substitutes import Place, patched, transform_a_copy, transform_failed
from lightning_distpart.sources.windows import Group
from lightning_distpart.workers.pool import Job, add_note
from lightning_distpart.workers.tolerance import Failure, collate_patched

Part = tuple[Batch, TracedIds]
"""One device's part of a step."""


class BatchMaker:
    """Transforms and collates the samples that a reader keeps, seeded by ``numbers`` and their ids."""

    def __init__(self, job: Job, settings: ReadSettings, numbers: Sequence[int] = ()) -> None:
        self._job = job
        self._settings = settings
        self._is_seeded = job.seed_samples is not False
        self._in_collate = OwnGenerators(job.collate)
        purpose = "train stream" if settings.training else "eval stream"
        self.key = derive_key(settings.seed, purpose if numbers else "train task", *numbers)

    def batch(self, stretches: list[Stretch], ids: Sequence[int]) -> Part:
        """Return the collated samples. A task of a mixture by sample gives a list, for the mixture to collate."""
        samples, traced = self.samples(stretches, ids)
        if self._settings.in_shared_batches:
            return samples, traced
        return self.collated(samples, traced, lambda _: stretches[0].source.shard.describe(traced.trace[0]))

    def samples(self, stretches: list[Stretch], ids: Sequence[int]) -> tuple[list[Sample], TracedIds]:
        """Return the transformed samples, with the ids that can name them."""
        names = [name for source, positions, raw in stretches for name in source.shard.names(positions, raw)]
        samples = samples_of(stretches)
        stream = self._job.data
        if stream.grouping:  # its samples had to be transformed before they could be measured
            for note in chain.from_iterable(group.notes for group in samples):
                add_note(note)
            samples = list(map(stream.grouping.finish, samples))
        elif stream.only_decodes and not self._settings.max_bad_samples:  # so there is nothing to seed
            samples = list(map(stream.dataset.decoded, samples))
        elif stream.transform is not None and samples:
            shards = (source.shard for source, positions, _ in stretches for _ in positions)
            samples = self._transformed(samples, ids, list(zip(shards, names, strict=True)))
        return samples, TracedIds(ids, names)

    def collated(self, samples: list[Sample], ids: TracedIds, describe: Callable[[int], str]) -> Part:
        """Return a batch of these samples. ``describe`` names the sample with an id, for an error."""
        collate = self._job.collate
        if collate not in (default_collate, list, tuple):  # which draw nothing
            collate = partial(self._seeded_collate, ids[0])
        if type(samples[0]) is Group:  # a whole batch under a token budget
            ids = TracedIds(samples[0].ids, ids.trace)
            samples = samples[0].samples
        with Collating(ids, describe):
            return collate_patched(collate, samples) if self._settings.max_bad_samples else collate(samples), ids

    @contextmanager
    def apart_from_the_model(self) -> Iterator[None]:
        """Put the global generators back afterwards, where the model shares them."""
        shared = self._is_seeded and get_worker_info() is None
        with sample_key_preserved(), generators_preserved() if shared else nullcontext():
            yield

    @cached_property
    def _in_transform(self) -> OwnGenerators:
        return OwnGenerators(self._job.data.transform)

    def _transformed(self, samples: list[Sample], ids: Sequence[int], places: list[Place]) -> list[Sample]:
        if self._is_seeded:
            self._in_transform.refresh(self.key)
        call = self._in_transform.call if self._is_seeded else call_with_key
        transform = partial(transform_a_copy, self._job.data.transform)

        def attempt(sample: Sample, seeds: list[int], place: Place) -> Sample:
            try:
                return call(transform, sample, seeds)
            except Exception as error:
                if not self._settings.max_bad_samples:
                    raise transform_failed(place[0].describe(place[1]), error) from error
                return Failure(error)

        all_seeds = stream_seeds(self.key, int_array(ids)).tolist()
        with self.apart_from_the_model(), Activity("running its stream's transform"):
            results = list(map(attempt, samples, all_seeds, places))
            return list(patched(results, places, all_seeds, attempt)) if self._settings.max_bad_samples else results

    def _seeded_collate(self, first_id: int, samples: list[Sample]) -> Batch:
        seeds = seeds_from_key(derive_key(self.key, "collate", first_id, self._settings.layout.rank))
        with self.apart_from_the_model():
            if not self._is_seeded:
                return call_with_key(self._job.collate, samples, seeds)
            self._in_collate.refresh()
            return self._in_collate.call(self._job.collate, samples, seeds, repeatable=False)
