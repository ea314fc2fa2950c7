"""What runs beside the user's code in the workers of a loader that `own_loader` reads."""

import copy
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.fetch import Collate
from lightning_distpart.runtime.own_generators import OwnGenerators
from lightning_distpart.runtime.plan import Batch


def own_copy(loader: DataLoader[Any], worker_init_fn: Callable[[int], None] | None) -> DataLoader[Any]:
    """Return a loader like the user's, whose short batches keep their samples."""
    own = copy.copy(loader)
    own.collate_fn = partial(_keeping_short, loader.collate_fn, loader.batch_size)
    own.worker_init_fn = worker_init_fn
    return own


class WorkerStart:
    """Runs the user's ``worker_init_fn``, then reseeds the stream's own generators, which the worker has copied."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None, seed: int, epoch: int) -> None:
        self._worker_init_fn = worker_init_fn
        self.prepare(seed, epoch, transforms_only=True)

    def prepare(self, seed: int, epoch: int, *, transforms_only: bool) -> None:
        """A loader that runs as under plain DDP keeps its other generators, since those may choose its samples."""
        self._key = derive_key(seed, "own loader", epoch)
        self._transforms_only = transforms_only

    def __call__(self, worker: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        generators = OwnGenerators(getattr(get_worker_info(), "dataset", None))
        generators.refresh()
        generators.reseed(self._key, worker=worker, transforms_only=self._transforms_only)


class ShortBatch(NamedTuple):
    """A worker's last batch, with its samples, so that they can be joined with the other workers' last."""

    batch: Batch
    samples: list[Any]


def _keeping_short(collate: Collate, batch_size: int | None, samples: Any) -> Batch:
    """Collate, and return a `ShortBatch` if the samples do not fill a batch."""
    if batch_size is None or len(samples) == batch_size:
        return collate(samples)
    try:
        copies = pickle.loads(pickle.dumps(samples))  # the collate_fn may change the originals
    except Exception:  # a worker could not send them
        return collate(samples)
    return ShortBatch(collate(samples), copies)


def collated(batch: Batch) -> Batch:
    return batch.batch if type(batch) is ShortBatch else batch
