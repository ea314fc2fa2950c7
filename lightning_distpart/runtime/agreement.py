"""Agreement between ranks."""

import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.errors import RankMismatchError
from lightning_distpart.runtime.activity import Activity
from lightning_distpart.runtime.channels.base import Channel, Wait
from lightning_distpart.runtime.channels.gloo import GlooChannel, close_connections
from lightning_distpart.runtime.channels.opening import open_channel
from lightning_distpart.runtime.ranks import in_process_group
from lightning_distpart.runtime.timeouts import job_timeouts
from lightning_distpart.runtime.watchdog import TeamWait, team_progress
from lightning_distpart.runtime.watching import add_diagnosis, brief_watch, name_dead_workers, raise_if_group_timed_out

Value = TypeVar("Value")
Array = TypeVar("Array", bound=NDArray[Any])

# A rank that has failed may have left its peers in another collective. It soon gives up, and its exit ends them.
_PATIENCE_AFTER_FAILURE = timedelta(seconds=20)
_SETTLING_SECONDS = 0.02
_ROOM_FOR_FACTS = 1024

# By default group. Weak, so that destroy_process_group() really frees that.
_channels: "weakref.WeakKeyDictionary[object, Channel]" = weakref.WeakKeyDictionary()


class _Lent(threading.local):
    """The channels for a job without a process group. XLA may run several ranks as threads of one process."""

    def __init__(self) -> None:
        self.channels: list[Channel] = []


_lent = _Lent()


class _Waiting(Activity):
    """A wait for other ranks. If it fails, its error says which is missing and what that is doing.

    Args:
        limit: When it will give up.
        awaited: The rank, if it is for only one.
        begins: Whether it begins a collective, which every rank counts.
    """

    __slots__ = ("_awaited", "_begins", "_limit", "_wait")

    def __init__(self, limit: timedelta, *, awaited: int | None = None, begins: bool = True) -> None:
        super().__init__("waiting for the other ranks" if awaited is None else f"waiting for rank {awaited}")
        self._limit, self._awaited, self._begins = limit, awaited, begins

    def __enter__(self) -> None:
        if time.monotonic() > team_progress.group_gives_up_at:
            raise_if_group_timed_out()
        super().__enter__()
        team_progress.count += self._begins
        self._wait = team_progress.wait = TeamWait(self.since, self._limit.total_seconds(), self._awaited)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        team_progress.seconds_waited += time.monotonic() - self.since
        team_progress.wait = None
        try:
            if isinstance(error, RuntimeError):
                add_diagnosis(error, self._wait)
        finally:
            super().__exit__(kind, error, traceback)


class Team:
    """All the ranks of a job of ``size`` processes. They must call each method together.

    A job of one stays alone even inside a process group, as when rank 0 tests by itself after a distributed fit.
    """

    def __init__(self, size: int) -> None:
        self._alone = size == 1

    @classmethod
    def everyone(cls) -> "Team":
        return cls(_place()[1])

    @property
    def is_alone(self) -> bool:
        return self._alone or _place()[1] == 1

    @property
    def has_store(self) -> bool:
        """Whether there are other ranks, and a process group's store in which to leave them word."""
        return not self.is_alone and in_process_group()

    @property
    def can_send(self) -> bool:
        return (channel := self._channel()) is None or channel.can_send

    @property
    def rank(self) -> int:
        return 0 if self._alone else _place()[0]

    @property
    def size(self) -> int:
        return 1 if self._alone else _place()[1]

    def send(self, tensors: list[torch.Tensor], rank: int) -> Callable[[], None]:
        """Begin to send to one rank. Return the function that waits for it."""
        channel = _job_channel()
        return partial(_wait, channel, [channel.send(tensor, rank) for tensor in tensors if tensor.numel()], rank)

    def receive(self, tensors: list[torch.Tensor], rank: int) -> None:
        channel = _job_channel()
        _wait(channel, [channel.receive(tensor, rank) for tensor in tensors if tensor.numel()], rank)

    def deliver(self, pack: Callable[[], dict[int, bytes]]) -> list[bytes]:
        """Send each message that ``pack`` returns to its rank. Return the messages for this one."""

        def announce() -> tuple[dict[int, bytes], dict[int, Any]]:
            messages = pack()
            return messages, {rank: len(one) for rank, one in messages.items()} if self.can_send else messages

        messages, notes = self.exchange(announce)
        coming = {rank: note[self.rank] for rank, note in enumerate(notes) if self.rank in note}
        if not self.can_send:
            return list(coming.values())
        waits = [self.send([_as_tensor(bytearray(message))], rank) for rank, message in messages.items()]
        received = [bytearray(size) for size in coming.values()]
        for rank, message in zip(coming, received, strict=True):
            self.receive([_as_tensor(message)], rank)
        for wait in waits:
            wait()
        return list(map(bytes, received))

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        channel = _job_channel()
        _collective(channel, channel.broadcast, tensor, src)

    def wait_for_all(self) -> None:
        """Wait for work that may take hours, unless the user has set a timeout."""
        if (channel := self._channel()) is not None:
            with _Waiting(patience := channel.timeouts.long_wait):
                channel.meet(patience)

    def exchange(self, work: Callable[[], tuple[Value, Any]], *, room: int = 96) -> tuple[Value, list[Any]]:
        """Run ``work``, which returns a result and a note. Return that result and every rank's note, or raise on all.

        It takes one small collective, unless a note needs more than ``room`` bytes.
        """
        if (channel := self._channel()) is None:
            result, note = work()
            return result, [note]
        failure = None
        try:
            result, note = work()
        except Exception as error:
            failure, note = error, None
        notes = _collective(channel, channel.gather_small, b"" if failure else pickle.dumps(note), room)
        if notes is not None:
            return result, notes
        self.raise_first(failure)
        return result, self.gather(note)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, on every rank."""
        if (channel := self._channel()) is None:
            return [value]
        values = _collective(channel, channel.gather_small, pickle.dumps(value), _ROOM_FOR_FACTS)
        return values or _collective(channel, channel.gather, value)

    def from_first(self, value: Value) -> Value:
        """Return rank 0's value, on every rank."""
        channel = self._channel()
        return value if channel is None else _collective(channel, channel.from_first, value)

    def gather_on_first(self, value: Value) -> list[Value] | None:
        """Return every rank's value on rank 0, and None on the others."""
        channel = self._channel()
        return [value] if channel is None else _collective(channel, channel.gather_on_first, value)

    def combine(self, array: Array, operation: "dist.ReduceOp.RedOpType") -> Array:
        """Reduce an array over all ranks, in place."""
        if (channel := self._channel()) is not None:
            _collective(channel, lambda: channel.start_combining(array, operation)())
        return array

    def renew_votes(self) -> None:
        """Call it before a run's first vote. An earlier run may have been interrupted when only some had voted."""
        if (channel := self._channel()) is not None:
            _collective(channel, channel.renew_votes)

    def start_vote(self, flags: int) -> Callable[[], int]:
        """Give up to 8 flags, in the background if that can be done. Return the function that waits for all ranks'."""
        if (channel := self._channel()) is None:
            return lambda: flags
        return partial(_when_done, channel, _collective(channel, channel.start_vote, flags))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Run a block on all ranks. If it raises on any of them, it raises on all."""
        with brief_watch(alone=self.is_alone):
            channel = self._channel()
            try:
                yield
            except Exception as error:
                if channel is not None:
                    with suppress(RuntimeError):
                        team_progress.count += 1
                        channel.meet(min(_PATIENCE_AFTER_FAILURE, channel.timeouts.collective))
                        self.gather(_portable(error))
                raise
            self.wait_for_all()
            self.raise_first(None)

    def raise_first(self, error: Exception | None) -> None:
        """Raise this rank's error, or else that of the first rank that has one."""
        failures = self.gather(error and _portable(error))
        if error is not None:
            raise error
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise failure from RuntimeError(f"The error below was raised on rank {rank}.")

    def require_agreement(self, subject: str, facts: Mapping[str, object], remedy: str) -> None:
        """Raise the same `RankMismatchError` on all ranks unless they all have the same facts."""
        first, *others = self.gather(dict(facts))
        for rank, other in enumerate(others, 1):
            differences = [
                f"{name} is {first.get(name)!r} on rank 0 and {other.get(name)!r} on rank {rank}"
                for name in {**first, **other}
                if first.get(name) != other.get(name)
            ]
            if differences:
                raise RankMismatchError(f"Ranks disagree on {subject}: {'; '.join(differences[:4])}. {remedy}")

    def hang_up(self) -> None:
        """End the other ranks' waits for this one, in the job's own group too if that has gloo."""
        if (channel := self._channel()) is not None:
            channel.hang_up()
            close_connections(dist.group.WORLD)

    def gloo_group(self) -> "dist.ProcessGroup | None":
        return channel.group() if isinstance(channel := self._channel(), GlooChannel) else None

    def _channel(self) -> Channel | None:
        # A step may come here several times, and to ask PyTorch for the rank and the size is slow.
        if not self._alone and in_process_group() and (channel := _channels.get(dist.group.WORLD)) and channel.is_open:
            return channel
        return None if self.is_alone else _job_channel()


def lend_channel(channel: Channel) -> Callable[[], None]:
    """Have this thread's teams use it while there is no process group. Return the function that undoes this."""
    _lent.channels.append(channel)
    return partial(_lent.channels.remove, channel)


def follow_timeouts() -> None:
    """Take up a change of the job's timeout, as when another Trainer begins. It needs no other rank."""
    channel = _channels.get(dist.group.WORLD) if in_process_group() else None
    if channel is not None and (timeouts := job_timeouts()) != channel.timeouts:
        channel.set_timeouts(timeouts)


def settle_before_fork() -> None:
    """Let gloo's threads finish with the last collective. A worker forked in that moment can hang, on Python 3.10."""
    if Team.everyone().has_store:
        time.sleep(_SETTLING_SECONDS)


def _as_tensor(message: bytearray) -> torch.Tensor:
    return torch.frombuffer(message, dtype=torch.uint8)


def _place() -> tuple[int, int]:
    """Return this rank, and the number of ranks."""
    if in_process_group():
        return dist.get_rank(), dist.get_world_size()
    return (_lent.channels[-1].rank, _lent.channels[-1].size) if _lent.channels else (0, 1)


def _job_channel() -> Channel:
    if not in_process_group():
        return _lent.channels[-1]
    if (channel := _channels.get(dist.group.WORLD)) is None or not channel.is_open:
        timeouts, team_progress.count = job_timeouts(), 0
        with _Waiting(timeouts.collective):
            channel = _channels[dist.group.WORLD] = open_channel(timeouts)
    return channel


def _collective(channel: Channel, call: Callable[..., Value], *arguments: Any) -> Value:
    with _Waiting(channel.timeouts.collective):
        return call(*arguments)


def _wait(channel: Channel, waits: list[Wait], rank: int) -> None:
    for wait in waits:
        with _Waiting(patience := channel.timeouts.long_wait, awaited=rank, begins=False):
            wait(patience)


def _when_done(channel: Channel, wait: Callable[[], Value]) -> Value:
    with _Waiting(channel.timeouts.collective, begins=False):
        return wait()


def _portable(error: Exception) -> Exception:
    name_dead_workers(error)
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
