"""A loader's worker processes. They are always those of an ordinary DataLoader."""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_distpart.runtime.activity import WorkerSlots
from lightning_distpart.runtime.agreement import settle_before_fork
from lightning_distpart.runtime.fetch import Collate, Fetcher, Request, SeedSamples, start_worker, unchanged
from lightning_distpart.runtime.pool import Call, Pool, Server
from lightning_distpart.runtime.state import Location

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

    def for_dataloader(self, *, as_only_one: bool = False) -> dict[str, Any]:
        # A DataLoader whose num_workers was set to 0 later on keeps options that it would refuse when it is made.
        names = WORKER_OPTIONS if self.num_workers else ("pin_memory",)
        slots = WorkerSlots(self.num_workers) if self.num_workers else None
        return {
            "batch_size": None,
            "collate_fn": unchanged,
            # Without a generator of its own, a DataLoader draws its workers' seed from the model's.
            "generator": torch.Generator().manual_seed(self.worker_seed),
            "worker_init_fn": partial(start_worker, self.worker_init_fn, as_only_one=as_only_one, slots=slots),
            **{name: getattr(self, name) for name in names},
        }


class IdlePool(NamedTuple):
    """A pool between two steps, with the feed that can go on from ``location``, if there is one."""

    pool: Pool
    feed: Any
    location: Location | None


class Workers:
    """Starts workers, and holds those that outlive a pass."""

    def __init__(self) -> None:
        self.idle: IdlePool | None = None
        self._persistent: DataLoader[Any] | None = None
        self._requests = _PassRequests()

    @property
    def iterator(self) -> Iterator[Any] | None:
        """The DataLoader iterator that owns the processes that are being kept."""
        if self._persistent is not None:
            return self._persistent._iterator
        return None if self.idle is None else self.idle.pool.iterator

    def release(self) -> None:
        """Let go of the processes, which ends them. A reader in this process is kept."""
        if self.iterator is not None:
            self.close()

    def close(self) -> None:
        self.idle = self._persistent = None

    def fetch(self, fetcher: Fetcher, requests: Iterator[Request], options: LoadOptions) -> Iterator[Any]:
        """Return the batches that answer the requests, in order."""
        if not (options.num_workers or options.pin_memory):
            return (fetcher[request] for request in requests)
        if not (options.persistent_workers and options.num_workers):
            return _started(DataLoader(fetcher, sampler=requests, **options.for_dataloader()))
        self._requests.current = requests
        if self._persistent is not None:
            return _started(self._persistent, forks=False)
        loader = DataLoader(fetcher, sampler=self._requests, persistent_workers=True, **options.for_dataloader())
        iterator = _started(loader)
        self._persistent = loader
        return iterator

    def new_pool(self, server: Server, options: LoadOptions, *, as_only_one: bool) -> Pool:
        return Pool(server, options.num_workers, partial(_launch, options.for_dataloader(as_only_one=as_only_one)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class _PassRequests:
    """The sampler of persistent workers, which keep the one that they started with."""

    def __init__(self) -> None:
        self.current: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.current


class _Itself(Dataset[Any]):
    """Gives back its key."""

    def __getitem__(self, batch: Any) -> Any:
        return batch


def pinner(options: LoadOptions) -> Callable[[Any], Any] | None:
    """Return any function that pins a batch which was made in this process, when and as a DataLoader would."""
    if not options.pin_memory:
        return None
    waiting: list[Any] = []
    settings = replace(options, num_workers=0).for_dataloader()
    pinned = _started(DataLoader(_Itself(), sampler=(waiting.pop() for _ in count()), **settings))

    def pin(batch: Any) -> Any:
        waiting.append(batch)
        return next(pinned)

    return pin


def _started(loader: DataLoader[Any], *, forks: bool = True) -> Iterator[Any]:
    if loader.num_workers and forks:
        settle_before_fork()
    try:
        with torch.device("cpu"):  # it draws a seed on the default device, which our generator is not made for
            return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        if not loader.num_workers or method == "fork" or "pickle" not in f"{type(error)} {error}".lower():
            raise
        raise TypeError(
            f"Workers are started by {method}, so they are sent the data and its functions as a pickle, but: {error}. "
            "Define functions and classes at the top of a module, in place of a lambda or a local one, and bind their "
            "arguments with functools.partial. Or set num_workers=0."
        ) from error


def _launch(options: dict[str, Any], server: Server, calls: Iterable[Call | None]) -> Iterator[Any]:
    return _started(DataLoader(server, sampler=calls, **options))
