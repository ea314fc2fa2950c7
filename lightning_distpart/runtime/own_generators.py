"""Finding and seeding the generators that a dataset, a transform or a ``collate_fn`` owns or uses.

Left alone, each worker would start every epoch from a copy of them. They are seeded wherever the global ones are, and
put back afterwards, so the user's code finds them as it left them.
"""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import ConcatDataset

from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.datasets import beneath_subsets, indices_beneath_subsets
from lightning_distpart.runtime.foreign import is_from
from lightning_distpart.runtime.generator_kinds import (
    generator_of,
    get_state,
    is_transform,
    seed_signature,
    set_seed,
    set_state,
)
from lightning_distpart.runtime.reachable import is_costly, is_generator, reachable
from lightning_distpart.runtime.seeding import is_global_generator, seed_generators

Input = TypeVar("Input")
Output = TypeVar("Output")
_MOST_FOR_EACH_SAMPLE = 32
_MOST_WATCHED = 16  # datasets whose attributes are looked at before each batch


def find_generators(owner: object) -> list[Any]:
    """Return all that the owner can reach, apart from the global ones. Those of transforms are among them."""
    return _generators_among(list(reachable(owner, thorough=True)))


@dataclass
class _Seeded:
    """A generator, or a transform that no other one seeds. Those that were given equal seeds have one ``slot``."""

    owner: Any
    slot: int
    signature: Hashable
    tied: bool = False

    def __post_init__(self) -> None:
        self.is_transform = is_transform(self.owner)

    def seed(self, key: int) -> None:
        purpose = "library transform" if self.is_transform else "own generator"
        set_seed(self.owner, derive_key(key, purpose, self.slot), tied=self.tied)


class OwnGenerators:
    """Those of one dataset or function. It is true if the last search has found any."""

    def __init__(self, owner: object, barren: dict[int, object] | None = None) -> None:
        """``barren`` is shared with the searches of a dataset's other parts, which need not go through it again."""
        self._owner = owner
        self._found: list[Any] = []
        self._seeded: list[_Seeded] = []
        self._transforms: list[_Seeded] = []
        self._barren = barren
        self._is_in_batch = False
        self._epoch: int | None = None
        self._watched: list[dict[str, Any]] = []
        self._attributes: list[object] = []
        self._may_be_built_yet = True
        """Whether no call has been made in this epoch."""

    def __bool__(self) -> bool:
        return bool(self._seeded)

    def refresh(self, epoch: int = 0) -> None:
        """Search again in a new epoch, or if an attribute has been given another transform or generator."""
        if epoch != self._epoch or not _same_objects(self._attributes, _random_parts_in(self._watched)):
            self._may_be_built_yet |= epoch != self._epoch
            self._epoch = epoch
            self._search()

    def call(
        self, function: Callable[[Input], Output], argument: Input, seeds: Sequence[int], *, repeatable: bool = True
    ) -> Output:
        """Call ``function`` with the global generators and these seeded.

        A first call that builds a generator has used it unseeded, so it is made again if it is ``repeatable``.
        """
        seed_generators(seeds)
        if self._seeded:
            with self.seeded(seeds[-1]):
                result = function(argument)
        else:
            result = function(argument)
        if self._may_be_built_yet:
            self._may_be_built_yet = False
            known = len(self._found)
            self._search()
            if len(self._found) > known and repeatable:
                return self.call(function, argument, seeds)
        return result

    @contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        """Seed them, and put them back afterwards.

        Their states tell the next search which are tied, and a dataset's own may shuffle it between epochs.
        """
        chosen = self._transforms if self._is_in_batch else self._seeded
        with _seeded(chosen, key):
            yield

    @contextmanager
    def for_batch(self, key: int) -> Iterator[None]:
        """Seed very many generators once for the block, and not for each call. Each then serves only a few samples."""
        generators = self._seeded[len(self._transforms) :]
        self._is_in_batch = len(generators) > _MOST_FOR_EACH_SAMPLE
        try:
            with _seeded(generators if self._is_in_batch else [], key):
                yield
        finally:
            self._is_in_batch = False

    def seed(self, key: int) -> None:
        for one in self._seeded:
            one.seed(key)

    def reseed(self, key: int, *, worker: int = 0, transforms_only: bool = False) -> None:
        """Seed each from its own seed too, for a stream that takes its own share.

        It may shuffle alike on all ranks and workers before it does, or draw apart on each. Both stay so. Transforms
        only augment, so theirs differ between workers.
        """
        for one in self._transforms if transforms_only else self._seeded:
            one.seed(derive_key(key, repr(one.signature), worker if one.is_transform else 0))

    def states(self) -> list[tuple[Any, Any]]:
        """Return what `restore` takes."""
        return [(owner, get_state(owner)) for owner in self._found]

    def _search(self) -> None:
        parts = list(reachable(self._owner, thorough=True, skipped=self._barren))
        transforms = list(filter(is_transform, parts))
        of_transforms = {id(held) for transform in transforms for held in get_state(transform).values()}
        generators = [generator for generator in _generators_among(parts) if id(generator) not in of_transforms]
        if self._barren is not None and not transforms and not generators:
            self._barren.update((id(part), part) for part in parts if is_costly(part))
        holders = [part for part in parts if part is self._owner or _is_dataset(part)]
        self._watched = list(filter(None, map(_attributes_of, holders)))[:_MOST_WATCHED]
        self._attributes = _random_parts_in(self._watched)
        if not _same_objects(found := [*transforms, *generators], self._found):
            self._found = found
            self._transforms = _with_slots(_outermost(transforms))
            self._seeded = [*self._transforms, *_with_slots(generators)]


def restore(states: list[tuple[Any, Any]]) -> None:
    for owner, state in states:
        set_state(owner, state)


class DatasetGenerators:
    """A dataset's generators, part by part, so that a read of a `ConcatDataset` seeds only one part's."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._parts: dict[int, OwnGenerators] = {}
        self._barren: dict[int, object] | None = {} if _is_plain_concatenation(dataset) else None
        self._epoch = 0

    def of_index(self, index: Any) -> OwnGenerators:
        """Return those that a loader seeds for ``dataset[index]``. The dataset may be a Subset."""
        generators = self._of_part(_part_with(self._dataset, index))
        generators.refresh()
        return generators

    def of_batch(self, indices: list[Any], epoch: int) -> list[OwnGenerators]:
        """Return the generators for each index."""
        if self._barren is not None:
            if epoch != self._epoch:
                self._epoch = epoch
                self._barren.clear()
            chosen = [self._of_part(_part_with(self._dataset, index)) for index in indices]
        else:
            chosen = [self._of_part(self._dataset)] * len(indices)
        for generators in dict.fromkeys(chosen):
            generators.refresh(epoch)
        return chosen

    def _of_part(self, part: Any) -> OwnGenerators:
        if id(part) not in self._parts:
            self._parts[id(part)] = OwnGenerators(part, self._barren)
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
    fixed = {id(getattr(stage, "generator", None)) for stage in stages}
    return [part for part in filter(is_generator, parts) if id(part) not in fixed and _is_private(part)]


def _is_private(generator: object) -> bool:
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu" and generator is not torch.default_generator
    return not is_global_generator(generator)


def _is_dataset(part: object) -> bool:
    return hasattr(type(part), "__getitem__") and not issubclass(type(part), torch.Tensor)


def _attributes_of(holder: object) -> dict[str, Any]:
    return holder.__globals__ if inspect.isfunction(holder) else getattr(holder, "__dict__", {})


def _random_parts_in(namespaces: list[dict[str, Any]]) -> list[object]:
    values = (value for namespace in namespaces for value in list(namespace.values()))
    return [value for value in values if callable(value) or is_generator(value)]


def _same_objects(these: Sequence[object], those: Sequence[object]) -> bool:
    return list(map(id, these)) == list(map(id, those))


@contextmanager
def _put_back(owners: list[Any]) -> Iterator[None]:
    states = [(owner, get_state(owner)) for owner in owners]
    try:
        yield
    finally:
        restore(states)


@contextmanager
def _seeded(chosen: list[_Seeded], key: int) -> Iterator[None]:
    with _put_back([one.owner for one in chosen]):
        for one in chosen:
            one.seed(key)
        yield


def _with_slots(owners: list[Any]) -> list[_Seeded]:
    """Tie those that were given equal seeds, as the transforms of an image and of its mask may be."""
    seeded: list[_Seeded] = []
    first_with: dict[Hashable, _Seeded] = {}
    for slot, owner in enumerate(owners):
        seeded.append(one := _Seeded(owner, slot, seed_signature(owner)))
        first = first_with.setdefault(one.signature, one)
        # Two that share one generator, as MONAI's do until they are seeded, take turns and are not in step.
        if generator_of(first.owner) is not generator_of(owner):
            one.slot = first.slot
            one.tied = first.tied = True
    return seeded


def _outermost(transforms: list[Any]) -> list[Any]:
    """Leave out those that another one seeds. Only a trial shows which: not every wrapper passes its seed on."""
    inner: set[int] = set()
    with _put_back(transforms):
        for transform in transforms:
            if id(transform) not in inner:
                within = (part for part in reachable(transform) if part is not transform and is_transform(part))
                others = [(other, generator_of(other)) for other in within]
                set_seed(transform, 0)
                inner.update(id(other) for other, generator in others if generator_of(other) is not generator)
    return [transform for transform in transforms if id(transform) not in inner]
