"""Watching over a training loader that has been left to Lightning, so that no rank hangs or repeats another's work."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_distpart.errors import RankMismatchError
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ledger import log
from lightning_distpart.runtime.sharing import shared_batches
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.internals.waits import epoch_length
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.upgrading.look import read_head

_BATCHES_COMPARED = 8
_LEFT_OUT = (
    "All ranks stop when the first runs out, which leaves out {}. To see all the data, give the ranks equal shares."
)


class CommonEnd:
    """Cuts loaders with a length to the shortest rank's. Without one, the ranks share their batches, as streams do."""

    def __init__(self, trainer: Trainer, patches: Patches, warn: Callable[[str], None]) -> None:
        self._trainer, self._patches, self._warn = trainer, patches, warn
        self._team = Team(trainer.world_size)
        self._loaders: list[Any] = []
        self._is_needed = self._shares = False
        self._unproven: str | None = None
        self._batches: Iterator[Any] | None = None
        internals.on_loaders_ready(patches, trainer, self._attach)

    def require(self, must_differ: str | None) -> None:
        """Note, on all ranks, that a training loader which is being set up has been left alone.

        ``must_differ`` is its name if it is over a stream that has to split itself.
        """
        self._is_needed = self._trainer.world_size > 1
        self._unproven = self._unproven or must_differ

    def stand_ins(self) -> list[Any]:
        self._batches = None
        return self._loaders

    def step(self, fetch: Callable[[], Any]) -> Any:
        if self._batches is None:
            self._batches = iter(fetch, None)
            if self._unproven is not None:
                self._batches = chain(self._require_difference(self._batches), self._batches)
            if self._shares:
                say = log.warning if self._trainer.is_global_zero else str
                drop_last = all(getattr(loader, "drop_last", False) for loader in self._loaders)
                self._batches = shared_batches(self._batches, self._team, say, drop_last=drop_last)  # type: ignore[arg-type]
        return next(self._batches)

    def _require_difference(self, batches: Iterator[Any]) -> list[Any]:
        """Return the batches that were read to see it."""
        name, self._unproven = self._unproven, None
        head = read_head(batches, self._team, _BATCHES_COMPARED)
        self._team.raise_first(head.error)
        if head.doubt is None:
            raise RankMismatchError(
                f"The train loader, a {name}, gives all ranks the same batches, and cannot be split. Give its stream "
                "to a plain DataLoader, or split it by rank, as with WebDataset's nodesplitter=split_by_node. If all "
                "ranks are meant to have the same, pass PartitionedDDPStrategy(presplit=True)."
            )
        return head.batches

    def _attach(self, loaders: CombinedLoader) -> None:
        is_needed, self._is_needed = self._is_needed, False
        if not is_needed:
            return
        lengths = [length_of(loader) for loader in loaders.flattened]
        of_ranks = self._team.gather((None in lengths, loaders.limits))
        self._shares = any(lacks_length for lacks_length, _ in of_ranks)
        # Steps that take an iterator may take unequally on purpose.
        if (self._shares or self._unproven) and not internals.steps_take_an_iterator(self._trainer):
            self._loaders = loaders.flattened
            internals.relay_reads(self._patches, loaders, self)
        if self._shares:
            return
        limits = [theirs for _, theirs in of_ranks]
        steps = [epoch_length(loaders, theirs) for theirs in limits]
        if min(steps) < max(steps):
            loaders.limits = [min(of_loader) for of_loader in zip(*limits, strict=True)]
            kept = epoch_length(loaders, loaders.limits)
            self._warn(_LEFT_OUT.format(f"up to {max(steps) - kept} of a rank's {max(steps)} batches in each epoch"))
