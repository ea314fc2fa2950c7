"""One rank's DataLoader."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from lightning_distpart.arguments import flag, one_of, whole_number
from lightning_distpart.loading.feeds.bucketed import BucketedSchedule
from lightning_distpart.loading.feeds.multitask import MultiTaskSchedule
from lightning_distpart.loading.feeds.schedule import FeedSchedule
from lightning_distpart.loading.feeds.streams import StreamSchedule
from lightning_distpart.loading.replay import SampledBatches, SampledBatchesSchedule
from lightning_distpart.loading.scatter.schedule import ScatteredSchedule
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.agreement import settle_before_fork
from lightning_distpart.runtime.datasets import announce_epoch
from lightning_distpart.runtime.fetch import (
    SEEDING_CHOICES,
    Collate,
    Fetcher,
    Requests,
    SeedSamples,
    start_worker,
    unchanged,
)
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.schedule import IndexSchedule, Schedule, ScheduledBatches
from lightning_distpart.runtime.state import DATA_CHANGE_POLICIES, Bookmark, Cursor, OnDataChange
from lightning_distpart.runtime.workers import Pool, Server
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.base import IndexedSource, MapSource
from lightning_distpart.sources.bucketed import Bucketed
from lightning_distpart.sources.multitask import MultiTask
from lightning_distpart.sources.scattered import Scattered
from lightning_distpart.sources.stream import Stream

WORKER_OPTIONS = ("num_workers", "pin_memory", "prefetch_factor", "timeout", "multiprocessing_context")
_SCHEDULES: dict[type, Any] = {
    IndexedSource: IndexSchedule,
    Stream: StreamSchedule,
    Bucketed: BucketedSchedule,
    MultiTask: MultiTaskSchedule,
    SampledBatches: SampledBatchesSchedule,
    Scattered: ScatteredSchedule,
}


class PartitionedLoader(DataLoader[Any]):
    """One rank's slice of each global batch. The global batches do not depend on the number of ranks or workers.

    Args:
        source: A source, or a bare dataset, which means `Uniform`, or `Stream` for an ``IterableDataset``.
        mode: ``"eval"`` gives each sample once, in dataset order, and ignores ``drop_last``.
        batch_size: Samples in a step on each rank. Give this or ``global_batch_size``.
        global_batch_size: Samples in a step over all ranks.
        rank, world_size: Default to the process group's at the time of use, or to one process without one.
        seed: The same on all ranks.
        drop_last: Whether to leave out the samples that do not fill a last global batch.
        seed_samples: Whether the global generators are seeded for each sample. ``"auto"`` does so, but seeds a dataset
            with a batched ``__getitems__`` once for each batch.
        on_data_change: What `load_state_dict` does mid-epoch when the data or the seed has changed.
        sampler, batch_sampler, shuffle, dataset: Reserved for Lightning, which passes them when it rebuilds a loader.

    The other arguments are `DataLoader`'s. A finished training pass advances the epoch; `set_epoch` overrides that.

    >>> loader = PartitionedLoader(range(5), mode="eval", batch_size=2, rank=1, world_size=2)
    >>> [batch.tolist() for batch in loader]
    [[2], [4]]
    """

    sampler: Schedule

    def __init__(
        self,
        source: Any,
        *,
        mode: Literal["train", "eval"] = "train",
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        drop_last: bool = True,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        seed_samples: SeedSamples = "auto",
        on_data_change: OnDataChange = "raise",
        persistent_workers: bool = False,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        sampler: None = None,
        batch_sampler: Any = None,
        shuffle: bool | None = None,
        dataset: Any = None,
    ) -> None:
        rebuilt = isinstance(getattr(batch_sampler, "_batch_sampler", batch_sampler), ScheduledBatches)
        if rebuilt:  # Lightning overwrites these two arguments
            batch_size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        elif any(argument is not None for argument in (sampler, batch_sampler, shuffle, dataset)):
            raise TypeError(
                "PartitionedLoader takes no sampler, batch_sampler, shuffle or dataset: its source chooses the order. "
                "Pass Uniform(dataset, shuffle=False), Weighted(dataset, weights) or another source."
            )
        self.source = as_source(source)
        self.mode = one_of("mode", mode, ("train", "eval"))
        self.seed_samples = one_of("seed_samples", seed_samples, SEEDING_CHOICES)
        self.on_data_change = one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES)
        if rebuilt and isinstance(batch_sampler.sampler, Schedule):  # for predict
            schedule = batch_sampler.sampler
        else:
            schedule = next(kind for base, kind in _SCHEDULES.items() if isinstance(self.source, base))(
                self.source,
                Placement(rank, world_size, batch_size, global_batch_size),
                seed=whole_number("seed", seed),
                training=mode == "train",
                drop_last=flag("drop_last", drop_last),
                frozen=rebuilt,  # for overfit_batches
                workers=whole_number("num_workers", num_workers, minimum=0),
            )
            batch_sampler = ScheduledBatches(schedule, batch_size, drop_last)
        super().__init__(
            self.source.dataset if isinstance(self.source, MapSource) else self.source,  # type: ignore[arg-type]
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            persistent_workers=persistent_workers,
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        # Lightning rebuilds a loader from its __dict__, so that holds the arguments as given; properties resolve them.
        vars(self).update(sampler=schedule, seed=seed, drop_last=drop_last and mode == "train")
        vars(self).update(rank=rank, world_size=world_size, batch_size=batch_size, global_batch_size=global_batch_size)
        self._kept: Any = None
        """The inner loader or pool, if it outlives a pass."""

    @property
    def rank(self) -> int:
        return self.sampler.placement.layout().rank

    @property
    def world_size(self) -> int:
        return self.sampler.placement.layout().world_size

    @property
    def global_batch_size(self) -> int | None:
        return None if self.sampler.sizes_its_own_batches else self.sampler.placement.layout().global_batch_size

    @property
    def batch_size(self) -> int | None:
        return None if self.sampler.sizes_its_own_batches else self.sampler.placement.layout().batch_size

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """Only `DataLoader.__init__` gets here; afterwards `DataLoader` refuses the assignment."""

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives."""
        return self.sampler.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A restored position in that epoch is kept."""
        self.sampler.go_to_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out: a few plain values, the same on all ranks."""
        return self.sampler.bookmark(self.sampler.reached).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers."""
        self.sampler.restore(self.sampler.cursor_from(Bookmark.from_dict(state_dict), self.on_data_change))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Generators, so nothing is read before the first next(): Lightning calls iter() before it restores the epoch.
        schedule: Any = self.sampler
        if isinstance(schedule, IndexSchedule):
            return Pass(self._indexed_batches(schedule))
        if schedule.is_peek is not None and schedule.is_peek():
            return Pass(schedule.peek(self._new_pool(schedule, lambda _: None)))
        return Pass(iter(()) if schedule.parked else self._fed_batches(schedule))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_kept": None}

    def _indexed_batches(self, schedule: IndexSchedule) -> Iterator[Any]:
        start = schedule.reached = schedule.start
        steps = schedule.steps_from(start.position)
        if schedule.training or schedule.epoch_was_set:  # or it would reset a dataset that training shares
            announce_epoch(self.dataset, start.epoch)
        schedule.source._require_unchanged_size()
        schedule.report_tail(start)
        if not steps:
            schedule.record(start, schedule.at_end(start))
        for count, batch in enumerate(self._fetch(schedule) if steps else (), 1):
            schedule.record(start, Cursor(start.epoch, steps.position_after(count)))
            yield batch
        schedule.reached = schedule.start

    def _fetch(self, schedule: IndexSchedule) -> Iterator[Any]:
        # Lightning stops persistent workers through `_iterator`, and clears it.
        if self._iterator is not None and self._kept is not None:
            return iter(self._kept)
        assert self.batch_sampler is not None
        fetcher = Fetcher(self.dataset, self.collate_fn, self.seed_samples, schedule.start.epoch)
        requests = Requests(schedule, self.batch_sampler, fetcher)
        if not (self.num_workers or self.pin_memory):
            return (fetcher[request] for request in requests)
        loader = DataLoader(fetcher, sampler=requests, persistent_workers=self.persistent_workers, **self._options())
        if self.num_workers:
            settle_before_fork()
        iterator = iter(loader)
        if self.persistent_workers:
            self._kept, self._iterator = loader, iterator
        return iterator

    def _fed_batches(self, schedule: FeedSchedule) -> Iterator[Any]:
        # Readers that an epoch leaves mid-stream are kept, or the next epoch would have to read its way back.
        keeps = self.persistent_workers or schedule.runs_on
        pool, self._kept = self._kept, None
        if pool is None or (self.num_workers and self._iterator is None):
            pool = self._new_pool(schedule, partial(_keep_workers, weakref.ref(self)) if keeps else lambda _: None)
        watched = iter(self.batch_sampler)  # type: ignore[arg-type]
        for batch in schedule.run(pool, depth=self.num_workers * ((self.prefetch_factor or 0) + 1)):
            next(watched)
            self._kept = pool if keeps else None
            yield batch
            self._kept = None  # an error must not leave a broken pool behind
        self._kept = pool if keeps else None

    def _new_pool(self, schedule: FeedSchedule, on_launch: Callable[[Any], None]) -> Pool:
        jobs = schedule.jobs(self.collate_fn, self.seed_samples)
        server = Server(self.source.dataset, jobs)
        return Pool(
            server,
            self.num_workers,
            partial(_launch, self._options(as_only_worker=isinstance(self.source, Stream)), on_launch),
        )

    def _options(self, *, as_only_worker: bool = False) -> dict[str, Any]:
        """Return the arguments of the DataLoader that does the work."""
        return {
            "batch_size": None,
            "collate_fn": unchanged,
            # Without a generator of its own, a DataLoader draws its workers' seed from the model's.
            "generator": torch.Generator().manual_seed(
                derive_key(self.sampler.seed, "workers", *self.sampler.start[:2], self.rank)
            ),
            "worker_init_fn": partial(start_worker, self.worker_init_fn, as_only_one=as_only_worker),
            **{name: getattr(self, name) for name in WORKER_OPTIONS},
        }


def _launch(options: dict[str, Any], on_launch: Callable[[Any], None], server: Server, calls: Iterable[Any]) -> Any:
    settle_before_fork()
    workers = iter(DataLoader(server, sampler=calls, **options))
    on_launch(workers)
    return workers


def _keep_workers(owner: "weakref.ref[PartitionedLoader]", workers: Any) -> None:
    if (loader := owner()) is not None:
        loader._iterator = workers


class Pass(Iterator[Any]):
    """A pass that can be pickled, as an empty one. Spawned workers pickle the whole Trainer with a bound method."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)
