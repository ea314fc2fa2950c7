"""When the watchdog runs, and what is added to an error on its way out.

A `Watch` keeps the process's one `Watchdog` running, for a Trainer's run or a loader's pass. `waiting` goes around each
of this package's waits for other ranks, so that the watchdog sees the wait, and its error names the missing rank.
"""

import atexit
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from lightning_distpart.distributed.activity import DEAD_WORKER, Activity, add_to_error, name_dead_workers
from lightning_distpart.distributed.diagnosis import Place, Status, TeamWait
from lightning_distpart.distributed.ranks import in_process_group
from lightning_distpart.distributed.watchdog import Watchdog, team_progress
from lightning_distpart.errors import error_text

# Gloo raises a plain RuntimeError, which only its source file's name tells from any other.
_FROM_A_BACKEND = re.compile(r"gloo[/\\]transport|Connection (closed|reset) by peer|Application timeout caused pair")
_LONGEST_FAILURE = 2000
_STUCK_RANKS = "_stuck_ranks"  # an attribute of an error that has its diagnosis

_watchdog: Watchdog | None = None
_watches: list["Watch"] = []
_inherited: list[object] = []
"""The watchdog and the process group of the process that this one was forked from."""


@dataclass(eq=False)
class Watch:
    """Keeps the watchdog running from `start` to `stop`, or for a block. It holds no collective.

    Args:
        place: Says how far the rank has come. It is called in another thread.
        ending: Continues "rank 1 has ..." afterwards.
        alone: Whether the rank has no others to do with.
        whole_run: Whether it outlasts any that begin after it. A pass that is abandoned then keeps no thread alive.
    """

    place: Callable[[], Place]
    ending: str
    alone: bool
    whole_run: bool = False

    def start(self) -> None:
        global _watchdog
        if self.alone or not in_process_group() or self in _watches:
            return
        if any(dist.group.WORLD is theirs for theirs in _inherited):  # a loader inside a dataset, in a worker
            return
        if _watchdog and not _watchdog.is_current:
            _stop_all()
        if self.whole_run or not any(watch.whole_run for watch in _watches):
            _watches.append(self)
        if _watchdog is None:
            with suppress(RuntimeError):  # the store is gone, which does no harm until a collective says so
                _watchdog = Watchdog(_place)

    def stop(self) -> None:
        if self in _watches:
            _watches.remove(self)
            if not _watches:
                _stop_all(self.ending, ends_run=self.whole_run)

    def report(self, error: BaseException) -> None:
        """Complete an error that is leaving the rank, and leave it for the other ranks to find."""
        if not isinstance(error, Exception):
            return
        name_dead_workers(error)
        if self.alone or _watchdog is None:
            return
        if isinstance(error, dist.DistError) or (type(error) is RuntimeError and _FROM_A_BACKEND.search(str(error))):
            _add_diagnosis(error, None)
        if _STUCK_RANKS not in vars(error):
            _watchdog.report_failure(_failure_text(error), gave_up=False)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self.report(error)
        finally:
            self.stop()


def brief_watch(*, alone: bool) -> Watch:
    """Return a watch for work that the ranks do together, which may be outside any run or pass."""
    return Watch(lambda: Place("preparing its data"), "prepared its data, and has not come to a loader", alone=alone)


@contextmanager
def waiting(limit: timedelta, *, awaited: int | None = None, begins: bool = True) -> Iterator[None]:
    """Mark a wait for other ranks. If it fails, its error says which is missing and what that is doing.

    Args:
        limit: When it will give up.
        awaited: The rank, if it is for only one.
        begins: Whether it begins a collective, which every rank counts.
    """
    if time.monotonic() > team_progress.group_gives_up_at:
        _raise_if_group_timed_out()
    team_progress.count += begins
    wait = team_progress.wait = TeamWait(time.monotonic(), limit.total_seconds(), awaited)
    with Activity("waiting for the other ranks"):
        try:
            yield
        except RuntimeError as error:
            team_progress.wait = None  # so that the watchdog does not announce it meanwhile
            _add_diagnosis(error, wait)
            raise
        finally:
            team_progress.wait = None
            team_progress.seconds_waited += time.monotonic() - wait.since


def other_statuses() -> list[Status]:
    """Ask the other ranks how far they have come. Return the statuses of those that answer."""
    if _watchdog is None:
        return []
    statuses, silent, _ = _watchdog.ask()
    return [status for status in statuses.values() if status.rank not in silent]


def stuck_ranks(error: BaseException) -> list[int]:
    """Return the ranks that a failed wait was for, if they seem to be stuck."""
    return vars(error).get(_STUCK_RANKS, [])  # type: ignore[no-any-return]


def _add_diagnosis(error: Exception, wait: TeamWait | None) -> None:
    """Add to the error of a failed wait which rank is missing, and what that is doing."""
    if _STUCK_RANKS in vars(error) or DEAD_WORKER.match(str(error)):  # a signal handler raises that anywhere
        return
    with brief_watch(alone=False):
        if _watchdog:
            text, _, stuck = _watchdog.diagnose(wait)
            vars(error)[_STUCK_RANKS] = stuck
            add_to_error(error, text)
            _watchdog.report_failure(text, gave_up=True)


def _raise_if_group_timed_out() -> None:
    """Lightning suppresses the error of the broadcast that begins each step. A second wait would double the timeout."""
    team_progress.group_gives_up_at = math.inf
    if _watchdog and _watchdog.diagnose(None).stuck:
        error = RuntimeError("The last collective in the default process group has timed out.")
        _add_diagnosis(error, None)
        raise error


def _failure_text(error: BaseException) -> str:
    """An error from a worker holds a whole traceback, whose start and end matter most."""
    text = "\n".join([error_text(error).strip(), *map(str, getattr(error, "__notes__", ()))])
    if len(text) <= _LONGEST_FAILURE:
        return text
    return f"{text[: _LONGEST_FAILURE // 2]} ... {text[-_LONGEST_FAILURE // 2 :]}"


def _place() -> Place:
    watches = list(_watches)
    return next((watch for watch in watches if watch.whole_run), watches[-1]).place()


@atexit.register  # a thread that is inside torch when the interpreter ends would abort the process
def _stop_all(ending: str = "ended", *, ends_run: bool = False) -> None:
    global _watchdog
    watchdog = _watchdog
    _watchdog = None
    _watches.clear()
    if watchdog:
        watchdog.stop(ending, ends_run=ends_run)


def _forget_parent() -> None:
    """A forked process has no such thread, and must neither use nor free the parent's connection."""
    global _watchdog
    if in_process_group():
        _inherited.extend([_watchdog, dist.group.WORLD])
    _watchdog = None
    _watches.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
