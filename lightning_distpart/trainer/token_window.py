"""Making `token_weight` cover all the batches of an optimiser step."""

import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.namespaces import EitherCallback


class TokenWindow(EitherCallback):
    """Weights every batch of a window against the tokens of its first, and corrects the gradients at its end.

    Lightning divides each loss by the window's length. So the gradient is the sum over all tokens divided by that
    length and the first count, and one factor turns that into the mean, with no look at the coming batches.
    """

    _first: float

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fault: str | None = None
        self._start_window()
        self._counts.append(None)  # this is made during its first batch

    def weight(self, mine: float, mean: float) -> float | None:
        if self._counts[-1] not in (None, mean):
            self._give_up("is called with several counts in one batch")
        if self._fault is not None:
            return None
        self._counts[-1] = mean
        self._first = self._first or mean
        return mine / self._first if mean else 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        if self._trainer.global_step != self._step:
            self._start_window()
        self._counts.append(None)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self._first or self._fault is not None:
            return
        if None in self._counts:
            self._give_up("is not called for every batch")
            return
        factor = self._first * trainer.accumulate_grad_batches / sum(filter(None, self._counts))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.set_callbacks(trainer, [other for other in internals.callbacks_of(trainer) if other is not self])

    on_exception = teardown

    def _start_window(self) -> None:
        self._step = self._trainer.global_step
        self._first = 0.0
        self._counts: list[float | None] = []
        """For each batch, the tokens of the average rank."""

    def _give_up(self, fault: str) -> None:
        if self._fault is None and self._trainer.is_global_zero:
            warnings.warn(
                f"token_weight {fault}, so no one factor gives the mean over an optimiser step's tokens. It weights "
                "the ranks against each other, but not the accumulated batches.",
                PartitionWarning,
                stacklevel=4,
            )
        self._fault = fault


def window_of_running_step() -> TokenWindow | None:
    """Any Trainer will do, with any loader, so it is found on the stack."""
    trainer = internals.trainer_in_training_step()
    if trainer is None or trainer.accumulate_grad_batches == 1:
        return None
    callbacks = internals.callbacks_of(trainer)
    if (window := next((one for one in callbacks if isinstance(one, TokenWindow)), None)) is None:
        window = TokenWindow(trainer)
        if trainer.strategy.handles_gradient_accumulation:
            window._give_up(f"cannot reach the gradients under {type(trainer.strategy).__name__}")
        # First, so that other callbacks see the corrected gradients.
        internals.set_callbacks(trainer, [window, *callbacks])
    return window
