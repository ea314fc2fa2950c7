"""Reading one pass over a stream or a shard, with all the checks that every reader needs."""

from collections.abc import Iterator
from itertools import chain, islice

from lightning_distpart.errors import ResumeError, StreamError
from lightning_distpart.order.buffer import shuffle_through_buffer
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.seeding import seed_generators, seeds_from_key, set_sample_key
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.stream.kinds import PlainStream

EMPTY_REMEDY = "If it holds a generator or an open file that was used up, make that anew in each __iter__."


def read_pass(stream: PlainStream, settings: ReadSettings, pass_number: int, shard: int | None) -> Iterator[Sample]:
    """Yield one pass over the stream or a shard, rebalanced and shuffled: a function of the seed and these numbers.

    It seeds the global generators, so it must be read through `isolated`.
    """
    key, options = derive_key(settings.seed, "stream", pass_number, -1 if shard is None else shard), stream.options
    seed_generators(seeds_from_key(key))
    set_sample_key(None)
    size = None if stream.sizes is None or shard is None else int(stream.sizes[shard])
    try:
        samples = iter(stream.open(pass_number, shard, key))
        if options.rebalance is not None:
            samples = options.rebalance._apply(samples, derive_key(key, "rebalance"))
        buffer = options.shuffle_buffer // stream.open_at_once(training=settings.training)
        if settings.training and buffer > 1:
            samples = shuffle_through_buffer(samples, buffer, derive_key(key, "buffer"))
        if size is None:
            yield from samples
            return
        given = 0
        for given, sample in enumerate(islice(samples, size), 1):  # noqa: B007 (it is read after the loop)
            yield sample
        fault = "fewer" if given < size else "more"
        if given == size and not skip(samples, 1):
            return
    except Exception as error:
        raise StreamError(f"Reading {stream.name(shard)} failed with {type(error).__name__}: {error}") from error
    raise StreamError(
        f"sizes gives {size} samples for {stream.name(shard)}, but it holds {fault}. "
        "Count them again, or leave sizes out."
    )


def read_whole_pass(stream: PlainStream, settings: ReadSettings, pass_number: int, start: int = 0) -> Iterator[Sample]:
    """Return a pass over all the shards, one after another, from its sample number ``start``."""
    shards = stream.pass_order(settings.seed, pass_number, training=settings.training)
    samples = chain.from_iterable(read_pass(stream, settings, pass_number, shard) for shard in shards)
    if not skip(samples, start):
        raise ResumeError(
            f"Cannot resume at sample {start}: the stream ends before it, so it has changed. "
            "Restore it, or start from the weights alone."
        )
    return samples


def skip(samples: Iterator[Sample], count: int) -> bool:
    """Pass over samples, and return whether there were so many."""
    return not count or any(True for _ in islice(samples, count - 1, count))


def empty_stream(pass_number: int) -> ValueError:
    return ValueError(f"The stream is empty in pass {pass_number}. {EMPTY_REMEDY}")
