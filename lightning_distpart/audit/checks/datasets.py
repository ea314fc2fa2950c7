"""The checks before the first step, from probes of the dataset: ``determinism``, ``reseeding`` and ``agreement``."""

from collections.abc import Callable, Mapping, Sequence

from lightning_distpart.audit.observe.records import Identification, Probes, RankSetup
from lightning_distpart.audit.results import PASSED, Verdict, failed, listed, not_applicable, not_checked, warning
from lightning_distpart.data.fingerprint import differing_fields

_SEED_IT = (
    "Draw only from a private generator that __getitem__ seeds by the index, or in this package's loaders by "
    'sample_seed(); or accept it with PartitionAudit(skip=("determinism",)).'
)
_IGNORES_INDEX = not_checked("the dataset ignores the index, as a queue does")


def check_determinism(loader: str, ranks: Sequence[RankSetup], *, strict: bool) -> Verdict:
    def first_field(paths_of: Callable[[Probes], Mapping[str, int]]) -> str | None:
        for setup in ranks:
            for path, index in paths_of(setup.probes).items():
                return f"dataset[{index}]{path} of the {loader} loader, on rank {setup.rank},"
        return None

    if field := first_field(lambda probes: probes.irreproducible):
        return failed(
            f"{field} differs between two reads from the same seeds.\nIt depends on the clock, or on a generator that "
            f"is made without a seed, so no run can be repeated.\n{_SEED_IT}"
        )
    if strict and (field := first_field(lambda probes: probes.unstable | probes.augmented)):
        return failed(
            f"{field} depends on the global generators, on a generator of its own, or on state that a read changes.\n"
            f"strict=True refuses that, because model-parallel ranks must read the very same sample.\n{_SEED_IT}"
        )
    if any(setup.probes.ignores_index for setup in ranks):
        return _IGNORES_INDEX
    if field := first_field(_drawn_from_own_generators):
        return warning(
            f"{field} is drawn from a generator that the dataset owns. A checkpoint does not hold its state, so a "
            "resumed run draws differently; and each worker starts from a copy of it, so unless worker_init_fn reseeds "
            f"it, draws repeat between workers and epochs. {_SEED_IT}"
        )
    if first_field(lambda probes: probes.unexplained):
        return not_checked("a sample depends on earlier reads, as with a cache")
    return _unprobed(ranks) or PASSED


def _drawn_from_own_generators(probes: Probes) -> dict[str, int]:
    return {path: index for path, index in probes.unstable.items() if path not in probes.unexplained}


def check_reseeding(loader: str, ranks: Sequence[RankSetup]) -> Verdict:
    for setup in ranks:
        if reseeded := setup.probes.reseeded:
            return failed(
                f"Reading dataset[{next(iter(reseeded.values()))}] of the {loader} loader reseeds the global generator "
                f"of {listed(reseeded)}, on rank {setup.rank}.\n"
                "Later augmentation, shuffling and dropout in that process then repeat, or fall out of step with "
                "other ranks.\nUse a private generator, such as numpy.random.default_rng(sample_seed())."
            )
    return _unprobed(ranks) or PASSED


def check_agreement(loader: str, ranks: Sequence[RankSetup]) -> Verdict:
    probes = [setup.probes for setup in ranks]
    if len(ranks) == 1:
        return not_applicable("one device")
    if any(one.ignores_index for one in probes):
        return _IGNORES_INDEX
    if not _declares_split(ranks):
        if _all_alike(probes):
            return PASSED
        return _unprobed(ranks) or not_applicable("no sampler splits one shared dataset")
    if difference := dataset_difference(probes):
        return failed(
            f"The {loader} loader's sampler splits one dataset among the ranks, but {difference}.\n"
            "Likely causes are a split without a seed, files listed in no fixed order, or the rank in a seed.\n"
            "Pass generator=torch.Generator().manual_seed(0) to random_split, and sort file lists. If each rank is "
            "meant to own different data, use a plain DataLoader with no distributed sampler, and "
            "Trainer(use_distributed_sampler=False)."
        )
    if unprobed := _unprobed(ranks):
        return unprobed
    stable = set().union(*probes[0].samples.values()) - _unstable(probes)
    return PASSED if stable else not_checked("no field is the same in two reads; add one that is, such as an id")


def choose_identification(ranks: Sequence[RankSetup], *, has_ids: bool) -> Identification:
    """Return the best way to tell samples apart that all ranks have."""
    if not all(setup.sampling.indexed for setup in ranks):
        return "ids" if has_ids or all(setup.sampling.has_ids for setup in ranks) else "contents"
    probes = [setup.probes for setup in ranks]
    one_shard = len({setup.data_rank for setup in ranks}) == 1
    if one_shard or _all_alike(probes) or (_declares_split(ranks) and not dataset_difference(probes)):
        return "indices"
    if _all_alike([setup.root_probes for setup in ranks]):
        return "root indices"
    return "ids" if has_ids else "own indices"


def _all_alike(ranks: Sequence[Probes]) -> bool:
    signatures = {probes.signature for probes in ranks}
    return len(signatures) == 1 and None not in signatures


def _declares_split(ranks: Sequence[RankSetup]) -> bool:
    shards = len({setup.data_rank for setup in ranks})
    return shards > 1 and all((place := setup.sampling.place) and place[1] == shards for setup in ranks)


def _unprobed(ranks: Sequence[RankSetup]) -> Verdict | None:
    return next((not_checked(setup.probes.failure) for setup in ranks if setup.probes.failure), None)


def _unstable(ranks: Sequence[Probes]) -> set[str]:
    return {path for probes in ranks for path in probes.unstable}


def dataset_difference(ranks: Sequence[Probes]) -> str | None:
    """Say how the ranks' datasets differ, in the fields that are the same at each read."""
    first = ranks[0]
    unstable = _unstable(ranks)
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
