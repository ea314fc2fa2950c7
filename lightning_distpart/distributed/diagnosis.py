"""The words that say which rank is missing, and what it is doing.

`whereabouts` describes this rank, for the `Status` that its watchdog publishes. `diagnose` reads all ranks' statuses.
"""

import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from lightning_distpart.distributed.activity import WAITS_FOR_WORKERS, busy_workers, innermost

_MOST_LISTED = 4
_NOT_THE_USERS = {
    "lightning",
    "lightning_distpart",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "torch",
    "torchmetrics",
    "tqdm",
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Place(NamedTuple):
    """How far a Trainer or a loop has come."""

    within: str
    """Continues "rank 1 has been ...", as in "in training_step"."""
    step: str = ""
    """As in "at step 412"."""
    hint: str | None = None
    """A likely cause, if a collective here should hang."""


class Counts(NamedTuple):
    """The collectives that a rank has begun. One that has begun fewer than the others is holding them up."""

    group: int = 0
    """In the default process group."""
    team: int = 0
    """Of this package."""


class Status(NamedTuple):
    """What a rank says of itself."""

    rank: int
    doing: str
    """Continues "rank 1 ...", as in "has been reading shard 7 for 8 s, at step 412"."""
    counts: Counts
    place: Place | None = None
    """None once it has left its run or pass, and answers no more questions."""
    question: int = 0
    """The last one that it has seen."""
    last_batch: int = 0
    """As in `TeamProgress`."""
    failure: str | None = None
    gave_up: bool = False
    """Whether the failure is only that of a wait for the others."""
    attempt: str = ""
    host: str = ""


class Answers(NamedTuple):
    """What the other ranks have said."""

    statuses: Mapping[int, Status]
    silent: Sequence[int] = ()
    """Those that should have answered. A rank that has never given a status is not in ``statuses`` either."""
    store_is_lost: bool = False


class TeamWait(NamedTuple):
    """One of this package's own waits."""

    since: float
    limit: float
    awaited: int | None
    """The rank, if it is for only one."""


class Diagnosis(NamedTuple):
    """Why a rank waits in vain."""

    text: str
    missing: list[int]
    """The ranks that have not come to its collective, the furthest behind first."""
    stuck: list[int]
    """Those of them that are still in their run, with no error to end it."""


def whereabouts(place: Place, since: float, thread: int) -> str:
    """Return the words that follow "rank 1". ``since`` is when it came to the place."""
    top = sys._current_frames().get(thread)
    frames = [frame for frame, _ in walk_stack(top)] if top else []
    what = place.within
    suffix = ""
    if any(frame.f_code.co_name == WAITS_FOR_WORKERS for frame in frames):
        what = "waiting for a batch from its workers"
        if workers := busy_workers():
            since, worker, _, what = workers[0]
            suffix = f" (in worker {worker})"
    else:
        if frame := next(filter(_is_the_users, frames), None):
            suffix = f" (in {frame.f_code.co_name}, {Path(frame.f_code.co_filename).name}:{frame.f_lineno})"
        if activity := innermost():
            what = activity.describe()
            since = activity.since
    step = place.step and f", {place.step}"
    return f"has been {what} for {duration(time.monotonic() - since)}{step}{suffix}"


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not is_standard and str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS


def diagnose(mine: Status, answers: Answers, wait: TeamWait | None) -> Diagnosis:
    """Say why this rank waits in vain: in one of our own waits, or else in the default process group."""
    others = sorted(answers.statuses.values())
    missing = _missing(mine, answers, wait)
    stuck = [status.rank for status in others if status.place and status.rank in missing]
    if failed := next((status for status in others if status.failure and not status.gave_up), None):
        stuck = []  # they are only late
        cause = f"Another rank failed: rank {failed.rank} raised {failed.failure}"
    elif missing and not answers.store_is_lost:
        count = "A rank is" if len(missing) == 1 else f"{len(missing)} ranks are"
        cause = f"{count} missing: {_listed(missing, answers)}."
    elif quitter := next((status for status in others if status.gave_up), None):
        cause = f"Rank {quitter.rank} has given up waiting, and said: {quitter.failure}"
    elif answers.store_is_lost:
        cause = "The process group's store does not answer. Its host, which is usually rank 0, has ended or is frozen."
    elif elsewhere := [status.rank for status in others if status.place != mine.place]:
        cause = f"The ranks are in different collectives: this one {mine.doing}, but {_listed(elsewhere, answers)}."
    else:
        cause = "All ranks have come to this collective, so the network is the likely cause."
    hints = [status.place.hint for status in (mine, *others) if status.place and status.place.hint]
    return Diagnosis(" ".join([cause, *hints[:1]]), missing, stuck)


def _missing(mine: Status, answers: Answers, wait: TeamWait | None) -> list[int]:
    if wait and wait.awaited is not None:
        return [wait.awaited]
    behind = [
        status
        for status in answers.statuses.values()
        if (status.counts.team < mine.counts.team if wait else status.counts.group < mine.counts.group)
        and status.rank not in answers.silent
        and not status.gave_up
    ]
    behind.sort(key=lambda status: (status.place is None, sum(status.counts), status.rank))
    return [*answers.silent, *(status.rank for status in behind)]


def _listed(ranks: Sequence[int], answers: Answers) -> str:
    clauses = []
    for rank in ranks[:_MOST_LISTED]:
        status = answers.statuses.get(rank)
        if status is None:
            doing = "has not come to its first loader or run"
        elif rank in answers.silent:
            doing = (
                f"does not answer, so its process on {status.host} has died, is cut off, is frozen, "
                "or is stuck in code that holds the GIL"
            )
        else:
            doing = status.doing
        clauses.append(f"rank {rank} {doing}")
    if more := len(ranks) - len(clauses):
        clauses.append(f"and {more} more")
    return "; ".join(clauses)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
