"""Feeds that give one task in a step."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from lightning_distpart.runtime.feeds import FeedPlan, LazyLocation, Services, Step
from lightning_distpart.runtime.ids import TracedIds
from lightning_distpart.runtime.plan import Batch
from lightning_distpart.runtime.source import TaskName
from lightning_distpart.runtime.state import Cursor, Location
from lightning_distpart.runtime.tolerance import PatchedBatch
from lightning_distpart.sources.multitask.quota import TaskQuota

_BLOCK = 4096


class TaskFeeds:
    """The tasks' feeds, which are opened at their first turn and outlive an epoch."""

    def __init__(self, plans: Mapping[TaskName, FeedPlan], cursors: Sequence[Cursor], services: Services) -> None:
        self.names = names = list(plans)
        self.places = [cursor.location for cursor in cursors]
        self.feed = cache(lambda task: plans[names[task]].open(cursors[task], services))
        self._asked = [0] * len(plans)
        """For each task, the steps that have been asked for and not taken."""

    def want(self, task: int, steps: int) -> None:
        """Have so many steps of the task under way. An epoch that was cut short may have asked for them already."""
        if steps > self._asked[task]:
            self._asked[task] += 1
            self.feed(task).prefetch()

    def take(self, task: int) -> Step:
        step = self.feed(task).take()
        assert step is not None, "a task in training never ends"
        self._asked[task] -= 1
        self.places[task] = step.location
        return step


class StepMixer:
    """Training: gives each step to the task whose turn it is."""

    def __init__(self, quota: TaskQuota, tasks: TaskFeeds) -> None:
        self.tasks, self._quota, self._done = tasks, quota, quota.done
        self._turns = self._all_turns()
        self._coming: deque[int] = deque()
        self._wanted = [0] * len(tasks.names)

    def prefetch(self) -> None:
        if (task := next(self._turns, None)) is None:
            return
        self._coming.append(task)
        self._wanted[task] += 1
        self.tasks.want(task, self._wanted[task])

    def take(self) -> Step | None:
        if not self._coming:
            self.prefetch()
        if not self._coming:
            return None
        task, tasks = self._coming.popleft(), self.tasks
        step = tasks.take(task)
        self._wanted[task] -= 1
        self._done += 1
        location = LazyLocation(partial(self._quota.location, self._done, list(tasks.places)))
        return _labelled(tasks.names[task], step, location)

    def _all_turns(self) -> Iterator[int]:
        for start in range(self._quota.done, self._quota.total, _BLOCK):
            positions = np.arange(start, min(start + _BLOCK, self._quota.total), dtype=np.int64)
            yield from self._quota.tasks_at(positions)[0].tolist()


class EachInTurn:
    """Evaluation: every task in full, one after another."""

    def __init__(self, tasks: TaskFeeds, first: int, *, as_list: bool) -> None:
        self._tasks, self._task, self._as_list = tasks, first, as_list
        self._ahead = 0

    def prefetch(self) -> None:
        if self._task < len(self._tasks.names):
            self._ahead += 1
            self._tasks.feed(self._task).prefetch()

    def take(self) -> Step | None:
        while self._task < len(self._tasks.names):
            if (step := self._tasks.feed(self._task).take()) is not None:
                self._ahead = max(self._ahead - 1, 0)
                name = self._tasks.names[self._task]
                location = LazyLocation(partial(_turn_location, self._task, step.location))
                return _labelled(name, step, location, as_list=self._as_list)
            self._task, ahead, self._ahead = self._task + 1, self._ahead, 0
            for _ in range(ahead):
                self.prefetch()
        return None


def _turn_location(task: int, place: Mapping[str, Any]) -> dict[str, Any]:
    return {"task": task, "place": dict(place)}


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
