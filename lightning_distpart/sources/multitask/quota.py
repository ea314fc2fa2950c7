"""Which task has each turn of an epoch. A turn is a step, or with ``mix="sample"`` a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from lightning_distpart.order.blend import Blend
from lightning_distpart.order.keys import Floats, Ints, derive_key
from lightning_distpart.order.shares import apportion
from lightning_distpart.runtime.state import Location, damaged, read_count, read_field


@dataclass(frozen=True)
class TaskQuota:
    """How many turns each task has in one epoch, and their order."""

    seed: int
    epoch: int
    names: Sequence[str]
    shares: Floats
    counts: Ints
    owed: Ints
    """The fractions of a turn that are carried into the next epoch."""
    done: int
    """The turns that were behind when this was made."""
    first_pass: int
    """The pass that a task begins with, whenever its first turn comes."""
    start: int = 0
    """The turn from which ``counts`` count. It is above 0 if the shares were changed mid-epoch."""

    @cached_property
    def total(self) -> int:
        return self.start + int(self.counts.sum())

    def tasks_at(self, turns: Ints) -> tuple[Ints, Ints]:
        """Return each turn's task, and the number of that task's earlier turns."""
        return self._blend(turns - self.start)

    def counts_before(self, turn: int) -> Ints:
        return self._blend.counts_before(turn - self.start)

    def location(self, done: int, places: Sequence[Location | None]) -> dict[str, Any]:
        columns = zip(self.names, self.shares.tolist(), self.counts.tolist(), self.owed.tolist(), places, strict=True)
        tasks = {
            name: {"share": share, "turns": turns, "owed": owed, "place": None if place is None else dict(place)}
            for name, share, turns, owed, place in columns
        }
        counts = {"done": done, "total": self.total, "start": self.start, "first_pass": self.first_pass}
        return {"epoch": self.epoch, **counts, "tasks": tasks}

    @cached_property
    def _blend(self) -> Blend:
        return Blend(self.counts, derive_key(self.seed, "task blend", self.epoch))


def turns_done(location: Location | None, epoch: int, total: int, turns_in_a_step: int) -> int:
    """Return the turns behind. In an epoch of another length, after a change of batch size, it is the same part."""
    if location is None or read_count(location, "epoch") != epoch:
        return 0
    done, saved_total = read_count(location, "done"), read_count(location, "total")
    if not 0 < saved_total >= done:
        raise damaged(f"{done} of {saved_total} turns are done")
    return done * total // saved_total // turns_in_a_step * turns_in_a_step


def saved_places(location: Location | None, names: Sequence[str]) -> list[Location | None]:
    tasks = {} if location is None else read_field(location, "tasks", Mapping)
    return [read_field(tasks[name], "place", object) if name in tasks else None for name in names]


def changed_shares(location: Location | None, names: Sequence[str], shares: Floats) -> str | None:
    """Say how the shares differ from those that the location was saved with."""
    if location is None:
        return None
    tasks, now, changes = read_field(location, "tasks", Mapping), dict(zip(names, shares.tolist(), strict=True)), []
    total = max(read_count(location, "total"), 1)
    for name in {**tasks, **now}:
        share, before, tolerance = now.get(name, 0.0), 0.0, 1e-9
        if name in tasks and "share" in tasks[name]:
            before = read_field(tasks[name], "share", float)
        elif name in tasks:  # format version 1 has only the turns, which rounding and carrying move by less than 2
            before, tolerance = read_count(tasks[name], "turns") / total, 2 / total if share else 0
        if abs(share - before) > tolerance:
            changes.append(f"{name!r} from {100 * before:.4g}% to {100 * share:.4g}%")
    return ", ".join(changes) or None


def make_quota(
    seed: int, epoch: int, names: Sequence[str], shares: Floats, total: int, done: int, location: Location | None
) -> TaskQuota:
    """Go on with the saved epoch's counts if they still fit. Changed shares hold for the turns that are left."""
    saved = location or {}
    tasks = read_field(saved, "tasks", Mapping) if saved else {}
    owed = np.array([read_field(tasks[name], "owed", int) if name in tasks else 0 for name in names], dtype=np.int64)
    first_pass = read_count(saved, "first_pass") if "first_pass" in saved else epoch
    quota = partial(TaskQuota, seed, epoch, names, shares, done=done, first_pass=first_pass)
    if done and changed_shares(location, names, shares):
        return quota(*apportion(shares, total - done, owed), start=done)
    if done and list(tasks) == list(names):
        counts = np.array([read_count(tasks[name], "turns") for name in names], dtype=np.int64)
        start = read_count(saved, "start") if "start" in saved else 0
        if start + counts.sum() == total and start <= done:
            return quota(counts, owed, start=start)
    return quota(*apportion(shares, total, owed))
