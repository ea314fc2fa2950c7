"""The saved position: its format, and whether it still fits the data."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from lightning_distpart.errors import PartitionWarning, ResumeError
from lightning_distpart.sources.base import Identity

FORMAT_VERSION = 1
OnDataChange = Literal["raise", "warn", "restart"]
DATA_CHANGE_POLICIES = get_args(OnDataChange)


class Cursor(NamedTuple):
    """A place in the global order. ``position`` counts samples over all ranks, so it holds on any layout."""

    epoch: int
    position: int


@dataclass(frozen=True)
class Bookmark:
    """A cursor, with the seed and data that give it its meaning."""

    cursor: Cursor
    seed: int
    data: Identity

    @property
    def epoch_finished(self) -> bool:
        return self.cursor.position >= int(self.data["num_samples"])

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **self.cursor._asdict(), "seed": self.seed, "data": dict(self.data)}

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
        if cursor.position > read_count(data, "num_samples"):
            raise damaged(f"position {cursor.position} lies beyond its epoch of {data['num_samples']} samples")
        return cls(cursor, read_field(state, "seed", int), dict(data))

    def cursor_for(self, seed: int, data: Identity, on_data_change: OnDataChange) -> Cursor:
        """Return where to go on with the present seed and data, which may differ from the saved ones."""
        saved, current = {"seed": self.seed, **self.data}, {"seed": seed, **data}
        changes = "; ".join(
            f"{name} was {saved.get(name)!r} and is now {current.get(name)!r}"
            for name in {**saved, **current}
            if saved.get(name) != current.get(name)
        )
        if not changes:
            return self.cursor
        epoch, position = self.cursor
        size = int(data["num_samples"])
        if position == 0 or self.epoch_finished:
            position, outcome = size if position else 0, "No epoch was under way, so the next one uses the new data."
        elif on_data_change == "restart":
            position, outcome = 0, f"Epoch {epoch} starts again."
        elif on_data_change == "warn":
            position, outcome = min(position, size), f"The rest of epoch {epoch} may repeat or miss samples."
        else:
            raise ResumeError(
                f"Cannot resume at sample {position} of epoch {epoch}, because the data has changed: {changes}. "
                "Restore what changed, or pass on_data_change='restart' to start that epoch again, "
                "or on_data_change='warn' to go on from the same position in the new order."
            )
        warnings.warn(f"The data has changed since it was saved: {changes}. {outcome}", PartitionWarning, stacklevel=3)
        return Cursor(epoch, position)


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
