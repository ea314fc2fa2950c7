"""Running a user's stream so that every reader gets the same from it."""

import threading
import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from torch.utils.data._utils import worker

from lightning_distpart.runtime.own_generators import OwnGenerators, restore
from lightning_distpart.runtime.reads import StreamReads
from lightning_distpart.runtime.seeding import generator_states, reading, set_generator_states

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
    states, size = None, at_once or max(_FIRST_BURST // samples_in_each, 1)
    reads, loan = StreamReads(), _Loan()
    while True:
        burst, failure, began = list[Item](), None, time.perf_counter()
        models = generator_states()
        try:
            if states is not None:
                set_generator_states(states)
            with OutsideAnyWorker(), reads, loan:
                burst.extend(islice(items, size))
            states = generator_states() if len(burst) == size else None
        except Exception as error:
            failure = error
        finally:
            set_generator_states(models)
        took = time.perf_counter() - began
        yield burst
        if failure is not None:  # only now, so that it does not depend on how far this reader looked ahead
            raise failure
        if states is None:
            return
        size = at_once or max(1, min(int(size * _BURST_SECONDS / took), 4 * size, _LARGEST_BURST // samples_in_each))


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


class OutsideAnyWorker:
    """Hides ``get_worker_info()`` in a block, so that a stream which splits itself by it yields everything."""

    __slots__ = ("_hidden",)

    def __enter__(self) -> None:
        self._hidden = worker._worker_info, reading.key
        worker._worker_info, reading.key = None, None

    def __exit__(self, *_: object) -> None:
        worker._worker_info, reading.key = self._hidden
