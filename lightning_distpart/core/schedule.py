"""How far one rank has come through a source.

A `Plan` keeps no position. The `Schedule` does: it runs the plan from its cursor, moves the cursor as batches are
handed out, and follows the epochs that a user or a framework sets. A loader shows it as its ``sampler``.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from lightning_distpart.arguments import whole_number
from lightning_distpart.core.bad_samples import BadSampleLog
from lightning_distpart.core.changes import OnDataChange, resume_cursor
from lightning_distpart.core.empty_batches import OnSkip, no_limit, readable_batches
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Batch, Context, Plan, Runtime
from lightning_distpart.core.source import Source, notices_of
from lightning_distpart.core.state import START, Cursor, SavedState
from lightning_distpart.core.weights import restore_weights, saved_weights, take_up_weights
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import warn
from lightning_distpart.order.keys import derive_key
from lightning_distpart.workers.processes import LoadOptions, Workers
from lightning_distpart.workers.tolerance import Changes


class GivenBatch(NamedTuple):
    """A batch that a pass has handed out."""

    number: int
    """From 1. It counts on through an epoch's laps."""
    lap: int
    ids: Sequence[Any]
    plan: Plan
    changes: Changes | None
    cursor: Cursor
    """The place after it."""

    def names(self) -> list[Any] | None:
        """Return what the user calls its samples, if that is known."""
        names = self.plan.names_of(self.ids)
        return names if names is None or self.changes is None else self.changes.renamed(names)


class Schedule(DistributedSampler[int]):
    """The sampler of a `PartitionedLoader`: a source's plan, and the position in it.

    Being a `DistributedSampler` keeps Lightning from sharding it again.
    """

    _framework_epoch: int | None = None
    """The epoch that `set_epoch` has put it in, unless it has been moved by other means since."""
    lap = 0
    """The passes of that epoch before the present one. See `stay_in_epoch`."""
    _epoch_offset = 0
    """How far the epoch is ahead of a framework's count."""
    _epoch_was_set = False
    _just_restored = False
    _is_reordered = False
    """Whether new weights have changed an order of samples since the last pass began."""
    _last_ids: Sequence[Any] | None = None
    """Those of the batch that is being handed out, while the batch sampler is asked for them."""
    given: tuple[GivenBatch, ...] = ()
    """The batches of the last two steps, because Lightning is at most one behind."""
    _in_a_step = 1
    _is_for_trainer = False
    _is_prefetched = False
    """Whether a batch was taken before its epoch was set. A Trainer that does so stays one batch ahead."""
    has_run_out = False
    """Whether the latest pass has been asked for a batch after its last."""

    def __init__(self, source: Source, context: Context, ledger: Ledger | None = None) -> None:
        if not context.training:
            source._require_exact_evaluation()
        self.source = source
        self.plan: Plan = source._plan(context)
        self.ledger = ledger or Ledger()
        self.ledger.placement = context.placement
        self.ledger.bad_samples = BadSampleLog(context.max_bad_samples, training=context.training)
        self.seed = context.seed
        self.training = context.training
        self.drop_last = context.drop_last
        self.start = START
        """Where the next pass begins. A pass that is abandoned leaves it as it was."""
        self.reached = self.start
        """The place after the last batch that was handed out."""
        self.plan.check()

    @property
    def turns(self) -> int:
        """The batches in a step: one for each virtual device that this rank stands for."""
        return len(self.plan.devices())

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
        batch_sampler: Iterable[list[Any]] | None = None,
        *,
        is_for_trainer: bool = False,
        on_skip: OnSkip = no_limit,
    ) -> Iterator[Batch]:
        """Yield the rest of the epoch, and move the position along.

        The audit, and Lightning in ``predict``, wrap the batch sampler to learn which samples are in a batch. Such a
        wrapper is asked once for each batch, and `batches` then gives it that batch's ids.
        """
        plan = self.plan
        if self.training and not (self.start.position or self.start.ended or self.lap):
            self.take_up_weights(Plan.team(plan), all_are_here=False)
        if self._is_reordered and (plan.runs_on or plan.context.max_bad_samples):
            workers.close()  # they have planned ahead, or choose substitutes, by the old weights
        self._is_reordered = False
        start = cursor = self.reached = self.start
        self.has_run_out = False
        self._is_for_trainer = is_for_trainer
        self._in_a_step = self.turns if self.training else 1
        self.ledger.start_epoch()
        for notice in notices_of(self.source):
            self.ledger.say(notice)
        if not start.ended:
            plan.report_tail(start, self.ledger)
        if plan.context.max_bad_samples and Plan.team(plan).has_store:
            self.ledger.bad_samples.share_with_ranks(self.description())
        wrapper = None if isinstance(batch_sampler, ScheduledBatches | None) else iter(batch_sampler)
        runtime = Runtime(options, workers, self.ledger, self._epoch_was_set)
        first = self.given[-1].number + 1 if self.lap and self.given else 1
        for count, (batch, changes, ids, cursor) in enumerate(readable_batches(plan, start, runtime, on_skip), first):
            given = GivenBatch(count, self.lap, ids, plan, changes, cursor)
            self.given = (*self.given[1 - 2 * self._in_a_step :], given)
            if wrapper is not None:
                self._last_ids = ids if changes is None else changes.kept(ids)
                next(wrapper)
            self._record(start, cursor)
            yield batch
        self._record(start, self.plan.at_end(cursor))
        self.reached = self.start
        self.has_run_out = True

    def take_up_weights(self, team: Team, *, all_are_here: bool) -> None:
        """Begin an epoch with the weights that have been assigned since the last one began."""
        self._is_reordered |= take_up_weights(
            self.source, self.plan.first_pass(self.start), team, all_are_here=all_are_here
        )

    def last_step(self) -> tuple[GivenBatch, ...]:
        """Return the latest batch, or in training the latest one of each of this rank's virtual devices."""
        return self.given[-self._in_a_step :]

    def peek(self, options: LoadOptions) -> Iterator[Batch]:
        """Yield this rank's batches of a whole epoch, without the other ranks and without moving."""
        plan = self.peek_plan(options.num_workers)
        start = self.start
        if start.position or start.ended:
            start = Cursor(start.epoch, 0)
        ledger = Ledger(quiet=True, bad_samples=BadSampleLog(plan.context.max_bad_samples))
        runtime = Runtime(replace(options, persistent_workers=False), Workers(), ledger)
        for batch, *_ in readable_batches(plan, start, runtime, no_limit):
            yield batch

    def peek_plan(self, workers: int) -> Plan:
        context = replace(self.plan.context, peek=True, team=Team(1), workers=workers)
        plan: Plan = self.source._for_peek()._plan(context)
        return plan

    def batches(self) -> Iterator[list[Any]]:
        """Yield the ids of each batch: within `run`, of the one that it is handing out."""
        while (ids := self._last_ids) is not None:
            self._last_ids = None
            yield list(ids)
        yield from self.plan.batches(self.start)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.plan.batches(self.start))

    def __len__(self) -> int:
        return sum(plan.num_indices() for plan in self.plan.device_plans())

    def why_uneven(self) -> str | None:
        devices = self.plan.devices()
        if devices.stop % devices.step:
            return (
                f"a limit on batches counts for each of {devices.stop} virtual devices, which {devices.step} ranks do "
                "not share equally. Leave the limit out, or sync"
            )
        return self.plan.why_uneven() or self.ledger.uneven

    def description(self) -> dict[str, object]:
        """Return what all ranks must have in common."""
        self.plan.prepare()
        self.plan.length()
        return self.plan.description()

    def saved_state(self, cursor: Cursor) -> SavedState:
        self.plan.prepare()
        return SavedState(
            cursor,
            self.seed,
            self.source._identity(),
            self.source._shard_lists(),
            weights=saved_weights(self.source),
            as_ddp=self.plan.context.as_ddp,
        )

    def with_present_weights(self, state: SavedState) -> SavedState:
        return replace(state, weights=saved_weights(self.source))

    def cursor_from(self, saved: SavedState, on_data_change: OnDataChange) -> Cursor:
        """Return where to go on with the present data."""
        self.plan.prepare()
        cursor = resume_cursor(saved, self.plan, on_data_change, self.ledger)
        restore_weights(self.source, saved.weights)
        self.plan.steps_left(cursor)  # which refuses a damaged location before any step
        return cursor

    def cursor_after(self, start: Cursor, steps: int) -> Cursor:
        """Return the place after so many steps of the running pass."""
        if (cursor := self.plan.cursor_at(start, steps)) is not None:
            return cursor
        given = self.given_by(steps)
        return start if given is None else given.cursor

    def consumed(self) -> Cursor:
        """Return the place after the last batch that was handed out, unless a Trainer has only fetched that ahead."""
        if self.training and self._is_for_trainer and self._is_prefetched and self.reached is not self.start:
            return self.cursor_after(self.start, self.given[-1].number - 1)
        return self.reached

    def given_by(self, steps: int) -> GivenBatch | None:
        """Return the last batch of so many steps. They may be at most one behind those that have been handed out."""
        return next((given for given in reversed(self.given) if given.number <= steps * self._in_a_step), None)

    def start_of(self, epoch: int, after: Cursor) -> Cursor:
        """Return where an epoch begins. Data that runs on keeps its place from the cursor ``after``."""
        carried = self.plan.runs_on and not self.plan.context.frozen and epoch > after.epoch
        return Cursor(epoch, 0, after.location if carried else None)

    def seek(self, cursor: Cursor) -> None:
        self.start = self.reached = cursor
        self._just_restored = False
        self._epoch_offset = 0
        self._framework_epoch = None
        self.given = ()
        self._set_lap(0)

    def enter_lap(self, cursor: Cursor, lap: int) -> None:
        """Go to a place in an epoch in which the data may be gone through several times."""
        self.seek(cursor)
        self._framework_epoch = cursor.epoch
        self._set_lap(lap)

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
            warn(
                f"set_epoch({epoch}) discards the restored position, {self.plan.steps_taken(self.start)} steps into "
                f"epoch {self.start.epoch}. To go on from there, start your loop at loader.epoch."
            )
        self.start = self.reached = self.start_of(epoch, self.reached)
        self._just_restored = False

    def set_epoch(self, epoch: int) -> None:
        """Follow a framework's count of epochs. Fabric's starts from 0 again after a restore."""
        has_begun = self.reached is not self.start
        if has_begun and epoch == self.start.epoch and self.plan.length() is None:
            self._is_prefetched = True
        if self._just_restored:
            self._epoch_offset = max(self.start.epoch - epoch, 0)
        if self.lap and self.plan.runs_on:  # its laps were epochs of their own
            first_unused = self.start.epoch + (has_begun and not self.reached.ended)
            self._epoch_offset = first_unused - epoch
        self._set_lap(0)
        self.go_to_epoch(epoch + self._epoch_offset)
        self._framework_epoch = self.start.epoch

    def stay_in_epoch(self) -> None:
        """Prepare a pass that may not be the epoch's first: Lightning cycles the shorter of several training loaders.

        As the next epoch it would come again when that is set. So it has this epoch's number, and a seed of its own.
        """
        if self._framework_epoch is None or self.start.epoch == self._framework_epoch:
            return
        self._set_lap(self.lap + 1)
        if not self.plan.runs_on:
            self.start = Cursor(self._framework_epoch, 0)

    def _set_lap(self, lap: int) -> None:
        if lap != self.lap and not (self.plan.runs_on or self.plan.context.frozen):
            self.replan(seed=derive_key(self.seed, "extra pass", lap) if lap else self.seed)
        self.lap = lap

    def _record(self, start: Cursor, reached: Cursor) -> None:
        """Note how far the pass from ``start`` has handed out batches, unless the position has been set since."""
        self._just_restored = False
        if self.start is start:
            self.reached = reached
            if self.plan.is_end(reached):
                self.start = self.start_of(start.epoch + 1 if self.training else start.epoch, reached)


class ScheduledBatches:
    """The batch sampler of a `PartitionedLoader`. Lightning rebuilds it from these three attributes."""

    def __init__(self, sampler: Schedule, batch_size: int | None, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        if (length := self.sampler.plan.length()) is None:
            raise TypeError("A stream has no length. Give it steps_per_epoch, or give its shards' sizes.")
        if self.sampler.training or self.sampler.turns == 1:
            return length * self.sampler.turns
        return sum(plan.length() for plan in self.sampler.plan.device_plans())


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
