"""What any loader says of its own sampling, read from its sampler's type and attributes. No sample is read."""

from collections.abc import Callable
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

from lightning_distpart.audit.observe.contents import ANY_BATCH_SIZE
from lightning_distpart.audit.observe.records import Account, Sampling
from lightning_distpart.core.plan import Plan
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.core.source import Source, TaskName, facts_of
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.data.ids import as_ids
from lightning_distpart.loading.inspection import has_own_iterator, is_map_style, length_of, place_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.samplers import _StridedSampler
from lightning_distpart.sources.adapters.own_loader import OwnLoader
from lightning_distpart.sources.adapters.stock import runs_as
from lightning_distpart.sources.grouped import GroupedTraining
from lightning_distpart.sources.indexed import EpochPlan
from lightning_distpart.sources.multitask.plans import TrainingPlan

Unwrap = Callable[[Any], Any]
"""Returns the user's sampler from inside a framework's wrapper, or None."""


def describe(loader: Any, unwrap: Unwrap) -> Sampling:
    length = length_of(loader)
    if not isinstance(loader, DataLoader):
        return Sampling(type(loader).__name__, "opaque", length=length, batch_size=ANY_BATCH_SIZE)
    if isinstance(loader.sampler, Schedule):
        sampling = _describe_plan(loader.sampler.plan, length)
        if not loader.sampler.plan.random_access:  # a feed has readers of its own
            return sampling
    elif is_map_style(loader):
        sampling = _describe_indexed(loader, unwrap)
    else:
        sampling = Sampling(type(loader.dataset).__name__, "stream", batch_size=loader.batch_size)
    if has_own_iterator(loader):  # it may skip or reorder what the sampler gives
        sampling = replace(sampling, name=type(loader).__name__, kind="opaque", indexed=False, steady=False)
    return replace(sampling, length=length, workers=loader.num_workers)


def _describe_plan(plan: Plan, length: int | None) -> Sampling:
    """Describe a loader of ours, whose ranks end together by themselves."""
    source = plan.source
    facts = source._facts()
    devices = plan.devices()
    sampling = Sampling(
        facts.name,
        "stream",
        ours=True,
        presplit=facts.presplit,
        has_ids=not (facts.presplit or plan.random_access),
        length=length,
        steady=True,
        batch_size=ANY_BATCH_SIZE if facts.own_batches else plan.layout().batch_size,
        place=(devices.start, devices.step),
        turns=len(devices) if plan.context.training else 1,
        repeats=plan.repeats_ids(),
        drops_tail=True,
        mixes_samples=facts.mixes_samples,
    )
    if isinstance(plan, EpochPlan):
        steps = plan.steps_from(0)
        sampling = replace(
            sampling,
            draws=facts.size,
            packed_rows=facts.size if facts.row_length else None,
            padding=steps.repeated,
            drops_tail=steps.dropped > 0 or plan.context.drop_last,
        )
    if isinstance(plan, GroupedTraining):
        leftovers = plan.leftovers()
        sampling = replace(sampling, padding=leftovers.repeated, left_out=leftovers.dropped)
    if facts.indexed:
        return replace(sampling, kind="dataset", indexed=True, size=len(source.dataset), chosen=_chosen_by(source))
    if isinstance(source, OwnLoader):  # only here do a stream's workers take turns with shares of their own
        return replace(
            sampling,
            name=type(source.dataset).__name__,
            workers=0 if source.is_dealt else source.loader.num_workers,
            batch_size=source.loader.batch_size,
        )
    return sampling


def _describe_indexed(loader: DataLoader[Any], unwrap: Unwrap) -> Sampling:
    size = length_of(loader.dataset)
    batches = loader.batch_sampler
    if batches is None:
        sampling = _describe_sampler(loader.sampler, size, unwrap)
    elif runs_as(batches, BatchSampler):
        sampling = _describe_sampler(getattr(batches, "sampler", None), size, unwrap)
    else:
        sampling = _describe_unknown(batches, size)
    return replace(
        sampling,
        indexed=True,
        size=size,
        drops_tail=sampling.drops_tail or bool(getattr(batches, "drop_last", False)),
        batch_size=None if batches is None else loader.batch_size or ANY_BATCH_SIZE,
    )


def _describe_sampler(sampler: Any, size: int | None, unwrap: Unwrap) -> Sampling:
    name = type(sampler).__name__
    if (inner := unwrap(sampler)) is not None:
        sampling = _describe_sampler(inner, size, unwrap)
        sampling = replace(sampling, wrapped=True, split_twice=sampling.place is not None and sampling.place[1] > 1)
        draws = len(inner)
    elif isinstance(sampler, _StridedSampler):
        source = sampler._source
        draws = source.num_samples
        sampling = Sampling(name, steady=True, repeats=source._facts().repeats, draws=draws, chosen=_chosen_by(source))
    elif runs_as(sampler, DistributedSampler):
        draws = len(sampler.dataset)
        sampling = Sampling(name, steady=True, repeats=False, draws=draws, chosen=range(draws))
    else:
        return _describe_undivided(sampler, size)
    padding = max(sampler.total_size - draws, 0)
    return replace(sampling, place=place_of(sampler), padding=padding, drops_tail=sampler.drop_last)


def _describe_undivided(sampler: Any, size: int | None) -> Sampling:
    """Describe a sampler that knows nothing of ranks."""
    chosen: Any = None
    is_list = isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor)
    if is_list or runs_as(sampler, SubsetRandomSampler):
        chosen = as_ids(sampler if is_list else sampler.indices)
        repeats = len(set(chosen)) < len(chosen)
    elif runs_as(sampler, WeightedRandomSampler):
        repeats = sampler.replacement
    elif runs_as(sampler, RandomSampler) or runs_as(sampler, SequentialSampler):
        chosen = range(len(sampler.data_source))
        repeats = getattr(sampler, "replacement", False) or len(sampler) > len(chosen)
    else:
        return _describe_unknown(sampler, size)
    return Sampling(
        type(sampler).__name__,
        steady=True,
        repeats=repeats,
        draws=len(sampler),
        chosen=chosen,
        fixed_order=is_list or isinstance(sampler, SequentialSampler),
    )


def _describe_unknown(sampler: Any, size: int | None) -> Sampling:
    """Describe a sampler or a batch sampler of the user's own."""
    place = place_of(sampler) or place_of(getattr(sampler, "sampler", None))
    sampling = Sampling(type(sampler).__name__, place=place, drops_tail=True)
    if getattr(sampler, "replacement", None) is True:
        return replace(sampling, repeats=True)
    return replace(sampling, draws=size)


def _chosen_by(source: Source) -> range | None:
    return range(len(source.dataset)) if source._facts().covers_dataset else None


def indexed_tasks(loader: object) -> dict[TaskName, Indexable]:
    """Return the map-style datasets of a mixture, by task."""
    tasks = facts.tasks if (facts := facts_of(loader)) else {}
    return {name: source.dataset for name, source in tasks.items() if source._facts().indexed}


def account_of(loader: object) -> Account:
    if not isinstance(loader, PartitionedLoader):
        return Account()
    plan = loader.sampler.plan
    ledger = loader.sampler.ledger
    facts = loader.source._facts()
    counts_batches = facts.unit == "batches" and facts.size is not None  # only their reader knows their samples
    keeps_count = not (plan.random_access or counts_batches or isinstance(loader.source, OwnLoader))
    shares = plan.task_shares() if isinstance(plan, TrainingPlan) else {}
    return Account(
        dropped=ledger.dropped if keeps_count else None,
        unknown_loss=ledger.unknown_loss,
        empty_batches=ledger.empty_batches,
        tasks={name: (shares.get(name), task._facts().size) for name, task in facts.tasks.items()},
    )
