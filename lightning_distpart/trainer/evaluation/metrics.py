"""Reducing over the ranks what evaluation steps log for a pass, whether or not they ask for it with ``sync_dist``.

Values are matched by their names, over the side group. Lightning would pair them by their order, and divide a mean by
a sample count that it has rounded down.
"""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch

from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.totals import joined, set_final, totals_of_pass
from lightning_distpart.trainer.loaders import stage_loaders

_OF_A_STEP = ("_step", "_batch_start", "_batch_end")


class ExactMetrics(Feature):
    """It joins every run that has a loader of ours, with or without the DataModule or the Strategy."""

    order = Order.METRICS
    _share: int | None = None
    """This rank's data-parallel rank in the loader that is being read, if we have split it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._borrowed = run.cleanup.enter_context(ExitStack())
        """Takes out the values that only other ranks have logged."""

    def on_validation_start(self, *_: Any) -> None:
        self._borrowed.close()

    def on_validation_batch_start(self, trainer: Any, _: object, __: object, batch_idx: int, place: int = 0) -> None:
        if batch_idx == 0:
            loader = stage_loaders(trainer)[place]
            # Under XLA the ranks can talk only with the DataModule or the audit.
            is_split = isinstance(loader, PartitionedLoader) and 1 < loader.world_size <= self.team.size
            self._share = loader.rank if is_split else None

    on_test_batch_start = on_validation_batch_start

    def around_log(self, update: Callable[..., None], key: str, value: Any, batch_size: Any) -> None:
        """The mean of no samples or tokens is NaN. It must add nothing to that of the pass."""
        if isinstance(value, torch.Tensor) and (isinstance(batch_size, torch.Tensor) or batch_size == 0):
            value = torch.where(torch.as_tensor(batch_size == 0, device=value.device), value.nan_to_num(0), value)
        update(key, value, batch_size)

    def around_steps_end(self, end: Callable[[], None]) -> None:
        if self._share is not None:
            self._reduce()
        self._share = None
        end()

    def _reduce(self) -> None:
        totals = totals_of_pass(self.trainer).items()
        own = {key: one.plain() for key, one in totals if one.hook.endswith(_OF_A_STEP) and not one.is_for_some_ranks}
        # Under tensor parallelism several ranks have the same share.
        shares = dict(self.team.gather((self._share, own))).values()
        for key in dict.fromkeys(chain(*shares)):
            set_final(self.trainer, key, joined([share[key] for share in shares if key in share]), self._borrowed)


Run.with_our_loaders.append(ExactMetrics)
