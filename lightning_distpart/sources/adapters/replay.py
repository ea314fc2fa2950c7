"""Listing the epochs of a user's sampler, so that all ranks and a resumed run get the same.

The sampler is run from seeds that depend only on the run's seed and the epoch. The sources in `samplers` deal the
listing out, and a checkpoint keeps a `SamplerRecord` to bring a sampler with a state of its own back to where it was.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, SequentialSampler

from lightning_distpart.core.state import damaged, read_count, read_field
from lightning_distpart.data.epochs import takes_epoch, tell_epoch
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.data.ids import as_ids
from lightning_distpart.order.keys import derive_key, int_range
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.seeding.generator_kinds import get_state
from lightning_distpart.seeding.generators import (
    generator_states,
    generators_preserved,
    seed_generators,
    seeds_from_key,
)
from lightning_distpart.seeding.own_generators import find_generators

_CHEAP_TO_REPLAY = 10**6  # indices or batches, over all epochs


class SamplerRecord(NamedTuple):
    """What a checkpoint keeps of a sampler."""

    runs: list[int]
    """The epoch of each time that it has been run. The last is the one in which this was saved."""
    digest: str
    """Of that epoch's order."""
    length: int
    """Of that epoch."""
    has_state: bool
    """Whether two runs from the same seeds and epoch were seen to differ."""

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "SamplerRecord":
        runs = read_field(saved, "runs", list)
        if not runs or not all(type(epoch) is int and epoch >= 0 for epoch in runs):
            raise damaged(f"the sampler's 'runs' is {runs!r}")
        return cls(runs, read_field(saved, "digest", str), read_count(saved, "length"), saved.get("has_state") is True)


class Listing(NamedTuple):
    """One epoch of a sampler."""

    seed: int
    epoch: int
    items: list[Any]
    digest: str


class Replay:
    """Lists an epoch of a sampler. It keeps the last, since running a sampler again may move a state of its own."""

    length = 0
    last = Listing(0, -1, [], "")
    is_fixed = False
    """Whether the last listing stands for every epoch, so that a look at the data does not run the sampler."""
    _runs: Sequence[int] = ()
    _has_state = False
    """These two go into the `SamplerRecord`."""
    _is_restored = False
    """Whether a restart has got the checkpoint's order back."""
    _unchecked: SamplerRecord | None = None
    """The checkpoint's record, until `resumed_inexactly` has been asked."""

    def __init__(self, sampler: Any, earlier: "Replay | None", shuffle_seed: int | None) -> None:
        """``earlier`` is that of the loader which this one replaces. A reload may have kept the sampler.

        With ``shuffle_seed``, a sampler that does not shuffle by itself is shuffled, as plain DDP would do.
        """
        self.sampler = sampler
        self.name = type(sampler).__name__
        self._shuffle_seed = shuffle_seed
        if earlier and earlier.sampler is sampler:
            self._runs = earlier._runs
            self._has_state = earlier._has_state

    def __call__(self, seed: int, epoch: int) -> list[Any]:
        """Return the epoch's items."""
        if not (self.is_fixed or self._has_listed(seed, epoch)):
            self._list(seed, epoch)
        return self.last.items

    def begin(self, seed: int, epoch: int, saved: SamplerRecord | None) -> None:
        """List the first epoch, and take its length. After a restart, first run the sampler as often as it had been."""
        if saved is None:
            self.length = len(self(seed, epoch))
            return
        *self._runs, epoch = saved.runs
        if saved.has_state or len(saved.runs) * saved.length <= _CHEAP_TO_REPLAY:
            for past in self._runs:
                self._run(seed, past)
        self._list(seed, epoch)
        self._has_state = saved.has_state
        self._unchecked = saved
        self._is_restored = self.last.digest == saved.digest
        self.length = saved.length

    def renew(self, seed: int, epoch: int) -> None:
        """Run the sampler again, unless that would move it past the order that a restart has just got back."""
        if not (self._is_restored and self._unchecked and self._has_listed(seed, epoch)):
            self._list(seed, epoch)
        if not self.last.items:
            raise ValueError(f"{self.name} gives no indices in this epoch. It must give at least one.")

    def record(self) -> SamplerRecord:
        return SamplerRecord(list(self._runs), self.last.digest, self.length, self._has_state)

    def resumed_inexactly(self) -> bool:
        """Ask once the first epoch after a restart has been listed. The answer is given once."""
        saved = self._unchecked
        self._unchecked = None
        if saved is None:
            return False
        if self.last.epoch == saved.runs[-1]:
            return self.last.digest != saved.digest
        return saved.has_state and not self._is_restored

    def _has_listed(self, seed: int, epoch: int) -> bool:
        return self.last[:2] == (seed, epoch)

    def _list(self, seed: int, epoch: int) -> None:
        items = self._run(seed, epoch)
        digest = fingerprint(items).hex()
        self._has_state |= self._has_listed(seed, epoch) and digest != self.last.digest
        self._runs = [*self._runs, epoch]  # never changed in place, because copies share it
        self.last = Listing(seed, epoch, items, digest)

    def _run(self, seed: int, epoch: int) -> list[Any]:
        """List the sampler with the global generators and its ``generator`` seeded, and put those back."""
        key = derive_key(seed, "user's sampler", epoch)
        tell_sampler_epoch(self.sampler, epoch)
        with generators_preserved(), ExitStack() as stack:
            seed_generators(seeds_from_key(key))
            for part in parts_of(self.sampler):
                if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(key >> 1)
            return listed(self.sampler) if self._shuffle_seed is None else self._shuffled(epoch)

    def _shuffled(self, epoch: int) -> list[Any]:
        """An order that the sampler has drawn is kept, since its batches may have to hold certain samples."""
        sampler = self.sampler
        key = derive_key(self._shuffle_seed or 0, "uniform", epoch)  # as `Uniform`
        if isinstance(sampler, BatchSampler) and isinstance(inner := sampler.sampler, SequentialSampler):
            sampler.sampler = _in_random_order(list(inner), key)  # where Lightning would put its own
            try:
                return listed(sampler)
            finally:
                sampler.sampler = inner
        own = find_generators(sampler)
        before = _digest_of_states(own)
        items = listed(sampler)
        has_drawn = _digest_of_states(own) != before
        is_random = (has_drawn or any(map(takes_epoch, parts_of(sampler)))) and not _is_sorted(items)
        return items if is_random else _in_random_order(items, key)


def tell_sampler_epoch(sampler: Any, epoch: int) -> None:
    for part in parts_of(sampler):
        tell_epoch(part, epoch)


def parts_of(sampler: Any) -> list[Any]:
    """Return it and the sampler within it, or None for that."""
    return [sampler, getattr(sampler, "sampler", None)]


def _digest_of_states(generators: list[Any]) -> bytes:
    """It covers the global generators too."""
    return fingerprint([generator_states(), *map(get_state, generators)])


def _is_sorted(items: list[Any]) -> bool:
    return all(type(before) is type(after) is int and before <= after for before, after in pairwise(items))


def _in_random_order(items: list[Any], key: int) -> list[Any]:
    places = Permutation(len(items), key)(int_range(len(items))).tolist() if items else []
    return [items[place] for place in places]


def listed(sampler: Any) -> list[Any]:
    """Return a sampler's items as plain values, and copied, since a batch sampler may fill one list again and again."""
    return [_plain(item) for item in sampler]


def _plain(item: Any) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, list | range):
        return as_ids(item) if all(isinstance(key, torch.Tensor | np.generic) for key in item) else list(item)
    return item
