"""A stream's transform that fails, and what training takes in place of the sample under ``max_bad_samples``.

That is another of the same batch. A batch without any takes one of the first of the same shard. What a reader has had
before would be cheaper, but it depends on where the run was resumed.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from lightning_distpart.data import Sample
from lightning_distpart.errors import StreamError, error_text
from lightning_distpart.order.substitutes import any_beside
from lightning_distpart.seeding.isolation import isolated
from lightning_distpart.sources.stream.reading import SampleName, ShardPass
from lightning_distpart.workers.child import LookFailed, in_child, shared_channel
from lightning_distpart.workers.tolerance import Failure, Tolerance

Place = tuple[ShardPass, SampleName]
Named = tuple[SampleName, Sample]
Transform = Callable[[Sample, list[int], Place], Sample]
"""Takes a raw sample, its seeds and its place, and gives a `Failure` in place of an error."""
_CHOSEN_AMONG = 32


def transform_a_copy(transform: Callable[[Sample], Sample], sample: Sample) -> Sample:
    # A sample may be transformed again, as a substitute or with other seeds.
    return transform(sample.copy() if type(sample) is dict else sample)


def transform_failed(place: str, error: Exception) -> StreamError:
    return StreamError(f"The transform of {place} failed with {error_text(error)}")


def patched(
    results: list[Sample], places: Sequence[Place], seeds: list[list[int]], transform: Transform
) -> Iterator[Sample]:
    """Yield a batch's transformed samples, with a `Patch` for each `Failure`."""
    good = [(name, one) for (_, name), one in zip(places, results, strict=True) if type(one) is not Failure]
    for (shard, name), result, own_seeds in zip(places, results, seeds, strict=True):
        if type(result) is not Failure:
            yield result
            continue
        settings = shard.settings
        patch = partial(Tolerance(settings.max_bad_samples, settings.training, settings.job).patch, name, result)
        if good or not settings.training:
            # A copy, because a collate_fn may change its samples.
            yield patch(map(copy.deepcopy, any_beside(None, own_seeds[-1], good)))
            continue
        # To open a stream again may rewind its files or reshuffle its lists, so that is done in a forked process.
        try:
            if kind := shared_channel((shard.stream.dataset, shard.stream.transform, shard.stream.shards)):
                raise LookFailed(f"it is fed by a {kind}")
            attempts = _from_the_start(shard, name, transform, own_seeds)
            yield in_child(partial(patch, attempts), shard.stream, disconnected=True)
        except LookFailed as reason:
            raise RuntimeError(
                f"A stream's sample cannot be read ({result.text}), and its batch has no other of that stream to take "
                f"its place. Nor can the stream be opened again for one: {reason}. Use larger batches, or mend it."
            ) from None


def _from_the_start(shard: ShardPass, bad: SampleName, transform: Transform, seeds: list[int]) -> Iterator[Named]:
    """Yield the shard's first samples after their names, the best first. Those of the other shards follow."""
    stream = shard.stream.changed(dataset=shard.stream.private_dataset())
    own = shard.ref._replace(buffer=0)
    others = (own._replace(shard=number, number=number) for number in range(stream.num_shards) if number != own.shard)
    for ref in chain([own], others):
        again = replace(shard, stream=stream, ref=ref)
        samples = isolated(_named(again), at_once=1)
        for first in samples:
            # A live stream gives new samples when it is opened again. Any that were read and not used would be lost.
            is_live = ref.shard is None and again.head[:1] != shard.head[:1]
            some = [first, *islice(samples, 0 if is_live else _CHOSEN_AMONG - 1)]
            for name, raw in any_beside(None, seeds[-1], some):
                if is_live or name != bad:
                    yield name, transform(raw, seeds, (again, name))


def _named(shard: ShardPass) -> Iterator[Named]:
    for position, sample in enumerate(shard.read()):
        yield shard.names([position])[0], sample
