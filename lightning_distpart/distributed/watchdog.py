"""The package's one thread. It answers for this rank while that is stuck, and speaks up before a wait runs out.

The ranks' threads talk through the store, so no collective is needed. To ask a question, one adds to the counter
"questions". Every thread looks at that about twice a second, and answers by writing its `Status` under "status/RANK".
So a healthy step costs nothing. `watching` starts and stops the thread.
"""

import math
import pickle
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from lightning_distpart.distributed.diagnosis import (
    Answers,
    Counts,
    Diagnosis,
    Place,
    Status,
    TeamWait,
    diagnose,
    duration,
    whereabouts,
)
from lightning_distpart.distributed.store import LOOKS_IN_A_SECOND, attempt, connect, poll
from lightning_distpart.distributed.timeouts import job_timeouts
from lightning_distpart.errors import log

THREAD_NAME = "lightning_distpart watchdog"
QUESTIONS = "questions"
_REMINDER_SECONDS = 180.0
_NOTICE_SECONDS = 60.0
"""How long before a timeout it is announced, unless that is more than a third of it."""
_LONGEST_TICK = 0.5
_SHORTEST_TICK = 0.05
_SHORTEST_ANSWER_TIME = 2.0


@dataclass
class TeamProgress:
    """What this process has done together with the others. The training thread writes it, and the watchdog reads it."""

    count: int = 0
    """The collectives of this package that it has begun."""
    seconds_waited: float = 0.0
    wait: TeamWait | None = None
    last_batch: int = 0
    """The number of the last training batch that it has not skipped, as `SkipCheck` counts them."""
    questions: int = 0
    """The counter in the store, as the watchdog has last seen it."""
    group_gives_up_at: float = math.inf
    """When a collective in the default group times out, once the watchdog has found a rank missing from it."""


team_progress = TeamProgress()


@dataclass
class StatusBoard:
    """One rank's end of the questions and statuses in the store. Only one thread may use it."""

    _store: Any
    _rank: int
    _size: int
    _status: Callable[[], Status]
    _seen: int = 0
    of_host: dict[int, Status] = field(default_factory=dict)
    """Rank 0's last status. The store usually ends with that rank, so this may be all that is left to go by."""

    def publish(self) -> None:
        """Answer all questions so far."""
        self._seen = team_progress.questions = self._store.add(QUESTIONS, 0)
        if self._rank and self._seen:
            self.of_host = self._read([0])
        self._store.set(f"status/{self._rank}", pickle.dumps(self._status()._replace(question=self._seen)))

    def answer(self) -> None:
        if self._store.add(QUESTIONS, 0) > self._seen:
            self.publish()

    def ask(self, seconds: float, *, without: Collection[int] = ()) -> Answers:
        """Return every other rank's status, after waiting at most so long for fresh ones."""
        self.publish()
        question = self._store.add(QUESTIONS, 1)
        statuses: dict[int, Status] = {}
        pending = set(range(self._size)).difference(without, [self._rank])
        # All ranks may be asking at once, and each reads all statuses. So a large job reads only a few times.
        pause = min(self._size / LOOKS_IN_A_SECOND * 2, seconds / 6)
        deadline = time.monotonic() + seconds
        while pending and time.monotonic() < deadline:
            time.sleep(pause)
            self.answer()
            for rank, status in self._read(pending).items():
                statuses[rank] = status
                if status.question >= question or status.place is None or status.failure:
                    pending.remove(rank)
        return Answers(statuses, sorted(pending))

    def _read(self, ranks: Collection[int]) -> dict[int, Status]:
        keys = [f"status/{rank}" for rank in ranks]
        if not self._store.check(keys):  # reading a key that is not there would wait for it
            keys = [key for key in keys if self._store.check([key])]
        values = self._store.multi_get(keys) if keys else []
        # A restarted job finds the last attempt's statuses, until each rank has written its own.
        return {status.rank: status for status in map(pickle.loads, values) if status.attempt in ("", attempt())}


class Watchdog:
    """The thread. It does its own work in the store, so that a frozen store cannot hold a healthy step up.

    Args:
        get_place: Says how far the rank has come.
    """

    _place = Place("starting")
    _counts = Counts()
    _looked_into: object = None
    """The wait for which the ranks were last asked, and the occasion."""
    _doing: str | None = "has just begun"
    """The words of the first status and of the last. With them, a healthy run's stack is never read."""
    _failure: str | None = None
    _silent: Collection[int] = ()
    _has_ended = _gave_up = _ends_run = False

    def __init__(self, get_place: Callable[[], Place]) -> None:
        self._get_place = get_place
        self._watched_thread = threading.get_ident()
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._world = weakref.ref(dist.group.WORLD)
        timeouts = job_timeouts()
        self._group_limit = timeouts.group.total_seconds()
        tick = min(min(timeouts).total_seconds() / 32, _LONGEST_TICK)
        self._tick = max(tick, _SHORTEST_TICK, self._size / LOOKS_IN_A_SECOND)
        self._answer_time = max(4 * self._tick, _SHORTEST_ANSWER_TIME)
        self._store = connect()
        self._board = StatusBoard(self._store, self._rank, self._size, self._status)
        self._place_since = self._counts_since = time.monotonic()
        self._jobs: SimpleQueue[Callable[[], object] | str] = SimpleQueue()
        """Work for the thread, and at last the ending that stops it."""
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        """Whether its process group is still the default one."""
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def stop(self, ending: str, *, ends_run: bool) -> None:
        """``ending`` continues "rank 1 has ...", and stays in the store. All ranks end a run at about the same time."""
        self._ends_run = ends_run
        self._jobs.put(ending)
        if threading.current_thread() is not self._thread:  # the garbage collector may close a pass in any thread
            self._thread.join(2 * self._answer_time)

    def ask(self) -> Answers:
        answers = self._in_thread(lambda: self._board.ask(self._answer_time))
        return answers or Answers(self._board.of_host, store_is_lost=True)

    def diagnose(self, wait: TeamWait | None) -> Diagnosis:
        """Say why a wait has failed: one of ours, or else one in the default group."""
        answers = self.ask()
        self._silent = answers.silent
        return diagnose(self._status(), answers, wait)

    def report_failure(self, text: str, *, gave_up: bool) -> None:
        def publish() -> None:
            self._look()
            self._failure = text
            self._gave_up = gave_up
            self._board.publish()
            if self._rank == 0:  # the store may end with this process, so have the others read it first
                self._board.ask(self._answer_time, without=self._silent)

        if self._failure != text:
            self._in_thread(publish)

    def _in_thread(self, job: Callable[[], Any]) -> Any:
        """Return what the job gives, or None if the store is gone or frozen."""
        results: list[Any] = []
        self._jobs.put(lambda: results.append(job()))
        poll(lambda: results or not self._thread.is_alive(), 3 * self._answer_time, ranks=1)
        return results[0] if results else None

    def _run(self) -> None:
        with suppress(RuntimeError):  # the store is gone
            self._board.publish()
            self._doing = None
            while callable(job := self._next_job()) and self.is_current:
                job()
            if self.is_current:
                self._doing = f"has {job}"
                self._has_ended = True
                self._board.publish()
                if self._ends_run and self._failure is None:
                    self._leave()

    def _next_job(self) -> Callable[[], object] | str:
        try:
            return self._jobs.get(timeout=self._tick)
        except Empty:
            return self._routine

    def _leave(self) -> None:
        """Have rank 0 wait a little for the others. One that found the store gone would print a stack trace."""
        runs = self._store.add(f"{attempt()}/runs/{self._rank}", 1)
        key = f"{attempt()}/left/{runs}"
        self._store.add(key, 1)
        if self._rank == 0:
            poll(lambda: self._store.add(key, 0) >= self._size, _SHORTEST_ANSWER_TIME, self._size)

    def _routine(self) -> None:
        """Answer any question. Shortly before a wait runs out, and now and then in a long one, look into it."""
        self._look()
        self._board.answer()
        wait = team_progress.wait
        since, limit, _ = wait or (self._counts_since, self._group_limit, None)
        waited = time.monotonic() - since
        is_nearly_over = waited >= limit - min(limit / 3, _NOTICE_SECONDS)
        occasion = "last" if is_nearly_over else wait and waited // _REMINDER_SECONDS
        if not occasion or self._looked_into == (since, occasion):
            return
        self._looked_into = since, occasion
        answers = self._board.ask(min(self._answer_time, max(limit / 6, 2 * self._tick)))
        mine = self._status()
        text, missing, _ = diagnose(mine, answers, wait)
        if not missing or mine.counts != self._counts:  # no collective is under way, or the rank has gone on
            return
        if wait is None:
            team_progress.group_gives_up_at = since + limit - 2 * self._tick
        if self._store.add(f"{attempt()}/log/{mine.counts}/{occasion}", 1) == 1:  # only one of the waiting ranks speaks
            log.warning(
                f"Rank {self._rank} has waited {duration(waited)}, and gives up after {duration(limit)}. {text}"
            )

    def _look(self) -> None:
        """Note when the rank last began a collective, and when it came to its present place."""
        if (counts := self._present_counts()) != self._counts:
            self._counts = counts
            self._counts_since = time.monotonic()
            team_progress.group_gives_up_at = math.inf
            if self._failure is not None:  # it was caught, and the rank has gone on
                self._failure = None
                self._gave_up = False
                self._board.publish()
        self._update_place()

    def _update_place(self) -> None:
        with suppress(Exception):  # it reads objects that another thread is changing
            if (place := self._get_place()) != self._place:
                self._place = place
                self._place_since = time.monotonic()

    def _present_counts(self) -> Counts:
        world: Any = self._world()
        try:
            return Counts(world._get_sequence_number_for_group(), team_progress.count)
        except (AttributeError, RuntimeError):  # only gloo, NCCL and a few more keep count
            return Counts(team=team_progress.count)

    def _status(self) -> Status:
        self._update_place()
        return Status(
            self._rank,
            self._doing or whereabouts(self._place, self._place_since, self._watched_thread),
            self._present_counts(),
            place=None if self._has_ended else self._place,
            last_batch=team_progress.last_batch,
            failure=self._failure,
            gave_up=self._gave_up,
            attempt=attempt(),
            host=socket.gethostname(),
        )
