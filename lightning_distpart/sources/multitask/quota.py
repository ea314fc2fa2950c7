"""Which task has each turn of an epoch, and how that is saved. A turn is a step, or with ``mix="sample"`` a sample.

The mixture's plan makes a `TaskQuota` for each epoch, and its feed follows that.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_distpart.core.state import Location, read_count, read_field
from lightning_distpart.order.blend import Blend
from lightning_distpart.order.keys import Ints, derive_key, int_array, int_range
from lightning_distpart.order.shares import apportion

_BLOCK = 4096


@dataclass
class TaskQuota:
    """How many turns each task has in one epoch, and their order."""

    seed: int
    epoch: int
    shares: Mapping[str, float]
    counts: Ints
    owed: Ints
    """The fractions of a turn that are carried into the next epoch."""
    done: int
    """The turns that were behind when this was made."""
    first_pass: int
    """The pass that a task begins with, whenever its first turn comes."""
    of_run: Mapping[str, int]
    """What a location needs to tell the step of the whole run."""
    start: int = 0
    """The turn from which ``counts`` count. It is above 0 if the shares were changed mid-epoch."""
    later: "TaskQuota | None" = None
    """That of the epoch's next stage, which cuts this one off. So no stage depends on those that lie ahead."""

    @cached_property
    def total(self) -> int:
        return self.start + int(self.counts.sum())

    def tasks_at(self, turns: Ints) -> tuple[Ints, Ints]:
        """Return each turn's task, and the number of that task's earlier turns."""
        tasks, ordinals = self._blend(turns - self.start)
        if self.later and (after := turns >= self.later.start).any():
            tasks[after], in_later = self.later.tasks_at(turns[after])
            ordinals[after] = in_later + self.counts_before(self.later.start)[tasks[after]]
        return tasks, ordinals

    def tasks_left(self) -> Iterator[int]:
        """Yield the task of each turn from ``done`` on."""
        for start in range(self.done, self.total, _BLOCK):
            tasks, _ = self.tasks_at(start + int_range(min(_BLOCK, self.total - start)))
            yield from tasks.tolist()

    def counts_before(self, turn: int) -> Ints:
        if self.later and turn > self.later.start:
            return self.counts_before(self.later.start) + self.later.counts_before(turn)
        return self._blend.counts_before(turn - self.start)

    def location(self, done: int, places: Sequence[Location | None]) -> dict[str, Any]:
        """Return the mixture's place after so many turns, with each task's own place."""
        if self.later and done > self.later.start:
            return self.later.location(done, places)
        columns = zip(self.shares.items(), self.counts.tolist(), self.owed.tolist(), places, strict=True)
        tasks = {
            name: {"share": share, "turns": turns, "owed": owed, "place": place}
            for (name, share), turns, owed, place in columns
        }
        counts = {"done": done, "total": self.total, "start": self.start, "first_pass": self.first_pass}
        return {"epoch": self.epoch, **counts, **self.of_run, "tasks": tasks}

    @cached_property
    def _blend(self) -> Blend:
        return Blend(self.counts, derive_key(self.seed, "task blend", self.epoch))


def saved_tasks(location: Location | None) -> dict[str, Any]:
    return {} if location is None else dict(read_field(location, "tasks", Mapping))


def has_other_shares(location: Location, shares: Mapping[str, float]) -> bool:
    """Whether the location was saved with other shares than these."""
    tasks = saved_tasks(location)
    for name in {**tasks, **shares}:
        share = shares.get(name, 0)
        task = tasks.get(name, {"share": 0.0})
        if "share" in task:
            if abs(share - read_field(task, "share", float)) > 1e-9:
                return True
        # Format version 1 has only the turns, which rounding and carrying move by less than 2.
        elif abs(share * read_count(location, "total") - read_count(task, "turns")) > (2 if share else 0):
            return True
    return False


def make_quota(
    shares: Mapping[str, float], done: int, saved: Location | None, *, seed: int, epoch: int, total: int, of_run: Any
) -> TaskQuota:
    """Go on with the saved epoch's counts if they still fit. Changed shares hold for the turns that are left."""
    tasks = saved_tasks(saved)

    def column(field: str) -> Ints:
        return int_array([read_field(tasks[name], field, int) if name in tasks else 0 for name in shares])

    def quota(counts: Ints, owed: Ints, start: int = 0) -> TaskQuota:
        first_pass = read_count(saved or {}, "first_pass", default=epoch)
        return TaskQuota(seed, epoch, shares, counts, owed, done, first_pass, of_run, start)

    values = np.array(list(shares.values()), float)
    owed = column("owed")
    if saved and done:
        if has_other_shares(saved, shares):
            return quota(*apportion(values, total - done, owed), start=done)
        counts = column("turns")
        start = read_count(saved, "start", default=0)
        if start + counts.sum() == total and start <= done:
            return quota(counts, owed, start)
    return quota(*apportion(values, total, owed))
