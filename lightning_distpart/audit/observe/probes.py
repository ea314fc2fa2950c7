"""Reading a few samples of a dataset several times, to learn what they depend on.

`copies` provides a copy that is safe to read, and `checks.datasets` judges the result.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any, Literal

from torch.utils.data import DataLoader

from lightning_distpart.audit.observe.copies import begin_read, is_plain, on_copy
from lightning_distpart.audit.observe.records import Probes
from lightning_distpart.audit.observe.reseeding import Read, read_from_seed, reseeded_generators
from lightning_distpart.core.source import TaskName
from lightning_distpart.data.datasets import Indexable, beneath_subsets, subset_indices
from lightning_distpart.data.fingerprint import Fields, differing_fields, field_fingerprints, fingerprint, leaves
from lightning_distpart.order.keys import int_range, random_bits
from lightning_distpart.seeding.generator_kinds import set_seed
from lightning_distpart.seeding.own_generators import find_generators
from lightning_distpart.workers.child import LookFailed

Keyed = bool | Literal["key alone"]
"""Whether reads are seeded as our loaders do it. With ``seed_samples=False`` only `sample_seed` has a key."""
_STRETCHES = 14
_SECONDS_FOR_A_GLANCE = 3


def probe_loader(
    loader: DataLoader[Any], *, keyed: Keyed, tasks: Mapping[TaskName, Indexable] | None = None, tolerant: bool = False
) -> tuple[Probes, Probes]:
    """Probe the loader's dataset or those of its ``tasks``, and the one beneath its Subsets.

    Only copies are read, so the run is as it would be without the probes. With ``tolerant``, samples that cannot
    be read are passed over.
    """
    dataset: Any = _ByTask(tasks) if tasks else loader.dataset

    def look(indices: list[Any]) -> tuple[Probes, Probes]:
        return on_copy(partial(_probe_with_root, indices=indices, keyed=keyed, tolerant=tolerant), dataset, loader)

    indices = dataset.spread_keys() if tasks else spread_indices(dataset)
    try:
        probes, root = look(indices)
        if not probes.unexplained:
            return probes, root
        # Two reads differ although every generator was seeded alike. Each copy starts from the same state, so whatever
        # follows from earlier reads comes again in a second copy, and the clock and the system's entropy do not.
        shifted, _ = look(indices[1:] + indices[:1])
        if list(shifted.samples.values()) == list(probes.samples.values()):
            return _as_queue(probes), _as_queue(root)
        replay, _ = look(indices)
        for index, sample in probes.samples.items():
            paths = differing_fields(sample, replay.samples.get(index, sample))
            _note(probes.irreproducible, [path for path in paths if path in probes.unexplained], index)
        return probes, root
    except LookFailed as failure:
        return unread(dataset, f"the dataset was not probed, because {failure}")
    except Exception as error:
        return _unreadable(dataset, error)


def glance_at(loader: DataLoader[Any], dataset: Any, *, tolerant: bool) -> Probes:
    """Probe only four samples, and give up soon, since every run pays for it. A failure gives no samples."""
    indices = spread_indices(dataset)
    look = partial(probe, indices=indices[:: max(len(indices) // 3, 1)], keyed=True, tolerant=tolerant)
    try:
        return on_copy(look, dataset, loader, seconds=_SECONDS_FOR_A_GLANCE)
    except Exception:
        return Probes(size=len(dataset), failure="it could not be read")


def unread(dataset: Any, reason: str) -> tuple[Probes, Probes]:
    """Return what is known, without a read, of a dataset and of the one beneath its Subsets."""
    probes = Probes(size=len(dataset), failure=reason, unread=True)
    root = beneath_subsets(dataset)
    if not hasattr(root, "__len__"):
        return probes, Probes(failure=reason)
    return probes, replace(probes, size=len(root))


def spread_indices(dataset: Indexable) -> list[int]:
    """Return the first index, the last, and one from each of several equal stretches."""
    size = len(dataset)
    offsets = random_bits(0, int_range(_STRETCHES)).tolist()
    inner = ((stretch * size + offset % size) // _STRETCHES for stretch, offset in enumerate(offsets))
    return sorted({0, size - 1, *inner}) if size else []


def probe(
    dataset: Any, *, indices: Sequence[Any] | None = None, keyed: Keyed = False, tolerant: bool = False
) -> Probes:
    """Probe in this process. That seeds the dataset's own generators, so it must be a copy."""
    selection = subset_indices(dataset)
    probes = Probes(size=len(dataset), selection=None if selection is None else fingerprint(selection))
    indices = spread_indices(dataset) if indices is None else indices
    generators = _generators_of(dataset)

    def read(
        index: Any, seed: int, vary: str = "", *, global_seed: int | None = None, seed_owned: bool = True
    ) -> Read[Fields]:
        """``seed`` is for `sample_seed` and the dataset's generators, and by default for the global ones."""
        begin_read()
        # They all get one seed on all ranks. So the order in which they were found does not matter, and one that was
        # seeded by the rank does not make equal datasets look different.
        for generator in generators if seed_owned else ():
            set_seed(generator, seed)
        return read_from_seed(
            lambda: _portable_fields(dataset[index]),
            seed if global_seed is None else global_seed,
            key=seed if keyed else None,
            vary=vary,
        )

    # Each index has a seed of its own, or a dataset that caches its augmentation would keep equal draws.
    for seed, index in enumerate(indices):
        try:
            first = read(index, seed)
        except Exception:
            if tolerant and (probes.samples or index != indices[-1]):  # if none can be read, the last says why
                continue
            raise
        if not probes.samples and len(found := _generators_of(dataset)) > len(generators):  # the read has made one
            generators = found
            first = read(index, seed)
        probes.samples[index] = first.value
        again = read(index, seed)
        unexplained = differing_fields(first.value, again.value)
        _note(probes.unexplained, unexplained, index)
        _note(probes.unstable, unexplained, index)
        if generators and keyed is not True:  # the loader lets them run on
            _note(probes.unstable, differing_fields(again.value, read(index, seed, seed_owned=False).value), index)
        _note(probes.augmented, differing_fields(again.value, read(index, seed, global_seed=-1 - seed).value), index)
        if not probes.reseeded:  # to confirm a reseeding is slow, and one is enough
            _note(probes.reseeded, reseeded_generators(first, again, partial(read, index, seed)), index)
    if not any(probes.samples.values()):
        return Probes(size=probes.size, selection=probes.selection, failure="the samples hold nothing to compare")

    # Other indices are read from one seed, to learn what the index alone changes.
    first_index, *others = probes.samples
    sample = probes.samples[first_index]
    for index in others:
        paths = differing_fields(sample, read(index, indices.index(first_index)).value)
        probes.varies_when_seeded |= bool(paths) and not probes.unexplained
        if paths - probes.unstable.keys():
            probes.varies_by_index = True
            break
    return probes


def _generators_of(dataset: Any) -> list[Any]:
    return [] if is_plain(dataset) else find_generators(dataset)


def _note(found: dict[str, int], names: list[str], index: int) -> None:
    """Keep the first index at which each field or generator has shown up."""
    for name in names:
        found.setdefault(name, index)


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
        return self._datasets[key[0]][key[1]]

    def spread_keys(self) -> list[tuple[TaskName, int]]:
        return [(name, index) for name, dataset in self._datasets.items() for index in spread_indices(dataset)[::5]]


def _probe_with_root(dataset: Any, *, indices: list[Any], keyed: Keyed, tolerant: bool) -> tuple[Probes, Probes]:
    try:
        probes = probe(dataset, indices=indices, keyed=keyed, tolerant=tolerant)
    except (LookupError, TypeError, ValueError) as error:  # its keys are not positions; anything else may be the fork's
        return _unreadable(dataset, error)
    root = beneath_subsets(dataset)
    if root is dataset:
        return probes, probes
    try:
        return probes, probe(root, keyed=keyed, tolerant=tolerant)
    except Exception:  # a Subset may be there to leave out samples that cannot be read
        return probes, Probes(failure="it could not be read")


def _as_queue(probes: Probes) -> Probes:
    """No field belongs to its index, not even one that happened to be equal in two reads."""
    fields = {path: index for index, sample in probes.samples.items() for path in sample}
    return replace(probes, unstable=fields | probes.unstable, varies_by_index=False, ignores_index=True)


def _unreadable(dataset: Indexable, error: Exception) -> tuple[Probes, Probes]:
    last_line = str(error).strip().rpartition("\n")[2]
    reason = f"the dataset could not be read by position ({type(error).__name__}: {last_line})"
    probes = Probes(size=len(dataset), failure=reason)
    return probes, probes
