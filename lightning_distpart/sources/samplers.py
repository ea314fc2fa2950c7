"""A user's own sampler or batch sampler, run from one seed on all ranks and dealt out."""

import copy

import numpy as np
from torch.utils.data import SubsetRandomSampler

from lightning_distpart.order.keys import Ints, Order
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.ids import as_ids
from lightning_distpart.runtime.source import Facts, Identity, Source
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.batches import BatchPass, BatchSource, IndexBatch
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.replay import Replay
from lightning_distpart.sources.stock import runs_as, source_of_sampler

_BATCHES_LOOKED_AT = 256


class Replayed(MapSource):
    """What the sources of a sampler and of a batch sampler have in common."""

    replay: Replay

    def _draws(self, seed: int, epoch: int) -> Identity:
        return {f"the digest of {self.replay.name}'s indices": self.replay.digest(seed, epoch)}

    def _reread_sampler(self) -> None:
        self.replay.forget()

    def _for_peek(self) -> Source:
        source = copy.copy(self)
        source.replay = self.replay.for_peek()
        return source


class Sampled(Replayed, IndexedSource):
    """The draws of a sampler."""

    def __init__(self, dataset: Indexable, replay: Replay) -> None:
        super().__init__(dataset, replay.length)
        self.replay = replay

    def __repr__(self) -> str:
        return self._repr_with(sampler=self.replay.name)

    def _describe(self) -> Facts:
        sampler = self.replay.sampler
        repeats = not runs_as(sampler, SubsetRandomSampler) or len(set(as_ids(sampler.indices))) < len(sampler)
        return super()._describe()._replace(repeats=repeats, follows_sampler=True)

    def _identity(self) -> Identity:
        return {"source": self.replay.name, **self._sizes()}

    def _follow_length(self, team: Team) -> None:
        self.replay.follow_length()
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
        self.replay, self._count = replay, replay.length

    def __repr__(self) -> str:
        return self._repr_with(batch_sampler=self.replay.name)

    def _describe(self) -> Facts:
        return super()._describe()._replace(name=self.replay.name, repeats=True, follows_sampler=True)

    def _identity(self) -> Identity:
        return {"source": self.replay.name, "size": self._size, **self._selection}

    def _follow_length(self, team: Team) -> None:
        self.replay.follow_length()
        self._count = self.replay.length

    def _num_batches(self) -> int:
        return self._count

    def _batches_in(self, this_pass: BatchPass) -> int:
        return len(self.replay(this_pass.seed, this_pass.number))

    def _beside(self, this_pass: BatchPass, indices: list[int]) -> list[int]:
        """The sampler's rule is not known, but a batch's own samples obey it. A lone one can give way to any."""
        if len(indices) > 1:
            return indices
        first_batches = self.replay(this_pass.seed, this_pass.number)[:_BATCHES_LOOKED_AT]
        return [batch[0] for batch in first_batches if len(batch)]

    def _batches(self, this_pass: BatchPass, positions: Ints) -> list[IndexBatch]:
        listed, batches = self.replay(this_pass.seed, this_pass.number), []
        for position in positions.tolist():
            indices = list(listed[position % len(listed)])
            first_id = (this_pass.number % 2**19 << 44) + (position << 16)
            batches.append(IndexBatch(indices, first_id + np.arange(len(indices), dtype=np.int64)))
        return batches


class SamplerWeights(IndexedSource):
    """Draws as `Weighted` does, from the weights that a weighted sampler has when an epoch begins."""

    def __init__(self, sampler: object, weighted: IndexedSource) -> None:
        super().__init__(weighted.dataset, weighted.num_samples)
        self._sampler, self._weighted = sampler, weighted

    def __repr__(self) -> str:
        return repr(self._weighted)

    def _describe(self) -> Facts:
        return self._weighted._facts()._replace(follows_sampler=True)

    def _identity(self) -> Identity:
        return self._weighted._identity()

    def _order(self, seed: int, epoch: int) -> Order:
        return self._weighted._order(seed, epoch)

    def _reread_sampler(self) -> None:
        self._weighted = source_of_sampler(self.dataset, self._sampler) or self._weighted

    def _follow_length(self, team: Team) -> None:
        facts = {"num_samples": self._weighted.num_samples}
        team.require_agreement("the sampler", facts, "Give it the same length on every rank.")
        self._resize(self._weighted.num_samples)
