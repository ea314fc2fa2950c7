"""Auditing one loader on all ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_distpart.audit import dataset_checks, pass_checks
from lightning_distpart.audit.batches import SampleId
from lightning_distpart.audit.comparison import compare_ids
from lightning_distpart.audit.contents import ContentSketches
from lightning_distpart.audit.idsets import LARGEST_BITMAP, Bitmap, Sketch
from lightning_distpart.audit.observations import COMPARABLE, Consumed, IdComparison, Probes, RankSetup, Settings, Shard
from lightning_distpart.audit.overlap import check_overlap
from lightning_distpart.audit.probes import Keyed, probe_loader, unread
from lightning_distpart.audit.recording import CountedLoader, IndexRecorder
from lightning_distpart.audit.results import LoaderReport, RankCounts, Verdict, warning
from lightning_distpart.audit.sampling import (
    describe,
    indexed_tasks,
    reported_dropped,
    reported_unknown_loss,
    skipped_steps,
    wanted_tasks,
)
from lightning_distpart.audit.tally import Tally
from lightning_distpart.audit.tasks import check_same_task, count_tasks
from lightning_distpart.audit.waiting import slow_ranks, slow_ranks_note
from lightning_distpart.loading.inspection import is_map_style
from lightning_distpart.loading.loader import PartitionedLoader, bad_samples_of
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.datasets import indices_beneath_subsets
from lightning_distpart.runtime.tolerance import in_order

_NEED_PROBES = {"agreement", "determinism", "reseeding"}
_SKETCHED_IDS = 2**18  # over all ranks
_SKETCHED_CONTENTS = 2**12


@dataclass(frozen=True)
class AuditOptions:
    """The arguments of `PartitionAudit` that the checks depend on."""

    strict: bool
    skip: frozenset[str]
    sample_id: SampleId | None


class LoaderAuditor:
    """Audits one loader, from its probes to each pass's report. All ranks make one, and review it, together.

    Args:
        rank: This process's rank in ``team``.
        shard: Its rank among the data-parallel ranks.
        unwrap_sampler: Returns the user's sampler from inside the framework's wrapper, or None.
    """

    def __init__(
        self,
        name: str,
        loader: Any,
        options: AuditOptions,
        *,
        team: Team,
        rank: int,
        shard: int,
        training: bool,
        settings: Settings,
        unwrap_sampler: Callable[[object], object],
    ) -> None:
        self.name = name
        self.loader = loader
        self.team = team
        self._options = options
        self._training = training
        self.sampling, self.chosen = describe(loader, unwrap_sampler)
        probes, root_probes = self._probe()
        if probes.ignores_index and self.sampling.indexed:  # then its indices name no samples
            self.sampling = replace(self.sampling, kind="queue", indexed=False, draws=None)
        self.setup = RankSetup(rank, shard, self.sampling, probes, root_probes, settings)
        self.setups = team.gather(self.setup)
        self._first_ranks = _first_rank_of_each_shard(self.setups)
        self.identification = dataset_checks.choose_identification(self.setups, has_ids=options.sample_id is not None)
        self.checks: dict[str, Verdict] = {
            "agreement": dataset_checks.check_agreement(name, self.setups),
            "determinism": dataset_checks.check_determinism(name, self.setups, strict=options.strict),
            "reseeding": dataset_checks.check_reseeding(name, self.setups),
        }
        self.shards: list[Shard] = []
        """As of the last review."""
        self._members: Bitmap | None = None
        self._recorder = IndexRecorder(loader, indexed=self.sampling.indexed or self.sampling.has_ids)
        self._tally: Tally | None = None

    def collect_indices_in(self, members: Bitmap) -> None:
        """From the next epoch on, add each consumed index to ``members``, as an index beneath any Subsets."""
        self._members = members

    def start_epoch(self, *, prefetched: Callable[[], bool]) -> CountedLoader:
        """Begin to count afresh, and return what to iterate in place of the loader."""
        self._tally = Tally(
            self.sampling,
            self.identification,
            self._empty_id_set(),
            sample_id=self._options.sample_id,
            to_root=partial(indices_beneath_subsets, getattr(self.loader, "dataset", None)),
            members=self._members,
            has_peers=len(self._first_ranks) < len(self.setups) and "peers" not in self._options.skip,
            sketches=self._empty_sketches(),
        )
        return CountedLoader(self.loader, self._recorder, self._tally, prefetched)

    def review(self, *, final: bool, epoch: int, global_step: int) -> LoaderReport | None:
        """Judge the epoch so far. Return None if no rank has taken a step in it."""
        tally, name = self._tally, self.name
        if tally is None:
            return None
        if final:
            self._tally = None
        summary = tally.summary(final=final, skipped_steps=skipped_steps(self.loader))
        consumed = self.team.gather(replace(summary, bad_samples=tuple(bad_samples_of(self.loader))))
        self._raise_id_errors(consumed)
        if not any(theirs.steps for theirs in consumed):
            return None

        shards = self.shards = [Shard(self.setups[rank], consumed[rank]) for rank in self._first_ranks]
        comparison = None
        if self.identification in COMPARABLE and not any(shard.consumed.lost for shard in shards):
            comparison = compare_ids(self.team, self.setup.rank, tally.ids, shards, final=final)
        dropped = pass_checks.count_dropped(shards, self.identification, comparison)
        bad_samples = in_order(one for theirs in consumed for one in theirs.bad_samples)
        left_out = 0 if self._training else len(bad_samples)
        if (reported := reported_dropped(self.loader)) is not None and consumed[0].complete:
            dropped = reported + left_out
        unexplained = dropped and max(dropped - left_out, 0)
        coverage = pass_checks.check_coverage(name, shards, unexplained, training=self._training)
        if consumed[0].complete and (loss := reported_unknown_loss(self.loader)):
            dropped, coverage = None, warning(f"No rank saw a part of the {name} loader.", loss)

        checks = {
            **self.checks,
            "overlap": check_overlap(name, shards, self.identification, comparison, training=self._training),
            "peers": pass_checks.check_peers(name, self.setups, consumed),
            "coverage": coverage,
        }
        tasks = count_tasks(shards, wanted_tasks(self.loader))
        if tasks:
            checks["tasks"] = check_same_task(name, shards)
        if final and not self._training:
            checks["padding"] = pass_checks.check_padding(name, shards, comparison)
        slow = slow_ranks([theirs.wait for theirs in consumed])
        return LoaderReport(
            loader=name,
            epoch=epoch,
            global_step=global_step,
            checks=checks,
            ranks=self._rank_counts(consumed, comparison, dropped),
            estimated=comparison is not None and comparison.scale > 1,
            tasks=tasks,
            notes=(slow_ranks_note(name, slow),) if slow else (),
            slow_ranks=slow,
            bad_samples=tuple(bad_samples),
        )

    def _probe(self) -> tuple[Probes, Probes]:
        """Return the probes of the loader's dataset, and those of the dataset beneath its Subsets."""
        # The leakage and overlap checks gain from probes, but can do without.
        needed = not self._options.skip >= _NEED_PROBES
        tasks = indexed_tasks(self.loader)
        ours = isinstance(self.loader, PartitionedLoader)
        tolerant = ours and self.loader.max_bad_samples > 0
        keyed: Keyed = "key alone" if ours and self.loader.seed_samples is False else ours
        if tasks and needed:
            return probe_loader(self.loader, keyed=keyed, tasks=tasks, tolerant=tolerant)
        if not is_map_style(self.loader) or not self.sampling.size:
            unprobed = Probes(failure="only a map-style dataset with a length can be probed")
            return unprobed, unprobed
        if not needed:
            return unread(self.loader.dataset, "skipped")
        return probe_loader(self.loader, keyed=keyed, tolerant=tolerant)

    def _empty_id_set(self) -> Bitmap | Sketch | None:
        if self.identification == "contents":
            return None
        probes = self.setup.root_probes if self.identification == "root indices" else self.setup.probes
        # A dataset that cannot be read by position may take keys of any kind.
        by_position = all(setup.probes.failure in (None, "skipped") for setup in self.setups)
        if self.identification != "ids" and by_position and probes.size <= LARGEST_BITMAP:
            return Bitmap(probes.size)
        return Sketch(max(_SKETCHED_IDS // len(self.setups), 2**10))

    def _empty_sketches(self) -> ContentSketches | None:
        """Return None where the contents would add nothing to the ids, or there is no other reader to compare with."""
        workers = max(self.sampling.workers, 1) if self.sampling.kind == "stream" else 1
        readers = workers * len(self._first_ranks)
        doubtful = self.identification != "ids" and any(setup.probes.may_ignore_index for setup in self.setups)
        if (self.identification in COMPARABLE and not doubtful) or readers == 1 or "overlap" in self._options.skip:
            return None
        capacity = max(_SKETCHED_CONTENTS // readers, 2**6)
        return ContentSketches(self.sampling.batch_size, workers=workers, capacity=capacity)

    def _raise_id_errors(self, consumed: list[Consumed]) -> None:
        for rank, theirs in enumerate(consumed):
            if theirs.id_error:
                raise ValueError(
                    f"sample_id failed on a batch of the {self.name} loader on rank {rank} ({theirs.id_error}). "
                    "It is given a whole batch, as the loader yields it, and must return one id for each sample."
                )

    def _rank_counts(
        self, consumed: list[Consumed], comparison: IdComparison | None, dropped: int | None
    ) -> list[RankCounts]:
        place_of_shard = {shard.setup.shard: place for place, shard in enumerate(self.shards)}
        rows = []
        for setup, theirs in zip(self.setups, consumed, strict=True):
            unique = repeated = overlap = None
            if theirs.unique is not None:
                unique = min(theirs.unique, theirs.seen)  # a sketch's estimate may be too high
                repeated = theirs.seen - unique
            if comparison is not None:
                overlap = comparison.shared[place_of_shard[setup.shard]] * comparison.scale
            rows.append(
                RankCounts(
                    rank=setup.rank,
                    steps=theirs.steps,
                    seen=theirs.seen,
                    unique=unique,
                    repeated=repeated,
                    dropped=dropped,
                    overlap=overlap,
                    data_wait=theirs.wait.total,
                )
            )
        return rows


def _first_rank_of_each_shard(setups: list[RankSetup]) -> list[int]:
    """Peers read the same samples, so the first of them stands for their shard."""
    first_ranks: dict[int, int] = {}
    for setup in setups:
        first_ranks.setdefault(setup.shard, setup.rank)
    return sorted(first_ranks.values())
