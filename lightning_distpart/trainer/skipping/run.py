"""One fit in which bad steps are skipped.

After each forward pass the ranks vote. If any has no usable loss, all leave the batch by an exception, which unwinds
DDP's forward before it expects a backward pass, and the optimiser's step before it has changed anything.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_distpart.errors import log
from lightning_distpart.trainer.buffers import Buffers, copies
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.hooks.wrapper import Wrapper
from lightning_distpart.trainer.internals.logged import save_epoch_totals
from lightning_distpart.trainer.internals.state import end_ddp_window, forget_interrupted_hook
from lightning_distpart.trainer.internals.training import (
    count_optimizer_step,
    ends_window,
    steps_take_an_iterator,
    training_batch_index,
)
from lightning_distpart.trainer.internals.turns import optimize_without_batch
from lightning_distpart.trainer.samples import sample_ids
from lightning_distpart.trainer.skipping.stock_indices import StockIndices
from lightning_distpart.trainer.skipping.votes import StepLeft, StepVotes

_MOST_NAMED = 8


class SkippingRun(Feature):
    """All ranks make it together. A window is the batches of one optimiser step."""

    order = Order.SKIPPING
    _window: tuple[int, int] | None = None
    """Its epoch and its ``global_step``."""
    _output: Any = None
    """What the batch's ``training_step`` has returned, if it has."""

    def __init__(self, run: Run, skipped: list[int], max_in_a_row: int) -> None:
        """``skipped`` has the optimiser steps that have been skipped, in order, and is added to."""
        super().__init__(run)
        # The callback may remember a later part of the run than a checkpoint that was saved without it.
        skipped[:] = [step for step in skipped if step < run.trainer.global_step]
        self._skipped = skipped
        self._max_in_a_row = max_in_a_row
        self._votes = StepVotes(run)
        self._takes_iterator = steps_take_an_iterator(run.trainer)
        """Then the batch is None until the step has taken one."""

    def around_batch_start(self, start: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
        start(batch, *args, **kwargs)
        if batch is None and self.trainer.training and not self._takes_iterator:
            # The other ranks wait for this one in DDP's forward, and then for its vote.
            with self._votes.warning_if_stuck():
                optimize_without_batch(self.trainer)

    def around_optimization(self, optimize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        if self._window != (window := (trainer.current_epoch, trainer.global_step)):
            self._start_window(window)
        self._has_evaluated = self._lacks_tokens = False
        self._cause: str | None = None
        """Why this rank's batch is bad, if it is."""
        try:
            outputs = optimize(*args, **kwargs)
        except StepLeft:
            outputs = _as_outputs(self._output, trainer.accumulate_grad_batches)
        else:
            self._has_gradients = True
            return outputs
        finally:
            self._output = None
        self._discard_batch()
        if ends_window(trainer) and not self.run.turn:
            self._skip_step()
        return outputs

    def around_training_step(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Put `_checked_step` in the place of the model's, where DDP's forward looks it up."""
        if self._has_evaluated:
            raise RuntimeError(
                "SkipBadSteps cannot skip a step of an optimiser that evaluates a batch several times, as "
                f"{type(self.trainer.optimizers[0]).__name__} or optimizer_step does. Leave the callback out."
            )
        self._has_evaluated = True
        self._in_the_model = Wrapper(self.model, "training_step", self._checked_step)
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_the_model.remove()

    def on_tokens(self, tokens: float) -> None:
        """The mean over no tokens is NaN, and adds nothing to the gradients."""
        self._lacks_tokens |= not tokens

    def around_after_backward(self, tell_hooks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = tell_hooks(*args, **kwargs)
        trainer = self.trainer
        # A gradient scaler skips such a step itself, and must see it to adapt its scale.
        if ends_window(trainer) and getattr(trainer.precision_plugin, "scaler", None) is None:
            self._vote(_fault_in_gradients(trainer.lightning_module))
        return loss

    def on_idle_turn(self) -> None:
        self._vote(None)

    def around_schedulers(self, update: Callable[..., None], **kwargs: Any) -> None:
        """After a skipped step, leave out the schedulers that follow every optimiser step."""
        strategy = self.trainer.strategy
        configs = strategy.lr_scheduler_configs
        if self._skipped[-1:] == [self.trainer.global_step - 1]:
            strategy.lr_scheduler_configs = [one for one in configs if one.interval != "step" or one.frequency > 1]
        try:
            update(**kwargs)
        finally:
            strategy.lr_scheduler_configs = configs

    def _start_window(self, window: tuple[int, int]) -> None:
        self._window = window
        self._faults: list[str] = []
        """What was wrong with each bad batch of this window, on any rank."""
        self._has_gradients = False
        self._buffers = Buffers(self.model)
        self._saved_buffers = copies(self._buffers.present())
        self._restore_totals = save_epoch_totals(self.trainer)

    def _checked_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_the_model.remove()  # the step may copy or pickle its model
        if args[0] is None:
            self._vote("the loader gave None")
        self._output = self._votes.run_step(step, *args, **kwargs)
        self._vote(_fault_of(self._output, may_be_nan=self._lacks_tokens))
        return self._output

    def _vote(self, cause: str | None) -> None:
        """Tell the other ranks whether this one's batch is bad. Leave the step if any batch of the window is."""
        self._cause = cause
        if cause is not None:
            with self._votes.warning_if_stuck():
                self._votes.vote_bad()
            raise StepLeft
        if not self._votes.vote_good() or self._faults:
            raise StepLeft

    def _discard_batch(self) -> None:
        """At once, so that no validation or checkpoint inside the window meets buffers that hold NaN."""
        trainer = self.trainer
        forget_interrupted_hook(trainer)
        self._buffers.restore(self._saved_buffers)
        self._restore_totals()
        self._faults += filter(None, self.team.gather(self._cause and self._own_fault()))

    def _own_fault(self) -> str:
        """Say what is wrong with this rank's batch, and name its samples if they are known."""
        trainer = self.trainer
        fault = f"on rank {trainer.global_rank} in batch {training_batch_index(trainer)}, {self._cause}"
        with suppress(RuntimeError):
            fault += f", with the samples {self.run.require(StockIndices).in_hand() or sample_ids(trainer)}"
        return fault

    def _skip_step(self) -> None:
        trainer = self.trainer
        step = trainer.global_step
        end_ddp_window(trainer, has_gradients=self._has_gradients)
        trainer.optimizers[0].zero_grad()
        in_a_row = 1
        while self._skipped[-in_a_row:] == list(range(step - in_a_row, step)):
            in_a_row += 1
        report = "; ".join(self._faults[:_MOST_NAMED])
        if in_a_row > self._max_in_a_row:
            raise RuntimeError(
                f"Too many bad steps in a row: step {step} makes {in_a_row}, and SkipBadSteps has max_in_a_row="
                f"{self._max_in_a_row}. If the model has diverged, resume from an earlier checkpoint with a lower "
                f"learning rate; to skip more, raise max_in_a_row. In this step: {report}."
            )
        if trainer.is_global_zero:
            log.warning(f"Skipped step {step}, in epoch {trainer.current_epoch}: {report}.")
        self._skipped.append(step)
        count_optimizer_step(trainer)


def _fault_of(output: Any, *, may_be_nan: bool) -> str | None:
    """An output of a kind that Lightning refuses is left for it to refuse."""
    loss = output.get("loss", "") if isinstance(output, Mapping) else output
    if loss is None:
        return "training_step returned None"
    if may_be_nan or not isinstance(loss, torch.Tensor):
        return None
    value = loss.sum().item()
    return None if math.isfinite(value) else f"the loss is {value}"


def _fault_in_gradients(model: torch.nn.Module) -> str | None:
    gradients: list[Any] = [one.grad for one in model.parameters() if one.grad is not None]
    # One sum is quick, and waits for an accelerator only once. It may overflow by itself.
    if torch.as_tensor(sum(map(torch.sum, gradients))).isfinite() or all(
        one.to_dense().isfinite().all() for one in gradients
    ):
        return None
    return "the step's gradients are not finite"


def _as_outputs(output: Any, batches_in_window: int) -> dict[str, Any]:
    """Return what Lightning would give ``on_train_batch_end``."""
    outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
    if not isinstance(loss := outputs.get("loss"), torch.Tensor):
        return {}
    return {**outputs, "loss": loss.detach() / batches_in_window}
