"""Who reads what of a stream's shards, from a pass's start or from a saved location."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_distpart.errors import ResumeError
from lightning_distpart.order.shards import Piece, Queue, SizedShards, assign, joined_runs, one_by_one
from lightning_distpart.order.steps import Steps, evaluation_steps
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.state import Location, damaged, read_count, read_field
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import Mark, Snapshot
from lightning_distpart.sources.stream.order import PassOrder, ShardOrder, ShardRef, order_to_save, saved_order
from lightning_distpart.sources.stream.remainder import ShardChange, Unread

Marks = dict[int, list[Mark]]
"""By the place of their shard in its order."""


@dataclass(frozen=True)
class RankAssignment:
    """What one rank has left to read."""

    queues: list[Queue]
    """One for each worker."""
    turn: int = 0
    """The worker that gives the next batch."""
    refill: int = 0
    """Above 0, the rank has been through its own share and is repeating samples: see `ShardAssigner.refill`."""
    ahead: int = 0
    """In a stream that runs on, the passes that this rank has gone on by itself."""
    marks: Marks = field(default_factory=dict)
    snapshot: Snapshot | None = None
    """Of a presplit stream."""


@dataclass(frozen=True)
class Assignment:
    """What all ranks have left of a pass."""

    pass_number: int
    ranks: list[RankAssignment]
    samples: int | None = None
    """Left over all ranks, if the sizes are known."""
    by_sample: bool = False
    """Whether every rank reads every shard, because whole shards left one without a batch."""
    order: list[ShardRef] | None = None
    """Where it is not the usual one. A rank that refills or has gone ahead follows the usual one."""

    def order_of(self, rank: RankAssignment) -> list[ShardRef] | None:
        return None if rank.refill or rank.ahead else self.order


class _Saved(NamedTuple):
    """An assignment as it was saved, with what it was made for."""

    assignment: Assignment
    num_shards: int
    batch_size: int


class ShardAssigner:
    """Assigns shards to ranks and workers. A presplit stream counts as one shard for each rank."""

    def __init__(self, stream: PlainStream, settings: ReadSettings) -> None:
        self._stream, self._settings, self._layout = stream, settings, settings.layout
        options, readers = stream.options, settings.layout.world_size * settings.workers
        in_fixed_order = options.shuffle_buffer <= 1 and options.rebalance is None
        self.has_fixed_tail = in_fixed_order and stream.num_shards <= (readers if stream.sizes is None else 1)
        """Whether every pass ends with the same samples, so that dropping its tail would drop them for ever."""
        # With sizes, the ranks have equal shares and end a pass together.
        may_part = settings.layout.world_size > 1 or (self.has_fixed_tail and options.on_exhausted == "stop")
        self.lets_ranks_go_ahead = settings.endless and stream.sizes is None and may_part

    def start(self, pass_number: int, *, by_sample: bool = False) -> Assignment:
        stream, world_size, workers = self._stream, self._layout.world_size, self._settings.workers
        if stream.presplit:
            return Assignment(pass_number, [RankAssignment(self._own_stream(rank, 0)) for rank in range(world_size)])
        if by_sample:
            shares = Piece(0, stream.num_shards).split(world_size)
            return Assignment(pass_number, [RankAssignment(assign([s], 1, workers)[0]) for s in shares], by_sample=True)
        if stream.sizes is not None:
            return self._assign(pass_number, [Piece(0, stream.num_shards)], None, {})
        queues = self._usual_queues(pass_number, stream.num_shards, world_size, workers)
        return Assignment(pass_number, list(map(RankAssignment, queues)))

    def refill(self, assignment: Assignment, rank: int, number: int) -> RankAssignment:
        """Odd refills go through the rank's own share again. Even ones, for when that is empty, use every shard."""
        by_sample = assignment.by_sample or number % 2 == 0
        return replace(self.start(assignment.pass_number, by_sample=by_sample).ranks[rank], refill=number)

    def restore(self, location: Location) -> Assignment:
        """Return the saved assignment. On another layout, what was left of it is assigned again."""
        saved = self._read(location, self._stream.num_shards)
        assignment, ranks = saved.assignment, saved.assignment.ranks
        if self.lets_ranks_go_ahead:  # the first release had such ranks repeat their share
            ranks = [RankAssignment([[] for _ in rank.queues]) if rank.refill else rank for rank in ranks]
        if self._stream.presplit:
            return replace(assignment, ranks=self._own_streams_again(ranks, saved.batch_size))
        left = [piece for rank in ranks if not rank.refill for queue in rank.queues for piece in queue]
        saved_layout = len(ranks), len(ranks[0].queues), saved.batch_size
        if saved_layout == (self._layout.world_size, self._settings.workers, self._layout.batch_size):
            if self._stream.sizes is None:
                return replace(assignment, ranks=ranks)
            return replace(assignment, samples=self._sized(assignment.pass_number, assignment.order).count(left))
        if any(rank.ahead for rank in ranks):
            return self._assign_unread(_last_pass(assignment), list(self._unread(saved)))
        marks: Marks = {}
        for rank in (rank for rank in ranks if not rank.refill):
            for place, of_shard in rank.marks.items():
                marks.setdefault(place, []).extend(of_shard)
        again = self._assign(assignment.pass_number, left, assignment.order, marks)
        return replace(again, by_sample=assignment.by_sample)

    def after_change(self, location: Location, change: ShardChange) -> Location | None:
        """Return the location in the present list of shards, or None if what is left cannot be given."""
        saved = self._read(location, len(change.new_index))
        pass_number, sizes = _last_pass(saved.assignment), self._stream.sizes
        unread = change.applied(self._unread(saved), PassOrder(self._stream, self._settings, pass_number))
        if sizes is not None:
            if any(one.piece.period > 1 for one in unread):  # readers shared a shard, which sized ones never do
                return None
            unread = [
                _within(one, int(sizes[one.ref.shard])) for one in unread if one.piece.start < sizes[one.ref.shard]
            ]
        return self.location_of_unread(pass_number, unread)

    def location_of_unread(self, pass_number: int, unread: list[Unread]) -> Location:
        assignment = self._assign_unread(pass_number, unread)
        return self.location(assignment, assignment.ranks)

    def location(self, assignment: Assignment, left: Sequence[RankAssignment]) -> dict[str, Any]:
        """The saved format calls a refill a "lap", and the workers' queues "lanes"."""
        ranks = []
        for rank in left:
            entry: dict[str, Any] = {"lap": rank.refill, "turn": rank.turn, "ahead": rank.ahead}
            entry["lanes"] = [list(map(list, queue)) for queue in rank.queues]
            entry["last"] = [[place, *mark] for place, mark in _latest_marks(rank)]
            ranks.append(entry if rank.snapshot is None else {**entry, "own_state": rank.snapshot._asdict()})
        follows_order = any(assignment.order_of(rank) is not None for rank in left)
        return {
            "pass": assignment.pass_number,
            "batch_size": self._layout.batch_size,
            "by_sample": assignment.by_sample,
            "ranks": ranks,
            **order_to_save(assignment.order if follows_order else None),
        }

    def steps(self, samples: int, rank: int) -> Steps:
        """Cut a known number of samples into one rank's steps. A kept tail is spread, so nothing repeats."""
        settings, layout = self._settings, replace(self._layout, rank=rank)
        spread = evaluation_steps(layout, samples)
        drops_tail = settings.drop_last and self._stream.options.on_exhausted == "stop"
        if settings.training and (drops_tail or spread.uneven):
            full, tail = divmod(samples, layout.global_batch_size)
            return Steps(layout, samples, 0, full, dropped=tail)
        return spread

    def _usual_queues(self, pass_number: int, num_shards: int, world_size: int, workers: int) -> list[list[Queue]]:
        queues = assign([Piece(0, num_shards)], world_size, workers)
        if not (self._settings.endless and num_shards % world_size and num_shards > world_size * workers):
            return queues
        # Some shares have a shard more than others. If the same ranks always had those, they would fall ever further
        # behind, and the other ranks' shards would be read more often.
        return [queues[(rank + pass_number) % world_size] for rank in range(world_size)]

    def _unread(self, saved: _Saved) -> Iterator[Unread]:
        """Yield what the ranks had left, with their shares of the passes that others had gone ahead to."""
        assignment, world_size = saved.assignment, len(saved.assignment.ranks)
        workers = len(assignment.ranks[0].queues)
        for pass_number in range(
            assignment.pass_number + min(r.ahead for r in assignment.ranks), _last_pass(assignment) + 1
        ):
            usual = PassOrder(self._stream, self._settings, pass_number, saved.num_shards)
            queues = self._usual_queues(pass_number, saved.num_shards, world_size, workers)
            for rank, share in zip(assignment.ranks, queues, strict=True):
                own_pass = assignment.pass_number + rank.ahead
                if own_pass == pass_number and not rank.refill:
                    yield from _pieces_of(rank.queues, assignment.order_of(rank) or usual, rank.marks)
                elif own_pass < pass_number:
                    yield from _pieces_of(share, usual, {})

    def _assign_unread(self, pass_number: int, unread: list[Unread]) -> Assignment:
        places = {ref: place for place, ref in enumerate(dict.fromkeys(one.ref for one in unread))}
        marks: Marks = {}
        for one in unread:
            marks.setdefault(places[one.ref], []).extend(one.marks)
        pieces = joined_runs(one.piece._replace(first=places[one.ref]) for one in unread)
        return self._assign(pass_number, pieces, list(places), {place: of for place, of in marks.items() if of})

    def _assign(self, pass_number: int, pieces: Queue, order: list[ShardRef] | None, marks: Marks) -> Assignment:
        world_size, workers, samples = self._layout.world_size, self._settings.workers, None
        if self._stream.sizes is None:
            of_ranks = assign(pieces, world_size, workers)
        else:
            sized = self._sized(pass_number, order)
            samples = sized.count(pieces)
            queues = sized.assign(pieces, [n for rank in range(world_size) for n in self._quotas(samples, rank)])
            of_ranks = [queues[rank * workers : (rank + 1) * workers] for rank in range(world_size)]
        ranks = [RankAssignment(queues, marks=marks) for queues in of_ranks]
        return Assignment(pass_number, ranks, samples, order=order)

    def _quotas(self, samples: int, rank: int) -> list[int]:
        """Return the samples that each of a rank's workers must read to give its turns of the steps."""
        steps, workers = self.steps(samples, rank), self._settings.workers
        quotas = [len(range(worker, steps.full, workers)) * self._layout.batch_size for worker in range(workers)]
        for step, short in enumerate(steps.short, steps.full):
            quotas[step % workers] += len(short)
        return quotas

    def _sized(self, pass_number: int, order: ShardOrder | None) -> SizedShards:
        assert self._stream.sizes is not None
        order = PassOrder(self._stream, self._settings, pass_number) if order is None else order
        return SizedShards(self._stream.sizes[[ref.shard or 0 for ref in order]])

    def _own_stream(self, rank: int, offset: int) -> list[Queue]:
        """A rank's workers take the batches of its stream in turn."""
        size, workers = self._layout.batch_size, self._settings.workers
        phases = range(offset, offset + workers * size, size)
        return [[Piece(rank, start=offset, period=workers * size, phase=phase, width=size)] for phase in phases]

    def _own_streams_again(self, saved: list[RankAssignment], batch_size: int) -> list[RankAssignment]:
        if len(saved) != self._layout.world_size:
            raise ResumeError(
                f"A presplit stream was saved mid-pass on {len(saved)} ranks, and cannot go on with "
                f"{self._layout.world_size}: each rank's share would be another. Resume on {len(saved)}, or from a "
                "checkpoint at the end of a pass, or use Stream.from_shards."
            )
        resumed, workers = [], self._settings.workers
        for rank, left in enumerate(saved):
            # Its first batch of this pass began with carried samples, so its workers may be at unrelated places.
            if left.ahead and (len(left.queues), batch_size) == (workers, self._layout.batch_size):
                resumed.append(left)
                continue
            if left.ahead:
                pieces = [piece for queue in left.queues for piece in queue]
                resumed.append(replace(left, queues=assign(pieces, 1, workers)[0], turn=0))
                continue
            offsets = [piece.next_held() for queue in left.queues for piece in queue]
            queues = self._own_stream(rank, min(offsets)) if offsets else [[] for _ in range(workers)]
            resumed.append(replace(left, queues=queues, turn=0))
        return resumed

    def _read(self, location: Location, num_shards: int) -> _Saved:
        entries, order = read_field(location, "ranks", list), saved_order(location, num_shards)
        if not entries:
            raise damaged("'ranks' is empty")
        ranks = [_saved_rank(entry) for entry in entries]
        by_sample = location.get("by_sample") is True
        assignment = Assignment(read_count(location, "pass"), ranks, by_sample=by_sample, order=order)
        for rank in ranks:
            listed = assignment.order_of(rank)
            places = (num_shards or len(ranks)) if listed is None else len(listed)
            if not all(0 <= p.first < p.first + p.shards <= places and p.period > 0 for q in rank.queues for p in q):
                raise damaged("its list of unread shards does not fit the data")
        return _Saved(assignment, num_shards, read_count(location, "batch_size"))


def _saved_rank(entry: Any) -> RankAssignment:
    marks: Marks = {}
    try:
        queues = [[Piece(*values) for values in queue] for queue in read_field(entry, "lanes", list)]
        fits = all(isinstance(value, int | None) for queue in queues for piece in queue for value in piece)
        for place, *values in entry.get("last", ()):
            marks.setdefault(place, []).append(Mark.of(values))
    except TypeError:
        fits = False
    if not fits or read_count(entry, "turn") >= len(queues):
        raise damaged("its list of unread shards does not fit the data")
    ahead = read_count(entry, "ahead") if "ahead" in entry else 0
    snapshot = Snapshot.of(entry.get("own_state"))
    return RankAssignment(queues, entry["turn"], read_count(entry, "lap"), ahead, marks, snapshot)


def _last_pass(assignment: Assignment) -> int:
    return assignment.pass_number + max(rank.ahead for rank in assignment.ranks)


def _pieces_of(queues: list[Queue], order: ShardOrder, marks: Marks) -> Iterator[Unread]:
    pieces = (piece for queue in queues for piece in one_by_one(queue))
    return (Unread(order[piece.first], piece, marks.get(piece.first, [])) for piece in pieces)


def _within(unread: Unread, size: int) -> Unread:
    stop = unread.piece.stop
    return unread if stop is None or stop < size else unread._replace(piece=unread.piece._replace(stop=None))


def _latest_marks(rank: RankAssignment) -> list[tuple[int, Mark]]:
    """Return, for each piece that is under way, the last mark that a reader passes on its way there."""
    latest = set()
    for piece in (piece for queue in rank.queues for piece in queue):
        if passed := [mark for mark in rank.marks.get(piece.first, ()) if mark.position < piece.start]:
            latest.add((piece.first, max(passed)))
    return sorted(latest)
