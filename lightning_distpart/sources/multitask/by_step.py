"""The feeds of a mixture that gives one task in a step: in training by its quota, and in evaluation one after another.

Each task has the feed that it would have alone. These only choose whose step comes next, and add the task's name.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from lightning_distpart.core.feeds import AgreeingFeed, FeedPlan, LazyLocation, Services, Step
from lightning_distpart.core.plan import Batch
from lightning_distpart.core.source import TaskName
from lightning_distpart.core.state import Cursor, Location
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.sources.multitask.quota import TaskQuota
from lightning_distpart.workers.tolerance import PatchedBatch


class TaskFeeds:
    """The tasks' feeds, which are opened at their first turn and outlive an epoch."""

    def __init__(self, plans: Mapping[TaskName, FeedPlan], cursors: Sequence[Cursor], services: Services) -> None:
        self.names = names = list(plans)
        self.places = [cursor.location for cursor in cursors]
        self.feed = cache(lambda task: plans[names[task]].open(cursors[task], services))
        self.asked: Counter[int] = Counter()
        """For each task, the steps that have been asked for and not taken."""


class StepMixer:
    """Training: gives each step to the task whose turn it is."""

    def __init__(self, quota: TaskQuota, tasks: TaskFeeds) -> None:
        self.tasks = tasks
        self._quota = quota
        self._done = quota.done
        self._turns = quota.tasks_left()
        self._coming: deque[int] = deque()

    def prefetch(self) -> None:
        if (task := next(self._turns, None)) is None:
            return
        self._coming.append(task)
        if self._coming.count(task) > self.tasks.asked[task]:  # an epoch that was cut short may have asked already
            self.tasks.asked[task] += 1
            self.tasks.feed(task).prefetch()

    def look_ahead(self) -> None:
        if isinstance(feed := self._next_feed(), AgreeingFeed):
            feed.look_ahead()

    def take(self) -> Step:
        tasks = self.tasks
        step = self._next_feed().take()  # a task in training never ends
        task = self._coming.popleft()
        tasks.asked[task] -= 1
        tasks.places[task] = step.location
        self._done += 1
        location = LazyLocation(partial(self._quota.location, self._done, list(tasks.places)))
        return _labelled(tasks.names[task], step, location)

    def _next_feed(self) -> Any:
        if not self._coming:
            self.prefetch()
        return self.tasks.feed(self._coming[0])


class EachInTurn:
    """Evaluation: every task, one after another, each up to its limit on steps."""

    def __init__(self, tasks: TaskFeeds, first: int, limits: Sequence[float], *, as_list: bool) -> None:
        self._left = list(limits)
        self._tasks = tasks
        self._task = first
        self._as_list = as_list
        self._ahead = 0
        """The steps that have been asked for and not taken. The next task is asked for as many."""

    def prefetch(self) -> None:
        self._ahead += 1
        self._tasks.feed(self._task).prefetch()

    def take(self) -> Step | None:
        tasks = self._tasks
        while not self._left[self._task] or (step := tasks.feed(self._task).take()) is None:
            if self._task + 1 == len(tasks.names):
                return None
            self._task += 1
            for _ in range(self._ahead):
                tasks.feed(self._task).prefetch()
        self._left[self._task] -= 1
        self._ahead -= 1
        location = {"task": self._task, "place": step.location}
        return _labelled(tasks.names[self._task], step, location, as_list=self._as_list)


def labelled(batch: Batch, task: TaskName | list[TaskName]) -> Batch:
    """Return the batch with its task's name, or those of its samples."""
    if type(batch) is PatchedBatch:
        kept = batch.changes.kept(task) if isinstance(task, list) else task
        return batch._replace(batch=labelled(batch.batch, kept))
    # The name goes first: Lightning takes a batch's size from its first tensor, and warns of what follows.
    return {"task": task, "batch": batch}


def _labelled(name: TaskName, step: Step, location: Location, *, as_list: bool = False) -> Step:
    parts = [
        (
            labelled(batch, [name] * len(ids) if as_list else name),
            TracedIds([(name, id_) for id_ in ids], {name: getattr(ids, "trace", None)}),
        )
        for batch, ids in step.parts
    ]
    return Step(parts, location)
