"""How far one rank has come through a source."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from lightning_distpart.arguments import whole_number
from lightning_distpart.errors import PartitionWarning
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.bad_samples import BadSampleLog
from lightning_distpart.runtime.changes import OnDataChange, resume_cursor
from lightning_distpart.runtime.empty_batches import OnSkip, no_limit, without_empty_batches
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Batch, Context, Plan, Runtime
from lightning_distpart.runtime.source import Source, notices_of
from lightning_distpart.runtime.state import Cursor, SavedState
from lightning_distpart.runtime.tolerance import Changes, PatchedBatch
from lightning_distpart.runtime.workers import LoadOptions, Workers


class GivenBatch(NamedTuple):
    """A batch that a pass has handed out."""

    number: int
    """In its pass, from 1."""
    ids: Sequence[Any]
    plan: Plan
    changes: Changes | None = None

    def names(self) -> list[Any] | None:
        names = self.plan.names_of(self.ids)
        return names if names is None or self.changes is None else self.changes.renamed(names)


class Schedule(DistributedSampler[int]):
    """The sampler of a `PartitionedLoader`: a source's plan, and the position in it.

    Being a `DistributedSampler` keeps Lightning from sharding it again.
    """

    _framework_epoch: int | None = None
    """The epoch that `set_epoch` has put it in, unless it has been moved by other means since."""
    _extra_passes = 0
    given: tuple[GivenBatch, ...] = ()
    """The last two batches, because Lightning is at most one behind."""
    has_run_out = False
    """Whether the latest pass has been asked for a batch after its last."""

    def __init__(self, source: Source, context: Context, ledger: Ledger | None = None) -> None:
        if not context.training:
            source._require_exact_evaluation()
        self.source, self.plan, self.ledger = source, source._plan(context), ledger or Ledger()
        self.ledger.bad_samples = BadSampleLog(context.max_bad_samples, training=context.training)
        self.seed, self.training, self.drop_last = context.seed, context.training, context.drop_last
        self.start = Cursor(0, 0)
        """Where the next pass begins. A pass that is abandoned leaves it as it was."""
        self.reached = self.start
        self._epoch_was_set = self._just_restored = False
        self._epoch_offset = 0
        self._last_steps: tuple[tuple[int, Cursor], ...] = ()
        self._last_ids: Sequence[Any] | None = None
        self.plan.check()

    @property
    def turns(self) -> int:
        """The batches in a step: one for each virtual device that this rank stands for."""
        return 1 if self.plan.context.placement.virtual_devices is None else len(self.plan.devices())

    def replan(self, **changes: Any) -> None:
        """Go on with another `Context`."""
        self.plan = self.source._plan(replace(self.plan.context, **changes))

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self.replan(seed=seed)

    def run(
        self,
        options: LoadOptions,
        workers: Workers,
        batch_sampler: Iterable[list[Any]],
        *,
        exact_means: bool = False,
        on_skip: OnSkip = no_limit,
    ) -> Iterator[Batch]:
        """Yield the rest of the epoch, and move the position along."""
        start = cursor = self.reached = self.start
        self.ledger.start_epoch()
        for notice in notices_of(self.source):
            self.ledger.say(notice, rank=self.plan.layout().rank)
        self._last_steps, self.has_run_out, watched = (), False, None
        plan, asked = self.plan, _AskedBatches(batch_sampler)
        is_watched = type(batch_sampler) not in (ScheduledBatches, DerivedBatches)  # as by the audit, or in predict
        if plan.context.max_bad_samples and Plan.team(plan).has_store:
            self.ledger.bad_samples.share_with_ranks(self.description())
        runtime = Runtime(options, workers, self.ledger, asked, exact_means, self._epoch_was_set)
        for count, (batch, ids, cursor) in enumerate(_steps(plan, start, runtime, on_skip), 1):
            changes = None
            if type(batch) is PatchedBatch:
                batch, changes = batch
                self.ledger.bad_samples.add(changes.bad, replaced=self.training)
            given = GivenBatch(count, asked.indices.popleft() if ids is None else ids, plan, changes)
            self.given = (*self.given[-1:], given)
            if ids is not None:
                # Lightning is at most one batch behind.
                self._last_steps = (*self._last_steps[-1:], (count, cursor))
            if ids is not None and is_watched:
                self._last_ids = ids if changes is None else changes.kept(ids)
                if watched is None:
                    watched = iter(batch_sampler)
                next(watched)
            self._record(start, cursor)
            yield batch
        self._record(start, self.plan.at_end(cursor))
        self.reached, self.has_run_out = self.start, True

    def peek(self, options: LoadOptions) -> Iterator[Batch]:
        """Yield this rank's batches of a whole epoch, without the other ranks and without moving."""
        plan, start = self.peek_plan(options.num_workers), self.start
        if start.position or start.ended:
            start = Cursor(start.epoch, 0)
        batch_sampler = plan.batches(start) if plan.random_access else ()
        ledger = Ledger(quiet=True, bad_samples=BadSampleLog(plan.context.max_bad_samples, training=self.training))
        runtime = Runtime(replace(options, persistent_workers=False), Workers(), ledger, batch_sampler)
        for batch, _, _ in _steps(plan, start, runtime, no_limit):
            if type(batch) is PatchedBatch:
                batch, changes = batch
                ledger.bad_samples.add(changes.bad, replaced=self.training)
            yield batch

    def peek_plan(self, workers: int) -> Plan:
        return self.source._for_peek()._plan(replace(self.plan.context, peek=True, team=Team(1), workers=workers))

    def batches(self) -> Iterator[list[Any]]:
        """Yield the ids of each batch: those of the step that was just taken, where they are not known beforehand."""
        while self._last_ids is not None:
            ids, self._last_ids = self._last_ids, None
            yield list(ids)
        yield from self.plan.batches(self.start)

    def __iter__(self) -> Iterator[int]:
        if not self.plan.random_access:
            raise TypeError(f"A {type(self.source).__name__} has no indices to list. Iterate its loader.")
        return chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return sum(plan.num_indices() for plan in self.plan.device_plans())

    def why_uneven(self) -> str | None:
        return self.plan.why_uneven() or self.ledger.uneven

    def description(self) -> dict[str, object]:
        """Return what all ranks must have in common."""
        self.plan.prepare()
        self.plan.length()
        return self.plan.description()

    def saved_state(self, cursor: Cursor) -> SavedState:
        self.plan.prepare()
        source, shortcut = self.source, self.source._shortcut(0 if self.plan.context.frozen else cursor.epoch)
        return SavedState(
            cursor,
            self.seed,
            source._identity(),
            source._shard_lists(),
            shortcut=shortcut,
            as_ddp=self.plan.context.as_ddp,
        )

    def cursor_from(self, saved: SavedState, on_data_change: OnDataChange) -> Cursor:
        """Return where to go on with the present data."""
        self.plan.prepare()
        if saved.shortcut is not None and saved.data == self.source._identity():
            self.source._take_shortcut(saved.shortcut)
        cursor = resume_cursor(saved, self.plan, on_data_change, self.ledger)
        self.plan.steps_left(cursor)  # which refuses a damaged location before any step
        return cursor

    def cursor_after(self, start: Cursor, count: int) -> Cursor:
        """Return the place after ``count`` batches of the running pass."""
        if (cursor := self.plan.cursor_at(start, count // self.turns)) is not None:
            return cursor
        return dict(self._last_steps)[count] if count else start

    def start_of(self, epoch: int, after: Cursor) -> Cursor:
        carried = self.plan.runs_on and not self.plan.context.frozen and epoch > after.epoch
        return Cursor(epoch, 0, after.location if carried else None)

    def seek(self, cursor: Cursor) -> None:
        self.start = self.reached = cursor
        self._just_restored, self._epoch_offset, self._framework_epoch = False, 0, None

    def restore(self, cursor: Cursor) -> None:
        self.seek(cursor)
        self._just_restored = True

    def go_to_epoch(self, epoch: int) -> None:
        """Start at ``epoch``. A restored position in that same epoch is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        self._epoch_was_set = True
        if epoch == self.start.epoch:
            self.reached = self.start
            return
        if self._just_restored and self.start.position and self.plan.steps_left(self.start) != 0:
            warnings.warn(
                f"set_epoch({epoch}) discards the restored position, {self.plan.steps_taken(self.start)} steps into "
                f"epoch {self.start.epoch}. To go on from there, start your loop at loader.epoch.",
                PartitionWarning,
                stacklevel=3,
            )
        self.start = self.reached = self.start_of(epoch, self.reached)
        self._just_restored = False

    def set_epoch(self, epoch: int) -> None:
        """Follow a framework's count of epochs. Fabric's starts from 0 again after a restore."""
        # Only a Trainer's prefetch takes a step before the epoch is set, and only a DataModule holds that back.
        has_begun = epoch == self.start.epoch and self.reached is not self.start
        if self.training and has_begun and self.plan.length() is None:
            warnings.warn(
                "The Trainer fetches one batch ahead from this stream, so a mid-epoch resume would skip that batch. "
                "For an exact resume, give the stream to a PartitionedDataModule.",
                PartitionWarning,
                stacklevel=2,
            )
        if self._just_restored:
            self._epoch_offset = max(self.start.epoch - epoch, 0)
        if self._extra_passes and self.plan.runs_on:  # its extra passes were epochs of their own
            unused = (
                self.start.epoch + 1 if self.reached is not self.start and not self.reached.ended else self.start.epoch
            )
            self._epoch_offset = unused - epoch
        elif self._extra_passes:
            self.replan(seed=self.seed)
        self.go_to_epoch(epoch + self._epoch_offset)
        self._framework_epoch, self._extra_passes = self.start.epoch, 0

    def stay_in_epoch(self) -> None:
        """Prepare a pass that may not be the epoch's first: Lightning cycles the shorter of several training loaders.

        As the next epoch it would come again when that is set. So it has this epoch's number, and a seed of its own.
        """
        if self._framework_epoch is None or self.start.epoch == self._framework_epoch:
            return
        self._extra_passes += 1
        if not self.plan.runs_on:
            self.start = Cursor(self._framework_epoch, 0)
            if not self.plan.context.frozen:
                self.replan(seed=derive_key(self.seed, "extra pass", self._extra_passes))

    def _record(self, start: Cursor, reached: Cursor) -> None:
        """Note how far the pass from ``start`` has handed out batches, unless the position has been set since."""
        self._just_restored = False
        if self.start is start:
            self.reached = reached
            if self.plan.is_end(reached):
                self.start = self.start_of(start.epoch + 1 if self.training else start.epoch, reached)


def _steps(
    plan: Plan, start: Cursor, runtime: Runtime, on_skip: OnSkip
) -> Iterator[tuple[Batch, Sequence[Any] | None, Cursor]]:
    if plan.context.training or not plan.context.max_bad_samples:
        return plan.run(start, runtime)
    # Those who watch the batch sampler are shown only the samples that could be read, so the plan must go round it.
    asked = _AskedBatches(plan.batches(start) if plan.random_access else ())
    steps = plan.run(start, replace(runtime, batch_sampler=asked))
    with_ids = ((batch, asked.indices.popleft() if ids is None else ids, cursor) for batch, ids, cursor in steps)
    return without_empty_batches(with_ids, plan, runtime.ledger, on_skip)


class _AskedBatches:
    """Passes on a batch sampler's batches, and keeps each until it has been read, however far workers run ahead."""

    def __init__(self, batch_sampler: Iterable[list[Any]]) -> None:
        self._batch_sampler = batch_sampler
        self.indices: deque[list[Any]] = deque()

    def __iter__(self) -> Iterator[list[Any]]:
        for indices in self._batch_sampler:
            self.indices.append(indices)
            yield indices


class ScheduledBatches:
    """The batch sampler of a `PartitionedLoader`. Lightning rebuilds it from these three attributes."""

    def __init__(self, sampler: Schedule, batch_size: int | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        if (length := self.sampler.plan.length()) is None:
            raise TypeError("A stream has no length. Give it steps_per_epoch, or give its shards' sizes.")
        return length * self.sampler.turns


class DerivedBatches(ScheduledBatches):
    """For a loader that was given no ``batch_size``. DeepSpeed needs a number all the same, to report its throughput.

    Lightning rebuilds a batch sampler as its own class, which is how the new loader knows that none was given.
    """

    @property
    def batch_size(self) -> int | None:
        """This device's part of a global batch, or 1 if there is none, as under a token budget."""
        placement = self.sampler.plan.context.placement
        return max((placement.global_batch_size or 1) // placement.devices().stop, 1)

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """It is worked out at each use, because the number of ranks may be known only after the launch."""
