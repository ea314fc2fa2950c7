"""The saved position: its format, and whether it still fits the data."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from lightning_distpart.errors import PartitionWarning, ResumeError
from lightning_distpart.sources.base import Identity

FORMAT_VERSION = 1
OnDataChange = Literal["raise", "warn", "restart"]
DATA_CHANGE_POLICIES = get_args(OnDataChange)
# When one of these changes, a feed's location means nothing any more.
_SHAPES = {"source", "presplit", "shards", "shard names", "sizes", "on_exhausted", "mix", "lengths", "max_tokens"}


class Cursor(NamedTuple):
    """A place in the global order. ``position`` counts samples over all ranks, so it holds on any layout.

    For a source that is read through a feed it counts steps, and the last two fields give the place in the data.
    """

    epoch: int
    position: int
    location: Mapping[str, Any] | None = None
    ended: bool = False


@dataclass(frozen=True)
class Bookmark:
    """A cursor, with the seed and data that give it its meaning."""

    cursor: Cursor
    seed: int
    data: Identity

    @property
    def epoch_finished(self) -> bool:
        return self.cursor.ended or self.cursor.position >= float(self.data.get("num_samples", "inf"))

    def to_dict(self) -> dict[str, Any]:
        epoch, position, location, ended = self.cursor
        state: dict[str, Any] = {"version": FORMAT_VERSION, "epoch": epoch, "position": position, "seed": self.seed}
        if "num_samples" not in self.data:
            state |= {"location": None if location is None else copy.deepcopy(dict(location)), "ended": ended}
        return {**state, "data": dict(self.data)}

    @classmethod
    def from_dict(cls, state: Any) -> "Bookmark":
        version = read_field(state, "version", int)
        if version != FORMAT_VERSION:
            raise ResumeError(
                f"The saved data position has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade lightning_distpart to the release that saved it, or a later one."
            )
        cursor = Cursor(read_count(state, "epoch"), read_count(state, "position"))
        data = read_field(state, "data", Mapping)
        read_field(data, "source", str)
        if "num_samples" not in data:
            location = state.get("location", ()) and read_field(state, "location", Mapping)
            if location == () or not isinstance(state.get("ended"), bool):
                raise damaged("'num_samples', 'location' or 'ended' is missing")
            cursor = cursor._replace(location=location, ended=state["ended"])
        elif cursor.position > read_count(data, "num_samples"):
            raise damaged(f"position {cursor.position} lies beyond its epoch of {data['num_samples']} samples")
        return cls(cursor, read_field(state, "seed", int), dict(data))

    def cursor_for(self, seed: int, data: Identity, on_data_change: OnDataChange, *, runs_on: bool = False) -> Cursor:
        """Return where to go on with the present seed and data, which may differ from the saved ones.

        ``runs_on`` says that the place in the data outlasts an epoch.
        """
        saved, current = {"seed": self.seed, **self.data}, {"seed": seed, **data}
        changed = [name for name in {**saved, **current} if saved.get(name) != current.get(name)]
        if not changed:
            return self.cursor
        changes = "; ".join(f"{name} was {saved.get(name)!r} and is now {current.get(name)!r}" for name in changed)
        epoch, position, location, _ = self.cursor
        size = data.get("num_samples")
        cursor = Cursor(epoch, 0)
        if self.epoch_finished:
            cursor = Cursor(epoch, position, ended=True) if size is None else Cursor(epoch, int(size))
        between_epochs = position == 0 or self.epoch_finished
        reshaped = None in (size, saved.get("num_samples")) and is_reshaped(self.data, data)
        if between_epochs and not (runs_on and location is not None):
            outcome = "No epoch was under way, so the next one uses the new data."
        elif on_data_change == "raise" and not between_epochs:
            raise ResumeError(
                f"Cannot resume at {'sample' if location is None else 'step'} {position} of epoch {epoch}, because "
                f"the data has changed: {changes}. "
                "Restore what changed, or pass on_data_change='restart' to start that epoch again, "
                "or on_data_change='warn' to go on from the same position in the new order."
            )
        elif on_data_change == "restart" or reshaped:
            if "tasks" in data and location is not None and not reshaped:
                cursor = cursor._replace(location={**location, "done": 0})  # each task keeps its place
            outcome = f"Epoch {epoch + self.epoch_finished} starts {'afresh' if self.epoch_finished else 'again'}."
        else:
            cursor = self.cursor if size is None else Cursor(epoch, min(position, int(size)))
            outcome = f"The rest of {'this pass' if runs_on else f'epoch {epoch}'} may repeat or miss samples."
        warnings.warn(f"The data has changed since it was saved: {changes}. {outcome}", PartitionWarning, stacklevel=3)
        return cursor


def is_reshaped(saved: Identity, current: Identity) -> bool:
    """Whether a feed's location has lost its meaning. A task that was added or removed does not disturb the others."""
    changed = [name for name in {**saved, **current} if saved.get(name) != current.get(name)]  # a task's: "task: fact"
    kept_tasks = {name.rpartition(": ")[0] for name in saved.keys() & current.keys()}
    return any(task in kept_tasks and fact in _SHAPES for task, _, fact in (name.rpartition(": ") for name in changed))


def damaged(fault: str) -> ResumeError:
    return ResumeError(
        f"The saved data position is damaged: {fault}. Resume from another checkpoint, or load the weights alone."
    )


def read_field(state: Any, name: str, kind: type) -> Any:
    if not isinstance(state, Mapping):
        raise damaged(f"expected a dict, found {type(state).__name__}")
    if name not in state:
        raise damaged(f"{name!r} is missing")
    if not isinstance(state[name], kind) or isinstance(state[name], bool):
        raise damaged(f"{name!r} is {state[name]!r}, not {kind.__name__}")
    return state[name]


def read_count(state: Any, name: str) -> int:
    count: int = read_field(state, name, int)
    if count < 0:
        raise damaged(f"{name!r} is negative ({count})")
    return count
