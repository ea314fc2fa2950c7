"""Watching over training loaders that have been left to Lightning, so that no rank hangs or repeats another's work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.core.sharing import shared_batches
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import RankMismatchError, log
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.trainer.hooks.reads import Reads, Relay
from lightning_distpart.trainer.internals.loaders import epoch_length
from lightning_distpart.trainer.internals.training import steps_take_an_iterator
from lightning_distpart.trainer.upgrading.look import read_head

_BATCHES_COMPARED = 8


def end_together(trainer: Trainer, reads: Reads, warn: Callable[[str], None], *, must_differ: bool) -> None:
    """Cut loaders with a length to the shortest rank's. Without one, the ranks share their batches, as streams do.

    ``must_differ`` says that a loader is over a stream that has to split itself.
    """
    team = Team(trainer.world_size)
    combined = reads.combined
    shares = any(team.gather(None in map(length_of, reads.loaders)))
    if not steps_take_an_iterator(trainer):  # such steps may take unequally on purpose
        reads.add(_Sharing(team, must_differ, shares))
    if shares:
        return
    limits = team.gather(combined.limits)
    steps = [epoch_length(combined, theirs) for theirs in limits]
    if min(steps) < max(steps):
        combined.limits = [min(of_loader) for of_loader in zip(*limits, strict=True)]
        warn(
            f"All ranks stop when the first runs out, though they have from {min(steps)} to {max(steps)} batches in "
            "each epoch. To see all the data, give the ranks equal shares."
        )


@dataclass
class _Sharing(Relay):
    """Compares the ranks' first batches, and passes batches to the ranks that have run out."""

    team: Team
    must_differ: bool
    shares: bool

    def begin_pass(self, loaders: list[Any]) -> list[Any]:
        self._batches: Iterator[Any] | None = None
        self._drop_last = all(getattr(loader, "drop_last", False) for loader in loaders)
        return loaders

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        self._batches = self._batches or self._new_pass(iter(fetch, None))
        return next(self._batches)

    def _new_pass(self, batches: Iterator[Any]) -> Iterator[Any]:
        team = self.team
        if self.must_differ:
            head = read_head(batches, team, _BATCHES_COMPARED)
            team.raise_first(head.error)
            if not head.doubt:
                raise RankMismatchError(
                    "The train loader gives all ranks the same batches, and cannot be split. Give its stream to a "
                    "plain DataLoader, or split it by rank, as with WebDataset's nodesplitter=split_by_node. If all "
                    "ranks are meant to have the same, pass PartitionedDDPStrategy(presplit=True)."
                )
            self.must_differ = False
            batches = chain(head.batches, batches)
        if not self.shares:
            return batches
        say: Any = str if team.rank else log.warning
        return shared_batches(batches, team, say, drop_last=self._drop_last)
