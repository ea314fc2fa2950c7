"""The base of sources that order samples. A subclass writes `_order`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from lightning_distpart.arguments import MOST_SAMPLES, epoch_length
from lightning_distpart.order.keys import Ints, Order, derive_key
from lightning_distpart.order.steps import Steps, checked_steps, evaluation_steps, in_turn, training_steps
from lightning_distpart.order.substitutes import some_draws
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.epochs import tell_epoch
from lightning_distpart.runtime.fetch import Fetcher, Request, ToldEpoch, step_key
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Batch, Context, Plan, Runtime
from lightning_distpart.runtime.seeding import position_seeds
from lightning_distpart.runtime.source import Facts, Identity
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.runtime.tolerance import Tolerance
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.index_feed import IndexFeedPlan, PlannedBatch, saved_position

_BLOCK = 1024


class IndexedSource(MapSource):
    """A source whose epoch is ``num_samples`` indices into a dataset."""

    def __init__(self, dataset: Indexable, num_samples: int | None) -> None:
        super().__init__(dataset)
        self._num_samples = (
            self._size if num_samples is None else epoch_length("num_samples", num_samples, MOST_SAMPLES)
        )

    @property
    def num_samples(self) -> int:
        """The number of draws in one epoch, over all ranks."""
        return self._num_samples

    @abstractmethod
    def _order(self, seed: int, epoch: int) -> Order:
        """Return the epoch as a function from positions to dataset indices."""

    def _evaluation_order(self, seed: int) -> Order | None:
        """Return None for the dataset's own order."""
        return None

    def _describe(self) -> Facts:
        return super()._describe()._replace(size=self._num_samples, repeats=self._num_samples > self._size)

    def _plan(self, context: Context) -> Plan:
        return EpochPlan(self, context) if context.task is None else TaskPlan(self, context)

    def _resize(self, num_samples: int) -> None:
        self._num_samples = num_samples
        vars(self).pop("_known_facts", None)

    def _sizes(self) -> Identity:
        """Return the part of the identity that all such sources have."""
        return {"size": self._size, "num_samples": self._num_samples, **self._selection}


class EpochPlan(Plan):
    """An epoch is a known number of positions, and the cursor counts those that all ranks have taken."""

    source: IndexedSource
    random_access = True
    _of_running_pass: tuple[Cursor, Steps] | None = None

    def steps_from(self, position: int) -> Steps:
        context, size = self.context, self.source.num_samples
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
        if self._of_running_pass is None or self._of_running_pass[0] is not start:  # a Trainer asks at every step
            self._of_running_pass = start, self.steps_from(start.position)
        return Cursor(start.epoch, self._of_running_pass[1].position_after(steps))

    def at_end(self, cursor: Cursor) -> Cursor:
        return Cursor(cursor.epoch, self.source.num_samples)

    def is_end(self, cursor: Cursor) -> bool:
        return cursor.position >= self.source.num_samples

    def why_uneven(self) -> str | None:
        return self.steps_from(0).why_uneven()

    def report_tail(self, cursor: Cursor, ledger: Ledger) -> None:
        steps = self.steps_from(cursor.position)
        if line := steps.tail_line():
            ledger.say(line, rank=steps.layout.rank)

    def order(self, epoch: int) -> Order:
        source, context = self.source, self.context
        if context.training:
            return source._order(context.seed, 0 if context.frozen else epoch)
        return source._evaluation_order(context.seed) or _dataset_order

    def batches(self, start: Cursor) -> Iterator[list[int]]:
        order = self.order(start.epoch)
        return in_turn([plan._own_batches(order, start) for plan in self.device_plans()])

    def _own_batches(self, order: Order, start: Cursor) -> Iterator[list[int]]:
        for positions in self.steps_from(start.position).blocks():
            yield from _rows(order, positions)

    def run(self, start: Cursor, runtime: Runtime) -> Iterator[tuple[Batch, None, Cursor]]:
        dataset, options, steps = self.source.dataset, runtime.options, self.steps_from(start.position)
        # A peek must not reset a dataset that training shares, and neither must evaluation unless it is asked to.
        if not self.context.peek and (self.context.training or runtime.epoch_was_set):
            tell_epoch(dataset, start.epoch)
        self.source._require_unchanged_size()
        self.report_tail(start, runtime.ledger)
        if not self.context.training and not runtime.exact_means:
            _report_unequal_shares(steps, runtime.ledger)
        if not steps:
            return
        collate, tolerance = self.source._watched(options.collate), self.source._tolerance(self.context)
        fetcher = Fetcher(dataset, collate, options.seed_samples, ToldEpoch(start.epoch), tolerance)
        requests, turns = self._requests(start, runtime.batch_sampler, fetcher), len(self.devices())
        for taken, batch in enumerate(runtime.workers.fetch(fetcher, requests, options), 1):
            yield batch, None, Cursor(start.epoch, steps.position_after(taken // turns))

    def _requests(self, start: Cursor, batch_sampler: Iterable[list[int]], fetcher: Fetcher) -> Iterator[Request]:
        """Yield each batch's indices with their seeds."""
        batches = iter(batch_sampler)
        if not fetcher.needs_seeds:
            yield from (Request(indices, start.epoch) for indices in batches)
            return
        requests = in_turn([plan._seeded_requests(start, batches, fetcher) for plan in self.device_plans()])
        if self.context.training and self.context.max_bad_samples:
            # These travel with each request, because a persistent worker outlives the epoch.
            draws = some_draws(self.order(start.epoch), self.source.num_samples, self.context.seed)
            requests = (request._replace(beside=draws) for request in requests)
        yield from requests

    def _seeded_requests(self, start: Cursor, batches: Iterator[list[int]], fetcher: Fetcher) -> Iterator[Request]:
        seed, training, epoch = self.context.seed, self.context.training, start.epoch
        steps = self.steps_from(start.position)
        layout = steps.layout
        purpose, seed_epoch = ("train", epoch) if training else ("eval", 0)
        step_starts, collate_key, key = count(start.position, layout.global_batch_size), 0, 0
        for positions in steps.blocks():
            block_seeds = position_seeds(seed, purpose, seed_epoch, positions, key_alone=not fetcher.seeds_reads)
            for first, seeds in zip(positions[:, 0].tolist(), block_seeds, strict=True):
                if fetcher.has_own_collate:
                    collate_key = derive_key(seed, f"{purpose} collate", seed_epoch, first, layout.rank)
                if fetcher.reads_whole_batches:
                    key = step_key(seed, epoch, next(step_starts), training=training)
                yield Request(next(batches), epoch, seeds, collate_key, key, layout.batch_size)


def _rows(order: Order, positions: Ints) -> list[list[int]]:
    """Return the indices of each batch, from positions of shape (steps, batch)."""
    return cast("list[list[int]]", order(positions.ravel()).reshape(positions.shape).tolist())


def _dataset_order(positions: Ints) -> Ints:
    return positions


def _report_unequal_shares(steps: Steps, ledger: Ledger) -> None:
    if steps.size % steps.layout.world_size:
        ledger.say(
            f"The {steps.layout.world_size} ranks evaluate unequal shares of {steps.size} samples, so weight each "
            "rank's mean by its count. self.log(..., sync_dist=True) does that exactly only if the Trainer is "
            "given a PartitionedDataModule itself, not its loaders.",
            rank=steps.layout.rank,
        )


class RunningOrder:
    """A source's passes, one after another, as one order."""

    def __init__(self, source: IndexedSource, seed: int) -> None:
        self.size = source.num_samples
        self._of_pass: Callable[[int], Order] = lru_cache(maxsize=2)(partial(source._order, seed))

    def __call__(self, positions: Ints) -> Ints:
        """Return the indices at positions that are in rising order."""
        passes, offsets = np.divmod(positions, self.size)
        if passes[0] == passes[-1]:
            return self._of_pass(int(passes[0]))(offsets)
        numbers, starts = np.unique(passes, return_index=True)
        parts = zip(numbers.tolist(), np.split(offsets, starts[1:]), strict=True)
        return np.concatenate([self._of_pass(number)(part) for number, part in parts])


class RunningStart(NamedTuple):
    """Where a task goes on in its running order."""

    order: RunningOrder
    position: int


class TaskPlan(IndexFeedPlan):
    """As a task of a mixture. In training it never ends: each pass is followed by the next."""

    source: IndexedSource

    def length(self) -> int | None:
        self.layout()
        return self.steps_left(Cursor(0, 0))

    def steps_left(self, cursor: Cursor) -> int | None:
        position = saved_position(cursor.location)
        return None if self.context.training else len(self._evaluation_steps(position))

    def why_uneven(self) -> str | None:
        return self._evaluation_steps(0).why_uneven()

    def tolerance(self) -> Tolerance | None:
        tolerance, source, seed = super().tolerance(), self.source, self.context.seed
        if tolerance is None or not self.context.training:
            return tolerance
        return replace(tolerance, beside=some_draws(source._order(seed, 0), source.num_samples, seed))

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        if self.context.training:
            start = self.start(cursor)
            return self._pass_by_pass(start, ledger) if self._keeps_passes_apart() else self._endless(start)
        steps = self._evaluation_steps(saved_position(cursor.location))
        rows = enumerate((row for block in steps.blocks() for row in block), 1)
        return (PlannedBatch(row.tolist(), row, 0, {"position": steps.position_after(taken)}) for taken, row in rows)

    def start(self, cursor: Cursor) -> RunningStart:
        position = saved_position(cursor.location, self.first_pass(cursor) * self.source.num_samples)
        return RunningStart(RunningOrder(self.source, self.context.seed), position)

    def _keeps_passes_apart(self) -> bool:
        """A batch that spans two passes can hold a sample twice, which the user's own DataLoader never does."""
        facts, is_small = self.source._facts(), self.source.num_samples < self.layout().global_batch_size
        return self.context.task_tail is not None and not facts.repeats and (is_small or not facts.fixed_order)

    def _pass_by_pass(self, start: RunningStart, ledger: Ledger) -> Iterator[PlannedBatch]:
        layout, order, size = self.layout(), start.order, start.order.size
        drop_last = self.context.task_tail == "dropped" and size >= layout.global_batch_size
        first_pass, offset = divmod(start.position, size)
        for number in count(first_pass):
            steps, base = training_steps(layout, size, start=offset, drop_last=drop_last), number * size
            if line := steps.tail_line():
                ledger.say(f"In each pass of the task {self.context.task!r}: {line}", rank=layout.rank)
            taken, offset = 0, 0
            for positions in steps.blocks():
                for row, indices in zip(base + positions, _rows(order, base + positions), strict=True):
                    taken += 1
                    yield PlannedBatch(indices, row, number, {"position": base + steps.position_after(taken)})

    def _evaluation_steps(self, position: int) -> Steps:
        return checked_steps(self.layout(), self.source.num_samples, start=position, training=False, drop_last=False)

    def _endless(self, start: RunningStart) -> Iterator[PlannedBatch]:
        layout, (order, position) = self.layout(), start
        step = layout.global_batch_size
        steps = max(min(_BLOCK // layout.batch_size, order.size // step), 1)  # each pass costs a new order
        mine = layout.own_positions(0, steps)
        for first in count(position, steps * step):
            positions = first + mine
            for row, indices in enumerate(_rows(order, positions)):
                at = first + row * step
                yield PlannedBatch(indices, positions[row], at // order.size, {"position": at + step})
