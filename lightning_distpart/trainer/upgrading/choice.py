"""What the decision on one loader rests on, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from lightning.pytorch import Trainer

from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.source import Source
from lightning_distpart.runtime.state import SavedState
from lightning_distpart.sources.replay import SamplerRecord

Value = TypeVar("Value")


@dataclass(frozen=True)
class Occasion:
    """The same on all ranks."""

    trainer: Trainer
    team: Team
    stage: str
    """One of "train", "val", "test" and "predict"."""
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

    @property
    def training(self) -> bool:
        return self.stage == "train"

    @property
    def first_epoch(self) -> int:
        return self.trainer.current_epoch if self.saved is None else self.saved.cursor.epoch + self.saved.epoch_finished

    @property
    def is_virtual(self) -> bool:
        return self.virtual_devices is not None

    @property
    def devices(self) -> int:
        """Those that the data is split among."""
        return self.virtual_devices or self.world_size

    @property
    def split(self) -> str:
        """For the log."""
        return f"split among {self.devices} {'virtual devices' if self.is_virtual else 'ranks'}"


@dataclass(frozen=True)
class Choice:
    """What a loader is to run."""

    source: Source
    description: str
    """Continues "the train loader ...", in the log."""
    warning: str | None = None
    follows_real_rank: bool = False
    """Whether the user's code does the splitting, so that it cannot be done among virtual devices."""


class LeftAlone(Exception):
    """Raised on all ranks together. The message is a clause that says why the loader is left to Lightning."""

    def __init__(self, reason: str, *, is_expected: bool = False) -> None:
        super().__init__(reason)
        self.is_expected = is_expected
        """Whether the user has asked for that, and needs no warning."""


def on_all_ranks(team: Team, work: Callable[[], Value]) -> Value:
    """Return what ``work`` gives. If it fails on any rank, the loader may still work as the user wrote it."""
    try:
        value, failure = work(), None
    except Exception as error:
        failure = f"it could not be upgraded ({type(error).__name__}: {error})"
    if reason := next(filter(None, team.gather(failure)), None):
        raise LeftAlone(reason)
    return value
