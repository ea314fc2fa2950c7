"""A stream's transform that fails, and what training takes in place of the sample under ``max_bad_samples``.

That is another of the same batch. A batch without any takes one of the first of the same shard. What a reader has had
before would be cheaper, but it depends on where the run was resumed.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from lightning_distpart.errors import StreamError
from lightning_distpart.order.substitutes import any_beside
from lightning_distpart.runtime.child import LookFailed, in_child, shared_channel
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.source import Sample
from lightning_distpart.runtime.tolerance import Failure, Patch, Tolerance
from lightning_distpart.sources.stream.reading import ShardPass

Place = tuple[ShardPass, int]
Named = tuple[tuple[int, int], Sample]
Transform = Callable[[Sample, list[int]], Sample]
_CHOSEN_AMONG = 32


def transform_a_copy(transform: Callable[[Sample], Sample], sample: Sample) -> Sample:
    # A sample may be transformed again, as a substitute or with other seeds.
    return transform(sample.copy() if type(sample) is dict else sample)


def transform_failed(place: str, error: Exception) -> StreamError:
    return StreamError(f"The transform of {place} failed with {type(error).__name__}: {error}")


def patched(
    results: list[Sample],
    places: Sequence[Place],
    seeds: list[list[int]],
    transform: Transform,
    tolerance: Tolerance,
    stream: object,
) -> list[Sample]:
    """Return a batch's transformed samples, with a `Patch` for each `Failure`."""
    good = [row for row, sample in enumerate(results) if type(sample) is not Failure]

    def patch(row: int) -> Patch:
        name = ShardPass.name_of(*places[row])
        if good or not tolerance.training:
            # A copy, because a collate_fn may change its samples.
            others = (
                (ShardPass.name_of(*places[n]), copy.deepcopy(results[n]))
                for n in any_beside(row, seeds[row][-1], good)
            )
            return tolerance.patch(name, results[row], others)
        attempts = _from_the_start(*places[row], transform, seeds[row])
        return _apart(partial(tolerance.patch, name, results[row], attempts), stream, results[row])

    return [patch(row) if type(sample) is Failure else sample for row, sample in enumerate(results)]


def _apart(find: Callable[[], Patch], stream: object, failure: Failure) -> Patch:
    """To open a stream again may rewind its files or reshuffle its lists, so that is done in a forked process."""
    try:
        if kind := shared_channel(stream):
            raise LookFailed(f"it is fed by a {kind}")
        return in_child(find, stream, disconnected=True)
    except LookFailed as reason:
        raise RuntimeError(
            f"A stream's sample cannot be read ({failure.text}), and its batch has no other of that stream to take its "
            f"place. Nor can the stream be opened again for one: {reason}. Use larger batches, or mend the sample."
        ) from None


def _from_the_start(shard: ShardPass, position: int, transform: Transform, seeds: list[int]) -> Iterator[Named]:
    for name, raw in _first_samples(shard, position, seeds[-1]):
        try:
            sample = transform(raw, seeds)
        except Exception as error:
            sample = Failure(error)
        yield name, sample


def _first_samples(shard: ShardPass, position: int, key: int) -> Iterator[Named]:
    """Yield raw samples after their names, the best first."""
    bad = shard.name_of(position)
    for again in shard.once_more():
        samples = isolated(_named(again), at_once=1)
        for first in samples:
            # A live stream gives new samples when it is opened again. Any that were read and not used would be lost.
            is_live = shard.ref.shard is None and again.head[:1] != shard.head[:1]
            some = [first, *islice(samples, 0 if is_live else _CHOSEN_AMONG - 1)]
            yield from (named for named in any_beside(None, key, some) if is_live or named[0] != bad)


def _named(shard: ShardPass) -> Iterator[Named]:
    for position, sample in enumerate(shard.read()):
        yield shard.name_of(position), sample
