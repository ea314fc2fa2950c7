"""Whether held-out samples are among those trained on, on any ranks."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist

from lightning_distpart.audit.idsets import LARGEST_BITMAP, Bitmap, count_bits, first_bits
from lightning_distpart.audit.report import PASSED, Verdict, failed, listed, not_checked
from lightning_distpart.runtime.datasets import beneath_subsets, indices_beneath_subsets, subset_indices
from lightning_distpart.trainer.auditing.watch import Watch


@dataclass
class Selection:
    """The samples that loaders take from one dataset."""

    members: Bitmap
    whole: bool
    """Whether nothing is known to select from the dataset."""


class LeakFinder:
    """Remembers what one fit trains on, for the validation and the tests that follow."""

    def __init__(self) -> None:
        self._trained: dict[Hashable, Selection] = {}

    def add_training(self, watch: Watch) -> None:
        if (key := _root_key(watch)) is not None:
            self._trained[key] = _select(watch, self._trained.get(key), training=True)

    def held_out(self, watch: Watch) -> Selection | None:
        return None if _root_key(watch) is None else _select(watch, None, training=False)

    def check(self, watch: Watch, held_out: Selection | None) -> Verdict:
        key = _root_key(watch)
        trained = self._trained.get(key)
        on_purpose = trained is not None and held_out is not None and trained.whole and held_out.whole
        # Each rank comes to the collectives below, or none does.
        states = watch.team.gather((trained is not None, on_purpose, key if isinstance(key, tuple) else None))
        if trained is None or held_out is None or not all(found for found, _, _ in states):
            return not_checked("it is not known to be cut from the same dataset as the training data")
        if any(whole for _, whole, _ in states):
            return not_checked("it is the whole training dataset, so it is not meant to be held out")
        one_dataset = states[0][2] is not None and len({signature for _, _, signature in states}) == 1
        count, examples = 0, list[int]()
        for (start, ours), (_, theirs) in zip(trained.members.chunks(), held_out.members.chunks(), strict=True):
            both = np.stack([ours, theirs])
            leaked = np.bitwise_and(*(watch.team.combine(both, dist.ReduceOp.BOR) if one_dataset else both))
            count, examples = count + count_bits(leaked), (examples + first_bits(start, leaked))[:3]
        found = watch.team.gather((count, examples))
        if not (ranks := [rank for rank, (count, _) in enumerate(found) if count]):
            return PASSED if one_dataset or len(found) == 1 else not_checked("only within each rank, which found none")
        count, examples = found[ranks[0]]
        return failed(
            f"{count} samples of the {watch.name} loader are also training samples, counting "
            f"{'all ranks' if one_dataset else f'rank {listed(ranks[:1])}'} (e.g. indices "
            f"{', '.join(map(str, examples))} of the dataset beneath them).",
            "The subsets overlap, or the split is made anew without a seed on each rank or in each stage.",
            "Split once, with generator=torch.Generator().manual_seed(0). If this loader is meant to score training "
            'data, use PartitionAudit(skip=("leakage",)).',
        )


def _root_key(watch: Watch) -> Hashable | None:
    """Name the dataset beneath the loader's Subsets: by its contents if the probes tell, so that a copy counts too."""
    probes = watch.opening.root_probes
    if not watch.sampling.indexed or probes.failure or probes.size > LARGEST_BITMAP:
        return None
    return probes.signature or _Same(beneath_subsets(watch.loader.dataset))


class _Same:
    """Equal to the wrappers of the very same object. It keeps the object alive, so that its id is not used again."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return hash(type(self))


def _select(watch: Watch, earlier: Selection | None, *, training: bool) -> Selection:
    """Add the indices that the loader's sampler names. Of any other sampler, those that are consumed will be added."""
    dataset, chosen = watch.loader.dataset, watch.chosen
    members = Bitmap(watch.opening.root_probes.size) if earlier is None else earlier.members
    takes_all, subset = chosen == range(len(dataset)), subset_indices(dataset)
    if chosen is None:
        watch.members = members
    elif takes_all and subset is None:
        members.fill()
    else:
        members.add(subset if takes_all else indices_beneath_subsets(dataset, list(chosen)))  # type: ignore[call-overload]
    whole = subset is None and (takes_all or (training and chosen is None))
    return Selection(members, whole or bool(earlier and earlier.whole))
