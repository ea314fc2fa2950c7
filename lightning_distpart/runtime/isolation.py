"""Running a user's stream so that every reader gets the same from it."""

import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from torch.utils.data._utils import worker

from lightning_distpart.runtime.own_generators import OwnGenerators, restore
from lightning_distpart.runtime.reads import StreamReads
from lightning_distpart.runtime.seeding import GeneratorStates, generator_states, reading, set_generator_states

Item = TypeVar("Item")
_BURST_SECONDS = 0.005
_FIRST_BURST, _LARGEST_BURST = 16, 4096


def isolated(items: Iterator[Item], *, samples_in_each: int = 1, at_once: int | None = None) -> Iterator[Item]:
    """Give an iterator global generators of its own, and hide from it which worker it is in.

    It is read ahead, unless ``at_once`` says how many items to read at a time.
    """
    return chain.from_iterable(_bursts(items, samples_in_each, at_once))


def borrow(generators: OwnGenerators, pass_number: int) -> None:
    """Keep a stream's own generators for the isolated iterator that is being read, as the global ones are kept."""
    loan = _reading.loans[-1] if _reading.loans else _Loan()
    loan.begin(generators, pass_number)


def _bursts(items: Iterator[Item], samples_in_each: int, at_once: int | None) -> Iterator[list[Item]]:
    """Read a few milliseconds' worth at a time, because it is slow to swap the generators for each item."""
    isolation, size = Isolation(), at_once or max(_FIRST_BURST // samples_in_each, 1)
    while True:
        burst, failure, began = list[Item](), None, time.perf_counter()
        try:
            with isolation:
                burst.extend(islice(items, size))
        except Exception as error:
            failure = error
        took = time.perf_counter() - began
        yield burst
        if failure is not None:  # only now, so that it does not depend on how far this reader looked ahead
            raise failure
        if len(burst) < size:
            return
        size = at_once or max(1, min(int(size * _BURST_SECONDS / took), 4 * size, _LARGEST_BURST // samples_in_each))


class Isolation:
    """A block that is entered again and again, and keeps global generators of its own in between.

    ``get_worker_info()`` gives None in it, so that a stream which splits itself by that yields everything.
    """

    def __init__(self) -> None:
        self._states: GeneratorStates | None = None
        self._worker_info: Any = None
        self._reads, self._loan = StreamReads(), _Loan()

    def __enter__(self) -> None:
        self._outside = generator_states(), worker._worker_info, reading.key
        if self._states is not None:
            set_generator_states(self._states)
        worker._worker_info, reading.key = self._worker_info, None
        self._reads.__enter__()
        self._loan.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._loan.__exit__()
        self._reads.__exit__(kind, error, traceback)
        self._states, self._worker_info = generator_states(), worker._worker_info
        states, worker._worker_info, reading.key = self._outside
        set_generator_states(states)


class WatchedWorker:
    """Stands in for what ``get_worker_info()`` returns, and notes which of its attributes are asked for."""

    def __init__(self, info: object, on_use: Callable[[str], None], **replaced: int) -> None:
        vars(self).update(replaced, _info=info, _on_use=on_use)

    def __getattr__(self, name: str) -> Any:
        self._on_use(name)
        return getattr(self._info, name)


def show_worker(info: WatchedWorker | None) -> None:
    """Have ``get_worker_info()`` give this, in the present `Isolation` or else in this process."""
    worker._worker_info = info  # type: ignore[assignment]


class _Loan:
    """Gives borrowed generators the iterator's states inside the block, and the user's outside it."""

    def __init__(self) -> None:
        self._generators: OwnGenerators | None = None
        self._others: list[tuple[Any, Any]] = []

    def begin(self, generators: OwnGenerators, pass_number: int) -> None:
        restore(self._others)  # those of the shard before
        generators.refresh(pass_number)
        self._generators, self._others = generators, generators.states()

    def __enter__(self) -> None:
        _reading.loans.append(self)
        self._swap()

    def __exit__(self, *_: object) -> None:
        _reading.loans.pop()
        self._swap()

    def _swap(self) -> None:
        if self._generators:
            present = self._generators.states()
            restore(self._others)
            self._others = present


class _Reading(threading.local):
    """The loans of the iterators that this thread is in, the innermost last."""

    def __init__(self) -> None:
        self.loans: list[_Loan] = []


_reading = _Reading()
