"""Turning a user's DataLoader into a `PartitionedLoader`."""

from collections.abc import Sized
from functools import partial
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
)

from lightning_distpart.loading.inspection import has_own_iterator, length_of, place_of
from lightning_distpart.loading.loader import WORKER_OPTIONS, PartitionedLoader
from lightning_distpart.loading.replay import Sampled, SampledBatches
from lightning_distpart.loading.samplers import DistributedWeightedSampler, PartitionedSampler
from lightning_distpart.runtime.fetch import Collate
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.base import AnySource, Source
from lightning_distpart.sources.stock import runs_as, source_of_sampler
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform
from lightning_distpart.sources.weighted import Weighted

_KEPT = (*WORKER_OPTIONS, "persistent_workers", "worker_init_fn")


def sampler_of(loader: DataLoader[Any]) -> Any:
    """Return what chooses the loader's order: its sampler, or a batch sampler of the user's own."""
    batches: Any = loader.batch_sampler
    return loader.sampler if batches is None else batches.sampler if runs_as(batches, BatchSampler) else batches


def why_not_upgraded(loader: Any, world_size: int, *, training: bool) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if has_own_iterator(loader) or type(loader).__len__ is not DataLoader.__len__:
        return f"{type(loader).__name__} has a length or an iterator of its own"
    if isinstance(loader.dataset, AnySource | IterableDataset):
        return None
    sampler, name = sampler_of(loader), type(sampler_of(loader)).__name__
    if not length_of(loader.dataset) or hasattr(loader.dataset, "iloc") or isinstance(loader.dataset, dict):
        return "its dataset is empty, has no length, or is not indexed by position"
    if not isinstance(sampler, Sized):
        return f"{name} has no length, and may never end"
    if not training and place_of(sampler) is None and len(sampler) < world_size:
        return f"it has too little data for {world_size} ranks without padding"
    splits_among = (place_of(sampler) or place_of(getattr(sampler, "sampler", None)) or (0, 1))[1]
    if runs_as(sampler, DistributedSampler) or isinstance(sampler, PartitionedSampler | DistributedWeightedSampler):
        return None if splits_among == world_size else f"{name} splits among {splits_among} ranks, not {world_size}"
    if splits_among > 1:
        return f"{name} already splits by rank (set use_distributed_sampler=False, or Lightning may split it again)"
    return None


def upgraded(
    loader: DataLoader[Any], *, training: bool, presplit: bool, epoch: int, **options: Any
) -> PartitionedLoader:
    """``options`` are `PartitionedLoader`'s, with the seed among them."""
    batches: Any = loader.batch_sampler
    ours = PartitionedLoader(
        _source(loader, training, presplit, options["seed"], epoch if training else 0),
        mode="train" if training else "eval",
        batch_size=batches.batch_size if runs_as(batches, BatchSampler) else 1,
        drop_last=bool(getattr(batches, "drop_last", False)),
        collate_fn=partial(_unbatched, loader.collate_fn) if batches is None else loader.collate_fn,
        **{name: getattr(loader, name) for name in _KEPT},
        **options,
    )
    if training and isinstance(ours.source, Weighted) and ours.source is not loader.dataset:
        vars(ours)["_weighted_sampler"] = sampler_of(loader)
    return ours


def follows_a_sampler(loader: PartitionedLoader) -> bool:
    return isinstance(loader.source, Sampled | SampledBatches) or "_weighted_sampler" in vars(loader)


def follow_sampler(loader: PartitionedLoader) -> None:
    """Have the next pass draw from the user's sampler as it is now."""
    if isinstance(loader.source, Sampled | SampledBatches):
        loader.source.replay.forget()
    elif (source := source_of_sampler(loader.dataset, vars(loader)["_weighted_sampler"])) is not None:
        if source._known_size() != loader.source._known_size():
            raise ValueError("The sampler's num_samples has changed. Set reload_dataloaders_every_n_epochs=1.")
        loader.source = loader.sampler.source = source


def draws_of(loader: PartitionedLoader, epoch: int) -> dict[str, Any]:
    """Return what fixes the loader's order in an epoch, for comparing ranks."""
    source, schedule = loader.source, loader.sampler
    if not isinstance(source, Sampled | SampledBatches):
        return dict(source._agreement())
    draws = source.replay(schedule.seed, epoch if schedule.training and not schedule.frozen else 0)
    return {f"the digest of {source.replay.name}'s indices": fingerprint(draws).hex()}


def is_unbatched(loader: Any) -> bool:
    return getattr(getattr(loader, "collate_fn", None), "func", None) is _unbatched


def _source(loader: DataLoader[Any], training: bool, presplit: bool, seed: int, epoch: int) -> Source:
    dataset: Any = loader.dataset
    if isinstance(dataset, AnySource):
        return as_source(dataset)
    if isinstance(dataset, IterableDataset):
        return Stream(dataset, presplit=presplit)
    sampler = sampler_of(loader)
    if sampler is loader.batch_sampler:
        return SampledBatches(dataset, sampler, seed, epoch)
    source = None if isinstance(sampler, SubsetRandomSampler) else source_of_sampler(dataset, sampler)
    # In evaluation, a sampler that shuffles or repeats is followed draw by draw.
    if source is None or (not training and (source._why_not_for_evaluation() or isinstance(sampler, RandomSampler))):
        return source if source is not None and place_of(sampler) else Sampled(dataset, sampler)
    if training and isinstance(sampler, DistributedSampler) and sampler.drop_last and isinstance(source, Uniform):
        return Uniform(source.dataset, shuffle=sampler.shuffle, num_samples=sampler.total_size)
    return source


def _unbatched(convert: Collate, samples: list[Any]) -> Any:
    return convert(samples[0])
