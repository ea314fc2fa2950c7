"""How the ranks learn that one of them has no usable loss.

A rank that returns early from ``training_step`` misses the collectives in the rest of it, such as a log with
``sync_dist=True``. So the others vote before each of those too, and leave the step there if they must.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_distpart.loading.tokens import check_before_syncing
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ledger import log
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.patches import Patches

_DONE, _SYNCING, _BAD = range(3)
"""The highest vote counts."""
_SECONDS_BEFORE_WARNING = 30.0
_voting: list["StepVotes"] = []
"""Those whose step is under way, for the modules' hook. That is a plain function, so a model can be copied with it."""


class StepLeft(BaseException):
    """Unwinds a batch of a step that is skipped. It is no `Exception`, so that the user's code does not catch it."""

    def __init__(self, output: object = None) -> None:
        self.output = output


class StepVotes:
    """All ranks make it together, and vote on each training batch."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._team, self._rank = Team(trainer.world_size), trainer.global_rank
        self._has_met_batch_norm = False
        if self._team.is_alone:
            return
        self._team.renew_votes()
        strategy, reduce = trainer.strategy, trainer.strategy.reduce
        collectives = Patches()
        for name in ("reduce", "all_gather", "broadcast", "barrier"):
            collectives.wrap(strategy, name, _after_vote)
        internals.rebind_logged_values(trainer, reduce)
        patches.on_undo(partial(_unwrap, trainer, collectives))
        patches.on_undo(check_before_syncing(_vote_before_syncing))
        for module in trainer.lightning_module.modules():
            if isinstance(module, torch.nn.SyncBatchNorm) or getattr(module, "dist_sync_on_step", False):
                patches.on_undo(module.register_forward_pre_hook(_vote_before_syncing).remove)

    def run_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_met_batch_norm = False
        _voting.append(self)
        try:
            return step(*args, **kwargs)
        finally:
            _voting.pop()

    def vote_good(self) -> bool:
        """Return whether all the other ranks have a usable loss too."""
        while (outcome := self._highest(_DONE)) == _SYNCING:  # some ranks sync in a group of their own
            pass
        return outcome == _DONE

    def vote_bad(self) -> None:
        self._highest(_BAD)

    def before_syncing(self, module: torch.nn.Module | None) -> None:
        if isinstance(module, torch.nn.SyncBatchNorm):
            if self._has_met_batch_norm:  # a step returns before the network or after it, not between its layers
                return
            self._has_met_batch_norm = True
        if self._highest(_SYNCING) == _BAD:
            raise StepLeft

    @contextmanager
    def warning_if_stuck(self) -> Iterator[None]:
        """For a rank that waits to skip. The others may be in a collective that no vote precedes."""
        line = (
            f"Rank {self._rank} has no usable loss, and the other ranks have not come to skip the step. If "
            "training_step calls torch.distributed directly, every rank must make those calls before it returns. "
            "on_train_batch_start must not sync, because Lightning leaves it out for a batch of None."
        )
        warning = threading.Timer(_SECONDS_BEFORE_WARNING, log.warning, [line])
        warning.start()
        try:
            yield
        finally:
            warning.cancel()

    def _highest(self, vote: int) -> int:
        return self._team.start_vote(1 << vote)().bit_length() - 1


def _vote_before_syncing(module: torch.nn.Module | None = None, *_: object) -> None:
    if _voting:
        _voting[-1].before_syncing(module)


def _after_vote(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _vote_before_syncing()
    return collective(*args, **kwargs)


def _unwrap(trainer: Trainer, collectives: Patches) -> None:
    reduce = trainer.strategy.reduce
    collectives.undo()
    internals.rebind_logged_values(trainer, reduce)
