"""Where a resume goes on when the data or the seed is not what was saved.

A plan says whether a saved location still means something (`Plan.adapt`). The rules here turn that, and the user's
``on_data_change``, into a cursor and a sentence for the user.
"""

from dataclasses import replace
from typing import Literal, get_args

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Adapted, Plan, SavedData
from lightning_distpart.core.state import Cursor, SavedState
from lightning_distpart.errors import ResumeError, warn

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
    saved = plan.migrated(saved)
    before = _saved_data(saved, plan)
    epoch, position, location, _ = saved.cursor
    mid_epoch = position > 0 and not saved.epoch_finished
    is_mid_pass = mid_epoch or (plan.runs_on and location is not None)
    # Packed and bucketed streams never had the older order, though they were saved with its version.
    is_first_format = saved.read_as == 1 and saved.data["source"] in ("Stream", "MultiTask")
    if is_first_format and is_mid_pass and plan.source._reordered_since_version_1():
        warn(
            "This position was saved in format version 1, when the stream's shuffle or its own generator was "
            "seeded otherwise. The rest of this pass may repeat or miss samples; later passes are whole. "
            "To avoid that, start from the weights alone."
        )
    if not (changes := _changes(saved, before, plan)):
        if location is None or policy != "warn":
            return saved.cursor
        return saved.cursor._replace(location=plan.adapt(location, before, strict=False).location)
    if mid_epoch and policy == "raise":
        raise ResumeError(
            f"Cannot resume at {'sample' if location is None else 'step'} {position} of epoch {epoch}, because "
            f"the data has changed: {changes}. "
            "Restore what changed, or pass on_data_change='restart' to start that epoch again, "
            "or on_data_change='warn' to go on from the same position with the new data."
        )
    size = int(plan.source._identity().get("num_samples", 0))  # only an indexed source has one
    adapted = Adapted(None)
    if location is not None and is_mid_pass and not size:
        adapted = plan.adapt(location, before, strict=policy != "warn")

    if mid_epoch and policy == "restart":
        cursor = Cursor(epoch, 0, adapted.location and plan.location_for_restart(adapted.location))
    elif adapted.location is not None:
        cursor = saved.cursor._replace(location=adapted.location)
    elif saved.epoch_finished:
        cursor = Cursor(epoch, size or position, ended=not size)
    else:  # only a position that counts samples, then and now, keeps its meaning
        cursor = Cursor(epoch, min(position, size) if "num_samples" in saved.data else 0)

    line = f"The data has changed since it was saved: {changes}."
    if mid_epoch and not cursor.position:
        line += f" Epoch {epoch} starts again."
    for name in adapted.restarted:
        line += f" The task {name!r} starts again from its beginning."
    if is_mid_pass and not adapted.exact:
        line += " The pass that was under way may repeat or miss samples."
    warn(line)
    if plan.shard_changes(before):
        ledger.say(line)
    return cursor


def cursor_after_reload(saved: SavedState, plan: Plan, ledger: Ledger) -> Cursor:
    """Return where a loader that was made anew between two epochs goes on. Its data may well be other data."""
    epoch, _, location, _ = saved.cursor
    if location is None:
        return saved.cursor
    before = replace(_saved_data(saved, plan), same_folders=True)
    if changes := _changes(saved, before, plan):
        ledger.say(f"The reloaded loader has other data: {changes}. What cannot go on from its place starts afresh.")
    if not plan.runs_on or (location := plan.adapt(location, before, strict=False).location) is None:
        return Cursor(epoch, 0)
    if plan.source._facts().streamed and not changes:
        ledger.say(
            "The reloaded loader has a new source, so it reads its stream again up to its place. "
            "If the data never changes, give it the same source object each time."
        )
    return saved.cursor._replace(location=location)


def _saved_data(saved: SavedState, plan: Plan) -> SavedData:
    return SavedData(saved.seed == plan.context.seed, saved.data, saved.shards)


def _changes(saved: SavedState, before: SavedData, plan: Plan) -> str:
    """Say what differs from the saved data, or nothing."""
    old = {"seed": saved.seed, **saved.data}
    now = {"seed": plan.context.seed, **plan.source._identity()}
    changed = [name for name in {**old, **now} if old.get(name) != now.get(name)]
    if "source" in changed or "tasks" in changed:  # the settings that only one side has would bury that
        changed = [name for name in changed if name in old and name in now]
    facts = [f"{name} was {old.get(name)!r} and is now {now.get(name)!r}" for name in changed]
    return "; ".join([*plan.shard_changes(before), *facts])
