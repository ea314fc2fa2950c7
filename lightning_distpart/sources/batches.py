"""The base of sources that order whole batches, such as `Bucketed` or a user's batch sampler.

A subclass writes `_num_batches` and `_batches`. `BatchPlan` deals those to the ranks.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lightning_distpart.arguments import MOST_SAMPLES
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Context, Plan
from lightning_distpart.core.source import Facts
from lightning_distpart.core.state import Cursor
from lightning_distpart.order.keys import Ints, int_array, int_range
from lightning_distpart.order.steps import Layout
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

    def _beside(self, this_pass: BatchPass, indices: list[int]) -> list[int]:
        """Return what the choice of a substitute in this batch depends on. See `Tolerance`."""
        return indices

    def _tail_start(self, this_pass: BatchPass, position: int) -> int:
        """Return where the whole steps from ``position`` end."""
        total = self._num_batches()
        return total - max(total - position, 0) % this_pass.layout.world_size

    def _tail_stop(self, this_pass: BatchPass, start: int) -> int:
        """Return ``start`` plus the number of batches that `_tail` gives, without working out their samples."""
        total = self._num_batches()
        if start == total or not this_pass.training:
            return total
        return start if this_pass.drop_last else start + this_pass.layout.world_size

    def _batches_in(self, this_pass: BatchPass) -> int:
        """Return the batches that this pass really has. A user's batch sampler may not keep its length."""
        return self._num_batches()

    def _tail(self, this_pass: BatchPass, start: int, ledger: Ledger) -> list[IndexBatch]:
        """Return the batches from ``start`` on, and tell the ledger what is left out or repeated."""
        real = self._batches_in(this_pass)
        stop = self._tail_stop(this_pass, start)
        affected = self._batches(this_pass, int_range(*sorted((real, stop))))
        samples = sum(len(batch.indices) for batch in affected)
        line = f"So that all ranks take equal steps, {len(affected)} of {self._facts().name}'s batches are"
        if stop < real:
            ledger.say(f"{line} left out.", dropped=samples)
        elif stop > real:
            ledger.say(f"{line} repeated.", repeated=samples)
        return self._batches(this_pass, int_range(start, stop))


class BatchPlan(IndexFeedPlan):
    """A position counts batches: those of this pass, or as a task of a mixture those of all passes."""

    source: BatchSource

    def steps_for_a_pass(self) -> float:
        return self.source._num_batches() / self.world_size

    def length(self) -> int | None:
        batches = self.source._num_batches()
        world_size = self.world_size
        if self.runs_on or (self.facts.follows_sampler and self.leaves_ranks_idle(batches)):
            return None
        if self._stop(0) < world_size:
            raise ValueError(
                f"{self.source!r} gives {batches} batches, fewer than the {world_size} devices. Use smaller batches or "
                "fewer devices, or for training drop_last=False."
            )
        return super().length()

    def steps_left(self, cursor: Cursor) -> int | None:
        position = saved_position(cursor)
        layout = self.layout()
        if self.runs_on:
            return None
        if cursor.ended or position >= self.source._num_batches():
            return 0
        return len(range(position + layout.rank, self._stop(position), layout.world_size))

    def why_uneven(self) -> str | None:
        batches = self._stop(0)
        world_size = self.world_size
        if not batches % world_size:
            return None
        return (
            f"{batches} whole batches cannot be dealt evenly to {world_size} ranks. Raise max_tokens, or use a batch "
            "size in place of a batch sampler, or sync"
        )

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        source = self.source
        total = source._num_batches()
        this_pass = self._pass(self.first_pass(cursor))
        layout = this_pass.layout
        if self.runs_on:
            position = saved_position(cursor, this_pass.number * total)
            yield from self._whole_steps(range(position, MOST_SAMPLES, layout.world_size), 0)
            return
        position = saved_position(cursor)
        tail_start = source._tail_start(this_pass, position)
        mine = source._tail(this_pass, tail_start, ledger)[layout.rank :: layout.world_size]
        yield from self._whole_steps(range(position, tail_start, layout.world_size), this_pass.number)
        end = tail_start + layout.world_size if self.facts.follows_sampler else total  # as releases have saved it
        for taken, batch in enumerate(mine, 1):
            # A tail of several steps has no place between them, so it is replayed whole.
            yield self._planned(batch, this_pass, end if taken == len(mine) else tail_start)

    def _whole_steps(self, starts: range, first_pass: int) -> Iterator[PlannedBatch]:
        """Yield this rank's batch of the steps that begin at these positions. One call finds a whole block of them."""
        total = self.source._num_batches()
        while starts:
            later, offset = divmod(starts.start + self.layout().rank, total)
            this_pass = self._pass(first_pass + later)
            block = range(offset, total, starts.step)[: len(starts[:_BLOCK])]
            for batch in self.source._batches(this_pass, int_array(block)):
                starts = starts[1:]
                yield self._planned(batch, this_pass, starts.start)

    def _stop(self, position: int) -> int:
        """Return ``position`` plus the batches that all ranks take from there on."""
        this_pass = self._pass(0)
        return self.source._tail_stop(this_pass, self.source._tail_start(this_pass, position))

    def _planned(self, batch: IndexBatch, this_pass: BatchPass, position: int) -> PlannedBatch:
        beside = self.source._beside(this_pass, batch.indices) if self.context.max_bad_samples else None
        return PlannedBatch(*batch, this_pass.number, {"position": position}, beside=beside)

    def _pass(self, number: int) -> BatchPass:
        context = self.context
        return BatchPass(context.seed, number, context.training, context.drop_last, self.layout())
