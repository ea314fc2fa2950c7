"""One rank's DataLoader."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from lightning_distpart.arguments import flag, one_of, whole_number
from lightning_distpart.loading.fetch import (
    SEEDING_CHOICES,
    Collate,
    Fetcher,
    Requests,
    SeedSamples,
    start_worker,
    unchanged,
)
from lightning_distpart.loading.ranks import Placement
from lightning_distpart.loading.schedule import Schedule, ScheduledBatches
from lightning_distpart.loading.state import DATA_CHANGE_POLICIES, Bookmark, Cursor, OnDataChange
from lightning_distpart.order.keys import derive_key
from lightning_distpart.order.steps import Steps
from lightning_distpart.sources.uniform import as_source
from lightning_distpart.sources.wrappers import announce_epoch

log = logging.getLogger("lightning_distpart")


class PartitionedLoader(DataLoader[Any]):
    """One rank's slice of each global batch. The global batches do not depend on the number of ranks or workers.

    Args:
        source: A source, or a bare dataset, which means `Uniform`.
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
            schedule = Schedule(
                self.source,
                Placement(rank, world_size, batch_size, global_batch_size),
                seed=whole_number("seed", seed),
                training=mode == "train",
                drop_last=flag("drop_last", drop_last),
                frozen=rebuilt,  # for overfit_batches
            )
            batch_sampler = ScheduledBatches(schedule, batch_size, drop_last)
        super().__init__(
            self.source.dataset,
            batch_sampler=batch_sampler,
            num_workers=whole_number("num_workers", num_workers, minimum=0),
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
        self._persistent_loader: DataLoader[Any] | None = None
        self._logged: set[str] = set()
        self._means_are_exact = False

    @property
    def rank(self) -> int:
        return self.sampler.placement.layout().rank

    @property
    def world_size(self) -> int:
        return self.sampler.placement.layout().world_size

    @property
    def global_batch_size(self) -> int:
        return self.sampler.placement.layout().global_batch_size

    @property
    def batch_size(self) -> int:
        return self.sampler.placement.layout().batch_size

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
        saved = Bookmark.from_dict(state_dict)
        self.sampler.restore(saved.cursor_for(self.sampler.seed, self.source._identity(), self.on_data_change))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return Pass(self._batches())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_persistent_loader": None}

    def _batches(self) -> Iterator[Any]:
        # A generator, so nothing is read before the first next(): Lightning calls iter() before it restores the epoch.
        schedule = self.sampler
        start = schedule.reached = schedule.start
        steps = schedule.steps_from(start.position)
        if schedule.training or schedule.epoch_was_set:  # or it would reset a dataset that training shares
            announce_epoch(self.dataset, start.epoch)
        self.source._require_unchanged_size()
        self._log_losses(steps)
        if not steps:
            schedule.record(start, steps.size)
        for count, batch in enumerate(self._fetch(start) if steps else (), 1):
            schedule.record(start, steps.position_after(count))
            yield batch
        schedule.reached = schedule.start

    def _fetch(self, start: Cursor) -> Iterator[Any]:
        # Lightning stops persistent workers through `_iterator`, and clears it.
        if self._iterator is not None and self._persistent_loader is not None:
            return iter(self._persistent_loader)
        assert self.batch_sampler is not None
        fetcher = Fetcher(self.dataset, self.collate_fn, self.seed_samples, start.epoch)
        loader = DataLoader(
            fetcher,
            sampler=Requests(self.sampler, self.batch_sampler, seeded=fetcher.needs_seeds),
            batch_size=None,
            collate_fn=unchanged,
            # Without a generator of its own, a DataLoader draws its workers' seed from the model's.
            generator=torch.Generator().manual_seed(derive_key(self.sampler.seed, "workers", *start, self.rank)),
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
            pin_memory=self.pin_memory,
            prefetch_factor=self.prefetch_factor,
            timeout=self.timeout,
            worker_init_fn=partial(start_worker, self.worker_init_fn),
            multiprocessing_context=self.multiprocessing_context,
        )
        iterator = iter(loader)
        if self.persistent_workers:
            self._persistent_loader, self._iterator = loader, iterator
        return iterator

    def _log_losses(self, steps: Steps) -> None:
        if steps.dropped:
            line = (
                f"drop_last=True leaves out the last {steps.dropped} of an epoch's {steps.size} samples, which do not "
                f"fill a global batch of {steps.layout.global_batch_size}. drop_last=False keeps them."
            )
        elif steps.repeated:
            line = (
                f"An epoch's last step repeats {steps.repeated} of its {steps.size} samples, so that each of the "
                f"{steps.layout.world_size} ranks has one. drop_last=True leaves that step out."
            )
        elif self.mode == "eval" and steps.size % steps.layout.world_size and not self._means_are_exact:
            line = (
                f"The {steps.layout.world_size} ranks evaluate unequal shares of {steps.size} samples, so weight each "
                "rank's mean by its count. self.log(..., sync_dist=True) does that exactly only if the Trainer is "
                "given a PartitionedDataModule itself, not its loaders."
            )
        else:
            return
        if steps.layout.rank == 0 and line not in self._logged:
            self._logged.add(line)
            log.warning(line)


class Pass(Iterator[Any]):
    """A pass that can be pickled, as an empty one. Spawned workers pickle the whole Trainer with a bound method."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)
