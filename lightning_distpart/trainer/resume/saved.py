"""What a Lightning checkpoint holds for this package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_distpart.core.state import SEVERAL, SavedState, damaged, read_count, read_field
from lightning_distpart.sources.adapters.replay import SamplerRecord
from lightning_distpart.trainer.resume.lockstep import Place, places_in

STATE_KEY = "lightning_distpart"
EXTRAS_KEY = "lightning_distpart run"
"""For what makes the model go on exactly. The position does not depend on it."""
_COUNTS = ("total_batches", "global_step", "loaded_in_epoch")
_VALIDATION_STATES = ("not started", "running", "done")


@dataclass(frozen=True)
class Progress:
    """How far training had come at its last optimiser step."""

    state: SavedState
    total_batches: int
    validation: str = "not started"
    """The state of the validation that follows that step, if one does."""
    global_step: int = 0
    loaded_in_epoch: int = 0
    """When the Trainer last asked for the training loader."""
    sampler: SamplerRecord | None = None
    """Of a user's own sampler, under the Strategy."""
    padded: bool = False
    """Whether the Strategy pads an epoch's last step. A run that was saved without that goes on without it."""
    validated_batches: int = 0
    """Of the batches that follow that step and will be replayed, how many had had their validation."""

    def places(self) -> list[Place]:
        """Return each training loader's."""
        is_several = self.state.data["source"] == SEVERAL
        return places_in(self.state.cursor) if is_several else [Place(self.state, sampler=self.sampler)]

    def to_dict(self) -> dict[str, Any]:
        saved = {**self.state.to_dict(), "validation": self.validation, **{n: getattr(self, n) for n in _COUNTS}}
        if self.sampler is not None:
            saved["sampler"] = self.sampler._asdict()
        if self.padded:
            saved["padded"] = True
        if self.validated_batches:
            saved["validated_batches"] = self.validated_batches
        return saved

    @classmethod
    def from_dict(cls, state: Any) -> "Progress":
        saved = SavedState.from_dict(state)
        if read_field(state, "validation", str) not in _VALIDATION_STATES:
            raise damaged(f"'validation' is {state['validation']!r}")
        counts: dict[str, Any] = {name: read_count(state, name) for name in _COUNTS}
        if "validated_batches" in state:
            counts["validated_batches"] = read_count(state, "validated_batches")
        sampler = SamplerRecord.of(state["sampler"]) if "sampler" in state else None
        return cls(saved, validation=state["validation"], sampler=sampler, padded=state.get("padded") is True, **counts)


def find_progress(checkpoint: Mapping[str, Any]) -> Progress | None:
    """Find the state by its own key. Lightning files it under the DataModule's class name, which may have changed."""
    for entry in checkpoint.values():
        if isinstance(entry, Mapping) and STATE_KEY in entry:
            progress = Progress.from_dict(entry[STATE_KEY])
            # A DataModule that several Trainers share gives each of them the position of the one that it trained.
            return progress if progress.global_step == checkpoint.get("global_step", progress.global_step) else None
    return None
