"""Token-budget batches of a dataset whose lengths are known."""

from collections.abc import Collection
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from lightning_distpart.order.buckets import make_buckets, split_batches
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.substitutes import Substitutes, within_budget
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.source import Facts, Identity, digest, source_repr
from lightning_distpart.runtime.tables import is_table
from lightning_distpart.sources.batches import BatchPass, BatchSource, IndexBatch, Tail
from lightning_distpart.sources.columns import as_counts
from lightning_distpart.sources.stream.reading import UNEVEN_SINGLES


class BucketedDataset(BatchSource):
    """What `Bucketed` stands for when its data is indexed."""

    def __init__(self, dataset: Indexable, lengths: Any, max_tokens: int, on_oversize: str) -> None:
        super().__init__(dataset)
        self._max_tokens, lengths = max_tokens, _as_lengths(lengths, self._size)
        totals = lengths if lengths.ndim == 1 else lengths.sum(axis=1)
        oversize = np.flatnonzero(totals > max_tokens)
        if len(oversize) and (on_oversize == "raise" or (on_oversize == "skip" and len(oversize) == self._size)):
            raise ValueError(
                f"Sample {oversize[0]} has length {totals[oversize[0]]}, over max_tokens={max_tokens}, as "
                f"{len(oversize)} of {self._size} samples are. Raise max_tokens to {totals.max()}, truncate them, or "
                "pass on_oversize='skip' or 'isolate'."
            )
        self._buckets = make_buckets(lengths, max_tokens)
        self._skipped = len(oversize) if on_oversize == "skip" else 0
        self._bounds = self._buckets.bounds[self._skipped :]  # those come first, one in each batch
        self._lengths, self._digest = lengths, digest(lengths)

    def _identity(self) -> Identity:
        budget = {"max_tokens": self._max_tokens, "skipped": self._skipped}
        return {"source": "Bucketed", "size": self._size, **self._selection, "lengths": self._digest, **budget}

    def __repr__(self) -> str:
        data = f"<{type(self.dataset).__name__} of {self._size}>"
        return source_repr("Bucketed", data, max_tokens=self._max_tokens, batches=self._num_batches())

    def _describe(self) -> Facts:
        size, skipped = self._size - self._skipped, self._skipped
        facts = super()._describe()._replace(name="Bucketed", not_mixable="Bucketed")
        facts = facts._replace(size=size, skipped=skipped, covers_dataset=True, lengths=self._lengths)
        if not skipped:
            return facts
        return facts._replace(
            not_for_evaluation=f"on_oversize='skip' leaves out {skipped} samples ('isolate' keeps them)"
        )

    def _substitutes(self) -> Substitutes:
        return partial(within_budget, self._lengths, self._max_tokens)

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
        report_unused_batch_size(self._max_tokens, placement, ledger, rank)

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
        return UNEVEN_SINGLES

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
        tail = self._slots(this_pass, np.arange(start, self._num_batches(), dtype=np.int64))
        world_size = this_pass.layout.world_size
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


def report_unused_batch_size(max_tokens: int, placement: Placement, ledger: Ledger, rank: int) -> None:
    for name, size in (("batch_size", placement.batch_size), ("global_batch_size", placement.global_batch_size)):
        if size is not None:
            line = f"{name}={size} has no effect on Bucketed, whose batches hold up to {max_tokens} tokens."
            ledger.say(f"{line} Change max_tokens to size them.", rank=rank)


def _as_lengths(lengths: Any, size: int) -> Ints:
    """Return one number for each sample, or a row of two."""
    if callable(lengths):
        raise TypeError(
            "For a dataset, lengths must be a list or array with each sample's length. "
            "To have a function measure them while reading, pass Stream(dataset)."
        )
    pairs = lengths.to_numpy() if is_table(lengths) else lengths
    first: Any = next(iter(pairs), None) if isinstance(pairs, Collection) else None
    if size != 2 and np.shape(first) == (size,) and len(pairs) == 2:
        raise ValueError("lengths must give the two numbers for each sample together. Pass list(zip(first, second)).")
    if np.shape(first) != (2,):
        return as_counts("lengths", lengths, size, each="sample")
    try:
        sides = np.asarray(pairs if getattr(pairs, "ndim", 1) == 2 else list(pairs)).T
    except ValueError:
        odd = next(index for index, pair in enumerate(pairs) if np.shape(pair) != (2,))
        raise ValueError(
            f"lengths has two numbers for sample 0, but not for sample {odd}. Give two for each."
        ) from None
    return np.stack([as_counts("lengths", side, size, each="sample") for side in sides], axis=1)
