"""The ``overlap`` check: whether ranks or workers were given the same samples.

Repeats are no fault in themselves. Padding, draws with replacement and duplicates in the data all give some, so the
check fails only on what those cannot explain.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain

from lightning_distpart.audit.idsets import IdComparison, cross
from lightning_distpart.audit.observe.records import Identification, Sampling, Shard
from lightning_distpart.audit.results import (
    ONE_RANK,
    PASSED,
    Verdict,
    failed,
    for_example,
    listed,
    not_checked,
    warning,
)

_MIN_EVIDENCE = 8
_TOO_UNLIKELY = 12.0  # a chance of exp(-12), about 1 in 160,000
_MOSTLY_DISTINCT = 0.75

Run = tuple[Hashable, ...]


def check_overlap(
    loader: str, shards: Sequence[Shard], identification: Identification, ids: IdComparison | None, *, training: bool
) -> Verdict:
    first, *others = shards
    verdict = _overlap(loader, shards, identification, ids)
    if verdict.status == "passed" and _same_contents(shards):
        return warning(
            f"The {loader} loader gave the ranks different indices, but mostly the same samples. The dataset seems to "
            "ignore the index. Give each rank its own share of the data, or its own seed."
        )
    if verdict.status != "failed":
        return verdict
    may_be_whole = others and first.settings.leaves_whole and not (training or first.sampling.place)
    if may_be_whole and all(other.head == first.head for other in others):
        return warning(
            f"Every rank evaluates all of the {loader} loader. Means come out right, but the work is repeated, and so "
            "are sums and counts that are synced."
        )
    # No sampler can split a queue, and each rank may be meant to draw from all the data.
    return warning(verdict.detail) if first.sampling.kind == "queue" else verdict


def _overlap(loader: str, shards: Sequence[Shard], identification: Identification, ids: IdComparison | None) -> Verdict:
    first, *others = shards
    sampling = first.sampling
    workers = 1 if sampling.indexed else sampling.workers or 1  # that each read by themselves

    def fault(ranks: list[int], what: str) -> Verdict:
        """``ranks`` has an entry for each reader, so a rank is there twice if its workers overlap."""
        distinct = sorted(set(ranks))
        who = "Ranks" if distinct == ranks else "Workers of rank"
        where = f"in steps 0-{first.steps - 1} of the {loader} loader"
        return failed(f"{who} {listed(distinct)} drew {what} {where}.\n{_cause_and_remedy(sampling)}")

    for shard in shards:
        if shard.lost:
            return not_checked(shard.lost)
    if not others and workers == 1:
        return ONE_RANK
    by_contents = identification == "contents"
    for run, ranks in _first_runs(shards, workers).items():
        # Equal contents prove nothing in a stream whose own rows repeat.
        own_repeats = by_contents and len(set(run)) < _MOSTLY_DISTINCT * len(run)
        if ranks[1:] and identification != "own indices" and not own_repeats and is_distinctive(run):
            return fault(ranks, "the same samples" + ("" if by_contents else for_example(run)))
    if ids is None:
        if ranks := _same_contents(shards):
            return fault(ranks, "mostly the same samples, judging by their contents,")
        return not_checked(
            "the batches show no gross overlap; to find a partial one, or one of augmented samples, pass "
            "PartitionAudit(sample_id=...)"
        )
    workers_may_repeat = workers > 1 and ids.within
    if workers_may_repeat and _each_worker_reads_all(shards, ids, workers):
        return fault([first.rank] * workers, "the same samples")
    if others and sampling.repeats:
        return Verdict("passed", "the sampler repeats samples by design, and the ranks' draws differ")
    repeats = ids.excess * ids.scale
    if not others or repeats <= padding_allowance(shards, ids):
        if workers_may_repeat:
            return not_checked("samples repeat inside ranks, which may be the workers' doing")
        return PASSED
    if not _rules_out_replacement(sampling, ids):
        return not_checked("samples repeat across ranks as they would in draws with replacement")
    about = "about " if ids.scale > 1 else ""
    ranks = [shards[holder].rank for holder in ids.holders]
    return fault(ranks, f"the same samples, with {about}{repeats} repeats{for_example(ids.examples)},")


def _cause_and_remedy(sampling: Sampling) -> str:
    if sampling.kind == "queue":
        return (
            "The dataset ignores the index, so no sampler can split it. Fill each rank's queue from its own share of "
            "the data, or from its own seed."
        )
    if sampling.presplit:
        return (
            "The stream is taken as already split, by presplit=True or by the Strategy. Make it keep its own share, by "
            "rank and get_worker_info(). Or leave presplit=True out and shuffle with the global generators, or with "
            "one seed on all ranks, so that it is split for you."
        )
    if sampling.ours:
        return (
            "The loader gives each draw to one rank, so the data itself holds these samples several times. Remove the "
            'duplicates, or accept them with PartitionAudit(skip=("overlap",)).'
        )
    if not sampling.indexed:
        return (
            f"Lightning does not split an iterable such as {sampling.name}. Make it keep its own share, by "
            "trainer.global_rank and get_worker_info(). A DataLoader's stream that is the same on all ranks is also "
            "split by Trainer(strategy='ddp_partitioned'), or 'ddp_partitioned_notebook' in a notebook."
        )
    return (
        f"With {sampling.name}, the ranks do not take different parts of one order: nothing splits the data by the "
        "global rank, each rank shuffles with its own seed, or their datasets have samples in common. Give the whole "
        "dataset to a PartitionedDataModule. If the model itself takes its rank's part of each batch, all is well: "
        'pass PartitionAudit(skip=("overlap",)).'
    )


def padding_allowance(shards: Sequence[Shard], ids: IdComparison) -> int:
    """Return how many repeats it may take to give all ranks equal shares."""
    first = shards[0]
    sampling = first.sampling
    if sampling.padding is not None:
        return sampling.padding
    fills_batches = sampling.repeats is None and ids.union == sampling.size and first.steps > 2
    return sum(shard.sampling.turns for shard in shards) * (first.largest_batch if fills_batches else 1) - 1


def is_distinctive(run: Sequence[Hashable]) -> bool:
    """Whether two independent runs would all but never both be this one."""
    counts = Counter(run)
    information = -sum(count * math.log(count / len(run)) for count in counts.values())
    return information >= 2 * _TOO_UNLIKELY or len(counts) == len(run) >= _MIN_EVIDENCE


def _each_worker_reads_all(shards: Sequence[Shard], ids: IdComparison, workers: int) -> bool:
    once_from_each = all(shard.complete for shard in shards) and ids.copies == workers and ids.union >= _MIN_EVIDENCE
    return once_from_each or _too_one_sided(cross(list(map(Counter, _heads(shards[0], workers)))))


def _heads(shard: Shard, workers: int) -> list[Run]:
    """Return the samples that each worker began with. The workers take turns."""
    return [tuple(chain(*shard.head[worker::workers])) for worker in range(workers)]


def _first_runs(shards: Sequence[Shard], workers: int) -> dict[Run, list[int]]:
    """Return the runs of samples that readers began with, cut to one length, each with its readers' ranks."""
    runs = [(run, shard.rank) for shard in shards for run in _heads(shard, workers) if len(run) >= _MIN_EVIDENCE]
    length = min((len(run) for run, _ in runs), default=0)
    ranks_of = defaultdict(list)
    for run, rank in runs:
        ranks_of[run[:length]].append(rank)
    return ranks_of


def _rules_out_replacement(sampling: Sampling, ids: IdComparison) -> bool:
    """Draws with replacement repeat samples across ranks, but then they do so inside ranks too."""
    if not ids.within and sampling.repeats is False:
        return True
    if not ids.within and (population := sampling.size or ids.span) and ids.scale == 1:
        draws = ids.union + ids.excess
        repeats_by_chance = draws * (draws / len(ids.shared) - 1) / (2 * population)
        if repeats_by_chance >= _TOO_UNLIKELY:
            return True
    return _too_one_sided(ids)


def _too_one_sided(ids: IdComparison) -> bool:
    """Chernoff's bound on so few repeats falling inside a shard, where chance gives each shard an equal part."""
    repeats = ids.within + ids.excess
    expected_within = repeats / len(ids.shared)
    if ids.within >= expected_within:
        return False
    counts = ((ids.within, expected_within), (ids.excess, repeats - expected_within))
    return sum(count * math.log(count / expected) for count, expected in counts if count) >= _TOO_UNLIKELY


def _same_contents(shards: Sequence[Shard]) -> list[int]:
    """Return the rank of each reader that shares most of its samples, unless duplicates in the data could explain that.

    True duplicates, like draws with replacement, also meet inside a reader. Data that each reads whole gives no
    repeats there.
    """
    for unit in ("samples", "batches"):
        readers = [(shard.rank, sketch) for shard in shards for sketch in shard.sketches[unit].values()]
        scale = max((sketch.scale for _, sketch in readers), default=1)
        counts = [sketch.by_contents(scale) for _, sketch in readers]
        ids = cross(counts)
        alike = [
            rank
            for (rank, _), own, shared in zip(readers, counts, ids.shared, strict=True)
            if 2 * shared > len(own) >= _MOSTLY_DISTINCT * own.total()
        ]
        if alike[1:] and _too_one_sided(ids):
            return alike
    return []
