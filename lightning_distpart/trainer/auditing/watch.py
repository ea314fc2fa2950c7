"""Watching one loader on all ranks."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_distpart.audit import dataset_checks, pass_checks
from lightning_distpart.audit.batches import SampleId
from lightning_distpart.audit.idsets import LARGEST_BITMAP, Bitmap, Sketch, count_bits, first_bits
from lightning_distpart.audit.observations import COMPARABLE, Consumed, Crossing, Opening, Probes
from lightning_distpart.audit.overlap import Shard, check_overlap
from lightning_distpart.audit.probes import probe_loader
from lightning_distpart.audit.report import LoaderReport, RankCounts, Verdict
from lightning_distpart.audit.sampling import describe, indexed_tasks, reported_dropped, wanted_tasks
from lightning_distpart.audit.tally import Tally, cross
from lightning_distpart.audit.tap import TappedLoader
from lightning_distpart.audit.tasks import check_same_task, count_tasks
from lightning_distpart.loading.inspection import is_map_style
from lightning_distpart.loading.loader import PartitionedLoader, Pass
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.datasets import indices_beneath_subsets
from lightning_distpart.trainer import internals

_NEED_PROBES = {"agreement", "determinism", "reseeding", "leakage"}
_SKETCHED_IDS = 2**18  # over all ranks


@dataclass(frozen=True)
class Options:
    strict: bool
    skip: frozenset[str]
    sample_id: SampleId | None


class Watch:
    """One loader, from its probes to each pass's report. Making one and reviewing it take all ranks."""

    def __init__(self, name: str, loader: Any, trainer: Trainer, options: Options, *, training: bool) -> None:
        self.name, self.loader, self._trainer, self._options, self._training = name, loader, trainer, options, training
        self.team = Team(trainer.world_size)
        self.sampling, self.chosen = describe(loader, internals.sampler_inside_wrapper)
        tasks = indexed_tasks(loader)
        if tasks and not options.skip >= _NEED_PROBES:
            probes = probe_loader(loader, keyed=True, tasks=tasks)
        elif not is_map_style(loader) or not self.sampling.size:
            probes = (Probes(failure="only a map-style dataset with a length can be probed"),) * 2
        elif options.skip >= _NEED_PROBES:
            probes = (Probes(size=self.sampling.size, failure="skipped"),) * 2
        else:
            probes = probe_loader(loader, keyed=isinstance(loader, PartitionedLoader))
        shard, _ = internals.data_parallel_rank(trainer)
        self.opening = Opening(trainer.global_rank, shard, self.sampling, *probes)
        self.openings = self.team.gather(self.opening)
        self._leaders = sorted({opening.shard: opening.rank for opening in reversed(self.openings)}.values())
        self.identification = dataset_checks.choose_identification(self.openings, has_ids=options.sample_id is not None)
        self.checks: dict[str, Verdict] = {
            "agreement": dataset_checks.check_agreement(name, self.openings),
            "determinism": dataset_checks.check_determinism(name, self.openings, strict=options.strict),
            "reseeding": dataset_checks.check_reseeding(name, self.openings),
        }
        self.members: Bitmap | None = None
        """Where consumed indices go for the leakage check, if the sampler does not name them beforehand."""
        self.shards: list[Shard] = []
        """As of the last review."""
        self._tapped = TappedLoader(loader, indexed=self.sampling.indexed or self.sampling.has_ids)
        self._tally: Tally | None = None

    def stand_in(self, *, prefetched: Callable[[], bool]) -> "StandIn":
        """Begin an epoch, and return what the Trainer iterates in place of the loader."""
        self._tally = Tally(
            self.sampling,
            self.identification,
            self._empty_id_set(),
            sample_id=self._options.sample_id,
            to_root=partial(indices_beneath_subsets, getattr(self.loader, "dataset", None)),
            members=self.members,
            has_peers=len(self._leaders) < len(self.openings) and "peers" not in self._options.skip,
        )
        return StandIn(self.loader, self._tapped, self._tally, prefetched)

    def review(self, *, final: bool) -> LoaderReport | None:
        """Judge the epoch so far. Before its end, large sets of indices are compared by their first batches alone."""
        tally, name = self._tally, self.name
        if tally is None:
            return None
        self._tally = None if final else tally
        consumed = self.team.gather(tally.summary(final=final))
        for rank, theirs in enumerate(consumed):
            if theirs.id_error:
                raise ValueError(
                    f"sample_id failed on a batch of the {name} loader on rank {rank} ({theirs.id_error}). "
                    "It is given a whole batch, as the loader yields it, and must return one id for each sample."
                )
        if not any(theirs.steps for theirs in consumed):
            return None
        shards = self.shards = [Shard(self.openings[rank], consumed[rank]) for rank in self._leaders]
        crossing = self._cross(tally, shards, final=final)
        dropped = pass_checks.count_dropped(shards, self.identification, crossing)
        if (reported := reported_dropped(self.loader)) is not None and consumed[0].complete:
            dropped = reported
        checks = {
            **self.checks,
            "overlap": check_overlap(name, shards, self.identification, crossing),
            "peers": pass_checks.check_peers(name, self.openings, consumed),
            "coverage": pass_checks.check_coverage(name, shards, dropped, training=self._training),
        }
        tasks = count_tasks(shards, wanted_tasks(self.loader))
        if tasks:
            checks["tasks"] = check_same_task(name, shards)
        if final and not self._training:
            checks["padding"] = pass_checks.check_padding(name, shards, crossing)
        shard_of = {shard.opening.shard: place for place, shard in enumerate(shards)}
        ranks = [
            _counts(
                opening.rank, theirs, dropped, crossing and crossing.shared[shard_of[opening.shard]] * crossing.scale
            )
            for opening, theirs in zip(self.openings, consumed, strict=True)
        ]
        trainer, estimated = self._trainer, crossing is not None and crossing.scale > 1
        return LoaderReport(name, trainer.current_epoch, trainer.global_step, checks, ranks, estimated, tasks)

    def _empty_id_set(self) -> Bitmap | Sketch | None:
        if self.identification == "contents":
            return None
        probes = self.opening.root_probes if self.identification == "root indices" else self.opening.probes
        # A dataset that cannot be read by position may take keys of any kind.
        by_position = not any(opening.probes.failure not in (None, "skipped") for opening in self.openings)
        if self.identification != "ids" and by_position and probes.size <= LARGEST_BITMAP:
            return Bitmap(probes.size)
        return Sketch(max(_SKETCHED_IDS // len(self.openings), 2**10))

    def _cross(self, tally: Tally, shards: list[Shard], *, final: bool) -> Crossing | None:
        if self.identification not in COMPARABLE or any(shard.consumed.lost for shard in shards):
            return None
        if isinstance(tally.ids, Sketch):
            sketches = self.team.gather(tally.ids)
            scale = max(sketch.scale for sketch in sketches)
            return cross([sketches[rank].at_scale(scale) for rank in self._leaders], scale)
        if not final or tally.ids is None or len(shards) == 1:
            return _alone(shards[0].consumed) if final else cross([Counter(chain(*s.consumed.head)) for s in shards])
        return self._cross_bitmaps(tally.ids, shards)

    def _cross_bitmaps(self, bitmap: Bitmap, shards: list[Shard]) -> Crossing:
        # Two shards differ in some binary digit of their number, and an index that both have is in both its halves.
        digits = np.arange((len(shards) - 1).bit_length())
        union, shared, examples = 0, 0, list[Any]()
        for start, chunk in bitmap.chunks():
            halves = np.zeros((2, len(digits), len(chunk)), dtype=np.uint8)
            if self.opening.rank in self._leaders:
                halves[self._leaders.index(self.opening.rank) >> digits & 1, digits] = chunk
            self.team.combine(halves, dist.ReduceOp.BOR)
            in_several = np.bitwise_or.reduce(halves[0] & halves[1])
            union += count_bits(halves[0, 0] | halves[1, 0])
            shared += count_bits(in_several & chunk)
            examples = (examples + first_bits(start, in_several))[:3]
        parts = self.team.gather((shared, bool(examples) and examples[0] in bitmap))
        unique = sum(shard.consumed.unique or 0 for shard in shards)
        return Crossing(
            union=union,
            shared=[parts[rank][0] for rank in self._leaders],
            excess=unique - union,
            within=sum(shard.consumed.first_pass for shard in shards) - unique,
            examples=examples,
            holders=[place for place, rank in enumerate(self._leaders) if parts[rank][1]],
        )


class StandIn:
    """Gives a loader's batches to the Trainer, and counts each when it is used."""

    def __init__(self, loader: Any, tapped: TappedLoader, tally: Tally, prefetched: Callable[[], bool]) -> None:
        self._loader, self._tapped, self._tally, self._prefetched = loader, tapped, tally, prefetched

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._counted(self._tapped.start()))

    def _counted(self, pairs: Iterator[tuple[Any, list[Any] | None]]) -> Iterator[Any]:
        # Without a length Lightning fetches one batch ahead, which it may never use.
        late = self._prefetched()
        for batch, indices in pairs:
            if not late:
                self._tally.record(batch, indices)
            yield batch
            if late:
                self._tally.record(batch, indices)
        self._tally.passes += 1


def _alone(consumed: Consumed) -> Crossing:
    unique = consumed.unique or 0
    return Crossing(unique, shared=[0], excess=0, within=consumed.first_pass - unique, examples=[], holders=[])


def _counts(rank: int, consumed: Consumed, dropped: int | None, overlap: Any) -> RankCounts:
    unique = None if consumed.unique is None else min(consumed.unique, consumed.seen)
    repeated = None if unique is None else consumed.seen - unique
    return RankCounts(rank, consumed.steps, consumed.seen, unique, repeated, dropped, overlap)
