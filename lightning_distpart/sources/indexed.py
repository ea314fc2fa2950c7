"""The base of sources that order single samples, such as `Uniform` and `Weighted`. A subclass writes `_order`.

Alone, such a source has an `EpochPlan`. As a task of a mixture it has a `TaskPlan`, which goes on from pass to pass.
Both only list their batches, and `sources.index_feed` reads them.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count, pairwise
from typing import Any

import numpy as np

from lightning_distpart.arguments import MOST_SAMPLES, epoch_length
from lightning_distpart.core.feeds import Feed, Services
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Batch, Context, Plan, Runtime
from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.core.state import Cursor, SavedState
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.data.epochs import tell_epoch
from lightning_distpart.order.keys import Ints, Order, derive_key
from lightning_distpart.order.steps import Steps, checked_steps, evaluation_steps, in_turn, training_steps
from lightning_distpart.order.substitutes import some_draws
from lightning_distpart.seeding.generators import position_seeds
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.index_feed import IndexFeed, IndexFeedPlan, PlannedBatch, saved_position
from lightning_distpart.workers.fetch import Request, ToldEpoch, step_key
from lightning_distpart.workers.tolerance import Tolerance


class IndexedSource(MapSource):
    """A source whose epoch is ``num_samples`` indices into a dataset."""

    def __init__(self, dataset: Indexable, num_samples: int | None) -> None:
        super().__init__(dataset)
        self._num_samples = self._size
        if num_samples is not None:
            self._num_samples = epoch_length("num_samples", num_samples, MOST_SAMPLES)

    @property
    def num_samples(self) -> int:
        """The number of draws in one epoch, over all ranks."""
        return self._num_samples

    @abstractmethod
    def _order(self, seed: int, epoch: int) -> Order:
        """Return the epoch as a function from positions to dataset indices."""

    def _evaluation_order(self, seed: int) -> Order:
        return lambda positions: positions

    def _describe(self) -> Facts:
        return super()._describe()._replace(size=self._num_samples, repeats=self._num_samples > self._size)

    def _plan(self, context: Context) -> Plan:
        return EpochPlan(self, context) if context.task is None else TaskPlan(self, context)

    def _migrated(self, data: Identity, seed: int, first_pass: int, position: int) -> int | None:
        """If an earlier release gave the same data this other identity, return what a position of it is now."""
        return None

    def _resize(self, num_samples: int) -> None:
        self._num_samples = num_samples
        vars(self).pop("_known_facts", None)

    def _sizes(self) -> Identity:
        """Return the part of the identity that all such sources have."""
        return {**self._selection, "num_samples": self._num_samples}


class EpochPlan(IndexFeedPlan):
    """An epoch is a known number of positions, and the cursor counts those that all ranks have taken."""

    source: IndexedSource
    random_access = True
    _told_epoch = 0
    """The epoch that the latest pass began with, which the readers need not tell the dataset."""

    def steps_from(self, position: int) -> Steps:
        context = self.context
        size = self.source.num_samples
        if context.idle_ranks:
            return evaluation_steps(self.layout(), size, start=position, strided=context.as_ddp)
        return checked_steps(
            self.layout(),
            size,
            start=position,
            training=context.training,
            drop_last=context.drop_last,
            pad=context.pads,
            strided=context.as_ddp,
        )

    def length(self) -> int | None:
        return None if self.leaves_ranks_idle(self.source.num_samples) else len(self.steps_from(0))

    def num_indices(self) -> int:
        return self.steps_from(0).num_samples

    def steps_left(self, cursor: Cursor) -> int:
        return len(self.steps_from(cursor.position))

    def steps_taken(self, cursor: Cursor) -> int:
        return -(-cursor.position // self.layout().global_batch_size)

    def cursor_at(self, start: Cursor, steps: int) -> Cursor:
        return Cursor(start.epoch, self.steps_from(start.position).position_after(steps))

    def at_end(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch, self.source.num_samples)

    def is_end(self, cursor: Cursor) -> bool:
        return cursor.position >= self.source.num_samples

    def why_uneven(self) -> str | None:
        return self.steps_from(0).why_uneven()

    def report_tail(self, cursor: Cursor, ledger: Ledger) -> None:
        super().report_tail(cursor, ledger)
        steps = self.steps_from(cursor.position)
        if line := steps.tail_line():
            ledger.say(line)

    def migrated(self, saved: SavedState) -> SavedState:
        cursor = saved.cursor
        position = self.source._migrated(saved.data, saved.seed, self.first_pass(cursor), cursor.position)
        if position is None:
            return saved
        return replace(saved, cursor=cursor._replace(position=position), data=self.source._identity())

    def order(self, epoch: int) -> Order:
        """Return the epoch as a function from positions to dataset indices."""
        context = self.context
        if context.training:
            return self.source._order(context.seed, 0 if context.frozen else epoch)
        return self.source._evaluation_order(context.seed)

    def batches(self, start: Cursor) -> Iterator[list[int]]:
        return (planned.indices for planned in in_turn(self._of_devices(start)))

    def run(self, start: Cursor, runtime: Runtime) -> Iterator[tuple[Batch, Sequence[Any], Cursor]]:
        context = self.context
        # A peek must not reset a dataset that training shares, and neither must evaluation unless it is asked to.
        if not context.peek and (context.training or runtime.epoch_was_set):
            tell_epoch(self.source.dataset, start.epoch)
        self._told_epoch = start.epoch
        steps = self.steps_from(start.position)
        for batch, ids, cursor in super().run(start, runtime):
            taken = cursor.position - start.position  # the feed's cursor counts steps
            yield batch, ids, Cursor(start.epoch, steps.position_after(taken))

    def new_told(self) -> ToldEpoch:
        return ToldEpoch(self._told_epoch)

    def open(self, cursor: Cursor, services: Services) -> Feed:
        self.require_unchanged_data()
        return IndexFeed(self.settings(), services, self._of_devices(cursor))

    def _of_devices(self, start: Cursor) -> list[Iterator[PlannedBatch]]:
        order = self.order(start.epoch)  # once for all virtual devices, because an order can be costly
        return [plan._requested(start, order) for plan in self.device_plans()]

    def _requested(self, start: Cursor, order: Order) -> Iterator[PlannedBatch]:
        """Yield this device's batches. A sample is seeded by its position in the epoch."""
        context = self.context
        seed = context.seed
        layout = self.layout()
        purpose = "train" if context.training else "eval"
        seed_epoch = start.epoch if context.training else 0
        step_starts = count(start.position, layout.global_batch_size)
        draws = None
        if context.training and context.max_bad_samples:  # sent with each request: a worker may outlive the epoch
            draws = some_draws(order, self.source.num_samples, seed)
        for block in self.steps_from(start.position).blocks():
            block_seeds = position_seeds(seed, purpose, seed_epoch, block)
            for positions, indices, seeds in zip(block, _rows(order, block), block_seeds, strict=True):
                request = Request(
                    indices,
                    start.epoch,
                    seeds,
                    collate_key=derive_key(seed, f"{purpose} collate", seed_epoch, positions[0], layout.rank),
                    step_key=step_key(seed, start.epoch, next(step_starts), training=context.training),
                    batch_size=layout.batch_size,
                    beside=draws,
                )
                yield PlannedBatch(indices, positions, start.epoch, {}, request=request)


def _rows(order: Order, positions: Ints) -> Any:
    """Return a list of indices for each batch, from positions of shape (steps, batch)."""
    return order(positions.ravel()).reshape(positions.shape).tolist()


class TaskPlan(IndexFeedPlan):
    """As a task of a mixture. In training it never ends: each pass is followed by the next."""

    source: IndexedSource

    def length(self) -> int | None:
        self.layout()  # which refuses a wrong batch size
        return super().length()

    def steps_left(self, cursor: Cursor) -> int | None:
        position = saved_position(cursor)
        return None if self.context.training else len(self._evaluation_steps(position))

    def why_uneven(self) -> str | None:
        return self._evaluation_steps(0).why_uneven()

    def tolerance(self) -> Tolerance | None:
        tolerance = super().tolerance()
        if tolerance is None or not self.context.training:
            return tolerance
        seed = self.context.seed
        return replace(tolerance, beside=some_draws(self.source._order(seed, 0), self.source.num_samples, seed))

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        if self.context.training:
            return self._endless(cursor, ledger)
        return self._planned(self._evaluation_steps(saved_position(cursor)), lambda positions: positions, 0)

    def migrated(self, saved: SavedState) -> SavedState:
        if saved.data.get("source") != self.facts.name:  # its place may be of another kind
            return saved
        position = self.source._migrated(saved.data, self.context.seed, 0, saved_position(saved.cursor))
        if position is None:
            return saved
        return replace(saved, cursor=Cursor(0, 0, {"position": position}), data=self.source._identity())

    def start(self, cursor: Cursor) -> tuple[Order, int]:
        """Return the source's passes, one after another, as one order, and where the task goes on in that."""
        size = self.source.num_samples
        of_pass = lru_cache(maxsize=2)(partial(self.source._order, self.context.seed))

        def order(rising_positions: Ints) -> Ints:
            passes, offsets = np.divmod(rising_positions, size)
            return np.concatenate([of_pass(number)(offsets[passes == number]) for number in np.unique(passes).tolist()])

        return order, saved_position(cursor, self.first_pass(cursor) * size)

    def _evaluation_steps(self, position: int) -> Steps:
        return checked_steps(self.layout(), self.source.num_samples, start=position, training=False, drop_last=False)

    def _endless(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        """Plan about one pass at a time, since each costs a new order."""
        facts = self.facts
        layout = self.layout()
        size = self.source.num_samples
        full_steps = size // layout.global_batch_size
        order, position = self.start(cursor)
        span = max(full_steps, 1) * layout.global_batch_size
        offset = 0
        # A batch that spans two passes can hold a sample twice, which the user's own DataLoader never does.
        if self.context.task_tail and not facts.repeats and not (full_steps and facts.fixed_order):
            span = size
            offset = position % size
        drop_last = self.context.task_tail == "dropped" and full_steps > 0
        for base in count(position - offset, span):
            steps = training_steps(layout, span, start=offset, drop_last=drop_last)
            if line := steps.tail_line():
                ledger.say(f"In each pass of the task {self.context.task!r}: {line}")
            yield from self._planned(steps, order, base)
            offset = 0

    def _planned(self, steps: Steps, order: Order, base: int) -> Iterator[PlannedBatch]:
        """Yield the batches of these steps, whose positions count from ``base`` in the order."""
        bounds = pairwise(base + steps.position_after(taken) for taken in count())
        for block in steps.blocks():
            positions = base + block
            for row, indices in zip(positions, _rows(order, positions), strict=True):
                before, after = next(bounds)
                yield PlannedBatch(indices, row, before // self.source.num_samples, {"position": after})
