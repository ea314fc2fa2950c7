"""The seed of each loader that the DataModule or the Strategy makes in a run."""

import os
import weakref

import torch
from lightning.pytorch import Trainer

from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.ranks import in_process_group
from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.rank_seeds import given_torch_seed
from lightning_distpart.trainer.hooks.launcher import call_in_launching_process
from lightning_distpart.trainer.internals.state import entry_point, launches_ranks_anew
from lightning_distpart.trainer.resume.tracker import ProgressTracker

_LAUNCHED_PREDICTIONS = "LIGHTNING_DISTPART_PREDICTIONS"
_predictions: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
"""The calls of ``predict`` so far, by Trainer and by model."""


class RunSeeds:
    """Without a Trainer, it goes by this process alone."""

    was_guessed = False
    """Whether the training loader has a seed that was not asked for, so that a checkpoint's takes its place."""
    _of_torch: int | None = None
    """Rank 0's, once the ranks have agreed."""

    def __init__(self, trainer: Trainer | None = None, tracker: ProgressTracker | None = None) -> None:
        self._tracker = tracker
        self._team = Team(trainer.world_size if trainer else 1)
        self._earlier_predictions = _count_prediction(trainer) if trainer and entry_point(trainer) == "predict" else 0
        self._of_lightning = lightning_seed()
        # Ranks may be seeded apart, and cannot be asked here.
        self._given_to_torch = None if in_process_group() else given_torch_seed()

    def agree(self) -> None:
        """Take rank 0's seeds. All ranks call it together. Torch's stays, since a hook may reseed it for the model."""
        self._of_lightning, *of_torch = self._team.gather((lightning_seed(), given_torch_seed(), torch.initial_seed()))[
            0
        ]
        if self._of_torch is None:
            self._given_to_torch, self._of_torch = of_torch

    def of_loader(self, number: int, *, training: bool, given: int | None, own: int | None = None) -> int:
        """``number`` counts the stage's loaders. ``given`` is ``seed=``, and ``own`` the seed of its ``generator``."""
        saved = self._tracker.saved_states if self._tracker else []
        seed = self._of_lightning if given is None else given
        if training and number < len(saved) and (seed is None or saved[number].seed == saved[0].seed):
            # Earlier releases gave all loaders the first one's seed.
            return saved[number].seed if seed is None else seed
        if seed is None:
            self.was_guessed |= training
            candidates = own, self._given_to_torch, *(state.seed for state in saved), self._of_torch or 0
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
    if launches_ranks_anew(trainer):  # this process ends with the call
        earlier = int(os.environ.get(_LAUNCHED_PREDICTIONS, 0))
        call_in_launching_process(trainer, _keep_count, earlier + 1)
    _predictions.update(dict.fromkeys(owners, earlier + 1))
    return earlier


def _keep_count(count: int) -> None:
    os.environ[_LAUNCHED_PREDICTIONS] = str(count)
