"""Similar lengths together, under a token budget."""

from typing import Any, Literal

import numpy as np

from lightning_distpart.arguments import one_of, whole_number
from lightning_distpart.order.buckets import Buckets
from lightning_distpart.sources.base import Identity, MapSource, digest
from lightning_distpart.sources.columns import as_counts


class Bucketed(MapSource):
    """Batches samples of similar length, so that batch size times longest sample is at most ``max_tokens``.

    The budget is for each device's batch. Batches differ in each epoch, their number does not, and they are the same
    for any device count: more devices take more of them in a step. Padding is your ``collate_fn``'s job.

    Args:
        lengths: Each sample's length in tokens.
        on_oversize: For samples longer than ``max_tokens``: ``"raise"``, ``"skip"`` them, or ``"isolate"`` each in a
            batch of its own.
    """

    def __init__(
        self, dataset: Any, lengths: Any, *, max_tokens: int, on_oversize: Literal["raise", "skip", "isolate"] = "raise"
    ) -> None:
        super().__init__(dataset)
        self._max_tokens = whole_number("max_tokens", max_tokens, minimum=1)
        one_of("on_oversize", on_oversize, ("raise", "skip", "isolate"))
        lengths = as_counts("lengths", lengths, self._size, each="sample")
        oversize = np.flatnonzero(lengths > self._max_tokens)
        if len(oversize) and (on_oversize == "raise" or (on_oversize == "skip" and len(oversize) == self._size)):
            raise ValueError(
                f"Sample {oversize[0]} has length {lengths[oversize[0]]}, over max_tokens={max_tokens}, as "
                f"{len(oversize)} of {self._size} samples are. Raise max_tokens to {lengths.max()}, truncate them, or "
                "pass on_oversize='skip' or 'isolate'."
            )
        self._buckets = Buckets(lengths, self._max_tokens)
        self._skipped = len(oversize) if on_oversize == "skip" else 0
        self._bounds = self._buckets.bounds[self._skipped :]  # those come first, one in each batch
        self._lengths, self._digest = lengths, digest(lengths)

    def _identity(self) -> Identity:
        budget = {"max_tokens": self._max_tokens, "skipped": self._skipped}
        return {"source": "Bucketed", "size": self._size, **self._selection, "lengths": self._digest, **budget}

    def _known_size(self) -> int:
        return self._size - self._skipped

    def _why_not_for_evaluation(self) -> str | None:
        return (
            f"on_oversize='skip' leaves out {self._skipped} samples ('isolate' keeps them)" if self._skipped else None
        )
