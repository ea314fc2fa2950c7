"""What any loader says of its own sampling."""

from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_distpart.audit.batches import ANY_BATCH_SIZE
from lightning_distpart.audit.observations import Sampling
from lightning_distpart.audit.tasks import Wanted
from lightning_distpart.loading.inspection import has_own_iterator, is_map_style, length_of, place_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.samplers import _StridedSampler
from lightning_distpart.order.steps import checked_steps
from lightning_distpart.runtime.datasets import Indexable
from lightning_distpart.runtime.ids import as_ids
from lightning_distpart.runtime.plan import Plan
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.runtime.source import Source, TaskName, facts_of
from lightning_distpart.sources.own_loader import OwnLoader
from lightning_distpart.sources.stock import runs_as

Unwrap = Callable[[Any], Any]
"""Returns the user's sampler from inside a framework's wrapper, or None."""


def describe(loader: Any, unwrap: Unwrap) -> tuple[Sampling, Sized | None]:
    """Return the sampling, and the indices that its sampler chooses from, where that is known."""
    if not isinstance(loader, DataLoader):
        return Sampling(type(loader).__name__, "opaque", length=length_of(loader), batch_size=ANY_BATCH_SIZE), None
    basics: dict[str, Any] = {"length": length_of(loader), "workers": loader.num_workers}
    if isinstance(loader.sampler, Schedule) and not loader.sampler.plan.random_access:
        sampling, chosen = _describe_feed(loader.sampler.plan, basics["length"])
        if isinstance(source := loader.sampler.source, OwnLoader):  # its workers' turns are the stream's own
            name, own = type(source.dataset).__name__, source.loader
            workers = 0 if source.is_dealt else own.num_workers
            sampling = replace(sampling, name=name, is_users_own=True, workers=workers, batch_size=own.batch_size)
        return sampling, chosen
    own_iterator = has_own_iterator(loader)
    if not is_map_style(loader):
        stream = Sampling(type(loader.dataset).__name__, "stream", batch_size=loader.batch_size, **basics)
        return _as_opaque(stream, loader) if own_iterator else stream, None
    size, batches = length_of(loader.dataset), loader.batch_sampler
    ours = isinstance(loader, PartitionedLoader)
    plain_batches = ours or batches is None or runs_as(batches, BatchSampler)
    sampler = loader.sampler if ours or batches is None else getattr(batches, "sampler", None)
    if plain_batches:
        sampling, chosen = _describe_sampler(sampler, size, unwrap)
        drops_tail = sampling.drops_tail or bool(getattr(batches, "drop_last", False))
    else:
        sampling, chosen = _describe_unknown(batches, size), None
        sampling, drops_tail = replace(sampling, place=sampling.place or place_of(sampler)), True
    sampling = replace(
        sampling,
        ours=ours,
        indexed=True,
        size=size,
        drops_tail=drops_tail,
        batch_size=None if batches is None else loader.batch_size or ANY_BATCH_SIZE,
        **basics,
    )
    return _as_opaque(sampling, loader) if own_iterator else sampling, chosen


def _as_opaque(sampling: Sampling, loader: object) -> Sampling:
    """An iterator of the loader's own may skip or reorder what the sampler gives."""
    return replace(sampling, name=type(loader).__name__, kind="opaque", indexed=False, steady=False)


def _describe_feed(plan: Plan, length: int | None) -> tuple[Sampling, Sized | None]:
    """Its workers' turns are not the stream's own, and its ranks end together by themselves."""
    facts, layout = plan.source._facts(), plan.layout()
    sampling = Sampling(
        facts.name,
        "dataset" if facts.indexed else "stream",
        ours=True,
        presplit=facts.presplit,
        has_ids=not facts.presplit,
        length=length,
        steady=True,
        batch_size=ANY_BATCH_SIZE if facts.own_batches else layout.batch_size,
        place=(layout.rank, plan.devices().step),
        turns=len(plan.devices()),
        repeats=plan.repeats_ids(),
        drops_tail=True,
        mixes_samples=facts.mixes_samples,
    )
    if leftovers := plan.leftovers():
        sampling = replace(sampling, padding=leftovers.repeated, left_out=leftovers.dropped)
    if not facts.indexed:
        return sampling, None
    size = len(plan.source.dataset)
    return replace(sampling, indexed=True, size=size), range(size) if facts.covers_dataset else None


def _describe_sampler(sampler: Any, size: int | None, unwrap: Unwrap) -> tuple[Sampling, Sized | None]:
    name, place = type(sampler).__name__, place_of(sampler)
    if isinstance(sampler, Schedule):
        sampling, chosen = _describe_source(sampler.source)
        layout, pad = sampler.plan.layout(), sampler.plan.context.pads
        steps = checked_steps(
            layout, sampling.draws or 0, start=0, training=sampler.training, drop_last=sampler.drop_last, pad=pad
        )
        place = (steps.layout.rank, sampler.plan.devices().step)
        return replace(
            sampling, place=place, turns=sampler.turns, padding=steps.repeated, drops_tail=steps.dropped > 0
        ), chosen
    if (inner := unwrap(sampler)) is not None:
        sampling, chosen = _describe_sampler(inner, size, unwrap)
        sampling = replace(sampling, wrapped=True, split_twice=(sampling.place or (0, 1))[1] > 1)
    elif isinstance(sampler, _StridedSampler):
        sampling, chosen = _describe_source(sampler._source)
        sampling, inner = (
            replace(sampling, name=name, seed=sampler.seed, stock_split=True),
            range(sampler._source.num_samples),
        )
    elif runs_as(sampler, DistributedSampler):
        inner = chosen = range(len(sampler.dataset))
        sampling = Sampling(name, steady=True, repeats=False, draws=len(inner), seed=sampler.seed, stock_split=True)
    else:
        return _describe_undivided(sampler, size)
    padding = max(sampler.total_size - len(inner), 0)
    return replace(sampling, place=place, padding=padding, drops_tail=sampler.drop_last), chosen


def _describe_undivided(sampler: Any, size: int | None) -> tuple[Sampling, Sized | None]:
    chosen: Any
    listed = isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor)
    if listed or runs_as(sampler, SubsetRandomSampler):
        chosen = as_ids(sampler if listed else sampler.indices)
        repeats = len(set(chosen)) < len(chosen)
    elif runs_as(sampler, WeightedRandomSampler):
        chosen, repeats = None, sampler.replacement
    elif runs_as(sampler, RandomSampler) or runs_as(sampler, SequentialSampler):
        chosen = range(len(sampler.data_source))
        repeats = getattr(sampler, "replacement", False) or len(sampler) > len(chosen)
    else:
        return _describe_unknown(sampler, size), None
    fixed = listed or isinstance(sampler, SequentialSampler)
    return Sampling(type(sampler).__name__, steady=True, repeats=repeats, draws=len(sampler), fixed_order=fixed), chosen


def _describe_unknown(sampler: Any, size: int | None) -> Sampling:
    seed, with_replacement = getattr(sampler, "seed", None), getattr(sampler, "replacement", None) is True
    return Sampling(
        type(sampler).__name__,
        place=place_of(sampler),
        seed=seed if isinstance(seed, int) else None,
        repeats=True if with_replacement else None,
        draws=None if with_replacement else size,
        drops_tail=True,
    )


def _describe_source(source: Source) -> tuple[Sampling, Sized | None]:
    facts = source._facts()
    sampling = Sampling(facts.name, steady=True, repeats=facts.repeats, draws=facts.size)
    sampling = replace(sampling, packed_rows=facts.size if facts.row_length else None)
    return sampling, range(len(source.dataset)) if facts.covers_dataset else None


def indexed_tasks(loader: object) -> dict[TaskName, Indexable]:
    """Return the map-style datasets of a mixture, by task."""
    tasks = facts.tasks if (facts := facts_of(loader)) else {}
    return {name: source.dataset for name, source in tasks.items() if source._facts().indexed}


def wanted_tasks(loader: object) -> Wanted:
    if not isinstance(loader, PartitionedLoader):
        return {}
    shares = loader.sampler.plan.task_shares()
    return {name: (shares.get(name), source._facts().size) for name, source in loader.source._facts().tasks.items()}


def reported_unknown_loss(loader: object) -> str | None:
    """Return what the loader says it has left out of this epoch, where it does not know how much that is."""
    return loader.sampler.ledger.unknown_loss if isinstance(loader, PartitionedLoader) else None


def skipped_steps(loader: object) -> int:
    """Return this rank's steps of the pass in which no sample could be read."""
    return loader.sampler.ledger.empty_batches if isinstance(loader, PartitionedLoader) else 0


def reported_dropped(loader: object) -> int | None:
    """Return the samples that the loader says it has left out of this epoch, if it keeps that count."""
    if not isinstance(loader, PartitionedLoader) or loader.sampler.plan.random_access:
        return None
    facts = loader.source._facts()
    counts_batches = facts.unit == "batches" and facts.size is not None  # only their reader knows their samples
    return None if counts_batches or isinstance(loader.source, OwnLoader) else loader.sampler.ledger.dropped
