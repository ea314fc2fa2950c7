"""Running a user's stream so that every reader gets the same from it.

A stream draws from the global generators, and from its own, at times that we cannot see. So it runs in an `Isolation`,
which gives it states of its own for all of those, apart from the model's and from those of other streams.
"""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any, TypeVar

from torch.utils.data._utils import worker

from lightning_distpart.distributed.activity import StreamReads
from lightning_distpart.seeding.generators import GeneratorStates, generator_states, reading, set_generator_states
from lightning_distpart.seeding.own_generators import OwnGenerators, SavedStates, restore, states_of

Item = TypeVar("Item")
_BURST_SECONDS = 0.005
_FIRST_BURST = 16
_LARGEST_BURST = 4096


def isolated(items: Iterator[Item], *, at_once: int | None = None) -> Iterator[Item]:
    """Give an iterator global generators of its own, and hide from it which worker it is in.

    It is read ahead, unless ``at_once`` says how many items to read at a time.
    """
    return chain.from_iterable(_bursts(items, at_once))


def _bursts(items: Iterator[Item], at_once: int | None) -> Iterator[list[Item]]:
    """Read a few milliseconds' worth at a time, because it is slow to swap the generators for each item."""
    isolation = Isolation()
    size = at_once or _FIRST_BURST
    while True:
        burst: list[Item] = []
        began = time.perf_counter()
        try:
            with isolation:
                burst.extend(islice(items, size))
        except Exception:
            yield burst  # so that what comes before the error does not depend on how far this reader looked ahead
            raise
        took = time.perf_counter() - began
        yield burst
        if len(burst) < size:
            return
        size = at_once or max(1, min(int(size * _BURST_SECONDS / took), 4 * size, _LARGEST_BURST))


class Isolation:
    """A block that is entered again and again, and keeps global generators of its own in between.

    ``get_worker_info()`` gives None in it, so that a stream which splits itself by that yields everything.
    """

    # What is not in effect: inside the block the caller's, and outside it the stream's.
    _states: GeneratorStates | None = None
    _worker_info: Any = None

    def __init__(self) -> None:
        self._reads = StreamReads()
        self.borrowed: SavedStates = []

    def __enter__(self) -> None:
        self._swap()
        self._outer_key = reading.key
        reading.key = None
        self._token = _innermost.set(self)
        self._reads.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._reads.__exit__(*failure)
        _innermost.reset(self._token)
        reading.key = self._outer_key
        self._swap()

    def _swap(self) -> None:
        states = generator_states()
        set_generator_states(self._states or states)
        self._states = states
        borrowed = states_of(owner for owner, _ in self.borrowed)
        restore(self.borrowed)
        self.borrowed = borrowed
        self._worker_info, worker._worker_info = worker._worker_info, self._worker_info


_innermost: ContextVar[Isolation] = ContextVar("isolation")
"""The one that this thread is in."""


def borrow(generators: OwnGenerators, pass_number: int) -> None:
    """Have the present `Isolation` keep states of its own for a stream's generators too, and the user's outside it."""
    isolation = _innermost.get(Isolation())
    restore(isolation.borrowed)  # those of the shard before
    generators.refresh(pass_number)
    isolation.borrowed = generators.states()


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
