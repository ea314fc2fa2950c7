"""One pass over a stream or a shard, as rows or batches.

The samples are transformed and measured, and cut into windows of a bounded number of tokens. Each window is arranged by
itself, so the groups are a function of the seed, the pass and the shard, as the samples are. All that assigns, shares
and resumes samples can therefore do the same with groups.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from lightning_distpart.errors import PartitionWarning, ResumeError, StreamError
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.ledger import log
from lightning_distpart.runtime.notes import Note, add_note
from lightning_distpart.runtime.own_generators import OwnGenerators
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.source import Sample, digest
from lightning_distpart.runtime.state import damaged
from lightning_distpart.runtime.tolerance import BadSample, Failure, Tolerance, too_many
from lightning_distpart.sources.stream.batching import sample_id, transform_a_copy, transform_failed
from lightning_distpart.sources.stream.grouping import Group, Grouping, Size, UnfitSample
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import Mark, Snapshot, sample_digest
from lightning_distpart.sources.stream.order import ShardRef
from lightning_distpart.sources.stream.reading import ShardPass, skip, too_short
from lightning_distpart.sources.stream.records import Run, part_of, records_of

VARYING_COUNT = (
    "With sizes, every pass must make the same number of them, so read must give a shard's samples in one order, and "
    "transform must give them the same lengths. Shuffle with shuffle_buffer, or leave sizes out."
)
_SEEDS_AT_ONCE = 512


class WindowStart(NamedTuple):
    """Where a window begins. Its groups' digests hold this, so that a resume need not transform what came before."""

    group: int = 0
    position: int = 0
    """Among the samples."""
    before: str = ""
    """The fingerprint of the raw sample before it."""

    @classmethod
    def in_digest(cls, text: str) -> "WindowStart":
        parts = text.split(":")
        if len(parts) != 4 or not (parts[0].isdecimal() and parts[1].isdecimal()):
            raise damaged(f"{text!r} does not say where a row or batch began")
        return cls(int(parts[0]), int(parts[1]), parts[2])

    def digest(self, of_contents: str) -> str:
        return f"{self.group}:{self.position}:{self.before}:{of_contents}"


@dataclass
class _Window:
    """Samples that are arranged together."""

    samples: list[Sample] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)
    """Of the samples that are left out under ``max_bad_samples``, by position."""
    first: str = ""
    last: str = ""
    """The fingerprints of its first and last raw samples. The shard's last window has no last."""
    stop: int = 0
    trace: Run = (0, (), 0, 0, None)
    """Of all its raw samples, with those that are left out."""


class GroupedPass:
    """Stands in for a `ShardPass`, and like it must be read through `isolated`. A position counts groups."""

    def __init__(self, stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0) -> None:
        assert stream.grouping is not None
        self.ref, self.place, self.name, self.length = ref, place, stream.name(ref.shard), 0
        self._stream, self._training, self._fewest_samples = stream, settings.training, 0
        self._grouping: Grouping = stream.grouping
        if stream.has_fixed_windows:  # a larger window takes the place of the buffer, which would change the count
            ref = ref._replace(buffer=0)
            self._fewest_samples = stream.options.shuffle_buffer // stream.open_at_once(
                stream.num_shards, training=True
            )
        self.samples = ShardPass(stream, settings, ref, place)
        self._origin = place if ref.shard is None else ref.number
        purpose = "train groups" if settings.training else "eval groups"
        self._key = derive_key(settings.seed, purpose, ref.pass_number, self._origin)
        self._starts: deque[WindowStart] = deque()
        self._tolerance = Tolerance(settings.max_bad_samples, settings.training, settings.job)

    def read(
        self,
        start: int = 0,
        marks: Sequence[Mark] = (),
        snapshot: Snapshot | None = None,
        *,
        on_head: Callable[[str], None] | None = None,
        lazy_head: bool = False,
    ) -> Iterator[Group]:
        """Return the groups from position ``start`` on, beginning to read at the last of the ``marks``."""
        mark = max((mark for mark in marks if mark.position < start), default=None)
        first = WindowStart() if mark is None else WindowStart.in_digest(mark.digest)
        before = [Mark(first.position - 1, first.before, mark.strict)] if mark and first.position else []
        groups = self._groups(first, self._windows(first.position, before, snapshot))
        position = first.group
        if mark is not None:
            found = next(islice(groups, max(mark.position - position, 0), None), None)
            if found is None or found.digest != mark.digest:
                self._report_difference(mark)
            position = mark.position + 1
        elif on_head is not None and (head := next(groups, None)) is not None:
            on_head(head.digest)
            groups = chain([head], groups)
        if not skip(groups, start - position):
            raise too_short(self.name, start)
        return groups

    def describe(self, position: int) -> str:
        return f"a {self._grouping.name} sample of {self.name}"

    def snapshot_before(self, position: int) -> Snapshot | None:
        while len(self._starts) > 1 and self._starts[1].group <= position:
            self._starts.popleft()
        start = self._starts[0].position
        return self.samples.snapshot_before(start - 1) if start else None

    def first_sizes(self) -> list[Size]:
        """Return what decides the number of groups in the first window."""
        return sorted(next(self._windows(0, [], None), _Window()).sizes)

    def _groups(self, start: WindowStart, windows: Iterator[_Window]) -> Iterator[Group]:
        counted = None if self._stream.sizes is None else int(self._stream.sizes[self.ref.shard])
        last: list[Group] = []  # held back, for the notes of a last window in which every sample is left out
        for window in windows:
            if not window.samples:
                self._report_alone(window, last)
                break
            yield from last
            self._starts.append(start)
            groups = self._arranged(window, start)
            start = WindowStart(start.group + len(groups), window.stop, window.last)
            if counted is not None and start.group > counted:
                break
            yield from groups[:-1]
            last = groups[-1:]
        self.length = start.group
        if counted not in (None, self.length):
            raise StreamError(
                f"{self._grouping.name} made {counted} rows or batches of {self.name} when it was counted, but makes "
                f"{'more' if self.length > (counted or 0) else 'fewer'} in pass {self.ref.pass_number}. {VARYING_COUNT}"
            )
        yield from last

    def _report_alone(self, window: _Window, last: list[Group]) -> None:
        if last:
            last[0].notes += tuple(window.notes)
        elif window.notes:
            log.warning(f"on_oversize='skip' leaves out all {len(window.notes)} samples of {self.name}.")

    def _arranged(self, window: _Window, start: WindowStart) -> list[Group]:
        sizes, ids = np.array(window.sizes, np.int64), [sample_id(self._origin, at) for at in window.positions]
        text = start.digest(sample_digest(f"{window.first} {window.last} {digest(sizes)}"))
        key = derive_key(self._key, "window", start.position) if self._training else None
        groups = []
        for members in self._grouping.arrange(sizes, key):
            places = [member[0] for member in members]
            samples, own_ids = [window.samples[place] for place in places], [ids[place] for place in places]
            trace = part_of(window.trace, (window.positions[place] - start.position for place in places))
            groups.append(Group(samples, members, own_ids, trace, text))
        groups[0].notes = tuple(window.notes)
        return groups

    def _windows(self, start: int, marks: list[Mark], snapshot: Snapshot | None) -> Iterator[_Window]:
        grouping, measured = self._grouping, self._measurer(start)
        window, tokens, is_last = _Window(), 0, False
        # The stream keeps generators of its own, or its draws would depend on which samples had been transformed.
        for position, raw in enumerate(isolated(self._raw(start, marks, snapshot)), start):
            # Fingerprints come first, because a transform may change a sample in place.
            window.first = window.first or sample_digest(raw)
            window.last = sample_digest(raw) if is_last else ""
            sample, size = measured(position, raw)
            if type(sample) is Failure:
                window.failures[position] = sample
            elif (note := grouping.skips(size)) is None:
                window.samples.append(sample)
                window.sizes.append(size)
                window.positions.append(position)
                tokens += max(grouping.tokens_of(size), 1)
            else:
                window.notes.append(note)
            window.stop = position + 1
            if len(window.failures) > self._tolerance.limit:  # a window of bad samples would never fill
                raise too_many(self._tolerance.limit, self._bad_samples(self._closed(window, start), start))
            if is_last:
                yield self._closed(window, start)
                window, tokens, start = _Window(), 0, window.stop
            is_full = type(sample) is not Failure and tokens >= grouping.window_tokens(size)
            is_last = is_full and len(window.samples) >= self._fewest_samples
        if window.first:
            yield self._closed(window, start)

    def _closed(self, window: _Window, start: int) -> _Window:
        window.trace = self.samples.trace(range(start, window.stop))
        for bad in self._bad_samples(window, start):  # not with a group, which may be left out at the epoch's end
            add_note(bad)
        return window

    def _bad_samples(self, window: _Window, start: int) -> list[BadSample]:
        if not window.failures:
            return []
        names = records_of(part_of(window.trace, (position - start for position in window.failures)))
        named = zip(map(self._tolerance.in_task, names), window.failures.values(), strict=True)
        return [BadSample(name, failure.text) for name, failure in named]

    def _raw(self, start: int, marks: list[Mark], snapshot: Snapshot | None) -> Iterator[Sample]:
        yield from self.samples.read(start, marks, snapshot)

    def _measurer(self, start: int) -> Callable[[int, Sample], tuple[Sample, Size]]:
        """Return a function that transforms and measures the samples from ``start`` on, one after another."""
        transform, grouping, first = self._stream.options.transform, self._grouping, None
        blocks = (np.arange(at, at + _SEEDS_AT_ONCE, dtype=np.int64) for at in count(start, _SEEDS_AT_ONCE))
        seeds = chain.from_iterable(stream_seeds(self._key, block).tolist() for block in blocks)
        held = OwnGenerators(transform)
        held.refresh()

        def measured(position: int, sample: Sample) -> tuple[Sample, Size]:
            nonlocal first
            if transform is not None:
                try:
                    sample = held.call(lambda raw: transform_a_copy(transform, raw), sample, next(seeds))
                except Exception as error:
                    if self._tolerance.limit:
                        return Failure(error), 0
                    raise transform_failed(self.samples.describe(position), error) from error
            try:
                result = grouping.measure(sample, first)
            except UnfitSample as fault:
                place = self.samples.describe(position)
                raise StreamError(f"{place[0].upper()}{place[1:]} {fault}") from fault.__cause__
            first = result if first is None else first
            return result

        return measured

    def _report_difference(self, mark: Mark) -> None:
        fault = (
            f"{self._grouping.name} does not get the samples from {self.name} that it got before the checkpoint, so "
            "the rest of this pass may repeat some and miss others. Likely causes: the files or the transform have "
            "changed, or the stream or the transform has an unseeded generator of its own. Use the global generators."
        )
        if mark.strict:
            raise ResumeError(f"Cannot resume. {fault} To go on all the same, pass on_data_change='warn'.")
        warnings.warn(fault, PartitionWarning, stacklevel=2)


AnyPass = ShardPass | GroupedPass


def open_pass(stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0) -> AnyPass:
    return (ShardPass if stream.grouping is None else GroupedPass)(stream, settings, ref, place)
