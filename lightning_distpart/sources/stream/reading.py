"""Reading one pass over a stream or a shard, with all the checks that every reader needs."""

import copy
import logging
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, count, islice, repeat
from operator import length_hint
from typing import Any, TypeVar

from lightning_distpart.errors import PartitionWarning, ResumeError, StreamError
from lightning_distpart.order.buffer import shuffle_through_buffer
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.epochs import tell_epoch
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.isolation import borrow, isolated
from lightning_distpart.runtime.reads import now_reading
from lightning_distpart.runtime.seeding import (
    GeneratorStates,
    generator_states,
    generators_unused_since,
    seed_generators,
    seeds_from_key,
    set_sample_key,
)
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.stream.copying import private_copy
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import Mark, Snapshot, has_own_state, own_state, sample_digest
from lightning_distpart.sources.stream.order import ShardRef
from lightning_distpart.sources.stream.records import RebalancedRecords, Run
from lightning_distpart.sources.stream.refills import safe_to_hold

EMPTY_REMEDY = "If it holds a generator or an open file that was used up, make that anew in each __iter__."
EMPTY_EPOCH = f"The stream gave no batch in an epoch, so that epoch is skipped. {EMPTY_REMEDY}"
SAME_LENGTHS = "Under Packed or Bucketed, the transform must also give every reader the same lengths."
_FEWEST_BETWEEN_SNAPSHOTS, _MOST_BETWEEN_SNAPSHOTS = 16, 1024
_SNAPSHOT_LAG = 8
_ONLY_THE_TRANSFORM = (
    "\nmax_bad_samples does not cover this, since an iterator cannot go on after an error. Yield the records raw, and "
    "decode them in a Stream's transform."
)
_RESTARTED = (
    "The resume is not exact: the stream does not give the samples that it gave before the checkpoint. As under plain "
    "DDP, it is read from its start."
)
_HEAD_SAMPLES = 4
Item = TypeVar("Item")
_log = logging.getLogger("lightning_distpart")


class ShardPass:
    """One pass over the stream or a shard, rebalanced and shuffled: a function of the seed and ``ref``.

    It seeds the global generators, so it must be read through `isolated`.
    """

    def __init__(self, stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0) -> None:
        self.ref, self.place, self.name = ref, place, stream.name(ref.shard)
        self.length = 0
        """The samples that it gives, once it has been read to its end."""
        self._stream, self._key = stream, derive_key(settings.seed, "stream", ref.pass_number, ref.number)
        self._buffer_key = derive_key(self._key, "buffer") if ref.buffer > 1 else 0
        self._seeds = seeds_from_key(
            derive_key(self._key, "rank", settings.layout.rank) if settings.seeded_apart else self._key
        )
        # A shuffle buffer and rebalancing hold samples that the stream's own state knows nothing of.
        is_direct = ref.buffer <= 1 and stream.options.rebalance is None
        self._uses_own_state = settings.training and is_direct and ref.shard is None
        self._settings = settings
        self.first = ""
        """The fingerprint of the first sample of a stream without shards, where a snapshot or a substitute needs it."""
        self._records: int | None = None
        """The samples that the user's code gave, once it has given all."""
        self._snapshots: deque[Snapshot] = deque()
        self._seeded: GeneratorStates | None = None
        self._seeds_own_generators = True
        self._restarted_at = 0
        self._rebalanced_records = None if stream.options.rebalance is None else RebalancedRecords()

    def read(
        self,
        start: int = 0,
        marks: Sequence[Mark] = (),
        snapshot: Snapshot | None = None,
        *,
        on_head: Callable[[str], None] | None = None,
        lazy_head: bool = False,
    ) -> Iterator[Sample]:
        """Return the samples from position ``start`` on. Those before it are checked against ``marks``.

        ``on_head`` is given the fingerprint of the pass's first samples: at once, or when they have been read anyway.
        """
        marks = sorted({mark.position: mark for mark in marks if mark.position < start}.values())
        if snapshot is not None and self._uses_own_state and marks and snapshot.position <= marks[-1].position:
            if (samples := self._from_snapshot(snapshot, marks[-1], start)) is not None:
                return samples
            self._records = None
            _log.warning("The stream's load_state_dict does not lead to the saved samples, so it is read again.")
        strict_marks = [mark._replace(strict=True) for mark in marks]
        if marks and self._stream.may_use_samples_up and (samples := self._unless_repeated(start)) is not None:
            return samples
        if marks and (samples := self._from_either_seeding(start, strict_marks, on_head)) is not None:
            return samples
        if not (marks and self._stream.restarts_if_changed):
            return self._from_start(start, marks, on_head, lazy_head)
        try:
            return self._from_start(start, strict_marks, on_head, lazy_head)
        except ResumeError:
            return self._restarted(self._from_start(0), start)

    def _unless_repeated(self, start: int) -> Iterator[Sample] | None:
        """Begin the stream twice. If it gives other samples, return all that it gives, since none is to be skipped."""
        # Two are compared, since a stream may let go of each sample only when it is asked for the next.
        first = list(islice(self._from_start(0), max(self._stream.looked_at, 2)))
        again = self._from_start(0)
        second = list(islice(again, 2))
        if list(map(sample_digest, first[:2])) == list(map(sample_digest, second)):
            return None
        return self._restarted(chain(first, second, again), start)

    def _restarted(self, samples: Iterator[Sample], start: int) -> Iterator[Sample]:
        if not self._settings.layout.rank:
            warnings.warn(_RESTARTED, PartitionWarning, stacklevel=2)
        self._restarted_at = start
        self.length += start
        return samples

    def _from_either_seeding(
        self, start: int, marks: list[Mark], on_head: Callable[[str], None] | None
    ) -> Iterator[Sample] | None:
        """Earlier releases did not seed a stream's own generators. A pass that they began goes on in that order."""
        generators = self._stream.own_generators()
        borrow(generators, self.ref.pass_number)
        for is_seeded in (True, False) if generators else ():
            self._seeds_own_generators = is_seeded
            heads: list[str] = []
            with suppress(ResumeError):
                samples = self._from_start(start, marks, heads.append)
                if on_head is not None:
                    on_head(heads[0])
                return samples
        self._seeds_own_generators = True
        return None

    def _from_start(
        self,
        start: int,
        marks: Sequence[Mark] = (),
        on_head: Callable[[str], None] | None = None,
        lazy_head: bool = False,
    ) -> Iterator[Sample]:
        self._records, self.length = None, 0
        samples = self._arranged(self._raw(self._open(), 0, self._stream.take_begun()), start)
        if on_head is not None:
            head = _head(samples, on_head)
            samples = chain(head if lazy_head else list(head), samples)
        position = 0
        for mark in marks:
            if self._digest_after(samples, mark.position - position, start) != mark.digest:
                self._report_difference(mark)
            position = mark.position + 1
        if not skip(samples, start - position):
            raise too_short(self.name, start)
        return samples

    def describe(self, position: int) -> str:
        """Name the sample at this position by its place in the user's data. It replays the pass: use it for errors."""
        numbers: Iterator[int] = count() if self._records is None else iter(range(self._records))
        if self._stream.options.rebalance is not None:
            again = ShardPass(self._stream.for_peek(), self._settings, self.ref)
            numbers = (number for number, _ in isolated(again._read_rebalanced()))
        with suppress(StreamError, StopIteration):
            return f"record {next(islice(self._shuffled(numbers), position, None))} of {self.name}"
        return f"a record of {self.name}"

    def trace(self, positions: Sequence[int]) -> Run:
        """Return what names the samples at these positions. They have just been read, and later calls go forwards."""
        shard = self.place if self.ref.shard is None else self.ref.shard
        if self._rebalanced_records is not None:
            return shard, self._rebalanced_records.at(positions), 0, 0, None
        return shard, positions, self.ref.buffer, self._buffer_key, self._records

    def once_more(self) -> Iterator["ShardPass"]:
        """Yield this shard and then each of the others, unshuffled, to be read in another process."""
        ref, shards = self.ref._replace(buffer=0), self._stream.num_shards
        yield ShardPass(self._stream.for_peek(), self._settings, ref, self.place)
        for step in range(1, shards):
            other = ((ref.shard or 0) + step) % shards
            yield ShardPass(self._stream.for_peek(), self._settings, ref._replace(shard=other, number=other))

    def snapshot_before(self, position: int) -> Snapshot | None:
        """Return the latest state that is some way before this position, so that a resume has two samples to check."""
        snapshots = self._snapshots
        while len(snapshots) > 1 and snapshots[1].position + _SNAPSHOT_LAG <= position:
            snapshots.popleft()
        return snapshots[0] if snapshots else None

    def _read_rebalanced(self) -> Iterator[tuple[int, Sample]]:
        yield from self._rebalanced(self._raw(self._open(), 0))

    def _open(self) -> Iterable[Sample]:
        if (catch_up := self._stream.take_catch_up()) is not None:
            catch_up(self.ref.pass_number)
        now_reading(self.name)
        seed_generators(self._seeds)
        set_sample_key(None)
        borrow(generators := self._stream.own_generators(), self.ref.pass_number)
        if self._seeds_own_generators:
            (generators.reseed if self._stream.presplit else generators.seed)(self._key)
        self._snapshots.clear()
        self._seeded = generator_states() if self._uses_own_state else None
        try:
            return self._stream.open(self.ref.pass_number, self.ref.shard, self._key, self._settings.layout)
        except Exception as error:
            raise self._failure(error) from error

    def _raw(self, iterable: Iterable[Sample], first: int, samples: Iterator[Sample] | None = None) -> Iterator[Sample]:
        """Yield the user's samples as they come, the first of them being record number ``first``."""
        try:
            samples = iter(iterable) if samples is None else samples
        except Exception as error:
            raise self._failure(error) from error
        # This counts the samples without running any Python for each. Every reader of a plain stream sees them all.
        countdown = repeat(True, sys.maxsize - first)
        counted = safe_to_hold(compress(samples, countdown), self._stream, self._settings.layout.batch_size)
        size = self._stream.records_in(self.ref.shard)
        if self._settings.max_bad_samples and self.ref.shard is None and not first:
            counted = chain(map(self._as_first, islice(counted, 1)), counted)
        try:
            holder = next(filter(has_own_state, (iterable, samples)), None) if self._uses_own_state else None
            if holder is not None:
                yield from self._with_snapshots(counted, holder, first)
            else:
                yield from counted if size is None else islice(counted, size)
            has_more = size is not None and skip(counted, 1)
        except Exception as error:
            raise self._failure(error, f", at record {sys.maxsize - length_hint(countdown)}") from error
        self._records = sys.maxsize - length_hint(countdown)
        self.length = self._restarted_at + self._records
        if size not in (None, self._records):
            raise StreamError(
                f"sizes gives {size} samples for {self.name}, but it holds {'more' if has_more else 'fewer'}. "
                'Pass sizes="count", or leave sizes out.'
            )

    def _as_first(self, sample: Sample) -> Sample:
        self.first = sample_digest(sample)
        return sample

    def _arranged(self, raw: Iterator[Sample], start: int) -> Iterator[Sample]:
        if self._rebalanced_records is None:
            return self._shuffled(raw)
        return self._rebalanced_records.noting(self._shuffled(self._rebalanced(raw)), start)

    def _shuffled(self, items: Iterator[Item]) -> Iterator[Item]:
        if self.ref.buffer <= 1:
            return items
        return shuffle_through_buffer(items, self.ref.buffer, self._buffer_key)

    def _rebalanced(self, raw: Iterator[Sample]) -> Iterator[tuple[int, Sample]]:
        """Yield each sample after its record's number."""
        rebalance, given = self._stream.options.rebalance, 0
        assert rebalance is not None
        try:
            for numbered in rebalance._apply(enumerate(raw), derive_key(self._key, "rebalance")):
                given += 1
                yield numbered
        except StreamError:
            raise
        except Exception as error:
            raise self._failure(error) from error
        self.length = given

    def _with_snapshots(self, samples: Iterator[Sample], holder: object, position: int) -> Iterator[Sample]:
        """Take the stream's state now and then: less often as the pass goes on, and less often if it is large.

        The state does not hold the global generators, so it is of no use once the stream has drawn from them.
        """
        while self._seeded is not None and generators_unused_since(self._seeded) and (taken := own_state(holder)):
            state, values = taken
            gap = max(min(position // 16, _MOST_BETWEEN_SNAPSHOTS), values, _FEWEST_BETWEEN_SNAPSHOTS)
            given = 0
            for sample in islice(samples, gap):
                if not given:
                    digest = sample_digest(sample)
                    self.first = self.first if position else digest
                    self._snapshots.append(Snapshot(position, digest, state, self.first))
                given += 1
                yield sample
            if given < gap:
                return
            position += gap
        yield from samples

    def _from_snapshot(self, snapshot: Snapshot, mark: Mark, start: int) -> Iterator[Sample] | None:
        """Load the stream's own state. Return None unless that leads to the samples that were saved.

        It is loaded into a copy, because some streams begin every later pass at a state that was once loaded.
        """
        original = self._open()
        try:
            if _first_digest(private_copy(original)) != snapshot.first:
                return None
            seed_generators(self._seeds)  # reading that sample may have drawn from them
            iterable, self.first = private_copy(original), snapshot.first
            iterator = None if has_own_state(iterable) else iter(iterable)
            holder: Any = iterable if iterator is None else iterator
            if holder is original:  # it could not be copied
                return None
            holder.load_state_dict(copy.deepcopy(snapshot.state))
            samples = self._raw(iterable, snapshot.position, iterator)
            first = next(samples)
            samples = chain([first], samples)
            if sample_digest(first) != snapshot.digest:
                return None
            if self._digest_after(samples, mark.position - snapshot.position, start) != mark.digest:
                return None
        except Exception:  # reading from the start either works, or raises the error that matters
            return None
        if not skip(samples, start - mark.position - 1):
            raise too_short(self.name, start)
        if original is self._stream.dataset:
            self._stream.note_resumed_pass(partial(self._catch_up, iterable))
        return samples

    def _catch_up(self, resumed: Iterable[Sample], next_pass: int) -> None:
        """The user's own object has missed this pass. If that would change the next one, read this pass on it too."""
        if self._records is None:  # this pass was not finished
            return
        untouched = private_copy(self._stream.dataset)
        for stream in (untouched, resumed):
            tell_epoch(stream, next_pass)
        with suppress(Exception):
            if _first_digest(untouched) == _first_digest(resumed):
                return
        deque(self._open(), maxlen=0)

    def _digest_after(self, samples: Iterator[Sample], skipped: int, start: int) -> str:
        for sample in islice(samples, skipped, skipped + 1):
            return sample_digest(sample)
        raise too_short(self.name, start)

    def _report_difference(self, mark: Mark) -> None:
        fault = (
            f"Sample {mark.position} of {self.name} is not the one that was read before the checkpoint, so the rest of "
            "this pass may repeat some samples and miss others. Likely causes: it shuffles with an unseeded generator "
            "of its own, it carries state from pass to pass, or its files have changed (or moved, if samples hold "
            "paths). Shuffle with the global generators, by set_epoch or with shuffle_buffer, and move other "
            "randomness into transform."
        )
        if mark.strict:
            raise ResumeError(f"Cannot resume. {fault} To go on all the same, pass on_data_change='warn'.")
        warnings.warn(fault, PartitionWarning, stacklevel=2)

    def _failure(self, error: Exception, place: str = "") -> StreamError:
        hint = _ONLY_THE_TRANSFORM if self._settings.max_bad_samples else ""
        return StreamError(f"Reading {self.name} failed with {type(error).__name__}{place}: {error}{hint}")


def _head(samples: Iterator[Sample], on_head: Callable[[str], None]) -> Iterator[Sample]:
    digests: list[str] = []
    for sample in islice(samples, _HEAD_SAMPLES):
        digests.append(sample_digest(sample))
        if len(digests) == _HEAD_SAMPLES:
            on_head(sample_digest(digests))
        yield sample
    if len(digests) < _HEAD_SAMPLES:
        on_head(sample_digest(digests))


def _first_digest(iterable: Iterable[Sample]) -> str | None:
    return next(map(sample_digest, islice(iterable, 1)), None)


def skip(samples: Iterator[object], count: int) -> bool:
    """Pass over samples, and return whether there were so many."""
    return not count or any(True for _ in islice(samples, count - 1, count))


def too_short(name: str, position: int) -> ResumeError:
    return ResumeError(
        f"Cannot resume at sample {position}: {name} ends before it, so it has changed. "
        "Restore it, or start from the weights alone."
    )


def empty_stream(pass_number: int) -> ValueError:
    return ValueError(f"The stream is empty in pass {pass_number}. {EMPTY_REMEDY}")
