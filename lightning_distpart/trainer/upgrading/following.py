"""Taking up, before each pass, what the user has changed in the samplers behind upgraded loaders."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.sources.samplers import Replayed
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.upgrading.indexed import are_shares, draws_of


def follow_samplers(trainer: Trainer, loaders: Any, *, keeps_lengths: bool = False) -> dict[int, int]:
    """All ranks call it together. Return the new lengths of the loaders that have one, by their places."""
    lengths = {}
    for place, loader in enumerate(flatten(loaders)):
        if isinstance(loader, PartitionedLoader) and loader.source._facts().follows_sampler:
            team, before = Team(trainer.world_size), loader.sampler.plan.length()
            _follow(loader, team, trainer.current_epoch)
            if not keeps_lengths:
                loader.source._follow_length(team)
            if (length := loader.sampler.plan.length()) is not None and length != before:
                lengths[place] = len(loader)
    return lengths


def _follow(loader: PartitionedLoader, team: Team, trainer_epoch: int) -> None:
    source, schedule = loader.source, loader.sampler
    seed, epoch, ledger = schedule.seed, schedule.plan.first_pass(Cursor(trainer_epoch, 0)), schedule.ledger
    with team.failing_together():
        source._reread_sampler()
        draws = source._draws(seed, epoch)
    ranks_differ = any(theirs != draws for theirs in team.gather(draws))
    if not isinstance(source, Replayed):
        if ranks_differ:
            line = (
                "The sampler's weights have come to differ between the ranks. Each rank draws by its own, as under "
                "plain DDP, so the run depends on the device count, and a resume is not exact."
            )
            ledger.warn(line, rank=loader.rank, dropped=0)
        return
    replay = source.replay
    if ranks_differ and are_shares(team.gather(draws_of(replay(seed, epoch))), len(source.dataset)):
        replay.join_ranks(team, loader.rank, seed, epoch)
        ledger.say(
            f"{replay.name} has come to give each rank a share of its own, so they are joined.", rank=loader.rank
        )
    elif ranks_differ:
        replay.follow_first_rank(team, seed, epoch)
        ledger.say(f"{replay.name} gives each rank another order, so all ranks take rank 0's.", rank=loader.rank)
    if replay.resumed_inexactly(seed, epoch):
        line = (
            f"The resume is not exact: {replay.name} does not give the order that it gave before the checkpoint, so "
            "an epoch that was under way may repeat some samples and miss others. It is unseeded, or has changed. "
            "Give it a seed, or draw from the global generators."
        )
        ledger.warn(line, rank=loader.rank, dropped=0)
