"""A position in the data, and the dict of plain values that a checkpoint holds for it.

docs/formats.md describes that dict. `core.migrations` reads the parts of it whose form has changed.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_distpart.core.migrations import without_retired_options
from lightning_distpart.core.source import Identity
from lightning_distpart.errors import ResumeError

FORMAT_VERSIONS = (1, 2, 3, 4, 5)
"""A state has the oldest that holds it: 2 is for mixtures, 3 for `SavedState.as_ddp`, 4 for streams, and 5 for
assigned weights and several loaders."""
SEVERAL = "several loaders"
"""The name of their source."""
Location = Mapping[str, Any]
"""A place in the data as plain values. Only the plan that made it can read it."""


class Cursor(NamedTuple):
    """A place in the global order. ``position`` counts samples over all ranks, so it holds on any layout.

    For a source that is read through a feed it counts steps, and the last two fields give the place in the data.
    """

    epoch: int
    position: int
    location: Location | None = None
    ended: bool = False


START = Cursor(0, 0)
"""Before the first step of the first epoch."""


@dataclass(frozen=True)
class SavedState:
    """A cursor, with the seed and data that give it its meaning."""

    cursor: Cursor
    seed: int
    data: Identity
    shards: Mapping[str, object] = field(default_factory=dict)
    """See `Source._shard_lists`."""
    read_as: int | None = field(default=None, compare=False)
    """The format version of the dict that it was read from, if any."""
    weights: Mapping[str, object] = field(default_factory=dict)
    """See `core.weights`."""
    as_ddp: bool = False
    """Whether the Strategy made the loader by its present rules. Earlier releases shuffled and padded less."""

    @property
    def epoch_finished(self) -> bool:
        return self.cursor.ended or self.cursor.position >= float(self.data.get("num_samples", "inf"))

    def at(self, cursor: Cursor) -> "SavedState":
        return replace(self, cursor=cursor)

    def to_dict(self) -> dict[str, Any]:
        epoch, position, location, ended = self.cursor
        version = self.read_as or self._oldest_version()
        state: dict[str, Any] = {"version": version, "epoch": epoch, "position": position, "seed": self.seed}
        if "num_samples" not in self.data:
            state |= {"location": location, "ended": ended}
        optional = {"shards": self.shards, "as_ddp": self.as_ddp, "weights": self.weights}
        state |= {name: value for name, value in optional.items() if value}
        return copy.deepcopy({**state, "data": self.data})  # which turns each `LazyLocation` into a dict

    def _oldest_version(self) -> int:
        sources = [str(value) for name, value in self.data.items() if name.rpartition(": ")[2] == "source"]
        if self.weights or SEVERAL in sources:
            return 5
        if any(source.endswith(("Stream", "DataLoader")) for source in sources):
            return 4
        if self.as_ddp:
            return 3
        return 2 if "MultiTask" in sources else 1

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "SavedState":
        version = read_field(state, "version", int)
        if version not in FORMAT_VERSIONS:
            raise ResumeError(
                f"The saved data position has format version {version}, and this release reads versions up to "
                f"{FORMAT_VERSIONS[-1]}. Upgrade lightning_distpart to the release that saved it, or a later one."
            )
        cursor = Cursor(read_count(state, "epoch"), read_count(state, "position"))
        data = read_field(state, "data", Mapping)
        read_field(data, "source", str)
        if "num_samples" not in data:
            if "location" not in state or not isinstance(state.get("ended"), bool):
                raise damaged("'num_samples', 'location' or 'ended' is missing")
            location = None if state["location"] is None else read_field(state, "location", Mapping)
            if location is None and cursor.position and not state["ended"]:
                raise damaged(f"it is at step {cursor.position} of its epoch, but 'location' is None")
            cursor = cursor._replace(location=location, ended=state["ended"])
        elif cursor.position > read_count(data, "num_samples"):
            raise damaged(f"position {cursor.position} lies beyond its epoch of {data['num_samples']} samples")
        return cls(
            cursor,
            read_field(state, "seed", int),
            without_retired_options(data),
            read_field(state, "shards", Mapping, default={}),
            version,
            read_field(state, "weights", Mapping, default={}),
            as_ddp=state.get("as_ddp") is True,
        )


def damaged(fault: str) -> ResumeError:
    return ResumeError(
        f"The saved data position is damaged: {fault}. Resume from another checkpoint, or load the weights alone."
    )


def read_field(state: object, name: str, kind: type, default: Any = None) -> Any:
    """Return a saved value of this type. Without a default, it must be there."""
    if not isinstance(state, Mapping):
        raise damaged(f"expected a dict, found {type(state).__name__}")
    if name not in state and default is None:
        raise damaged(f"{name!r} is missing")
    value = state.get(name, default)
    if not isinstance(value, kind) or isinstance(value, bool):
        raise damaged(f"{name!r} is {value!r}, not {kind.__name__}")
    return value


def read_count(state: object, name: str, default: int | None = None) -> int:
    count: int = read_field(state, name, int, default)
    if count < 0:
        raise damaged(f"{name!r} is negative ({count})")
    return count
