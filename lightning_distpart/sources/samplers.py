"""A user's own sampler or batch sampler, run from one seed on all ranks and dealt out."""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler

from lightning_distpart.order.keys import Ints, Order, derive_key
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.ids import as_ids
from lightning_distpart.runtime.seeding import (
    generators_preserved,
    seed_generators,
    seeds_from_key,
    set_sample_key,
)
from lightning_distpart.runtime.source import Facts, Identity, Source
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.batches import BatchPass, BatchSource, IndexBatch
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.stock import runs_as, source_of_sampler


class Replay:
    """Lists an epoch of a sampler. It keeps the last, since running a sampler again may move a state of its own."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.name = sampler, type(sampler).__name__
        self._last: tuple[tuple[int, int], list[Any]] | None = None
        self._is_fixed = False

    def __call__(self, seed: int, epoch: int) -> list[Any]:
        if self._last is None or (self._last[0] != (seed, epoch) and not self._is_fixed):
            self._last = (seed, epoch), self._run(derive_key(seed, "user's sampler", epoch), epoch)
        return self._last[1]

    def digest(self, seed: int, epoch: int) -> Identity:
        return {f"the digest of {self.name}'s indices": fingerprint(self(seed, epoch)).hex()}

    def for_peek(self) -> "Replay":
        """Return a copy that gives the last epoch again, so that looking at the data does not run the sampler."""
        replay = copy.copy(self)
        replay._is_fixed = self._last is not None
        return replay

    def forget(self) -> None:
        self._last = None

    def _run(self, key: int, epoch: int) -> list[Any]:
        for part in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)  # type: ignore[union-attr]
        owned = [getattr(part, "generator", None) for part in (self.sampler, getattr(self.sampler, "sampler", None))]
        generators = [generator for generator in owned if isinstance(generator, torch.Generator)]
        states = [generator.get_state() for generator in generators]
        with generators_preserved():
            try:
                seed_generators(seeds_from_key(key))
                for generator in generators:
                    generator.manual_seed(key >> 1)
                # Copied, because a batch sampler may fill one list again and again.
                return [_plain(item) for item in self.sampler]
            finally:
                set_sample_key(None)
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)


def _plain(item: Any) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, list | range):
        return as_ids(item) if all(isinstance(key, torch.Tensor | np.generic) for key in item) else list(item)
    return item


class Replayed(MapSource):
    """What the sources of a sampler and of a batch sampler have in common."""

    _replay: Replay

    def _draws(self, seed: int, epoch: int) -> Identity:
        return self._replay.digest(seed, epoch)

    def _reread_sampler(self) -> None:
        self._replay.forget()

    def _for_peek(self) -> Source:
        source = copy.copy(self)
        source._replay = self._replay.for_peek()
        return source


class Sampled(Replayed, IndexedSource):
    """The draws of a sampler."""

    def __init__(self, dataset: Indexable, sampler: Any) -> None:
        super().__init__(dataset, len(sampler))
        self._replay = Replay(sampler)

    def __repr__(self) -> str:
        return self._repr_with(sampler=self._replay.name)

    def _describe(self) -> Facts:
        sampler = self._replay.sampler
        repeats = not runs_as(sampler, SubsetRandomSampler) or len(set(as_ids(sampler.indices))) < len(sampler)
        return super()._describe()._replace(repeats=repeats, follows_sampler=True)

    def _identity(self) -> Identity:
        return {"source": self._replay.name, **self._sizes()}

    def _evaluation_order(self, seed: int) -> Order:
        return self._order(seed, 0)

    def _order(self, seed: int, epoch: int) -> Order:
        keys = self._replay(seed, epoch)
        if len(keys) != self._num_samples:
            raise ValueError(
                f"{self._replay.name} had the length {self._num_samples}, but gives {len(keys)} indices in epoch "
                f"{epoch}. For a length that changes, set Trainer(reload_dataloaders_every_n_epochs=1)."
            )
        return np.fromiter(keys, object, len(keys)).take


class SampledBatches(Replayed, BatchSource):
    """The batches of a batch sampler. An epoch has as many as the one that it was made in."""

    def __init__(self, dataset: Indexable, batch_sampler: object, seed: int, epoch: int) -> None:
        super().__init__(dataset)
        self._replay = Replay(batch_sampler)
        self._count = len(self._replay(seed, epoch))

    def __repr__(self) -> str:
        return self._repr_with(batch_sampler=self._replay.name)

    def _describe(self) -> Facts:
        return super()._describe()._replace(name=self._replay.name, repeats=True, follows_sampler=True)

    def _identity(self) -> Identity:
        return {"source": self._replay.name, "size": self._size, **self._selection}

    def _num_batches(self) -> int:
        return self._count

    def _batches_in(self, this_pass: BatchPass) -> int:
        return len(self._replay(this_pass.seed, this_pass.number))

    def _batches(self, this_pass: BatchPass, positions: Ints) -> list[IndexBatch]:
        listed, batches = self._replay(this_pass.seed, this_pass.number), []
        for position in positions.tolist():
            indices = list(listed[position % len(listed)])
            first_id = (this_pass.number % 2**19 << 44) + (position << 16)
            batches.append(IndexBatch(indices, first_id + np.arange(len(indices))))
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
        weighted = source_of_sampler(self.dataset, self._sampler) or self._weighted
        if weighted.num_samples != self._num_samples:
            raise ValueError("The sampler's num_samples has changed. Set reload_dataloaders_every_n_epochs=1.")
        self._weighted = weighted
