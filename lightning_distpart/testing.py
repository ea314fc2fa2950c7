"""Assertions for your own test suite. They need no pytest and no process group.

Most use the audit's probes and comparisons, on ranks that are played in one process.
"""

import copy
import itertools
import json
import multiprocessing
import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch

from lightning_distpart.arguments import whole_number
from lightning_distpart.audit.checks.datasets import dataset_difference
from lightning_distpart.audit.observe.probes import probe
from lightning_distpart.audit.observe.records import Probes
from lightning_distpart.audit.observe.reseeding import read_from_seed, reseeded_generators
from lightning_distpart.audit.results import listed
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.data.ids import as_ids
from lightning_distpart.errors import (
    AuditError,
    DatasetDistributedNondeterministic,
    DatasetLocallyNondeterministic,
    ShardOverlapError,
    UnevenStepsError,
)
from lightning_distpart.graph import Subgraph
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.previewing.simulation import samples_in
from lightning_distpart.seeding.generators import generators_preserved
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.multitask.source import MultiTask, without_collate_fns
from lightning_distpart.trainer.virtual.comparison import assert_same_run

__all__ = [
    "DatasetDistributedNondeterministic",
    "DatasetLocallyNondeterministic",
    "assert_dataset_compatible_with_megatron",
    "assert_dataset_elements_not_equal",
    "assert_dataset_same_across_processes",
    "assert_dict_tensors_approx_equal",
    "assert_same_run",
    "assert_shards_disjoint_and_complete",
    "assert_source_conforms",
]

AssertEqual = Callable[[Any, Any], None]


def assert_dict_tensors_approx_equal(actual: Any, expected: Any) -> None:
    """Assert that two tensors are close, or that two dicts of them have equal keys and close values.

    It uses the tolerances of ``torch.testing.assert_close``, and NaN equals NaN. Dicts may be nested. Values that are
    not numbers, such as strings, must be equal.

    Args:
        actual: A tensor, array or number, or a dict of them.
        expected: What it should be close to.

    Raises:
        AssertionError: If they differ. The message names the key.

    Examples:
        >>> import torch
        >>> from lightning_distpart.testing import assert_dict_tensors_approx_equal
        >>> assert_dict_tensors_approx_equal({"x": torch.ones(2)}, {"x": torch.ones(2) + 1e-6})
        >>> assert_dict_tensors_approx_equal({"x": torch.ones(2)}, {"y": torch.ones(2)})
        Traceback (most recent call last):
        AssertionError: The keys differ: ['x'] and ['y'].
    """
    if not (isinstance(actual, Mapping) and isinstance(expected, Mapping)):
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

    Model-parallel ranks need that, because each reads the sample for itself. The reads are not seeded, so augmentation
    from the global generators fails this check.

    Args:
        dataset: A map-style dataset.
        index: The index to read. It may be any key.
        assert_elements_equal: A function of two samples that raises an ``AssertionError`` if they differ.

    Raises:
        DatasetLocallyNondeterministic: If two reads differ.
        DatasetDistributedNondeterministic: If a read reseeds a global generator.
        AuditError: If the dataset is empty.

    Examples:
        >>> import torch
        >>> from lightning_distpart.testing import assert_dataset_compatible_with_megatron
        >>> assert_dataset_compatible_with_megatron(torch.ones(4, 8))
        >>> class Augmented(list):
        ...     def __getitem__(self, index):
        ...         return super().__getitem__(index) + torch.randn(8)
        >>> assert_dataset_compatible_with_megatron(Augmented([1.0, 2.0]))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.DatasetLocallyNondeterministic: Two reads of dataset[0] differ. ...
    """
    if not len(dataset):
        raise AuditError("The dataset is empty.")
    with generators_preserved():
        if error := _difference(dataset, index, index, assert_elements_equal):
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
    """Assert that two indices each pass `assert_dataset_compatible_with_megatron`, and give different samples.

    It catches a dataset that ignores its index, or that seeds every sample alike.

    Args:
        dataset: A map-style dataset.
        index_a: The first index. It may be any key.
        index_b: The second index.
        assert_elements_equal: A function of two samples that raises an ``AssertionError`` if they differ.

    Raises:
        DatasetLocallyNondeterministic: If two reads of one index differ.
        DatasetDistributedNondeterministic: If a read reseeds a global generator.
        AuditError: If the two samples are equal, or the dataset is empty.

    Examples:
        >>> from lightning_distpart.testing import assert_dataset_elements_not_equal
        >>> assert_dataset_elements_not_equal([5, 6, 5])
        >>> assert_dataset_elements_not_equal([5, 6, 5], index_a=0, index_b=2)
        Traceback (most recent call last):
        lightning_distpart.errors.AuditError: dataset[0] and dataset[2] are equal.
    """
    for index in (index_a, index_b):
        assert_dataset_compatible_with_megatron(dataset, index, assert_elements_equal)
    if not _difference(dataset, index_a, index_b, assert_elements_equal):
        raise AuditError(f"dataset[{index_a!r}] and dataset[{index_b!r}] are equal.")


def assert_dataset_same_across_processes(
    make_dataset: Callable[[], Any], *, world_size: int = 2, indices: Sequence[Any] | None = None
) -> None:
    """Assert that a dataset is the same when each rank builds it for itself.

    It builds the dataset in fresh processes, each with its own rank and hash seed, and compares what they read. That
    catches splits without a seed, and orders that come from a set or from ``hash()``. Reads are seeded, so ordinary
    augmentation passes. Starting the processes takes some seconds.

    Args:
        make_dataset: A function without arguments that builds the dataset. It must be importable, such as a class or a
            function at the top of a module.
        world_size: The number of processes, 2 or more.
        indices: The indices to compare. The default is a few that are spread over the dataset.

    Raises:
        DatasetDistributedNondeterministic: If the dataset differs between the processes.
        DatasetLocallyNondeterministic: If two reads of one index differ, although they have the same seeds.
        AuditError: If the dataset cannot be compared.
        TypeError: If ``make_dataset`` is not a function.
        ValueError: If ``world_size`` is below 2.

    Examples:
        The order of a set of strings differs from process to process, so sort it:

        >>> from functools import partial
        >>> from lightning_distpart.testing import assert_dataset_same_across_processes
        >>> make_dataset = partial(sorted, {"a.jpg", "b.jpg", "c.jpg"})
        >>> make_dataset()
        ['a.jpg', 'b.jpg', 'c.jpg']
        >>> assert_dataset_same_across_processes(make_dataset)  # doctest: +SKIP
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
    """Assert that a sampler gives each index to exactly one rank, and all ranks the same number of steps.

    Use it to test a distributed sampler or batch sampler of your own, in one process.

    Args:
        make_sampler: A function of ``rank`` and ``world_size`` that returns that rank's sampler or batch sampler.
        size: The dataset's length. Every index below it must be given out.
        world_size: The number of ranks.
        padding: How many repeated indices are allowed, over all ranks.
        dropped: How many missing indices are allowed.

    Raises:
        ShardOverlapError: If more than ``padding`` indices are repeated.
        UnevenStepsError: If the ranks' samplers yield different numbers of indices or batches.
        AuditError: If more than ``dropped`` indices are missing, or one is out of range.

    Examples:
        >>> from torch.utils.data import DistributedSampler
        >>> from lightning_distpart.testing import assert_shards_disjoint_and_complete
        >>> def make_sampler(rank, world_size):
        ...     return DistributedSampler(range(10), world_size, rank)
        >>> assert_shards_disjoint_and_complete(make_sampler, 10, world_size=4, padding=2)
        >>> assert_shards_disjoint_and_complete(make_sampler, 10, world_size=4)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.ShardOverlapError: The shards hold 2 repeats, ...
    """
    ranks = range(whole_number("world_size", world_size, minimum=1))
    steps = [[as_ids(step) for step in make_sampler(rank, world_size)] for rank in ranks]
    given = Counter(index for shard in steps for step in shard for index in step)
    if (repeats := given.total() - len(given)) > padding:
        example, _ = given.most_common(1)[0]
        raise ShardOverlapError(f"The shards hold {repeats} repeats, such as {example}; padding={padding} are allowed.")
    wanted = set(range(size))
    if strays := list(given.keys() - wanted):
        raise AuditError(f"The shards hold {strays[:3]}, which are not indices below {size}.")
    if len(missing := sorted(wanted - given.keys())) > dropped:
        raise AuditError(f"No rank has {len(missing)} indices, such as {missing[:3]}; dropped={dropped} are allowed.")
    _require_equal_steps(steps)


def assert_source_conforms(
    make_source: Callable[[], Any], *, global_batch_size: int = 12, world_sizes: Sequence[int] = (2, 3), seed: int = 0
) -> None:
    """Assert that a source or dataset of yours gives equal steps, the same batches on any layout, and exact resume.

    It plays all the ranks in this process, and also reads with 2 workers. Batches are compared between numbers of ranks
    only where the source promises the same ones. It resumes after every batch, so give it only a few batches' worth of
    data.

    Args:
        make_source: A function without arguments that returns a new source or dataset at each call.
        global_batch_size: The samples in the batches of all ranks together. Each of ``world_sizes`` must divide it.
        world_sizes: The numbers of ranks to try.
        seed: The loaders' seed.

    Raises:
        AuditError: If the batches differ from those of an unbroken run without workers, the ranks' saved states differ,
            or the loader's length is wrong.
        UnevenStepsError: If the ranks get different numbers of batches.
        TypeError: For shards, a presplit stream or `Scattered`, which need real ranks. Fit those under
            `PartitionAudit`.
        ValueError: If a number of ranks does not divide ``global_batch_size``, or the data is too small for one global
            batch.

    Examples:
        It returns quietly if all is well:

        >>> from lightning_distpart import Balanced
        >>> from lightning_distpart.testing import assert_source_conforms
        >>> assert_source_conforms(lambda: Balanced(range(24), [0] * 20 + [1] * 4), world_sizes=[2])
    """
    if len(world_sizes) == 0:
        raise ValueError("world_sizes is empty, so nothing would be checked. Give device counts, such as (2, 3).")
    source = as_source(make_source())
    facts = source._facts()
    if facts.own_share:
        raise TypeError("Shards, presplit streams and Scattered need real ranks. Fit them under PartitionAudit.")
    same_on_any_layout = facts.slices_global_batches
    if isinstance(source, MultiTask) and any(task.batch_size for task in source._leaves.values()):
        same_on_any_layout = False  # that batch size is each device's
    logged: set[str] = set()

    def loaders(world_size: int, workers: int = 0) -> list[PartitionedLoader]:
        made = []
        for rank in range(world_size):
            loader = PartitionedLoader(
                without_collate_fns(as_source(make_source())),
                rank=rank,
                world_size=world_size,
                global_batch_size=None if facts.max_tokens else global_batch_size,
                seed=seed,
                num_workers=workers,
                collate_fn=_digests,
            )
            loader.sampler.ledger.share_lines(logged)
            made.append(loader)
        return made

    for world_size in world_sizes:
        reference = loaders(1 if same_on_any_layout else world_size)
        expected = [_global_batches(reference) for _ in range(3)]
        for workers in (0, 2) if world_size == world_sizes[0] else (0,):
            ranks = loaders(world_size, workers)
            for epoch in range(2):
                _require(ranks, expected[epoch], f"Epoch {epoch} on {world_size} ranks, {workers} workers")
        ranks = loaders(world_size)
        _global_batches(ranks)
        _require(pickle.loads(pickle.dumps(ranks)), expected[1], "A pickled loader's next epoch")
        stopped = loaders(world_sizes[0] if same_on_any_layout else world_size)
        _global_batches(stopped)
        passes = [iter(loader) for loader in stopped]
        for step in range(len(expected[1]) + 1):
            state = stopped[0].state_dict()
            if any(loader.state_dict() != state for loader in stopped):
                raise AuditError(f"After step {step} the ranks' states differ.")
            resumed = loaders(world_size)
            for loader in resumed:
                loader.load_state_dict(json.loads(json.dumps(state)))
            _require(resumed, expected[1][step:], f"An epoch resumed after step {step}", whole=False)
            _require(resumed, expected[2], f"The epoch after one resumed after step {step}")
            for batches in passes:
                next(batches, None)


def _assert_close(actual: Any, expected: Any) -> None:
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except TypeError:  # not numbers
        if fingerprint(actual) != fingerprint(expected):
            raise AssertionError(f"{actual!r} differs from {expected!r}.") from None


def _difference(dataset: Any, index_a: Any, index_b: Any, assert_equal: AssertEqual) -> AssertionError | None:
    """Read two samples, and return what ``assert_equal`` raises for them."""
    first = dataset[index_a]
    with suppress(Exception):  # without a copy, a dataset that reuses one buffer would always agree with itself
        first = copy.deepcopy(first)
    second = dataset[index_b]
    try:
        assert_equal(first, second)
    except AssertionError as error:
        return error
    return None


def _build_and_probe(make_dataset: Callable[[], Any], indices: Sequence[Any] | None) -> Probes:
    return probe(make_dataset(), indices=indices)


def _digests(samples: Any) -> list[bytes]:
    if isinstance(samples, Subgraph):  # a seed, with what it drew
        sources, targets = samples.edge_index
        return [fingerprint([seed, samples.n_id[sources[targets == row]]]) for row, seed in enumerate(samples.seeds)]
    return [fingerprint(sample) for sample in samples]


def _require_equal_steps(ranks: list[list[Any]]) -> None:
    counts = set(map(len, ranks))
    if len(counts) > 1:
        raise UnevenStepsError(f"The ranks take from {min(counts)} to {max(counts)} steps.")


def _global_batches(ranks: list[PartitionedLoader], *, whole: bool = True) -> list[Any]:
    """Read the rest of an epoch on all ranks. With ``whole``, that must be as long as the loaders say."""
    shards = [list(map(samples_in, loader)) for loader in ranks]
    _require_equal_steps(shards)
    length = ranks[0].sampler.plan.length()
    if whole and length not in (None, len(shards[0])):
        raise AuditError(f"The loader's length is {length}, but it delivers {len(shards[0])} batches.")
    return [list(itertools.chain(*step)) for step in zip(*shards, strict=True)]


def _require(ranks: list[PartitionedLoader], expected: list[Any], subject: str, *, whole: bool = True) -> None:
    for step, (ours, theirs) in enumerate(itertools.zip_longest(_global_batches(ranks, whole=whole), expected)):
        if ours != theirs:
            raise AuditError(
                f"{subject} differs from an unbroken run without workers, at its step {step}. Each sample must depend "
                "on nothing but its index, the epoch, the global generators and sample_seed()."
            )
