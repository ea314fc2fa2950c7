"""`Team`: the collectives by which ranks agree on their data, and fail together.

They run over one of the `channels`, which is opened at first use, and never in the job's own process group.
"""

import pickle
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.distributed.activity import name_dead_workers
from lightning_distpart.distributed.channels.base import Channel, Purpose, Wait, as_tensor
from lightning_distpart.distributed.channels.gloo import close_connections, open_channel
from lightning_distpart.distributed.ranks import in_process_group
from lightning_distpart.distributed.store import connect, job_store, poll
from lightning_distpart.distributed.timeouts import job_timeouts
from lightning_distpart.distributed.watchdog import team_progress
from lightning_distpart.distributed.watching import brief_watch, other_statuses, waiting
from lightning_distpart.errors import RankMismatchError, error_text

Value = TypeVar("Value")
Array = TypeVar("Array", bound=NDArray[Any])
Work = Callable[[], tuple[Value, Any]]
"""Returns a result that stays on its rank, and a note for all ranks."""

# A rank that has failed may have left its peers in another collective. It soon gives up, and its exit ends them.
_PATIENCE_AFTER_FAILURE = timedelta(seconds=20)
_SETTLING_SECONDS = 0.02
_SECONDS_BETWEEN_QUESTIONS = 0.5

# By the job's store. Weak, so that destroy_process_group() ends a channel too.
_channels: "weakref.WeakKeyDictionary[object, Channel]" = weakref.WeakKeyDictionary()


class _Lent(threading.local):
    """The channel for a job without a process group. XLA may run several ranks as threads of one process."""

    channel: Any = None


_lent = _Lent()


class Team:
    """All the ranks of a job of ``size`` processes. They must call each method together.

    A job of one stays alone even inside a process group, as when rank 0 tests by itself after a distributed fit.
    """

    def __init__(self, size: int) -> None:
        self._alone = size == 1

    @classmethod
    def everyone(cls) -> "Team":
        return cls(_rank_and_size()[1])

    @property
    def rank(self) -> int:
        return 0 if self._alone else _rank_and_size()[0]

    @property
    def size(self) -> int:
        return 1 if self._alone else _rank_and_size()[1]

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    @property
    def has_store(self) -> bool:
        """Whether there are other ranks, and a process group's store in which to leave them word."""
        return not self.is_alone and in_process_group()

    @property
    def can_send(self) -> bool:
        return self.is_alone or _channel().can_send

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, on every rank."""
        return self._start_gather(value, Purpose.BLOCKING)()

    def all_equal(self, value: object) -> bool:
        """Whether every rank has this value."""
        return all(theirs == value for theirs in self.gather(value))

    def exchange(self, work: Work[Value]) -> tuple[Value, list[Any]]:
        """Run ``work``. Return its result and every rank's note, or raise on all if it has raised on any."""
        return self.start_exchange(work, Purpose.BLOCKING)()

    def start_exchange(
        self, work: Work[Value], purpose: Purpose = Purpose.EXCHANGE
    ) -> Callable[[], tuple[Value, list[Any]]]:
        """Run ``work``, and send its note in the background. Return the function that ends as `exchange` does.

        Other collectives may come in between. All ranks must call that function at the same point among them, or none
        of them at all, because a note that is longer than earlier ones may take a second collective there.
        """
        result = note = failure = None
        try:
            result, note = work()
        except Exception as error:
            failure = error
        wait = self._start_gather((note, _portable(failure)), purpose)

        def collect() -> tuple[Any, list[Any]]:
            notes, failures = zip(*wait(), strict=True)
            _raise_first(failure, failures)
            return result, list(notes)

        return collect

    def start_vote(self, flags: int) -> Callable[[], int]:
        """Send some bits in the background. Return the function that waits for those that any rank has set."""
        wait = self._start_gather(flags, Purpose.VOTE)
        return lambda: reduce(or_, wait())

    def fresh_name(self) -> str:
        """Return a name that all ranks have, and that nothing in the store has had."""
        return self.gather(uuid.uuid4().hex)[0]

    def from_first(self, value: Value, *, src: int = 0) -> Value:
        """Return the value of rank 0, or of ``src``, on every rank."""
        if self.is_alone:
            return value
        channel = _channel()
        with waiting(channel.timeouts.collective):
            return channel.broadcast(value if self.rank == src else None, src)  # type: ignore[no-any-return]

    def gather_on_first(self, value: Value) -> list[Value] | None:
        """Return every rank's value on rank 0, and None on the others."""
        messages = self.deliver(lambda: {0: pickle.dumps(value)} if self.rank else {})
        return None if self.rank else [value, *map(pickle.loads, messages)]

    def combine(self, array: Array, operation: "dist.ReduceOp.RedOpType") -> Array:
        """Reduce an array over all ranks, in place."""
        if not self.is_alone:
            channel = _channel()
            with waiting(channel.timeouts.collective):
                channel.combine(array, operation)
        return array

    def send(self, tensors: list[torch.Tensor], rank: int) -> Callable[[], None]:
        """Begin to send to one rank, which must `receive`. Return the function that waits for it."""
        return _start_transfer(_channel().send, tensors, rank)

    def receive(self, tensors: list[torch.Tensor], rank: int) -> None:
        _start_transfer(_channel().receive, tensors, rank)()

    def deliver(self, pack: Callable[[], dict[int, bytes]]) -> list[bytes]:
        """Send each message that ``pack`` returns to its rank. Return the messages for this one, in order of rank."""

        def announce() -> tuple[dict[int, bytes], dict[int, Any]]:
            messages = pack()
            return messages, {rank: len(one) for rank, one in messages.items()} if self.can_send else messages

        messages, notes = self.exchange(announce)
        coming = {rank: note[self.rank] for rank, note in enumerate(notes) if self.rank in note}
        if not self.can_send:
            return list(coming.values())
        waits = [self.send([as_tensor(bytearray(message))], rank) for rank, message in messages.items()]
        received = []
        for rank, size in coming.items():
            self.receive([as_tensor(buffer := bytearray(size))], rank)
            received.append(bytes(buffer))
        for wait in waits:
            wait()
        return received

    def wait_for_all(self) -> None:
        """Wait for work that may take hours, unless the user has set a timeout."""
        _raise_first(None, self._start_gather(None, Purpose.MEETING)())

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Run a block on all ranks. If it raises on any of them, it raises on all."""
        with brief_watch(alone=self.is_alone):
            channel = None if self.is_alone else _channel()  # connected now, while all ranks are here
            try:
                yield
            except Exception as error:
                if channel is not None:
                    with suppress(RuntimeError):
                        team_progress.count += 1  # not through `waiting`, whose diagnosis would hide this error
                        patience = min(_PATIENCE_AFTER_FAILURE, channel.timeouts.collective)
                        channel.start_gather(_portable(error), Purpose.MEETING, patience)()
                raise
            self.wait_for_all()

    def raise_first(self, error: Exception | None) -> None:
        """Raise this rank's error, or else that of the first rank that has one."""
        _raise_first(error, self.gather(_portable(error)))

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
        if self.has_store:
            close_channel()
            if "gloo" in dist.get_backend():
                close_connections(dist.group.WORLD)

    def _start_gather(self, value: Value, purpose: Purpose) -> Callable[[], list[Value]]:
        if self.is_alone:
            return lambda: [value]
        channel = _channel()
        patience = channel.timeouts.long_wait if purpose is Purpose.MEETING else channel.timeouts.collective
        with waiting(patience):
            finish = channel.start_gather(value, purpose, patience)

        def wait() -> list[Value]:
            with waiting(patience, begins=False):
                return finish()

        return wait


class SkipCheck:
    """Tells a rank that skips a training batch whether all ranks do. A batch that is not skipped costs no message.

    Those that skip it count themselves in the store, and ask the others' watchdogs whether they have gone on. All ranks
    make it together, while a `Watch` runs.
    """

    def __init__(self, team: Team) -> None:
        self._size = team.size
        self._batch = team_progress.last_batch = 0
        self._name = team.fresh_name()

    def skips_alone(self, skips: bool) -> bool:
        """Call it for every batch. Return whether this rank skips the batch, and some other does not."""
        self._batch += 1
        if not skips:
            team_progress.last_batch = self._batch
            return False
        key = f"skips/{self._name}/{self._batch}"
        store: dist.Store = connect()
        store.add(key, 1)

        def all_skip() -> bool:
            return store.add(key, 0) == self._size

        limit = _channel().timeouts.collective
        deadline = time.monotonic() + limit.total_seconds()
        with waiting(limit):
            while not poll(all_skip, _SECONDS_BETWEEN_QUESTIONS, self._size):
                statuses = other_statuses()
                if any(status.last_batch >= self._batch for status in statuses):
                    return not all_skip()  # the last of them may have come meanwhile
                if time.monotonic() > deadline or any(status.failure for status in statuses):
                    raise RuntimeError("The train loader gave None, and some other rank has not come to that batch.")
        return False


def lend_channel(channel: Channel) -> Callable[[], None]:
    """Have this thread's teams use it while there is no process group. Return the function that undoes this."""
    undo = partial(setattr, _lent, "channel", _lent.channel)
    _lent.channel = channel
    return undo


def renew_channel() -> None:
    """Take up the job's timeout, and replace a closed channel, as when another run begins. It needs no other rank."""
    if in_process_group() and (channel := _channels.get(job_store())):
        channel.timeouts = job_timeouts()
        if channel.is_closed:
            del _channels[job_store()]


def close_channel() -> None:
    if in_process_group() and (channel := _channels.get(job_store())):
        channel.close()


def settle_before_fork() -> None:
    """Let gloo's threads finish with the last collective. A worker forked in that moment can hang, on Python 3.10."""
    if Team.everyone().has_store:
        time.sleep(_SETTLING_SECONDS)


def _rank_and_size() -> tuple[int, int]:
    if in_process_group():
        world: Any = dist.group.WORLD
        return world.rank(), world.size()  # a step may ask several times, and dist.get_rank() is slow
    if channel := _lent.channel:
        return channel.rank, channel.size
    return 0, 1


def _channel() -> Channel:
    """Return the job's channel. The first call opens it, so all ranks must come to that one together."""
    if not in_process_group():
        return _lent.channel  # type: ignore[no-any-return]
    store = job_store()
    channel = _channels.get(store)
    if channel is None:
        timeouts = job_timeouts()
        team_progress.count = 0
        with waiting(timeouts.collective):
            channel = _channels[store] = open_channel(timeouts)
        weakref.finalize(store, channel.close)  # or what is under way would keep the process from ending
    return channel


def _start_transfer(
    start: Callable[[torch.Tensor, int], Wait], tensors: list[torch.Tensor], rank: int
) -> Callable[[], None]:
    waits = [start(tensor, rank) for tensor in tensors if tensor.numel()]

    def finish() -> None:
        patience = _channel().timeouts.long_wait
        for wait in waits:
            with waiting(patience, awaited=rank, begins=False):
                wait(patience)

    return finish


def _raise_first(own: Exception | None, of_ranks: Sequence[Exception | None]) -> None:
    if own is not None:
        raise own
    for rank, error in enumerate(of_ranks):
        if error is not None:
            raise error from RuntimeError(f"The error below was raised on rank {rank}.")


def _portable(error: Exception | None) -> Exception | None:
    """Return the error, or one with its text if it does not survive pickling."""
    if error is not None:
        name_dead_workers(error)
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            return RuntimeError(error_text(error))
    return error
