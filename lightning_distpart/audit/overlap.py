"""Whether shards overlap, and why."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain

from lightning_distpart.audit.observations import IdComparison, Identification, Sampling, Shard
from lightning_distpart.audit.results import PASSED, Verdict, failed, listed, not_checked
from lightning_distpart.audit.tally import cross

_MIN_EVIDENCE = 8
_TOO_UNLIKELY = 12.0  # a chance of exp(-12), about 1 in 160,000
_USE_THE_DATAMODULE = "or use Trainer(strategy='ddp_partitioned') or a PartitionedDataModule."
_STREAM_REMEDY = "Use Trainer(strategy='ddp_partitioned'), or make it keep its share by rank and get_worker_info()."


def check_overlap(
    loader: str, shards: Sequence[Shard], identification: Identification, comparison: IdComparison | None
) -> Verdict:
    sampling = shards[0].setup.sampling
    if lost := next((shard.consumed.lost for shard in shards if shard.consumed.lost), None):
        return not_checked(lost)
    if identification == "own indices":
        return not_checked("the ranks' datasets are not known to be the same, and there is no sample_id")
    if verdict := _identical_runs(loader, shards, identification):
        return verdict
    workers = 0 if sampling.indexed else sampling.workers
    if comparison and workers > 1 and (verdict := _unsplit_workers(loader, shards, comparison, workers)):
        return verdict
    if len(shards) == 1 and (workers < 2 or comparison is not None):
        workers_differ = workers > 1 and comparison and not comparison.within
        return PASSED if workers_differ else not_checked("one data-parallel rank")
    if comparison is None:
        return not_checked("no ranks or workers began alike, but partial overlap in a stream needs sample_id")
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
        *_cause_and_remedy([shard.setup.sampling for shard in shards], identical=False),
    )


def padding_allowance(shards: Sequence[Shard], comparison: IdComparison) -> int:
    """Return how many repeats it may take to give all ranks equal shares."""
    sampling = shards[0].setup.sampling
    if sampling.padding is not None:
        return sampling.padding
    fills_batches = sampling.repeats is None and comparison.union == sampling.size and shards[0].consumed.steps > 2
    return len(shards) * (shards[0].consumed.largest_batch if fills_batches else 1) - 1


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
        return failed(
            f"Several of a rank's {workers} workers gave the same samples of the {loader} loader{examples}.",
            "The stream does not split itself among the workers.",
            _STREAM_REMEDY,
        )
    return None


def _identical_runs(loader: str, shards: Sequence[Shard], identification: Identification) -> Verdict | None:
    """Find readers that began with the same samples in the same order. A stream's workers take turns."""
    runs = {}
    for setup, consumed in shards:
        readers = 1 if setup.sampling.indexed else max(setup.sampling.workers, 1)
        for worker in range(readers):
            runs[setup.rank, worker] = tuple(chain.from_iterable(consumed.head[worker::readers]))
    length = min((len(run) for run in runs.values() if len(run) >= _MIN_EVIDENCE), default=0)
    readers_of: dict[tuple[Hashable, ...], list[tuple[int, int]]] = {}
    for reader, run in runs.items():
        readers_of.setdefault(run[:length], []).append(reader)
    for run, alike in readers_of.items():
        # Equal contents prove nothing in a stream whose own rows repeat.
        own_repeats = identification == "contents" and len(set(run)) < 0.75 * len(run)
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
            *_cause_and_remedy([shard.setup.sampling for shard in shards], identical=True),
        )
    return None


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


def _cause_and_remedy(samplings: Sequence[Sampling], *, identical: bool) -> tuple[str, str]:
    first = samplings[0]
    if not first.indexed:
        cause = "Each of them reads the whole stream" if identical else "The ranks' shares of the stream overlap"
        return f"{cause}: Lightning does not split an iterable.", _STREAM_REMEDY
    if first.place is not None and len({sampling.place for sampling in samplings}) < len(samplings):
        return (
            f"Several of them gave their {first.name} the same rank and size, such as {first.place}.",
            f"Give it the global rank and the world size, {_USE_THE_DATAMODULE}",
        )
    if first.wrapped:
        return (
            f"Lightning deals out the draws of {first.name}, and those differ between the ranks.",
            f"Give the sampler a generator with one seed on all ranks, {_USE_THE_DATAMODULE}",
        )
    if len(seeds := dict.fromkeys(sampling.seed for sampling in samplings)) > 1 and not identical:
        return (
            f"Each rank shuffles with its own seed ({listed(seeds)}), so the shares are cut from different orders.",
            f"Give {first.name} one seed on all ranks, {_USE_THE_DATAMODULE}",
        )
    if first.repeats:
        return (
            f"Each rank runs its own {first.name} from the same seed.",
            "Use Weighted(dataset, weights) in a PartitionedDataModule, or Trainer(strategy='ddp_partitioned').",
        )
    if first.place is None and first.repeats is False:
        return (
            f"Nothing splits the data: each rank runs its own {first.name}, and their samples are not disjoint.",
            f"Use PartitionedSampler, leave use_distributed_sampler on, {_USE_THE_DATAMODULE}",
        )
    return (
        f"{first.name} does not split by rank, or each rank shuffles with its own seed or epoch before it does.",
        f"Cut all shares from one order, {_USE_THE_DATAMODULE}",
    )


def _last_step(shards: Sequence[Shard]) -> int:
    return max(shard.consumed.steps for shard in shards) - 1
