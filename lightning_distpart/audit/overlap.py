"""Whether shards overlap, and why."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain

from lightning_distpart.audit import advice
from lightning_distpart.audit.contents import ContentSketch
from lightning_distpart.audit.observations import IdComparison, Identification, Sampling, Shard
from lightning_distpart.audit.results import PASSED, Verdict, failed, listed, not_applicable, not_checked, warning
from lightning_distpart.audit.tally import cross

_MIN_EVIDENCE = 8
_TOO_UNLIKELY = 12.0  # a chance of exp(-12), about 1 in 160,000
_MOSTLY_DISTINCT = 0.75
_NEEDS_IDS = (
    "the batches show no gross overlap; to find a partial one, or one of augmented samples, pass "
    "PartitionAudit(sample_id=...)"
)

Reader = tuple[int, int]
"""A rank, and one of its workers."""


def check_overlap(
    loader: str,
    shards: Sequence[Shard],
    identification: Identification,
    comparison: IdComparison | None,
    *,
    training: bool = True,
) -> Verdict:
    verdict = _overlap(loader, shards, identification, comparison)
    if verdict.status == "failed" and not training and _is_whole_on_purpose(shards):
        return warning(
            f"Every rank evaluates all of the {loader} loader.",
            "Means come out right, but the work is repeated, and so are sums and counts that are synced.",
        )
    if verdict.status == "failed" and shards[0].setup.sampling.kind == "queue":
        # No sampler can split a queue, and each rank may be meant to draw from all the data.
        return warning(*verdict.detail.splitlines())
    if verdict.status == "passed" and _same_contents(loader, shards, identification):
        return warning(
            f"The {loader} loader gave the ranks different indices, but mostly the same samples.",
            "The dataset seems to ignore the index. Give each rank its own share of the data, or its own seed.",
        )
    return verdict


def _is_whole_on_purpose(shards: Sequence[Shard]) -> bool:
    """The user has turned Lightning's samplers off, or the Strategy has left a stream whole, as plain DDP does."""
    sampling, settings = shards[0].setup.sampling, shards[0].setup.settings
    is_chosen = settings.has_strategy or not settings.injects_samplers
    are_alike = len(shards) > 1 and all(shard.consumed.head == shards[0].consumed.head for shard in shards)
    return is_chosen and are_alike and sampling.place is None


def _overlap(
    loader: str, shards: Sequence[Shard], identification: Identification, comparison: IdComparison | None
) -> Verdict:
    sampling = shards[0].setup.sampling
    if lost := next((shard.consumed.lost for shard in shards if shard.consumed.lost), None):
        return not_checked(lost)
    if identification == "own indices":
        return _same_contents(loader, shards, identification) or not_checked(_NEEDS_IDS)
    if verdict := _identical_runs(loader, shards, identification):
        return verdict
    if identification == "contents" and (verdict := _same_contents(loader, shards, identification)):
        return verdict
    workers = 0 if sampling.indexed else sampling.workers
    if comparison and workers > 1 and (verdict := _unsplit_workers(loader, shards, comparison, workers)):
        return verdict
    if len(shards) == 1 and (workers < 2 or comparison is not None):
        workers_differ = workers > 1 and comparison and not comparison.within
        return PASSED if workers_differ else not_applicable("one data-parallel rank")
    if comparison is None:
        return not_checked(_NEEDS_IDS)
    if sampling.repeats:
        return Verdict("passed", "the sampler repeats samples by design, and the ranks' draws differ")
    if comparison.excess * comparison.scale <= padding_allowance(shards, comparison):
        unexplained = workers > 1 and comparison.within
        return not_checked("samples repeat inside ranks, which may be the workers' doing") if unexplained else PASSED
    if not _rules_out_replacement(sampling, comparison):
        return not_checked("samples repeat across ranks as they would in draws with replacement")
    ranks = listed(shards[shard].setup.rank for shard in comparison.holders)
    about = "about " if comparison.scale > 1 else ""
    return failed(
        f"Ranks {ranks} were given the same samples in steps 0-{_last_step(shards)} of the {loader} loader: "
        f"{about}{comparison.excess * comparison.scale} repeats "
        f"(e.g. {', '.join(map(repr, comparison.examples))}).",
        *advice.for_overlap([shard.setup for shard in shards], identification, identical=False),
    )


def padding_allowance(shards: Sequence[Shard], comparison: IdComparison) -> int:
    """Return how many repeats it may take to give all ranks equal shares."""
    sampling = shards[0].setup.sampling
    if sampling.padding is not None:
        return sampling.padding
    fills_batches = sampling.repeats is None and comparison.union == sampling.size and shards[0].consumed.steps > 2
    return len(shards) * sampling.turns * (shards[0].consumed.largest_batch if fills_batches else 1) - 1


def is_distinctive(run: Sequence[Hashable]) -> bool:
    """Whether two independent runs would all but never both be this one."""
    counts = Counter(run)
    information = -sum(count * math.log(count / len(run)) for count in counts.values())
    return information >= 2 * _TOO_UNLIKELY or len(counts) == len(run) >= _MIN_EVIDENCE


def _unsplit_workers(loader: str, shards: Sequence[Shard], comparison: IdComparison, workers: int) -> Verdict | None:
    """Find a stream that each of a rank's workers reads in full."""
    if not comparison.within:
        return None
    complete = all(shard.consumed.complete for shard in shards)
    once_from_each = complete and comparison.copies == workers and comparison.union >= _MIN_EVIDENCE
    heads = shards[0].consumed.head
    early = cross([Counter(chain(*heads[worker::workers])) for worker in range(workers)])
    if once_from_each or (early.excess and _too_one_sided(early)):
        examples = f" (e.g. {', '.join(map(repr, early.examples))})" if early.examples else ""
        return _workers_overlap(loader, shards, "the same samples", examples)
    return None


def _identical_runs(loader: str, shards: Sequence[Shard], identification: Identification) -> Verdict | None:
    """Find readers that began with the same samples in the same order. A stream's workers take turns."""
    runs = {}
    for setup, consumed in shards:
        readers = 1 if setup.sampling.indexed else max(setup.sampling.workers, 1)
        for worker in range(readers):
            runs[setup.rank, worker] = tuple(chain.from_iterable(consumed.head[worker::readers]))
    length = min((len(run) for run in runs.values() if len(run) >= _MIN_EVIDENCE), default=0)
    readers_of: dict[tuple[Hashable, ...], list[Reader]] = {}
    for reader, run in runs.items():
        readers_of.setdefault(run[:length], []).append(reader)
    for run, alike in readers_of.items():
        # Equal contents prove nothing in a stream whose own rows repeat.
        own_repeats = identification == "contents" and len(set(run)) < _MOSTLY_DISTINCT * len(run)
        if len(alike) < 2 or own_repeats or not is_distinctive(run):
            continue
        ranks = sorted({rank for rank, _ in alike})
        workers = sorted({worker for _, worker in alike})
        who = f"Workers {listed(workers)} of rank" if len(workers) > 1 else "Rank"
        plural = "s" if len(ranks) > 1 else ""
        examples = "" if identification == "contents" else f" (e.g. {', '.join(map(repr, run[:3]))})"
        return failed(
            f"{who}{plural} {listed(ranks)} drew the same samples in steps "
            f"0-{len(shards[0].consumed.head) - 1} of the {loader} loader{examples}.",
            *_why_identical(shards, identification, ranks),
        )
    return None


def _why_identical(shards: Sequence[Shard], identification: Identification, ranks: list[int]) -> tuple[str, str]:
    setups = [shard.setup for shard in shards]
    if len(ranks) == 1:
        return "The stream does not split itself among the workers.", advice.for_workers(setups)
    # A stream that is the same on only some ranks is one that the Strategy would take as already split.
    identical = setups[0].sampling.indexed or len(ranks) == len(shards)
    return advice.for_overlap(setups, identification, identical=identical)


def _rules_out_replacement(sampling: Sampling, comparison: IdComparison) -> bool:
    """Draws with replacement repeat samples across ranks, but then they do so inside ranks too."""
    if not comparison.within and sampling.repeats is False:
        return True
    if not comparison.within and (population := sampling.size or comparison.span) and comparison.scale == 1:
        draws = comparison.union + comparison.excess
        repeats_by_chance = draws * (draws / len(comparison.shared) - 1) / (2 * population)
        if repeats_by_chance >= _TOO_UNLIKELY:
            return True
    return _too_one_sided(comparison)


def _too_one_sided(comparison: IdComparison) -> bool:
    """Chernoff's bound on so few repeats falling inside a shard, where chance gives each shard an equal part."""
    repeats = comparison.within + comparison.excess
    inside, expected = comparison.within / repeats, 1 / len(comparison.shared)
    pairs = ((inside, expected), (1 - inside, 1 - expected))
    return inside < expected and repeats * sum(p * math.log(p / q) for p, q in pairs if p) >= _TOO_UNLIKELY


def _same_contents(loader: str, shards: Sequence[Shard], identification: Identification) -> Verdict | None:
    """Find readers that gave mostly the same samples, in any order."""
    for unit in ("samples", "batches"):
        readers = {
            (setup.rank, worker): sketch
            for setup, consumed in shards
            if consumed.sketches is not None
            for worker, sketch in enumerate(getattr(consumed.sketches, unit))
            if sketch.counts
        }
        if alike := _readers_alike(readers):
            ranks = sorted({rank for rank, _ in alike})
            by_workers_alone = not _readers_alike({reader: readers[reader] for reader in alike if not reader[1]})
            if len(ranks) < len(alike) and by_workers_alone:
                return _workers_overlap(loader, shards, "mostly the same samples")
            return failed(
                f"Ranks {listed(ranks)} were given mostly the same samples in steps 0-{_last_step(shards)} of the "
                f"{loader} loader, judging by their contents.",
                *advice.for_overlap([shard.setup for shard in shards], identification, identical=False),
            )
    return None


def _readers_alike(readers: Mapping[Reader, ContentSketch]) -> list[Reader]:
    """Return the readers that share most of their samples, unless duplicates in the data could explain that.

    True duplicates, like draws with replacement, also meet inside a reader. Data that each reads whole gives no
    repeats there.
    """
    if len(readers) < 2:
        return []
    limit = min(sketch.limit for sketch in readers.values())
    counts = [sketch.up_to(limit) for sketch in readers.values()]
    comparison = cross(counts)
    alike = [
        reader
        for reader, own, shared in zip(readers, counts, comparison.shared, strict=True)
        if 2 * shared > len(own) >= _MOSTLY_DISTINCT * own.total()
    ]
    if len(alike) < 2 or not _too_one_sided(comparison):
        return []
    # A key is made of only some of a sample's values, so the full digests have the last word.
    digests: dict[int, list[bytes]] = {}
    for reader in alike:
        for key, digest in readers[reader].digests.items():
            digests.setdefault(key, []).append(digest)
    agree = [len(set(found)) < len(found) for found in digests.values() if len(found) > 1]
    return alike if 2 * sum(agree) > len(agree) else []


def _workers_overlap(loader: str, shards: Sequence[Shard], what: str, examples: str = "") -> Verdict:
    return failed(
        f"Several of a rank's {shards[0].setup.sampling.workers} workers gave {what} of the {loader} loader{examples}.",
        "The stream does not split itself among the workers.",
        advice.for_workers([shard.setup for shard in shards]),
    )


def _last_step(shards: Sequence[Shard]) -> int:
    return max(shard.consumed.steps for shard in shards) - 1
