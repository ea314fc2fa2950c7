"""Auditing one loader on all ranks: it exchanges what `observe` sees, and runs the `checks` on that."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from lightning_distpart.audit.checks import datasets, passes
from lightning_distpart.audit.checks.overlap import check_overlap
from lightning_distpart.audit.idsets import LARGEST_BITMAP, Bitmap, IdComparison, Sketch, cross, cross_bitmaps
from lightning_distpart.audit.leakage import Selections, check_leakage, select
from lightning_distpart.audit.observe.probes import Keyed, probe_loader, unread
from lightning_distpart.audit.observe.recording import IndexRecorder
from lightning_distpart.audit.observe.records import COMPARABLE, Probes, RankSetup, SampleId, Sampling, Settings, Shard
from lightning_distpart.audit.observe.sampling import account_of, describe, indexed_tasks
from lightning_distpart.audit.observe.tally import Tally
from lightning_distpart.audit.results import LoaderReport, RankCounts, Verdict, not_applicable, warning
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.loading.inspection import is_map_style
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.workers.tolerance import in_order

_NEED_PROBES = {"agreement", "determinism", "reseeding"}
_SKETCHED_IDS = 2**18  # over all ranks
_SKETCHED_CONTENTS = 2**10  # over all readers


@dataclass(frozen=True)
class AuditOptions:
    """The arguments of `PartitionAudit` that the checks depend on."""

    strict: bool
    skip: frozenset[str]
    sample_id: SampleId | None


class LoaderAuditor:
    """Audits one loader, from its probes to each pass's report. All ranks make one, and review it, together.

    Args:
        data_rank: This process's rank among the data-parallel ranks.
        trained: What the fit trains on. A training loader adds its samples.
        unwrap_sampler: Returns the user's sampler from inside the framework's wrapper, or None.
    """

    def __init__(
        self,
        name: str,
        loader: Any,
        options: AuditOptions,
        *,
        team: Team,
        data_rank: int,
        trained: Selections,
        training: bool,
        settings: Settings,
        unwrap_sampler: Callable[[object], object],
    ) -> None:
        self.name = name
        self._loader = loader
        self._team = team
        self._trained = trained
        self._options = options
        self._training = training
        sampling = describe(loader, unwrap_sampler)
        probes, root_probes = _probe(loader, sampling, options)
        if probes.ignores_index and sampling.indexed:  # then its indices name no samples
            sampling = replace(sampling, kind="queue", indexed=False, draws=None)
        self._setup = RankSetup(team.rank, data_rank, replace(sampling, chosen=None), probes, root_probes, settings)
        self.setups = setups = team.gather(self._setup)
        # Peers read the same samples, so the first of them stands for all.
        self._first_ranks = sorted({setup.data_rank: setup.rank for setup in reversed(setups)}.values())
        self._identification = datasets.choose_identification(setups, has_ids=options.sample_id is not None)
        self.checks: dict[str, Verdict] = {
            "agreement": datasets.check_agreement(name, setups),
            "determinism": datasets.check_determinism(name, setups, strict=options.strict),
            "reseeding": datasets.check_reseeding(name, setups),
        }
        self.shards: list[Shard] = []
        """As of the last review."""
        self._selection = None
        if sampling.indexed and "leakage" not in options.skip:
            self._selection = select(
                loader.dataset, sampling, root_probes, trained if training else {}, training=training
            )
        self._members = None
        """Gets each consumed index, where the sampler does not name them beforehand."""
        if self._selection and sampling.chosen is None and not sampling.packed_rows:
            self._members = self._selection.members
        self._recorder = IndexRecorder(loader) if sampling.indexed or sampling.has_ids else None
        self._tally: Tally | None = None

    def start_epoch(self, *, prefetched: Callable[[], bool]) -> Tally:
        """Begin to count afresh, and return what to iterate in place of the loader."""
        self._tally = Tally(
            loader=self._loader,
            recorder=self._recorder,
            prefetched=prefetched,
            shard=Shard(**vars(self._setup)),
            identification=self._identification,
            ids=self._empty_id_set(),
            sample_id=self._options.sample_id,
            members=self._members,
            has_peers=len(self._first_ranks) < len(self.setups) and "peers" not in self._options.skip,
            sketch_capacity=self._sketch_capacity(),
        )
        return self._tally

    def check_leakage(self) -> Verdict:
        """Judge a held-out loader by what is known so far."""
        if self._setup.settings.overfits:
            return not_applicable("overfit_batches is on")
        return check_leakage(self.name, self._selection, self._trained, self._team)

    def review(self, *, final: bool, epoch: int, global_step: int) -> LoaderReport | None:
        """Judge the epoch so far. Return None if no rank has taken a step in it."""
        tally = self._tally
        if tally is None:
            return None
        if final:
            self._tally = None
        name = self.name
        training = self._training
        account = account_of(self._loader)
        ranks = self._team.gather(tally.summary(account, final=final))
        for theirs in ranks:
            if theirs.id_error:
                raise ValueError(
                    f"sample_id failed on a batch of the {name} loader on rank {theirs.rank} ({theirs.id_error}). "
                    "It is given a whole batch, as the loader yields it, and must return one id for each sample."
                )
        if not any(theirs.steps for theirs in ranks):
            return None

        shards = self.shards = [ranks[rank] for rank in self._first_ranks]
        ids = self._compare_ids(tally.ids, shards, final=final)
        bad_samples = in_order(one for theirs in ranks for one in theirs.bad_samples)
        unreadable = 0 if training else len(bad_samples)  # training takes substitutes for them
        dropped = passes.count_dropped(shards, self._identification, ids)
        if ranks[0].complete and account.dropped is not None:
            dropped = account.dropped + unreadable
        coverage = passes.check_coverage(name, shards, dropped and dropped - unreadable, training=training)
        if ranks[0].complete and account.unknown_loss:
            dropped = None
            coverage = warning(f"No rank saw a part of the {name} loader. {account.unknown_loss}")

        checks = {
            **self.checks,
            "overlap": check_overlap(name, shards, self._identification, ids, training=training),
            "peers": passes.check_peers(name, ranks),
            "coverage": coverage,
        }
        if tasks := passes.count_tasks(shards, account):
            checks["tasks"] = passes.check_same_task(name, shards)
        if final and not training:
            checks["padding"] = passes.check_padding(name, shards, ids)
            checks["leakage"] = self.check_leakage()
        slow = passes.slow_ranks([theirs.quarter_waits for theirs in ranks])
        return LoaderReport(
            loader=name,
            epoch=epoch,
            global_step=global_step,
            checks=checks,
            ranks=_rank_counts(ranks, shards, ids, dropped),
            estimated=ids is not None and ids.scale > 1,
            tasks=tasks,
            notes=tuple(passes.slow_rank_note(name, rank) for rank in slow),
            slow_ranks=slow,
            bad_samples=tuple(bad_samples),
        )

    def _empty_id_set(self) -> Bitmap | Sketch:
        probes = self._setup.root_probes if self._identification == "root indices" else self._setup.probes
        # A dataset that cannot be read by position may take keys of any kind.
        by_position = all(setup.probes.failure in (None, "skipped") for setup in self.setups)
        if self._identification not in ("ids", "contents") and by_position and probes.size <= LARGEST_BITMAP:
            return Bitmap(probes.size)
        return Sketch(max(_SKETCHED_IDS // len(self.setups), 2**10))

    def _sketch_capacity(self) -> int:
        """Return 0 where the contents would add nothing to the ids, or there is no other reader to compare with."""
        readers = self._setup.sampling.readers * len(self._first_ranks)
        doubtful = self._identification != "ids" and any(setup.probes.may_ignore_index for setup in self.setups)
        if (self._identification in COMPARABLE and not doubtful) or readers == 1 or "overlap" in self._options.skip:
            return 0
        return max(_SKETCHED_CONTENTS // readers, 2**6)

    def _compare_ids(self, own: Bitmap | Sketch, shards: list[Shard], *, final: bool) -> IdComparison | None:
        """Return how the shards' ids overlap, or None if they do not mean the same on all ranks."""
        if self._identification not in COMPARABLE or any(shard.lost for shard in shards):
            return None
        if isinstance(own, Sketch):
            sketches = self._team.gather(own)
            scale = max(sketch.scale for sketch in sketches)
            return cross([sketches[shard.rank].at_scale(scale) for shard in shards], scale)
        if not final:  # a bitmap may be large, so until then the first batches stand for it
            return cross([Counter(chain(*shard.head)) for shard in shards])
        drawn = sum(shard.first_pass for shard in shards)
        return cross_bitmaps(self._team, own, self._setup.rank, self._first_ranks, drawn=drawn)


def _probe(loader: Any, sampling: Sampling, options: AuditOptions) -> tuple[Probes, Probes]:
    """Return the probes of the loader's dataset, and those of the dataset beneath its Subsets."""
    # The leakage and overlap checks gain from probes, but can do without.
    skipped = options.skip >= _NEED_PROBES
    tasks = {} if skipped else indexed_tasks(loader)
    if not tasks and not (is_map_style(loader) and sampling.size):
        unprobed = Probes(failure="only a map-style dataset with a length can be probed")
        return unprobed, unprobed
    if skipped:
        return unread(loader.dataset, "skipped")
    if not isinstance(loader, PartitionedLoader):
        return probe_loader(loader, keyed=False, tasks=tasks)
    keyed: Keyed = "key alone" if loader.seed_samples is False else True
    return probe_loader(loader, keyed=keyed, tasks=tasks, tolerant=loader.max_bad_samples > 0)


def _rank_counts(
    ranks: list[Shard], shards: list[Shard], ids: IdComparison | None, dropped: int | None
) -> list[RankCounts]:
    overlaps = {}
    if ids is not None:
        overlaps = {shard.data_rank: shared * ids.scale for shard, shared in zip(shards, ids.shared, strict=True)}
    return [
        RankCounts(
            rank=own.rank,
            steps=own.steps,
            seen=own.seen,
            unique=own.unique,
            repeated=None if own.unique is None else own.seen - own.unique,
            dropped=dropped,
            overlap=overlaps.get(own.data_rank),
            data_wait=own.data_wait,
        )
        for own in ranks
    ]
