"""Choosing what a DataLoader over a map-style dataset becomes."""

from collections.abc import Hashable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from lightning_distpart.audit.observe.probes import probe_loader
from lightning_distpart.core.source import Source
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.loading.inspection import place_of
from lightning_distpart.loading.upgrade import batch_size_of, has_default_sampler, sampler_of, stock_source
from lightning_distpart.sources.adapters.replay import Replay, listed, tell_sampler_epoch
from lightning_distpart.sources.adapters.samplers import Sampled, SampledBatches, SamplerWeights
from lightning_distpart.sources.uniform import ShuffledAlike, Uniform
from lightning_distpart.trainer.internals.loaders import injects_samplers, overfits
from lightning_distpart.trainer.upgrading.choice import LeftAlone, Occasion, on_all_ranks
from lightning_distpart.workers.child import in_child

_MOSTLY = 0.75
_TOO_MANY_FOR_CHANCE = 3


def choose_for_dataset(loader: DataLoader[Any], occasion: Occasion, earlier: Replay | None) -> Source:
    """``earlier`` is the replay behind the training loader that this one replaces."""
    team = occasion.team
    trainer = occasion.trainer
    sampler = sampler_of(loader)
    devices = occasion.virtual_devices or occasion.world_size
    declared = any(team.gather(place_of(sampler) is not None))
    if not team.all_equal(batch_size_of(loader)):
        raise LeftAlone("the ranks have different batch sizes")
    injects = injects_samplers(trainer)
    if not (declared or injects or devices == 1):
        _require_that_splitting_is_meant(loader, occasion)
    source = on_all_ranks(team, lambda: stock_source(loader, devices, training=occasion.training))
    shuffles = occasion.training and injects and not (declared or overfits(trainer) or occasion.is_from_earlier_release)
    if source is None:
        return _replayed(loader, occasion, earlier, shuffles=shuffles)
    if isinstance(source, SamplerWeights) and not team.all_equal(source._identity()):
        raise LeftAlone("its sampler has other weights on each rank")
    if shuffles and isinstance(sampler, SequentialSampler):  # as under plain DDP
        source = Uniform(source.dataset)
    if type(source) is Uniform and occasion.order_seed != occasion.seed:
        return ShuffledAlike(source, occasion.order_seed)
    return source


def _require_that_splitting_is_meant(loader: DataLoader[Any], occasion: Occasion) -> None:
    """Lightning's samplers are off. People do that to protect their own sampler, or to split the data by hand."""
    team = occasion.team
    is_new_run = not occasion.is_from_earlier_release
    if not occasion.training:
        raise LeftAlone("use_distributed_sampler is off, so each rank evaluates all that it has")
    if any(team.gather(has_default_sampler(loader))) and is_new_run:
        raise LeftAlone("use_distributed_sampler is off and it has no sampler of its own, so it is not split")
    if team.is_alone:
        return
    probes = team.gather(probe_loader(loader, keyed=True, tolerant=occasion.tolerant)[0])
    signatures = {one.signature for one in probes}
    is_seeded_alike = all(one.varies_when_seeded and one.samples == probes[0].samples for one in probes)
    if not is_seeded_alike and (None in signatures or len(signatures) > 1):
        raise LeftAlone("use_distributed_sampler is off, and the ranks may have different datasets")
    if is_new_run and not (occasion.saved or occasion.virtual_devices):
        _require_same_draws(team, sampler_of(loader), occasion.trainer.current_epoch)


def _require_same_draws(team: Team, sampler: Any, epoch: int) -> None:
    """Run the sampler as plain DDP would, from each rank's own generators. Splitting those draws would halve them."""

    def draw() -> list[Hashable]:
        tell_sampler_epoch(sampler, epoch)
        return _keys_in(listed(sampler))

    keys = on_all_ranks(team, lambda: in_child(draw, sampler))
    if team.all_equal(fingerprint(keys)):
        return
    shared, most = _shared_and_most(team, keys)
    draws_with_replacement = most < _MOSTLY * team.from_first(len(keys))
    if draws_with_replacement or shared < _MOSTLY * most:
        raise LeftAlone("use_distributed_sampler is off, and its sampler gives the ranks different indices")


def _replayed(loader: DataLoader[Any], occasion: Occasion, earlier: Replay | None, *, shuffles: bool) -> Source:
    team = occasion.team
    saved = occasion.saved_sampler
    dataset: Any = loader.dataset
    sampler = sampler_of(loader)
    kind = SampledBatches if sampler is loader.batch_sampler else Sampled
    # Lightning can put its own sampler only into a batch sampler of PyTorch's kind.
    shuffles &= kind is Sampled or isinstance(sampler, BatchSampler)
    replay = Replay(sampler, earlier, occasion.order_seed if shuffles else None)
    epoch = occasion.trainer.current_epoch if occasion.training else 0
    on_all_ranks(team, lambda: replay.begin(occasion.seed, epoch, saved))
    if not agree_on_order(team, replay, dataset):
        raise LeftAlone(
            f"{replay.name} gives the ranks different indices, so it already splits by rank (set "
            "use_distributed_sampler=False, or Lightning may split it again)"
        )
    return on_all_ranks(team, lambda: kind(dataset, replay))


def agree_on_order(team: Team, replay: Replay, dataset: Any) -> bool:
    """Give all ranks rank 0's last listing, which will do for a sampler that is only unseeded.

    Return False if it would lose data, because the ranks' listings have nothing in common, which chance would not give.
    """
    if team.all_equal((replay.last.digest, replay.length)):
        return True
    shared, most = _shared_and_most(team, _keys_in(replay.last.items))
    replay.last, replay.length = team.from_first((replay.last, replay.length))
    return shared > 0 or most * most / len(dataset) < _TOO_MANY_FOR_CHANCE


def _keys_in(items: list[Any]) -> list[Hashable]:
    keys = (key for item in items for key in (item if isinstance(item, list) else [item]))
    return [key if isinstance(key, int) else fingerprint(key) for key in keys]


def _shared_and_most(team: Team, keys: list[Hashable]) -> tuple[int, int]:
    """Return the fewest distinct keys that a rank has in common with rank 0, and the most that any rank has."""
    distinct = set(keys)
    shared = distinct & team.from_first(distinct)
    return min(team.gather(len(shared))), max(team.gather(len(distinct)))
