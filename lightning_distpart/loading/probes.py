"""Reading a few samples of a dataset several times, without changing the data or any random state."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_distpart.audit.fingerprint import differing_fields, field_fingerprints, fingerprint
from lightning_distpart.audit.observations import Probes
from lightning_distpart.loading.fetch import start_worker, unchanged
from lightning_distpart.loading.reseeding import read_from_seed, reseeded_generators
from lightning_distpart.order.keys import random_bits
from lightning_distpart.sources.wrappers import beneath_subsets, subset_indices

_PROBES = 16
_MOST_OBJECTS = 2000


def probe_loader(loader: DataLoader[Any], *, keyed: bool) -> tuple[Probes, Probes]:
    """Probe the loader's dataset, and the one beneath its Subsets. ``keyed`` says that `sample_seed` has a key.

    A loader with workers is probed in one: its dataset may open files at the first read, which must follow the fork.
    """
    job = _Job(loader.dataset, keyed)
    try:
        if not loader.num_workers:
            with _private_generators_preserved(loader.dataset):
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
        (probes,) = in_worker
        return probes  # type: ignore[no-any-return]
    except Exception as error:
        failure = Probes(size=len(loader.dataset), failure=_could_not_read(error))  # type: ignore[arg-type]
        return failure, failure


def spread_indices(size: int) -> list[int]:
    """Return the first index, the last, and one from each of several equal stretches."""
    stretches = _PROBES - 2
    offsets = random_bits(0, np.arange(stretches)).tolist()
    inner = ((stretch * size + offset % size) // stretches for stretch, offset in enumerate(offsets))
    return sorted({0, size - 1, *inner}) if size else []


def probe(dataset: Any, *, keyed: bool = False, indices: Iterable[Any] | None = None) -> Probes:
    selection = subset_indices(dataset)
    probes = Probes(size=len(dataset), selection=None if selection is None else fingerprint(selection))
    for index in spread_indices(len(dataset)) if indices is None else indices:
        first, again, other = (
            read_from_seed(lambda index=index: field_fingerprints(dataset[index]), seed, keyed=keyed)  # type: ignore[misc]
            for seed in (1, 1, 2)
        )
        probes.samples[index] = first.value
        for found, names in (
            (probes.unstable, differing_fields(first.value, again.value)),
            (probes.augmented, differing_fields(first.value, other.value)),
            (probes.reseeded, reseeded_generators(first, again, other)),
        ):
            for name in names:
                found.setdefault(name, index)
    if not any(probes.samples.values()):
        return Probes(size=probes.size, selection=probes.selection, failure="the samples hold nothing to compare")
    return probes


class _Job(Dataset[tuple[Probes, Probes]]):
    def __init__(self, dataset: Any, keyed: bool) -> None:
        self.dataset, self._keyed = dataset, keyed

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> tuple[Probes, Probes]:
        probes, root = probe(self.dataset, keyed=self._keyed), beneath_subsets(self.dataset)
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
def _private_generators_preserved(dataset: Any) -> Iterator[None]:
    """Put back the generators that the dataset and its transforms own."""
    with ExitStack() as stack:
        queue, met = [dataset], {id(dataset)}
        for owner in queue:
            if restore := _snapshot(owner):
                stack.callback(restore)
                continue
            holder = owner if isinstance(owner, dict | list | tuple) else getattr(owner, "__dict__", ())
            parts = holder.values() if isinstance(holder, dict) else holder
            for part in parts if len(parts) <= 100 and len(queue) < _MOST_OBJECTS else ():
                if id(part) not in met and not isinstance(part, str | int | float | type):
                    met.add(id(part))
                    queue.append(part)
        yield


def _snapshot(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None
