"""Finding and seeding the generators that a dataset, a transform or a ``collate_fn`` owns or uses.

Left alone, each worker would start every epoch from a copy of them. They are seeded wherever the global ones are, and
put back afterwards, so the user's code finds them as it left them. `reachable` is the search, and `generator_kinds`
knows how to seed each kind.
"""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lightning_distpart.data.datasets import beneath_subsets, indices_beneath_subsets
from lightning_distpart.data.foreign import is_from
from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.generator_kinds import (
    generator_of,
    get_state,
    is_transform,
    seed_signature,
    set_seed,
    set_state,
)
from lightning_distpart.seeding.generators import PYTHONS_GENERATOR, seed_generators
from lightning_distpart.seeding.reachable import is_costly, is_generator, reachable

_MOST_FOR_EACH_SAMPLE = 32
_MOST_WATCHED = 16  # datasets whose attributes are looked at before each batch


SavedStates = list[tuple[Any, Any]]
"""Generators or transforms, each with its state."""


def find_generators(owner: object) -> list[Any]:
    """Return all that the owner can reach, apart from the global ones. Those of transforms are among them."""
    return _generators_among(list(reachable(owner, thorough=True)))


def states_of(owners: Iterable[Any]) -> SavedStates:
    return [(owner, get_state(owner)) for owner in owners]


def restore(states: SavedStates) -> None:
    for owner, state in states:
        set_state(owner, state)


@dataclass
class _Seeded:
    """A generator, or a transform that no other one seeds."""

    owner: Any
    purpose: str
    slot: int
    """Its seed is derived from this and its purpose. Those that the user gave equal seeds have the same."""
    signature: Hashable
    tied: bool = False
    """Whether another has the same slot."""

    def seed(self, key: int) -> None:
        set_seed(self.owner, derive_key(key, self.purpose, self.slot), tied=self.tied)


class OwnGenerators:
    """Those of one dataset or function. It is true if the last search has found any."""

    _epoch: int | None = None
    _found: Sequence[Any] = ()
    """All the transforms and generators, also those that another one seeds."""
    _transforms: tuple[_Seeded, ...] = ()
    _generators: tuple[_Seeded, ...] = ()
    _for_each_call: tuple[_Seeded, ...] = ()
    _watched: Sequence[dict[str, Any]] = ()
    """The attributes of the datasets, which are looked at before each batch."""
    _attributes: Sequence[object] = ()
    """The transforms and generators that were among those at the last search."""
    _may_be_built_yet = True
    """Whether no call has been made in this epoch."""

    def __init__(self, owner: object, barren: dict[int, object] | None = None) -> None:
        """``barren`` is shared with the searches of a dataset's other parts, which need not go through it again."""
        self._owner = owner
        self._barren = barren

    def __bool__(self) -> bool:
        return bool(self._found)

    def refresh(self, epoch: int = 0) -> None:
        """Search again in a new epoch, or if an attribute has been given another transform or generator."""
        if epoch != self._epoch or not _same_objects(self._attributes, _random_parts_in(self._watched)):
            self._may_be_built_yet |= epoch != self._epoch
            self._epoch = epoch
            self._search()

    def call(
        self, function: Callable[[Any], Any], argument: Any, seeds: Sequence[int], *, repeatable: bool = True
    ) -> Any:
        """Call ``function`` with the global generators and these seeded.

        A first call that builds a generator has used it unseeded, so it is made again if it is ``repeatable``.
        """
        seed_generators(seeds)
        if self._found:
            with _seeded(self._for_each_call, seeds[-1]):
                result = function(argument)
        else:  # entering even an empty block would slow a cheap sample down
            result = function(argument)
        if self._may_be_built_yet:
            self._may_be_built_yet = False
            known = len(self._found)
            self._search()
            if len(self._found) > known and repeatable:
                return self.call(function, argument, seeds)
        return result

    @contextmanager
    def for_batch(self, key: int) -> Iterator[None]:
        """Seed very many generators once for the block, and not for each call. Each then serves only a few samples."""
        if len(self._generators) <= _MOST_FOR_EACH_SAMPLE:
            yield
            return
        self._for_each_call = self._transforms
        try:
            with _seeded(self._generators, key):
                yield
        finally:
            self._for_each_call = self._transforms + self._generators

    def seed(self, key: int) -> None:
        for one in self._for_each_call:
            one.seed(key)

    def reseed(self, key: int, *, worker: int = 0, transforms_only: bool = False) -> None:
        """Seed each from its own seed too, for a stream that takes its own share.

        It may shuffle alike on all ranks and workers before it does, or draw apart on each. Both stay so. Transforms
        only augment, so theirs differ between workers.
        """
        for one in self._transforms:
            one.seed(derive_key(key, repr(one.signature), worker))
        for one in () if transforms_only else self._generators:
            one.seed(derive_key(key, repr(one.signature), 0))

    def states(self) -> SavedStates:
        return states_of(self._found)

    def _search(self) -> None:
        parts = list(reachable(self._owner, thorough=True, skipped=self._barren or ()))
        transforms = list(filter(is_transform, parts))
        of_transforms = {id(held) for transform in transforms for held in get_state(transform).values()}
        generators = [generator for generator in _generators_among(parts) if id(generator) not in of_transforms]
        if self._barren is not None and not transforms and not generators:
            self._barren.update((id(part), part) for part in parts if is_costly(part))
        holders = [part for part in parts if part is self._owner or _is_dataset(part)]
        self._watched = list(filter(None, map(_attributes_of, holders)))[:_MOST_WATCHED]
        self._attributes = _random_parts_in(self._watched)
        found = transforms + generators
        if not _same_objects(found, self._found):
            self._found = found
            self._transforms = _with_slots(_outermost(transforms), "library transform")
            self._generators = _with_slots(generators, "own generator")
            self._for_each_call = self._transforms + self._generators


class DatasetGenerators:
    """A dataset's generators, part by part, so that a read of a `ConcatDataset` seeds only one part's."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._parts: dict[int, OwnGenerators] = {}
        self._barren: dict[int, object] = {}
        """The classes and large containers of the parts in which this epoch's searches have found nothing."""
        self._epoch = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """What has been found is known by ids that hold only in this process, so a copy searches again."""
        return type(self), (self._dataset,)

    def of_batch(self, indices: list[Any], epoch: int) -> list[OwnGenerators]:
        """Return the generators for each index."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._barren.clear()
        if _is_plain_concatenation(self._dataset):
            chosen = [self._of_part(_part_with(self._dataset, index), self._barren) for index in indices]
        else:
            chosen = [self._of_part(self._dataset, None)] * len(indices)
        for generators in dict.fromkeys(chosen):
            generators.refresh(epoch)
        return chosen

    def _of_part(self, part: Any, barren: dict[int, object] | None) -> OwnGenerators:
        if id(part) not in self._parts:
            self._parts[id(part)] = OwnGenerators(part, barren)
        return self._parts[id(part)]


def _is_plain_concatenation(dataset: object) -> bool:
    return getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__


def _part_with(dataset: Any, index: int) -> Any:
    """Return the dataset beneath all Subsets and ConcatDatasets that this index is read from."""
    while _is_plain_concatenation(leaf := beneath_subsets(dataset)):
        index = int(indices_beneath_subsets(dataset, [index])[0]) % len(leaf)
        number = bisect_right(leaf.cumulative_sizes, index)
        if number:
            index -= leaf.cumulative_sizes[number - 1]
        dataset = leaf.datasets[number]
    return leaf


def _generators_among(parts: list[Any]) -> list[Any]:
    # A Hugging Face stage draws from a copy of its generator, which may fix the rows that skip() and take() choose.
    stages = [part for part in parts if hasattr(type(part), "shuffle_data_sources") and is_from(part, "datasets")]
    excluded = [getattr(stage, "generator", None) for stage in stages]
    excluded += [torch.default_generator, np.random.mtrand._rand, PYTHONS_GENERATOR]
    generators = [part for part in filter(is_generator, parts) if part not in excluded]
    return [part for part in generators if not isinstance(part, torch.Generator) or part.device.type == "cpu"]


def _is_dataset(part: object) -> bool:
    return hasattr(type(part), "__getitem__") and not issubclass(type(part), torch.Tensor)


def _attributes_of(holder: object) -> dict[str, Any]:
    return holder.__globals__ if inspect.isfunction(holder) else getattr(holder, "__dict__", {})


def _random_parts_in(namespaces: Sequence[dict[str, Any]]) -> list[object]:
    values = (value for namespace in namespaces for value in list(namespace.values()))
    return [value for value in values if callable(value) or is_generator(value)]


def _same_objects(these: Sequence[object], those: Sequence[object]) -> bool:
    return list(map(id, these)) == list(map(id, those))


@contextmanager
def _seeded(chosen: Sequence[_Seeded], key: int) -> Iterator[None]:
    """Seed them for a block, and put them back afterwards.

    Their states tell the next search which are tied, and a dataset's own may shuffle it between epochs.
    """
    states = states_of(one.owner for one in chosen)
    try:
        for one in chosen:
            one.seed(key)
        yield
    finally:
        restore(states)


def _with_slots(owners: list[Any], purpose: str) -> tuple[_Seeded, ...]:
    """Tie those that were given equal seeds, as the transforms of an image and of its mask may be."""
    seeded = [_Seeded(owner, purpose, slot, seed_signature(owner)) for slot, owner in enumerate(owners)]
    first_with: dict[Hashable, _Seeded] = {}
    for one in seeded:
        first = first_with.setdefault(one.signature, one)
        # Two that share one generator, as MONAI's do until they are seeded, take turns and are not in step.
        if generator_of(first.owner) is not generator_of(one.owner):
            one.slot = first.slot
            one.tied = first.tied = True
    return tuple(seeded)


def _outermost(transforms: list[Any]) -> list[Any]:
    """Leave out those that another one seeds. Only a trial shows which: not every wrapper passes its seed on."""
    inner: set[int] = set()
    states = states_of(transforms)
    for transform in transforms:
        if id(transform) not in inner:
            _, *parts = reachable(transform)
            before = [(other, generator_of(other)) for other in filter(is_transform, parts)]
            set_seed(transform, 0)
            inner.update(id(other) for other, generator in before if generator_of(other) is not generator)
    restore(states)
    return [transform for transform in transforms if id(transform) not in inner]
