"""Listing the epochs of a user's sampler, so that all ranks and a resumed run get the same."""

import copy
from collections.abc import Mapping
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, SequentialSampler

from lightning_distpart.order.keys import derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.epochs import takes_epoch, tell_epoch
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.generator_kinds import get_state
from lightning_distpart.runtime.ids import as_ids
from lightning_distpart.runtime.own_generators import find_generators
from lightning_distpart.runtime.seeding import (
    generator_states,
    generators_preserved,
    generators_unused_since,
    seed_generators,
    seeds_from_key,
    set_sample_key,
)
from lightning_distpart.runtime.state import damaged, read_count, read_field

_NONE = object()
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


class _Listing(NamedTuple):
    """One epoch of a sampler."""

    seed: int
    epoch: int
    items: list[Any]
    digest: str


class Replay:
    """Lists an epoch of a sampler. It keeps the last, since running a sampler again may move a state of its own."""

    _shuffle_seed: int | None = None

    def __init__(self, sampler: Any, earlier: "Replay | None" = None, shuffle_seed: int | None = None) -> None:
        """``earlier`` is that of the loader which this one replaces. A reload may have kept the sampler.

        With ``shuffle_seed``, a sampler that does not shuffle by itself is shuffled, as plain DDP would do.
        """
        self.sampler, self.name, self.length = sampler, type(sampler).__name__, 0
        self._shuffle_seed = shuffle_seed
        self._runs: list[int] = []
        self._has_state = False
        if earlier is not None and earlier.sampler is sampler:
            self._runs, self._has_state = list(earlier._runs), earlier._has_state
        self._last: _Listing | None = None
        self._is_stale = self._is_fixed = self._is_restored = False
        self._unchecked: SamplerRecord | None = None

    def __call__(self, seed: int, epoch: int) -> list[Any]:
        return self._listing(seed, epoch).items

    def digest(self, seed: int, epoch: int) -> str:
        return self._listing(seed, epoch).digest

    def begin(self, seed: int, epoch: int, saved: SamplerRecord | None) -> None:
        """List the first epoch, and take its length. After a restart, first run the sampler as often as it had been."""
        if saved is not None:
            is_cheap = len(saved.runs) * saved.length <= _CHEAP_TO_REPLAY
            *earlier, epoch = saved.runs
            for past in earlier if saved.has_state or is_cheap else ():
                self._run(seed, past)
            self._runs, self._has_state, self._unchecked = earlier, saved.has_state, saved
        listing = self._listing(seed, epoch)
        self._is_restored = saved is not None and listing.digest == saved.digest
        self.length = len(listing.items) if saved is None else saved.length

    def parts(self) -> list[Any]:
        return _parts_of(self.sampler)

    def follow_length(self) -> None:
        assert self._last is not None
        if not self._last.items:
            raise ValueError(f"{self.name} gives no indices in this epoch. It must give at least one.")
        self.length = len(self._last.items)

    def follow_first_rank(self, team: Team, seed: int, epoch: int) -> None:
        self._last, self.length = team.from_first((self._listing(seed, epoch), self.length))

    def join_ranks(self, team: Team, rank: int, seed: int, epoch: int) -> None:
        """Take all ranks' shares in turn, as one order."""
        shares = dict(team.gather((rank, self(seed, epoch)))).values()  # peers have the same
        items = [item for turn in zip_longest(*shares, fillvalue=_NONE) for item in turn if item is not _NONE]
        self._last = _Listing(seed, epoch, items, fingerprint(items).hex())

    def record(self) -> SamplerRecord:
        assert self._last is not None
        return SamplerRecord(list(self._runs), self._last.digest, self.length, self._has_state)

    def resumed_inexactly(self, seed: int, epoch: int) -> bool:
        """Ask once the first epoch after a restart has been listed. The answer is given once."""
        saved, self._unchecked = self._unchecked, None
        if saved is None:
            return False
        if epoch == saved.runs[-1]:
            return self.digest(seed, epoch) != saved.digest
        return saved.has_state and not self._is_restored

    def for_peek(self) -> "Replay":
        """Return a copy that gives the last epoch again, so that looking at the data does not run the sampler."""
        replay = copy.copy(self)
        replay._is_fixed = self._last is not None
        return replay

    def forget(self) -> None:
        """Have the sampler run again, unless that would move it past the order that a restart has just got back."""
        self._is_stale = not (self._is_restored and self._unchecked is not None)

    def _listing(self, seed: int, epoch: int) -> _Listing:
        last = self._last
        is_same_epoch = last is not None and last[:2] == (seed, epoch)
        if last is None or not (self._is_fixed or (is_same_epoch and not self._is_stale)):
            items = self._run(seed, epoch)
            self._last, self._is_stale = _Listing(seed, epoch, items, fingerprint(items).hex()), False
            self._runs = [*self._runs, epoch]
            self._has_state |= last is not None and is_same_epoch and last.digest != self._last.digest
        assert self._last is not None
        return self._last

    def _run(self, seed: int, epoch: int) -> list[Any]:
        key = derive_key(seed, "user's sampler", epoch)
        tell_sampler_epoch(self.sampler, epoch)
        owned = [getattr(part, "generator", None) for part in self.parts()]
        generators = [generator for generator in owned if isinstance(generator, torch.Generator)]
        states = [generator.get_state() for generator in generators]
        with generators_preserved():
            try:
                seed_generators(seeds_from_key(key))
                for generator in generators:
                    generator.manual_seed(key >> 1)
                return listed(self.sampler) if self._shuffle_seed is None else self._shuffled(epoch)
            finally:
                set_sample_key(None)
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)

    def _shuffled(self, epoch: int) -> list[Any]:
        """An order that the sampler has drawn is kept, since its batches may have to hold certain samples."""
        sampler, key = self.sampler, derive_key(self._shuffle_seed or 0, "uniform", epoch)  # as `Uniform`
        if isinstance(sampler, BatchSampler) and isinstance(inner := sampler.sampler, SequentialSampler):
            sampler.sampler = _in_random_order(list(inner), key)  # where Lightning would put its own
            try:
                return listed(sampler)
            finally:
                sampler.sampler = inner
        own = find_generators(sampler)
        global_states, own_states = generator_states(), fingerprint(list(map(get_state, own)))
        items = listed(sampler)
        has_drawn = not generators_unused_since(global_states) or own_states != fingerprint(list(map(get_state, own)))
        is_random = (has_drawn or any(map(takes_epoch, self.parts()))) and not _is_sorted(items)
        return items if is_random else _in_random_order(items, key)


def tell_sampler_epoch(sampler: Any, epoch: int) -> None:
    for part in _parts_of(sampler):
        tell_epoch(part, epoch)


def _parts_of(sampler: Any) -> list[Any]:
    return [sampler, getattr(sampler, "sampler", None)]


def _is_sorted(items: list[Any]) -> bool:
    return all(type(before) is type(after) is int and before <= after for before, after in pairwise(items))


def _in_random_order(items: list[Any], key: int) -> list[Any]:
    places = Permutation(len(items), key)(np.arange(len(items), dtype=np.int64)).tolist() if items else []
    return [items[place] for place in places]


def listed(sampler: Any) -> list[Any]:
    """Copy each item, because a batch sampler may fill one list again and again."""
    return [_plain(item) for item in sampler]


def _plain(item: Any) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, list | range):
        return as_ids(item) if all(isinstance(key, torch.Tensor | np.generic) for key in item) else list(item)
    return item
