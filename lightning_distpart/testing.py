"""Assertions for your own test suite. They need no pytest and no process group."""

import copy
import itertools
import json
import multiprocessing
import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch

from lightning_distpart.arguments import whole_number
from lightning_distpart.audit.dataset_checks import dataset_difference
from lightning_distpart.audit.observations import Probes
from lightning_distpart.audit.probes import probe
from lightning_distpart.audit.report import listed
from lightning_distpart.audit.reseeding import read_from_seed, reseeded_generators
from lightning_distpart.audit.tally import cross
from lightning_distpart.errors import (
    AuditError,
    DatasetDistributedNondeterministic,
    DatasetLocallyNondeterministic,
    ShardOverlapError,
    UnevenStepsError,
)
from lightning_distpart.graph import Subgraph
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.ids import as_ids
from lightning_distpart.runtime.seeding import generators_preserved
from lightning_distpart.sources.bare import as_source

__all__ = [
    "DatasetDistributedNondeterministic",
    "DatasetLocallyNondeterministic",
    "assert_dataset_compatible_with_megatron",
    "assert_dataset_elements_not_equal",
    "assert_dataset_same_across_processes",
    "assert_dict_tensors_approx_equal",
    "assert_shards_disjoint_and_complete",
    "assert_source_conforms",
]

AssertEqual = Callable[[Any, Any], None]


def assert_dict_tensors_approx_equal(actual: Any, expected: Any) -> None:
    """Assert that two tensors are close, or that two dicts of them have equal keys and close values."""
    if isinstance(actual, Mapping) != isinstance(expected, Mapping):
        raise AssertionError(f"Got a {type(actual).__name__}, but expected a {type(expected).__name__}.")
    if not isinstance(actual, Mapping):
        return _assert_close(actual, expected)
    if actual.keys() != expected.keys():
        raise AssertionError(f"The keys differ: {list(actual)} and {list(expected)}.")
    for key in actual:
        try:
            assert_dict_tensors_approx_equal(actual[key], expected[key])
        except AssertionError as error:
            raise AssertionError(f"At {key!r}: {error}") from None


def assert_dataset_compatible_with_megatron(
    dataset: Any, index: Any = 0, assert_elements_equal: AssertEqual = assert_dict_tensors_approx_equal
) -> None:
    """Assert that ``dataset[index]`` is the same at every read and reseeds no global generator.

    Model-parallel ranks need that, because each reads the sample for itself. The index may be any key.
    """
    if not len(dataset):
        raise AuditError("The dataset is empty.")
    with generators_preserved():
        # The first is copied, or a dataset that reuses one buffer would always agree with itself.
        first, second = _copied(dataset[index]), dataset[index]
        try:
            assert_elements_equal(first, second)
        except AssertionError as error:
            raise DatasetLocallyNondeterministic(
                f"Two reads of dataset[{index!r}] differ. Draw from a private generator seeded by the index.\n{error}"
            ) from error
    read = partial(read_from_seed, lambda: dataset[index], 1)
    if reseeded := reseeded_generators(read(), read(), lambda name: read(vary=name)):
        raise DatasetDistributedNondeterministic(
            f"Reading dataset[{index!r}] reseeds the global generator of {listed(reseeded)}. Use a private generator."
        )


def assert_dataset_elements_not_equal(
    dataset: Any,
    index_a: Any = 0,
    index_b: Any = 1,
    assert_elements_equal: AssertEqual = assert_dict_tensors_approx_equal,
) -> None:
    """Assert that two indices each pass `assert_dataset_compatible_with_megatron`, and give different samples."""
    for index in (index_a, index_b):
        assert_dataset_compatible_with_megatron(dataset, index, assert_elements_equal)
    first, second = _copied(dataset[index_a]), dataset[index_b]
    try:
        assert_elements_equal(first, second)
    except AssertionError:
        return
    raise AuditError(f"dataset[{index_a!r}] and dataset[{index_b!r}] are equal.")


def assert_dataset_same_across_processes(
    make_dataset: Callable[[], Any], *, world_size: int = 2, indices: Sequence[Any] | None = None
) -> None:
    """Build the dataset in fresh processes, each with its own rank and hash seed, and assert that they read the same.

    ``make_dataset`` must be importable, such as a class or a function at the top of a module. ``indices`` default to a
    few that are spread over the dataset. Reads are seeded, so ordinary augmentation passes.
    """
    if not callable(make_dataset):
        raise TypeError(
            f"make_dataset must be a function that builds the dataset, not a {type(make_dataset).__name__}."
        )
    with ExitStack() as stack:
        pending = []
        for rank in range(whole_number("world_size", world_size, minimum=2)):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "PYTHONHASHSEED": rank + 1}
            with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}):
                pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                pending.append(pool.submit(_build_and_probe, make_dataset, indices))
        ranks = [future.result() for future in pending]
    for probes in ranks:
        if probes.failure:
            raise AuditError(f"The dataset cannot be compared: {probes.failure}.")
        for path, index in probes.unstable.items():
            raise DatasetLocallyNondeterministic(
                f"dataset[{index!r}]{path} differs between two reads from the same seeds. Seed it from sample_seed()."
            )
    if difference := dataset_difference(ranks):
        raise DatasetDistributedNondeterministic(
            f"The dataset is not the same in each process: {difference}. Seed every split, sort file lists and sets, "
            "and keep the rank and hash() out of seeds."
        )


def assert_shards_disjoint_and_complete(
    make_sampler: Callable[[int, int], Iterable[Any]], size: int, *, world_size: int, padding: int = 0, dropped: int = 0
) -> None:
    """Assert that ``make_sampler(rank, world_size)`` gives each index below ``size`` to one rank, in equal steps.

    It may be a sampler or a batch sampler. ``padding`` repeats and ``dropped`` missing indices are let through.
    """
    ranks = range(whole_number("world_size", world_size, minimum=1))
    steps = [[as_ids(step) for step in make_sampler(rank, world_size)] for rank in ranks]
    shards = [Counter(itertools.chain(*shard)) for shard in steps]
    crossing, seen = cross(shards), set().union(*shards)
    if (repeats := crossing.excess + crossing.within) > padding:
        where = (
            f"such as {crossing.examples} on ranks {listed(crossing.holders)}" if crossing.excess else "inside ranks"
        )
        raise ShardOverlapError(f"The shards hold {repeats} repeats, {where}; padding={padding} are allowed.")
    if strays := [index for index in seen if index not in range(size)]:
        raise AuditError(f"The shards hold {strays[:3]}, which are not indices below {size}.")
    if size - len(seen) > dropped:
        missing = list(itertools.islice((index for index in range(size) if index not in seen), 3))
        raise AuditError(f"No rank has {size - len(seen)} indices, such as {missing}; dropped={dropped} are allowed.")
    if len(counts := {len(shard) for shard in steps}) > 1:
        raise UnevenStepsError(f"The ranks take from {min(counts)} to {max(counts)} steps.")


def assert_source_conforms(
    make_source: Callable[[], Any], *, global_batch_size: int = 12, world_sizes: Sequence[int] = (2, 3), seed: int = 0
) -> None:
    """Assert the guarantees on a source or dataset of yours: equal steps, the same batches on any layout, exact resume.

    It restores at every step, so give it a few batches' worth of data. ``make_source`` returns a new one at each call.
    """

    logged: set[str] = set()

    def loaders(world_size: int, workers: int = 0) -> list[PartitionedLoader]:
        options: dict[str, Any] = {"global_batch_size": global_batch_size, "world_size": world_size, "seed": seed}
        made = [
            PartitionedLoader(
                as_source(make_source())._without_collate_fns(),
                rank=rank,
                num_workers=workers,
                collate_fn=_digests,
                **options,
            )
            for rank in range(world_size)
        ]
        for loader in made:
            loader.sampler.ledger.share_lines(logged)
        return made

    facts = as_source(make_source())._facts()
    if facts.own_share:
        raise TypeError("Shards, presplit streams and Scattered need real ranks. Fit them under PartitionAudit.")
    same_on_any_layout = facts.slices_global_batches and not facts.own_device_batch_size
    for world_size in world_sizes:
        reference = loaders(1 if same_on_any_layout else world_size)
        expected = [_global_batches(reference) for _ in range(3)]
        for workers in (0, 2) if world_size == world_sizes[0] else (0,):
            ranks = loaders(world_size, workers)
            for epoch in range(2):
                _require(
                    _global_batches(ranks), expected[epoch], f"Epoch {epoch} on {world_size} ranks, {workers} workers"
                )
        ranks = loaders(world_size)
        _global_batches(ranks)
        _require(_global_batches(pickle.loads(pickle.dumps(ranks))), expected[1], "A pickled loader's next epoch")
        stopped = loaders(world_sizes[0] if same_on_any_layout else world_size)
        _global_batches(stopped)
        passes = [iter(loader) for loader in stopped]
        for step in range(len(expected[1]) + 1):
            if any(loader.state_dict() != stopped[0].state_dict() for loader in stopped):
                raise AuditError(f"After step {step} the ranks' states differ.")
            for loader in (resumed := loaders(world_size)):
                loader.load_state_dict(json.loads(json.dumps(stopped[0].state_dict())))
            _require(_global_batches(resumed, whole=False), expected[1][step:], f"An epoch resumed after step {step}")
            _require(_global_batches(resumed), expected[2], f"The epoch after one resumed after step {step}")
            for batches in passes:
                next(batches, None)


def _assert_close(actual: Any, expected: Any) -> None:
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except TypeError:  # not numbers
        if fingerprint(actual) != fingerprint(expected):
            raise AssertionError(f"{actual!r} differs from {expected!r}.") from None


def _copied(sample: Any) -> Any:
    try:
        return copy.deepcopy(sample)
    except Exception:
        return sample


def _build_and_probe(make_dataset: Callable[[], Any], indices: Sequence[Any] | None) -> Probes:
    return probe(make_dataset(), indices=indices)


def _digests(samples: Any) -> list[bytes]:
    if isinstance(samples, Subgraph):  # a seed, with what it drew
        sources, targets = samples.edge_index
        return [fingerprint([seed, samples.n_id[sources[targets == row]]]) for row, seed in enumerate(samples.seeds)]
    return [fingerprint(sample) for sample in samples]


def _samples_in(batch: Any) -> list[Any]:
    if not isinstance(batch, Mapping):
        return batch  # type: ignore[no-any-return]
    tasks = batch["task"] if isinstance(batch["task"], list) else itertools.repeat(batch["task"])
    return list(zip(tasks, batch["batch"], strict=False))


def _global_batches(ranks: list[PartitionedLoader], *, whole: bool = True) -> list[Any]:
    shards = [[_samples_in(batch) for batch in loader] for loader in ranks]
    counts = {len(shard) for shard in shards}
    if len(counts) > 1:
        raise UnevenStepsError(f"The ranks take from {min(counts)} to {max(counts)} steps.")
    if whole and ranks[0].sampler.plan.length() not in (None, *counts):
        raise AuditError(f"The loader's length is {len(ranks[0])}, but it delivers {len(shards[0])} batches.")
    return [list(itertools.chain(*step)) for step in zip(*shards, strict=True)]


def _require(actual: list[Any], expected: list[Any], subject: str) -> None:
    for step, (ours, theirs) in enumerate(itertools.zip_longest(actual, expected)):
        if ours != theirs:
            raise AuditError(
                f"{subject} differs from an unbroken run without workers, at its step {step}. Each sample must depend "
                "on nothing but its index, the epoch, the global generators and sample_seed()."
            )
