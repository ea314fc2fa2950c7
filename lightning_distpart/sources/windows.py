"""One pass over a stream or a shard as rows or batches, for `Packed` and `Bucketed`.

The samples are transformed and measured, and cut into windows of a bounded number of tokens. Each window is arranged by
itself, so the groups are a function of the seed, the pass and the shard, as the samples are. All that assigns, shares
and resumes samples can therefore do the same with groups.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, NamedTuple, cast

import numpy as np

from lightning_distpart.errors import StreamError
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.ledger import log
from lightning_distpart.runtime.own_generators import OwnGenerators
from lightning_distpart.runtime.pool import Note, add_note
from lightning_distpart.runtime.seeding import stream_seeds
from lightning_distpart.runtime.source import Sample, digest
from lightning_distpart.runtime.state import damaged
from lightning_distpart.runtime.tolerance import BadSample, Failure, Tolerance, too_many
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.kinds import Grouping, PlainStream
from lightning_distpart.sources.stream.reading import Mark, ShardPass, ShardRef, pass_over, sample_digest
from lightning_distpart.sources.stream.records import POSITION_BITS, Group, RowTrace, Run, Trace, part_of, records_of
from lightning_distpart.sources.stream.substitutes import transform_a_copy, transform_failed

_VARYING_COUNT = (
    "With sizes, every pass must make the same number of them, so read must give a shard's samples in one order, and "
    "transform must give them the same lengths. Shuffle with shuffle_buffer, or leave sizes out."
)
_SEEDS_AT_ONCE = 512
_READ_AT_ONCE = 32  # few, since each open shard holds so many beyond its window


Member = tuple[int, ...]
"""As in `Group.members`."""
Size = int | tuple[int, int]


class UnfitSample(Exception):
    """What is wrong with a sample, as a sentence without its subject. The caller knows which sample it is."""


class WindowGrouping(Grouping):
    """Measures samples, and arranges a window of them into groups."""

    @abstractmethod
    def window_tokens(self, size: Size, groups: int) -> int:
        """Return how many tokens of samples like this to gather for so many groups, or with 0 for the usual number."""

    @abstractmethod
    def measure(self, sample: Sample, first: tuple[Any, Size] | None) -> tuple[Sample, Size]:
        """Return what to keep of a sample, and its size, or raise `UnfitSample`. ``first`` is an earlier result."""

    @abstractmethod
    def arrange(self, sizes: Ints, key: int | None) -> list[list[Member]]:
        """Return the groups, shuffled by ``key``. Their number must depend on nothing but the sorted sizes."""

    def tokens_of(self, size: Size) -> int:
        return sum(size) if isinstance(size, tuple) else size

    def skips(self, size: Size) -> Note | None:
        """Return a note if a sample of this size is to be left out."""
        return None

    def open(
        self, stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int, window: int
    ) -> "GroupedPass":
        return GroupedPass(stream, settings, ref, place, window)

    def require_steady_count(self, stream: PlainStream, settings: ReadSettings, shard: int) -> None:
        """Try one window in two passes now. Otherwise a count that varies would show only at the end of some shard."""
        passes = [
            GroupedPass(stream, replace(settings, training=bool(number)), ShardRef(shard, number, shard, 0))
            for number in (0, 1)
        ]
        first, second = isolated(map(GroupedPass.first_sizes, passes))
        if first != second:
            raise StreamError(f"The rows or batches of {stream.name(shard)} differ from pass to pass. {_VARYING_COUNT}")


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
    """Wraps a `ShardPass`, and is read in its place. A position counts groups."""

    burst = 8
    """Few, or a reader would hold the next window long before it has used this one."""

    def __init__(
        self, stream: PlainStream, settings: ReadSettings, ref: ShardRef, place: int = 0, window: int = 0
    ) -> None:
        self._stream, self._training, self._window = stream, settings.training, window
        self._grouping = cast(WindowGrouping, stream.grouping)
        self._fewest_samples = 0
        if stream.has_fixed_windows:  # a larger window takes the place of the buffer, which would change the count
            ref = ref._replace(buffer=0)
            self._fewest_samples = stream.options.shuffle_buffer // stream.open_at_once(stream.num_shards)
        self.raw = ShardPass(stream, settings, ref, place)
        self.head: list[str] = []
        """The fingerprint of its first window, once that has been read."""
        origin = place % settings.layout.world_size if ref.shard is None else ref.number
        self._key = derive_key(
            settings.seed, "train groups" if settings.training else "eval groups", ref.pass_number, origin
        )
        self._starts: deque[WindowStart] = deque()
        self._tolerance = Tolerance(settings.max_bad_samples, settings.training, settings.job)

    def read(self, start: int = 0, mark: Mark | None = None, snapshot: Snapshot | None = None) -> Iterator[Group]:
        """Return the groups from position ``start`` on. It begins to transform at the window of the marked one."""
        first = WindowStart() if mark is None else WindowStart.in_digest(mark.digest)
        before = Mark(first.position - 1, first.before, mark.strict) if mark and first.position else None
        groups = self._groups(first, self._windows(first.position, before, snapshot))
        fault = (
            f"{self._grouping.name} does not get the samples from {self.raw.name} that it got before the checkpoint, "
            "so the rest of this pass may repeat some and miss others. Likely causes: the files or the transform have "
            "changed, or the stream or the transform has an unseeded generator of its own. Use the global generators."
        )
        pass_over(groups, first.group, start, mark, self.raw.name, fault)
        return groups

    def safe_to_hold(self, groups: Iterator[Group]) -> Iterator[Group]:
        return groups

    def trace(self, positions: Sequence[int], groups: list[Group]) -> Trace:
        return [group.trace if self._grouping.makes_batches else RowTrace(group.trace) for group in groups]

    def describe(self, position: int) -> str:
        return f"a {self._grouping.name} sample of {self.raw.name}"

    def snapshot_before(self, position: int) -> Snapshot | None:
        while len(self._starts) > 1 and self._starts[1].group <= position:
            self._starts.popleft()
        start = self._starts[0].position
        return self.raw.snapshot_before(start - 1) if start else None

    def first_sizes(self) -> list[Size]:
        """Return what decides the number of groups in the first window."""
        return sorted(next(self._windows(0, None, None), _Window()).sizes)

    def _groups(self, start: WindowStart, windows: Iterator[_Window]) -> Iterator[Group]:
        counted = None if self._stream.sizes is None else int(self._stream.sizes[self.raw.ref.shard])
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
        if counted not in (None, start.group):
            raise StreamError(
                f"{self._grouping.name} made {counted} rows or batches of {self.raw.name} when it was counted, but "
                f"makes {'more' if start.group > (counted or 0) else 'fewer'} in pass {self.raw.ref.pass_number}. "
                f"{_VARYING_COUNT}"
            )
        yield from last

    def _report_alone(self, window: _Window, last: list[Group]) -> None:
        if last:
            last[0].notes += tuple(window.notes)
        elif window.notes:
            log.warning(f"on_oversize='skip' leaves out all {len(window.notes)} samples of {self.raw.name}.")

    def _arranged(self, window: _Window, start: WindowStart) -> list[Group]:
        sizes, ids = (
            np.array(window.sizes, np.int64),
            [self.raw.origin << POSITION_BITS | at for at in window.positions],
        )
        text = start.digest(sample_digest(f"{window.first} {window.last} {digest(sizes)}"))
        self.head = self.head or [text]
        key = derive_key(self._key, "window", start.position) if self._training else None
        groups = []
        for members in self._grouping.arrange(sizes, key):
            places = [member[0] for member in members]
            samples, own_ids = [window.samples[place] for place in places], [ids[place] for place in places]
            trace = part_of(window.trace, (window.positions[place] - start.position for place in places))
            groups.append(Group(samples, members, own_ids, trace, text))
        groups[0].notes = tuple(window.notes)
        return groups

    def _windows(self, start: int, mark: Mark | None, snapshot: Snapshot | None) -> Iterator[_Window]:
        grouping, measured = self._grouping, self._measurer(start)
        window, tokens, is_last = _Window(), 0, False
        # The stream keeps generators of its own, or its draws would depend on which samples had been transformed.
        for position, raw in enumerate(isolated(self._raw(start, mark, snapshot), at_once=_READ_AT_ONCE), start):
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
            is_full = type(sample) is not Failure and tokens >= grouping.window_tokens(size, self._window)
            is_last = is_full and len(window.samples) >= self._fewest_samples
        if window.first:
            yield self._closed(window, start)

    def _closed(self, window: _Window, start: int) -> _Window:
        (window.trace,) = self.raw.trace(range(start, window.stop))  # type: ignore[assignment]
        for bad in self._bad_samples(window, start):  # not with a group, which may be left out at the epoch's end
            add_note(bad)
        return window

    def _bad_samples(self, window: _Window, start: int) -> list[BadSample]:
        if not window.failures:
            return []
        names = records_of(part_of(window.trace, (position - start for position in window.failures)))
        named = zip(map(self._tolerance.in_task, names), window.failures.values(), strict=True)
        return [BadSample(name, failure.text) for name, failure in named]

    def _raw(self, start: int, mark: Mark | None, snapshot: Snapshot | None) -> Iterator[Sample]:
        yield from self.raw.safe_to_hold(self.raw.read(start, mark, snapshot))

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
                    raise transform_failed(self.raw.describe(position), error) from error
            try:
                result = grouping.measure(sample, first)
            except UnfitSample as fault:
                place = self.raw.describe(position)
                raise StreamError(f"{place[0].upper()}{place[1:]} {fault}") from fault.__cause__
            first = result if first is None else first
            return result

        return measured
