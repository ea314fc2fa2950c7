"""The ``leakage`` check: whether held-out samples are among those trained on, on any ranks.

It compares indices of the dataset beneath the loaders' Subsets. Unlike those in `checks`, it outlives a pass and a run,
and combines the ranks' bitmaps itself.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from lightning_distpart.audit.idsets import LARGEST_BITMAP, Bitmap, count_bits, first_indices
from lightning_distpart.audit.observe.records import Probes, Sampling
from lightning_distpart.audit.results import PASSED, Verdict, failed, for_example, not_applicable, not_checked
from lightning_distpart.data.datasets import beneath_subsets, indices_beneath_subsets, subset_indices
from lightning_distpart.distributed.agreement import Team


@dataclass
class Selection:
    """The samples that loaders take from one dataset."""

    key: Hashable
    """The signature of the dataset's contents, so that a copy counts too; or its ``id``, if the probes cannot tell."""
    dataset: object
    """Is kept where the key is its ``id``, so that no other object gets that."""
    members: Bitmap
    whole: bool = False
    """Whether nothing is known to select from the dataset."""


Selections = dict[Hashable, Selection]
"""By their keys. Those of a fit's training are kept for the validation and the tests that follow."""


def check_leakage(loader: str, held_out: Selection | None, in_training: Selections, team: Team) -> Verdict:
    """All ranks call it together."""
    trained = held_out and in_training.get(held_out.key)
    # The early returns go by all ranks, so that each comes to the collectives below, or none does.
    if not all(team.gather(bool(trained))) or not trained or not held_out:
        return not_checked("this needs training and held-out data that are Subsets of the same dataset")
    if any(team.gather(trained.whole and held_out.whole)):
        return not_applicable("it is the whole training dataset, so it is not meant to be held out")
    signatures = set(team.gather(trained.key if trained.dataset is None else None))
    one_dataset = len(signatures) == 1 and None not in signatures
    found = team.gather(_leaked(trained.members, held_out.members, team if one_dataset else Team(1)))
    for count, examples in found:
        if count:
            return failed(
                f"{count} samples of the {loader} loader are also training samples{for_example(examples)}. Those are "
                "indices of the dataset beneath them.\nThe subsets overlap, or the split is made anew without a seed "
                "on each rank or in each stage.\nSplit once, with generator=torch.Generator().manual_seed(0). If this "
                'loader is meant to score training data, use PartitionAudit(skip=("leakage",)).'
            )
    return PASSED if one_dataset or len(found) == 1 else not_checked("only within each rank, which found none")


def _leaked(trained: Bitmap, held_out: Bitmap, team: Team) -> tuple[int, list[int]]:
    """Return how many indices are in both sets, and the first few. Each set is the union of the team's."""
    count = 0
    examples: list[int] = []
    for number, chunks in enumerate(zip(trained.chunks(), held_out.chunks(), strict=True)):
        in_training, in_held_out = team.combine(np.stack(chunks), dist.ReduceOp.BOR)
        leaked = in_training & in_held_out
        count += count_bits(leaked)
        examples += first_indices(leaked, number)
    return count, examples


def select(dataset: Any, sampling: Sampling, probes: Probes, known: Selections, *, training: bool) -> Selection | None:
    """Add a loader's indices to what is ``known`` of its dataset. Return None if it has none to compare.

    The ``probes`` are those of the dataset beneath any Subsets. If the sampler does not name its indices beforehand,
    the caller adds them as they are consumed.
    """
    chosen = sampling.chosen
    signature = probes.signature
    if sampling.packed_rows:  # the probes are of rows, and a pass over those takes all the documents
        dataset = dataset.dataset
        chosen = range(len(dataset))
        signature = None
    elif probes.failure and not probes.unread:
        return None
    root = beneath_subsets(dataset)
    if len(root) > LARGEST_BITMAP:
        return None
    key = signature or id(root)
    selection = known.get(key) or Selection(key, None if signature else root, Bitmap(len(root)))
    takes_all = chosen == range(len(dataset))
    try:
        if not takes_all:
            selection.members.add(indices_beneath_subsets(dataset, list(chosen or ())))
        elif (subset := subset_indices(dataset)) is not None:
            selection.members.add(subset)
        else:
            selection.members.fill()
    except TypeError:  # a dataset that was not probed may have keys that are not positions
        return None
    selection.whole |= root is dataset and (takes_all or (training and chosen is None))
    known[key] = selection
    return selection
