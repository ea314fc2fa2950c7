"""The seed of each loader that the DataModule or the Strategy makes in a run."""

import os
import weakref
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.rank_seeds import given_torch_seed
from lightning_distpart.runtime.ranks import in_process_group
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.resume import ProgressTracker

_LAUNCHED_PREDICTIONS = "LIGHTNING_DISTPART_PREDICTIONS"
_predictions: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
"""The calls of ``predict`` so far, by Trainer and by model."""


class _Found(NamedTuple):
    """The seeds that rank 0 has."""

    of_lightning: int | None
    given_to_torch: int | None
    of_torch: int


class RunSeeds:
    """Without a Trainer, it goes by this process alone."""

    def __init__(self, trainer: Trainer | None = None, tracker: ProgressTracker | None = None) -> None:
        self._tracker = tracker
        self._world_size = 1 if trainer is None else trainer.world_size
        is_predicting = trainer is not None and internals.entry_point(trainer) == "predict"
        self._earlier_predictions = _count_prediction(trainer) if trainer and is_predicting else 0
        # Ranks may be seeded apart, and cannot be asked here.
        given = None if in_process_group() else given_torch_seed()
        self._found = _Found(lightning_seed(), given, 0)
        self._has_agreed = False
        self.was_guessed = False
        """Whether the training loader has a seed that was not asked for, so that a checkpoint's takes its place."""

    def agree(self) -> None:
        """Take rank 0's seeds. All ranks call it together. Torch's stays, since a hook may reseed it for the model."""
        found = _Found(lightning_seed(), given_torch_seed(), torch.initial_seed())
        if self._has_agreed:
            found = self._found._replace(of_lightning=found.of_lightning)
        self._found, self._has_agreed = Team(self._world_size).gather(found)[0], True

    def of_loader(self, number: int, *, training: bool, given: int | None, own: int | None = None) -> int:
        """``number`` counts the stage's loaders. ``given`` is ``seed=``, and ``own`` the seed of its ``generator``."""
        found, saved = self._found, self._tracker.saved_states if self._tracker else []
        seed = found.of_lightning if given is None else given
        if training and number < len(saved) and (seed is None or saved[number].seed == saved[0].seed):
            # Earlier releases gave all loaders the first one's seed.
            return saved[number].seed if seed is None else seed
        if seed is None:
            self.was_guessed |= training
            candidates = own, found.given_to_torch, *(state.seed for state in saved), found.of_torch
            seed = next(candidate for candidate in candidates if candidate is not None)
        if self._earlier_predictions:
            seed = derive_key(seed, "prediction", self._earlier_predictions)
        return derive_key(seed, "loader", number) if number else seed


def lightning_seed() -> int | None:
    """Return what was given to ``seed_everything``."""
    return int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None


def _count_prediction(trainer: Trainer) -> int:
    """Return the number of earlier calls. The generators cannot tell them apart, because Lightning reseeds those."""
    owners = trainer, trainer.lightning_module or trainer
    earlier = max(_predictions.get(owner, 0) for owner in owners)
    if internals.launches_ranks_anew(trainer):  # this process ends with the call
        earlier = int(os.environ.get(_LAUNCHED_PREDICTIONS, 0))
        internals.send_to_launching_process(trainer, lambda: _CountMessage(earlier + 1))
    _predictions.update(dict.fromkeys(owners, earlier + 1))
    return earlier


class _CountMessage:
    """Leaves the count in the launching process's environment, by being unpickled there."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __reduce__(self) -> tuple[object, ...]:
        return _keep_count, (self._count,)


def _keep_count(count: int) -> None:
    os.environ[_LAUNCHED_PREDICTIONS] = str(count)
