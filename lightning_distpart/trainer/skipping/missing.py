"""Refusing a batch or a loss of None on only some ranks, which would leave the others waiting for gradients."""

from collections.abc import Callable
from typing import Any, NoReturn

from lightning_distpart.distributed.agreement import SkipCheck, Team
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import callbacks_of
from lightning_distpart.trainer.internals.training import steps_take_an_iterator, training_batch_index
from lightning_distpart.trainer.skipping.callback import SkipBadSteps

_REMEDY = "Add SkipBadSteps() to the Trainer's callbacks, and all ranks skip such a step together."


def refuse_lone_skips(run: Run) -> None:
    """Watch a fit on several ranks, unless `SkipBadSteps` does. All ranks call it together."""
    skips = any(isinstance(callback, SkipBadSteps) for callback in callbacks_of(run.trainer))
    if not skips and Team(run.trainer.world_size).has_store:
        run.require(_LoneSkips)


class _LoneSkips(Feature):
    """A healthy step makes no collective for this. The rank that has None raises, and the watchdog tells the others."""

    order = Order.SKIPPING

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._check = SkipCheck(self.team)
        self._takes_iterator = steps_take_an_iterator(run.trainer)
        """Then the batch is None until the step has taken one."""

    def around_batch_start(self, start: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
        start(batch, *args, **kwargs)
        if self.trainer.training and not self._takes_iterator and self._check.skips_alone(batch is None):
            self._refuse(
                f"The train loader gave None {self._where()}, but not on all ranks, so the others would wait for ever. "
                f"{_REMEDY} Or have collate_fn always return a batch."
            )

    def around_training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if output is None and self.model.automatic_optimization:
            self._refuse(
                "Skipping the `training_step` by returning None in distributed training is not supported by Lightning, "
                f"and it did so {self._where()}. {_REMEDY}"
            )
        return output

    def _where(self) -> str:
        trainer = self.trainer
        batch = training_batch_index(trainer)
        return f"on rank {trainer.global_rank}, in batch {batch} of epoch {trainer.current_epoch}"

    def _refuse(self, message: str) -> NoReturn:
        self.refuse_for_all(RuntimeError(message))
