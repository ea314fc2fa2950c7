"""Who reads what in one pass over shards, from its start or from a saved location."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_distpart.errors import ResumeError
from lightning_distpart.order.shards import Piece, Queue, SizedShards, assign
from lightning_distpart.order.steps import Steps, evaluation_steps
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.state import Location, damaged, read_count, read_field
from lightning_distpart.sources.stream.kinds import PlainStream


class RankAssignment(NamedTuple):
    """What one rank has left to read."""

    queues: list[Queue]
    """One for each worker."""
    turn: int = 0
    """The worker that gives the next batch."""
    refill: int = 0
    """Above 0, the rank has been through its own share and is repeating samples: see `ShardAssigner.refill`."""


@dataclass(frozen=True)
class Assignment:
    """What all ranks have left of a pass."""

    pass_number: int
    ranks: list[RankAssignment]
    samples: int | None = None
    """Left over all ranks, if the sizes are known."""
    by_sample: bool = False
    """Whether every rank reads every shard, because whole shards left one without a batch."""


class ShardAssigner:
    """Assigns shards to ranks and workers. A presplit stream counts as one shard for each rank."""

    def __init__(self, stream: PlainStream, settings: ReadSettings) -> None:
        self._stream, self._settings, self._layout = stream, settings, settings.layout

    def start(self, pass_number: int, *, by_sample: bool = False) -> Assignment:
        stream, world_size = self._stream, self._layout.world_size
        if stream.presplit:
            return Assignment(pass_number, [RankAssignment(self._own_stream(rank, 0)) for rank in range(world_size)])
        everything = Piece(0, stream.num_shards)
        if not by_sample:
            return self._assign(pass_number, [everything])
        ranks = [
            RankAssignment(assign([share], 1, self._settings.workers)[0]) for share in everything.split(world_size)
        ]
        return Assignment(pass_number, ranks, by_sample=True)

    def restore(self, location: Location) -> Assignment:
        """Return the saved assignment. On another layout, what was left of it is assigned again."""
        pass_number, ranks = read_count(location, "pass"), self._saved_ranks(location)
        if self._stream.presplit:
            return Assignment(pass_number, self._own_streams_again(ranks))
        by_sample = location.get("by_sample") is True
        left = [piece for rank in ranks if not rank.refill for queue in rank.queues for piece in queue]
        saved_layout = len(ranks), len(ranks[0].queues), read_count(location, "batch_size")
        if saved_layout != (self._layout.world_size, self._settings.workers, self._layout.batch_size):
            return replace(self._assign(pass_number, left), by_sample=by_sample)
        samples = None if self._stream.sizes is None else self._sized(pass_number).count(left)
        return Assignment(pass_number, ranks, samples, by_sample)

    def refill(self, assignment: Assignment, rank: int, number: int) -> RankAssignment:
        """Odd refills go through the rank's own share again. Even ones, for when that is empty, use every shard."""
        by_sample = assignment.by_sample or number % 2 == 0
        return self.start(assignment.pass_number, by_sample=by_sample).ranks[rank]._replace(refill=number)

    def location(self, assignment: Assignment, left: Sequence[RankAssignment]) -> dict[str, Any]:
        """The saved format calls a refill a "lap", and the workers' queues "lanes"."""
        ranks = [
            {"lap": rank.refill, "turn": rank.turn, "lanes": [list(map(list, queue)) for queue in rank.queues]}
            for rank in left
        ]
        return {
            "pass": assignment.pass_number,
            "batch_size": self._layout.batch_size,
            "by_sample": assignment.by_sample,
            "ranks": ranks,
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

    def _assign(self, pass_number: int, pieces: Queue) -> Assignment:
        world_size, workers = self._layout.world_size, self._settings.workers
        if self._stream.sizes is None:
            return Assignment(pass_number, [RankAssignment(queues) for queues in assign(pieces, world_size, workers)])
        sized, quotas = self._sized(pass_number), []
        samples = sized.count(pieces)
        for rank in range(world_size):
            steps = self.steps(samples, rank)
            of_workers = [len(range(w, steps.full, workers)) * self._layout.batch_size for w in range(workers)]
            for step, short in enumerate(steps.short, steps.full):
                of_workers[step % workers] += len(short)
            quotas += of_workers
        queues = sized.assign(pieces, quotas)
        ranks = [RankAssignment(queues[rank * workers : (rank + 1) * workers]) for rank in range(world_size)]
        return Assignment(pass_number, ranks, samples)

    def _sized(self, pass_number: int) -> SizedShards:
        stream, settings = self._stream, self._settings
        assert stream.sizes is not None
        order: Any = stream.pass_order(settings.seed, pass_number, training=settings.training)
        return SizedShards(stream.sizes[order])

    def _own_stream(self, rank: int, offset: int) -> list[Queue]:
        """A rank's workers take the batches of its stream in turn."""
        size, workers = self._layout.batch_size, self._settings.workers
        phases = range(offset, offset + workers * size, size)
        return [[Piece(rank, start=offset, period=workers * size, phase=phase, width=size)] for phase in phases]

    def _own_streams_again(self, saved: list[RankAssignment]) -> list[RankAssignment]:
        if len(saved) != self._layout.world_size:
            raise ResumeError(
                f"A presplit stream was saved mid-pass on {len(saved)} ranks, and cannot go on with "
                f"{self._layout.world_size}: each rank's share would be another. Resume on {len(saved)}, or from a "
                "checkpoint at the end of a pass, or use Stream.from_shards."
            )
        resumed = []
        for rank, left in enumerate(saved):
            offsets = [piece.next_held() for queue in left.queues for piece in queue]
            queues = self._own_stream(rank, min(offsets)) if offsets else [[] for _ in range(self._settings.workers)]
            resumed.append(RankAssignment(queues, refill=left.refill))
        return resumed

    def _saved_ranks(self, location: Location) -> list[RankAssignment]:
        entries = read_field(location, "ranks", list)
        if not entries:
            raise damaged("'ranks' is empty")
        shards, ranks = self._stream.num_shards or len(entries), []
        for entry in entries:
            try:
                queues = [[Piece(*values) for values in queue] for queue in read_field(entry, "lanes", list)]
                fits = all(0 <= p.first < p.first + p.shards <= shards and p.period > 0 for q in queues for p in q)
            except TypeError:
                fits = False
            if not fits or read_count(entry, "turn") >= len(queues):
                raise damaged("its list of unread shards does not fit the data")
            ranks.append(RankAssignment(queues, entry["turn"], read_count(entry, "lap")))
        return ranks
