"""What this process and its workers are doing, kept for the moment when something goes wrong."""

import ctypes
import logging
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

_TEXT_BYTES = 400
_MOST_LISTED = 32
NO_NUMBER = -(2**63)
_log = logging.getLogger("lightning_distpart")


class Slot(ctypes.Structure):
    """A worker's activity in shared memory, where it can be read even if the worker is frozen or dead.

    The number follows the text. It is quicker to write for each sample than a new text.
    """

    _fields_ = (
        ("pid", ctypes.c_int64),
        ("since", ctypes.c_double),
        ("number", ctypes.c_int64),
        ("text", ctypes.c_char * _TEXT_BYTES),
    )

    def show(self, text: str, since: float) -> None:
        self.text, self.number, self.since = text.encode(errors="replace")[:_TEXT_BYTES], NO_NUMBER, since


class Activity:
    """Marks a block with what it does, in words that continue "rank 1 has been ..."."""

    __slots__ = ("since", "text")

    def __init__(self, text: str) -> None:
        self.text, self.since = text, 0.0

    def describe(self) -> str:
        return self.text

    def __enter__(self) -> None:
        self.since = time.monotonic()
        _under_way[self] = None
        if _slot is not None:
            _slot.show(self.text, self.since)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _under_way.pop(self, None)
        if _slot is not None:
            outer = innermost()
            _slot.show(*(("", 0.0) if outer is None else (outer.text, outer.since)))


class Collating(Activity):
    """Running ``collate_fn``. ``describe`` names the sample with an id, where the ids are not dataset indices."""

    __slots__ = ("_describe", "_ids")

    def __init__(self, ids: Sequence[Any], describe: Callable[[int], str] | None = None) -> None:
        super().__init__("collating a batch")
        self._ids, self._describe = ids, describe

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if not isinstance(error, Exception):
            return
        if self._describe is None:
            samples = f"dataset indices {listed(self._ids)}"
        else:  # naming a stream's sample replays its pass
            samples = f"a batch of {len(self._ids)} that begins with {self._describe(self._ids[0])}"
        add_to_error(error, f"It was raised while collating {samples}.")


def listed(names: Sequence[Any]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"{list(names[:_MOST_LISTED])}{more}"


class WorkerActivity(NamedTuple):
    """What one worker is doing, or was doing when it died."""

    since: float
    worker: int
    pid: int
    text: str


class WorkerSlots:
    """The slots of one DataLoader's workers. It travels to them with their ``worker_init_fn``."""

    def __init__(self, workers: int) -> None:
        self._slots: Any = RawArray(Slot, workers)
        _all_slots.append(weakref.ref(self, _all_slots.remove))

    def claim(self, worker: int) -> None:
        """Call it in the worker."""
        global _slot
        _slot = self._slots[worker]
        _slot.pid = os.getpid()

    def busy(self) -> Iterator[WorkerActivity]:
        for worker, slot in enumerate(self._slots):
            if text := slot.text.decode(errors="replace"):
                number = "" if slot.number == NO_NUMBER else f" {slot.number}"
                yield WorkerActivity(slot.since, worker, slot.pid, text + number)


# A dict and not a stack, because a loader may be read in several threads.
_under_way: dict[Activity, None] = {}
_all_slots: list["weakref.ref[WorkerSlots]"] = []
_slot: Slot | None = None


def innermost() -> Activity | None:
    activities = list(_under_way)
    return activities[-1] if activities else None


def own_slot() -> Slot | None:
    """Return this process's slot, if it is a worker."""
    return _slot


def busy_workers() -> list[WorkerActivity]:
    """Return the workers that are at work, the longest first."""
    living = [slots for reference in list(_all_slots) if (slots := reference()) is not None]
    return sorted(worker for slots in living for worker in slots.busy())


def add_to_error(error: BaseException, sentence: str) -> None:
    """Add to an error in place, so that it keeps its type and its traceback.

    Arguments that are more than a message, such as a `KeyError`'s key, are left alone, and it gets a note instead.
    """
    with suppress(Exception):  # an exception class of the user's may refuse, and must still be what is raised
        if sentence not in getattr(error, "__notes__", ()) and sentence not in str(error):
            _add(error, sentence)


def _add(error: BaseException, sentence: str) -> None:
    if not error.args and not str(error) and type(error).__str__ is BaseException.__str__:
        error.args = (sentence,)
    elif len(error.args) == 1 and isinstance(error.args[0], str) and error.args[0] == str(error):
        error.args = (f"{error}\n{sentence}",)
    if sentence not in str(error):
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), sentence]
        if sys.version_info < (3, 11):  # its tracebacks do not show notes
            _log.error("%s: %s", type(error).__name__, sentence)


def _forget_parent() -> None:
    global _slot
    _slot = None
    _under_way.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
