"""The checks of a pass: ``steps``, ``peers``, ``coverage``, ``padding``, ``reshuffle`` and ``tasks``.

Also the counts that go with them, and the search for a slow rank. ``overlap`` has a module of its own.
"""

import math
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain, pairwise
from statistics import median_low

from lightning_distpart.audit.checks.overlap import is_distinctive, padding_allowance
from lightning_distpart.audit.idsets import IdComparison
from lightning_distpart.audit.observe.records import Account, Identification, Shard
from lightning_distpart.audit.results import (
    ONE_RANK,
    PASSED,
    TaskCounts,
    Verdict,
    failed,
    for_example,
    listed,
    not_applicable,
    not_checked,
    warning,
)
from lightning_distpart.data.fingerprint import differing_fields

_TIMES_LONGER = 2
_SECONDS_LONGER = 0.01


def uneven_steps(loader: str, how: str) -> Verdict:
    return failed(
        f"The ranks would take different numbers of steps from the {loader} loader: {how}.\nThe longer would wait for "
        "ever. Their shares differ in size, or are cut into batches differently.\nGive the whole dataset to a "
        "PartitionedDataModule. Or give every rank a batch, and in training lower limit_train_batches to the shortest "
        "rank's number."
    )


def check_lengths(loader: str, lengths: Sequence[float]) -> Verdict:
    """Compare the ranks' numbers of batches, which are infinite where a loader has no length."""
    if min(lengths) == max(lengths):
        return PASSED
    extremes = (
        f"{'an unknown number' if math.isinf(count) else count} on rank {lengths.index(count)}"
        for count in (min(lengths), max(lengths))
    )
    return uneven_steps(loader, listed(extremes))


def check_peers(loader: str, ranks: Sequence[Shard]) -> Verdict:
    first_peers: dict[int, Shard] = {}
    for own in ranks:
        first = first_peers.setdefault(own.data_rank, own)
        if difference := _difference(first, own):
            return failed(
                f"Ranks {first.rank} and {own.rank} work on one batch together, but the {loader} loader gave them "
                f"{difference}.\n"
                "The data is split by the global rank, or shuffled or augmented from seeds that differ between them.\n"
                "Split and seed by the data-parallel rank in trainer.distributed_sampler_kwargs. A "
                "PartitionedDataModule does that for all draws from the global generators or sample_seed()."
            )
    if len(first_peers) == len(ranks):
        return not_applicable("no ranks share a batch")
    return PASSED if any(ranks[0].fields.values()) else not_checked("the batches hold nothing to compare")


def _difference(first: Shard, other: Shard) -> str | None:
    for step, fields in first.fields.items():
        if paths := differing_fields(fields, other.fields.get(step, fields)):
            return f"different values of batch{paths[0]} at step {step}"
    if (first.order == other.order and first.steps == other.steps) or first.lost or other.lost:
        return None
    return f"different samples by step {first.steps}"


def count_dropped(shards: Sequence[Shard], identification: Identification, ids: IdComparison | None) -> int | None:
    """Return how many samples of a whole pass no rank saw, if that can be known."""
    if identification == "contents" or (ids and ids.scale > 1):
        return None
    missing = 0
    for shard in shards:
        draws = shard.sampling.draws
        if draws is None or shard.lost or not shard.complete:
            return None
        missing += max(draws - shard.first_pass, 0)
    if identification != "indices" or ids is None:  # each rank has draws of its own to cover
        return missing
    sampling = shards[0].sampling
    repeats_by_design = ids.within if sampling.repeats is None else sampling.repeats
    covered = sum(shard.first_pass for shard in shards) if repeats_by_design else ids.union
    return max((sampling.draws or 0) - covered, 0)


def check_coverage(loader: str, shards: Sequence[Shard], dropped: int | None, *, training: bool) -> Verdict:
    sampling = shards[0].sampling
    if dropped is None:
        return not_checked("it takes a pass that is not limited or resumed, over a map-style dataset or a Stream")
    global_batch = sum(shard.sampling.turns for shard in shards) * max(shard.largest_batch for shard in shards)
    if dropped <= sampling.left_out or (training and sampling.drops_tail and dropped < global_batch):
        return PASSED
    # Data that is sharded twice loses all but one part in len(shards).
    lost_if_split_twice = (sampling.size or 0) * (1 - 1 / len(shards))
    split_twice = sampling.wrapped and (sampling.split_twice or abs(lost_if_split_twice - dropped) <= global_batch)
    if sampling.indexed and sampling.repeats is None and not split_twice:
        return not_checked(f"{sampling.name} may mean to leave samples out")
    return warning(
        f"No rank saw {dropped} samples of the {loader} loader. If {sampling.name} splits by rank and Lightning splits "
        "each share again, the data is sharded twice: set Trainer(use_distributed_sampler=False). Otherwise look for "
        "drop_last=True in evaluation, or a Stream with on_exhausted='stop'."
    )


def check_padding(loader: str, shards: Sequence[Shard], ids: IdComparison | None) -> Verdict:
    first, *others = shards
    if not others:
        return ONE_RANK
    if ids is None or ids.scale > 1:
        return not_checked(first.lost or "the samples are too many, or have no ids; pass PartitionAudit(sample_id=...)")
    if first.sampling.repeats:
        return not_applicable("the sampler repeats samples by design")
    if ids.excess > padding_allowance(shards, ids):
        return not_checked("the repeats are more than padding")
    if not ids.excess:
        return PASSED
    return warning(
        f"The {loader} loader is padded: {ids.excess} of its samples are counted twice{for_example(ids.examples)}, so "
        "its metrics depend on the device count. To score each sample once, give the whole dataset to a "
        "PartitionedDataModule, or evaluate on one device."
    )


def check_reshuffle(loader: str, shards: Sequence[Shard], before: Sequence[Shard] | None) -> Verdict:
    if shards[0].settings.overfits:
        return not_applicable("overfit_batches repeats the batches")
    if before is None:
        return not_checked("there is no earlier epoch; it takes two")
    runs = []
    for now, then in zip(shards, before, strict=True):
        pairs = list(zip(chain(*now.head), chain(*then.head), strict=False))
        if any(new != old for new, old in pairs):
            return PASSED
        runs.append([new for new, _ in pairs])
    sampling = shards[0].sampling
    if not sampling.indexed:
        return not_checked("the stream repeats its order, as it does if it is not shuffled")
    if sampling.fixed_order or all(map(_in_order, runs)):
        return not_applicable("the data is not shuffled")
    if not is_distinctive(list(chain(*runs))):
        return not_checked("too few samples to tell")
    return warning(
        f"The {loader} loader begins each epoch with the same shuffle. {sampling.name} is not told the epoch, or "
        "reseeds itself. Its order must depend on the epoch, which Lightning passes only to the set_epoch of the "
        "loader's sampler or batch_sampler.sampler."
    )


def _in_order(run: list[Hashable]) -> bool:
    """Whether indices rise, apart from one fall where padding wraps round."""
    numbers = [index for index in run if isinstance(index, int)]
    return sum(after < before for before, after in pairwise(numbers)) <= 1


def count_tasks(shards: Sequence[Shard], account: Account) -> list[TaskCounts]:
    """Count what the batches' ``"task"`` field has shown. Without such a field there is nothing."""
    steps: Counter[Hashable] = Counter()
    samples: Counter[Hashable] = Counter()
    for shard in shards:
        steps += shard.task_steps
        samples += shard.task_samples
    drawn = samples if any(shard.mixes_tasks for shard in shards) else steps
    if not drawn:
        return []
    rows = []
    for task in {**account.tasks, **drawn}:
        wanted, size = account.tasks.get(task, (None, None))
        passes = samples[task] / size if size else None
        rows.append(TaskCounts(task, wanted, actual=drawn[task] / drawn.total(), samples=samples[task], passes=passes))
    return rows


def check_same_task(loader: str, shards: Sequence[Shard]) -> Verdict:
    first, *others = shards
    if not others:
        return ONE_RANK
    if any(shard.mixes_tasks for shard in shards):
        return not_applicable("tasks share a batch")
    for other in others:
        if first.steps == other.steps and first.task_order != other.task_order:
            return warning(
                f"Ranks 0 and {other.rank} are on different tasks in the {loader} loader. Values that are logged for "
                "each task with sync_dist=True are then mixed up between tasks. Choose the task from one seed on all "
                "ranks, or use MultiTask."
            )
    if any(first.steps != other.steps for other in others):
        return not_checked("the ranks took different numbers of steps")
    return PASSED


def slow_ranks(waits: Sequence[Sequence[float]]) -> tuple[int, ...]:
    """Return the ranks that wait much longer than the median rank in every quarter of the pass, not just once."""
    if not all(waits):
        return ()
    usual = map(median_low, zip(*waits, strict=True))
    limits = [max(seconds * _TIMES_LONGER, seconds + _SECONDS_LONGER) for seconds in usual]
    return tuple(rank for rank, own in enumerate(waits) if all(map(operator.gt, own, limits)))


def slow_rank_note(loader: str, rank: int) -> str:
    return (
        f"Rank {rank} is consistently slow: all through a pass over the {loader} loader, its wait for data is over "
        "twice the median rank's. Look at that machine's storage and CPU load, or add workers."
    )
