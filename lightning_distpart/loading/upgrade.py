"""Turning a user's DataLoader into a `PartitionedLoader`."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from lightning_distpart.core.source import AnySource, Source
from lightning_distpart.loading.forwarding import Forwarding, ForwardingBatches, ForwardingSchedule
from lightning_distpart.loading.inspection import has_own_iterator, length_of, place_of
from lightning_distpart.loading.loader import PartitionedLoader, PredictionLoader
from lightning_distpart.loading.samplers import DistributedWeightedSampler, PartitionedSampler
from lightning_distpart.sources.adapters.samplers import SamplerWeights
from lightning_distpart.sources.adapters.stock import runs_as, source_of_sampler
from lightning_distpart.sources.libraries import splits_by_rank
from lightning_distpart.sources.uniform import Uniform
from lightning_distpart.sources.weighted import Weighted
from lightning_distpart.workers.fetch import Collate
from lightning_distpart.workers.processes import WORKER_OPTIONS

_KEPT = (*WORKER_OPTIONS, "persistent_workers", "worker_init_fn")


def sampler_of(loader: DataLoader[Any]) -> Any:
    """Return what chooses the loader's order: its sampler, or a batch sampler of the user's own."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if runs_as(batches, BatchSampler) else batches


def has_default_sampler(loader: DataLoader[Any]) -> bool:
    """Whether its order is one that ``shuffle`` chooses."""
    sampler = sampler_of(loader)
    if runs_as(sampler, RandomSampler):
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return runs_as(sampler, SequentialSampler)


def own_seed_of(loader: DataLoader[Any]) -> int | None:
    """Return the seed that the user gave to the loader's ``generator``, or to its sampler."""
    sampler = sampler_of(loader)
    for generator in (loader.generator, getattr(sampler, "generator", None)):
        if isinstance(generator, torch.Generator):
            return generator.initial_seed()
    return (sampler.seed or None) if _is_stock_distributed(sampler) else None


def _is_stock_distributed(sampler: object) -> bool:
    """Whether it is PyTorch's or ours, and so splits by rank in a way that can be replaced."""
    return runs_as(sampler, DistributedSampler) or isinstance(sampler, PartitionedSampler | DistributedWeightedSampler)


def pairing_of(loader: DataLoader[Any], earlier: list[DataLoader[Any]]) -> Hashable | None:
    """Return what loaders have in common if the user has given them one order: equal seeds, or no shuffle."""
    sampler = sampler_of(loader)
    if runs_as(sampler, DistributedSampler) or isinstance(sampler, PartitionedSampler):
        return "sampler", sampler.seed
    if not isinstance(sampler, RandomSampler):
        return "unshuffled"
    # Loaders that share one generator take turns with it.
    is_shared = any(getattr(sampler_of(other), "generator", None) is sampler.generator for other in earlier)
    return None if sampler.generator is None or is_shared else ("generator", sampler.generator.initial_seed())


def why_not_upgraded(loader: object, world_size: int, stage: str) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is not a DataLoader"
    if has_own_iterator(loader) or type(loader).__len__ not in (DataLoader.__len__, PartitionedLoader.__len__):
        return f"{type(loader).__name__} has a length or an iterator of its own"
    if isinstance(loader.dataset, AnySource | IterableDataset):
        return None
    sampler = sampler_of(loader)
    name = type(sampler).__name__
    if not length_of(loader.dataset) or hasattr(loader.dataset, "iloc") or isinstance(loader.dataset, dict):
        return "its dataset is empty, has no length, or is not indexed by position"
    if length_of(sampler) is None:
        return f"{name} has no length, and may never end"
    if stage in ("val", "test") and place_of(sampler) is None and len(sampler) < world_size:
        return f"it has too little data for {world_size} ranks without padding"
    if stage in ("val", "test") and sampler is not loader.batch_sampler and _drops_samples(loader, world_size):
        # A model may need batches of one size, which exact evaluation cannot always give.
        return "drop_last=True leaves samples out of evaluation. Set it to False to score each one once"
    splits_among = (place_of(sampler) or place_of(getattr(sampler, "sampler", None)) or (0, 1))[1]
    if _is_stock_distributed(sampler):
        return None if splits_among == world_size else f"{name} splits among {splits_among} ranks, not {world_size}"
    if splits_among > 1:
        return f"{name} already splits by rank (set use_distributed_sampler=False, or Lightning may split it again)"
    return None


def _drops_samples(loader: DataLoader[Any], world_size: int) -> bool:
    sampler = sampler_of(loader)
    size = len(loader.dataset if place_of(sampler) else sampler)  # type: ignore[arg-type]
    return getattr(loader.batch_sampler, "drop_last", False) and size % (world_size * batch_size_of(loader)) > 0


def says_it_splits_by_rank(loader: DataLoader[Any]) -> bool:
    """Whether it would on more ranks, in a way that cannot be replaced."""
    dataset = loader.dataset
    if isinstance(dataset, AnySource | IterableDataset):
        return splits_by_rank(dataset)
    sampler = sampler_of(loader)
    return place_of(sampler) is not None and not _is_stock_distributed(sampler)


class UpgradedLoader(Forwarding, PartitionedLoader):
    """Stands in for a user's DataLoader."""

    _as_ddp = True
    _schedule_class = ForwardingSchedule
    _batches_class = ForwardingBatches

    def _stand_in_for(self, loader: DataLoader[Any]) -> None:
        """Let code that reaches the user's dataset, sampler or own attributes through the Trainer go on working."""
        self._original = loader
        if isinstance(loader.dataset, IterableDataset):
            vars(self)["dataset"] = loader.dataset
        for ours, theirs in ((self.sampler, loader.sampler), (self.batch_sampler, loader.batch_sampler)):
            if isinstance(ours, Forwarding):  # for predict, Lightning has wrapped the batch sampler
                ours._original = theirs


class UpgradedPredictionLoader(UpgradedLoader, PredictionLoader):
    """The same, for ``Trainer.predict``."""


def upgraded(loader: DataLoader[Any], source: Source, stage: str, **options: Any) -> UpgradedLoader:
    """``stage`` is "train", "val", "test" or "predict", and ``options`` are `PartitionedLoader`'s."""
    batches: Any = loader.batch_sampler
    size = batch_size_of(loader)
    return (UpgradedPredictionLoader if stage == "predict" else UpgradedLoader)(
        source,
        mode="train" if stage == "train" else "eval",
        batch_size=None if size == 1 and source._facts().max_tokens else size,  # 1 is a DataLoader's default
        drop_last=bool(getattr(batches, "drop_last", False)),
        collate_fn=partial(_unbatched, loader.collate_fn) if batches is None else loader.collate_fn,
        **{name: getattr(loader, name) for name in _KEPT},
        **options,
    )


def options_not_kept(loader: DataLoader[Any]) -> list[str]:
    """Say what becomes of each option that was given, and that a `PartitionedLoader` lacks."""
    given = {
        "in_order=False has no effect: batches come in order": not getattr(loader, "in_order", True),
        "pin_memory_device has no effect: memory is pinned for the current device": loader.pin_memory_device,
    }
    return [sentence for sentence, is_given in given.items() if is_given]


def batch_size_of(loader: DataLoader[Any]) -> int:
    batches: Any = loader.batch_sampler
    return batches.batch_size if runs_as(batches, BatchSampler) else 1  # type: ignore[no-any-return]


def is_unbatched(loader: object) -> bool:
    return getattr(getattr(loader, "collate_fn", None), "func", None) is _unbatched


def stock_source(loader: DataLoader[Any], devices: int, *, training: bool) -> Source | None:
    """Return the source that a map-style loader's sampler amounts to, or None if it must be followed draw by draw."""
    dataset: Any = loader.dataset
    sampler = sampler_of(loader)
    if sampler is loader.batch_sampler or isinstance(sampler, SubsetRandomSampler):
        return None
    if (source := source_of_sampler(dataset, sampler)) is None:
        return None
    if not training:
        draws_at_random = source._facts().not_for_evaluation or isinstance(sampler, RandomSampler)
        return None if draws_at_random and not place_of(sampler) else source
    if isinstance(source, Weighted):
        return SamplerWeights(sampler, source)
    if isinstance(sampler, DistributedSampler) and sampler.drop_last:
        return Uniform(source.dataset, shuffle=sampler.shuffle, num_samples=len(source.dataset) // devices * devices)
    return source


def _unbatched(convert: Collate, samples: list[Any]) -> Any:
    return convert(samples[0])
