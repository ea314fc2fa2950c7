"""Reading the first batches of a user's loader on all ranks, and comparing them.

They are the run's real batches, from its real process or workers. So the pass can go on after them, and none is lost.
"""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, tee
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_distpart.data.copies import detached
from lightning_distpart.data.fingerprint import fingerprint, is_readable
from lightning_distpart.data.ids import differ
from lightning_distpart.distributed.agreement import Team, settle_before_fork
from lightning_distpart.seeding.generators import GeneratorStates, generator_states, generators_unused_since
from lightning_distpart.seeding.isolation import WatchedWorker, show_worker
from lightning_distpart.seeding.own_generators import find_generators
from lightning_distpart.seeding.reachable import reachable
from lightning_distpart.sources.adapters.own_workers import collated

SAMPLES_COMPARED = 32
_ASKS_FOR_ITS_WORKER = 0
_DRAWS = 1


@dataclass
class Head:
    """The start of a pass. Apart from the batches, it is the same on all ranks."""

    batches: list[Any] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """Of the batches that were the same on all ranks."""
    doubt: str | None = None
    """Why the ranks are not seen to have the same batches, as a clause."""
    error: Exception | None = None


def read_head(batches: Iterator[Any], team: Team, count: int) -> Head:
    """Read up to so many batches, and stop at the first that is not seen to be the same on all ranks."""
    head = Head()
    while len(head.digests) < count and not head.doubt:
        notes: list[Any] = team.gather(_read_one(batches, head))
        if doubts := [note for note in notes if isinstance(note, str)]:
            head.doubt = doubts[0]
        elif differ(notes):
            head.doubt = "it differs between the ranks"
        elif notes[0] is None:
            head.doubt = None if head.digests else "it is empty at the start"
            break
        else:
            head.digests.append(notes[0])
    return head


def _read_one(batches: Iterator[Any], head: Head) -> bytes | str | None:
    """Return the next batch's digest, or why there is none. None means that the pass is over."""
    try:
        head.batches.append(batch := detached(next(batches)))
    except StopIteration:
        return None
    except Exception as error:  # it may work once the user's hooks have run
        head.error = error
        return f"it could not be read at the start ({type(error).__name__})"
    batch = collated(batch)
    return fingerprint(batch) if is_readable(batch) else "its batches hold objects that cannot be compared"


class Look:
    """The head of a loader's first pass, and what its stream was seen to do on any rank."""

    def __init__(self, loader: DataLoader[Any], team: Team, count: int, among: Team) -> None:
        """The batches are compared ``among`` all ranks, or by each alone."""
        dataset: Any = loader.dataset
        watch = _Watch(loader)
        watched = copy.copy(loader)
        watched.collate_fn = watch.collate
        watched.worker_init_fn = watch.start_worker
        samples, self.samples = tee(map(detached, chain(dataset)))  # chain does not begin it yet
        """The pass as raw samples, if the loader has no workers. It keeps what is read, until the look is dropped."""
        if loader.num_workers:
            settle_before_fork()
        else:
            vars(watched)["dataset"] = samples
        before = _progress_in(dataset)
        batches = iter(watched)
        watch.begin()
        head = self.head = read_head(batches, among, count)
        # An error has ended the iterator. A new one either works by the time that it is used, or raises on all ranks.
        self.batches: Iterator[Any] = chain(head.batches, batches if head.batches and not head.error else loader)
        """The whole pass, with the batches that have been looked at."""
        asks, draws = watch.seen.tolist()
        seen = asks, draws or bool(find_generators(dataset)), _progress_in(dataset) != before
        self.asks_for_its_worker, self.draws, self.has_left_a_trace = map(any, zip(*team.gather(seen), strict=True))


def _progress_in(dataset: object) -> list[object]:
    """Return what changes if a read leaves a trace in the stream: its numbers, and its containers' sizes.

    An iterator or a file may have moved unseen, so each gives a value that equals no other.
    """
    parts: list[Any] = list(reachable(dataset))
    sizes = [len(part) for part in parts if type(part) in (list, dict, set, deque)]
    numbers = [value for value in getattr(dataset, "__dict__", {}).values() if type(value) is int]
    return [*sizes, *numbers, *(object() for part in parts if hasattr(type(part), "__next__"))]


class _Watch:
    """Runs beside the stream, in a worker or in this process, and notes what it does in shared memory."""

    _states: GeneratorStates | None = None
    # A worker_init_fn that only seeds may well ask for the id. One that divides the stream needs the count.
    _telling_names: tuple[str, ...] = ("num_workers",)

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._collate = loader.collate_fn
        self._worker_init_fn = loader.worker_init_fn
        self.seen = torch.zeros(2, dtype=torch.bool, device="cpu").share_memory_()

    def begin(self) -> None:
        self._states = generator_states()

    def start_worker(self, number: int) -> None:
        show_worker(WatchedWorker(get_worker_info(), self._note_use))
        if self._worker_init_fn:
            self._worker_init_fn(number)
        self._telling_names = "id", "num_workers"
        self.begin()

    def _note_use(self, name: str) -> None:
        if name in self._telling_names:
            self.seen[_ASKS_FOR_ITS_WORKER] = True

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._states and not generators_unused_since(self._states):
            self.seen[_DRAWS] = True
            self._states = None
        return batch
