"""The plans of a `MultiTask`, for training and for evaluation.

Each holds a plan for every task, and opens one of the feeds in `by_step.py` and `by_sample.py` over those.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from lightning_distpart.arguments import MOST_STEPS, epoch_length
from lightning_distpart.core.feeds import Feed, FeedPlan, Services
from lightning_distpart.core.plan import Adapted, Context, SavedData
from lightning_distpart.core.source import Source, TaskName
from lightning_distpart.core.state import START, Cursor, Location, SavedState, damaged, read_count, read_field
from lightning_distpart.core.weights import Reweightable
from lightning_distpart.data.datasets import beneath_subsets
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.order.keys import Floats, derive_key
from lightning_distpart.order.shares import by_capacity, by_temperature
from lightning_distpart.sources.columns import as_shares
from lightning_distpart.sources.multitask.by_sample import MixReaders, SampleMixer
from lightning_distpart.sources.multitask.by_step import EachInTurn, StepMixer, TaskFeeds
from lightning_distpart.sources.multitask.quota import TaskQuota, has_other_shares, make_quota, saved_tasks
from lightning_distpart.sources.multitask.task import Task
from lightning_distpart.sources.stream.plans import StreamPlan
from lightning_distpart.workers.fetch import Collate, SeedSamples, ToldEpoch
from lightning_distpart.workers.pool import Job

_ENDLESS = 10**12  # steps; checkpoints rely on this number


def path_of(outer: TaskName | None, name: TaskName) -> TaskName:
    return name if outer is None else f"{outer}/{name}"


class Mixture(Reweightable):
    """A `MultiTask` as its plans know it: the tasks, and its other arguments after they have been checked."""

    _tasks: dict[TaskName, Task]
    _leaves: dict[TaskName, Task]
    """The same, with each mixture among them replaced by its tasks. Only the shares tell the two apart."""
    _temperature: float
    _weights_in_force: Any
    _schedule: dict[int, list[float]] | None
    """By rising steps."""
    _size_cap: int | None
    _max_repeats: float | None
    _steps_per_epoch: int | None
    _mix: str


class MixturePlan(FeedPlan):
    """What training and evaluation have in common."""

    source: Mixture

    def __init__(self, source: Mixture, context: Context) -> None:
        super().__init__(source, context)
        self._names = list(map(str, source._leaves))
        self._by_sample = context.in_shared_batches or (context.training and source._mix == "sample")
        self._streamed_tasks = sum(task.source._facts().streamed for task in source._leaves.values())
        self._own_parts = [self._plan_of(path_of(context.task, name), task) for name, task in source._tasks.items()]
        """An inner mixture's plan is never opened. It only works out its tasks' plans and shares."""
        self._parts: list[FeedPlan] = [
            part for own in self._own_parts for part in (own._parts if isinstance(own, MixturePlan) else [own])
        ]

    def task_plans(self) -> Mapping[TaskName, FeedPlan]:
        return dict(zip(self.source._leaves, self._parts, strict=True))

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        jobs: dict[Hashable, Job] = {}
        told: dict[int, ToldEpoch] = {}
        for (name, task), part in zip(self.source._leaves.items(), self._parts, strict=True):
            job = part.jobs(task.collate_fn or collate, seed_samples)[name]
            jobs[name] = job._replace(told=told.setdefault(id(beneath_subsets(task.source.dataset)), part.new_told()))
        return jobs

    def prepare(self) -> None:
        for part in self._parts:
            part.prepare()

    def names_of(self, ids: Sequence[Any]) -> list[Any] | None:
        """An id is a task and the task's own id. The trace holds each task's own."""
        plans = self.task_plans()
        traces = cast(TracedIds, ids).trace
        names = {}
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
        if task.batch_size or task.global_batch_size:
            placement = replace(placement, batch_size=task.batch_size, global_batch_size=task.global_batch_size)
        context = replace(
            self.context,
            placement=placement,
            seed=derive_key(self.context.seed, f"task {name}"),
            task=name,
            task_tail=task._tail,
            in_shared_batches=self._by_sample,
            streamed_tasks=max(self._streamed_tasks, self.context.streamed_tasks),
        )
        try:
            plan = task.source._plan(context)
            plan.check()
        except ValueError as error:
            raise ValueError(f"Task {name!r}: {error}") from None
        return cast(FeedPlan, plan)


class EvaluationPlan(MixturePlan):
    """Every task in full, one after another."""

    def team(self) -> Team:
        may_be_a_task_ahead = self.why_uneven() or self.context.max_bad_samples
        return Team(1) if may_be_a_task_ahead else super().team()

    def steps_left(self, cursor: Cursor) -> int | None:
        first, cursors = self._cursors(cursor)
        left = [part.steps_left(at) for part, at in zip(self._parts, cursors, strict=True)][first:]
        if cursor.ended:
            return 0
        return None if None in left else sum(filter(None, left))

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        return Adapted(None) if saved.changed_in(self.source._identity()) else Adapted(location, saved.same_seed)

    def open(self, cursor: Cursor, services: Services) -> Feed:
        first, cursors = self._cursors(cursor)
        feeds = TaskFeeds(self.task_plans(), cursors, services)
        limits = self.context.task_steps or [math.inf] * len(cursors)
        return EachInTurn(feeds, first, limits, as_list=self.source._mix == "sample")

    def _cursors(self, cursor: Cursor) -> tuple[int, list[Cursor]]:
        """Return the task that is under way, and a cursor for each."""
        cursors = [START] * len(self._parts)
        first = 0
        if cursor.location is not None:
            first = min(read_count(cursor.location, "task"), len(cursors) - 1)
            cursors[first] = Cursor(0, 0, read_field(cursor.location, "place", Mapping))
        return first, cursors


class TrainingPlan(MixturePlan):
    """An epoch is a number of turns for each task. A turn is a step, or with ``mix="sample"`` a sample."""

    _shares: Mapping[TaskName, float] = {}
    """Those of the latest epoch, unless it has several stages."""

    @property
    def runs_on(self) -> bool:
        return True

    def can_look_ahead(self) -> bool:
        streams = [part.can_look_ahead() for part in self._parts if isinstance(part, StreamPlan)]
        return bool(streams) and all(streams)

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

    def length(self) -> int | None:
        steps = self._steps()
        return steps if self.source._steps_per_epoch or _size_of(self.source) is not None else None

    def _steps(self) -> int:
        source = self.source
        self.prepare()
        unknown = [name for name, task in source._tasks.items() if _size_of(task.source) is None]
        if unknown and source._weights_in_force is None and not source._schedule:
            raise ValueError(
                f"The task {unknown[0]!r} is a stream of unknown size, or holds one, so the shares do not follow from "
                "the sizes. Give MultiTask weights= or schedule=."
            )
        steps = source._steps_per_epoch or _ENDLESS
        if not (unknown or source._steps_per_epoch):
            exact = round(self.steps_for_a_pass(), 6)
            steps = max(math.floor(exact) if self.context.drop_last else math.ceil(exact), 1)
        epoch_length("steps_per_epoch", steps, MOST_STEPS // self._turns_in_a_step())
        if source._max_repeats:
            self._shares_in(0, steps, 0)  # which refuses an epoch that is too long
        return steps

    def _turns_in_a_step(self) -> int:
        return self._parts[0].layout().global_batch_size if self._by_sample else 1

    def steps_left(self, cursor: Cursor) -> int | None:
        length = self.length()
        for _, part, place in self._places(cursor.location):
            part.steps_left(Cursor(0, 0, place))  # which refuses a damaged place
        _, done = self._progress(cursor)
        return 0 if cursor.ended else length and length - done

    def _places(self, location: Location | None) -> Iterator[tuple[str, FeedPlan, Location | None]]:
        """Yield each task's name, its plan and its own place, which is None if it has not begun."""
        tasks = saved_tasks(location)
        for name, part in zip(self._names, self._parts, strict=True):
            yield name, part, read_field(tasks[name], "place", object) if name in tasks else None

    def _progress(self, cursor: Cursor) -> tuple[int, int]:
        """Return the steps of the earlier epochs, which a limit may have cut short, and those done of this one."""
        steps = self._steps()
        epoch = self.first_pass(cursor)
        if (location := cursor.location) is None:
            return epoch * steps, 0
        saved_epoch = read_count(location, "epoch")
        done = read_count(location, "done")
        total = read_count(location, "total")
        if not 0 < total >= done:
            raise damaged(f"{done} of {total} turns are done")
        in_a_step = location.get("in_a_step") or self._turns_in_a_step()
        earlier = read_count(location, "earlier", default=saved_epoch * (total // in_a_step))
        if saved_epoch != epoch:
            return earlier + done // in_a_step, 0
        if self._stage_steps():  # the step must stay, though a new task may have lengthened the epoch
            return earlier, min(done // in_a_step, steps)
        return earlier, done * steps // total  # the same part, where a change of batch size gives another length

    def _stage_steps(self) -> list[int]:
        inner = (part._stage_steps() for part in self._own_parts if isinstance(part, TrainingPlan))
        return sorted(set(self.source._schedule or ()).union(*inner))

    def migrated(self, saved: SavedState) -> SavedState:
        """A task that only later stages have may come, change or go. Each other task's plan speaks for itself."""
        cursor = saved.cursor
        if cursor.location is None or saved.data["source"] != "MultiTask":
            return saved
        tasks = saved_tasks(cursor.location)
        data = dict(saved.data)
        shards = saved.shards
        for name, part, place in self._places(cursor.location):
            own = SavedState(Cursor(0, 0, place), saved.seed, SavedData(True, saved.data, shards).of(name).identity)
            if place is not None and (moved := part.migrated(own)) is not own:
                tasks[name] = {**tasks[name], "place": moved.cursor.location}
                data |= {f"{name}: {fact}": value for fact, value in moved.data.items()}
        if stages := self._stage_steps():
            step = max(sum(self._progress(cursor)), 1)
            so_far = np.sum([self._shares_in(cursor.epoch, self._steps(), at) for at in stages if at < step], axis=0)
            begun = {name for name, share in zip(self._names, so_far, strict=True) if share}
            begun |= {name for name, task in tasks.items() if task.get("share", 1)}
            ahead = {*tasks, *self._names} - begun
            present = self.source._identity()
            data = {key: value for key, value in data.items() if key.rpartition(": ")[0] not in ahead}
            data |= {key: value for key, value in present.items() if key.rpartition(": ")[0] in ahead}
            tasks = {name: task for name, task in tasks.items() if name in begun}
            shards = {name: listed for name, listed in shards.items() if name in begun}
            if begun <= tasks.keys() & self._names:
                data["tasks"] = present["tasks"]
        cursor = cursor._replace(location={**cursor.location, "tasks": tasks})
        return replace(saved, cursor=cursor, data=data, shards=shards)

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        """Each task's plan adapts its own place, so a change in one task leaves the others where they were."""
        if {"source", "mix"} & set(saved.changed_in(self.source._identity())):
            return Adapted(None)
        tasks = saved_tasks(location)
        exact = True
        restarted = []
        for name, part, place in self._places(location):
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
        cursors = [Cursor(quota.first_pass, 0, place) for *_, place in self._places(cursor.location)]
        if not self._by_sample:
            return StepMixer(quota, TaskFeeds(self.task_plans(), cursors, services) if last is None else last.tasks)
        readers = last.readers if last is not None and last.is_drained else MixReaders(self._parts, cursors, services)
        return SampleMixer(quota, self.task_plans(), cursors, services, readers)

    def steps_for_a_pass(self) -> float:
        return self.source._steps_per_epoch or math.fsum(self._steps_of_tasks())

    def _steps_of_tasks(self) -> Floats:
        return np.array([part.steps_for_a_pass() for part in self._own_parts], dtype=np.float64)

    def _shares_in(self, epoch: int, steps: int, at: int) -> Floats:
        """Return each task's share, summing to 1, in an epoch of so many steps and at this step of the run."""
        source = self.source
        shares = source._weights_in_force
        if callable(shares):
            shares = as_shares("weights", shares(epoch), list(source._tasks), each="task")
        elif shares is None and source._schedule:
            shares = source._schedule[max(step for step in source._schedule if step <= at)]
        elif shares is None and source._max_repeats:
            capacities = source._max_repeats * self._steps_of_tasks()
            if steps > (most := max(math.ceil(math.fsum(capacities)), 1)):
                raise ValueError(
                    f"max_repeats={source._max_repeats:g} gives data for {most} steps, but an epoch has {steps}. "
                    f"Raise max_repeats, or set steps_per_epoch to at most {most}."
                )
            shares = by_capacity(capacities, steps)
        elif shares is None:
            sizes = np.array([_size_of(task.source) for task in source._tasks.values()], dtype=np.float64)
            shares = by_temperature(sizes, source._temperature, source._size_cap)
        of_leaves = [
            share * part._shares_in(epoch, max(int(share * steps), 1), at)
            if isinstance(part, TrainingPlan)
            else [share]
            for share, part in zip(np.divide(shares, math.fsum(shares)), self._own_parts, strict=True)
        ]
        return np.concatenate(of_leaves)

    def _quota(self, cursor: Cursor, services: Services) -> TaskQuota:
        """Return the turns of the cursor's epoch. If the shares are a function of the epoch, the ranks compare them."""
        steps = self._steps()
        in_a_step = self._turns_in_a_step()
        epoch = self.first_pass(cursor)
        earlier, done = self._progress(cursor)
        step = earlier + done
        stages = self._stage_steps()

        def shares_at(at: int) -> dict[str, float]:
            return dict(zip(self._names, self._shares_in(epoch, steps, at).tolist(), strict=True))

        sources = self.source._reweightable().values()
        varies = any(isinstance(one, Mixture) and (one._in_force or callable(one._weights_in_force)) for one in sources)
        team = services.team if varies else Team(1)  # fixed shares were compared at the start
        with team.failing_together():
            shares = shares_at(step)
        team.require_agreement(f"the shares in epoch {epoch}", shares, "weights must return the same on all ranks.")
        is_planned = (varies and not done) or step in stages
        if not is_planned and cursor.location and has_other_shares(cursor.location, shares):
            services.ledger.say(f"The tasks' shares have changed, from step {done} of epoch {epoch} on, to {shares}.")

        # Without these, the run's step follows from the epoch.
        of_run = {"earlier": earlier, "in_a_step": in_a_step} if stages or earlier != epoch * steps else {}
        make = partial(make_quota, seed=self.context.seed, epoch=epoch, total=steps * in_a_step, of_run=of_run)
        first = last = make(shares, done * in_a_step, cursor.location)
        for at in stages:
            if step < at < earlier + steps:
                turn = (at - earlier) * in_a_step
                quota = make(shares_at(at), turn, last.location(turn, [None] * len(shares)))
                if quota.start == turn:
                    last.later = quota
                    last = quota
        self._shares = {} if first.later else dict(zip(self.source._leaves, shares.values(), strict=True))
        return first


def _size_of(source: Source) -> Any:
    """Return the samples of a source, or those of all its tasks. It is None if that is not known."""
    facts = source._facts()
    sizes = [task._facts().size for task in facts.tasks.values()] or [facts.size]
    return None if None in sizes else sum(filter(None, sizes))
