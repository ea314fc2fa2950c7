"""The callback that skips bad steps."""

import inspect
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_distpart.arguments import whole_number
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.state import callbacks_of, is_plain_strategy, shards_the_model
from lightning_distpart.trainer.namespaces import PickledCallback
from lightning_distpart.trainer.skipping.run import SkippingRun
from lightning_distpart.trainer.skipping.stock_indices import StockIndices


class SkipBadSteps(PickledCallback):
    """A callback that skips an optimiser step on all ranks if any has a bad batch.

    A batch is bad if the loader gives None, or ``training_step`` returns None or a loss that is not finite. So is a
    step whose gradients are not finite. Weights, buffers, the optimiser, a gradient scaler and the schedulers that
    follow every step then stay as they were. The step's batches are used up, and ``global_step`` counts it. Rank 0 logs
    the step, the ranks at fault and their samples. It works with any loaders, on one device or under DDP.

    ``skipped_steps`` lists the ``global_step`` of each, and is saved in checkpoints. After a spawn or notebook
    strategy, it is only there. A gradient that overflows is left to a gradient scaler, if there is one.

    Args:
        max_in_a_row: How many optimiser steps in a row may be skipped, 0 or more. One more is an error.

    Raises:
        ValueError: When a fit starts, for manual optimisation, an optimiser that needs a closure, or a strategy that
            shards the model or steps by itself. Also if the Trainer has two of these callbacks.
        RuntimeError: On all ranks, when more than ``max_in_a_row`` steps in a row are bad.

    Examples:
        >>> import lightning as L
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_distpart import SkipBadSteps
        >>> class Model(BoringModel):
        ...     def training_step(self, batch, batch_idx):
        ...         return None if self.global_step == 1 else super().training_step(batch, batch_idx)
        >>> skipping = SkipBadSteps()
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1, max_steps=3, callbacks=[skipping],
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(Model())
        >>> skipping.skipped_steps
        [1]
    """

    _KEPT = ("_state",)

    def __init__(self, *, max_in_a_row: int = 10) -> None:
        super().__init__()
        self.max_in_a_row = whole_number("max_in_a_row", max_in_a_row, minimum=0)
        self._skipped: list[int] = []

    @property
    def skipped_steps(self) -> list[int]:
        """The ``global_step`` of each optimiser step that was skipped, those before a resume included.

        After a run under a spawn or notebook strategy, only the checkpoint has them.
        """
        return list(self._skipped)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check that the strategy can skip a step. Lightning calls this when a run begins.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
            stage: The kind of run. Only ``"fit"`` has an effect.
        """
        if stage != "fit":
            return
        Run.of(trainer).require(StockIndices)
        if sum(isinstance(callback, SkipBadSteps) for callback in callbacks_of(trainer)) > 1:
            raise ValueError("The Trainer has more than one SkipBadSteps. Give it one.")
        if not pl_module.automatic_optimization:
            _refuse(
                "under manual optimisation, where training_step itself updates the weights. Use automatic optimisation"
            )
        if not is_plain_strategy(trainer):
            _refuse(
                f"under {type(trainer.strategy).__name__}, which cannot leave a step half-way. Use DDP or one device"
            )
        if not trainer.global_step:  # a checkpoint is loaded after this
            self._skipped = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the model and its optimisers, and start to look for bad batches. Lightning calls this.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
        """
        if shards_the_model(trainer):
            _refuse("of a sharded model, whose forward pass needs every rank. Use DDP or one device")
        for optimizer in filter(_needs_closure, trainer.optimizers):
            _refuse(
                f"of {type(optimizer).__name__}, which changes the weights between several evaluations of a batch. "
                "Use an optimiser that evaluates it once"
            )
        run = Run.of(trainer)
        if not run.find(SkippingRun):
            SkippingRun(run, self._skipped, self.max_in_a_row)

    def teardown(self, *_: Any, **__: Any) -> None:
        """Do nothing, since the run undoes all that the callback has added to it. Lightning calls this."""

    on_exception = teardown

    def state_dict(self) -> dict[str, Any]:
        """Return what Lightning saves of this callback in checkpoints.

        Returns:
            A dict with the list of ``"skipped_steps"``.
        """
        return {"skipped_steps": self.skipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the list of skipped steps. Lightning calls this when it resumes from a checkpoint.

        Args:
            state_dict: What `state_dict` returned.
        """
        self._skipped = list(state_dict["skipped_steps"])

    _state = property(state_dict, load_state_dict)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"SkipBadSteps cannot skip a step {reason}, or leave the callback out.")


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    # A scheduler puts a wrapper of the unbound method in its place, so parameters are told by name.
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return is_required or isinstance(optimizer, torch.optim.LBFGS)
