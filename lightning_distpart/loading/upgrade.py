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
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.samplers import DistributedWeightedSampler, PartitionedSampler
from lightning_distpart.runtime.fetch import Collate
from lightning_distpart.runtime.source import AnySource, Identity, Source
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.runtime.workers import WORKER_OPTIONS
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.samplers import Sampled, SampledBatches, SamplerWeights
from lightning_distpart.sources.stock import runs_as, source_of_sampler
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform
from lightning_distpart.sources.weighted import Weighted

_KEPT = (*WORKER_OPTIONS, "persistent_workers", "worker_init_fn")


def sampler_of(loader: DataLoader[Any]) -> Any:
    """Return what chooses the loader's order: its sampler, or a batch sampler of the user's own."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if runs_as(batches, BatchSampler) else batches


def why_not_upgraded(loader: object, world_size: int, *, training: bool) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if has_own_iterator(loader) or type(loader).__len__ not in (DataLoader.__len__, PartitionedLoader.__len__):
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
    return PartitionedLoader(
        _source(loader, training, presplit, options["seed"], epoch if training else 0),
        mode="train" if training else "eval",
        batch_size=batches.batch_size if runs_as(batches, BatchSampler) else 1,
        drop_last=bool(getattr(batches, "drop_last", False)),
        collate_fn=partial(_unbatched, loader.collate_fn) if batches is None else loader.collate_fn,
        **{name: getattr(loader, name) for name in _KEPT},
        **options,
    )


def draws_of(loader: PartitionedLoader, epoch: int) -> Identity:
    """Return what fixes the loader's order in an epoch, for comparing ranks."""
    return loader.source._draws(loader.sampler.seed, loader.sampler.plan.first_pass(Cursor(epoch, 0)))


def is_unbatched(loader: object) -> bool:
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
    if source is None:
        return Sampled(dataset, sampler)
    if not training:
        # A sampler that shuffles or repeats is followed draw by draw, unless it splits by rank.
        draws_at_random = source._facts().not_for_evaluation or isinstance(sampler, RandomSampler)
        return Sampled(dataset, sampler) if draws_at_random and not place_of(sampler) else source
    if isinstance(source, Weighted):
        return SamplerWeights(sampler, source)
    if isinstance(sampler, DistributedSampler) and sampler.drop_last:
        return Uniform(source.dataset, shuffle=sampler.shuffle, num_samples=sampler.total_size)
    return source


def _unbatched(convert: Collate, samples: list[Any]) -> Any:
    return convert(samples[0])
