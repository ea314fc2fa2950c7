"""Similar lengths together, under a token budget."""

from itertools import accumulate, chain, pairwise
from typing import Literal

import numpy as np

from lightning_distpart.arguments import one_of, whole_number
from lightning_distpart.order.buckets import Buckets, split_batches
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.source import Facts, Identity, digest
from lightning_distpart.sources.batches import BatchPass, BatchSource, IndexBatch, Tail
from lightning_distpart.sources.columns import Weights, as_counts


class Bucketed(BatchSource):
    """Batches samples of similar length, so that batch size times longest sample is at most ``max_tokens``.

    The budget is for each device's batch. Batches differ in each epoch, their number does not, and they are the same
    for any device count: more devices take more of them in a step. Padding is your ``collate_fn``'s job.

    Args:
        lengths: Each sample's length in tokens.
        on_oversize: For samples longer than ``max_tokens``: ``"raise"``, ``"skip"`` them, or ``"isolate"`` each in a
            batch of its own.
    """

    def __init__(
        self,
        dataset: Indexable,
        lengths: Weights,
        *,
        max_tokens: int,
        on_oversize: Literal["raise", "skip", "isolate"] = "raise",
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

    def __repr__(self) -> str:
        return self._repr_with(max_tokens=self._max_tokens, batches=self._num_batches())

    def _describe(self) -> Facts:
        size, skipped = self._size - self._skipped, self._skipped
        facts = super()._describe()._replace(size=size, skipped=skipped, covers_dataset=True, lengths=self._lengths)
        if not skipped:
            return facts
        return facts._replace(
            not_for_evaluation=f"on_oversize='skip' leaves out {skipped} samples ('isolate' keeps them)"
        )

    def _num_batches(self) -> int:
        return len(self._bounds) - 1

    def _batches(self, this_pass: BatchPass, positions: Ints) -> list[IndexBatch]:
        return self._filled(this_pass, self._slots(this_pass, positions))

    def _require_enough(self, this_pass: BatchPass) -> None:
        layout, size = this_pass.layout, self._size - self._skipped
        if not this_pass.training and size < layout.world_size:
            raise layout.too_few_to_evaluate(size)
        if this_pass.training and this_pass.drop_last and self._num_batches() < layout.world_size:
            raise ValueError(
                f"The data makes {self._num_batches()} batches of max_tokens={self._max_tokens}, fewer than the "
                f"{layout.world_size} devices. Use a smaller max_tokens, or drop_last=False."
            )

    def _report_skipped(self, ledger: Ledger, rank: int) -> None:
        if self._skipped:
            line = f"on_oversize='skip' leaves out {self._skipped} samples longer than {self._max_tokens} tokens."
            ledger.say(line, rank=rank)

    def _report_unused(self, placement: Placement, ledger: Ledger, rank: int) -> None:
        for name, size in (("batch_size", placement.batch_size), ("global_batch_size", placement.global_batch_size)):
            if size is not None:
                line = f"{name}={size} has no effect on Bucketed, whose batches hold up to {self._max_tokens} tokens."
                ledger.say(f"{line} Change max_tokens to size them.", rank=rank)

    def _tail_start(self, this_pass: BatchPass, position: int) -> int:
        start, world_size, bounds = super()._tail_start(this_pass, position), this_pass.layout.world_size, self._bounds
        if this_pass.training:
            return start
        # Evaluation takes in earlier steps, until its tail has a sample for each rank in each of them.
        steps = 1
        while position < start < self._num_batches() and bounds[-1] - bounds[start] < steps * world_size:
            if bounds[start] - bounds[start - world_size] == world_size:  # earlier batches are no larger
                break
            start, steps = start - world_size, steps + 1
        return start

    def _evaluation_tail_size(self, this_pass: BatchPass, start: int) -> int:
        return len(self._split_tail(this_pass, start))

    def _why_uneven(self, world_size: int) -> str:
        return "batches of one sample cannot give the ranks equal step counts. Raise max_tokens, or sync"

    def _tail(self, this_pass: BatchPass, start: int, ledger: Ledger) -> Tail:
        """Split the last batches among the ranks, so that a sample is repeated only for a rank that would have none."""
        layout, parts = this_pass.layout, self._split_tail(this_pass, start)
        if parts and this_pass.training and this_pass.drop_last:
            line = "drop_last=True leaves out an epoch's last batches, which are fewer than the ranks"
            ledger.say(f"{line}. drop_last=False keeps them.", rank=layout.rank, dropped=sum(map(len, parts)))
            parts = []
        elif this_pass.training and 0 < len(parts) < layout.world_size:
            repeated = layout.world_size - len(parts)
            ledger.say(layout.repeated_line(repeated, self._size - self._skipped), rank=layout.rank, repeated=repeated)
            parts = [parts[rank % len(parts)] for rank in range(layout.world_size)]
        return Tail(self._filled(this_pass, parts), self._num_batches())

    def _split_tail(self, this_pass: BatchPass, start: int) -> list[range]:
        tail, world_size = self._slots(this_pass, np.arange(start, self._num_batches())), this_pass.layout.world_size
        return split_batches(tail, -(-len(tail) // world_size) * world_size) if tail else []

    def _slots(self, this_pass: BatchPass, positions: Ints) -> list[range]:
        """Return each batch's slots among the samples, which are sorted by length."""
        if this_pass.training:
            key = derive_key(this_pass.seed, "batches", this_pass.number)
            positions = Permutation(self._num_batches(), key)(positions)
        return list(map(range, self._bounds[positions].tolist(), self._bounds[positions + 1].tolist()))

    def _filled(self, this_pass: BatchPass, batches: list[range]) -> list[IndexBatch]:
        """Return the samples that these slots hold in this pass."""
        if not batches:
            return []
        slots = np.fromiter(chain.from_iterable(batches), np.int64)
        key = derive_key(this_pass.seed, "buckets", this_pass.number) if this_pass.training else None
        indices, seed_ids = self._buckets.indices(slots, key).tolist(), slots + (this_pass.number << 32)
        stops = pairwise(accumulate(map(len, batches), initial=0))
        return [IndexBatch(indices[start:stop], seed_ids[start:stop]) for start, stop in stops]
