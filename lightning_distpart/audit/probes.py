"""Reading a few samples of a dataset several times, without changing the data or any random state."""

import inspect
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_distpart.audit.observations import Probes
from lightning_distpart.audit.reseeding import Read, read_from_seed, reseeded_generators
from lightning_distpart.order.keys import random_bits
from lightning_distpart.runtime.agreement import settle_before_fork
from lightning_distpart.runtime.datasets import Indexable, beneath_subsets, subset_indices
from lightning_distpart.runtime.fetch import start_worker, unchanged
from lightning_distpart.runtime.fingerprint import Fields, differing_fields, field_fingerprints, fingerprint
from lightning_distpart.runtime.source import TaskName

_PROBES = 16
_MOST_OBJECTS = 2000
_MOST_PARTS = 100  # a larger container holds data, not transforms


def probe_loader(
    loader: DataLoader[Any], *, keyed: bool, tasks: Mapping[TaskName, Indexable] | None = None
) -> tuple[Probes, Probes]:
    """Probe the loader's dataset, and the one beneath its Subsets. ``keyed`` says that `sample_seed` has a key.

    A loader with workers is probed in one: its dataset may open files at the first read, which must follow the fork.
    """
    job = _ProbeJob(loader.dataset if tasks is None else _ByTask(tasks), keyed)
    try:
        if not loader.num_workers:
            with _private_generators_preserved(job.dataset):
                return job[0]
        in_worker: Any = DataLoader(
            job,
            batch_size=None,
            collate_fn=unchanged,
            num_workers=1,
            worker_init_fn=partial(start_worker, loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            timeout=loader.timeout,
            generator=torch.Generator(),
        )
        settle_before_fork()
        (probes,) = in_worker
        return probes  # type: ignore[no-any-return]
    except Exception as error:
        failure = Probes(size=len(job.dataset), failure=_could_not_read(error))  # type: ignore[arg-type]
        return failure, failure


def spread_indices(size: int) -> list[int]:
    """Return the first index, the last, and one from each of several equal stretches."""
    stretches = _PROBES - 2
    offsets = random_bits(0, np.arange(stretches)).tolist()
    inner = ((stretch * size + offset % size) // stretches for stretch, offset in enumerate(offsets))
    return sorted({0, size - 1, *inner}) if size else []


def probe(dataset: Any, *, keyed: bool = False, indices: Iterable[Any] | None = None) -> Probes:
    def read(index: Any, seed: int, vary: str = "", *, key: int | None = None) -> Read[Fields]:
        if not keyed:
            key = None
        elif key is None:
            key = seed
        return read_from_seed(lambda: field_fingerprints(dataset[index]), seed, key=key, vary=vary)

    selection = subset_indices(dataset)
    probes = Probes(size=len(dataset), selection=None if selection is None else fingerprint(selection))
    if indices is None:
        indices = spread_indices(len(dataset))
    # Each index has a seed of its own, or a dataset that caches its augmentation would keep equal draws.
    for seed, index in enumerate(indices):
        first, again = read(index, seed), read(index, seed)
        other = read(index, -1 - seed, key=seed)  # other global generators, but the same sample_seed()
        probes.samples[index] = first.value
        for found, names in (
            (probes.unstable, differing_fields(first.value, again.value)),
            (probes.augmented, differing_fields(first.value, other.value)),
            (probes.reseeded, reseeded_generators(first, again, partial(read, index, seed))),
        ):
            for name in names:
                found.setdefault(name, index)
    if not any(probes.samples.values()):
        return Probes(size=probes.size, selection=probes.selection, failure="the samples hold nothing to compare")
    (_, sample), *later = probes.samples.items()
    varies = any(set(differing_fields(sample, read(index, 0).value)) - probes.unstable.keys() for index, _ in later)
    return replace(probes, varies_by_index=varies)


class _ByTask:
    """The datasets of a mixture as one, with keys of a task's name and an index."""

    def __init__(self, datasets: Mapping[TaskName, Indexable]) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return sum(map(len, self._datasets.values()))

    def __getitem__(self, key: tuple[TaskName, int]) -> object:
        task, index = key
        return self._datasets[task][index]

    def keys(self) -> list[tuple[TaskName, int]]:
        return [(name, i) for name, dataset in self._datasets.items() for i in spread_indices(len(dataset))[::5]]


class _ProbeJob(Dataset[tuple[Probes, Probes]]):
    """A dataset whose one item is the probes of another, so that a DataLoader can take them in a worker."""

    def __init__(self, dataset: Any, keyed: bool) -> None:
        self.dataset, self._keyed = dataset, keyed

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> tuple[Probes, Probes]:
        keys = self.dataset.keys() if isinstance(self.dataset, _ByTask) else None
        probes, root = probe(self.dataset, keyed=self._keyed, indices=keys), beneath_subsets(self.dataset)
        if root is self.dataset:
            return probes, probes
        try:
            return probes, probe(root, keyed=self._keyed)
        except Exception as error:  # a Subset may be there to leave out samples that cannot be read
            return probes, Probes(failure=_could_not_read(error))


def _could_not_read(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    return f"the dataset could not be read by position ({type(error).__name__}: {last_line})"


@contextmanager
def _private_generators_preserved(dataset: object) -> Iterator[None]:
    """Put back the generators that the dataset and its transforms own."""
    with ExitStack() as stack:
        queue, met = [dataset], {id(dataset)}
        for owner in queue:
            if restore := _snapshot(owner):
                stack.callback(restore)
                continue
            parts = _held_by(owner)
            if len(parts) > _MOST_PARTS or len(queue) >= _MOST_OBJECTS:
                continue
            for part in parts:
                if id(part) not in met and not isinstance(part, str | int | float | type):
                    met.add(id(part))
                    queue.append(part)
        yield


def _held_by(owner: object) -> Collection[object]:
    if isinstance(owner, dict | list | tuple):
        return owner.values() if isinstance(owner, dict) else owner
    if isinstance(owner, partial):
        return owner.func, owner.args, owner.keywords
    if inspect.ismethod(owner):
        return owner.__self__, owner.__func__
    if inspect.isfunction(owner):
        with suppress(ValueError):  # a variable of the closure is not set
            found = inspect.getclosurevars(owner)
            return owner.__defaults__, found.nonlocals, found.globals
    if inspect.ismodule(owner):
        return ()
    methods = [getattr(type(owner), name, None) for name in ("__getitem__", "__call__")]
    return [getattr(owner, "__dict__", None), *filter(inspect.isfunction, methods)]


def _snapshot(value: object) -> Callable[[], object] | None:
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None
