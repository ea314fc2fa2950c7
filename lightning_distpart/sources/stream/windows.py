"""One pass over a stream or a shard as rows or batches, for `Packed` and `Bucketed`.

The samples are transformed and measured, and cut into windows of a bounded number of tokens. Each window is arranged by
itself, so the groups are a function of the seed, the pass and the shard, as the samples are. All that assigns, shares
and resumes samples can therefore do the same with groups.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

from lightning_distpart.core.feeds import ReadSettings
from lightning_distpart.core.state import damaged
from lightning_distpart.data import Sample
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.errors import StreamError, log
from lightning_distpart.order.keys import derive_key, int_array, int_range
from lightning_distpart.seeding.generators import stream_seeds
from lightning_distpart.seeding.isolation import isolated
from lightning_distpart.seeding.own_generators import OwnGenerators
from lightning_distpart.sources.libraries.digests import sample_digest
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.kinds import StreamKind
from lightning_distpart.sources.stream.reading import (
    POSITION_BITS,
    Mark,
    SampleName,
    ShardPass,
    ShardRef,
)
from lightning_distpart.sources.stream.substitutes import transform_a_copy, transform_failed
from lightning_distpart.sources.windows import Group, Size, UnfitSample, WindowGrouping
from lightning_distpart.workers.pool import Note, add_note
from lightning_distpart.workers.tolerance import BadSample, Failure, too_many

_VARYING_COUNT = (
    "With sizes, read must give a shard's samples in one order, and transform must give them the same lengths. "
    "Shuffle with shuffle_buffer, or leave sizes out."
)
_COLONS = 3  # in the digest of a window that carries nothing in, and leaves no group out
_SEEDS_AT_ONCE = 512
_READ_AT_ONCE = 32  # few, since each open shard holds so many beyond its window


class WindowStart(NamedTuple):
    """Where a window begins. Its groups' digests hold this, so that a resume need not transform what came before."""

    group: int = 0
    position: int = 0
    """Among the samples."""
    before: str = ""
    """The fingerprint of the raw sample before it."""
    carried: int = 0
    """The tokens of that sample with which it begins."""

    @classmethod
    def in_digest(cls, text: str) -> "WindowStart":
        try:
            group, position, before, _, *carried = text.split(":")
            return cls(int(group), int(position), before, *map(int, carried[:1]))
        except ValueError:
            raise damaged(f"{text!r} does not say where a row or batch began") from None


class _Window:
    """Samples that are arranged together."""

    tokens = 0
    first = ""
    """The fingerprint of its first raw sample."""
    last = ""
    """That of its last, unless the shard ends before the window is full."""
    stop = 0
    carried = 0
    """The tokens of its last sample that it leaves to the next."""

    def __init__(self) -> None:
        self.rows: list[tuple[Sample, int, SampleName]] = []
        """Each sample with its id and its name."""
        self.sizes: list[Size] = []
        self.notes: list[Note] = []
        self.bad: list[BadSample] = []
        """Those that are left out under ``max_bad_samples``."""

    def add(self, row: tuple[Sample, int, SampleName], size: Size, tokens: int) -> None:
        self.rows.append(row)
        self.sizes.append(size)
        self.tokens += max(tokens, 1)


class GroupedPass(ShardPass):
    """A pass whose positions count groups. Its ``head`` ends with the fingerprint of its first window."""

    burst = 8
    """Few, or a reader would hold the next window long before it has used this one."""
    _fewest_samples = 0

    def __post_init__(self) -> None:
        stream = self.stream
        settings = self.settings
        ref = self.ref
        self._grouping: WindowGrouping = stream.grouping  # type: ignore[assignment]
        if stream.has_fixed_windows:  # a larger window takes the place of the buffer, which would change the count
            self.ref = ref._replace(buffer=0)
            self._fewest_samples = stream.buffer_of_a_shard(stream.num_shards)
        super().__post_init__()
        origin = self.place % settings.layout.world_size if ref.shard is None else ref.number
        purpose = "train groups" if settings.training else "eval groups"
        self._key_of_groups = derive_key(settings.seed, purpose, ref.pass_number, origin)
        self._starts: deque[WindowStart] = deque()

    def read(self, start: int = 0, mark: Mark | None = None, snapshot: Snapshot | None = None) -> Iterator[Group]:
        """Return the groups from position ``start`` on. It begins to transform at the window of the marked one."""
        first = WindowStart.in_digest(mark.digest) if mark else WindowStart()
        if first.carried:  # the groups' own mark covers that sample
            windows = self._windows(first.position - 1, None, None, first.carried)
        else:
            before = Mark(first.position - 1, first.before, mark.strict) if mark and first.position else None
            windows = self._windows(first.position, before, snapshot)
        # Earlier releases left no group out. A window that has lost any says so in its digest.
        groups = self._groups(first, windows, keeps_all=mark is not None and mark.digest.count(":") == _COLONS)
        return self._passed_over(groups, first.group, start, mark)

    def safe_to_hold(self, groups: Iterator[Group]) -> Iterator[Group]:
        return groups

    def names(self, positions: Sequence[int], groups: Any = None) -> list[Any]:
        """Return a name for each sample of whole batches, or a list of names for each row."""
        traces = [group.trace for group in groups]
        return list(chain(*traces)) if self.stream.makes_batches else traces

    def describe(self, name: object) -> str:
        return f"a row or batch of {self.name}"

    def snapshot_before(self, position: int) -> Snapshot | None:
        starts = self._starts
        while len(starts) > 1 and starts[1].group <= position:
            starts.popleft()
        return super().snapshot_before(starts[0].position - 1)

    def first_sizes(self) -> list[Size]:
        """Return what decides the number of groups in the first window."""
        return sorted(next(self._windows(0, None, None)).sizes)

    def _groups(self, start: WindowStart, windows: Iterator[_Window], *, keeps_all: bool) -> Iterator[Group]:
        sizes = self.stream.sizes
        counted = math.inf if sizes is None else sizes[self.ref.shard]
        last: list[Group] = []  # held back, for the notes of a last window in which every sample is left out
        for window in windows:
            if not window.rows:
                if last:
                    last[0].notes += tuple(window.notes)
                elif window.notes:
                    log.warning(f"on_oversize='skip' leaves out all samples of {self.name}.")
                break
            yield from last
            self._starts.append(start)
            groups = self._groups_of(window, start, keeps_all=keeps_all)
            keeps_all = False
            start = WindowStart(start.group + len(groups), window.stop, window.last, window.carried)
            if start.group > counted:
                break
            yield from groups[:-1]
            last = groups[-1:]
        if counted not in (math.inf, start.group):
            raise StreamError(
                f"{self.name} made {counted} rows or batches when it was counted, but makes another number now. "
                + _VARYING_COUNT
            )
        yield from last

    def _groups_of(self, window: _Window, start: WindowStart, *, keeps_all: bool) -> list[Group]:
        training = self.settings.training
        sizes = int_array(window.sizes)
        sizes[-1] -= window.carried
        contents = sample_digest(f"{window.first} {window.last} {digest(sizes)}")
        text = f"{start.group}:{start.position}:{start.before}:{contents}"
        key = derive_key(self._key_of_groups, "window", start.position) if training else None
        groups = []
        for members in self._grouping.arrange(sizes, key):
            samples, ids, names = map(list, zip(*(window.rows[member[0]] for member in members), strict=True))
            groups.append(Group(samples, members, ids, names, text))
        kept = groups
        if training and not (keeps_all or self.stream.has_fixed_windows):
            kept = list(filter(self._grouping.is_of_use, groups)) or groups[:1]
        if start.carried or len(kept) < len(groups):
            for group in kept:
                group.digest += f":{start.carried}"
        if not start.group:
            self.head.append(text)
        kept[0].notes = tuple(window.notes)
        return kept

    def _windows(self, start: int, mark: Mark | None, snapshot: Snapshot | None, carried: int = 0) -> Iterator[_Window]:
        """Yield the windows from a sample on. A window takes one more sample once it is full. The last may be empty."""
        grouping = self._grouping
        transform = self.stream.transform
        generators = OwnGenerators(transform)
        generators.refresh()
        blocks = (at + int_range(_SEEDS_AT_ONCE) for at in count(start, _SEEDS_AT_ONCE))
        seeds = chain.from_iterable(stream_seeds(self._key_of_groups, block).tolist() for block in blocks)
        window = _Window()
        is_full = False
        first = None
        # The stream keeps generators of its own, or its draws would depend on which samples had been transformed.
        samples = isolated(self._samples(start, mark, snapshot), at_once=_READ_AT_ONCE)
        for position, sample in enumerate(samples, start):
            (name,) = super().names([position])
            # Fingerprints come first, because a transform may change a sample in place.
            window.first = window.first or sample_digest(sample)
            window.last = sample_digest(sample) if is_full else ""
            window.stop = position + 1
            size = None
            try:
                if transform is not None:
                    sample = generators.call(partial(transform_a_copy, transform), sample, next(seeds))
            except Exception as error:
                self._leave_out(window, name, error)
            else:
                try:
                    sample, size = grouping.measure(sample, first)
                except UnfitSample as fault:
                    raise StreamError(f"Record {name[1]} of {self.name} {fault}") from fault.__cause__
                first = first or (sample, size)
                if carried and position == start:
                    sample = grouping.tail(sample, carried)
                    size = carried
                if note := grouping.skips(size):
                    window.notes.append(note)
                else:
                    window.add((sample, self.origin << POSITION_BITS | position, name), size, grouping.tokens_of(size))
            if is_full and (rest := grouping.overhang(window.tokens, size)) is not None:
                window.carried = rest
                yield window
                ended = window
                window = _Window()
                if rest:
                    window.first = ended.last
                    window.stop = ended.stop
                    window.add((grouping.tail(sample, rest), *ended.rows[-1][1:]), rest, rest)
            has_enough = size is not None and window.tokens >= grouping.window_tokens(size, self.window)
            is_full = has_enough and len(window.rows) >= self._fewest_samples
        yield window

    def _samples(self, *place: Any) -> Iterator[Sample]:
        """It is a generator, so that the shard is opened inside its isolation."""
        yield from super().safe_to_hold(super().read(*place))

    def _leave_out(self, window: _Window, name: SampleName, error: Exception) -> None:
        limit = self.settings.max_bad_samples
        if not limit:
            raise transform_failed(super().describe(name), error) from error
        task = self.settings.job
        bad = BadSample(name if task is None else (task, name), Failure(error).text)
        add_note(bad)  # not with a group, which may be left out at the epoch's end
        window.bad.append(bad)
        if len(window.bad) > limit:  # a window of bad samples would never fill
            raise too_many(limit, window.bad) from None


def require_steady_count(stream: StreamKind, settings: ReadSettings, shard: int) -> None:
    """Try one window in two passes now. Otherwise a count that varies would show only at the end of some shard."""
    first, second = isolated(
        GroupedPass(stream, replace(settings, training=bool(number)), ShardRef(shard, number, shard)).first_sizes()
        for number in (0, 1)
    )
    if first != second:
        raise StreamError(f"The rows or batches of {stream.name(shard)} differ from pass to pass. {_VARYING_COUNT}")


def pass_class(stream: StreamKind) -> type[ShardPass]:
    return GroupedPass if stream.grouping else ShardPass
