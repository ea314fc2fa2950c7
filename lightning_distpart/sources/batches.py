"""The base of sources that order whole batches. A subclass writes `_num_batches` and `_batches`."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from lightning_distpart.order.keys import Ints
from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Context, Plan
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.source import Facts
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.index_feed import IndexFeedPlan, PlannedBatch, saved_position

_BLOCK = 256


class IndexBatch(NamedTuple):
    """One device's batch."""

    indices: list[int]
    seed_ids: Ints
    """A number for each sample to be seeded by, which no other draw of any pass has."""


@dataclass(frozen=True)
class BatchPass:
    """One pass over a `BatchSource`."""

    seed: int
    number: int
    training: bool
    drop_last: bool
    layout: Layout


class Tail(NamedTuple):
    """What follows a pass's whole steps."""

    batches: list[IndexBatch]
    """The ranks take them in turn."""
    end: int
    """The position after them."""


class BatchSource(MapSource):
    """A source whose pass is a sequence of batches. A step is one of them for each rank.

    The batches that are left over after the last whole step are the tail. By default, training leaves them out under
    ``drop_last`` and else repeats the first batches to fill the step, and in evaluation some ranks take a step more.
    """

    @abstractmethod
    def _num_batches(self) -> int:
        """Return the batches in a pass."""

    @abstractmethod
    def _batches(self, this_pass: BatchPass, positions: Ints) -> list[IndexBatch]:
        """Return the batches at these positions of the pass."""

    def _describe(self) -> Facts:
        facts = super()._describe()
        return facts._replace(own_batches=True, slices_global_batches=False, not_mixable=facts.name)

    def _plan(self, context: Context) -> Plan:
        return BatchPlan(self, context)

    def _require_enough(self, this_pass: BatchPass) -> None:
        batches, world_size = self._num_batches(), this_pass.layout.world_size
        if batches < (world_size if this_pass.drop_last or not this_pass.training else 1):
            raise ValueError(
                f"{self._facts().name} gives {batches} batches, too few for {world_size} devices. "
                "Use smaller batches, or fewer devices."
            )

    def _beside(self, this_pass: BatchPass, indices: list[int]) -> list[int]:
        """Return what the choice of a substitute in this batch depends on. See `Tolerance`."""
        return indices

    def _report_skipped(self, ledger: Ledger, rank: int) -> None:
        """Say which samples no pass holds."""

    def _report_unused(self, placement: Placement, ledger: Ledger, rank: int) -> None:
        """Say that a batch size which the user gave has no effect."""

    def _tail_start(self, this_pass: BatchPass, position: int) -> int:
        """Return where the whole steps from ``position`` end."""
        total = self._num_batches()
        return total - max(total - position, 0) % this_pass.layout.world_size

    def _evaluation_tail_size(self, this_pass: BatchPass, start: int) -> int:
        """Return the number of batches that `_tail` gives in evaluation, without working out their samples."""
        return self._num_batches() - start

    def _why_uneven(self, world_size: int) -> str:
        return (
            f"{self._num_batches()} whole batches cannot be dealt evenly to {world_size} ranks. "
            "Use a batch size, or sync"
        )

    def _batches_in(self, this_pass: BatchPass) -> int:
        """Return the batches that this pass really has. A user's batch sampler may not keep its length."""
        return self._num_batches()

    def _tail(self, this_pass: BatchPass, start: int, ledger: Ledger) -> Tail:
        total, real, layout = self._num_batches(), self._batches_in(this_pass), this_pass.layout
        stop = total
        if this_pass.training and start < total:
            stop = start if this_pass.drop_last else start + layout.world_size
        line = f"So that all ranks take equal steps, {abs(real - stop)} of {self._facts().name}'s batches are"
        affected = self._batches(this_pass, np.arange(min(real, stop), max(real, stop), dtype=np.int64))
        samples = sum(len(batch.indices) for batch in affected)
        if samples and stop < real:
            ledger.say(f"{line} left out.", rank=layout.rank, dropped=samples)
        elif samples:
            ledger.say(f"{line} repeated.", rank=layout.rank, repeated=samples)
        return Tail(self._batches(this_pass, np.arange(start, stop, dtype=np.int64)), start + layout.world_size)


class BatchPlan(IndexFeedPlan):
    """A position counts batches: those of this pass, or as a task of a mixture those of all passes."""

    source: BatchSource

    def steps_for_a_pass(self) -> float:
        return self.source._num_batches() / self.layout().world_size

    def length(self) -> int | None:
        if self.source._facts().follows_sampler and self.leaves_ranks_idle(self.source._num_batches()):
            return None
        if not self.runs_on:
            self.source._require_enough(self._pass(0))
        return self.steps_left(Cursor(0, 0))

    def steps_left(self, cursor: Cursor) -> int | None:
        position, source, this_pass = saved_position(cursor.location), self.source, self._pass(0)
        if self.runs_on:
            return None
        if cursor.ended or position >= source._num_batches():
            return 0
        layout, tail_start = this_pass.layout, source._tail_start(this_pass, position)
        whole_steps = (tail_start - position) // layout.world_size
        if not this_pass.training:
            tail_size = source._evaluation_tail_size(this_pass, tail_start)
            return whole_steps + len(range(layout.rank, tail_size, layout.world_size))
        keeps_tail = tail_start < source._num_batches() and not this_pass.drop_last
        return whole_steps + 1 if keeps_tail else whole_steps

    def why_uneven(self) -> str | None:
        source, this_pass = self.source, self._pass(0)
        tail_size = source._evaluation_tail_size(this_pass, source._tail_start(this_pass, 0))
        world_size = this_pass.layout.world_size
        return source._why_uneven(world_size) if tail_size % world_size else None

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        source, this_pass = self.source, self._pass(self.first_pass(cursor))
        rank, world_size = this_pass.layout.rank, this_pass.layout.world_size
        source._report_skipped(ledger, rank)
        if self.context.task is None:  # a mixture's batch size is for its other tasks
            source._report_unused(self.context.placement, ledger, rank)
        if self.runs_on:
            position = saved_position(cursor.location, this_pass.number * source._num_batches())
            yield from self._whole_steps(count(position, world_size), 0)
            return
        position = saved_position(cursor.location)
        tail_start = source._tail_start(this_pass, position)
        tail = source._tail(this_pass, tail_start, ledger)
        yield from self._whole_steps(iter(range(position, tail_start, world_size)), this_pass.number)
        mine = tail.batches[rank::world_size]
        for taken, batch in enumerate(mine, 1):
            # A tail of several steps has no place between them, so it is replayed whole.
            yield self._planned(batch, this_pass, tail.end if taken == len(mine) else tail_start)

    def _whole_steps(self, starts: Iterator[int], first_pass: int) -> Iterator[PlannedBatch]:
        layout = self.layout()
        while len(block := np.fromiter(islice(starts, _BLOCK), np.int64)):
            passes, offsets = np.divmod(block + layout.rank, self.source._num_batches())
            for later in np.unique(passes).tolist():
                this_pass, in_pass = self._pass(first_pass + later), passes == later
                batches = self.source._batches(this_pass, offsets[in_pass])
                for start, batch in zip(block[in_pass].tolist(), batches, strict=True):
                    yield self._planned(batch, this_pass, start + layout.world_size)

    def _planned(self, batch: IndexBatch, this_pass: BatchPass, position: int) -> PlannedBatch:
        beside = self.source._beside(this_pass, batch.indices) if self.context.max_bad_samples else None
        return PlannedBatch(*batch, this_pass.number, {"position": position}, beside=beside)

    def _pass(self, number: int) -> BatchPass:
        context = self.context
        return BatchPass(context.seed, number, context.training, context.drop_last, self.layout())
