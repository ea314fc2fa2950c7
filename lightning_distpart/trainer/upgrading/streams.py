"""Choosing what a DataLoader over an ``IterableDataset`` becomes.

======================================================  ==========================================
The stream                                              Becomes
======================================================  ==========================================
is the same on all ranks, from the same global seeds    a `Stream`, split among the ranks
differs between ranks, and can be read again as it was  a presplit `Stream`
anything else                                           the user's own loader, with a common end
======================================================  ==========================================
"""

import os
from typing import Any

from torch.utils.data import DataLoader

from lightning_distpart.loading.inspection import length_of
from lightning_distpart.loading.upgrade import batch_size_of
from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.child import CAN_FORK
from lightning_distpart.runtime.rank_seeds import are_seeded_apart
from lightning_distpart.sources.libraries import is_repeatable, web_dataset
from lightning_distpart.sources.own_loader import OwnLoader
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.stream.look import StreamLook, look_at
from lightning_distpart.trainer.upgrading.choice import Choice, LeftAlone, Occasion

_SILENCE = "If that is right, PartitionedDDPStrategy(presplit=True) silences this warning."


def choose_for_stream(loader: DataLoader[Any], occasion: Occasion, *, presplit: bool) -> Choice:
    team, name = occasion.team, type(loader.dataset).__name__
    saved = occasion.saved.state.data if occasion.saved else {}
    if CAN_FORK:
        layout = Layout(occasion.rank, occasion.world_size, batch_size_of(loader))
        trained = [part for part in occasion.trainer.lightning_module.parameters() if part.requires_grad]
        looks = team.gather(look_at(loader, layout, trained))
    else:  # the readers still compare their streams as they go
        looks = team.gather(StreamLook(repeats_itself=True))
    differs = len({look.head for look in looks}) > 1 or len(set(team.gather(length_of(loader.dataset)))) > 1
    differs |= web_dataset.splits_by_rank(loader.dataset)
    is_split = presplit or differs

    reason = _why_not_a_stream(loader, occasion, looks, presplit=presplit, differs=differs)
    # A position means something only to what saved it, and the evidence may depend on the moment.
    if saved.get("source") == "Stream":
        reason, is_split = None, presplit or saved.get("presplit") is True
    elif saved.get("source") == "DataLoader":
        reason = reason or "the checkpoint was saved that way"

    if not occasion.training and (reason or (is_split and not presplit)):
        raise LeftAlone(reason or f"{name} differs between the ranks, and so is taken as already split")
    if reason:
        return _own_loader(loader, occasion, reason, looks, silent=presplit)
    if is_split:
        return _presplit(loader, occasion, silent=presplit or occasion.world_size == 1)
    if occasion.stage in ("val", "test") and looks[0].size in range(1, occasion.world_size):
        raise LeftAlone(f"it has too little data for {occasion.world_size} ranks without padding")
    stream = Stream(loader.dataset)  # type: ignore[arg-type]
    stream._kind.stated_length = length_of(loader.dataset)
    return Choice(stream, f"has Stream in place of {name}, {occasion.split}")


def _why_not_a_stream(
    loader: DataLoader[Any], occasion: Occasion, looks: list[StreamLook], *, presplit: bool, differs: bool
) -> str | None:
    """A `Stream` seeds the global generators, hides the workers from the stream, and reads it again at a resume."""
    seeded_apart = are_seeded_apart(occasion.team)
    if failure := next((look.failure for look in looks if look.failure), None):
        return failure
    if any(look.uses_model for look in looks):
        return "it acts with the model"
    if not (presplit or differs or occasion.world_size == 1):
        return None
    if not all(look.repeats_itself for look in looks):
        return "it gives other samples each time that it is read"
    if (presplit and differs) or occasion.world_size == 1:
        return None
    # Lightning seeds each rank's workers apart if it is asked to.
    workers_are_apart = loader.num_workers and os.environ.get("PL_SEED_WORKERS") == "1" and looks[0].generators
    if not seeded_apart and (workers_are_apart or len({look.generators for look in looks}) > 1):
        return "it draws from global generators that differ between the ranks"
    if loader.num_workers > 1 and not (presplit or is_repeatable(loader.dataset)):
        return "each of its workers may have a share of its own"
    return None


def _presplit(loader: DataLoader[Any], occasion: Occasion, *, silent: bool) -> Choice:
    name = type(loader.dataset).__name__
    stream = Stream(web_dataset.for_all_workers(loader.dataset, loader.num_workers), presplit=True)
    stream._kind.stated_length = _common_length(loader, occasion) if occasion.training else length_of(loader)
    warning = (
        f"The train loader's {name} differs between the ranks, so it is taken as already split: each rank keeps its "
        f"own samples, and all ranks stop when the first runs out. {_SILENCE}"
    )
    return Choice(stream, f"runs each rank's {name} as a presplit Stream", None if silent else warning)


def _own_loader(
    loader: DataLoader[Any], occasion: Occasion, reason: str, looks: list[StreamLook], *, silent: bool
) -> Choice:
    name = type(loader.dataset).__name__
    warning = (
        f"The train loader's {name} is taken as already split, and read just as you wrote it, because {reason}. All "
        "ranks stop when the first runs out. It gets no seeded augmentation, and after a restart it goes on exactly "
        f"only if it gives the same batches again. {_SILENCE}"
    )
    all_alike = len(looks) > 1 and bool(looks[0].head) and len({(look.head, look.generators) for look in looks}) == 1
    if all_alike:
        warning = (
            f"All ranks begin with the same samples of the train loader's {name}, and it cannot be split, because "
            f"{reason}. Give each rank a seed of its own, or a share of its own."
        )
    source = OwnLoader(loader, _common_length(loader, occasion))
    return Choice(source, f"runs each rank's {name} as it is", None if silent and not all_alike else warning)


def _common_length(loader: DataLoader[Any], occasion: Occasion) -> int | None:
    """Return the shortest, because ranks that stop at lengths of their own would hang."""
    lengths = occasion.team.gather(length_of(loader))
    return None if None in lengths else min(lengths)  # type: ignore[type-var]
