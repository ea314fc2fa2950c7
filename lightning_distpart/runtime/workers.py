"""Calls to readers that live in a DataLoader's workers."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from lightning_distpart.runtime.fetch import Collate, SeedSamples


class Job(NamedTuple):
    """The user's objects behind one feed. Workers get them when they start, so no request has to carry them."""

    source: Any
    collate: Collate
    seed_samples: SeedSamples
    told: list[int] | None = None
    """The epoch that the dataset was last told, where other jobs may read it too."""


Reader = Callable[[Any], tuple[Any, Any]]
"""Answers a request with a batch, which may be pinned, and with facts about it."""


@dataclass
class Call:
    key: Hashable
    start_reader: Callable[[Job], Reader] | None
    request: Any


@dataclass
class Ticket:
    call: Call
    answer: Any = None


class Server(Dataset[Any]):
    """Keeps one reader for each job."""

    def __init__(self, dataset: Any, jobs: Mapping[Hashable, Job]) -> None:
        self.dataset, self.jobs = dataset, jobs
        self._readers: dict[Hashable, Reader] = {}

    def __getitem__(self, call: Call | None) -> Any:
        if call is None:
            return None
        if call.start_reader is not None:
            self._readers[call.key] = call.start_reader(self.jobs[call.key])
        try:
            return self._readers[call.key](call.request)
        except StopIteration as error:
            raise RuntimeError(
                "The transform or collate_fn raised StopIteration, which would cut the epoch."
            ) from error


class Pool:
    """Each lane is one worker, which answers its calls in order. Without workers, the one lane is this process."""

    def __init__(self, server: Server, workers: int, launch: Callable[[Server, Iterable[Any]], Iterator[Any]]) -> None:
        self.jobs, self.lanes = server.jobs, max(workers, 1)
        self._server, self._launch = server, launch if workers else None
        self._slots = _Slots(self.lanes)
        self.next_lane = cycle(range(self.lanes)).__next__
        self._answers: Iterator[Any] | None = None

    def submit(self, lane: int, call: Call) -> Ticket:
        ticket = Ticket(call)
        self._slots.waiting[lane].append(ticket)
        return ticket

    def result(self, ticket: Ticket) -> Any:
        while ticket.answer is None:
            if self._launch is None:
                oldest = self._slots.waiting[0].popleft()
                oldest.answer = self._server[oldest.call]
                continue
            if self._answers is None:
                self._answers = self._launch(self._server, self._slots)
            answer = next(self._answers)
            if (answered := self._slots.sent.popleft()) is not None:
                answered.answer = answer
        return ticket.answer

    def forget_waiting_calls(self) -> None:
        for waiting in self._slots.waiting:
            waiting.clear()


class _Slots:
    """The DataLoader's sampler. A DataLoader deals to its workers in turn, so a lane with no call gets an empty one."""

    def __init__(self, lanes: int) -> None:
        self.waiting: list[deque[Ticket]] = [deque() for _ in range(lanes)]
        self.sent: deque[Ticket | None] = deque()

    def __iter__(self) -> Iterator[Call | None]:
        for waiting in cycle(self.waiting):
            ticket = waiting.popleft() if waiting else None
            self.sent.append(ticket)
            yield None if ticket is None else ticket.call
