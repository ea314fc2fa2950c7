"""Starting and keeping a loader's worker processes. They are always those of an ordinary DataLoader.

That DataLoader's dataset is the `Server` of a `Pool`, and its sampler gives the pool's calls.
"""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_distpart.distributed.activity import WorkerSlots
from lightning_distpart.distributed.agreement import settle_before_fork
from lightning_distpart.workers.fetch import Collate, SeedSamples, start_worker, unchanged
from lightning_distpart.workers.pool import Pool, Server

WORKER_OPTIONS = ("num_workers", "pin_memory", "prefetch_factor", "timeout", "multiprocessing_context")


@dataclass(frozen=True)
class LoadOptions:
    """A loader's options as they stand when a pass begins."""

    collate: Collate
    seed_samples: SeedSamples
    worker_seed: int = 0
    steps_ahead: int = 0
    """The steps that a feed asks for before they are needed."""
    persistent_workers: bool = False
    worker_init_fn: Callable[[int], None] | None = None
    num_workers: int = 0
    pin_memory: bool = False
    prefetch_factor: int | None = None
    timeout: float = 0
    multiprocessing_context: object = None


class IdlePool(NamedTuple):
    """A pool between two steps, with the feed that can go on from ``location``, if there is one."""

    pool: Pool
    feed: Any
    location: object


class Workers:
    """Starts workers, and holds those that outlive a pass."""

    idle: IdlePool | None = None

    @property
    def iterator(self) -> Iterator[Any] | None:
        """The DataLoader iterator that owns the processes that are being kept."""
        return self.idle.pool.iterator if self.idle else None

    def release(self) -> None:
        """Let go of the processes, which ends them. A reader in this process is kept."""
        if self.iterator is not None:
            self.close()

    def close(self) -> None:
        self.idle = None

    def new_pool(self, server: Server, options: LoadOptions, *, as_only_one: bool) -> Pool:
        """Return a pool whose processes start at its first call. ``as_only_one`` is as in `start_worker`."""
        return Pool(server, options.num_workers, partial(_launch, options, as_only_one))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def pinner(options: LoadOptions) -> Callable[[Any], Any] | None:
    """Return any function that pins a batch which was made in this process, when and as a DataLoader would."""
    if not options.pin_memory:
        return None
    in_hand = [None]
    pinned = _launch(replace(options, num_workers=0), False, in_hand, repeat(0))

    def pin(batch: Any) -> Any:
        in_hand[0] = batch
        return next(pinned)

    return pin


def _launch(options: LoadOptions, as_only_one: bool, dataset: Any, keys: Iterable[Any]) -> Iterator[Any]:
    """Start a DataLoader that gives ``dataset[key]`` for each key."""
    # A loader whose num_workers was set to 0 later on keeps options that a new DataLoader would refuse.
    settings: dict[str, Any] = {"pin_memory": options.pin_memory}
    if options.num_workers:
        settings = {name: getattr(options, name) for name in WORKER_OPTIONS}
        slots = WorkerSlots(options.num_workers)
        settings["worker_init_fn"] = partial(start_worker, options.worker_init_fn, as_only_one=as_only_one, slots=slots)
        settle_before_fork()
    # Without a generator of its own, a DataLoader draws its workers' seed from the model's.
    generator = torch.Generator().manual_seed(options.worker_seed)
    loader = DataLoader(dataset, batch_size=None, sampler=keys, collate_fn=unchanged, generator=generator, **settings)
    try:
        with torch.device("cpu"):  # it draws a seed on the default device, which our generator is not made for
            return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        if method == "fork" or "pickle" not in f"{type(error)} {error}".lower():
            raise
        raise TypeError(
            f"Workers are started by {method}, so they are sent the data and its functions as a pickle, but: {error}. "
            "Define functions and classes at the top of a module, in place of a lambda or a local one, and bind their "
            "arguments with functools.partial. Or set num_workers=0."
        ) from error
