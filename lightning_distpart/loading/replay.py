"""A user's own sampler or batch sampler, run from one seed on all ranks and dealt out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler

from lightning_distpart.loading.feeds.base import Services
from lightning_distpart.loading.feeds.indexed import MapSchedule, Planned, saved_position
from lightning_distpart.order.keys import Order, derive_key
from lightning_distpart.runtime.ids import as_ids
from lightning_distpart.runtime.seeding import generators_preserved, reading, seed_generators, seeds_from_key
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.sources.base import Identity, IndexedSource, MapSource
from lightning_distpart.sources.stock import runs_as


class Replay:
    """Lists an epoch of a sampler. It keeps the last, since running a sampler again may move a state of its own."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.name = sampler, type(sampler).__name__
        self._last: tuple[tuple[int, int], list[Any]] | None = None

    def __call__(self, seed: int, epoch: int) -> list[Any]:
        if self._last is None or self._last[0] != (seed, epoch):
            self._last = (seed, epoch), self._run(derive_key(seed, "user's sampler", epoch), epoch)
        return self._last[1]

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
                reading.key = None
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)


def _plain(item: Any) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, list | range):
        return as_ids(item) if all(isinstance(key, torch.Tensor | np.generic) for key in item) else list(item)
    return item


class Sampled(IndexedSource):
    """The draws of a sampler."""

    def __init__(self, dataset: Any, sampler: Any) -> None:
        super().__init__(dataset, len(sampler))
        self.replay = Replay(sampler)

    @property
    def _repeats(self) -> bool:
        sampler = self.replay.sampler
        return not runs_as(sampler, SubsetRandomSampler) or len(set(as_ids(sampler.indices))) < len(sampler)

    def _identity(self) -> Identity:
        return {"source": self.replay.name, **self._size_facts()}

    def _why_not_for_evaluation(self) -> None:
        return None

    def _evaluation_order(self, seed: int) -> Order:
        return self._order(seed, 0)

    def _order(self, seed: int, epoch: int) -> Order:
        keys = self.replay(seed, epoch)
        if len(keys) != self._num_samples:
            raise ValueError(
                f"{self.replay.name} had the length {self._num_samples}, but gives {len(keys)} indices in epoch "
                f"{epoch}. For a length that changes, set Trainer(reload_dataloaders_every_n_epochs=1)."
            )
        return np.fromiter(keys, object, len(keys)).take


class SampledBatches(MapSource):
    """The batches of a batch sampler. An epoch has as many as the one that it was made in."""

    def __init__(self, dataset: Any, batch_sampler: Any, seed: int, epoch: int) -> None:
        super().__init__(dataset)
        self.replay = Replay(batch_sampler)
        self.batches = len(self.replay(seed, epoch))

    def _identity(self) -> Identity:
        return {"source": self.replay.name, "size": self._size, **self._selection}

    def _known_size(self) -> None:
        return None

    def _why_not_for_evaluation(self) -> None:
        return None


class SampledBatchesSchedule(MapSchedule):
    """A step is one whole batch for each rank. A position counts batches."""

    source: SampledBatches
    sizes_its_own_batches = True

    def repeats(self) -> bool:
        return True

    def length(self) -> int:
        batches, world_size = self.source.batches, self.placement.layout().world_size
        if batches < (world_size if self.drop_last or not self.training else 1):
            raise ValueError(
                f"{self.source.replay.name} gives {batches} batches, too few for {world_size} devices. "
                "Use smaller batches, or fewer devices."
            )
        return self.steps_left(Cursor(0, 0))

    def steps_left(self, cursor: Cursor) -> int:
        return 0 if cursor.ended else len(self._my_positions(cursor))

    def why_uneven(self) -> str | None:
        batches, world_size = self.source.batches, self.placement.layout().world_size
        if batches % world_size == 0:
            return None
        return f"{batches} whole batches cannot be dealt evenly to {world_size} ranks. Use a batch size, or sync"

    def plan(self, cursor: Cursor, services: Services) -> Iterator[Planned]:
        layout, epoch, name = self.placement.layout(), self.first_pass(cursor), self.source.replay.name
        batches, mine = self.source.replay(self.seed, epoch), self._my_positions(cursor)
        stop = mine.stop
        changed = " Its length has changed: set reload_dataloaders_every_n_epochs=1." * (
            len(batches) != self.source.batches
        )
        if dropped := sum(map(len, batches[stop:])):
            line = f"So that all ranks take equal steps, {len(batches) - stop} of {name}'s batches are left out."
            services.ledger.say(line + changed, rank=layout.rank, dropped=dropped)
        if repeated := sum(len(batches[place % len(batches)]) for place in range(len(batches), stop)):
            line = f"So that all ranks take equal steps, {stop - len(batches)} of {name}'s batches are repeated."
            services.ledger.say(line + changed, rank=layout.rank, repeated=repeated)
        for position in mine:
            indices = list(batches[position % len(batches)])
            seeded_by = (epoch % 2**19 << 44) + (position << 16) + np.arange(len(indices))
            yield Planned(indices, seeded_by, epoch, {"position": position - layout.rank + layout.world_size})

    def _my_positions(self, cursor: Cursor) -> range:
        layout, start, stop = self.placement.layout(), saved_position(cursor.location), self.source.batches
        if self.training and start < stop:
            stop += -((stop - start) % layout.world_size) if self.drop_last else (start - stop) % layout.world_size
        return range(start + layout.rank, stop, layout.world_size)
