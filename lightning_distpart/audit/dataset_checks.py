"""The checks before the first step, from probes of the dataset."""

from collections.abc import Mapping, Sequence

from lightning_distpart.audit import advice
from lightning_distpart.audit.observations import Identification, Probes, RankSetup
from lightning_distpart.audit.results import PASSED, Verdict, failed, listed, not_applicable, not_checked, warning
from lightning_distpart.runtime.fingerprint import differing_fields

_SKIP = 'PartitionAudit(skip=("determinism",))'
_STRICT_REFUSES = "strict=True refuses that, because model-parallel ranks must read the very same sample."
_IGNORES_INDEX = "the dataset ignores the index, as a queue does"


def check_determinism(loader: str, ranks: Sequence[RankSetup], *, strict: bool) -> Verdict:
    verdicts = [_determinism(loader, setup, strict=strict) for setup in ranks]
    for status in ("failed", "warning", "not checked"):
        if found := [verdict for verdict in verdicts if verdict.status == status]:
            return found[0]
    return PASSED


def _determinism(loader: str, setup: RankSetup, *, strict: bool) -> Verdict:
    probes = setup.probes

    def field(paths: Mapping[str, int]) -> str:
        path, index = next(iter(paths.items()))
        return f"dataset[{index}]{path} of the {loader} loader"

    differs = f"differs between two reads from the same seeds, on rank {setup.rank}."
    seed_it = "Seed the generator from lightning_distpart.sample_seed() in __getitem__"
    if probes.irreproducible:
        return failed(
            f"{field(probes.irreproducible)} {differs}",
            "It depends on the clock, or on a generator that is made without a seed, so no run can be repeated.",
            f"{seed_it}, or accept it with {_SKIP}.",
        )
    owned = {path: index for path, index in probes.unstable.items() if path not in probes.unexplained}
    if strict and probes.unstable:
        cause = "state that a read changes" if probes.unexplained else "a generator of its own"
        remedy = "Make each sample depend on its index and sample_seed() alone" if probes.unexplained else seed_it
        return failed(
            f"{field(probes.unexplained or owned)} {differs}",
            f"The dataset has {cause}. {_STRICT_REFUSES}",
            f"{remedy}; or leave strict off, or use {_SKIP}.",
        )
    if strict and probes.augmented:
        seed = "the index or by sample_seed()" if setup.sampling.ours else "the index"
        return failed(
            f"{field(probes.augmented)} depends on the global generators, on rank {setup.rank}.",
            _STRICT_REFUSES,
            f"Draw from a private generator seeded by {seed}; or leave strict off, or use {_SKIP}.",
        )
    if probes.ignores_index:
        return not_checked(_IGNORES_INDEX)
    if owned:
        return warning(
            f"{field(owned)} is drawn from a generator that the dataset owns.",
            "A checkpoint does not hold its state, so a resumed run draws differently; and each worker starts from a "
            "copy of it, so unless worker_init_fn reseeds it, draws repeat between workers and epochs.",
            f"{seed_it}, or accept it with {_SKIP}.",
        )
    if probes.unexplained:
        return not_checked("a sample depends on earlier reads, as with a cache")
    return not_checked(probes.failure) if probes.failure else PASSED


def check_reseeding(loader: str, ranks: Sequence[RankSetup]) -> Verdict:
    for setup in ranks:
        if reseeded := setup.probes.reseeded:
            return failed(
                f"Reading dataset[{next(iter(reseeded.values()))}] of the {loader} loader reseeds the global generator "
                f"of {listed(reseeded)}, on rank {setup.rank}.",
                "Later augmentation, shuffling and dropout in that process then repeat, or fall out of step with "
                "other ranks.",
                "Use a private generator, such as numpy.random.default_rng(sample_seed()).",
            )
    return _unprobed(ranks) or PASSED


def check_agreement(loader: str, ranks: Sequence[RankSetup]) -> Verdict:
    if len(ranks) == 1:
        return not_applicable("one device")
    if any(setup.probes.ignores_index for setup in ranks):
        return not_checked(_IGNORES_INDEX)
    if not _declares_split(ranks):
        if _all_alike([setup.probes.signature for setup in ranks]):
            return PASSED
        return _unprobed(ranks) or not_applicable("no sampler splits one shared dataset")
    probes = [setup.probes for setup in ranks]
    if difference := dataset_difference(probes):
        return failed(
            f"The {loader} loader's sampler splits one dataset among the ranks, but {difference}.",
            "Likely causes are a split without a seed, files listed in no fixed order, or the rank in a seed.",
            "Pass generator=torch.Generator().manual_seed(0) to random_split, and sort file lists. "
            + advice.for_own_datasets(ranks[0]),
        )
    if unprobed := _unprobed(ranks):
        return unprobed
    stable = set().union(*ranks[0].probes.samples.values()) - _unstable(probes)
    return PASSED if stable else not_checked("no field is the same in two reads; add one that is, such as an id")


def choose_identification(ranks: Sequence[RankSetup], *, has_ids: bool) -> Identification:
    """Return the best way to tell samples apart that all ranks have."""
    if not all(setup.sampling.indexed for setup in ranks):
        return "ids" if has_ids or all(setup.sampling.has_ids for setup in ranks) else "contents"
    one_shard = len({setup.shard for setup in ranks}) == 1
    if one_shard or (_declares_split(ranks) and not dataset_difference([setup.probes for setup in ranks])):
        return "indices"
    if _all_alike([setup.probes.signature for setup in ranks]):
        return "indices"
    if _all_alike([setup.root_probes.signature for setup in ranks]):
        return "root indices"
    return "ids" if has_ids else "own indices"


def _all_alike(signatures: Sequence[object]) -> bool:
    return None not in signatures and len(set(signatures)) == 1


def _declares_split(ranks: Sequence[RankSetup]) -> bool:
    shards = len({setup.shard for setup in ranks})
    places = [setup.sampling.place for setup in ranks]
    return shards > 1 and all(place is not None and place[1] == shards for place in places)


def _unprobed(ranks: Sequence[RankSetup]) -> Verdict | None:
    return next((not_checked(setup.probes.failure) for setup in ranks if setup.probes.failure), None)


def _unstable(ranks: Sequence[Probes]) -> set[str]:
    return {path for probes in ranks for path in probes.unstable}


def dataset_difference(ranks: Sequence[Probes]) -> str | None:
    """Say how the ranks' datasets differ, in the fields that are the same at each read."""
    first, unstable = ranks[0], _unstable(ranks)
    for rank, other in enumerate(ranks[1:], 1):
        if first.size != other.size:
            return f"it has {first.size} samples on rank 0 and {other.size} on rank {rank}"
        for index, mine in first.samples.items():
            for path in differing_fields(mine, other.samples.get(index, mine)):
                if path not in unstable:
                    return f"dataset[{index!r}]{path} differs between ranks 0 and {rank}"
        if first.selection != other.selection and not (first.failure or other.failure):
            return f"the indices of its Subset differ between ranks 0 and {rank}"
    return None
