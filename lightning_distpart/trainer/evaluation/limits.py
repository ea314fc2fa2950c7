"""Refusing uneven evaluation steps that would hang, before the loader is read. All ranks call these together."""

from itertools import accumulate
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.core.schedule import Schedule
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.trainer.internals.state import shards_the_model


def require_unsharded_model(trainer: Trainer, why_uneven: str) -> None:
    if shards_the_model(trainer):
        cause = why_uneven.removesuffix(", or sync")
        raise ValueError(f"The model is sharded, so all ranks must take each evaluation step, but {cause}.")


def require_safe_limit(trainer: Any, schedule: Schedule, limit: int | float) -> None:
    """Refuse a ``limit_*_batches`` under which ranks with uneven steps would hang."""
    team = Team(trainer.world_size)
    if trainer.sanity_checking:
        _require_same_last_task(team, schedule, trainer.num_sanity_val_steps)
    if 0 < limit < 1 and (length := schedule.plan.length()):
        fewest = min(team.gather(length))
        if int(fewest * limit) == 0:
            raise ValueError(
                f"A limit of {limit} of {fewest} evaluation batches leaves some ranks with none. "
                "Raise the limit, or give it as a number of batches."
            )


def _require_same_last_task(team: Team, schedule: Schedule, limit: float) -> None:
    """Ranks that are cut off in different tasks would sync different metrics."""
    lengths: list[Any] = [plan.length() for plan in schedule.plan.task_plans().values()]
    if not lengths or None in lengths:
        return
    starts = accumulate(filter(None, lengths), initial=0)
    if not team.all_equal(sum(start < min(limit, sum(lengths)) for start in starts)):
        raise ValueError(
            "The sanity check would be cut off in different tasks on different ranks, and hang. "
            "Give each task batches of 2 or more, or change num_sanity_val_steps."
        )
