"""Where a resume goes on when the data or the seed is not what was saved."""

import warnings
from dataclasses import replace
from typing import Literal, get_args

from lightning_distpart.errors import PartitionWarning, ResumeError
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Adapted, Plan, SavedData
from lightning_distpart.runtime.source import Identity
from lightning_distpart.runtime.state import Cursor, SavedState

OnDataChange = Literal["raise", "warn", "restart"]
DATA_CHANGE_POLICIES = get_args(OnDataChange)


def resume_cursor(saved: SavedState, plan: Plan, policy: OnDataChange, ledger: Ledger) -> Cursor:
    """Return where to go on with the plan's seed and data. The first row that fits decides:

    ==================================================  =================================================
    nothing has changed                                 the saved cursor
    between epochs, with no place carried over          the next epoch, on the new data
    mid-epoch, with "raise"                             `ResumeError`
    the location has lost its meaning                   the epoch's start, and the data's too
    mid-epoch, with "restart"                           the epoch's start; what runs on keeps its place
    "warn", or between epochs with a place carried      the same step, and the place in the new data
    ==================================================  =================================================
    """
    data, before = plan.source._identity(), _saved_data(saved, plan)
    epoch, position, location, _ = saved.cursor
    is_mid_pass = location is not None and (plan.runs_on or (position > 0 and not saved.epoch_finished))
    # Packed and bucketed streams never had the older order, though they were saved with its version.
    is_first_format = saved.read_as == 1 and saved.data["source"] in ("Stream", "MultiTask")
    if is_first_format and is_mid_pass and plan.source._reordered_since_version_1():
        warnings.warn(
            "This position was saved in format version 1, when the stream's shuffle or its own generator was "
            "seeded otherwise. The rest of this pass may repeat or miss samples; later passes are whole. "
            "To avoid that, start from the weights alone.",
            PartitionWarning,
            stacklevel=3,
        )
    if not (changes := _changes(saved, before, plan)):
        if location is None or policy != "warn":
            return saved.cursor
        return saved.cursor._replace(location=plan.adapt(location, before, strict=False).location)
    mid_epoch = position > 0 and not saved.epoch_finished
    carries_place = plan.runs_on and location is not None
    if mid_epoch and policy == "raise":
        raise ResumeError(
            f"Cannot resume at {'sample' if location is None else 'step'} {position} of epoch {epoch}, because "
            f"the data has changed: {changes}. "
            "Restore what changed, or pass on_data_change='restart' to start that epoch again, "
            "or on_data_change='warn' to go on from the same position with the new data."
        )
    boundary = _epoch_boundary(saved, data)
    restarts = f"Epoch {epoch + 1} starts afresh." if saved.epoch_finished else f"Epoch {epoch} starts again."
    adapted = Adapted(None)
    if location is not None and (mid_epoch or carries_place) and "num_samples" not in data:
        adapted = plan.adapt(location, before, strict=policy != "warn")
    is_indexed = "num_samples" in data and "num_samples" in saved.data

    if not mid_epoch and not carries_place:
        cursor, outcome = boundary, "No epoch was under way, so the next one uses the new data."
    elif adapted.location is None and not is_indexed:
        cursor, outcome = boundary, restarts
    elif mid_epoch and policy == "restart":
        kept = None if adapted.location is None else plan.location_for_restart(adapted.location)
        cursor, outcome = boundary._replace(location=kept), restarts
        if kept is not None:
            outcome += f" {_outcome(adapted, plan, epoch)}"
    elif is_indexed:
        cursor, outcome = Cursor(epoch, min(position, int(data["num_samples"]))), _outcome(adapted, plan, epoch)
    else:
        cursor, outcome = saved.cursor._replace(location=adapted.location), _outcome(adapted, plan, epoch)
    line = f"The data has changed since it was saved: {changes}. {outcome}"
    warnings.warn(line, PartitionWarning, stacklevel=3)
    if plan.shard_changes(before):
        ledger.say(line, rank=plan.layout().rank)
    return cursor


def cursor_after_reload(saved: SavedState, plan: Plan, ledger: Ledger) -> Cursor:
    """Return where a loader that was made anew between two epochs goes on. Its data may well be other data."""
    if saved.cursor.location is None:
        return saved.cursor
    before = replace(_saved_data(saved, plan), same_folders=True)
    adapted = plan.adapt(saved.cursor.location, before, strict=False) if plan.runs_on else Adapted(None)
    rank = plan.layout().rank
    if changes := _changes(saved, before, plan):
        outcome = "It starts afresh." if adapted.location is None else _outcome(adapted, plan, saved.cursor.epoch)
        ledger.say(f"The reloaded loader has other data: {changes}. {outcome}", rank=rank)
    elif plan.source._facts().streamed:
        line = "The reloaded loader has a new source, so it reads its stream again up to its place."
        ledger.say(f"{line} If the data never changes, give it the same source object each time.", rank=rank)
    if adapted.location is None:
        return Cursor(saved.cursor.epoch, 0)
    return saved.cursor._replace(location=adapted.location)


def _saved_data(saved: SavedState, plan: Plan) -> SavedData:
    return SavedData(saved.seed == plan.context.seed, saved.data, saved.shards)


def _changes(saved: SavedState, before: SavedData, plan: Plan) -> str:
    old, now = {"seed": saved.seed, **saved.data}, {"seed": plan.context.seed, **plan.source._identity()}
    changed = [name for name in {**old, **now} if old.get(name) != now.get(name)]
    if "source" in changed or "tasks" in changed:  # the settings that only one side has would bury that
        changed = [name for name in changed if name in old and name in now]
    facts = [f"{name} was {old.get(name)!r} and is now {now.get(name)!r}" for name in changed]
    return "; ".join([*plan.shard_changes(before), *facts])


def _outcome(adapted: Adapted, plan: Plan, epoch: int) -> str:
    sentences = [f"The task {name!r} starts again from its beginning." for name in adapted.restarted]
    if not adapted.exact:
        sentences.append(f"The rest of {'this pass' if plan.runs_on else f'epoch {epoch}'} may repeat or miss samples.")
    return " ".join(sentences) or "The pass goes on with what it has not read, and with any new shards."


def _epoch_boundary(saved: SavedState, data: Identity) -> Cursor:
    """Return the end of the saved epoch on the new data if that epoch was finished, and else its start."""
    epoch, position = saved.cursor[:2]
    if not saved.epoch_finished:
        return Cursor(epoch, 0)
    if "num_samples" in data:
        return Cursor(epoch, int(data["num_samples"]))
    return Cursor(epoch, position, ended=True)
