"""Calls to readers that live in a DataLoader's workers."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightning_distpart.runtime.fetch import Collate, SeedSamples, ToldEpoch
from lightning_distpart.runtime.tolerance import BadSample, Tolerance


class Shortfall(NamedTuple):
    """Data that an option of the user's has left out."""

    line: str
    """Says so, with ``{samples}`` and ``{tokens}`` for the counts."""
    samples: int
    tokens: int
    is_whole: bool
    """Whether the samples were left out, and not only cut short."""


Note = Shortfall | BadSample
"""What a reader has to tell the training process besides a batch. Notes travel with the batch that they are about."""


class _Collecting(threading.local):
    """The notes of the call that this thread is answering."""

    notes: list[Note] | None = None


_collecting = _Collecting()


def add_note(note: Note) -> None:
    if _collecting.notes is not None:
        _collecting.notes.append(note)


class Job(NamedTuple):
    """The user's objects behind one feed. Workers get them when they start, so no request has to carry them."""

    data: Any
    """A dataset, a stream, or a mixture's jobs."""
    collate: Collate
    seed_samples: SeedSamples
    told: ToldEpoch | None = None
    """Shared by the jobs that read one dataset."""
    tolerance: Tolerance | None = None
    """For a dataset. A stream's follows from its settings."""


Reader = Callable[[Any], tuple[Any, Any]]
"""Answers a request with a batch, which may be pinned, and with facts about it."""


@dataclass
class Call:
    """A request to the reader of a job. With ``start_reader``, a new reader takes the place of the old one first."""

    job: Hashable
    start_reader: Callable[[Job], Reader] | None
    request: Any
    reader: Hashable = None
    """Tells apart the readers of one job, where a worker has several."""


@dataclass
class PendingCall:
    """A call, and its answer once that has come."""

    call: Call
    answer: Any = None
    """The reader's, and the notes that were made on the way."""


class Server(Dataset[Any]):
    """Keeps the jobs' readers."""

    def __init__(self, dataset: object, jobs: Mapping[Hashable, Job]) -> None:
        self.dataset, self.jobs = dataset, jobs
        self._readers: dict[Hashable, Reader] = {}

    def __getitem__(self, call: Call | None) -> Any:
        if call is None:
            return None
        if call.start_reader is not None:
            self._readers[call.job, call.reader] = call.start_reader(self.jobs[call.job])
        outer_notes, _collecting.notes = _collecting.notes, []
        try:
            return self._readers[call.job, call.reader](call.request), _collecting.notes
        except StopIteration as error:
            raise RuntimeError(
                "The transform or collate_fn raised StopIteration, which would cut the epoch."
            ) from error
        finally:
            _collecting.notes = outer_notes


Launch = Callable[[Server, Iterable[Call | None]], Iterator[Any]]


class Pool:
    """Each worker answers its calls in order. Without workers, this process is worker 0."""

    def __init__(self, server: Server, workers: int, launch: Launch) -> None:
        self.jobs, self.size = server.jobs, max(workers, 1)
        self.next_worker = cycle(range(max(workers, 1))).__next__
        self.iterator: Iterator[Any] | None = None
        """The workers' answers, once they have been started."""
        self.notes: list[Note] = []
        """Of the answers that have been used, until someone takes them."""
        self._server, self._launch = server, launch if workers else None
        self._queues = _CallQueues(max(workers, 1))

    def submit(self, worker: int, call: Call) -> PendingCall:
        pending = PendingCall(call)
        self._queues.waiting[worker].append(pending)
        return pending

    def result(self, pending: PendingCall) -> Any:
        while pending.answer is None:
            if self._launch is None:
                oldest = self._queues.waiting[0].popleft()
                oldest.answer = self._server[oldest.call]
                continue
            if self.iterator is None:
                self.iterator = self._launch(self._server, self._queues)
            answer = next(self.iterator)
            if (answered := self._queues.sent.popleft()) is not None:
                answered.answer = answer
        answer, notes = pending.answer
        self.notes += notes
        return answer

    def forget_waiting_calls(self) -> None:
        for waiting in self._queues.waiting:
            waiting.clear()


class _CallQueues:
    """The DataLoader's sampler. A DataLoader serves its workers in turn, so one with no call gets an empty one."""

    def __init__(self, workers: int) -> None:
        self.waiting: list[deque[PendingCall]] = [deque() for _ in range(workers)]
        self.sent: deque[PendingCall | None] = deque()

    def __iter__(self) -> Iterator[Call | None]:
        for waiting in cycle(self.waiting):
            pending = waiting.popleft() if waiting else None
            self.sent.append(pending)
            yield None if pending is None else pending.call
