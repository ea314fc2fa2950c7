"""What becomes of the gradients of each turn: they are added in one order, or left to the strategy's own reduction."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_distpart.distributed.ordered_sum import OrderedSum
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import ddp_of, is_plain_strategy
from lightning_distpart.trainer.internals.training import ends_window
from lightning_distpart.trainer.internals.turns import (
    customises_reduction,
    forward_and_backward,
    starts_window,
    syncs_batch_norm,
    zero_gradients,
)
from lightning_distpart.trainer.virtual.turns import Turns

_ONE_COUNT = "Call it once in every training_step, with all its tokens, or else with its number of samples."


def one_count(earlier: float | None, tokens: float) -> float:
    """Return a batch's tokens. One weight on its gradients could not serve two losses."""
    if earlier not in (None, tokens):
        raise ValueError(f"token_weight was given {earlier:g} and {tokens:g} in one batch. {_ONE_COUNT}")
    return tokens


def total_tokens(counts: list[float | None]) -> float | None:
    """Return those of an optimiser step, or None if none of its batches has called `token_weight`."""
    given = [count for count in counts if count is not None]
    if 0 < len(given) < len(counts):
        raise ValueError(f"token_weight was called for only some batches of an optimiser step. {_ONE_COUNT}")
    return math.fsum(given) if given else None


def why_not_ordered(trainer: Trainer) -> str | None:
    """Return what keeps the gradients from being added in a fixed order, once the strategy has wrapped the model."""
    strategy = trainer.strategy
    ddp = ddp_of(trainer)
    if not is_plain_strategy(trainer) or (trainer.world_size > 1 and not ddp):
        return f"{type(strategy).__name__} reduces them in its own way"
    if ddp and customises_reduction(ddp):
        return "DDP has been given a communication hook, a process group or parameters to ignore"
    for name, module in trainer.lightning_module.named_modules():
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
            return f"those of {name} are sparse"
    return None


class OrderedGradients(Feature):
    """Adds them in an `OrderedSum`, and leaves DDP out of the step. A window is the steps of one optimiser step.

    A loss is divided only by the window's length, as Lightning does. The sum is then divided by the number of devices.
    With `token_weight`, each device's gradients count by their tokens, and the sum is divided by all the tokens.
    """

    order = Order.VIRTUAL
    _tokens: float | None = None
    """What the turn under way has told `token_weight`."""

    def __init__(self, turns: Turns) -> None:
        super().__init__(turns.run)
        self._turns = turns
        self._sum = OrderedSum([], 1)
        """It has no parameters until the first backward pass."""
        self._window = -1
        self._counts: list[float | None] = []
        """The tokens of each turn that this rank has had in the window."""
        # With a static graph, a parameter may get several gradients. SyncBatchNorm's collectives must keep their order.
        ddp = ddp_of(self.trainer)
        self._may_send_at_once = ddp is not None and not ddp.static_graph and not syncs_batch_norm(self.trainer)
        self.run.cleanup.callback(self._close)

    def on_tokens(self, tokens: float) -> None:
        self._tokens = one_count(self._tokens, tokens)

    def on_step_start(self) -> None:
        if starts_window(self.trainer) or self._window != self.trainer.global_step:
            self._window = self.trainer.global_step
            self._counts = []
            self._sum.clear()  # of a step that was skipped, or of an epoch that was cut short

    def around_optimization(self, optimize: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        if not self.run.turn:
            return optimize(optimizer, batch_idx, kwargs)
        is_last = ends_window(self.trainer)
        if self._turns.is_idle:
            self.run.tell("on_idle_turn")
            total = self._present_sum()
            total.drop_gradients()
            total.begin_turn()
        else:
            # As under DDP, on_after_backward sees a device's gradients inside a window, and the sum at its end.
            forward_and_backward(self.trainer, optimizer, kwargs, tells_after=not is_last)
        if is_last or self._turns.is_idle:
            self._sum.end_turn()
        return {}

    def around_training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._tokens = None
        if self._sum.parameters:
            self._sum.drop_gradients()
        else:
            self.model.zero_grad()
        strategy = self.trainer.strategy
        wrapped = strategy.model
        strategy.model = self.model
        try:
            return step(*args, **kwargs)
        finally:
            strategy.model = wrapped

    def around_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        at_once = self._may_send_at_once and ends_window(self.trainer)
        self._present_sum().begin_turn(1.0 if self._tokens is None else self._tokens, at_once=at_once)
        self._counts.append(self._tokens)
        backward(*args, **kwargs)

    def around_after_backward(self, tell_hooks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if ends_window(self.trainer):
            self._finish()
            return tell_hooks(*args, **kwargs)
        loss = tell_hooks(*args, **kwargs)
        self._sum.end_turn()
        return loss

    def _finish(self) -> None:
        self._sum.end_turn()
        used, of_ranks = zip(*self.team.gather((self._sum.used, self._counts)), strict=True)
        self._counts = []
        tokens = total_tokens([count for of_rank in of_ranks for count in of_rank])
        factor = (
            1 / self._turns.devices.stop if tokens is None else self.trainer.accumulate_grad_batches / (tokens or 1)
        )
        self._sum.finish(factor, set().union(*used))

    def _present_sum(self) -> OrderedSum:
        """Return one for the parameters that are trained now, since fine-tuning changes those."""
        parameters = [one for one in self.model.parameters() if one.requires_grad]
        if list(map(id, parameters)) == list(map(id, self._sum.parameters)):
            return self._sum
        if self._counts:
            raise ValueError(
                "Parameters were frozen or thawed inside an optimiser step, whose gradients are added in a fixed "
                "order. Do that between optimiser steps, or set bitwise=False."
            )
        self._close()
        self._sum = OrderedSum(parameters, self.trainer.world_size)
        return self._sum

    def _close(self) -> None:
        self._sum.close()
        self._sum = OrderedSum([], 1)  # which frees the old one's memory


class AccumulatedGradients(Feature):
    """Lets the turns' gradients add up in the parameters, and the strategy reduce them. All ranks have equal turns."""

    order = Order.VIRTUAL

    def __init__(self, run: Run, turns: int) -> None:
        super().__init__(run)
        self.turns = turns

    def on_step_start(self) -> None:
        if starts_window(self.trainer):
            zero_gradients(self.trainer)

    def around_zero_grad(self, *_: Any) -> None:
        """That has been done before the other devices' turns."""

    def around_optimization(self, optimize: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        if not self.run.turn:
            return optimize(optimizer, batch_idx, kwargs)
        ddp = ddp_of(self.trainer)
        # A static graph must reduce its first backward pass. To average what has been averaged does no harm.
        with ddp.no_sync() if ddp and not ddp.static_graph else nullcontext():
            forward_and_backward(self.trainer, optimizer, kwargs, tells_after=not ends_window(self.trainer))
        return {}

    def around_backward(self, backward: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        backward(loss / self.turns, *args, **kwargs)
