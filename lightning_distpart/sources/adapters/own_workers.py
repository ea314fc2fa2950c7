"""What runs beside the user's code in the workers of a loader that `own_loader` reads.

It seeds the stream's own generators there, and keeps the samples of each worker's short last batch, to be joined.
"""

import copy
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from lightning_distpart.core.plan import Batch
from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.own_generators import OwnGenerators
from lightning_distpart.workers.fetch import Collate


def own_copy(loader: DataLoader[Any], worker_init_fn: Callable[[int], None] | None) -> DataLoader[Any]:
    """Return a loader like the user's, whose short batches keep their samples."""
    own = copy.copy(loader)
    own.collate_fn = partial(_keeping_short, loader.collate_fn, loader.batch_size)
    own.worker_init_fn = worker_init_fn
    if isinstance(worker_init_fn, WorkerStart):
        vars(own)["drop_last"] = False  # each worker would drop its own last samples; the batch sampler still says so
    return own


@dataclass
class WorkerStart:
    """Runs the user's ``worker_init_fn``, then reseeds the stream's own generators, which the worker has copied."""

    worker_init_fn: Callable[[int], None] | None
    seed: int
    epoch: int
    transforms_only: bool = True
    """A loader that runs as under plain DDP keeps its other generators, since those may choose its samples."""

    def __call__(self, worker: int) -> None:
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        generators = OwnGenerators(get_worker_info().dataset)  # type: ignore[union-attr]
        generators.refresh()
        key = derive_key(self.seed, "own loader", self.epoch)
        generators.reseed(key, worker=worker, transforms_only=self.transforms_only)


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


def with_short_batches_joined(batches: Iterable[Batch], loader: DataLoader[Any]) -> Iterator[Batch]:
    """Yield full batches, and unless the loader drops it, at most one short one at the end."""
    left_over: list[Any] = []
    size = loader.batch_size or 1
    for batch in batches:
        if type(batch) is not ShortBatch:
            yield batch
            continue
        left_over += batch.samples
        if len(left_over) >= size:
            yield loader.collate_fn(left_over[:size])
            del left_over[:size]
    if left_over and not loader.batch_sampler.drop_last:  # type: ignore[union-attr]
        yield loader.collate_fn(left_over)


def collated(batch: Batch) -> Batch:
    """Return the batch as the user's ``collate_fn`` made it."""
    return batch.batch if type(batch) is ShortBatch else batch
