"""Taking up, before each pass, what the user has changed in the samplers behind upgraded loaders."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.core.state import Cursor
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import RankMismatchError
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.sources.adapters.replay import Replay
from lightning_distpart.sources.adapters.samplers import Replayed, SamplerWeights
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.upgrading.indexed import agree_on_order


def follow_samplers(trainer: Trainer, loaders: Any, *, keeps_lengths: bool = False) -> dict[int, int]:
    """All ranks call it together. Return the new lengths of the loaders that have one, by their places."""
    team = Team(trainer.world_size)
    lengths = {}
    for place, loader in enumerate(flatten(loaders)):
        if isinstance(loader, PartitionedLoader) and isinstance(source := loader.source, Replayed | SamplerWeights):
            plan = loader.sampler.plan
            before = plan.length()
            if isinstance(source, Replayed):
                _follow_order(loader, source.replay, team, plan.first_pass(Cursor(trainer.current_epoch, 0)))
            else:
                _follow_weights(loader, source, team)
            if not keeps_lengths:
                source._follow_length()
            if plan.length() not in (None, before):
                lengths[place] = len(loader)
    return lengths


def _follow_weights(loader: PartitionedLoader, source: SamplerWeights, team: Team) -> None:
    with team.failing_together():
        weighted = source._reread_sampler()
    team.require_agreement("the sampler", {"num_samples": weighted.num_samples}, "Give it one length on all ranks.")
    if not team.all_equal(weighted._identity()):
        loader.sampler.ledger.warn(
            "The sampler's weights have come to differ between the ranks. Each rank draws by its own, as under "
            "plain DDP, so the run depends on the device count, and a resume is not exact."
        )


def _follow_order(loader: PartitionedLoader, replay: Replay, team: Team, epoch: int) -> None:
    with team.failing_together():
        replay.renew(loader.sampler.seed, epoch)
    if not agree_on_order(team, replay, loader.source.dataset):
        raise RankMismatchError(
            f"{replay.name} has come to give each rank a share of its own, which would be split again. Let it give "
            "all the indices on every rank. Or give it the attributes rank and num_replicas, and set "
            "use_distributed_sampler=False."
        )
    if replay.resumed_inexactly():
        loader.sampler.ledger.warn(
            f"The resume is not exact: {replay.name} does not give the order that it gave before the checkpoint, so "
            "an epoch that was under way may repeat some samples and miss others. It is unseeded, or has changed. "
            "Give it a seed, or draw from the global generators."
        )
