"""A stream that every reader passes over. Each keeps its rank's slice of the steps that are its turn."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count
from typing import Any

from lightning_distpart.errors import RankMismatchError
from lightning_distpart.order.steps import Steps, evaluation_steps, share, training_steps
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import LazyLocation, ReadSettings, Services, Step
from lightning_distpart.runtime.fingerprint import is_readable
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.isolation import Isolation
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.pool import Call, Job, PendingCall
from lightning_distpart.sources.stream.assignment import whole_pass
from lightning_distpart.sources.stream.batching import BatchMaker
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reader import Reader, Stretch, cut, samples_of, size_of, unread_after
from lightning_distpart.sources.stream.reading import EMPTY_EPOCH, SAME_LENGTHS, UNEVEN_SINGLES, empty_stream
from lightning_distpart.sources.stream.records import samples_in

_UNREADABLE = (
    "The stream's samples hold objects that cannot be compared, so it would go unnoticed if readers got different "
    "ones, as from a stream that splits itself by rank. Yield plain values, tensors or arrays, or pass presplit=True."
)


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


class Slicer:
    """Lives in a worker. It cuts what its reader gives into steps, and makes this rank's batches of some."""

    def __init__(self, settings: ReadSettings, start: Position, job: Job) -> None:
        self._stream: PlainStream = job.data
        self._settings, self._layout = settings, settings.layout
        self._devices = settings.of_devices()
        numbers = () if settings.in_shared_batches else (0 if settings.endless else start.pass_number,)
        self._makers = [BatchMaker(job, own, numbers) for own in self._devices]
        self._full_slices = self._slices(self._layout.global_batch_size)
        # A short last step is sliced in another way, so no sample of a step is sure to be another rank's.
        drops_tail = settings.training and settings.drop_last and not (settings.pads or job.data.makes_batches)
        self._keeps_all = not (settings.endless or drops_tail)
        self._bucketing: Any = job.data.makes_batches and job.data.grouping
        """That of `Bucketed`, whose samples are whole batches here, and can be divided."""
        self._isolation, self._position = Isolation(), start
        self._digest: str | None = None
        self._held: list[Stretch] = []
        self._is_last_for_all = False
        self._begin(start)

    def __call__(self, steps: Sequence[Sequence[int] | None]) -> tuple[list[Batch], StepInfo]:
        """Make the last of these steps. In a mixture by sample, each says how many samples every device takes."""
        is_first = self._digest is None
        with self._isolation:
            for counts in steps[:-1]:
                self._step(counts, [])
            start, slices = self._position.count, self._full_slices
            before = start, self._digest
            if (counts := steps[-1]) is not None:
                bounds = list(accumulate(counts, initial=0))
                slices = [range(*bounds[own.layout.rank :][:2]) for own in self._devices]
            stretches = self._step(counts, slices)
        size = size_of(stretches)
        info = StepInfo(self._position, self._digest, before, size, is_last_for_all=self._is_last_for_all)
        if is_first and size:
            info.is_readable = is_readable(stretches[-1].samples[-1])
        if counts is None and size < self._layout.global_batch_size:
            stretches = self._short_step(stretches, info)
            slices = list(filter(None, self._slices(size_of(stretches)))) if size else []
        batches, numbers = [], range(start, start + info.size)
        for maker, rows in zip(self._makers, slices, strict=False):
            batch, ids = maker.batch(cut(stretches, rows.start, rows.stop), numbers[rows.start : rows.stop])
            batches.append(batch)
            info.ids.append(ids)
        return batches, info

    def _begin(self, start: Position) -> None:
        self._start, self._reader = start, Reader(self._stream, self._settings, start, start.shares[0])

    def _step(self, counts: Sequence[int] | None, own: list[range]) -> list[Stretch]:
        """Return the next step's samples over all ranks. Those that are not in ``own`` are only counted."""
        size = self._layout.global_batch_size if counts is None else sum(counts)
        # Evaluation looks ahead, so that a tail too small for all ranks can borrow from the step before.
        wanted = size if self._settings.training else size + self._layout.world_size
        stretches, done = self._held, size_of(self._held)
        if self._keeps_all and (own or not self._settings.training):
            own = [range(done, wanted)]
        for rows in own:
            stretches += self._draw(rows.start - done, keep=False) + self._draw(len(rows), keep=True)
            done = rows.stop
        stretches += self._draw(wanted - done, keep=False)
        if (left := size_of(stretches)) < wanted:
            size = self._tail_size(stretches)
        self._held = []
        if size < left:
            stretches, self._held = cut(stretches, 0, size), cut(stretches, size, left)
        if size:
            self._move_past(stretches[-1], size)
        return stretches

    def _draw(self, count: int, *, keep: bool) -> list[Stretch]:
        stretches = self._reader.draw(count, keep=keep)
        while self._settings.endless and (missing := count - size_of(stretches)):
            self._begin(whole_pass(self._stream, self._start.pass_number + 1, self._start.window))
            if not (more := self._reader.draw(missing, keep=keep)):
                raise empty_stream(self._start.pass_number)
            stretches += more
        return stretches

    def _move_past(self, last: Stretch, size: int) -> None:
        rest = last.rest()
        queue = unread_after(self._start.shares[0].queues[0], (last.source.number, [rest]))
        share = Share([queue], snapshot=last.source.shard.snapshot_before(rest.mark.position))
        self._digest = rest.mark.digest
        self._position = self._start._replace(shares=[share], count=self._position.count + size)

    def _slices(self, size: int) -> list[range]:
        if self._settings.training and size < self._layout.global_batch_size:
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
        settings, layout, left = self._settings, self._layout, size_of(stretches)
        is_all = not self._position.count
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


class SameSteps:
    """Checks that all workers of all ranks see the same stream."""

    def __init__(self, start: Position, settings: ReadSettings, services: Services) -> None:
        self.position = start
        """After the latest step."""
        self._digest: str | None = None
        self._rank, self._services = settings.layout.rank, services

    def hear(self, info: StepInfo) -> tuple[Any, ...]:
        """Compare a worker's step with the one before. Return what the ranks must have in common."""
        if info.before != (self.position.count, self._digest):
            raise mismatch(f"The workers of rank {self._rank}", info.position.count)
        if not (info.is_readable or self._services.team.is_alone):
            self._services.ledger.warn(_UNREADABLE, rank=self._rank, dropped=0)
        self.position, self._digest = info.position, info.digest
        return self.position.count, str(info.digest), info.dropped


def compare_ranks(notes: list[list[Any]]) -> None:
    """``notes`` has, for each rank, what `SameSteps.hear` has returned for each stream."""
    for rank, note in enumerate(notes):
        if note != notes[0]:
            raise mismatch(f"Ranks 0 and {rank}", min(note + notes[0])[0])


class WholeFeed:
    """Asks the workers for steps in turn.

    ``common_steps`` are those that every rank will ask for, where ranks stop at lengths of their own.
    """

    def __init__(
        self, stream: PlainStream, settings: ReadSettings, services: Services, start: Position, common_steps: float
    ) -> None:
        self._settings, self._services, self._common_steps = settings, services, common_steps
        self._start_slicer, self._same = partial(Slicer, settings, start), SameSteps(start, settings, services)
        self._asked, self._is_over = count(), False
        self._pending: deque[PendingCall] = deque()
        in_one_rank = 1 if settings.stands_for_real else len(settings.of_devices())
        if (readers := settings.layout.world_size // in_one_rank * settings.workers) > 1:
            work = "only its own share" if stream.grouping is None else "all of it to learn the lengths"
            line = f"Each of {readers} readers passes over the whole stream, and transforms {work}."
            services.ledger.say(f"{line} {stream.faster_form()}", rank=settings.layout.rank)

    def prefetch(self) -> None:
        workers, step = self._settings.workers, next(self._asked)
        call = Call(self._settings.job, self._start_slicer if step < workers else None, [None] * min(step + 1, workers))
        self._pending.append(self._services.pool.submit(step % workers, call))

    def take(self) -> Step | None:
        if self._is_over:
            return None
        team = self._services.team if self._common_steps > 0 else Team(1)
        self._common_steps -= 1
        (batches, info), notes = team.exchange(self._next_step)
        compare_ranks(notes)
        if info.size < self._settings.layout.global_batch_size or info.is_last_for_all:
            self._report_tail(info)
        parts = list(zip(batches, info.ids, strict=True))
        return Step(parts, LazyLocation(info.position.location)) if parts else None

    def _next_step(self) -> tuple[tuple[list[Batch], StepInfo], Any]:
        if not self._pending:
            self.prefetch()
        batches, info = self._services.pool.result(self._pending.popleft())
        return (batches, info), [self._same.hear(info)]

    def _report_tail(self, info: StepInfo) -> None:
        layout, ledger, size = self._settings.layout, self._services.ledger, info.position.count
        self._is_over = info.size < layout.world_size  # a rank without a batch asks no more, so none may wait for it
        if info.is_last_for_all:
            ledger.uneven = UNEVEN_SINGLES
        if info.dropped:
            line = layout.dropped_line(info.dropped, size + info.dropped)
            ledger.say(line, rank=layout.rank, dropped=info.dropped_samples)
        if self._settings.training and info.size:
            tail = replace(_training_steps(self._settings, info.size), size=size)
            if tail_line := tail.tail_line():
                ledger.say(tail_line, rank=layout.rank, repeated=tail.repeated)
        if not size:
            ledger.warn(EMPTY_EPOCH, rank=layout.rank, dropped=0)


def mismatch(readers: str, position: int) -> RankMismatchError:
    return RankMismatchError(
        f"{readers} read different streams, by sample {position}. Every reader must get the same samples in the same "
        "order. Shuffle with the global generators, by set_epoch or with shuffle_buffer; sort file lists; and move "
        "other randomness into transform. If the stream already splits itself by rank, pass presplit=True to Stream "
        f"or PartitionedDDPStrategy. {SAME_LENGTHS}"
    )
