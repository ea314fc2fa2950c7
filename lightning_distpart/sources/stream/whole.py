"""A stream that every reader passes over, so that the global batches are the same on any layout.

A `Slicer` in each worker cuts the stream into steps, and keeps its rank's slice of those that are its turn. All ranks
see the stream end by themselves. They agree on each step only to compare what they have read, and to fail together.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from lightning_distpart.core.feeds import AgreeingFeed, LazyLocation, ReadSettings, Services, Step
from lightning_distpart.core.plan import Batch
from lightning_distpart.data.fingerprint import is_readable
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import RankMismatchError
from lightning_distpart.order.steps import Steps, evaluation_steps, share, training_steps
from lightning_distpart.seeding.isolation import Isolation
from lightning_distpart.sources.stream.assignment import whole_pass
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reader import Reader, Stretch, cut, samples_of, size_of, unread_after
from lightning_distpart.sources.stream.reading import EMPTY_EPOCH, SAME_LENGTHS, UNEVEN_SINGLES, empty_stream
from lightning_distpart.sources.windows import samples_in
from lightning_distpart.workers.pool import Call, Job, PendingCall


@dataclass
class StepInfo:
    """What a reader says of one step."""

    position: Position
    """After the step."""
    digest: str | None
    """The fingerprint of the last sample before that position."""
    before: tuple[int, str | None]
    """The samples behind the step before, which another worker gave, and the fingerprint of its last."""
    size: int
    """The step's samples over all ranks. A pass that does not run on has ended once it is 0."""
    ids: list[TracedIds] = field(default_factory=list)
    """Of each of this rank's batches: one, or one for each of its virtual devices."""
    dropped: int = 0
    dropped_samples: int = 0
    """The same, unless those were whole batches."""
    is_last_for_all: bool = False
    """Whether only some ranks have a batch in the next step, which could not be told beforehand."""
    is_readable: bool = True


@dataclass
class Slicer:
    """Lives in a worker. It cuts what its reader gives into steps, and makes this rank's batches of some."""

    settings: ReadSettings
    position: Position
    """After the latest step."""
    job: Job
    _digest: str | None = None
    _is_last_for_all = False

    def __post_init__(self) -> None:
        settings = self.settings
        stream = self._stream = self.job.data
        self._layout = settings.layout
        self._devices = settings.of_devices()
        # In a stream that runs on, an id is a running position, so the seeds need no number of the pass.
        pass_number = 0 if settings.endless else self.position.pass_number
        numbers = [] if settings.in_shared_batches else [pass_number]
        self._makers = [BatchMaker(self.job, own, numbers) for own in self._devices]
        self._full_slices = self._slices(self._layout.global_batch_size)
        # A short last step is sliced in another way, so no sample of a step is sure to be another rank's.
        drops_tail = settings.training and settings.drop_last and not (settings.pads or stream.makes_batches)
        self._keeps_all = not (settings.endless or drops_tail)
        self._bucketing: Any = stream.makes_batches and stream.grouping
        """That of `Bucketed`, whose samples are whole batches here, and can be divided."""
        self._isolation = Isolation()
        self._held: list[Stretch] = []
        """Samples that have been read beyond the latest step."""
        self._begin(self.position)

    def __call__(self, steps: Sequence[Sequence[int] | None]) -> tuple[list[Batch], StepInfo]:
        """Make the last of these steps. In a mixture by sample, each says how many samples every device takes."""
        is_first = self._digest is None
        with self._isolation:
            for counts in steps[:-1]:
                self._step(counts, [])
            start = self.position.count
            slices = self._full_slices
            before = start, self._digest
            if (counts := steps[-1]) is not None:
                bounds = list(accumulate(counts, initial=0))
                slices = [range(*bounds[own.layout.rank :][:2]) for own in self._devices]
            stretches = self._step(counts, slices)
        size = size_of(stretches)
        info = StepInfo(self.position, self._digest, before, size, is_last_for_all=self._is_last_for_all)
        if is_first and size:
            info.is_readable = is_readable(stretches[-1].samples[-1])
        if counts is None and size < self._layout.global_batch_size:
            stretches = self._short_step(stretches, info)
            slices = list(filter(None, self._slices(size_of(stretches)))) if size else []
        batches = []
        numbers = range(start, start + info.size)
        for maker, rows in zip(self._makers, slices, strict=False):
            batch, ids = maker.batch(cut(stretches, rows.start, rows.stop), numbers[rows.start : rows.stop])
            batches.append(batch)
            info.ids.append(ids)
        return batches, info

    def _begin(self, start: Position) -> None:
        self._start = start
        self._reader = Reader(self._stream, self.settings, start, start.shares[0])

    def _step(self, counts: Sequence[int] | None, own: list[range]) -> list[Stretch]:
        """Return the next step's samples over all ranks. Those that are not in ``own`` are only counted."""
        size = self._layout.global_batch_size if counts is None else sum(counts)
        # Evaluation looks ahead, so that a tail too small for all ranks can borrow from the step before.
        wanted = size if self.settings.training else size + self._layout.world_size
        stretches = self._held
        done = size_of(self._held)
        if self._keeps_all and (own or not self.settings.training):
            own = [range(done, wanted)]
        for rows in own:
            stretches += self._draw(rows.start - done, keep=False) + self._draw(len(rows), keep=True)
            done = rows.stop
        stretches += self._draw(wanted - done, keep=False)
        if (left := size_of(stretches)) < wanted:
            size = self._tail_size(stretches)
        self._held = []
        if size < left:
            self._held = cut(stretches, size, left)
            stretches = cut(stretches, 0, size)
        if size:
            self._move_past(stretches[-1], size)
        return stretches

    def _draw(self, count: int, *, keep: bool) -> list[Stretch]:
        """Read so many samples, going on into the next pass if the stream runs on."""
        stretches = self._reader.draw(count, keep=keep)
        while self.settings.endless and (missing := count - size_of(stretches)):
            self._begin(whole_pass(self._stream, self._start.pass_number + 1, self._start.window))
            if not (more := self._reader.draw(missing, keep=keep)):
                raise empty_stream(self._start.pass_number)
            stretches += more
        return stretches

    def _move_past(self, last: Stretch, size: int) -> None:
        """Note the position after a step of this size, which ends with ``last``."""
        rest = last.rest()
        queue = unread_after(self._start.shares[0].queues[0], (last.source.number, [rest]))
        share = Share([queue], snapshot=last.source.shard.snapshot_before(rest.mark.position))
        self._digest = rest.mark.digest
        self.position = self._start._replace(shares=[share], count=self.position.count + size)

    def _slices(self, size: int) -> list[range]:
        """Return the rows that each of this rank's devices takes of a step of this size."""
        if self.settings.training:
            return [_training_steps(own, size).positions(0) for own in self._devices]
        return [share(own.layout, 0, size) for own in self._devices]

    def _short_step(self, stretches: list[Stretch], info: StepInfo) -> list[Stretch]:
        """Note what the pass leaves out at its end, or divide its last batches so that every rank has one."""
        if not info.size:
            info.dropped = size_of(self._held)
            info.dropped_samples = samples_in(samples_of(self._held)) if self._bucketing else info.dropped
        elif self._bucketing:
            samples = self._bucketing.divided(samples_of(stretches), self._layout.world_size)
            info.size = len(samples)
            return [Stretch(stretches[-1].source, range(len(samples)), samples)]
        return stretches

    def _tail_size(self, stretches: list[Stretch]) -> int:
        """Return how many of a pass's last samples make the next step."""
        settings = self.settings
        layout = self._layout
        left = size_of(stretches)
        is_all = not self.position.count
        if is_all and not settings.may_be_empty:
            if not left:
                raise empty_stream(self._start.pass_number)
            if settings.training and settings.drop_last:
                raise layout.too_few_for_a_batch(left)
        if settings.training:
            return left if _training_steps(settings, left) else 0
        samples = samples_in(samples_of(stretches)) if self._bucketing else left
        if is_all and 0 < samples < layout.world_size and not settings.idle_ranks:
            raise replace(layout, unit=layout.counted).too_few_to_evaluate(samples)
        if self._bucketing and left > layout.world_size:
            size = self._bucketing.first_of_last_steps(samples_of(stretches), layout.world_size)
            self._is_last_for_all = size is None
            return size or layout.world_size
        return evaluation_steps(replace(layout, rank=0), left).position_after(1)


def _training_steps(settings: ReadSettings, size: int) -> Steps:
    return training_steps(settings.layout, size, drop_last=settings.drop_last, pad=settings.pads)


@dataclass
class SameSteps:
    """Checks that all workers of all ranks see the same stream."""

    position: Position
    """After the latest step."""
    settings: ReadSettings
    services: Services
    _digest: str | None = None

    def hear(self, info: StepInfo) -> tuple[Any, ...]:
        """Compare a worker's step with the one before. Return what the ranks must have in common."""
        if info.before != (self.position.count, self._digest):
            raise mismatch(f"The workers of rank {self.settings.layout.rank}", info.position.count)
        if not (info.is_readable or self.services.team.is_alone):
            self.services.ledger.warn(
                "The stream's samples hold objects that cannot be compared, so it would go unnoticed if readers got "
                "different ones, as from a stream that splits itself by rank. Yield plain values, tensors or arrays, "
                "or pass presplit=True."
            )
        self.position = info.position
        self._digest = info.digest
        return self.position.count, str(info.digest), info.dropped


def compare_ranks(notes: list[list[Any]]) -> None:
    """``notes`` has, for each rank, what `SameSteps.hear` has returned for each stream."""
    for rank, note in enumerate(notes):
        if note != notes[0]:
            raise mismatch(f"Ranks 0 and {rank}", min(note + notes[0])[0])


@dataclass(eq=False)
class WholeFeed(AgreeingFeed):
    """Asks the workers for steps in turn."""

    settings: ReadSettings
    services: Services
    start: Position
    common_steps: float
    """Those that every rank has yet to ask for, where ranks stop at lengths of their own."""
    _asked = 0
    _is_over = False

    def __post_init__(self) -> None:
        self._same = SameSteps(self.start, self.settings, self.services)
        self._pending: deque[PendingCall] = deque()

    def prefetch(self) -> None:
        workers = self.settings.workers
        step = self._asked
        self._asked += 1
        start = partial(Slicer, self.settings, self.start) if step < workers else None
        call = Call(self.settings.job, start, [None] * min(step + 1, workers))
        self._pending.append(self.services.pool.submit(step % workers, call))

    def _start_step(self) -> Callable[[], Any] | None:
        if self._is_over:
            return None
        team = self.services.team if self.common_steps > 0 else Team(1)
        self.common_steps -= 1
        return team.start_exchange(self._next_step)

    def _finish_step(self, started: Callable[[], Any] | None) -> Step | None:
        if started is None:
            return None
        (batches, info), notes = started()
        compare_ranks(notes)
        if info.size < self.settings.layout.global_batch_size or info.is_last_for_all:
            self._report_tail(info)
        parts = list(zip(batches, info.ids, strict=True))
        return Step(parts, LazyLocation(info.position.location)) if parts else None

    def _next_step(self) -> tuple[tuple[list[Batch], StepInfo], Any]:
        if not self._pending:
            self.prefetch()
        batches, info = self.services.pool.result(self._pending.popleft())
        return (batches, info), [self._same.hear(info)]

    def _report_tail(self, info: StepInfo) -> None:
        ledger = self.services.ledger
        # A rank without a batch asks no more, so none may wait for it.
        self._is_over = info.size < self.settings.layout.world_size
        if info.is_last_for_all:
            ledger.uneven = UNEVEN_SINGLES
        if self.settings.training:
            tail = _training_steps(self.settings, info.size or info.dropped)
            if line := replace(tail, size=info.position.count + info.dropped).tail_line():
                ledger.say(line, dropped=info.dropped_samples, repeated=tail.repeated)
        if not info.position.count:
            ledger.warn(EMPTY_EPOCH)


def mismatch(readers: str, position: int) -> RankMismatchError:
    return RankMismatchError(
        f"{readers} read different streams, by sample {position}. Every reader must get the same samples in the same "
        "order. Shuffle with the global generators, by set_epoch or with shuffle_buffer; sort file lists; and move "
        "other randomness into transform. If the stream already splits itself by rank, pass presplit=True to Stream "
        f"or PartitionedDDPStrategy. {SAME_LENGTHS}"
    )
