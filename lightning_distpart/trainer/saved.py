"""What a Lightning checkpoint holds for this package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_distpart.loading.state import Bookmark, damaged, read_count, read_field

STATE_KEY = "lightning_distpart"
_VALIDATION_STATES = ("not started", "running", "done")


@dataclass(frozen=True)
class Progress:
    """How far training had come at its last optimiser step."""

    bookmark: Bookmark
    total_batches: int
    validation: str = "not started"
    """The state of the validation that follows that step, if one does."""

    def to_dict(self) -> dict[str, Any]:
        return {**self.bookmark.to_dict(), "total_batches": self.total_batches, "validation": self.validation}

    @classmethod
    def from_dict(cls, state: Any) -> "Progress":
        bookmark = Bookmark.from_dict(state)
        if read_field(state, "validation", str) not in _VALIDATION_STATES:
            raise damaged(f"'validation' is {state['validation']!r}")
        return cls(bookmark, read_count(state, "total_batches"), state["validation"])


def find_progress(checkpoint: Mapping[str, Any]) -> Progress | None:
    """Find the state by its own key. Lightning files it under the DataModule's class name, which may have changed."""
    for entry in checkpoint.values():
        if isinstance(entry, Mapping) and STATE_KEY in entry:
            return Progress.from_dict(entry[STATE_KEY])
    return None
