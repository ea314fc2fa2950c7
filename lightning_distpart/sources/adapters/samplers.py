"""The sources that stand for a user's own sampler or batch sampler under the Strategy.

`replay` runs the sampler from one seed on all ranks, and these deal its indices out. PyTorch's own samplers need no
replay: see `stock`.
"""

import copy

import numpy as np
from torch.utils.data import SubsetRandomSampler

from lightning_distpart.core.source import Facts, Identity, Source
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.data.ids import as_ids
from lightning_distpart.order.keys import Ints, Order, int_range
from lightning_distpart.sources.adapters.replay import Replay
from lightning_distpart.sources.adapters.stock import runs_as, source_of_sampler
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.batches import BatchPass, BatchSource, IndexBatch
from lightning_distpart.sources.indexed import IndexedSource

_BATCHES_LOOKED_AT = 256


class Replayed(MapSource):
    """What the sources of a sampler and of a batch sampler have in common."""

    replay: Replay

    def __repr__(self) -> str:
        return self._repr_with(sampler=self.replay.name)

    def _follow_length(self) -> None:
        """Give the epoch the length that the sampler has now. It is called before each pass."""
        self.replay.length = len(self.replay.last.items)

    def _for_peek(self) -> Source:
        source = copy.copy(self)
        source.replay = copy_with(self.replay, is_fixed=True)
        return source


class Sampled(Replayed, IndexedSource):
    """The draws of a sampler."""

    def __init__(self, dataset: Indexable, replay: Replay) -> None:
        super().__init__(dataset, replay.length)
        self.replay = replay

    def _describe(self) -> Facts:
        sampler = self.replay.sampler
        repeats = not runs_as(sampler, SubsetRandomSampler) or len(set(as_ids(sampler.indices))) < len(sampler)
        return super()._describe()._replace(repeats=repeats, follows_sampler=True)

    def _identity(self) -> Identity:
        return {"source": self.replay.name, **self._sizes()}

    def _follow_length(self) -> None:
        super()._follow_length()
        self._resize(self.replay.length)

    def _evaluation_order(self, seed: int) -> Order:
        return self._order(seed, 0)

    def _order(self, seed: int, epoch: int) -> Order:
        keys = self.replay(seed, epoch)
        # Only an inexact resume or an extra pass of a cycled loader can have another length.
        return np.resize(np.fromiter(keys, object, len(keys)), self._num_samples).take


class SampledBatches(Replayed, BatchSource):
    """The batches of a batch sampler."""

    def __init__(self, dataset: Indexable, replay: Replay) -> None:
        super().__init__(dataset)
        self.replay = replay

    def _describe(self) -> Facts:
        return super()._describe()._replace(name=self.replay.name, repeats=True, follows_sampler=True)

    def _identity(self) -> Identity:
        return {"source": self.replay.name, **self._selection}

    def _num_batches(self) -> int:
        return self.replay.length

    def _batches_in(self, this_pass: BatchPass) -> int:
        return len(self.replay(this_pass.seed, this_pass.number))

    def _beside(self, this_pass: BatchPass, indices: list[int]) -> list[int]:
        """The sampler's rule is not known, but a batch's own samples obey it. A lone one can give way to any."""
        if len(indices) > 1:
            return indices
        first_batches = self.replay(this_pass.seed, this_pass.number)[:_BATCHES_LOOKED_AT]
        return [batch[0] for batch in first_batches if len(batch)]

    def _batches(self, this_pass: BatchPass, positions: Ints) -> list[IndexBatch]:
        listed = self.replay(this_pass.seed, this_pass.number)
        batches = []
        for position in positions.tolist():
            indices = list(listed[position % len(listed)])
            # A sample is seeded by its pass, its batch's position and its row, packed into 63 bits.
            first_id = (this_pass.number % 2**19 << 44) + (position << 16)
            batches.append(IndexBatch(indices, first_id + int_range(len(indices))))
        return batches


class SamplerWeights(IndexedSource):
    """Draws as `Weighted` does, from the weights that a weighted sampler has when an epoch begins."""

    def __init__(self, sampler: object, weighted: IndexedSource) -> None:
        super().__init__(weighted.dataset, weighted.num_samples)
        self._sampler = sampler
        self._weighted = weighted

    def __repr__(self) -> str:
        return repr(self._weighted)

    def _describe(self) -> Facts:
        return self._weighted._facts()._replace(follows_sampler=True)

    def _identity(self) -> Identity:
        return self._weighted._identity()

    def _order(self, seed: int, epoch: int) -> Order:
        return self._weighted._order(seed, epoch)

    def _reread_sampler(self) -> IndexedSource:
        self._weighted = source_of_sampler(self.dataset, self._sampler) or self._weighted
        return self._weighted

    def _follow_length(self) -> None:
        self._resize(self._weighted.num_samples)
