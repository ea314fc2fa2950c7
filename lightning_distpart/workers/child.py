"""Looking at a user's data in a forked process, so that the look leaves no trace in the run.

The audit probes datasets in this way, the Strategy runs samplers, and a stream looks for a substitute for a bad sample.
"""

import io
import multiprocessing
import os
import pickle
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Queue, SimpleQueue
from socket import socket
from threading import Thread
from typing import TypeVar

import torch

from lightning_distpart.data.foreign import is_from
from lightning_distpart.distributed.agreement import settle_before_fork
from lightning_distpart.distributed.ranks import in_process_group
from lightning_distpart.seeding.generators import GeneratorStates, generator_states, set_generator_states
from lightning_distpart.seeding.reachable import reachable

Value = TypeVar("Value")
CAN_FORK = "fork" in multiprocessing.get_all_start_methods()
_PATIENCE_SECONDS = 120
_COLLECTIVES = ("allgather", "allreduce", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


class LookFailed(Exception):
    """The data could not be looked at. The message is a clause that says why."""


def in_child(look: Callable[[], Value], data: object, *, disconnected: bool = False) -> Value:
    """Return what ``look`` gives in a forked process. ``data`` is the user's object that it reads.

    With ``disconnected`` it cannot use this process's sockets and pipes, which may be in the middle of a read.
    """
    if not CAN_FORK:
        raise LookFailed("this platform cannot fork a process to look at it")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(look, generator_states(), sender, disconnected))
    with receiver, _file_offsets_preserved(data):
        settle_before_fork()
        with sender, _children_allowed():
            child.start()
        try:
            if not receiver.poll(_PATIENCE_SECONDS):
                raise LookFailed(f"a look at it in another process took over {_PATIENCE_SECONDS} seconds")
            value, failure = pickle.loads(receiver.recv_bytes())
        except EOFError:
            raise LookFailed("the process that looked at it died") from None
        finally:
            child.kill()
            child.join()
    if failure:
        raise LookFailed(f"a look at it in another process failed ({failure})")
    return value  # type: ignore[no-any-return]


def shared_channel(data: object) -> str | None:
    """Name a queue, pipe or socket that the data holds. What a forked process takes from one is lost to the run."""
    for part in reachable(data):
        is_pipe = isinstance(part, io.IOBase) and not part.closed and part.readable() and not part.seekable()
        is_channel = is_from(part, "multiprocessing", "Queue", "SimpleQueue", "_ConnectionBase", "BaseProxy")
        # A queue between threads is copied by a fork, but the thread that fills it is not.
        if is_pipe or is_channel or isinstance(part, Queue | SimpleQueue | Thread | socket):
            return type(part).__name__
    return None


def _answer(look: Callable[[], object], states: GeneratorStates, sender: Connection, disconnected: bool) -> None:
    """Run in the child. Send the look's value and None, or None and its error as text."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    set_generator_states(states)  # Python reseeds its own at a fork
    warnings.simplefilter("ignore")  # the run itself will give them
    try:
        _own_file_offsets()
        if disconnected:
            _disconnect(sender.fileno())
        _refuse_collectives()
        message = pickle.dumps((look(), None))
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        message = pickle.dumps((None, f"{type(error).__name__}: {last_line}"))
    sender.send_bytes(message)


def _own_file_offsets() -> None:
    """Open again every file that is open for reading, however deep in a library it is held. Only Linux can."""
    for path in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):  # such as the listing's own descriptor, which is closed by now
            descriptor = int(path.name)
            # The link's own permissions say how the file was opened.
            if path.is_file() and not path.lstat().st_mode & stat.S_IWUSR:
                with path.open("rb", buffering=0) as again:
                    again.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(again.fileno(), descriptor)


def _disconnect(kept: int) -> None:
    """Point every socket and pipe at the null device, apart from the output and the one for the answer."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2, kept}:
        with suppress(OSError):
            if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                os.dup2(nowhere, descriptor)


@contextmanager
def _children_allowed() -> Iterator[None]:
    """A DataLoader's worker is a daemon, which may have none for fear of orphans. Ours is ended before we go on."""
    settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    is_daemon = settings.pop("daemon", False)
    try:
        yield
    finally:
        settings["daemon"] = is_daemon


def _refuse_collectives() -> None:
    """The process group's threads do not survive a fork, so a collective would wait for ever."""

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError("it communicates with the other ranks")

    for name in _COLLECTIVES if in_process_group() else ():
        setattr(torch.distributed.ProcessGroup, name, refuse)


@contextmanager
def _file_offsets_preserved(data: object) -> Iterator[None]:
    """A forked process shares its parent's place in every open file. This covers the writable ones, and macOS."""
    with ExitStack() as stack:
        for part in reachable(data):
            if isinstance(part, io.IOBase):
                with suppress(OSError, ValueError):  # it is closed, in memory, or has no place
                    if part.readable():
                        stack.callback(os.lseek, part.fileno(), os.lseek(part.fileno(), 0, os.SEEK_CUR), os.SEEK_SET)
        yield
