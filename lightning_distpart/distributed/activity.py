"""What this process and its workers are doing, kept for the moment when something goes wrong.

Code that may hang or fail runs inside an `Activity`. The watchdog reads the innermost one to say what a stuck rank is
doing. A worker also writes its activity into shared memory, where its rank can read it even if the worker is dead.
"""

import ctypes
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.sharedctypes import RawArray
from traceback import walk_tb
from typing import Any, NamedTuple

from lightning_distpart.errors import log

DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)")
"""How a DataLoader's error for a dead worker begins."""
WAITS_FOR_WORKERS = "_try_get_data"
"""The function in which a DataLoader waits for a batch, and receives it."""
_TEXT_BYTES = 400
_MOST_LISTED = 32


class Slot(ctypes.Structure):
    """A worker's activity in shared memory."""

    _fields_ = (
        ("pid", ctypes.c_int64),
        ("since", ctypes.c_double),
        ("text", ctypes.c_char * _TEXT_BYTES),
    )


class Activity:
    """Marks a block with what it does, in words that continue "rank 1 has been ..."."""

    since = 0.0

    def __init__(self, text: str) -> None:
        self.text = text

    def describe(self) -> str:
        return self.text

    def __enter__(self) -> None:
        self.since = time.monotonic()
        _under_way[self] = None
        self.show()

    def __exit__(self, *_: Any) -> None:
        _under_way.pop(self, None)
        if _slot is not None:
            (innermost() or Activity("")).show()

    def show(self) -> None:
        """In a worker, let its rank see that this is what it is doing."""
        if _slot is not None:
            _slot.text = self.describe().encode(errors="replace")[:_TEXT_BYTES]
            _slot.since = self.since


class Collating(Activity):
    """Running ``collate_fn``. ``describe`` names the sample with an id, where the ids are not dataset indices."""

    def __init__(self, ids: Sequence[Any], describe: Callable[[int], str] | None = None) -> None:
        super().__init__("collating a batch")
        self._ids = ids
        self._describe = describe

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:  # type: ignore[override]
        super().__exit__()
        if not isinstance(error, Exception):
            return
        if self._describe is None:
            samples = f"dataset indices {_listed(self._ids)}"
        else:  # naming a stream's sample replays its pass
            samples = f"a batch of {len(self._ids)} that begins with {self._describe(self._ids[0])}"
        add_to_error(error, f"It was raised while collating {samples}.")


class IndexReads(Activity):
    """Reading a batch's samples from a dataset.

    Args:
        keys: What the dataset beneath any Subsets is asked for.
        names: The same samples, as the user counts them.
        task: The dataset's name in a mixture.
        kind: What the names index.
    """

    row: int | None = None
    """The place in the batch of the sample that is being read, or None if all are read at once."""

    def __init__(self, keys: list[Any], names: Sequence[Any], task: object, kind: str = "dataset") -> None:
        super().__init__(f"reading {kind}" if task is None else f"reading task {task!r}, {kind}")
        self.keys = keys
        self.names = names

    def one_by_one(self) -> Iterator[Any]:
        """Yield the keys, and keep track of which is being read."""
        for row, key in enumerate(self.keys):
            self.row = row
            if _slot is not None:  # which saves a call for each sample
                self.show()
            yield key

    def describe(self) -> str:
        if self.row is None:
            return f"{self.text} indices {_listed(self.names)}"
        return f"{self.text} index {self.names[self.row]!r}"


class StreamReads(Activity):
    """Reading some of a stream. One is entered again and again, and keeps the name of the shard that is open."""

    def __init__(self) -> None:
        super().__init__("reading the stream")


def now_reading(name: str) -> None:
    """Say which shard the stream that is being read has come to."""
    if isinstance(reads := innermost(), StreamReads):
        reads.text = f"reading {name}"
        reads.since = time.monotonic()
        reads.show()


class WorkerActivity(NamedTuple):
    """What one worker is doing, or was doing when it died."""

    since: float
    worker: int
    pid: int
    text: str


class WorkerSlots:
    """The slots of one DataLoader's workers. It travels to them with their ``worker_init_fn``."""

    def __init__(self, workers: int) -> None:
        self.slots: Any = RawArray(Slot, workers)
        _all_slots.append(weakref.ref(self, _all_slots.remove))

    def claim(self, worker: int) -> None:
        """Have this process, which is that worker, write its activities into its slot."""
        global _slot
        _slot = self.slots[worker]
        _slot.pid = os.getpid()


# A dict and not a stack, because a loader may be read in several threads.
_under_way: dict[Activity, None] = {}
_all_slots: list["weakref.ref[WorkerSlots]"] = []
_slot: Slot | None = None
"""This process's slot, if it is a worker."""


def innermost() -> Activity | None:
    return next(reversed(list(_under_way)), None)


def busy_workers() -> list[WorkerActivity]:
    """Return the workers that are at work, the longest first."""
    busy = []
    for reference in list(_all_slots):
        for worker, slot in enumerate(getattr(reference(), "slots", ())):
            if text := slot.text.decode(errors="replace"):
                busy.append(WorkerActivity(slot.since, worker, slot.pid, text))
    return sorted(busy)


def name_dead_workers(error: BaseException) -> None:
    """If this is a DataLoader's report of a dead worker, add what that was reading."""
    if type(error) is RuntimeError and (found := DEAD_WORKER.match(str(error))):
        for worker in busy_workers():
            if str(worker.pid) in found[1].split(", "):
                add_to_error(error, f"Worker {worker.worker} was {worker.text}.")
    elif isinstance(error, OSError | EOFError) and any(
        frame.f_code.co_name == WAITS_FOR_WORKERS for frame, _ in walk_tb(error.__traceback__)
    ):
        # A worker that dies while it hands over an earlier batch breaks that connection before torch sees it dead.
        for worker in busy_workers():
            add_to_error(error, f"DataLoader worker (pid {worker.pid}) may have died. It was {worker.text}.")


def add_to_error(error: BaseException, sentence: str) -> None:
    """Add to an error in place, so that it keeps its type and its traceback.

    Arguments that are more than a message, such as a `KeyError`'s key, are left alone, and it gets a note instead.
    """
    with suppress(Exception):  # an exception class of the user's may refuse, and must still be what is raised
        message = str(error)
        notes = getattr(error, "__notes__", ())
        if sentence in message or sentence in notes:
            return
        if not error.args and type(error).__str__ is BaseException.__str__:
            error.args = (sentence,)
        elif len(error.args) == 1 and isinstance(error.args[0], str) and error.args[0] == message:
            error.args = (f"{message}\n{sentence}",)
        if sentence not in str(error):
            vars(error)["__notes__"] = [*notes, sentence]
            if sys.version_info < (3, 11):  # its tracebacks do not show notes
                log.error(f"{type(error).__name__}: {sentence}")


def _listed(names: Sequence[Any]) -> str:
    more = len(names) - _MOST_LISTED
    return str(list(names[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")


def _forget_parent() -> None:
    global _slot
    _slot = None
    _under_way.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
