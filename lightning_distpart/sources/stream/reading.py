"""One pass over a stream or a shard, with all the checks that every reader needs.

A `ShardPass` opens the user's data, seeds it, rebalances and shuffles it, and finds its way back to a saved position. A
`Reader` in `reader.py` takes turns among several of them.
"""

import sys
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice, repeat
from operator import itemgetter, length_hint
from typing import Any, ClassVar, NamedTuple

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.core.migrations import with_images_decoded
from lightning_distpart.data import Sample
from lightning_distpart.data.copies import detached
from lightning_distpart.distributed.activity import now_reading
from lightning_distpart.errors import ResumeError, StreamError, warn
from lightning_distpart.order.buffer import shuffle_through_buffer
from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.generators import (
    seed_generators,
    seeds_from_key,
    set_sample_key,
)
from lightning_distpart.seeding.isolation import WatchedWorker, borrow, show_worker
from lightning_distpart.sources.libraries import is_repeatable
from lightning_distpart.sources.libraries.digests import sample_digest
from lightning_distpart.sources.libraries.files import Files
from lightning_distpart.sources.libraries.own_state import Snapshot, Snapshots, begin_alike, has_own_state
from lightning_distpart.sources.stream.kinds import StreamKind

EMPTY_REMEDY = "If it holds a generator or an open file that was used up, make that anew in each __iter__."
EMPTY_EPOCH = f"The stream gave no batch in an epoch, so that epoch is skipped. {EMPTY_REMEDY}"
SAME_LENGTHS = "Under Packed or Bucketed, the transform must also give every reader the same lengths."
UNEVEN_SINGLES = "batches of one sample cannot give the ranks equal step counts. Raise max_tokens, or sync"
HEAD_SAMPLES = 4
POSITION_BITS = 40
"""A sample's id holds its position in so many bits, and above them its shard, or its rank's own stream."""
SampleName = tuple[int, int]
"""What the user calls a sample: its shard, and the number of its record there, before any shuffling."""
_RECORDS_KEPT_BEHIND = 4096


class Mark(NamedTuple):
    """The fingerprint of a sample that a reader gave, and its position in its shard."""

    position: int
    digest: str
    strict: bool = True
    """Whether another sample at that position is an error, not a warning."""

    def matches(self, sample: Sample) -> bool:
        return sample_digest(sample) == self.digest or sample_digest(with_images_decoded(sample)) == self.digest


class ShardRef(NamedTuple):
    """One reading of one shard. The last three fields fix the order of its samples."""

    shard: int | None
    """Its index in the present list of shards. None stands for a stream that has none."""
    pass_number: int
    number: int
    """Its index in the list that the pass began with, which a restart may have changed."""
    buffer: int = 0
    """Its part of the shuffle buffer."""


@dataclass
class ShardPass:
    """One pass over the stream or a shard, rebalanced and shuffled: a function of the seed and ``ref``.

    It seeds the global generators, so it must be read in an `Isolation`.
    """

    stream: StreamKind
    settings: ReadSettings
    ref: ShardRef
    place: int = 0
    window: int = 0
    """As in `Position`."""
    worker: WatchedWorker | None = None
    """What ``get_worker_info()`` gives the user's code."""

    burst: ClassVar[int | None] = None
    """How many samples are read in one go. None leaves that to the time that they take."""

    def __post_init__(self) -> None:
        ref = self.ref
        self.name = self.stream.name(ref.shard)
        self._key = derive_key(self.settings.seed, "stream", ref.pass_number, ref.number)
        # A shuffle buffer and rebalancing hold samples, of which the stream's own state knows nothing.
        self._holds_samples = ref.buffer > 1 or self.stream.rebalance
        self.head: list[str] = []
        """The fingerprints of its first records, as far as they have been read."""

    @property
    def origin(self) -> int:
        """What its samples' ids hold beside their positions."""
        return self.place if self.ref.shard is None else self.ref.number

    def offer_worker(self, info: Any, *, is_begun: bool) -> None:
        """Let a presplit stream see its worker. One that asks how many there are has a share of its own in each.

        Such a share has a place beyond those of the ranks. A stream that began without one is shown a single worker.
        """
        layout = self.settings.layout

        def note_use(name: str) -> None:
            if name == "num_workers" and info.num_workers > 1 and not self.head:
                self.place = layout.rank + layout.world_size * (info.id + 1)

        alone = {"id": 0, "num_workers": 1} if is_begun and self.place == layout.rank else {}
        self.worker = WatchedWorker(info, note_use, seed=self._seeds()[0], **alone)

    def read(self, start: int = 0, mark: Mark | None = None, snapshot: Snapshot | None = None) -> Iterator[Sample]:
        """Return the samples from position ``start`` on. ``mark`` is one before it, which must read back the same."""
        stream = self.stream
        if mark is None:
            return self._from_start(start)
        strict_mark = mark._replace(strict=True)
        if snapshot and snapshot.position < mark.position and not self._holds_samples:
            with suppress(Exception):  # reading from the start either works, or raises the error that matters
                return self._from_snapshot(snapshot, strict_mark, start)
        if stream.may_use_samples_up:
            # It is begun twice. If it gives other samples, none is skipped. Two are compared, since a stream may let go
            # of each sample only when it is asked for the next.
            first = list(islice(map(detached, self._from_start()), max(stream.looked_at, 2)))
            again = self._from_start()
            second = list(islice(map(detached, again), 2))
            if list(map(sample_digest, first[:2])) != list(map(sample_digest, second)):
                return self._restarted(chain(first, second, again))
        generators = stream.own_generators
        borrow(generators, self.ref.pass_number)
        if generators or stream.restarts_if_changed:
            with suppress(ResumeError):
                return self._from_start(start, strict_mark)
        if generators:  # earlier releases did not seed those, and a pass that they began goes on in that order
            with suppress(ResumeError):
                return self._from_start(start, strict_mark, seeds_own=False)
        return self._restarted(self._from_start()) if stream.restarts_if_changed else self._from_start(start, mark)

    def safe_to_hold(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Return its samples as copies, since a stream may write later samples into the buffers of earlier ones."""
        return samples if self._holds_samples or isinstance(self.stream.dataset, Files) else map(detached, samples)

    def names(self, positions: Sequence[int], samples: Any = None) -> list[SampleName]:
        """Return the names of samples that have just been read. Later calls may not go far back."""
        records = positions
        if self._holds_samples:
            records = [self._records[position - self._first_recorded] for position in positions]
            if (forgotten := positions[0] - self._first_recorded - _RECORDS_KEPT_BEHIND) > 0:
                del self._records[:forgotten]
                self._first_recorded += forgotten
        return list(zip(repeat(self.place if self.ref.shard is None else self.ref.shard), records))

    def describe(self, name: SampleName) -> str:
        return f"record {name[1]} of {self.name}"

    def snapshot_before(self, position: int) -> Snapshot | None:
        return self._snapshots.before(position)

    def _seeds(self) -> list[int]:
        settings = self.settings
        return seeds_from_key(
            derive_key(self._key, "rank", settings.layout.rank) if settings.seeded_apart else self._key
        )

    def _restarted(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        warn(
            "The resume is not exact: the stream does not give the samples that it gave before the checkpoint. As "
            "under plain DDP, it is read from its start.",
            rank=self.settings.layout.rank,
        )
        return samples

    def _from_start(self, start: int = 0, mark: Mark | None = None, *, seeds_own: bool = True) -> Iterator[Sample]:
        """Open the data anew, and read up to ``start``."""
        self.head = []
        samples = self._raw(self._open(seeds_own=seeds_own), 0, vars(self.stream).pop("begun", None))
        if self._holds_samples:
            samples = self._arranged(map(detached, samples), start)
        return self._passed_over(samples, 0, start, mark)

    def _from_snapshot(self, snapshot: Snapshot, mark: Mark, start: int) -> Iterator[Sample]:
        """Load the stream's own state. Raise unless that leads to the samples that were saved."""
        original = self._open()
        iterable, iterator = self._snapshots.load(original, snapshot)
        samples = self._raw(iterable, snapshot.position, iterator)
        if sample_digest(next(samples)) != snapshot.digest:
            raise ValueError("The state leads to another sample.")
        self.head = [snapshot.first]
        self._passed_over(samples, snapshot.position + 1, start, mark)
        if original is self.stream.dataset:
            self.stream.catch_up = partial(self._catch_up, iterable)
        return samples

    def _catch_up(self, resumed: Iterable[Sample], next_pass: int) -> None:
        """The user's own object has missed this pass. If that would change the next one, read this pass on it too."""
        if self._is_finished and not begin_alike(self.stream.dataset, resumed, next_pass):
            deque(self._open(), maxlen=0)

    def _passed_over(self, samples: Iterator[Any], position: int, start: int, mark: Mark | None) -> Iterator[Any]:
        """Read from ``position`` up to ``start``, and check the marked sample on the way."""
        is_same = True
        if mark is not None:
            is_same = _skip(samples, mark.position - position) and any(map(mark.matches, islice(samples, 1)))
            position = mark.position + 1
        if not (_skip(samples, start - position) and is_same):
            fault = (
                f"Sample {position - 1 if mark else start} of {self.name} "
                "is not the one that was read before the checkpoint, or the data ends before it. So the rest of this "
                "pass may repeat some and miss others. Likely causes: the stream or its transform has an unseeded "
                "generator of its own, it carries state from pass to pass, or its files have changed (or moved, if "
                "samples hold paths). Shuffle with the global generators, by set_epoch or with shuffle_buffer."
            )
            if mark is None or mark.strict:
                raise ResumeError(
                    f"Cannot resume. {fault} To go on, pass on_data_change='warn', or start from the weights alone."
                )
            warn(fault)
        return samples

    def _open(self, *, seeds_own: bool = True) -> Iterable[Sample]:
        """Seed all that the user's code may draw from, and open its data."""
        stream = self.stream
        number = self.ref.pass_number
        if catch_up := vars(stream).pop("catch_up", None):
            catch_up(number)
        now_reading(self.name)
        seed_generators(self._seeds())
        set_sample_key(None)
        borrow(generators := stream.own_generators, number)
        if seeds_own:
            seed = generators.reseed if stream.presplit else generators.seed
            seed(self._key)
        self._is_finished = False
        self._snapshots = Snapshots()
        show_worker(self.worker)
        try:
            iterable = stream.open(number, self.ref.shard, self._key, self.settings.layout)
        except Exception as error:
            raise self._failure(error) from error
        if is_repeatable(iterable):  # so a run with these libraries does not depend on the number of workers
            show_worker(None)
        return iterable

    def _raw(self, iterable: Iterable[Sample], first: int, samples: Iterator[Sample] | None) -> Iterator[Sample]:
        """Yield the user's samples as they come, the first of them being record number ``first``."""
        sizes = self.stream.sample_sizes if self.stream.grouping else self.stream.sizes
        size: Any = None if sizes is None else sizes[self.ref.shard]
        # This counts the samples without running any Python for each. Every reader of a plain stream sees them all.
        countdown = repeat(True, sys.maxsize - first)
        try:
            samples = iter(iterable) if samples is None else samples
            counted: Iterator[Sample] = compress(samples, countdown)
            if not first:
                counted = chain(map(self._added_to_head, islice(counted, HEAD_SAMPLES)), counted)
            holders = list(filter(has_own_state, (iterable, samples)))
            if holders and self.settings.training and not (self._holds_samples or self.stream.shards):
                counted = self._snapshots.taking(counted, holders[0], first)
            yield from islice(counted, size)
            has_more = size is not None and _skip(counted, 1)
        except Exception as error:
            raise self._failure(error, f", at record {sys.maxsize - length_hint(countdown)}") from error
        self._is_finished = True
        if size not in (None, sys.maxsize - length_hint(countdown)):
            raise StreamError(
                f"sizes gives {size} samples for {self.name}, but it holds {'more' if has_more else 'fewer'}. "
                'Pass sizes="count", or leave sizes out.'
            )

    def _added_to_head(self, sample: Sample) -> Sample:
        self.head.append(sample_digest(sample))
        return sample

    def _arranged(self, raw: Iterator[Sample], start: int) -> Iterator[Sample]:
        """Yield the samples rebalanced and shuffled, and note the records of those from position ``start`` on."""
        numbered: Iterator[tuple[int, Sample]] = enumerate(raw)
        if rebalance := self.stream.rebalance:
            numbered = rebalance._apply(numbered, derive_key(self._key, "rebalance"))
        if self.ref.buffer > 1:
            numbered = shuffle_through_buffer(numbered, self.ref.buffer, derive_key(self._key, "buffer"))
        self._records = array("q")
        self._first_recorded = start
        try:
            yield from map(itemgetter(1), islice(numbered, start))
            for record, sample in numbered:
                self._records.append(record)
                yield sample
        except StreamError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception, place: str = "") -> StreamError:
        message = f"Reading {self.name} failed with {type(error).__name__}{place}: {error}"
        if self.settings.max_bad_samples:
            message += (
                "\nmax_bad_samples does not cover this. For it to cover decoding, do that in a Stream's transform."
            )
        return StreamError(message)


def _skip(samples: Iterator[object], count: int) -> bool:
    """Pass over samples, and return whether there were so many."""
    return not count or any(True for _ in islice(samples, count - 1, count))


def empty_stream(pass_number: int) -> ValueError:
    return ValueError(f"The stream is empty in pass {pass_number}. {EMPTY_REMEDY}")


def longer_than_stated(dataset: object) -> str:
    return (
        f"{type(dataset).__name__} gives more samples than its __len__ says. As in Lightning, an epoch ends at that "
        "length, and the rest is left out. To use all of it, correct __len__ or remove it."
    )


def shorter_than_stated(dataset: object) -> str:
    return (
        f"{type(dataset).__name__} has ended before the length that its __len__ gives. So schedules count on too many "
        "steps, and Lightning skips the validation at the epoch's end. Correct __len__, or remove it."
    )
