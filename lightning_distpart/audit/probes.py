"""Reading a few samples of a dataset several times, to learn what they depend on."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader

from lightning_distpart.audit.copies import begin_read, is_plain, on_copy
from lightning_distpart.audit.observations import Probes
from lightning_distpart.audit.reseeding import Read, read_from_seed, reseeded_generators
from lightning_distpart.order.keys import random_bits
from lightning_distpart.runtime.child import LookFailed
from lightning_distpart.runtime.datasets import Indexable, beneath_subsets, subset_indices
from lightning_distpart.runtime.fingerprint import Fields, differing_fields, field_fingerprints, fingerprint, leaves
from lightning_distpart.runtime.generator_kinds import set_seed
from lightning_distpart.runtime.own_generators import DatasetGenerators, find_generators
from lightning_distpart.runtime.seeding import sample_seed
from lightning_distpart.runtime.source import TaskName

Keyed = bool | Literal["key alone"]
"""Whether reads are seeded as our loaders do it. With ``seed_samples=False`` only `sample_seed` has a key."""
_PROBES = 16
_SECONDS_FOR_A_GLANCE = 3


def probe_loader(
    loader: DataLoader[Any], *, keyed: Keyed, tasks: Mapping[TaskName, Indexable] | None = None, tolerant: bool = False
) -> tuple[Probes, Probes]:
    """Probe the loader's dataset, and the one beneath its Subsets.

    Only copies are read, so the run is as it would be without the probes. With ``tolerant``, samples that cannot
    be read are passed over.
    """
    dataset: Any = loader.dataset if tasks is None else _ByTask(tasks)

    def look(*, rotated: bool = False) -> tuple[Probes, Probes]:
        return on_copy(partial(_probe_with_root, keyed=keyed, rotated=rotated, tolerant=tolerant), dataset, loader)

    try:
        probes, root = look()
        if not probes.unexplained:
            return probes, root
        # Two reads differ although every generator was seeded alike. Each copy starts from the same state, so whatever
        # follows from earlier reads comes again in a second copy, and the clock and the system's entropy do not.
        if list(look(rotated=True)[0].samples.values()) == list(probes.samples.values()):
            return _as_queue(probes), _as_queue(root)
        return _with_replay(probes, look()[0]), root
    except LookFailed as failure:
        return unread(dataset, f"the dataset was not probed, because {failure}")
    except Exception as error:
        failed = Probes(size=len(dataset), failure=_could_not_read(error))
        return failed, failed


def glance_at(loader: DataLoader[Any], dataset: Any, *, tolerant: bool) -> Probes:
    """Probe only four samples, and give up soon, since every run pays for it. A failure gives no samples."""

    def look(copy: Any) -> Probes:
        indices = spread_indices(len(copy))
        indices = indices[:: max(len(indices) // 3, 1)]
        return probe(copy, keyed=True, indices=_readable(copy, indices, keyed=True) if tolerant else indices)

    try:
        return on_copy(look, dataset, loader, seconds=_SECONDS_FOR_A_GLANCE)
    except Exception as error:
        return Probes(size=len(dataset), failure=_could_not_read(error))


def unread(dataset: Any, reason: str) -> tuple[Probes, Probes]:
    """Return what is known, without a read, of a dataset and of the one beneath its Subsets."""
    probes = Probes(size=len(dataset), failure=reason, unread=True)
    root = beneath_subsets(dataset)
    if not hasattr(root, "__len__"):
        return probes, Probes(failure=reason)
    return probes, replace(probes, size=len(root))


def spread_indices(size: int) -> list[int]:
    """Return the first index, the last, and one from each of several equal stretches."""
    stretches = _PROBES - 2
    offsets = random_bits(0, np.arange(stretches, dtype=np.int64)).tolist()
    inner = ((stretch * size + offset % size) // stretches for stretch, offset in enumerate(offsets))
    return sorted({0, size - 1, *inner}) if size else []


def probe(dataset: Any, *, keyed: Keyed = False, indices: Iterable[Any] | None = None) -> Probes:
    """Probe in this process. That seeds the dataset's own generators, so it must be a copy."""
    selection = subset_indices(dataset)
    probes = Probes(size=len(dataset), selection=None if selection is None else fingerprint(selection))
    indices = spread_indices(len(dataset)) if indices is None else list(indices)
    reader = _Reader(dataset, keyed)
    # Each index has a seed of its own, or a dataset that caches its augmentation would keep equal draws.
    for seed, index in enumerate(indices):
        first = reader.read(index, seed)
        if not seed and reader.find_new_generators():  # the first read has made one
            first = reader.read(index, seed)
        again = reader.read(index, seed)
        running_on = reader.read(index, seed, seed_owned=False) if reader.generators else again
        other = reader.read(index, seed, global_seed=-1 - seed)
        probes.samples[index] = first.value
        unexplained, owned = differing_fields(first.value, again.value), differing_fields(again.value, running_on.value)
        for found, names in (
            (probes.unstable, [*unexplained, *owned]),
            (probes.unexplained, unexplained),
            (probes.augmented, differing_fields(again.value, other.value)),
            (probes.reseeded, reseeded_generators(first, again, partial(reader.read, index, seed))),
        ):
            for name in names:
                found.setdefault(name, index)
    if not any(probes.samples.values()):
        return Probes(size=probes.size, selection=probes.selection, failure="the samples hold nothing to compare")
    (_, sample), *later = probes.samples.items()
    varies = varies_when_seeded = False
    for index, _ in later:
        paths = set(differing_fields(sample, reader.read(index, 0).value))
        varies_when_seeded |= bool(paths) and not probes.unexplained
        if varies := bool(paths - probes.unstable.keys()):
            break
    return replace(probes, varies_by_index=varies, varies_when_seeded=varies_when_seeded)


class _Reader:
    """Reads samples from chosen seeds.

    The dataset's own generators are seeded too, alike on every rank. So one that was seeded by the rank does not make
    equal datasets look different, even where its draws are rare or are cached.
    """

    def __init__(self, dataset: Any, keyed: Keyed) -> None:
        self._dataset, self._keyed = dataset, keyed
        self.generators: list[Any] = []
        self.find_new_generators()

    def find_new_generators(self) -> bool:
        known, self.generators = self.generators, [] if is_plain(self._dataset) else find_generators(self._dataset)
        self._of_datasets: dict[int, DatasetGenerators] = {}
        return len(self.generators) > len(known)

    def read(
        self, index: Any, seed: int, vary: str = "", *, global_seed: int | None = None, seed_owned: bool = True
    ) -> Read[Fields]:
        """``seed`` is for `sample_seed` and the dataset's generators, and by default for the global ones."""
        begin_read()
        for generator in self.generators if seed_owned and self._keyed is not True else ():
            set_seed(generator, seed)  # all alike, so that the order in which they were found does not matter
        key = seed if self._keyed else None
        return read_from_seed(
            partial(self._fields, index), seed if global_seed is None else global_seed, key=key, vary=vary
        )

    def _fields(self, index: Any) -> Fields:
        """Read as the loader would. Every probe comes here, with the global generators and `sample_seed` set."""
        if self._keyed is not True or not self.generators:
            return _portable_fields(self._dataset[index])
        dataset, index = self._dataset.locate(index) if isinstance(self._dataset, _ByTask) else (self._dataset, index)
        generators = self._of_datasets.setdefault(id(dataset), DatasetGenerators(dataset))
        with generators.of_index(index).seeded(sample_seed()):
            return _portable_fields(dataset[index])


def _portable_fields(sample: object) -> Fields:
    """Of an absolute path only the file's name counts, since each machine may keep the data in another folder."""
    paths = {field: leaf for field, leaf in leaves(sample) if isinstance(leaf, str | PurePath) and os.path.isabs(leaf)}
    return field_fingerprints(sample) | {field: fingerprint(os.path.basename(path)) for field, path in paths.items()}


class _ByTask:
    """The datasets of a mixture as one, with keys of a task's name and an index."""

    def __init__(self, datasets: Mapping[TaskName, Indexable]) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return sum(map(len, self._datasets.values()))

    def __getitem__(self, key: tuple[TaskName, int]) -> object:
        dataset, index = self.locate(key)
        return dataset[index]

    def locate(self, key: tuple[TaskName, int]) -> tuple[Indexable, int]:
        return self._datasets[key[0]], key[1]

    def keys(self) -> list[tuple[TaskName, int]]:
        return [(name, i) for name, dataset in self._datasets.items() for i in spread_indices(len(dataset))[::5]]


def _probe_with_root(dataset: Any, *, keyed: Keyed, rotated: bool, tolerant: bool) -> tuple[Probes, Probes]:
    """With ``rotated``, each read asks for the next index in place of its own."""
    indices: list[Any] = dataset.keys() if isinstance(dataset, _ByTask) else spread_indices(len(dataset))
    if tolerant:
        indices = _readable(dataset, indices, keyed)
    if rotated:
        indices = indices[1:] + indices[:1]
    try:
        probes = probe(dataset, keyed=keyed, indices=indices)
    except (LookupError, TypeError, ValueError) as error:  # its keys are not positions; anything else may be the fork's
        probes = Probes(size=len(dataset), failure=_could_not_read(error))
        return probes, probes
    root = beneath_subsets(dataset)
    if root is dataset:
        return probes, probes
    try:
        readable = _readable(root, spread_indices(len(root)), keyed) if tolerant else None
        return probes, probe(root, keyed=keyed, indices=readable)
    except Exception as error:  # a Subset may be there to leave out samples that cannot be read
        return probes, Probes(failure=_could_not_read(error))


def _readable(dataset: Any, indices: list[Any], keyed: Keyed) -> list[Any]:
    """Return them all if none can be read, so that the probe says why."""
    reader, readable = _Reader(dataset, keyed), list[Any]()
    for index in indices:
        with suppress(Exception):
            reader.read(index, len(readable))
            readable.append(index)
    return readable or indices


def _as_queue(probes: Probes) -> Probes:
    """No field belongs to its index, not even one that happened to be equal in two reads."""
    fields = {path: index for index, sample in probes.samples.items() for path in sample}
    return replace(probes, unstable=fields | probes.unstable, varies_by_index=False, ignores_index=True)


def _with_replay(probes: Probes, replay: Probes) -> Probes:
    irreproducible: dict[str, int] = {}
    for index, sample in probes.samples.items():
        for path in differing_fields(sample, replay.samples.get(index, sample)):
            if path in probes.unexplained:
                irreproducible.setdefault(path, index)
    return replace(probes, irreproducible=irreproducible)


def _could_not_read(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    return f"the dataset could not be read by position ({type(error).__name__}: {last_line})"
