"""What the decision on one loader rests on, and how it is left to Lightning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from lightning.pytorch import Trainer

from lightning_distpart.core.state import SavedState
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import error_text
from lightning_distpart.sources.adapters.replay import SamplerRecord

Value = TypeVar("Value")


@dataclass(frozen=True)
class Occasion:
    """All that is known of the run when a loader is upgraded. It is the same on all ranks."""

    trainer: Trainer
    team: Team
    training: bool
    world_size: int
    virtual_devices: int | None
    seed: int
    order_seed: int
    """The same, or that of an earlier loader of the stage whose rows this one's are paired with."""
    saved: SavedState | None = None
    """The position in the checkpoint, for a training loader that is made after a restart."""
    saved_sampler: SamplerRecord | None = None
    is_from_earlier_release: bool = False
    """Whether the run was begun by one. It goes on by that release's rules, in the order that its position means."""
    tolerant: bool = False
    """Whether some samples may be unreadable, under ``max_bad_samples``."""


class LeftAlone(Exception):
    """Raised on all ranks together. The message is a clause that says why the loader is left to Lightning."""


def leave_alone_if(team: Team, reason: str | None) -> None:
    """Raise `LeftAlone` on all ranks if any has a reason."""
    if first := next(filter(None, team.gather(reason)), None):
        raise LeftAlone(first)


def on_all_ranks(team: Team, work: Callable[[], Value]) -> Value:
    """Return what ``work`` gives. If it fails on any rank, the loader may still work as the user wrote it."""
    try:
        value = work()
        failure = None
    except Exception as error:
        failure = f"it could not be upgraded ({error_text(error)})"
    leave_alone_if(team, failure)
    return value
