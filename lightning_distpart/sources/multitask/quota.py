"""Which task has each turn of an epoch. A turn is a step, or with ``mix="sample"`` a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
    counts: Ints
    owed: Ints
    """The fractions of a turn that are carried into the next epoch."""
    done: int
    """The turns that were behind when this was made."""

    @cached_property
    def blend(self) -> Blend:
        return Blend(self.counts, derive_key(self.seed, "task blend", self.epoch))

    @cached_property
    def total(self) -> int:
        return int(self.counts.sum())

    def location(self, done: int, places: Sequence[Location | None]) -> dict[str, Any]:
        columns = zip(self.names, self.counts.tolist(), self.owed.tolist(), places, strict=True)
        tasks = {
            name: {"turns": turns, "owed": owed, "place": None if place is None else dict(place)}
            for name, turns, owed, place in columns
        }
        return {"epoch": self.epoch, "done": done, "total": self.total, "tasks": tasks}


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


def make_quota(
    seed: int,
    epoch: int,
    names: Sequence[str],
    shares: Floats,
    total: int,
    done: int,
    location: Location | None,
) -> TaskQuota:
    """Go on with the saved epoch's counts, so that it does not matter if the weights have changed since."""
    tasks = {} if location is None else read_field(location, "tasks", Mapping)
    owed = np.array([read_field(tasks[name], "owed", int) if name in tasks else 0 for name in names])
    if done and list(tasks) == list(names):
        counts = np.array([read_count(tasks[name], "turns") for name in names])
        if counts.sum() == total:
            return TaskQuota(seed, epoch, names, counts, owed, done)
    return TaskQuota(seed, epoch, names, *apportion(shares, total, owed), done)
