"""Calls to readers that live in a DataLoader's workers.

A feed submits a `Call` for one worker to the `Pool`. The call reaches that worker as the key of a `Server`, which is
the DataLoader's dataset and keeps each job's reader from call to call. `processes` starts the DataLoader.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightning_distpart.workers.fetch import Collate, SeedSamples, ToldEpoch
from lightning_distpart.workers.tolerance import BadSample, Tolerance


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


_notes: ContextVar[list[Note]] = ContextVar("notes")
"""Those of the call that this thread is answering."""


def add_note(note: Note) -> None:
    """Send a note with the answer to the call that this thread is answering, if there is one."""
    _notes.get([]).append(note)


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
        self.dataset = dataset
        self.jobs = jobs
        self._readers: dict[Hashable, Reader] = {}

    def __getitem__(self, call: Call | None) -> Any:
        if call is None:
            return None
        key = call.job, call.reader
        if call.start_reader:
            self._readers[key] = call.start_reader(self.jobs[call.job])
        token = _notes.set([])
        try:
            return self._readers[key](call.request), _notes.get()
        except StopIteration as error:
            raise RuntimeError(
                "The dataset, transform or collate_fn raised StopIteration, which would cut the epoch."
            ) from error
        finally:
            _notes.reset(token)


Launch = Callable[[Server, Iterable[Call | None]], Iterator[Any]]


class Pool:
    """Each worker answers its calls in order. Without workers, this process is worker 0."""

    def __init__(self, server: Server, workers: int, launch: Launch) -> None:
        self.jobs = server.jobs
        self.size = max(workers, 1)
        self.next_worker = cycle(range(self.size)).__next__
        self.iterator: Iterator[Any] | None = None
        """The workers' answers, once they have been started."""
        self.notes: list[Note] = []
        """Of the answers that have been used, until someone takes them."""
        self._server = server
        self._launch = launch if workers else None
        self._waiting: list[deque[PendingCall]] = [deque() for _ in range(self.size)]
        self._sent: deque[PendingCall | None] = deque()

    def submit(self, worker: int, call: Call) -> PendingCall:
        pending = PendingCall(call)
        self._waiting[worker].append(pending)
        return pending

    def result(self, pending: PendingCall) -> Any:
        """Wait for this call's answer, and keep those of other calls that come first."""
        while pending.answer is None:
            if self._launch is None:
                oldest = self._waiting[0].popleft()
                oldest.answer = self._server[oldest.call]
                continue
            if self.iterator is None:
                self.iterator = self._launch(self._server, _calls(self._waiting, self._sent))
            answer = next(self.iterator)
            if answered := self._sent.popleft():
                answered.answer = answer
        answer, notes = pending.answer
        self.notes += notes
        return answer

    def forget_waiting_calls(self) -> None:
        for waiting in self._waiting:
            waiting.clear()


def _calls(of_workers: list[deque[PendingCall]], sent: deque[PendingCall | None]) -> Iterator[Call | None]:
    """The DataLoader's sampler. A DataLoader serves its workers in turn, so one with no call gets an empty one."""
    for waiting in cycle(of_workers):
        pending = waiting.popleft() if waiting else None
        sent.append(pending)
        yield pending.call if pending else None
