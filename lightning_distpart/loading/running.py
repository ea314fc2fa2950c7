"""What this floor may ask of a Trainer. It cannot import Lightning, so the trainer package fills these in."""

from collections.abc import Callable
from typing import Protocol


class TokenWindow(Protocol):
    """The batches between two optimiser steps."""

    def weight(self, mine: float, mean: float) -> float | None:
        """Take this batch's tokens on this rank and on the average rank. Return None to weight it by itself."""


def _none() -> None:
    return None


trainer_is_reading: Callable[[], bool] = bool
"""Says whether a Trainer's own loop is asking for a batch."""
token_window: Callable[[], TokenWindow | None] = _none
"""Returns that of the ``training_step`` under way, if a Trainer accumulates gradients."""
