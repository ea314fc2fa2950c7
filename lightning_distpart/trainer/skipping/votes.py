"""How the ranks learn that one of them has no usable loss.

A rank that returns early from ``training_step`` misses the collectives in the rest of it, such as a log with
``sync_dist=True``. So the others vote before each of those too, and leave the step there if they must.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_distpart.errors import log
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order

_DONE = 0
_SYNCING = 1
_BAD = 2
"""A vote's outcome has the bits of all ranks."""
_SECONDS_BEFORE_WARNING = 30.0


class StepLeft(BaseException):
    """Unwinds a batch of a step that is skipped. It is no `Exception`, so that the user's code does not catch it."""


class StepVotes(Feature):
    """All ranks make it together, and vote on each training batch."""

    order = Order.SKIPPING
    _is_in_step = _has_met_batch_norm = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.team.gather(None)  # which uses up any votes that only some ranks gave in an interrupted run
        for module in self.model.modules():
            syncs = isinstance(module, torch.nn.SyncBatchNorm) or getattr(module, "dist_sync_on_step", False)
            if syncs and not self.team.is_alone:
                run.cleanup.callback(module.register_forward_pre_hook(_before_forward).remove)

    def run_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_met_batch_norm = False
        self._is_in_step = True
        try:
            return step(*args, **kwargs)
        finally:
            self._is_in_step = False

    def vote_good(self) -> bool:
        """Return whether all the other ranks have a usable loss too."""
        while (outcome := self._vote(_DONE)) == _SYNCING:  # some ranks sync in a group of their own
            pass
        return outcome == _DONE

    def vote_bad(self) -> None:
        self._vote(_BAD)

    def on_sync(self, module: torch.nn.Module | None = None) -> None:
        """Vote before a collective in the step. ``module`` is the one that makes it, if any."""
        if not self._is_in_step:
            return
        if isinstance(module, torch.nn.SyncBatchNorm):
            if self._has_met_batch_norm:  # a step returns before the network or after it, not between its layers
                return
            self._has_met_batch_norm = True
        if self._vote(_SYNCING) & _BAD:
            raise StepLeft

    def around_reduce(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.on_sync()
        return collective(*args, **kwargs)

    around_all_gather = around_broadcast = around_barrier = around_reduce

    @contextmanager
    def warning_if_stuck(self) -> Iterator[None]:
        """For a rank that waits to skip. The others may be in a collective that no vote precedes."""
        line = (
            f"Rank {self.trainer.global_rank} has no usable loss, and the other ranks have not come to skip the step. "
            "If training_step calls torch.distributed directly, every rank must make those calls before it returns. "
            "on_train_batch_start must not sync, because Lightning leaves it out for a batch of None."
        )
        warning = threading.Timer(_SECONDS_BEFORE_WARNING, log.warning, [line])
        warning.start()
        try:
            yield
        finally:
            warning.cancel()

    def _vote(self, flag: int) -> int:
        return self.team.start_vote(flag)()


def _before_forward(module: torch.nn.Module, _: object) -> None:
    """A plain function, so that a model can be copied with its hooks."""
    if (run := Run.current()) and (votes := run.find(StepVotes)):
        votes.on_sync(module)
