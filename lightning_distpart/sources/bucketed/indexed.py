"""Token-budget batches of a dataset whose lengths are known.

`order.buckets` sorts the samples into slots by length, and cuts the slots into batches once. Each pass then shuffles
the batches, and the samples among slots of similar length.
"""

from functools import partial
from itertools import accumulate, chain, cycle, islice, pairwise
from typing import Any

import numpy as np

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.buckets import make_buckets, split_batches
from lightning_distpart.order.draws import Groups, all_grouped
from lightning_distpart.order.keys import Ints, derive_key, int_range
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.substitutes import Substitutes, within_budget
from lightning_distpart.sources.batcher import Batcher, dataset_and_order
from lightning_distpart.sources.batches import BatchPass, BatchSource, IndexBatch
from lightning_distpart.sources.columns import as_array, as_counts

# Checkpoints rely on these numbers.
_WINDOW = 2**20
_ENOUGH_DRAWS = 2**18


class BucketedDataset(Batcher, BatchSource):
    """What `Bucketed` stands for when its data is indexed."""

    _window = _WINDOW

    def __init__(self, data: Any, lengths: Any, max_tokens: int, on_oversize: str) -> None:
        dataset, self._drawn = dataset_and_order("Bucketed", data)
        super().__init__(dataset)
        self._max_tokens = max_tokens
        lengths = _as_lengths(lengths, self._size)
        totals = lengths if lengths.ndim == 1 else lengths.sum(axis=1)
        self._is_oversize = totals > max_tokens
        oversize = np.flatnonzero(self._is_oversize)
        if len(oversize) and on_oversize == "raise":
            raise ValueError(
                f"Sample {oversize[0]} has length {totals[oversize[0]]}, over max_tokens={max_tokens}, as "
                f"{len(oversize)} of {self._size} samples are. Raise max_tokens to {totals.max()}, truncate them, or "
                "pass on_oversize='skip' or 'isolate'."
            )
        self._skipped = len(oversize) if on_oversize == "skip" else 0
        self._lengths = lengths
        self._digest = digest(lengths)
        if self._drawn is None:
            self._buckets = make_buckets(lengths, max_tokens)
            self._bounds = self._buckets.bounds[self._skipped :]  # those come first, one in each batch
        else:
            # Some of a source's random draws tell well enough how many batches all would make.
            draws = self._reference(_ENOUGH_DRAWS) if self._reweightable() else self._reference()
            self._bounds = all_grouped(draws, self._arranged, _WINDOW).bounds
            if (scale := self._drawn.num_samples / len(draws)) > 1:
                self._bounds = np.linspace(
                    0, self._num_samples * scale, int(self._num_batches() * scale) + 1, dtype=np.int64
                )
        self._num_groups = self._num_batches()
        if not self._num_groups:
            raise ValueError(f"Every sample that is drawn is over max_tokens={max_tokens}. Raise max_tokens.")

    def _arranged(self, draws: Ints) -> tuple[Ints, Ints]:
        buckets = make_buckets(self._lengths[draws], self._max_tokens)
        skipped = self._skipped and self._is_oversize[draws].sum()
        return buckets.indices(int_range(len(draws)), None)[:, None], buckets.bounds[skipped:]

    def _drawn_batches(self, this_pass: BatchPass) -> Groups:
        return self._groups(this_pass.seed if this_pass.training else 0, this_pass.number)

    def _identity(self) -> Identity:
        return {
            "source": "Bucketed",
            **self._selection,
            "lengths": self._digest,
            "max_tokens": self._max_tokens,
            "skipped": self._skipped,
            **self._of_draws(),
        }

    def __repr__(self) -> str:
        return self._repr_with(max_tokens=self._max_tokens, batches=self._num_batches())

    def _describe(self) -> Facts:
        facts = (
            super()
            ._describe()
            ._replace(
                name="Bucketed",
                not_mixable="Bucketed",
                size=self._num_samples,
                skipped=0 if self._drawn else self._skipped,
                lengths=self._lengths,
                max_tokens=self._max_tokens,
            )
        )
        if not self._skipped:
            return facts
        leaves_out = f"on_oversize='skip' leaves out {self._skipped} samples"
        return facts._replace(
            notice=f"{leaves_out} longer than {self._max_tokens} tokens.",
            not_for_evaluation=f"{leaves_out} ('isolate' keeps them)",
        )

    @property
    def _num_samples(self) -> int:
        return int(self._bounds[-1] - self._bounds[0])

    def _substitutes(self) -> Substitutes:
        return partial(within_budget, self._lengths, self._max_tokens)

    def _num_batches(self) -> int:
        return len(self._bounds) - 1

    def _batches(self, this_pass: BatchPass, positions: Ints) -> list[IndexBatch]:
        return self._filled(this_pass, self._slots(this_pass, positions))

    def _tail_start(self, this_pass: BatchPass, position: int) -> int:
        start = super()._tail_start(this_pass, position)
        world_size = this_pass.layout.world_size
        bounds = self._bounds
        if this_pass.training:
            return start
        # Evaluation takes in earlier steps, until its tail has a sample for each rank in each of them.
        steps = 1
        while position < start < self._num_batches() and bounds[-1] - bounds[start] < steps * world_size:
            if bounds[start] - bounds[start - world_size] == world_size:  # earlier batches are no larger
                break
            start -= world_size
            steps += 1
        return start

    def _tail_stop(self, this_pass: BatchPass, start: int) -> int:
        if this_pass.training:
            return super()._tail_stop(this_pass, start)
        return start + len(self._split_tail(this_pass, start))

    def _tail(self, this_pass: BatchPass, start: int, ledger: Ledger) -> list[IndexBatch]:
        """Split the last batches among the ranks, so that a sample is repeated only for a rank that would have none."""
        parts = self._split_tail(this_pass, start)
        count = self._tail_stop(this_pass, start) - start
        if count < len(parts):
            ledger.say(
                "drop_last=True leaves out an epoch's last batches, which are fewer than the ranks. drop_last=False "
                "keeps them.",
                dropped=sum(map(len, parts)),
            )
        elif repeated := count - len(parts):
            ledger.say(
                f"An epoch's last step repeats {repeated} samples, so that each rank has one.", repeated=repeated
            )
        return self._filled(this_pass, list(islice(cycle(parts), count)))

    def _split_tail(self, this_pass: BatchPass, start: int) -> list[range]:
        tail = self._slots(this_pass, int_range(start, self._num_batches()))
        world_size = this_pass.layout.world_size
        return split_batches(tail, -(-len(tail) // world_size) * world_size)

    def _slots(self, this_pass: BatchPass, positions: Ints) -> list[range]:
        """Return each batch's slots among the samples sorted by length, or among the drawn batches' members."""
        bounds = self._bounds
        if self._drawn:
            bounds = self._drawn_batches(this_pass).bounds
        elif this_pass.training:
            key = derive_key(this_pass.seed, "batches", this_pass.number)
            positions = Permutation(self._num_batches(), key)(positions)
        return list(map(range, bounds[positions].tolist(), bounds[positions + 1].tolist()))

    def _filled(self, this_pass: BatchPass, batches: list[range]) -> list[IndexBatch]:
        """Return the samples that these slots hold in this pass."""
        slots = np.fromiter(chain.from_iterable(batches), np.int64)
        if self._drawn:
            draws, members, _ = self._drawn_batches(this_pass)
            indices = draws[members[slots, 0]].tolist()
        else:
            key = derive_key(this_pass.seed, "buckets", this_pass.number) if this_pass.training else None
            indices = self._buckets.indices(slots, key).tolist()
        seed_ids = slots + (this_pass.number << 32)
        stops = pairwise(accumulate(map(len, batches), initial=0))
        return [IndexBatch(indices[start:stop], seed_ids[start:stop]) for start, stop in stops]


def _as_lengths(lengths: Any, size: int) -> Ints:
    """Return one number for each sample, or a row of two."""
    if callable(lengths):
        raise TypeError(
            "For a dataset, lengths must be a list or array with each sample's length. "
            "To have a function measure them while reading, pass Stream(dataset)."
        )
    table = as_array("lengths", lengths)
    if table.dtype == object:  # a Series of pairs may make a table too
        table = as_array("lengths", table.tolist())
    if table.shape[1:] != (2,):
        return as_counts("lengths", table, size, each="sample")
    return np.stack([as_counts("lengths", side, size, each="sample") for side in table.T], axis=1)
