"""The checks before the first step, from probes of the dataset."""

from collections.abc import Sequence

from lightning_distpart.audit.observations import Identification, Probes, RankSetup
from lightning_distpart.audit.results import PASSED, Verdict, failed, listed, not_checked
from lightning_distpart.runtime.fingerprint import differing_fields


def check_determinism(loader: str, ranks: Sequence[RankSetup], *, strict: bool) -> Verdict:
    for setup in ranks:
        if setup.probes.unstable:
            path, index = next(iter(setup.probes.unstable.items()))
            return failed(
                f"dataset[{index}]{path} differs between two reads from the same seeds, on rank {setup.rank} of "
                f"the {loader} loader.",
                "The dataset uses a generator of its own, the clock, or state that a read changes.",
                "Seed that generator from lightning_distpart.sample_seed() in __getitem__, "
                'or accept it with PartitionAudit(skip=("determinism",)).',
            )
        if strict and setup.probes.augmented:
            path, index = next(iter(setup.probes.augmented.items()))
            return failed(
                f"dataset[{index}]{path} of the {loader} loader depends on the global generators, on rank "
                f"{setup.rank}.",
                "strict=True refuses that, because model-parallel ranks must read the very same sample.",
                "Draw from a private generator seeded by the index, or by sample_seed() in a PartitionedDataModule; "
                'or leave strict off, or use skip=("determinism",).',
            )
    return _unprobed(ranks) or PASSED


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
        return not_checked("one device")
    if not _declares_split(ranks):
        if _all_alike([setup.probes.signature for setup in ranks]):
            return PASSED
        return _unprobed(ranks) or not_checked("no sampler splits one shared dataset")
    probes = [setup.probes for setup in ranks]
    if difference := dataset_difference(probes):
        return failed(
            f"The {loader} loader's sampler splits one dataset among the ranks, but {difference}.",
            "Likely causes are a split without a seed, files listed in no fixed order, or the rank in a seed.",
            "Pass generator=torch.Generator().manual_seed(0) to random_split, and sort file lists. If each rank is "
            "meant to own different data, set Trainer(use_distributed_sampler=False) and use no distributed sampler.",
        )
    if unprobed := _unprobed(ranks):
        return unprobed
    stable = set().union(*ranks[0].probes.samples.values()) - _unstable(probes)
    return PASSED if stable else not_checked("no field is the same in two reads")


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
