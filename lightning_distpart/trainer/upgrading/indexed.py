"""Choosing what a DataLoader over a map-style dataset becomes."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from lightning_distpart.audit.idsets import Sketch
from lightning_distpart.audit.probes import probe_loader
from lightning_distpart.loading.inspection import place_of
from lightning_distpart.loading.upgrade import batch_size_of, has_default_sampler, sampler_of, stock_source
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.child import LookFailed, in_child
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.source import Source
from lightning_distpart.sources.replay import Replay, listed, tell_sampler_epoch
from lightning_distpart.sources.samplers import Sampled, SampledBatches
from lightning_distpart.sources.uniform import ShuffledAlike, Uniform
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.upgrading.choice import Choice, LeftAlone, Occasion, on_all_ranks

_SKETCHED = 2**12
_MOSTLY = 0.75
_TOO_MANY_FOR_CHANCE = 3


class Draws(NamedTuple):
    """What one rank's sampler gives in an epoch."""

    digest: bytes
    total: int
    sketch: Sketch


def choose_for_dataset(loader: DataLoader[Any], occasion: Occasion, earlier: Replay | None) -> Choice:
    """``earlier`` is the replay behind the training loader that this one replaces."""
    team, sampler = occasion.team, sampler_of(loader)
    name, declared = type(sampler).__name__, any(team.gather(place_of(sampler) is not None))
    if not _all_equal(team, batch_size_of(loader)):
        raise LeftAlone("the ranks have different batch sizes")
    injects = internals.injects_samplers(occasion.trainer)
    if not (declared or injects or occasion.devices == 1):
        _require_that_splitting_is_meant(loader, occasion)
    source = on_all_ranks(team, partial(stock_source, loader, occasion.devices, training=occasion.training))
    shuffles = occasion.training and injects and not (declared or internals.overfits(occasion.trainer))
    shuffles = shuffles and not occasion.is_from_earlier_release
    split = occasion.split if occasion.training else f"{occasion.split} without padding"
    if source is None:
        return _replayed(loader, occasion, earlier, split, shuffles=shuffles)
    if source._facts().follows_sampler and not _all_equal(team, source._identity()):
        raise LeftAlone(f"{name} has other weights on each rank")
    description = f"has {source._facts().name} in place of {name}, {split}"
    if shuffles and isinstance(sampler, SequentialSampler):
        source = Uniform(source.dataset)
        description += ", and shuffled as under plain DDP"
    if type(source) is Uniform and occasion.order_seed != occasion.seed:
        source = ShuffledAlike(source, occasion.order_seed)
    return Choice(source, description)


def _require_that_splitting_is_meant(loader: DataLoader[Any], occasion: Occasion) -> None:
    """Lightning's samplers are off. People do that to protect their own sampler, or to split the data by hand."""
    team, sampler = occasion.team, sampler_of(loader)
    if not occasion.training:
        raise LeftAlone("use_distributed_sampler is off, so each rank evaluates all that it has")
    if any(team.gather(has_default_sampler(loader))) and not occasion.is_from_earlier_release:
        raise LeftAlone("use_distributed_sampler is off and it has no sampler of its own, so it is not split")
    if team.is_alone:
        return
    _require_same_dataset(loader, occasion)
    if occasion.saved is None and not occasion.is_virtual and not occasion.is_from_earlier_release:
        _require_same_samples(sampler, occasion)


def _replayed(
    loader: DataLoader[Any], occasion: Occasion, earlier: Replay | None, split: str, *, shuffles: bool
) -> Choice:
    team, seed, saved, sampler = occasion.team, occasion.seed, occasion.saved_sampler, sampler_of(loader)
    # Lightning can put its own sampler only into a batch sampler of PyTorch's kind.
    shuffles &= sampler is not loader.batch_sampler or isinstance(sampler, BatchSampler)
    replay = Replay(sampler, earlier, occasion.order_seed if shuffles else None)
    epoch = occasion.trainer.current_epoch if occasion.training else 0
    on_all_ranks(team, partial(replay.begin, seed, epoch, saved))
    epoch, order = epoch if saved is None else saved.runs[-1], "from one seed"
    if not _all_equal(team, (replay.digest(seed, epoch), replay.length)):
        _require_no_split(replay.name, team.gather(draws_of(replay(seed, epoch))), len(loader.dataset))  # type: ignore[arg-type]
        replay.follow_first_rank(team, seed, epoch)
        order = "in rank 0's order, because it gives each rank another"
    kind = SampledBatches if replay.sampler is loader.batch_sampler else Sampled
    source: Source = on_all_ranks(team, partial(kind, loader.dataset, replay))  # type: ignore[arg-type]
    return Choice(source, f"runs {replay.name} {order}, {split}")


def _require_same_dataset(loader: DataLoader[Any], occasion: Occasion) -> None:
    probes = occasion.team.gather(probe_loader(loader, keyed=True, tolerant=occasion.tolerant)[0])
    signatures = {one.signature for one in probes}
    is_seeded_alike = all(one.varies_when_seeded and one.samples == probes[0].samples for one in probes)
    if not is_seeded_alike and (None in signatures or len(signatures) > 1):
        raise LeftAlone("use_distributed_sampler is off, and the ranks may have different datasets")


def _require_same_samples(sampler: Any, occasion: Occasion) -> None:
    """Run the sampler as plain DDP would, from each rank's own generators. Splitting those draws would halve them."""
    try:
        mine = in_child(partial(_own_draws, sampler, occasion.trainer.current_epoch), sampler)
    except LookFailed as failure:
        mine = str(failure)  # type: ignore[assignment]
    ranks, name = occasion.team.gather(mine), type(sampler).__name__
    if failures := [one for one in ranks if isinstance(one, str)]:
        raise LeftAlone(f"use_distributed_sampler is off, and {name} may give each rank a share ({failures[0]})")
    if len({one.digest for one in ranks}) == 1:
        return
    shared, most = _shared_and_most(ranks)
    draws_with_replacement = most < _MOSTLY * ranks[0].total
    if draws_with_replacement or shared < _MOSTLY * most:
        raise LeftAlone(f"use_distributed_sampler is off, and {name} gives the ranks different indices")


def _require_no_split(name: str, ranks: list[Draws], dataset_size: int) -> None:
    """Rank 0's order will do for a sampler that is only unseeded. For one that splits by rank, it would lose data."""
    if are_shares(ranks, dataset_size):
        raise LeftAlone(
            f"{name} gives the ranks different indices, so it already splits by rank (set "
            "use_distributed_sampler=False, or Lightning may split it again)"
        )


def are_shares(ranks: list[Draws], dataset_size: int) -> bool:
    """Whether the ranks' draws have nothing in common, which chance would not give."""
    shared, most = _shared_and_most(ranks)
    return not shared and most * most / dataset_size >= _TOO_MANY_FOR_CHANCE


def _own_draws(sampler: Any, epoch: int) -> Draws:
    tell_sampler_epoch(sampler, epoch)
    return draws_of(listed(sampler))


def draws_of(items: list[Any]) -> Draws:
    keys = [key for item in items for key in (item if isinstance(item, list) else [item])]
    hashable: list[Hashable] = [key if isinstance(key, int) else fingerprint(key) for key in keys]
    sketch = Sketch(_SKETCHED)
    sketch.add(hashable)
    return Draws(fingerprint(items), len(keys), sketch)


def _shared_and_most(ranks: list[Draws]) -> tuple[int, int]:
    """Estimate the fewest distinct indices that a rank has in common with rank 0, and the most that any rank has."""
    scale = max(one.sketch.scale for one in ranks)
    first, *others = (one.sketch.at_scale(scale).keys() for one in ranks)
    return scale * min(len(first & other) for other in others), scale * max(map(len, [first, *others]))


def _all_equal(team: Team, value: object) -> bool:
    return all(theirs == value for theirs in team.gather(value))
