"""Reading one pass over a stream or a shard, with all the checks that every reader needs."""

import copy
import logging
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, repeat
from typing import Any

from lightning_distpart.errors import PartitionWarning, ResumeError, StreamError
from lightning_distpart.order.buffer import shuffle_through_buffer
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.seeding import (
    GeneratorStates,
    generator_states,
    generators_unused_since,
    seed_generators,
    seeds_from_key,
    set_sample_key,
)
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import Mark, Snapshot, has_own_state, own_state, sample_digest
from lightning_distpart.sources.stream.order import ShardRef

EMPTY_REMEDY = "If it holds a generator or an open file that was used up, make that anew in each __iter__."
_FEWEST_BETWEEN_SNAPSHOTS, _MOST_BETWEEN_SNAPSHOTS = 16, 1024
_SNAPSHOT_LAG = 8
_log = logging.getLogger("lightning_distpart")

Record = tuple["ShardPass", int, int, Sample]
"""A sample after where it is from, its position there after rebalancing and shuffling, and its number in the order that
the user's code gave it. One flat tuple is quickest, and every reader of a plain stream makes one for every sample."""


class ShardPass:
    """One pass over the stream or a shard, rebalanced and shuffled: a function of the seed and ``ref``.

    It seeds the global generators, so it must be read through `isolated`.
    """

    def __init__(self, stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0) -> None:
        self.ref, self.place, self.name = ref, place, stream.name(ref.shard)
        self.head: str | None = None
        """The fingerprint of its first samples, if `read` was asked for that."""
        self._stream, self._key = stream, derive_key(settings.seed, "stream", ref.pass_number, ref.number)
        # A shuffle buffer and rebalancing hold samples that the stream's own state knows nothing of.
        self._is_direct = ref.buffer <= 1 and stream.options.rebalance is None
        self._uses_own_state = settings.training and self._is_direct and ref.shard is None
        self._layout = settings.layout
        self._snapshots: deque[Snapshot] = deque()
        self._seeded: GeneratorStates | None = None

    def read(
        self, start: int = 0, marks: Sequence[Mark] = (), snapshot: Snapshot | None = None, *, with_head: bool = False
    ) -> Iterator[Record]:
        """Return the samples from position ``start`` on. Those before it are checked against ``marks``."""
        marks = sorted({mark.position: mark for mark in marks if mark.position < start}.values())
        if snapshot is not None and self._uses_own_state and marks and snapshot.position <= marks[-1].position:
            if (records := self._from_snapshot(snapshot, marks[-1], start)) is not None:
                return records
            _log.warning("The stream's load_state_dict does not lead to the saved samples, so it is read again.")
        records = self._records(self._numbered(self._open(), 0), 0)
        if with_head:
            head = list(islice(records, 4))
            self.head = sample_digest([sample for *_, sample in head])
            records = chain(head, records)
        position = 0
        for mark in marks:
            if self._digest_after(records, mark.position - position, start) != mark.digest:
                self._report_difference(mark)
            position = mark.position + 1
        if not skip(records, start - position):
            raise too_short(self.name, start)
        return records

    def snapshot_before(self, position: int) -> Snapshot | None:
        """Return the latest state that is some way before this position, so that a resume has two samples to check."""
        snapshots = self._snapshots
        while len(snapshots) > 1 and snapshots[1].position + _SNAPSHOT_LAG <= position:
            snapshots.popleft()
        return snapshots[0] if snapshots else None

    def _open(self) -> Iterable[Sample]:
        if (load := self._stream.take_last_load()) is not None:
            _undo_if_lasting(self._stream.dataset, load)
        seed_generators(seeds_from_key(self._key))
        set_sample_key(None)
        self._snapshots.clear()
        self._seeded = generator_states() if self._uses_own_state else None
        try:
            return self._stream.open(self.ref.pass_number, self.ref.shard, self._key, self._layout)
        except Exception as error:
            raise self._failure(error) from error

    def _numbered(
        self, iterable: Iterable[Sample], first: int, samples: Iterator[Sample] | None = None
    ) -> Iterator[Record]:
        """Yield the user's samples as they come."""
        numbers = count(first)
        try:
            samples = iter(iterable) if samples is None else samples
        except Exception as error:
            raise self._failure(error) from error
        numbered = zip(repeat(self), count(first), numbers, samples, strict=False)
        try:
            holder = next(filter(has_own_state, (iterable, samples)), None) if self._uses_own_state else None
            yield from numbered if holder is None else self._with_snapshots(numbered, holder)
        except Exception as error:
            raise self._failure(error, f", at record {next(numbers) - 1}") from error

    def _of_stated_size(self, numbered: Iterator[Record], size: int) -> Iterator[Record]:
        given = 0
        for given, following in enumerate(islice(numbered, size), 1):  # noqa: B007 (it is read after the loop)
            yield following
        if given < size or skip(numbered, 1):
            raise StreamError(
                f"sizes gives {size} samples for {self.name}, but it holds {'fewer' if given < size else 'more'}. "
                'Pass sizes="count", or leave sizes out.'
            )

    def _records(self, numbered: Iterator[Record], first: int) -> Iterator[Record]:
        if (sizes := self._stream.sizes) is not None:
            numbered = self._of_stated_size(numbered, int(sizes[self.ref.shard]))
        if (rebalance := self._stream.options.rebalance) is not None:
            pairs = rebalance._apply((record[2:] for record in numbered), derive_key(self._key, "rebalance"))
            numbered = self._named_failures((self, number, number, sample) for number, sample in pairs)
        if self.ref.buffer > 1:
            numbered = shuffle_through_buffer(numbered, self.ref.buffer, derive_key(self._key, "buffer"))
        if self._is_direct:
            return numbered
        return ((self, position, number, sample) for position, (_, _, number, sample) in enumerate(numbered, first))

    def _named_failures(self, numbered: Iterator[Record]) -> Iterator[Record]:
        try:
            yield from numbered
        except StreamError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    def _with_snapshots(self, numbered: Iterator[Record], holder: object) -> Iterator[Record]:
        """Take the stream's state now and then: less often as the pass goes on, and less often if it is large.

        The state does not hold the global generators, so it is of no use once the stream has drawn from them.
        """
        while self._seeded is not None and generators_unused_since(self._seeded) and (taken := own_state(holder)):
            if (following := next(numbered, None)) is None:
                return
            (state, values), (_, position, _, sample) = taken, following
            self._snapshots.append(Snapshot(position, sample_digest(sample), state))
            yield following
            gap = max(min(position // 16, _MOST_BETWEEN_SNAPSHOTS), values, _FEWEST_BETWEEN_SNAPSHOTS)
            given = 0
            for given, following in enumerate(islice(numbered, gap), 1):  # noqa: B007 (it is read after the loop)
                yield following
            if given < gap:
                return
        yield from numbered

    def _from_snapshot(self, snapshot: Snapshot, mark: Mark, start: int) -> Iterator[Record] | None:
        """Load the stream's own state. Return None unless that leads to both of the samples that were saved."""
        iterable = self._open()
        holder: Any = None
        before = None
        try:
            samples = None if has_own_state(iterable) else iter(iterable)
            holder = iterable if samples is None else samples
            before = copy.deepcopy(holder.state_dict())
            holder.load_state_dict(copy.deepcopy(snapshot.state))
            records = self._records(self._numbered(iterable, snapshot.position, samples), snapshot.position)
            first = next(records)
            records = chain([first], records)
            first_fits = sample_digest(first[-1]) == snapshot.digest
            if first_fits and self._digest_after(records, mark.position - snapshot.position, start) == mark.digest:
                if not skip(records, start - mark.position - 1):
                    raise too_short(self.name, start)
                if snapshot.position and holder is self._stream.dataset:
                    self._stream.note_load(Snapshot(0, snapshot.digest, before))
                return records
        except Exception:  # reading from the start either works, or raises the error that matters
            pass
        if before is not None and has_own_state(iterable):
            holder.load_state_dict(before)
        return None

    def _digest_after(self, records: Iterator[Record], skipped: int, start: int) -> str:
        for *_, sample in islice(records, skipped, skipped + 1):
            return sample_digest(sample)
        raise too_short(self.name, start)

    def _report_difference(self, mark: Mark) -> None:
        fault = (
            f"Sample {mark.position} of {self.name} is not the one that was read before the checkpoint, so the rest of "
            "this pass would repeat some samples and miss others. Likely causes: its files have changed, it shuffles "
            "with an unseeded generator of its own, or it carries state from pass to pass. Shuffle with the global "
            "generators, by set_epoch or with shuffle_buffer, and move other randomness into transform."
        )
        if mark.strict:
            raise ResumeError(f"Cannot resume. {fault} To go on all the same, pass on_data_change='warn'.")
        warnings.warn(fault, PartitionWarning, stacklevel=2)

    def _failure(self, error: Exception, place: str = "") -> StreamError:
        return StreamError(f"Reading {self.name} failed with {type(error).__name__}{place}: {error}")


def _undo_if_lasting(dataset: Any, load: Snapshot) -> None:
    """Some streams begin every later pass at the state that was loaded, too. ``load.state`` is the one before it."""
    for sample in islice(copy.copy(dataset), 1):
        if sample_digest(sample) == load.digest:
            dataset.load_state_dict(load.state)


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
