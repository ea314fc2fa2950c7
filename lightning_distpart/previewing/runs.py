"""A run that never happens: its epochs' counts, and the samples of any step."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_distpart.core.ledger import SO_FAR
from lightning_distpart.core.plan import Context
from lightning_distpart.core.source import Source, notices_of
from lightning_distpart.order.keys import Ints
from lightning_distpart.order.steps import Layout, Steps, training_steps
from lightning_distpart.previewing.counting import Counts, Traits, as_fractions
from lightning_distpart.previewing.simulation import GlobalBatch, Simulation
from lightning_distpart.sources.indexed import EpochPlan
from lightning_distpart.sources.stream.plans import StreamPlan


@dataclass(frozen=True)
class EpochPreview:
    """The counts of one previewed epoch, over all ranks. A count that cannot be known is None.

    Attributes:
        epoch: The epoch, counting from 0.
        steps: The number of global batches.
        samples_by_rank: The number of samples that each rank gets.
        unique: The number of distinct samples.
        repeated: The draws of a sample after its first in this epoch.
        dropped: The draws that the end of the epoch leaves out, and the samples that `Bucketed` skips.
        shares: Each class's or task's share, from 0 to 1. They count samples, or batches for ``mix="step"``.
        padding: The part of the tokens that is padding, if each batch is padded to its longest sample or packed.
        shards_in_a_batch: For sharded data, how many shards the median batch of a rank is from.
        row_shares: Each packed task's share of the packed rows.
        token_shares: Each packed task's share of their tokens.
    """

    epoch: int
    steps: int
    samples_by_rank: list[int]
    unique: int | None
    repeated: int | None
    dropped: int | None
    shares: dict[Any, float]
    padding: float | None
    shards_in_a_batch: int | None
    row_shares: dict[Any, float]
    token_shares: dict[Any, float]

    @property
    def samples(self) -> int:
        """The number of samples over all ranks."""
        return sum(self.samples_by_rank)


class RandomAccessRun:
    """Any step is worked out by itself."""

    def __init__(self, plan: EpochPlan) -> None:
        self.source = source = plan.source
        self._plan = plan
        layout = plan.layout()
        self._ranks = [
            training_steps(replace(layout, rank=rank), source.num_samples, drop_last=plan.context.drop_last)
            for rank in range(layout.world_size)
        ]
        self.notes = [self._ranks[0].tail_line(), *notices_of(source)]
        self.cut: str | None = None
        """What ``max_samples`` has cut short."""

    def epochs(self, count: int, traits: Traits, max_samples: int) -> Iterator[EpochPreview]:
        steps = self._ranks[0]
        by_rank = [rank.num_samples for rank in self._ranks]
        facts = self.source._facts()
        # An order that covers the dataset has a known number of distinct samples, so it need not be gone through.
        counted = not facts.covers_dataset or any(trait is not None for trait in traits)
        most_steps = max_samples // steps.layout.global_batch_size or 1
        if counted and most_steps < len(steps):
            self.cut = f"Shares and padding are of each epoch's first {most_steps:,} steps. Raise max_samples."
        for epoch in range(count):
            counts = Counts(self.source, traits)
            if counted:
                self._count(epoch, most_steps, counts)
            if facts.covers_dataset:
                unique: int | None = min(facts.dataset_size or 0, steps.size - steps.dropped)
            else:
                unique = None if self.cut else counts.unique()
            yield _epoch_preview(epoch, len(steps), by_rank, counts, unique=unique, dropped=steps.dropped)

    def step(self, step: int, epoch: int | None) -> GlobalBatch:
        length = len(self._ranks[0])
        if epoch is None:
            epoch, step = divmod(step, length)
        elif step >= length:
            raise _no_such_step(step, epoch, length)
        indices, sizes = self._indices(epoch, step)
        return GlobalBatch(self.source._names_of(indices.tolist()), sizes)

    def _indices(self, epoch: int, step: int) -> tuple[Ints, list[int]]:
        """Return a step's indices, rank after rank, and the size of each rank's batch."""
        runs = [rank.positions(step) for rank in self._ranks]
        return self._plan.order(epoch)(np.fromiter(itertools.chain(*runs), np.int64)), list(map(len, runs))

    def _count(self, epoch: int, most_steps: int, counts: Counts) -> None:
        steps = self._ranks[0]
        order = self._plan.order(epoch)
        size = steps.layout.batch_size
        batches = min(steps.full, most_steps) * len(self._ranks)
        for block in Steps(Layout(0, 1, size), batches * size, 0, batches).blocks():  # as if one rank had them all
            counts.add(order(block.ravel()), [size] * len(block))
        if steps.short and not self.cut:
            counts.add(*self._indices(epoch, steps.full))


class SimulatedRun:
    """A step is reached by going through those before it."""

    def __init__(self, source: Source, context: Context) -> None:
        self.source = source._without_data()
        self._tasks = source._facts().tasks
        self._context = context
        self.notes: list[str | None] = []
        self.cut: str | None = None

    def epochs(self, count: int, traits: Traits, max_samples: int) -> Iterator[EpochPreview]:
        simulation = Simulation(self.source, self._context)
        facts = self.source._facts()
        plan = simulation.schedule.plan
        ledger = simulation.schedule.ledger
        for epoch in range(count):
            counts = Counts(self.source, traits)
            by_rank = np.zeros(self._context.placement.devices().stop, np.int64)
            steps = samples = 0
            for step in simulation.epoch():
                if samples >= max_samples:
                    self.cut = f"The preview stops after {steps:,} steps of epoch {epoch}. Raise max_samples."
                    break
                counts.add_step(step)
                by_rank += step.sizes
                samples += len(step.samples)
                steps += 1
            unique = counts.unique()
            if facts.streamed and not (facts.tasks or facts.repeats):  # only its ending repeats
                unique = samples - ledger.repeated
            dropped: int | None = ledger.dropped + facts.skipped
            if self.cut:
                dropped = None
            elif ledger.unknown_loss or (facts.unit == "batches" and not facts.repeats):
                # Shards of unknown sizes or whole batches were left unread, so the ledger knows only part of the loss.
                size = plan.count_pass(epoch, max_samples) if isinstance(plan, StreamPlan) else facts.size
                dropped = size and size - samples + ledger.repeated
            yield _epoch_preview(epoch, steps, by_rank.tolist(), counts, unique=unique, dropped=dropped)
            if self.cut:
                break
        # Counts that a stream reports on its way are left to the last ones.
        self.notes += sorted(line for line in ledger.logged if SO_FAR not in line)

    def step(self, step: int, epoch: int | None) -> GlobalBatch:
        simulation = Simulation(self.source, self._context)
        schedule = simulation.schedule
        if epoch and not schedule.plan.runs_on:
            schedule.go_to_epoch(epoch)
        behind = 0
        while epoch is None or schedule.start.epoch <= epoch:
            is_counted = epoch in (None, schedule.start.epoch)
            for found in simulation.epoch(names_rows=True):
                if is_counted and behind == step:
                    return self._named(found)
                behind += is_counted
        raise _no_such_step(step, epoch, behind)

    def _named(self, step: GlobalBatch) -> GlobalBatch:
        if not self._tasks:
            return step
        return step._replace(samples=[(task, *self._tasks[task]._names_of([one])) for task, one in step.samples])


def _epoch_preview(
    epoch: int, steps: int, by_rank: list[int], counts: Counts, *, unique: int | None, dropped: int | None
) -> EpochPreview:
    return EpochPreview(
        epoch=epoch,
        steps=steps,
        samples_by_rank=by_rank,
        unique=unique,
        repeated=None if unique is None else sum(by_rank) - unique,
        dropped=dropped,
        shares=counts.shares(),
        padding=counts.padding(),
        shards_in_a_batch=counts.shards_in_a_batch(),
        row_shares=as_fractions(counts.rows),
        token_shares=as_fractions(counts.tokens),
    )


def _no_such_step(step: int, epoch: int, length: int) -> ValueError:
    return ValueError(
        f"Epoch {epoch} has {length} steps, so there is no step {step} in it. Leave epoch out to count over the run."
    )
