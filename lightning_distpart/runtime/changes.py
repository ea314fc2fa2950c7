"""Where a resume goes on when the data or the seed is not what was saved."""

import warnings
from collections.abc import Mapping
from typing import Literal, get_args

from lightning_distpart.errors import PartitionWarning, ResumeError
from lightning_distpart.runtime.plan import Plan
from lightning_distpart.runtime.source import Identity
from lightning_distpart.runtime.state import Cursor, SavedState

OnDataChange = Literal["raise", "warn", "restart"]
DATA_CHANGE_POLICIES = get_args(OnDataChange)
# When one of these changes, a feed's location means nothing any more.
_SHAPES = {"source", "presplit", "shards", "shard names", "sizes", "on_exhausted", "mix", "lengths", "max_tokens"}


def resume_cursor(saved: SavedState, plan: Plan, policy: OnDataChange) -> Cursor:
    """Return where to go on with the plan's seed and data. The first row that fits decides:

    ==================================================  =========================================
    nothing has changed                                 the saved cursor
    between epochs, with no place carried over          the next epoch, on the new data
    mid-epoch, with "raise"                             `ResumeError`
    the location has lost its meaning                   the epoch's start, and the data's too
    "restart"                                           the epoch's start; tasks keep their place
    "warn", or between epochs with a place carried      the same position in the new order
    ==================================================  =========================================
    """
    data = plan.source._identity()
    before, now = {"seed": saved.seed, **saved.data}, {"seed": plan.context.seed, **data}
    if not (changed := _changed_names(before, now)):
        return saved.cursor
    changes = "; ".join(f"{name} was {before.get(name)!r} and is now {now.get(name)!r}" for name in changed)
    epoch, position, location, _ = saved.cursor
    mid_epoch = position > 0 and not saved.epoch_finished
    carries_place = plan.runs_on and location is not None
    boundary = _epoch_boundary(saved, data)
    restarts = f"Epoch {epoch + 1} starts afresh." if saved.epoch_finished else f"Epoch {epoch} starts again."

    if not mid_epoch and not carries_place:
        cursor, outcome = boundary, "No epoch was under way, so the next one uses the new data."
    elif mid_epoch and policy == "raise":
        raise ResumeError(
            f"Cannot resume at {'sample' if location is None else 'step'} {position} of epoch {epoch}, because "
            f"the data has changed: {changes}. "
            "Restore what changed, or pass on_data_change='restart' to start that epoch again, "
            "or on_data_change='warn' to go on from the same position in the new order."
        )
    elif not ("num_samples" in saved.data and "num_samples" in data) and is_reshaped(saved.data, data):
        cursor, outcome = boundary, restarts
    elif policy == "restart":
        kept = None if location is None else plan.location_for_restart(location)
        cursor, outcome = boundary._replace(location=kept), restarts
    else:
        cursor = saved.cursor
        if "num_samples" in data:
            cursor = Cursor(epoch, min(position, int(data["num_samples"])))
        outcome = f"The rest of {'this pass' if plan.runs_on else f'epoch {epoch}'} may repeat or miss samples."
    warnings.warn(f"The data has changed since it was saved: {changes}. {outcome}", PartitionWarning, stacklevel=3)
    return cursor


def is_reshaped(saved: Identity, current: Identity) -> bool:
    """Whether a feed's location has lost its meaning. A task that was added or removed does not disturb the others."""
    kept_tasks = {name.rpartition(": ")[0] for name in saved.keys() & current.keys()}
    for name in _changed_names(saved, current):
        task, _, fact = name.rpartition(": ")  # a task's facts are named "task: fact"
        if task in kept_tasks and fact in _SHAPES:
            return True
    return False


def _changed_names(saved: Mapping[str, object], current: Mapping[str, object]) -> list[str]:
    return [name for name in {**saved, **current} if saved.get(name) != current.get(name)]


def _epoch_boundary(saved: SavedState, data: Identity) -> Cursor:
    """Return the end of the saved epoch on the new data if that epoch was finished, and else its start."""
    epoch, position = saved.cursor[:2]
    if not saved.epoch_finished:
        return Cursor(epoch, 0)
    if "num_samples" in data:
        return Cursor(epoch, int(data["num_samples"]))
    return Cursor(epoch, position, ended=True)
