"""Weighting ranks, and the batches of an optimiser step, by their tokens."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Real
from typing import Any

import torch

from lightning_distpart.distributed.agreement import Team
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import current_hook
from lightning_distpart.trainer.internals.training import ends_window, training_batch_index
from lightning_distpart.trainer.virtual.gradients import AccumulatedGradients, OrderedGradients, one_count, total_tokens


def token_weight(num_tokens: int | float | torch.Tensor) -> float:
    """Return the factor that turns this rank's mean loss into its part of the mean over the tokens of all ranks.

    DDP averages ranks equally, so a rank with few tokens would count for too much. Multiply the mean loss by this
    factor, and the gradient is that of one process on the joined batch. Every rank of the process group must call it,
    once in every ``training_step``. Log the loss before you multiply it.

    When a Trainer accumulates gradients or has virtual devices, the mean is over all the batches of the optimiser step.
    Their tokens are not known yet, so the factor is 1.0, and the weight is put on the gradients of the whole loss. A
    batch of no tokens adds nothing, though its mean is NaN.

    With manual optimisation, the mean covers one batch.

    Args:
        num_tokens: The number of tokens that this rank's loss is the mean of, such as ``mask.sum()``. It is a number,
            or a tensor with one element.

    Returns:
        The factor, which is 1.0 in a single process. Under ``torch.compile`` it is a tensor
            without dimensions, because each new float would cause a new compilation.

    Raises:
        ValueError: On all ranks, if ``num_tokens`` is not one finite number of 0 or more. With accumulation, also if
            it is not called once for each batch, or under DeepSpeed.

    Examples:
        On two ranks with 90 and 10 tokens, the factors are 1.8 and 0.2. In a single process the loss stays as it is:

        >>> import torch
        >>> from lightning_distpart import token_weight
        >>> labels, loss = torch.tensor([5, 7, -100]), torch.tensor(2.5)
        >>> loss * token_weight((labels != -100).sum())
        tensor(2.5000)
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_weight_as_tensor)(num_tokens)  # type: ignore[no-any-return]
    return _weight(num_tokens)


def _weight_as_tensor(num_tokens: int | float | torch.Tensor) -> torch.Tensor:
    return torch.tensor(_weight(num_tokens), device="cpu")


def _weight(num_tokens: int | float | torch.Tensor) -> float:
    def count() -> tuple[float, float]:
        tokens = num_tokens.item() if isinstance(num_tokens, torch.Tensor) and num_tokens.numel() == 1 else num_tokens
        if not (isinstance(tokens, Real) and 0 <= tokens < math.inf):
            raise ValueError(f"num_tokens must be one count of 0 or more, such as mask.sum(), not {num_tokens!r}.")
        return float(tokens), float(tokens)

    run = Run.current()
    is_in_step = run and current_hook(run.trainer) == "training_step"
    if run and is_in_step and (gradients := run.find(OrderedGradients)):
        try:
            run.tell("on_tokens", count()[0])
        except ValueError as error:
            gradients.refuse_for_all(error)
        return 1.0
    if run:
        run.tell("on_sync")
    mine, counts = Team.everyone().exchange(count)
    total = math.fsum(counts)
    if run and is_in_step:
        window = run.require(_TokenWindow)
        run.tell("on_tokens", mine)
        if window.takes_over(mine, total / len(counts)):
            return 1.0
    return mine * len(counts) / total if total else 1.0


class _TokenWindow(Feature):
    """Weights every batch of an optimiser step against the tokens of its first, and corrects the gradients at its end.

    Lightning divides each loss by the number of batches. So the gradient is the sum over all tokens divided by that
    number and the first count, and one factor turns that into the mean, with no look at the coming batches.
    """

    order = Order.TOKENS
    _window: object = None
    _mine: float | None = None
    """This rank's tokens in the batch under way."""
    _mean = 0.0
    """Those of the average rank."""
    _lacks_tokens = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._start_window()
        # This is made at the first call, which may follow batches that made none.
        is_later_turn = (run.turn or 0) < self._turns() - 1
        if is_later_turn or training_batch_index(self.trainer) % self.trainer.accumulate_grad_batches:
            self._means.append(None)

    def takes_over(self, mine: float, mean: float) -> bool:
        """Take this batch's tokens. Return whether it is one of several, whose gradients are weighted here."""
        self._lacks_tokens |= not mine
        if self._batches() == 1:
            return False
        strategy = self.trainer.strategy
        if strategy.handles_gradient_accumulation:
            raise ValueError(
                f"token_weight cannot reach the gradients that {type(strategy).__name__} accumulates. Set "
                "accumulate_grad_batches=1, or leave token_weight out."
            )
        self._mine = one_count(self._mine, mine)
        self._mean = mean
        return True

    def around_training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._mine = None
        self._lacks_tokens = False
        return step(*args, **kwargs)

    def around_backward(self, backward: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if self._window != (self.trainer.current_epoch, self.trainer.global_step):
            self._start_window()
        if self._mine is None:
            self._means.append(None)
        else:
            self._means.append(self._mean)
            loss = loss * (self._mine / next(filter(None, self._means), 1))
        with ExitStack() as hooks:
            for parameter in self.model.parameters() if self._lacks_tokens else ():
                if parameter.requires_grad:  # a sum that is divided by no tokens has NaN for its gradient
                    hooks.callback(parameter.register_hook(_without_nan).remove)  # type: ignore[no-untyped-call]
            backward(loss, *args, **kwargs)

    def around_after_backward(self, tell_hooks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if ends_window(self.trainer):
            total = total_tokens(self._means)
            if total:
                factor = next(filter(None, self._means)) * self._batches() / total
                for parameter in self.model.parameters():
                    if parameter.grad is not None:
                        parameter.grad.mul_(factor)
            self._start_window()
        return tell_hooks(*args, **kwargs)

    def _start_window(self) -> None:
        self._window = self.trainer.current_epoch, self.trainer.global_step
        self._means: list[float | None] = []
        """For each of its batches that has had a backward pass."""

    def _batches(self) -> int:
        return self.trainer.accumulate_grad_batches * self._turns()

    def _turns(self) -> int:
        accumulated = self.run.find(AccumulatedGradients)
        return accumulated.turns if accumulated else 1


def _without_nan(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.nan_to_num(0, 0, 0)
