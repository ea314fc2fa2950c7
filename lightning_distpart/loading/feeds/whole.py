"""A stream that every reader passes over. Each keeps its slice of its own steps."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

from lightning_distpart.errors import RankMismatchError, ResumeError
from lightning_distpart.loading.feeds.base import Services, Setting, Step
from lightning_distpart.loading.feeds.raw import Finisher, isolated, samples_of, skip
from lightning_distpart.order.steps import Layout, evaluation_steps, share
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.state import read_count
from lightning_distpart.runtime.workers import Call, Job, Ticket
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.sources.stream import Stream

SAME_STREAM_REMEDY = (
    "Every reader must get the same samples in the same order. Shuffle with the global generators, by set_epoch or "
    "with shuffle_buffer; sort file lists; and move other randomness into transform. If the stream already splits "
    "itself by rank, pass presplit=True to Stream or PartitionedDDPStrategy."
)
EMPTY_REMEDY = "If it holds a generator or an open file that was used up, make that anew in each __iter__."


class Place(NamedTuple):
    pass_number: int
    offset: int
    """The samples behind it in this pass."""
    position: int
    """The same, and those of earlier passes where passes run on into each other."""

    @classmethod
    def of(cls, location: Mapping[str, Any] | None, first_pass: int) -> "Place":
        if location is None:
            return cls(first_pass, 0, 0)
        return cls(*(read_count(location, name) for name in ("pass", "offset", "position")))

    def location(self) -> dict[str, Any]:
        return {"pass": self.pass_number, "offset": self.offset, "position": self.position}


@dataclass
class Cut:
    """What a reader says of one step."""

    place: Place
    positions: Sequence[int] = ()
    mark: bytes | None = None
    """A fingerprint of the step, for comparing readers."""
    mark_before: bytes | None = None
    size: int = 0
    """The step's samples over all ranks. None are left once it is 0."""
    dropped: int = 0


class WholeReader:
    def __init__(self, setting: Setting, start: Place, lane: int, compared: bool, job: Job) -> None:
        self._stream: Stream = job.source
        self._setting, self._place, self._lane, self._compared = setting, start, lane, compared
        self._finisher, self._dropped = Finisher(job, setting), 0
        self._key = self._finisher.key(0 if setting.endless else start.pass_number)
        self._answers = isolated(self._own_steps(), samples_in_each=setting.layout.batch_size)

    def __call__(self, _: None) -> tuple[Any, Cut]:
        samples, cut = next(self._answers, None) or ([], Cut(self._place, dropped=self._dropped))
        if not samples:
            return None, cut
        samples = self._finisher.transformed(samples, cut.positions, self._key)
        return self._finisher.collated(samples, cut.positions, self._key), cut

    def _own_steps(self) -> Iterator[tuple[list[Any], Cut]]:
        setting, mark_before = self._setting, None
        for step, samples in enumerate(self._steps()):
            turn = (step - self._lane) % setting.lanes
            mark = fingerprint((samples[0], samples[-1])) if self._compared and turn in (0, setting.lanes - 1) else None
            if turn == 0:
                first, mine = self._place.position - len(samples), _my_share(setting, len(samples))
                positions = range(first + mine.start, first + mine.stop)
                yield samples[mine.start : mine.stop], Cut(self._place, positions, mark, mark_before, len(samples))
            mark_before = mark

    def _steps(self) -> Iterator[list[Any]]:
        """Yield each step's samples over all ranks, and keep ``_place`` just behind it."""
        setting, layout = self._setting, self._setting.layout
        size, samples = layout.global_batch_size, self._open()
        if not skip(samples, self._place.offset):
            raise ResumeError(
                f"Cannot resume at sample {self._place.offset}: the stream ends before it, so it has changed. "
                "Restore it, or start from the weights alone."
            )
        # Evaluation looks ahead, so that a tail too small for all ranks can borrow from the step before.
        wanted = size if setting.training else size + layout.world_size
        held = list(islice(samples, wanted))
        while len(held) == wanted or setting.endless:
            fresh = size
            while len(held) < size:
                self._require_samples(len(held) if fresh == size else fresh)
                self._place = self._place._replace(pass_number=self._place.pass_number + 1, offset=0)
                samples, before = self._open(), len(held)
                held += islice(samples, size - before)
                fresh = len(held) - before
            self._advance(size, in_this_pass=fresh)
            yield held if setting.training else held[:size]
            held = held[size:]
            held += islice(samples, size)
        self._require_samples(len(held))
        for tail_size in self._tail_sizes(len(held)):
            self._advance(tail_size, in_this_pass=tail_size)
            yield held[:tail_size]
            held = held[tail_size:]
        self._dropped = len(held)

    def _open(self) -> Iterator[Any]:
        return whole_pass(self._stream, self._setting, self._place.pass_number)

    def _advance(self, size: int, *, in_this_pass: int) -> None:
        pass_number, offset, position = self._place
        self._place = Place(pass_number, offset + in_this_pass, position + size)

    def _require_samples(self, held: int) -> None:
        if not held and not self._place.offset:
            raise empty_stream(self._place.pass_number)

    def _tail_sizes(self, left: int) -> list[int]:
        setting, layout, whole = self._setting, self._setting.layout, self._place.offset == 0
        if setting.training and setting.drop_last and whole:
            raise layout.too_few_for_a_batch(left)
        if setting.training:
            return [left] if left and not setting.drop_last else []
        if whole and left < layout.world_size:
            raise layout.too_few_to_evaluate(left)
        steps = evaluation_steps(replace(layout, rank=0), left)
        return [steps.position_after(step + 1) - steps.position_after(step) for step in range(len(steps))]


def whole_pass(stream: Stream, setting: Setting, pass_number: int) -> Iterator[Any]:
    if stream._shards is None:
        return samples_of(stream, setting, pass_number, None)
    shards = stream._shard_order(setting.seed, pass_number, training=setting.training).tolist()
    return chain.from_iterable(samples_of(stream, setting, pass_number, shard) for shard in shards)


def empty_stream(pass_number: int) -> ValueError:
    return ValueError(f"The stream is empty in pass {pass_number}. {EMPTY_REMEDY}")


def _my_share(setting: Setting, size: int) -> range:
    layout: Layout = setting.layout
    mine = share(layout, 0, size)
    return mine if mine or not setting.training else range(layout.rank % size, layout.rank % size + 1)


class WholeFeed:
    def __init__(self, stream: Stream, setting: Setting, services: Services, start: Place) -> None:
        self._setting, self._services, self._start = setting, services, start
        self._asked = count()
        self._pending: deque[Ticket] = deque()
        self._last_mark: bytes | None = None
        self._last_place, self._over = start, False
        if (readers := setting.layout.world_size * setting.lanes) > 1:
            line = f"Each of {readers} readers passes over the whole stream, and transforms only its own share."
            services.ledger.say(f"{line} {_faster_form(stream)}", rank=setting.layout.rank)

    def prefetch(self) -> None:
        setting, step = self._setting, next(self._asked)
        compared = setting.lanes > 1 or not self._services.team.is_alone
        start = partial(WholeReader, setting, self._start, step, compared) if step < setting.lanes else None
        self._pending.append(self._services.pool.submit(step % setting.lanes, Call(setting.key, start, None)))

    def take(self) -> Step | None:
        if self._over:
            return None
        layout, ledger = self._setting.layout, self._services.ledger
        (batch, cut), notes = self._services.team.exchange(self._next_cut)
        if differing := [rank for rank, note in enumerate(notes) if note != notes[0]]:
            raise mismatch(f"Ranks 0 and {differing[0]}", min(note[0][2] for note in notes))
        if cut.dropped:
            ledger.say(
                layout.dropped_line(cut.dropped, cut.place.offset + cut.dropped), rank=layout.rank, dropped=cut.dropped
            )
        if 0 < cut.size < layout.world_size:
            self._over = True  # a rank without a batch asks no more, so the others must not wait for it
            if self._setting.training:
                repeated = layout.world_size - cut.size
                ledger.say(layout.repeated_line(repeated, cut.place.offset), rank=layout.rank, repeated=repeated)
        return Step(batch, cut.positions, cut.place.location()) if cut.positions else None

    def _next_cut(self) -> tuple[tuple[Any, Cut], Any]:
        if not self._pending:
            self.prefetch()
        batch, cut = self._services.pool.result(self._pending.popleft())
        lost_count = not cut.size and cut.place != self._last_place
        if lost_count or (cut.size and self._setting.lanes > 1 and cut.mark_before != self._last_mark):
            raise mismatch(f"The workers of rank {self._setting.layout.rank}", cut.place.position)
        self._last_mark, self._last_place = cut.mark, cut.place
        return (batch, cut), (tuple(cut.place), cut.mark, cut.dropped)


def mismatch(readers: str, position: int) -> RankMismatchError:
    return RankMismatchError(f"{readers} read different streams, by sample {position}. {SAME_STREAM_REMEDY}")


def _faster_form(stream: Stream) -> str:
    if stream._shards is not None:
        return "Exact evaluation needs that unless from_shards is given sizes=."
    shards = "dataset" if is_hugging_face_stream(stream.dataset) else "shards, read"
    return f"Stream.from_shards({shards}) reads each part once."
