"""Reading one pass over a stream or a shard, with all the checks that every reader needs."""

import hashlib
import logging
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, islice, repeat
from operator import length_hint
from typing import Any, NamedTuple

from lightning_distpart.errors import PartitionWarning, ResumeError, StreamError
from lightning_distpart.order.buffer import shuffle_through_buffer
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.copies import detached
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.isolation import WatchedWorker, borrow, show_worker
from lightning_distpart.runtime.old_positions import with_images_decoded
from lightning_distpart.runtime.reads import now_reading
from lightning_distpart.runtime.seeding import (
    seed_generators,
    seeds_from_key,
    set_sample_key,
)
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.libraries import is_repeatable
from lightning_distpart.sources.libraries.own_state import Snapshot, Snapshots, has_own_state
from lightning_distpart.sources.rebalance import RebalancedRecords
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.records import Group, Trace, records_of

EMPTY_REMEDY = "If it holds a generator or an open file that was used up, make that anew in each __iter__."
EMPTY_EPOCH = f"The stream gave no batch in an epoch, so that epoch is skipped. {EMPTY_REMEDY}"
SAME_LENGTHS = "Under Packed or Bucketed, the transform must also give every reader the same lengths."
UNEVEN_SINGLES = "batches of one sample cannot give the ranks equal step counts. Raise max_tokens, or sync"
_ONLY_THE_TRANSFORM = (
    "\nmax_bad_samples does not cover this, since an iterator cannot go on after an error. Yield the records raw, and "
    "decode them in a Stream's transform."
)
_RESTARTED = (
    "The resume is not exact: the stream does not give the samples that it gave before the checkpoint. As under plain "
    "DDP, it is read from its start."
)
HEAD_SAMPLES = 4
_log = logging.getLogger("lightning_distpart")
_PLAIN = (int, str)
# WebDataset notes where a sample was read from, which may differ between machines.
_PLACE_FIELDS = ("__url__", "__local_path__")


class Mark(NamedTuple):
    """The fingerprint of a sample that a reader gave, and its position in its shard."""

    position: int
    digest: str
    strict: bool = True
    """Whether another sample at that position is an error, not a warning."""

    def matches(self, sample: Sample) -> bool:
        return sample_digest(sample) == self.digest or sample_digest(with_images_decoded(sample)) == self.digest

    def report_difference(self, fault: str) -> None:
        if self.strict:
            raise ResumeError(f"Cannot resume. {fault} To go on all the same, pass on_data_change='warn'.")
        warnings.warn(fault, PartitionWarning, stacklevel=2)


def sample_digest(sample: Sample) -> str:
    """Checkpoints store this, so it may never change."""
    if type(sample) is Group:
        return sample.digest
    if type(sample) is dict and _PLACE_FIELDS[0] in sample:
        sample = {key: value for key, value in sample.items() if key not in _PLACE_FIELDS}
    if type(sample) is dict and all(type(key) is str and type(value) in _PLAIN for key, value in sample.items()):
        return _text_digest(sorted(sample.items()))
    return _text_digest(sample) if type(sample) in _PLAIN else fingerprint(sample).hex()


def _text_digest(plain: object) -> str:
    """Several times as quick as `fingerprint`, for the raw samples that most streams have."""
    return hashlib.blake2b(ascii(plain).encode(), digest_size=8).hexdigest()


class ShardRef(NamedTuple):
    """One reading of one shard. The last three fields fix the order of its samples."""

    shard: int | None
    """Its index in the present list of shards. None stands for a stream that has none."""
    pass_number: int
    number: int
    """Its index in the list that the pass began with, which a restart may have changed."""
    buffer: int
    """Its part of the shuffle buffer."""


class ShardPass:
    """One pass over the stream or a shard, rebalanced and shuffled: a function of the seed and ``ref``.

    It seeds the global generators, so it must be read in an `Isolation`.
    """

    burst = None
    """How many samples are read in one go. None leaves that to the time that they take."""

    def __init__(self, stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0) -> None:
        self.ref, self.place, self.name = ref, place, stream.name(ref.shard)
        self._stream, self._settings = stream, settings
        self._key = derive_key(settings.seed, "stream", ref.pass_number, ref.number)
        self._buffer_key = derive_key(self._key, "buffer")
        self._seeds = seeds_from_key(
            derive_key(self._key, "rank", settings.layout.rank) if settings.seeded_apart else self._key
        )
        # A shuffle buffer and rebalancing hold samples, of which the stream's own state knows nothing.
        self._holds_samples = ref.buffer > 1 or stream.options.rebalance is not None
        self._uses_own_state = settings.training and not self._holds_samples and ref.shard is None
        self.head: list[str] = []
        """The fingerprints of its first records, as far as they have been read."""
        self._records: int | None = None
        """The samples that the user's code gave, once it has given all."""
        self._snapshots: Snapshots | None = None
        self._seeds_own_generators = True
        self._worker: WatchedWorker | None = None
        self._rebalanced_records = None if stream.options.rebalance is None else RebalancedRecords()

    @property
    def raw(self) -> "ShardPass":
        return self

    @property
    def origin(self) -> int:
        """What its samples' ids hold beside their positions."""
        return self.place if self.ref.shard is None else self.ref.number

    def offer_worker(self, info: Any, *, is_begun: bool) -> None:
        """Let a presplit stream see its worker. One that asks how many there are has a share of its own in each.

        Such a share has a place beyond those of the ranks. A stream that began without one is shown a single worker.
        """
        layout = self._settings.layout

        def note_use(name: str) -> None:
            if name == "num_workers" and info.num_workers > 1 and not self.head:
                self.place = layout.rank + layout.world_size * (info.id + 1)

        is_whole_share = is_begun and self.place == layout.rank
        alone = {"id": 0, "num_workers": 1} if is_whole_share else {}
        self._worker = WatchedWorker(info, note_use, seed=self._seeds[0], **alone)

    def read(self, start: int = 0, mark: Mark | None = None, snapshot: Snapshot | None = None) -> Iterator[Sample]:
        """Return the samples from position ``start`` on. ``mark`` is one before it, which must read back the same."""
        stream = self._stream
        if mark is None:
            return self._from_start(start)
        if snapshot and self._uses_own_state and snapshot.position <= mark.position:
            if (samples := self._from_snapshot(snapshot, mark, start)) is not None:
                return samples
            _log.warning("The stream's load_state_dict does not lead to the saved samples, so it is read again.")
        if stream.may_use_samples_up and (samples := self._unless_repeated()) is not None:
            return samples
        generators = stream.own_generators()
        borrow(generators, self.ref.pass_number)
        # Earlier releases did not seed a stream's own generators. A pass that they began goes on in that order.
        for is_seeded in (True, False) if generators else (True,) * stream.restarts_if_changed:
            self._seeds_own_generators = is_seeded
            with suppress(ResumeError):
                return self._from_start(start, mark._replace(strict=True))
        self._seeds_own_generators = True
        return self._restarted(self._from_start(0)) if stream.restarts_if_changed else self._from_start(start, mark)

    def safe_to_hold(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Return its samples as copies, since a stream may write later samples into the buffers of earlier ones."""
        return samples if self._holds_samples else map(detached, samples)

    def _unless_repeated(self) -> Iterator[Sample] | None:
        """Begin the stream twice. If it gives other samples, return all that it gives, since none is to be skipped."""
        # Two are compared, since a stream may let go of each sample only when it is asked for the next.
        first = list(islice(map(detached, self._from_start(0)), max(self._stream.looked_at, 2)))
        again = self._from_start(0)
        second = list(islice(map(detached, again), 2))
        if list(map(sample_digest, first[:2])) == list(map(sample_digest, second)):
            return None
        return self._restarted(chain(first, second, again))

    def _restarted(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        if not self._settings.layout.rank:
            warnings.warn(_RESTARTED, PartitionWarning, stacklevel=2)
        return samples

    def _from_start(self, start: int, mark: Mark | None = None) -> Iterator[Sample]:
        self._records, self.head = None, []
        samples = self._raw(self._open(), 0, vars(self._stream).pop("begun", None))
        if self._holds_samples:
            samples = self._arranged(map(detached, samples), start)
        fault = (
            "is not the one that was read before the checkpoint, so the rest of this pass may repeat some samples and "
            "miss others. Likely causes: it shuffles with an unseeded generator of its own, it carries state from pass "
            "to pass, or its files have changed (or moved, if samples hold paths). Shuffle with the global generators, "
            "by set_epoch or with shuffle_buffer, and move other randomness into transform."
        )
        pass_over(samples, 0, start, mark, self.name, f"Sample {mark and mark.position} of {self.name} {fault}")
        return samples

    def describe(self, position: int) -> str:
        return f"record {self.name_of(position)[1]} of {self.name}"

    def name_of(self, position: int) -> tuple[int, int]:
        """Return the shard of a sample that has just been read, and its place in the user's data."""
        return records_of(self.trace([position])[0])[0]  # type: ignore[arg-type]

    def trace(self, positions: Sequence[int], samples: object = None) -> Trace:
        """Return what names the samples at these positions. They have just been read, and later calls go forwards."""
        shard = self.place if self.ref.shard is None else self.ref.shard
        if self._rebalanced_records is not None:
            return [(shard, self._rebalanced_records.at(positions), 0, 0, None)]
        return [(shard, positions, self.ref.buffer, self._buffer_key, self._records)]

    def once_more(self) -> Iterator["ShardPass"]:
        """Yield this shard and then each of the others, unshuffled, to be read in another process."""
        ref, shards = self.ref._replace(buffer=0), self._stream.num_shards
        yield ShardPass(self._stream.for_peek(), self._settings, ref, self.place)
        for step in range(1, shards):
            other = ((ref.shard or 0) + step) % shards
            yield ShardPass(self._stream.for_peek(), self._settings, ref._replace(shard=other, number=other))

    def snapshot_before(self, position: int) -> Snapshot | None:
        return None if self._snapshots is None else self._snapshots.before(position)

    def _open(self) -> Iterable[Sample]:
        stream, number = self._stream, self.ref.pass_number
        if (catch_up := vars(stream).pop("catch_up", None)) is not None:
            catch_up(number)
        now_reading(self.name)
        seed_generators(self._seeds)
        set_sample_key(None)
        borrow(generators := stream.own_generators(), number)
        if self._seeds_own_generators:
            (generators.reseed if stream.presplit else generators.seed)(self._key)
        self._snapshots = Snapshots(sample_digest) if self._uses_own_state else None
        show_worker(self._worker)
        try:
            iterable = stream.open(number, self.ref.shard, self._key, self._settings.layout)
        except Exception as error:
            raise self._failure(error) from error
        if is_repeatable(iterable):  # so a run with these libraries does not depend on the number of workers
            show_worker(None)
        return iterable

    def _raw(self, iterable: Iterable[Sample], first: int, samples: Iterator[Sample] | None = None) -> Iterator[Sample]:
        """Yield the user's samples as they come, the first of them being record number ``first``."""
        try:
            samples = iter(iterable) if samples is None else samples
        except Exception as error:
            raise self._failure(error) from error
        # This counts the samples without running any Python for each. Every reader of a plain stream sees them all.
        countdown = repeat(True, sys.maxsize - first)
        counted: Iterator[Sample] = compress(samples, countdown)
        size = self._stream.records_in(self.ref.shard)
        if not first:
            counted = chain(map(self._added_to_head, islice(counted, HEAD_SAMPLES)), counted)
        try:
            if self._snapshots and (holders := list(filter(has_own_state, (iterable, samples)))):
                yield from self._snapshots.taking(counted, holders[0], first)
            else:
                yield from counted if size is None else islice(counted, size)
            has_more = size is not None and skip(counted, 1)
        except Exception as error:
            raise self._failure(error, f", at record {sys.maxsize - length_hint(countdown)}") from error
        self._records = sys.maxsize - length_hint(countdown)
        if size not in (None, self._records):
            raise StreamError(
                f"sizes gives {size} samples for {self.name}, but it holds {'more' if has_more else 'fewer'}. "
                'Pass sizes="count", or leave sizes out.'
            )

    def _added_to_head(self, sample: Sample) -> Sample:
        self.head.append(sample_digest(sample))
        return sample

    def _arranged(self, raw: Iterator[Sample], start: int) -> Iterator[Sample]:
        records = self._rebalanced_records
        samples = raw if records is None else self._rebalanced(raw)
        if self.ref.buffer > 1:
            samples = shuffle_through_buffer(samples, self.ref.buffer, self._buffer_key)
        return samples if records is None else records.noting(samples, start)

    def _rebalanced(self, raw: Iterator[Sample]) -> Iterator[tuple[int, Sample]]:
        """Yield each sample after its record's number."""
        rebalance = self._stream.options.rebalance
        assert rebalance is not None
        try:
            yield from rebalance._apply(enumerate(raw), derive_key(self._key, "rebalance"))
        except StreamError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    def _from_snapshot(self, snapshot: Snapshot, mark: Mark, start: int) -> Iterator[Sample] | None:
        """Load the stream's own state. Return None unless that leads to the samples that were saved."""
        original = self._open()
        try:
            iterable, iterator = self._snapshots.load(original, snapshot)  # type: ignore[union-attr]
            samples = self._raw(iterable, snapshot.position, iterator)
            if sample_digest(first := next(samples)) != snapshot.digest:
                return None
            samples, self.head = chain([first], samples), [snapshot.first]
            pass_over(samples, snapshot.position, start, mark._replace(strict=True), self.name)
        except Exception:  # reading from the start either works, or raises the error that matters
            return None
        if original is self._stream.dataset:
            self._stream.catch_up = partial(self._catch_up, iterable)
        return samples

    def _catch_up(self, resumed: Iterable[Sample], next_pass: int) -> None:
        """The user's own object has missed this pass. If that would change the next one, read this pass on it too."""
        is_finished = self._records is not None
        if is_finished and not Snapshots(sample_digest).begin_alike(self._stream.dataset, resumed, next_pass):
            deque(self._open(), maxlen=0)

    def _failure(self, error: Exception, place: str = "") -> StreamError:
        hint = _ONLY_THE_TRANSFORM if self._settings.max_bad_samples else ""
        return StreamError(f"Reading {self.name} failed with {type(error).__name__}{place}: {error}{hint}")


def open_pass(stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0, window: int = 0) -> ShardPass:
    """Return a `ShardPass`, or for `Packed` and `Bucketed` what wraps one."""
    if stream.grouping is None:
        return ShardPass(stream, settings, ref, place)
    return stream.grouping.open(stream, settings, ref, place, window)  # type: ignore[no-any-return]


def skip(samples: Iterator[object], count: int) -> bool:
    """Pass over samples, and return whether there were so many."""
    return not count or any(True for _ in islice(samples, count - 1, count))


def pass_over(
    samples: Iterator[Sample], position: int, start: int, mark: Mark | None, name: str, fault: str = ""
) -> None:
    """Read from ``position`` up to ``start``. ``fault`` is what to say if the marked sample has changed."""
    if mark is not None:
        found = list(islice(samples, mark.position - position, mark.position - position + 1))
        if not (mark.matches(found[0]) if found else mark.strict):
            mark.report_difference(fault)
        position = mark.position + 1 if found else 0
    if not skip(samples, start - position) and (mark is None or mark.strict):
        raise ResumeError(
            f"Cannot resume at sample {start}: {name} ends before it, so it has changed. "
            "Restore it, or start from the weights alone."
        )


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
