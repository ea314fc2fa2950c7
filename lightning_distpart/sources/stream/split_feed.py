"""Streams of which each rank reads a share of its own. At each step the ranks agree to go on, and share their place."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from lightning_distpart.errors import PartitionWarning, RankMismatchError
from lightning_distpart.order.shards import Piece, cut_shards
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import LazyLocation, ReadSettings, Services, Step
from lightning_distpart.runtime.state import Location
from lightning_distpart.sources.stream.assignment import Assignment, RankAssignment, ShardAssigner
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.rank_reader import RankBatch, RankReader, Tail
from lightning_distpart.sources.stream.reading import EMPTY_REMEDY
from lightning_distpart.sources.stream.worker_reader import WorkerProgress


class RankStatus(NamedTuple):
    """What a rank tells the others at each step."""

    rank: int
    samples: int
    repeated: int
    held: int
    refill: int
    turn: int
    progress: list[WorkerProgress]
    heads: list[tuple[int, bytes]]


class SplitFeed:
    """At each step every rank offers a batch, and all exchange their `RankStatus` in one collective.

    What happens next is decided from those statuses alone, so every rank decides the same, and makes the same
    collectives in the same order. A decision from anything that only one rank knows would be a hang.
    """

    _from_start: bool
    _over: bool
    _resumed: bool
    _repeated: int

    def __init__(
        self,
        stream: PlainStream,
        settings: ReadSettings,
        services: Services,
        location: Location | None,
        first_pass: int,
    ) -> None:
        self._stream, self._settings, self._services, self._team = stream, settings, services, services.team
        self._assigner, self._layout = ShardAssigner(stream, settings), settings.layout
        self._refills = settings.training and stream.sizes is None and stream.options.on_exhausted == "repeat"
        self._room = 128 + settings.workers * (16 + 32 * stream.open_at_once(training=settings.training))
        self._ahead = 0
        """The steps that have been asked for and not taken. A new reader asks for as many."""
        if location is None:
            self._begin(self._assigner.start(first_pass), from_start=True)
        else:
            self._begin(self._assigner.restore(location), from_start=False)

    def prefetch(self) -> None:
        self._ahead += 1
        self._reader.prefetch()

    def take(self) -> Step | None:
        try:
            return self._agreed_step()
        finally:
            self._ahead = max(self._ahead - 1, 0)

    def _agreed_step(self) -> Step | None:
        while not self._over:
            batch, told = self._team.exchange(self._offer, room=self._room)
            statuses = list({values[0]: RankStatus(*values) for values in told}.values())  # peers say the same
            self._compare_heads(statuses)
            idle = [status.rank for status in statuses if not status.samples]
            if self._from_start and idle:
                self._share_by_sample(next(status for status in statuses if not status.samples))
                continue
            self._from_start = False
            if not self._settings.training:
                return self._evaluation_step(batch, statuses, idle)
            if batch is not None and not idle and not all(status.refill for status in statuses):
                self._repeated += sum(status.samples if status.refill else status.repeated for status in statuses)
                return self._step(batch, statuses)
            self._report(statuses)
            if not self._settings.endless:
                break
            self._begin(self._assigner.start(self._assignment.pass_number + 1), from_start=True)
        return None

    def _begin(self, assignment: Assignment, *, from_start: bool) -> None:
        self._assignment, self._from_start, self._over, self._repeated = assignment, from_start, False, 0
        self._resumed = not from_start
        self._heads: dict[tuple[int, int], bytes] = {}
        self._start_reader(assignment.ranks[self._layout.rank])

    def _start_reader(self, assigned: RankAssignment) -> None:
        settings, size = self._settings, self._layout.batch_size
        counts: Iterator[int] = repeat(size)
        if self._assignment.samples is not None:
            steps = self._assigner.steps(self._assignment.samples, self._layout.rank)
            counts = chain(repeat(size, steps.full), map(len, steps.short))
        tail: Tail = "kept"
        if settings.training and settings.drop_last:
            tail = "filled" if self._refills else "dropped"
        self._reader = RankReader(settings, self._services.pool, self._assignment.pass_number, assigned, counts, tail)
        for _ in range(self._ahead):
            self._reader.prefetch()

    def _offer(self) -> tuple[RankBatch | None, tuple[Any, ...]]:
        batch = self._reader.take()
        if batch is None and self._refills and not self._from_start:
            for number in _refills_after(self._reader.refill):
                self._start_reader(self._assigner.refill(self._assignment, self._layout.rank, number))
                if (batch := self._reader.take()) is not None:
                    break
            else:
                raise ValueError(
                    f"Rank {self._layout.rank} has no samples to repeat. Use fewer devices. {EMPTY_REMEDY}"
                )
        if batch is None and self._assignment.samples is not None and self._settings.training:
            self._reader.read_the_rest()
        reader = self._reader
        status = RankStatus(
            rank=self._layout.rank,
            samples=0 if batch is None else len(batch.ids),
            repeated=0 if batch is None else batch.repeated,
            held=reader.samples_held,
            refill=reader.refill,
            turn=reader.turn,
            progress=list(reader.progress),
            heads=reader.take_heads(),
        )
        return batch, tuple(status)  # a plain tuple travels smaller

    def _evaluation_step(self, batch: RankBatch | None, statuses: list[RankStatus], idle: list[int]) -> Step | None:
        # Nothing may be left out, so a rank that has more goes on, and no later step can hold a collective.
        if self._assignment.samples is None:
            self._team = Team(1)
        self._over = bool(idle)
        return None if batch is None else self._step(batch, statuses)

    def _step(self, batch: RankBatch, statuses: list[RankStatus]) -> Step:
        return Step(
            batch.value, batch.ids, LazyLocation(partial(_location, self._assigner, self._assignment, statuses))
        )

    def _compare_heads(self, statuses: list[RankStatus]) -> None:
        for status in statuses:
            for origin, head in status.heads:
                if self._heads.setdefault((status.refill, origin), head) != head:
                    raise RankMismatchError(
                        f"Readers that share {self._stream.name(origin)} get different samples from it, on rank "
                        f"{status.rank}. Each must get the same, in the same order: shuffle with the global generators "
                        "or shuffle_buffer, and move other randomness into transform."
                    )
        alike = len(self._heads) > 1 and len(set(self._heads.values())) == 1
        if self._stream.presplit and self._from_start and alike and self._layout.rank == 0:
            warnings.warn(
                "With presplit=True, all ranks' streams begin with the same samples. Unless the stream really splits "
                "itself by rank, leave presplit out. The global generators are seeded alike on all ranks.",
                PartitionWarning,
                stacklevel=2,
            )

    def _share_by_sample(self, idle: RankStatus) -> None:
        """A rank that was given tiny shards alone must not end the run, in whichever epoch that happens."""
        assignment, layout = self._assignment, self._layout
        if assignment.by_sample or assignment.samples is not None or self._stream.presplit or layout.world_size == 1:
            raise self._nothing_to_read(idle)
        line = "Whole shards leave a rank without a batch, so in such passes each rank reads a part of every shard."
        self._services.ledger.say(line, rank=layout.rank)
        self._begin(self._assigner.start(assignment.pass_number, by_sample=True), from_start=True)

    def _nothing_to_read(self, status: RankStatus) -> ValueError:
        layout, total = self._layout, self._assignment.samples
        if total is not None:
            return layout.too_few_for_a_batch(total) if self._settings.training else layout.too_few_to_evaluate(total)
        if status.held:
            return ValueError(
                f"Rank {status.rank}'s share of the stream has {status.held} samples, less than one batch of "
                f"{layout.batch_size}. Use a smaller batch size, fewer devices, or drop_last=False."
            )
        return ValueError(f"Rank {status.rank}'s share of the stream is empty. Use fewer devices. {EMPTY_REMEDY}")

    def _report(self, statuses: list[RankStatus]) -> None:
        layout, say = self._layout, partial(self._services.ledger.say, rank=self._layout.rank)
        if self._assignment.samples is not None:
            if dropped := self._assigner.steps(self._assignment.samples, layout.rank).dropped:
                say(layout.dropped_line(dropped, sum(self._stream.sizes.tolist())), dropped=dropped)  # type: ignore[union-attr]
        elif self._refills:
            if self._repeated:
                since = " since the resume" if self._resumed else ""
                line = (
                    f"on_exhausted='repeat' repeated {self._repeated} samples{since}, so that all ranks ended together."
                )
                say(line, repeated=self._repeated)
        elif any(status.samples for status in statuses):
            dropped = sum(status.samples + status.held for status in statuses)
            pieces = [
                p
                for assigned in _left_to_read(self._assigner, self._assignment, statuses)
                for queue in assigned.queues
                for p in queue
            ]
            unfinished = sum({piece.first: piece.shards for piece in pieces}.values()) if self._stream.num_shards else 0
            loss = f"at least {dropped} samples"
            if unfinished:
                loss = f"all that is unread in {unfinished} of {self._stream.num_shards} shards, {loss}"
            sizes = " or pass sizes=" if self._stream.num_shards and not self._stream.options.rebalance else ""
            line = f"All ranks stop when the first runs out, which leaves out {loss}."
            say(f"{line} To see all the data, set on_exhausted='repeat'{sizes}.", dropped=dropped)
        elif dropped := sum(status.held for status in statuses):
            line = f"drop_last=True leaves out a pass's last {dropped} samples, which do not fill the ranks' batches."
            say(f"{line} drop_last=False keeps them.", dropped=dropped)


def _refills_after(last: int) -> tuple[int, ...]:
    """Return the refills to try in turn. Odd ones read the rank's own share again, and even ones every shard."""
    if last == 0:
        return 1, 2
    if last % 2:
        return last + 2, last + 3
    return (last + 2,)  # the rank's own share has proved empty


def _location(assigner: ShardAssigner, assignment: Assignment, statuses: list[RankStatus]) -> dict[str, Any]:
    if len(statuses) < len(assignment.ranks):
        raise RuntimeError("This stream's place is not known mid-pass, because its ranks do not take steps together.")
    return assigner.location(assignment, _left_to_read(assigner, assignment, statuses))


def _left_to_read(assigner: ShardAssigner, assignment: Assignment, statuses: list[RankStatus]) -> list[RankAssignment]:
    """Return what each rank has left."""
    ranks = []
    for status in sorted(statuses):
        assigned = assignment.ranks[status.rank]
        assigned = (
            assigned if status.refill == assigned.refill else assigner.refill(assignment, status.rank, status.refill)
        )
        queues = [
            [Piece(*values) for values in under_way] + cut_shards(queue, opened)
            for queue, (opened, under_way) in zip(assigned.queues, status.progress, strict=True)
        ]
        ranks.append(RankAssignment(queues, status.turn, status.refill))
    return ranks
