"""Seeding the transforms of Albumentations 2 and MONAI, which draw from generators of their own."""

import inspect
import random
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.datasets import beneath_subsets, indices_beneath_subsets
from lightning_distpart.runtime.foreign import is_from
from lightning_distpart.runtime.reachable import reachable
from lightning_distpart.runtime.seeding import seed_generators

Input = TypeVar("Input")
Output = TypeVar("Output")
_NO_TRANSFORMS_IN_GLOBALS = ("albumentations", "monai", "numpy", "torch")


def transforms_seeded(dataset: Any, index: int, key: int) -> AbstractContextManager[None]:
    """Seed the transforms for a read of ``dataset[index]``, as a loader does when `sample_seed` is ``key``."""
    transforms = HeldTransforms(_part_with(dataset, index))
    transforms.refresh()
    return transforms.seeded(key)


def library_is_imported() -> bool:
    """Until one is, no transform of theirs can exist, and nothing needs to be searched."""
    return "albumentations" in sys.modules or "monai" in sys.modules


@dataclass
class _Pipeline:
    """A transform that no other one seeds. Those that the user has tied together have one ``slot``."""

    transform: Any
    slot: int
    tied: bool = False

    def seed(self, key: int) -> None:
        seed = derive_key(key, "library transform", self.slot)
        if _is_monai(self.transform):
            self.transform.set_random_state(seed=seed % 2**32)
        elif self.tied:
            # Equal seeds keep two pipelines' flips in step even if only one of them adds noise first. So each member
            # needs generators of its own, and finds its twin by class and not by position.
            met: Counter[str] = Counter()
            for member in _members(self.transform):
                met[name := type(member).__name__] += 1
                _give_generators(member, derive_key(seed, name, met[name]))
        else:
            _give_generators(self.transform, seed)


class HeldTransforms:
    """The library transforms that a dataset or a function holds."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._found: list[Any] = []
        self._pipelines: list[_Pipeline] = []
        self._epoch: int | None = None
        self._watched: list[dict[str, Any]] = []
        self._callables: list[object] = []
        self._may_be_built_yet = True

    def refresh(self, epoch: int = 0) -> None:
        """Search again in a new epoch, or if an attribute has been given another transform."""
        if library_is_imported() and (epoch != self._epoch or self._callables_changed()):
            self._epoch, self._may_be_built_yet = epoch, True
            self._search()

    def call(
        self, function: Callable[[Input], Output], argument: Input, seeds: Sequence[int], *, repeatable: bool = True
    ) -> Output:
        """Call ``function`` with the global generators and the transforms seeded.

        A first call that builds a transform has used it unseeded, so it is made again if it is ``repeatable``.
        """
        seed_generators(seeds)
        if self._pipelines:
            with self.seeded(seeds[-1]):
                result = function(argument)
        else:
            result = function(argument)
        if self._may_be_built_yet:
            self._may_be_built_yet = False
            if library_is_imported() and self._search() and repeatable:
                return self.call(function, argument, seeds)
        return result

    @contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        """Seed the transforms, and give each pipeline its own generator back afterwards.

        Those generators tell the next search which pipelines are tied, and a dataset's may shuffle it between epochs.
        """
        with _generators_put_back([pipeline.transform for pipeline in self._pipelines]):
            for pipeline in self._pipelines:
                pipeline.seed(key)
            yield

    def _callables_changed(self) -> bool:
        return not _same_objects(self._callables, _callables_in(self._watched))

    def _search(self) -> bool:
        """Return whether the transforms are other ones than before."""
        found, self._watched = [], []
        for part in _everything_in(self._owner):
            if _is_monai(part) or _is_albumentations(part):
                found.append(part)
            elif not _is_leaf(part) and (part is self._owner or hasattr(type(part), "__getitem__")):
                self._watched.append(part.__globals__ if inspect.isfunction(part) else getattr(part, "__dict__", {}))
        self._watched = [attributes for attributes in self._watched if attributes]
        self._callables = _callables_in(self._watched)
        if _same_objects(found, self._found):
            return False
        self._found, self._pipelines = found, _pipelines_of(found)
        return True


class DatasetTransforms:
    """A dataset's library transforms, part by part, so that a read of a `ConcatDataset` seeds only one part's."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._parts: dict[int, HeldTransforms] = {}

    @property
    def may_exist(self) -> bool:
        """The first read may be what imports the library."""
        return not self._parts or library_is_imported()

    def of_batch(self, indices: list[Any], epoch: int) -> list[HeldTransforms]:
        """Return the transforms for each index."""
        if _is_plain_concatenation(self._dataset):
            chosen = [self._of_part(_part_with(self._dataset, index)) for index in indices]
        else:
            chosen = [self._of_part(self._dataset)] * len(indices)
        for transforms in dict.fromkeys(chosen):
            transforms.refresh(epoch)
        return chosen

    def _of_part(self, part: Any) -> HeldTransforms:
        if id(part) not in self._parts:
            self._parts[id(part)] = HeldTransforms(part)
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


def _everything_in(owner: object) -> Iterator[object]:
    """As `reachable`, but it enters every part of a `ConcatDataset`, however many there are."""
    roots, met = [owner], set[int]()
    for root in roots:
        for part in reachable(root, _is_leaf):
            if id(part) not in met:
                met.add(id(part))
                yield part
                if issubclass(type(part), ConcatDataset):
                    roots.extend(getattr(part, "datasets", ()))


def _is_leaf(value: object) -> bool:
    if inspect.isfunction(value):
        return str(value.__module__).partition(".")[0] in _NO_TRANSFORMS_IN_GLOBALS
    return issubclass(type(value), torch.Tensor | np.ndarray)


def _callables_in(namespaces: list[dict[str, Any]]) -> list[object]:
    return [value for namespace in namespaces for value in filter(callable, list(namespace.values()))]


def _same_objects(these: Sequence[object], those: Sequence[object]) -> bool:
    return list(map(id, these)) == list(map(id, those))


def _is_monai(value: object) -> bool:
    return hasattr(type(value), "set_random_state") and is_from(value, "monai", "Randomizable")


def _is_albumentations(value: object) -> bool:
    """Releases that lack this method draw from the global generators."""
    has_method = hasattr(type(value), "set_random_state")
    return has_method and is_from(value, "albumentations", "BaseCompose", "BasicTransform")


def _members(transform: Any) -> Iterator[Any]:
    """Yield an Albumentations transform, and then those within it."""
    yield transform
    for member in filter(_is_albumentations, getattr(transform, "transforms", ())):
        yield from _members(member)


def _give_generators(transform: Any, seed: int) -> None:
    # Not set_random_seed, which gives all members of a pipeline the same draws.
    transform.set_random_state(np.random.default_rng(seed), random.Random(seed))


def _generator_of(transform: Any) -> Any:
    return getattr(transform, "R" if _is_monai(transform) else "random_generator", None)


@contextmanager
def _generators_put_back(transforms: list[Any]) -> Iterator[None]:
    # By attribute, because the libraries' methods would seed the members again.
    names = ("R", "random_generator", "py_random")
    saved = [(one, name, getattr(one, name)) for one in transforms for name in names if hasattr(one, name)]
    try:
        yield
    finally:
        for transform, name, generator in saved:
            setattr(transform, name, generator)


def _pipelines_of(transforms: list[Any]) -> list[_Pipeline]:
    """Tie the outermost transforms that were given equal seeds, as those of an image and of its mask may be."""
    pipelines: list[_Pipeline] = []
    first_with: dict[Hashable, _Pipeline] = {}
    for slot, transform in enumerate(_outermost(transforms)):
        pipelines.append(pipeline := _Pipeline(transform, slot))
        first = first_with.setdefault(_seed_signature(transform), pipeline)
        # Two that share one generator, as MONAI's do until they are seeded, take turns and are not in step.
        if _generator_of(first.transform) is not _generator_of(transform):
            pipeline.slot, pipeline.tied, first.tied = first.slot, True, True
    return pipelines


def _outermost(transforms: list[Any]) -> list[Any]:
    """Leave out those that another one seeds. Only a trial shows which: not every wrapper passes its seed on."""
    inner: set[int] = set()
    with _generators_put_back(transforms):
        for transform in transforms:
            if id(transform) not in inner:
                others = [(other, _generator_of(other)) for other in transforms if other is not transform]
                _Pipeline(transform, 0).seed(0)
                inner.update(id(other) for other, generator in others if _generator_of(other) is not generator)
    return [transform for transform in transforms if id(transform) not in inner]


def _seed_signature(transform: Any) -> Hashable:
    """Return what generators from equal seeds have in common, even if one is a few draws ahead."""
    generator = _generator_of(transform)
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)["state"]
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state["state"]
    else:
        return id(transform)
    # PCG64's increment never changes, and the Mersenne Twister's words do once in 624 draws.
    lasting = state.get("inc", state.get("key", id(transform)))
    # A dataset whose seed happens to be its transform's is not tied to it.
    return callable(transform), lasting.tobytes() if isinstance(lasting, np.ndarray) else lasting
