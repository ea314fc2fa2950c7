"""The plans of a `MultiTask`. They hold a plan for each task, and know its source by its facts alone."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lightning_distpart.arguments import MOST_STEPS, epoch_length
from lightning_distpart.order.keys import Floats, derive_key
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.datasets import beneath_subsets
from lightning_distpart.runtime.feeds import Feed, FeedPlan, Services
from lightning_distpart.runtime.fetch import Collate, SeedSamples, ToldEpoch
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.plan import Adapted, Context, SavedData
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.source import TaskName
from lightning_distpart.runtime.state import Cursor, Location, read_count, read_field
from lightning_distpart.sources.multitask.by_sample import MixReaders, SampleMixer
from lightning_distpart.sources.multitask.by_step import EachInTurn, StepMixer, TaskFeeds
from lightning_distpart.sources.multitask.quota import TaskQuota, changed_shares, make_quota, saved_places, turns_done
from lightning_distpart.sources.multitask.task import Task
from lightning_distpart.sources.stream.plans import WholePlan

if TYPE_CHECKING:
    from lightning_distpart.sources.multitask.source import MultiTask


class MixturePlan(FeedPlan):
    """What training and evaluation have in common."""

    source: "MultiTask"

    def __init__(self, source: "MultiTask", context: Context) -> None:
        super().__init__(source, context)
        self._names = list(map(str, source.tasks))
        self._streamed_tasks = sum(task.source._facts().streamed for task in source.tasks.values())
        self._parts = [self._plan_of(name, task) for name, task in source.tasks.items()]

    def task_plans(self) -> Mapping[TaskName, FeedPlan]:
        return dict(zip(self.source.tasks, self._parts, strict=True))

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        jobs: dict[Hashable, Job] = {}
        told: dict[int, ToldEpoch] = {}
        for (name, task), part in zip(self.source.tasks.items(), self._parts, strict=True):
            job = part.jobs(task.collate_fn or collate, seed_samples)[name]
            jobs[name] = job._replace(told=told.setdefault(id(beneath_subsets(task.source.dataset)), part.new_told()))
        return jobs

    def prepare(self) -> None:
        for part in self._parts:
            part.prepare()

    def names_of(self, ids: Sequence[Any]) -> list[Any] | None:
        """An id is a task and the task's own id. The trace holds each task's own."""
        plans, traces, names = self.task_plans(), cast(TracedIds, ids).trace, {}
        for task in {task for task, _ in ids}:
            own_ids = TracedIds([own for of_row, own in ids if of_row == task], traces.get(task))
            if (own_names := plans[task].names_of(own_ids)) is None:
                return None
            names[task] = iter(own_names)
        return [(task, next(names[task])) for task, _ in ids]

    def shard_changes(self, saved: SavedData) -> list[str]:
        changes = zip(self._names, self._parts, strict=True)
        return [
            f"in the task {name!r}, {text}" for name, part in changes for text in part.shard_changes(saved.of(name))
        ]

    def description(self) -> dict[str, object]:
        sizes = ", ".join(str(part.layout().batch_size) for part in self._parts)
        return {**super().description(), "batch size": sizes}

    def why_uneven(self) -> str | None:
        return next(filter(None, (part.why_uneven() for part in self._parts)), None)

    def _plan_of(self, name: TaskName, task: Task) -> FeedPlan:
        placement = self.context.placement
        if task.batch_size is not None or task.global_batch_size is not None:
            placement = placement.resized(task.batch_size, task.global_batch_size)
        seed = derive_key(self.context.seed, f"task {name}")
        changes: dict[str, Any] = {"placement": placement, "seed": seed, "task": name, "task_tail": task._tail}
        changes["in_shared_batches"] = self.context.training and self.source._mix == "sample"
        changes["streamed_tasks"] = self._streamed_tasks
        try:
            plan = task.source._plan(replace(self.context, **changes))
            plan.check()
        except ValueError as error:
            raise ValueError(f"Task {name!r}: {error}") from None
        return cast(FeedPlan, plan)


class EvaluationPlan(MixturePlan):
    """Every task in full, one after another."""

    def team(self) -> Team:
        may_be_a_task_ahead = self.why_uneven() or self.context.max_bad_samples
        return Team(1) if may_be_a_task_ahead else super().team()

    def length(self) -> int | None:
        return self.steps_left(Cursor(0, 0))

    def steps_left(self, cursor: Cursor) -> int | None:
        first, cursors = self._cursors(cursor)
        left = [part.steps_left(at) for part, at in zip(self._parts[first:], cursors[first:], strict=True)]
        if cursor.ended:
            return 0
        return None if None in left else sum(filter(None, left))

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        return Adapted(None) if saved.changed_in(self.source._identity()) else Adapted(location, saved.same_seed)

    def open(self, cursor: Cursor, services: Services) -> Feed:
        first, cursors = self._cursors(cursor)
        return EachInTurn(TaskFeeds(self.task_plans(), cursors, services), first, as_list=self.source._mix == "sample")

    def _cursors(self, cursor: Cursor) -> tuple[int, list[Cursor]]:
        """Return the task that is under way, and a cursor for each."""
        cursors, first = [Cursor(0, 0)] * len(self._parts), 0
        if cursor.location is not None:
            first = min(read_count(cursor.location, "task"), len(cursors) - 1)
            cursors[first] = Cursor(0, 0, read_field(cursor.location, "place", dict))
        return first, cursors


class TrainingPlan(MixturePlan):
    """An epoch is a number of turns for each task. A turn is a step, or with ``mix="sample"`` a sample."""

    def __init__(self, source: "MultiTask", context: Context) -> None:
        if not source._facts().is_uncounted:
            source._require_trainable()
        super().__init__(source, context)
        self._by_sample = source._mix == "sample"
        self._shares: dict[TaskName, float] = {}

    @property
    def runs_on(self) -> bool:
        return True

    def task_shares(self) -> Mapping[TaskName, float]:
        return self._shares

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        jobs = super().jobs(collate, seed_samples)
        if not self._by_sample:
            return jobs
        of_tasks = list(jobs.values())
        return {**jobs, None: of_tasks[0]._replace(data=of_tasks)}

    def team(self) -> Team:
        for part in self._parts:
            part.team()  # which refuses a task that needs a process group and has none
        return super().team()

    def length(self) -> int:
        self.prepare()
        self.source._require_trainable()
        steps = self.source._steps_per_epoch
        if steps is None:
            exact = round(math.fsum(self._steps_for_a_pass()), 6)
            steps = max(math.floor(exact) if self.context.drop_last else math.ceil(exact), 1)
        if self._by_sample:  # there a position counts samples
            epoch_length("steps_per_epoch", steps, MOST_STEPS // self._parts[0].layout().global_batch_size)
        if self.source._max_repeats is not None:
            self.source._shares(0, steps, self._steps_for_a_pass)  # which refuses an epoch that is too long
        return steps

    def steps_left(self, cursor: Cursor) -> int:
        self.prepare()
        for part, place in zip(self._parts, saved_places(cursor.location, self._names), strict=True):
            part.steps_left(Cursor(0, 0, place))  # which refuses a damaged place
        total, in_a_step = self._turns()
        return 0 if cursor.ended else (total - turns_done(cursor.location, cursor.epoch, total, in_a_step)) // in_a_step

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        """Each task's plan adapts its own place, so a change in one task leaves the others where they were."""
        if {"source", "mix"} & set(saved.changed_in(self.source._identity())):
            return Adapted(None)
        tasks, exact, restarted = dict(read_field(location, "tasks", Mapping)), True, []
        for name, part, place in zip(self._names, self._parts, saved_places(location, self._names), strict=True):
            if place is None:
                continue
            adapted = part.adapt(place, saved.of(name), strict=strict)
            tasks[name] = {**tasks[name], "place": adapted.location}
            if adapted.location is None:
                restarted.append(name)
            elif not adapted.exact:
                exact = False
        return Adapted({**location, "tasks": tasks}, exact, tuple(restarted))

    def location_for_restart(self, location: Location) -> Location:
        return {**location, "done": 0}  # each task keeps its place

    def shard_of(self, sample_id: tuple[TaskName, Any]) -> Hashable | None:
        task, own_id = sample_id
        return self._parts[self._names.index(str(task))].shard_of(own_id)

    def open(self, cursor: Cursor, services: Services) -> Feed:
        return self.reopen(cursor, services, None)

    def reopen(self, cursor: Cursor, services: Services, last: Any) -> Feed:
        for part in self._parts:
            part.require_unchanged_data()
            part.report_risks(services.ledger)
        quota = self._quota(cursor, services)
        cursors = [Cursor(quota.first_pass, 0, place) for place in saved_places(cursor.location, self._names)]
        if not self._by_sample:
            return StepMixer(quota, TaskFeeds(self.task_plans(), cursors, services) if last is None else last.tasks)
        if any(isinstance(part, WholePlan) for part in self._parts):
            line = "With mix='sample', every reader passes over the whole of each stream"
            shards = (
                "that has no shards" if self.is_virtual else "and of all its shards, unless you set virtual_devices"
            )
            services.ledger.say(f"{line} {shards}.", rank=self.layout().rank)
        readers = last.readers if last is not None and last.is_drained else MixReaders(self._parts, cursors, services)
        return SampleMixer(quota, self.task_plans(), cursors, services, readers)

    def _steps_for_a_pass(self) -> Floats:
        return np.array([part.steps_for_a_pass() for part in self._parts], dtype=np.float64)

    def _turns(self) -> tuple[int, int]:
        """Return an epoch's turns, and a step's."""
        in_a_step = self._parts[0].layout().global_batch_size if self._by_sample else 1
        return self.length() * in_a_step, in_a_step

    def _quota(self, cursor: Cursor, services: Services) -> TaskQuota:
        (total, in_a_step), epoch = self._turns(), self.first_pass(cursor)
        varies = callable(self.source._weights)
        team = services.team if varies else Team(1)  # fixed shares were compared at the start
        with team.failing_together():
            shares = self.source._shares(epoch, total // in_a_step, self._steps_for_a_pass)
        self._shares = dict(zip(self.source.tasks, shares.tolist(), strict=True))
        facts = dict(zip(self._names, shares.tolist(), strict=True))
        team.require_agreement(f"the shares in epoch {epoch}", facts, "weights must return the same on all ranks.")
        done = turns_done(cursor.location, epoch, total, in_a_step)
        if (done or not varies) and (changes := changed_shares(cursor.location, self._names, shares)):
            line = f"The tasks' shares have changed, from step {done // in_a_step} of epoch {epoch} on: {changes}."
            services.ledger.say(line, rank=self.layout().rank)
        return make_quota(self.context.seed, epoch, self._names, shares, total, done, cursor.location)
