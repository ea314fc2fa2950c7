"""Plain questions about any DataLoader, which the audit and the Strategy ask before they read or replace it."""

from typing import Any

from torch.utils.data import (
    DataLoader,
    IterableDataset,
)

from lightning_distpart.core.source import AnySource
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.sources.adapters.stock import runs_as


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def is_map_style(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset | AnySource)


def is_over_a_stream(loader: object) -> bool:
    """WebDataset's loader is itself an ``IterableDataset``."""
    return isinstance(getattr(loader, "dataset", loader), IterableDataset)


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    """Such an iterator may skip, reorder or checkpoint the sampler's indices."""
    kind = PartitionedLoader if isinstance(loader, PartitionedLoader) else DataLoader
    return not runs_as(loader, kind) or type(loader)._get_iterator is not DataLoader._get_iterator


def place_of(sampler: object) -> tuple[int, int] | None:
    rank = getattr(sampler, "rank", None)
    size = getattr(sampler, "num_replicas", None) or getattr(sampler, "world_size", None)
    return (rank, size) if isinstance(rank, int) and isinstance(size, int) else None
